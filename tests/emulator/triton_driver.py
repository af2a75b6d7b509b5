"""A Triton driver whose GPU is the emulator: `kernel[grid](cpu_tensors)` runs gfx950 code."""

import contextlib
import struct
from collections.abc import Iterator
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from mxfp4_linear.kernels.runtime.binary import LDS_BYTES

from .code_object import CodeObject
from .device import current_device
from .waves import LANES

# Triton keeps compiled kernels by device index. This one is no real device's.
_DEVICE_INDEX = 950
_FLOAT_FORMATS = {"fp16": "<e", "fp32": "<f", "fp64": "<d"}
_SCRATCH_POINTERS = [0, 0]  # Triton appends two to every kernel's arguments.


class _Utils:
    def get_device_properties(self, device):
        return {
            "max_shared_mem": LDS_BYTES["gfx950"],
            "multiprocessor_count": 256,
            "warpSize": LANES,
        }

    def load_binary(self, name, image, shared, device):
        code = CodeObject(image, name)
        registers, spills = code.metadata[".vgpr_count"], code.metadata[".vgpr_spill_count"]
        return code, code, registers, spills, code.metadata[".max_flat_workgroup_size"]

    def unload_module(self, module):
        pass


class _Launcher:
    def __init__(self, source, metadata):
        self.types = tuple(source.signature.values())
        self.metadata = metadata

    def __call__(self, width, height, depth, stream, code, *rest):
        _packed_metadata, _launch_metadata, _enter_hook, _exit_hook, *values = rest
        current_device().launch(
            code,
            (width, height, depth),
            LANES * self.metadata.num_warps,
            [*_runtime_arguments(self.types, values), *_SCRATCH_POINTERS],
            self.metadata.shared,
        )


def _runtime_arguments(types, values) -> Iterator:
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _runtime_arguments(kind, value)
        elif kind in _FLOAT_FORMATS:
            yield struct.pack(_FLOAT_FORMATS[kind], value)
        elif kind != "constexpr":
            yield 0 if value is None else value


class _Driver:
    utils = _Utils()
    launcher_cls = _Launcher

    def get_current_target(self):
        return GPUTarget("hip", "gfx950", LANES)

    def get_current_device(self):
        return _DEVICE_INDEX

    def get_current_stream(self, device=None):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")


@contextlib.contextmanager
def emulated_triton() -> Iterator[None]:
    # `set_active` cannot be undone on a machine that has no driver of its own.
    with mock.patch.object(triton.runtime.driver, "_active", _Driver()):
        yield
