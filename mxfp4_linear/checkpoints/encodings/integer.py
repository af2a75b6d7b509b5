"""compressed-tensors' INT4 and INT8 weights, by tensor, row or group, with or without zero points.

Its own decoder needs a whole layer in memory, and Transformers to be imported.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from mxfp4_linear.checkpoints.encodings.scales import Block, BlockScales
from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor
from mxfp4_linear.errors import MXFP4Error

BITS_OF_LABEL = {"int4": 4, "int8": 8}
_WORD_BITS = 32


@dataclass(frozen=True)
class Integers:
    label: str
    shape: tuple[int, int]
    weight: StoredTensor  # int8, or int32 words that pack a row's values
    scales: BlockScales
    zero_points: StoredTensor | None  # int8, or int32 words that pack a column's
    groups: StoredTensor | None  # each column's group, where they are not in order
    tensors: list[StoredTensor]

    @classmethod
    def of(
        cls, members: Mapping[str, StoredTensor], label: str, declared: Sequence[Block]
    ) -> "Integers":
        weight = members.get("weight_packed") or members["weight"]
        if "weight_scale" not in members:
            raise MXFP4Error(f"the weight is {label}, but its weight_scale is missing")
        per_word = _WORD_BITS // BITS_OF_LABEL[label]
        n, k = _shape(weight, members.get("weight_shape"), per_word)
        scales = BlockScales.fit((n, k), members["weight_scale"], declared)
        zero_points, groups = members.get("weight_zero_point"), members.get("weight_g_idx")
        if zero_points:
            rows, columns = scales.stored.shape
            rows = math.ceil(rows / per_word) if zero_points.dtype == torch.int32 else rows
            is_integer = zero_points.dtype in (torch.int8, torch.int32)
            if not is_integer or math.prod(zero_points.shape) != rows * columns:
                raise MXFP4Error(f"zero points of shape {list(zero_points.shape)} fit no scales")
            zero_points = zero_points.reshape(rows, columns)
        if groups and not (
            groups.spec in ((torch.int32, (k,)), (torch.int64, (k,)))
            and 0 <= groups.read().min() <= groups.read().max() < scales.stored.shape[1]
        ):
            raise MXFP4Error("weight_g_idx does not give each column one of the groups")
        used = (weight, scales.stored, zero_points, groups, members.get("weight_shape"))
        return cls(label, (n, k), weight, scales, zero_points, groups, [t for t in used if t])

    def decode(self, start: int, stop: int, device: torch.device | str) -> torch.Tensor:
        stored = self.weight.rows(start, stop).read().to(device)
        values = self._unpacked(stored)[:, : self.shape[1]].float()
        if self.zero_points:
            zero_points = self._unpacked(self.zero_points.read().to(device).T.contiguous()).T
            owners = torch.arange(start, stop, device=device) // self.scales.block[0]
            values -= self._by_column(zero_points[owners])
        return values.mul_(self._by_column(self.scales.read(start, stop, device)))

    def _by_column(self, by_group: torch.Tensor) -> torch.Tensor:
        if self.groups is None:
            return self.scales.spread(by_group)
        return by_group[:, self.groups.read().to(by_group.device)]

    def _unpacked(self, stored: torch.Tensor) -> torch.Tensor:
        """A word holds its first value in its low bits, and each is raised to be unsigned."""
        if stored.dtype == torch.int8:
            return stored
        bits, raised = BITS_OF_LABEL[self.label], stored.flatten().view(torch.uint8)
        if bits == 4:
            raised = torch.stack((raised & 15, raised >> 4), dim=-1)
        return (raised - 2 ** (bits - 1)).view(torch.int8).view(len(stored), -1)


def _shape(weight: StoredTensor, stated: StoredTensor | None, per_word: int) -> tuple[int, int]:
    if len(weight.shape) != 2 or not weight.spec.nbytes:
        raise MXFP4Error(f"the integer weight has shape {list(weight.shape)}, not [N, K]")
    n, words = weight.shape
    if weight.dtype == torch.int8:
        return n, words
    match stated.read().tolist() if stated and stated.shape == (2,) else None:
        case [int(rows), int(k)] if (rows, math.ceil(k / per_word)) == weight.shape:
            return n, k
    raise MXFP4Error(f"weight_shape is missing, or does not fit words of shape {[n, words]}")
