"""Our own layers, steps and experts, as the calls that `bench` times."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import torch

from mxfp4_linear import ops
from mxfp4_linear.bench.shapes import AnyShape, ExpertShape, StepShape
from mxfp4_linear.bench.workloads import (
    EPSILON,
    Block,
    Call,
    Choices,
    Layer,
    Plain,
    attend,
    kept,
)
from mxfp4_linear.kernels.cuda.plans import CudaPlan
from mxfp4_linear.kernels.cuda.programs import compile_in_parallel, programs_for
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.kernels.dispatch.choose import backend_module
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem, Routing, token_bucket
from mxfp4_linear.operation import ACTIVATIONS, Operation
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts

_SILU = ACTIVATIONS["silu"]


def layers(operation: Operation, weight: Plain, tokens: int, copies: int) -> list[Layer]:
    call = partial(ops.linear, bias=None, operation=operation)
    return [partial(call, weight=each) for each in _copies(weight, copies)]


def without_overlap(
    operation: Operation, x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, copies: int
) -> list[Call]:
    """The same plan, but no call starts before the previous one has ended."""
    weight = _copies(Plain(packed, scales), copies)[0]
    problem = execute.problem_for(len(x), x.dtype, weight, None, operation)
    plan = _plan(problem, overlap=False)
    launch = backend_module(plan.backend).prepare(problem, plan, x.device)
    return launched_layer(launch, x, packed, scales, copies)


def launched_layer(
    launch: Launcher, x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, copies: int
) -> list[Call]:
    return [partial(launch, x, each, None) for each in _copies(Plain(packed, scales), copies)]


def launched_experts(
    launch: Launcher,
    x: torch.Tensor,
    gate_up: Plain,
    down: Plain,
    routings: list[Choices],
    copies: int,
) -> list[Call]:
    blocks = cycle(_copies_of_experts(gate_up, down, copies))
    return [partial(launch, x, next(blocks), *routing) for routing in routings]


def fused_step(
    operation: Operation,
    x: torch.Tensor,
    residual: torch.Tensor,
    norm_weight: torch.Tensor,
    block: Block,
    copies: int,
) -> list[Call]:
    normed, gated = _fused(operation)
    after_norm = partial(ops.fused_linear, norm_weight=norm_weight, epsilon=EPSILON)

    def bind(qkv: PackedWeight, out: PackedWeight, both: PackedWeight, down: PackedWeight) -> Call:
        gate, up = both.halves()

        def call() -> torch.Tensor:
            y, total = after_norm(x, qkv, None, normed, residual=residual)
            y = ops.linear(attend(y, x.shape[1]), out, None, operation)
            y, _ = after_norm(y, up, None, gated, gate=gate, residual=total)
            return ops.linear(y, down, None, operation)

        return call

    return list(map(bind, *(_copies(each, copies) for each in block)))


def experts(operation: Operation, *data: Any) -> list[Call]:
    """Unlike a peer's, this time includes any sorting of the tokens."""
    launch = partial(ops.experts, operation=operation._replace(activation=_SILU))
    return launched_experts(launch, *data)


def problems_of(
    shape: AnyShape, operation: Operation, architecture: Architecture, fuses: bool = True
) -> list[Problem]:
    problem = partial(Problem, architecture, tokens=token_bucket(shape.m))
    if isinstance(shape, ExpertShape):
        gated, routing = operation._replace(activation=_SILU), Routing(shape.experts, shape.top_k)
        return [problem(gated, n=shape.inner, k=shape.hidden, routing=routing)]
    problems = [problem(operation, n=n, k=k) for n, k in shape.layers]
    if isinstance(shape, StepShape) and fuses:
        normed, gated = _fused(operation)
        problems[0] = problem(normed, n=shape.qkv, k=shape.hidden)
        problems[2] = problem(gated, n=shape.inner, k=shape.hidden)
    return problems


def compilations(
    operation: Operation,
    shapes: list[AnyShape],
    device: torch.device,
    fuses: bool = True,
    overlap: bool = True,
) -> Iterator[Callable[[], object]]:
    """Only of CUDA's kernels, since NVRTC lets other threads run and Triton does not."""
    programs = {
        program.identity: program
        for shape in shapes
        for problem in problems_of(shape, operation, execute.architecture_of(device), fuses)
        if isinstance(plan := _plan(problem, overlap), CudaPlan)
        for program in programs_for(problem, plan)
    }
    return (partial(compile_in_parallel, [program]) for program in programs.values())


def _plan(problem: Problem, overlap: bool) -> Plan:
    plan = execute.plan_for(problem)
    if isinstance(plan, CudaPlan) and not overlap:
        return dataclasses.replace(plan, overlap=False, prefetch=0)
    return plan


def _fused(operation: Operation) -> tuple[Operation, Operation]:
    normed = operation._replace(norm=True, residual=True)
    return normed, normed._replace(activation=_SILU)


@kept
def _copies(weight: Plain, copies: int) -> list[PackedWeight]:
    first = PackedWeight.from_plain(*weight)
    return [first, *(copy.deepcopy(first) for _ in range(copies - 1))]


@kept
def _copies_of_experts(gate_up: Plain, down: Plain, copies: int) -> list[PackedExperts]:
    first = PackedExperts.from_plain(*gate_up, *down)
    return [first, *(copy.deepcopy(first) for _ in range(copies - 1))]
