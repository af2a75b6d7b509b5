"""NVFP4 weights: MXFP4's codes, with an FP8 scale for each 16 and one more for the whole tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import code_values

GROUP_SIZE = 16
# ModelOpt's and Quark's scale of the tensor multiplies, and compressed-tensors' divides.
_POWER_OF_TENSOR_SCALE = {"weight_scale_2": 1, "weight_global_scale": -1}


@dataclass(frozen=True)
class Nvfp4:
    codes: StoredTensor
    scales: StoredTensor
    tensor_scale: StoredTensor
    power: int
    label = "nvfp4"

    @classmethod
    def of(cls, members: Mapping[str, StoredTensor]) -> "Nvfp4":
        codes, scales = (
            members.get("weight_packed") or members.get("weight"),
            members["weight_scale"],
        )
        name = next((name for name in _POWER_OF_TENSOR_SCALE if name in members), None)
        if not (codes and name and math.prod(members[name].shape) == 1):
            raise MXFP4Error(
                "it is NVFP4, but its weight or the one scale of its tensor is missing"
            )
        if len(scales.shape) != 2 or codes.shape != (
            scales.shape[0],
            scales.shape[1] * GROUP_SIZE // 2,
        ):
            raise MXFP4Error(
                f"NVFP4 codes of shape {list(codes.shape)} and scales of shape "
                f"{list(scales.shape)} are not [N, K/2] and [N, K/{GROUP_SIZE}]"
            )
        return cls(codes, scales, members[name], _POWER_OF_TENSOR_SCALE[name])

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 2

    @property
    def tensors(self) -> list[StoredTensor]:
        return [self.codes, self.scales, self.tensor_scale]

    def decode(self, start: int, stop: int, device: torch.device | str) -> torch.Tensor:
        values = code_values(self.codes.rows(start, stop).read().view(torch.uint8).to(device))
        scales = self.scales.rows(start, stop).read().to(device).float()
        whole = self.tensor_scale.read().to(device).float().view(())
        scales = scales * whole if self.power > 0 else scales / whole
        return (values.unflatten(1, (-1, GROUP_SIZE)) * scales[..., None]).flatten(1)


def is_nvfp4(members: Mapping[str, StoredTensor]) -> bool:
    codes, scales = (
        members.get("weight_packed") or members.get("weight"),
        members.get("weight_scale"),
    )
    is_packed = codes is not None and codes.dtype in (torch.uint8, torch.float4_e2m1fn_x2)
    if not (is_packed and scales and scales.dtype == torch.float8_e4m3fn):
        return False
    assert codes
    return [size * GROUP_SIZE // 2 for size in scales.shape[-1:]] == list(codes.shape[-1:])
