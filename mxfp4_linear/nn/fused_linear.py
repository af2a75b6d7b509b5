"""`FusedLinear`: a norm, a layer or two and an activation, in one call."""

import warnings

import torch
from torch import Tensor, nn

from mxfp4_linear import ops
from mxfp4_linear.errors import FallbackWarning, MXFP4Error
from mxfp4_linear.kernels.dispatch.warmup import CallSettings
from mxfp4_linear.kernels.reference import activate
from mxfp4_linear.nn.base import is_intercepted
from mxfp4_linear.nn.linear import MXFP4Linear
from mxfp4_linear.operation import Activation, activation_named
from mxfp4_linear.weights.packed import N_MULTIPLE


class FusedLinear(nn.Module):
    """Computes `activation(gate(h), linear(h))` with `h = norm(x + residual)`.

    Every step but `linear` is optional. Under a gated activation with no `gate`, `linear` has the
    gate's rows and then up's. The modules are shared, not copied.
    """

    def __init__(
        self,
        linear: MXFP4Linear,
        *,
        gate: MXFP4Linear | None = None,
        activation: str | Activation | None = None,
        norm: nn.RMSNorm | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(linear, MXFP4Linear) or not isinstance(gate, MXFP4Linear | None):
            raise MXFP4Error("FusedLinear takes MXFP4Linear layers; quantize them first")
        self.norm, self.gate, self.linear = norm, gate, linear
        self.activation = None if activation is None else activation_named(activation)
        is_gated = self.activation is not None and self.activation.gated
        n, k = linear.out_features, linear.in_features
        if gate is None and is_gated and n % 2:
            raise MXFP4Error(f"{linear.label}: its {n} outputs cannot be halved into gate and up")
        if gate is not None and not (is_gated and (gate.out_features, gate.in_features) == (n, k)):
            raise MXFP4Error(f"{gate.label}: a gate needs a gated activation, and up's shape")
        if norm is not None and (type(norm) is not nn.RMSNorm or norm.normalized_shape != (k,)):
            raise MXFP4Error(
                f"{linear.label}: the norm must be an nn.RMSNorm({k}), "
                "because other classes differ in how they apply their weight"
            )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """With a residual, return the result and `x + residual`."""
        if residual is not None and self.norm is None:
            raise MXFP4Error("FusedLinear adds a residual only before a norm, and it has none")
        if obstacle := self._obstacle(x.dtype):
            if not torch.compiler.is_compiling():
                warnings.warn(f"FusedLinear runs unfused: {obstacle}", FallbackWarning, 1)
            y, total = self._step_by_step(x, residual)
        else:
            linear, gate, norm = self.linear, self.gate, self.norm
            y, total = ops.fused_linear(
                *(x, linear.packed_weight, linear.bias),
                linear.operation._replace(activation=self.activation),
                gate=None if gate is None else gate.packed_weight,
                gate_bias=None if gate is None else gate.bias,
                norm_weight=None if norm is None else norm.weight,
                epsilon=0.0 if norm is None else _epsilon(norm),
                residual=residual,
                name=linear.label,
            )
        return y if total is None else (y, total)

    def extra_repr(self) -> str:
        return f"activation={self.activation}"

    def _obstacle(self, dtype: torch.dtype) -> str | None:
        """Asked on each call, since adapters, hooks and new weights may come at any time."""
        linear, gate, norm = self.linear, self.gate, self.norm
        if not (
            _is_plain(linear, MXFP4Linear)
            and (gate is None or _is_plain(gate, MXFP4Linear))
            and (norm is None or _is_plain(norm, nn.RMSNorm))
        ):
            return "one of its modules has an adapter or a hook"
        if norm is not None and (norm.weight is None or norm.weight.dtype != dtype):
            return "the norm has no weight of the input's dtype"
        if gate is None:
            is_gated = self.activation is not None and self.activation.gated
            is_ragged = is_gated and linear.out_features % (2 * N_MULTIPLE)
            return f"gate and up need a multiple of {N_MULTIPLE} rows each" if is_ragged else None
        if gate.operation != linear.operation or _dtype_of(gate.bias) != _dtype_of(linear.bias):
            return "gate and up differ in scheme, rotation or bias"
        has_scale = any(layer.packed_weight.input_scale is not None for layer in (gate, linear))
        if has_scale and linear.operation.scheme.scales_tokens:
            return "gate and up have a static input scale each; merge them into one layer"
        return None

    def _step_by_step(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        total = None if residual is None else x + residual
        x = x if total is None else total
        x = x if self.norm is None else self.norm(x)
        y = self.linear(x)
        if self.activation is None:
            return y, total
        gate, up = None if self.gate is None else self.gate(x).float(), y.float()
        if gate is None and self.activation.gated:
            gate, up = up.chunk(2, dim=-1)
        return activate(self.activation, gate, up).to(y.dtype), total

    def _calls(self, dtype: torch.dtype | None) -> list[CallSettings]:
        if not _is_plain(self.linear, MXFP4Linear):
            return []
        dtype, weight, bias, operation, _ = self.linear._settings(dtype)
        if self._obstacle(dtype):
            return []
        operation = operation._replace(activation=self.activation, norm=self.norm is not None)
        if self.gate is not None:
            weight = weight._replace(spread=max(weight.spread, self.gate.packed_weight.spread))
        elif operation.gated:
            weight = weight.halves()[1]
        return [
            CallSettings(dtype, weight, bias, operation._replace(residual=residual))
            for residual in (False, True)[: 1 + operation.norm]
        ]


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module would run `kind.forward` and nothing else."""
    return type(module).forward is kind.forward and not is_intercepted(module)


def _epsilon(norm: nn.RMSNorm) -> float:
    return torch.finfo(torch.float32).eps if norm.eps is None else norm.eps


def _dtype_of(bias: Tensor | None) -> torch.dtype | None:
    return None if bias is None else bias.dtype
