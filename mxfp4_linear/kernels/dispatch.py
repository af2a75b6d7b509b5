"""Choose a plan for a problem. Pure: it needs no GPU and times nothing."""

import importlib.util
from collections.abc import Collection
from typing import cast

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels.problem import Backend, Plan, Problem, Unsupported

BACKENDS = tuple(
    name
    for name in ("reference", "triton", "hip", "aiter", "cuda")
    if importlib.util.find_spec(f"mxfp4_linear.kernels.{name}")
)


def backend_module(name: str) -> Backend:
    if name not in BACKENDS:
        raise MXFP4Error(f"unknown backend {name!r}; use one of {', '.join(BACKENDS)}")
    return cast(Backend, importlib.import_module(f"mxfp4_linear.kernels.{name}"))


def ranked_backends(problem: Problem) -> list[str]:
    """List the backends worth trying for a problem, the fastest first."""
    ranking = []
    if problem.architecture.is_nvidia:
        ranking += ["cuda", "triton"]
    elif problem.architecture.is_amd:
        ranking += ["triton"]
    return [name for name in ranking if name in BACKENDS] + ["reference"]


def choose_plan(problem: Problem, usable: Collection[str] = BACKENDS) -> Plan:
    """Return the plan of the best backend, among the `usable` ones, that supports the problem."""
    reasons = []
    for name in ranked_backends(problem):
        if name in usable:
            try:
                return backend_module(name).plan(problem)
            except Unsupported as reason:
                reasons.append(f"{name}: {reason}")
    raise Unsupported(f"no backend can run this call ({'; '.join(reasons)})")
