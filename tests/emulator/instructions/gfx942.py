"""The one instruction of Triton's gfx942 kernels that would mean something else on gfx950."""

import numpy as np
import torch

from ..errors import Unsupported
from .lanewise import source_reader
from .registry import instruction

_FP8_BITS = (
    torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fnuz).float().numpy().view(np.uint32)
)


@instruction("v_cvt_pk_f32_fp8")
def _from_fp8(parsed):
    destination, source = parsed.operands
    half = "WORD_1" if parsed.take("src0_sel") == "WORD_1" else "WORD_0"
    read = source_reader(source, "u32", half)

    def run(waves):
        if waves.launch.code.target != "gfx942":
            raise Unsupported("only gfx942's FP8, whose exponent bias is 8, is modelled")
        pair = read(waves)
        low, high = _FP8_BITS[pair & 0xFF], _FP8_BITS[pair >> 8]
        waves.set_vector(destination, low | high.astype(np.uint64) << 32)

    return run
