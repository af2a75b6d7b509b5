"""The layers of a live model, and what keeps each from being swapped."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from mxfp4_linear.format import FLOAT_DTYPES
from mxfp4_linear.integrations import experts
from mxfp4_linear.integrations.linears import (
    is_hooked,
    is_linear,
    is_plain_linear,
    linear_shape,
    linear_weight,
)
from mxfp4_linear.integrations.weight_reads import layers_read_directly
from mxfp4_linear.layer import MXFP4Linear
from mxfp4_linear.weights.models.architectures import EXPERT_NAME
from mxfp4_linear.weights.models.names import NamePatterns, child_name
from mxfp4_linear.weights.models.selection import (
    READ_DIRECTLY,
    WEIGHT_IS_READ,
    skip_whole_groups,
    width_skip_reason,
)

ALREADY_QUANTIZED = "already quantized"
TIED = "its weight is tied to another layer's"
ADAPTER = "part of an adapter"
KEPT_IN_FLOAT32 = "the model keeps it in float32"
_HOOKED = "it has hooks, parametrizations or a patched forward, which a new layer would lose"
_OFFLOADED = "its weight is offloaded"
_UNKNOWN_EXPERTS = "its experts are stacked in a form that is not supported"
_ADAPTED_EXPERTS = "its stacked experts carry an adapter; quantize first, then load the adapter"
_FLOAT32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def survey(model: nn.Module) -> tuple[dict[str, int], dict[str, str]]:
    """Return each layer's K, and the reason for each one that cannot be swapped."""
    roles = _roles(model)
    kept = NamePatterns(_float32_names(model), loose=True)
    widths: dict[str, int] = {}
    obstacles: dict[str, str | None] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if is_linear(module):
            widths[name] = linear_shape(module)[1]
            if isinstance(module, MXFP4Linear):
                obstacles[name] = ALREADY_QUANTIZED
            elif WEIGHT_IS_READ.search(name):
                obstacles[name] = READ_DIRECTLY
            elif kept.matches(name):
                obstacles[name] = KEPT_IN_FLOAT32
            else:
                obstacles[name] = roles.get(module) or _obstacle(module)
        elif experts.can_unstack(module) and EXPERT_NAME.fullmatch(f"{name}.0.up_proj"):
            stacked = dict(_expert_widths(name, module))
            reason = roles.get(module) or _state_obstacle(module)
            misfits = {
                n: why for n, k in stacked.items() if (why := reason or width_skip_reason(k))
            }
            widths |= stacked
            obstacles |= skip_whole_groups(stacked, misfits)
        elif experts.is_stacked(module):
            is_adapted = name.endswith(".base_layer")
            widths[name], obstacles[name] = 0, _ADAPTED_EXPERTS if is_adapted else _UNKNOWN_EXPERTS
    return widths, {name: reason for name, reason in obstacles.items() if reason}


def _roles(model: nn.Module) -> dict[nn.Module, str]:
    """The reasons that lie in how the rest of the model uses a module."""
    roles = dict.fromkeys(layers_read_directly(model), READ_DIRECTLY)
    owners = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim > 1:
                owners[id(parameter)].add(module)
        if isinstance(module, nn.MultiheadAttention):
            roles[module.out_proj] = READ_DIRECTLY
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
    return width_skip_reason(linear_weight(module).shape[1])


def _state_obstacle(module: nn.Module) -> str | None:
    if is_hooked(module):
        return _HOOKED
    for name, parameter in (*module.named_parameters("", False), *module.named_buffers("", False)):
        if name not in ("weight", "bias", *experts.STACKS):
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
    stacks = experts.projection_weights(stacked)
    for index in range(len(stacks["down_proj"])):
        for projection, stack in stacks.items():
            yield child_name(name, f"{index}.{projection}"), stack.shape[2]
