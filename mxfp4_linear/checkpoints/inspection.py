"""What a checkpoint holds and what is wrong with it, found without building the model."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mxfp4_linear.checkpoints.files.checkpoint import CONFIG_FILE, Checkpoint, Location
from mxfp4_linear.checkpoints.float_layer import checked_slices
from mxfp4_linear.checkpoints.formats import WRITERS
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint, StoredLayer
from mxfp4_linear.checkpoints.served_shapes import tensor_parallel_sizes
from mxfp4_linear.checkpoints.stored_experts import StoredExperts, expert_blocks
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE, NAN_SCALE
from mxfp4_linear.operation import SCHEMES
from mxfp4_linear.recipe.names import summarize
from mxfp4_linear.recipe.selection import (
    default_skip_reason,
    float_in_engines,
    fused_groups,
)
from mxfp4_linear.recipe.sizes import contradictions


@dataclass(frozen=True)
class LayerSummary:
    name: str
    precision: str  # a scheme, another encoding such as "fp8", or the dtype of an unquantized layer
    shape: tuple[int, ...]
    rotated: bool
    bytes: int


@dataclass
class Inspection:
    """The fields are the keys of `mxfp4-linear inspect --json`."""

    checkpoint: str
    dialect: str | None = None  # the format
    scheme: str | None = None  # "mixed" where the MXFP4 layers differ
    rotated: bool = False
    shards: int = 0
    total_bytes: int = 0
    mxfp4_bytes: int = 0
    layer_counts: dict[str, int] = field(default_factory=dict)
    tensor_parallel_sizes: list[int] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layers: list[LayerSummary] = field(default_factory=list)

    @contextmanager
    def recording_faults(self) -> Iterator[None]:
        try:
            yield
        except MXFP4Error as error:
            self.faults.append(str(error))


def inspect(location: Location, revision: str | None = None) -> Inspection:
    """Read every tensor. A fault in one layer does not hide those in others."""
    found = Inspection(str(location))
    with found.recording_faults():
        checkpoint = Checkpoint.open(location, revision)
        found.shards = len({tensor.path for tensor in checkpoint.tensors.values()})
        found.total_bytes = checkpoint.nbytes
        stored = QuantizedCheckpoint(checkpoint)
        if stored.mxfp4_names or stored.quantization:
            with found.recording_faults():
                QuantizedCheckpoint.require(checkpoint)
        _read_layers(stored, found)
        if not found.faults:  # a layer that is damaged would be reported again as missing
            _check_whole_model(stored, found)
        _check_against_engines(stored, found)

        mxfp4_names = set(stored.mxfp4_names)
        mxfp4 = [layer for layer in found.layers if layer.name in mxfp4_names]
        schemes = {layer.precision for layer in mxfp4}
        found.dialect = stored.quantization.format_name if stored.quantization else None
        found.scheme = "mixed" if len(schemes) > 1 else next(iter(schemes), None)
        found.rotated = any(layer.rotated for layer in mxfp4)
        found.mxfp4_bytes = sum(layer.bytes for layer in mxfp4)
        found.layer_counts = dict(Counter(layer.precision for layer in found.layers))
        found.notes += stored.notes
        shapes = {layer.name: layer.shape for layer in mxfp4}
        found.tensor_parallel_sizes = tensor_parallel_sizes(shapes, checkpoint.text_config)
    return found


def _read_layers(stored: QuantizedCheckpoint, found: Inspection) -> None:
    quantized = set(stored.names)
    for name, members in stored.members.items():
        nbytes = sum(tensor.spec.nbytes for tensor in members.values())
        with found.recording_faults():
            if name in quantized:
                layer, rotated = stored.layer(name), stored.rotates(name)
                assert layer.encoding
                scheme = layer.scheme if isinstance(layer, StoredLayer) else None
                precision = scheme or layer.encoding.label
                found.layers.append(LayerSummary(name, precision, layer.shape, rotated, nbytes))
                if isinstance(layer, StoredLayer):
                    _check_scales(layer)
                else:
                    for _ in layer.slices():
                        pass
                continue
            if (weight := members.get("weight")) and len(weight.shape) == 2:
                dtype = str(weight.dtype).removeprefix("torch.")
                found.layers.append(LayerSummary(name, dtype, weight.shape, False, nbytes))
            for member, tensor in members.items():
                with naming(f"{name}.{member}"):
                    for _ in checked_slices(tensor):
                        pass


def _check_scales(layer: StoredLayer) -> None:
    if count := int((layer.read().scales == NAN_SCALE).sum()):
        raise MXFP4Error(f"{layer.name}: scale byte 255, which means NaN, in {count} of its blocks")


def _check_whole_model(stored: QuantizedCheckpoint, found: Inspection) -> None:
    for name, layers in expert_blocks(stored).items():
        with found.recording_faults():
            StoredExperts.of(stored, name, layers)
    shapes = {layer.name: layer.shape for layer in found.layers}
    for contradiction in contradictions(shapes, stored.checkpoint.text_config):
        found.faults.append(f"{stored.checkpoint.folder / CONFIG_FILE}: {contradiction}")


def _check_against_engines(stored: QuantizedCheckpoint, found: Inspection) -> None:
    """Engines go by the config alone, so they stumble where `load_model` looks at the tensors."""
    quantization, quantized = stored.quantization, set(stored.names)
    if quantization is None or quantization.format_name not in WRITERS:
        return
    layers = {layer.name: layer for layer in found.layers}
    if unlisted := [
        name
        for name, layer in layers.items()
        if name not in quantized
        and quantization.precision_of(name)
        and not default_skip_reason(name, BLOCK_SIZE)
    ]:
        found.faults.append(
            f"{summarize(unlisted)}: stored in float, but not excluded in the config, "
            "so engines will expect quantized weights"
        )
    if misdescribed := [
        name
        for name, layer in layers.items()
        if name in quantized
        and layer.precision not in SCHEMES
        and (quantization.excludes(name) or quantization.precision_of(name) in SCHEMES)
    ]:
        found.faults.append(
            f"{summarize(misdescribed)}: stored as {layers[misdescribed[0]].precision}, "
            "which is not what the config says"
        )
    model_type = stored.checkpoint.text_config.get("model_type")
    if unservable := float_in_engines(dict.fromkeys(stored.mxfp4_names), model_type):
        found.faults.append(
            f"{summarize(unservable)}: stored as MXFP4, but vLLM or SGLang builds them only in "
            "float; convert the source again to serve it"
        )
    for members in fused_groups(layers).values():
        if len({(layers[name].precision, layers[name].rotated) for name in members}) > 1:
            found.faults.append(
                f"{summarize(members)}: fused by engines, but of mixed precision or rotation"
            )
    is_tied = stored.checkpoint.config.get("tie_word_embeddings") and "lm_head" not in layers
    if is_tied and quantization.precision_of("lm_head"):
        found.notes.append("its tied lm_head is not excluded, which Quark's own loader refuses")
