"""decode.cu: up to 32 tokens in one launch, on Ampere and later."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.cuda import cost, programs
from mxfp4_linear.kernels.cuda.call import Call
from mxfp4_linear.kernels.cuda.plans import (
    HALF_SM_BYTES,
    MAX_CLUSTER_BLOCKS,
    REGISTERS_PER_SM,
    ROW_TERMS_BYTES,
    STEP,
    CudaPlan,
    Launch,
    first_valid,
    is_hopper,
    matrix_rows,
    needs_whole_tokens,
    resident_clusters,
    shared_limit,
    transforms_input,
    type_of_16_bits,
)
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime.compiler import Program
from mxfp4_linear.kernels.runtime.split_k import split_k

MAX_TOKENS = 32
_MAX_WEIGHTS_TO_SHARE = 20_000_000
_MIN_TOKENS_TO_STREAM = 8
_MAX_ROUNDS_TO_STREAM = 7  # each takes a barrier, which in a longer loop costs more than it gains
_TOKEN_TABLE_BYTES = 1280  # TokenTable, in decode_input.cuh
_WHOLE_TOKENS_REGISTERS = 80


@dataclass(frozen=True)
class DecodePlan(CudaPlan):
    kernel: ClassVar[str] = "decode"
    holds_whole_tokens: ClassVar[bool] = False

    chunk_steps: int  # steps of x in shared memory at a time

    @property
    def shared_bytes(self) -> int:
        queues = self.warps * self.ring_bytes + self.chunk_steps * self.tokens * STEP * 2
        return self.rows * ROW_TERMS_BYTES + max(queues, self.partial_sum_bytes)

    def suits(self, problem: Problem) -> bool:
        return self._fits(problem) and self.chunk_steps >= 1 and not needs_whole_tokens(problem)

    def _fits(self, problem: Problem) -> bool:
        if problem.routing:
            takes_its_tokens = self.tokens in (1, 2, 4, 8) and self.splits == 1
        else:
            takes_its_tokens = self.tokens == problem.tokens <= MAX_TOKENS
        return (
            takes_its_tokens
            and not (problem.operation.gated and self.row_warps % 2)
            and (is_hopper(problem) or (self.splits == 1 and not self.overlap))
        )

    def blocks_on_an_sm(self, problem: Problem) -> int:
        """Keeping to half an SM lets the next layer move in beside this one.

        That saves about a microsecond, but spreads blocks unevenly, which costs a large layer more.
        """
        sums = self.tiles * max(self.tokens, 8) // 2
        registers = 56 + sums + 12 * problem.operation.scheme.rounds_to_mxfp4  # or it spills
        return 1 + (
            matrix_rows(problem) * problem.k <= _MAX_WEIGHTS_TO_SHARE
            and self.shared_bytes <= HALF_SM_BYTES
            and 32 * round_up(self.warps, 4) * registers <= REGISTERS_PER_SM // 2
        )

    def streams_input(self, problem: Problem) -> bool:
        """Whether it starts to multiply before all of x has arrived."""
        steps = self.split(problem.k).length // STEP
        return (
            not (self.holds_whole_tokens or transforms_input(problem))
            and self.tokens >= _MIN_TOKENS_TO_STREAM
            and steps <= min(self.chunk_steps, _MAX_ROUNDS_TO_STREAM * self.k_warps)
        )

    def programs(self, problem: Problem) -> list[Program]:
        settings = programs.matrix_settings(problem, self, type_of_16_bits(problem)) | {
            "MIN_BLOCKS": self.blocks_on_an_sm(problem),
            "WHOLE_TOKENS": self.holds_whole_tokens,
            "STREAMS_INPUT": self.streams_input(problem),
        }
        return [programs.program("decode/decode", problem, settings, self.splits)]

    def input_steps(self, problem: Problem) -> int:
        return self.chunk_steps

    def launches(self, problem: Problem, call: Call) -> list[Launch]:
        is_alone = is_hopper(problem) and self.blocks_on_an_sm(problem) == 1
        shared = self.exclusive_bytes if is_alone else self.shared_bytes
        return [Launch(self.grid(problem, call.tokens), self.threads, shared, self.overlap)]

    def family(self, problem: Problem) -> str:
        return "decode"

    def work(self, problem: Problem) -> cost.Work:
        tiles = cost.token_tiles(problem, (self.tokens,))
        work = self.common_work(problem, tiles)
        held = self.chunk_steps if self.holds_whole_tokens else int(work.rounds)
        return work._replace(
            rounds=math.ceil(work.rounds / self.k_warps),
            has_whole_sm=self.blocks_on_an_sm(problem) == 1,
            input_blocks=4 * held * tiles.height,
            input_passes=math.ceil(4 * held * tiles.height / self.threads),
            restarts=ceil_div(held, self.chunk_steps) - 1,
        )


@dataclass(frozen=True)
class WholeTokensPlan(DecodePlan):
    """With all of K in shared memory, for what needs a whole token at once."""

    kernel: ClassVar[str] = "decode_whole_tokens"
    holds_whole_tokens: ClassVar[bool] = True

    blocks_per_sm: int

    @property
    def shared_bytes(self) -> int:
        return _TOKEN_TABLE_BYTES + super().shared_bytes

    def suits(self, problem: Problem) -> bool:
        registers = self.blocks_per_sm * 32 * round_up(self.warps, 4) * _WHOLE_TOKENS_REGISTERS
        return (
            self._fits(problem)
            and self.chunk_steps == whole_token_steps(problem)
            and self.threads >= 4 * self.tokens  # a quad for each token
            and 1 <= self.blocks_per_sm <= 4
            and registers <= REGISTERS_PER_SM
            and self.blocks_per_sm * (self.shared_bytes + 1024) <= 2 * (HALF_SM_BYTES + 1024)
        )

    def blocks_on_an_sm(self, problem: Problem) -> int:
        return self.blocks_per_sm

    def grid(self, problem: Problem, tokens: int) -> int:
        """For experts, `tokens` counts pairs, and each has blocks of its own."""
        return super().grid(problem, 1) * (tokens if problem.routing else 1)

    def family(self, problem: Problem) -> str:
        return "few_pairs" if problem.routing else "whole_tokens"

    def work(self, problem: Problem) -> cost.Work:
        work, slots = super().work(problem), self.resident_tiles(problem.architecture)
        if problem.routing is None:
            return work
        neighbours = min(self.blocks_per_sm, math.ceil(work.tile_count / slots))
        return work._replace(
            waves=cost.waves(problem, work.tile_count, slots * neighbours),
            warps_per_scheduler=ceil_div(self.warps * neighbours, 4),
            round_kilobytes=neighbours * work.round_kilobytes,
        )


def whole_token_steps(problem: Problem) -> int:
    """The `chunk_steps` that hold all of K: of x, and of a norm's weight and residual."""
    return ceil_div(problem.k, STEP) * (1 + problem.operation.norm + problem.operation.residual)


def candidates(problem: Problem) -> Iterator[DecodePlan]:
    if problem.routing or problem.tokens > MAX_TOKENS:
        return
    warps_and_depths = [(16, 2), (16, 3), (8, 4)]
    if not is_hopper(problem):  # with less shared memory, and no other kernel
        warps_and_depths += [(8, 2), (4, 4)]
    elif transforms_input(problem) and problem.tokens > 8:  # small enough to share an SM
        warps_and_depths += [(8, 2)]
    counts = range(1, 1 + (MAX_CLUSTER_BLOCKS if is_hopper(problem) else 1))
    for tiles, splits, (warps, depth) in itertools.product((1, 2), counts, warps_and_depths):
        split = split_k(problem.k, STEP, splits)
        steps = split.length // STEP
        # As few rows to a block as give each SM at most one block.
        row_blocks = resident_clusters(problem.architecture, splits)
        wanted = ceil_div(matrix_rows(problem), 16 * tiles * row_blocks)
        row_warps = min(round_up(wanted, 2 if problem.operation.gated else 1), warps)
        plan = DecodePlan(
            tokens=problem.tokens,
            tiles=tiles,
            row_warps=row_warps,
            k_warps=min(warps // row_warps, steps),
            splits=splits,
            depth=depth,
            prefetch=32 // (warps * tiles),
            overlap=is_hopper(problem),
            chunk_steps=steps,
        )
        if needs_whole_tokens(problem):
            fields = asdict(replace(plan, chunk_steps=whole_token_steps(problem)))
            shares = range(plan.blocks_on_an_sm(problem), 0, -1)
            yield from first_valid(
                problem, (WholeTokensPlan(**fields, blocks_per_sm=count) for count in shares)
            )
            continue
        room = shared_limit(problem.architecture) - plan.rows * ROW_TERMS_BYTES
        steps_that_fit = (room - plan.warps * plan.ring_bytes) // (plan.tokens * STEP * 2)
        if split.count == splits and steps_that_fit >= plan.k_warps:
            yield replace(plan, chunk_steps=ceil_div(steps, ceil_div(steps, steps_that_fit)))
