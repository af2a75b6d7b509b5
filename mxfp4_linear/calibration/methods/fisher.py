"""Each layer's Fisher information: what an error in its inputs or outputs costs in KL.

The gradients of the log-likelihood of tokens drawn from the float model give the KL to second
order. They are passed back a block at a time, and each layer keeps a small summary of its own.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mxfp4_linear.calibration.blocks import HOST, Stream, offloaded, rows_of
from mxfp4_linear.calibration.data.generation import StageProgress
from mxfp4_linear.calibration.methods.gptq import OutputCosts
from mxfp4_linear.calibration.methods.regression import token_shares
from mxfp4_linear.calibration.methods.sensitivity import LONGEST_SEQUENCE, drawn_likelihood
from mxfp4_linear.calibration.methods.smoothquant import Sizes, weighted_sizes
from mxfp4_linear.calibration.tracing import TRACED_TOKENS, Trace
from mxfp4_linear.errors import FallbackWarning, MXFP4Error
from mxfp4_linear.recipe.architectures import EXPERT_NAME

_STAGE = "Measuring gradients"
TOKENS = 8192
RANK = 512  # of what a layer's outputs share; at 64, half of the gain is lost
_MIN_COST = 0.1  # of the median output's, for those that other text uses and this text did not
_MAX_EMPHASIS = 4.0  # about, over the median token's


class Fisher(NamedTuple):
    costs: OutputCosts  # of this layer's outputs; layers that read one input share directions
    first_token: float  # the size of its gradient, over that of the others
    sizes: Sizes  # of the input's channels
    emphases: Sequence[torch.Tensor]  # `[T, 1]` for each sequence that was measured

    def emphasis(self, sequence: int, tokens: int) -> torch.Tensor:
        """How much each token's errors matter, as `[tokens, 1]`. Those not measured get 1."""
        found = torch.ones(tokens, 1)
        if sequence < len(self.emphases):
            measured = self.emphases[sequence][:tokens]
            found[1 : len(measured)] = measured[1:]  # the first has `first_token`
        return found


class _Seen(NamedTuple):
    """One sequence at the layers that read one input, as rows on the host."""

    inputs: torch.Tensor
    input_gradients: torch.Tensor
    gradients: torch.Tensor


def measure_fisher(
    model: Any,
    blocks: Mapping[str, nn.Module],
    layers: Collection[str],
    sequences: Sequence[torch.Tensor],
    take_block: Callable[[str], nn.Module],
    progress: StageProgress,
) -> dict[str, Fisher]:
    """Return that of those `layers` that are not experts, and that gradients reach."""
    sequences = [ids[:, :LONGEST_SEQUENCE] for ids in sequences]
    sequences = sequences[: -(-TOKENS // sequences[0].numel())]
    stream = Stream(model, list(blocks.values()), [sequences[0][:, :TRACED_TOKENS], *sequences])
    starts: dict[str, Stream] = {}
    for prefix in blocks:
        starts[prefix] = stream.bookmark()
        block = take_block(prefix)
        device = next(block.parameters()).device
        stream.advance(block)
        block.to("meta")
        progress(len(starts), 2 * len(blocks), _STAGE)
    fisher: dict[str, Fisher] = {}
    generator = torch.Generator().manual_seed(0)
    try:
        gradients = _last_gradients(stream, device, generator)
        for prefix in reversed(list(blocks)):
            block = take_block(prefix)
            paths = {name: f"{prefix}.{name}" for name, _ in block.named_modules()}
            names = [n for n, p in paths.items() if p in layers and not EXPERT_NAME.fullmatch(p)]
            found = _pass_back(block, names, starts.pop(prefix), gradients, generator)
            fisher |= {paths[name]: each for name, each in found.items()}
            block.to("meta")
            progress(2 * len(blocks) - len(starts), 2 * len(blocks), _STAGE)
    except (RuntimeError, MXFP4Error) as error:  # out of memory, or there is no backward pass
        cause = str(error.__cause__ or error).partition("\n")[0]
        warnings.warn(
            f"the model gives no gradients ({cause}), so all of a layer's errors count alike",
            FallbackWarning,
            stacklevel=2,
        )
    return fisher


def _last_gradients(
    stream: Stream, device: torch.device, generator: torch.Generator
) -> dict[int, torch.Tensor]:
    """The gradients of the last block's outputs. One sequence's logits are held at a time."""

    def take_all() -> dict[int, torch.Tensor]:
        return {i: _last_gradient(stream, i, generator) for i in range(1, len(stream))}

    if device != HOST:
        # The head may not fit, or the model may go on to combine its logits with a host tensor.
        try:
            with stream.head_on(device):
                return take_all()
        except (torch.OutOfMemoryError, MXFP4Error):
            message = f"the output head cannot run on {device}, so the host takes its gradients"
            warnings.warn(message, FallbackWarning, stacklevel=1)
    return take_all()


@torch.enable_grad()
def _last_gradient(stream: Stream, index: int, generator: torch.Generator) -> torch.Tensor:
    hidden = stream.hidden(index).detach().requires_grad_()
    likelihood = drawn_likelihood(stream.finish(index, hidden), generator)
    return torch.autograd.grad(likelihood, hidden)[0]


def _pass_back(
    block: nn.Module,
    names: list[str],
    stream: Stream,
    gradients: dict[int, torch.Tensor],
    generator: torch.Generator,
) -> dict[str, Fisher]:
    """Measure a block's layers, and replace the `gradients` of its outputs by its inputs'."""
    trace = Trace(block, partial(stream.run, block, 0))
    groups = trace.groups([name for name in names if name in trace.inputs])
    seen: dict[int, list[_Seen]] = defaultdict(list)
    for index in gradients:
        gradients[index], found = _differentiate(block, names, stream, index, gradients[index])
        for number, group in enumerate(groups):
            if all(name in found for name in group):
                outputs = torch.cat([found[name].gradients for name in group], dim=1)
                seen[number].append(found[group[0]]._replace(gradients=outputs))
    fisher = {}
    for number, group in enumerate(groups):
        if seen[number] and (joint := _summary(seen.pop(number), trace.result.device, generator)):
            if len(joint.emphases) < len(gradients):  # some sequences took another branch
                joint = joint._replace(emphases=())
            heights = [trace.outputs[name].shape[-1] for name in group]
            parts = zip(*(each.split(heights) for each in joint.costs), strict=True)
            for name, part in zip(group, parts, strict=True):
                fisher[name] = joint._replace(costs=OutputCosts(*part))
    return fisher


@torch.enable_grad()
def _differentiate(
    block: nn.Module, names: list[str], stream: Stream, index: int, gradient: torch.Tensor
) -> tuple[torch.Tensor, dict[str, _Seen]]:
    ends: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def keep(name: str, _: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
        if args and args[0].requires_grad and len(rows_of(output)) == stream.current_length:
            ends[name] = args[0], output
        return output.clone()  # the model may change it in place

    hidden = stream.hidden(index).float().detach().requires_grad_()
    with ExitStack() as hooks:
        if next(block.parameters()).is_cuda:  # fused attention's gradients vary from run to run
            hooks.enter_context(sdpa_kernel(SDPBackend.MATH))
        for name in names:
            hooks.enter_context(
                block.get_submodule(name).register_forward_hook(partial(keep, name))
            )
        result = stream.run(block, index, hidden.clone())
    wanted = [hidden, *(tensor for pair in ends.values() for tensor in pair)]
    first, *rest = torch.autograd.grad(result, wanted, gradient.to(result), materialize_grads=True)
    tensors = zip((x.detach() for x, _ in ends.values()), rest[::2], rest[1::2], strict=True)
    seen = (_Seen(*(offloaded(rows_of(tensor)) for tensor in each)) for each in tensors)
    return first, dict(zip(ends, seen, strict=True))


def _summary(seen: list[_Seen], device: torch.device, generator: torch.Generator) -> Fisher | None:
    """None if the gradients are all zero or are not finite, and so tell nothing."""
    inputs, input_gradients, gradients = (
        torch.cat(each).to(device).float() for each in zip(*seen, strict=True)
    )
    lengths = gradients.norm(dim=1, keepdim=True)
    if not 0 < lengths.mean() < torch.inf:
        return None
    counts = [len(each.inputs) for each in seen]
    squares = (lengths / lengths.mean()).square().split(counts)
    first, others = (torch.cat([s[part] for s in squares]) for part in (slice(1), slice(1, None)))
    first_token = (first.mean() / others.mean()).sqrt().nan_to_num(1.0, 1.0).clamp(min=1)
    # A few tokens have most of the gradient, so each becomes g / sqrt(|g| * mean|g|).
    gradients /= (lengths * lengths.mean()).sqrt().clamp(min=torch.finfo().tiny)
    costs = _output_costs(gradients.mul_(token_shares(gradients)), generator)
    sizes = weighted_sizes(inputs, input_gradients)
    return Fisher(costs, float(first_token), sizes, _emphases(lengths).cpu().split(counts))


def _emphases(lengths: torch.Tensor) -> torch.Tensor:
    """Weights for tokens whose gradients have these lengths, with a mean square of 1.

    In prose, a tenth of the tokens have half of the KL, and many are pieces of rare words. One draw
    tells a token's gradient only roughly, so its root is taken, and no token is left out.
    """
    relative = lengths / lengths.median().clamp(min=torch.finfo().tiny)
    weights = ((relative.square() + 0.5) ** 0.25).clamp(max=_MAX_EMPHASIS)
    return weights / weights.square().mean().sqrt()


def _output_costs(gradients: torch.Tensor, generator: torch.Generator) -> OutputCosts:
    """Each output's own cost, and the main directions of their correlation, from a sketch."""
    energy = gradients.square().sum(0)
    own = (energy + _MIN_COST * energy.median() + 1e-6 * energy.mean()).sqrt()
    gradients /= own
    rank = min(RANK, *gradients.shape)
    sketch = gradients.T @ torch.randn(len(gradients), rank, generator=generator).to(own.device)
    basis = torch.linalg.qr(gradients.T @ (gradients @ sketch)).Q
    shared = basis @ torch.linalg.qr(gradients @ basis, mode="r").R.T
    return OutputCosts(own.cpu(), shared.cpu())
