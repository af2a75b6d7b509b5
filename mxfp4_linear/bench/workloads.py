"""For each kind of shape: random data, and what plain PyTorch computes from it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from mxfp4_linear.bench.shapes import AnyShape, ExpertShape, Shape, StepShape
from mxfp4_linear.format import dequantize, quantize
from mxfp4_linear.kernels.reference import activate, effective_input, normalize
from mxfp4_linear.kernels.runtime import timing
from mxfp4_linear.operation import Operation

Call = Callable[[], torch.Tensor]
Layer = Callable[[torch.Tensor], torch.Tensor]

EPSILON = 1e-5
_MIN_BLOCKS = 8  # in a step's graph, so that its own launch counts for little
_ROUTINGS = 12
_MAX_COPIES_OF_EXPERTS = 4
_DISTINCT_ROWS = 509  # of a weight, so that drawing one is quick

_Made = TypeVar("_Made")
_kept: dict[Any, Any] = {}


def kept(make: Callable[..., _Made]) -> Callable[..., _Made]:
    """Keep weights and their copies for as long as shapes differ in their tokens alone."""

    @functools.wraps(make)
    def make_once(*arguments: Any) -> _Made:
        if (key := (make, *arguments)) not in _kept:
            _kept[key] = make(*arguments)
        return _kept[key]

    return make_once


class Plain(NamedTuple):
    """What `quantize` returns, for one weight or for a stack."""

    packed: torch.Tensor
    scales: torch.Tensor

    def of_expert(self, index: int) -> "Plain":
        return Plain(self.packed[index], self.scales[index])


class Block(NamedTuple):
    qkv: Plain
    out: Plain
    gate_up: Plain
    down: Plain


class Choices(NamedTuple):
    """A router's output."""

    experts: torch.Tensor
    weights: torch.Tensor


def attend(qkv: torch.Tensor, hidden: int) -> torch.Tensor:
    """Stands in for attention: one small kernel that belongs to no contender."""
    return qkv[:, :hidden] * 0.5


class Workload(ABC):
    """A contender's builder takes the data and a number of copies, and returns the calls."""

    x: torch.Tensor
    is_chain = True  # of several layers, each of which may round its input
    calls_in_all = 1  # that the reported time stands for

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)
        self.device = device

    @abstractmethod
    def calls(self, build: Callable[..., list[Call]], weight_bits: float) -> list[Call]:
        """Return calls whose weights together overflow the cache."""

    @abstractmethod
    def expected(self, operation: Operation, tokens: torch.Tensor) -> torch.Tensor:
        """Return those rows of the last call's result."""

    def _random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype)

    def _weight(self, *shape: int) -> Plain:
        return _random_weight(shape, self.device)

    def _copies(self, weights: int, bits: float) -> int:
        return timing.copies_to_cover_cache(round(weights * bits / 8), self.device)


class LayerWorkload(Workload):
    is_chain = False

    def __init__(self, shape: Shape, device: torch.device) -> None:
        super().__init__(device)
        self.shape, self.x = shape, self._random(shape.m, shape.k)
        self.weight = self._weight(shape.n, shape.k)

    def calls(self, build: Callable[..., list[Call]], weight_bits: float) -> list[Call]:
        return build(self.x, *self.weight, self._copies(self.shape.n * self.shape.k, weight_bits))

    def expected(self, operation: Operation, tokens: torch.Tensor) -> torch.Tensor:
        return _sums(operation, self.x[tokens], self.weight)


class StepWorkload(Workload):
    """A call is one block: norm, qkv, attention's stand-in, out, norm, gate and up, down."""

    def __init__(self, shape: StepShape, device: torch.device) -> None:
        super().__init__(device)
        self.shape, self.calls_in_all = shape, shape.blocks
        self.x, self.residual = self._random(2, shape.m, shape.hidden)
        self.norm_weight = 1 + 0.1 * self._random(shape.hidden)
        self.block = Block(*(self._weight(n, k) for n, k in shape.layers))

    def calls(self, build: Callable[..., list[Call]], weight_bits: float) -> list[Call]:
        copies = self._copies(sum(n * k for n, k in self.shape.layers), weight_bits)
        calls = build(self.x, self.residual, self.norm_weight, self.block, copies)
        return calls * -(-_MIN_BLOCKS // len(calls))

    def expected(self, operation: Operation, tokens: torch.Tensor) -> torch.Tensor:
        residual, block = self.x[tokens] + self.residual[tokens], self.block
        qkv = _sums(operation, normalize(residual, self.norm_weight, EPSILON), block.qkv)
        attended = attend(qkv.to(residual.dtype), self.shape.hidden)
        residual += _sums(operation, attended, block.out).to(residual.dtype)
        normalized = normalize(residual, self.norm_weight, EPSILON)
        return _mlp(operation, normalized, block.gate_up, block.down)


class ExpertsWorkload(Workload):
    """Each call has a routing of its own."""

    def __init__(self, shape: ExpertShape, device: torch.device) -> None:
        super().__init__(device)
        self.shape, self.x = shape, self._random(shape.m, shape.hidden)
        self.gate_up = self._weight(shape.experts, 2 * shape.inner, shape.hidden)
        self.down = self._weight(shape.experts, shape.hidden, shape.inner)
        self.routings = [self._routing() for _ in range(_ROUTINGS)]

    def calls(self, build: Callable[..., list[Call]], weight_bits: float) -> list[Call]:
        of_one_token = 3 * self.shape.top_k * self.shape.hidden * self.shape.inner
        copies = min(self._copies(of_one_token, weight_bits), _MAX_COPIES_OF_EXPERTS)
        return build(self.x, self.gate_up, self.down, self.routings, copies)

    def expected(self, operation: Operation, tokens: torch.Tensor) -> torch.Tensor:
        x, index, weights = (each[tokens] for each in (self.x, *self.routings[-1]))
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in index.unique().tolist():
            rows, slots = torch.where(index == expert)
            y = _mlp(
                operation, x[rows], self.gate_up.of_expert(expert), self.down.of_expert(expert)
            )
            total[rows] += y * weights[rows, slots, None]
        return total

    def _routing(self) -> Choices:
        scores = self._random(self.shape.m, self.shape.experts, dtype=torch.float32)
        if self.shape.uneven:
            scores[::2, 0] = scores[::2].amax(1) + 0.1
        scores, index = scores.topk(self.shape.top_k)
        return Choices(index, scores.softmax(-1))


def workload_for(shape: AnyShape, device: torch.device) -> Workload:
    kinds: dict[type, Callable[..., Workload]] = {
        Shape: LayerWorkload,
        StepShape: StepWorkload,
        ExpertShape: ExpertsWorkload,
    }
    if (sizes := (*shape[1:5], device)) not in _kept:
        _kept.clear()
        _kept[sizes] = None
    return kinds[type(shape)](shape, device)


@kept
def _random_weight(shape: tuple[int, ...], device: torch.device) -> Plain:
    generator = torch.Generator(device).manual_seed(1)
    rows = torch.randn(_DISTINCT_ROWS, shape[-1], generator=generator, device=device)
    chosen = torch.randint(_DISTINCT_ROWS, shape[:-1], generator=generator, device=device)
    return Plain(*(each[chosen] for each in quantize(rows.mul_(0.02))))


def _sums(operation: Operation, x: torch.Tensor, weight: Plain) -> torch.Tensor:
    return effective_input(operation, x) @ dequantize(*weight).T


def _mlp(operation: Operation, x: torch.Tensor, gate_up: Plain, down: Plain) -> torch.Tensor:
    assert operation.activation
    inner = activate(operation.activation, *_sums(operation, x, gate_up).chunk(2, dim=-1))
    return _sums(operation, inner.to(x.dtype), down)
