"""What both kernels for experts share: the two projections, the sum of the terms, and the call.

A pair is a token with one of its experts. The GEMMs write a row for each pair.
"""

from dataclasses import replace

import torch

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.hip import stage
from mxfp4_linear.kernels.hip.card import LANES
from mxfp4_linear.kernels.hip.launch import LoadedStep, Routes, Step, pack_extras
from mxfp4_linear.kernels.hip.programs import program
from mxfp4_linear.kernels.problem import UNFUSED, Fused, Launcher, Problem
from mxfp4_linear.weights.packed_experts import PackedExperts

SCRATCH_BYTES = 2**31 - 2**27  # which also keeps every offset into it within 31 bits
MAX_WIDTH = 2**19  # of H and I, so that a group of records fits that margin
_SLOT_FIELDS = 3
_COMBINE_WAVES = 2
_COMBINE_OUTPUTS = 8  # of each lane


def projections(problem: Problem) -> tuple[Problem, Problem]:
    """Return the problems of gate and up together, and of down."""
    plain = problem.operation._replace(activation=None, weighs_input=False)
    return problem, replace(problem, operation=plain, n=problem.k, k=problem.n)


def chunk_tokens(problem: Problem) -> int:
    """The most tokens for one round of launches, so that their scratch fits `SCRATCH_BYTES`."""
    assert problem.routing
    top_k = problem.routing.top_k
    first, second = (ceil_div(*reversed(stage.gemm_records(each))) for each in projections(problem))
    staged = first * (top_k if stage.is_by_pair(problem) else 1) + second * top_k
    return SCRATCH_BYTES // (staged + 2 * top_k * (problem.n + problem.k))


def refusal(problem: Problem) -> str | None:
    assert problem.routing
    experts, top_k = problem.routing[:2]
    if (
        min(experts, top_k) < 1
        or max(problem.n, problem.k) > MAX_WIDTH
        or not chunk_tokens(problem)
    ):
        return (
            f"its kernels cannot hold the results of {top_k} of {experts} experts of "
            f"{problem.n} x {problem.k} in 2 GiB of scratch"
        )
    return None


def input_pairs_a_row(problem: Problem, staged: bool) -> int:
    """How many pairs share a row of the first GEMM's input."""
    assert problem.routing
    return 1 if staged and stage.is_by_pair(problem) else problem.routing.top_k


def with_combine(problem: Problem, steps: dict[str, Step]) -> dict[str, Step]:
    """Add the last launch, and say which ones count pairs."""
    assert problem.routing
    top_k = problem.routing.top_k
    plain = replace(problem, n=problem.k, bias_dtype=None)
    code = program("mxfp4_add_terms", "combine.hip", plain, WAVES=_COMBINE_WAVES)
    width = ceil_div(problem.k, _COMBINE_OUTPUTS * _COMBINE_WAVES * LANES)
    combine = Step(code, _COMBINE_WAVES, lambda pairs: pairs // top_k, width)
    by_token = () if stage.is_by_pair(problem) else ("stage",)
    return {
        name: step if name in by_token else step._replace(rows_a_token=top_k)
        for name, step in (steps | {"combine": combine}).items()
    }


def launcher(problem: Problem, steps: dict[str, LoadedStep]) -> Launcher:
    sort, first_stage, second_stage = (steps.get(name) for name in ("sort", "stage", "stage_down"))
    up, down, combine = steps["up"], steps["down"], steps["combine"]
    inner_records, chunk = up.step.records, chunk_tokens(problem)

    def run(x: torch.Tensor, weights: PackedExperts, routes: Routes, y: torch.Tensor) -> None:
        pairs = len(x) * up.step.rows_a_token
        inner = inner_records.empty(x, pairs) if inner_records else x.new_empty((pairs, problem.n))
        if sort:
            routes = routes._replace(
                order=x.new_empty(pairs + 1, dtype=torch.int32),
                slots=x.new_empty((up.step.groups(pairs), _SLOT_FIELDS), dtype=torch.int32),
                output_scale=weights.down.input_scale,
            )
        extras = pack_extras(weights.up, Fused(weights.gate, weights.gate_bias), routes)
        if sort:
            sort.run(x, inner, pairs, extras)
        if first_stage:
            x = first_stage.stage(x, len(x) * first_stage.step.rows_a_token, extras)
        up.project(x, weights.up, weights.up_bias, inner, pairs, extras)

        extras = pack_extras(weights.down, UNFUSED, routes)
        if second_stage:
            inner = second_stage.stage(inner, pairs, extras)
        terms = y.new_empty((pairs, problem.k))
        down.project(inner, weights.down, weights.down_bias, terms, pairs, extras)
        combine.run(terms, y, pairs, extras)

    def launch(
        x: torch.Tensor,
        weights: PackedExperts,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor:
        y = torch.empty_like(x)
        if len(x) <= chunk:
            run(x, weights, Routes(top_k_index, top_k_weights), y)
            return y
        # Equal chunks, since each one reads the weights again.
        count = ceil_div(len(x), chunk)
        chunks = (tensor.chunk(count) for tensor in (x, top_k_index, top_k_weights, y))
        for inputs, index, factors, outputs in zip(*chunks, strict=True):
            run(inputs, weights, Routes(index, factors), outputs)
        return y

    return launch
