"""Turn a call into kernel launches: cut it into chunks, find scratch memory, and remember both."""

import functools
from abc import ABC, abstractmethod
from typing import Any

import torch

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.cuda import experts
from mxfp4_linear.kernels.cuda.call import (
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
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts

# The most that a call allocates for what grows with its tokens. More tokens run in several chunks.
# Partial sums come on top, and are at most one tile for each SM.
SCRATCH_BYTES = 64 << 20  # twice that where a wide token may need bfloat16
EXPERTS_SCRATCH_BYTES = 256 << 20  # larger, since every chunk reads the weights again

_REMEMBERED_CALLS = 256  # for each launcher, which all layers of one shape share
_WITH_STATIC_SHARED_MEMORY = ("mxfp4_prepare_input", "mxfp4_sort_pairs")

_loaded: dict[tuple[int, str], nvidia.Kernel] = {}


def load(program: Program, problem: Problem, device_index: int) -> nvidia.Kernel:
    key = (device_index, program.identity)
    if key not in _loaded:
        is_static = program.name in _WITH_STATIC_SHARED_MEMORY
        limit = 0 if is_static else shared_limit(problem.architecture)
        binary = nvidia.nvrtc().cached(program)
        _loaded[key] = nvidia.Kernel(binary, program.name, device_index, limit)
    return _loaded[key]


def _bind(
    kernels: list[nvidia.Kernel], launches: list[Launch], stream: int, call: Call, *maps: bytes
) -> list[nvidia.Launch]:
    packed = bytes(call)
    return [
        kernel.bind(stream, *launch[:4], packed, *(maps if launch.takes_maps else ()))
        for kernel, launch in zip(kernels, launches, strict=True)
    ]


class _Projection:
    """The kernels of one matrix product."""

    def __init__(self, problem: Problem, plan: CudaPlan, device_index: int) -> None:
        if plan.split(problem.k).count != plan.k_parts:
            raise ValueError(f"{plan} would leave a split of K = {problem.k} empty")
        self.problem, self.plan, self._device_index = problem, plan, device_index
        self._kernels = [load(each, problem, device_index) for each in plan.programs(problem)]
        self.row_bytes = plan.prepared_row_bytes(problem)
        # A server's mixed steps each bring a new token count, which all layers of a shape share.
        self._template = functools.lru_cache(_REMEMBERED_CALLS)(self._for_tokens)

    def _for_tokens(self, tokens: int, may_be_wide: bool) -> tuple[Call, list[Launch]]:
        fields = problem_fields(self.problem) | self.plan.call_fields(self.problem, tokens)
        call = Call(tokens=tokens, has_wide_tokens=may_be_wide, **fields)
        return call, self.plan.launches(self.problem, call)

    def bind(self, stream: int, tokens: int, **fields: Any) -> list[nvidia.Launch]:
        """`fields` has the rest of the `Call`."""
        template, launches = self._template(tokens, "has_wide_tokens" in fields)
        call = Call.from_buffer_copy(template)
        for name, value in fields.items():
            setattr(call, name, value)
        maps = self.plan.tensor_maps(self.problem, call, self._device_index)
        return _bind(self._kernels, launches, stream, call, *maps)


class _Launcher(ABC):
    def __init__(self, problem: Problem, plan: CudaPlan, device: torch.device) -> None:
        self._problem, self._plan = problem, plan
        self._device_index = torch.cuda.current_device() if device.index is None else device.index
        self._projections = [
            _Projection(*each, self._device_index) for each in plan.projections(problem)
        ]
        self._needs_scratch = bool(plan.scratch_parts(problem, 1) or problem.routing)
        # PyTorch hands out the same addresses step after step, so most calls pack nothing.
        remember = functools.lru_cache(_REMEMBERED_CALLS)
        self._scratch_bytes = remember(lambda tokens: total_bytes(self._parts(self._chunk(tokens))))
        self._chunks = remember(self._cut_into_chunks)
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
        chunks, parts = self._chunks(tokens, scratch)
        return [
            each for rows in chunks for each in self._bind_chunk(stream, rows, parts, *operands)
        ]

    def _cut_into_chunks(self, tokens: int, scratch: int) -> tuple[list[range], dict[str, int]]:
        size = self._chunk(tokens)
        chunks = [range(first, min(first + size, tokens)) for first in range(0, tokens, size)]
        return chunks, lay_out(scratch, self._parts(size))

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
    def _bind_chunk(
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

    def _chunk(self, tokens: int) -> int:
        if not (row_bytes := self._projections[0].row_bytes):
            return tokens
        tile = self._plan.tokens
        tiles_that_fit = max((SCRATCH_BYTES - 4096) // (tile * (row_bytes + 4)), 1)
        tiles = ceil_div(tokens, tile)
        return min(ceil_div(tiles, ceil_div(tiles, tiles_that_fit)) * tile, tokens)

    def _parts(self, tokens: int) -> dict[str, int]:
        return self._projections_parts(tokens)

    def _bind_chunk(
        self, stream: int, rows: range, parts: dict[str, int], *operands: Any
    ) -> list[nvidia.Launch]:
        x, y, weight, extras = operands
        names = ("gate", "input_scale", "epsilon", "norm_weight", "residual", "new_residual")
        fields = dict(zip(names, extras, strict=False), x=x, weight=weight, **parts)
        for name in ("x", "residual", "new_residual"):
            if fields.get(name):
                fields[name] += 2 * rows.start * self._problem.k
        fields |= {"y": y + 2 * rows.start * self._problem.n, "prepared_rows": len(rows)}
        bound = (each.bind(stream, len(rows), **fields) for each in self._projections)
        return [launch for launches in bound for launch in launches]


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

    def _bind_chunk(
        self, stream: int, rows: range, parts: dict[str, int], *operands: Any
    ) -> list[nvidia.Launch]:
        x, y, index, weights, matrices, (up_scale, down_scale) = operands
        gate, up, down = matrices
        routing, hidden, (gate_up, last) = self._routing, self._problem.k, self._projections
        pairs, first_pair = len(rows) * routing.top_k, rows.start * routing.top_k
        x, y = x + 2 * rows.start * hidden, y + 2 * rows.start * hidden
        shared = parts | {
            "top_k_index": index + first_pair * routing.index_dtype.itemsize,
            "top_k_weights": weights + first_pair * routing.weight_dtype.itemsize,
            "prepared_rows": self._rows(pairs),
        }
        inner, outputs = shared.pop("inner"), shared.pop("outputs")
        call = Call(x=outputs, y=y, tokens=pairs, **self._fields, **shared)
        launches = experts.routing_launches(self._problem, self._plan, len(rows))
        combine, *sort = _bind(self._routing_kernels, launches, stream, call)
        first = {"weight": up, "gate": gate, "input_scale": up_scale}
        return [
            *sort,
            *gate_up.bind(stream, pairs, x=x, y=inner, **first, **shared),
            *last.bind(
                stream, pairs, x=inner, y=outputs, weight=down, input_scale=down_scale, **shared
            ),
            combine,
        ]
