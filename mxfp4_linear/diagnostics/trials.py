"""What `report` times: the rules' plan for each shape, its peers, and then other plans."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mxfp4_linear.bench import ours
from mxfp4_linear.bench.contenders import (
    AITER,
    BASELINE,
    PLAIN_READ,
    Contender,
    contenders_for,
)
from mxfp4_linear.bench.measure import measure
from mxfp4_linear.bench.shapes import CONTEST, LLAMA_3_8B, SETS, AnyShape
from mxfp4_linear.diagnostics.diagnosis import Finding, describe_plan
from mxfp4_linear.kernels.dispatch import execute, selftest
from mxfp4_linear.kernels.dispatch.choose import backend_module, choose_plan, plan_of, refusal
from mxfp4_linear.kernels.problem import Plan, Problem
from mxfp4_linear.operation import SCHEMES, Operation

SHAPES: Sequence[AnyShape] = (*CONTEST, *LLAMA_3_8B, *SETS["experts"])
QUICK_SHAPES: Sequence[AnyShape] = (CONTEST[1], SETS["experts"][-5])
_CANDIDATES = 4  # of each backend
_MAX_CHECKED_TOKENS = 300


@dataclass(frozen=True)
class PeerTrial:
    shape: AnyShape
    contender: Contender

    def described(self) -> dict[str, Any]:
        return {"shape": str(self.shape), "tokens": self.shape.m, "peer": self.contender.name}

    def __call__(self, device: torch.device) -> Finding:
        return _timed(self.shape, self.contender, device)


@dataclass(frozen=True)
class PlanTrial:
    shape: AnyShape
    problem: Problem
    plan: Plan
    by_rules: bool

    def described(self) -> dict[str, Any]:
        return {
            "shape": str(self.shape),
            "tokens": self.shape.m,
            "kind": "experts" if self.problem.routing else "layers",
            "scheme": self.problem.operation.scheme.name,
            "backend": self.plan.backend,
            "plan": describe_plan(self.plan),
            "by_rules": self.by_rules,
        }

    def __call__(self, device: torch.device) -> Finding:
        shape, problem, plan = self.shape, self.problem, self.plan
        try:
            launch = backend_module(plan.backend).prepare(problem, plan, device)
            selftest.check(problem, launch, min(shape.m, _MAX_CHECKED_TOKENS), device)
        except Exception as error:  # A compiler or a foreign library may raise anything.
            return Finding("FAILED", selftest.summarize_error(error))
        build = partial(ours.launched_experts if problem.routing else ours.launched_layer, launch)
        return _timed(shape, Contender(plan.backend, type(shape), build, problem.operation), device)


def trials_of(
    backends: Sequence[str], device: torch.device, quick: bool
) -> list[PeerTrial | PlanTrial]:
    """List them by what they teach, so that only the least promising plans miss a deadline."""
    if set(backends) <= {"reference", "cpu"}:  # `bench` times a CPU
        return []
    architecture = execute.architecture_of(device)
    peers = [
        c for c in contenders_for(device, [], False) if c.name in (BASELINE, AITER, PLAIN_READ)
    ]
    firsts: list[PeerTrial | PlanTrial] = []
    others = []
    for shape in QUICK_SHAPES if quick else SHAPES:
        firsts += (PeerTrial(shape, peer) for peer in peers if peer.kind is type(shape))
        for scheme in SCHEMES.values():
            (problem,) = ours.problems_of(shape, Operation(scheme), architecture)
            by_rules = choose_plan(problem, backends)
            if by_rules.backend != "reference":
                firsts.append(PlanTrial(shape, problem, by_rules, True))
                plans = [plan for plan in _plans(problem, backends) if plan != by_rules]
                plans = plans[:1] if quick else plans
                others.append([PlanTrial(shape, problem, p, False) for p in plans])
    return [*firsts, *_in_turns(others)]


def _plans(problem: Problem, backends: Sequence[str]) -> list[Plan]:
    rankings = [
        [plan_of(name, problem), *backend_module(name).candidates(problem)[:_CANDIDATES]]
        for name in backends
        if name != "reference" and not refusal(name, problem)
    ]
    return list(dict.fromkeys(_in_turns(rankings)))


def _in_turns(rankings: Sequence[Sequence[Any]]) -> Iterator[Any]:
    """Every first, then every second, and so on."""
    return (each for rank in itertools.zip_longest(*rankings) for each in rank if each is not None)


def _timed(shape: AnyShape, contender: Contender, device: torch.device) -> Finding:
    result = measure(shape, [contender], device)
    if contender.name in result.failures:
        return Finding("FAILED", result.failures[contender.name])
    return Finding("ok", microseconds=round(result.microseconds[contender.name], 2))
