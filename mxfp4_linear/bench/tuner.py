"""Find the fastest plan for a problem by timing the candidates on the card."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.dispatch import planning, selftest
from mxfp4_linear.kernels.dispatch.choose import BACKENDS, backend_module, plan_of, refusal
from mxfp4_linear.kernels.dispatch.sample import Sample
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem, Routing
from mxfp4_linear.kernels.runtime import timing
from mxfp4_linear.operation import ACTIVATIONS, Operation, scheme_named
from mxfp4_linear.weights.checkpoints.served_shapes import ExpertsShape, LayerShape
from mxfp4_linear.weights.packed import N_MULTIPLE

_LEAST_GAIN = 1.03  # A smaller one may be noise.
# Compiling takes most of the time, so a backend whose own choice is this far behind gets no more.
_HOPELESS = 1.5
_PLANS_WORTH_TIMING = 12  # of each backend
_MOST_TURNS = 32  # of the routing, each to other experts
_FEWEST_CALLS = 8  # in a graph, so that its own launch counts for little


@dataclass
class Outcome:
    by_rules: Plan
    best: Plan
    microseconds: dict[Plan, float] = field(default_factory=dict)
    failures: dict[Plan, str] = field(default_factory=dict)


def layer_problems(
    shape: LayerShape, architecture: Architecture, dtype: torch.dtype
) -> list[Problem]:
    """The calls that a dense layer gets, at one token."""
    scheme = scheme_named(shape.scheme)
    operation = Operation(scheme, shape.rotate, shape.static_scale and scheme.scales_tokens)
    plain = Problem(
        architecture, operation, 1, shape.n, shape.k, dtype, dtype if shape.has_bias else None
    )
    problems = [plain]
    if shape.is_gate_up and shape.n % (2 * N_MULTIPLE) == 0:
        operation = operation._replace(activation=ACTIVATIONS["silu"])  # stands for any function
        problems.append(replace(plain, operation=operation, n=shape.n // 2))
    if shape.follows_norm:
        normed = operation._replace(norm=True, residual=True)
        problems.append(replace(problems[-1], operation=normed))
    return problems


def experts_problem(shape: ExpertsShape, architecture: Architecture, dtype: torch.dtype) -> Problem:
    assert shape.top_k
    is_static = shape.operation.static_scale and shape.operation.scheme.scales_tokens
    operation = shape.operation._replace(static_scale=is_static)
    problem = Problem(architecture, operation, 1, shape.inner, shape.hidden, dtype)
    routing = Routing(shape.experts, shape.top_k)
    return replace(problem, bias_dtype=dtype if shape.has_bias else None, routing=routing)


class Tuner:
    """Times plans on copies of random operands that overflow the cache."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def tune(self, problem: Problem) -> Outcome:
        """A plan wins only if it is right, and clearly faster than the rules' in two timings."""
        by_rules = planning.plan_by_rules(problem)
        outcome = Outcome(by_rules, best=by_rules)
        times, launchers, calls = outcome.microseconds, {}, self._calls(problem)
        for plan in self._plans_to_time(problem, outcome):
            try:
                launchers[plan] = backend_module(plan.backend).prepare(problem, plan, self._device)
                selftest.check(problem, launchers[plan], problem.tokens, self._device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A compiler or a foreign library may raise anything.
                outcome.failures[plan] = selftest.summarize_error(error)
            else:
                times[plan] = _time(launchers[plan], calls)

        fastest = min(times, key=times.__getitem__, default=by_rules)
        if by_rules in times and times[by_rules] > _LEAST_GAIN * times[fastest]:
            for plan in (by_rules, fastest):  # The least of many timings is biased low.
                times[plan] = _time(launchers[plan], calls)
        if by_rules not in times or times[by_rules] > _LEAST_GAIN * times[fastest]:
            outcome.best = fastest
        return outcome

    def _plans_to_time(self, problem: Problem, outcome: Outcome) -> Iterator[Plan]:
        """Each backend's own choice, and then the other candidates of those that came close."""
        names = [
            name
            for name in BACKENDS
            if name != "reference" or outcome.by_rules.backend == name
            if not planning.obstacle(name, problem.architecture) and not refusal(name, problem)
        ]
        choices = [plan_of(name, problem) for name in names]
        yield from choices
        times = outcome.microseconds
        limit = _HOPELESS * min(times.values(), default=0)
        for choice in choices:
            if times.get(choice, 0) <= limit:
                others = backend_module(choice.backend).candidates(problem)[:_PLANS_WORTH_TIMING]
                yield from (plan for plan in others if plan != choice)

    def _calls(self, problem: Problem) -> list[tuple[Any, ...]]:
        """The arguments of each call in a timed graph."""
        sample = Sample.draw(problem, problem.tokens, self._device)
        x = sample.x.normal_(generator=torch.Generator(self._device).manual_seed(0))
        tensors = [each for each in tree_leaves(sample.operands) if isinstance(each, torch.Tensor)]
        size = sum(each.nbytes for each in tensors if each.dtype == torch.uint8)
        copies = timing.copies_to_cover_cache(size, self._device)
        calls = [
            (x, *tree_map_only(torch.Tensor, _own_weights, sample.operands)) for _ in range(copies)
        ]
        if problem.routing:  # A few tokens read few experts, so each call must choose others.
            experts, (index, factors) = problem.routing.experts, sample.routing
            turns = min(ceil_div(experts, index.numel()), _MOST_TURNS)
            calls = [
                (x, call[1], (index + turn * index.numel()) % experts, factors)
                for turn in range(turns)
                for call in calls
            ]
        return calls * ceil_div(_FEWEST_CALLS, len(calls))


def _own_weights(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.dtype == torch.uint8 else tensor


def _time(launch: Launcher, calls: list[tuple[Any, ...]]) -> float:
    return timing.microseconds_per_call([partial(launch, *call) for call in calls])
