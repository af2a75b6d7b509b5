"""Turn a call into the arguments of source/linear.cpp."""

import struct

import torch

from mxfp4_linear.kernels.cpu import library
from mxfp4_linear.kernels.problem import UNFUSED, Fused, Launcher, Problem, Routing
from mxfp4_linear.operation import ACTIVATION_FUNCTIONS, Activation
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts

_SETTINGS = struct.Struct("P 12q 3f 4x")
_CALL = struct.Struct("2q 22P f 4x")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_NO_WEIGHT = (0,) * 5
_MAX_PAIRS = 1 << 14  # of one call into the kernel, which holds a few rows of scratch for each


def make_launcher(problem: Problem, instruction_set: str) -> Launcher:
    kernel, settings = library.kernel(instruction_set), _settings(problem)
    threads = torch.get_num_threads if library.thread_pool() else lambda: 1
    has_scale = problem.operation.static_scale

    def run(x: torch.Tensor, y: torch.Tensor, *rest: float) -> None:
        call = _CALL.pack(threads(), x.shape[0], x.data_ptr(), y.data_ptr(), *rest)
        if not kernel(settings, call):
            raise MemoryError(f"too little memory for a call of {x.shape[0]} tokens")

    def addresses(weight: PackedWeight | None, bias: torch.Tensor | None) -> tuple[int, ...]:
        if weight is None:
            return _NO_WEIGHT
        stored = weight.codes.data_ptr(), weight.scales.data_ptr(), weight.row_ranges.data_ptr()
        return *stored, _address(bias), _address(weight.input_scale) if has_scale else 0

    def linear(
        x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, fused: Fused = UNFUSED
    ) -> torch.Tensor:
        y = x.new_empty((x.shape[0], weight.n))
        weights = *addresses(weight, bias), *addresses(fused.gate, fused.gate_bias), *_NO_WEIGHT
        norm = map(_address, (fused.norm_weight, fused.residual, fused.new_residual))
        run(x, y, *weights, *norm, 0, 0, fused.epsilon)
        return y

    def experts(
        x: torch.Tensor, block: PackedExperts, index: torch.Tensor, factors: torch.Tensor
    ) -> torch.Tensor:
        y, chunk = x.new_empty(x.shape), max(_MAX_PAIRS // index.shape[1], 1)
        weights = *addresses(block.up, block.up_bias), *addresses(block.gate, block.gate_bias)
        weights += addresses(block.down, block.down_bias)
        whole = x, y, index, factors
        chunks = [whole] if len(x) <= chunk else zip(*(t.split(chunk) for t in whole), strict=True)
        for inputs, outputs, *routing in chunks:
            run(inputs, outputs, *weights, 0, 0, 0, *map(_address, routing), 0.0)
        return y

    return experts if problem.routing else linear


def _settings(problem: Problem) -> bytes:
    operation, routing = problem.operation, problem.routing or Routing(0, 0)
    activation = operation.activation or Activation("none")
    return _SETTINGS.pack(
        library.thread_pool(),
        problem.n,
        problem.k,
        _DTYPES.index(problem.dtype),
        _DTYPES.index(problem.bias_dtype or problem.dtype),
        operation.scheme.input_bits,
        operation.rotate,
        ACTIVATION_FUNCTIONS.index(activation.function) if operation.activation else -1,
        routing.experts,
        routing.top_k,
        routing.index_dtype.itemsize,
        operation.weighs_input,
        _DTYPES.index(routing.weight_dtype),
        activation.limit,
        activation.alpha,
        activation.offset,
    )


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
