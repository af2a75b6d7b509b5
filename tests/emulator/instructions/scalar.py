"""The scalar unit: arithmetic, comparisons and loads."""

import operator

import numpy as np

from ..assembly import Kind, Operand
from ..waits import Queue
from .bits import (
    COMPARISONS,
    bit_field,
    high_product,
    leading_zeros,
    reverse_bits,
    trailing_zeros,
)
from .registry import Step, instruction

BITWISE = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda left, right: left & ~right,
    "orn2": lambda left, right: left | ~right,
    "nand": lambda left, right: ~(left & right),
    "nor": lambda left, right: ~(left | right),
    "xnor": lambda left, right: ~(left ^ right),
}


def _source_type(opcode: str) -> np.dtype:
    suffix = opcode.rsplit("_", 1)[1]
    return np.dtype(f"{'int' if suffix[0] == 'i' else 'uint'}{64 if suffix[1:] == '64' else 32}")


def _read(waves, operand, dtype):
    if operand.count == 1 and dtype.itemsize == 8:  # The shift or field of a 64-bit operation.
        return waves.scalar(operand).astype(dtype)
    return waves.scalar(operand, 8 * dtype.itemsize).view(dtype)


def _arithmetic(parsed, compute, reads_scc=False):
    """`compute` returns the result, or the result and SCC. The opcode's suffix types its inputs."""
    destination, *sources = parsed.operands
    dtype = _source_type(parsed.opcode)
    if parsed.opcode in ("s_movk_i32", "s_addk_i32", "s_mulk_i32"):
        sources = [destination, _signed_16(sources[0])]
    elif parsed.opcode.startswith("s_bitset"):
        sources = [destination, *sources]

    def run(waves):
        inputs = [_read(waves, source, dtype) for source in sources]
        result = compute(*inputs, waves.scc) if reads_scc else compute(*inputs)
        if isinstance(result, tuple):
            result, scc = result
            waves.scc = scc if len(scc) == len(waves) else scc.repeat(len(waves))
        waves.set_scalar(destination, result)

    return run


def _signed_16(constant: Operand) -> Operand:
    return Operand(Kind.CONSTANT, value=(constant.value + 0x8000) % 0x10000 - 0x8000)


def _flag_nonzero(compute):
    def flagged(*inputs):
        result = compute(*inputs)
        return result, result != 0

    return flagged


def _flag_overflow(compute):
    """SCC is set when the exact result does not fit the inputs' type: a carry, or an overflow."""

    def flagged(*inputs):
        exact = compute(*(value.astype(np.int64) for value in inputs))
        result = exact.astype(inputs[0].dtype)
        return result, result != exact

    return flagged


def _shift(value, distance):
    return distance & 8 * value.itemsize - 1


def _field(value, control):
    return bit_field(value, _shift(value, control), np.minimum(control >> 16 & 127, 63))


def _define(opcodes: str, compute, **options) -> None:
    instruction(*opcodes.split(), compute=compute, **options)(_arithmetic)


_define("s_mov_b32 s_mov_b64", lambda value: value)
_define("s_movk_i32", lambda old, value: value)
_define("s_cselect_b32 s_cselect_b64", lambda yes, no, scc: np.where(scc, yes, no), reads_scc=True)
_define("s_add_u32 s_add_i32 s_addk_i32", _flag_overflow(operator.add))
_define("s_sub_u32 s_sub_i32", _flag_overflow(operator.sub))
_define("s_addc_u32", _flag_overflow(lambda x, y, carry: x + y + carry), reads_scc=True)
_define("s_subb_u32", _flag_overflow(lambda x, y, borrow: x - y - borrow), reads_scc=True)
_define("s_mul_i32 s_mulk_i32", operator.mul)
_define("s_mul_hi_u32 s_mul_hi_i32", high_product)
_define("s_min_u32 s_min_i32", lambda x, y: (np.minimum(x, y), x < y))
_define("s_max_u32 s_max_i32", lambda x, y: (np.maximum(x, y), x >= y))
_define("s_abs_i32", _flag_nonzero(np.abs))
_define("s_not_b32 s_not_b64", _flag_nonzero(operator.invert))
_define("s_lshl_b32 s_lshl_b64", _flag_nonzero(lambda x, y: x << _shift(x, y)))
_define("s_lshr_b32 s_lshr_b64", _flag_nonzero(lambda x, y: x >> _shift(x, y)))
_define("s_ashr_i32 s_ashr_i64", _flag_nonzero(lambda x, y: x >> _shift(x, y)))
_define("s_bfe_u32 s_bfe_i32 s_bfe_u64 s_bfe_i64", _flag_nonzero(_field))
_define("s_bfm_b32", lambda width, offset: (1 << (width & 31)) - 1 << (offset & 31))
_define("s_bitset0_b32", lambda old, bit: old & ~(1 << (bit & 31)))
_define("s_bitset1_b32", lambda old, bit: old | 1 << (bit & 31))
_define("s_brev_b32", reverse_bits)
_define("s_bcnt1_i32_b32 s_bcnt1_i32_b64", _flag_nonzero(np.bitwise_count))
_define("s_ff1_i32_b32 s_ff1_i32_b64", trailing_zeros)
_define("s_flbit_i32_b32", leading_zeros)
_define("s_sext_i32_i8", lambda value: value.astype(np.int8))
_define("s_sext_i32_i16", lambda value: value.astype(np.int16))
_define("s_pack_ll_b32_b16", lambda low, high: low & 0xFFFF | high << 16)
_define("s_pack_lh_b32_b16", lambda low, high: low & 0xFFFF | high & 0xFFFF0000)
_define("s_pack_hh_b32_b16", lambda low, high: low >> 16 | high & 0xFFFF0000)
for _name, _combine in BITWISE.items():
    _define(f"s_{_name}_b32 s_{_name}_b64", _flag_nonzero(_combine))
for _bits in (1, 2, 3, 4):
    _define(f"s_lshl{_bits}_add_u32", _flag_overflow(lambda x, y, bits=_bits: (x << bits) + y))


_TESTS = {
    f"s_{form}_{name}_{suffix}": compare
    for name, compare in COMPARISONS.items()
    for form in ("cmp", "cmpk")
    for suffix in ("i32", "u32")
    if name != "ne"
} | {
    "s_cmp_eq_u64": operator.eq,
    "s_cmp_lg_u64": operator.ne,
    "s_bitcmp0_b32": lambda value, bit: value >> (bit & 31) & 1 == 0,
    "s_bitcmp1_b32": lambda value, bit: value >> (bit & 31) & 1 == 1,
}


@instruction(*_TESTS)
def _compare(parsed):
    left, right = parsed.operands
    test, dtype = _TESTS[parsed.opcode], _source_type(parsed.opcode)
    if parsed.opcode.startswith("s_cmpk") and dtype.kind == "i":
        right = _signed_16(right)

    def run(waves):
        result = test(_read(waves, left, dtype), _read(waves, right, dtype))
        waves.scc = np.broadcast_to(result, len(waves))

    return run


@instruction("s_load_dword", *(f"s_load_dwordx{count}" for count in (2, 4, 8, 16)))
def _load(parsed):
    destination, base, offset = parsed.operands
    immediate = parsed.take("offset", 0)

    def run(waves):
        distance = offset.value if offset.kind is Kind.CONSTANT else waves.scalar(offset)
        addresses = waves.scalar(base, 64).view(np.int64) + distance + immediate
        data = waves.launch.memory.load_scalar(addresses & ~3, 4 * destination.count)
        waves.sgprs[destination.span] = data.view(np.uint32).T

    return Step(run, Queue.SCALAR_MEMORY, destination)
