"""How much of a quantized model's loss each layer causes, from one backward pass.

To second order, a layer that moves its output by `d` at some token adds `(g . d)^2 / 2` to the KL,
where `g` is the gradient there of the log-likelihood of tokens drawn from the model itself.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from mxfp4_linear.calibration.data.generation import draw
from mxfp4_linear.calibration.methods.smoothquant import UP_PROJECTIONS
from mxfp4_linear.nn.experts import MXFP4Experts
from mxfp4_linear.nn.linear import MXFP4Linear
from mxfp4_linear.recipe.architectures import EXPERT_NAME

LONGEST_SEQUENCE = 512  # the backward pass keeps all of one's activations


def layer_losses(
    reference: Any, quantized: Any, sequences: Sequence[torch.Tensor], tokens: int
) -> dict[str, float]:
    """Estimate the mean KL if only one layer were quantized, for each, from the largest down.

    A block's experts count as one layer. About `tokens` tokens are used.
    """
    names = {
        unit_of(name)
        for name, module in quantized.named_modules()
        if isinstance(module, MXFP4Linear | MXFP4Experts)
    } & dict(reference.named_modules()).keys()
    losses: dict[str, float] = dict.fromkeys(sorted(names), 0.0)
    generator, used = torch.Generator().manual_seed(0), 0
    reference.requires_grad_(False)
    for ids in (each[:, :LONGEST_SEQUENCE] for each in sequences):
        found = _outputs_and_gradients(reference, losses, ids, generator)

        def compare(name: str, ours: torch.Tensor, found: Any = found) -> torch.Tensor:
            """Hand on the float model's output, so that no later layer is blamed for this one."""
            if not found[name] or found[name][0][0].shape != ours.shape:
                return ours
            exact, gradient = (t.to(ours.device).float() for t in found[name].pop(0))
            factors = _smoothed_by(ours, exact) if name.endswith(UP_PROJECTIONS) else 1.0
            losses[name] += float(((ours / factors - exact) * gradient).sum(-1).square().sum()) / 2
            return (exact * factors).to(ours.dtype)

        with _replacing_outputs(quantized, losses, compare), torch.no_grad():
            logits_of(quantized, ids)
        if (used := used + ids.numel()) >= tokens:
            break
    return {name: losses[name] / used for name in sorted(losses, key=lambda name: -losses[name])}


def unit_of(path: str) -> str:
    return expert["experts"] if (expert := EXPERT_NAME.fullmatch(path)) else path


def logits_of(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids.to(model.device), use_cache=False).logits[0]


def drawn_likelihood(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The log-likelihood of a token drawn from each row of `[T, vocabulary]` logits."""
    scores = logits.float().log_softmax(-1)
    return scores.gather(1, draw(scores.detach(), generator)).sum()


@torch.enable_grad()
def _outputs_and_gradients(
    model: Any, names: Iterable[str], ids: torch.Tensor, generator: torch.Generator
) -> dict[str, list[tuple[torch.Tensor, torch.Tensor]]]:
    calls: list[tuple[str, torch.Tensor]] = []

    def keep(name: str, output: torch.Tensor) -> torch.Tensor:
        calls.append((name, output.requires_grad_()))
        return output.clone()  # the model may change it in place

    with _replacing_outputs(model, names, keep):
        likelihood = drawn_likelihood(logits_of(model, ids), generator)
    outputs = [output for _, output in calls]
    gradients = torch.autograd.grad(likelihood, outputs, materialize_grads=True) if calls else ()
    found: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {name: [] for name in names}
    for (name, output), gradient in zip(calls, gradients, strict=True):
        found[name].append((output.detach(), gradient))
    return found


def _smoothed_by(ours: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """The factor by which smoothing moved each channel's size between this layer and the next."""
    sizes = [t.float().reshape(-1, t.shape[-1]).norm(dim=0) for t in (ours, exact)]
    logs = (sizes[0] / sizes[1]).log().nan_to_num(0.0, 0.0, 0.0)
    return (logs - logs.mean()).exp()


def _replacing_outputs(
    model: nn.Module, names: Iterable[str], replace: Callable[[str, torch.Tensor], torch.Tensor]
) -> ExitStack:
    def hook(name: str, module: nn.Module, args: Any, output: Any) -> Any:
        return replace(name, output) if torch.is_tensor(output) else output

    hooks = ExitStack()
    for name in names:
        hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(hook, name)))
    return hooks
