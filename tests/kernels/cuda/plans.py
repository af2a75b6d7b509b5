"""The problems that dispatch meets, and the distinct kernels that it chooses for them."""

import itertools

import torch

from mxfp4_linear.bench.shapes import CONTEST, LLAMA_3_8B
from mxfp4_linear.kernels import cuda
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Problem
from mxfp4_linear.operation import ACTIVATIONS, W4A4, W4A8, W4A16, Operation
from mxfp4_linear.weights.packed import ScaleSpread

DEVICE = torch.device("cuda", 0)
SHAPES = sorted(
    {(n, k) for _, n, k in (*CONTEST, *LLAMA_3_8B)} | {(576, 1536), (128256, 4096), (5120, 25600)}
)
SILU = ACTIVATIONS["silu"]
# Each operand type, with and without a pass over x first.
FLAVOURS = {
    "w4a16": {"operation": Operation(W4A16)},
    "w4a8": {"operation": Operation(W4A8)},
    "w4a4": {"operation": Operation(W4A4)},
    "w4a16-float16-rotated": {"operation": Operation(W4A16, rotate=True), "dtype": torch.float16},
    "w4a4-wide-rows": {"operation": Operation(W4A4), "spread": ScaleSpread.FITS_BFLOAT16},
}
FUSED = Operation(W4A8, activation=SILU, norm=True, residual=True)


def name_of(plan):
    kind = type(plan).__name__.removesuffix("Plan").lower()
    division = "stream-k" if getattr(plan, "stream_k", False) else f"{plan.splits}splits"
    flags = [flag for flag in ("float8", "tma_stores") if getattr(plan, flag, False)]
    warps = f"{plan.row_warps}x{plan.k_warps}warps"
    return "-".join([kind, f"{plan.tokens}x{plan.rows}", warps, division, *flags])


def chosen_plans(architecture, flavour, most_tokens=TOKEN_BUCKETS[-1]):
    """Map each distinct tiling to one problem and plan that use it."""
    chosen = {}
    for (n, k), tokens in itertools.product(SHAPES, TOKEN_BUCKETS):
        if tokens <= most_tokens:
            problem = Problem(architecture, tokens=tokens, n=n, k=k, **FLAVOURS[flavour])
            plan = cuda.plan(problem)
            chosen.setdefault(name_of(plan), (problem, plan))
    return chosen


def best_of_kind(problem, kind, **fields):
    plans = (plan for plan in cuda.candidates(problem) if type(plan) is kind)
    return next(plan for plan in plans if fields.items() <= vars(plan).items())
