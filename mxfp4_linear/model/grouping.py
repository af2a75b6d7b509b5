"""Puts a loop of MXFP4 experts on the grouped kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_linear.model import expert_loop
from mxfp4_linear.model.activations import activation_of
from mxfp4_linear.model.linears import is_hooked, replace
from mxfp4_linear.nn.experts import MXFP4Experts
from mxfp4_linear.nn.linear import MXFP4Linear
from mxfp4_linear.nn.projections import announce_loop
from mxfp4_linear.recipe.architectures import stated_size
from mxfp4_linear.recipe.names import group_by_value, summarize
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts


def group_experts(model: nn.Module) -> None:
    """Put each block of separate MXFP4 experts on the grouped kernels, or say why it cannot be."""
    reasons = {}
    grouped: dict[int, nn.Module] = {}  # one block can stand at several names
    modules = model.named_modules(remove_duplicate=False)
    for path in [path for path, module in modules if isinstance(module, expert_loop.ExpertLoop)]:
        block = model.get_submodule(path)
        if not isinstance(block, expert_loop.ExpertLoop) or not _has_mxfp4_layer(block):
            continue
        result = grouped.get(id(block)) or _grouped(block, path)
        if isinstance(result, str):
            reasons[path] = result
        else:
            grouped[id(block)] = result
            replace(model, path, result)
    for reason, paths in group_by_value(reasons).items():
        announce_loop(f"{reason}, in {summarize(paths)}")


def _has_mxfp4_layer(block: nn.Module) -> bool:
    return any(isinstance(module, MXFP4Linear) for module in block.modules())


def _grouped(block: Any, path: str) -> MXFP4Experts | str:
    """Return the new block, or the reason why there is none."""
    columns = {name: [expert[name] for expert in block] for name in block[0]}
    layers = [layer for column in columns.values() for layer in column]
    if any(type(layer) is not MXFP4Linear for layer in layers):
        return "some projections are not plain MXFP4 layers"
    if any(map(is_hooked, (block, *block.gating.children(), *layers))):
        return "they have hooks"
    if len({_kind(layer) for layer in layers}) > 1:
        return "their projections differ in scheme, rotation, bias, input scale or device"
    stacks = {name: _stacked_weights(column) for name, column in columns.items()}
    gate, up = stacks.get("gate_proj"), stacks["up_proj"]
    if gate is not None and gate.input_scale is not None and up.input_scale is not None:
        if not torch.equal(gate.input_scale, up.input_scale):
            return "a gate's static input scale is not that of its up projection"
        gate = gate._replace(input_scale=None)
    gating, first = block.gating, layers[0]
    function = partial(expert_loop.apply_gate, gating)
    activation = activation_of(function, gate is not None, gating.modules())
    if activation is None:
        return f"the kernels lack the activation of {type(gating).__name__}"

    by_position = expert_loop.is_routed_by_position(gating)
    config = getattr(getattr(gating, "config", None), "__dict__", {})
    grouped = MXFP4Experts(
        *(len(block), up.k, up.n, False, "meta", first.dtype_marker.dtype),
        scheme=first.scheme,
        activation=activation,
        rotate=first.rotate,
        top_k=1 if by_position else stated_size(config, "chosen experts"),
        name=path,
    )
    biases = (_stacked_biases(columns.get(f"{kind}_proj", [])) for kind in ("gate", "up", "down"))
    grouped._hold_all(PackedExperts(gate, up, stacks["down_proj"], *biases))
    vars(grouped).update(gating=gating, is_routed_by_position=by_position)
    return grouped.train(block.training)


def _kind(layer: MXFP4Linear) -> tuple[object, ...]:
    marker = layer.dtype_marker
    has = layer.bias is not None, layer.input_scale is not None
    return layer.operation, marker.device, marker.dtype, *has


def _stacked_weights(layers: list[MXFP4Linear]) -> PackedWeight:
    weights = [layer.packed_weight for layer in layers]
    with torch.inference_mode(False):  # as any packed weight is made, so that reloads are noticed
        tensors = [torch.stack(each) for each in zip(*(w.tensors for w in weights), strict=True)]
    return PackedWeight.of(tensors, weights[0].n, weights[0].k, max(w.spread for w in weights))


def _stacked_biases(layers: list[MXFP4Linear]) -> Tensor | None:
    biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
    return torch.stack(biases) if biases else None
