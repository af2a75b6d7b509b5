"""Running a block's experts one by one."""

from collections.abc import Callable

import torch
from torch import Tensor


def run_routed(
    run: Callable[[int, Tensor], Tensor], count: int, x: Tensor, index: Tensor, weights: Tensor
) -> Tensor:
    """Sum `run(expert, rows)` over each token's experts. The host reads the routing."""
    rows, index, weights = (each.reshape(-1, each.shape[-1]) for each in (x, index, weights))
    total = torch.zeros_like(rows, dtype=torch.float32)
    for expert, (tokens, slots) in places_by_expert(index).items():
        if 0 <= expert < count:  # other values mean "no expert"
            output = run(expert, rows[tokens])
            total.index_add_(0, tokens, output.float() * weights[tokens, slots, None])
    return total.to(x.dtype).view_as(x)


def places_by_expert(index: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
    """The tokens and slots of each value in a `[tokens, slots]` index, with one wait for all."""
    chosen, order = index.flatten().sort(stable=True)
    experts, counts = torch.stack(chosen.long().unique_consecutive(return_counts=True)).tolist()
    tokens, slots = (order // index.shape[1]).split(counts), (order % index.shape[1]).split(counts)
    return dict(zip(experts, zip(tokens, slots, strict=True), strict=True))


def routed_by_position(x: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Llama 4 hands every expert all the tokens, weighted, and as zeros where it is not chosen."""
    runs = x.reshape(count, -1, x.shape[-1])
    owners = torch.arange(count, device=x.device)[:, None]
    index = torch.where((runs != 0).any(-1), owners, -1).view(-1, 1)
    return runs.flatten(0, 1), index, torch.ones_like(index, dtype=torch.float32)
