"""Matrix instructions: D = A @ B.T + C on a square tile of 16 or 32.

Lane l holds row l % tile of A and of B, and part l // tile of K. Register j of the result holds
column l % tile and row 4 * (l // tile) + j % 4, plus 8 * (j // 4) in a tile of 32.

FP8 is the exception: a lane's first four registers hold its part of the first half of K, and the
other four its part of the second half. Its scale is still that of block l // tile.

Sums are exact to float64 and rounded once. The card's own order and rounding are not documented.
"""

import re

import numpy as np

from ..assembly import Kind
from ..errors import Fault, Unsupported
from ..waves import LANES
from .fp4 import FP4_VALUES
from .fp8 import FP8_VALUES
from .lanewise import from_bfloat16
from .registry import instruction

_SMALL_FORMATS = {0: "fp8", 4: "fp4"}
_BYTE = np.arange(256)
_FP4_PAIRS = np.stack([FP4_VALUES[_BYTE & 15], FP4_VALUES[_BYTE >> 4]], axis=1)
_ELEMENTS = {
    "f32": lambda data: data.view(np.float32).astype(np.float64),
    "f16": lambda data: data.view(np.float16).astype(np.float64),
    "bf16": lambda data: from_bfloat16(data.view(np.uint16)).astype(np.float64),
    "fp4": lambda data: _FP4_PAIRS.take(data, axis=0).reshape(*data.shape[:2], -1),
    "fp8": lambda data: FP8_VALUES["gfx950"].take(data).astype(np.float64),
}


def _operand_reader(operand, kind: str, tile: int, scale=None, scale_byte: int = 0):
    """A function from the waves to the matrix [wave, row, K]."""
    if scale is not None and scale.kind is not Kind.VECTOR:
        raise Fault("gfx950 misreads a scale that is not in a vector register")

    def by_row(lanes):
        return lanes.reshape(len(lanes), LANES // tile, tile, -1).transpose(0, 2, 1, 3)

    def read(waves):
        data = by_row(waves.lane_bytes(operand))
        if kind == "fp8":
            data = data.reshape(*data.shape[:3], 2, 16).swapaxes(2, 3)
        values = _ELEMENTS[kind](data.reshape(len(waves), LANES, -1))
        if scale is not None:
            exponents = by_row(waves.vector(scale) >> 8 * scale_byte & 0xFF)
            values *= waves.launch.matrix_scales[exponents.reshape(len(waves), LANES, 1)]
        return values.reshape(len(waves), tile, -1)

    return read


@instruction(
    *(
        f"v_mfma{scale}_f32_{shape}_f8f6f4"
        for scale in ("", "_scale")
        for shape in ("16x16x128", "32x32x64")
    ),
    *(
        f"v_mfma_f32_{shape}_{kind}"
        for shape in ("16x16x16", "16x16x32", "32x32x8", "32x32x16")
        for kind in ("f16", "bf16")
    ),
    "v_mfma_f32_16x16x4_f32",
    "v_mfma_f32_32x32x2_f32",
)
def _multiply(parsed):
    destination, left, right, addend, *scales = parsed.operands
    tile = int(re.search(r"_(\d+)x", parsed.opcode)[1])
    kinds = [parsed.opcode.rsplit("_", 1)[1]] * 2
    if kinds[0] == "f8f6f4":
        kinds = [_SMALL_FORMATS.get(parsed.take(field, 0)) for field in ("cbsz", "blgp")]
        if None in kinds:
            raise Unsupported("of the small formats, only FP4 and E4M3 are modelled")
    low_bits, high_bits = parsed.take("op_sel", [0, 0]), parsed.take("op_sel_hi", [0, 0])
    read_left, read_right = (
        _operand_reader(operand, kinds[side], tile, scale, low_bits[side] + 2 * high_bits[side])
        for side, (operand, scale) in enumerate(
            zip((left, right), scales or (None, None), strict=True)
        )
    )

    def run(waves):
        if not waves.all_active:
            raise Fault("a matrix instruction ran with some lanes switched off")
        product = read_left(waves) @ read_right(waves).transpose(0, 2, 1)
        # Rows split as (register // 4, part of the wave, register % 4).
        by_register = product.reshape(len(waves), -1, LANES // tile, 4, tile).transpose(
            1, 3, 0, 2, 4
        )
        before = waves.vgprs[addend.span] if addend.kind is Kind.VECTOR else waves.vector(addend)
        total = by_register.reshape(-1, len(waves), LANES) + before.view(np.float32)
        waves.vgprs[destination.span] = total.astype(np.float32).view(np.uint32)

    return run
