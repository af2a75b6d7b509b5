"""The GEMM kernel. A workgroup sums one tile of the output over one split of K.

On gfx950, FP4 by FP4 is a matrix instruction that takes every scale. Everything else decodes the
weights to 16-bit floats, which hold only some scales, so each row's scales are first shifted into
that range. A tile that still does not fit, which takes scales more than 2^24 apart in one row, is
summed again in float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mxfp4_linear.kernels.triton import activations, decode, epilogue, quantize, tiles, weights
from mxfp4_linear.kernels.triton.bits import BLOCK, as_words, skip_rows
from mxfp4_linear.kernels.triton.rounding import NON_FINITE, TINY
from mxfp4_linear.kernels.triton.tiles import Tile
from mxfp4_linear.kernels.triton.weights import SCALE_K, SCALE_ROWS

_MARKS_PER_LOAD = tl.constexpr(16)


class Operand(NamedTuple):
    """Pointers to a tile's first row."""

    codes: tl.tensor
    scales: tl.tensor


@triton.jit
def mxfp4_gemm(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_ranges: tl.tensor,
    bias: tl.tensor | None,
    y: tl.tensor,
    staged_codes: tl.tensor | None,
    staged_scales: tl.tensor | None,
    staged_marks: tl.tensor | None,
    partials: tl.tensor | None,
    counters: tl.tensor | None,
    tokens: tl.tensor,
    spec: tl.constexpr,
) -> None:
    tile = tiles.locate(tokens, spec)
    x = skip_rows(x, tile.first_token, spec.input.k)
    weight = _operand_at(codes, scales, tile.first_output, spec)

    decodes: tl.constexpr = not (spec.fp4_operands and spec.input.fp4_hardware)
    decoded_type: tl.constexpr = tl.bfloat16 if spec.input.round_to_fp4 else x.dtype.element_ty
    if decodes:
        row_ranges += 2 * tile.first_output
        shifts, is_wide = decode.scale_shifts(
            row_ranges, tiles.output_rows(tile, spec), decoded_type
        )
    else:
        shifts = None

    if not spec.fp4_operands:
        sums = _sum_floats(x, weight, shifts, tile, spec)
    elif staged_codes is None:
        sums, marks = _sum_quantizing(x, weight, shifts, tile, spec)
    else:
        staged = _operand_at(staged_codes, staged_scales, tile.first_token, spec)
        sums = _sum_staged(staged, weight, shifts, tile, spec)
        marks = _load_marks(staged_marks, tile, spec)

    if decodes:
        sums = decode.undo_shifts(sums, shifts)
        misfits = tl.sum(is_wide.to(tl.int32))
        if spec.fp4_operands:  # Triton's software decoding reads scale byte 0 as zero
            misfits += tl.sum((marks == TINY).to(tl.int32))
        if misfits > 0:
            sums = _sum_in_float32(x, weight, tile, spec)
    if spec.fp4_operands:
        # Scale byte 255 means NaN, but that the hardware honours it is not established.
        sums = tl.where(marks[:, None] == NON_FINITE, float("nan"), sums)
    epilogue.finish(sums, bias, y, partials, counters, tile, spec)


@triton.jit
def _sum_floats(
    x: tl.tensor, weight: Operand, shifts: tl.tensor, tile: Tile, spec: tl.constexpr
) -> tl.tensor:
    rows = tiles.token_rows(tile, spec)
    sums = tl.zeros((spec.block_m, spec.block_n), tl.float32)
    for start in range(tile.start, tile.stop, spec.block_k):
        if spec.input.fp4_hardware:
            inputs = activations.load_in_lane_order(x, rows, start, spec.block_k, spec.input)
            values = _load_decoded(weight, shifts, inputs.dtype, start, tile, spec)
            sums = tl.dot(inputs, activations.lane_order(values).T, sums)
        else:
            inputs = activations.load_floats(x, rows, start, spec.block_k, spec.input)
            codes, scales = _load_weight(weight, shifts, inputs.dtype, start, tile, spec)
            kind: tl.constexpr = "fp16" if inputs.dtype == tl.float16 else "bf16"
            sums = tl.dot_scaled(inputs, None, kind, codes, scales, "e2m1", sums, fast_math=True)
    return sums


@triton.jit
def _sum_quantizing(
    x: tl.tensor, weight: Operand, shifts: tl.tensor | None, tile: Tile, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the sums, and the mark of each token."""
    rows = tiles.token_rows(tile, spec)
    sums = tl.zeros((spec.block_m, spec.block_n), tl.float32)
    marks = tl.zeros((spec.block_m, spec.block_k // BLOCK), tl.int32)
    for start in range(tile.start, tile.stop, spec.block_k):
        # Loads return in order, so the activations go first and are encoded while weights arrive.
        blocks = quantize.load(x, rows, start, spec.block_k, spec.input)
        codes, scales = _load_weight(weight, shifts, tl.bfloat16, start, tile, spec)
        input_codes, input_scales, new_marks = quantize.encode(blocks, spec.input)
        marks = tl.maximum(marks, new_marks)
        sums = _dot_fp4(input_codes, input_scales, codes, scales, sums)
    return sums, tl.max(marks, 1)


@triton.jit
def _sum_staged(
    staged: Operand, weight: Operand, shifts: tl.tensor | None, tile: Tile, spec: tl.constexpr
) -> tl.tensor:
    rows = tiles.token_rows(tile, spec)
    offsets = rows[:, None] * (spec.input.padded_k // 2) + tl.arange(0, spec.block_k // 2)
    sums = tl.zeros((spec.block_m, spec.block_n), tl.float32)
    for start in range(tile.start, tile.stop, spec.block_k):
        input_codes = tl.load(staged.codes + tl.multiple_of(start // 2, 16) + offsets)
        input_scales = weights.load_scale_tiles(
            staged.scales, tile.last_token, start, spec.block_m, spec
        )
        codes, scales = _load_weight(weight, shifts, tl.bfloat16, start, tile, spec)
        sums = _dot_fp4(input_codes, input_scales, codes, scales, sums)
    return sums


@triton.jit
def _sum_in_float32(x: tl.tensor, weight: Operand, tile: Tile, spec: tl.constexpr) -> tl.tensor:
    """The slow loop, which is exact for any scales."""
    precision: tl.constexpr = "ieee" if spec.is_amd else "tf32"  # both factors fit TF32
    token_rows, output_rows = tiles.token_rows(tile, spec), tiles.output_rows(tile, spec)
    sums = tl.zeros((spec.block_m, spec.block_n), tl.float32)
    for start in tl.range(tile.start, tl.minimum(tile.stop, spec.input.k), BLOCK, num_stages=1):
        inputs = activations.load_floats(x, token_rows, start, BLOCK, spec.input)
        quarters = decode.quarters(
            weight.codes, weight.scales, output_rows, start // BLOCK, spec.input.padded_k
        )
        sums = tl.dot(inputs.to(tl.float32), quarters, sums, input_precision=precision)
    return sums * decode.HEADROOM


@triton.jit
def _operand_at(
    codes: tl.tensor, scales: tl.tensor, first_row: tl.tensor, spec: tl.constexpr
) -> Operand:
    padded_k: tl.constexpr = spec.input.padded_k
    return Operand(
        skip_rows(codes, first_row, padded_k // 2),
        skip_rows(scales, first_row // SCALE_ROWS, padded_k),
    )


@triton.jit
def _load_weight(
    weight: Operand,
    shifts: tl.tensor | None,
    decoded_type: tl.constexpr,
    start: tl.tensor,
    tile: Tile,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    codes = weights.load_codes(weight.codes, tile.last_output, start, spec)
    if spec.fp4_operands and spec.block_m >= SCALE_ROWS:
        scales = weights.load_scale_tiles(
            weight.scales, tile.last_output, start, spec.block_n, spec
        )
    else:
        scales = weights.load_scales_by_lane(weight.scales, tile.last_output, start, spec)
    if shifts is not None:
        scales = decode.shift_scales(scales, shifts, decoded_type)
    return codes.reshape(spec.block_n, spec.block_k // 2).T, scales


@triton.jit
def _load_decoded(
    weight: Operand,
    shifts: tl.tensor,
    dtype: tl.constexpr,
    start: tl.tensor,
    tile: Tile,
    spec: tl.constexpr,
) -> tl.tensor:
    words = weights.load_codes(as_words(weight.codes), tile.last_output, start, spec)
    scales = weights.load_scales_by_lane(weight.scales, tile.last_output, start, spec)
    return decode.on_gfx950(words, decode.shift_scales(scales, shifts, dtype), dtype)


@triton.jit
def _dot_fp4(
    input_codes: tl.tensor,
    input_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
) -> tl.tensor:
    return tl.dot_scaled(
        input_codes, input_scales, "e2m1", codes, scales, "e2m1", sums, fast_math=True
    )


@triton.jit
def _load_marks(staged_marks: tl.tensor, tile: Tile, spec: tl.constexpr) -> tl.tensor:
    """Return each token's mark over this split of K."""
    k_tiles: tl.constexpr = spec.input.padded_k // SCALE_K
    row_starts = (
        skip_rows(staged_marks, tile.first_token, k_tiles) + tiles.token_rows(tile, spec) * k_tiles
    )
    last = (tile.stop - 1) // SCALE_K
    marks = tl.zeros((spec.block_m, _MARKS_PER_LOAD), tl.uint8)
    for first in tl.range(tile.start // SCALE_K, last + 1, _MARKS_PER_LOAD, num_stages=1):
        columns = tl.minimum(first + tl.arange(0, _MARKS_PER_LOAD), last)
        marks = tl.maximum(marks, tl.load(row_starts[:, None] + columns))
    return tl.max(marks, 1)
