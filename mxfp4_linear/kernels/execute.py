"""Run a call: find its plan, prepare the kernel once, and launch it."""

import os
import warnings
from contextlib import AbstractContextManager, nullcontext

import torch

from mxfp4_linear.errors import FallbackWarning, naming
from mxfp4_linear.format import Scheme
from mxfp4_linear.kernels.dispatch import backend_module, choose_plan, ranked_backends
from mxfp4_linear.kernels.problem import (
    Launcher,
    Plan,
    Problem,
    Unsupported,
    architecture_of,
    token_bucket,
)
from mxfp4_linear.weights.packed import PackedWeight, ScaleSpread

BACKEND_VARIABLE = "MXFP4_LINEAR_BACKEND"

_launchers: dict[tuple[object, ...], Launcher] = {}


def run(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, scheme: Scheme, rotate: bool
) -> torch.Tensor:
    """Compute the layer for a checked `[M, K]` input. Every eager call takes this path."""
    tokens = x.shape[0]
    if tokens == 0 or weight.n == 0:
        return x.new_empty((tokens, weight.n))
    if not x.is_contiguous() or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    if bias is not None and not bias.is_contiguous():
        bias = bias.contiguous()
    launch = launcher_for(tokens, x.dtype, weight, bias, scheme, rotate)
    if x.is_cuda and x.get_device() != torch.cuda.current_device():
        with torch.cuda.device(x.device):
            return launch(x, weight, bias)
    return launch(x, weight, bias)


def launcher_for(
    tokens: int,
    dtype: torch.dtype,
    weight: PackedWeight,
    bias: torch.Tensor | None,
    scheme: Scheme,
    rotate: bool,
) -> Launcher:
    """Return the launcher of a call, compiling it the first time."""
    device = weight.codes.device
    # A plain tuple, because building and hashing a Problem on every call would cost microseconds.
    key = (
        *(device, token_bucket(tokens), dtype, weight.n, weight.k, weight.spread),
        *(None if bias is None else bias.dtype, scheme, rotate, os.environ.get(BACKEND_VARIABLE)),
    )
    launcher = _launchers.get(key)
    if launcher is None:
        problem = problem_for(tokens, dtype, weight, bias, scheme, rotate)
        plan = plan_for(problem)
        with _current(device):
            launcher = _launchers[key] = backend_module(plan.backend).prepare(problem, plan, device)
    return launcher


def problem_for(
    tokens: int,
    dtype: torch.dtype,
    weight: PackedWeight,
    bias: torch.Tensor | None,
    scheme: Scheme,
    rotate: bool,
) -> Problem:
    return Problem(
        architecture=architecture_of(weight.codes.device),
        scheme=scheme,
        tokens=token_bucket(tokens),
        n=weight.n,
        k=weight.k,
        dtype=dtype,
        bias_dtype=None if bias is None else bias.dtype,
        rotate=rotate,
        spread=ScaleSpread(weight.spread),
    )


def plan_for(problem: Problem) -> Plan:
    """Dispatch among the backends that this machine can run, and announce any step down."""
    if forced := os.environ.get(BACKEND_VARIABLE):
        with naming(f"{BACKEND_VARIABLE}={forced}"):
            backend = backend_module(forced)
            if lacking := backend.missing(problem.architecture):
                raise Unsupported(f"{lacking}; unset the variable to let dispatch choose")
            return backend.plan(problem)
    ranking = ranked_backends(problem)
    lacks = {name: backend_module(name).missing(problem.architecture) for name in ranking}
    plan = choose_plan(problem, usable=[name for name in ranking if not lacks[name]])
    if plan.backend != ranking[0]:
        reason = lacks[ranking[0]] or _refusal(ranking[0], problem)
        warnings.warn(
            f"mxfp4_linear uses its slower {plan.backend} backend, not {ranking[0]}: {reason}",
            FallbackWarning,
            stacklevel=1,
        )
    return plan


def forget_launchers() -> None:
    """Make the next call of each shape dispatch again."""
    _launchers.clear()


def _refusal(backend: str, problem: Problem) -> str | None:
    try:
        backend_module(backend).plan(problem)
    except Unsupported as reason:
        return str(reason)
    return None


def _current(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
