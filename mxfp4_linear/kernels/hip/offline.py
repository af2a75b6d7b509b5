"""Compile a kernel with no card, and with no ROCm if there is a recent clang."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels.runtime import hip
from mxfp4_linear.kernels.runtime.compiler import CompileError, Program

_CLANGS = ("amdclang", "clang-22", "clang-21", "clang-20", "clang")  # gfx950 came with LLVM 20
_DEVICE_ONLY = ("--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib")


def compile_program(program: Program) -> bytes:
    """Return a code object, from the hiprtc that would build it for serving if there is one."""
    try:
        compiler = hip.hiprtc()
    except OSError:
        return compile_with_clang(program)
    return compiler.cached(program)


def compile_with_clang(program: Program) -> bytes:
    clang = next(filter(None, map(shutil.which, _CLANGS)), None)
    if clang is None:
        raise MXFP4Error(
            "compiling HIP needs a ROCm build of PyTorch, or clang and lld 20 or newer; "
            "on Debian or Ubuntu, run `apt-get install clang-22 lld-22`"
        )
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {**program.headers, "main.hip": program.source}.items():
            Path(folder, name).write_text(text)
        command = [clang, "-x", "hip", *_DEVICE_ONLY, *program.options, "main.hip", "-o", "-"]
        result = subprocess.run(command, cwd=folder, capture_output=True)
    if result.returncode:
        raise CompileError(f"{clang} cannot compile {program.name}:\n{result.stderr.decode()}")
    return result.stdout
