"""The plan of stream.cu, with its registers and shared memory."""

from dataclasses import dataclass
from typing import ClassVar

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.cuda.plans import (
    CHUNK,
    REGISTERS_PER_SM,
    ROW_TERMS_BYTES,
    STEP,
    WgmmaPlan,
    matrix_rows,
)
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime.split_k import SplitK, split_k


@dataclass(frozen=True)
class StreamPlan(WgmmaPlan):
    """source/stream.cu, after source/prepare_input.cu. `depth` counts chunks.

    Experts run both projections by this plan, between source/sort_pairs.cu and source/combine.cu.
    """

    kernel: ClassVar[str] = "stream"

    float8: bool
    spans: int  # float8 instructions that share a tile's tokens, to save registers
    decodes_ahead: bool  # the next float8 step, during the instructions of this one
    stream_k: bool  # whether blocks share the last tiles by cutting K
    blocks: int

    @property
    def threads(self) -> int:
        return 32 * self.warps + 128

    @property
    def chunk(self) -> int:
        """The elements of K in one stage of weights."""
        return CHUNK * self.k_warps

    @property
    def divides_k(self) -> bool:
        """Among teams or a cluster. A block then has one tile."""
        return self.k_warps * self.splits > 1

    @property
    def span(self) -> int:
        return self.tokens // self.spans

    @property
    def operand_bytes(self) -> int:
        return 1 if self.float8 else 2

    @property
    def fetching_registers(self) -> int:
        return 40 if self.warps == 8 else 32

    @property
    def needed_registers(self) -> int:
        """What a multiplying thread needs without spilling."""
        sums = self.tiles * self.tokens // 2
        if self.float8:
            return sums + self.span // 2 + 28 * self.decodes_ahead + 36 + 2 * self.tiles
        return sums + 24 * self.tiles + 28

    @property
    def bound_threads(self) -> int:
        """A launch bound that leaves spare registers free, for blocks of prepare_input.cu."""
        # The compiler holds each instruction to the registers that a thread has at launch.
        most = REGISTERS_PER_SM // round_up(self.span // 2 + 30, 8) // 128 * 128
        bounds = range(min(most, 768), self.threads, -128)
        enough = (each for each in bounds if self._registers(each) >= self.needed_registers + 8)
        return next(enough, self.threads)

    @property
    def registers(self) -> int:
        """Of a multiplying thread, once the fetching warpgroup has given up its own."""
        return self._registers(self.bound_threads)

    def _registers(self, bound_threads: int) -> int:
        total = REGISTERS_PER_SM // bound_threads // 8 * 8 * self.threads
        return (total - 128 * self.fetching_registers) // (32 * self.warps) // 8 * 8

    @property
    def has_room(self) -> bool:
        """For whole octets of tokens in each instruction, and for its sums in the registers."""
        return self.tokens % (8 * self.spans) == 0 and self.needed_registers <= self.registers

    @property
    def weight_stage_bytes(self) -> int:
        return round_up(self.rows * self.chunk * 17 // 32, 1024)

    @property
    def queue_bytes(self) -> int:
        inputs = self.stages * self.k_warps * self.tokens * STEP * self.operand_bytes
        return inputs + self.depth * self.weight_stage_bytes

    @property
    def partial_sum_bytes(self) -> int:
        """What source/team_sums.cuh takes of the queues."""
        teams, octets = self.k_warps * self.splits, self.tokens // 8
        own_octets = ceil_div(octets, teams)
        return ceil_div(octets, own_octets * self.splits) * teams * own_octets * self.rows * 32

    @property
    def shared_bytes(self) -> int:
        boxes = self.warps // 4 * min(self.tokens, 32) * (128 * self.tiles + 16)
        headers = 2 * (48 + self.rows * (ROW_TERMS_BYTES + 2) + 8 * self.tokens)
        return round_up(self.queue_bytes + boxes + headers + 416, 1024)

    def split(self, k: int) -> SplitK:
        return split_k(k, self.chunk, self.splits)

    def is_one_wave(self, problem: Problem) -> bool:
        tiles = self.tile_count(problem.tokens, matrix_rows(problem))
        return problem.routing is None and tiles <= self.resident_tiles(problem.architecture)

    def heights(self, problem: Problem) -> tuple[int, int, int]:
        """The tokens of the kernel's three loops. Only experts' tiles differ in height."""
        if problem.routing is None:
            return self.tokens, self.tokens, self.tokens
        fewest, middle = (
            next(
                height
                for height in range(round_up(self.tokens * eighths // 8, 8), self.tokens + 1, 8)
                if height % (8 * ceil_div(height, self.span)) == 0
            )
            for eighths in (3, 6)
        )
        return fewest, middle, self.tokens

    def tile_tokens(self, tokens: int) -> int:
        """A tile starts where the swizzle does."""
        return round_up(super().tile_tokens(tokens), 8)

    def grid(self, problem: Problem, tokens: int) -> int:
        if self.stream_k or problem.routing:
            return self.blocks
        blocks = self.tile_count(tokens, matrix_rows(problem)) * self.splits
        return blocks if self.divides_k else min(self.blocks, blocks)
