"""Move the size of outlier channels from a layer's input into its weights, at no cost when it runs.

A block of 32 shares one scale, so one large channel coarsens the other 31. As in SmoothQuant (Xiao
et al., 2022), a channel is divided by a factor in the module that produces it, and the weights that
read it are multiplied by the same factor. No list of architectures says where that leaves the
function unchanged: a trace finds the places, and each is then put to the test.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from mxfp4_linear.calibration.tracing import Trace
from mxfp4_linear.model.linears import is_linear, linear_weight
from mxfp4_linear.operation import Operation
from mxfp4_linear.recipe.architectures import EXPERT_NAME

_LARGEST_FACTOR = 16.0  # float16 activations and weights must stay in range
UP_PROJECTIONS = ("up_proj", "gate_up_proj", "w3")


@dataclass(frozen=True)
class Link:
    """A module whose output channels reach the `readers` linearly, and nothing else."""

    producer: str
    readers: list[str]
    offset: float = 0.0  # some norms multiply by one plus their weight


class Sizes(NamedTuple):
    """For each channel, its energy, and the cost of a unit of noise in it."""

    energy: torch.Tensor
    cost: torch.Tensor


def find_links(trace: Trace, groups: Sequence[list[str]], layers: Sequence[str]) -> list[Link]:
    """Return the links of a block. `layers` are those whose weights may be changed."""
    modules = dict(trace.block.named_modules())
    dense = [n for n, module in modules.items() if is_linear(module) and not EXPERT_NAME.match(n)]
    if any(name not in trace.outputs for name in dense):
        return []  # a branch that text does not take, such as one for images, may read the same
    links = []
    for readers in groups:
        if readers[0] in dense:
            tested = (link for link in _candidates(trace, readers, layers) if _holds(trace, link))
            links += [link] if (link := next(tested, None)) else []
    return links


def strength(operation: Operation) -> float:
    """How far inputs are evened out. It pays most where a block of them shares a scale."""
    if operation.scheme.rounds_to_mxfp4:
        return 1.0
    return 0.5 if operation.scheme.rounds_inputs else 0.0


def weighted_sizes(inputs: torch.Tensor, gradients: torch.Tensor) -> Sizes:
    """Sum `[T, K]` inputs and their gradients, each token by the harm that its noise would do."""
    inputs, gradients = ((each / each.abs().mean()).square_() for each in (inputs, gradients))
    sizes = Sizes(inputs.mean(0), gradients.mean(0))
    for _ in range(2):  # a token's noise depends on the factors, and they on it
        squares = balancing_factors(sizes, 1.0).square()
        sizes = Sizes(gradients @ squares @ inputs, inputs @ squares.reciprocal() @ gradients)
    return Sizes(*(each.cpu() for each in sizes))


def balancing_factors(sizes: Sizes, strength: float) -> torch.Tensor:
    """At full strength each channel's energy and cost get one size, so their errors are least."""
    # The floors stand for channels that other text uses and this text did not.
    energy, cost = (each + 0.1 * each.median() for each in sizes)
    logs = (energy**strength / cost).log() / 4
    factors = (logs - logs.mean()).exp().nan_to_num(1.0, 1.0, 1.0)
    return factors.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


def apply(
    block: nn.Module, link: Link, factors: torch.Tensor, stored: torch.dtype = torch.float32
) -> torch.Tensor:
    """Rescale a link in place. Returns the factors used, which a norm's `stored` dtype can hold."""
    producer = block.get_submodule(link.producer)
    channels = slice(-len(factors), None)  # a fused gate and up projection has its up rows last
    if is_linear(producer):
        linear_weight(producer)[channels] /= factors[:, None]
    else:
        weight = producer.get_parameter("weight")
        scaled = ((weight + link.offset) / factors - link.offset).to(stored).float()
        factors = (weight + link.offset) / (scaled + link.offset)
        is_usable = factors.isfinite() & (factors > 0)
        factors = factors.where(is_usable, 1.0)
        weight.copy_(scaled.where(is_usable, weight))
    if (bias := getattr(producer, "bias", None)) is not None:
        bias[channels] /= factors
    for reader in link.readers:
        linear_weight(block.get_submodule(reader)).mul_(factors)
    return factors


def _candidates(trace: Trace, readers: list[str], layers: Sequence[str]) -> Iterator[Link]:
    tensor = trace.inputs[readers[0]]
    if trace.uses[id(tensor)] != len(readers):
        return  # a router, a residual or a layer left in float reads it too
    k = tensor.shape[-1]
    for name, output in trace.outputs.items():
        module = trace.block.get_submodule(name)
        if output is tensor and _parameter_shapes(module).get("weight") == (k,):
            yield from (Link(name, readers, offset) for offset in (0.0, 1.0))
        parent, _, leaf = name.rpartition(".")
        if (
            leaf in UP_PROJECTIONS
            and name in layers
            and name not in readers
            and parent == readers[0].rpartition(".")[0]
            and output.shape[-1] in (k, 2 * k)
            and trace.uses[id(output)] == 1
        ):
            yield Link(name, readers)


def _holds(trace: Trace, link: Link) -> bool:
    """Rescale by powers of two, large enough to hit any clamp, and see that nothing changes."""
    modules = [trace.block.get_submodule(name) for name in (link.producer, *link.readers)]
    saved = {parameter: parameter.clone() for m in modules for parameter in m.parameters()}
    tensor = trace.inputs[link.readers[0]]
    exponents = torch.arange(tensor.shape[-1], device=tensor.device) % 13
    apply(trace.block, link, 0.5**exponents)
    changed, expected = trace.run(), trace.result
    for parameter, original in saved.items():
        parameter.copy_(original)
    return bool(((changed - expected).norm(dim=-1) <= 1e-4 * expected.norm(dim=-1)).all())


def _parameter_shapes(module: nn.Module) -> Mapping[str, torch.Size]:
    return {name: parameter.shape for name, parameter in module.named_parameters(recurse=False)}
