"""The source and settings that hiprtc compiles for a kernel."""

import functools
from importlib import resources

import torch

from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.kernels.runtime.compiler import Program
from mxfp4_linear.operation import Activation

_OPTIONS = (
    "-O3",
    "-std=c++17",
    "-ffp-contract=off",  # a fused multiply-add would change the rotation's bits
    # The arguments that the first loads need arrive in registers, which saves a trip to memory.
    *("-mllvm", "-amdgpu-kernarg-preload-count=7"),
)
_DENSE = Routing(experts=0, top_k=1)


def program(name: str, file: str, problem: Problem, **constants: int) -> Program:
    """`constants` are the kernel's own, and override those that follow from the problem."""
    headers = {name: text for name, text in _sources().items() if name.endswith(".h")}
    headers["settings.h"] = _settings(problem, constants)
    options = (f"--offload-arch={problem.architecture.name}", *_OPTIONS)
    return Program(name, _sources()[file], headers, options)


def _settings(problem: Problem, own_constants: dict[str, int]) -> str:
    operation, routing = problem.operation, problem.routing or _DENSE
    activation = operation.activation or Activation("none", gated=False)
    types = {
        "Input": problem.dtype,
        "Bias": problem.bias_dtype or problem.dtype,
        "Index": routing.index_dtype,
        "RouterWeight": routing.weight_dtype,
    }
    constants = {
        "INPUT_BITS": operation.scheme.input_bits,
        "STATIC_SCALE": operation.static_scale,
        "ROTATE": operation.rotate,
        "NORM": operation.norm,
        "RESIDUAL": operation.residual,
        "WEIGHS_INPUT": operation.weighs_input,
        "HAS_BIAS": problem.bias_dtype is not None,
        "GATED": activation.gated,
        "N": problem.n,
        "K": problem.k,
        "EXPERTS": routing.experts,
        "TOP_K": routing.top_k,
        "PAIRS_A_ROW": 1,  # of the input: TOP_K where a token's pairs share one
        "MAX_PAIRS": 0,  # that a kernel matches with no sort
        "COVERED_BLOCKS": problem.k // BLOCK_SIZE,  # of K, by the splits' whole steps
        "TILE": 16,
        **own_constants,
    }
    floats = {"LIMIT": activation.limit, "ALPHA": activation.alpha, "OFFSET": activation.offset}
    lines = [
        *(f"using {name} = {str(dtype).removeprefix('torch.')};" for name, dtype in types.items()),
        *(
            f"constexpr {type(value).__name__} {name} = {int(value)};"
            for name, value in constants.items()
        ),
        *(f"constexpr float {name} = {_float_literal(value)};" for name, value in floats.items()),
        f"constexpr Function FUNCTION = Function::{activation.function};",
    ]
    return "\n".join(lines) + "\n"


def _float_literal(value: float) -> str:
    """By its bits, since C++ has no literal for Inf."""
    bits = torch.tensor(value, dtype=torch.float32, device="cpu").view(torch.int32).item()
    return f"__builtin_bit_cast(float, int({bits}))"


@functools.cache
def _sources() -> dict[str, str]:
    folder = resources.files(__package__) / "source"
    return {file.name: file.read_text() for file in folder.iterdir() if file.is_file()}
