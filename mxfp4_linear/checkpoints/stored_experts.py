"""A block's MXFP4 experts on disk, read as plain stacks whichever format holds them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mxfp4_linear.checkpoints.files.checkpoint import Location
from mxfp4_linear.checkpoints.reader import (
    QuantizedCheckpoint,
    StoredLayer,
    open_file_or_folder,
)
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.operation import Activation
from mxfp4_linear.recipe.architectures import (
    EXPERT_NAME,
    NUMBERED_PROJECTIONS,
    experts_form,
)
from mxfp4_linear.recipe.expert_activation import experts_activation
from mxfp4_linear.recipe.names import summarize


class ExpertTensors(NamedTuple):
    """The arguments of `MXFP4Experts.from_packed`. Without a gate, `gate_up` has only I rows."""

    gate_up: torch.Tensor  # uint8 [E, 2I, H/2], gate rows first
    gate_up_scales: torch.Tensor
    down: torch.Tensor  # uint8 [E, H, I/2]
    down_scales: torch.Tensor
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    scheme: str | None
    rotate: bool
    gate_up_input_scale: torch.Tensor | None  # float32 [E]: the larger of the gate's and the up's
    down_input_scale: torch.Tensor | None


@dataclass(frozen=True)
class StoredExperts:
    """Each list has a layer for each expert. They agree in shape and in how they run."""

    name: str
    gate: list[StoredLayer]  # empty in a model without gates
    up: list[StoredLayer]
    down: list[StoredLayer]

    @classmethod
    def of(cls, stored: QuantizedCheckpoint, name: str, layers: Iterable[str]) -> "StoredExperts":
        """Take an entry of `expert_blocks`."""
        found: dict[str, dict[int, StoredLayer]] = {p: {} for p in NUMBERED_PROJECTIONS.values()}
        mxfp4 = [stored.layer(layer) for layer in layers]
        with naming(name):
            for layer in mxfp4:
                _, index, leaf = layer.name.rsplit(".", 2)
                projection = NUMBERED_PROJECTIONS.get(leaf, leaf)
                if projection not in found or not isinstance(layer, StoredLayer):
                    raise MXFP4Error(f"{layer.name} is not an MXFP4 gate, up or down projection")
                found[projection][int(index)] = layer
            count = max(map(len, found.values()))
            for projection, by_index in found.items():
                missing = next((index for index in range(count) if index not in by_index), None)
                if missing is not None and (by_index or projection != "gate_proj"):
                    raise MXFP4Error(f"expert {missing} has no MXFP4 {projection}")
            gate, up, down = ([layers[i] for i in sorted(layers)] for layers in found.values())
            experts = cls(name, gate, up, down)
            experts._check_agreement()
        return experts

    @property
    def shape(self) -> tuple[int, int, int]:
        """E, H and I."""
        return len(self.down), *self.down[0].shape

    def read(self, device: torch.device | str = "cpu") -> ExpertTensors:
        first = [self.gate, self.up] if self.gate else [self.up]
        gate_up, gate_up_scales, gate_up_bias, gate_up_scale = _stack(first, device)
        down, down_scales, down_bias, down_scale = _stack([self.down], device)
        return ExpertTensors(
            *(gate_up, gate_up_scales, down, down_scales, gate_up_bias, down_bias),
            *(self.up[0].scheme, self.up[0].rotate, gate_up_scale, down_scale),
        )

    def _check_agreement(self) -> None:
        _, hidden, inner = self.shape
        for layers, shape in (
            ([*self.gate, *self.up], (inner, hidden)),
            (self.down, (hidden, inner)),
        ):
            if odd := next((layer for layer in layers if layer.shape != shape), None):
                raise MXFP4Error(
                    f"{odd.name} is {list(odd.shape)}, where the others imply {list(shape)}"
                )
        kinds = {
            (layer.scheme, layer.rotate, layer.bias is None, layer.input_scale is None): layer.name
            for layer in (*self.gate, *self.up, *self.down)
        }
        if len(kinds) > 1:
            raise MXFP4Error(
                f"{summarize(kinds.values())} differ in scheme, rotation, bias or input scale, "
                "and a block's experts run as one"
            )


def expert_blocks(stored: QuantizedCheckpoint) -> dict[str, list[str]]:
    """Return the quantized layers of each block that has MXFP4 experts."""
    blocks: dict[str, list[str]] = {}
    mxfp4 = set(stored.mxfp4_names)
    for name in stored.names:
        if expert := EXPERT_NAME.fullmatch(name):
            blocks.setdefault(expert["experts"], []).append(name)
    return {block: names for block, names in blocks.items() if not mxfp4.isdisjoint(names)}


def read_experts(
    path: Location, prefix: str, activation: str | Activation | None = None
) -> tuple[ExpertTensors, str | Activation | None, bool]:
    """Read one block from a safetensors file, a checkpoint folder or a hub name.

    Also return its activation, by default the config's, and whether router weights scale the input.
    """
    stored, prefix = open_file_or_folder(path), prefix.removesuffix(".")
    blocks, config = expert_blocks(stored), stored.checkpoint.text_config
    if prefix not in blocks:
        raise MXFP4Error(
            f"{path}: there are no MXFP4 experts under {prefix!r}; "
            + (f"they are under {summarize(blocks)}" if blocks else "it has none")
        )
    experts = StoredExperts.of(stored, prefix, blocks[prefix])
    try:
        if config and not activation:
            activation = experts_activation(config, prefix, gated=bool(experts.gate))
    except MXFP4Error as error:
        raise MXFP4Error(f"{path}: {error}; pass activation=") from None
    return experts.read(), activation, experts_form(config).weighs_input


def _stack(
    projections: list[list[StoredLayer]], device: torch.device | str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Return codes, scales, biases and input scales, with each expert's projections end to end."""
    count, first = len(projections[0]), projections[0][0].read(device)
    codes, scales, bias, input_scales = (
        None if tensor is None else tensor.new_empty(count, len(projections), *tensor.shape)
        for tensor in (first.packed, first.scales, first.bias, first.input_scale)
    )
    assert codes is not None and scales is not None
    for position, layers in enumerate(projections):
        for index, layer in enumerate(layers):
            read = layer.read(device)
            codes[index, position], scales[index, position] = read.packed, read.scales
            for stack, tensor in ((bias, read.bias), (input_scales, read.input_scale)):
                if stack is not None and tensor is not None:
                    stack[index, position] = tensor
    return (
        codes.flatten(1, 2),
        scales.flatten(1, 2),
        None if bias is None else bias.flatten(1),
        None if input_scales is None else input_scales.flatten(1).amax(1),
    )
