"""Build the kernels with the host's C++ compiler, and load them."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path

import torch

from mxfp4_linear.kernels.runtime.cache import cached_binary
from mxfp4_linear.kernels.runtime.compiler import CompileError, Program

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
# From the fastest. The last is whatever the compiler targets by default, such as NEON.
INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "-mavx512bf16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}
_OPTIONS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-fno-exceptions", "-fno-math-errno", "-Wno-psabi"),
    "-ffp-contract=off",  # a fused multiply-add would change the bits that get rounded
)


@functools.cache
def usable_instruction_sets() -> list[str]:
    """Those that torch uses on this CPU, so `ATEN_CPU_CAPABILITY` lowers ours too."""
    best = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    if best == "avx512" and "avx512_bf16" in cpu_information("flags").split():
        best = "avx512_bf16"
    names = list(INSTRUCTION_SETS)
    return names[names.index(best or "portable") :]


def cpu_information(field: str) -> str:
    """A line of /proc/cpuinfo, or nothing."""
    path = Path("/proc/cpuinfo")
    lines = (line.partition(":") for line in path.read_text().splitlines()) if path.exists() else ()
    return next((value.strip() for name, _, value in lines if name.strip() == field), "")


def program_for(instruction_set: str) -> Program:
    folder = resources.files(__package__) / "source"
    headers = {file.name: file.read_text() for file in folder.iterdir() if file.name.endswith(".h")}
    options = (*_OPTIONS, *INSTRUCTION_SETS[instruction_set])
    return Program("mxfp4_linear", (folder / "linear.cpp").read_text(), headers, options)


@functools.cache
def kernel(instruction_set: str) -> Callable[[bytes, bytes], bool]:
    """Raises `OSError` or `CompileError` if this machine cannot build or load it."""
    program = program_for(instruction_set)
    identity = f"cpu {platform.machine()} {platform.libc_ver()} {program.identity}"
    function = _load(cached_binary(identity, lambda: build(program)))[program.name]
    function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_char_p), ctypes.c_bool
    return function


def build(program: Program, compiler: Sequence[str] = ()) -> bytes:
    compiler = compiler or _host_compiler()
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {**program.headers, "main.cpp": program.source}.items():
            Path(folder, name).write_text(text)
        command = [*compiler, *program.options, "main.cpp", "-o", "main.so"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise CompileError(f"{compiler[0]} cannot build the kernels:\n{result.stderr}")
        return Path(folder, "main.so").read_bytes()


@functools.cache
def thread_pool() -> int:
    """The address of `GOMP_parallel` in torch's own OpenMP, or 0. A second pool would fight it."""
    for scope in (None, torch._C.__file__):  # in the linker's order, since one may be preloaded
        if function := getattr(ctypes.CDLL(scope), "GOMP_parallel", None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


def _host_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        return chosen
    if found := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None):
        return [found]
    raise OSError("there is no C++ compiler; install g++ or clang, or set CXX")


def _load(image: bytes) -> ctypes.CDLL:
    if hasattr(os, "memfd_create"):  # It works where no writable folder may hold programs.
        descriptor = os.memfd_create("mxfp4_linear")  # stays open, so that its path stays its own
        os.write(descriptor, image)
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        Path(file.name).write_bytes(image)
        return ctypes.CDLL(file.name)
