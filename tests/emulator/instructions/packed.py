"""Packed operations: two 16-bit values in a register, or two float32 in a pair of them."""

import operator
from dataclasses import replace
from functools import reduce

import numpy as np

from ..assembly import Kind, Operand
from ..errors import Fault
from .floating import fused_multiply_add
from .integer import shift_left, shift_right
from .lanewise import clamped, destination_writer, source_reader, to_bits
from .registry import instruction

_OPERATIONS = {
    "add_f32 add_f16 add_u16 add_i16": operator.add,
    "sub_u16 sub_i16": operator.sub,
    "mul_f32 mul_f16 mul_lo_u16": operator.mul,
    "fma_f32 fma_f16": fused_multiply_add,
    "mad_u16 mad_i16": lambda x, y, z: x * y + z,
    "min_u16 min_i16 min_f16": np.fmin,
    "max_u16 max_i16 max_f16": np.fmax,
    "minimum3_f16": lambda *values: reduce(np.minimum, values),
    "maximum3_f16": lambda *values: reduce(np.maximum, values),
    "lshlrev_b16": shift_left,
    "lshrrev_b16 ashrrev_i16": shift_right,
}


def _half_reader(operand: Operand, kind: str, half: int, negate: bool = False):
    if kind.endswith("16"):
        return source_reader(replace(operand, negate=bool(negate)), kind, f"WORD_{half}")
    if operand.kind is not Kind.CONSTANT:
        operand = operand.part(half)
    elif half:  # A constant fills the low register of the pair, and its sign the high one.
        is_negative_integer = isinstance(operand.value, int) and operand.value < 0
        operand = Operand(Kind.CONSTANT, value=-int(is_negative_integer))
    return source_reader(replace(operand, negate=bool(negate)), kind)


def _packed(parsed, compute):
    destination, *sources = parsed.operands
    kind, count = parsed.opcode.rsplit("_", 1)[1], len(sources)
    if parsed.opcode == "v_pk_fma_f32" and parsed.modifiers.get("op_sel") == [0, 1, 0]:
        raise Fault("gfx950 is reported to execute this op_sel wrongly at times")

    def readers(select: str, default: int, negate: str):
        halves, signs = parsed.take(select, [default] * count), parsed.take(negate, [0] * count)
        choices = zip(sources, halves, signs, strict=True)
        return [_half_reader(source, kind, half, sign) for source, half, sign in choices]

    halves = readers("op_sel", 0, "neg_lo"), readers("op_sel_hi", 1, "neg_hi")
    if parsed.take("clamp"):
        compute = clamped(compute)

    def run(waves):
        low, high = (to_bits(compute(*[read(waves) for read in half])) for half in halves)
        if destination.count == 1:
            waves.set_vector(destination, low | high << 16)
        else:
            waves.set_vector(destination.part(0), low)
            waves.set_vector(destination.part(1), high)

    return run


for _names, _compute in _OPERATIONS.items():
    instruction(*(f"v_pk_{name}" for name in _names.split()), compute=_compute)(_packed)


@instruction("v_pk_mov_b32")
def _move_pair(parsed):
    destination, *sources = parsed.operands
    parsed.take("op_sel_hi")
    choices = zip(sources, parsed.take("op_sel", [0, 0]), strict=True)
    low, high = (_half_reader(source, "u32", half) for source, half in choices)
    return lambda waves: waves.set_vector(
        destination, low(waves) | high(waves).astype(np.uint64) << 32
    )


@instruction("v_fma_mix_f32", field=None)
@instruction("v_fma_mixlo_f16", field="WORD_0")
@instruction("v_fma_mixhi_f16", field="WORD_1")
def _mixed_precision(parsed, field):
    """op_sel_hi says which sources are float16, and op_sel which half holds them."""
    halves, are_half = parsed.take("op_sel", [0] * 3), parsed.take("op_sel_hi", [0] * 3)
    readers = [
        source_reader(source, "f16", f"WORD_{half}") if is_half else source_reader(source, "f32")
        for source, half, is_half in zip(parsed.operands[1:], halves, are_half, strict=True)
    ]
    write = destination_writer(parsed, kept_field=field)

    def run(waves):
        result = fused_multiply_add(*(read(waves).astype(np.float32) for read in readers))
        write(waves, result.astype(np.float16) if field else result)

    return run


@instruction("v_dot2_f32_f16", "v_dot2c_f32_f16", "v_dot2_f32_bf16", "v_dot2c_f32_bf16")
def _dot_product(parsed):
    destination, left, right, *addend = parsed.operands
    kind = parsed.opcode.rsplit("_", 1)[1]
    pairs = [[_half_reader(source, kind, half) for source in (left, right)] for half in (0, 1)]
    read_addend = source_reader(addend[0] if addend else destination, "f32")

    def run(waves):
        total = sum(first(waves).astype(np.float64) * second(waves) for first, second in pairs)
        waves.set_vector(destination, to_bits((total + read_addend(waves)).astype(np.float32)))

    return run
