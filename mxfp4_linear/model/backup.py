"""What it takes to put a live model back as it was."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import nn

from mxfp4_linear.model.smoothed import ATTRIBUTE, smoothed_modules


class Backup:
    """Covers any module that is replaced, and what goes through `assign`. No tensor is copied."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._children = [(m._modules, dict(m._modules)) for m in model.modules() if m._modules]
        self._smoothed = set(smoothed_modules(model).values())
        self._entries: list[tuple[MutableMapping[str, Any], str, Any]] = []
        self._offloaded: dict[nn.Module, torch.device] = {}

    def assign(self, mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
        self._entries.append((mapping, key, mapping[key]))
        mapping[key] = value

    def making_room(self, step: Callable[[], object]) -> None:
        """Run `step`. While it lacks memory, offload the replaced float weights to the host."""
        while True:
            try:
                step()
                return
            except torch.OutOfMemoryError:
                if not self._offload_one():
                    raise

    def restore(self) -> None:
        for mapping, key, value in reversed(self._entries):
            mapping[key] = value
        for children, saved in self._children:
            children.update(saved)
        for module in set(smoothed_modules(self._model).values()) - self._smoothed:
            del vars(module)[ATTRIBUTE]
        for module, device in self._offloaded.items():
            module.to(device)

    def _offload_one(self) -> bool:
        replaced = (
            child
            for children, saved in self._children
            for name, child in saved.items()
            if child is not None and children[name] is not child and child not in self._offloaded
        )
        if (old := next(replaced, None)) is None:
            return False
        # A copy, since another model may share the module or its parameters.
        moved = {id(p): nn.Parameter(p.data.cpu(), p.requires_grad) for p in old.parameters()}
        twin = copy.deepcopy(old, moved)
        self._offloaded[twin] = next(old.parameters()).device
        for _, saved in self._children:
            saved.update({name: twin for name, child in saved.items() if child is old})
        return True
