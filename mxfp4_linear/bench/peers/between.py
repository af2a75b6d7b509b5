"""The kernels between a peer's GEMMs. Each is one launch, as in an engine."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl

from mxfp4_linear.bench.workloads import EPSILON, Block, Call, Choices, Layer, Plain, attend

_COLUMNS = 1024  # of each program


def step(
    layers: Callable[[Plain, int, int], list[Layer]],
    x: torch.Tensor,
    residual: torch.Tensor,
    norm_weight: torch.Tensor,
    block: Block,
    copies: int,
) -> list[Call]:
    def call(qkv: Layer, out: Layer, gate_up: Layer, down: Layer) -> torch.Tensor:
        y, total = add_and_normalize(x, residual, norm_weight)
        y, _ = add_and_normalize(out(attend(qkv(y), x.shape[1])), total, norm_weight)
        return down(silu_and_multiply(gate_up(y)))

    made = [layers(weight, len(x), copies) for weight in block]
    return [partial(call, *each) for each in zip(*made, strict=True)]


def experts_call(
    gate_up: Layer, down: Layer, x: torch.Tensor, routing: Choices, gathers: bool = False
) -> Call:
    """The GEMMs take rows in the order of their experts, unless they gather their own."""
    top_k, order = routing.experts.shape[1], routing.experts.flatten().argsort(stable=True)
    sources = order // top_k
    rows = torch.arange(len(order), device=x.device) if gathers else order.argsort()

    def call() -> torch.Tensor:
        terms = down(silu_and_multiply(gate_up(x if gathers else x[sources])))
        y, hidden = torch.empty_like(x), x.shape[1]
        grid = len(x), triton.cdiv(hidden, _COLUMNS)
        _weighted_sum[grid](terms, rows, routing.weights, y, top_k, hidden, _COLUMNS)
        return y

    return call


def add_and_normalize(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    y, total, width = torch.empty_like(x), torch.empty_like(x), x.shape[1]
    _add_and_normalize[(len(x),)](
        x, residual, weight, y, total, EPSILON, width, triton.next_power_of_2(width), num_warps=16
    )
    return y, total


def silu_and_multiply(gate_up: torch.Tensor) -> torch.Tensor:
    rows, inner = len(gate_up), gate_up.shape[1] // 2
    y = gate_up.new_empty(rows, inner)
    _silu_and_multiply[rows, triton.cdiv(inner, _COLUMNS)](gate_up, y, inner, _COLUMNS)
    return y


@triton.jit
def _add_and_normalize(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    factors = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    sums = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0)
    tl.store(total + at, sums, inside)
    tl.store(y + at, sums * tl.rsqrt(tl.sum(sums * sums) / WIDTH + epsilon) * factors, inside)


@triton.jit
def _silu_and_multiply(
    gate_up: tl.tensor, y: tl.tensor, INNER: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(gate_up + row * 2 * INNER + at, at < INNER).to(tl.float32)
    up = tl.load(gate_up + row * 2 * INNER + INNER + at, at < INNER)
    tl.store(y + row * INNER + at, gate * tl.sigmoid(gate) * up, at < INNER)


@triton.jit
def _weighted_sum(
    terms: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        term = tl.load(terms + tl.load(rows + token * TOP_K + slot) * HIDDEN + at, at < HIDDEN)
        total += tl.load(weights + token * TOP_K + slot) * term
    tl.store(y + token * HIDDEN + at, total, at < HIDDEN)
