"""The `cuda` backend: a decode kernel for Ampere and later, and `wgmma` GEMMs for Hopper."""

import torch

from mxfp4_linear.kernels.cuda.launch import CudaLauncher
from mxfp4_linear.kernels.cuda.plans import CudaPlan
from mxfp4_linear.kernels.cuda.rules import ranked_plans
from mxfp4_linear.kernels.problem import Architecture, Launcher, Plan, Problem
from mxfp4_linear.kernels.runtime import nvidia


def plan(problem: Problem) -> Plan:
    return ranked_plans(problem)[0]


def candidates(problem: Problem) -> tuple[CudaPlan, ...]:
    return ranked_plans(problem)


def missing(architecture: Architecture) -> str | None:
    if not architecture.is_nvidia:
        return f"it needs an NVIDIA GPU, not {architecture.name}"
    try:
        nvidia.nvrtc()
    except OSError as error:
        return f"NVRTC, which comes with PyTorch's CUDA builds, does not load ({error})"
    return None


def prepare(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    assert isinstance(plan, CudaPlan)
    return CudaLauncher(problem, plan, device)
