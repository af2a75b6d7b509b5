"""FP8 weights with one scale for the tensor, for each row or for each block, and MXFP8."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mxfp4_linear.checkpoints.encodings.scales import EXPONENT_DTYPES, Block, BlockScales
from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE

DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
MX_BLOCK = (1, BLOCK_SIZE)
_USUAL_BLOCK = (128, 128)


@dataclass(frozen=True)
class Fp8:
    weight: StoredTensor
    scales: BlockScales
    label = "fp8"

    @classmethod
    def of(
        cls, weight: StoredTensor, scales: StoredTensor | None, declared: Sequence[Block]
    ) -> "Fp8":
        if scales is None:
            raise MXFP4Error(
                "the weight is FP8, but its weight_scale_inv or weight_scale is missing"
            )
        if len(weight.shape) != 2 or not weight.spec.nbytes:
            raise MXFP4Error(f"the FP8 weight has shape {list(weight.shape)}, not [N, K]")
        usual = [_USUAL_BLOCK, *[MX_BLOCK] * (scales.dtype in EXPONENT_DTYPES)]
        n, k = weight.shape
        return cls(weight, BlockScales.fit((n, k), scales, declared or usual))

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    @property
    def tensors(self) -> list[StoredTensor]:
        return [self.weight, self.scales.stored]

    @property
    def is_by_row(self) -> bool:
        """Whether it is E4M3 with a scale for each row, or one for all."""
        rows, columns = self.scales.block
        return self.is_e4m3 and rows in (1, self.shape[0]) and columns == self.shape[1]

    @property
    def is_e4m3(self) -> bool:
        return self.weight.dtype == torch.float8_e4m3fn

    def read(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the values of these rows, and the float32 scales of each."""
        return self.weight.rows(start, stop).read(), self.scales.read(start, stop, "cpu")

    def decode(self, start: int, stop: int, device: torch.device | str) -> torch.Tensor:
        values, scales = (tensor.to(device) for tensor in self.read(start, stop))
        return values.float().mul_(self.scales.spread(scales))
