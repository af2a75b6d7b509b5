"""Fits a block's experts, each on the tokens that the quantized model sends it.

Every rank gets all the tokens and fits its own experts, many of which are rounded as one batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch

from mxfp4_linear.calibration.blocks import device_of, parked, rows_of
from mxfp4_linear.calibration.layers import Layers
from mxfp4_linear.calibration.methods import gptq
from mxfp4_linear.calibration.methods.products import fast_products
from mxfp4_linear.calibration.methods.regression import Regression, token_shares
from mxfp4_linear.calibration.methods.rounding import rounded_input
from mxfp4_linear.calibration.passes import Passes, arguments_of
from mxfp4_linear.calibration.ranks import Ranks
from mxfp4_linear.errors import naming
from mxfp4_linear.model.expert_loop import ExpertLoop
from mxfp4_linear.nn.routing import places_by_expert
from mxfp4_linear.recipe.architectures import EXPERT_NAME, Cut, role_of

# For the experts that are rounded together. A CPU is quickest while they fit its cache.
_FLOATS_ON_A_GPU, _FLOATS_ON_A_CPU = 1 << 30, 1 << 25
_HESSIANS, _WEIGHTS = 4, 6  # how many matrices of each size one of them holds meanwhile


class _Sample(NamedTuple):
    inputs: torch.Tensor
    exact: torch.Tensor
    weights: torch.Tensor | float  # the router's, as `[T, 1]`


Sampler = Callable[[str], _Sample | None]  # for a projection, if the text reaches it


def floats_at_once(n: int, k: int, count: int, device_type: str) -> int:
    return min(count, _at_once(n, k, device_type)) * (_HESSIANS * k * k + _WEIGHTS * n * k)


def _at_once(n: int, k: int, device_type: str) -> int:
    floats = _FLOATS_ON_A_CPU if device_type == "cpu" else _FLOATS_ON_A_GPU
    return max(floats // (_HESSIANS * k * k + _WEIGHTS * n * k), 1)


def fit_experts(name: str, layers: Layers, passes: Passes, ranks: Ranks) -> None:
    stages: tuple[dict[int, list[str]], ...] = defaultdict(list), defaultdict(list)
    for path in layers.operations:
        if (expert := EXPERT_NAME.fullmatch(path)) and expert["experts"] == name:
            stages[role_of(path).cut is Cut.INPUTS][int(expert["index"])].append(path)
    stack = None
    if isinstance(layers.block.get_submodule(name), ExpertLoop):
        stack = _Stack(name, passes, ranks)
        for path in (path for n, paths in stages[1].items() if _is_own(n, ranks) for path in paths):
            stack.record_exact(path)
    for stage in filter(None, stages):  # gates and up projections, and then what they feed
        groups = {n: layers.by_operation(paths) for n, paths in stage.items()}
        firsts = [group[0] for each in groups.values() for group in each]
        sample = stack.sample if stack else _listed(firsts, passes, ranks)
        own = [group for n, each in groups.items() if _is_own(n, ranks) for group in each]
        with naming(name):
            fits = list(_fitted(own, sample, layers))
        for group, fit in (each for found in ranks.each(fits) for each in found):
            layers.install(group, fit)


def _is_own(number: int, ranks: Ranks) -> bool:
    return number % ranks.size == ranks.rank


def _fitted(
    groups: Sequence[list[str]], sample: Sampler, layers: Layers
) -> Iterator[tuple[list[str], gptq.Fit]]:
    device, kinds = device_of(layers.block), defaultdict(list)
    for group in groups:
        kinds[layers.operations[group[0]], layers.shape(group)].append(group)
    for (operation, shape), alike in kinds.items():
        step = _at_once(*shape, device.type)
        for start in range(0, len(alike), step):
            reached, problems = [], []
            for group in alike[start : start + step]:
                with fast_products(device):
                    if (seen := sample(group[0])) is None:
                        continue
                    regression = Regression(layers.weight(group))
                    shares = token_shares(seen.inputs) * seen.weights
                    parts = rounded_input(operation, seen.inputs), seen.exact, shares
                    for half, rows in enumerate(zip(*(t.chunk(2) for t in parts), strict=True)):
                        regression.add(half, *rows)
                reached.append(group)
                problems.append(regression.solve())
            fits = gptq.fit_together(problems, operation) if problems else []
            yield from zip(reached, map(gptq.Fit.cpu, fits), strict=True)


class _Stack:
    """Experts that are called as one module, with each token's choices."""

    def __init__(self, name: str, passes: Passes, ranks: Ranks) -> None:
        self.block, self.device = passes.block, device_of(passes.block)
        self.experts = cast(ExpertLoop, passes.block.get_submodule(name))
        columns: tuple[list[torch.Tensor], ...] = [], [], [], []
        with fast_products(self.device):
            for index, seen in passes.reaching([name]):
                if name in seen:
                    x, chosen, weights = map(rows_of, self.experts.routed(*seen[name]))
                    used = (chosen >= 0).any(1)  # Llama 4 has a row for every token and expert
                    rows = parked(x[used]), parked(passes.exact(name, index, x)[used])
                    found = *rows, chosen[used], weights[used].float()
                    for column, tensor in zip(columns, found, strict=True):
                        column.append(tensor)
        self.inputs, self.exact, chosen, self.weights = (
            _of_all_ranks(column, ranks, self.device) for column in columns
        )
        self._places = places_by_expert(chosen)
        self._inner: dict[str, torch.Tensor] = {}

    def record_exact(self, path: str) -> None:
        """A down projection's input, which cannot be had once those before it are rounded."""
        if places := self._places.get(_number(path)):
            with fast_products(self.device):
                self._inner[path] = parked(self._input_of(path, self.exact, places[0]))

    def sample(self, path: str) -> _Sample | None:
        if _number(path) not in self._places:
            return None
        tokens, slots = self._places[_number(path)]
        inner = self._inner.pop(path, None)
        exact = self._input_of(path, self.exact, tokens) if inner is None else inner
        inputs = self._input_of(path, self.inputs, tokens)
        return _Sample(inputs, exact.to(inputs), self.weights[tokens, slots, None])

    def _input_of(self, path: str, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        x = rows[tokens].float()
        if role_of(path).cut is not Cut.INPUTS:
            return x
        run = partial(self.experts.run_expert, _number(path), x)
        return arguments_of(self.block, [path], run)[path][0]


def _listed(paths: list[str], passes: Passes, ranks: Ranks) -> Sampler:
    """Experts in a plain list, as a model's own code has them. Their rows cannot be matched."""
    device, kept = device_of(passes.block), defaultdict(list)
    with fast_products(device):
        for _, seen in passes.reaching(paths, stops=False):
            for path, args in seen.items():
                kept[path].append(parked(rows_of(args[0])))
    own = {}
    for path in paths:
        rows = _of_all_ranks(kept.pop(path, []), ranks, device)
        if rows.numel() and _is_own(_number(path), ranks):
            own[path] = parked(rows)

    def sample(path: str) -> _Sample | None:
        rows = own.pop(path).to(device).float() if path in own else None
        return None if rows is None else _Sample(rows, rows, 1.0)

    return sample


def _of_all_ranks(parts: list[torch.Tensor], ranks: Ranks, device: torch.device) -> torch.Tensor:
    rows = ranks.joined(parts, device)
    parts.clear()
    return torch.empty(0, 1, device=device) if rows is None else rows


def _number(path: str) -> int:
    return int(path.split(".")[-2])
