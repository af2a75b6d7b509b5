"""Turn a call into the launches of its plan's kernels."""

from typing import NamedTuple

import torch

from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.intmath import round_up
from mxfp4_linear.kernels.problem import UNFUSED, Fused, Problem
from mxfp4_linear.kernels.runtime import workspace
from mxfp4_linear.kernels.triton import grouped_plans, plans
from mxfp4_linear.kernels.triton.compiler import load_kernel
from mxfp4_linear.kernels.triton.grouped_plans import GroupedPlan
from mxfp4_linear.kernels.triton.plans import TritonPlan
from mxfp4_linear.kernels.triton.routing import SLOT_FIELDS
from mxfp4_linear.kernels.triton.steps import Step, quantize_step, slot_count, staged_row, steps_of
from mxfp4_linear.weights.layout import SCALE_TILE_ROWS
from mxfp4_linear.weights.packed import K_MULTIPLE, PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts

_Tensor = torch.Tensor | None


class Input(NamedTuple):
    """What a GEMM reads, as `staged.py` lists it."""

    values: torch.Tensor
    scales: _Tensor = None
    marks: _Tensor = None
    tops: _Tensor = None


class Loaded:
    """A step on a device. A kernel ignores the arguments that it was compiled without."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.workgroups, self.launch = step.workgroups, load_kernel(step.kernel, device)

    def __call__(self, tokens: int, stream: int, *arguments: _Tensor | float) -> None:
        self.launch(self.workgroups(tokens), stream, *arguments)


class Quantizer:
    """Launches the quantize kernel. `scale_rows` is the multiple that scales are padded to."""

    def __init__(self, problem: Problem, device: torch.device, scale_rows: int) -> None:
        self.launch = Loaded(quantize_step(problem), device)
        self.device, self.padded_k, self.scale_rows = device, plans.padded_k(problem), scale_rows

    def __call__(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        tokens = x.shape[0]
        scale_rows = round_up(tokens, self.scale_rows)
        staged = _fp4_buffers(x, tokens, scale_rows, self.padded_k)
        self.launch(scale_rows, workspace.current_stream(self.device), x, *staged, tokens)
        return staged


class Preparer:
    """Launches the kernel that stages whole rows."""

    def __init__(self, problem: Problem, operands: str, launch: Loaded) -> None:
        self.launch, self.is_fp4 = launch, operands == "fp4"
        self.dtype, self.length = staged_row(problem, operands)
        self.has_tops = problem.operation.scheme.scales_tokens

    def __call__(
        self,
        tokens: int,
        stream: int,
        x: torch.Tensor,
        input_scale: _Tensor,
        routed: tuple[_Tensor, _Tensor] = (None, None),
        fused: Fused = UNFUSED,
    ) -> Input:
        rows = self.launch.workgroups(tokens)
        if self.is_fp4:
            staged = Input(*_fp4_buffers(x, rows, round_up(rows, SCALE_TILE_ROWS), 2 * self.length))
        else:
            tops = x.new_empty(rows, dtype=torch.float32) if self.has_tops else None
            staged = Input(x.new_empty((rows, self.length), dtype=self.dtype), tops=tops)
        norm = fused.norm_weight, fused.residual, fused.new_residual, fused.epsilon
        self.launch(tokens, stream, x, *staged, input_scale, *routed, *norm)
        return staged


class Linear:
    """The `Launcher` of a dense layer."""

    def __init__(self, problem: Problem, plan: TritonPlan, device: torch.device) -> None:
        self.plan, self.device, self.n = plan, device, problem.n
        self.launches = _load(problem, plan, device)
        weights = 1 + problem.operation.gated
        self.partials_per_token = plan.splits * weights * round_up(problem.n, plan.block_n)
        if "quantize" in self.launches:
            self.quantize = Quantizer(problem, device, SCALE_TILE_ROWS)
        if "prepare" in self.launches:
            self.prepare = Preparer(problem, plan.operands, self.launches["prepare"])
        if plan.reduction == "last_arriver":
            workspace.reserve(device)

    def __call__(
        self, x: torch.Tensor, weight: PackedWeight, bias: _Tensor, fused: Fused = UNFUSED
    ) -> torch.Tensor:
        launches, device, splits = self.launches, self.device, self.plan.splits
        tokens, stream = x.shape[0], workspace.current_stream(device)
        y = x.new_empty((tokens, self.n))
        if "quantize" in launches:
            source = Input(*self.quantize(x))
        elif "prepare" in launches:
            source = self.prepare(tokens, stream, x, weight.input_scale, fused=fused)
        else:
            source = Input(x)
        partials = counters = None
        if splits > 1:
            partials = workspace.partials(device, tokens * self.partials_per_token)
        if self.plan.reduction == "last_arriver":
            counters = workspace.counters(device, launches["gemm"].workgroups(tokens) // splits)
        operands = _operands(source, weight, bias, fused.gate, fused.gate_bias, y)
        launches["gemm"](tokens, stream, *operands, partials, counters, tokens)
        if "reduce" in launches:
            launches["reduce"](tokens, stream, partials, bias, fused.gate_bias, y)
        return y


class Experts:
    """The `Launcher` of a block of experts."""

    def __init__(self, problem: Problem, plan: GroupedPlan, device: torch.device) -> None:
        assert problem.routing
        self.plan, self.device, self.routing = plan, device, problem.routing
        self.launches = _load(problem, plan, device)
        self.chunk = grouped_plans.chunk_tokens(problem)
        self.preparers = {
            role: Preparer(projection, plan.operands, self.launches[f"prepare {role}"])
            for role, projection in zip(
                ("up", "down"), grouped_plans.projections(problem), strict=True
            )
            if plan.staged
        }

    def __call__(
        self,
        x: torch.Tensor,
        weights: PackedExperts,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor:
        y = torch.empty_like(x)
        tensors = x, top_k_index, top_k_weights, y
        if x.shape[0] <= self.chunk:
            self._run(weights, *tensors)
        else:
            for chunk in zip(*(tensor.split(self.chunk) for tensor in tensors), strict=True):
                self._run(weights, *chunk)
        return y

    def _run(
        self,
        weights: PackedExperts,
        x: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        y: torch.Tensor,
    ) -> None:
        tokens, stream = x.shape[0], workspace.current_stream(self.device)
        pairs, routed = top_k_index.numel(), (top_k_index, top_k_weights)
        order = slots = None
        if self.plan.sorts:
            slot_words = slot_count(self.routing, self.plan, tokens) * SLOT_FIELDS.value
            order, slots = (x.new_empty(size, dtype=torch.int32) for size in (pairs, slot_words))
            self.launches["sort"](tokens, stream, top_k_index, order, slots, tokens)
        for role, weight, bias, gate, gate_bias in (
            ("up", weights.up, weights.up_bias, weights.gate, weights.gate_bias),
            ("down", weights.down, weights.down_bias, None, None),
        ):
            prepare = self.preparers.get(role)
            source = prepare(tokens, stream, x, weight.input_scale, routed) if prepare else Input(x)
            x = x.new_empty((pairs, weight.n))
            operands = _operands(source, weight, bias, gate, gate_bias, x)
            self.launches[role](tokens, stream, *operands, *routed, order, slots, tokens)
        self.launches["combine"](tokens, stream, x, *routed, y)


def _load(problem: Problem, plan: TritonPlan, device: torch.device) -> dict[str, Loaded]:
    return {role: Loaded(step, device) for role, step in steps_of(problem, plan).items()}


def _operands(
    source: Input,
    weight: PackedWeight,
    bias: _Tensor,
    gate: PackedWeight | None,
    gate_bias: _Tensor,
    y: torch.Tensor,
) -> tuple[_Tensor, ...]:
    """The first arguments of both GEMM kernels."""
    gates = gate[:3] if gate else (None, None, None)
    return source.values, *weight[:3], bias, *gates, gate_bias, y, *source[1:], weight.input_scale


def _fp4_buffers(
    like: torch.Tensor, rows: int, scale_rows: int, padded_k: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return (
        like.new_empty((rows, padded_k // 2), dtype=torch.uint8),
        like.new_empty((scale_rows, padded_k // BLOCK_SIZE), dtype=torch.uint8),
        like.new_empty((rows, padded_k // K_MULTIPLE), dtype=torch.uint8),
    )
