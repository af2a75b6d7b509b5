"""The compile-time constants of a kernel, which it takes as one argument.

Triton's disk cache knows a spec by its `repr`, so specs hold plain fields and no logic.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class InputSpec:
    """How a kernel reads activations."""

    k: int
    padded_k: int
    rotate: bool
    round_to_fp4: bool
    fp4_hardware: bool  # gfx950's conversion and scaled matrix instructions


@dataclass(frozen=True)
class GemmSpec:
    input: InputSpec
    n: int
    block_m: int
    block_n: int
    block_k: int
    fp4_operands: bool  # multiply FP4 by FP4, not 16-bit floats by FP4
    one_tile_row: bool  # all tokens fit `block_m`, so each weight is read once
    splits: int
    split_length: int
    last_arriver: bool  # the split that finishes last adds the partial sums
    xcds: int
    is_amd: bool


@dataclass(frozen=True)
class ReduceSpec:
    n: int
    padded_n: int
    splits: int
    block_n: int
