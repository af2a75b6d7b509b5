"""The `triton` backend: scaled matrix instructions on gfx950, and decoding to 16 bits elsewhere.

Triton itself is imported only when a kernel is compiled.
"""

import functools
import importlib.util
import itertools
import os
import shutil
import warnings
from collections.abc import Callable, Sequence

import torch

from mxfp4_linear.errors import FallbackWarning, MXFP4Error
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem, Support
from mxfp4_linear.kernels.runtime.binary import Binary
from mxfp4_linear.kernels.triton import grouped_plans, plans
from mxfp4_linear.kernels.triton.grouped_plans import GroupedPlan
from mxfp4_linear.kernels.triton.plans import TritonPlan
from mxfp4_linear.operation import W4A4, W4A8, W4A16
from mxfp4_linear.weights.layout import SCALE_ROW_MULTIPLE

SUPPORT = Support(
    (W4A4, W4A8, W4A16),
    features=("rotate", "static_scale", "activation", "norm", "residual", "weighs_input"),
    experts=True,
)
PLANS = (TritonPlan, GroupedPlan)

_MIN_TRITON = (3, 6)


def plan(problem: Problem) -> Plan:
    return grouped_plans.alternatives(problem)[0] if problem.routing else plans.choose(problem)


def candidates(problem: Problem) -> list[Plan]:
    return list(_alternatives(problem))


def accepts(problem: Problem, plan: Plan) -> bool:
    if problem.routing:
        return plan in grouped_plans.alternatives(problem)
    return isinstance(plan, TritonPlan) and plans.is_valid(problem, plan)


@functools.cache
def missing(architecture: Architecture) -> str | None:
    if not (architecture.is_amd or architecture.is_nvidia):
        return f"Triton's kernels need an AMD or NVIDIA GPU, not {architecture.name}"
    if lacking := _missing_compiler():
        return lacking
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to launch kernels; install gcc or clang, or set CC"
    return None


def prepare(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    from mxfp4_linear.kernels.triton import launch

    plan = without_spills(problem, plan)
    if plans.needs_slow_loop(problem, plan):
        warnings.warn(
            f"a layer of N = {problem.n}, K = {problem.k} has rows whose scales lie more than 2^24 "
            "apart; mxfp4_linear sums the tiles that hold them in a slower float32 loop",
            FallbackWarning,
            stacklevel=1,
        )
    if isinstance(plan, GroupedPlan):
        return launch.Experts(problem, plan, device)
    return launch.Linear(problem, plan, device)


def binaries(problem: Problem, plan: Plan) -> list[Binary]:
    """Compile the kernels that a call launches, in order. This needs no GPU."""
    plan = without_spills(problem, plan)
    from mxfp4_linear.kernels.triton import compiler, steps

    launched = steps.steps_of(problem, plan).values()
    return [compiler.binary_of(kernel, count(problem.tokens)) for kernel, count in launched]


def without_spills(problem: Problem, plan: Plan) -> TritonPlan:
    """Return the plan that is built for `plan`: itself, unless it is the rule's and spills on AMD.

    Whether a large tile spills depends on the version of Triton and on the shape, so only the
    compiler can tell. The largest tile that does not spill then takes its place.
    """
    if lacking := _missing_compiler():
        raise MXFP4Error(lacking)
    from mxfp4_linear.kernels.triton import compiler, steps

    def spills(each: TritonPlan) -> bool:
        return any(compiler.spills(kernel) for kernel, _ in steps.steps_of(problem, each).values())

    assert isinstance(plan, TritonPlan)
    chosen, *others = _alternatives(problem)
    if not (problem.architecture.is_amd and plan == chosen and spills(plan)):
        return plan
    smaller = (each for each in others if each.tile_size < plan.tile_size)
    by_size = sorted(smaller, key=lambda each: (-each.tile_size, abs(each.splits - plan.splits)))
    return next(itertools.filterfalse(spills, by_size), plan)


def prepare_quantize(
    problem: Problem, device: torch.device
) -> Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    """Return a launcher of the quantize kernel alone, whose outputs aiter's GEMMs can read.

    It gives plain codes `[M, (K up to 256) / 2]`, and scales as `preshuffle_scales` lays them out.
    Padding is zero, and a block with a NaN or an Inf has scale byte 255.
    """
    from mxfp4_linear.kernels.triton import launch

    quantize = launch.Quantizer(problem, device, SCALE_ROW_MULTIPLE)
    return lambda x: quantize(x)[:2]


def _alternatives(problem: Problem) -> Sequence[TritonPlan]:
    return grouped_plans.alternatives(problem) if problem.routing else plans.alternatives(problem)


def _missing_compiler() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return (
            "Triton is not installed; a GPU build of torch brings its own, "
            "and beside a CPU build `pip install triton` will do"
        )
    version = importlib.import_module("triton").__version__
    if tuple(map(int, version.split(".")[:2])) < _MIN_TRITON:
        return f"Triton {version} is older than 3.6; install torch 2.11 or newer with its Triton"
    return None
