"""Estimate a plan's time, to rank the plans of one problem.

The terms are what the kernels do. fitted.json has their weights in nanoseconds on an H200, for each
family of plans, from benchmarks/fit_cuda_costs.py. On another card `tune` times the best few.
"""

import json
import math
from collections.abc import Sequence
from importlib import resources
from statistics import NormalDist, fmean
from types import SimpleNamespace
from typing import NamedTuple

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.problem import Problem

FILE = resources.files(__package__) / "fitted.json"
COSTS = json.loads(FILE.read_text())
_WEIGHTS = {family: SimpleNamespace(**weights) for family, weights in COSTS.items()}
_QUANTILES = [NormalDist().inv_cdf((index + 0.5) / 16) for index in range(16)]


class Work(NamedTuple):
    """What the busiest SM does. A round is one step of each warp in its block."""

    megabytes: float  # of weights, over the whole card
    tile_count: float  # likewise
    waves: float  # tiles, one after another
    rounds: float  # for each tile
    warps: int
    warps_per_scheduler: int
    tiles: int  # of 16 rows, for each warp
    tokens: float  # in a tile
    round_kilobytes: float  # from L2
    rounds_ahead: int  # that the shorter queue covers
    transforms: int  # of each block of x: normalizing, rotating and rounding
    splits: int
    partial_sums: float
    prepared_megabytes: float = 0  # that prepare_input.cu reads and writes
    has_whole_sm: bool = True  # so that the next layer cannot start beside it
    input_blocks: float = 0  # of 32 elements, that a decode block copies before it starts
    input_passes: int = 0  # that its threads make over them, taking one each
    restarts: int = 0  # to refill x
    peers: int = 0  # blocks whose sums it adds to its own, under stream-K
    has_short_groups: bool = False  # of float8 instructions
    may_run_again: bool = False  # for a wide token


class TokenTiles(NamedTuple):
    """A call's tiles of tokens, on average if a router decides them."""

    number: float
    height: float
    matrices: float  # that they read


def token_tiles(problem: Problem, loops: Sequence[int]) -> TokenTiles:
    """`loops` are the heights that the kernel can take, the tallest last."""
    tallest = loops[-1]
    if (routing := problem.routing) is None:
        return TokenTiles(ceil_div(problem.tokens, tallest), tallest, 1)
    share = min(routing.top_k / routing.experts, 1)
    active = routing.experts * (1 - (1 - share) ** problem.tokens)
    mean = problem.tokens * routing.top_k / active
    deviation = math.sqrt(max(mean - 1, 0) * (1 - share))
    loads = [max(mean + quantile * deviation, 1) for quantile in _QUANTILES]
    counts = [math.ceil(round(load) / tallest) for load in loads]
    heights = [
        next((loop for loop in loops if loop * count >= load), tallest)
        for load, count in zip(loads, counts, strict=True)
    ]
    return TokenTiles(active * fmean(counts), fmean(heights, counts), active)


def waves(problem: Problem, tiles: float, slots: int) -> float:
    """Where a router decides the number of tiles, the last wave is half full on average."""
    is_uncertain = problem.routing is not None and problem.tokens > 1
    return max(tiles / slots + 0.5, 1) if is_uncertain else math.ceil(tiles / slots)


def microseconds(work: Work, family: str) -> float:
    return nanoseconds(work, _WEIGHTS[family]) / 1000


def nanoseconds(work: Work, costs: SimpleNamespace) -> float:
    """Only arithmetic, so that the fit can pass arrays."""
    tile_issue = costs.tile_decode + work.tokens * costs.tile_token_issue
    one_round = _slowest(
        work.warps_per_scheduler * (costs.warp_step + work.tiles * tile_issue),
        work.warps_per_scheduler * work.tiles * work.tokens * costs.tile_token_product,
        costs.round_latency + work.tiles * (costs.tile_latency + work.tokens * costs.token_latency),
        costs.load_latency / work.rounds_ahead,
        work.round_kilobytes * costs.l2_kilobyte,
    )
    one_round *= 1 + work.has_short_groups * costs.short_groups
    start = work.input_blocks * (costs.input_block + work.transforms * costs.transformed_block)
    start += work.transforms * work.input_passes * costs.transform_pass
    start += work.restarts * costs.restart
    finish = work.partial_sums * (costs.local_sum + (work.splits > 1) * costs.remote_sum)
    finish += (work.splits - 1) * costs.cluster
    streaming = _slowest(work.waves * work.rounds * one_round, work.megabytes * costs.megabyte)
    launch = costs.launch + work.has_whole_sm * costs.whole_sm + work.may_run_again * costs.again
    launch += (work.transforms > 0) * costs.prepare
    launch += work.prepared_megabytes * costs.prepared_megabyte
    launch += work.peers * (costs.cluster + work.partial_sums * costs.remote_sum)
    launch += work.warps * costs.warp + (work.splits == 3) * costs.cluster_of_three
    launch += (work.splits > 1) * (costs.cluster_start + work.warps * costs.cluster_warp)
    return launch + streaming + work.waves * (costs.wave + start + finish)


def _slowest(*times: float) -> float:
    """Units that work at the same time: the longest counts, and a close second adds a little."""
    return sum(time**4 for time in times) ** 0.25
