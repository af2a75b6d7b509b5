"""Gives a model its float modules back, with rotation and smoothing undone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from mxfp4_linear.checkpoints.smoothing_record import unsmoothed
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.model import expert_loop
from mxfp4_linear.model.backup import Backup
from mxfp4_linear.model.fused_mlp import FusedMLP
from mxfp4_linear.model.linears import QuantizedLinear, is_hooked, replace, unrotated_weight
from mxfp4_linear.model.smoothed import ATTRIBUTE, smoothed_modules
from mxfp4_linear.nn.experts import MXFP4Experts
from mxfp4_linear.recipe.architectures import is_conv1d_weight

_BLOCKS = MXFP4Experts, expert_loop.ExpertLoop


@torch.no_grad()
def restore_float_layers(model: nn.Module, config: Mapping[str, Any]) -> None:
    """All of them, or after an error none. `config` is that of its language model."""
    _check(model)
    backup = Backup(model)
    restored: dict[nn.Module, nn.Module] = {}  # one module can stand at several names
    try:
        for path in _paths(model, _BLOCKS):
            block = model.get_submodule(path)
            restored[block] = restored.get(block) or expert_loop.restacked(block, _float_weight)
            replace(model, path, restored[block])
        for path in _paths(model, QuantizedLinear):
            if isinstance(layer := model.get_submodule(path), QuantizedLinear):
                is_conv1d = is_conv1d_weight(path.removesuffix(".base_layer"), config)
                restored[layer] = restored.get(layer) or _float_layer(layer, is_conv1d)
                replace(model, path, restored[layer])
        for path in _paths(model, FusedMLP):
            if isinstance(mlp := model.get_submodule(path), FusedMLP):
                replace(model, path, mlp.unfused())
        norms = smoothed_modules(model).values()
        for norm in norms:
            for name in vars(norm)[ATTRIBUTE].keys() & norm._parameters.keys():
                backup.assign(norm._parameters, name, _source_vector(norm, name))
    except BaseException:
        backup.restore()
        raise
    for norm in norms:
        del vars(norm)[ATTRIBUTE]


def _check(model: nn.Module) -> None:
    smoothed = smoothed_modules(model).values()
    if smoothed and not all(vars(module)[ATTRIBUTE] for module in smoothed):
        raise MXFP4Error("the factors of the model's smoothing are missing, so it cannot be undone")
    for path, module in model.named_modules():
        has_adapter = hasattr(module, "base_layer") and (smoothed or ".experts." in path)
        is_ours = isinstance(module, (QuantizedLinear, *_BLOCKS))
        if has_adapter or (is_ours and is_hooked(module)):
            raise MXFP4Error(f"{path} has an adapter or a hook; dequantize first, and add it then")
        if isinstance(module, MXFP4Experts) and module.gating is None:
            raise MXFP4Error(f"{path} was put there by hand; save and load the model first")


def _paths(model: nn.Module, kinds: Any) -> list[str]:
    return [p for p, m in model.named_modules(remove_duplicate=False) if isinstance(m, kinds)]


def _float_weight(layer: Any) -> torch.Tensor:
    if not isinstance(layer, QuantizedLinear):
        return layer.weight
    factors = vars(layer).get(ATTRIBUTE, {})
    weight = unsmoothed(unrotated_weight(layer), slice(None), layer.out_features, factors)
    return weight.to(layer.weight.dtype)


def _float_layer(layer: QuantizedLinear, is_conv1d: bool) -> nn.Module:
    n, k, weight = layer.out_features, layer.in_features, _float_weight(layer)
    with torch.device("meta"):
        linear: nn.Module = nn.Linear(k, n, bias=False)
        if is_conv1d:
            from transformers.pytorch_utils import Conv1D  # diffusers' users may lack it

            linear = Conv1D(n, k)
    linear.weight = nn.Parameter(weight.T.contiguous() if is_conv1d else weight)
    if layer.bias is not None:
        linear.bias = _source_vector(layer, "bias")
    return linear.train(layer.training)


def _source_vector(module: nn.Module, name: str) -> nn.Parameter:
    held = getattr(module, name)
    return nn.Parameter(vars(module).get(ATTRIBUTE, {}).get(name, held).to(held, copy=True))
