"""cuBLAS with both operands already FP8, and its sums left in the tensor cores.

Nothing is decoded or rounded while it is timed, so with many tokens it is the limit for `w4a8`.
"""

from functools import partial

import torch

from mxfp4_linear.bench.workloads import Call, Plain, kept
from mxfp4_linear.format import FLOAT8_MAX, dequantize


def layer(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, copies: int) -> list[Call]:
    inputs, input_scale = _rounded(x.float())
    product = partial(torch._scaled_mm, out_dtype=x.dtype, use_fast_accum=True)
    weights, weight_scale = _copies(Plain(packed, scales), copies)
    return [partial(product, inputs, each.T, input_scale, weight_scale) for each in weights]


def _rounded(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale is a power of two, which leaves MXFP4's values as they are."""
    scale = (values.abs().max() / FLOAT8_MAX).log2().ceil().exp2()
    return (values / scale).to(torch.float8_e4m3fn), scale


@kept
def _copies(weight: Plain, copies: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    values, scale = _rounded(dequantize(*weight))
    return [values, *(values.clone() for _ in range(copies - 1))], scale
