"""Compile a kernel for any GPU without that GPU, and launch it without Triton's argument binding.

`kernel[grid](...)` inspects every argument on every call, and compiles again when the token count
is 1 or a multiple of 16. Here the signature is fixed once, and the token count is a plain integer.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.language import constexpr

from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.runtime.binary import (
    LDS_BYTES,
    Binary,
    resources_of,
    spills_of,
    waves_that_fit,
)

_POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.uint8: "*u8",
}
_SCALAR_TYPES = {"tokens": "i32", "epsilon": "fp32"}
# These may be slices of larger tensors. The layer allocates or aligns everything else.
_UNALIGNED_POINTERS = ("bias", "gate_bias", "input_scale", "top_k_index", "top_k_weights")


@dataclass(frozen=True)
class Kernel:
    """One compilation. Its arguments are pointers, then maybe a scalar, then `spec`."""

    function: Any
    architecture: Architecture
    pointers: tuple[tuple[str, torch.dtype], ...]  # those left out are None in the kernel
    spec: object
    warps: int
    stages: int = 1
    waves_per_simd: int = 0  # on AMD, the least occupancy to compile for; 0 leaves it open

    @property
    def threads(self) -> int:
        return self.warps * _target(self.architecture).warp_size


def pointers(**types: torch.dtype | None) -> tuple[tuple[str, torch.dtype], ...]:
    return tuple((name, dtype) for name, dtype in types.items() if dtype is not None)


def compile_kernel(kernel: Kernel) -> CompiledKernel:
    """Compile, or read Triton's disk cache.

    Triton makes `waves_per_simd` an upper bound too, and LLVM reserves unused registers to hold it.
    So a kernel that leaves room for more waves is compiled again for that many.
    """
    compiled, target = _compile(kernel), kernel.architecture.name
    if not (kernel.waves_per_simd and target in LDS_BYTES):
        return compiled
    needs = resources_of(_binary(kernel, compiled, 1), target)
    waves = waves_that_fit(needs.vgprs)
    if waves <= kernel.waves_per_simd or needs.waves_per_simd < kernel.waves_per_simd:
        return compiled
    denser = _compile(replace(kernel, waves_per_simd=waves))
    return compiled if spills_of(_binary(kernel, denser, 1)) else denser


def _compile(kernel: Kernel) -> CompiledKernel:
    names = kernel.function.arg_names
    types = {name: _POINTER_TYPES[dtype] for name, dtype in kernel.pointers} | _SCALAR_TYPES
    absent = {name: None for name in names if name not in types}
    source = ASTSource(
        kernel.function,
        signature={name: types.get(name, "constexpr") for name in names},
        constexprs=absent | {"spec": _as_constants(kernel.spec)},
        attrs={
            (names.index(name),): [["tt.divisibility", 16]]
            for name, _ in kernel.pointers
            if name not in _UNALIGNED_POINTERS
        },
    )
    return triton.compile(source, target=_target(kernel.architecture), options=_options(kernel))


def binary_of(kernel: Kernel, workgroups: int) -> Binary:
    return _binary(kernel, compile_kernel(kernel), workgroups)


def _binary(kernel: Kernel, compiled: CompiledKernel, workgroups: int) -> Binary:
    shared = compiled.metadata.shared
    return Binary(compiled.name, compiled.kernel, kernel.threads, workgroups, shared)


@functools.cache
def spills(kernel: Kernel) -> bool:
    return spills_of(binary_of(kernel, 1)) > 0


@functools.cache
def load_kernel(kernel: Kernel, device: torch.device) -> Callable[..., None]:
    """Load onto the current device. Return `launch(workgroups, stream, *arguments but spec)`."""
    compiled = compile_kernel(kernel)
    run = compiled.run  # the property loads the binary

    def launch(workgroups: int, stream: int, *arguments: torch.Tensor | float | None) -> None:
        function, metadata = compiled.function, compiled.packed_metadata
        # The three Nones are profiling hooks, and the last one stands for `spec`.
        run(workgroups, 1, 1, stream, function, metadata, None, None, None, *arguments, None)

    return launch


def _as_constants(spec: Any) -> Any:
    """Wrap each field, because Triton refuses bare integers in a shape."""
    fields = {
        name: constexpr(_as_constants(value) if is_dataclass(value) else value)
        for name, value in vars(spec).items()
    }
    return type(spec)(**fields)


def _target(architecture: Architecture) -> GPUTarget:
    if architecture.is_nvidia:
        return GPUTarget("cuda", architecture.capability, 32)
    return GPUTarget("hip", architecture.name, 64 if architecture.name.startswith("gfx9") else 32)


def _options(kernel: Kernel) -> Mapping[str, object]:
    # Fusing a multiplication with an addition would change the bits that get quantized.
    options: dict[str, object] = {
        "num_warps": kernel.warps,
        "num_stages": kernel.stages,
        "enable_fp_fusion": False,
    }
    if kernel.architecture.is_amd:
        options["matrix_instr_nonkdim"] = 16  # the instruction that the layout is made for
        options["waves_per_eu"] = kernel.waves_per_simd
        # Newer LLVM would set half the registers aside as AGPRs, and spill. 3.6 ignores this.
        options["llvm_fn_attrs"] = "amdgpu-agpr-alloc=0"
    return options
