"""What only a block of experts has: sort_pairs.cu, combine.cu, and the plan that needs no sort."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.cuda.decode import WholeTokensPlan
from mxfp4_linear.kernels.cuda.plans import STEP, CudaPlan, Launch
from mxfp4_linear.kernels.problem import Problem

MAX_EXPERTS = 1024  # sort_pairs.cu has a thread for each
MAX_SORTED_PAIRS = 1 << 16  # each of its blocks reads them all
_MAX_UNSORTED_PAIRS = 256
_MAX_UNSORTED_TOKENS = 16
# (blocks on an SM, steps of weights in flight): [(tiles for each warp, row warps, K warps)]
_TILINGS = {
    (2, 2): [(2, 6, 2), (2, 4, 3), (2, 3, 4), (2, 2, 6), (1, 6, 2), (1, 4, 3), (1, 2, 6)],
    (3, 2): [(2, 8, 1), (2, 4, 2), (2, 4, 1), (2, 2, 4), (1, 8, 1), (1, 4, 2), (1, 2, 4)],
    (4, 3): [(2, 4, 1), (2, 2, 2), (1, 4, 1), (1, 2, 2)],
    (1, 4): [(2, 8, 2), (2, 4, 4), (1, 4, 2)],  # for layers too wide to share an SM
}


@dataclass(frozen=True)
class FewPairsPlan(WholeTokensPlan):
    """decode.cu for gate and up, again for down, and combine.cu."""

    kernel: ClassVar[str] = "decode_experts"

    down_tiles: int
    down_row_warps: int
    down_k_warps: int

    def projections(self, problem: Problem) -> list[tuple[Problem, CudaPlan]]:
        down = down_problem(problem)
        fields = asdict(replace(self, chunk_steps=ceil_div(down.k, STEP)))
        for name in ("tiles", "row_warps", "k_warps"):
            fields[name] = fields.pop(f"down_{name}")
        return [(problem, self), (down, WholeTokensPlan(**fields))]

    def is_valid(self, problem: Problem) -> bool:
        return (
            problem.routing is not None
            and problem.tokens * problem.routing.top_k <= _MAX_UNSORTED_PAIRS
            and all(plan.can_project(part) for part, plan in self.projections(problem))
        )


def down_problem(problem: Problem) -> Problem:
    """The second product of a block of experts. The first is the block's own problem."""
    operation = problem.operation._replace(activation=None, weighs_input=False)
    return replace(problem, operation=operation, n=problem.k, k=problem.n)


def routing_launches(problem: Problem, plan: CudaPlan, tokens: int) -> list[Launch]:
    """For `routing_programs`. Warps without work would only take others' turns."""
    assert problem.routing
    pairs = tokens * problem.routing.top_k
    sorters = min(max(problem.routing.experts, min(pairs, 256), pairs // 4), 1024)
    sort = Launch(ceil_div(pairs, 256), round_up(sorters, 32), 0, plan.overlap)
    combine = Launch(tokens * ceil_div(problem.k, 8 * 128), 128, 0, plan.overlap)
    return [combine, *[sort] * plan.sorts_pairs]


def candidates(problem: Problem) -> Iterator[FewPairsPlan]:
    """Each tiling of either projection, with the best of the other."""
    if problem.routing is None or problem.tokens > _MAX_UNSORTED_TOKENS:
        return
    for (blocks_per_sm, depth), tilings in _TILINGS.items():
        every = (
            FewPairsPlan(
                tokens=min(problem.tokens, 4),
                tiles=up[0],
                row_warps=up[1],
                k_warps=up[2],
                splits=1,
                depth=depth,
                prefetch=0,
                overlap=True,
                chunk_steps=ceil_div(problem.k, STEP),
                blocks_per_sm=blocks_per_sm,
                down_tiles=down[0],
                down_row_warps=down[1],
                down_k_warps=down[2],
            )
            for up, down in itertools.product(tilings, tilings)
        )
        plans = [plan for plan in every if plan.is_valid(problem)]
        if best := min(plans, key=lambda plan: plan.microseconds(problem), default=None):
            yield from (plan for plan in plans if _shares_a_tiling(plan, best))


def _shares_a_tiling(plan: FewPairsPlan, other: FewPairsPlan) -> bool:
    with_its_up = replace(plan, tiles=other.tiles, row_warps=other.row_warps, k_warps=other.k_warps)
    return with_its_up in (plan, other)
