"""The float layers that an `MXFP4Linear` can stand in for, and putting one in their place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.experts import MXFP4Experts
from mxfp4_linear.layer import MXFP4Linear
from mxfp4_linear.weights.checkpoints.stored import LayerTensors

_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
_ADAPTER_WRAPPINGS = frozenset(("base_layer", "original_module"))
_PLAIN_SUBCLASSES = ("FalconLinear",)  # their own forward is nn.Linear's, spelled differently


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module's class computes a matrix product and a bias, and nothing else."""
    kind = type(module)
    return is_conv1d(module) or (
        isinstance(module, nn.Linear)
        and (kind.forward is nn.Linear.forward or kind.__name__ in _PLAIN_SUBCLASSES)
    )


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[K, N]`."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def linear_weight(module: nn.Module) -> torch.Tensor:
    """Return the weight as `[N, K]`."""
    weight: torch.Tensor = module.weight  # type: ignore[assignment]
    return weight.T if is_conv1d(module) else weight


def linear_shape(module: nn.Module) -> tuple[int, int]:
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    n, k = linear_weight(module).shape
    return n, k


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call runs more than the class's `forward`."""
    return "forward" in module.__dict__ or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_hooked(module: nn.Module) -> bool:
    """Whether something is attached to this instance that `replace` would not carry over."""
    forward = module.__dict__.get("forward")
    if forward is not None and hasattr(module, "_hf_hook"):  # Accelerate's, around the real one
        own = getattr(module.__dict__.get("_old_forward"), "__func__", None)
        is_accelerates = getattr(forward, "func", forward).__module__ == "accelerate.hooks"
        forward = None if is_accelerates and own is type(module).forward else forward
    has_hooks = any(getattr(module, name) for name in _HOOKS)
    return forward is not None or has_hooks or parametrize.is_parametrized(module)


def layer_in_place_of(linear: nn.Module, name: str, tensors: LayerTensors) -> MXFP4Linear:
    """Return a layer of these tensors, with the dtype and mode of `linear`, and else its bias."""
    dtype = linear_weight(linear).dtype
    bias = getattr(linear, "bias", None) if tensors.bias is None else tensors.bias.to(dtype)
    layer = MXFP4Linear.from_packed(
        tensors.packed,
        tensors.scales,
        bias,
        str(tensors.scheme),
        rotate=tensors.rotate,
        input_scale=tensors.input_scale,
        dtype=dtype,
        name=name,
    )
    return layer.train(linear.training)


def replace(model: nn.Module, path: str, new: nn.Module) -> None:
    """Put `new` at `path`, with the hook by which Accelerate brings inputs to its device."""
    if (hook := getattr(model.get_submodule(path), "_hf_hook", None)) is not None:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
    model.set_submodule(path, new)


def mxfp4_layers(model: nn.Module) -> dict[str, MXFP4Linear]:
    modules = model.named_modules(remove_duplicate=False)
    return {path: module for path, module in modules if isinstance(module, MXFP4Linear)}


def layers_to_save(model: nn.Module) -> dict[str, MXFP4Linear]:
    """Refuse a model whose weights would be saved under names that no loader knows."""
    layers = mxfp4_layers(model)
    for path, module in model.named_modules():
        if type(module) is MXFP4Experts:
            raise MXFP4Error(
                f"cannot save {path}, an MXFP4Experts that was put there by hand; let "
                "quantize_model swap the float experts, or save the model's state_dict()"
            )
    for path in layers:
        if not _ADAPTER_WRAPPINGS.isdisjoint(path.split(".")):
            raise MXFP4Error(
                f"cannot save {path}, which is wrapped in an adapter that cannot be merged "
                "into MXFP4 weights; save the adapter alone, and the model after unload()"
            )
    return layers


def count_packed_too(
    count: Callable[..., int], model: nn.Module, only_trainable: bool = False, *args: Any, **kw: Any
) -> int:
    """`num_parameters`, with the weights that are packed and so are not among `parameters()`."""
    layers = set() if only_trainable else set(mxfp4_layers(model).values())
    packed = sum(layer.out_features * layer.in_features for layer in layers)
    # Grouped experts keep their biases in buffers.
    packed += sum(layer.out_features for layer in layers if type(layer.bias) is torch.Tensor)
    return count(model, only_trainable, *args, **kw) + packed
