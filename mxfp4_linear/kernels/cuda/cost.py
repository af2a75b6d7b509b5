"""Estimate a plan's time, to rank the plans of one problem.

The terms are what the kernels do, and fitted.py has their weights on an H200. On another card
`mxfp4-linear tune` times the best few.
"""

import math
from statistics import NormalDist, fmean
from typing import NamedTuple

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.cuda.fitted import COSTS, Costs
from mxfp4_linear.kernels.cuda.plans import (
    CHUNK,
    STEP,
    CudaPlan,
    DecodePlan,
    PrefillPlan,
    ScratchSplitPlan,
    WgmmaPlan,
    WholeTokensPlan,
    matrix_rows,
)
from mxfp4_linear.kernels.cuda.stream_plan import StreamPlan
from mxfp4_linear.kernels.cuda.traits import (
    down_projection,
    multiplies_float8,
    prepares_input,
    shares_an_sm,
    stream_k_blocks,
)
from mxfp4_linear.kernels.problem import Problem

_QUANTILES = [NormalDist().inv_cdf((index + 0.5) / 16) for index in range(16)]


class Work(NamedTuple):
    """What the busiest SM does. A round is one step of each warp in its block."""

    megabytes: float  # of weights, over the whole card
    prepared_megabytes: float  # that prepare_input.cu reads and writes
    waves: float  # tiles, one after another
    rounds: float  # for each tile
    warps: int
    warps_per_scheduler: int
    tiles: int  # of 16 rows, for each warp
    tokens: float  # in a tile
    round_kilobytes: float  # from L2
    rounds_ahead: int  # that the shorter queue covers
    has_whole_sm: bool  # so that the next layer cannot start beside it
    input_blocks: float  # of 32 elements, that a decode block copies before it starts
    input_passes: int  # that its threads make over them, taking one each
    transforms: int  # of each block of x: normalizing, rotating and rounding
    restarts: int  # to refill x
    splits: int
    partial_sums: float
    peers: int  # blocks whose sums it adds to its own, under stream-K


class _Tiles(NamedTuple):
    """A call's tiles of tokens, on average if a router decides them."""

    number: float
    height: float
    matrices: float  # that they read


def microseconds(problem: Problem, plan: CudaPlan) -> float:
    return sum(projection_microseconds(*each) for each in projections(problem, plan))


def projections(problem: Problem, plan: CudaPlan) -> list[tuple[Problem, CudaPlan]]:
    return [(problem, plan), *([down_projection(problem, plan)] if problem.routing else [])]


def projection_microseconds(problem: Problem, plan: CudaPlan) -> float:
    return nanoseconds(work_of(problem, plan), COSTS[family_of(problem, plan)]) / 1000


def family_of(problem: Problem, plan: CudaPlan) -> str:
    if isinstance(plan, WholeTokensPlan):
        return "few_pairs" if problem.routing else "whole_tokens"
    if isinstance(plan, DecodePlan):
        return "decode"
    if isinstance(plan, ScratchSplitPlan):
        return "scratch_split"
    if isinstance(plan, PrefillPlan):
        return "prefill"
    kernel = "gemm"
    if isinstance(plan, StreamPlan):
        kernel = "grouped" if problem.routing else "teams" if plan.divides_k else "stream"
    return f"{kernel}_{'float8' if multiplies_float8(plan) else '16_bits'}"


def work_of(problem: Problem, plan: CudaPlan) -> Work:
    operation, token_tiles = problem.operation, _token_tiles(problem, plan)
    tiles = token_tiles.number * ceil_div(matrix_rows(problem), plan.rows)
    steps: float = plan.split(problem.k).length // STEP
    round_bytes = plan.warps * plan.ring_bytes / plan.depth
    transforms = operation.rotate + operation.scheme.rounds_inputs + operation.norm
    slots, neighbours = plan.resident_tiles(problem.architecture), 1
    if problem.routing and isinstance(plan, WholeTokensPlan):
        neighbours = min(plan.blocks_per_sm, math.ceil(tiles / slots))
    waves, peers = _waves(problem, tiles, slots * neighbours), 0
    input_blocks, restarts, prepared_bytes = 0.0, 0, 0

    if isinstance(plan, DecodePlan):
        held = plan.chunk_steps if isinstance(plan, WholeTokensPlan) else int(steps)
        input_blocks, restarts = 4 * held * token_tiles.height, ceil_div(held, plan.chunk_steps) - 1
        steps, rounds_ahead = math.ceil(steps / plan.k_warps), plan.depth
    else:
        assert isinstance(plan, WgmmaPlan)
        rounds_ahead = min(plan.depth, plan.stages - 1)
        round_bytes += plan.k_warps * token_tiles.height * STEP * plan.operand_bytes
        if prepares_input(problem, plan):
            rows = problem.tokens * (problem.routing.top_k if problem.routing else 1)
            prepared_bytes, transforms = (
                rows * problem.k * (2 + plan.operand_bytes),
                max(transforms, 1),
            )
    if isinstance(plan, StreamPlan):
        steps, rounds_ahead = steps / plan.k_warps, min(2 * plan.depth, plan.stages) - 1
    if (blocks := stream_k_blocks(plan)) and tiles % blocks:
        is_even = blocks % tiles == 0
        waves = math.ceil(tiles / blocks) + (not is_even)
        steps = 2 * math.ceil(tiles * steps / 2 / blocks) / waves
        peers = min(math.ceil(blocks / tiles) - is_even, ceil_div(problem.k, CHUNK) - 1)

    return Work(
        megabytes=token_tiles.matrices * matrix_rows(problem) * problem.k * 17 / 32e6,
        prepared_megabytes=prepared_bytes / 1e6,
        waves=waves,
        rounds=steps,
        warps=plan.warps,
        warps_per_scheduler=ceil_div(plan.warps * neighbours, 4),
        tiles=plan.tiles,
        tokens=max(token_tiles.height, 8),
        round_kilobytes=neighbours * round_bytes / 1000,
        rounds_ahead=rounds_ahead,
        has_whole_sm=not shares_an_sm(problem, plan),
        input_blocks=input_blocks,
        input_passes=math.ceil(input_blocks / (32 * plan.warps)),
        transforms=transforms,
        restarts=restarts,
        splits=plan.splits,
        partial_sums=plan.k_warps * token_tiles.height * plan.rows,
        peers=peers,
    )


def _token_tiles(problem: Problem, plan: CudaPlan) -> _Tiles:
    if (routing := problem.routing) is None:
        return _Tiles(ceil_div(problem.tokens, plan.tokens), plan.tokens, 1)
    share = min(routing.top_k / routing.experts, 1)
    active = routing.experts * (1 - (1 - share) ** problem.tokens)
    mean = problem.tokens * routing.top_k / active
    deviation = math.sqrt(max(mean - 1, 0) * (1 - share))
    loads = [max(mean + quantile * deviation, 1) for quantile in _QUANTILES]
    counts = [math.ceil(round(load) / plan.tokens) for load in loads]
    loops = plan.heights(problem) if isinstance(plan, StreamPlan) else (plan.tokens,)
    heights = [
        next((loop for loop in loops if loop * count >= load), plan.tokens)
        for load, count in zip(loads, counts, strict=True)
    ]
    return _Tiles(active * fmean(counts), fmean(heights, counts), active)


def _waves(problem: Problem, tiles: float, slots: int) -> float:
    """Where a router decides the number of tiles, the last wave is half full on average."""
    is_uncertain = problem.routing is not None and problem.tokens > 1
    return max(tiles / slots + 0.5, 1) if is_uncertain else math.ceil(tiles / slots)


def nanoseconds(work: Work, costs: Costs) -> float:
    """Only arithmetic, so that the fit can pass arrays."""
    tile_issue = costs.tile_decode + work.tokens * costs.tile_token_issue
    one_round = _slowest(
        work.warps_per_scheduler * (costs.warp_step + work.tiles * tile_issue),
        work.warps_per_scheduler * work.tiles * work.tokens * costs.tile_token_product,
        costs.round_latency + work.tiles * (costs.tile_latency + work.tokens * costs.token_latency),
        costs.load_latency / work.rounds_ahead,
        work.round_kilobytes * costs.l2_kilobyte,
    )
    start = work.input_blocks * (costs.input_block + work.transforms * costs.transformed_block)
    start += work.transforms * work.input_passes * costs.transform_pass
    start += work.restarts * costs.restart
    finish = work.partial_sums * (costs.local_sum + (work.splits > 1) * costs.remote_sum)
    finish += (work.splits - 1) * costs.cluster
    streaming = _slowest(work.waves * work.rounds * one_round, work.megabytes * costs.megabyte)
    launch = costs.launch + work.has_whole_sm * costs.whole_sm
    launch += (
        work.transforms > 0
    ) * costs.prepare + work.prepared_megabytes * costs.prepared_megabyte
    launch += work.peers * (costs.cluster + work.partial_sums * costs.remote_sum)
    launch += work.warps * costs.warp + (work.splits == 3) * costs.cluster_of_three
    launch += (work.splits > 1) * (costs.cluster_start + work.warps * costs.cluster_warp)
    return launch + streaming + work.waves * (costs.wave + start + finish)


def _slowest(*times: float) -> float:
    """Units that work at the same time: the longest counts, and a close second adds a little."""
    return sum(time**4 for time in times) ** 0.25
