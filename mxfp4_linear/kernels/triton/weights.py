"""Device code that reads the preshuffled layout, which `weights/layout.py` draws.

Rows past the end repeat the last tile. Their sums are never stored, so loads need no mask.
"""

import triton
import triton.language as tl

from mxfp4_linear.kernels.triton.activations import BLOCK, power_of_two
from mxfp4_linear.weights import layout, packed

CODE_ROWS = tl.constexpr(layout.TILE_ROWS)
SCALE_ROWS = tl.constexpr(layout.SCALE_TILE_ROWS)
SCALE_K = tl.constexpr(packed.K_MULTIPLE)
SCALE_TILE_BYTES = tl.constexpr(layout.SCALE_TILE_ROWS * layout.SCALE_TILE_BLOCKS)
HEADROOM = tl.constexpr(packed.HEADROOM)

_NARROW_SPREAD = tl.constexpr(int(packed.ScaleSpread.FITS_FLOAT16))
_NARROW_SPAN = tl.constexpr(24)  # a narrow row's scale bytes lie within this of its top one


@triton.jit
def load_codes(
    codes: tl.tensor, last_row: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Return the [block_k / 2, block_n] bytes from column `start`, read as contiguous runs."""
    row_tiles: tl.constexpr = spec.block_n // CODE_ROWS
    run: tl.constexpr = spec.block_k // 2 * CODE_ROWS
    tiles = tl.minimum(tl.arange(0, row_tiles), last_row // CODE_ROWS)
    offsets = tiles[:, None] * (spec.input.padded_k // 2 * CODE_ROWS) + tl.arange(0, run)
    # Weights that are read only once should not push the activations out of the cache.
    cache: tl.constexpr = ".cg" if spec.one_tile_row else ""
    tile = tl.load(codes + start * (CODE_ROWS // 2) + offsets, cache_modifier=cache)
    # (row tile, block, row, byte) to (row tile, row, block, byte)
    tile = tile.reshape(row_tiles, spec.block_k // BLOCK, CODE_ROWS, BLOCK // 2).permute(0, 2, 1, 3)
    return tile.reshape(spec.block_n, spec.block_k // 2).T


@triton.jit
def load_scales(
    scales: tl.tensor, last_row: tl.tensor, start: tl.tensor, rows: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Return the [rows, block_k / 32] bytes from column `start`, of weights or staged inputs."""
    row_tiles: tl.constexpr = rows // SCALE_ROWS
    k_tiles: tl.constexpr = (spec.block_k + SCALE_K - 1) // SCALE_K
    tiles = tl.minimum(tl.arange(0, row_tiles), last_row // SCALE_ROWS)
    offsets = tiles[:, None] * spec.input.padded_k + tl.arange(0, k_tiles * SCALE_TILE_BYTES)
    tile = tl.load(scales + start // SCALE_K * SCALE_TILE_BYTES + offsets)
    # (row tile, K tile, block, row, step, row half) to
    # (row tile, row half, row, K tile, step, block)
    tile = tile.reshape(row_tiles, k_tiles, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    if spec.block_k < SCALE_K:
        first_step, second_step = tl.split(tile.reshape(rows, 2, 4).permute(0, 2, 1))
        tile = tl.where(start % SCALE_K == 0, first_step, second_step)
    return tile.reshape(rows, spec.block_k // BLOCK)


@triton.jit
def shuffle_scale_tile(scales: tl.tensor) -> tl.tensor:
    """Return the scales of 32 rows by 8 blocks in their stored order."""
    # (row half, row, step, block) to (block, row, step, row half)
    return scales.reshape(2, 16, 2, 4).permute(3, 1, 2, 0).reshape(SCALE_TILE_BYTES)


@triton.jit
def scale_shifts(
    row_ranges: tl.tensor, rows: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return what to add to each row's scale bytes so that its weights are normal in `dtype`.

    Also return which rows spread too far for that.
    """
    top = tl.load(row_ranges + 2 * rows).to(tl.int32)
    spread = tl.load(row_ranges + 2 * rows + 1)
    lowest, highest = _normal_scales(dtype)
    return tl.minimum(
        tl.maximum(top, lowest + _NARROW_SPAN), highest
    ) - top, spread > _NARROW_SPREAD


@triton.jit
def shift_scales(scales: tl.tensor, shifts: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Clamp too, because a block of zeros may have any scale."""
    lowest, highest = _normal_scales(dtype)
    return tl.minimum(tl.maximum(scales + shifts[:, None], lowest), highest).to(tl.uint8)


@triton.jit
def undo_shifts(sums: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    # Only float16 shifts by more than 126, and then its outputs round to zero either way.
    return sums * power_of_two(tl.maximum(127 - shifts, 1))


@triton.jit
def decode_quarters(
    codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, block: tl.tensor, padded_k: tl.constexpr
) -> tl.tensor:
    """Return one block of each row, over `HEADROOM`, as [32, rows] float32. Any scale is exact."""
    code_starts = rows // 16 * (8 * padded_k) + block * 256 + rows % 16 * 16
    pairs = tl.load(codes + code_starts[:, None] + tl.arange(0, BLOCK // 2)).to(tl.int32)
    nibbles = tl.interleave(pairs & 15, pairs >> 4)
    # At these bits of a float32, a code is its value times 2^-126.
    values = (((nibbles & 8) << 28) | ((nibbles & 7) << 22)).to(tl.float32, bitcast=True)
    in_tile = block % 4 * 64 + rows % 16 * 4 + block % 8 // 4 * 2 + rows % 32 // 16
    scale_bytes = tl.load(scales + rows // 32 * padded_k + block // 8 * 256 + in_tile).to(tl.int32)
    factors = tl.maximum(scale_bytes << 23, 1 << 22).to(tl.float32, bitcast=True)
    return (values * (2.0**126 / HEADROOM) * factors[:, None]).T


@triton.jit
def _normal_scales(dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the scale bytes between which 0.5 and 6 times the scale are normal and finite."""
    return (114, 140) if dtype == tl.float16 else (2, 252)
