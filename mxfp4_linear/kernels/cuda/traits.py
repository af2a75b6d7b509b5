"""What follows from a problem and its plan together."""

from dataclasses import asdict, replace

import torch

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.cuda.plans import (
    HALF_SM_BYTES,
    STEP,
    CudaPlan,
    DecodePlan,
    FewPairsPlan,
    StreamKPrefillPlan,
    WgmmaPlan,
    WholeTokensPlan,
    matrix_rows,
)
from mxfp4_linear.kernels.cuda.stream_plan import StreamPlan
from mxfp4_linear.kernels.problem import Problem

_MOST_WEIGHTS_TO_SHARE = 20_000_000
_FEWEST_TOKENS_TO_STREAM = 8
_MOST_ROUNDS_TO_STREAM = 7  # each takes a barrier, which in a longer loop costs more than it gains


def down_projection(problem: Problem, plan: CudaPlan) -> tuple[Problem, CudaPlan]:
    """Return the second product of a block of experts. The first is the block's own problem."""
    operation = problem.operation._replace(activation=None, weighs_input=False)
    down = replace(problem, operation=operation, n=problem.k, k=problem.n)
    if not isinstance(plan, FewPairsPlan):
        return down, plan
    fields = asdict(replace(plan, chunk_steps=ceil_div(down.k, STEP)))
    for name in ("tiles", "row_warps", "k_warps"):
        fields[name] = fields.pop(f"down_{name}")
    return down, WholeTokensPlan(**fields)


def shares_an_sm(problem: Problem, plan: CudaPlan) -> bool:
    """Whether to keep to half an SM, so that the next layer can move in beside it.

    That saves about a microsecond, but spreads blocks unevenly, which costs a large layer more.
    """
    if isinstance(plan, WholeTokensPlan):
        return plan.blocks_per_sm > 1
    sums = plan.tiles * max(plan.tokens, 8) // 2
    registers = (
        56 + sums + (12 if problem.operation.scheme.rounds_to_mxfp4 else 0)
    )  # with fewer it spills
    return (
        isinstance(plan, DecodePlan)
        and matrix_rows(problem) * problem.k <= _MOST_WEIGHTS_TO_SHARE
        and plan.shared_bytes <= HALF_SM_BYTES
        and 32 * round_up(plan.warps, 4) * registers <= 32768
    )


def transforms_input(problem: Problem) -> bool:
    operation = problem.operation
    return operation.scheme.rounds_inputs or operation.rotate or operation.norm


def streams_input(problem: Problem, plan: CudaPlan) -> bool:
    """Whether source/decode.cu starts to multiply before all of x has arrived."""
    steps = plan.split(problem.k).length // STEP
    return (
        type(plan) is DecodePlan
        and plan.tokens >= _FEWEST_TOKENS_TO_STREAM
        and not transforms_input(problem)
        and steps <= min(plan.chunk_steps, _MOST_ROUNDS_TO_STREAM * plan.k_warps)
    )


def needs_whole_tokens(problem: Problem) -> bool:
    operation = problem.operation
    return operation.scheme.scales_tokens or operation.norm or problem.routing is not None


def whole_token_steps(problem: Problem) -> int:
    """The `chunk_steps` that hold all of K: of x, and of a norm's weight and residual."""
    return ceil_div(problem.k, STEP) * (1 + problem.operation.norm + problem.operation.residual)


def prepares_input(problem: Problem, plan: CudaPlan) -> bool:
    """Whether source/prepare_input.cu runs first."""
    return isinstance(plan, StreamPlan) or (
        isinstance(plan, WgmmaPlan) and transforms_input(problem)
    )


def stream_k_blocks(plan: CudaPlan) -> int:
    """The blocks that share the last tiles by cutting K, or 0."""
    return plan.blocks if isinstance(plan, StreamPlan | StreamKPrefillPlan) and plan.stream_k else 0


def multiplies_float8(plan: CudaPlan) -> bool:
    return isinstance(plan, WgmmaPlan) and plan.operand_bytes == 1


def multiplies_float16(problem: Problem) -> bool:
    """Rounded activations always fit bfloat16, where they can overflow float16."""
    return not problem.operation.scheme.rounds_inputs and problem.dtype == torch.float16
