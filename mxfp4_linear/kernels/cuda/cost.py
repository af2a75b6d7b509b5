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
    shared_kilobytes: float
    input_blocks: int  # of 32 elements, that a decode block copies before it starts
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
    shared_kilobyte: float
    input_block: float
    transformed_block: float
    stage: float
    restart: float
    cluster: float
    remote_sum: float
    local_sum: float


# fitted: begin
DECODE = Costs(
    launch=1.31e03,
    megabyte=385,
    wave=127,
    warp_step=68.3,
    tile_decode=21.1,
    tile_token_issue=6.29,
    tile_token_product=0.993,
    round_latency=182,
    tile_latency=135,
    token_latency=2.05,
    load_latency=419,
    l2_kilobyte=16.6,
    shared_kilobyte=3.23,
    input_block=0.313,
    transformed_block=1.35,
    stage=100,
    restart=1.44e03,
    cluster=705,
    remote_sum=0.0694,
    local_sum=0.0426,
)
GEMM_16_BITS = Costs(
    launch=323,
    megabyte=431,
    wave=1.28e03,
    warp_step=43.7,
    tile_decode=192,
    tile_token_issue=0.903,
    tile_token_product=1.98,
    round_latency=285,
    tile_latency=219,
    token_latency=0.603,
    load_latency=762,
    l2_kilobyte=4.88,
    shared_kilobyte=0.546,
    input_block=0.01,
    transformed_block=0.01,
    stage=2000,
    restart=1,
    cluster=185,
    remote_sum=0.108,
    local_sum=0.0593,
)
GEMM_FLOAT8 = Costs(
    launch=1.56e03,
    megabyte=367,
    wave=237,
    warp_step=61.4,
    tile_decode=94.4,
    tile_token_issue=0.576,
    tile_token_product=1.33,
    round_latency=126,
    tile_latency=188,
    token_latency=1.31,
    load_latency=376,
    l2_kilobyte=2.97,
    shared_kilobyte=4.91,
    input_block=0.01,
    transformed_block=0.01,
    stage=1,
    restart=1,
    cluster=290,
    remote_sum=0.123,
    local_sum=0.0886,
)
# fitted: end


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
        shared_kilobytes=plan.shared_bytes / 1000,
        input_blocks=input_blocks,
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
    start += work.restarts * costs.restart
    finish = work.partial_sums * (costs.local_sum + (work.splits > 1) * costs.remote_sum)
    finish += (work.splits - 1) * costs.cluster
    streaming = _slowest(work.waves * work.rounds * one_round, work.megabytes * costs.megabyte)
    # A small block lets the next kernel start beside it.
    launch = costs.launch + work.shared_kilobytes * costs.shared_kilobyte
    launch += (work.transforms > 0) * costs.stage
    return launch + streaming + work.waves * (costs.wave + start + finish)


def _slowest(*times: float) -> float:
    """Units that work at the same time: the longest counts, and a close second adds a little."""
    return sum(time**4 for time in times) ** 0.25
