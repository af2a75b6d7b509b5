"""The kernels' plans, and the resources that follow from them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Plan, Problem
from mxfp4_linear.kernels.runtime.split_k import SplitK, split_k

STEP = 128  # elements of K that a warp takes at once
CHUNK = 2 * STEP  # that stream.cu copies at once
ROW_TERMS_BYTES = 16
HALF_SM_BYTES = (
    113 * 1024
)  # the shared memory of each of two blocks on a Hopper multiprocessor (SM)
REGISTERS_PER_SM = 65536
_TOKEN_TABLE_BYTES = 1280  # TokenTable, in source/decode_input.cuh


@dataclass(frozen=True)
class CudaPlan(Plan, ABC):
    backend: ClassVar[str] = "cuda"

    tokens: int  # that one block takes
    tiles: int  # of 16 rows, for each warp
    row_warps: int
    k_warps: int  # warps that share rows and divide K
    splits: int  # blocks that divide K
    depth: int  # steps of weights that each warp has in flight
    prefetch: int  # steps of weights that each warp pulls into L2 while the previous kernel ends
    overlap: bool  # whether it may start before the previous kernel ends

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.row_warps

    @property
    def warps(self) -> int:
        return self.row_warps * self.k_warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def k_parts(self) -> int:
        """The number of contiguous ranges that K is cut into."""
        return self.splits

    @property
    def ring_bytes(self) -> int:
        return self.depth * (1024 * self.tiles + 256)

    @property
    def partial_sum_bytes(self) -> int:
        return self.k_warps * self.tokens * (self.rows + 4) * 4

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    def split(self, k: int) -> SplitK:
        return split_k(k, STEP, self.k_parts)

    def tile_tokens(self, tokens: int) -> int:
        """Return the height of the tiles of a call, which share its tokens evenly."""
        return ceil_div(tokens, ceil_div(tokens, self.tokens))

    def resident_tiles(self, architecture: Architecture) -> int:
        """Return how many tiles are in progress at once, with an SM for each block."""
        return resident_clusters(architecture, self.splits)

    def tile_count(self, tokens: int, n: int) -> int:
        return ceil_div(tokens, self.tokens) * ceil_div(n, self.rows)

    def grid(self, problem: Problem, tokens: int) -> int:
        """Return the number of blocks to launch."""
        return self.tile_count(tokens, matrix_rows(problem)) * self.splits


@dataclass(frozen=True)
class DecodePlan(CudaPlan):
    """source/decode.cu"""

    kernel: ClassVar[str] = "decode"

    chunk_steps: int  # steps of x in shared memory at a time

    @property
    def shared_bytes(self) -> int:
        queues = self.warps * self.ring_bytes + self.chunk_steps * self.tokens * STEP * 2
        return self.rows * ROW_TERMS_BYTES + max(queues, self.partial_sum_bytes)


@dataclass(frozen=True)
class WholeTokensPlan(DecodePlan):
    """source/decode.cu with all of K in shared memory, for what needs a whole token at once."""

    kernel: ClassVar[str] = "decode_whole_tokens"

    blocks_per_sm: int

    @property
    def shared_bytes(self) -> int:
        return _TOKEN_TABLE_BYTES + super().shared_bytes

    def grid(self, problem: Problem, tokens: int) -> int:
        """For experts, `tokens` counts pairs, and each has blocks of its own."""
        return super().grid(problem, 1) * (tokens if problem.routing else 1)


@dataclass(frozen=True)
class FewPairsPlan(WholeTokensPlan):
    """Experts with no sort: that kernel for gate and up, again for down, and source/combine.cu."""

    kernel: ClassVar[str] = "decode_experts"

    down_tiles: int
    down_row_warps: int
    down_k_warps: int


@dataclass(frozen=True)
class WgmmaPlan(CudaPlan):
    """What the kernels for Hopper alone share."""

    stages: int  # steps of x in shared memory

    @property
    @abstractmethod
    def span(self) -> int:
        """Tokens in one instruction."""

    @property
    @abstractmethod
    def operand_bytes(self) -> int: ...

    def grid(self, problem: Problem, tokens: int) -> int:
        """Blocks are persistent, unless K is divided."""
        blocks = super().grid(problem, tokens)
        return blocks if self.k_parts > 1 else min(blocks, problem.architecture.compute_units)


@dataclass(frozen=True)
class GemmPlan(WgmmaPlan):
    """source/gemm.cu, after source/prepare_input.cu where x needs preparing."""

    kernel: ClassVar[str] = "gemm"

    float8: bool

    @property
    def k_parts(self) -> int:
        return self.splits * self.k_warps

    @property
    def span(self) -> int:
        """float8's second set of sums leaves room for 128."""
        return self.tokens // 2 if self.float8 and self.tokens > 128 else self.tokens

    @property
    def operand_bytes(self) -> int:
        return 1 if self.float8 else 2

    @property
    def shared_bytes(self) -> int:
        header = round_up(self.rows * ROW_TERMS_BYTES + 128 + 16 * self.stages * self.k_warps, 1024)
        stage = self.k_warps * self.tokens * STEP * self.operand_bytes
        queues = self.stages * stage + self.warps * self.ring_bytes
        wide_tokens = 3 * stage if self.float8 else 0  # WideInputs, in source/wide_tokens.cuh
        partial_sums = self.partial_sum_bytes if self.k_parts > 1 else 0
        return header + max(queues, wide_tokens, partial_sums)


@dataclass(frozen=True)
class ScratchSplitPlan(GemmPlan):
    """source/gemm.cu with splits that meet in scratch memory, and then source/split_k_reduce.cu.

    That costs a launch, but can use the SMs that clusters would leave idle.
    """

    kernel: ClassVar[str] = "gemm_scratch_split"

    gather_tokens: int  # that one block of split_k_reduce.cu takes
    gather_warps: int  # of 32 rows each

    def resident_tiles(self, architecture: Architecture) -> int:
        return architecture.compute_units // self.splits

    def reduce_blocks(self, tokens: int, n: int) -> int:
        return ceil_div(tokens, self.gather_tokens) * ceil_div(n, 32 * self.gather_warps)


@dataclass(frozen=True)
class PrefillPlan(WgmmaPlan):
    """source/prefill.cu, after source/prepare_input.cu."""

    kernel: ClassVar[str] = "prefill"
    float8: ClassVar[bool] = True

    @property
    def warps(self) -> int:
        """Two warpgroups decode, and two multiply."""
        return 4 * self.row_warps

    @property
    def span(self) -> int:
        return self.tokens // 2

    @property
    def operand_bytes(self) -> int:
        return 1

    @property
    def shared_bytes(self) -> int:
        inputs, weights = self.stages * (self.tokens * STEP + 16), 4 * self.rows * STEP
        return inputs + weights + self.tokens * self.rows * 2 + 256

    def tile_tokens(self, tokens: int) -> int:
        """The second warpgroup's tokens must start at a multiple of eight."""
        return round_up(super().tile_tokens(tokens), 16)


@dataclass(frozen=True)
class StreamKPrefillPlan(PrefillPlan):
    """That kernel with blocks that share the last tiles by cutting K."""

    kernel: ClassVar[str] = "prefill_stream_k"
    stream_k: ClassVar[bool] = True

    blocks: int

    def grid(self, problem: Problem, tokens: int) -> int:
        return self.blocks


def matrix_rows(problem: Problem) -> int:
    """The rows of weights that one token meets, a gate's included."""
    return 2 * problem.n if problem.operation.gated else problem.n


def shared_limit(architecture: Architecture) -> int:
    """Return the most shared memory that one block may have."""
    kibibytes = {80: 163, 87: 163, 90: 227}.get(architecture.capability, 99)
    return kibibytes * 1024


def resident_clusters(architecture: Architecture, blocks: int) -> int:
    """Return how many clusters run at once, with an SM for each block.

    A cluster cannot span two groups of SMs, and those come in uneven sizes: an H100 has
    room for 66 pairs, but only for 39 clusters of three or 30 of four.
    """
    on_an_h100 = {1: 132, 2: 66, 3: 39, 4: 30}[blocks]
    return max(on_an_h100 * architecture.compute_units // 132, 1)
