"""The float layers that an `MXFP4Linear` can stand in for, and putting one in their place."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from mxfp4_linear.checkpoints.reader import LayerTensors
from mxfp4_linear.format import rotate_blocks
from mxfp4_linear.nn.experts import MXFP4Experts
from mxfp4_linear.nn.fp8_linear import FP8Linear
from mxfp4_linear.nn.linear import MXFP4Linear
from mxfp4_linear.operation import FP8
from mxfp4_linear.recipe.names import child_name

QuantizedLinear = MXFP4Linear | FP8Linear

_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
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


def unrotated_weight(layer: QuantizedLinear) -> torch.Tensor:
    """The float32 weight that gives the layer's product without a rotation of the input."""
    return rotate_blocks(layer.dequantize()) if layer.rotate else layer.dequantize()


def linear_shape(module: nn.Module) -> tuple[int, int]:
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    n, k = linear_weight(module).shape
    return n, k


def has_own_forward(module: nn.Module) -> bool:
    """Whether this instance's is patched, other than by Accelerate around the real one."""
    if (forward := vars(module).get("forward")) is None:
        return False
    wrapped = getattr(vars(module).get("_old_forward"), "__func__", None)
    is_accelerates = getattr(forward, "func", forward).__module__ == "accelerate.hooks"
    return not (is_accelerates and wrapped is type(module).forward)


def is_hooked(module: nn.Module) -> bool:
    """Whether something is attached to this instance that `replace` would not carry over."""
    has_hooks = any(getattr(module, name) for name in _HOOKS)
    return has_hooks or has_own_forward(module) or parametrize.is_parametrized(module)


def layer_in_place_of(linear: nn.Module, name: str, tensors: LayerTensors) -> QuantizedLinear:
    """Return a layer of these tensors, with the dtype and mode of `linear`, and else its bias."""
    dtype = linear_weight(linear).dtype
    bias = getattr(linear, "bias", None) if tensors.bias is None else tensors.bias.to(dtype)
    if tensors.scheme == FP8.name:
        return FP8Linear(tensors.packed, tensors.scales, bias, dtype, name).train(linear.training)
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
    """By path, with each projection of each expert."""
    layers: dict[str, MXFP4Linear] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, MXFP4Linear):
            layers[path] = module
        elif isinstance(module, MXFP4Experts):
            layers |= {child_name(path, name): each for name, each in module.hidden_projections()}
    return layers


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    modules = model.named_modules(remove_duplicate=False)
    return {**mxfp4_layers(model), **{p: m for p, m in modules if isinstance(m, FP8Linear)}}
