"""The plans of a block of experts with few tokens, which need no sort."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.cuda.cost import microseconds
from mxfp4_linear.kernels.cuda.limits import MOST_UNSORTED_PAIRS, is_valid
from mxfp4_linear.kernels.cuda.plans import STEP, FewPairsPlan
from mxfp4_linear.kernels.problem import Problem

_MOST_TOKENS = 16
# (blocks on an SM, steps of weights in flight): [(tiles for each warp, row warps, K warps)]
_TILINGS = {
    (2, 2): [(2, 6, 2), (2, 4, 3), (2, 3, 4), (2, 2, 6), (1, 6, 2), (1, 4, 3), (1, 2, 6)],
    (3, 2): [(2, 8, 1), (2, 4, 2), (2, 4, 1), (2, 2, 4), (1, 8, 1), (1, 4, 2), (1, 2, 4)],
    (4, 3): [(2, 4, 1), (2, 2, 2), (1, 4, 1), (1, 2, 2)],
    (1, 4): [(2, 8, 2), (2, 4, 4), (1, 4, 2)],  # for layers too wide to share an SM
}


def few_pairs_plans(problem: Problem) -> Iterator[FewPairsPlan]:
    """Each tiling of either projection, with the best of the other."""
    assert problem.routing
    if (
        problem.tokens > _MOST_TOKENS
        or problem.tokens * problem.routing.top_k > MOST_UNSORTED_PAIRS
    ):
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
        plans = [plan for plan in every if is_valid(problem, plan)]
        if best := min(plans, key=lambda plan: microseconds(problem, plan), default=None):
            yield from (plan for plan in plans if _shares_a_tiling(plan, best))


def _shares_a_tiling(plan: FewPairsPlan, other: FewPairsPlan) -> bool:
    with_its_up = replace(plan, tiles=other.tiles, row_warps=other.row_warps, k_warps=other.k_warps)
    return with_its_up in (plan, other)
