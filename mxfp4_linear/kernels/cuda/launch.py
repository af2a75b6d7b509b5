"""Turn a call into kernel launches."""

import functools
import struct
from typing import NamedTuple

import torch

from mxfp4_linear.kernels.cuda.plans import (
    HALF_UNIT_BYTES,
    STEP,
    CudaPlan,
    DecodePlan,
    GemmPlan,
    shared_limit,
    shares_a_unit,
)
from mxfp4_linear.kernels.cuda.programs import programs_for
from mxfp4_linear.kernels.problem import Launcher, Problem
from mxfp4_linear.kernels.runtime import nvidia
from mxfp4_linear.kernels.runtime.compiler import Program
from mxfp4_linear.kernels.runtime.driver import current_stream
from mxfp4_linear.weights.layout import ceil_div, round_up
from mxfp4_linear.weights.packed import PackedWeight

# The most that a call allocates for its prepared input. More tokens run in several slabs.
SCRATCH_BYTES = 64 << 20

_CALL = struct.Struct("8P 8i")  # Call, in source/call.cuh
_TYPE_NUMBERS = {None: 0, torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
_STAGE_THREADS = 1024
_TOKEN_SCALE_BYTES = 4

_loaded: dict[tuple[int, str], nvidia.Kernel] = {}


def make_launcher(problem: Problem, plan: CudaPlan, device: torch.device) -> Launcher:
    index = torch.cuda.current_device() if device.index is None else device.index
    kernels = [_load(program, problem, index) for program in programs_for(problem, plan)]
    if isinstance(plan, DecodePlan):
        return _decode_launcher(problem, plan, kernels[0], index)
    assert isinstance(plan, GemmPlan)
    return _GemmLauncher(problem, plan, kernels, index)


def _load(program: Program, problem: Problem, device_index: int) -> nvidia.Kernel:
    key = (device_index, program.identity)
    if key not in _loaded:
        limit = 0 if program.name == "mxfp4_stage" else shared_limit(problem.architecture)
        binary = nvidia.nvrtc().cached(program)
        _loaded[key] = nvidia.Kernel(binary, program.name, device_index, limit)
    return _loaded[key]


def _weight_addresses(weight: PackedWeight, bias: torch.Tensor | None) -> tuple[int, ...]:
    return (
        weight.codes.data_ptr(),
        weight.scales.data_ptr(),
        weight.row_ranges.data_ptr(),
        0 if bias is None else bias.data_ptr(),
    )


def _layer_numbers(problem: Problem, plan: CudaPlan, chunk_steps: int = 0) -> tuple[int, ...]:
    split = plan.split(problem.k)
    if split.count != plan.k_parts:
        raise ValueError(f"{plan} would leave a split of K = {problem.k} empty")
    bias_type = _TYPE_NUMBERS[problem.bias_dtype]
    return problem.n, problem.k, bias_type, split.length // STEP, chunk_steps, plan.prefetch


def _reserved_bytes(problem: Problem, plan: CudaPlan) -> int:
    """Take over half of a multiprocessor's shared memory, to keep a second block off it.

    Overlapped blocks go wherever there is room first, and two on one unit delay the whole call.
    """
    if problem.architecture.capability != 90 or shares_a_unit(problem, plan):
        return plan.shared_bytes
    return max(plan.shared_bytes, HALF_UNIT_BYTES + 1024)


def _decode_launcher(
    problem: Problem, plan: DecodePlan, kernel: nvidia.Kernel, device_index: int
) -> Launcher:
    numbers = _layer_numbers(problem, plan, plan.chunk_steps)
    blocks = plan.tile_count(1, problem.n) * plan.splits
    shape = (blocks, 32 * plan.warps, _reserved_bytes(problem, plan), plan.overlap)

    def launch(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
        tokens = x.shape[0]
        y = x.new_empty(tokens, weight.n)
        addresses = (x.data_ptr(), *_weight_addresses(weight, bias), y.data_ptr(), 0, 0)
        call = _CALL.pack(*addresses, tokens, tokens, *numbers)
        kernel.launch(current_stream(device_index), *shape, call)
        return y

    return launch


class _Slab(NamedTuple):
    """The tokens of one launch."""

    first: int
    tokens: int
    tile_tokens: int
    blocks: int


class _GemmLauncher:
    def __init__(
        self, problem: Problem, plan: GemmPlan, kernels: list[nvidia.Kernel], device_index: int
    ) -> None:
        self._problem, self._plan, self._device_index = problem, plan, device_index
        self._stage, self._gemm = kernels[0] if len(kernels) == 2 else None, kernels[-1]
        self._numbers = _layer_numbers(problem, plan)
        overlap = plan.overlap or self._stage is not None
        self._gemm_shape = (32 * plan.warps, _reserved_bytes(problem, plan), overlap)
        stage_threads = min(round_up(ceil_div(problem.k, 32), 32), _STAGE_THREADS)
        self._stage_shape = (stage_threads, 0, plan.overlap)
        self._row_bytes = round_up(problem.k, STEP) if plan.float8 else 2 * problem.k
        self._slabs = functools.lru_cache(maxsize=256)(self._cut_into_slabs)

    def __call__(
        self, x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None
    ) -> torch.Tensor:
        y = x.new_empty(x.shape[0], weight.n)
        slabs, stream = self._slabs(x.shape[0]), current_stream(self._device_index)
        inputs, weights, outputs = x.data_ptr(), _weight_addresses(weight, bias), y.data_ptr()
        if self._stage is None:
            self._multiply(stream, slabs[0], inputs, (inputs, *weights, outputs, 0, 0))
            return y
        height = slabs[0].tokens
        staged = nvidia.allocate(height * (self._row_bytes + _TOKEN_SCALE_BYTES), stream)
        try:
            for slab in slabs:
                addresses = (
                    *(inputs + 2 * slab.first * weight.k, *weights),
                    *(outputs + 2 * slab.first * weight.n, staged),
                    staged + height * self._row_bytes,
                )
                self._multiply(stream, slab, staged, addresses)
        finally:
            torch.cuda.caching_allocator_delete(staged)
        return y

    def _multiply(self, stream: int, slab: _Slab, operand: int, addresses: tuple[int, ...]) -> None:
        _, tokens, tile_tokens, blocks = slab
        call = _CALL.pack(*addresses, tokens, tile_tokens, *self._numbers)
        if self._stage is not None:
            self._stage.launch(stream, tokens, *self._stage_shape, call)
        boxes = nvidia.tensor_map(self._device_index, operand, tokens, self._row_bytes, tile_tokens)
        self._gemm.launch(stream, blocks, *self._gemm_shape, call, boxes)

    def _cut_into_slabs(self, tokens: int) -> list[_Slab]:
        """As few as fit the scratch memory, of equal height and in whole tiles."""
        tiles = ceil_div(tokens, self._plan.tokens)
        tile_bytes = self._plan.tokens * (self._row_bytes + _TOKEN_SCALE_BYTES)
        count = ceil_div(tiles, max(SCRATCH_BYTES // tile_bytes, 1)) if self._stage else 1
        height = ceil_div(tiles, count) * self._plan.tokens
        return [self._slab(at, min(height, tokens - at)) for at in range(0, tokens, height)]

    def _slab(self, first: int, tokens: int) -> _Slab:
        plan = self._plan
        tiles = plan.tile_count(tokens, self._problem.n)
        units = self._problem.architecture.compute_units
        blocks = tiles * plan.splits if plan.k_parts > 1 else min(tiles, units)
        return _Slab(first, tokens, ceil_div(tokens, ceil_div(tokens, plan.tokens)), blocks)
