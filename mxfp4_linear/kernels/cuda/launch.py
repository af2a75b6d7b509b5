"""Turn a call into kernel launches."""

import struct

import torch

from mxfp4_linear.kernels.cuda.plans import STEP, CudaPlan, DecodePlan, GemmPlan, shared_limit
from mxfp4_linear.kernels.cuda.programs import programs_for
from mxfp4_linear.kernels.problem import Launcher, Problem
from mxfp4_linear.kernels.runtime import nvidia
from mxfp4_linear.kernels.runtime.compiler import Program
from mxfp4_linear.weights.layout import ceil_div, round_up
from mxfp4_linear.weights.packed import PackedWeight

# The most that a call allocates for its prepared input. More tokens run in several slabs.
SCRATCH_BYTES = 64 << 20

_CALL = struct.Struct("8P 7i 4x")  # Call, in source/call.cuh
_TYPE_NUMBERS = {None: 0, torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
_STAGE_THREADS = 1024

_loaded: dict[tuple[int, str], nvidia.Kernel] = {}


def make_launcher(problem: Problem, plan: CudaPlan, device: torch.device) -> Launcher:
    index = torch.cuda.current_device() if device.index is None else device.index
    kernels = [_load(program, problem, index) for program in programs_for(problem, plan)]
    if isinstance(plan, DecodePlan):
        return _decode_launcher(problem, plan, kernels[0])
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


def _decode_launcher(problem: Problem, plan: DecodePlan, kernel: nvidia.Kernel) -> Launcher:
    numbers = _layer_numbers(problem, plan, plan.chunk_steps)
    blocks = plan.tile_count(1, problem.n) * plan.splits
    shape = (blocks, 32 * plan.warps, plan.shared_bytes, plan.overlap)

    def launch(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
        tokens = x.shape[0]
        y = x.new_empty((tokens, weight.n))
        addresses = (x.data_ptr(), *_weight_addresses(weight, bias), y.data_ptr(), 0, 0)
        kernel.launch(*shape, _CALL.pack(*addresses, tokens, *numbers))
        return y

    return launch


class _GemmLauncher:
    def __init__(
        self, problem: Problem, plan: GemmPlan, kernels: list[nvidia.Kernel], device_index: int
    ) -> None:
        self._plan, self._device_index = plan, device_index
        self._stage, self._gemm = kernels[0] if len(kernels) == 2 else None, kernels[-1]
        self._numbers = _layer_numbers(problem, plan)
        self._row_tiles = plan.tile_count(1, problem.n)
        self._resident_blocks = problem.architecture.compute_units
        self._shape = (32 * plan.warps, plan.shared_bytes, plan.overlap or len(kernels) == 2)
        self._row_bytes = round_up(problem.k, STEP) if plan.float8 else 2 * problem.k
        self._stage_threads = min(round_up(ceil_div(problem.k, 32), 32), _STAGE_THREADS)
        # With its scale, a token takes four bytes more.
        self._slab_tokens = max(SCRATCH_BYTES // (self._row_bytes + 4) // plan.tokens, 1)
        self._slab_tokens *= plan.tokens

    def __call__(
        self, x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None
    ) -> torch.Tensor:
        tokens = x.shape[0]
        y = x.new_empty((tokens, weight.n))
        weights = _weight_addresses(weight, bias)
        inputs, outputs = x.data_ptr(), y.data_ptr()
        if self._stage is None:
            call = _CALL.pack(inputs, *weights, outputs, 0, 0, tokens, *self._numbers)
            self._multiply(call, inputs, tokens)
            return y
        slab = tokens if tokens <= self._slab_tokens else self._even_slab(tokens)
        scratch = x.new_empty(slab * (self._row_bytes + 4) // 2)
        staged = scratch.data_ptr()
        token_scales = staged + slab * self._row_bytes
        for first in range(0, tokens, slab):
            count = min(slab, tokens - first)
            addresses = (inputs + 2 * first * weight.k, *weights, outputs + 2 * first * weight.n)
            call = _CALL.pack(*addresses, staged, token_scales, count, *self._numbers)
            self._stage.launch(count, self._stage_threads, 0, self._plan.overlap, call)
            self._multiply(call, staged, count)
        return y

    def _even_slab(self, tokens: int) -> int:
        return round_up(ceil_div(tokens, ceil_div(tokens, self._slab_tokens)), self._plan.tokens)

    def _multiply(self, call: bytes, inputs: int, tokens: int) -> None:
        plan = self._plan
        tiles = ceil_div(tokens, plan.tokens) * self._row_tiles
        blocks = tiles * plan.splits if plan.k_parts > 1 else min(tiles, self._resident_blocks)
        boxes = nvidia.tensor_map(self._device_index, inputs, tokens, self._row_bytes, plan.tokens)
        self._gemm.launch(blocks, *self._shape, call, boxes)
