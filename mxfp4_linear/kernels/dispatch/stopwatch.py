"""Time any launcher of a problem, on copies of random operands that overflow the cache."""

from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.dispatch.sample import Sample
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem
from mxfp4_linear.kernels.runtime import timing

MIN_GAIN = 1.03  # A smaller one may be noise.
_MAX_ROUTINGS = 32  # each to other experts
_MIN_CALLS = 8  # in a graph, so that its own launch counts for little


class Stopwatch:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.calls = _calls(problem, device)
        self.microseconds: dict[Plan, float] = {}
        self._launchers: dict[Plan, Launcher] = {}

    def time(self, plan: Plan, launch: Launcher) -> None:
        self._launchers[plan] = launch
        calls = [partial(launch, *call) for call in self.calls]
        self.microseconds[plan] = timing.microseconds_per_call(calls)

    def winner(self, by_rules: Plan) -> Plan:
        """Another plan must be clearly faster than the rules' in two timings."""
        times = self.microseconds
        fastest = min(times, key=times.__getitem__, default=by_rules)
        if by_rules not in times:
            return fastest
        if times[by_rules] > MIN_GAIN * times[fastest]:
            for plan in (by_rules, fastest):  # The least of many timings is biased low.
                self.time(plan, self._launchers[plan])
        return fastest if times[by_rules] > MIN_GAIN * times[fastest] else by_rules


def _calls(problem: Problem, device: torch.device) -> list[tuple[Any, ...]]:
    """The arguments of each call in a timed graph."""
    sample = Sample.draw(problem, problem.tokens, device)
    x = sample.x.normal_(generator=torch.Generator(device).manual_seed(0))
    tensors = [each for each in tree_leaves(sample.operands) if isinstance(each, torch.Tensor)]
    size = sum(each.nbytes for each in tensors if each.dtype == torch.uint8)
    more = range(timing.copies_to_cover_cache(size, device) - 1)
    copies = [tree_map_only(torch.Tensor, _own_weights, sample.operands) for _ in more]
    calls = [(x, *operands) for operands in (sample.operands, *copies)]
    if problem.routing:  # A few tokens read few experts, so each call must choose others.
        experts, (index, factors) = problem.routing.experts, sample.routing
        calls = [
            (x, call[1], (index + turn * index.numel()) % experts, factors)
            for turn in range(min(ceil_div(experts, index.numel()), _MAX_ROUTINGS))
            for call in calls
        ]
    return calls * ceil_div(_MIN_CALLS, len(calls))


def _own_weights(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.dtype == torch.uint8 else tensor
