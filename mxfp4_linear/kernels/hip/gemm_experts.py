"""Experts at many tokens: source/sort.hip, and then source/gemm.hip for each projection."""

import functools
from dataclasses import dataclass
from typing import ClassVar

from mxfp4_linear.kernels.hip import card, experts, gemm, stage
from mxfp4_linear.kernels.hip.gemm import GemmPlan
from mxfp4_linear.kernels.hip.launch import Step
from mxfp4_linear.kernels.hip.programs import program
from mxfp4_linear.kernels.problem import Plan, Problem

MAX_EXPERTS = 8192  # The sort counts each one's pairs in LDS.
_FEW_PAIRS = 2048  # which four waves sort


@dataclass(frozen=True)
class GemmExpertsPlan(Plan):
    """The fields of a `GemmPlan` for gate and up, and then for down. Both take the same slots."""

    backend: ClassVar[str] = "hip"
    kernel: ClassVar[str] = "gemm_experts"

    tokens: int
    rows: int
    splits: int
    down_rows: int
    down_splits: int

    @property
    def halves(self) -> tuple[GemmPlan, GemmPlan]:
        up = GemmPlan(self.tokens, self.rows, self.splits)
        return up, GemmPlan(self.tokens, self.down_rows, self.down_splits)


def refusal(problem: Problem) -> str | None:
    assert problem.routing
    if problem.routing.experts > MAX_EXPERTS:
        return f"its sort takes up to {MAX_EXPERTS} experts"
    return gemm.refusal(problem) or experts.refusal(problem)


def is_valid(problem: Problem, plan: GemmExpertsPlan) -> bool:
    halves = map(gemm.is_valid, experts.projections(problem), plan.halves)
    return refusal(problem) is None and all(halves)


@functools.lru_cache(maxsize=4096)
def candidates(problem: Problem) -> tuple[GemmExpertsPlan, ...]:
    """The best pair of plans for each size of slot."""
    if refusal(problem):
        return ()
    problems, ranks = experts.projections(problem), {}
    for tokens in gemm.TILE_TOKENS:
        (up_rank, up), (down_rank, down) = (
            min(
                (
                    (gemm.rank(each, plan), plan)
                    for plan in gemm.candidates(each)
                    if plan.tokens == tokens
                ),
                key=lambda ranked: ranked[0],
            )
            for each in problems
        )
        plan = GemmExpertsPlan(tokens, up.rows, up.splits, down.rows, down.splits)
        ranks[plan] = [first + second for first, second in zip(up_rank, down_rank, strict=True)]
    return tuple(sorted(ranks, key=ranks.__getitem__))


def steps(problem: Problem, plan: GemmExpertsPlan) -> dict[str, Step]:
    assert problem.routing
    (up, down), second = plan.halves, experts.projections(problem)[1]
    operation = problem.operation
    # A scale for each token needs the whole token, of which a workgroup has only a part.
    needs_token = operation.scheme.scales_tokens and not operation.static_scale
    rounds_output = stage.has_work(second) and not needs_token
    found = {"sort": _sort(second, plan, rounds_output and operation.scheme.rounds_inputs)}
    if stage.has_work(problem):
        found["stage"] = stage.for_gemm(problem, problem.routing.top_k)
    found["up"] = gemm.projection(
        problem,
        up,
        gathers=True,
        pairs_a_row=experts.input_pairs_a_row(problem, stage.has_work(problem)),
        rounds_output=rounds_output,
    )._replace(records=stage.gemm_records(second) if rounds_output else None)
    if needs_token:
        found["stage_down"] = stage.for_gemm(second)
    found["down"] = gemm.projection(second, down)
    return experts.with_combine(problem, found)


def _sort(second: Problem, plan: GemmExpertsPlan, starts_records: bool) -> Step:
    assert second.routing
    count, waves = second.routing.experts, 4 if card.input_rows(second) <= _FEW_PAIRS else 16
    settings = {"WAVES": waves, "TOKENS": plan.tokens, "STARTS_RECORDS": starts_records}
    return Step(program("mxfp4_sort_pairs", "sort.hip", second, **settings), waves, lambda _: count)
