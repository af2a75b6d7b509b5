"""The two ways to fill a skeleton: from a quantized checkpoint, and by quantizing a float one."""

import math
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import dequantize, quantize, rotate_blocks
from mxfp4_linear.integrations.fusion import fuse_gated_mlps
from mxfp4_linear.integrations.grouped import group_experts
from mxfp4_linear.integrations.linears import is_linear, is_plain_linear
from mxfp4_linear.integrations.recipe import Recipe
from mxfp4_linear.integrations.smoothed import attach_factors
from mxfp4_linear.integrations.survey import TIED, survey
from mxfp4_linear.integrations.swap import swap_layers
from mxfp4_linear.integrations.transformers.rearranging import Placed, RearrangedError, Rows
from mxfp4_linear.integrations.transformers.skeleton import Skeleton
from mxfp4_linear.integrations.weight_reads import layers_read_directly
from mxfp4_linear.operation import DEFAULT_SCHEME, Scheme, scheme_named
from mxfp4_linear.weights.checkpoints import smoothing
from mxfp4_linear.weights.checkpoints.checkpoint import SMOOTHING_FILE, Checkpoint
from mxfp4_linear.weights.checkpoints.float_layer import FloatLayer
from mxfp4_linear.weights.checkpoints.hub import HubModel
from mxfp4_linear.weights.checkpoints.source import Source
from mxfp4_linear.weights.checkpoints.stored import LayerTensors, QuantizedCheckpoint, StoredLayer
from mxfp4_linear.weights.models.architectures import EXPERT_NAME, fused_name
from mxfp4_linear.weights.models.selection import choose_skipped, skip_whole_groups
from mxfp4_linear.weights.packed import PackedWeight


class FromQuantized:
    def __init__(
        self, skeleton: Skeleton, stored: QuantizedCheckpoint, scheme: str | None = None
    ) -> None:
        """`scheme`, if given, takes the place of the checkpoint's."""
        self.skeleton, self.stored, self.scheme = skeleton, stored, scheme
        self.layers: dict[str, Placed[StoredLayer | FloatLayer]] = {}
        self._read_directly = layers_read_directly(skeleton.model)
        for path, layer in skeleton.place(map(stored.layer, stored.names)).items():
            self._vacate(path, layer)
        placed = {part.name for layer in self.layers.values() for part in layer.parts}
        self.unplaced = [name for name in stored.names if name not in placed]
        self._vacate_float_layers()
        if self.stored.quantization and (rotation := self.stored.quantization.rotation):
            skeleton.ignore_keys(rf"\.{re.escape(rotation.matrix_name)}$")

    def fill(self) -> None:
        for path, layer in self.layers.items():
            device, module = self.skeleton.release(path), self.skeleton.vacated[path]
            parts = [part for part in layer.parts if isinstance(part, StoredLayer)]
            if parts and self._is_called(module):
                with naming(layer.name):
                    tensors = layer.rows.gather_layers([part.read(device) for part in parts])
                scheme = self._scheme_of(parts[0])
                scale = tensors.input_scale if scheme.scales_tokens else None
                tensors = tensors._replace(scheme=scheme.name, input_scale=scale)
                self.skeleton.fill_packed(path, tensors)
            else:
                decoded = [self._decode(part, module, device) for part in layer.parts]
                self.skeleton.fill_float(path, layer.rows.gather(decoded))
        group_experts(self.skeleton.model)
        fuse_gated_mlps(self.skeleton.model)
        if smoothing.is_smoothed(self.stored.checkpoint.config):
            attach_factors(self.skeleton.model, smoothing.read_factors(self._smoothing_file()))
        for note in self.stored.notes:
            warnings.warn(f"{self.stored.checkpoint.folder}: {note}", stacklevel=2)

    def _smoothing_file(self) -> Path:
        """From the hub, `from_pretrained` has fetched only the weights."""
        folder, config = self.stored.checkpoint.folder, self.skeleton.model.config
        if not (folder / SMOOTHING_FILE).exists() and folder.parent.name == "snapshots":
            with suppress(MXFP4Error):
                HubModel(config.name_or_path, folder.name).fetch([SMOOTHING_FILE], SMOOTHING_FILE)
        return folder / SMOOTHING_FILE

    def _vacate(self, path: str, layer: Placed[StoredLayer | FloatLayer]) -> None:
        with naming(layer.name):
            kinds = {
                (p.scheme, p.rotate) if isinstance(p, StoredLayer) else None for p in layer.parts
            }
            if len(kinds) > 1:
                raise RearrangedError(
                    "Transformers merges this weight with one of another precision or rotation; "
                    "convert the model again with the same options for both"
                )
            first = layer.parts[0]
            is_packed = isinstance(first, StoredLayer)
            nbytes = _packed_bytes(layer.shape) if is_packed else 2 * math.prod(layer.shape)
            module = self.skeleton.vacate(path, layer, nbytes)
            self.layers[path] = layer
            if not isinstance(first, StoredLayer) or isinstance(module, nn.Embedding):
                return
            if (scheme := self._scheme_of(first)).rounds_inputs and not self._is_called(module):
                raise MXFP4Error(
                    f"it would run as {scheme}, but the model makes it a {type(module).__name__} "
                    "whose input cannot be quantized; convert again with --ignore for it"
                )

    def _scheme_of(self, layer: StoredLayer) -> Scheme:
        return scheme_named(self.scheme or layer.scheme or DEFAULT_SCHEME)

    def _is_called(self, module: nn.Module) -> bool:
        """Whether an `MXFP4Linear` can stand in for it. Otherwise its weight is decoded."""
        return is_plain_linear(module) and module not in self._read_directly

    def _vacate_float_layers(self) -> None:
        """Take over those that are rotated, and experts that lie beside quantized ones."""
        quantized = set(self.stored.names)
        blocks = {fused_name(name) for name in quantized if EXPERT_NAME.fullmatch(name)}
        layers = [
            FloatLayer(name, members["weight"], None, members.get("bias"))
            for name, members in self.stored.members.items()
            if name not in quantized
            and "weight" in members
            and len(members["weight"].shape) == 2
            and members["weight"].spec.nbytes
            and (fused_name(name) in blocks or self.stored.rotates(name))
        ]
        for path, layer in self.skeleton.place(layers).items():
            if EXPERT_NAME.fullmatch(path) or is_linear(self.skeleton.model.get_submodule(path)):
                self._vacate(path, layer)

    def _decode(
        self, layer: StoredLayer | FloatLayer, module: nn.Module, device: torch.device
    ) -> torch.Tensor:
        if isinstance(layer, StoredLayer):
            packed, scales, *_ = layer.read(device)
            with naming(layer.name):
                weight = dequantize(*PackedWeight.from_plain(packed, scales).to_plain())
        else:
            weight = layer.read(device).bfloat16() if layer.encoding else layer.read(device)
        # A float layer needs no rotated input: rotating its weights back is the same product.
        is_rotated = is_linear(module) and self.stored.rotates(layer.name)
        return rotate_blocks(weight) if is_rotated else weight


class FromFloat:
    def __init__(
        self,
        skeleton: Skeleton,
        checkpoint: Checkpoint | None,
        recipe: Recipe,
        ignore: Sequence[str],
    ) -> None:
        """Layers that `checkpoint` does not hold as they are load in float and are swapped then."""
        self.skeleton, self.calibration = skeleton, recipe.calibration
        widths, obstacles = survey(skeleton.model)
        tied = {key.removesuffix(".weight") for key in skeleton.model.all_tied_weights_keys}
        obstacles |= dict.fromkeys(tied & widths.keys(), TIED)
        obstacles |= dict.fromkeys(skeleton.unsavable(), "not a linear layer in checkpoints")
        model_type = skeleton.model.config.get_text_config().model_type
        skipped = skip_whole_groups(widths, obstacles | choose_skipped(widths, ignore, model_type))
        self.operations = recipe.operations(widths, skipped, obstacles)
        self.layers: dict[str, FloatLayer] = {}
        if checkpoint is None or self.calibration:  # which runs the whole float model
            return
        for layer in Source(checkpoint).layers.values():
            with suppress(RearrangedError), naming(layer.name):
                if (path := skeleton.path_of(layer.name)) and path in self.operations:
                    whole = Placed(Rows((layer.name,)), [layer])
                    skeleton.vacate(path, whole, _packed_bytes(layer.shape))
                    self.layers[path] = layer

    def fill(self) -> None:
        for path, layer in self.layers.items():
            scheme, rotate, *_ = self.operations.pop(path)
            weight = layer.read(self.skeleton.release(path))
            with naming(layer.name):
                codes = quantize(weight, rotate=rotate)
            self.skeleton.fill_packed(path, LayerTensors(*codes, None, scheme.name, rotate))
        swap_layers(self.skeleton.model, self.operations, self.calibration)


class DecodedSource:
    """The source as it is, with any quantized layers decoded."""

    def __init__(self, skeleton: Skeleton, source: Source) -> None:
        self.skeleton = skeleton
        self.layers = skeleton.place(layer for layer in source.layers.values() if layer.encoding)
        for path, layer in self.layers.items():
            with naming(layer.name):
                skeleton.vacate(path, layer, 2 * math.prod(layer.shape))

    def fill(self) -> None:
        for path, layer in self.layers.items():
            self.skeleton.fill_float(path, layer.read(self.skeleton.release(path)))


def _packed_bytes(shape: tuple[int, int]) -> int:
    return math.prod(shape) * 17 // 32
