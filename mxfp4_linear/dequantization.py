"""An MXFP4 checkpoint as an ordinary float one, with any rotation and smoothing undone."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mxfp4_linear.checkpoints import provenance, smoothing_record
from mxfp4_linear.checkpoints.adapter import merged_source
from mxfp4_linear.checkpoints.conversion_plan import without_quantization
from mxfp4_linear.checkpoints.files.checkpoint import (
    CONFIG_FILE,
    MODEL_CARD,
    SMOOTHING_FILE,
    Checkpoint,
)
from mxfp4_linear.checkpoints.files.destination import check_destination, staged_folder, write_json
from mxfp4_linear.checkpoints.files.hub import Location, local_path
from mxfp4_linear.checkpoints.files.shards import SHARD_BYTES, ShardWriter
from mxfp4_linear.checkpoints.files.side_files import copy_side_files
from mxfp4_linear.checkpoints.files.tensor_files import FileVersion, StoredTensor, TensorSpec
from mxfp4_linear.checkpoints.float_layer import FloatLayer, check_finite, checked_slices
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.checkpoints.streaming import Progress
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import FLOAT_DTYPES
from mxfp4_linear.recipe.architectures import EXPERT_NAME, is_conv1d_weight
from mxfp4_linear.recipe.names import bare_name, by_bare_name

# Each tensor or item of the result, and what yields its rows.
_Pieces = dict[str, tuple[TensorSpec, Callable[[], Iterator[torch.Tensor]]]]


def dequantize_checkpoint(
    location: Location,
    destination: Location,
    *,
    revision: str | None = None,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress = lambda done, total: None,
) -> tuple[int, list[str], dict[str, str]]:
    """Return the bytes written, the files copied, and those left out."""
    target = local_path(destination)
    check_destination(target, local_path(location))
    source, _ = merged_source(Checkpoint.open(location, revision))
    checkpoint = source.checkpoint
    QuantizedCheckpoint.require(checkpoint)
    config = without_quantization(checkpoint.config)
    for key in (smoothing_record.RECORD, f"_{smoothing_record.RECORD}"):
        config.pop(key, None)
    pieces = _pieces(source, config, dtype or _usual_dtype(source))
    carried, left_out = checkpoint.sort_other_files()
    carried = [path for path in carried if path != checkpoint.folder / SMOOTHING_FILE]
    card = provenance.model_card(checkpoint, provenance.source_metadata(checkpoint), None, {})
    specs = {name: spec for name, (spec, _) in pieces.items()}
    size, done = sum(spec.nbytes for spec in specs.values()), 0
    with staged_folder(target, size) as folder:
        copy_side_files(carried, checkpoint.folder, folder)
        shards = ShardWriter(folder, specs, shard_bytes, checkpoint.weights_file)
        for name, (spec, read) in pieces.items():
            with naming(name):
                for rows in read():
                    converted = rows.to(spec.dtype)  # float16 may overflow
                    shards.append(
                        {name: converted if rows is converted else check_finite(converted)}
                    )
            progress(done := done + spec.nbytes, size)
        shards.check_complete()
        write_json(folder / CONFIG_FILE, config)
        (folder / MODEL_CARD).write_text(card, encoding="utf-8")
        checkpoint.check_unchanged()
    return size, [path.relative_to(checkpoint.folder).as_posix() for path in carried], left_out


def _usual_dtype(source: Source) -> torch.dtype:
    """That of the largest tensor that was never quantized, since norms and scales may be wider."""
    tensors, matrices = source.checkpoint.tensors, set(source.rotation_tensors())
    floats = [
        t
        for name, t in tensors.items()
        if name.endswith(("weight", "bias")) and t.dtype in FLOAT_DTYPES and name not in matrices
    ]
    return max(floats, key=lambda t: t.spec.nbytes).dtype if floats else torch.bfloat16


def _pieces(source: Source, config: dict[str, Any], dtype: torch.dtype) -> _Pieces:
    checkpoint, vectors = source.checkpoint, _undo_smoothing(source)
    layers = {name: layer for name, layer in source.layers.items() if layer.encoding}
    replaced = {name for layer in layers.values() for name in layer.tensor_names}
    replaced.update(source.runtime_scales(), source.rotation_tensors())
    pieces: _Pieces = {
        name: (tensor.spec, partial(checked_slices, tensor))
        for name, tensor in checkpoint.tensors.items()
        if name not in replaced
    }
    for name, parts in _stacks(checkpoint, config, layers).items():
        for _, layer in parts:
            del layers[layer.name]
        pieces |= _stack_items(name, parts, dtype)
    for name, layer in layers.items():
        if is_conv1d_weight(name, checkpoint.text_config):
            read = partial(lambda each: iter([each.read().T]), layer)
            pieces[f"{name}.weight"] = TensorSpec(dtype, layer.shape[::-1]), read
        else:
            pieces[f"{name}.weight"] = TensorSpec(dtype, layer.shape), layer.slices
        if layer.bias:
            pieces[f"{name}.bias"] = layer.bias.spec, partial(checked_slices, layer.bias)
    return pieces | {n: (pieces[n][0], partial(iter, [values])) for n, values in vectors.items()}


def _undo_smoothing(source: Source) -> dict[str, torch.Tensor]:
    """Change the source's layers, and return the vectors' old values by name."""
    checkpoint = source.checkpoint
    if not smoothing_record.is_smoothed(checkpoint.config):
        return {}
    path = checkpoint.folder / SMOOTHING_FILE
    if not (stored := smoothing_record.read_factors(path)):
        raise MXFP4Error(f"{path} is missing, so the smoothing cannot be undone; restore it")
    layers, tensors = by_bare_name(source.layers), by_bare_name(checkpoint.tensors)
    factors: dict[str, smoothing_record.Factors] = {}
    vectors = {}
    for key, values in stored.items():
        module, _, side = bare_name(key).rpartition(".")
        if side in ("inputs", "outputs") and module in layers:
            factors.setdefault(layers[module], {})[side] = values
        elif f"{module}.{side}" in tensors:
            vectors[tensors[f"{module}.{side}"]] = values
        elif side != "outputs" or f"{key.removesuffix(side)}weight" not in stored:  # a norm's
            raise MXFP4Error(
                f"{path}: the checkpoint has another name for {key}; "
                "use load_model(...).dequantize().save_pretrained(...)"
            )
    for name, own in factors.items():
        layer = source.layers[name]
        undo = partial(smoothing_record.unsmoothed, n=layer.shape[0], factors=own)
        source.layers[name] = layer.changed(undo)
    return vectors


_Parts = list[tuple[FloatLayer, FloatLayer]]  # a place in a float stack, and the layer for it


def _stacks(
    checkpoint: Checkpoint, config: dict[str, Any], layers: Mapping[str, FloatLayer]
) -> dict[str, _Parts]:
    """Some models' float checkpoints hold experts in 3-D, which a `Source` knows how to cut."""
    if not any(map(EXPERT_NAME.fullmatch, layers)):
        return {}
    from mxfp4_linear.model.loader.loading import float_tensors

    absent = FileVersion.absent(Path())
    tensors = {
        name: StoredTensor(name, absent, 0, torch.bfloat16, tuple(tensor.shape))
        for name, tensor in float_tensors(checkpoint).items()
    }
    places = Source(Checkpoint(checkpoint.folder, config, tensors, {})).layers
    names, stacks = by_bare_name(layers), dict[str, _Parts]()
    for name, place in places.items():
        if place.stored.name != f"{name}.weight" and bare_name(name) in names:
            stacks.setdefault(place.stored.name, []).append((place, layers[names[bare_name(name)]]))
    return stacks


def _stack_items(stack: str, parts: _Parts, dtype: torch.dtype) -> _Pieces:
    def assembled(own: _Parts, is_bias: bool) -> Iterator[torch.Tensor]:
        rows = [layer.bias.read() if is_bias and layer.bias else layer.read() for _, layer in own]
        order = torch.tensor(
            [row for place, _ in own for row in place.outputs or range(place.shape[0])]
        )
        item = torch.cat(rows)[order.argsort()]
        yield item.T if own[0][0].transposed and not is_bias else item

    experts: dict[str, _Parts] = {}
    for place, layer in parts:
        experts.setdefault(place.name.split(".")[-2], []).append((place, layer))
    pieces: _Pieces = {}
    for index, own in experts.items():
        (place, layer), height = own[0], sum(layer.shape[0] for _, layer in own)
        pieces[f"{stack}[{index}]"] = (
            TensorSpec(dtype, place.stored.shape),
            partial(assembled, own, False),
        )
        if layer.bias:
            spec = TensorSpec(layer.bias.dtype, (height,))
            pieces[f"{stack}_bias[{index}]"] = spec, partial(assembled, own, True)
    return pieces
