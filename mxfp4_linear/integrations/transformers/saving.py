"""A live model's state as a Quark or compressed-tensors checkpoint, for `save_pretrained`."""

from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.integrations import experts
from mxfp4_linear.layer import MXFP4Linear
from mxfp4_linear.weights.dialects import OutputFormat
from mxfp4_linear.weights.names import EXPERT_NAME
from mxfp4_linear.weights.selection import IGNORED, TOWER, default_skip_reason


def export(model: Any, dialect: str | None) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return the state dict and the `quantization_config` of the model as it is now."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {path: layer for path, layer in modules.items() if isinstance(layer, MXFP4Linear)}
    schemes = {layer.scheme for layer in layers.values()}
    if len(schemes) != 1:
        raise MXFP4Error(
            f"a checkpoint is saved with one scheme, and the model's layers have {len(schemes)}"
        )
    rotate = any(layer.rotate for layer in layers.values())
    output = OutputFormat.choose(None if rotate else dialect, schemes.pop(), rotate)

    state = model.state_dict()
    for path, layer in layers.items():
        packed, scales = state.pop(f"{path}.weight"), state.pop(f"{path}.weight_scale")
        state |= output.tensors(path, packed, scales)
        if layer.rotate:
            state |= output.rotation_tensors(path)
    if _numbers_projections(model):
        state = {_numbered(key): tensor for key, tensor in state.items()}

    floats = [path for path, module in modules.items() if _is_float_layer(module)]
    towers_are_float = all(default_skip_reason(path, 0) != TOWER for path in layers)
    skipped = {
        name: TOWER if towers_are_float and default_skip_reason(name, 0) == TOWER else IGNORED
        for name in _with_checkpoint_names(model, floats)
    }
    unrotated = [path for path, layer in layers.items() if rotate and not layer.rotate]
    return state, output.config(skipped, _with_checkpoint_names(model, unrotated))


def _is_float_layer(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    is_matrix = weight is not None and weight.ndim == 2 and not isinstance(module, nn.Embedding)
    return is_matrix or experts.is_stacked(module)


def _with_checkpoint_names(model: Any, paths: list[str]) -> list[str]:
    """Add the names that these layers have on disk, which are the ones that engines go by."""
    stand_ins = {}
    is_numbered = _numbers_projections(model)
    for path in paths:
        module = model.get_submodule(path)
        if isinstance(module, MXFP4Linear) or EXPERT_NAME.fullmatch(path):
            key = f"{path}.stand_in"  # a name that is renamed, but never cut or merged
            stand_ins[_numbered(key) if is_numbered else key] = torch.empty(0)
        else:
            weights = module.named_parameters(path, recurse=False)
            stand_ins |= {key: weight.to("meta") for key, weight in weights}
    on_disk = [key.rpartition(".")[0] for key in revert_weight_conversion(model, stand_ins)]
    return list(dict.fromkeys([*on_disk, *paths]))


def _numbers_projections(model: Any) -> bool:
    conversions = get_model_conversion_mapping(model)
    return any(".w1." in pattern for c in conversions for pattern in c.source_patterns)


def _numbered(key: str) -> str:
    layer, _, member = key.rpartition(".")
    if expert := EXPERT_NAME.fullmatch(layer):
        for number, projection in experts.NUMBERED_PROJECTIONS.items():
            if projection == expert["projection"]:
                return f"{expert['experts']}.{expert['index']}.{number}.{member}"
    return key
