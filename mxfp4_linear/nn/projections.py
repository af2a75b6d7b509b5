"""A model's block of experts, expert by expert: `block[7].up_proj` is an `MXFP4Linear`.

Such a layer is a view of the block's stacks. It is made when first asked for, so a call checks
only those for adapters and hooks, and not hundreds.
"""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_linear.errors import FallbackWarning, MXFP4Error
from mxfp4_linear.kernels.dispatch.warmup import CallSettings
from mxfp4_linear.kernels.reference import activate
from mxfp4_linear.nn.base import PackedModule, is_intercepted
from mxfp4_linear.nn.linear import MXFP4Linear
from mxfp4_linear.operation import Operation
from mxfp4_linear.weights.packed import PackedWeight


class Projection(MXFP4Linear):
    block: Any
    index: int
    kind: str  # gate, up or down
    own_operation: Operation | None

    def __init__(self, block: Any, index: int, kind: str) -> None:
        nn.Module.__init__(self)
        sizes = (block.hidden_size, block.intermediate_size)[:: -1 if kind == "down" else 1]
        vars(self).update(block=block, index=index, kind=kind, own_operation=None)
        vars(self).update(in_features=sizes[0], out_features=sizes[1], training=block.training)
        self.name = f"{block.name}.{index}.{kind}_proj"

    @property
    def operation(self) -> Operation:
        return self.own_operation or Operation(*self.block.operation[:2])

    @operation.setter
    def operation(self, operation: Operation) -> None:
        self.own_operation = operation

    @property
    def packed_weight(self) -> PackedWeight:
        weights = self.block.packed_experts
        stack: PackedWeight = getattr(weights, self.kind)
        if self.kind == "gate":
            stack = stack._replace(input_scale=weights.up.input_scale)
        return stack.expert(self.index)

    @property
    def input_scale(self) -> Tensor | None:  # type: ignore[override]
        return self.packed_weight.input_scale

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        biases = self.block._buffers[f"{self.kind}_bias"]
        return None if biases is None else biases[self.index]

    @property
    def dtype_marker(self) -> Tensor:  # type: ignore[override]
        return self.block.dtype_marker

    def __deepcopy__(self, memo: dict[int, Any]) -> MXFP4Linear:
        if id(self.block) in memo:
            twin = memo[id(self)] = type(self).__new__(type(self))
            vars(twin).update(copy.deepcopy(vars(self), memo))
            return twin
        # Copied alone, it must not take all the other experts along.
        return MXFP4Linear.from_packed(
            *self.packed_weight.to_plain(),
            self.bias,
            self.scheme,
            rotate=self.rotate,
            input_scale=self.input_scale,
            dtype=self.dtype_marker.dtype,
            name=self.name,
        ).train(self.training)

    def _calls(self, dtype: torch.dtype | None) -> list[CallSettings]:
        return super()._calls(dtype) if self.block._needs_loop() else []

    def _store(self, weight: PackedWeight, replace_storage: bool) -> None:
        block, device = self.block, weight.codes.device
        if replace_storage and block.dtype_marker.device != device:
            was_meta = block.dtype_marker.is_meta
            block._apply(
                lambda t: torch.zeros_like(t, device=device) if was_meta else t.to(device), False
            )
        block.load_expert(self.index, self.kind, *weight.to_plain(), None, weight.input_scale)

    def _plain_state(self) -> dict[str, Tensor]:
        state = super()._plain_state()
        return state if self.bias is None else state | {"bias": self.bias}

    def _plain_keys(self) -> tuple[Sequence[str], Sequence[str]]:
        needed, optional = super()._plain_keys()
        return (*needed, *["bias"] * (self.bias is not None)), optional

    def _load_plain(self, state: Mapping[str, Tensor], replace_storage: bool) -> None:
        super()._load_plain(state, replace_storage)
        if self.bias is not None:
            with torch.inference_mode():
                self.bias.copy_(state["bias"])


class ExpertByExpert(PackedModule):
    """The part of `MXFP4Experts` that serves a block which replaced a model's float one.

    Its state has each projection's own keys, so it stays the same with adapters or without.
    """

    num_experts: int
    gating: nn.Module | None = None  # the float block, without its weights

    def hidden_projections(self) -> Iterator[tuple[str, Projection]]:
        """Yield fresh views of the experts that are not among the module's children."""
        for index in range(self.num_experts):
            for name, layer in () if str(index) in self._modules else self._views(index).items():
                yield f"{index}.{name}", layer

    def show_all(self) -> list[int]:
        """Make every expert a child, and return those that were not."""
        hidden = [index for index in range(self.num_experts) if str(index) not in self._modules]
        list(self)
        return hidden

    def hide(self, indices: Iterable[int]) -> None:
        """Forget the views of those of these experts that have nothing attached."""
        for index in indices:
            if self._is_as_stacked(index):
                del self._modules[str(index)]

    def __len__(self) -> int:
        return self.num_experts

    def __getitem__(self, index: int) -> Any:
        if self.gating is None:
            raise MXFP4Error(f"{self.label}: only a model's block has layers; use load_expert")
        key = str(range(self.num_experts)[index])
        if key not in self._modules:
            self._modules[key] = nn.ModuleDict(self._views(int(key))).train(self.training)
        return self._modules[key]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.num_experts))

    def __setitem__(self, index: int, expert: nn.Module) -> None:
        self._modules[str(range(self.num_experts)[index])] = expert

    def __getattr__(self, name: str) -> Any:
        if name.isdecimal() and self.gating is not None and int(name) < self.num_experts:
            return self[int(name)]
        return super().__getattr__(name)

    def _views(self, index: int) -> dict[str, Projection]:
        kinds = ("gate", "up", "down")[not self.operation.gated :]
        return {f"{kind}_proj": Projection(self, index, kind) for kind in kinds}

    def _is_as_stacked(self, index: int) -> bool:
        """Whether the grouped kernels compute just what this expert's layers would."""
        return all(
            type(layer) is Projection
            and layer.block is self
            and (layer.index, f"{layer.kind}_proj") == (index, name)
            and layer.operation[:2] == self.operation[:2]
            and not is_intercepted(layer)
            for name, layer in self[index]._modules.items()
        )

    def _needs_loop(self) -> bool:
        return not all(self._is_as_stacked(int(key)) for key in self._modules if key.isdecimal())

    def _run_expert(self, index: int, x: Tensor) -> Tensor:
        assert self.operation.activation
        layers: Any = self._modules.get(str(index)) or self._views(index)
        gate = layers["gate_proj"](x).float() if "gate_proj" in layers else None
        inner = activate(self.operation.activation, gate, layers["up_proj"](x).float())
        return layers["down_proj"](inner.to(x.dtype))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.gating is None:
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, layer in self.hidden_projections():
            layer._save_to_state_dict(destination, f"{prefix}{name}.", keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.gating is None:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        by_layer: dict[str, dict[str, Any]] = {}
        for key, value in state_dict.items():
            by_layer.setdefault(key.rpartition(".")[0], {})[key] = value
        for name, layer in self.hidden_projections():
            layer._load_from_state_dict(by_layer.pop(prefix + name, {}), f"{prefix}{name}.", *rest)
        others = {key: value for state in by_layer.values() for key, value in state.items()}
        nn.Module._load_from_state_dict(self, others, prefix, *rest)


def announce_loop(reason: str) -> None:
    warnings.warn(
        f"experts run one by one, in a slower loop that no graph can capture: {reason}",
        FallbackWarning,
        stacklevel=1,
    )
