"""MoE experts as one linear layer for each projection, where Transformers stacks them in 3-D."""

import copy

import torch
from torch import nn

# Checkpoints that follow Mixtral's number the projections.
NUMBERED_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

STACKS = ("gate_up_proj", "up_proj", "down_proj")
_LLAMA4_EXPERTS = "Llama4TextExperts"


class Experts(nn.ModuleList):
    """Each entry is one expert's projections, by name."""

    def __init__(self, stacked: nn.Module) -> None:
        """The layers are views of the stacked weights, to be replaced one by one."""
        super().__init__()
        weights = projection_weights(stacked)
        self.num_experts = len(weights["down_proj"])
        for index in range(self.num_experts):
            self.append(nn.ModuleDict({name: _linear(w[index]) for name, w in weights.items()}))
        # Models clamp and scale in gates of their own, so the original stays, without its weights
        # and out of the module tree.
        gating = copy.copy(stacked)
        gating._parameters = {}
        self.__dict__["gating"] = gating
        self.train(stacked.training)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in top_k_index.unique().tolist():
            if 0 <= index < self.num_experts:  # other values mean "no expert"
                tokens, slots = torch.where(top_k_index == index)
                output = self.run_expert(index, hidden_states[tokens])
                total.index_add_(0, tokens, output.float() * top_k_weights[tokens, slots, None])
        return total.to(hidden_states.dtype)

    def run_expert(self, index: int, x: torch.Tensor) -> torch.Tensor:
        layers, gating = dict(self[index].named_children()), self.__dict__["gating"]
        up = layers["up_proj"](x)
        if "gate_proj" not in layers:
            inner = gating.act_fn(up)
        elif hasattr(gating, "_apply_gate"):
            inner = gating._apply_gate(torch.cat((layers["gate_proj"](x), up), dim=-1))
        else:
            inner = gating.act_fn(layers["gate_proj"](x)) * up
        return layers["down_proj"](inner)


class Llama4Experts(Experts):
    """Llama 4 hands every expert an equal run of rows, already weighted."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        runs = hidden_states.reshape(self.num_experts, -1, hidden_states.shape[-1])
        return torch.cat([self.run_expert(index, run) for index, run in enumerate(runs)])


def unstack(stacked: nn.Module) -> Experts:
    return Llama4Experts(stacked) if type(stacked).__name__ == _LLAMA4_EXPERTS else Experts(stacked)


def is_stacked(module: nn.Module) -> bool:
    """Whether the module holds experts in 3-D weights, in a form that we know or not."""
    is_named_so = "experts" in type(module).__name__.lower()
    return is_named_so and any(p.ndim == 3 for p in module.parameters(recurse=False))


def can_unstack(module: nn.Module) -> bool:
    """Whether `Experts` computes what this module does. Transformers' own flags say so."""
    only_weights = all(name in STACKS for name in module.state_dict())
    is_plain = getattr(module, "is_concatenated", type(module).__name__ == _LLAMA4_EXPERTS)
    has_norm = getattr(module, "has_post_expert_norm", False)
    return is_stacked(module) and only_weights and is_plain and not has_norm


def projection_weights(stacked: nn.Module) -> dict[str, torch.Tensor]:
    """Return `[experts, N, K]` views."""
    transposed = getattr(stacked, "is_transposed", type(stacked).__name__ == _LLAMA4_EXPERTS)
    weights = {
        name: stack.detach().mT if transposed else stack.detach()
        for name, stack in stacked.named_parameters(recurse=False)
    }
    if "gate_up_proj" in weights:
        gate, up = weights.pop("gate_up_proj").chunk(2, dim=1)
        weights = {"gate_proj": gate, "up_proj": up, **weights}
    return weights


def _linear(weight: torch.Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear
