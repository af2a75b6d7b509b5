"""The `reference` backend: plain PyTorch on any device, a slice of the weight at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F

from mxfp4_linear.format import rotate_blocks, row_slices
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import UNFUSED, Fused, Launcher, Plan, Problem, Support
from mxfp4_linear.operation import SCHEMES, Activation, Operation
from mxfp4_linear.weights.packed import HEADROOM, N_MULTIPLE, PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts


@dataclass(frozen=True)
class ReferencePlan(Plan):
    backend: ClassVar[str] = "reference"
    kernel: ClassVar[str] = "reference"


SUPPORT = Support(SCHEMES.values(), Operation._fields, experts=True)
PLANS = (ReferencePlan,)


def plan(problem: Problem) -> Plan:
    return ReferencePlan()


def candidates(problem: Problem) -> list[Plan]:
    return [ReferencePlan()]


def accepts(problem: Problem, plan: Plan) -> bool:
    return True


def missing(architecture: Architecture) -> str | None:
    return None


def prepare(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    return partial(experts if problem.routing else linear, problem)


def linear(
    problem: Problem,
    x: torch.Tensor,
    weight: PackedWeight,
    bias: torch.Tensor | None,
    fused: Fused = UNFUSED,
) -> torch.Tensor:
    return _linear(x, weight, bias, problem.operation, fused)


def experts(
    problem: Problem,
    x: torch.Tensor,
    weights: PackedExperts,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    return mix_experts(problem.operation, x, weights, top_k_index, top_k_weights, _linear)


def mix_experts(
    operation: Operation,
    x: torch.Tensor,
    weights: PackedExperts,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    project: Callable[..., torch.Tensor],
) -> torch.Tensor:
    """Run one expert at a time by `project`. Unlike a kernel, it reads the routing on the host."""
    top_k, factors = top_k_index.shape[1], top_k_weights.float().reshape(-1, 1)
    chosen, order = top_k_index.flatten().sort(stable=True)
    experts, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))
    terms = [x[:0].float() * factors[:0]]  # with no expert at all, the gradients are still zeros
    for expert, pairs in zip(experts, order.split(counts), strict=True):
        rows, factor = x[pairs // top_k], factors[pairs]
        if not 0 <= expert < len(weights.up.codes):
            terms.append(torch.zeros_like(rows, dtype=torch.float32))
        elif operation.weighs_input:
            rows = (rows * factor).to(x.dtype)
            terms.append(_expert(operation, rows, weights, expert, project).float())
        else:
            terms.append(_expert(operation, rows, weights, expert, project) * factor)
    by_token = torch.cat(terms)[order.argsort()].view(*top_k_index.shape, x.shape[1])
    return sum(by_token.unbind(1), torch.zeros_like(x, dtype=torch.float32)).to(x.dtype)


def input_gradient(gradient: torch.Tensor, weight: PackedWeight, rotate: bool) -> torch.Tensor:
    """Return `gradient @ dequantize(W)`: the rounding of activations passes gradients through."""
    sums = gradient.new_zeros((len(gradient), weight.k), dtype=torch.float32)
    with _without_autocast(gradient.device):
        for rows, quarters in _weight_slices(weight):
            sums.addmm_(gradient[:, rows].float(), quarters)
    sums.mul_(HEADROOM)
    return (rotate_blocks(sums) if rotate else sums).to(gradient.dtype)


def effective_input(
    operation: Operation, x: torch.Tensor, input_scale: torch.Tensor | None = None
) -> torch.Tensor:
    """Return in float32 what the weights multiply."""
    return operation.scheme.round(rotate_blocks(x) if operation.rotate else x, x.dtype, input_scale)


def normalize(x: torch.Tensor, norm_weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    values = x.float()
    inverse = torch.rsqrt(values.square().mean(-1, keepdim=True) + epsilon)
    return (values * inverse * norm_weight).to(x.dtype)


def activate(activation: Activation, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
    function, _, limit, _, offset = activation
    if gate is None:
        return _FUNCTIONS[function](up, activation)
    if function == "situ":
        up = up if math.isinf(limit) else limit * torch.tanh(up / limit)
    else:
        up = up.clamp(-limit, limit)
        gate = gate if function == "silu_step" else gate.clamp(max=limit)
    return _FUNCTIONS[function](gate, activation) * (up + offset)


_FUNCTIONS: dict[str, Callable[[torch.Tensor, Activation], torch.Tensor]] = {
    "silu": lambda g, each: g * torch.sigmoid(each.alpha * g),
    "gelu": lambda g, _: F.gelu(g),
    "gelu_tanh": lambda g, _: F.gelu(g, approximate="tanh"),
    "relu2": lambda g, _: F.relu(g).square(),
    "silu_step": lambda g, each: F.silu(g).clamp(max=each.limit),
    "situ": lambda g, each: each.alpha * torch.tanh(g / each.alpha) * torch.sigmoid(g),
}


def _expert(
    operation: Operation,
    x: torch.Tensor,
    weights: PackedExperts,
    index: int,
    project: Callable[..., torch.Tensor],
) -> torch.Tensor:
    gate_bias, up_bias, down_bias = (None if bias is None else bias[index] for bias in weights[3:])
    gate = weights.gate.expert(index) if weights.gate else None
    inner = project(x, weights.up.expert(index), up_bias, operation, Fused(gate, gate_bias))
    plain = operation._replace(activation=None)
    return project(inner, weights.down.expert(index), down_bias, plain, UNFUSED)


def _linear(
    x: torch.Tensor,
    weight: PackedWeight,
    bias: torch.Tensor | None,
    operation: Operation,
    fused: Fused,
) -> torch.Tensor:
    y = x.new_empty((len(x), weight.n))
    with _without_autocast(x.device):
        if fused.residual is not None:
            x = torch.add(x, fused.residual, out=fused.new_residual)
        if fused.norm_weight is not None:
            x = normalize(x, fused.norm_weight, fused.epsilon)
        inputs = effective_input(operation, x, weight.input_scale)
        gates = _sums(inputs, fused.gate, fused.gate_bias) if fused.gate else None
        for rows, sums in _sums(inputs, weight, bias):
            if operation.activation:
                sums = activate(operation.activation, next(gates)[1] if gates else None, sums)
            y[:, rows] = sums
    return y


def _sums(
    inputs: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None
) -> Iterator[tuple[slice, torch.Tensor]]:
    for rows, quarters in _weight_slices(weight):
        sums = (inputs @ quarters.T).mul_(HEADROOM)
        yield rows, sums if bias is None else sums.add_(bias[rows])


def _weight_slices(weight: PackedWeight) -> Iterator[tuple[slice, torch.Tensor]]:
    # Decoding makes one float copy where quantizing makes several, so its slices can be larger.
    for rows in row_slices(weight.n, weight.k // 4, weight.codes.device, N_MULTIPLE):
        yield rows, weight.decode_quarters(rows)


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
