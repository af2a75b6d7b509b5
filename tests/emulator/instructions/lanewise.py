"""What all lane-by-lane vector instructions share: operand types, modifiers, SDWA and DPP.

A family gives `define` a function of typed arrays. The opcode's last suffix is the type of its
sources, and the type of the function's result decides how the destination is written.
"""

from collections.abc import Callable

import numpy as np

from ..assembly import Instruction, Kind, Operand
from ..errors import Unsupported
from .dpp import take_lane_shuffle
from .registry import instruction


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32, copy=False) << 16).view(np.float32)


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Round float32 to the nearest bfloat16, ties to even. The bits come back as uint32."""
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), bits >> 16 | 0x40, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


DECODERS = {
    "u32": lambda bits: bits,
    "i32": lambda bits: bits.view(np.int32),
    "f32": lambda bits: bits.view(np.float32),
    "u24": lambda bits: bits & 0xFFFFFF,
    "i24": lambda bits: (bits << 8).view(np.int32) >> 8,
    "u16": lambda bits: bits.astype(np.uint16),
    "i16": lambda bits: bits.astype(np.int16),
    "f16": lambda bits: bits.astype(np.uint16).view(np.float16),
    "bf16": from_bfloat16,
    "u64": lambda bits: bits,
    "i64": lambda bits: bits.view(np.int64),
    "f64": lambda bits: bits.view(np.float64),
}
DECODERS |= {f"b{width}": DECODERS[f"u{width}"] for width in (16, 32, 64)}
# SDWA's selectors, as (first bit, width).
_FIELDS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)}
_FIELDS |= {f"BYTE_{index}": (8 * index, 8) for index in range(4)}
_UNSIGNED = {size: np.dtype(f"uint{8 * size}") for size in (1, 2, 4, 8)}


def to_bits(values: np.ndarray) -> np.ndarray:
    """The bits of a result. A narrow one is padded with zeros."""
    bits = values.view(_UNSIGNED[values.itemsize])
    return bits.astype(np.uint32) if values.itemsize < 4 else bits


def narrow_constant(operand: Operand, kind: str) -> Operand:
    """An inline float constant has the width of the operation that reads it."""
    if isinstance(operand.value, float) and kind == "f16":
        bits = int(np.float16(operand.value).view(np.uint16))
    elif isinstance(operand.value, float) and kind == "bf16":
        bits = int(np.float32(operand.value).view(np.uint32)) >> 16
    else:
        return operand
    return Operand(Kind.CONSTANT, value=bits, negate=operand.negate, absolute=operand.absolute)


def source_reader(operand: Operand, kind: str, field: str = "DWORD", shuffle=None) -> Callable:
    """A function from the waves to the operand's values, with its modifiers applied."""
    operand = narrow_constant(operand, kind)
    width = 64 if kind.endswith("64") else 32
    sign = 1 << (15 if kind.endswith("16") else width - 1)
    first, field_width = _FIELDS[field]
    decode = DECODERS[kind]

    def read(waves):
        bits = waves.vector(operand, width)
        if shuffle:
            bits = shuffle.apply(waves, bits)
        if field_width < 32:
            bits = bits << 32 - first - field_width
            bits = bits.view(np.int32) if operand.sign_extend else bits
            bits = (bits >> 32 - field_width).view(np.uint32)
        if operand.absolute:
            bits = bits & sign - 1
        return decode(bits ^ sign if operand.negate else bits)

    return read


def source_readers(parsed: Instruction, operands, kinds, shuffle=None, high_halves=()) -> list:
    readers = []
    for position, (operand, kind) in enumerate(zip(operands, kinds, strict=True)):
        default = "WORD_1" if position < len(high_halves) and high_halves[position] else "DWORD"
        field = parsed.take(f"src{position}_sel", default)
        readers.append(source_reader(operand, kind, field, shuffle if position == 0 else None))
    return readers


def destination_writer(parsed: Instruction, shuffle=None, kept_field: str | None = None):
    """A function that writes a result. With `kept_field`, the register's other bits stay."""
    destination = parsed.operands[0]
    first, width = _FIELDS[parsed.take("dst_sel", kept_field or "DWORD")]
    unused = parsed.take("dst_unused", "UNUSED_PRESERVE" if kept_field else "UNUSED_PAD")
    field_mask = (1 << width) - 1 << first

    def write(waves, values):
        bits = to_bits(values)
        if width < 32:
            bits = bits << 32 - width
            bits = bits.view(np.int32) if unused == "UNUSED_SEXT" else bits
            bits = (bits >> 32 - width - first).view(np.uint32)
            if unused == "UNUSED_PRESERVE":
                bits = bits | waves.vector(destination) & (0xFFFFFFFF ^ field_mask)
        waves.set_vector(destination, bits, shuffle.written_lanes(waves) if shuffle else None)

    return write


def clamped(compute: Callable) -> Callable:
    """The `clamp` modifier: floats stay within [0, 1], and integers saturate."""

    def run(*inputs):
        result = compute(*inputs)
        if result.dtype.kind == "f":
            return np.fmin(np.fmax(result, 0), 1)
        limits = np.iinfo(result.dtype)
        exact = compute(*(values.astype(np.int64) for values in inputs))
        return exact.clip(limits.min, limits.max).astype(result.dtype)

    return run


def build_lanewise(parsed: Instruction, compute, sources=None, accumulates=False):
    destination, *operands = parsed.operands
    if accumulates:
        operands.append(destination)
    kinds = sources.split() if sources else [parsed.opcode.rsplit("_", 1)[1]] * len(operands)
    # Three-source 16-bit operations choose each half by op_sel, and keep the destination's other.
    kept_field, high_halves = None, ()
    if kinds[0].endswith("16") and len(parsed.operands) == 4 and "32" not in parsed.opcode:
        high_halves = parsed.take("op_sel", [0, 0, 0, 0])
        kept_field = f"WORD_{high_halves[3]}"
    elif any(kind.endswith("16") for kind in kinds):
        high_halves = parsed.take("op_sel", ())
        if any(high_halves[len(operands) :]):
            raise Unsupported("op_sel on this destination is not modelled")
    shuffle = take_lane_shuffle(parsed)
    readers = source_readers(parsed, operands, kinds, shuffle, high_halves)
    write = destination_writer(parsed, shuffle, kept_field)
    if parsed.take("clamp"):
        compute = clamped(compute)
    return lambda waves: write(waves, compute(*[read(waves) for read in readers]))


def define(opcodes: str, compute: Callable, **options) -> None:
    """`sources="u32 u64"` types each source; `accumulates=True` makes the destination the last."""
    instruction(*opcodes.split(), compute=compute, **options)(build_lanewise)
