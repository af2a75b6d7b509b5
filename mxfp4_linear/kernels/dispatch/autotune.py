"""On a card that the rules were not measured on, warm-up times each backend's first choice.

The winners go into the tuning file, and so do the cases that the rules keep. So a model is timed
once on a card. All warm-ups of a process share one minute.
"""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from time import monotonic

import torch

from mxfp4_linear.errors import FallbackWarning, MXFP4Error
from mxfp4_linear.kernels.dispatch import guard, planning, selftest, tuning
from mxfp4_linear.kernels.dispatch.choose import plan_of
from mxfp4_linear.kernels.dispatch.stopwatch import Stopwatch
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.weights.packed import ScaleSpread

VARIABLE = "MXFP4_LINEAR_AUTOTUNE"
MAX_SECONDS = 60.0
_MEASURED_CARDS = ("sm_90",)
# Engines warm up one layer at a time, so each kind of call leaves time for those still to come.
_SHARE_OF_ONE_KIND = 1 / 3
_COARSE_BUCKETS = (1, 64, 1024, 16, 256, 4096)


class _Budget:
    """A compilation cannot be interrupted, so none starts unless the longest so far would fit."""

    def __init__(self) -> None:
        self.left, self.longest_step = MAX_SECONDS, 0.0
        self._latest = monotonic()

    def resume(self) -> None:
        self._latest = monotonic()

    def charge(self) -> float:
        """Take off the time since the last call, and return it."""
        seconds = monotonic() - self._latest
        self._latest += seconds
        self.left -= seconds
        return seconds

    def allows_a_step(self) -> bool:
        self.longest_step = max(self.longest_step, self.charge())
        return self.left > 2 * self.longest_step


_budget = _Budget()
_seen: set[Problem] = set()


def is_on(architecture: Architecture) -> bool:
    setting = os.environ.get(VARIABLE, "")
    if setting not in ("", "on", "off"):
        raise MXFP4Error(f"{VARIABLE} is {setting!r}; use 'on' or 'off'")
    if setting == "off" or os.environ.get(planning.BACKEND_VARIABLE):
        return False
    is_gpu = architecture.is_amd or architecture.is_nvidia
    return is_gpu and (setting == "on" or architecture.name not in _MEASURED_CARDS)


def tune_new(problems: Iterable[Problem], device: torch.device) -> None:
    """Time those that the tuning file does not have. `device` must be current."""
    kinds: dict[Problem, list[Problem]] = {}
    for problem in problems if _can_time(device) else ():
        ordinary = replace(problem, spread=ScaleSpread.FITS_FLOAT8)  # as `tune` times them
        if ordinary not in _seen and is_on(problem.architecture):
            _seen.add(ordinary)
            kinds.setdefault(replace(ordinary, tokens=1), []).append(ordinary)
    for kind, buckets in kinds.items():
        try:
            _tune_kind(kind.architecture, sorted(buckets, key=lambda each: each.tokens), device)
        except Warning:  # the user asked for it to be an error
            raise
        except Exception as error:  # The rules' plans work without a timing, whatever stopped it.
            cause = selftest.summarize_error(error)
            _warn(f"mxfp4_linear could not time its kernels, so its rules choose them: {cause}")
    if kinds:
        planning.forget_tuning()


def _tune_kind(architecture: Architecture, buckets: list[Problem], device: torch.device) -> None:
    def untimed() -> list[Problem]:
        table = tuning.read(architecture) if tuning.path_for(architecture).exists() else {}
        return [each for each in buckets if tuning.Key.of(each) not in table]

    if not untimed():
        return
    _budget.resume()
    # Of ranks that start together, one times and the others wait. So all run the same kernels.
    with tuning.locked(architecture, "timing"):
        _budget.charge()
        problems, winners = untimed(), {}
        reserved = (1 - _SHARE_OF_ONE_KIND) * _budget.left
        for problem in _coarse_to_fine(problems):
            if not _budget.allows_a_step() or _budget.left <= reserved:
                break
            if backend := _fastest_backend(problem, device):
                winners[problem.tokens] = backend
        _budget.charge()
        choices = {tuning.Key.of(each): _choice(each, winners) for each in problems}
        if choices:
            tuning.update(architecture, choices)


def _coarse_to_fine(problems: Sequence[Problem]) -> Iterator[Problem]:
    """A few sizes from all over the range, and then always the one furthest from those taken."""
    places = {problem.tokens: place for place, problem in enumerate(problems)}
    taken = [places[tokens] for tokens in _COARSE_BUCKETS if tokens in places]
    while rest := [place for place in places.values() if place not in taken]:
        taken.append(max(rest, key=lambda new: min((abs(new - old) for old in taken), default=0)))
    return (problems[place] for place in taken)


def _fastest_backend(problem: Problem, device: torch.device) -> str | None:
    """Return None if there was no time to find out."""
    by_rules = planning.plan_by_rules(problem)
    plans = dict.fromkeys([by_rules, *planning.first_choices(problem)])
    if len(plans) == 1:
        return by_rules.backend
    stopwatch = Stopwatch(problem, device)
    for plan in plans:
        if not _budget.allows_a_step():
            return None
        try:
            stopwatch.time(plan, guard.checked(problem, plan, device))
        except guard.Rejected as reason:
            _warn(f"mxfp4_linear does not use its {plan.backend} backend: {reason}")
    return stopwatch.winner(by_rules).backend


def _choice(problem: Problem, winners: dict[int, str]) -> tuning.Choice:
    """A size that there was no time for follows its timed neighbours, if both agree."""
    below = max((tokens for tokens in winners if tokens <= problem.tokens), default=0)
    above = min((tokens for tokens in winners if tokens >= problem.tokens), default=0)
    backend = winners.get(below) if winners.get(below) == winners.get(above) else None
    if backend is None or backend not in {plan.backend for plan in planning.first_choices(problem)}:
        return tuning.RULES
    is_rules_own = backend == planning.plan_by_rules(problem).backend
    return tuning.RULES if is_rules_own else tuning.Choice.of(plan_of(backend, problem))


def _can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=1)
