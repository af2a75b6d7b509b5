"""stream.cu, after prepare_input.cu: every FP8 product, gates, and sorted experts."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.cuda import cost, experts, prepare_input, programs
from mxfp4_linear.kernels.cuda.call import Call
from mxfp4_linear.kernels.cuda.plans import (
    MAX_CLUSTER_BLOCKS,
    MAX_QUEUE,
    STEP,
    CudaPlan,
    Launch,
    fits_float8,
    is_hopper,
    matrix_rows,
    needs_whole_tokens,
    shared_limit,
    token_tiles,
    type_of_16_bits,
)
from mxfp4_linear.kernels.cuda.stream.resources import CHUNK, StreamResources
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime import nvidia
from mxfp4_linear.kernels.runtime.compiler import Program
from mxfp4_linear.kernels.runtime.split_k import SplitK, split_k
from mxfp4_linear.weights.packed import ScaleSpread

# (tiles for each warp, row warps, teams of those that divide K)
_WARPS = ((1, 8, 1), (1, 12, 1), (1, 16, 1), (2, 8, 1), (1, 4, 2), (1, 4, 4), (1, 8, 2))
_HEIGHTS = (8, *range(16, 257, 16))
_MANY_TOKENS = 64  # in a tile. With fewer, memory is the limit
_ROOM_TO_PREPARE = 4096  # bytes of shared memory, for a block of prepare_input.cu
_MAX_STAGES = 6
_MIN_TOKENS = 8  # below this decode.cu is faster, wherever it can run
_MAX_K = 1 << 22  # keeps the tile scheduler's products within 32 bits


@dataclass(frozen=True)
class StreamPlan(StreamResources):
    """Experts run both projections by one plan."""

    kernel: ClassVar[str] = "stream"
    sorts_pairs: ClassVar[bool] = True

    def projections(self, problem: Problem) -> list[tuple[Problem, CudaPlan]]:
        if problem.routing:
            return [(problem, self), (experts.down_problem(problem), self)]
        if not self._may_be_wide(problem):
            return [(problem, self)]
        again = replace(problem, spread=ScaleSpread.FITS_BFLOAT16)
        return [(problem, self), (again, _best(again))]

    def _may_be_wide(self, problem: Problem) -> bool:
        """Whether a token may not fit E5M2, so that the call must be ready to run again."""
        return self.float8 and problem.operation.scheme.rounds_to_mxfp4

    def is_valid(self, problem: Problem) -> bool:
        return self.can_project(problem) and (
            problem.routing is None or self.can_project(experts.down_problem(problem))
        )

    def suits(self, problem: Problem) -> bool:
        return (
            is_hopper(problem)
            and self.float8 in _operands(problem)
            and self.row_warps % 4 == 0
            and self.warps in (8, 12, 16)
            and self.tokens in range(8, 257, 8)
            and (self.tiles == 1 or not (self.float8 or self.tma_stores))
            and (not self.tma_stores or problem.n % 8 == 0)  # TMA takes rows of whole 16 bytes
            and self.depth > self.float8  # that loop loads from the next chunk
            and 3 <= self.stages <= MAX_QUEUE
            and 1 <= self.blocks <= problem.architecture.compute_units
            and problem.k <= _MAX_K
            and self.needed_registers <= self.registers
            and (not self.divides_k or self._suits_teams(problem))
        )

    def _suits_teams(self, problem: Problem) -> bool:
        is_one_wave = self.is_one_wave(problem)
        return is_one_wave and not self.stream_k and self.partial_sum_bytes <= self.queue_bytes

    def is_one_wave(self, problem: Problem) -> bool:
        tiles = self.tile_count(problem.tokens, matrix_rows(problem))
        return problem.routing is None and tiles <= self.resident_tiles(problem.architecture)

    def heights(self, problem: Problem) -> tuple[int, ...]:
        """The tokens of the kernel's three loops. Only experts' tiles differ in height."""
        eighths = (3, 6, 8) if problem.routing else (8, 8, 8)
        return tuple(round_up(self.tokens * each // 8, 8) for each in eighths)

    def programs(self, problem: Problem) -> list[Program]:
        operand = "float8" if self.float8 else type_of_16_bits(problem)
        heights = self.heights(problem)
        settings = programs.matrix_settings(problem, self, operand) | {
            "ALIGNED_N": problem.n % 8 == 0,
            "STAGES": self.stages,
            "MIN_TOKENS": heights[0],
            "MIDDLE_TOKENS": heights[1],
            "WORDS": self.words,
            "TMA_STORES": self.tma_stores,
            "IN_FLIGHT": min(self.in_flight, self.depth),
            "FEW_TOKENS": self.float8 and self.tokens < _MANY_TOKENS,
            "LAUNCH_REGISTERS": self.launch_registers,
            "REGISTERS": self.registers,
            "FETCHING_REGISTERS": self.fetching_registers,
            "SHARED_BYTES": self.shared_bytes,
        }
        wgmma = programs.wgmma_header(problem, operand, heights)
        return [
            prepare_input.program(problem, self, operand, True),
            programs.program("stream/stream", problem, settings, self.splits, wgmma),
        ]

    def split(self, k: int) -> SplitK:
        return split_k(k, self.chunk, self.splits)

    def tile_tokens(self, tokens: int) -> int:
        """A tile starts where the swizzle does."""
        return round_up(super().tile_tokens(tokens), 8)

    def input_steps(self, problem: Problem) -> int:
        return round_up(problem.k, self.chunk) // STEP

    def prepared_row_bytes(self, problem: Problem) -> int:
        return self.input_steps(problem) * STEP * self.operand_bytes

    def call_fields(self, problem: Problem, tokens: int) -> dict[str, int]:
        fields = super().call_fields(problem, tokens) | prepare_input.call_fields(problem, tokens)
        return fields | {"flag_count": self.stream_k * self.blocks * self.warps}

    def scratch_parts(self, problem: Problem, rows: int) -> dict[str, int]:
        parts = super().scratch_parts(problem, rows)
        if self.stream_k:
            sums = self.blocks * self.rows * self.tokens
            parts |= {"flags": self.blocks * self.warps * 4, "partials": sums * 4}
        return parts | ({"has_wide_tokens": 4} if self._may_be_wide(problem) else {})

    def grid(self, problem: Problem, tokens: int) -> int:
        if self.stream_k or problem.routing:
            return self.blocks
        blocks = super().grid(problem, tokens)
        return blocks if self.divides_k else min(self.blocks, blocks)

    def launches(self, problem: Problem, call: Call) -> list[Launch]:
        shape = self.grid(problem, call.tokens), self.threads, self.exclusive_bytes
        return [
            prepare_input.launch(problem, self, call, self.float8 or not call.has_wide_tokens),
            Launch(*shape, pdl=True),
        ]

    def tensor_maps(self, problem: Problem, call: Call, device_index: int) -> tuple[bytes, ...]:
        """Codes are [tile of 16 rows][line][128 bytes]. K's padding is left out, and reads as 0."""
        gated, n, k = problem.operation.gated, problem.n, problem.k
        sizes = 128, k // 16, round_up(n, 32) // 16 * (call.experts or 1)
        box = 128, self.chunk // 16, self.rows // (32 if gated else 16)
        layout = sizes, (128, round_up(k, CHUNK) * 8), box
        weight = gate = outputs = nvidia.tensor_map(device_index, call.weight[0], *layout)
        if gated:
            gate = nvidia.tensor_map(device_index, call.gate[0], *layout)
        if self.tma_stores:
            lines = (2 * n, call.prepared_rows), (2 * n,), (64 if gated else 128, 8)
            outputs = nvidia.tensor_map(device_index, call.y, *lines)
        return weight, gate, outputs

    def family(self, problem: Problem) -> str:
        kind = "grouped" if problem.routing else "teams" if self.divides_k else "stream"
        return f"{kind}_{'float8' if self.float8 else '16_bits'}"

    def work(self, problem: Problem) -> cost.Work:
        tiles = cost.token_tiles(problem, self.heights(problem))
        work = prepare_input.with_its_work(
            problem, self.common_work(problem, tiles), self.operand_bytes
        )
        input_bytes = self.k_warps * tiles.height * STEP * self.operand_bytes
        work = work._replace(
            rounds=work.rounds / self.k_warps,
            rounds_ahead=min(2 * self.depth, self.stages) - 1,
            round_kilobytes=work.round_kilobytes + input_bytes / 1000,
            has_short_groups=self.float8 and self.words < 4,
            may_run_again=self._may_be_wide(problem),
        )
        count, blocks = work.tile_count, self.blocks
        if not (self.stream_k and count % blocks):
            return work
        is_even = blocks % count == 0
        waves = math.ceil(count / blocks) + (not is_even)
        return work._replace(
            waves=waves,
            rounds=2 * math.ceil(count * work.rounds / 2 / blocks) / waves,
            peers=min(math.ceil(blocks / count) - is_even, ceil_div(problem.k, CHUNK) - 1),
        )


def _operands(problem: Problem) -> tuple[bool, ...]:
    """The values that `float8` may have. w4a4 pays two more launches for it, and experts four."""
    if fits_float8(problem) and problem.operation.scheme.scales_tokens:
        return (True,)
    return (True, False) if fits_float8(problem) and not problem.routing else (False,)


@functools.lru_cache(maxsize=256)
def _best(problem: Problem) -> StreamPlan:
    return min(_plans(problem), key=lambda plan: plan.microseconds(problem))


def candidates(problem: Problem) -> Iterator[StreamPlan]:
    if problem.tokens >= _MIN_TOKENS or needs_whole_tokens(problem):
        yield from _plans(problem)


def _plans(problem: Problem) -> Iterator[StreamPlan]:
    architecture, is_dense = problem.architecture, problem.routing is None
    splits = range(1, 1 + (MAX_CLUSTER_BLOCKS if is_dense else 1))
    options = itertools.product(_heights(problem), _WARPS, splits, _operands(problem))
    for tokens, warps, count, float8 in options:
        tiling = tokens, *warps, count
        plan = _tiling(architecture, tiling, is_dense, float8, float8 and problem.n % 8 == 0)
        if plan and plan.is_valid(problem):
            yield from _schedules(problem, plan)


def _heights(problem: Problem) -> list[int]:
    if not (routing := problem.routing):
        return list(token_tiles(problem.tokens, _HEIGHTS))
    # From the mean of an expert's tokens to a size that few exceed, and even parts of those.
    mean = problem.tokens * routing.top_k / routing.experts
    usual = min(mean + 2 * math.sqrt(mean) + 1, problem.tokens)
    return [tile for tile in _HEIGHTS if min(0.7 * usual, 96) <= tile < 1.5 * usual + 16]


@functools.cache
def _tiling(
    card: Architecture, tiling: tuple[int, ...], is_dense: bool, float8: bool, tma_stores: bool
) -> StreamPlan | None:
    """With queues that fill shared memory. TMA's stores gain nothing beside 16-bit operands."""
    tokens, tiles, row_warps, k_warps, splits = tiling
    plan = StreamPlan(
        *(tokens, tiles, row_warps, k_warps, splits),
        depth=2,
        prefetch=int(is_dense),
        overlap=True,
        stages=3,
        float8=float8,
        stream_k=False,
        blocks=card.compute_units,
        tma_stores=tma_stores,
    )
    # With fewer registers to spare, the compiler serializes the 16-bit instructions.
    if plan.registers < plan.needed_registers + (0 if float8 else 8 * tiles):
        return None
    if plan.shared_bytes > shared_limit(card):
        return _tiling(card, tiling, is_dense, float8, False) if tma_stores else None
    # Where memory is the limit, a deep ring keeps it busy while x is prepared.
    is_deep = float8 and (tokens < _MANY_TOKENS or not is_dense)
    steps = ("depth", 3), ("stages", 4), ("depth", plan.in_flight + 1), ("stages", _MAX_STAGES)
    for field, most in (*steps, ("depth", MAX_QUEUE * is_deep)):
        while getattr(plan, field) < most:
            longer = replace(plan, **{field: getattr(plan, field) + 1})
            if longer.shared_bytes > shared_limit(card) - _ROOM_TO_PREPARE * (most == MAX_QUEUE):
                break
            plan = longer
    return plan


def _schedules(problem: Problem, plan: StreamPlan) -> Iterator[StreamPlan]:
    """Whole tiles, stream-K over all SMs, and the most even cut of each tile that fits them."""
    yield plan
    if plan.divides_k:
        return
    if problem.k > CHUNK:
        yield replace(plan, stream_k=True)
    tiles = plan.tile_count(problem.tokens, matrix_rows(problem))
    parts = min(plan.blocks // tiles, ceil_div(problem.k, CHUNK))
    if parts > 1 and problem.routing is None:
        yield replace(plan, stream_k=True, blocks=tiles * parts)
