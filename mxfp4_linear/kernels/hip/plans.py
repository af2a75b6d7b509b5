"""A plan for source/linear.hip, and what follows from it."""

from dataclasses import dataclass
from typing import ClassVar

from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.problem import Plan, Problem
from mxfp4_linear.kernels.runtime.split_k import SplitK, split_k

LANES = 64


@dataclass(frozen=True)
class HipPlan(Plan):
    backend: ClassVar[str] = "hip"
    kernel: ClassVar[str] = "linear"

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
    def threads(self) -> int:
        return LANES * self.waves

    @property
    def round_length(self) -> int:
        """The elements of K that a wave loads and quantizes at once: one block in each lane."""
        return LANES // self.tokens * BLOCK_SIZE

    def all_rows(self, problem: Problem) -> int:
        """The rows of one workgroup, with the gate's."""
        return self.rows * (1 + problem.operation.gated)

    def input_block_bytes(self, problem: Problem) -> int:
        """What a lane loads for one block of a token."""
        operation = problem.operation
        if self.staged:
            return BLOCK_SIZE * operation.scheme.input_bits // 8 + operation.scheme.rounds_to_mxfp4
        return 2 * BLOCK_SIZE * (1 + operation.norm + operation.residual)

    def round_registers(self, problem: Problem) -> int:
        """A block of the weight takes 4 registers, and its scale another."""
        weight_blocks = self.fold * self.all_rows(problem) // self.tile
        return ceil_div(self.input_block_bytes(problem), 4) + 5 * weight_blocks

    def exchange_bytes(self, problem: Problem) -> int:
        """The LDS through which the waves add their sums."""
        return self.waves * self.tile * self.all_rows(problem) * 4

    def record_bytes(self, problem: Problem) -> int:
        """What source/stage.hip leaves for a token: its blocks, and a float32 scale."""
        return round_up(problem.k // BLOCK_SIZE * self.input_block_bytes(problem) + 4, 16)

    def split(self, k: int) -> SplitK:
        return split_k(k, self.waves * self.round_length, self.splits)

    def rounds(self, k: int) -> int:
        return self.split(k).length // (self.waves * self.round_length)

    def row_groups(self, n: int) -> int:
        return ceil_div(n, self.rows)

    def token_groups(self, tokens: int) -> int:
        return ceil_div(tokens, self.tokens)

    def reads_weights_once(self, problem: Problem) -> bool:
        return problem.tokens <= self.tokens

    def grid_width(self, problem: Problem) -> int:
        """The workgroups of one group of tokens.

        Workgroups go to the XCDs in turn, so with padding those that read the same weights share an
        L2.
        """
        width = self.splits * self.row_groups(problem.n)
        return round_up(width, 1 if self.reads_weights_once(problem) else problem.architecture.xcds)
