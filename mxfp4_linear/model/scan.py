"""The layers of a live model, and what keeps each from being swapped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from mxfp4_linear.format import FLOAT_DTYPES
from mxfp4_linear.model import expert_loop
from mxfp4_linear.model.linears import (
    is_hooked,
    is_linear,
    is_plain_linear,
    linear_shape,
    quantized_layers,
)
from mxfp4_linear.recipe.architectures import EXPERT_NAME
from mxfp4_linear.recipe.names import NamePatterns, child_name
from mxfp4_linear.recipe.recipe import Layers
from mxfp4_linear.recipe.selection import (
    ADAPTER,
    ALREADY_QUANTIZED,
    KEPT_IN_FLOAT32,
    OPTIONAL,
    OUTPUT_HEAD,
    READ_DIRECTLY,
    Reasons,
    default_reasons,
    is_head,
    read_directly,
)

TIED = "its weight is tied to another layer's"
_UNSAVABLE = "not a linear layer in checkpoints"
_HOOKED = "it has hooks, parametrizations or a patched forward, which a new layer would lose"
_OFFLOADED = "its weight is offloaded"
_UNKNOWN_EXPERTS = "its experts are stacked in a form that is not supported"
_ADAPTED_EXPERTS = "its stacked experts carry an adapter; quantize first, then load the adapter"
_FLOAT32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def scan(model: nn.Module) -> Layers:
    """A layer's reason is the one that `convert` gives it, or what keeps it from being swapped."""
    widths = {name: layer.in_features for name, layer in quantized_layers(model).items()}
    obstacles: dict[str, str | None] = dict.fromkeys(widths, ALREADY_QUANTIZED)
    roles, kept = _roles(model), NamePatterns(_float32_names(model), loose=True)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_linear(module) and name not in widths:
            widths[name], role = linear_shape(module)[1], roles.get(module)
            role = None if role == TIED and is_head(name) else role  # a head can be untied
            obstacles[name] = KEPT_IN_FLOAT32 if kept.matches(name) else role or _obstacle(module)
        elif expert_loop.can_unstack(module) and EXPERT_NAME.fullmatch(f"{name}.0.up_proj"):
            widths |= (stacked := dict(_expert_widths(name, module)))
            obstacles |= dict.fromkeys(stacked, roles.get(module) or _state_obstacle(module))
        elif expert_loop.is_stacked(module):
            is_adapted = name.endswith(".base_layer")
            widths[name], obstacles[name] = 0, _ADAPTED_EXPERTS if is_adapted else _UNKNOWN_EXPERTS
    reasons = {name: OUTPUT_HEAD for name in widths if is_head(name.removesuffix(".base_layer"))}
    owners = dict(_transformers_modules(model))
    for path, owner in owners.items():
        reasons |= _default_reasons(owner, f"{path}." if path else "", widths)
    # A layer that is left alone anyway needs no other reason, unless a pattern could opt it in.
    reasons |= {
        name: why
        for name, why in obstacles.items()
        if why and reasons.get(name, OUTPUT_HEAD) in OPTIONAL
    }
    return Layers(widths, reasons, is_served=bool(owners))


def layers_read_directly(model: nn.Module) -> set[nn.Module]:
    """Where a read is not known, `MXFP4Linear.weight` raises an error that names the layer."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = [modules[name] for name in read_directly(modules, _model_type(model))]
    found += [m.out_proj for m in modules.values() if isinstance(m, nn.MultiheadAttention)]
    return {getattr(module, "base_layer", module) for module in found}  # read through an adapter


def _transformers_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones. Only there do names such as `gate` tell what a layer is for."""
    if any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__):
        if not is_linear(module):
            yield path, module
        return
    for name, child in module.named_children():
        yield from _transformers_modules(child, child_name(path, name))


def _default_reasons(owner: nn.Module, prefix: str, names: Iterable[str]) -> Reasons:
    inside = {
        name.removeprefix(prefix).removesuffix(".base_layer"): name
        for name in names
        if name.startswith(prefix)
    }
    found = default_reasons(inside, _model_type(owner), hasattr(owner, "save_pretrained"))
    if hasattr(owner, "all_tied_weights_keys"):  # a whole model
        from mxfp4_linear.model.loader.rearranging import unsavable_layers

        tied = (key.removesuffix(".weight") for key in owner.all_tied_weights_keys)  # type: ignore[union-attr]
        found = {name: TIED for name in tied if name in inside} | found  # on the meta device too
        found = dict.fromkeys(inside.keys() & unsavable_layers(owner), _UNSAVABLE) | found
    return {inside[name]: reason for name, reason in found.items()}


def _model_type(model: nn.Module) -> str | None:
    configs: Iterator[Any] = (getattr(module, "config", None) for module in model.modules())
    texts = (config.get_text_config() for config in configs if hasattr(config, "get_text_config"))
    return getattr(next(texts, None), "model_type", None)


def _roles(model: nn.Module) -> dict[nn.Module, str]:
    """The reasons that lie in how the rest of the model uses a module."""
    roles = dict.fromkeys(layers_read_directly(model), READ_DIRECTLY)
    owners = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim > 1:
                owners[id(parameter)].add(module)
    for sharing in owners.values():
        if len(sharing) > 1:
            roles |= dict.fromkeys(sharing, TIED)
    return roles | dict.fromkeys(_adapter_modules(model), ADAPTER)


def _adapter_modules(model: nn.Module) -> Iterator[nn.Module]:
    """What PEFT added, which is to be trained. Its wrappers list those children themselves."""
    for module in model.modules():
        is_peft_model = type(module).__module__.startswith("peft.")
        names = (
            *getattr(type(module), "adapter_layer_names", ()),
            *["prompt_encoder"] * is_peft_model,
        )
        for name, child in module.named_children():
            if name in names:
                yield from child.modules()


def _float32_names(model: nn.Module) -> set[str]:
    """Transformers and diffusers list the modules that would overflow in 16 bits."""
    return {
        name
        for module in model.modules()
        for attribute in _FLOAT32_LISTS
        for name in getattr(module, attribute, None) or ()
    }


def _obstacle(module: nn.Module) -> str | None:
    if not is_plain_linear(module):
        return f"{type(module).__name__} has a forward of its own"
    if reason := _state_obstacle(module):
        return reason
    held = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if others := sorted(held - {"weight", "bias"}):
        return f"it also holds {others[0]}, which a new layer would lose"
    return None


def _state_obstacle(module: nn.Module) -> str | None:
    if is_hooked(module):
        return _HOOKED
    for name, parameter in (*module.named_parameters("", False), *module.named_buffers("", False)):
        if name not in ("weight", "bias", *expert_loop.STACKS):
            continue
        if parameter.layout is not torch.strided:
            return f"its {name} is sparse"
        if hasattr(module, "_hf_hook") and parameter.is_meta:
            return _OFFLOADED
        if type(parameter.data) is not torch.Tensor:  # sharded, or quantized by another tool
            return f"its {name} is a {type(parameter.data).__name__}"
        if parameter.dtype not in FLOAT_DTYPES:
            return f"its {name} is {parameter.dtype}"
    return None


def _expert_widths(name: str, stacked: nn.Module) -> Iterator[tuple[str, int]]:
    stacks = expert_loop.projection_weights(stacked)
    for index in range(len(stacks["down_proj"])):
        for projection, stack in stacks.items():
            yield child_name(name, f"{index}.{projection}"), stack.shape[2]
