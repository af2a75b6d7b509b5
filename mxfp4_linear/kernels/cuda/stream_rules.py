"""The plans of stream.cu that are worth ranking, for dense layers and for experts."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.cuda.limits import MOST_CLUSTER_BLOCKS, fits_float8, is_valid
from mxfp4_linear.kernels.cuda.plans import CHUNK, matrix_rows, shared_limit
from mxfp4_linear.kernels.cuda.stream_plan import StreamPlan
from mxfp4_linear.kernels.cuda.traits import needs_whole_tokens
from mxfp4_linear.kernels.problem import Problem

# (tiles for each warp, row warps, teams of those that divide K)
_WARPS = ((1, 8, 1), (1, 12, 1), (1, 16, 1), (2, 8, 1), (1, 4, 2), (1, 4, 4), (1, 8, 2))
_TOKEN_TILES = (8, *range(16, 257, 16))
_BYTES_IN_FLIGHT = 48 << 10  # of weights. More only lengthens the queue in which x waits too
_MOST_STAGES = 6
_FEWEST_TOKENS = 8  # below this decode.cu is faster, wherever it can run


def stream_plans(problem: Problem) -> Iterator[StreamPlan]:
    if problem.tokens < _FEWEST_TOKENS and not needs_whole_tokens(problem):
        return
    splits = range(1, 1 + (1 if problem.routing else MOST_CLUSTER_BLOCKS))
    for tokens, warps, count in itertools.product(_token_tiles(problem), _WARPS, splits):
        if plan := _tiling(problem, tokens, *warps, count):
            yield from (each for each in _schedules(problem, plan) if is_valid(problem, each))


def _token_tiles(problem: Problem) -> list[int]:
    if routing := problem.routing:
        # From the mean of an expert's tokens to a size that few exceed, and even parts of those.
        mean = problem.tokens * routing.top_k / routing.experts
        usual = min(mean + 2 * math.sqrt(mean) + 1, problem.tokens)
        return [tile for tile in _TOKEN_TILES if min(0.7 * usual, 96) <= tile < 1.5 * usual + 16]
    smallest = min(problem.tokens // 2, 64)
    tiles = (tile for tile in reversed(_TOKEN_TILES) if tile >= smallest)
    return list({ceil_div(problem.tokens, tile): tile for tile in tiles}.values())


def _tiling(
    problem: Problem, tokens: int, tiles: int, row_warps: int, k_warps: int, splits: int
) -> StreamPlan | None:
    """As few instructions to a step as the registers allow, and queues that fill shared memory."""
    # stream.cu has no way to repair a w4a4 token that E5M2 cannot hold.
    float8 = fits_float8(problem) and problem.operation.scheme.scales_tokens
    first = StreamPlan(
        tokens=tokens,
        tiles=tiles,
        row_warps=row_warps,
        k_warps=k_warps,
        splits=splits,
        depth=2,
        prefetch=0 if problem.routing else 1,
        overlap=True,
        stages=3,
        float8=float8,
        spans=1,
        decodes_ahead=False,
        stream_k=False,
        blocks=problem.architecture.compute_units,
    )
    if first.divides_k and not first.is_one_wave(problem):
        return None
    options = (replace(first, spans=spans) for spans in ((1, 2, 3) if float8 else (1,)))
    plan = next((each for each in options if each.has_room), None)
    # With fewer registers to spare, the compiler serializes the 16-bit instructions.
    if plan is None or (not float8 and plan.registers < plan.needed_registers + 8 * tiles):
        return None
    # Sixteen warps gain nothing by decoding ahead, and would leave prepare_input.cu no registers.
    if float8 and plan.warps < 16:
        # Eight warps have too few others to hide behind, so there it is worth a second span.
        counts = (plan.spans, 2) if (plan.warps, tiles) == (8, 1) else (plan.spans,)
        aheads = (replace(plan, spans=spans, decodes_ahead=True) for spans in counts)
        plan = next((each for each in aheads if each.has_room), plan)
    return _with_long_queues(problem, plan)


def _with_long_queues(problem: Problem, plan: StreamPlan) -> StreamPlan:
    depth = ceil_div(_BYTES_IN_FLIGHT, plan.weight_stage_bytes) + 1
    for field, most in (("depth", 3), ("stages", 4), ("depth", depth), ("stages", _MOST_STAGES)):
        while getattr(plan, field) < most:
            longer = replace(plan, **{field: getattr(plan, field) + 1})
            if longer.shared_bytes > shared_limit(problem.architecture):
                break
            plan = longer
    return plan


def _schedules(problem: Problem, plan: StreamPlan) -> Iterator[StreamPlan]:
    """Whole tiles, stream-K over all SMs, and the most even cut of each tile that fits them."""
    yield plan
    if plan.divides_k:
        return
    if problem.k > CHUNK:
        yield replace(plan, stream_k=True)
    tiles = plan.tile_count(problem.tokens, matrix_rows(problem))
    parts = min(plan.blocks // tiles, ceil_div(problem.k, CHUNK))
    if parts > 1 and problem.routing is None:
        yield replace(plan, stream_k=True, blocks=tiles * parts)
