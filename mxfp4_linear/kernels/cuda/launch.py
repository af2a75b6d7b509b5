"""Turn a call into kernel launches: cut it into chunks, find scratch memory, fill in addresses.

A server's mixed steps each bring a new token count and new addresses. So what the count decides is
worked out once for all layers of a shape, and only decode steps are remembered by address.
"""

import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.cuda import chain, experts
from mxfp4_linear.kernels.cuda.call import (
    NO_MATRIX,
    Call,
    address,
    lay_out,
    matrix,
    problem_fields,
    total_bytes,
)
from mxfp4_linear.kernels.cuda.plans import CudaPlan, Launch, shared_limit
from mxfp4_linear.kernels.cuda.programs import routing_programs
from mxfp4_linear.kernels.problem import UNFUSED, Fused, Problem
from mxfp4_linear.kernels.runtime import nvidia
from mxfp4_linear.kernels.runtime.compiler import Program
from mxfp4_linear.kernels.runtime.driver import current_stream
from mxfp4_linear.weights.packed import PackedWeight, buffer_shapes
from mxfp4_linear.weights.packed_experts import PackedExperts

# The most that a call allocates for what grows with its tokens. More tokens run in several chunks.
# Partial sums come on top, and are at most one tile for each SM.
SCRATCH_BYTES = 64 << 20  # twice that where a wide token may need bfloat16
EXPERTS_SCRATCH_BYTES = 256 << 20  # larger, since every chunk reads the weights again

# For each launcher, which all layers of one shape share.
_REMEMBERED_COUNTS, _REMEMBERED_CALLS = 64, 256
_MAX_DECODE_TOKENS = 128
# The first fields of a `Call`: x, y, weight, gate, input_scale, norm_weight and both residuals.
_OPERANDS = struct.Struct("14Q")
_WITH_STATIC_SHARED_MEMORY = ("mxfp4_prepare_input", "mxfp4_sort_pairs")

_Step = tuple[list[nvidia.Launch], Any]  # some kernels, and the arguments that they share

_loaded: dict[tuple[int, str], nvidia.Kernel] = {}


def load(program: Program, problem: Problem, device_index: int) -> nvidia.Kernel:
    key = (device_index, program.identity)
    if key not in _loaded:
        is_static = program.name in _WITH_STATIC_SHARED_MEMORY
        limit = 0 if is_static else shared_limit(problem.architecture)
        binary = nvidia.nvrtc().cached(program)
        _loaded[key] = nvidia.Kernel(binary, program.name, device_index, limit)
    return _loaded[key]


def _bind(kernels: list[nvidia.Kernel], launches: list[Launch], stream: int) -> list[nvidia.Launch]:
    return [kernel.bind(stream, *each) for kernel, each in zip(kernels, launches, strict=True)]


class _Product(NamedTuple):
    """A projection at one token count."""

    projection: "_Projection"
    template: Call  # with no addresses
    launches: list[nvidia.Launch]


class _Chunk(NamedTuple):
    first: int  # token
    offsets: dict[str, int]  # in scratch memory, by field of `Call`
    products: list[_Product]


class _ExpertsChunk(NamedTuple):
    first: int
    offsets: dict[str, int]
    inner: int  # the offsets of the two products' results
    outputs: int
    gate_up: _Product
    down: _Product
    template: Call  # for the two below
    sort: list[nvidia.Launch]  # one or none
    combine: nvidia.Launch


def _filled(template: Call, offsets: dict[str, int], scratch: int, *operands: int) -> Call:
    call = Call.from_buffer_copy(template)
    _OPERANDS.pack_into(call, 0, *operands)
    for name, offset in offsets.items():
        setattr(call, name, scratch + offset)
    return call


class _Projection:
    """The kernels of one matrix product."""

    def __init__(self, problem: Problem, plan: CudaPlan, device_index: int) -> None:
        if plan.split(problem.k).count != plan.k_parts:
            raise ValueError(f"{plan} would leave a split of K = {problem.k} empty")
        self.problem, self.plan, self._device_index = problem, plan, device_index
        self._kernels = [load(each, problem, device_index) for each in plan.programs(problem)]
        self.row_bytes = plan.prepared_row_bytes(problem)

    def at(self, stream: int, tokens: int, rows: int, offsets: dict[str, int]) -> _Product:
        fields = problem_fields(self.problem) | self.plan.call_fields(self.problem, tokens)
        may_be_wide = "has_wide_tokens" in offsets
        call = Call(tokens=tokens, prepared_rows=rows, has_wide_tokens=may_be_wide, **fields)
        launches = self.plan.launches(self.problem, call)
        return _Product(self, call, _bind(self._kernels, launches, stream))

    def arguments(self, call: Call) -> Any:
        maps = self.plan.tensor_maps(self.problem, call, self._device_index)
        return nvidia.arguments(call, *maps)


class _Launcher(ABC):
    def __init__(self, problem: Problem, plan: CudaPlan, device: torch.device) -> None:
        self._problem, self._plan = problem, plan
        self._device_index = torch.cuda.current_device() if device.index is None else device.index
        self._projections = [
            _Projection(*each, self._device_index) for each in plan.projections(problem)
        ]
        self._schedule = functools.lru_cache(_REMEMBERED_COUNTS)(self._cut_into_chunks)
        self._steps: Callable[..., list[_Step]] = self._bind_steps
        if problem.tokens <= _MAX_DECODE_TOKENS:  # PyTorch hands out the same addresses each time
            self._steps = functools.lru_cache(_REMEMBERED_CALLS)(self._bind_steps)

    def _run(self, tokens: int, *operands: object) -> None:
        stream = current_stream(self._device_index)
        _, scratch_bytes = self._schedule(stream, tokens)
        scratch = nvidia.allocate(scratch_bytes, stream) if scratch_bytes else 0
        try:
            if torch.cuda.is_current_stream_capturing() and not self._problem.routing:
                for step in self._bind_steps(stream, tokens, scratch, *operands):
                    chain.capture(stream, *step)
                return
            for launches, arguments in self._steps(stream, tokens, scratch, *operands):
                for launch in launches:
                    launch(arguments)
        finally:
            if scratch:
                torch.cuda.caching_allocator_delete(scratch)

    def _bind_steps(self, stream: int, tokens: int, scratch: int, *operands: Any) -> list[_Step]:
        steps = []
        for chunk in self._schedule(stream, tokens)[0]:
            steps += self._bind_chunk(chunk, scratch, *operands)
        return steps

    def _cut_into_chunks(self, stream: int, tokens: int) -> tuple[list[Any], int]:
        size = self._chunk(tokens)
        parts = self._parts(size)
        offsets = lay_out(0, parts)
        chunks = [
            self._chunk_at(stream, first, min(size, tokens - first), offsets)
            for first in range(0, tokens, size)
        ]
        return chunks, total_bytes(parts)

    def _projections_parts(self, rows: int) -> dict[str, int]:
        """They run one after another, so they share their scratch memory."""
        wanted = [each.plan.scratch_parts(each.problem, rows) for each in self._projections]
        names = dict.fromkeys(name for parts in wanted for name in parts)
        return {name: max(parts.get(name, 0) for parts in wanted) for name in names}

    @abstractmethod
    def _chunk(self, tokens: int) -> int:
        """The height of as few equal chunks as fit the scratch memory."""

    @abstractmethod
    def _parts(self, tokens: int) -> dict[str, int]:
        """The bytes of each part of a chunk's scratch memory."""

    @abstractmethod
    def _chunk_at(self, stream: int, first: int, tokens: int, offsets: dict[str, int]) -> Any:
        """All that `_bind_chunk` needs but addresses."""

    @abstractmethod
    def _bind_chunk(self, chunk: Any, scratch: int, *operands: Any) -> list[_Step]: ...


class DenseLauncher(_Launcher):
    takes_both_halves = True

    def __init__(self, problem: Problem, plan: CudaPlan, device: torch.device) -> None:
        super().__init__(problem, plan, device)
        widths = [width for _, width in buffer_shapes(problem.n, problem.k)]
        widths.append(problem.bias_dtype.itemsize if problem.bias_dtype else 0)
        self._half_bytes = [problem.n * width for width in widths] * problem.operation.gated

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        fused: Fused = UNFUSED,
    ) -> torch.Tensor:
        tokens, problem = x.shape[0], self._problem
        y = x.new_empty(tokens, problem.n)
        up, gate = matrix(weight, bias), NO_MATRIX
        if fused.gate is not None:
            gate = matrix(fused.gate, fused.gate_bias)
        elif half := self._half_bytes:
            gate, up = up, (up[0] + half[0], up[1] + half[1], up[2] + half[2], up[3] + half[3])
        scale = address(weight.input_scale) if problem.operation.static_scale else 0
        self._run(
            tokens,
            x.data_ptr(),
            y.data_ptr(),
            (*up, *gate, scale, address(fused.norm_weight)),
            address(fused.residual),
            address(fused.new_residual),
            fused.epsilon,
        )
        return y

    def _chunk(self, tokens: int) -> int:
        if not (row_bytes := self._projections[0].row_bytes):
            return tokens
        tile = self._plan.tokens
        tiles_that_fit = max((SCRATCH_BYTES - 4096) // (tile * (row_bytes + 4)), 1)
        tiles = ceil_div(tokens, tile)
        return min(ceil_div(tiles, ceil_div(tiles, tiles_that_fit)) * tile, tokens)

    def _parts(self, tokens: int) -> dict[str, int]:
        return self._projections_parts(tokens)

    def _chunk_at(self, stream: int, first: int, tokens: int, offsets: dict[str, int]) -> _Chunk:
        products = [each.at(stream, tokens, tokens, offsets) for each in self._projections]
        return _Chunk(first, offsets, products)

    def _bind_chunk(self, chunk: _Chunk, scratch: int, *operands: Any) -> list[_Step]:
        x, y, weights, residual, total, epsilon = operands
        first, offsets, products = chunk
        if first:
            skipped = 2 * first * self._problem.k
            x, residual, total = (each and each + skipped for each in (x, residual, total))
            y += 2 * first * self._problem.n
        steps = []
        for projection, template, launches in products:
            call = _filled(template, offsets, scratch, x, y, *weights, residual, total)
            call.epsilon = epsilon
            steps.append((launches, projection.arguments(call)))
        return steps


class ExpertsLauncher(_Launcher):
    """Perhaps a sort, then gate and up, then down, and then the weighted sum."""

    def __init__(self, problem: Problem, plan: CudaPlan, device: torch.device) -> None:
        super().__init__(problem, plan, device)
        assert problem.routing
        self._routing = problem.routing
        self._fields = problem_fields(experts.down_problem(problem))
        found = routing_programs(problem, plan)
        self._routing_kernels = [load(each, problem, self._device_index) for each in found]

    def __call__(
        self,
        x: torch.Tensor,
        block: PackedExperts,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor:
        y = torch.empty_like(x)
        gate, up, down, gate_bias, up_bias, down_bias = block
        is_static = self._problem.operation.static_scale
        self._run(
            x.shape[0],
            *(x.data_ptr(), y.data_ptr(), top_k_index.data_ptr(), top_k_weights.data_ptr()),
            (matrix(gate, gate_bias), matrix(up, up_bias), matrix(down, down_bias)),
            (address(up.input_scale), address(down.input_scale)) if is_static else (0, 0),
        )
        return y

    def _chunk(self, tokens: int) -> int:
        pair_bytes = 2 * (self._problem.n + self._problem.k) + 16
        pair_bytes += max(each.row_bytes for each in self._projections)
        pairs = min(EXPERTS_SCRATCH_BYTES // pair_bytes, experts.MAX_SORTED_PAIRS)
        return ceil_div(tokens, ceil_div(tokens, max(pairs // self._routing.top_k, 1)))

    def _rows(self, pairs: int) -> int:
        """A sort pads each expert's rows to a multiple of eight."""
        return pairs + 7 * min(pairs, self._routing.experts) * self._plan.sorts_pairs

    def _parts(self, tokens: int) -> dict[str, int]:
        pairs = tokens * self._routing.top_k
        rows, tiles = self._rows(pairs), pairs // self._plan.tokens + self._routing.experts
        parts = {"inner": 2 * rows * self._problem.n, "outputs": 2 * rows * self._problem.k}
        if self._plan.sorts_pairs:
            parts |= {"row_of_pair": 4 * pairs, "pair_of_row": 4 * rows}
            parts |= {"token_tiles": 16 * (1 + tiles)}
        return parts | self._projections_parts(rows)

    def _chunk_at(
        self, stream: int, first: int, tokens: int, offsets: dict[str, int]
    ) -> _ExpertsChunk:
        pairs, offsets = tokens * self._routing.top_k, offsets.copy()
        rows, results = self._rows(pairs), (offsets.pop("inner"), offsets.pop("outputs"))
        gate_up, down = (each.at(stream, pairs, rows, offsets) for each in self._projections)
        launches = experts.routing_launches(self._problem, self._plan, tokens)
        combine, *sort = _bind(self._routing_kernels, launches, stream)
        template = Call(tokens=pairs, prepared_rows=rows, **self._fields)
        return _ExpertsChunk(first, offsets, *results, gate_up, down, template, sort, combine)

    def _bind_chunk(self, chunk: _ExpertsChunk, scratch: int, *operands: Any) -> list[_Step]:
        x, y, index, weights, (gate, up, down), (up_scale, down_scale) = operands
        routing, skipped = self._routing, 2 * chunk.first * self._problem.k
        index += chunk.first * routing.top_k * routing.index_dtype.itemsize
        weights += chunk.first * routing.top_k * routing.weight_dtype.itemsize
        inner, outputs = scratch + chunk.inner, scratch + chunk.outputs

        def filled(template: Call, *addresses: int) -> Call:
            call = _filled(template, chunk.offsets, scratch, *addresses, 0, 0, 0)
            call.top_k_index, call.top_k_weights = index, weights
            return call

        routed = filled(chunk.template, outputs, y + skipped, *NO_MATRIX, *NO_MATRIX, 0)
        arguments = nvidia.arguments(routed)
        first, last = chunk.gate_up, chunk.down
        gate_up_call = filled(first.template, x + skipped, inner, *up, *gate, up_scale)
        down_call = filled(last.template, inner, outputs, *down, *NO_MATRIX, down_scale)
        return [
            (chunk.sort, arguments),
            (first.launches, first.projection.arguments(gate_up_call)),
            (last.launches, last.projection.arguments(down_call)),
            ([chunk.combine], arguments),
        ]
