"""NVRTC and the CUDA driver."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from mxfp4_linear.kernels.runtime.compiler import Compiler, open_library
from mxfp4_linear.kernels.runtime.driver import Driver

# Values and layouts from cuda.h, under its names.
CUDA_ERROR_INVALID_CONTEXT = 201
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0
CU_TENSOR_MAP_INTERLEAVE_NONE = 0
CU_TENSOR_MAP_SWIZZLE_OF_BYTES = {32: 1, 64: 2, 128: 3}
CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2
CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0
LAUNCH_CONFIG = struct.Struct("7I P P I 4x")  # grid, block, shared bytes, stream, attributes, count
LAUNCH_ATTRIBUTE = struct.Struct("I 4x i 60x")
TENSOR_MAP_BYTES = 128

_OVERLAP_ATTRIBUTE = ctypes.create_string_buffer(
    LAUNCH_ATTRIBUTE.pack(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
)

Launch = Callable[[], None]


@functools.cache
def nvrtc() -> Compiler:
    """Open the NVRTC that matches torch. Raises `OSError` if there is none."""
    majors = [torch.version.cuda.partition(".")[0]] if torch.version.cuda else ["13", "12"]
    names = [f"libnvrtc.so.{major}" for major in majors]
    in_wheels = [
        path
        for name in names
        for folder in sys.path
        for path in Path(folder).glob(f"nvidia/*/lib/{name}")
    ]
    if in_wheels:
        # NVRTC opens this companion by bare name, which fails in a folder off the library path.
        for builtins in in_wheels[0].parent.glob("libnvrtc-builtins.so.*"):
            with suppress(OSError):
                ctypes.CDLL(str(builtins))
    return Compiler(open_library([*in_wheels, *names]), prefix="nvrtc", binary="CUBIN")


class CudaDriver(Driver):
    def error_text(self, status: int) -> str:
        text = ctypes.c_char_p()
        self.library.cuGetErrorString(status, ctypes.byref(text))
        return (text.value or b"unknown error").decode()

    def bind_context(self, device_index: int) -> None:
        """Give this thread PyTorch's context, which a thread lacks until its first runtime call."""
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self.call("Init", 0)
        self.call("DeviceGet", ctypes.byref(device), device_index)
        self.call("DevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("CtxSetCurrent", context)

    def call_on(self, device_index: int, name: str, *arguments: object) -> None:
        function = getattr(self.library, "cu" + name)
        if status := function(*arguments):
            if status == CUDA_ERROR_INVALID_CONTEXT:
                self.bind_context(device_index)
                status = function(*arguments)
            self.check(name, status)


@functools.cache
def driver() -> CudaDriver:
    return CudaDriver(open_library(["libcuda.so.1"]), prefix="cu")


class Kernel:
    """A kernel loaded on one device, which must be current when it is built and launched."""

    def __init__(self, binary: bytes, name: str, device_index: int, shared_limit: int) -> None:
        self._driver, self._device_index = driver(), device_index
        self._driver.bind_context(device_index)
        self.function = self._driver.load_function(binary, name)
        limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._driver.call("FuncSetAttribute", self.function, limit, shared_limit)
        # An SM must fall idle to give more of its cache to shared memory, so a kernel that asked
        # for less would keep the next one from starting beside it.
        share = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        if shared_limit == 0:
            self._driver.call("FuncSetAttribute", self.function, share, 100)

    def bind(
        self, stream: int, blocks: int, threads: int, shared: int, overlap: bool, *arguments: bytes
    ) -> Launch:
        """Return a launch to make any number of times. Each argument is one parameter's bytes.

        With `overlap` (programmatic dependent launch, from Hopper on) the kernel may start before
        the previous one ends, and must itself wait before it touches memory.
        """
        attributes = ctypes.addressof(_OVERLAP_ATTRIBUTE)
        config = LAUNCH_CONFIG.pack(
            blocks, 1, 1, threads, 1, 1, shared, stream, attributes, overlap
        )
        call = config, self.function, (ctypes.c_char_p * len(arguments))(*arguments), None
        launch_kernel = self._driver.library.cuLaunchKernelEx

        def launch() -> None:
            if launch_kernel(*call):  # nothing ran; the slower route binds a context, or raises
                self._driver.call_on(self._device_index, "LaunchKernelEx", *call)

        return launch


def allocate(size: int, stream: int) -> int:
    """Take bytes from PyTorch's allocator on the current device, without the cost of a tensor.

    `torch.cuda.caching_allocator_delete` gives them back.
    """
    return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)


@functools.lru_cache(maxsize=4096)
def tensor_map(
    device_index: int,
    address: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
) -> bytes:
    """Describe an array of bytes to TMA, innermost dimension first. A box's lines are swizzled.

    The result holds only these numbers, so it stays valid whichever tensor has the address next.
    """
    buffer = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % TENSOR_MAP_BYTES
    driver().call_on(
        device_index,
        "TensorMapEncodeTiled",
        ctypes.c_void_p(aligned),
        CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(sizes),
        ctypes.c_void_p(address),
        struct.pack(f"{len(sizes)}Q", *sizes),
        struct.pack(f"{len(strides)}Q", *strides),
        struct.pack(f"{len(box)}I", *box),
        struct.pack("3I", 1, 1, 1),
        CU_TENSOR_MAP_INTERLEAVE_NONE,
        CU_TENSOR_MAP_SWIZZLE_OF_BYTES[box[0]],
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(aligned, TENSOR_MAP_BYTES)
