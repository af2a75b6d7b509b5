"""MXFP4 weights, whose scales may lie in NVIDIA's tiles."""

from dataclasses import dataclass

import torch

from mxfp4_linear.checkpoints.encodings.scales import EXPONENT_DTYPES
from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE, checked_bytes, dequantize
from mxfp4_linear.intmath import round_up

DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
_TILE_ROWS, _TILE_BLOCKS = 128, 4


@dataclass(frozen=True)
class Mxfp4:
    codes: StoredTensor
    scales: StoredTensor
    swizzled: bool = False
    label = "mxfp4"

    def __post_init__(self) -> None:
        if len(self.codes.shape) != 2:
            raise MXFP4Error(
                f"the packed weights have shape {list(self.codes.shape)}, not [N, K/2]; "
                "experts must be stored one by one"
            )
        specs = (self.codes.spec, self.scales.spec)
        codes, scales = (torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in specs)
        scales = _exponents(scales)
        checked_bytes(codes, _unswizzled(scales, *self.shape) if self.swizzled else scales)

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 2

    @property
    def tensors(self) -> list[StoredTensor]:
        return [self.codes, self.scales]

    def read(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the codes and the scales of these rows, in the plain layout."""
        if self.swizzled:
            scales = _unswizzled(self.scales.read(), *self.shape)[start:stop]
        else:
            scales = _exponents(self.scales.rows(start, stop).read())
        return checked_bytes(self.codes.rows(start, stop).read(), scales)

    def decode(self, start: int, stop: int, device: torch.device | str) -> torch.Tensor:
        codes, scales = self.read(start, stop)
        return dequantize(codes.to(device), scales.to(device))


def _exponents(scales: torch.Tensor) -> torch.Tensor:
    """Some releases hold the bytes as int8, and some the powers of two in a wider float."""
    if scales.dtype in (*EXPONENT_DTYPES, torch.int8):
        return scales.view(torch.uint8)
    if not scales.is_floating_point() or scales.dtype == torch.float4_e2m1fn_x2:
        return scales
    if scales.is_meta:
        return scales.to(torch.uint8)
    values = scales.double()
    mantissas, exponents = torch.frexp(values)
    stored = torch.where(values == 0, 0, exponents + 126)  # a block of zeros may have a scale of 0
    if (misfits := (values != 0) & ((mantissas != 0.5) | (stored < 0) | (stored > 254))).any():
        raise MXFP4Error(
            f"it has the scale {values[misfits][0].item():g}, where MXFP4's are powers of two"
        )
    return stored.to(torch.uint8)


def _unswizzled(stored: torch.Tensor, n: int, k: int) -> torch.Tensor:
    """Undo NVIDIA's layout, whose tiles hold 128 rows by 4 blocks."""
    rows, blocks = round_up(n, _TILE_ROWS), round_up(k // BLOCK_SIZE, _TILE_BLOCKS)
    if stored.numel() != rows * blocks or stored.dtype.itemsize != 1:
        raise MXFP4Error(
            f"swizzled scales of shape {list(stored.shape)} do not fit N = {n}, K = {k}"
        )
    tiles = stored.view(torch.uint8).view(rows // _TILE_ROWS, blocks // _TILE_BLOCKS, 32, 4, 4)
    row_tile, block_tile, row_in_32, group_of_32, block_in_tile = range(5)
    plain = tiles.permute(row_tile, group_of_32, row_in_32, block_tile, block_in_tile)
    return plain.reshape(rows, blocks)[:n, : k // BLOCK_SIZE].contiguous()
