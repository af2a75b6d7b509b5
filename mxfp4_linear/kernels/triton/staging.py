"""Kernels that round the activations once, ahead of a GEMM with many tiles of tokens.

A workgroup takes one scale tile, 32 tokens by 256 columns.
"""

import triton
import triton.language as tl

from mxfp4_linear.kernels.triton import activations, quantize
from mxfp4_linear.kernels.triton.bits import BLOCK
from mxfp4_linear.kernels.triton.weights import (
    SCALE_K,
    SCALE_ROWS,
    SCALE_TILE_BYTES,
    shuffle_scale_tile,
)


@triton.jit
def mxfp4_quantize(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    marks: tl.tensor,
    tokens: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Write codes [M, K/2], shuffled scales, and marks [M, K/256], with zeros as padding."""
    first_token, rows, is_token, start = _locate(tokens, spec)
    blocks = quantize.load(x + first_token * spec.k, rows, start, SCALE_K, spec)
    tile_codes, tile_scales, tile_marks = quantize.encode(blocks, spec)
    is_block = start + tl.arange(0, SCALE_K // BLOCK) * BLOCK < spec.k
    tile_scales = tl.where(is_token[:, None] & is_block, tile_scales, 0)
    if spec.k < spec.padded_k:
        tile_codes = tl.where(start + 2 * tl.arange(0, SCALE_K // 2) < spec.k, tile_codes, 0)

    row_bytes: tl.constexpr = spec.padded_k // 2
    codes += first_token * row_bytes + start // 2
    code_offsets = rows[:, None] * row_bytes + tl.arange(0, SCALE_K // 2)
    tl.store(codes + code_offsets, tile_codes, mask=is_token[:, None])

    scales += tl.program_id(0).to(tl.int64) * SCALE_TILE_BYTES
    tl.store(scales + tl.arange(0, SCALE_TILE_BYTES), shuffle_scale_tile(tile_scales))

    k_tiles: tl.constexpr = spec.padded_k // SCALE_K
    marks += first_token * k_tiles + start // SCALE_K
    tl.store(marks + rows * k_tiles, tl.max(tile_marks, 1).to(tl.uint8), mask=is_token)


@triton.jit
def mxfp4_round(x: tl.tensor, rounded: tl.tensor, tokens: tl.tensor, spec: tl.constexpr) -> None:
    """Write `dequantize(quantize(x))` as bfloat16, for GPUs that cannot multiply FP4."""
    first_token, rows, is_token, start = _locate(tokens, spec)
    values = activations.load_floats(x + first_token * spec.k, rows, start, SCALE_K, spec)
    columns = start + tl.arange(0, SCALE_K)
    targets = rounded + first_token * spec.k + (rows[:, None] * spec.k + columns)
    tl.store(targets, values, mask=is_token[:, None] & (columns < spec.k))


@triton.jit
def _locate(
    tokens: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the first token, the rows after it to read, which are real, and the first column."""
    k_tiles: tl.constexpr = spec.padded_k // SCALE_K
    first_token = tl.program_id(0) // k_tiles * SCALE_ROWS
    is_token = tl.arange(0, SCALE_ROWS) < tokens - first_token
    rows = tl.where(is_token, tl.arange(0, SCALE_ROWS), 0)
    start = tl.program_id(0) % k_tiles * SCALE_K
    # A tile of nothing but padding reads the last token.
    return tl.minimum(first_token, tokens - 1).to(tl.int64), rows, is_token, start
