"""A checkpoint as a model whose blocks are read from the disk each time that they are taken."""

import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from mxfp4_linear.calibration.blocks import Blockwise, blocks_around
from mxfp4_linear.calibration.whole_models import parameters, with_named_outputs, working_dtype
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.float_layer import FloatLayer
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.model.fused_mlp import fuse_gated_mlps
from mxfp4_linear.model.grouping import group_experts
from mxfp4_linear.model.linears import is_linear
from mxfp4_linear.model.loader.filling import defer_floats
from mxfp4_linear.model.loader.loading import build_model, defer_checkpoint
from mxfp4_linear.model.loader.rearranging import Placed, RearrangedError
from mxfp4_linear.model.loader.skeleton import Skeleton
from mxfp4_linear.recipe.architectures import EXPERT_NAME

_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")


class LazySource:
    """A source in float. Unless they are encoded, layers that are not `needed` may load at once."""

    def __init__(
        self,
        source: Source,
        needed: Collection[str],
        home: torch.device,
        device: torch.device,
        dtype: torch.dtype | None = None,
    ) -> None:
        """What lies around the blocks is at `home`. They are taken to `device`, as `dtype`."""
        self._source, self._needed, self.home = source, needed, home
        self.layers: dict[str, Placed[FloatLayer]] = {}  # by path
        held = dtype if home.type == "cuda" else lazy_dtype(source, home)
        self.model = _lazy_model(source.checkpoint, self._defer, home, held, device, dtype)

    def path_of(self, name: str) -> str | None:
        """That of a module which the checkpoint has under this name."""
        with suppress(RearrangedError):
            return self._skeleton.path_of(name)
        return None

    def _defer(self, skeleton: Skeleton) -> None:
        self._skeleton, model = skeleton, skeleton.model
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        needed, others = [], []
        for name, layer in self._source.layers.items():
            if layer.encoding or (name in self._needed and _IN_A_BLOCK.search(name)):
                needed.append(layer)
            elif _IN_A_BLOCK.search(name):
                others.append(layer)
        try:
            placed = skeleton.place([*needed, *others])
        except RearrangedError:  # Transformers has to load those that it transposes
            placed = skeleton.place([*needed, *(e for e in others if self.path_of(e.name))])
        names = {layer.name for layer in needed}
        self.layers = {
            path: layer
            for path, layer in placed.items()
            if any(part.name in names for part in layer.parts)
            or EXPERT_NAME.fullmatch(path)
            or (f"{path}.weight" not in tied and is_linear(model.get_submodule(path)))
        }
        defer_floats(skeleton, self.layers, {})


def lazy_checkpoint(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None
) -> tuple[Blockwise, list[str]]:
    """Its blocks are those that `load_model` gives. Also returns the quantized layers' paths."""
    stored = QuantizedCheckpoint.require(checkpoint)
    paths: list[str] = []

    def defer(skeleton: Skeleton) -> None:
        defer_checkpoint(skeleton, stored)
        paths.extend(skeleton.place(map(stored.layer, stored.names)))

    return _lazy_model(checkpoint, defer, device, dtype, device, None), paths


def lazy_dtype(source: Source, device: torch.device) -> torch.dtype | None:
    in_blocks = (layer for name, layer in source.layers.items() if _IN_A_BLOCK.search(name))
    return working_dtype(parameters(source) - sum(math.prod(e.shape) for e in in_blocks), device)


def _lazy_model(
    checkpoint: Checkpoint,
    defer: Callable[[Skeleton], None],
    home: torch.device,
    held: torch.dtype | None,
    device: torch.device,
    dtype: torch.dtype | None,
) -> Blockwise:
    blocks: dict[str, nn.Module] = {}
    skeletons: list[Skeleton] = []

    def postpone(skeleton: Skeleton) -> None:
        defer(skeleton)
        blocks.update(blocks_around(skeleton.model, skeleton.deferred))
        skeleton.postpone(blocks)
        skeletons.append(skeleton)

    def take(prefix: str) -> nn.Module:
        block = skeletons[0].filled_copy(prefix, device, dtype)
        group_experts(block)
        fuse_gated_mlps(block)
        return block.requires_grad_(False)

    model: Any = with_named_outputs(build_model(checkpoint, home, held, postpone))
    return Blockwise(model.requires_grad_(False), blocks, take, device, dtype)
