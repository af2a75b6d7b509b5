"""aiter's `gemm_a4w4_asm` for machines without it.

With a checkout it runs aiter's real assembly in the emulator. Otherwise it computes the same result
in float64, and asserts the limits that the assembly was seen to have.
"""

import re

import torch

from mxfp4_linear.weights.layout import unshuffle_scales, unshuffle_weight
from tests import oracle
from tests.emulator import aiter_assembly


def gemm_a4w4_asm(
    A,
    B,
    A_scale,
    B_scale,
    out,
    kernelName="",
    bias=None,
    alpha=1.0,
    beta=0.0,
    bpreshuffle=True,
    log2_k_split=None,
):
    length, name, *tile = re.fullmatch(r"_ZN5aiter(\d+)(\w+_(\d+)x(\d+))E", kernelName).groups()
    tile, (m, n, k) = tuple(map(int, tile)), (len(A), len(B), 2 * A.shape[1])
    assert int(length) == len(name) and bias is None and bpreshuffle and log2_k_split == 0
    assert A.dtype == B.dtype == torch.float4_e2m1fn_x2 and out.dtype == torch.bfloat16
    assert k % 256 == 0 and k == 2 * B.shape[1] and len(A_scale) % 256 == 0
    assert len(out) % 32 == 0 and len(out) >= m and out.stride() == (n, 1)
    assert n % tile[1] == 0 or tile not in aiter_assembly.UNMASKED_TILES

    operands = [tensor.view(torch.uint8) for tensor in (A, B, A_scale, B_scale)]
    if aiter_assembly.available_tiles():
        aiter_assembly.run_gemm(tile, *operands, out)
        return out
    codes, weight_codes, scales, weight_scales = operands
    scales = unshuffle_scales(scales, m, k)
    inputs = oracle.decode(codes, scales)
    inputs[(scales == 255).any(1)] = torch.nan
    weight = oracle.decode(unshuffle_weight(weight_codes), unshuffle_scales(weight_scales, n, k))
    out[:m] = inputs @ weight.T
    return out
