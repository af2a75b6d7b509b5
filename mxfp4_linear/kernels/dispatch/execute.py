"""Run a call: find its plan, prepare the kernel once, and launch it."""

import ctypes
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from mxfp4_linear.kernels.dispatch import planning
from mxfp4_linear.kernels.dispatch.planning import BACKEND_VARIABLE
from mxfp4_linear.kernels.dispatch.planning import plan_for as plan_for
from mxfp4_linear.kernels.hardware import architecture_of
from mxfp4_linear.kernels.problem import (
    Fused,
    Launcher,
    Problem,
    Routing,
    token_bucket,
)
from mxfp4_linear.operation import Operation
from mxfp4_linear.weights.packed import PackedWeight, ScaleSpread
from mxfp4_linear.weights.packed_experts import PackedExperts

# Every call looks the variable up, and `os.environ` takes a microsecond to find that it is unset.
_getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
_BACKEND_BYTES = BACKEND_VARIABLE.encode()

_launchers: dict[tuple[object, ...], Launcher] = {}
prepared_problems: set[Problem] = set()  # those that have a launcher


def run(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, operation: Operation
) -> torch.Tensor:
    """Compute the layer for a checked `[M, K]` input. Every eager call takes this path."""
    tokens = x.shape[0]
    if tokens == 0 or weight.n == 0:
        return x.new_empty((tokens, weight.n))
    launch = launcher_for(tokens, x.dtype, weight, bias, operation)
    return _here(launch, x)(_aligned(x), weight, None if bias is None else _flat(bias))


def run_fused(
    x: torch.Tensor,
    weight: PackedWeight,
    bias: torch.Tensor | None,
    operation: Operation,
    fused: Fused,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The same with a gate or a norm. It returns the new residual too.

    Under a gated activation with no gate, the weight and the bias hold its rows and then up's.
    """
    gate, gate_bias, norm_weight, epsilon, residual, _ = fused
    shape, up, has_halves = x.shape, weight, gate is None and operation.gated
    if has_halves:
        up = PackedWeight(*weight[:3], weight.half_rows, *weight[4:])
    elif gate is not None and gate.spread > weight.spread:
        up = weight = weight._replace(spread=gate.spread)
    if shape[0] == 0 or up.n == 0:
        return x.new_empty((shape[0], up.n)), None if residual is None else x + residual
    launch = launcher_for(shape[0], x.dtype, up, bias, operation)
    if has_halves and not getattr(launch, "takes_both_halves", False):
        gate, weight = weight.halves()
        gate_bias, bias = (None, None) if bias is None else bias.chunk(2)
    x = _aligned(x)
    total = None if residual is None else torch.empty_like(x)
    fused = Fused(
        gate,
        None if gate_bias is None else _flat(gate_bias),
        None if norm_weight is None else _aligned(norm_weight),
        epsilon,
        None if residual is None else _aligned(residual),
        total,
    )
    return _here(launch, x)(x, weight, None if bias is None else _flat(bias), fused), total


def run_experts(
    x: torch.Tensor,
    weights: PackedExperts,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    operation: Operation,
) -> torch.Tensor:
    """The same for a block of experts."""
    tokens, top_k = top_k_index.shape
    if tokens == 0 or top_k == 0:
        return x.new_zeros(x.shape)
    routing = Routing(weights.up.codes.shape[0], top_k, top_k_index.dtype, top_k_weights.dtype)
    launch = launcher_for(tokens, x.dtype, weights.leader, weights.up_bias, operation, routing)
    return _here(launch, x)(_aligned(x), weights, _flat(top_k_index), _flat(top_k_weights))


def launcher_for(
    tokens: int,
    dtype: torch.dtype,
    weight: PackedWeight,
    bias: torch.Tensor | None,
    operation: Operation,
    routing: Routing | None = None,
) -> Launcher:
    """Return the launcher of a call, compiling it the first time."""
    device = weight.codes.device
    # A plain tuple, because building and hashing a Problem on every call would cost microseconds.
    key = (
        device,
        token_bucket(tokens),
        dtype,
        weight.n,
        weight.k,
        weight.spread,
        None if bias is None else bias.dtype,
        operation,
        routing,
        _getenv(_BACKEND_BYTES),
    )
    launcher = _launchers.get(key)
    if launcher is None:
        problem = problem_for(tokens, dtype, weight, bias, operation, routing)
        with current(device):
            launcher = _launchers[key] = planning.prepare(problem, device)
        prepared_problems.add(problem)
    return launcher


def problem_for(
    tokens: int,
    dtype: torch.dtype,
    weight: PackedWeight,
    bias: torch.Tensor | None,
    operation: Operation,
    routing: Routing | None = None,
) -> Problem:
    return Problem(
        architecture=architecture_of(weight.codes.device),
        operation=operation.with_scale(weight.input_scale),
        tokens=token_bucket(tokens),
        n=weight.n,
        k=weight.k,
        dtype=dtype,
        bias_dtype=None if bias is None else bias.dtype,
        spread=ScaleSpread(weight.spread),
        routing=routing,
    )


def can_fuse(operation: Operation) -> bool:
    return not _getenv(_BACKEND_BYTES) or planning.forced_backend_fuses(operation)


def forget_launchers() -> None:
    """Make the next call of each shape dispatch again, and read the tuning file again."""
    _launchers.clear()
    prepared_problems.clear()
    planning.forget_tuning()


def _here(launch: Launcher, x: torch.Tensor) -> Launcher:
    """Make the input's device current during the launch, if it is not."""
    if not x.is_cuda or x.get_device() == torch._C._cuda_getDevice():
        return launch

    def on_its_device(*operands: Any) -> torch.Tensor:
        with torch.cuda.device(x.device):
            return launch(*operands)

    return on_its_device


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels read memory, so they see neither strides nor a view's pending negation."""
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def current(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
