"""aiter's preshuffled layouts, and their inverses.

Codes are stored in tiles of 16 rows by one block (16 bytes), so that a wave or a warp reads the
operand of a matrix instruction with contiguous 16-byte loads. With K the padded width:

    byte j of row n   ->   (n // 16) * 8 * K  +  (j // 16) * 256  +  (n % 16) * 16  +  j % 16

Scales are stored in tiles of 32 rows by 8 blocks. One 32-bit word holds the four scales that a lane
needs for two row tiles and two steps of 128 elements. With P the padded number of blocks:

    block c of row n  ->   (n // 32) * 32 * P  +  (c // 8) * 256  +  (c % 4) * 64  +  (n % 16) * 4
                           +  (c % 8 // 4) * 2  +  n % 32 // 16
"""

import torch
import torch.nn.functional as F

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE

TILE_ROWS = 16
BLOCK_BYTES = BLOCK_SIZE // 2
SCALE_TILE_ROWS = 32
SCALE_TILE_BLOCKS = 8
SCALE_ROW_MULTIPLE = 256


def preshuffle_weight(packed: torch.Tensor) -> torch.Tensor:
    """Reorder `[N, K/2]` codes as aiter's `shuffle_weight(layout=(16, 16))` does.

    N is first padded with zeros to a multiple of 16 and K to a multiple of 64, as aiter requires.
    """
    padded = pad_to_multiples(_byte_matrix(packed, "packed weights"), TILE_ROWS, 2 * BLOCK_BYTES)
    rows, row_bytes = padded.shape
    tiles = padded.view(rows // TILE_ROWS, TILE_ROWS, row_bytes // BLOCK_BYTES, BLOCK_BYTES)
    return tiles.transpose(1, 2).reshape(rows, row_bytes)


def unshuffle_weight(
    shuffled: torch.Tensor, n: int | None = None, k: int | None = None
) -> torch.Tensor:
    """Undo `preshuffle_weight`, and cut the padding off if `n` and `k` are given."""
    shuffled = _whole_tiles(shuffled, "shuffled weights", TILE_ROWS, BLOCK_BYTES)
    rows, row_bytes = shuffled.shape
    tiles = shuffled.reshape(rows // TILE_ROWS, row_bytes // BLOCK_BYTES, TILE_ROWS, BLOCK_BYTES)
    return _cropped(tiles.transpose(1, 2).reshape(rows, row_bytes), n, k, elements_per_byte=2)


def preshuffle_scales(scales: torch.Tensor) -> torch.Tensor:
    """Reorder `[N, K/32]` scales as aiter's `e8m0_shuffle` does.

    Rows are padded to a multiple of 256 and columns to a multiple of 8. The padding is zero, where
    aiter leaves it uninitialised and so possibly NaN.
    """
    padded = pad_to_multiples(_byte_matrix(scales, "scales"), SCALE_ROW_MULTIPLE, SCALE_TILE_BLOCKS)
    rows, blocks = padded.shape
    row_tile, row_half, row, block_tile, step, block = range(6)
    tiles = padded.view(rows // SCALE_TILE_ROWS, 2, TILE_ROWS, blocks // SCALE_TILE_BLOCKS, 2, 4)
    return tiles.permute(row_tile, block_tile, block, row, step, row_half).reshape(rows, blocks)


def unshuffle_scales(
    shuffled: torch.Tensor, n: int | None = None, k: int | None = None
) -> torch.Tensor:
    """Undo `preshuffle_scales`, and cut the padding off if `n` and `k` (in elements) are given."""
    shuffled = _whole_tiles(shuffled, "shuffled scales", SCALE_TILE_ROWS, SCALE_TILE_BLOCKS)
    rows, blocks = shuffled.shape
    row_tile, block_tile, block, row, step, row_half = range(6)
    tiles = shuffled.reshape(
        rows // SCALE_TILE_ROWS, blocks // SCALE_TILE_BLOCKS, 4, TILE_ROWS, 2, 2
    )
    plain = tiles.permute(row_tile, row_half, row, block_tile, step, block).reshape(rows, blocks)
    return _cropped(plain, n, k, elements_per_byte=BLOCK_SIZE)


def pad_to_multiples(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Return a contiguous copy, with zeros added below and to the right."""
    return F.pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)).contiguous()


def _byte_matrix(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if tensor.ndim != 2 or tensor.element_size() != 1:
        raise MXFP4Error(
            f"{name} must be a matrix of bytes, as quantize() returns, "
            f"not {tensor.dtype} of shape {list(tensor.shape)}"
        )
    return tensor.view(torch.uint8)


def _whole_tiles(tensor: torch.Tensor, name: str, rows: int, columns: int) -> torch.Tensor:
    matrix = _byte_matrix(tensor, name)
    if matrix.shape[0] % rows or matrix.shape[1] % columns:
        raise MXFP4Error(
            f"{name} of shape {list(matrix.shape)} are not whole tiles of {rows} x {columns} "
            "bytes; pass them with their padding"
        )
    return matrix


def _cropped(
    plain: torch.Tensor, n: int | None, k: int | None, elements_per_byte: int
) -> torch.Tensor:
    held_n, held_k = plain.shape[0], plain.shape[1] * elements_per_byte
    n, k = held_n if n is None else n, held_k if k is None else k
    if not (0 <= n <= held_n and 0 <= k <= held_k) or k % BLOCK_SIZE:
        raise MXFP4Error(
            f"cannot take N = {n}, K = {k} from a shuffled tensor that holds "
            f"N = {held_n}, K = {held_k}; K counts elements, in whole blocks of {BLOCK_SIZE}"
        )
    return plain[:n, : k // elements_per_byte].contiguous()
