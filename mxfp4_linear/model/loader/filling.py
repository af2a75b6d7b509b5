"""Where a skeleton's deferred layers come from: a quantized checkpoint, or a float one."""

import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from mxfp4_linear.checkpoints.files.checkpoint import SMOOTHING_FILE
from mxfp4_linear.checkpoints.files.hub import HubModel
from mxfp4_linear.checkpoints.float_layer import FloatLayer
from mxfp4_linear.checkpoints.reader import (
    LayerTensors,
    QuantizedCheckpoint,
    StoredLayer,
    round_to_nearest,
)
from mxfp4_linear.checkpoints.smoothing_record import is_smoothed, read_factors
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import MXFP4_BITS, dequantize, rotate_blocks
from mxfp4_linear.model.linears import is_linear, is_plain_linear
from mxfp4_linear.model.loader.rearranging import Placed, RearrangedError
from mxfp4_linear.model.loader.skeleton import Skeleton
from mxfp4_linear.model.scan import layers_read_directly
from mxfp4_linear.model.smoothed import attach_factors
from mxfp4_linear.operation import DEFAULT_SCHEME, FP8, Operation, scheme_named
from mxfp4_linear.recipe.architectures import EXPERT_NAME, fused_name
from mxfp4_linear.weights.packed import PackedWeight

_FLOAT_BITS, _FP8_BITS = 16, 8


def defer_floats(
    skeleton: Skeleton,
    layers: Mapping[str, Placed[FloatLayer]],
    operations: Mapping[str, Operation],
) -> None:
    """Those with an operation, by path, are rounded to nearest as they are read."""

    def rounded(path: str, device: torch.device) -> LayerTensors:
        weight = layers[path].read(device)
        with naming(layers[path].name):
            return round_to_nearest(weight, operations[path])

    for path, layer in layers.items():
        with naming(layer.name):
            if path in operations:
                bits = _FP8_BITS if operations[path].scheme is FP8 else MXFP4_BITS
                skeleton.defer(path, layer, partial(rounded, path), bits)
            else:
                skeleton.defer(path, layer, layer.read, _FLOAT_BITS)


def defer_quantized(
    skeleton: Skeleton, stored: QuantizedCheckpoint, scheme: str | None = None
) -> list[str]:
    """Return the layers that the model has no place for. `scheme` overrides the checkpoint's."""
    layers = skeleton.place(map(stored.layer, stored.names))
    placed = {part.name for layer in layers.values() for part in layer.parts}
    for path, unquantized in skeleton.place(_floats_to_take_over(stored)).items():
        if EXPERT_NAME.fullmatch(path) or is_linear(skeleton.model.get_submodule(path)):
            layers.setdefault(path, unquantized)
    read_directly = layers_read_directly(skeleton.model)
    for path, layer in layers.items():
        with naming(layer.name):
            _defer_stored(skeleton, stored, path, layer, scheme, read_directly)
    if stored.quantization and (rotation := stored.quantization.rotation):
        skeleton.ignore_keys(rf"\.{re.escape(rotation.matrix_name)}$")
    if is_smoothed(stored.checkpoint.config):
        skeleton.afterwards.append(partial(_attach_factors, skeleton.model, stored))
    for note in stored.notes:
        warnings.warn(f"{stored.checkpoint.folder}: {note}", stacklevel=2)
    return [name for name in stored.names if name not in placed]


def _defer_stored(
    skeleton: Skeleton,
    stored: QuantizedCheckpoint,
    path: str,
    layer: Placed[StoredLayer | FloatLayer],
    asked: str | None,
    read_directly: set[nn.Module],
) -> None:
    packed = [part for part in layer.parts if isinstance(part, StoredLayer)]
    if len({(p.scheme, p.rotate) for p in packed}) > 1 or 0 < len(packed) < len(layer.parts):
        raise RearrangedError(
            "Transformers merges this weight with one of another precision or rotation; "
            "convert the model again with the same options for both"
        )
    scheme = scheme_named(asked or (packed and packed[0].scheme) or DEFAULT_SCHEME)
    is_fp8 = all(stored.runs_in_fp8(part.name) for part in layer.parts)

    def read(device: torch.device) -> LayerTensors | torch.Tensor:
        if is_fp8 and is_called:
            return layer.rows.gather_layers([_fp8_tensors(part, device) for part in layer.parts])
        if not (packed and is_called):
            return layer.rows.gather([_decoded(stored, p, module, device) for p in layer.parts])
        with naming(layer.name):
            tensors = layer.rows.gather_layers([part.read(device) for part in packed])
        scale = tensors.input_scale if scheme.scales_tokens else None
        return tensors._replace(scheme=scheme.name, input_scale=scale)

    bits = MXFP4_BITS if packed else _FP8_BITS if is_fp8 else _FLOAT_BITS
    module = skeleton.defer(path, layer, read, bits)
    is_called = is_plain_linear(module) and module not in read_directly
    if packed and scheme.rounds_inputs and not (is_called or isinstance(module, nn.Embedding)):
        raise MXFP4Error(
            f"it would run as {scheme}, but the model makes it a {type(module).__name__} "
            "whose input cannot be quantized; convert again with --ignore for it"
        )


def _floats_to_take_over(stored: QuantizedCheckpoint) -> Iterable[FloatLayer]:
    """Those that are rotated, and experts that lie beside quantized ones."""
    quantized = set(stored.names)
    blocks = {fused_name(name) for name in quantized if EXPERT_NAME.fullmatch(name)}
    for name, members in stored.members.items():
        weight = None if name in quantized else members.get("weight")
        is_matrix = weight and len(weight.shape) == 2 and weight.spec.nbytes
        if weight and is_matrix and (fused_name(name) in blocks or stored.rotates(name)):
            yield FloatLayer(name, weight, None, members.get("bias"))


def _fp8_tensors(layer: StoredLayer | FloatLayer, device: torch.device) -> LayerTensors:
    assert isinstance(layer, FloatLayer) and layer.as_fp8
    for _ in layer.slices(device):  # refuses a NaN
        pass
    values, scales = layer.as_fp8.read(0, layer.shape[0])
    return LayerTensors(
        values.view(torch.uint8).to(device), scales.to(device), None, FP8.name, False
    )


def _decoded(
    stored: QuantizedCheckpoint,
    layer: StoredLayer | FloatLayer,
    module: nn.Module,
    device: torch.device,
) -> torch.Tensor:
    if isinstance(layer, StoredLayer):
        packed, scales, *_ = layer.read(device)
        with naming(layer.name):
            weight = dequantize(*PackedWeight.from_plain(packed, scales).to_plain())
    else:
        weight = layer.read(device).bfloat16() if layer.encoding else layer.read(device)
    # A float layer needs no rotated input: rotating its weights back is the same product.
    return rotate_blocks(weight) if is_linear(module) and stored.rotates(layer.name) else weight


def _attach_factors(model: Any, stored: QuantizedCheckpoint) -> None:
    folder = stored.checkpoint.folder
    path = folder / SMOOTHING_FILE
    if not path.exists() and folder.parent.name == "snapshots":  # `from_pretrained` skips it
        with suppress(MXFP4Error):
            HubModel(model.name_or_path, folder.name).fetch([SMOOTHING_FILE], SMOOTHING_FILE)
    attach_factors(model, read_factors(path))
