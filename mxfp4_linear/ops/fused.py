"""A linear layer with a norm before it, or a gate and an activation after it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels import reference
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.kernels.problem import Fused
from mxfp4_linear.operation import Operation
from mxfp4_linear.ops import calls
from mxfp4_linear.ops.dense import linear
from mxfp4_linear.weights.packed import PackedWeight


def fused_linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    operation: Operation,
    *,
    gate: PackedWeight | None = None,
    gate_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    epsilon: float = 0.0,
    residual: Tensor | None = None,
    name: str = "MXFP4Linear",
) -> tuple[Tensor, Tensor | None]:
    """Return the result, and `x + residual` if there is a residual. No input is written to.

    The tensors that are given decide `operation.norm` and `operation.residual`. Under a gated
    activation with no `gate`, the weight and the bias hold the gate's rows and then up's.
    A call that needs a derivative runs unfused.
    """
    if torch._C._is_any_autocast_enabled():
        x = calls.autocast(x)
        norm_weight = None if norm_weight is None else calls.autocast(norm_weight)
        residual = None if residual is None else calls.autocast(residual)
    fused = Fused(gate, gate_bias, norm_weight, epsilon, residual)
    check_fused(x, weight, bias, operation, fused, name)
    if weight.input_scale is not None or operation.static_scale:
        weight, operation = calls.with_static_scale(weight, operation)
    if calls.is_transformed() or calls.needs_gradient(x, bias, gate_bias, norm_weight, residual):
        return unfused_linear(x, weight, bias, operation, fused, name)

    is_matrix, tokens = x.ndim == 2, x
    if not is_matrix:
        tokens = x.reshape(-1, weight.k)
        residual = None if residual is None else residual.reshape(-1, weight.k)
        fused = Fused(gate, gate_bias, norm_weight, epsilon, residual)
    if calls.is_watched(x):
        y, total = _fused_op(
            *(tokens, weight.tensors, bias, gate.tensors if gate else [], gate_bias),
            *(norm_weight, residual, epsilon, weight.n, weight.k),
            max(weight.spread, gate.spread if gate else 0),
            *calls.spelled_out(operation),
            operation.gated,
        )
    else:
        y, total = _run(tokens, weight, bias, operation, fused)
    if is_matrix:
        return y, None if residual is None else total
    return y.view(*x.shape[:-1], y.shape[1]), None if residual is None else total.view(x.shape)


def unfused_linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    operation: Operation,
    fused: Fused,
    name: str = "MXFP4Linear",
) -> tuple[Tensor, Tensor | None]:
    """The same in differentiable steps. Sums are rounded to `x`'s dtype before the activation."""
    total = None
    if fused.residual is not None:
        x = total = x + fused.residual
    if fused.norm_weight is not None:
        x = reference.normalize(x, fused.norm_weight, fused.epsilon)
    plain = Operation(*operation[:3])
    y, gate = linear(x, weight, bias, plain, name), None
    if operation.activation is None:
        return y, total
    if fused.gate:
        gate_weight = PackedWeight(*fused.gate[:6], weight.input_scale)
        gate = linear(x, gate_weight, fused.gate_bias, plain, name).float()
    elif operation.gated:
        gate, y = y.float().chunk(2, dim=-1)
    return reference.activate(operation.activation, gate, y.float()).to(x.dtype), total


def check_fused(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    operation: Operation,
    fused: Fused,
    name: str,
) -> None:
    shape, device = calls.check_input(x, weight, bias, name), x.device
    gate, gate_bias, norm_weight, _, residual, _ = fused
    if norm_weight is not None:
        calls.check_tensor(norm_weight, "the norm's weight", (weight.k,), device, name, [x.dtype])
    if residual is not None:
        calls.check_tensor(residual, "the residual", shape, device, name, [x.dtype])
    if norm_weight is None and (residual is not None or operation.norm):
        raise MXFP4Error(f"{name}: a norm, with or without a residual, needs the norm's weight")
    if (gate_bias is not None) != (gate is not None and bias is not None):
        raise MXFP4Error(f"{name}: gate and up must both have a bias, or neither")
    if gate is None:
        if operation.gated and weight.n % 2:
            raise MXFP4Error(f"{name}: its {weight.n} outputs cannot be halved into gate and up")
        return
    calls.check_input(x, gate, None, name)
    if not operation.gated or gate.n != weight.n:
        raise MXFP4Error(f"{name}: a gate needs a gated activation, and as many outputs as up")
    if bias is not None and gate_bias is not None:
        calls.check_tensor(gate_bias, "the gate's bias", bias.shape, device, name, [bias.dtype])


def _run(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, operation: Operation, fused: Fused
) -> tuple[Tensor, Any]:
    has_norm, has_residual = fused.norm_weight is not None, fused.residual is not None
    if operation[4:] != (has_norm, has_residual, False):
        operation = Operation(*operation[:4], has_norm, has_residual)
    if not execute.can_fuse(operation):
        return unfused_linear(x, weight, bias, operation, fused)
    if not (operation.activation or has_norm):
        return execute.run(x, weight, bias, operation), None
    return execute.run_fused(x, weight, bias, operation, fused)


@torch.library.custom_op("mxfp4_linear::fused_linear", mutates_args=())
def _fused_op(
    x: Tensor,
    weight: list[Tensor],
    bias: Tensor | None,
    gate: list[Tensor],
    gate_bias: Tensor | None,
    norm_weight: Tensor | None,
    residual: Tensor | None,
    epsilon: float,
    n: int,
    k: int,
    spread: int,
    scheme: str,
    rotate: bool,
    function: str | None,
    constants: list[float],
    gated: bool,
) -> tuple[Tensor, Tensor]:
    calls.refuse_forward_mode()
    up = PackedWeight.of(weight, n, k, spread)
    gate_weight = PackedWeight.of(gate, n, k, spread) if gate else None
    operation = calls.operation_of(
        scheme, rotate, function, constants, gated, static_scale=up.input_scale is not None
    )
    fused = Fused(gate_weight, gate_bias, norm_weight, epsilon, residual)
    y, total = _run(x, up, bias, operation, fused)
    return y, x.new_empty(0) if total is None else total


@_fused_op.register_fake
def _fused_shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, gate, _, _, residual, _, n, *_, gated = arguments
    y = x.new_empty((x.shape[0], n // 2 if gated and not gate else n))
    return y, x.new_empty(0 if residual is None else x.shape)


@register_flop_formula(torch.ops.mxfp4_linear.fused_linear)
def _flops(x_shape: torch.Size, *arguments: Any, out_shape: Any) -> int:
    gated = arguments[-1]
    return 2 * x_shape.numel() * out_shape[0][1] * (1 + gated)
