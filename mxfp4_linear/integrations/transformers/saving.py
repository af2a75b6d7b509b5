"""A live model's state as a Quark or compressed-tensors checkpoint, for `save_pretrained`."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from mxfp4_linear.checkpoints import smoothing_record
from mxfp4_linear.checkpoints.files.shards import by_tensor
from mxfp4_linear.checkpoints.files.update import staged_update
from mxfp4_linear.checkpoints.formats import compressed_tensors
from mxfp4_linear.checkpoints.formats.description import FP8_BY_ROW
from mxfp4_linear.checkpoints.reader import LayerTensors
from mxfp4_linear.checkpoints.writer import Output, Tensors
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.integrations.transformers.leftovers import Drafts, Leftovers
from mxfp4_linear.model import expert_loop
from mxfp4_linear.model.linears import QuantizedLinear, mxfp4_layers, quantized_layers
from mxfp4_linear.model.loader.quantizer import (
    LoadingConfig,
    MXFP4Quantizer,
    StoredConfig,
)
from mxfp4_linear.model.loader.rearranging import Rows, experts_renaming, reversed_converters, trace
from mxfp4_linear.model.smoothed import factors_of, smoothed_modules
from mxfp4_linear.nn.experts import MXFP4Experts
from mxfp4_linear.nn.linear import MXFP4Linear
from mxfp4_linear.operation import FP8, Operation, precision_named
from mxfp4_linear.recipe.architectures import (
    EXPERT_NAME,
    NUMBERED_PROJECTIONS,
    fused_name,
)
from mxfp4_linear.recipe.expert_activation import experts_activation
from mxfp4_linear.recipe.names import summarize
from mxfp4_linear.recipe.selection import IGNORED, TOWER, is_head, is_tower

# They describe the format that the model was loaded from.
_STALE_SETTINGS = ("expert_dtype", "compression_config")


def write(save: Callable[..., None], model: Any, folder: Path, options: dict[str, Any]) -> None:
    """Write a real checkpoint for any model with MXFP4 layers, however it came by them."""
    held = {name: vars(model).get(name) for name in ("config", "hf_quantizer")}
    if not isinstance(held["hf_quantizer"], MXFP4Quantizer | None):
        raise MXFP4Error(
            f"cannot save MXFP4 layers beside those of {type(model.hf_quantizer).__name__}; "
            "quantize the float model, or use `mxfp4-linear convert`"
        )
    leftovers, quantizer = Leftovers.of(model), MXFP4Quantizer(LoadingConfig())
    quantizer.state, drafts, described = export(model, options.get("state_dict"), leftovers.drafts)
    config = copy.deepcopy(model.config)  # another model may share it
    config.quantization_config = StoredConfig(described)
    for part in (config, config.get_text_config()):
        for setting in _STALE_SETTINGS:
            vars(part).pop(setting, None)
        if any(map(is_head, mxfp4_layers(model))):
            part.tie_word_embeddings = False
    if smoothed_modules(model):
        setattr(config, smoothing_record.RECORD, smoothing_record.marked_as_smoothed(vars(config)))
    try:
        vars(model).update(config=config, hf_quantizer=quantizer)
        with staged_update(folder, leftovers.stale_files(folder)) as stage:
            save(stage, **options)
            if any(stage.iterdir()):  # or else another rank writes
                leftovers.add_to(stage, folder, drafts)
                if factors := factors_of(model):
                    smoothing_record.write_factors(stage, factors)
    finally:
        vars(model).update(held)


def _format_to_keep(model: Any) -> str | None:
    """Quark's is the default where it suits, and a rotation is safe only in our own."""
    quantizer = getattr(model, "hf_quantizer", None)
    was = quantizer and quantizer.quantization_config.to_dict()["quant_method"]
    is_rotated = any(layer.rotate for layer in mxfp4_layers(model).values())
    return was if was == compressed_tensors.NAME and not is_rotated else None


def export(
    model: Any, given: Tensors | None, drafts: Drafts
) -> tuple[Tensors, Tensors, dict[str, Any]]:
    """Return the model's state, its drafts' tensors, and the `quantization_config` of both."""
    modules = dict(model.named_modules(remove_duplicate=False))
    state, live = _take_out_layers(model, given)
    layers = {}
    for name, rows in _stored_layers(model, live).items():
        with naming(f"cannot save {rows.sources[0]}"):
            layers[name] = rows.gather_layers([live[path] for path in rows.sources])
        if name in live:
            layers[name] = layers[name]._replace(bias=live[name].bias)

    # Transformers renames the tensors as it writes them, and the config serves both spellings.
    names = _CheckpointNames(model, modules)
    operations = {name: _operation(layer) for name, layer in (layers | drafts.layers).items()}
    operations |= {on_disk: operations[name] for name, on_disk in names.of_layers(layers).items()}
    floats = [path for path, module in modules.items() if _is_float_layer(module)]
    towers_are_float = not any(map(is_tower, live))
    skipped = {
        name: TOWER if towers_are_float and is_tower(name) else IGNORED
        for name in (*names.of_float_layers(floats), *floats, *drafts.float_layers)
    }
    fp8 = {name: FP8_BY_ROW for name, operation in operations.items() if operation.scheme is FP8}
    mxfp4 = {name: operation for name, operation in operations.items() if name not in fp8}
    output = Output(mxfp4, skipped, model.config.to_dict(), _format_to_keep(model), fp8)
    whole_blocks = {fused_name(name) for name in layers if output.is_interleaved(name)}
    if parted := [path for path in floats if fused_name(path) in whole_blocks]:
        raise MXFP4Error(
            f"cannot save {summarize(parted)} in float: this model's checkpoints hold a block's "
            "experts in one form; quantize all of them, or none"
        )
    state |= _tensors(output, layers)
    state = {names.of_experts(key): tensor for key, tensor in state.items()}
    return state, drafts.tensors | _tensors(output, drafts.layers), output.config()


def _take_out_layers(model: Any, given: Tensors | None) -> tuple[Tensors, dict[str, LayerTensors]]:
    """Return the rest of the state, and the layers. Only an expert takes its bias along."""
    live = quantized_layers(model)
    state: Tensors = {}
    own: dict[str, Tensors] = {path: {} for path in live}
    whole = dict(model.state_dict() if given is None else given)
    for path, block in model.named_modules():
        if isinstance(block, MXFP4Experts) and block.gating is None:  # it was put there by hand
            with naming(f"cannot save {path}"):
                _unstack_state(whole, path, block, model.config.get_text_config().to_dict())
    for key, tensor in whole.items():
        path, _, member = key.rpartition(".")
        if path in own and (member != "bias" or EXPERT_NAME.fullmatch(path)):
            own[path][member] = tensor
        else:
            state[key] = tensor
    for path, layer in live.items() if given is not None else ():
        _check_given(layer, path, own[path])
    return state, {path: _layer_tensors(live[path], own[path]) for path in live}


def _unstack_state(state: Tensors, path: str, block: MXFP4Experts, config: dict[str, Any]) -> None:
    """Checkpoints hold experts one by one, and leave their activation to the config."""
    if not EXPERT_NAME.fullmatch(f"{path}.0.up_proj"):
        raise MXFP4Error("loaders seek a block under the name `experts`; save the state_dict()")
    stated = experts_activation(config, path, block.operation.gated)
    if block.operation.activation != stated or block.operation.weighs_input:
        raise MXFP4Error(f"the config would load it with {stated}, and without weighs_input")
    own = {key: state.pop(key) for key in list(state) if key.startswith(f"{path}.")}
    twin = copy.deepcopy(block)
    twin.load_state_dict({key.removeprefix(f"{path}."): tensor for key, tensor in own.items()})
    for name, layer in twin.hidden_projections():
        state |= layer.state_dict(prefix=f"{path}.{name}.")


def _check_given(layer: QuantizedLinear, path: str, state: Tensors) -> None:
    """A layer of the same kind must take it, or the checkpoint would not load."""
    sizes = layer.in_features, layer.out_features, "bias" in state
    is_mxfp4 = isinstance(layer, MXFP4Linear)
    twin = MXFP4Linear(*sizes, "meta", rotate=layer.rotate) if is_mxfp4 else copy.deepcopy(layer)
    twin.bias = twin.bias if "bias" in state else None  # type: ignore[assignment]
    try:
        twin.load_state_dict(state, assign=True)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[6:])
        raise MXFP4Error(
            f"cannot save this state_dict=, which does not fit {path}: {cause}"
        ) from None


def _layer_tensors(layer: QuantizedLinear, state: Tensors) -> LayerTensors:
    bias = state["bias"].clone() if "bias" in state else None  # it may be a view of a stack
    scale = state.get("input_scale") if layer.operation.scheme.scales_tokens else None
    return LayerTensors(
        state["weight"].view(torch.uint8),
        state["weight_scale"],
        bias,
        layer.scheme,
        layer.rotate,
        scale,
    )


def _operation(layer: LayerTensors) -> Operation:
    return Operation(
        precision_named(str(layer.scheme)), layer.rotate, layer.input_scale is not None
    )


def _tensors(output: Output, layers: dict[str, LayerTensors]) -> Tensors:
    tensors: Tensors = {}
    for name, layer in layers.items():
        tensors |= output.weight_tensors(name, layer.packed, layer.scales)
        tensors |= output.other_tensors(name, layer.bias, layer.input_scale)
    return {
        name: tensors.pop(name) if items == [name] else torch.stack(list(map(tensors.pop, items)))
        for name, items in by_tensor(tensors).items()
    }


def _stored_layers(model: Any, layers: dict[str, LayerTensors]) -> dict[str, Rows]:
    """Cut and merge the layers as the model's checkpoints have them.

    `save_pretrained` would do it by name, and mistake codes and scales for parts of one weight.
    """
    conversions = getattr(model, "_weight_conversions", None)  # those that loaded the model
    if conversions is None:
        conversions = get_model_conversion_mapping(model)
    converters = reversed_converters(conversions)
    tracing = trace(model, converters, {path: len(each.packed) for path, each in layers.items()})
    stored = tracing.results
    again = trace(model, converters, dict.fromkeys(stored, 0))
    if refused := [*tracing.untraceable, *again.untraceable, *again.results]:
        raise MXFP4Error(
            f"cannot save {summarize(refused)}: this model's checkpoints hold such a weight "
            "transposed, or merged with one that is not quantized like it; "
            "quantize the model again and ignore it"
        )
    moved = {path for rows in stored.values() for path in rows.sources}
    return {path: Rows((path,)) for path in layers if path not in moved} | stored


def _is_float_layer(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    is_matrix = weight is not None and weight.ndim == 2 and not isinstance(module, nn.Embedding)
    return is_matrix or expert_loop.is_stacked(module)


class _CheckpointNames:
    """The names that layers have on disk, which are the ones that engines go by."""

    def __init__(self, model: Any, modules: dict[str, nn.Module]) -> None:
        self.model, self.modules = model, modules
        patterns = (p for c in get_model_conversion_mapping(model) for p in c.source_patterns)
        is_numbered = any(".w1." in pattern for pattern in patterns)
        self._numbers = {name: n for n, name in NUMBERED_PROJECTIONS.items() if is_numbered}
        self._experts_renaming = experts_renaming(model)[::-1]

    def of_experts(self, key: str) -> str:
        layer, _, member = key.rpartition(".")
        expert = EXPERT_NAME.fullmatch(layer)
        if expert and (number := self._numbers.get(expert["projection"])):
            return f"{expert['experts']}.{expert['index']}.{number}.{member}"
        return key.replace(*self._experts_renaming) if expert else key

    def of_layers(self, paths: Iterable[str]) -> dict[str, str]:
        """For layers that are only renamed, which a member of no known name shows."""
        paths = list(paths)
        tags = torch.arange(len(paths), device="cpu")
        stand_ins = {
            self.of_experts(f"{p}.stand_in"): tag for p, tag in zip(paths, tags, strict=True)
        }
        renamed = revert_weight_conversion(self.model, stand_ins)
        return {paths[int(tag)]: key.rpartition(".")[0] for key, tag in renamed.items()}

    def of_float_layers(self, paths: list[str]) -> list[str]:
        stand_ins = {
            key: weight.to("meta")
            for path in paths
            if not EXPERT_NAME.fullmatch(path)
            for key, weight in self.modules[path].named_parameters(path, recurse=False)
        }
        converted = [k.rpartition(".")[0] for k in revert_weight_conversion(self.model, stand_ins)]
        return [*converted, *self.of_layers(filter(EXPERT_NAME.fullmatch, paths)).values()]
