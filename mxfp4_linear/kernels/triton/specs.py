"""The compile-time constants of a kernel, which it takes as one argument.

Triton's disk cache knows a spec by its `repr`, so specs hold plain fields and no logic.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class InputSpec:
    """How a kernel reads activations."""

    k: int
    padded_k: int
    fp4_hardware: bool  # gfx950's conversion and scaled matrix instructions
    rotate: bool = False
    round_to_fp4: bool = False
    round_to_fp8: bool = False


@dataclass(frozen=True)
class ActivationSpec:
    """The fields of `operation.Activation`."""

    function: str
    gated: bool
    limit: float
    alpha: float
    offset: float


@dataclass(frozen=True)
class OutputSpec:
    n: int
    padded_n: int  # whole tiles
    splits: int
    gated: bool
    activation: ActivationSpec | None
    cache: str  # the modifier of the output's stores


@dataclass(frozen=True)
class GemmSpec:
    input: InputSpec
    output: OutputSpec
    block_m: int
    block_n: int
    block_k: int
    operands: str  # the weights are multiplied by "fp4", "fp8" or 16-bit "float" activations
    x_stride: int
    plain_scales: bool  # staged FP4 scales lie in rows, which can be gathered, and not in tiles
    one_tile_row: bool  # all tokens fit `block_m`, so each weight is read once
    split_length: int
    last_arriver: bool  # the split that finishes last adds the partial sums
    xcds: int
    is_amd: bool
    store_wait: str  # the instruction with which a wave waits for its stores, where it must


@dataclass(frozen=True)
class ReduceSpec:
    output: OutputSpec
    block_n: int


@dataclass(frozen=True)
class PrepareSpec:
    input: InputSpec
    operands: str
    plain_scales: bool
    chunk: int  # the columns that a workgroup holds at once
    copies: int  # of each row of x, one for each of its experts where they round it differently
    experts: int


@dataclass(frozen=True)
class RoutingSpec:
    experts: int
    top_k: int
    block_m: int
    scanned: int  # the pairs that a workgroup looks at in one step


@dataclass(frozen=True)
class GroupedSpec:
    gemm: GemmSpec
    routing: RoutingSpec
    pairs_per_row: int  # of x: `top_k` where its rows are tokens, and 1 where they are pairs
    code_rows: int  # of one expert in a stack, with its padding
    scale_rows: int


@dataclass(frozen=True)
class CombineSpec:
    experts: int
    top_k: int
    n: int
    block_n: int
