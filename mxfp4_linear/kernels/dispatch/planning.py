"""The plan that this process runs: forced, tuned or by rule, among the backends that work here."""

import functools
import os
import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from mxfp4_linear.errors import FallbackWarning, MXFP4Error, naming
from mxfp4_linear.kernels.dispatch import guard, tuning
from mxfp4_linear.kernels.dispatch.choose import (
    BACKENDS,
    accepted_plan,
    backend_module,
    choose_plan,
    plan_of,
    ranked_backends,
    refusal,
)
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import (
    Launcher,
    Plan,
    Problem,
    Unsupported,
)
from mxfp4_linear.operation import Operation
from mxfp4_linear.weights.packed import ScaleSpread

BACKEND_VARIABLE = "MXFP4_LINEAR_BACKEND"

_announced: set[str] = set()


def plan_for(problem: Problem) -> Plan:
    """Return the forced backend's plan, or else the tuned one, or else that of the rules."""
    tuned = _tuned_plan(problem)
    if forced := os.environ.get(BACKEND_VARIABLE):
        with naming(f"{BACKEND_VARIABLE}={forced}"):
            if lacking := obstacle(forced, problem.architecture):
                raise Unsupported(f"{lacking}; unset the variable to let dispatch choose")
            return tuned if tuned and tuned.backend == forced else plan_of(forced, problem)
    if tuned is not None and not guard.failure_of(tuned.backend):
        if not (lacking := obstacle(tuned.backend, problem.architecture)):
            return tuned
        _warn(f"mxfp4_linear cannot use its tuned {tuned.backend} plans: {lacking}")
    return plan_by_rules(problem)


def plan_by_rules(problem: Problem, without: Collection[str] = ()) -> Plan:
    """Dispatch among the backends that this machine can run, and announce any step down."""
    # The guard announces its own failures, and aiter is optional.
    ranking = [
        name
        for name in ranked_backends(problem)
        if name not in without and not guard.failure_of(name)
        if name != "aiter" or not obstacle(name, problem.architecture)
    ]
    lacks = {name: obstacle(name, problem.architecture) for name in ranking}
    plan = choose_plan(problem, usable=[name for name in ranking if not lacks[name]])
    last = guard.LAST_RESORT
    if plan.backend == "reference" and guard.failure_of(last) and not refusal(last, problem):
        return _any_other_kernel(problem, without)
    if plan.backend != ranking[0]:
        _warn_step_down(plan, ranking[0], lacks[ranking[0]] or refusal(ranking[0], problem))
    return plan


def obstacle(backend: str, architecture: Architecture) -> str | None:
    """Say what keeps a backend from running in this process, if anything does."""
    return backend_module(backend).missing(architecture) or guard.failure_of(backend)


def first_choices(problem: Problem) -> list[Plan]:
    """The own choice of each backend that has kernels for the problem, and works here."""
    return [
        plan_of(name, problem)
        for name in BACKENDS
        if name != "reference"
        if not obstacle(name, problem.architecture) and not refusal(name, problem)
    ]


def ours_beat_the_engines(experts: Problem) -> bool | None:
    """Whether `tune` found our kernels for this block faster than aiter's, if it has timed both."""
    choice = _stored_choice(replace(experts, tokens=0))
    return choice == tuning.OURS if choice in (tuning.OURS, tuning.ENGINE) else None


def prepare(problem: Problem, device: torch.device, plan: Plan | None = None) -> Launcher:
    """Prepare the first plan that the guard lets pass."""
    plan, rejected = plan or plan_for(problem), []
    while True:
        try:
            return guard.prepare(problem, plan, device)
        except guard.Rejected as reason:
            if forced := os.environ.get(BACKEND_VARIABLE):
                raise Unsupported(f"{BACKEND_VARIABLE}={forced}: {reason}") from reason
            rejected.append(plan.backend)
            plan = plan_by_rules(problem, without=rejected)
            _warn_step_down(plan, rejected[-1], str(reason))


def forced_backend_fuses(operation: Operation) -> bool:
    """Dispatch always has a kernel that fuses, but a forced backend may need the steps apart."""
    forced = os.environ.get(BACKEND_VARIABLE, "")
    if forced not in BACKENDS:
        return True
    steps = operation.features & {"activation", "norm", "residual"}
    if lacking := steps.difference(backend_module(forced).SUPPORT.features):
        _warn(f"mxfp4_linear runs unfused: {forced} has no {', '.join(sorted(lacking))}")
    return not lacking


def forget_tuning() -> None:
    _tuning_table.cache_clear()
    _announced.clear()


def _any_other_kernel(problem: Problem, without: Collection[str]) -> Plan:
    """The last resort has failed its check, and the reference is too slow to serve unasked."""
    for name in guard.GUARDED_BACKENDS:
        if not (name in without or obstacle(name, problem.architecture) or refusal(name, problem)):
            return plan_of(name, problem)
    raise Unsupported(
        f"no kernel for this call works on this card. {guard.LAST_RESORT}: "
        f"{guard.failure_of(guard.LAST_RESORT)}. {BACKEND_VARIABLE}=reference runs, slowly"
    )


def _stored_choice(problem: Problem) -> tuning.Choice | None:
    if not (problem.architecture.is_amd or problem.architecture.is_nvidia):
        return None
    path = tuning.path_for(problem.architecture)
    return _tuning_table(problem.architecture, path).get(tuning.Key.of(problem))


def _tuned_plan(problem: Problem) -> Plan | None:
    choice = _stored_choice(problem)
    if choice is None or choice == tuning.RULES:
        return None
    plan, path = accepted_plan(problem, choice), tuning.path_for(problem.architecture)
    # Plans are tuned on ordinary scales, and a layer with others may need another kernel.
    if plan is None and problem.spread == ScaleSpread.FITS_FLOAT8:
        _warn(
            f"the tuning file {path} names plans that this release does not offer, so the rules "
            "choose those; run `mxfp4-linear tune` again"
        )
    return plan


@functools.cache
def _tuning_table(architecture: Architecture, path: Path) -> tuning.Table:
    """`path` is only part of the cache's key."""
    try:
        return tuning.read(architecture)
    except MXFP4Error as error:
        _warn(f"mxfp4_linear ignores {error}")
        return {}


def _warn_step_down(plan: Plan, preferred: str, reason: str | None) -> None:
    message = f"mxfp4_linear uses its slower {plan.backend} backend, not {preferred}: {reason}"
    if message not in _announced:
        _warn(message)
    if preferred == "cpu":  # It lacks the same thing for every shape.
        _announced.add(message)


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=1)
