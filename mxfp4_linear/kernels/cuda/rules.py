"""List the plans that fit a problem and the card, and rank them by the cost model."""

import functools

import torch

from mxfp4_linear.kernels.cuda import decode, experts, gemm, stream
from mxfp4_linear.kernels.cuda.plans import CudaPlan, is_hopper, needs_whole_tokens, type_of_16_bits
from mxfp4_linear.kernels.problem import Problem, Unsupported
from mxfp4_linear.weights.packed import ScaleSpread

_CAPABILITIES = (80, 86, 87, 89, 90)


@functools.lru_cache(maxsize=1024)
def ranked_plans(problem: Problem) -> tuple[CudaPlan, ...]:
    """Return the plans that can run the problem, the fastest by estimate first."""
    _check_supported(problem)
    kernels = (decode, experts, gemm, stream) if is_hopper(problem) else (decode,)
    plans = dict.fromkeys(plan for kernel in kernels for plan in kernel.candidates(problem))
    if not plans:
        raise Unsupported("none of its kernels has room for this shape")
    return tuple(sorted(plans, key=lambda plan: plan.microseconds(problem)))


def _check_supported(problem: Problem) -> None:
    architecture = problem.architecture
    if architecture.capability not in _CAPABILITIES:
        raise Unsupported(f"its kernels are for Ampere, Ada and Hopper, not {architecture.name}")
    if not is_hopper(problem) and problem.tokens > decode.MAX_TOKENS:
        raise Unsupported(f"before Hopper it takes at most {decode.MAX_TOKENS} tokens")
    if not is_hopper(problem) and needs_whole_tokens(problem):
        raise Unsupported("before Hopper it takes no FP8 inputs, no norm and no experts")
    if problem.routing and problem.routing.experts > experts.MAX_EXPERTS:
        raise Unsupported(f"it takes at most {experts.MAX_EXPERTS} experts")
    if problem.operation.residual and not problem.operation.norm:
        raise Unsupported("it adds a residual only before a norm")
    if problem.dtype == torch.float32:
        raise Unsupported("it takes bfloat16 and float16 inputs, not float32")
    is_float16 = type_of_16_bits(problem) == "float16"
    widest = ScaleSpread.FITS_FLOAT16 if is_float16 else ScaleSpread.FITS_BFLOAT16
    if problem.spread > widest:
        raise Unsupported("a row of the weights has scales more than 2^24 apart")
