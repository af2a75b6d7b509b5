"""source/gemm.hip: the tiled kernel for many tokens, on gfx950."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar

from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.hip import card, stage
from mxfp4_linear.kernels.hip.launch import Step
from mxfp4_linear.kernels.hip.programs import program
from mxfp4_linear.kernels.problem import Plan, Problem
from mxfp4_linear.kernels.runtime.split_k import SplitK, split_k

TILE_TOKENS = (32, 64, 96, 128, 192, 256)
TILE_ROWS = (128, 256)  # with the gate's
MAX_SPLITS = 16
MAX_K = 2**21  # A workgroup reaches its 256 tokens through offsets of 31 bits.

_TILE = 32  # of the matrix instruction
_WAVES = 4
_MAX_STAGE_BYTES = 32 << 10  # of LDS
_OTHER_REGISTERS = 52  # beside accumulators, fragments of the input, and weights
_BAND = 8  # groups of tokens whose workgroups run together on an XCD
# Of a 32 x 32 tile over one block of K, by the bits of the input.
_MFMA_CLOCKS = {4: 16, 8: 32, 16: 64}
_BYTES_A_CLOCK = 44  # A CU keeps about 44 KB in flight, for about 1,000 clocks.
_EPILOGUE_CLOCKS_AN_ACCUMULATOR = 16
# From so many tokens on, the smallest tile (tokens, rows) whose loop issues few enough instructions
# beside its matrix instructions.
_MIN_TILES = {256: (64, 128), 4096: (128, 256)}


@dataclass(frozen=True)
class GemmPlan(Plan):
    backend: ClassVar[str] = "hip"
    kernel: ClassVar[str] = "gemm"

    tokens: int  # of one workgroup
    rows: int  # of the weight, and as many of a gate, in one workgroup
    splits: int  # workgroups that divide K

    def all_rows(self, problem: Problem) -> int:
        return self.rows * (1 + problem.operation.gated)

    def accumulators(self, problem: Problem) -> int:
        """In each lane."""
        return self.tokens * self.all_rows(problem) // (_WAVES * card.LANES)

    def resident(self, problem: Problem) -> int:
        """The workgroups that share a CU. Small tiles need another to hide their barriers."""
        return 2 if self.accumulators(problem) <= 64 else 1

    def max_depth(self, problem: Problem, blocks: int) -> int:
        """How many stages of so many blocks of the weights the registers have room for."""
        fragments = 64 if card.operand_bits(problem) == 8 else 32
        spare = card.SIMD_REGISTERS // self.resident(problem) - self.accumulators(problem)
        tiles = self.all_rows(problem) // (_WAVES * _TILE)
        return (spare - fragments - _OTHER_REGISTERS) // (tiles * (2 * blocks + 2))

    def stage_blocks(self, problem: Problem) -> int:
        """As much of K as keeps the ring within its share of LDS and of the registers."""
        block_bytes = self.tokens * BLOCK_SIZE * card.operand_bits(problem) // 8
        fitting = _MAX_STAGE_BYTES // self.resident(problem) // block_bytes
        return next(n for n in (8, 4, 2) if n <= fitting and self.max_depth(problem, n) >= 3)

    def split(self, problem: Problem) -> SplitK:
        return split_k(problem.k, self.stage_blocks(problem) * BLOCK_SIZE, self.splits)

    def stages(self, problem: Problem) -> int:
        return self.split(problem).length // (self.stage_blocks(problem) * BLOCK_SIZE)

    def depth(self, problem: Problem) -> int:
        """The stages of the ring. One of a large tile outlasts a trip to memory."""
        if self.accumulators(problem) > 128 or self.stages(problem) < 7:
            return 3
        return min(self.max_depth(problem, self.stage_blocks(problem)), 4)

    def tiles(self, problem: Problem) -> float:
        """Those with work, on average."""
        return card.token_groups(problem, self.tokens) * ceil_div(problem.n, self.rows)


def refusal(problem: Problem) -> str | None:
    if not card.has_fp4(problem):
        return f"its tiled kernel is for gfx950, not {problem.architecture.name}"
    return f"its tiled kernel takes K up to {MAX_K}" if problem.k > MAX_K else None


def is_valid(problem: Problem, plan: GemmPlan) -> bool:
    return (
        refusal(problem) is None
        and plan.tokens in TILE_TOKENS
        and plan.all_rows(problem) in TILE_ROWS
        and plan.rows >= _WAVES * _TILE
        and 1 <= plan.splits <= MAX_SPLITS
        and plan.split(problem).count == plan.splits
        and (plan.splits == 1 or plan.tiles(problem) < problem.architecture.compute_units)
    )


@functools.lru_cache(maxsize=4096)
def candidates(problem: Problem) -> tuple[GemmPlan, ...]:
    """The rules' own plan, and then the others by cost."""
    every = itertools.product(TILE_TOKENS, TILE_ROWS, range(1, MAX_SPLITS + 1))
    plans = [plan for fields in every if is_valid(problem, plan := GemmPlan(*fields))]
    plans.sort(key=functools.partial(estimated_clocks, problem))
    first = sorted(plans, key=functools.partial(rank, problem))[:1]
    return tuple(dict.fromkeys(first + plans))


def estimated_clocks(problem: Problem, plan: GemmPlan) -> float:
    """A tile is bound by its matrix instructions or by its loads. This only ranks plans."""
    units, rows = problem.architecture.compute_units, plan.all_rows(problem)
    turns = math.ceil(plan.tiles(problem) * plan.splits / units)
    blocks = plan.split(problem).length // BLOCK_SIZE
    tokens = min(plan.tokens, card.tokens_a_weight(problem))
    multiplying = plan.accumulators(problem) / 16 * _MFMA_CLOCKS[card.operand_bits(problem)]
    loaded_bytes = rows * BLOCK_SIZE * card.WEIGHT_BYTES + tokens * stage.block_bytes(problem)
    ends = 2.0 * card.MEMORY_LATENCY + plan.accumulators(problem) * _EPILOGUE_CLOCKS_AN_ACCUMULATOR
    if plan.splits > 1:
        partial_bytes = (1 + plan.splits) * plan.tokens * rows * 4
        ends += card.SPLIT_LATENCY + partial_bytes / _BYTES_A_CLOCK
    weight_bytes = card.active_weights(problem) * problem.n * rows / plan.rows * problem.k
    parts = (
        turns * blocks * multiplying,
        turns * blocks * loaded_bytes / _BYTES_A_CLOCK,
        weight_bytes * card.WEIGHT_BYTES / (units * card.MEMORY_BYTES_A_CLOCK),
    )
    # The three overlap, but never perfectly.
    return (7 * max(parts) + sum(parts)) / 8 + ceil_div(turns, plan.resident(problem)) * ends


def rank(problem: Problem, plan: GemmPlan) -> tuple[bool, bool, float]:
    """The rules take the lowest. With many tokens, a full card and a lean loop come before cost."""
    tiles = [tile for start, tile in _MIN_TILES.items() if card.tokens_a_weight(problem) >= start]
    has_every_row = plan.rows >= problem.n
    is_lean = all(
        plan.tokens >= tokens and (plan.all_rows(problem) >= rows or has_every_row)
        for tokens, rows in tiles
    )
    fills_card = not tiles or card.fills_card(problem, plan.tiles(problem) * plan.splits)
    return not fills_card, not is_lean, estimated_clocks(problem, plan)


def projection(
    problem: Problem,
    plan: GemmPlan,
    *,
    gathers: bool = False,
    pairs_a_row: int = 1,
    rounds_output: bool = False,
) -> Step:
    """With experts, the first GEMM `gathers` its input, and may round its output for the second."""
    operation = problem.operation._replace(norm=False, residual=False, weighs_input=False)
    if not rounds_output:  # The input is rounded already, so layers can share this kernel.
        operation = operation._replace(rotate=False, static_scale=False)
    row_groups, xcds = ceil_div(problem.n, plan.rows), problem.architecture.xcds
    experts = problem.routing.experts if problem.routing else 1

    def groups(rows: int) -> int:
        """At most: each expert's last one may hold a single pair."""
        return min((rows + experts * (plan.tokens - 1)) // plan.tokens, rows)

    code = program(
        "mxfp4_tiled",
        "gemm.hip",
        replace(problem, operation=operation),
        TILE=_TILE,
        WAVES=_WAVES,
        WAVES_A_SIMD=plan.resident(problem),
        TOKENS=plan.tokens,
        ROWS=plan.rows // _WAVES,
        SPLITS=plan.splits,
        STAGE_BLOCKS=plan.stage_blocks(problem),
        STAGES=plan.stages(problem),
        DEPTH=plan.depth(problem),
        COVERED_BLOCKS=plan.splits * plan.split(problem).length // BLOCK_SIZE,
        ROW_GROUPS=row_groups,
        XCDS=xcds,
        BAND=_BAND,
        STREAM_WEIGHTS=card.input_rows(problem) <= experts * min(plan.tokens, 64),
        GATHERS=gathers,
        PAIRS_A_ROW=pairs_a_row,
        ROUNDS_OUTPUT=rounds_output,
    )
    width = plan.splits * row_groups
    partials = width * plan.tokens * plan.all_rows(problem)
    return Step(code, _WAVES, groups, width, xcds, row_groups * (plan.splits > 1), partials)


def steps(problem: Problem, plan: GemmPlan) -> dict[str, Step]:
    first = {"stage": stage.for_gemm(problem)} if stage.has_work(problem) else {}
    return first | {"linear": projection(problem, plan)}
