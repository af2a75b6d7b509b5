"""Find the fastest plan for a problem by timing the candidates on the card."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from mxfp4_linear.checkpoints.served_shapes import ExpertsShape, LayerShape
from mxfp4_linear.kernels.dispatch import planning, selftest
from mxfp4_linear.kernels.dispatch.choose import backend_module
from mxfp4_linear.kernels.dispatch.stopwatch import Stopwatch
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Plan, Problem, Routing
from mxfp4_linear.operation import ACTIVATIONS, Operation, scheme_named
from mxfp4_linear.weights.packed import N_MULTIPLE

# Compiling takes most of the time, so a backend whose own choice is this far behind gets no more.
_HOPELESS = 1.5
_PLANS_WORTH_TIMING = 12  # of each backend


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
        by_rules, stopwatch = planning.plan_by_rules(problem), Stopwatch(problem, self._device)
        outcome = Outcome(by_rules, by_rules, stopwatch.microseconds)
        for plan in self._plans_to_time(problem, outcome):
            try:
                launch = backend_module(plan.backend).prepare(problem, plan, self._device)
                selftest.check(problem, launch, problem.tokens, self._device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A compiler or a foreign library may raise anything.
                outcome.failures[plan] = selftest.summarize_error(error)
            else:
                stopwatch.time(plan, launch)
        outcome.best = stopwatch.winner(by_rules)
        return outcome

    def _plans_to_time(self, problem: Problem, outcome: Outcome) -> Iterator[Plan]:
        """Each backend's own choice, and then the other candidates of those that came close."""
        choices = dict.fromkeys([outcome.by_rules, *planning.first_choices(problem)])
        yield from choices
        times = outcome.microseconds
        limit = _HOPELESS * min(times.values(), default=0)
        for choice in choices:
            if times.get(choice, 0) <= limit:
                others = backend_module(choice.backend).candidates(problem)[:_PLANS_WORTH_TIMING]
                yield from (plan for plan in others if plan != choice)
