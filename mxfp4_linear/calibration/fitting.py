"""Fit one block's layers in the order in which they run, each to what those before it now give."""

from collections.abc import Mapping

import torch

from mxfp4_linear.calibration.blocks import device_of, rows_of
from mxfp4_linear.calibration.experts import fit_experts
from mxfp4_linear.calibration.layers import Layers
from mxfp4_linear.calibration.methods import gptq, smoothquant
from mxfp4_linear.calibration.methods.fisher import Fisher
from mxfp4_linear.calibration.methods.products import fast_products
from mxfp4_linear.calibration.methods.regression import Regression, token_shares
from mxfp4_linear.calibration.methods.rounding import rounded_input
from mxfp4_linear.calibration.passes import Arguments, Passes
from mxfp4_linear.calibration.ranks import Ranks
from mxfp4_linear.calibration.tracing import Residual, Trace
from mxfp4_linear.errors import naming
from mxfp4_linear.recipe.architectures import EXPERT_NAME, fused_name


class BlockFit:
    def __init__(
        self,
        layers: Layers,
        passes: Passes,
        ranks: Ranks,
        fisher: dict[str, Fisher],
        vectors: Mapping[str, torch.dtype] | None,
    ) -> None:
        """`vectors` has the stored dtype of each parameter that smoothing may change, if any."""
        self.layers, self.passes, self.ranks = layers, passes, ranks
        self.fisher, self.vectors = fisher, vectors
        self.block, self.operations = layers.block, layers.operations
        self.device = device_of(self.block)

    def run(self) -> None:
        """Also moves the float model past the block."""
        trace = Trace(self.block, self.passes.probe)
        dense = [name for name in self.operations if not EXPERT_NAME.fullmatch(name)]
        readers = trace.groups(dense)
        groups = {part[0]: part for group in readers for part in self.layers.by_operation(group)}
        alone = [name for name, group in groups.items() if len(group) == 1]
        residuals = {name: found for name in alone if (found := trace.residual(name))}
        links = [] if self.vectors is None else smoothquant.find_links(trace, readers, dense)
        links = [link for link in links if smoothquant.strength(self.operations[link.readers[0]])]
        experts = dict.fromkeys(map(fused_name, filter(EXPERT_NAME.fullmatch, self.operations)))
        with fast_products(self.device):
            self.passes.record([*groups, *experts, *(each.source for each in residuals.values())])
        reached = set[str]().union(*self.ranks.each(set(self.passes.recorded)))
        # Readers of an up projection first, since they change rows that their producer then weighs.
        for link in sorted(links, key=lambda link: link.producer not in dense):
            self._smooth(link)
        ran = [fused_name(n) if EXPERT_NAME.fullmatch(n) else n for n in trace.outputs]
        for name in dict.fromkeys([*ran, *groups, *experts]):
            if name in experts:
                fit_experts(name, self.layers, self.passes, self.ranks)
            elif name in groups and name in reached:  # text may never take a branch
                with naming(fused_name(name)):
                    self._fit_dense(groups[name], residuals.get(name))

    def _smooth(self, link: smoothquant.Link) -> None:
        producer, reader = self.block.get_submodule(link.producer), link.readers[0]
        vectors = {path: v for path, v in producer.named_parameters(link.producer) if v.ndim == 1}
        if self.vectors is None or not vectors.keys() <= self.vectors.keys():
            return
        record, dtypes = self.layers.fitted.factors, [self.vectors[path] for path in vectors]
        record |= {path: v.to("cpu", self.vectors[path], copy=True) for path, v in vectors.items()}
        strength = smoothquant.strength(self.operations[reader])
        factors = smoothquant.balancing_factors(self._sizes(link.readers), strength)
        factors = smoothquant.apply(self.block, link, self.ranks.copy_(factors), *dtypes[:1])
        self.passes.factors |= dict.fromkeys(link.readers, factors)
        if link.producer in self.fisher:  # its outputs shrank, so an error in them costs more
            self.fisher[link.producer].costs.own[-len(factors) :] *= factors.cpu()
        sides = (*(f"{name}.inputs" for name in link.readers), f"{link.producer}.outputs")
        record |= dict.fromkeys(sides, factors.cpu())
        for path, parameter in vectors.items():
            self.layers.rescale(path, parameter.to(self.vectors[path], copy=True))

    def _sizes(self, readers: list[str]) -> smoothquant.Sizes:
        """Without gradients, the weights that read a channel stand for the cost of its noise."""
        if readers[0] in self.fisher and (sizes := self.fisher[readers[0]].sizes):
            return smoothquant.Sizes(*(t.to(self.device) for t in sizes))
        weight = self.layers.weight(readers)
        energy = weight.new_zeros(weight.shape[1])
        for kept in self.passes.recorded.get(readers[0], {}).values():
            rows = kept.to(self.device).float()
            energy += (rows * token_shares(rows)).square().sum(0)
        return smoothquant.Sizes(self.ranks.add_(energy), weight.square().mean(0))

    def _fit_dense(self, group: list[str], residual: Residual | None) -> None:
        name, regression = group[0], Regression(self.layers.weight(group), residual is not None)
        with fast_products(self.device):
            for index, seen in self.passes.reaching(
                [residual.source, name] if residual else [name]
            ):
                if name in seen and seen[name][0].numel():
                    self._add(regression, name, residual, index, seen)
        regression.add_other_ranks(self.ranks)
        costs = None
        if all(name in self.fisher for name in group):
            parts = zip(*(self.fisher[name].costs for name in group), strict=True)
            costs = gptq.OutputCosts(*(torch.cat(each).to(self.device) for each in parts))
        fit = gptq.fit(*regression.solve(self.ranks), self.operations[name], costs, self.ranks)
        self.layers.install(group, fit)

    def _add(
        self,
        regression: Regression,
        name: str,
        residual: Residual | None,
        index: int,
        seen: Arguments,
    ) -> None:
        batch, fisher = self.passes.batches[index], self.fisher.get(name)
        x = batch.by_sequence(seen[name][0])
        is_whole, x = x is not None, rows_of(seen[name][0])[None] if x is None else x
        first = fisher.first_token if fisher else 1.0
        shares, shortfalls = token_shares(x, first), []
        if residual:
            ours = seen[residual.source][0].reshape(*x.shape[:2], -1)
            shortfalls = [(self.passes.exact(residual.source, index, ours) - ours) / residual.gain]
            shares = shares.minimum(token_shares(ours, first))
        if fisher and is_whole:
            shares = shares * fisher.emphasis(batch).to(x.device)
        rounded, exact = rounded_input(self.operations[name], x), self.passes.exact(name, index, x)
        for start in range(min(len(x), 2)):
            rows = (each[start::2] for each in (rounded, exact, shares, *shortfalls))
            regression.add((batch.first + start if is_whole else index) % 2, *rows)
