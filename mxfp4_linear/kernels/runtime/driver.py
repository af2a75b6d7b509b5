"""The module calls that CUDA's driver and HIP's runtime have in common."""

import ctypes
import functools
import threading
from abc import ABC, abstractmethod

import torch


class DriverError(RuntimeError):
    """A call into the GPU's driver failed."""


class Driver(ABC):
    """`prefix` is "cu" or "hip". Subclasses add the launch, where the two differ."""

    def __init__(self, library: ctypes.CDLL, prefix: str) -> None:
        self.library, self._prefix = library, prefix

    @abstractmethod
    def error_text(self, status: int) -> str: ...

    def load_function(self, binary: bytes, name: str) -> ctypes.c_void_p:
        """Load machine code on the current device for the life of the process, as graphs need."""
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("ModuleLoadData", ctypes.byref(module), binary)
        self.call("ModuleGetFunction", ctypes.byref(function), module, name.encode())
        return function

    def call(self, name: str, *arguments: object) -> None:
        self.check(name, getattr(self.library, self._prefix + name)(*arguments))

    def check(self, name: str, status: int) -> None:
        if status:
            raise DriverError(f"{self._prefix}{name} failed: {self.error_text(status)} ({status})")


def current_stream(device_index: int) -> int:
    """Return the handle of PyTorch's current stream, without building a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def capture_stream() -> torch.cuda.Stream:
    """One for all of a thread's graphs on the current device: cuBLAS keeps 32 MB for each."""
    return _capture_stream(torch.cuda.current_device(), threading.get_ident())


@functools.cache
def _capture_stream(device_index: int, _thread: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)
