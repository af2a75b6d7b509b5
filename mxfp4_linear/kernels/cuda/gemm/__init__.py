"""gemm.cu: `wgmma` on 16-bit operands. It reads x as it is, so a plain call is one launch."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.cuda import cost, prepare_input, programs
from mxfp4_linear.kernels.cuda.call import Call
from mxfp4_linear.kernels.cuda.plans import (
    MAX_CLUSTER_BLOCKS,
    MAX_QUEUE,
    REGISTERS_PER_SM,
    ROW_TERMS_BYTES,
    STEP,
    CudaPlan,
    Launch,
    first_valid,
    fits_float8,
    is_hopper,
    needs_whole_tokens,
    token_tiles,
    transforms_input,
    type_of_16_bits,
)
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime import nvidia
from mxfp4_linear.kernels.runtime.compiler import Program

_HEIGHTS = (16, 24, *range(32, 257, 16))
_MAX_SCRATCH_SPLIT_TOKENS = 1024
# (tiles for each warp, row warps, K warps)
_WARPS = [(1, 4, 1), (1, 4, 2), (1, 4, 4), (1, 8, 1), (1, 8, 2), (1, 12, 1), (1, 16, 1)]
_WARPS += [(2, 4, 2), (2, 8, 1)]
# (steps of weights, steps of x), the longest first
_QUEUE_LENGTHS = ((6, 6), (4, 4), (3, 3), (3, 2))


@dataclass(frozen=True)
class GemmPlan(CudaPlan):
    kernel: ClassVar[str] = "gemm"
    splits_in_scratch: ClassVar[bool] = False

    stages: int  # steps of x in shared memory

    @property
    def k_parts(self) -> int:
        return self.splits * self.k_warps

    @property
    def shared_bytes(self) -> int:
        header = round_up(self.rows * ROW_TERMS_BYTES + 128 + 16 * self.stages * self.k_warps, 1024)
        queues = self.stages * self.k_warps * self.tokens * STEP * 2 + self.warps * self.ring_bytes
        return header + max(queues, self.partial_sum_bytes if self.k_parts > 1 else 0)

    def suits(self, problem: Problem) -> bool:
        registers = self.tokens * self.tiles // 2 + 32 + 16 * self.tiles  # or it spills
        tiles = self.tile_count(problem.tokens, problem.n)
        return (
            is_hopper(problem)
            and not problem.operation.gated
            and self.tokens in _HEIGHTS
            and self.row_warps % 4 == 0
            and 2 <= self.stages <= MAX_QUEUE
            and registers <= min(REGISTERS_PER_SM // self.threads, 255)
            and (self.k_parts == 1 or tiles <= self.resident_tiles(problem.architecture))
        )

    def programs(self, problem: Problem) -> list[Program]:
        operand, is_staged = type_of_16_bits(problem), transforms_input(problem)
        settings = programs.matrix_settings(problem, self, operand) | {
            "STAGES": self.stages,
            "STAGED": is_staged,
            "SCRATCH_SPLIT": self.splits_in_scratch,
        }
        cluster = 1 if self.splits_in_scratch else self.splits
        wgmma = programs.wgmma_header(problem, operand, [self.tokens])
        gemm = programs.program("gemm/gemm", problem, settings, cluster, wgmma)
        return [prepare_input.program(problem, self, operand, False), gemm] if is_staged else [gemm]

    def input_steps(self, problem: Problem) -> int:
        return ceil_div(problem.k, STEP)

    def prepared_row_bytes(self, problem: Problem) -> int:
        return 2 * problem.k * transforms_input(problem)

    def call_fields(self, problem: Problem, tokens: int) -> dict[str, int]:
        return super().call_fields(problem, tokens) | prepare_input.call_fields(problem, tokens)

    def grid(self, problem: Problem, tokens: int) -> int:
        """Blocks are persistent, unless K is divided."""
        blocks = super().grid(problem, tokens)
        return blocks if self.k_parts > 1 else min(blocks, problem.architecture.compute_units)

    def launches(self, problem: Problem, call: Call) -> list[Launch]:
        is_staged = transforms_input(problem)
        shape = self.grid(problem, call.tokens), self.threads, self.exclusive_bytes
        gemm = Launch(*shape, self.overlap or is_staged)
        return [prepare_input.launch(problem, self, call), gemm] if is_staged else [gemm]

    def tensor_maps(self, problem: Problem, call: Call, device_index: int) -> tuple[bytes, ...]:
        start, sizes = (
            call.scratch if transforms_input(problem) else call.x,
            (2 * call.k, call.tokens),
        )
        return (nvidia.tensor_map(device_index, start, sizes, sizes[:1], (128, call.tile_tokens)),)

    def family(self, problem: Problem) -> str:
        return self.kernel

    def work(self, problem: Problem) -> cost.Work:
        work = self.common_work(problem, cost.token_tiles(problem, (self.tokens,)))
        work = work._replace(
            rounds_ahead=min(self.depth, self.stages - 1),
            round_kilobytes=work.round_kilobytes + self.k_warps * self.tokens * STEP * 2 / 1000,
        )
        return prepare_input.with_its_work(problem, work, 2) if transforms_input(problem) else work


@dataclass(frozen=True)
class ScratchSplitPlan(GemmPlan):
    """With splits that meet in scratch memory, and then split_k_reduce.cu.

    That costs a launch, but can use the SMs that clusters would leave idle.
    """

    kernel: ClassVar[str] = "gemm_scratch_split"
    splits_in_scratch: ClassVar[bool] = True
    max_splits: ClassVar[int] = 8

    gather_tokens: int  # that one block of split_k_reduce.cu takes
    gather_warps: int  # of 32 rows each

    def resident_tiles(self, architecture: Architecture) -> int:
        return architecture.compute_units // self.splits

    def suits(self, problem: Problem) -> bool:
        return (
            not transforms_input(problem)  # a third launch would cost the host too much
            and self.splits > 1
            and (self.gather_tokens, self.gather_warps) == (16, 4)
            and super().suits(problem)
        )

    def programs(self, problem: Problem) -> list[Program]:
        settings = programs.matrix_settings(problem, self, type_of_16_bits(problem))
        settings |= {"TOKENS": self.gather_tokens, "TILES": 2, "ROW_WARPS": self.gather_warps}
        settings |= {"K_WARPS": 1, "DEPTH": 1}
        reduce = programs.program("gemm/split_k_reduce", problem, settings)
        return [*super().programs(problem), reduce]

    def scratch_parts(self, problem: Problem, rows: int) -> dict[str, int]:
        return {"scratch": self.splits * rows * round_up(problem.n, 32) * 4}

    def launches(self, problem: Problem, call: Call) -> list[Launch]:
        threads = 32 * self.gather_warps
        blocks = ceil_div(call.tokens, self.gather_tokens) * ceil_div(problem.n, threads)
        return [*super().launches(problem, call), Launch(blocks, threads, 0, True)]


def candidates(problem: Problem) -> Iterator[GemmPlan]:
    is_for_decode = problem.tokens < _HEIGHTS[0] and not needs_whole_tokens(problem)
    is_for_float8 = fits_float8(problem) and problem.operation.scheme.scales_tokens
    if problem.routing or is_for_decode or is_for_float8:
        return
    for tokens, (tiles, row_warps, k_warps) in itertools.product(
        token_tiles(problem.tokens, _HEIGHTS), _WARPS
    ):
        tile_count = ceil_div(problem.tokens, tokens) * ceil_div(problem.n, 16 * tiles * row_warps)
        for kind, splits in _divisions_of_k(problem, tile_count):
            tiling = functools.partial(kind, tokens, tiles, row_warps, k_warps, splits)
            plans = (
                tiling(depth, prefetch=4, overlap=True, stages=stages)
                for depth, stages in _QUEUE_LENGTHS
            )
            yield from first_valid(problem, plans)


def _divisions_of_k(
    problem: Problem, tile_count: int
) -> Iterator[tuple[Callable[..., GemmPlan], int]]:
    """Yield a kind of plan and its number of splits."""
    most = problem.architecture.compute_units // tile_count
    yield from ((GemmPlan, 1 + more) for more in range(max(min(most, MAX_CLUSTER_BLOCKS), 1)))
    if problem.tokens > _MAX_SCRATCH_SPLIT_TOKENS:
        return
    most = min(most, ScratchSplitPlan.max_splits)
    in_scratch = functools.partial(ScratchSplitPlan, gather_tokens=16, gather_warps=4)
    # K may not divide into the most. Two splits gain nothing, since clusters of two fit anywhere.
    yield from ((in_scratch, splits) for splits in (most, most - 1) if splits > 2)
