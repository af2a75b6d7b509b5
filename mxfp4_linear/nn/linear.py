"""`MXFP4Linear`: the module."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.fx import Proxy

from mxfp4_linear import ops
from mxfp4_linear.checkpoints.reader import read_layer
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import ScaleRule, dequantize, quantize
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.kernels.dispatch.warmup import CallSettings
from mxfp4_linear.kernels.problem import Plan
from mxfp4_linear.nn.base import PackedModule, check_bias, check_codes
from mxfp4_linear.operation import DEFAULT_SCHEME, Operation
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.placeholder import WeightPlaceholder

_PLAIN_KEYS = ("weight", "weight_scale")
_SCALE_KEY = "input_scale"


class MXFP4Linear(PackedModule, nn.Linear):
    """An `nn.Linear` with frozen MXFP4 weights.

    The scheme says how the input is rounded. With `rotate`, each block of 32 inputs first passes
    through a Hadamard matrix, as the weights have.

    The constructor gives zero weights, to be filled by `load_state_dict` or `load_packed`.
    """

    shuffled_codes: torch.Tensor
    shuffled_scales: torch.Tensor
    row_ranges: torch.Tensor
    input_scale: torch.Tensor | None
    spread: int

    _STATE_ONLY = _PLAIN_KEYS
    weight_scale = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: str = DEFAULT_SCHEME,
        rotate: bool = False,
        name: str = "",
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's own would allocate the float weight
        self.in_features, self.out_features = in_features, out_features
        self.name = name
        with naming(self.label):
            self.operation = Operation.named(scheme, rotate)
            self._hold(PackedWeight.zeros(out_features, in_features, device))
        self._mark(dtype, device)
        zeros = self.dtype_marker.new_zeros(out_features)
        self.register_parameter("bias", _frozen(zeros) if bias else None)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        scheme: str = DEFAULT_SCHEME,
        *,
        scale_rule: ScaleRule = "even",
        rotate: bool = False,
        name: str = "",
    ) -> Self:
        """Quantize a float layer, which is left as it is."""
        with naming(name or f"{type(linear).__name__}({linear.extra_repr()})"):
            if isinstance(linear, MXFP4Linear) or not isinstance(linear, nn.Linear):
                raise MXFP4Error("from_linear takes an unquantized nn.Linear")
            packed, scales = quantize(linear.weight, scale_rule, rotate=rotate)
        dtype = linear.weight.dtype
        layer = cls.from_packed(
            packed, scales, linear.bias, scheme, rotate=rotate, dtype=dtype, name=name
        )
        return layer.train(linear.training)

    @classmethod
    def from_packed(
        cls,
        packed: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None = None,
        scheme: str = DEFAULT_SCHEME,
        *,
        rotate: bool = False,
        input_scale: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        name: str = "",
    ) -> Self:
        """Copy codes `[N, K/2]` and scales `[N, K/32]` in the plain layout, and a bias `[N]`.

        Under a scheme that scales tokens, `input_scale` stands in for each token's own scale.
        """
        with naming(name or cls.__name__):
            weight = PackedWeight.from_plain(packed, scales, input_scale)
            if bias is not None:
                check_bias(bias, (weight.n,), packed.device)
        dtype = dtype or (torch.bfloat16 if bias is None else bias.dtype)
        layer = cls(
            weight.k, weight.n, False, "meta", dtype, scheme=scheme, rotate=rotate, name=name
        )
        layer._store(weight, replace_storage=True)
        if bias is not None:
            layer.bias = _frozen(bias.detach().clone(memory_format=torch.contiguous_format))
        return layer

    @classmethod
    def from_safetensors(
        cls,
        path: str | os.PathLike[str],
        prefix: str = "",
        *,
        scheme: str | None = None,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Load the layer named `prefix` from a safetensors file, a folder or a hub name.

        The scheme defaults to the checkpoint's, and to `w4a8` for a file with no config beside it.
        """
        stored = read_layer(path, prefix)
        scheme = scheme or stored.scheme or DEFAULT_SCHEME
        return cls.from_packed(
            *(stored.packed, stored.scales, stored.bias, scheme),
            rotate=stored.rotate,
            input_scale=stored.input_scale,
            name=prefix,
        ).to(device)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if isinstance(input, Proxy):
            return self._as_leaf(input)
        # nn.Module's attribute lookup is slow, but a parametrized bias needs it.
        parameters = self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        return ops.linear(input, self.packed_weight, bias, self.operation, self.name or self.label)

    @property
    def packed_weight(self) -> PackedWeight:
        """The layer's own buffers, as the kernels take them."""
        buffers: dict[str, Any] = self._buffers  # nn.Module's attribute lookup is slow
        return PackedWeight(
            buffers["shuffled_codes"],
            buffers["shuffled_scales"],
            buffers["row_ranges"],
            self.out_features,
            self.in_features,
            self.spread,
            buffers["input_scale"],
        )

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """A stand-in with the float weight's shape, dtype and device. `dequantize` gives values."""
        shape = (self.out_features, self.in_features)
        dtype, device = self.dtype_marker.dtype, self.packed_weight.codes.device
        return WeightPlaceholder(shape, dtype, device, self.label)

    @property
    def label(self) -> str:
        return self.name or f"MXFP4Linear({self.in_features}, {self.out_features})"

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Return the stored `[N, K]` weights, which are the rotated ones if `rotate` is set."""
        return dequantize(*self.packed_weight.to_plain(), dtype=dtype)

    def load_packed(
        self, packed: torch.Tensor, scales: torch.Tensor, input_scale: torch.Tensor | None = None
    ) -> None:
        """Replace the weights in place, so that captured graphs follow. On error nothing changes.

        A layer on the meta device has no storage to keep, and takes the device of `packed`.
        """
        with naming(self.label):
            self._load(packed, scales, input_scale, self.packed_weight.codes.is_meta)

    def plan(self, tokens: int, dtype: torch.dtype | None = None) -> Plan:
        """Return what a call with this many tokens runs; `.backend` names the backend."""
        return execute.plan_for(execute.problem_for(tokens, *self._settings(dtype)))

    def reset_parameters(self) -> None:
        """Zero the weights and the bias, as the constructor leaves them."""
        device = self.packed_weight.codes.device
        self._store(PackedWeight.zeros(self.out_features, self.in_features, device), False)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme}" + ", rotate=True" * self.rotate

    def _settings(self, dtype: torch.dtype | None) -> CallSettings:
        dtype = dtype or self.dtype_marker.dtype
        return CallSettings(dtype, self.packed_weight, self.bias, self.operation)

    def _calls(self, dtype: torch.dtype | None) -> list[CallSettings]:
        return [self._settings(dtype)] if self.out_features else []

    def _load(
        self,
        packed: torch.Tensor,
        scales: torch.Tensor,
        input_scale: torch.Tensor | None,
        replace_storage: bool,
    ) -> None:
        check_codes(packed, (self.out_features, self.in_features // 2))
        self._store(PackedWeight.from_plain(packed, scales, input_scale), replace_storage)

    def _store(self, weight: PackedWeight, replace_storage: bool) -> None:
        """The one way in which weights are written, as `packed_weight` is the one to read them."""
        self._hold(weight if replace_storage else self.packed_weight.overwrite(weight))
        if replace_storage:
            self._mark(self.dtype_marker.dtype, weight.codes.device)

    def _plain_state(self) -> dict[str, torch.Tensor]:
        weight = self.packed_weight
        state = dict(zip(_PLAIN_KEYS, weight.to_plain(), strict=True))
        return state if weight.input_scale is None else state | {_SCALE_KEY: weight.input_scale}

    def _plain_keys(self) -> tuple[Sequence[str], Sequence[str]]:
        is_static = self.packed_weight.input_scale is not None
        return _PLAIN_KEYS + (_SCALE_KEY,) * is_static, [_SCALE_KEY]

    def _check_state(self, state: Mapping[str, torch.Tensor]) -> None:
        if "bias" in state and self.bias is not None:
            check_bias(state["bias"], (self.out_features,))

    def _load_plain(self, state: Mapping[str, torch.Tensor], replace_storage: bool) -> None:
        self._load(state["weight"], state["weight_scale"], state.get(_SCALE_KEY), replace_storage)


def _frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
