"""What every kernel's plan says of itself. Each kernel's folder has its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, NamedTuple, TypeVar

import torch

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.cuda import cost
from mxfp4_linear.kernels.cuda.call import Call
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Plan, Problem
from mxfp4_linear.kernels.runtime.compiler import Program
from mxfp4_linear.kernels.runtime.split_k import SplitK, split_k
from mxfp4_linear.weights.packed import ScaleSpread

HOPPER = 90
STEP = 128  # elements of K that a warp takes at once
ROW_TERMS_BYTES = 16
HALF_SM_BYTES = 113 * 1024  # of shared memory, for each of two blocks on a Hopper multiprocessor
REGISTERS_PER_SM = 65536
MAX_CLUSTER_BLOCKS = 4
MAX_QUEUE = 8
_MAX_PREFETCH = 64


class Launch(NamedTuple):
    """How to start one kernel, whose first argument is the `Call`."""

    blocks: int
    threads: int
    shared_bytes: int
    pdl: bool
    cluster: int = 1  # blocks, for a kernel that is not compiled with a number


@dataclass(frozen=True)
class CudaPlan(Plan, ABC):
    """The methods that take a problem are about one projection, unless they say otherwise."""

    backend: ClassVar[str] = "cuda"
    max_splits: ClassVar[int] = MAX_CLUSTER_BLOCKS
    sorts_pairs: ClassVar[bool] = False

    tokens: int  # that one block takes
    tiles: int  # of 16 rows, for each warp
    row_warps: int
    k_warps: int  # warps that share rows and divide K
    splits: int  # blocks that divide K
    depth: int  # steps of weights that each warp has in flight
    prefetch: int  # steps of weights that each warp pulls into L2 while the previous kernel ends
    overlap: bool  # whether it may start before the previous kernel ends (PDL)

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @abstractmethod
    def suits(self, problem: Problem) -> bool:
        """The limits of this kernel alone."""

    @abstractmethod
    def programs(self, problem: Problem) -> list[Program]:
        """In launch order. None depends on N or K, so layers share them."""

    @abstractmethod
    def launches(self, problem: Problem, call: Call) -> list[Launch]:
        """One for each program. They may not depend on where the call's tensors lie."""

    def tensor_maps(self, problem: Problem, call: Call, device_index: int) -> tuple[bytes, ...]:
        return ()

    @abstractmethod
    def input_steps(self, problem: Problem) -> int:
        """The steps of x that are held at once, in shared or in scratch memory."""

    @abstractmethod
    def work(self, problem: Problem) -> cost.Work: ...

    @abstractmethod
    def family(self, problem: Problem) -> str:
        """Plans of one family share their weights in fitted.json."""

    def call_fields(self, problem: Problem, tokens: int) -> dict[str, int]:
        return {
            "tile_tokens": self.tile_tokens(tokens),
            "split_steps": self.split(problem.k).length // STEP,
            "input_steps": self.input_steps(problem),
            "prefetch_steps": self.prefetch,
            "reads_weights_once": tokens <= self.tokens or problem.routing is not None,
        }

    def prepared_row_bytes(self, problem: Problem) -> int:
        """Of a token as prepare_input.cu leaves it, or 0 if that does not run."""
        return 0

    def scratch_parts(self, problem: Problem, rows: int) -> dict[str, int]:
        """The bytes behind each field of `Call` that points to scratch memory."""
        if not (row_bytes := self.prepared_row_bytes(problem)):
            return {}
        # gemm.cu reads the scales of a whole tile, past the last token.
        return {"scratch": rows * row_bytes, "token_scales": (rows + self.tokens) * 4}

    def projections(self, problem: Problem) -> "list[tuple[Problem, CudaPlan]]":
        """The matrix products of a whole call, in order."""
        return [(problem, self)]

    def is_valid(self, problem: Problem) -> bool:
        """Whether this is safe and right for a whole call, whatever its fields hold."""
        return problem.routing is None and self.can_project(problem)

    def microseconds(self, problem: Problem) -> float:
        """An estimate for a whole call."""
        return sum(cost.microseconds(*each) for each in self.cost_terms(problem))

    def cost_terms(self, problem: Problem) -> list[tuple[cost.Work, str]]:
        parts = self.projections(problem) if problem.routing else [(problem, self)]
        return [(plan.work(part), plan.family(part)) for part, plan in parts]

    def can_project(self, problem: Problem) -> bool:
        return (
            self.tiles in (1, 2)
            and min(self.tokens, self.row_warps, self.k_warps) >= 1
            and self.warps <= 16
            and 1 <= self.splits <= self.max_splits
            and 1 <= self.depth <= MAX_QUEUE
            and 0 <= self.prefetch <= _MAX_PREFETCH
            and self.suits(problem)
            and self.shared_bytes <= shared_limit(problem.architecture)
            and self.split(problem.k).count == self.k_parts
        )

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
    def exclusive_bytes(self) -> int:
        """Over half of an SM's shared memory, to keep a second block off it.

        Under PDL, blocks go wherever there is room first, and two on one SM delay the whole call.
        """
        return max(self.shared_bytes, HALF_SM_BYTES + 1024)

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

    def common_work(self, problem: Problem, tiles: cost.TokenTiles) -> cost.Work:
        """What follows from the tiling alone, with whole tiles and a block to each SM."""
        operation, count = (
            problem.operation,
            tiles.number * self.tile_count(1, matrix_rows(problem)),
        )
        return cost.Work(
            megabytes=tiles.matrices * matrix_rows(problem) * problem.k * 17 / 32e6,
            tile_count=count,
            waves=cost.waves(problem, count, self.resident_tiles(problem.architecture)),
            rounds=self.split(problem.k).length // STEP,
            warps=self.warps,
            warps_per_scheduler=ceil_div(self.warps, 4),
            tiles=self.tiles,
            tokens=max(tiles.height, 8),
            round_kilobytes=self.warps * self.ring_bytes / self.depth / 1000,
            rounds_ahead=self.depth,
            transforms=operation.rotate + operation.scheme.rounds_inputs + operation.norm,
            splits=self.splits,
            partial_sums=self.k_warps * tiles.height * self.rows,
        )


_Plan = TypeVar("_Plan", bound=CudaPlan)


def first_valid(problem: Problem, plans: Iterable[_Plan]) -> Iterator[_Plan]:
    return islice((plan for plan in plans if plan.is_valid(problem)), 1)


def token_tiles(tokens: int, heights: Iterable[int]) -> Iterable[int]:
    """For each number of tiles that is not too many, the lowest height that covers the tokens."""
    tall = (each for each in sorted(heights, reverse=True) if each >= min(tokens // 2, 64))
    return {ceil_div(tokens, height): height for height in tall}.values()


def matrix_rows(problem: Problem) -> int:
    """The rows of weights that one token meets, a gate's included."""
    return 2 * problem.n if problem.operation.gated else problem.n


def is_hopper(problem: Problem) -> bool:
    return problem.architecture.capability == HOPPER


def transforms_input(problem: Problem) -> bool:
    operation = problem.operation
    return operation.scheme.rounds_inputs or operation.rotate or operation.norm


def needs_whole_tokens(problem: Problem) -> bool:
    operation = problem.operation
    return operation.scheme.scales_tokens or operation.norm or problem.routing is not None


def fits_float8(problem: Problem) -> bool:
    return problem.operation.scheme.rounds_inputs and problem.spread == ScaleSpread.FITS_FLOAT8


def type_of_16_bits(problem: Problem) -> str:
    """Rounded activations always fit bfloat16, where they can overflow float16."""
    is_float16 = not problem.operation.scheme.rounds_inputs and problem.dtype == torch.float16
    return "float16" if is_float16 else "bfloat16"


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
