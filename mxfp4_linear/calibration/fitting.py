"""Fit one block's layers in the order in which they run, each to what those before it now give."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from mxfp4_linear.calibration.blocks import ReachedError, Stream, main_stack, offloaded, rows_of
from mxfp4_linear.calibration.data.generation import StageProgress, no_progress
from mxfp4_linear.calibration.methods import gptq, smoothquant
from mxfp4_linear.calibration.methods.fisher import Fisher, measure_fisher
from mxfp4_linear.calibration.methods.regression import Regression, token_shares
from mxfp4_linear.calibration.methods.rounding import rotated, rounded_input
from mxfp4_linear.calibration.tracing import TRACED_TOKENS, Residual, Trace
from mxfp4_linear.checkpoints.calibrated import Rescaled, SmoothingFactors
from mxfp4_linear.errors import naming
from mxfp4_linear.format import dequantize
from mxfp4_linear.model.expert_loop import ExpertLoop
from mxfp4_linear.model.linears import linear_weight
from mxfp4_linear.operation import Operation
from mxfp4_linear.recipe.architectures import fused_name

_TRACED = 0  # a copy of the start of the text goes first, to be traced
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class FittedLayers:
    """Layers that read the same input, with their rows laid end to end."""

    paths: list[str]
    heights: list[int]
    fit: gptq.Fit


Fitted = FittedLayers | Rescaled | SmoothingFactors


def fit_blocks(
    model: Any,
    operations: Mapping[str, Operation],
    vectors: Mapping[str, torch.dtype] | None,
    sequences: list[torch.Tensor],
    take_block: Callable[[str], nn.Module],
    progress: StageProgress = no_progress,
) -> Iterator[Fitted]:
    """Fit the layers of the model's main stack. `take_block` gives a float32 copy to use up.

    `vectors` has the stored dtype of each parameter that smoothing may change. With None, nothing
    is smoothed.
    """
    stack = main_stack(operations)
    blocks = {f"{stack}.{name}": b for name, b in model.get_submodule(stack).named_children()}
    fisher = measure_fisher(model, blocks, operations, sequences, take_block, progress)
    sequences = [sequences[0][:, :TRACED_TOKENS], *sequences]
    exact, quantized = (Stream(model, list(blocks.values()), sequences) for _ in range(2))
    for prefix in blocks:
        block = take_block(prefix)
        fit = BlockFit(
            block,
            prefix,
            _within(prefix, operations),
            None if vectors is None else _within(prefix, vectors),
            _within(prefix, fisher),
        )
        yield from fit.run(exact, quantized)
        block.to("meta")


class BlockFit:
    """Consumes a float32 block, which ends up computing what the quantized block will."""

    def __init__(
        self,
        block: nn.Module,
        prefix: str,
        operations: Mapping[str, Operation],
        vectors: Mapping[str, torch.dtype] | None,
        fisher: dict[str, Fisher],
    ) -> None:
        self.block, self.prefix = block, prefix
        self.operations, self.vectors, self.fisher = operations, vectors, fisher
        self.exact: dict[str, dict[int, torch.Tensor]] = {}  # by module and sequence, on the host
        self.factors: dict[str, torch.Tensor] = {}  # by which smoothing has since divided them

    def run(self, exact: Stream, quantized: Stream) -> Iterator[Fitted]:
        """Yield what is fitted, and move both streams past the block."""
        trace = Trace(self.block, partial(exact.run, self.block, _TRACED))
        stacks = [name for name in trace.outputs if self._is_stack(name)]
        dense = [name for name in self.operations if fused_name(name) not in stacks]
        readers = trace.groups(dense)
        groups = {part[0]: part for group in readers for part in self._by_operation(group)}
        alone = [name for name, group in groups.items() if len(group) == 1]
        residuals = {name: found for name in alone if (found := trace.residual(name))}
        links = [] if self.vectors is None else smoothquant.find_links(trace, readers, dense)
        links = [link for link in links if smoothquant.strength(self.operations[link.readers[0]])]
        self._record([*groups, *stacks, *(each.source for each in residuals.values())], exact)
        # Readers of an up projection first, since they change rows that their producer then weighs.
        for link in sorted(links, key=lambda link: link.producer not in dense):
            yield from self._smooth(link)
        for name in trace.in_order([*groups, *stacks]):
            if name in stacks:
                yield from self._fit_experts(name, quantized)
            elif name in self.exact:  # text may never take a branch
                yield self._fit_dense(groups[name], residuals.get(name), quantized)
        quantized.advance(self.block)

    def _by_operation(self, names: list[str]) -> list[list[str]]:
        kinds = dict.fromkeys(self.operations[name] for name in names)
        return [[name for name in names if self.operations[name] == kind] for kind in kinds]

    def _is_stack(self, name: str) -> bool:
        is_experts = isinstance(self.block.get_submodule(name), ExpertLoop)
        return is_experts and name in map(fused_name, self.operations)

    def _record(self, names: list[str], stream: Stream) -> None:
        def keep(name: str, x: torch.Tensor, *_: Any) -> None:
            # Rows can be matched between the two models only where each token has one.
            rows = rows_of(x) if len(rows_of(x)) == stream.current_length else x.new_empty(0)
            self.exact.setdefault(name, {}).setdefault(stream.current, offloaded(rows))

        with self._watching({name: partial(keep, name) for name in names}):
            stream.advance(self.block)

    def _smooth(self, link: smoothquant.Link) -> Iterator[Fitted]:
        producer, reader = self.block.get_submodule(link.producer), link.readers[0]
        vectors = {path: v for path, v in producer.named_parameters(link.producer) if v.ndim == 1}
        if self.vectors is None or not vectors.keys() <= self.vectors.keys():
            return
        originals = {
            path: v.to("cpu", self.vectors[path], copy=True) for path, v in vectors.items()
        }
        strength = smoothquant.strength(self.operations[reader])
        factors = smoothquant.balancing_factors(self._sizes(link.readers), strength)
        dtypes = [self.vectors[path] for path in vectors]
        factors = smoothquant.apply(self.block, link, factors, *dtypes[:1])
        self.factors |= dict.fromkeys(link.readers, factors)
        if link.producer in self.fisher:  # its outputs shrank, so an error in them costs more
            self.fisher[link.producer].costs.own[-len(factors) :] *= factors.cpu()
        for name in link.readers:
            yield SmoothingFactors(f"{self.prefix}.{name}.inputs", factors.cpu())
        yield SmoothingFactors(f"{self.prefix}.{link.producer}.outputs", factors.cpu())
        for path, parameter in vectors.items():
            yield SmoothingFactors(f"{self.prefix}.{path}", originals[path])
            yield Rescaled(f"{self.prefix}.{path}", parameter.to(self.vectors[path], copy=True))

    def _sizes(self, readers: list[str]) -> smoothquant.Sizes:
        """Without gradients, the weights that read a channel stand for the cost of its noise."""
        weight = self._weights(readers)
        if readers[0] in self.fisher:
            return smoothquant.Sizes(*(t.to(weight.device) for t in self.fisher[readers[0]].sizes))
        energy = weight.new_zeros(weight.shape[1])
        for kept in filter(len, self.exact[readers[0]].values()):
            rows = kept.to(weight.device).float()
            energy += (rows * token_shares(rows)).square().sum(0)
        return smoothquant.Sizes(energy, weight.square().mean(0))

    def _fit_dense(
        self, group: list[str], residual: Residual | None, stream: Stream
    ) -> FittedLayers:
        name, regression = group[0], Regression(self._weights(group))
        sources = [residual.source] if residual else []
        fisher = self.fisher.get(name)
        first = fisher.first_token if fisher else 1.0
        for index in range(_TRACED + 1, len(stream)):
            seen = self._inputs([*sources, name], partial(stream.run, self.block, index))
            if name not in seen:
                continue
            x = rows_of(seen[name][0])
            exact, shares, shortfall = self._exact(name, index, x), token_shares(x, first), None
            if residual:
                ours = rows_of(seen[residual.source][0])
                shortfall = (self._exact(residual.source, index, ours) - ours) / residual.gain
                shares = shares.minimum(token_shares(ours, first))
            if fisher:
                shares = shares * fisher.emphasis(index - _TRACED - 1, len(x)).to(x.device)
            regression.add(rounded_input(self.operations[name], x), exact, shares, shortfall)
        return self._fit(group, regression)

    def _fit_experts(self, name: str, stream: Stream) -> Iterator[FittedLayers]:
        """Each expert is fitted on the tokens that the quantized model sends it."""
        experts: Any = self.block.get_submodule(name)
        calls = []
        for index in range(_TRACED + 1, len(stream)):
            args = self._inputs([name], partial(stream.run, self.block, index))[name]
            x, chosen, weights = map(rows_of, experts.routed(*args))
            calls.append(
                (offloaded(x), offloaded(self._exact(name, index, x)), chosen, weights.float())
            )
        inputs, exact_inputs, chosen, weights = map(torch.cat, zip(*calls, strict=True))
        for number, expert in enumerate(experts):
            tokens, slots = torch.where(chosen == number)
            if not len(tokens):
                continue
            x, exact = (t[tokens.cpu()].to(chosen.device).float() for t in (inputs, exact_inputs))
            *ups, down = (f"{name}.{number}.{projection}" for projection in expert)
            run = partial(experts.run_expert, number)
            exact_inner = self._inputs([down], partial(run, exact))[down][0]
            for group, wanted in ((ups, exact), ([down], exact_inner)):
                seen = self._inputs(group[:1], partial(run, x))[group[0]][0]
                regression = Regression(self._weights(group))
                shares = token_shares(seen) * weights[tokens, slots, None]
                rounded = rounded_input(self.operations[group[0]], seen)
                for half in zip(*(t.chunk(2) for t in (rounded, wanted, shares)), strict=True):
                    regression.add(*half)
                yield self._fit(group, regression)

    def _fit(self, group: list[str], regression: Regression) -> FittedLayers:
        operation = self.operations[group[0]]
        costs = None
        if all(name in self.fisher for name in group):
            parts = zip(*(self.fisher[name].costs for name in group), strict=True)
            costs = gptq.OutputCosts(*(torch.cat(p).to(regression.weight.device) for p in parts))
        with naming(f"{self.prefix}.{fused_name(group[0])}"):
            fit = gptq.fit(*regression.solve(), operation.rotate, costs)
        rounded = dequantize(fit.packed, fit.scales)
        rounded = rotated(rounded) if operation.rotate else rounded
        layers = [self.block.get_submodule(path) for path in group]
        weights = list(map(linear_weight, layers))
        heights, hook = list(map(len, weights)), _rounding_hook(operation, len(layers))
        for layer, weight, rows in zip(layers, weights, rounded.split(heights), strict=True):
            weight.copy_(rows)
            layer.register_forward_pre_hook(hook)
        return FittedLayers([f"{self.prefix}.{path}" for path in group], heights, fit)

    def _exact(self, name: str, index: int, ours: torch.Tensor) -> torch.Tensor:
        """The float model's input to a module, or ours where its rows cannot be matched."""
        rows = self.exact[name].get(index)
        if rows is None or rows.shape != ours.shape:
            return ours
        return rows.to(ours.device).float() / self.factors.get(name, 1.0)

    def _inputs(self, names: list[str], run: Callable[[], object]) -> dict[str, tuple[Any, ...]]:
        """Run as far as the last of these modules, and return the arguments of each."""
        seen = {}

        def keep(name: str, *args: Any) -> None:
            seen[name] = args
            if name == names[-1]:
                raise ReachedError

        with self._watching({name: partial(keep, name) for name in names}), suppress(ReachedError):
            run()
        return seen

    def _watching(self, watchers: Mapping[str, Callable[..., None]]) -> ExitStack:
        hooks = ExitStack()
        for name, watch in watchers.items():
            hooks.enter_context(
                self.block.get_submodule(name).register_forward_pre_hook(
                    lambda _, args, kwargs, watch=watch: watch(*args, *kwargs.values()),
                    with_kwargs=True,
                )
            )
        return hooks

    def _weights(self, paths: list[str]) -> torch.Tensor:
        return torch.cat([linear_weight(self.block.get_submodule(path)) for path in paths])


def _rounding_hook(operation: Operation, readers: int) -> Callable[[nn.Module, Any], torch.Tensor]:
    """Round an input once for all the layers that read it."""
    waiting: list[tuple[torch.Tensor, torch.Tensor]] = []

    def hook(_: nn.Module, args: Any) -> torch.Tensor:
        if not waiting or waiting[-1][0] is not args[0]:
            waiting[:] = [(args[0], rounded_input(operation, args[0]))] * readers
        return waiting.pop()[1]

    return hook


def _within(prefix: str, by_path: Mapping[str, _Value]) -> dict[str, _Value]:
    start = f"{prefix}."
    return {path.removeprefix(start): v for path, v in by_path.items() if path.startswith(start)}
