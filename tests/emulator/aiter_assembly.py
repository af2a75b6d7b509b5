"""aiter's assembly GEMMs, read from a checkout and launched as its C++ launches them."""

import functools
import os
import struct
from pathlib import Path

from .code_object import CodeObject
from .device import current_device

CHECKOUT_VARIABLE = "AITER_CHECKOUT"
# These store every column of their tile, so past a ragged N they overwrite the next row.
UNMASKED_TILES = [(128, 512), (192, 256), (224, 256), (256, 256)]
_PREFIX = "f4gemm_bf16_per1x32Fp4_BpreShuffle_"
_SLOT_BYTES = 16


def _folder() -> Path:
    return Path(os.environ[CHECKOUT_VARIABLE], "hsa/gfx950/f4gemm")


def available_tiles() -> list[tuple[int, int]]:
    if CHECKOUT_VARIABLE not in os.environ:
        return []
    names = [path.stem.removeprefix(_PREFIX) for path in _folder().glob(f"{_PREFIX}*.co")]
    if not names:
        raise FileNotFoundError(f"{CHECKOUT_VARIABLE} is set, but {_folder()} has no GEMM")
    return sorted(tuple(map(int, name.split("x"))) for name in names)


@functools.cache
def code_of(tile_m: int, tile_n: int) -> CodeObject:
    """It sets M0 straight before a load, and three tiles count on a load being slower than LDS."""
    return CodeObject((_folder() / f"{_PREFIX}{tile_m}x{tile_n}.co").read_bytes(), is_strict=False)


def run_gemm(tile, codes, weight_codes, scales, weight_scales, out) -> None:
    m, n, k = len(codes), len(weight_codes), 2 * codes.shape[1]
    slots = [
        *(out.data_ptr(), 0, codes.data_ptr(), weight_codes.data_ptr()),
        *struct.unpack("<2I", struct.pack("<2f", 1.0, 0.0)),  # alpha and beta
        *(0, 0, out.stride(0), 0, 2 * codes.stride(0), 0, 2 * weight_codes.stride(0), 0),
        *(m, n, k, scales.data_ptr(), weight_scales.data_ptr()),
        *(scales.stride(0), 0, weight_scales.stride(0), 0),
        0,  # log2 of the number of K splits
    ]
    arguments = b"".join(value.to_bytes(_SLOT_BYTES, "little") for value in slots)
    grid = (-(-n // tile[1]), -(-m // tile[0]))
    current_device().launch(code_of(*tile), grid, 256, arguments)
