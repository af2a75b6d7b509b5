"""Choose a plan for a problem. Pure: it needs no GPU and times nothing."""

import importlib
from collections.abc import Collection
from typing import cast

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels import hip
from mxfp4_linear.kernels.dispatch.tuning import Choice
from mxfp4_linear.kernels.problem import Backend, Plan, Problem, Unsupported

BACKENDS = ("reference", "triton", "hip", "aiter", "cuda", "cpu")

# gfx942 has only hip's kernel for a few tokens, which decodes the weights again for each 32.
_HIP_DECODE_TOKENS = 32
# Up to here vLLM too prefers Triton's kernels to aiter's assembly.
_AITER_ABOVE_TOKENS = 64
_CUDA_DECODE_TOKENS = 32


def backend_module(name: str) -> Backend:
    if name not in BACKENDS:
        raise MXFP4Error(f"unknown backend {name!r}; use one of {', '.join(BACKENDS)}")
    return cast(Backend, importlib.import_module(f"mxfp4_linear.kernels.{name}"))


def ranked_backends(problem: Problem) -> list[str]:
    """List the backends worth trying for a problem, the fastest first."""
    if problem.architecture.is_nvidia:
        return ["cuda"] * _suits_cuda(problem) + ["triton", "reference"]
    if not problem.architecture.is_amd:
        return ["cpu"] * (problem.architecture.name == "cpu") + ["reference"]
    specialists = ["aiter"] * _suits_aiter(problem) + ["hip"] * _suits_hip(problem)
    return [name for name in specialists if not refusal(name, problem)] + ["triton", "reference"]


def _suits_cuda(problem: Problem) -> bool:
    """Its kernels are made for Hopper. Only the plain one for decode runs on Ampere and Ada."""
    capability, operation = problem.architecture.capability, problem.operation
    is_plain = operation.features <= {"rotate"} and not operation.scheme.scales_tokens
    return capability == 90 or (
        80 <= capability < 90 and is_plain and problem.tokens <= _CUDA_DECODE_TOKENS
    )


def _suits_hip(problem: Problem) -> bool:
    return problem.architecture.name == "gfx950" or problem.tokens <= _HIP_DECODE_TOKENS


def _suits_aiter(problem: Problem) -> bool:
    """Its assembly has been timed on the card, so it keeps the prefill that it can compute."""
    return problem.tokens > _AITER_ABOVE_TOKENS and not hip.is_decode(problem)


def plan_of(backend: str, problem: Problem) -> Plan:
    """Return a backend's own choice, or raise `Unsupported`."""
    module = backend_module(backend)
    module.SUPPORT.check(problem)
    return module.plan(problem)


def refusal(backend: str, problem: Problem) -> str | None:
    """Say why a backend cannot compute a problem, if it cannot."""
    try:
        plan_of(backend, problem)
    except Unsupported as reason:
        return str(reason)
    return None


def accepted_plan(problem: Problem, choice: Choice) -> Plan | None:
    """Return the plan that a tuning file names, if its backend accepts it for this problem."""
    if choice.backend not in BACKENDS or refusal(choice.backend, problem):
        return None
    module = backend_module(choice.backend)
    plan = choice.as_plan(module.PLANS)
    return plan if plan and module.accepts(problem, plan) else None


def choose_plan(problem: Problem, usable: Collection[str] = BACKENDS) -> Plan:
    """Return the plan of the best backend, among the `usable` ones, that supports the problem."""
    reasons = []
    for name in ranked_backends(problem):
        if name in usable:
            try:
                return plan_of(name, problem)
            except Unsupported as reason:
                reasons.append(f"{name}: {reason}")
    raise Unsupported(f"no backend can run this call ({'; '.join(reasons)})")
