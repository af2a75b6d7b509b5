"""A gated MLP's gate, up projection and activation as one kernel."""

import inspect
import operator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from mxfp4_linear.kernels.dispatch.warmup import CallSettings
from mxfp4_linear.model.activations import activation_of
from mxfp4_linear.model.linears import has_own_forward, replace
from mxfp4_linear.nn.base import is_intercepted
from mxfp4_linear.nn.fused_linear import FusedLinear
from mxfp4_linear.nn.linear import MXFP4Linear

_ACTIVATION_NAMES = ("act_fn", "activation_fn")
_ACCELERATES = ("forward", "_old_forward", "_hf_hook")  # attributes that `replace` renews


class Fusion(NamedTuple):
    """In a tuple, the call stays out of the module tree and the state."""

    call: FusedLinear
    activation: nn.Module
    replaced: dict[str, nn.Module]  # the MLP's children that it stands for


class FusedMLP(nn.Module):
    """Takes over the children, hooks and attributes of an MLP whose formula is `_unfused`."""

    _fusion: Fusion
    _replaced_class: Any

    def __init__(self, mlp: nn.Module, fusion: Fusion) -> None:
        vars(self).update(vars(mlp), _fusion=fusion, _replaced_class=type(mlp))
        for name in _ACCELERATES:
            vars(self).pop(name, None)

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        (x,) = (*args, *kwargs.values())  # models name it as they like
        if not self._is_fused(x.device, x.dtype):
            return _unfused(self, x)
        return self._modules["down_proj"](self._fusion.call(x))  # type: ignore[misc]

    def unfused(self) -> nn.Module:
        mlp: nn.Module = self._replaced_class.__new__(self._replaced_class)
        own = ("_fusion", "_replaced_class", *_ACCELERATES)
        vars(mlp).update({name: value for name, value in vars(self).items() if name not in own})
        return mlp

    def _calls(self, dtype: torch.dtype | None) -> list[CallSettings]:
        """For `warm_up`."""
        call = self._fusion.call
        marker = call.linear.dtype_marker
        return call._calls(dtype) if self._is_fused(marker.device, dtype or marker.dtype) else []

    def _is_fused(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Asked on every call, since adapters and hooks come and go."""
        call, activation, replaced = self._fusion
        return (
            _is_fast(device, dtype)
            and not self.training  # a checkpointed block must give the same bits in both passes
            and all(self._modules[name] is child for name, child in replaced.items())
            and not is_intercepted(activation)
            and call._obstacle(dtype) is None
        )


def fuse_gated_mlps(model: nn.Module) -> None:
    """Only Transformers' classes: a user's `forward` may have effects that a trace misses."""
    for path, mlp in list(model.named_modules())[1:]:
        children: dict[str, Any] = mlp._modules
        name = next((name for name in _ACTIVATION_NAMES if name in children), None)
        if name is None or not type(mlp).__module__.startswith("transformers."):
            continue
        module, gate = children[name], children.get("gate_proj")
        replaced = {key: child for key, child in children.items() if key != "down_proj"}
        if (
            all(type(child) is MXFP4Linear for child in replaced.values() if child is not module)
            and not (module.state_dict() or is_intercepted(module) or has_own_forward(mlp))
            and _computes_the_formula(type(mlp), tuple(children))  # type: ignore[arg-type]
            and (activation := activation_of(partial(_gated, module), gated=True))
        ):
            up = children["gate_up_proj" if gate is None else "up_proj"]
            call = FusedLinear(up, gate=gate, activation=activation)
            replace(model, path, FusedMLP(mlp, Fusion(call, module, replaced)))


def _unfused(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    activation = mlp.act_fn if "act_fn" in mlp._modules else mlp.activation_fn
    if "gate_proj" in mlp._modules:
        return mlp.down_proj(activation(mlp.gate_proj(x)) * mlp.up_proj(x))
    gate, up = mlp.gate_up_proj(x).chunk(2, dim=-1)
    return mlp.down_proj(activation(gate) * up)


def _gated(function: nn.Module, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
    return function(gate) * up


def _is_fast(device: torch.device, dtype: torch.dtype) -> bool:
    """Otherwise the reference backend runs, on which fusion saves nothing."""
    return device.type == "cuda" and dtype != torch.float32


@cache
def _computes_the_formula(kind: Any, children: tuple[str, ...]) -> bool:
    """Trace on a bare module. It has only the children, so no branch can depend on an attribute."""

    def traced(forward: Any) -> set[object]:
        probe = type("Probe", (nn.Module,), {"forward": lambda self, x: forward(self, x)})()
        probe._modules = {name: nn.Identity() for name in children}
        del probe.training
        return set(map(_expression, fx.Tracer().trace(probe).nodes))

    try:
        has_one_input = len(inspect.signature(kind.forward).parameters) == 2
        return has_one_input and traced(kind.forward) == traced(_unfused)
    except Exception:  # it does something else, and fails on the probe in a way of its own
        return False


def _expression(node: Any) -> object:
    if not isinstance(node, fx.Node):
        return node
    operands = map(_expression, (*node.args, *node.kwargs.values()))
    return node.target, frozenset(operands) if node.target is operator.mul else tuple(operands)
