"""Vector floating-point arithmetic and conversions. Subnormals are kept, as compilers ask."""

import operator
from functools import reduce

import numpy as np

from .lanewise import define, source_readers, to_bfloat16, to_bits
from .registry import instruction


def fused_multiply_add(x, y, z):
    """The product is exact in float64. The sum is rounded to odd, so only the last cast rounds."""
    product = x.astype(np.float64) * y
    total = product + z
    addend = total - product
    error = (product - (total - addend)) + (z - addend)
    is_cut = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    if is_cut.any():
        total = np.where(is_cut, np.nextafter(total, np.copysign(np.inf, error)), total)
    return total.astype(z.dtype)


def _both(name: str) -> str:
    return f"{name}_f32 {name}_f16"


def _to_integer(dtype):
    limits = np.iinfo(dtype)
    return lambda x: np.nan_to_num(x.astype(np.float64)).clip(limits.min, limits.max).astype(dtype)


def _flush(values):
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * 0, values)


def _transcendental(function):
    """These units flush float32 subnormals, in and out."""
    return lambda values: _flush(function(_flush(values)))


def _pack(low, high):
    return to_bits(low) | to_bits(high) << 16


def _half_toward_zero(values):
    nearest = values.astype(np.float16)
    return np.where(np.abs(nearest) > np.abs(values), np.nextafter(nearest, np.float16(0)), nearest)


def _median(x, y, z):
    middle = np.maximum(np.minimum(x, y), np.minimum(np.maximum(x, y), z))
    return np.where(np.isnan(middle), np.fmin(np.fmin(x, y), z), middle)


define(_both("v_add") + " v_add_f64", operator.add)
define(_both("v_sub"), operator.sub)
define(_both("v_subrev"), lambda x, y: y - x)
define(_both("v_mul") + " v_mul_f64", operator.mul)
define(_both("v_fma") + " v_fmaak_f32 v_fmamk_f32", fused_multiply_add)
define("v_fmac_f32", fused_multiply_add, accumulates=True)
define(_both("v_min"), np.fmin)
define(_both("v_max"), np.fmax)
define(_both("v_min3"), lambda *values: reduce(np.fmin, values))
define(_both("v_max3"), lambda *values: reduce(np.fmax, values))
define(_both("v_med3"), _median)
define("v_minimum3_f32", lambda *values: reduce(np.minimum, values))
define("v_maximum3_f32", lambda *values: reduce(np.maximum, values))
define(_both("v_floor"), np.floor)
define(_both("v_ceil"), np.ceil)
define(_both("v_trunc"), np.trunc)
define(_both("v_rndne"), np.rint)
define("v_ldexp_f32", np.ldexp, sources="f32 i32")
define("v_frexp_mant_f32", lambda x: np.frexp(x)[0])
define("v_frexp_exp_i32_f32", lambda x: np.frexp(x)[1])
define("v_rcp_f32 v_rcp_iflag_f32", _transcendental(np.reciprocal))
define("v_sqrt_f32", _transcendental(np.sqrt))
define("v_rsq_f32", _transcendental(lambda x: 1 / np.sqrt(x)))
define("v_exp_f32", _transcendental(np.exp2))
define("v_log_f32", _transcendental(np.log2))

define("v_cvt_f32_u32 v_cvt_f32_i32 v_cvt_f32_f16 v_cvt_f32_f64", lambda x: x.astype(np.float32))
define("v_cvt_f32_bf16", lambda x: x)
define("v_cvt_f16_f32 v_cvt_f16_u16 v_cvt_f16_i16", lambda x: x.astype(np.float16))
define("v_cvt_f64_f32 v_cvt_f64_u32 v_cvt_f64_i32", lambda x: x.astype(np.float64))
define("v_cvt_u32_f32", _to_integer(np.uint32))
define("v_cvt_i32_f32", _to_integer(np.int32))
define("v_cvt_u16_f16", _to_integer(np.uint16))
define("v_cvt_i16_f16", _to_integer(np.int16))
define("v_cvt_pk_bf16_f32", lambda low, high: to_bfloat16(low) | to_bfloat16(high) << 16)
define("v_cvt_pk_f16_f32", lambda low, high: _pack(low.astype("f2"), high.astype("f2")))
define("v_cvt_pkrtz_f16_f32", lambda *pair: _pack(*map(_half_toward_zero, pair)))
define("v_pack_b32_f16", _pack)
for _byte in range(4):
    define(
        f"v_cvt_f32_ubyte{_byte}",
        lambda x, first=8 * _byte: (x >> first & 0xFF).astype(np.float32),
        sources="u32",
    )

# A division is v_div_scale, Newton steps, v_div_fmas and v_div_fixup, and is correctly rounded.
# The last of them has both operands, so it divides, and the scaling can be left out.
define("v_div_fmas_f32", fused_multiply_add)
define("v_div_fixup_f32", lambda estimate, denominator, numerator: numerator / denominator)


@instruction("v_div_scale_f32")
def _division_scale(parsed):
    destination, scaled, value, *_ = parsed.operands
    (read,) = source_readers(parsed, [value], ["u32"])

    def run(waves):
        waves.set_vector(destination, read(waves))
        waves.set_lane_mask(scaled, np.False_)

    return run
