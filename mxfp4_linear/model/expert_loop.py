"""MoE experts as one linear layer for each projection, where Transformers stacks them in 3-D."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from mxfp4_linear.nn.routing import routed_by_position, run_routed

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
STACKS = (*_WEIGHTS, *(f"{name}_bias" for name in _WEIGHTS))


class ExpertLoop(nn.ModuleList):
    """Each entry is one expert's projections, by name. They run one by one, as any layers."""

    def __init__(self, stacked: nn.Module) -> None:
        """The layers are views of the stacked weights, to be replaced one by one."""
        super().__init__()
        weights, biases = projection_weights(stacked), _projection_biases(stacked)
        self.num_experts = len(weights["down_proj"])
        for index in range(self.num_experts):
            layers = {
                name: _linear(stack[index], biases[name][index] if biases else None)
                for name, stack in weights.items()
            }
            self.append(nn.ModuleDict(layers))
        # Models clamp and scale in gates of their own, so the original stays, without its weights
        # and out of the module tree.
        gating = copy.copy(stacked)
        gating._parameters = {}
        for name in ("forward", "_old_forward"):  # Accelerate's, which would keep the weights alive
            gating.__dict__.pop(name, None)
        self.__dict__["gating"] = gating
        self.train(stacked.training)

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        return run_routed(self.run_expert, len(self), *self.routed(*args, **kwargs))

    def routed(
        self, hidden_states: torch.Tensor, top_k_index: Any = None, top_k_weights: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if is_routed_by_position(vars(self)["gating"]):
            return routed_by_position(hidden_states, len(self))
        return hidden_states, top_k_index, top_k_weights

    def run_expert(self, index: int, x: torch.Tensor) -> torch.Tensor:
        expert: Any = self[index]
        gate = expert.gate_proj(x) if "gate_proj" in expert else None
        return expert.down_proj(apply_gate(vars(self)["gating"], gate, expert.up_proj(x)))


def apply_gate(gating: Any, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
    """The activation, by the model's own code."""
    if gate is None:
        return gating.act_fn(up)
    if not hasattr(gating, "_apply_gate"):
        return gating.act_fn(gate) * up
    return gating._apply_gate(torch.stack((gate, up), _gate_axis(gating)).flatten(-2))


def is_routed_by_position(stacked: nn.Module) -> bool:
    return type(stacked).__name__ == "Llama4TextExperts"


def is_stacked(module: nn.Module) -> bool:
    """Whether the module holds experts in 3-D weights, in a form that we know or not."""
    is_named_so = "experts" in type(module).__name__.lower()
    return is_named_so and any(p.ndim == 3 for p in module.parameters(recurse=False))


def can_unstack(module: nn.Module) -> bool:
    """Whether `ExpertLoop` computes what this module does. Transformers' own flags say so."""
    is_known = hasattr(module, "is_concatenated") or is_routed_by_position(module)
    return (
        is_known
        and is_stacked(module)
        and not getattr(module, "has_post_expert_norm", False)
        and all(name in STACKS for name in module.state_dict())
    )


def is_transposed(stacked: nn.Module) -> bool:
    return getattr(stacked, "is_transposed", is_routed_by_position(stacked))


def projection_weights(stacked: nn.Module) -> dict[str, torch.Tensor]:
    """Return `[experts, N, K]` views."""
    weights = {
        name: stack.detach().mT if is_transposed(stacked) else stack.detach()
        for name, stack in stacked.named_parameters(recurse=False)
        if name in _WEIGHTS
    }
    return split_gate_up(stacked, weights)


def restacked(block: Any, weight_of: Callable[[Any], torch.Tensor]) -> nn.Module:
    """Return the float block that a loop or an `MXFP4Experts` replaced, with these weights."""
    stacked, experts = copy.copy(block.gating), list(block)
    stacked._parameters = {}
    names = (
        {"gate_up_proj": ("gate_proj", "up_proj")}
        if "gate_proj" in experts[0]
        else {"up_proj": ("up_proj",)}
    )

    def joined(parts: Iterable[str], read: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        stacks = [torch.stack([read(expert[part]) for expert in experts]) for part in parts]
        return torch.stack(stacks, 2 if _gate_axis(stacked) == -1 else 1).flatten(1, 2)

    for name, parts in (names | {"down_proj": ("down_proj",)}).items():
        weight = joined(parts, weight_of)
        stacked.register_parameter(
            name, nn.Parameter(weight.mT.contiguous() if is_transposed(stacked) else weight)
        )
        if experts[0][parts[0]].bias is not None:
            stacked.register_parameter(
                f"{name}_bias", nn.Parameter(joined(parts, lambda layer: layer.bias))
            )
    return stacked.train(block.training)


def split_gate_up(stacked: nn.Module, stacks: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Turn `gate_up_proj`, whose outputs are dimension 1, into `gate_proj` and `up_proj`."""
    if "gate_up_proj" not in stacks:
        return stacks
    rest = dict(stacks)
    if _gate_axis(stacked) == -1:
        gate, up = rest.pop("gate_up_proj").unflatten(1, (-1, 2)).unbind(2)
    else:
        gate, up = rest.pop("gate_up_proj").chunk(2, dim=1)
    return {"gate_proj": gate, "up_proj": up, **rest}


def _gate_axis(stacked: nn.Module) -> int:
    """gpt-oss alternates gate and up outputs, where the others put all of the gate's first."""
    return -2 if getattr(stacked, "is_concatenated", True) else -1


def _projection_biases(stacked: nn.Module) -> dict[str, torch.Tensor]:
    biases = {
        name.removesuffix("_bias"): stack.detach()
        for name, stack in stacked.named_parameters(recurse=False)
        if name not in _WEIGHTS
    }
    return split_gate_up(stacked, biases)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    if bias is not None:
        linear.bias = nn.Parameter(bias.clone())
    return linear
