"""NVRTC and the CUDA driver.

`cuda-pathfinder` and `cuda-bindings` come with CUDA builds of torch and with no others, so they are
imported on first use. The calls themselves go through ctypes, as HIP's do.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mxfp4_linear.kernels.runtime.compiler import Compiler, open_library
from mxfp4_linear.kernels.runtime.driver import Driver

_TENSOR_MAP_BYTES = 128

Launch = Callable[[Any], None]  # takes the result of `arguments`


@functools.cache
def nvrtc() -> Compiler:
    """Open the NVRTC that came with torch. Raises `OSError` if there is none."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvrtc").abs_path
        _bindings()
    except (ImportError, RuntimeError) as error:
        raise OSError(str(error).partition("\n")[0]) from error
    return Compiler(ctypes.CDLL(path), prefix="nvrtc", binary="CUBIN")


@functools.cache
def _bindings() -> Any:
    """The constants and structures of cuda.h."""
    from cuda.bindings import driver

    return driver


@functools.cache
def _attributes(pdl: bool, cluster: int) -> list[Any]:
    cuda = _bindings()
    names, early, shape = (
        cuda.CUlaunchAttributeID,
        cuda.CUlaunchAttribute(),
        cuda.CUlaunchAttribute(),
    )
    early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    shape.id, size = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, shape.value.clusterDim
    size.x, size.y, size.z = cluster, 1, 1
    return [early] * pdl + [shape] * (cluster > 1)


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
            if status == _bindings().CUresult.CUDA_ERROR_INVALID_CONTEXT:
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
        attributes = _bindings().CUfunction_attribute
        limit = int(attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        self._driver.call("FuncSetAttribute", self.function, limit, shared_limit)
        # An SM must fall idle to give more of its cache to shared memory, so a kernel that asked
        # for less would keep the next one from starting beside it.
        share = int(attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
        if shared_limit == 0:
            self._driver.call("FuncSetAttribute", self.function, share, 100)

    def bind(
        self, stream: int, blocks: int, threads: int, shared: int, pdl: bool, cluster: int
    ) -> Launch:
        """Return a launch to make any number of times.

        With `pdl` (programmatic dependent launch, from Hopper on) the kernel may start before
        the previous one ends, and must itself wait before it touches memory.
        """
        config = _launch_config(stream, blocks, threads, shared, pdl, cluster)
        function, launch_kernel = self.function, self._driver.library.cuLaunchKernelEx

        def launch(arguments: Any) -> None:
            call = config, function, arguments, None
            if launch_kernel(*call):  # nothing ran; the slower route binds a context, or raises
                self._driver.call_on(self._device_index, "LaunchKernelEx", *call)

        return launch


def arguments(first: ctypes.Structure, *others: bytes) -> Any:
    """Point to each parameter's value. A kernel reads only as many as it has."""
    array: Any = ctypes.c_char_p * (1 + len(others))
    pointers = array(ctypes.addressof(first), *others)
    pointers.owner = first
    return pointers


@functools.lru_cache(maxsize=4096)
def _launch_config(
    stream: int, blocks: int, threads: int, shared: int, pdl: bool, cluster: int
) -> Any:
    """Remembered, since filling one costs about as much as a launch."""
    config = _bindings().CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, threads, shared
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    attributes = _attributes(pdl, cluster)
    config.hStream, config.attrs, config.numAttrs = stream, attributes, len(attributes)
    pointer: Any = ctypes.c_void_p(config.getPtr())
    pointer.owner = config
    return pointer


class Node(NamedTuple):
    """In a graph that is being captured. A later graph may reuse the handle."""

    capture: int
    handle: int


def capture_end(stream: int) -> Node | None:
    """Return the node that ends a stream's graph so far, if there is just one."""
    status, capture, count = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_size_t()
    nodes = ctypes.POINTER(ctypes.c_uint64)()
    results = ctypes.byref(status), ctypes.byref(capture), None, *map(ctypes.byref, (nodes, count))
    # It fails where the next node's edges are not plain ones.
    failed = driver().library.cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream), *results)
    return None if failed or count.value != 1 else Node(capture.value, nodes[0])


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
    buffer = (ctypes.c_char * (2 * _TENSOR_MAP_BYTES))()
    data_type, *options = _tensor_map_options(box[0])
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % _TENSOR_MAP_BYTES
    driver().call_on(
        device_index,
        "TensorMapEncodeTiled",
        ctypes.c_void_p(aligned),
        data_type,
        len(sizes),
        ctypes.c_void_p(address),
        struct.pack(f"{len(sizes)}Q", *sizes),
        struct.pack(f"{len(strides)}Q", *strides),
        struct.pack(f"{len(box)}I", *box),
        struct.pack("3I", 1, 1, 1),
        *options,
    )
    return ctypes.string_at(aligned, _TENSOR_MAP_BYTES)


@functools.cache
def _tensor_map_options(line_bytes: int) -> tuple[int, ...]:
    cuda = _bindings()
    return (
        int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{line_bytes}B")),
        int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
