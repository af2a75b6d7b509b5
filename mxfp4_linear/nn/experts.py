"""`MXFP4Experts`: the experts of one block of a mixture-of-experts model."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import Proxy

from mxfp4_linear import ops
from mxfp4_linear.checkpoints.stored_experts import read_experts
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import dequantize
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.kernels.dispatch.warmup import CallSettings
from mxfp4_linear.kernels.problem import Plan, Routing
from mxfp4_linear.nn.base import BUFFER_NAMES, check_bias, check_codes
from mxfp4_linear.nn.projections import ExpertByExpert, announce_loop
from mxfp4_linear.nn.routing import routed_by_position, run_routed
from mxfp4_linear.operation import (
    DEFAULT_SCHEME,
    Activation,
    Operation,
    activation_named,
    scheme_named,
)
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts

_PROJECTIONS = ("gate", "up", "down")
_BUFFERS = {each: tuple(f"{each}_{name}" for name in BUFFER_NAMES) for each in _PROJECTIONS}
# A state's keys are the names of `from_packed`'s arguments.
_WEIGHT_KEYS = ("gate_up", "gate_up_scales", "down", "down_scales")
_BIAS_KEYS = ("gate_up_bias", "down_bias")
_SCALE_KEYS = ("gate_up_input_scale", "down_input_scale")


class MXFP4Experts(ExpertByExpert):
    """Frozen MXFP4 experts: `y[t] = sum over j of w[t, j] * down_e(act(gate_up_e(x[t])))`.

    `e` is `top_k_index[t, j]`, and one outside `[0, num_experts)` adds nothing. With
    `weighs_input`, `w` multiplies the expert's input and not its output. `top_k` only tells
    `warm_up` and `plan` what calls to expect; the first call sets it too.

    The constructor gives zero weights, to be filled by `load_state_dict` or `load_expert`.
    """

    _STATE_ONLY = (*_WEIGHT_KEYS, "gate_up_bias", "gate_up_input_scale")
    gate_up = gate_up_scales = down = down_scales = gate_up_bias = gate_up_input_scale = None
    is_routed_by_position = False  # a call has no routing, as in Llama 4

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: str = DEFAULT_SCHEME,
        activation: str | Activation = "silu",
        rotate: bool = False,
        weighs_input: bool = False,
        static_scale: bool = False,
        top_k: int | None = None,
        name: str = "",
    ) -> None:
        super().__init__()
        self.num_experts, self.top_k, self.name = num_experts, top_k, name
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self._mark(dtype, device)
        with naming(self.label):
            if top_k is not None and top_k < 1:
                raise MXFP4Error(f"top_k is {top_k}; it must be at least 1")
            self.operation = Operation(
                scheme_named(scheme),
                rotate,
                activation=activation_named(activation),
                weighs_input=weighs_input,
            )
            sizes = num_experts, hidden_size, intermediate_size
            bias_dtype = self.dtype_marker.dtype if bias else None
            gated = self.operation.gated
            self._hold_all(PackedExperts.zeros(*sizes, gated, bias_dtype, static_scale, device))

    @classmethod
    def from_packed(
        cls,
        gate_up: Tensor,
        gate_up_scales: Tensor,
        down: Tensor,
        down_scales: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        scheme: str = DEFAULT_SCHEME,
        activation: str | Activation = "silu",
        *,
        gate_up_input_scale: Tensor | None = None,
        down_input_scale: Tensor | None = None,
        rotate: bool = False,
        weighs_input: bool = False,
        top_k: int | None = None,
        dtype: torch.dtype | None = None,
        name: str = "",
    ) -> Self:
        """Copy codes `[E, 2I, H/2]` and `[E, H, I/2]` with their scales, in the plain layout.

        The gate's rows come first. Under an activation with no gate, `gate_up` has I rows.
        """
        if down.ndim != 3:
            raise MXFP4Error(
                f"{name or cls.__name__}: down has shape {list(down.shape)}, not [E, H, I/2]"
            )
        biases = [bias for bias in (gate_up_bias, down_bias) if bias is not None]
        experts = cls(
            *(down.shape[0], down.shape[1], down.shape[2] * 2, bool(biases), "meta"),
            dtype or (biases[0].dtype if biases else torch.bfloat16),
            scheme=scheme,
            activation=activation,
            rotate=rotate,
            weighs_input=weighs_input,
            top_k=top_k,
            name=name,
        )
        tensors = (gate_up, gate_up_scales, down, down_scales, gate_up_bias, down_bias)
        keys = (*_WEIGHT_KEYS, *_BIAS_KEYS, *_SCALE_KEYS)
        given = zip(keys, (*tensors, gate_up_input_scale, down_input_scale), strict=True)
        with naming(experts.label):
            experts._load_plain({key: each for key, each in given if each is not None}, True)
        return experts

    @classmethod
    def from_safetensors(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        *,
        scheme: str | None = None,
        activation: str | Activation | None = None,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Load the block named `prefix` from a safetensors file, a folder or a hub name.

        The scheme and the activation default to the checkpoint's.
        """
        stored, activation, weighs_input = read_experts(path, prefix, activation)
        if not activation:
            raise MXFP4Error(f"{path}: no config names the experts' activation; pass activation=")
        arguments = stored._replace(scheme=scheme or stored.scheme or DEFAULT_SCHEME)._asdict()
        return cls.from_packed(
            **arguments, activation=activation, weighs_input=weighs_input, name=prefix
        ).to(device)

    def forward(
        self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None
    ) -> Tensor:
        if isinstance(hidden_states, Proxy):
            return self._as_leaf(hidden_states, top_k_index, top_k_weights)
        if self.is_routed_by_position:
            hidden_states, top_k_index, top_k_weights = routed_by_position(hidden_states, len(self))
        elif top_k_index is None or top_k_weights is None:
            raise MXFP4Error(f"{self.label}: a call needs top_k_index and top_k_weights")
        if self._modules and self._needs_loop():
            announce_loop("a projection has an adapter, a hook or a scheme of its own")
            return run_routed(
                self._run_expert, len(self), hidden_states, top_k_index, top_k_weights
            )
        weights = self.packed_experts
        y = ops.experts(
            hidden_states, weights, top_k_index, top_k_weights, self.operation, self.label
        )
        if not torch.compiler.is_compiling() and self.top_k is None:
            self.top_k = top_k_index.shape[-1]
        return y

    @property
    def packed_experts(self) -> PackedExperts:
        """The module's own buffers, as the kernels take them."""
        buffers: dict[str, Any] = self._buffers  # nn.Module's attribute lookup is slow
        inner, hidden = self.intermediate_size, self.hidden_size
        return PackedExperts(
            self._stack("gate", inner, hidden) if self.operation.gated else None,
            self._stack("up", inner, hidden),
            self._stack("down", hidden, inner),
            buffers["gate_bias"],
            buffers["up_bias"],
            buffers["down_bias"],
        )

    @property
    def label(self) -> str:
        sizes = self.num_experts, self.hidden_size, self.intermediate_size
        return self.name or f"MXFP4Experts({sizes[0]}, {sizes[1]}, {sizes[2]})"

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """Return the stored `gate_up` `[E, 2I, H]` and `down` `[E, H, I]`."""
        plain = self.packed_experts.to_plain()
        return dequantize(plain[0], plain[1], dtype), dequantize(plain[2], plain[3], dtype)

    def load_packed(
        self, gate_up: Tensor, gate_up_scales: Tensor, down: Tensor, down_scales: Tensor
    ) -> None:
        """Replace the weights in place, so captured graphs follow. On error nothing changes."""
        state = zip(_WEIGHT_KEYS, (gate_up, gate_up_scales, down, down_scales), strict=True)
        with naming(self.label):
            self._check_has_storage(down.is_meta)
            self._load_plain(dict(state), replace_storage=False)

    def load_expert(
        self,
        index: int,
        projection: str,
        packed: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        """Replace one expert's `gate`, `up` or `down` in place. On error nothing changes.

        A bias or an input scale that is not given stays. The gate shares up's input scale.
        """
        weights = self.packed_experts._asdict()
        with naming(f"{self.label}, expert {index}, {projection}"):
            stack = weights[projection] if projection in _PROJECTIONS else None
            if stack is None or not 0 <= index < self.num_experts:
                raise MXFP4Error(f"there is no such weight in {self.extra_repr()}")
            self._check_has_storage(packed.is_meta)
            check_codes(packed, (stack.n, stack.k // 2))
            weight = PackedWeight.from_plain(packed, scales, input_scale)
            biases = weights[f"{projection}_bias"]
            input_scales = weights["down" if projection == "down" else "up"].input_scale
            if bias is not None:
                check_bias(bias, (stack.n,))
            writes = [(biases, bias, "bias"), (input_scales, weight.input_scale, "static_scale")]
            for held, given, option in writes:
                if held is None and given is not None:
                    raise MXFP4Error(f"it was made without {option}=True")
        stack.expert(index).overwrite(PackedWeight(*weight[:6]))
        with torch.inference_mode():
            for held, given, _ in writes:
                if given is not None:
                    held[index] = given
        if not packed.is_meta:
            setattr(self, f"{projection}_spread", int(stack.row_ranges[..., 1].max()))

    def plan(
        self, tokens: int, dtype: torch.dtype | None = None, *, top_k: int | None = None
    ) -> Plan:
        """Return what a call with this many tokens runs; `.backend` names the backend."""
        routing = Routing(self.num_experts, top_k or self.top_k or 1)
        return execute.plan_for(execute.problem_for(tokens, *self._settings(dtype, routing)))

    def extra_repr(self) -> str:
        flags = {
            "bias": self._buffers["up_bias"] is not None,
            "rotate": self.rotate,
            "weighs_input": self.operation.weighs_input,
        }
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, scheme={self.scheme}, "
            f"activation={self.operation.activation}"
        ) + "".join(f", {flag}=True" for flag, is_set in flags.items() if is_set)

    def _stack(self, projection: str, n: int, k: int) -> PackedWeight:
        buffers: dict[str, Any] = self._buffers
        codes, scales, ranges, input_scale = _BUFFERS[projection]
        spread = getattr(self, projection + "_spread")
        return PackedWeight(
            buffers[codes], buffers[scales], buffers[ranges], n, k, spread, buffers[input_scale]
        )

    def _hold_all(self, weights: PackedExperts) -> None:
        for projection, stack, bias in zip(_PROJECTIONS, weights[:3], weights[3:], strict=True):
            if stack is not None:
                self._hold(stack, f"{projection}_")
            self.register_buffer(f"{projection}_bias", bias, persistent=False)
        self._mark(self.dtype_marker.dtype, weights.up.codes.device)

    def _settings(self, dtype: torch.dtype | None, routing: Routing) -> CallSettings:
        dtype = dtype or self.dtype_marker.dtype
        return CallSettings.of_experts(dtype, self.packed_experts, self.operation, routing)

    def _calls(self, dtype: torch.dtype | None) -> list[CallSettings]:
        if self.top_k is None:
            warnings.warn(
                f"warm_up skips {self.label}, whose kernels depend on top_k; "
                "set its .top_k, or call it once",
                stacklevel=1,
            )
            return []
        # Routers give their weights in float32 or in the model's dtype.
        routings = (
            Routing(self.num_experts, self.top_k, weight_dtype=weight_dtype)
            for weight_dtype in (torch.float32, dtype or self.dtype_marker.dtype)
        )
        return [self._settings(dtype, routing) for routing in routings]

    def _plain_state(self) -> dict[str, Tensor]:
        keys = (*_WEIGHT_KEYS, *_BIAS_KEYS, *_SCALE_KEYS)
        plain = zip(keys, self.packed_experts.to_plain(), strict=True)
        return {key: tensor for key, tensor in plain if tensor is not None}

    def _plain_keys(self) -> tuple[Sequence[str], Sequence[str]]:
        weights = self.packed_experts
        has_bias, is_static = weights.up_bias is not None, weights.up.input_scale is not None
        return _WEIGHT_KEYS + _BIAS_KEYS * has_bias + _SCALE_KEYS * is_static, _SCALE_KEYS

    def _load_plain(self, state: Mapping[str, Tensor], replace_storage: bool) -> None:
        held, count = self.packed_experts, self.num_experts
        rows = self.intermediate_size * (2 if held.gate else 1)
        biases: list[Tensor | None] = []
        for key, n, k in (("gate_up", rows, held.up.k), ("down", held.down.n, held.down.k)):
            with naming(key):
                check_codes(state[key], (count, n, k // 2))
                biases.append(None if held.up_bias is None else state.get(f"{key}_bias"))
                if biases[-1] is not None:
                    check_bias(biases[-1], (count, n))
        weights = PackedExperts.from_plain(
            *(state[key] for key in _WEIGHT_KEYS),
            *biases,
            *(state.get(key) for key in _SCALE_KEYS),
        )
        self._hold_all(weights if replace_storage else held.overwrite(weights))
