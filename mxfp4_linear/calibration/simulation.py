"""Has the layers of a float32 block compute what quantized ones will."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from mxfp4_linear.calibration.methods.gptq import Fit
from mxfp4_linear.calibration.methods.rounding import rounded_input, rounded_weight
from mxfp4_linear.model.linears import is_conv1d, linear_weight
from mxfp4_linear.operation import Operation


class Simulation:
    def __init__(self, block: nn.Module, operations: Mapping[str, Operation]) -> None:
        self.block, self.operations = block, operations
        self._last: tuple[torch.Tensor, Operation, torch.Tensor] | None = None

    def install(self, name: str, fit: Fit) -> None:
        """For good: the layer's float weight is lost."""
        layer, operation = self.block.get_submodule(name), self.operations[name]
        weight = linear_weight(layer)
        weight.copy_(fit.weight(operation, weight.device))
        layer.register_forward_pre_hook(partial(self._round_input, operation))

    @contextmanager
    def round_to_nearest(self) -> Iterator[nn.Module]:
        """For a while. Each weight is rounded as its layer runs, so the block is not copied."""
        with ExitStack() as hooks:
            for name, operation in self.operations.items():
                layer = self.block.get_submodule(name)
                swap = partial(_round_weight, operation)
                restore = partial(_restore_weight, layer.get_parameter("weight").data)
                hooks.enter_context(layer.register_forward_pre_hook(swap))
                hooks.enter_context(
                    layer.register_forward_pre_hook(partial(self._round_input, operation))
                )
                hooks.enter_context(layer.register_forward_hook(restore, always_call=True))
            yield self.block

    def _round_input(self, operation: Operation, _: nn.Module, args: Any) -> tuple[Any, ...]:
        """Once for all the layers that read it."""
        if not (self._last and self._last[0] is args[0] and self._last[1] == operation):
            self._last = args[0], operation, rounded_input(operation, args[0])
        return self._last[2], *args[1:]


def _round_weight(operation: Operation, layer: Any, _: object) -> None:
    values = rounded_weight(operation, linear_weight(layer))
    layer.weight.data = values.T if is_conv1d(layer) else values


def _restore_weight(weight: torch.Tensor, layer: Any, *_: object) -> None:
    layer.weight.data = weight
