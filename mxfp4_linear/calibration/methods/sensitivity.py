"""How much of a quantized model's loss each layer causes, from one backward pass.

To second order, a layer that moves its output by `d` at some token adds `(g . d)^2 / 2` to the KL,
where `g` is the gradient there, of those that `Prediction` draws.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from mxfp4_linear.calibration.backward import Seen, Step, leading_sequences, pass_back
from mxfp4_linear.calibration.blocks import replacing_outputs, within
from mxfp4_linear.calibration.job import Batch, Job
from mxfp4_linear.calibration.methods.smoothquant import UP_PROJECTIONS
from mxfp4_linear.calibration.stream import Call
from mxfp4_linear.recipe.architectures import EXPERT_NAME

# Gives the quantized form of a float block at a path, for a while.
Quantized = Callable[[str, nn.Module], AbstractContextManager[nn.Module]]


def layer_losses(
    job: Job,
    layers: Collection[str],
    quantized: Quantized,
    sequences: Sequence[torch.Tensor],
    tokens: int,
) -> dict[str, float]:
    """Estimate the mean KL if only one layer were quantized, for each, from the largest down.

    A block's experts count as one layer. About `tokens` tokens are used.
    """
    units = dict.fromkeys(_measured_at(job.model.model, path) for path in layers)
    sequences, losses = leading_sequences(sequences, tokens), Counter[str]()
    for step in pass_back(job, sequences, "Measuring each layer's loss"):
        names = list(within(step.prefix, units))
        step.differentiate(names, partial(_compare, job, step, quantized, names, losses))
    total = Counter[str]()
    for each in job.ranks.each(losses):
        total.update(each)
    used = len(sequences) * job.objective.positions(sequences[0].numel())
    return {name: total[name] / used for name in sorted(total, key=lambda name: -total[name])}


def unit_of(path: str) -> str:
    return expert["experts"] if (expert := EXPERT_NAME.fullmatch(path)) else path


def _measured_at(model: nn.Module, path: str) -> str:
    """A plain list of experts is never called itself."""
    is_called = type(model.get_submodule(unit_of(path))).forward is not nn.Module.forward
    return unit_of(path) if is_called else path


def _compare(
    job: Job,
    step: Step,
    quantized: Quantized,
    names: list[str],
    losses: Any,
    _: Batch,
    call: Call,
    seen: dict[str, list[Seen]],
) -> None:
    def compare(name: str, _: object, ours: torch.Tensor) -> torch.Tensor:
        """Hand on the float model's output, so that no later layer is blamed for this one."""
        if not seen.get(name) or seen[name][0].output.shape != ours.shape:
            return ours
        exact, gradient = (t.to(ours.device).float() for t in seen[name].pop(0)[1:])
        factors = _smoothed_by(ours, exact) if name.endswith(UP_PROJECTIONS) else 1.0
        change = ((ours / factors - exact) * gradient).sum(-1)
        losses[unit_of(f"{step.prefix}.{name}")] += float(change.square().sum()) / 2
        return (exact * factors).to(ours.dtype)

    if seen:
        with quantized(step.prefix, step.block) as block, replacing_outputs(block, names, compare):
            call.run(block, job.model.dtype)


def _smoothed_by(ours: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """The factor by which smoothing moved each channel's size between this layer and the next."""
    sizes = [t.float().reshape(-1, t.shape[-1]).norm(dim=0) for t in (ours, exact)]
    logs = (sizes[0] / sizes[1]).log().nan_to_num(0.0, 0.0, 0.0)
    return (logs - logs.mean()).exp()
