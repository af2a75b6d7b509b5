"""The `hip` backend: every scheme at small token counts on gfx950. See docs/hip.md."""

import warnings

import torch

from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.hip.launch import make_launcher
from mxfp4_linear.kernels.hip.offline import compile_program
from mxfp4_linear.kernels.hip.plans import HipPlan
from mxfp4_linear.kernels.hip.programs import programs_for
from mxfp4_linear.kernels.hip.rules import is_valid, worth_timing
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem, Support, Unsupported
from mxfp4_linear.kernels.runtime import hip
from mxfp4_linear.kernels.runtime.binary import Binary
from mxfp4_linear.operation import W4A4, W4A8, W4A16
from mxfp4_linear.weights.packed import ScaleSpread

SUPPORT = Support(
    (W4A4, W4A8, W4A16), features=("rotate", "static_scale", "activation", "norm", "residual")
)
PLANS = (HipPlan,)

_CANDIDATES = 12
# A workgroup reaches its 128 rows of the weight, and the bias, through offsets of 31 bits.
_LARGEST_K, _LARGEST_N = 2**24, 2**28


def plan(problem: Problem) -> Plan:
    return candidates(problem)[0]


def candidates(problem: Problem) -> list[Plan]:
    if problem.architecture.name != "gfx950":
        raise Unsupported(f"its kernels are for gfx950, not {problem.architecture.name}")
    if problem.dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"its kernels take bfloat16 or float16, not {problem.dtype}")
    if problem.k > _LARGEST_K or problem.n > _LARGEST_N:
        raise Unsupported(f"its kernels take K up to {_LARGEST_K} and N up to {_LARGEST_N}")
    return list(worth_timing(problem)[:_CANDIDATES])


def accepts(problem: Problem, plan: Plan) -> bool:
    return isinstance(plan, HipPlan) and is_valid(problem, plan)


def missing(architecture: Architecture) -> str | None:
    if architecture.name != "gfx950":
        return f"it needs a gfx950 card (MI350X or MI355X), and this is {architecture.name}"
    try:
        hip.runtime(), hip.hiprtc()
    except OSError as error:
        return f"ROCm's libraries did not load ({error})"
    return None


def prepare(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    assert isinstance(plan, HipPlan)
    if not problem.operation.scheme.rounds_inputs and problem.spread > ScaleSpread.FITS_FLOAT16:
        warnings.warn(
            f"a layer of N = {problem.n}, K = {problem.k} has rows whose scales lie more than 2^24 "
            "apart; mxfp4_linear sums the tiles that hold them in a second, slower pass",
            FallbackWarning,
            stacklevel=1,
        )
    return make_launcher(problem, plan, device)


def binaries(problem: Problem, plan: Plan) -> list[Binary]:
    """Compile the kernels that a call launches, in order. This needs no GPU."""
    assert isinstance(plan, HipPlan)
    tiles = plan.token_groups(problem.tokens) * plan.grid_width(problem)
    grids = [problem.tokens] * plan.staged + [tiles]
    return [
        Binary(program.name, compile_program(program), plan.threads, workgroups)
        for program, workgroups in zip(programs_for(problem, plan), grids, strict=True)
    ]
