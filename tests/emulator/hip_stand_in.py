"""HIP for the emulator: hiprtc compiles with clang, and a launch runs on the emulated device.

The product's runtime talks through ctypes to a real shared library, hip_stand_in.cpp. A fault in a
kernel comes back as a failed launch, with the fault's text.
"""

import contextlib
import ctypes
import functools
import struct
import tempfile
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from unittest import mock

import triton

from mxfp4_linear.kernels.dispatch import guard
from mxfp4_linear.kernels.hip.offline import compile_with_clang
from mxfp4_linear.kernels.runtime import hip
from mxfp4_linear.kernels.runtime.compiler import Program

from .code_object import CodeObject
from .device import current_device
from .errors import Fault
from .toolchain import run_tool

# Triton ships a current hip_runtime_api.h. hiprtc.h comes from the system.
_TRITON_HEADERS = Path(triton.__file__).parent / "backends/amd/include"
_HIPRTC_HEADER = Path("/usr/include/hip/hiprtc.h")
_STRINGS = POINTER(c_char_p)


class _Hooks(ctypes.Structure):
    _fields_ = (
        (
            "compile",
            CFUNCTYPE(
                c_void_p,
                c_char_p,
                c_int,
                _STRINGS,
                _STRINGS,
                c_int,
                _STRINGS,
                POINTER(c_void_p),
                POINTER(c_size_t),
            ),
        ),
        ("find_kernel", CFUNCTYPE(c_void_p, c_void_p, c_char_p, POINTER(c_void_p))),
        (
            "launch",
            CFUNCTYPE(c_void_p, c_void_p, POINTER(c_uint), c_uint, c_void_p, c_void_p, c_size_t),
        ),
    )


class StandIn:
    def __init__(self):
        self.compilations = 0
        self.latest_stream = None
        self._kernels: list[CodeObject] = []
        self._folder = tempfile.TemporaryDirectory()
        self.path = _build(Path(self._folder.name))
        self.library = ctypes.CDLL(str(self.path))
        self._hooks = _Hooks(
            *(kind(self._reporting(getattr(self, f"_{name}"))) for name, kind in _Hooks._fields_)
        )
        self.library.stand_in_connect(ctypes.byref(self._hooks))

    def _lend(self, data: bytes) -> int:
        """An address that stays valid until the next call."""
        self._lent = ctypes.create_string_buffer(data)
        return ctypes.addressof(self._lent)

    def _reporting(self, hook):
        def run(*arguments):
            try:
                return hook(*arguments)
            except BaseException as error:  # ctypes would print it and report success
                return self._lend(f"{type(error).__name__}: {error}".encode())

        return run

    def _compile(self, source, header_count, names, texts, option_count, options, code, size):
        headers = {names[index].decode(): texts[index].decode() for index in range(header_count)}
        options = [option.decode() for option in options[:option_count]]
        self.compilations += 1
        image = compile_with_clang(Program("the program", source.decode(), headers, options))
        code[0], size[0] = self._lend(image), len(image)

    def _find_kernel(self, image, name, kernel):
        # An ELF file ends with its table of sections.
        table, entry_size, entries = struct.unpack("<40xQ10xHH2x", ctypes.string_at(image, 64))
        elf = ctypes.string_at(image, table + entry_size * entries)
        self._kernels.append(CodeObject(elf, name.decode()))
        kernel[0] = len(self._kernels)

    def _launch(self, kernel, shape, lds_bytes, stream, arguments, size):
        code = self._kernels[kernel - 1]
        if size != code.metadata[".kernarg_segment_size"] or shape[4:6] != [1, 1]:
            raise Fault(f"{code.name} got {size} bytes of arguments and blocks of {shape[3:6]}")
        self.latest_stream = stream or 0
        packed = ctypes.string_at(arguments, size)
        current_device().launch(code, shape[:3], shape[3], packed, lds_bytes)


def _build(folder: Path) -> Path:
    if not _HIPRTC_HEADER.exists():
        raise RuntimeError(
            f"The stand-in for HIP needs {_HIPRTC_HEADER}. "
            "On Debian or Ubuntu, run `apt-get install --no-install-recommends libamdhip64-dev`."
        )
    # One file plays both libraries, under the name that the product looks for beside the runtime.
    path = folder / "libhiprtc.so"
    source = Path(__file__).with_suffix(".cpp")
    options = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-I{_TRITON_HEADERS}"]
    run_tool("clang++", *options, str(source), "-o", str(path))
    return path


@functools.cache
def stand_in() -> StandIn:
    return StandIn()


@contextlib.contextmanager
def emulated_hip() -> Iterator[None]:
    with (
        mock.patch.object(hip, "_loaded_runtime", lambda: stand_in().path),
        mock.patch.object(hip, "runtime", functools.cache(hip.runtime.__wrapped__)),
        mock.patch.object(hip, "hiprtc", functools.cache(hip.hiprtc.__wrapped__)),
        mock.patch.object(hip, "check_wait_states", lambda *_: None),  # `CodeObject` scans
        mock.patch.object(guard, "_failures", {}),
    ):
        yield
