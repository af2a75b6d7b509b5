"""Everything that is timed: ours, the bf16 layers that they replace, and the peers installed."""

import importlib.util
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mxfp4_linear.bench import aiter_peer, ours
from mxfp4_linear.bench.peers import bf16, cpu, fp8
from mxfp4_linear.bench.shapes import ExpertShape, Shape, StepShape
from mxfp4_linear.bench.workloads import Call, Layer, Plain
from mxfp4_linear.kernels import aiter
from mxfp4_linear.kernels.hardware import architecture_of
from mxfp4_linear.operation import ACTIVATIONS, W4A4, W4A8, W4A16, Operation, Scheme

Builder = Callable[..., list[Call]]  # workloads.py shows the arguments for each kind of shape
Layers = Callable[[Plain, int, int], list[Layer]]  # takes a weight, a token count and the copies

BASELINE = "bf16"
AITER = "aiter"
TRITON_KERNELS = "triton_kernels"
PLAIN_READ = "plain read"
TORCH_INT4 = "torch INT4"
FP8 = "cuBLAS FP8"
# Its FP8 inputs are not rounded bit for bit as ours are, and that rounding changes a result by 3%.
_HUMMING_MODES = (
    ("Humming W4A16", "bfloat16", W4A16, 0.01),
    ("Humming W4A8", "float8e4m3", W4A8, 0.06),
)


@dataclass(frozen=True)
class Contender:
    """Where several share a name and a kind of shape, the fastest counts."""

    name: str
    kind: type
    build: Builder
    operation: Operation | None  # whose result it should give; None if it computes nothing
    tolerance: float = 0.01  # of each token's error, relative to its norm
    weight_bits: float = 4.25
    is_ours: bool = False
    # Takes the shapes and the device, and gives jobs for threads, which compile what `build` needs.
    compilations: Callable[..., Iterable[Callable[[], object]]] | None = None


def contenders_for(
    device: torch.device, schemes: Sequence[Scheme], rotate: bool
) -> list[Contender]:
    contenders = list(_peers(device))
    for scheme in schemes:
        contenders += _ours(Operation(scheme), device)
        if rotate:
            contenders += _ours(Operation(scheme, rotate=True), device)
    return contenders


def _ours(operation: Operation, device: torch.device) -> Iterator[Contender]:
    def contender(variant: str, kind: type, build: Builder, **options: Any) -> Contender:
        name = operation.scheme.name + ", rotated" * operation.rotate + variant
        expected = operation._replace(activation=ACTIVATIONS["silu"])
        jobs = partial(ours.compilations, operation, **options)
        return Contender(name, kind, build, expected, is_ours=True, compilations=jobs)

    layers = partial(ours.layers, operation)
    yield contender("", Shape, partial(_one_layer, layers))
    yield contender("", StepShape, partial(ours.fused_step, operation))
    yield contender("", ExpertShape, partial(ours.experts, operation))
    if operation.rotate:
        return
    if architecture_of(device).capability == 90:
        build = partial(ours.without_overlap, operation)
        yield contender(", no overlap", Shape, build, overlap=False)
    if _runs_triton(device):
        yield contender(", unfused", StepShape, partial(_peer("between:step"), layers), fuses=False)


def _peers(device: torch.device) -> Iterator[Contender]:
    architecture = architecture_of(device)
    baseline = partial(Contender, BASELINE, operation=_gated(W4A16), weight_bits=16)
    yield baseline(Shape, partial(_one_layer, bf16.layers))
    if architecture.name == "gfx950" and aiter.is_installed():
        yield Contender(AITER, Shape, aiter_peer.build, _gated(W4A4), aiter_peer.TOLERANCE)
        yield Contender(AITER, ExpertShape, aiter_peer.experts, _gated(W4A4), aiter_peer.TOLERANCE)
    if device.type == "cpu":
        yield Contender(
            TORCH_INT4, Shape, cpu.int4, _gated(W4A16), cpu.INT4_TOLERANCE, cpu.INT4_BITS
        )
        yield Contender(PLAIN_READ, Shape, cpu.read, None)
    if architecture.is_nvidia and architecture.capability >= 89:
        yield Contender(FP8, Shape, fp8.layer, _gated(W4A16), 0.06, weight_bits=8)
    if not _runs_triton(device):
        return
    yield baseline(StepShape, partial(_peer("between:step"), bf16.layers))
    yield baseline(ExpertShape, bf16.experts)
    if architecture.is_nvidia and importlib.util.find_spec("humming"):
        for name, input_type, scheme, tolerance in _HUMMING_MODES:
            humming = partial(Contender, name, operation=_gated(scheme), tolerance=tolerance)
            layers = partial(_peer("humming:layers"), input_type)
            jobs = partial(_peer("humming:compilations"), input_type)
            dense = partial(humming, compilations=partial(jobs, "dense"))
            yield dense(Shape, partial(_one_layer, layers))
            yield dense(StepShape, partial(_peer("between:step"), layers))
            for layout in ("indexed", "grouped_contiguous"):
                build = partial(_peer("humming:experts"), input_type, layout)
                yield humming(ExpertShape, build, compilations=partial(jobs, layout))
    if architecture.capability == 90 and importlib.util.find_spec("triton_kernels"):
        yield Contender(
            TRITON_KERNELS,
            ExpertShape,
            _peer("triton_kernels:experts"),
            _gated(W4A16, "gpt-oss"),
            compilations=_peer("triton_kernels:compilations"),
        )
    for kind, function in ((Shape, "layer"), (StepShape, "step"), (ExpertShape, "experts")):
        yield Contender(PLAIN_READ, kind, _peer(f"plain_read:{function}"), None)


def _gated(scheme: Scheme, activation: str = "silu") -> Operation:
    return Operation(scheme, activation=ACTIVATIONS[activation])


def _runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def _one_layer(
    layers: Layers, x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, copies: int
) -> list[Call]:
    return [partial(layer, x) for layer in layers(Plain(packed, scales), len(x), copies)]


def _peer(function: str) -> Callable[..., Any]:
    """It is imported when called, so that a broken library is one contender's failure."""
    return partial(_import_and_call, f"mxfp4_linear.bench.peers.{function}")


def _import_and_call(function: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(function)(*arguments)
