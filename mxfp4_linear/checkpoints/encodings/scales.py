"""Scales that each cover a rectangle of a weight: all of it, a row, a group or a block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import scale_values

Block = tuple[int, int]  # rows and columns
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class BlockScales:
    stored: StoredTensor  # [ceil(N / block rows), ceil(K / block columns)]
    block: Block
    width: int

    @classmethod
    def fit(cls, shape: Block, scales: StoredTensor, declared: Sequence[Block]) -> "BlockScales":
        """Work out what each scale covers. A block size is never guessed from shapes alone."""
        if not (scales.dtype in EXPONENT_DTYPES or scales.dtype.is_floating_point):
            raise MXFP4Error(f"the scales have dtype {scales.dtype}, which is not a float")
        n, k = shape
        # ModelOpt leaves an axis of one after each of the two.
        grid = scales.shape[::2] if scales.shape[1::2] == (1, 1) else scales.shape
        grid = (*grid, 1, 1)[: max(len(grid), 2)]
        for rows, columns in (*declared, (n, k), (1, k)):
            if grid == (math.ceil(n / rows), math.ceil(k / columns)):
                return cls(scales.reshape(*grid), (min(rows, n), min(columns, k)), k)
        blocks = "".join(f", nor in blocks of {list(block)}" for block in declared)
        raise MXFP4Error(
            f"scales of shape {list(scales.shape)} fit a weight of shape {[n, k]} neither "
            f"whole, nor by row{blocks}"
        )

    def read(self, start: int, stop: int, device: torch.device | str) -> torch.Tensor:
        """Return the float32 scales of each of these rows."""
        owners = torch.arange(start, stop, device=device) // self.block[0]
        first, last = start // self.block[0], (stop - 1) // self.block[0]
        scales = self.stored.rows(first, last + 1).read().to(device)
        is_exponent = scales.dtype in EXPONENT_DTYPES
        scales = scale_values(scales.view(torch.uint8)) if is_exponent else scales.float()
        return scales[owners - first]

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """Repeat a value for each block over its columns."""
        return values.repeat_interleave(self.block[1], dim=1)[:, : self.width]


def block_size(declared: object) -> Block | None:
    """Read a config's `[rows, columns]`."""
    match declared:
        case None:
            return None
        case [int(rows), int(columns)] if 0 < rows < 2**31 and 0 < columns < 2**31:
            return rows, columns
    raise MXFP4Error(f"the block or group size is {declared!r}, not two positive integers")
