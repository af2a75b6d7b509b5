"""Replaces float layers by MXFP4 ones: all of them, or after an error none."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from mxfp4_linear.checkpoints.float_layer import check_finite
from mxfp4_linear.checkpoints.reader import LayerTensors, round_to_nearest
from mxfp4_linear.checkpoints.smoothing_record import Factors
from mxfp4_linear.errors import naming
from mxfp4_linear.model import expert_loop
from mxfp4_linear.model.backup import Backup
from mxfp4_linear.model.fused_mlp import fuse_gated_mlps
from mxfp4_linear.model.grouping import group_experts
from mxfp4_linear.model.linears import QuantizedLinear, layer_in_place_of, linear_weight, replace
from mxfp4_linear.model.smoothed import attach_factors
from mxfp4_linear.nn.linear import MXFP4Linear
from mxfp4_linear.operation import Operation
from mxfp4_linear.recipe.architectures import EXPERT_NAME

Codes = tuple[torch.Tensor, torch.Tensor]


class FittedModel(NamedTuple):
    """What calibration found."""

    codes: dict[str, Codes]  # by layer; the others are rounded to nearest
    parameters: dict[str, torch.Tensor]  # new values of those that smoothing rescaled
    factors: Factors


def swap_layers(
    model: nn.Module, operations: Mapping[str, Operation], fitted: FittedModel | None = None
) -> None:
    fitted = fitted or FittedModel({}, {}, {})
    layers = _build_layers(model, operations, fitted.codes)
    backup = Backup(model)
    try:
        while layers:  # so that no expert's layer outlives its copy in the stacks
            path = next(iter(layers))
            backup.making_room(partial(_install, model, path, *layers.pop(path)))
        for name, values in fitted.parameters.items():
            owner, _, member = name.rpartition(".")
            old = model.get_parameter(name)
            new = nn.Parameter(values.to(old), old.requires_grad)
            backup.assign(model.get_submodule(owner)._parameters, member, new)
        _untie(model, backup)
        backup.making_room(partial(group_experts, model))
        if fitted.factors:
            attach_factors(model, fitted.factors)
        fuse_gated_mlps(model)
    except BaseException:
        backup.restore()
        raise


def _install(model: nn.Module, path: str, layer: QuantizedLinear, device: torch.device) -> None:
    unstack_around(model, path)
    if model.get_submodule(path) is not layer:  # its parent may stand at several names
        replace(model, path, layer.to(device))


def unstack_around(model: nn.Module, name: str) -> None:
    """Make the layer of this name exist, if it is so far a slice of stacked experts."""
    if expert := EXPERT_NAME.fullmatch(name):
        stacked = model.get_submodule(expert["experts"])
        if expert_loop.can_unstack(stacked):
            replace(model, expert["experts"], expert_loop.ExpertLoop(stacked))


def _build_layers(
    model: nn.Module, operations: Mapping[str, Operation], fitted: dict[str, Codes]
) -> dict[str, tuple[QuantizedLinear, torch.device]]:
    """Return each new layer and its device. They wait in the host's memory."""
    unstacked: dict[nn.Module, nn.Module] = {}  # out of the model, which must not change yet
    built: dict[nn.Module, tuple[QuantizedLinear, torch.device]] = {}
    layers = {}
    for path, operation in operations.items():
        expert = EXPERT_NAME.fullmatch(path)
        block = model.get_submodule(expert["experts"]) if expert else model
        if expert and expert_loop.can_unstack(block):
            unstacked[block] = unstacked.get(block) or expert_loop.ExpertLoop(block)
            linear = unstacked[block].get_submodule(f"{expert['index']}.{expert['projection']}")
        else:
            linear = model.get_submodule(path)
        if linear not in built:  # one module can stand at several names
            weight = linear_weight(linear).detach()
            with naming(f"{path}.weight"):
                codes = fitted.pop(path, None) or _rounded(weight, operation)
            packed, scales = (tensor.to(weight.device) for tensor in codes)
            tensors = LayerTensors(packed, scales, None, operation.scheme.name, operation.rotate)
            layer = layer_in_place_of(linear, path, tensors)
            built[linear] = layer if weight.is_meta else layer.cpu(), weight.device
        layers[path] = built[linear]
    return layers


def _untie(model: nn.Module, backup: Backup) -> None:
    """Keep Transformers from tying the embedding to a head that now has weights of its own."""
    copies: dict[int, Any] = {}  # another model may share the configs
    for owner in model.modules():
        tied = vars(owner).get("all_tied_weights_keys") or {}
        still_tied = {
            key: leader
            for key, leader in tied.items()
            if not isinstance(owner.get_submodule(key.rpartition(".")[0]), MXFP4Linear)
        }
        if len(still_tied) < len(tied):
            backup.assign(vars(owner), "all_tied_weights_keys", still_tied)
            config: Any = copy.deepcopy(owner.config, copies)
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    for owner in model.modules():
        if (config := copies.get(id(vars(owner).get("config")))) is not None:
            backup.assign(vars(owner), "config", config)


def _rounded(weight: torch.Tensor, operation: Operation) -> Codes:
    return round_to_nearest(check_finite(weight), operation)[:2]
