"""Which plans the kernels can run: `accepts`, which the rules obey too."""

from mxfp4_linear.intmath import round_up
from mxfp4_linear.kernels.cuda.plans import (
    HALF_SM_BYTES,
    REGISTERS_PER_SM,
    CudaPlan,
    DecodePlan,
    FewPairsPlan,
    GemmPlan,
    PrefillPlan,
    ScratchSplitPlan,
    StreamKPrefillPlan,
    WholeTokensPlan,
    shared_limit,
)
from mxfp4_linear.kernels.cuda.stream_plan import StreamPlan
from mxfp4_linear.kernels.cuda.traits import (
    down_projection,
    needs_whole_tokens,
    transforms_input,
    whole_token_steps,
)
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.weights.packed import ScaleSpread

HOPPER = 90
MOST_DECODE_TOKENS = 32
MOST_CLUSTER_BLOCKS = 4
MOST_SCRATCH_SPLITS = 8
TOKEN_TILES = (16, 24, *range(32, 257, 16))
MOST_EXPERTS = 1024  # sort_pairs.cu has a thread for each
MOST_UNSORTED_PAIRS = 256
_LONGEST_QUEUE = 8
_LONGEST_PREFETCH = 64
_LONGEST_STREAM_K = 1 << 22  # keeps the tile scheduler's products within 32 bits
_WHOLE_TOKENS_REGISTERS = 80


def is_valid(problem: Problem, plan: CudaPlan) -> bool:
    if problem.routing is None:
        return not isinstance(plan, FewPairsPlan) and _can_project(problem, plan)
    has_few_pairs = problem.tokens * problem.routing.top_k <= MOST_UNSORTED_PAIRS
    return (
        (isinstance(plan, StreamPlan) or (isinstance(plan, FewPairsPlan) and has_few_pairs))
        and _can_project(problem, plan)
        and _can_project(*down_projection(problem, plan))
    )


def _can_project(problem: Problem, plan: CudaPlan) -> bool:
    on_hopper = problem.architecture.capability == HOPPER
    most_splits = MOST_SCRATCH_SPLITS if isinstance(plan, ScratchSplitPlan) else MOST_CLUSTER_BLOCKS
    return (
        plan.tiles in (1, 2)
        and min(plan.tokens, plan.row_warps, plan.k_warps) >= 1
        and plan.warps <= 16
        and 1 <= plan.splits <= most_splits
        and 1 <= plan.depth <= _LONGEST_QUEUE
        and 0 <= plan.prefetch <= _LONGEST_PREFETCH
        and (on_hopper or (isinstance(plan, DecodePlan) and plan.splits == 1 and not plan.overlap))
        and _suits_its_kernel(problem, plan)
        and plan.shared_bytes <= shared_limit(problem.architecture)
        and plan.split(problem.k).count == plan.k_parts
    )


def fits_float8(problem: Problem) -> bool:
    return problem.operation.scheme.rounds_inputs and problem.spread == ScaleSpread.FITS_FLOAT8


def _suits_its_kernel(problem: Problem, plan: CudaPlan) -> bool:
    if isinstance(plan, DecodePlan):
        return _suits_decode(problem, plan)
    if isinstance(plan, PrefillPlan):
        return _suits_prefill(problem, plan)
    if isinstance(plan, StreamPlan):
        return _suits_stream(problem, plan)
    return isinstance(plan, GemmPlan) and _suits_gemm(problem, plan)


def _suits_decode(problem: Problem, plan: DecodePlan) -> bool:
    if problem.operation.gated and plan.row_warps % 2:
        return False
    if problem.routing:
        takes_its_tokens = plan.tokens in (1, 2, 4, 8) and plan.splits == 1
    else:
        takes_its_tokens = plan.tokens == problem.tokens <= MOST_DECODE_TOKENS
    if not isinstance(plan, WholeTokensPlan):
        return takes_its_tokens and plan.chunk_steps >= 1 and not needs_whole_tokens(problem)
    return (
        takes_its_tokens
        and plan.chunk_steps == whole_token_steps(problem)
        and plan.threads >= 4 * plan.tokens  # a quad for each token
        and 1 <= plan.blocks_per_sm <= 4
        and plan.blocks_per_sm * 32 * round_up(plan.warps, 4) * _WHOLE_TOKENS_REGISTERS
        <= REGISTERS_PER_SM
        and plan.blocks_per_sm * (plan.shared_bytes + 1024) <= 2 * (HALF_SM_BYTES + 1024)
    )


def _suits_prefill(problem: Problem, plan: PrefillPlan) -> bool:
    return (
        fits_float8(problem)
        # TMA stores y, and needs each token's outputs to start at a multiple of 16 bytes.
        and problem.n % 8 == 0
        and plan.tokens in TOKEN_TILES[2:]
        and (plan.tiles, plan.row_warps, plan.k_warps, plan.splits) == (2, 4, 1, 1)
        and plan.stages in (3, 4)
        and (not isinstance(plan, StreamKPrefillPlan) or _suits_stream_k(problem, plan.blocks))
    )


def _suits_stream_k(problem: Problem, blocks: int) -> bool:
    return 1 <= blocks <= problem.architecture.compute_units and problem.k <= _LONGEST_STREAM_K


def _suits_stream(problem: Problem, plan: StreamPlan) -> bool:
    may_use_float8 = fits_float8(problem) and problem.operation.scheme.scales_tokens
    return (
        plan.float8 == may_use_float8
        and plan.row_warps % 4 == 0
        and plan.warps in (8, 12, 16)
        and 1 <= plan.spans <= (3 if plan.float8 else 1)
        and plan.tokens in range(8, 257, 8)
        and 3 <= plan.stages <= _LONGEST_QUEUE
        and _suits_stream_k(problem, plan.blocks)
        and plan.has_room
        and (not plan.divides_k or _suits_teams(problem, plan))
    )


def _suits_teams(problem: Problem, plan: StreamPlan) -> bool:
    return (
        plan.is_one_wave(problem)
        and not plan.stream_k
        and plan.partial_sum_bytes <= plan.queue_bytes
    )


def _suits_gemm(problem: Problem, plan: GemmPlan) -> bool:
    if problem.operation.gated:
        return False
    if isinstance(plan, ScratchSplitPlan) and (
        # After a pass over x, a third launch would cost the host too much.
        transforms_input(problem)
        or plan.splits == 1
        or (plan.gather_tokens, plan.gather_warps) != (16, 4)
    ):
        return False
    # float8 keeps a second set of sums. The rest is what decoding needs without spilling.
    sums = (plan.tokens * plan.tiles + plan.span * plan.float8) // 2
    registers = sums + (24 if plan.float8 else 32) + 16 * plan.tiles
    tiles = plan.tile_count(problem.tokens, problem.n)
    return (
        plan.float8 == fits_float8(problem)
        and plan.tokens in TOKEN_TILES
        and plan.row_warps % 4 == 0
        and 2 <= plan.stages <= _LONGEST_QUEUE
        and registers <= min(REGISTERS_PER_SM // (32 * plan.warps), 255)
        and (plan.k_parts == 1 or tiles <= plan.resident_tiles(problem.architecture))
    )
