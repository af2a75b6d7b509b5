"""Vector moves, integer arithmetic and bit operations."""

import operator
from functools import reduce

import numpy as np

from ..waves import LANE
from .bits import bit_field, high_product, leading_zeros, reverse_bits, trailing_zeros
from .dpp import take_lane_shuffle
from .lanewise import build_lanewise, define, destination_writer, source_readers
from .registry import instruction

_LANES_BELOW = (np.uint64(1) << LANE.astype(np.uint64)) - np.uint64(1)


def shift_left(distance, value):
    return value << (distance & 8 * value.itemsize - 1).astype(value.dtype, copy=False)


def shift_right(distance, value):
    return value >> (distance & 8 * value.itemsize - 1).astype(value.dtype, copy=False)


def _each(name: str, suffixes: str = "u32 i32 u16 i16") -> str:
    return " ".join(f"{name}_{suffix}" for suffix in suffixes.split())


def _join(high, low):
    return high.astype(np.uint64) << 32 | low


def _permute_bytes(high, low, selectors):
    """Selectors 0 to 7 pick a byte, 8 to 11 spread a sign bit, 12 gives 0x00 and the rest 0xFF."""
    pool, result = _join(high, low), 0
    for position in range(0, 32, 8):
        selector = selectors >> position & 0xFF
        byte = pool >> 8 * (selector & 7) & 0xFF
        if selector.max() >= 8:
            sign = (pool >> 16 * (selector & 3) + 15 & 1) * 0xFF
            fixed = np.where(selector == 12, np.uint64(0), np.uint64(0xFF))
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, fixed))
        result = result | byte << position
    return result.astype(np.uint32)


def _count_lanes_below(half: int):
    below = (_LANES_BELOW >> 32 * half).astype(np.uint32)
    return lambda mask, start: np.bitwise_count(mask & below) + start


define("v_mov_b32 v_mov_b64", lambda value: value)
define("v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32", lambda value: value)

define(_each("v_add"), operator.add)
define(_each("v_sub"), operator.sub)
define("v_subrev_u32 v_subrev_u16", lambda x, y: y - x)
define("v_add3_u32", lambda x, y, z: x + y + z)
define("v_mul_lo_u32 v_mul_lo_u16 v_mul_u32_u24 v_mul_i32_i24", operator.mul)
define("v_mul_hi_u32 v_mul_hi_i32 v_mul_hi_u32_u24 v_mul_hi_i32_i24", high_product)
define("v_mad_u32_u24", lambda x, y, z: x * y + z, sources="u24 u24 u32")
define("v_mad_i32_i24", lambda x, y, z: x * y + z, sources="i24 i24 i32")
define("v_mad_u32_u16", lambda x, y, z: x.astype(z.dtype) * y + z, sources="u16 u16 u32")
define("v_mad_i32_i16", lambda x, y, z: x.astype(z.dtype) * y + z, sources="i16 i16 i32")
define("v_mad_u16 v_mad_i16", lambda x, y, z: x * y + z)
define("v_mad_legacy_u16 v_mad_legacy_i16", lambda x, y, z: (x * y + z).view(np.uint16))
define(_each("v_min"), np.minimum)
define(_each("v_max"), np.maximum)
define(_each("v_min3"), lambda *values: reduce(np.minimum, values))
define(_each("v_max3"), lambda *values: reduce(np.maximum, values))
define(_each("v_med3"), lambda x, y, z: np.clip(z, np.minimum(x, y), np.maximum(x, y)))

define("v_not_b32", operator.invert)
define("v_and_b32", operator.and_)
define("v_or_b32", operator.or_)
define("v_xor_b32", operator.xor)
define("v_xnor_b32", lambda x, y: ~(x ^ y))
define("v_or3_b32", lambda x, y, z: x | y | z)
define("v_and_or_b32", lambda x, y, z: x & y | z)
define("v_xad_u32", lambda x, y, z: (x ^ y) + z)
define("v_bfi_b32", lambda mask, ones, zeros: mask & ones | ~mask & zeros)
define("v_bfm_b32", lambda width, offset: (1 << (width & 31)) - 1 << (offset & 31))
define(
    "v_bfe_u32 v_bfe_i32", lambda value, offset, width: bit_field(value, offset & 31, width & 31)
)
define("v_bfrev_b32", reverse_bits)
define("v_ffbh_u32", leading_zeros)
define("v_ffbl_b32", trailing_zeros)
define("v_bcnt_u32_b32", lambda value, start: np.bitwise_count(value) + start)
define("v_mbcnt_lo_u32_b32", _count_lanes_below(0))
define("v_mbcnt_hi_u32_b32", _count_lanes_below(1))
define("v_perm_b32", _permute_bytes)

define("v_lshlrev_b32 v_lshlrev_b16", shift_left)
define("v_lshrrev_b32 v_lshrrev_b16 v_ashrrev_i32 v_ashrrev_i16", shift_right)
define("v_lshlrev_b64", shift_left, sources="u32 u64")
define("v_lshrrev_b64", shift_right, sources="u32 u64")
define("v_ashrrev_i64", shift_right, sources="u32 i64")
define("v_lshl_add_u32", lambda value, distance, addend: shift_left(distance, value) + addend)
define("v_lshl_or_b32", lambda value, distance, other: shift_left(distance, value) | other)
define("v_add_lshl_u32", lambda x, y, distance: shift_left(distance, x + y))
define("v_lshl_add_u64", lambda x, distance, y: (x << (distance & 7)) + y, sources="u64 u32 u64")
define("v_alignbit_b32", lambda x, y, bits: (_join(x, y) >> (bits & 31)).astype(np.uint32))
define("v_alignbyte_b32", lambda x, y, count: (_join(x, y) >> 8 * (count & 3)).astype(np.uint32))


@instruction("v_bitop3_b32", "v_bitop3_b16")
def _truth_table(parsed):
    table = parsed.take("bitop3", 0)
    rows = [row for row in range(8) if table >> row & 1]

    def compute(x, y, z):
        literals = (~x, x), (~y, y), (~z, z)
        terms = (
            literals[0][row >> 2] & literals[1][row >> 1 & 1] & literals[2][row & 1] for row in rows
        )
        return reduce(operator.or_, terms, np.zeros_like(x))

    return build_lanewise(parsed, compute)


@instruction("v_cndmask_b32")
def _select(parsed):
    _, *choices, condition = parsed.operands
    shuffle = take_lane_shuffle(parsed)
    if_clear, if_set = source_readers(parsed, choices, ["u32"] * 2, shuffle)
    write = destination_writer(parsed, shuffle)
    return lambda waves: write(
        waves, np.where(waves.lane_mask(condition), if_set(waves), if_clear(waves))
    )


@instruction("v_add_co_u32", "v_addc_co_u32", compute=lambda x, y, carry: x + y + carry)
@instruction("v_sub_co_u32", "v_subb_co_u32", compute=lambda x, y, borrow: x - y - borrow)
@instruction("v_subrev_co_u32", "v_subbrev_co_u32", compute=lambda x, y, borrow: y - x - borrow)
def _with_carry(parsed, compute):
    _, carry_out, left, right, *carry_in = parsed.operands
    readers = source_readers(parsed, [left, right], ["u32"] * 2)
    write = destination_writer(parsed)

    def run(waves):
        carry = waves.lane_mask(carry_in[0]) if carry_in else 0
        exact = compute(*(read(waves).astype(np.int64) for read in readers), carry)
        write(waves, exact.astype(np.uint32))
        waves.set_lane_mask(carry_out, exact >> 32 != 0)

    return run


@instruction("v_mad_u64_u32", kinds=["u32", "u32", "u64"])
@instruction("v_mad_i64_i32", kinds=["i32", "i32", "i64"])
def _wide_multiply_add(parsed, kinds):
    destination, carry_out, *sources = parsed.operands
    readers = source_readers(parsed, sources, kinds)

    def run(waves):
        left, right, addend = (read(waves) for read in readers)
        product = left.astype(addend.dtype) * right
        result = product + addend
        waves.set_vector(destination, result.view(np.uint64))
        # Bit 64 of the exact result: a carry when unsigned, and its sign when signed.
        wrapped = (result < addend) != (product < 0)
        waves.set_lane_mask(carry_out, wrapped != (result < 0))

    return run
