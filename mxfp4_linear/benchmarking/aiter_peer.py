"""aiter as a peer: its own HIP quantizer, and then the GEMM that its tuning table names."""

import importlib
from collections.abc import Callable
from functools import partial

import torch

from mxfp4_linear.weights.layout import pad_to_multiples
from mxfp4_linear.weights.packed import K_MULTIPLE, PackedWeight

# That quantizer rounds scales up where w4a4 rounds them to even, so some blocks get another scale.
TOLERANCE = 0.2


def build(
    x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, copies: int
) -> list[Callable[[], torch.Tensor]]:
    """Return a call for each copy of the weight. The padding that aiter needs is not timed."""
    aiter = importlib.import_module("aiter")
    weight = PackedWeight.from_plain(packed, scales)
    padded_x = pad_to_multiples(x, 1, K_MULTIPLE)

    def call(codes: torch.Tensor, weight_scales: torch.Tensor) -> torch.Tensor:
        x_codes, x_scales = aiter.per_1x32_f4_quant_hip(padded_x, shuffle=True)
        y: torch.Tensor = aiter.gemm_a4w4(
            A=x_codes, B=codes, A_scale=x_scales, B_scale=weight_scales, bpreshuffle=True
        )
        return y[:, : weight.n]

    return [
        partial(
            call,
            weight.codes.clone().view(torch.float4_e2m1fn_x2),
            weight.scales.clone().view(torch.float8_e8m0fnu),
        )
        for _ in range(copies)
    ]
