"""List the plans that fit a problem and the card, and rank them by the cost model."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace

import torch

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.cuda.cost import microseconds
from mxfp4_linear.kernels.cuda.experts_rules import few_pairs_plans
from mxfp4_linear.kernels.cuda.limits import (
    HOPPER,
    MOST_DECODE_TOKENS,
    MOST_EXPERTS,
    MOST_SCRATCH_SPLITS,
    TOKEN_TILES,
    fits_float8,
    is_valid,
)
from mxfp4_linear.kernels.cuda.plans import (
    ROW_TERMS_BYTES,
    STEP,
    CudaPlan,
    DecodePlan,
    GemmPlan,
    PrefillPlan,
    ScratchSplitPlan,
    StreamKPrefillPlan,
    WholeTokensPlan,
    matrix_rows,
    resident_clusters,
    shared_limit,
)
from mxfp4_linear.kernels.cuda.stream_rules import stream_plans
from mxfp4_linear.kernels.cuda.traits import (
    multiplies_float16,
    needs_whole_tokens,
    shares_an_sm,
    transforms_input,
    whole_token_steps,
)
from mxfp4_linear.kernels.problem import Problem, Unsupported
from mxfp4_linear.kernels.runtime.split_k import split_k
from mxfp4_linear.weights.packed import ScaleSpread

_CAPABILITIES = (80, 86, 87, 89, 90)
_MOST_SCRATCH_SPLIT_TOKENS = 1024
_SMALLEST_PREFILL_TILE = 128  # with fewer tokens, the multiplying warps wait for the decoding
_MOST_TOKENS_WITH_COLD_WEIGHTS = 768  # with more, most tiles find theirs in L2
# (tiles for each warp, row warps, K warps)
_GEMM_WARPS = (
    (1, 4, 1),
    (1, 4, 2),
    (1, 4, 4),
    (1, 8, 1),
    (1, 8, 2),
    (1, 12, 1),
    (1, 16, 1),
    (2, 4, 2),
    (2, 8, 1),
)
# (steps of weights, steps of x), the longest first
_QUEUE_LENGTHS = ((6, 6), (4, 4), (3, 3), (3, 2))


@functools.lru_cache(maxsize=1024)
def ranked_plans(problem: Problem) -> tuple[CudaPlan, ...]:
    """Return the plans that can run the problem, the fastest by estimate first."""
    _check_supported(problem)
    kinds: list[Callable[[Problem], Iterable[CudaPlan]]] = [_decode_plans]
    if problem.routing:
        kinds = [few_pairs_plans, stream_plans]
    elif problem.architecture.capability == HOPPER:
        kinds += [_gemm_plans, _prefill_plans, stream_plans]
    plans = dict.fromkeys(plan for kind in kinds for plan in kind(problem))
    if not plans:
        raise Unsupported("none of its kernels has room for this shape")
    return tuple(sorted(plans, key=functools.partial(microseconds, problem)))


def _check_supported(problem: Problem) -> None:
    architecture = problem.architecture
    if architecture.capability not in _CAPABILITIES:
        raise Unsupported(f"its kernels are for Ampere, Ada and Hopper, not {architecture.name}")
    if architecture.capability != HOPPER and problem.tokens > MOST_DECODE_TOKENS:
        raise Unsupported(f"before Hopper it takes at most {MOST_DECODE_TOKENS} tokens")
    if architecture.capability != HOPPER and needs_whole_tokens(problem):
        raise Unsupported("before Hopper it takes no FP8 inputs, no norm and no experts")
    if problem.routing and problem.routing.experts > MOST_EXPERTS:
        raise Unsupported(f"it takes at most {MOST_EXPERTS} experts")
    if problem.operation.residual and not problem.operation.norm:
        raise Unsupported("it adds a residual only before a norm")
    if problem.dtype == torch.float32:
        raise Unsupported("it takes bfloat16 and float16 inputs, not float32")
    widest = ScaleSpread.FITS_FLOAT16 if multiplies_float16(problem) else ScaleSpread.FITS_BFLOAT16
    if problem.spread > widest:
        raise Unsupported("a row of the weights has scales more than 2^24 apart")


def _split_counts(problem: Problem) -> tuple[int, ...]:
    """Splits across blocks meet through a cluster's shared memory, which only Hopper has."""
    return (1, 2, 3, 4) if problem.architecture.capability == HOPPER else (1,)


def _decode_plans(problem: Problem) -> Iterator[CudaPlan]:
    if problem.tokens > MOST_DECODE_TOKENS:
        return
    architecture = problem.architecture
    warps_and_depths = [(16, 2), (16, 3), (8, 4)]
    if architecture.capability != HOPPER:  # with less shared memory, and no other kernel
        warps_and_depths += [(8, 2), (4, 4)]
    elif transforms_input(problem) and problem.tokens > 8:  # small enough to share a unit
        warps_and_depths += [(8, 2)]
    for tiles, splits, (warps, depth) in itertools.product(
        (1, 2), _split_counts(problem), warps_and_depths
    ):
        split = split_k(problem.k, STEP, splits)
        steps = split.length // STEP
        # As few rows to a block as give each SM at most one block.
        row_blocks = resident_clusters(architecture, splits)
        wanted = ceil_div(matrix_rows(problem), 16 * tiles * row_blocks)
        row_warps = min(round_up(wanted, 2 if problem.operation.gated else 1), warps)
        plan = DecodePlan(
            tokens=problem.tokens,
            tiles=tiles,
            row_warps=row_warps,
            k_warps=min(warps // row_warps, steps),
            splits=splits,
            depth=depth,
            prefetch=32 // (warps * tiles),
            overlap=architecture.capability == HOPPER,
            chunk_steps=steps,
        )
        if needs_whole_tokens(problem):
            yield from _with_whole_tokens(problem, plan)
            continue
        room = shared_limit(architecture) - plan.rows * ROW_TERMS_BYTES
        steps_that_fit = (room - plan.warps * plan.ring_bytes) // (plan.tokens * STEP * 2)
        if split.count == splits and steps_that_fit >= plan.k_warps:
            yield replace(plan, chunk_steps=ceil_div(steps, ceil_div(steps, steps_that_fit)))


def _with_whole_tokens(problem: Problem, plan: DecodePlan) -> Iterator[CudaPlan]:
    fields = asdict(replace(plan, chunk_steps=whole_token_steps(problem)))
    counts = (2, 1) if shares_an_sm(problem, plan) else (1,)
    plans = (WholeTokensPlan(**fields, blocks_per_sm=count) for count in counts)
    return _first_valid(problem, plans)


def _gemm_plans(problem: Problem) -> Iterator[CudaPlan]:
    if problem.tokens < TOKEN_TILES[0] and not needs_whole_tokens(problem):
        return
    for tokens, (tiles, row_warps, k_warps) in itertools.product(
        _token_tiles(problem.tokens), _GEMM_WARPS
    ):
        tile_count = ceil_div(problem.tokens, tokens) * ceil_div(problem.n, 16 * tiles * row_warps)
        for make_plan, splits in _divisions_of_k(problem, tile_count):
            if k_warps * splits > 1 and tile_count * splits > problem.architecture.compute_units:
                continue
            if _is_too_tall_to_widen(problem, tokens, tiles, row_warps, k_warps * splits):
                continue
            plans = (
                make_plan(
                    tokens=tokens,
                    tiles=tiles,
                    row_warps=row_warps,
                    k_warps=k_warps,
                    splits=splits,
                    depth=depth,
                    prefetch=4,
                    overlap=True,
                    stages=stages,
                    float8=fits_float8(problem),
                )
                for depth, stages in _QUEUE_LENGTHS
            )
            yield from _first_valid(problem, plans)


def _is_too_tall_to_widen(
    problem: Problem, tokens: int, tiles: int, row_warps: int, k_parts: int
) -> bool:
    """Whether w4a4's loop for wide tokens would spill, or take over three times the usual time."""
    if not (fits_float8(problem) and problem.operation.scheme.rounds_to_mxfp4):
        return False
    spills = k_parts == 1 and tokens > 128 and tokens * tiles >= 256
    # Over a short K, what both loops spend before and after it lowers the ratio.
    most_per_warp = 48 if problem.k <= 4096 * k_parts else 32
    return spills or tokens > most_per_warp * row_warps


def _divisions_of_k(
    problem: Problem, tile_count: int
) -> Iterator[tuple[Callable[..., GemmPlan], int]]:
    """Yield a kind of plan and its number of splits."""
    yield from ((GemmPlan, splits) for splits in _split_counts(problem))
    if problem.tokens > _MOST_SCRATCH_SPLIT_TOKENS:
        return
    most = min(problem.architecture.compute_units // tile_count, MOST_SCRATCH_SPLITS)
    in_scratch = functools.partial(ScratchSplitPlan, gather_tokens=16, gather_warps=4)
    # K may not divide into the most. Two splits gain nothing, since clusters of two fit anywhere.
    yield from ((in_scratch, splits) for splits in (most, most - 1) if splits > 2)


def _prefill_plans(problem: Problem) -> Iterator[CudaPlan]:
    for tokens in _token_tiles(problem.tokens):
        plan = PrefillPlan(
            tokens=tokens,
            tiles=2,
            row_warps=4,
            k_warps=1,
            splits=1,
            depth=1,
            prefetch=int(problem.tokens <= _MOST_TOKENS_WITH_COLD_WEIGHTS),
            overlap=True,
            stages=4,
        )
        if tokens < _SMALLEST_PREFILL_TILE:
            continue
        for whole in _first_valid(problem, (plan, replace(plan, stages=3))):
            blocks = problem.architecture.compute_units
            yield whole
            if is_valid(problem, cut := StreamKPrefillPlan(**asdict(whole), blocks=blocks)):
                yield cut


def _first_valid(problem: Problem, plans: Iterable[CudaPlan]) -> Iterator[CudaPlan]:
    return itertools.islice((plan for plan in plans if is_valid(problem, plan)), 1)


def _token_tiles(tokens: int) -> Iterable[int]:
    """For each number of tiles that is not too many, the smallest tile that covers the tokens."""
    smallest = min(tokens // 2, 64)
    by_count = {ceil_div(tokens, tile): tile for tile in reversed(TOKEN_TILES) if tile >= smallest}
    return by_count.values()
