"""source/decode.hip: the kernel for a few tokens, which can round x as it goes."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.hip import card, stage
from mxfp4_linear.kernels.hip.launch import Step
from mxfp4_linear.kernels.hip.programs import program
from mxfp4_linear.kernels.problem import Plan, Problem
from mxfp4_linear.kernels.runtime.split_k import SplitK, split_k

# (tile, rows with the gate's, fold). A round holds at most eight blocks of the weight in each lane.
TILINGS = (
    *((16, 16, fold) for fold in (1, 2, 4, 8)),
    *((16, 32, fold) for fold in (1, 2, 4)),
    *((16, 64, fold) for fold in (1, 2)),
    (16, 128, 1),
    *((32, rows, 1) for rows in (32, 64, 128)),
)
WAVE_COUNTS = (4, 8)
EXPERT_WAVE_COUNTS = (2, 4, 8)  # Tensor parallelism leaves their second GEMM a very short K.
MAX_SPLITS = 8
MAX_EXCHANGE_BYTES = {"gfx950": 64 << 10, "gfx942": 32 << 10}

_RING_REGISTERS = 72  # with the sums, most plans then stay within 128: four waves to a SIMD
_MAX_DEPTH = 6
_OTHER_REGISTERS = 20

# Instructions for one block, by the scheme's bits: (bfloat16, float16, rotated).
_ROUNDING = {4: (64, 100, 240), 8: (110, 110, 240), 16: (8, 8, 180)}
_SOFTWARE_ROUNDING = {4: (360, 360, 500), 8: (270, 270, 400), 16: (32, 16, 345)}
_MULTIPLYING = {4: 4, 8: 4, 16: 31}
_SOFTWARE_MULTIPLYING = 74
_LARGEST = (40, 40, 200)
_NORM, _RESIDUAL, _SQUARES = 120, 100, 55


@dataclass(frozen=True)
class DecodePlan(Plan):
    backend: ClassVar[str] = "hip"
    kernel: ClassVar[str] = "decode"

    tile: int  # of the matrix instruction: 16 (16x16x128) or 32 (32x32x64)
    rows: int  # of the weight, and as many of a gate, in one workgroup
    fold: int  # steps that one quantization serves, when the tokens fill only part of a tile
    waves: int  # of a workgroup, which divide its K
    splits: int  # workgroups that divide K
    depth: int  # rounds that each wave loads ahead
    staged: bool = False  # a first launch rounds x once, for all groups of rows
    write_through: bool = False  # the output goes past the L2

    @property
    def tokens(self) -> int:
        """The tokens of one workgroup."""
        return self.tile // self.fold

    @property
    def round_length(self) -> int:
        """The elements of K that a wave loads and quantizes at once: one block in each lane."""
        return card.LANES // self.tokens * BLOCK_SIZE

    def all_rows(self, problem: Problem) -> int:
        """The rows of one workgroup, with the gate's."""
        return self.rows * (1 + problem.operation.gated)

    def input_block_bytes(self, problem: Problem) -> int:
        """What a lane loads for one block of a token."""
        if self.staged:
            return stage.block_bytes(problem)
        return 2 * BLOCK_SIZE * (1 + problem.operation.norm + problem.operation.residual)

    def weight_blocks(self, problem: Problem) -> int:
        """In each lane, for one round."""
        return self.fold * self.all_rows(problem) // self.tile

    def round_registers(self, problem: Problem) -> int:
        """A block of the weight takes 4 registers, and its scale another."""
        return ceil_div(self.input_block_bytes(problem), 4) + 5 * self.weight_blocks(problem)

    def exchange_bytes(self, problem: Problem) -> int:
        """The LDS through which the waves add their sums."""
        return self.waves * self.tile * self.all_rows(problem) * 4

    def split(self, k: int) -> SplitK:
        return split_k(k, self.waves * self.round_length, self.splits)

    def rounds(self, k: int) -> int:
        return self.split(k).length // (self.waves * self.round_length)

    def row_groups(self, n: int) -> int:
        return ceil_div(n, self.rows)

    def tiles(self, problem: Problem) -> float:
        """Those with work, on average."""
        return card.token_groups(problem, self.tokens) * self.row_groups(problem.n)

    def reads_weights_once(self, problem: Problem) -> bool:
        return problem.tokens <= self.tokens

    def grid_width(self, problem: Problem) -> int:
        """The workgroups of one group of tokens.

        Workgroups go to the XCDs in turn, so with padding those that read the same weights share an
        L2.
        """
        width = self.splits * self.row_groups(problem.n)
        return round_up(width, 1 if self.reads_weights_once(problem) else problem.architecture.xcds)


def is_valid(problem: Problem, plan: DecodePlan) -> bool:
    return (
        plan.rows >= plan.tile
        and (plan.tile, plan.all_rows(problem), plan.fold) in TILINGS
        and plan.waves in (EXPERT_WAVE_COUNTS if problem.routing else WAVE_COUNTS)
        and 1 <= plan.splits <= MAX_SPLITS
        and 1 <= plan.depth <= _max_depth(problem, plan)
        and _suits(problem, plan)
    )


@functools.lru_cache(maxsize=4096)
def candidates(problem: Problem) -> tuple[DecodePlan, ...]:
    """The rules' own plan, and then the cheapest of each kind."""
    first, second = (by_cost(problem, staged) for staged in (False, True))
    if not first or (second and prefers_staging(problem, first[0], second[0])):
        first, second = second, first
    written_through = [replace(plan, write_through=True) for plan in first[:1] + second[:1]]
    return (*first[:5], *second[:2], *written_through, *first[5:8])


def by_cost(problem: Problem, staged: bool) -> list[DecodePlan]:
    return sorted(
        _plans(problem, staged),
        key=lambda plan: (not is_lean(problem, plan), estimated_clocks(problem, plan)),
    )


def prefers_staging(problem: Problem, direct: DecodePlan, staged: DecodePlan) -> bool:
    """Without a timing, a second launch is chosen only to spare every workgroup much work."""
    is_cheaper = estimated_clocks(problem, staged) < estimated_clocks(problem, direct)
    return not is_lean(problem, direct) or (measuring_passes(problem) > 0 and is_cheaper)


def is_lean(problem: Problem, plan: DecodePlan) -> bool:
    """On gfx942, whether the loop stays within two vector instructions a weight.

    Decoding takes 1.6 of them, and 1.85 to bfloat16. So x must be rounded already, and each block
    of it must serve several tiles of weights.
    """
    if card.has_fp4(problem):
        return True
    tiles = plan.all_rows(problem) // plan.tile
    bits = problem.operation.scheme.input_bits
    to_bfloat16 = problem.dtype == torch.bfloat16 if bits == 16 else bits == 4
    if plan.staged:
        return plan.fold == 1 and tiles >= 1 << to_bfloat16
    return not stage.has_work(problem) and tiles >= 4 << to_bfloat16


def _plans(problem: Problem, staged: bool) -> Iterator[DecodePlan]:
    every = itertools.product(TILINGS, EXPERT_WAVE_COUNTS, range(1, MAX_SPLITS + 1))
    for tiling, waves, splits in every:
        plan = DecodePlan(*tiling, waves, splits, depth=1, staged=staged)
        plan = replace(plan, depth=_max_depth(problem, plan))
        if is_valid(problem, plan):
            yield plan


def _max_depth(problem: Problem, plan: DecodePlan) -> int:
    fitting = _RING_REGISTERS // plan.round_registers(problem)
    # Two rounds are worth some waves, but with a norm's operands they could spill.
    overlapping = 2 if plan.round_registers(problem) < _RING_REGISTERS else 1
    return min(max(fitting, overlapping), _MAX_DEPTH, plan.rounds(problem.k))


def _suits(problem: Problem, plan: DecodePlan) -> bool:
    operation = problem.operation
    return (
        # gfx942 also puts each block of x in the order of the decoded weights.
        (not plan.staged or stage.has_work(problem) or not card.has_fp4(problem))
        # With a norm's operands in the ring, more rows would come close to spilling.
        and (plan.staged or not operation.norm or plan.all_rows(problem) <= 64)
        # On gfx942, the descriptors of a gate and of a residual spill scalar registers.
        and (plan.staged or card.has_fp4(problem) or not (operation.gated and operation.residual))
        and plan.exchange_bytes(problem) <= MAX_EXCHANGE_BYTES[problem.architecture.name]
        and plan.split(problem.k).count == plan.splits
        and (plan.splits == 1 or plan.tiles(problem) < problem.architecture.compute_units)
        and (plan.fold == 1 or plan.reads_weights_once(problem))
        and (plan.tile == 16 or (problem.tokens > 16 and not problem.routing))
        # Giving up waves for a larger tile pays only where the weights are streamed once.
        and (_keeps_four_waves(problem, plan) or plan.reads_weights_once(problem))
    )


def _keeps_four_waves(problem: Problem, plan: DecodePlan) -> bool:
    """Whether registers and LDS leave room for four waves on each SIMD."""
    # While the ring is never refilled, the sums take over registers that it has freed.
    sums = plan.tile * plan.all_rows(problem) // card.LANES * (plan.rounds(problem.k) > plan.depth)
    registers = plan.depth * plan.round_registers(problem) + sums + _OTHER_REGISTERS
    lds_bytes = 4 * card.SIMDS // plan.waves * plan.exchange_bytes(problem)
    fits_lds = lds_bytes <= card.LDS_BYTES[problem.architecture.name]
    return registers <= card.SIMD_REGISTERS // 4 and fits_lds


def measuring_passes(problem: Problem) -> int:
    """How often a whole token must be read before any of it can be rounded."""
    operation = problem.operation
    return operation.norm + (operation.scheme.scales_tokens and not operation.static_scale)


def round_instructions(problem: Problem, plan: DecodePlan) -> int:
    """What a wave issues for one round, as the emulator counts it."""
    bits, has_fp4 = card.operand_bits(problem), card.has_fp4(problem)
    table = _ROUNDING if has_fp4 else _SOFTWARE_ROUNDING
    rounding = table[problem.operation.scheme.input_bits][_kind(problem)]
    rounding += problem.operation.static_scale * _LARGEST[0] + _normalizing(problem)
    a_block = _MULTIPLYING[bits] if has_fp4 else _SOFTWARE_MULTIPLYING
    folding = (plan.fold - 1) * (bits + (bits == 4))
    preparing = 8 * (1 + (bits == 8)) if plan.staged else rounding
    return preparing + a_block * plan.weight_blocks(problem) + folding


def measuring_instructions(problem: Problem, plan: DecodePlan) -> int:
    """What it issues for a round of the whole token, in those passes."""
    if plan.staged:
        return 0
    operation = problem.operation
    squares = operation.norm * _SQUARES + operation.residual * _RESIDUAL
    finds_largest = measuring_passes(problem) > operation.norm
    return squares + finds_largest * (_LARGEST[_kind(problem)] + _normalizing(problem))


def estimated_clocks(problem: Problem, plan: DecodePlan) -> float:
    """The work of the busiest CU, plus the waits that nothing hides. It only ranks plans."""
    units, rounds = problem.architecture.compute_units, plan.rounds(problem.k)
    workgroups, weights = plan.splits * plan.tiles(problem), card.active_weights(problem)
    turns, rows = math.ceil(workgroups / units), plan.all_rows(problem)
    length = min(plan.split(problem.k).length, problem.k)
    tokens = min(plan.tokens, card.tokens_a_weight(problem))

    input_bytes = tokens * plan.input_block_bytes(problem) / BLOCK_SIZE
    loaded_bytes = length * (rows * card.WEIGHT_BYTES + input_bytes)
    weight_bytes = weights * (problem.n * rows // plan.rows) * problem.k * card.WEIGHT_BYTES
    loading = max(
        # The CUs share their L2, so the average one counts as much as the busiest.
        (turns + max(workgroups / units, 1)) / 2 * loaded_bytes / card.CACHE_BYTES_A_CLOCK,
        weight_bytes / (units * card.MEMORY_BYTES_A_CLOCK),
    )
    exchange_instructions = 60 + plan.tile * rows // 32
    wave_instructions = rounds * round_instructions(problem, plan) + exchange_instructions
    issuing = turns * plan.waves / card.SIMDS * wave_instructions * card.CLOCKS_AN_INSTRUCTION
    resident_workgroups = 4 * card.SIMDS // plan.waves
    waiting = ceil_div(turns, resident_workgroups) * rounds / plan.depth * card.MEMORY_LATENCY
    # The three overlap, but never perfectly.
    parts = (loading, issuing, waiting)
    partial_bytes = plan.splits * tokens * rows * 4  # all read by the last to arrive
    adding = card.SPLIT_LATENCY + partial_bytes / card.CACHE_BYTES_A_CLOCK if plan.splits > 1 else 0
    before = card.LAUNCH_LATENCY if plan.staged else turns * _measuring(problem, plan, input_bytes)
    return before + (3 * max(parts) + sum(parts)) / 4 + adding


def _measuring(problem: Problem, plan: DecodePlan, input_bytes: float) -> float:
    """The clocks in which one workgroup walks over all of K, and multiplies nothing."""
    rounds = ceil_div(problem.k, plan.waves * plan.round_length)
    trips, instructions = ceil_div(rounds, plan.depth), measuring_instructions(problem, plan)
    issuing = plan.waves / card.SIMDS * rounds * instructions * card.CLOCKS_AN_INSTRUCTION
    loading = max(trips * card.CACHE_LATENCY, problem.k * input_bytes / card.CACHE_BYTES_A_CLOCK)
    return max(issuing, measuring_passes(problem) * loading * (trips > 1))


def _kind(problem: Problem) -> int:
    return 2 if problem.operation.rotate else int(problem.dtype != torch.bfloat16)


def _normalizing(problem: Problem) -> int:
    operation = problem.operation
    return (operation.norm + operation.weighs_input) * _NORM + operation.residual * _RESIDUAL


def projection(problem: Problem, plan: DecodePlan, pairs_a_row: int = 1) -> Step:
    if plan.split(problem.k).count != plan.splits or plan.depth > plan.rounds(problem.k):
        raise ValueError(f"{plan} does not fit K = {problem.k}")
    row_groups, width = plan.row_groups(problem.n), plan.grid_width(problem)
    code = program(
        "mxfp4_linear",
        "decode.hip",
        problem,
        TILE=plan.tile,
        TOKENS=plan.tokens,
        ROWS=plan.rows,
        FOLD=plan.fold,
        WAVES=plan.waves,
        SPLITS=plan.splits,
        ROUNDS=plan.rounds(problem.k),
        DEPTH=plan.depth,
        COVERED_BLOCKS=plan.splits * plan.split(problem.k).length // BLOCK_SIZE,
        ROW_GROUPS=row_groups,
        GRID_WIDTH=width,
        STREAM_WEIGHTS=plan.reads_weights_once(problem),
        STAGED=plan.staged,
        WRITE_THROUGH=plan.write_through,
        PAIRS_A_ROW=pairs_a_row,
        MAX_PAIRS=card.input_rows(problem) if problem.routing else 0,
    )
    group = 1 if problem.routing else plan.tokens  # Each pair has a slot.
    counters = row_groups * (plan.splits > 1)
    partials = row_groups * plan.splits * plan.tile * plan.all_rows(problem)
    return Step(code, plan.waves, lambda rows: ceil_div(rows, group), width, 1, counters, partials)


def steps(problem: Problem, plan: DecodePlan) -> dict[str, Step]:
    first = {"stage": stage.for_decode(problem, plan.waves)} if plan.staged else {}
    return first | {"linear": projection(problem, plan)}
