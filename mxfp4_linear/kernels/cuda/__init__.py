"""The `cuda` backend: a decode kernel for Ampere and later, and `wgmma` GEMMs for Hopper."""

import torch

from mxfp4_linear.kernels.cuda.decode import DecodePlan, WholeTokensPlan
from mxfp4_linear.kernels.cuda.experts import FewPairsPlan
from mxfp4_linear.kernels.cuda.gemm import GemmPlan, ScratchSplitPlan
from mxfp4_linear.kernels.cuda.launch import DenseLauncher, ExpertsLauncher
from mxfp4_linear.kernels.cuda.plans import CudaPlan
from mxfp4_linear.kernels.cuda.programs import ROUNDINGS
from mxfp4_linear.kernels.cuda.rules import ranked_plans
from mxfp4_linear.kernels.cuda.stream import StreamPlan
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem, Support
from mxfp4_linear.kernels.runtime import nvidia

SUPPORT = Support(
    ROUNDINGS,
    features=("rotate", "static_scale", "activation", "norm", "residual", "weighs_input"),
    experts=True,
)
PLANS = (DecodePlan, WholeTokensPlan, FewPairsPlan, GemmPlan, ScratchSplitPlan, StreamPlan)


def plan(problem: Problem) -> Plan:
    return ranked_plans(problem)[0]


def candidates(problem: Problem) -> tuple[CudaPlan, ...]:
    return ranked_plans(problem)


def accepts(problem: Problem, plan: Plan) -> bool:
    return isinstance(plan, CudaPlan) and plan.is_valid(problem)


def missing(architecture: Architecture) -> str | None:
    if not architecture.is_nvidia:
        return f"it needs an NVIDIA GPU, not {architecture.name}"
    try:
        nvidia.nvrtc()
    except OSError as error:
        return f"NVRTC or cuda-bindings, which come with CUDA builds of torch, is missing ({error})"
    return None


def prepare(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    assert isinstance(plan, CudaPlan)
    return (ExpertsLauncher if problem.routing else DenseLauncher)(problem, plan, device)
