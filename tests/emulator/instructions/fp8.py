"""The conversions to and from FP8. gfx950 has OCP's E4M3, and gfx942 one whose bias is 8.

What a conversion makes of a NaN or of a value past 448 depends on a mode bit, so those lanes get
junk, as in `fp4.py`.
"""

import numpy as np
import torch

from ..errors import Unsupported
from .fp4 import junk_where
from .lanewise import destination_writer, source_reader
from .registry import instruction

FP8_VALUES = {
    target: torch.arange(256, dtype=torch.uint8).view(dtype).float().numpy()
    for target, dtype in (("gfx950", torch.float8_e4m3fn), ("gfx942", torch.float8_e4m3fnuz))
}
_MAGNITUDES = FP8_VALUES["gfx950"][:127].astype(np.float64)
_MIDPOINTS = (_MAGNITUDES[1:] + _MAGNITUDES[:-1]) / 2


@instruction("v_cvt_pk_f32_fp8")
def _from_fp8(parsed):
    destination, source = parsed.operands
    half = "WORD_1" if parsed.take("src0_sel") == "WORD_1" else "WORD_0"
    read = source_reader(source, "u32", half)

    def run(waves):
        pair, bits = read(waves), FP8_VALUES[waves.launch.code.target].view(np.uint32)
        waves.set_vector(destination, bits[pair & 0xFF] | bits[pair >> 8].astype(np.uint64) << 32)

    return run


@instruction("v_cvt_pk_fp8_f32")
def _to_fp8(parsed):
    sources = parsed.operands[1:]
    readers = [source_reader(source, "f32") for source in sources]
    write = destination_writer(parsed, kept_field=f"WORD_{parsed.take('op_sel', [0])[-1]}")

    def convert(waves, values):
        magnitudes = np.abs(values)
        down, up = (np.searchsorted(_MIDPOINTS, magnitudes, side) for side in ("left", "right"))
        codes = np.where(down % 2 == 0, down, up) | np.signbit(values) << 7
        return junk_where(waves, ~(magnitudes <= _MAGNITUDES[-1]), codes.astype(np.uint32), 8)

    def run(waves):
        if waves.launch.code.target != "gfx950":
            raise Unsupported("only gfx950's conversion to FP8 is modelled")
        low, high = (convert(waves, read(waves)) for read in readers)
        write(waves, low | high << 8)

    return run
