"""Device code that loads, rotates and rounds activations, bit for bit as `format.py` does.

Tiles have the shape [tokens, blocks, 32].
"""

import triton
import triton.language as tl

from mxfp4_linear import format as mxfp4

BLOCK = tl.constexpr(mxfp4.BLOCK_SIZE)

# A token's mark is the highest of its blocks'.
ORDINARY = tl.constexpr(0)
TINY = tl.constexpr(1)  # not all zero, and so small that subnormals matter
NON_FINITE = tl.constexpr(2)

_NAN_SCALE = tl.constexpr(mxfp4.NAN_SCALE)
_SATURATING_SCALE = tl.constexpr(mxfp4.SATURATING_SCALE)
_LOWEST_ORDINARY_SCALE = tl.constexpr(3)  # from here up, every subnormal rounds to zero
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_ROTATION_FACTOR = tl.constexpr(mxfp4.BLOCK_SIZE**-0.5)

# Each conversion writes byte 0 of a register of its own, the form that is known to run on the card.
# Such a partial write needs one idle slot before it is read, which the compiler cannot see in here.
_CONVERT_BFLOAT16 = tl.constexpr("""
v_cvt_scalef32_pk_fp4_bf16 $0, $4, $8
v_cvt_scalef32_pk_fp4_bf16 $1, $5, $8
v_cvt_scalef32_pk_fp4_bf16 $2, $6, $8
v_cvt_scalef32_pk_fp4_bf16 $3, $7, $8
s_nop 0
""")
_CONVERT_FLOAT32 = tl.constexpr("""
v_cvt_scalef32_pk_fp4_f32 $0, $4, $5, $12
v_cvt_scalef32_pk_fp4_f32 $1, $6, $7, $12
v_cvt_scalef32_pk_fp4_f32 $2, $8, $9, $12
v_cvt_scalef32_pk_fp4_f32 $3, $10, $11, $12
s_nop 0
""")
_FOUR_OUTPUTS = tl.constexpr("=&v,=&v,=&v,=&v")


@triton.jit
def load_blocks(
    x: tl.tensor, rows: tl.tensor, start: tl.tensor, length: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Load `length` columns from `start`, and rotate them if the layer does.

    Blocks past K repeat the token's first block. They meet the weights' zero padding, and unlike a
    mask this leaves no branch around the load.
    """
    columns = tl.multiple_of(start, length) + tl.arange(0, length)
    if spec.k < spec.padded_k:
        columns = tl.where(columns < spec.k, columns, columns % BLOCK)
        columns = tl.max_contiguous(tl.multiple_of(columns, BLOCK), BLOCK)
    values = tl.load(x + (rows[:, None] * spec.k + columns))
    values = values.reshape(rows.shape[0], length // BLOCK, BLOCK)
    if spec.rotate:
        values = _rotate(values)
    return values


@triton.jit
def load_floats(
    x: tl.tensor, rows: tl.tensor, start: tl.tensor, length: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Return the [tokens, length] 16-bit floats that the scheme multiplies the weights by."""
    values = load_blocks(x, rows, start, length, spec)
    if spec.round_to_fp4:
        floats = _round_blocks(values).to(tl.bfloat16)  # exact, whatever the input's type
    else:
        floats = values.to(x.dtype.element_ty)
    return floats.reshape(rows.shape[0], length)


@triton.jit
def quantize(values: tl.tensor, spec: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return packed codes [tokens, K/2], and the scale byte and the mark of each block."""
    tokens: tl.constexpr = values.shape[0]
    blocks: tl.constexpr = values.shape[1]
    if values.dtype == tl.float16:
        values = values.to(tl.float32)
    # A lane loads eight neighbours. They become eight tensors, so that it can work on them at once.
    eight = _split_eight(values.reshape(tokens, blocks, BLOCK // 8, 2, 2, 2))
    largest = _magnitude_bits(eight[0])
    for index in tl.static_range(1, 8):
        largest = tl.maximum(largest, _magnitude_bits(eight[index]))
    scales, marks = _scales_and_marks(tl.max(largest, 2))
    if spec.fp4_hardware:
        four = tl.map_elementwise(_encode_on_gfx950, scales[:, :, None], marks[:, :, None], *eight)
    else:
        four = _encode_in_software(scales[:, :, None], eight)
    codes = tl.join(tl.join(four[0], four[2]), tl.join(four[1], four[3]))
    scales = tl.where(marks == NON_FINITE, _NAN_SCALE, scales).to(tl.uint8)
    return codes.reshape(tokens, blocks * BLOCK // 2), scales, marks


@triton.jit
def power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    """Return 2^(biased_exponent - 127) as a float32, for 1 to 254."""
    return (biased_exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _rotate(values: tl.tensor) -> tl.tensor:
    rotated = values.to(tl.float32)
    for stage in tl.static_range(5):
        rotated = _butterfly(rotated, 1 << stage)
    return rotated * _ROTATION_FACTOR


@triton.jit
def _butterfly(values: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    groups: tl.constexpr = values.shape[1] * BLOCK // (2 * distance)
    pairs = values.reshape(values.shape[0], groups, 2, distance)
    # a ^ (a ^ b) is b. Unlike a split, this reaches a partner in another lane without using LDS.
    bits = pairs.to(tl.int32, bitcast=True)
    partners = (bits ^ tl.xor_sum(bits, 2, keep_dims=True)).to(tl.float32, bitcast=True)
    is_upper = tl.arange(0, 2)[:, None] == 1
    return (partners + tl.where(is_upper, -pairs, pairs)).reshape(values.shape)


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Magnitudes are compared as integers, where a NaN is the largest and so is not lost."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scales_and_marks(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Apply the `even` rule to the bits of each block's largest magnitude."""
    # A mantissa of 1.75 or more carries into the exponent.
    exponents = (tl.minimum(largest, _EXPONENT_BITS) + 0x200000) >> 23
    scales = tl.minimum(tl.maximum(exponents - 2, 0), _SATURATING_SCALE)
    is_tiny = (scales < _LOWEST_ORDINARY_SCALE) & (largest != 0)
    marks = tl.where(largest >= _EXPONENT_BITS, NON_FINITE, tl.where(is_tiny, TINY, ORDINARY))
    return scales, marks


@triton.jit
def _round_blocks(values: tl.tensor) -> tl.tensor:
    scales, marks = _scales_and_marks(tl.max(_magnitude_bits(values), 2))
    shifted, offset = _snap_to_grid(values, scales[:, :, None])
    factors = tl.maximum(scales << 23, 1 << 22).to(tl.float32, bitcast=True)  # byte 0 is subnormal
    factors = tl.where(marks == NON_FINITE, float("nan"), factors)
    magnitudes = (shifted - offset) * factors[:, :, None]
    return tl.where(values < 0, -magnitudes, magnitudes)


@triton.jit
def _snap_to_grid(values: tl.tensor, scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Round magnitudes to E2M1, ties to even. Return them with an offset added, and that offset.

    The offset is the power of two whose last bit is worth one step: 0.5 below 2, 1 below 4, else 2.
    """
    scaled = tl.minimum(tl.abs(values.to(tl.float32)) * power_of_two(254 - scales), 6.0)
    exponent = tl.maximum(scaled.to(tl.int32, bitcast=True) >> 23, 127)
    offset = power_of_two(exponent + 22)
    return scaled + offset, offset


@triton.jit
def _encode(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    shifted, _ = _snap_to_grid(values, scales)
    bits = shifted.to(tl.int32, bitcast=True)
    steps, binade = bits & 7, (bits >> 23) - (127 + 22)
    sign = (values.to(tl.float32).to(tl.int32, bitcast=True) >> 28) & 8
    return ((steps + 2 * binade) & 7) | sign


@triton.jit
def _encode_pair(even: tl.tensor, odd: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return (_encode(even, scales) | (_encode(odd, scales) << 4)).to(tl.uint8)


@triton.jit
def _encode_in_software(scales: tl.tensor, eight: tl.tuple) -> tl.tuple:
    return (
        _encode_pair(eight[0], eight[1], scales),
        _encode_pair(eight[2], eight[3], scales),
        _encode_pair(eight[4], eight[5], scales),
        _encode_pair(eight[6], eight[7], scales),
    )


@triton.jit
def _encode_on_gfx950(
    scale: tl.tensor,
    mark: tl.tensor,
    even0: tl.tensor,
    odd0: tl.tensor,
    even1: tl.tensor,
    odd1: tl.tensor,
    even2: tl.tensor,
    odd2: tl.tensor,
    even3: tl.tensor,
    odd3: tl.tensor,
) -> tl.tuple:
    """Encode one lane's scalars. A wave skips the software branch unless a lane of it needs it.

    What the hardware makes of NaN, subnormals and scale 0 is not established, so it never decides.
    """
    eight = even0, odd0, even1, odd1, even2, odd2, even3, odd3
    if mark == ORDINARY:
        divisor = power_of_two(tl.maximum(scale, _LOWEST_ORDINARY_SCALE))  # zero blocks have 0
        if even0.dtype == tl.bfloat16:
            pairs = _pack(even0, odd0), _pack(even1, odd1), _pack(even2, odd2), _pack(even3, odd3)
            four = _convert(_CONVERT_BFLOAT16, pairs, divisor)
        else:
            four = _convert(_CONVERT_FLOAT32, eight, divisor)
    else:
        four = _encode_in_software(scale, eight)
    return four


@triton.jit
def _split_eight(values: tl.tensor) -> tl.tuple:
    """Split the last three axes, each of size 2, keeping their order."""
    even, odd = tl.split(values)
    even0, even1, even2, even3 = _split_four(even)
    odd0, odd1, odd2, odd3 = _split_four(odd)
    return even0, odd0, even1, odd1, even2, odd2, even3, odd3


@triton.jit
def _split_four(values: tl.tensor) -> tl.tuple:
    first_and_third, second_and_fourth = tl.split(values)
    first, third = tl.split(first_and_third)
    second, fourth = tl.split(second_and_fourth)
    return first, second, third, fourth


@triton.jit
def _pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    low_bits, high_bits = low.to(tl.uint16, bitcast=True), high.to(tl.uint16, bitcast=True)
    return low_bits.to(tl.uint32) | (high_bits.to(tl.uint32) << 16)


@triton.jit
def _convert(assembly: tl.constexpr, sources: tl.tuple, divisor: tl.tensor) -> tl.tuple:
    operands = sources + (divisor,)  # noqa: RUF005 - Triton cannot unpack into a tuple
    constraints: tl.constexpr = _FOUR_OUTPUTS + ",v" * len(operands)
    types: tl.constexpr = (tl.uint32, tl.uint32, tl.uint32, tl.uint32)
    first, second, third, fourth = tl.inline_asm_elementwise(
        assembly, constraints, operands, types, is_pure=True, pack=1
    )
    return first.to(tl.uint8), second.to(tl.uint8), third.to(tl.uint8), fourth.to(tl.uint8)
