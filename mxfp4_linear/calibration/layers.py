"""The layers of one block that are to be fitted, and what has been found for them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from mxfp4_linear.calibration.methods.gptq import Fit
from mxfp4_linear.calibration.simulation import Simulation
from mxfp4_linear.calibration.store import Tree
from mxfp4_linear.model.linears import linear_shape, linear_weight
from mxfp4_linear.operation import Operation


class FittedBlock(NamedTuple):
    """By names within the block."""

    fits: dict[str, Fit]
    parameters: dict[str, torch.Tensor]  # new values of those that smoothing rescaled
    factors: dict[str, torch.Tensor]  # for the record of smoothing

    def as_tree(self) -> Tree:
        return self._asdict() | {"fits": {name: fit._asdict() for name, fit in self.fits.items()}}

    @classmethod
    def of(cls, tree: Tree) -> "FittedBlock":
        fits = {name: Fit(**fit) for name, fit in tree.get("fits", {}).items()}
        return cls(fits, tree.get("parameters", {}), tree.get("factors", {}))


class Layers:
    """The float32 block ends up computing what the quantized block will."""

    def __init__(self, block: nn.Module, operations: Mapping[str, Operation]) -> None:
        self.block, self.operations = block, operations
        self.simulation = Simulation(block, operations)
        self.fitted = FittedBlock({}, {}, {})

    def by_operation(self, names: Sequence[str]) -> list[list[str]]:
        kinds = dict.fromkeys(self.operations[name] for name in names)
        return [[name for name in names if self.operations[name] == kind] for kind in kinds]

    def weight(self, group: Sequence[str]) -> torch.Tensor:
        """Layers that read one input are fitted as one, with their rows laid end to end."""
        return torch.cat([linear_weight(self.block.get_submodule(name)) for name in group])

    def shape(self, group: Sequence[str]) -> tuple[int, int]:
        shapes = [linear_shape(self.block.get_submodule(name)) for name in group]
        return sum(n for n, _ in shapes), shapes[0][1]

    def install(self, group: Sequence[str], fit: Fit) -> None:
        heights = [self.shape([name])[0] for name in group]
        for name, *tensors in zip(group, *(each.split(heights) for each in fit), strict=True):
            self.simulation.install(name, Fit(*tensors))
            self.fitted.fits[name] = Fit(*tensors).cpu()

    def rescale(self, name: str, values: torch.Tensor) -> None:
        self.block.get_parameter(name).copy_(values)
        self.fitted.parameters[name] = values.cpu()

    def restore(self, fitted: FittedBlock) -> None:
        """Leave the block as fitting it did, to the bit."""
        for name, fit in fitted.fits.items():
            self.install([name], fit)
        for name, values in fitted.parameters.items():
            self.rescale(name, values)
