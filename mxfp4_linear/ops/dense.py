"""A linear layer, and its derivatives. The rounding of activations passes them through."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from mxfp4_linear.kernels import reference
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.operation import W4A16, Operation, scheme_named
from mxfp4_linear.ops import calls
from mxfp4_linear.weights.packed import PackedWeight


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    operation: Operation,
    name: str = "MXFP4Linear",
) -> Tensor:
    """Compute `[..., K]` to `[..., N]`. `name` stands in error messages."""
    if _is_any_autocast_enabled():
        x = calls.autocast(x)
    shape = calls.check_input(x, weight, bias, name)
    if weight.input_scale is not None or operation.static_scale:
        weight, operation = calls.with_static_scale(weight, operation)
    is_matrix = len(shape) == 2
    tokens = x if is_matrix else x.reshape(-1, weight.k)
    if calls.is_watched(x) or (
        torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    ):
        settings = operation.scheme.name, operation.rotate, weight.input_scale
        y = _product(tokens, bias, *weight[:6], *settings)
    else:
        y = execute.run(tokens, weight, bias, operation)
    return y if is_matrix else y.view(*shape[:-1], weight.n)


@torch.library.custom_op("mxfp4_linear::linear", mutates_args=())
def _linear_op(
    x: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    row_ranges: Tensor,
    n: int,
    k: int,
    spread: int,
    scheme: str,
    rotate: bool,
    input_scale: Tensor | None = None,
) -> Tensor:
    calls.refuse_forward_mode()
    weight = PackedWeight(codes, scales, row_ranges, n, k, spread, input_scale)
    calls.check_op_tensors(x, weight)
    operation = Operation(scheme_named(scheme), rotate, input_scale is not None)
    return execute.run(x, weight, bias, operation)


@torch.library.custom_op("mxfp4_linear::input_gradient", mutates_args=())
def _input_gradient_op(
    gradient: Tensor,
    codes: Tensor,
    scales: Tensor,
    row_ranges: Tensor,
    n: int,
    k: int,
    spread: int,
    rotate: bool,
) -> Tensor:
    weight = PackedWeight(codes, scales, row_ranges, n, k, spread)
    return reference.input_gradient(gradient, weight, rotate)


@_linear_op.register_fake
def _linear_shape(x: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    return x.new_empty((x.shape[0], PackedWeight(*arguments[:6]).n))


@_input_gradient_op.register_fake
def _input_gradient_shape(gradient: Tensor, *arguments: Any) -> Tensor:
    return gradient.new_empty((gradient.shape[0], PackedWeight(*arguments[:6]).k))


@register_flop_formula([torch.ops.mxfp4_linear.linear, torch.ops.mxfp4_linear.input_gradient])
def _flops(x_shape: torch.Size, *arguments: Any, out_shape: torch.Size, **options: Any) -> int:
    return 2 * x_shape.numel() * out_shape[1]


def _product(*arguments: Any) -> Tensor:
    if not calls.is_transformed():
        return _linear_op(*arguments)
    if not torch.compiler.is_dynamo_compiling():
        return _Product.apply(*arguments)
    is_derived = forward_ad._current_level >= 0 or calls.needs_gradient(*arguments[:2])
    return (torch.compiler.disable(_Product.apply) if is_derived else _linear_op)(*arguments)


def _transposed_product(*arguments: Any) -> Tensor:
    return (_TransposedProduct.apply if calls.is_transformed() else _input_gradient_op)(*arguments)


class _Product(torch.autograd.Function):
    """The op `linear`. `torch.func` and forward mode need a function, which cannot be compiled."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return _linear_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _keep(ctx, inputs[2:8], rotate=inputs[9])
        ctx.bias_dtype = None if inputs[1] is None else inputs[1].dtype

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, needs_bias, *others = ctx.needs_input_grad
        return (
            _transposed_product(gradient, *_kept(ctx), ctx.rotate) if needs_x else None,
            gradient.sum(0, dtype=torch.float32).to(ctx.bias_dtype) if needs_bias else None,
            *(None for _ in others),
        )

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, bias_tangent: Tensor | None, *others: Any) -> Tensor:
        return _product(tangent, bias_tangent, *_kept(ctx), W4A16.name, ctx.rotate, None)


class _TransposedProduct(torch.autograd.Function):
    """The op `input_gradient`. Each of the two is the other's derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return _input_gradient_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _keep(ctx, inputs[1:7], rotate=inputs[7])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        others = (None for _ in ctx.needs_input_grad[1:])
        return _Product.jvp(ctx, gradient, None), *others

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: Any) -> Tensor:
        return _transposed_product(tangent, *_kept(ctx), ctx.rotate)


def _keep(ctx: Any, weight: tuple[Any, ...], rotate: bool) -> None:
    tensors = calls.kept_for_backward(weight[:3])
    ctx.save_for_backward(*tensors)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*tensors)
    ctx.sizes, ctx.rotate = weight[3:], rotate


def _kept(ctx: Any) -> tuple[Any, ...]:
    return *ctx.saved_tensors, *ctx.sizes


def _batched(
    op: Any, info: Any, dims: tuple[int | None, ...], x: Tensor, *others: Any
) -> tuple[Tensor, int]:
    """Under `vmap`, a batch of inputs is more tokens. A batch of layers is a loop."""
    if all(dim is None for dim in dims[1:]):
        x = x.movedim(dims[0] or 0, 0)
        return op(x.flatten(0, 1), *others).unflatten(0, x.shape[:2]), 0
    pairs = list(zip((x, *others), dims, strict=True))
    results = [
        op(*(each if dim is None else each.select(dim, index).contiguous() for each, dim in pairs))
        for index in range(info.batch_size)
    ]
    return torch.stack(results), 0


for _op, _function in ((_linear_op, _Product), (_input_gradient_op, _TransposedProduct)):
    _op.register_autograd(_function.backward, setup_context=_function.setup_context)
    _op.register_vmap(partial(_batched, _op))
