"""hiprtc and the HIP runtime."""

import ctypes
import functools
import struct
from typing import Any

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels.hardware import loaded_hip_runtime as _loaded_runtime
from mxfp4_linear.kernels.isa import disassembly, wait_states
from mxfp4_linear.kernels.runtime.compiler import CompileError, Compiler, open_library
from mxfp4_linear.kernels.runtime.driver import Driver

# Values from hip_runtime_api.h, under its names.
HIP_LAUNCH_PARAM_BUFFER_POINTER = 1
HIP_LAUNCH_PARAM_BUFFER_SIZE = 2
HIP_LAUNCH_PARAM_END = 3

_SIZE = struct.Struct("N")
_LaunchExtras: Any = ctypes.c_char_p * 5  # takes the markers as integers, and the rest as bytes


class HipDriver(Driver):
    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library, prefix="hip")
        library.hipGetErrorString.restype = ctypes.c_char_p

    def error_text(self, status: int) -> str:
        # HIP keeps an error until it is read, and PyTorch would blame its own next launch.
        self.library.hipGetLastError()
        return str(self.library.hipGetErrorString(status).decode())

    @property
    def version(self) -> int:
        number = ctypes.c_int()
        self.call("RuntimeGetVersion", ctypes.byref(number))
        return number.value


class _Hiprtc(Compiler):
    @property
    def version(self) -> tuple[int, int]:
        """hiprtc's own number stays the same from release to release, so the cache needs HIP's."""
        return divmod(runtime().version, 10_000_000)


@functools.cache
def runtime() -> HipDriver:
    """Raises `OSError` if PyTorch is not a ROCm build."""
    return HipDriver(open_library([_loaded_runtime()]))


@functools.cache
def hiprtc() -> Compiler:
    """Open the hiprtc that came with that runtime. Raises `OSError` if there is none."""
    beside_runtime = sorted(_loaded_runtime().parent.glob("libhiprtc.so*"))
    return _Hiprtc(open_library([*beside_runtime, "libhiprtc.so"]), prefix="hiprtc", binary="Code")


def check_wait_states(binary: bytes, name: str) -> None:
    """Each shape and each compiler gives other code, and a hazard may well pass a self-test."""
    try:
        listing = disassembly.disassemble(binary, name)
    except MXFP4Error:  # There is no llvm-objdump for this card. `doctor` shows which one is found.
        return
    if violations := wait_states.scan(listing, disassembly.target_of(binary)):
        raise CompileError(f"hiprtc left a hazard in {name}: {violations[0].message}")


class Kernel:
    """A kernel loaded on one device, which must be current when it is built and launched."""

    def __init__(self, binary: bytes, name: str) -> None:
        check_wait_states(binary, name)
        self._driver = runtime()
        self._binary = binary  # HIP may read the image again, so it must outlive the module
        self._function = self._driver.load_function(binary, name)
        self._launch = self._driver.library.hipModuleLaunchKernel

    def launch(self, workgroups: int, threads: int, stream: int, arguments: bytes) -> None:
        """HIP copies the packed `arguments` before it returns, in a graph capture too."""
        extras = _LaunchExtras(
            *(HIP_LAUNCH_PARAM_BUFFER_POINTER, arguments),
            *(HIP_LAUNCH_PARAM_BUFFER_SIZE, _SIZE.pack(len(arguments))),
            HIP_LAUNCH_PARAM_END,
        )
        shape = (workgroups, 1, 1, threads, 1, 1)
        status = self._launch(self._function, *shape, 0, ctypes.c_void_p(stream), None, extras)
        self._driver.check("ModuleLaunchKernel", status)
