"""Turn a plan into the kernels that a call launches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.kernels.triton import epilogue, gemm, grouped, plans, routing, specs, staging
from mxfp4_linear.kernels.triton.compiler import Kernel, pointers
from mxfp4_linear.kernels.triton.grouped_plans import GroupedPlan, projections
from mxfp4_linear.kernels.triton.plans import TritonPlan
from mxfp4_linear.weights.layout import SCALE_TILE_ROWS
from mxfp4_linear.weights.packed import K_MULTIPLE, buffer_shapes

_ROW_PIECE = 1024  # the outputs of a workgroup that reduces splits or combines experts
_MAX_CHUNK = 8192
_COLUMNS_PER_WARP = 1024
_SORT_STEP = 1024
# By generation. From gfx10 on, stores have a counter of their own.
_STORE_WAITS = {
    "gfx9": "s_waitcnt vmcnt(0)",
    "gfx10": "s_waitcnt_vscnt null, 0",
    "gfx11": "s_waitcnt_vscnt null, 0",
    "gfx12": "s_wait_storecnt 0",
}


class Step(NamedTuple):
    """A kernel, and its number of workgroups for a token count."""

    kernel: Kernel
    workgroups: Callable[[int], int]


def steps_of(problem: Problem, plan: TritonPlan) -> dict[str, Step]:
    """Return a call's kernels by role, in the order of their launches."""
    if problem.routing:
        assert isinstance(plan, GroupedPlan)
        return _grouped_steps(problem, problem.routing, plan)
    steps = {}
    if plan.staged and plan.operands == "fp4" and not problem.operation.norm:
        steps["quantize"] = quantize_step(problem)
    elif plan.staged:
        steps["prepare"] = _prepare_step(problem, plan)
    steps["gemm"] = _gemm_step(problem, plan)
    if plan.reduction == "kernel":
        steps["reduce"] = _reduce_step(problem, plan)
    return steps


def quantize_step(problem: Problem) -> Step:
    types = pointers(x=problem.dtype, codes=torch.uint8, scales=torch.uint8, marks=torch.uint8)
    kernel = Kernel(staging.mxfp4_quantize, problem.architecture, types, _input_spec(problem), 4)
    k_tiles = ceil_div(problem.k, K_MULTIPLE)
    return Step(kernel, lambda tokens: ceil_div(tokens, SCALE_TILE_ROWS) * k_tiles)


def staged_row(problem: Problem, operands: str) -> tuple[torch.dtype, int]:
    """Return the type and the length of a token that a kernel of `staging.py` has written."""
    if operands == "float":
        rounds = problem.operation.scheme.rounds_inputs
        return torch.bfloat16 if rounds else problem.dtype, problem.k
    return torch.uint8, plans.padded_k(problem) * problem.operation.scheme.input_bits // 8


def slot_count(block: Routing, plan: GroupedPlan, tokens: int) -> int:
    """The rows of workgroups that hold any routing, as `routing.py` deals them."""
    pairs = tokens * block.top_k
    return pairs // plan.block_m + block.experts if plan.sorts else pairs


def _input_spec(problem: Problem, is_staged: bool = False) -> specs.InputSpec:
    hardware = plans.has_fp4_hardware(problem.architecture)
    as_stored = specs.InputSpec(problem.k, plans.padded_k(problem), hardware)
    if is_staged:
        return as_stored
    scheme = problem.operation.scheme
    return replace(
        as_stored,
        rotate=problem.operation.rotate,
        round_to_fp4=scheme.rounds_to_mxfp4,
        round_to_fp8=scheme.scales_tokens,
    )


def _side_types(problem: Problem, operands: str) -> tuple[torch.dtype | None, ...]:
    """The types of the scales, marks and tops that lie beside a staged input."""
    fp4_side = torch.uint8 if operands == "fp4" else None
    return fp4_side, fp4_side, torch.float32 if problem.operation.scheme.scales_tokens else None


def _prepare_step(problem: Problem, plan: TritonPlan, copies: int = 1, rows: int = 1) -> Step:
    """Each token has `rows` rows to write, and `copies` of them come from one row of x."""
    operation, block = problem.operation, problem.routing
    chunk = min(next_power_of_2(plans.padded_k(problem)), _MAX_CHUNK)
    experts = block.experts if block and operation.static_scale else 0
    spec = specs.PrepareSpec(
        _input_spec(problem), plan.operands, bool(block), chunk, copies, experts
    )
    scales, marks, tops = _side_types(problem, plan.operands)
    types = pointers(
        x=problem.dtype,
        values=staged_row(problem, plan.operands)[0],
        scales=scales,
        marks=marks,
        tops=tops,
        input_scale=torch.float32 if operation.static_scale else None,
        top_k_index=block.index_dtype if block and operation.static_scale else None,
        top_k_weights=block.weight_dtype if block and operation.weighs_input else None,
        norm_weight=problem.dtype if operation.norm else None,
        residual=problem.dtype if operation.residual else None,
        new_residual=problem.dtype if operation.residual else None,
    )
    warps = ceil_div(chunk, _COLUMNS_PER_WARP)
    kernel = Kernel(staging.mxfp4_prepare, problem.architecture, types, spec, warps)
    return Step(kernel, lambda tokens: tokens * rows)


def _output_spec(problem: Problem, plan: TritonPlan) -> specs.OutputSpec:
    activation = problem.operation.activation
    return specs.OutputSpec(
        n=problem.n,
        padded_n=round_up(problem.n, plan.block_n),
        splits=plan.splits,
        gated=problem.operation.gated,
        activation=specs.ActivationSpec(*activation) if activation else None,
        cache=".wt" if plan.write_through else "",
    )


def _gemm_spec(problem: Problem, plan: TritonPlan, one_tile_row: bool) -> specs.GemmSpec:
    return specs.GemmSpec(
        input=_input_spec(problem, plan.staged),
        output=_output_spec(problem, plan),
        block_m=plan.block_m,
        block_n=plan.block_n,
        block_k=plan.block_k,
        operands=plan.operands,
        x_stride=staged_row(problem, plan.operands)[1] if plan.staged else problem.k,
        plain_scales=bool(problem.routing),
        one_tile_row=one_tile_row,
        split_length=plans.splits_of(problem, plan).length,
        last_arriver=plan.reduction == "last_arriver",
        xcds=problem.architecture.xcds,
        is_amd=problem.architecture.is_amd,
        store_wait=_STORE_WAITS.get(problem.architecture.name[:-2], ""),
    )


def _gemm_kernel(
    function: Any, problem: Problem, plan: TritonPlan, spec: object, **own: torch.dtype | None
) -> Kernel:
    """Dense and grouped kernels have the same first arguments, and then their `own`."""
    operation = problem.operation
    gate = torch.uint8 if operation.gated else None
    scales, marks, tops = _side_types(problem, plan.operands) if plan.staged else (None,) * 3
    types = pointers(
        x=staged_row(problem, plan.operands)[0] if plan.staged else problem.dtype,
        codes=torch.uint8,
        scales=torch.uint8,
        row_ranges=torch.uint8,
        bias=problem.bias_dtype,
        gate_codes=gate,
        gate_scales=gate,
        gate_row_ranges=gate,
        gate_bias=problem.bias_dtype if operation.gated else None,
        y=problem.dtype,
        x_scales=scales,
        x_marks=marks,
        x_tops=tops,
        input_scale=torch.float32 if operation.static_scale and not plan.staged else None,
        **own,
    )
    # Given all 512 registers, LLVM moves a large tile's sums through AGPRs in every step.
    waves = 2 if plan.block_m >= 32 else 0
    return Kernel(function, problem.architecture, types, spec, plan.warps, plan.stages, waves)


def _gemm_step(problem: Problem, plan: TritonPlan) -> Step:
    kernel = _gemm_kernel(
        gemm.mxfp4_gemm,
        problem,
        plan,
        _gemm_spec(problem, plan, problem.tokens <= plan.block_m),
        partials=torch.float32 if plan.splits > 1 else None,
        counters=torch.int32 if plan.reduction == "last_arriver" else None,
    )
    per_tile_row = ceil_div(problem.n, plan.block_n) * plan.splits
    return Step(kernel, lambda tokens: ceil_div(tokens, plan.block_m) * per_tile_row)


def _reduce_step(problem: Problem, plan: TritonPlan) -> Step:
    spec = specs.ReduceSpec(_output_spec(problem, plan), _ROW_PIECE)
    types = pointers(
        partials=torch.float32,
        bias=problem.bias_dtype,
        gate_bias=problem.bias_dtype if problem.operation.gated else None,
        y=problem.dtype,
    )
    kernel = Kernel(epilogue.mxfp4_reduce, problem.architecture, types, spec, 4)
    pieces = ceil_div(problem.n, _ROW_PIECE)
    return Step(kernel, lambda tokens: tokens * pieces)


def _grouped_steps(problem: Problem, block: Routing, plan: GroupedPlan) -> dict[str, Step]:
    operation, top_k = problem.operation, block.top_k
    scanned = _SORT_STEP if plan.sorts else max(next_power_of_2(problem.tokens * top_k), 64)
    spec = specs.RoutingSpec(block.experts, top_k, plan.block_m, scanned)
    up, down = projections(problem)
    steps = {}
    if plan.sorts:
        types = pointers(top_k_index=block.index_dtype, order=torch.int32, slots=torch.int32)
        kernel = Kernel(routing.mxfp4_sort, problem.architecture, types, spec, 4)
        steps["sort"] = Step(kernel, lambda _tokens: block.experts)
    copies = top_k if plan.staged and (operation.static_scale or operation.weighs_input) else 1
    if plan.staged:
        steps["prepare up"] = _prepare_step(up, plan, copies, rows=copies)
    steps["up"] = _grouped_step(up, block, plan, spec, pairs_per_row=top_k // copies)
    if plan.staged:
        steps["prepare down"] = _prepare_step(down, plan, rows=top_k)
    steps["down"] = _grouped_step(down, block, plan, spec, pairs_per_row=1)
    steps["combine"] = _combine_step(problem, block)
    return steps


def _grouped_step(
    problem: Problem,
    block: Routing,
    plan: GroupedPlan,
    routing_spec: specs.RoutingSpec,
    pairs_per_row: int,
) -> Step:
    (code_rows, _), (scale_rows, _), _ = buffer_shapes(problem.n, problem.k)
    # The rules take a taller tile when an expert is likely to need two.
    gemm_spec = _gemm_spec(problem, plan, one_tile_row=plan.block_m <= 32)
    weighs = problem.operation.weighs_input and not plan.staged
    kernel = _gemm_kernel(
        grouped.mxfp4_grouped_gemm,
        problem,
        plan,
        specs.GroupedSpec(gemm_spec, routing_spec, pairs_per_row, code_rows, scale_rows),
        top_k_index=None if plan.sorts else block.index_dtype,
        top_k_weights=block.weight_dtype if weighs else None,
        order=torch.int32 if plan.sorts else None,
        slots=torch.int32 if plan.sorts else None,
    )
    columns = ceil_div(problem.n, plan.block_n)
    return Step(kernel, lambda tokens: slot_count(block, plan, tokens) * columns)


def _combine_step(problem: Problem, block: Routing) -> Step:
    types = pointers(
        terms=problem.dtype,
        top_k_index=block.index_dtype,
        top_k_weights=None if problem.operation.weighs_input else block.weight_dtype,
        y=problem.dtype,
    )
    spec = specs.CombineSpec(block.experts, block.top_k, problem.k, _ROW_PIECE)
    kernel = Kernel(routing.mxfp4_combine, problem.architecture, types, spec, 2)
    pieces = ceil_div(problem.k, _ROW_PIECE)
    return Step(kernel, lambda tokens: tokens * pieces)
