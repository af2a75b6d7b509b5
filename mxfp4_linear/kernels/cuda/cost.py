"""Estimate a plan's time, to rank the plans of one problem.

The terms are what the kernels do. Their weights, in nanoseconds, are fitted to an H100 by
benchmarks/fit_cuda_costs.py; on another card `mxfp4-linear tune` times the best few.
"""

from typing import NamedTuple

from mxfp4_linear.kernels.cuda.plans import (
    STEP,
    CudaPlan,
    DecodePlan,
    GatheredPlan,
    GemmPlan,
    PrefillPlan,
    WgmmaPlan,
    shares_a_unit,
)
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.weights.layout import ceil_div


class Work(NamedTuple):
    """What the busiest multiprocessor does. A round is one step of each warp in its block."""

    megabytes: float  # of weights, over the whole card
    waves: int  # tiles, one after another
    rounds: int  # for each tile
    warps: int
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
    warp: float
    cluster: float
    cluster_start: float
    cluster_warp: float
    cluster_of_three: float
    remote_sum: float
    local_sum: float


DECODE = Costs(
    launch=4.71,
    megabyte=309,
    wave=1.01e03,
    warp_step=61,
    tile_decode=27.6,
    tile_token_issue=5.64,
    tile_token_product=0.846,
    round_latency=349,
    tile_latency=99.3,
    token_latency=2.83,
    load_latency=177,
    l2_kilobyte=5.68,
    whole_unit=566,
    input_block=0.241,
    transformed_block=0.861,
    transform_pass=83.5,
    stage=0.84,
    restart=2.11e03,
    warp=59.6,
    cluster=61,
    cluster_start=591,
    cluster_warp=26.3,
    cluster_of_three=1.07e03,
    remote_sum=0.0358,
    local_sum=0.0864,
)
GEMM_16_BITS = Costs(
    launch=130,
    megabyte=404,
    wave=1.05e03,
    warp_step=55,
    tile_decode=181,
    tile_token_issue=0.966,
    tile_token_product=2,
    round_latency=151,
    tile_latency=307,
    token_latency=0.79,
    load_latency=791,
    l2_kilobyte=1.8,
    whole_unit=236,
    input_block=0.01,
    transformed_block=0.01,
    transform_pass=50,
    stage=2.32e03,
    restart=1,
    warp=44.4,
    cluster=239,
    cluster_start=66.4,
    cluster_warp=19.5,
    cluster_of_three=251,
    remote_sum=0.0969,
    local_sum=0.0447,
)
GEMM_FLOAT8 = Costs(
    launch=1.04e03,
    megabyte=294,
    wave=976,
    warp_step=15.9,
    tile_decode=123,
    tile_token_issue=0.659,
    tile_token_product=1.65,
    round_latency=16.9,
    tile_latency=267,
    token_latency=1.03,
    load_latency=183,
    l2_kilobyte=1.22,
    whole_unit=428,
    input_block=0.01,
    transformed_block=0.01,
    transform_pass=50,
    stage=0.994,
    restart=1,
    warp=97.5,
    cluster=5.01,
    cluster_start=9.57,
    cluster_warp=55.6,
    cluster_of_three=239,
    remote_sum=0.128,
    local_sum=0.0583,
)
PREFILL = Costs(
    launch=2.1e03,
    megabyte=315,
    wave=273,
    warp_step=10.5,
    tile_decode=55.2,
    tile_token_issue=0.13,
    tile_token_product=0.0677,
    round_latency=228,
    tile_latency=52.1,
    token_latency=0.358,
    load_latency=144,
    l2_kilobyte=0.995,
    whole_unit=551,
    input_block=0.01,
    transformed_block=0.01,
    transform_pass=50,
    stage=0.999,
    restart=1,
    warp=9.82,
    cluster=119,
    cluster_start=1,
    cluster_warp=1,
    cluster_of_three=1,
    remote_sum=0.158,
    local_sum=0.0444,
)
GATHERED = Costs(
    launch=63,
    megabyte=167,
    wave=130,
    warp_step=34.4,
    tile_decode=213,
    tile_token_issue=0.596,
    tile_token_product=2.51,
    round_latency=184,
    tile_latency=415,
    token_latency=0.284,
    load_latency=266,
    l2_kilobyte=1.6,
    whole_unit=85.3,
    input_block=0.01,
    transformed_block=0.01,
    transform_pass=50,
    stage=2.24e03,
    restart=1,
    warp=93.2,
    cluster=690,
    cluster_start=151,
    cluster_warp=1.01,
    cluster_of_three=1,
    remote_sum=0.141,
    local_sum=0.0628,
)


def microseconds(problem: Problem, plan: CudaPlan) -> float:
    return nanoseconds(work_of(problem, plan), costs_of(plan)) / 1000


def costs_of(plan: CudaPlan) -> Costs:
    if isinstance(plan, GatheredPlan):
        return GATHERED
    if isinstance(plan, PrefillPlan):
        return PREFILL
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
        assert isinstance(plan, WgmmaPlan)
        rounds, rounds_ahead = steps, min(plan.depth, plan.stages - 1)
        input_blocks, restarts = 0, 0
        round_bytes += plan.k_warps * plan.tokens * STEP * plan.operand_bytes
    return Work(
        megabytes=problem.n * problem.k * 17 / 32e6,
        waves=ceil_div(tiles, plan.resident_tiles(problem.architecture)),
        rounds=rounds,
        warps=plan.warps,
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
    launch += work.warps * costs.warp + (work.splits == 3) * costs.cluster_of_three
    launch += (work.splits > 1) * (costs.cluster_start + work.warps * costs.cluster_warp)
    return launch + streaming + work.waves * (costs.wave + start + finish)


def _slowest(*times: float) -> float:
    """Units that work at the same time: the longest counts, and a close second adds a little."""
    return sum(time**4 for time in times) ** 0.25
