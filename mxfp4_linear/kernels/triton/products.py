"""The main loop, which dense and grouped kernels share. It sums one tile over one split of K.

On gfx950, FP4 weights by FP4 or FP8 activations is a matrix instruction that takes every scale.
Everything else decodes the weights to 16-bit floats, which hold only some scales, so each row's
scales are first shifted into that range. A tile that still does not fit, which takes scales more
than 2^24 apart in one row, is summed again in float32.

Without a gate, `gate` is `up` again, and nothing is computed for it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mxfp4_linear.kernels.triton import (
    activations,
    decode,
    float8,
    quantize,
    staged,
    tiles,
    weights,
)
from mxfp4_linear.kernels.triton.activations import Source
from mxfp4_linear.kernels.triton.bits import BLOCK, as_words
from mxfp4_linear.kernels.triton.float8 import TokenScales
from mxfp4_linear.kernels.triton.rounding import NON_FINITE, TINY
from mxfp4_linear.kernels.triton.staged import Sides
from mxfp4_linear.kernels.triton.tiles import Tile
from mxfp4_linear.kernels.triton.weights import SCALE_ROWS, Weight


class Inputs(NamedTuple):
    source: Source
    sides: Sides
    token_scales: TokenScales | None


@triton.jit
def sum_tile(
    source: Source,
    sides: Sides,
    input_scale: tl.tensor | None,
    up: Weight,
    gate: Weight,
    tile: Tile,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the sums of `up` and of `gate`."""
    if sides.tops is not None:
        token_scales = float8.scales_of(tl.load(sides.tops + tile.first_token + source.rows))
    elif spec.input.round_to_fp8:
        token_scales = float8.scales_of(_scan_tops(source, input_scale, tile, spec))
    else:
        token_scales = None
    inputs = Inputs(source, sides, token_scales)

    if spec.input.fp4_hardware and spec.operands != "float":
        sums, gate_sums, marks = _loop(inputs, up, gate, None, None, 0, tile, spec)
        sums = _pinned(sums)
        if spec.output.gated:
            gate_sums = _pinned(gate_sums)
    else:
        sums, gate_sums, marks = _sum_decoding(inputs, up, gate, tile, spec)

    if token_scales is not None:
        sums *= token_scales.mantissas[:, None]
        gate_sums *= token_scales.mantissas[:, None]
    elif spec.operands == "fp4":
        # Scale byte 255 means NaN, but that the hardware honours it is not established.
        # A NaN in `up` is enough for every activation.
        sums = tl.where(marks[:, None] == NON_FINITE, float("nan"), sums)
    return sums, gate_sums


@triton.jit
def _pinned(sums: tl.tensor) -> tl.tensor:
    """Finish the sums here, while every lane is on.

    Triton 3.6's LLVM does not know that a scaled matrix instruction needs them all, and would sink
    the last ones into the branch of a masked store.
    """
    return tl.inline_asm_elementwise("", "=v,0", [sums], tl.float32, is_pure=False, pack=1)


@triton.jit
def _scan_tops(
    source: Source, input_scale: tl.tensor | None, tile: Tile, spec: tl.constexpr
) -> tl.tensor:
    if input_scale is None:
        step: tl.constexpr = 256 if spec.input.rotate else min(1024, 4 * spec.block_k)
        largest = activations.largest_magnitudes(source, 0, spec.input.k, step, spec.input)
    else:  # Only a NaN or an Inf matters, and each split can find its own.
        largest = activations.largest_magnitudes(
            source, tile.start, tile.stop, spec.block_k, spec.input
        )
    return float8.tops_of(largest, input_scale)


@triton.jit
def _sum_decoding(
    inputs: Inputs, up: Weight, gate: Weight, tile: Tile, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rounds: tl.constexpr = spec.input.round_to_fp4 or spec.input.round_to_fp8
    is_half: tl.constexpr = inputs.source.x.dtype.element_ty == tl.float16 and not rounds
    dtype: tl.constexpr = tl.float16 if is_half else tl.bfloat16
    rows = tiles.output_rows(tile, spec)
    shifts, is_wide = decode.scale_shifts(up.row_ranges, rows, dtype)
    gate_shifts, gate_is_wide = decode.scale_shifts(gate.row_ranges, rows, dtype)

    sums, gate_sums, marks = _loop(inputs, up, gate, shifts, gate_shifts, 1, tile, spec)
    if spec.operands == "fp4":  # noqa: SIM102 - the first test is decided at compile time
        # Where Triton decodes in software it reads scale byte 0 as zero. So the loop raised such
        # blocks of the input to byte 1, which counted them twice. Byte 2 counts them four times.
        if tl.sum((marks == TINY).to(tl.int32)) > 0:
            again = _loop(inputs, up, gate, shifts, gate_shifts, 2, tile, spec)
            sums, gate_sums = _extrapolate(sums, again[0]), _extrapolate(gate_sums, again[1])

    sums, gate_sums = decode.undo_shifts(sums, shifts), decode.undo_shifts(gate_sums, gate_shifts)
    if tl.sum((is_wide | gate_is_wide).to(tl.int32)) > 0:
        sums = _sum_in_float32(inputs, up, tile, spec)
        if spec.output.gated:
            gate_sums = _sum_in_float32(inputs, gate, tile, spec)
    return sums, gate_sums, marks


@triton.jit
def _extrapolate(twice: tl.tensor, four_times: tl.tensor) -> tl.tensor:
    return tl.where(twice == four_times, twice, twice - 0.5 * (four_times - twice))


@triton.jit
def _loop(
    inputs: Inputs,
    up: Weight,
    gate: Weight,
    shifts: tl.tensor | None,
    gate_shifts: tl.tensor | None,
    zero_scale_as: tl.constexpr,
    tile: Tile,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return both sums, and the mark of each token where the operands are FP4."""
    source = inputs.source
    is_staged: tl.constexpr = source.x.dtype.element_ty == tl.uint8
    sums = tl.zeros((spec.block_m, spec.block_n), tl.float32)
    gate_sums = tl.zeros((spec.block_m, spec.block_n), tl.float32)
    block_marks = tl.zeros((spec.block_m, spec.block_k // BLOCK), tl.int32)
    for start in range(tile.start, tile.stop, spec.block_k):
        # Loads return in order, so the activations go first and are encoded while weights arrive.
        values = _load_inputs(inputs, start, spec)
        if is_staged and spec.operands == "fp4":
            scales = staged.load_scales(inputs.sides.scales, source.rows, start, tile, spec)
        up_step = _load_weight(up, shifts, values.dtype, start, tile, spec)
        if spec.output.gated:
            gate_step = _load_weight(gate, gate_shifts, values.dtype, start, tile, spec)

        if spec.operands == "float":
            scales = None
        elif spec.operands == "fp8":
            if not is_staged:
                values = float8.encode_on_gfx950(values, inputs.token_scales)
            scales = inputs.token_scales.exponents.to(tl.uint8)[:, None]  # type: ignore[union-attr]
            scales = scales.broadcast_to(block_marks.shape)
        else:
            if not is_staged:
                values, scales, new_marks = quantize.encode(values, spec.input)
                block_marks = tl.maximum(block_marks, new_marks)
            if zero_scale_as > 0:
                scales = tl.where(scales == 0, zero_scale_as, scales).to(tl.uint8)

        sums = _dot(values, scales, up_step, sums, spec)
        if spec.output.gated:
            gate_sums = _dot(values, scales, gate_step, gate_sums, spec)

    if inputs.sides.marks is None:
        marks = tl.max(block_marks, 1)
    else:
        marks = staged.load_marks(inputs.sides.marks, source.rows, tile, spec)
    return sums, gate_sums, marks


@triton.jit
def _load_inputs(inputs: Inputs, start: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    source = inputs.source
    if source.x.dtype.element_ty == tl.uint8:
        values = staged.load_codes(source, start, spec.block_k, spec)
    elif spec.operands == "fp4":
        values = quantize.load(source, start, spec.block_k, spec.input)
    elif spec.operands == "fp8":
        values = activations.load_blocks(source, start, spec.block_k, spec.input)
    elif spec.input.fp4_hardware:
        values = activations.load_in_lane_order(source, start, spec.block_k, spec.input)
    else:
        values = activations.load_floats(
            source, inputs.token_scales, start, spec.block_k, spec.input
        )
    return values


@triton.jit
def _load_weight(
    weight: Weight,
    shifts: tl.tensor | None,
    input_type: tl.constexpr,
    start: tl.tensor,
    tile: Tile,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return [K, block_n] codes, or on gfx950 decoded floats, and the scales."""
    dtype: tl.constexpr = input_type if spec.operands == "float" else tl.bfloat16
    decodes_here: tl.constexpr = spec.input.fp4_hardware and spec.operands == "float"
    pointer = as_words(weight.codes) if decodes_here else weight.codes
    codes = weights.load_codes(pointer, tile.last_output, start, spec)
    # Whole tiles make each wave take 32 x 32 outputs. With 32 tokens, two would repeat the others.
    if spec.operands != "float" and spec.block_m > SCALE_ROWS:
        scales = weights.load_scale_tiles(
            weight.scales, tile.last_output, start, spec.block_n, spec
        )
    else:
        scales = weights.load_scales_by_lane(weight.scales, tile.last_output, start, spec)
    if shifts is not None:
        scales = decode.shift_scales(scales, shifts, dtype)
    if decodes_here:
        values = activations.lane_order(decode.on_gfx950(codes, scales, dtype))
    else:
        values = codes.reshape(spec.block_n, spec.block_k // 2)
    return values.T, scales


@triton.jit
def _dot(
    values: tl.tensor,
    scales: tl.tensor | None,
    weight: tl.tuple,
    sums: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    if spec.operands == "float" and spec.input.fp4_hardware:
        sums = tl.dot(values, weight[0], sums)
    else:
        wide: tl.constexpr = "fp16" if values.dtype == tl.float16 else "bf16"
        narrow: tl.constexpr = "e2m1" if spec.operands == "fp4" else "e4m3"
        kind: tl.constexpr = wide if spec.operands == "float" else narrow
        sums = tl.dot_scaled(values, scales, kind, *weight, "e2m1", sums, fast_math=True)
    return sums


@triton.jit
def _sum_in_float32(inputs: Inputs, weight: Weight, tile: Tile, spec: tl.constexpr) -> tl.tensor:
    """The slow loop, which is exact for any scales."""
    precision: tl.constexpr = "ieee" if spec.is_amd else "tf32"  # both factors fit TF32
    source, output_rows = inputs.source, tiles.output_rows(tile, spec)
    sums = tl.zeros((spec.block_m, spec.block_n), tl.float32)
    for start in tl.range(tile.start, tl.minimum(tile.stop, spec.input.k), BLOCK, num_stages=1):
        if source.x.dtype.element_ty == tl.uint8:
            values = staged.decode_block(source, inputs.sides.scales, start, tile, spec)
        else:
            values = activations.load_floats(source, inputs.token_scales, start, BLOCK, spec.input)
        quarters = decode.quarters(weight, output_rows, start // BLOCK, spec.input.padded_k)
        sums = tl.dot(values.to(tl.float32), quarters, sums, input_precision=precision)
    return sums * decode.HEADROOM
