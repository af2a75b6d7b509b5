"""Turn a call into kernel launches: cut it into slabs, find scratch memory, and remember both."""

import functools
from abc import ABC, abstractmethod
from typing import Any

import torch

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.cuda.call import (
    Call,
    address,
    lay_out,
    matrix,
    problem_fields,
    total_bytes,
)
from mxfp4_linear.kernels.cuda.plans import CudaPlan
from mxfp4_linear.kernels.cuda.programs import combine_program, sort_program
from mxfp4_linear.kernels.cuda.projection import Projection, load
from mxfp4_linear.kernels.cuda.stream_plan import StreamPlan
from mxfp4_linear.kernels.cuda.traits import down_projection
from mxfp4_linear.kernels.problem import UNFUSED, Fused, Problem
from mxfp4_linear.kernels.runtime import nvidia
from mxfp4_linear.kernels.runtime.driver import current_stream
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts

# The most that a call allocates for what grows with its tokens. More tokens run in several slabs.
# Partial sums come on top, and are at most one tile for each SM.
SCRATCH_BYTES = 64 << 20
EXPERTS_SCRATCH_BYTES = 256 << 20  # larger, since every slab reads the weights again

_MOST_SORTED_PAIRS = 1 << 16  # each block of sort_pairs.cu reads them all
_REMEMBERED_CALLS = 256  # for each launcher, which all layers of one shape share


class _Launcher(ABC):
    def __init__(self, problem: Problem, plan: CudaPlan, device: torch.device) -> None:
        self._problem, self._plan = problem, plan
        self._device_index = torch.cuda.current_device() if device.index is None else device.index
        self._first = Projection(problem, plan, self._device_index)
        self._needs_scratch = self._first.needs_scratch or problem.routing is not None
        # PyTorch hands out the same addresses step after step, so most calls pack nothing.
        remember = functools.lru_cache(_REMEMBERED_CALLS)
        self._scratch_bytes = remember(lambda tokens: total_bytes(self._parts(self._slab(tokens))))
        self._launches = remember(self._bind_launches)

    def _run(self, tokens: int, *operands: object) -> None:
        stream = current_stream(self._device_index)
        scratch = nvidia.allocate(self._scratch_bytes(tokens), stream) if self._needs_scratch else 0
        try:
            for launch in self._launches(stream, tokens, scratch, *operands):
                launch()
        finally:
            if scratch:
                torch.cuda.caching_allocator_delete(scratch)

    def _bind_launches(
        self, stream: int, tokens: int, scratch: int, *operands: Any
    ) -> list[nvidia.Launch]:
        slab = self._slab(tokens)
        parts = lay_out(scratch, self._parts(slab))
        slabs = (range(first, min(first + slab, tokens)) for first in range(0, tokens, slab))
        return [each for rows in slabs for each in self._bind_slab(stream, rows, parts, *operands)]

    @abstractmethod
    def _slab(self, tokens: int) -> int:
        """The height of as few equal slabs as fit the scratch memory."""

    @abstractmethod
    def _parts(self, tokens: int) -> dict[str, int]:
        """The bytes of each part of a slab's scratch memory."""

    @abstractmethod
    def _bind_slab(
        self, stream: int, rows: range, parts: dict[str, int], *operands: Any
    ) -> list[nvidia.Launch]: ...


class DenseLauncher(_Launcher):
    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        fused: Fused = UNFUSED,
    ) -> torch.Tensor:
        tokens = x.shape[0]
        y = x.new_empty(tokens, weight.n)
        extras: tuple[object, ...] = ()
        if fused is not UNFUSED or weight.input_scale is not None:
            static_scale = weight.input_scale if self._problem.operation.static_scale else None
            extras = (
                *(matrix(fused.gate, fused.gate_bias), address(static_scale), fused.epsilon),
                *map(address, (fused.norm_weight, fused.residual, fused.new_residual)),
            )
        self._run(tokens, x.data_ptr(), y.data_ptr(), matrix(weight, bias), extras)
        return y

    def _slab(self, tokens: int) -> int:
        if not self._first.row_bytes:
            return tokens
        tile = self._plan.tokens
        token_bytes = self._first.row_bytes * 33 // 32 + 4  # with its scales
        tiles_that_fit = max((SCRATCH_BYTES - 4096) // (tile * token_bytes), 1)
        tiles = ceil_div(tokens, tile)
        return min(ceil_div(tiles, ceil_div(tiles, tiles_that_fit)) * tile, tokens)

    def _parts(self, tokens: int) -> dict[str, int]:
        return self._first.scratch_parts(tokens)

    def _bind_slab(
        self, stream: int, rows: range, parts: dict[str, int], *operands: Any
    ) -> list[nvidia.Launch]:
        x, y, weight, extras = operands
        names = ("gate", "input_scale", "epsilon", "norm_weight", "residual", "new_residual")
        fields = dict(zip(names, extras, strict=False), x=x, weight=weight, **parts)
        for name in ("x", "residual", "new_residual"):
            if fields.get(name):
                fields[name] += 2 * rows.start * self._problem.k
        y += 2 * rows.start * self._problem.n
        return self._first.bind(stream, len(rows), y=y, prepared_rows=len(rows), **fields)


class ExpertsLauncher(_Launcher):
    """Perhaps a sort, then gate and up, then down, and then the weighted sum."""

    def __init__(self, problem: Problem, plan: CudaPlan, device: torch.device) -> None:
        super().__init__(problem, plan, device)
        assert problem.routing
        self._routing, index = problem.routing, self._device_index
        down_problem, down_plan = down_projection(problem, plan)
        self._down = Projection(down_problem, down_plan, index)
        self._fields = problem_fields(down_problem)
        self._combine = load(combine_program(problem), problem, index)
        is_sorted = isinstance(plan, StreamPlan)
        self._sort = load(sort_program(problem, plan), problem, index) if is_sorted else None

    def __call__(
        self,
        x: torch.Tensor,
        experts: PackedExperts,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor:
        y = torch.empty_like(x)
        gate, up, down, gate_bias, up_bias, down_bias = experts
        is_static = self._problem.operation.static_scale
        self._run(
            x.shape[0],
            *(x.data_ptr(), y.data_ptr(), top_k_index.data_ptr(), top_k_weights.data_ptr()),
            (matrix(gate, gate_bias), matrix(up, up_bias), matrix(down, down_bias)),
            (address(up.input_scale), address(down.input_scale)) if is_static else (0, 0),
        )
        return y

    def _slab(self, tokens: int) -> int:
        pair_bytes = 2 * (self._problem.n + self._problem.k) + 16
        pair_bytes += max(self._first.row_bytes, self._down.row_bytes)
        pairs = min(EXPERTS_SCRATCH_BYTES // pair_bytes, _MOST_SORTED_PAIRS)
        return ceil_div(tokens, ceil_div(tokens, max(pairs // self._routing.top_k, 1)))

    def _sorted_rows(self, pairs: int) -> int:
        """Each expert's rows are padded to a multiple of eight."""
        return pairs + 7 * min(pairs, self._routing.experts)

    def _parts(self, tokens: int) -> dict[str, int]:
        pairs = tokens * self._routing.top_k
        parts = {"inner": 2 * pairs * self._problem.n, "outputs": 2 * pairs * self._problem.k}
        if self._sort is None:
            return parts
        rows, tiles = self._sorted_rows(pairs), pairs // self._plan.tokens + self._routing.experts
        parts |= {
            "row_of_pair": 4 * pairs,
            "pair_of_row": 4 * rows,
            "token_tiles": 16 * (1 + tiles),
        }
        first, down = self._first.scratch_parts(rows), self._down.scratch_parts(rows)
        return parts | {name: max(first[name], down[name]) for name in first}

    def _bind_slab(
        self, stream: int, rows: range, parts: dict[str, int], *operands: Any
    ) -> list[nvidia.Launch]:
        x, y, index, weights, matrices, (up_scale, down_scale) = operands
        gate, up, down = matrices
        routing, hidden, overlap = self._routing, self._problem.k, self._plan.overlap
        pairs, first_pair = len(rows) * routing.top_k, rows.start * routing.top_k
        x, y = x + 2 * rows.start * hidden, y + 2 * rows.start * hidden
        shared = parts | {
            "top_k_index": index + first_pair * routing.index_dtype.itemsize,
            "top_k_weights": weights + first_pair * routing.weight_dtype.itemsize,
            "prepared_rows": self._sorted_rows(pairs),
        }
        inner, outputs = shared.pop("inner"), shared.pop("outputs")
        call = bytes(Call(x=outputs, y=y, tokens=pairs, **self._fields, **shared))
        # As sort_pairs.cu and combine.cu expect. Warps without work would only take others' turns.
        sorters = min(max(routing.experts, min(pairs, 256), pairs // 4), 1024)
        sort_shape = ceil_div(pairs, 256), round_up(sorters, 32), 0
        combine_shape = len(rows) * ceil_div(hidden, 8 * 128), 128, 0
        return [
            *([self._sort.bind(stream, *sort_shape, overlap, call)] if self._sort else []),
            *self._first.bind(
                stream, pairs, x=x, y=inner, weight=up, gate=gate, input_scale=up_scale, **shared
            ),
            *self._down.bind(
                stream, pairs, x=inner, y=outputs, weight=down, input_scale=down_scale, **shared
            ),
            self._combine.bind(stream, *combine_shape, overlap, call),
        ]
