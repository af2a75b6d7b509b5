"""Estimate a plan's time, to rank the plans of one problem.

The terms are what the kernels do. Their weights, in nanoseconds, are fitted to an H100 by
benchmarks/fit_cuda_costs.py; on another card `mxfp4-linear tune` times the best few.
"""

from typing import NamedTuple

from mxfp4_linear.kernels.cuda.plans import (
    STEP,
    CudaPlan,
    DecodePlan,
    GemmPlan,
    resident_clusters,
    shares_a_unit,
)
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.weights.layout import ceil_div


class Work(NamedTuple):
    """What the busiest multiprocessor does. A round is one step of each warp in its block."""

    megabytes: float  # of weights, over the whole card
    waves: int  # tiles, one after another
    rounds: int  # for each tile
    warps_per_scheduler: int
    tiles: int  # of 16 rows, for each warp
    tokens: int  # in a tile
    round_kilobytes: float  # from L2
    rounds_ahead: int  # that the shorter queue covers
    has_whole_unit: bool  # so that the next layer cannot start beside it
    input_blocks: int  # of 32 elements, that a decode block copies before it starts
    input_passes: int  # that its threads make over them, taking one each
    transforms: int  # of each block of x: rotating and rounding
    restarts: int  # to refill x
    splits: int
    partial_sums: int


class Costs(NamedTuple):
    launch: float
    megabyte: float
    wave: float
    warp_step: float
    tile_decode: float
    tile_token_issue: float
    tile_token_product: float
    round_latency: float
    tile_latency: float
    token_latency: float
    load_latency: float
    l2_kilobyte: float
    whole_unit: float
    input_block: float
    transformed_block: float
    transform_pass: float
    stage: float
    restart: float
    cluster: float
    remote_sum: float
    local_sum: float


DECODE = Costs(
    launch=775,
    megabyte=321,
    wave=710,
    warp_step=75.1,
    tile_decode=62.7,
    tile_token_issue=3.73,
    tile_token_product=0.947,
    round_latency=343,
    tile_latency=3.6,
    token_latency=0.234,
    load_latency=218,
    l2_kilobyte=18.2,
    whole_unit=364,
    input_block=0.357,
    transformed_block=0.931,
    transform_pass=42.8,
    stage=25.9,
    restart=2.27e03,
    cluster=834,
    remote_sum=0.0447,
    local_sum=0.153,
)
GEMM_16_BITS = Costs(
    launch=123,
    megabyte=460,
    wave=1.4e03,
    warp_step=48.4,
    tile_decode=211,
    tile_token_issue=0.665,
    tile_token_product=2.1,
    round_latency=243,
    tile_latency=190,
    token_latency=0.849,
    load_latency=733,
    l2_kilobyte=2.28,
    whole_unit=184,
    input_block=0.01,
    transformed_block=0.01,
    transform_pass=50,
    stage=1.99e03,
    restart=1,
    cluster=253,
    remote_sum=0.106,
    local_sum=0.0658,
)
GEMM_FLOAT8 = Costs(
    launch=1.59e03,
    megabyte=323,
    wave=803,
    warp_step=30.2,
    tile_decode=131,
    tile_token_issue=0.571,
    tile_token_product=1.41,
    round_latency=67.2,
    tile_latency=178,
    token_latency=1.31,
    load_latency=300,
    l2_kilobyte=1.91,
    whole_unit=520,
    input_block=0.01,
    transformed_block=0.01,
    transform_pass=50,
    stage=0.999,
    restart=1,
    cluster=119,
    remote_sum=0.158,
    local_sum=0.0942,
)


def microseconds(problem: Problem, plan: CudaPlan) -> float:
    return nanoseconds(work_of(problem, plan), costs_of(plan)) / 1000


def costs_of(plan: CudaPlan) -> Costs:
    if isinstance(plan, GemmPlan):
        return GEMM_FLOAT8 if plan.float8 else GEMM_16_BITS
    return DECODE


def work_of(problem: Problem, plan: CudaPlan) -> Work:
    steps = plan.split(problem.k).length // STEP
    tiles = plan.tile_count(problem.tokens, problem.n)
    round_bytes = plan.warps * plan.ring_bytes / plan.depth
    if isinstance(plan, DecodePlan):
        rounds, rounds_ahead = ceil_div(steps, plan.k_warps), plan.depth
        input_blocks, restarts = 4 * steps * plan.tokens, ceil_div(steps, plan.chunk_steps) - 1
    else:
        assert isinstance(plan, GemmPlan)
        rounds, rounds_ahead = steps, min(plan.depth, plan.stages - 1)
        input_blocks, restarts = 0, 0
        round_bytes += plan.k_warps * plan.tokens * STEP * plan.operand_bytes
    return Work(
        megabytes=problem.n * problem.k * 17 / 32e6,
        waves=ceil_div(tiles, resident_clusters(problem.architecture, plan.splits)),
        rounds=rounds,
        warps_per_scheduler=ceil_div(plan.warps, 4),
        tiles=plan.tiles,
        tokens=max(plan.tokens, 8),
        round_kilobytes=round_bytes / 1000,
        rounds_ahead=rounds_ahead,
        has_whole_unit=not shares_a_unit(problem, plan),
        input_blocks=input_blocks,
        input_passes=ceil_div(input_blocks, 32 * plan.warps),
        transforms=problem.rotate + (problem.scheme == "w4a4"),
        restarts=restarts,
        splits=plan.splits,
        partial_sums=plan.k_warps * plan.tokens * plan.rows,
    )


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
    launch = costs.launch + work.has_whole_unit * costs.whole_unit
    launch += (work.transforms > 0) * costs.stage
    return launch + streaming + work.waves * (costs.wave + start + finish)


def _slowest(*times: float) -> float:
    """Units that work at the same time: the longest counts, and a close second adds a little."""
    return sum(time**4 for time in times) ** 0.25
