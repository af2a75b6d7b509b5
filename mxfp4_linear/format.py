"""MXFP4 itself, in plain PyTorch: the reference that every kernel is held to.

A row is cut into blocks of 32 elements. Each element is an E2M1 code (sign, two exponent bits, one
mantissa bit) and each block has one E8M0 scale byte, which means 2^(byte - 127). Byte j of a packed
row holds element 2j in its low nibble and element 2j + 1 in its high nibble.
"""

import functools
from collections.abc import Iterator
from typing import Literal, get_args

import torch

from mxfp4_linear.errors import MXFP4Error, check_torch

check_torch()  # here, because all that computes imports this module

ScaleRule = Literal["even", "floor", "rceil"]

BLOCK_SIZE = 32
MXFP4_BITS = 4 + 8 / BLOCK_SIZE  # for each weight, with its share of a scale
SCALE_BIAS = 127
NAN_SCALE = 255
FLOAT8_MAX = 448.0  # of E4M3
SMALLEST_TOKEN_TOP = 2.0**-100  # keeps FLOAT8_MAX over a token's largest magnitude finite
ROTATION_KEY = "input_rotation"  # marks rotated weights in a state, and holds the block size
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# A block whose largest magnitude is m * 2^e gets the scale 2^(e - 2), doubled for large m. Adding
# one of these to the float32 bits of that magnitude carries into the exponent exactly then.
_CARRY_OF_RULE = {
    "floor": 0,  # never: the OCP specification
    "even": 0x200000,  # m >= 1.75: Quark, compressed-tensors and aiter's Triton quantizer
    "rceil": 0x3FFFFF,  # m > 1.5, so that nothing saturates: torchao
}
# From 1.75 * 2^127 up, a doubled scale would round the block to 2^128, which float32 cannot hold.
# Such blocks keep the scale 2^125 and saturate.
_SATURATING_BITS = 0x7F600000
SATURATING_SCALE = 252


def quantize(
    weight: torch.Tensor, scale_rule: ScaleRule = "even", *, rotate: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round `[..., K]` floats to MXFP4: uint8 codes `[..., K/2]` and scales `[..., K/32]`.

    Elements round to nearest, ties to the even code, and saturate at 6 times the scale. With
    `rotate`, the blocks pass through `rotate_blocks` first, for a layer that rotates its input.
    """
    if scale_rule not in _CARRY_OF_RULE:
        raise MXFP4Error(f"unknown scale rule {scale_rule!r}; use one of {get_args(ScaleRule)}")
    _check_quantizable(weight)
    *leading, k = weight.shape
    rows = weight.detach().reshape(weight.shape[:-1].numel(), k)
    packed = rows.new_empty((len(rows), k // 2), dtype=torch.uint8)
    scales = rows.new_empty((len(rows), k // BLOCK_SIZE), dtype=torch.uint8)
    if not weight.is_meta:
        for part in row_slices(len(rows), k, rows.device):
            blocks = _float_blocks(rotate_blocks(rows[part]) if rotate else rows[part])
            magnitudes = blocks.abs()
            largest = magnitudes.amax(-1)
            if not largest.isfinite().all():
                raise _non_finite_error(rows[part], part.start)
            scales[part] = _scale_bytes(largest, scale_rule)
            codes = _round_to_codes(magnitudes, scales[part]).to(torch.uint8)
            codes = codes.add_(blocks.signbit(), alpha=8).flatten(1)
            torch.add(codes[:, 0::2], codes[:, 1::2], alpha=16, out=packed[part])
    return packed.view(*leading, k // 2), scales.view(*leading, k // BLOCK_SIZE)


def dequantize(
    packed: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Return the `[..., K]` values of MXFP4 codes and scales, rounded once to `dtype`."""
    packed, scales = checked_bytes(packed, scales)
    if not dtype.is_floating_point:
        raise MXFP4Error(f"cannot dequantize to {dtype}; ask for a floating-point dtype")
    row_count, k = packed.shape[:-1].numel(), packed.shape[-1] * 2
    values = packed.new_empty((row_count, k), dtype=dtype)
    packed_rows = packed.reshape(row_count, k // 2)
    scale_rows = scales.reshape(row_count, k // BLOCK_SIZE)
    # The largest values, up to 6 * 2^127, fit float64 alone.
    exact_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    for part in row_slices(row_count, k, packed.device):
        codes = code_values(packed_rows[part]).to(exact_dtype).unflatten(-1, (-1, BLOCK_SIZE))
        values[part] = codes.mul_(scale_values(scale_rows[part])[..., None]).flatten(1)
    return values.view(*packed.shape[:-1], k)


def round_activations(x: torch.Tensor) -> torch.Tensor:
    """Return `dequantize(quantize(x))` in float32; a block with a NaN or an Inf becomes NaN."""
    blocks = _float_blocks(x)
    magnitudes = blocks.abs()
    largest = magnitudes.amax(-1)
    scales = _scale_bytes(largest, "even")
    rounded = _code_magnitudes(_round_to_codes(magnitudes, scales))
    factors = scale_values(scales).masked_fill_(~largest.isfinite(), torch.nan)
    return rounded.copysign_(blocks).mul_(factors[..., None]).flatten(-2)


def round_tokens(x: torch.Tensor, static_scale: torch.Tensor | None = None) -> torch.Tensor:
    """Return `quantize_tokens` multiplied out, in float32."""
    values, scales = quantize_tokens(x, static_scale)
    return values.float().mul_(scales)


def quantize_tokens(
    x: torch.Tensor, static_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round `[..., K]` to E4M3, with a float32 scale `[..., 1]` for each token.

    A token with a NaN or an Inf gets the scale NaN, also where the scale is static.
    """
    values = x.float()
    largest = values.abs().amax(-1, keepdim=True)
    # Tensors on both sides: torch divides by a number, or a number, through a rounded reciprocal.
    limit = torch.full_like(largest, FLOAT8_MAX)
    top = (largest if static_scale is None else limit * static_scale).clamp(min=SMALLEST_TOKEN_TOP)
    rounded = (values * (limit / top)).clamp_(-FLOAT8_MAX, FLOAT8_MAX).to(torch.float8_e4m3fn)
    return rounded, (top / limit).masked_fill_(~largest.isfinite(), torch.nan)


def rotate_blocks(x: torch.Tensor) -> torch.Tensor:
    """Multiply each block of 32 by the orthonormal Sylvester Hadamard matrix, in float32.

    The matrix is its own inverse. Kernels follow this order of operations (butterflies at distances
    1, 2, 4, 8 and 16, then one multiplication), so that every backend quantizes the same bits.
    """
    values = x.float()
    for distance in (1, 2, 4, 8, 16):
        low, high = values.unflatten(-1, (-1, 2, distance)).unbind(-2)
        values = torch.stack((low + high, low - high), dim=-2).flatten(-3)
    return values * BLOCK_SIZE**-0.5


def code_values(packed: torch.Tensor) -> torch.Tensor:
    """Return the unscaled float32 values of packed codes, two for each byte."""
    pairs = _pair_table(packed.device).index_select(0, packed.flatten().int())
    return pairs.view(torch.float32).view(*packed.shape[:-1], packed.shape[-1] * 2)


def scale_values(scales: torch.Tensor) -> torch.Tensor:
    """Return E8M0 bytes as float32. Byte 0 is the subnormal 2^-127 and byte 255 is NaN."""
    bits = (scales.int() << 23).clamp_(min=1 << 22)
    return bits.view(torch.float32).masked_fill_(scales == NAN_SCALE, torch.nan)


def checked_bytes(packed: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Check that codes and scales belong together, and view torch's FP4 and E8M0 types as uint8."""
    for name, tensor, typed in (
        ("packed weights", packed, torch.float4_e2m1fn_x2),
        ("scales", scales, torch.float8_e8m0fnu),
    ):
        if tensor.dtype not in (torch.uint8, typed):
            raise MXFP4Error(
                f"{name} have dtype {tensor.dtype}, not torch.uint8 or {typed}; "
                "make them with quantize()"
            )
    if packed.ndim == 0:
        raise MXFP4Error("packed weights are a scalar; they must be [N, K/2]")
    check_width(packed.shape[-1] * 2)
    expected = [*packed.shape[:-1], packed.shape[-1] * 2 // BLOCK_SIZE]
    if list(scales.shape) != expected:
        raise MXFP4Error(
            f"packed weights of shape {list(packed.shape)} need scales of shape {expected} "
            f"(one for every {BLOCK_SIZE} elements, unshuffled), not {list(scales.shape)}"
        )
    if packed.device != scales.device:
        raise MXFP4Error(
            f"packed weights are on {packed.device} and scales on {scales.device}; "
            "move them to one device"
        )
    return packed.view(torch.uint8), scales.view(torch.uint8)


def check_width(k: int) -> None:
    if k <= 0 or k % BLOCK_SIZE:
        raise MXFP4Error(
            f"K (in_features) is {k}, which is not a positive multiple of {BLOCK_SIZE}, "
            "the MXFP4 block size; leave it unquantized or pad it with zeros"
        )


def row_slices(rows: int, k: int, device: torch.device, multiple: int = 1) -> Iterator[slice]:
    """Cut rows into slices whose float copies fit a CPU's cache, or take little of a GPU."""
    elements = 1 << 18 if device.type == "cpu" else 1 << 23
    step = max(elements // (k * multiple), 1) * multiple
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def _check_quantizable(weight: torch.Tensor) -> None:
    if weight.dtype not in FLOAT_DTYPES:
        raise MXFP4Error(
            f"cannot quantize dtype {weight.dtype}; cast to bfloat16, float16 or float32 first"
        )
    if weight.ndim == 0:
        raise MXFP4Error("cannot quantize a scalar; pass a tensor of shape [N, K]")
    check_width(weight.shape[-1])


def _non_finite_error(rows: torch.Tensor, first_row: int) -> MXFP4Error:
    if rows.isfinite().all():
        return MXFP4Error("the weights overflow float32 when rotated; quantize without rotation")
    row, column = (~rows.isfinite()).nonzero()[0].tolist()
    return MXFP4Error(
        f"non-finite weight {rows[row, column].item()} at row {first_row + row}, column {column}; "
        "MXFP4 holds no NaN or Inf, so repair the source weights"
    )


def _float_blocks(values: torch.Tensor) -> torch.Tensor:
    return values.float().unflatten(-1, (-1, BLOCK_SIZE))


def _scale_bytes(largest: torch.Tensor, rule: ScaleRule) -> torch.Tensor:
    bits = largest.view(torch.int32).clamp(max=_SATURATING_BITS)
    exponents = ((bits + _CARRY_OF_RULE[rule]) >> 23).sub_(2).clamp_(min=0)
    if rule == "rceil":  # aiter rounds every subnormal scale up, to 2^-126
        exponents.clamp_(min=bits.sign())
    return exponents.masked_fill_(bits == _SATURATING_BITS, SATURATING_SCALE).to(torch.uint8)


def _round_to_codes(magnitudes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Return codes 0 to 7 as floats, overwriting `magnitudes`."""
    scaled = magnitudes.mul_(scale_values(2 * SCALE_BIAS - scales)[..., None])
    # E2M1 has steps of 0.5 below 2, of 1 below 4 and of 2 above. Each grid gives the right code in
    # its own range and a larger one outside it, and `round` takes ties to the even code.
    codes = (scaled * 2).round_()
    torch.minimum(codes, scaled.round().add_(2), out=codes)
    torch.minimum(codes, scaled.mul_(0.5).round_().add_(4), out=codes)
    return codes.clamp_(max=7)


def _pair_table(device: torch.device) -> torch.Tensor:
    """Both float32 values of each byte as one int64, so that one lookup fetches the pair."""
    # A GPU builds it anew: a cached one could be born in a graph capture or on another stream.
    return _cpu_pair_table() if device.type == "cpu" else _build_pair_table(device)


@functools.cache
def _cpu_pair_table() -> torch.Tensor:
    with torch.inference_mode(False):
        return _build_pair_table(torch.device("cpu"))


def _build_pair_table(device: torch.device) -> torch.Tensor:
    every_byte = torch.arange(256, device=device)
    codes = torch.stack((every_byte & 15, every_byte >> 4), dim=-1)
    magnitudes = _code_magnitudes((codes & 7).float())
    return torch.where(codes >= 8, -magnitudes, magnitudes).view(torch.int64).flatten()


def _code_magnitudes(codes: torch.Tensor) -> torch.Tensor:
    """Map codes 0 to 7, as floats, to 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    return torch.maximum(torch.maximum(codes * 0.5, codes - 2), codes * 2 - 8)
