"""The `cpu` backend: C++ that the host's compiler builds on first use. See docs/cpu.md."""

import functools
import warnings
from dataclasses import dataclass
from typing import ClassVar

import torch

from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels.cpu import library
from mxfp4_linear.kernels.cpu.launch import make_launcher
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem, Support, Unsupported
from mxfp4_linear.kernels.runtime.compiler import CompileError
from mxfp4_linear.operation import W4A4, W4A8, W4A16
from mxfp4_linear.weights.packed import ScaleSpread


@dataclass(frozen=True)
class CpuPlan(Plan):
    backend: ClassVar[str] = "cpu"
    kernel: ClassVar[str] = "linear"

    instruction_set: str


SUPPORT = Support(
    (W4A4, W4A8, W4A16),
    features=("rotate", "static_scale", "activation", "norm", "residual", "weighs_input"),
    experts=True,
)
PLANS = (CpuPlan,)


def plan(problem: Problem) -> Plan:
    return candidates(problem)[0]


def candidates(problem: Problem) -> list[Plan]:
    if problem.architecture.name != "cpu":
        raise Unsupported(f"its kernels are for a CPU, not {problem.architecture.name}")
    return list(map(CpuPlan, library.usable_instruction_sets()))


def accepts(problem: Problem, plan: Plan) -> bool:
    return plan in candidates(problem)


@functools.cache
def missing(architecture: Architecture) -> str | None:
    if architecture.name != "cpu":
        return f"it runs on a CPU, not {architecture.name}"
    try:
        library.kernel(library.usable_instruction_sets()[0])
    except (OSError, CompileError) as error:
        lines = str(error).splitlines()
        return " ".join([lines[0], *[line for line in lines[1:] if "error" in line][:1]])
    return None


def prepare(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    assert isinstance(plan, CpuPlan)
    if problem.spread > ScaleSpread.FITS_FLOAT16:
        _warn(
            f"a layer of N = {problem.n}, K = {problem.k} has rows whose scales lie more than 2^24 "
            "apart; mxfp4_linear sums those rows in a slower float64 loop"
        )
    if not library.thread_pool() and torch.get_num_threads() > 1:
        _warn("this build of torch has no OpenMP, so mxfp4_linear's CPU kernels use one thread")
    return make_launcher(problem, plan.instruction_set)


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=1)
