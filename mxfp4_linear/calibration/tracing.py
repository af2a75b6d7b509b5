"""How a block's modules are wired, found by running it and not from a list of architectures."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

TRACED_TOKENS = 16  # few, since a traced block runs many times
_CASTS = ("to", "float", "type_as", "contiguous")  # no use at all, when they change nothing


class Residual(NamedTuple):
    """A layer's output, times `gain`, is added to the input of the module `source`."""

    source: str
    gain: float


class Trace(TorchFunctionMode):
    """One run of a block: each module's input and output, and how often each tensor is used."""

    def __init__(self, block: nn.Module, run: Callable[[], torch.Tensor]) -> None:
        super().__init__()
        self.block, self.run = block, run
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}
        self.uses: Counter[int] = Counter()
        self._alive: list[Any] = []  # so that no id is given out twice
        with ExitStack() as hooks:
            for name, module in block.named_modules():
                hooks.enter_context(module.register_forward_hook(self._hook(name)))
            with self:
                self.result = run()
        self.uses[id(self.result)] += 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and result is args[0] and getattr(func, "__name__", "") in _CASTS:
            return result
        if result is None or any(map(torch.is_tensor, tree_leaves(result))):  # not just a shape
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
            self._alive += tensors
            self.uses.update(map(id, tensors))
        return result

    def groups(self, layers: Sequence[str]) -> list[list[str]]:
        """Sort the layers by the tensor that they read. Those that did not run stand alone."""
        groups: dict[Hashable, list[str]] = {}
        for name in self.in_order(layers):
            groups.setdefault(id(self.inputs[name]) if name in self.inputs else name, []).append(
                name
            )
        return list(groups.values())

    def in_order(self, names: Sequence[str]) -> list[str]:
        """Sort modules by when they finished. Those that did not run come last."""
        places = {name: place for place, name in enumerate(self.outputs)}
        return sorted(names, key=lambda name: places.get(name, len(places)))

    def residual(self, layer: str) -> Residual | None:
        """Find two states of the residual stream that differ by just this layer's output."""
        output = self.outputs.get(layer)
        if output is None or output.numel() != self.result.numel():
            return None
        ran = list(self.outputs)
        states = {
            name: x.flatten()
            for name, x in self.inputs.items()
            if torch.is_tensor(x) and x.shape == self.result.shape
        }
        output, earlier = output.flatten(), ran[: ran.index(layer)]
        for source in filter(states.__contains__, earlier):
            for after in (*states.values(), self.result.flatten()):
                step = after - states[source]
                gain = step @ output / (output @ output)
                if (step - gain * output).norm() < 1e-3 * step.norm():
                    return Residual(source, float(gain))
        return None

    def _hook(self, name: str) -> Callable[[nn.Module, Any, Any], None]:
        def record(module: nn.Module, args: Any, output: Any) -> None:
            self._alive += [args, output]
            self.outputs[name] = output
            if args:
                self.inputs[name] = args[0]

        return record
