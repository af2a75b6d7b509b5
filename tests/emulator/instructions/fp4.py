"""The scaled conversions to and from FP4.

Only the exponent field of the scale operand counts. What the card does with NaN, Inf, subnormals
and scale exponents 0 and 255 is not established, so those lanes get junk: a kernel passes only if
its result does not depend on them.
"""

import numpy as np

from .lanewise import destination_writer, source_reader, to_bfloat16, to_bits
from .registry import instruction

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP4_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_FLOAT32_NORMAL = 2.0**-126
_SMALLEST_NORMAL = {"f32": _FLOAT32_NORMAL, "bf16": _FLOAT32_NORMAL, "f16": 2.0**-14}


def _scales(waves, operand) -> tuple[np.ndarray, np.ndarray]:
    """The scale of each lane, and whether the card's handling of it is unknown."""
    exponent = (waves.vector(operand) >> 23 & 0xFF).view(np.int32)
    return np.ldexp(1.0, exponent - 127), (exponent == 0) | (exponent == 255)


def junk_where(waves, unknown: np.ndarray, bits: np.ndarray, width: int) -> np.ndarray:
    if not unknown.any():
        return bits
    return np.where(unknown, waves.launch.junk(waves.active.shape) >> 32 - width, bits)


def _nearest_code(magnitudes: np.ndarray) -> np.ndarray:
    """Ties go to the even code, and anything above 6 saturates."""
    below_two, below_four = np.rint(2 * magnitudes), np.rint(magnitudes) + 2
    from_four = np.fmin(np.rint(magnitudes / 2) + 4, 7)
    codes = np.where(magnitudes < 2, below_two, np.where(magnitudes < 4, below_four, from_four))
    return codes.astype(np.uint32)


@instruction(*(f"v_cvt_scalef32_pk_fp4_{kind}" for kind in _SMALLEST_NORMAL))
def _to_fp4(parsed):
    *sources, scale = parsed.operands[1:]
    kind = parsed.opcode.rsplit("_", 1)[1]
    if kind == "f32":
        readers = [source_reader(source, kind) for source in sources]
    else:
        readers = [source_reader(sources[0], kind, half) for half in ("WORD_0", "WORD_1")]
    op_sel = parsed.take("op_sel", [0, 0, 0, 0])
    write = destination_writer(parsed, kept_field=f"BYTE_{op_sel[2] + 2 * op_sel[3]}")

    def convert(waves, values, scales, unknown_scale):
        magnitudes = np.abs(values)
        codes = _nearest_code(magnitudes / scales)
        would_matter_if_flushed = (magnitudes < _SMALLEST_NORMAL[kind]) & (codes != 0)
        unknown = unknown_scale | ~np.isfinite(values) | would_matter_if_flushed
        return junk_where(waves, unknown, codes | np.signbit(values) * np.uint32(8), 4)

    def run(waves):
        scales = _scales(waves, scale)
        low, high = (convert(waves, read(waves), *scales) for read in readers)
        write(waves, low | high << 4)

    return run


@instruction(*(f"v_cvt_scalef32_pk_{kind}_fp4" for kind in _SMALLEST_NORMAL))
def _from_fp4(parsed):
    destination, source, scale = parsed.operands
    kind = parsed.opcode.split("_")[-2]
    width = 32 if kind == "f32" else 16
    op_sel = parsed.take("op_sel", [0, 0, 0])
    read = source_reader(source, "u32", f"BYTE_{op_sel[0] + 2 * op_sel[1]}")

    def convert(waves, codes, scales, unknown_scale):
        exact = FP4_VALUES[codes] * scales
        rounded = exact.astype(np.float16 if kind == "f16" else np.float32)
        bits = to_bfloat16(rounded) if kind == "bf16" else to_bits(rounded)
        subnormal = (exact != 0) & (np.abs(exact) < _SMALLEST_NORMAL[kind])
        return junk_where(waves, unknown_scale | subnormal, bits, width)

    def run(waves):
        byte, scales = read(waves), _scales(waves, scale)
        low, high = (convert(waves, codes, *scales) for codes in (byte & 15, byte >> 4))
        waves.set_vector(destination, low | high.astype(np.uint64) << width)

    return run
