"""What the functions share: checks of their arguments, and who is watching a call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import FLOAT_DTYPES
from mxfp4_linear.operation import Activation, Operation, scheme_named
from mxfp4_linear.weights.packed import PackedWeight, buffer_shapes

_buffer_shapes = functools.cache(buffer_shapes)


def is_watched(x: Tensor) -> bool:
    """Whether a tracer or a transform must see an op. Others skip it, as it costs the host more."""
    return (
        is_dynamo_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or _len_torch_dispatch_stack() > 0
        or _get_tracing_state() is not None
        or _are_functorch_transforms_active()  # `is_transformed`, without the cost of a call
        or forward_ad._current_level >= 0
    )


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work. A custom op serves neither."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def refuse_forward_mode() -> None:
    """Torch would give zeros for the tangent of an op that a traced graph calls directly."""
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise MXFP4Error(
            "forward-mode derivatives do not pass through a compiled or exported MXFP4 layer; "
            "call the module itself"
        )


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in tensors
    )


def kept_for_backward(weights: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Torch notices a reload by a version counter. Inference tensors have none, so get copied."""
    return [each.clone() if each is not None and each.is_inference() else each for each in weights]


def autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    if x.dtype in FLOAT_DTYPES and kind != "meta" and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def check_input(x: Tensor, weight: PackedWeight, bias: Tensor | None, name: str) -> torch.Size:
    """Return the input's shape. Each look at a tensor costs the host, so there is one of each."""
    if x.is_nested or x.layout is not torch.strided:
        layout, remedy = ("nested", "pad it") if x.is_nested else (x.layout, "call .to_dense()")
        raise MXFP4Error(f"{name}: the input's layout is {layout}, which no kernel reads; {remedy}")
    shape, device = x.shape, weight.codes.device
    if not shape or shape[-1] != weight.k:
        raise MXFP4Error(
            f"{name}: the input has shape {list(shape)}, "
            f"but its last dimension must be in_features = {weight.k}"
        )
    if x.dtype not in FLOAT_DTYPES:
        raise MXFP4Error(
            f"{name}: the input has dtype {x.dtype}; cast it to bfloat16, float16 or float32"
        )
    if x.device != device:
        remedy = "load its weights first" if weight.codes.is_meta else "move one with .to()"
        raise MXFP4Error(
            f"{name}: the input is on device {x.device} and the layer on {device}; {remedy}"
        )
    if bias is not None:
        check_tensor(bias, "the bias", (weight.n,), device, name)
    return shape


def check_tensor(
    tensor: Tensor,
    role: str,
    shape: Sequence[int],
    device: torch.device,
    name: str,
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES,
) -> None:
    if tensor.dtype not in dtypes or tensor.shape != shape or tensor.device != device:
        allowed = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise MXFP4Error(
            f"{name}: {role} is {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}; "
            f"it must be {allowed} of shape {list(shape)} on {device}"
        )


def check_op_tensors(x: Tensor, weight: PackedWeight) -> None:
    """An op takes a weight in parts, which need not belong together."""
    codes, scales, row_ranges, n, k, _, _ = weight
    shapes, shape = (codes.shape, scales.shape, row_ranges.shape), x.shape
    if shapes != _buffer_shapes(n, k) or len(shape) != 2 or shape[1] != k:
        raise MXFP4Error(f"the op's tensors do not fit N = {n}, K = {k}; call it by MXFP4Linear")


def with_static_scale(weight: PackedWeight, operation: Operation) -> tuple[PackedWeight, Operation]:
    """Make the two agree on whether there is a static input scale."""
    operation = operation.with_scale(weight.input_scale)
    return weight if operation.static_scale else PackedWeight(*weight[:6]), operation


def spelled_out(operation: Operation) -> tuple[str, bool, str | None, list[float]]:
    """Return, in types that an op can take, what its tensors do not tell about an operation."""
    activation = operation.activation
    if activation is None:
        return operation.scheme.name, operation.rotate, None, []
    return operation.scheme.name, operation.rotate, activation.function, list(activation[2:])


def operation_of(
    scheme: str,
    rotate: bool,
    function: str | None,
    constants: Sequence[float],
    gated: bool,
    **features: Any,
) -> Operation:
    """Undo `spelled_out`."""
    activation = Activation(function, gated, *constants) if function else None
    return Operation(scheme_named(scheme), rotate, activation=activation, **features)
