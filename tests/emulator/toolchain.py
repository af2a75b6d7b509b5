"""The LLVM tools that read and build gfx950 code objects."""

import shutil
import subprocess

LLVM_VERSION = 22
INSTALL_COMMAND = f"apt-get install clang-{LLVM_VERSION} lld-{LLVM_VERSION} llvm-{LLVM_VERSION}"


def find_tool(name: str) -> str:
    path = shutil.which(f"{name}-{LLVM_VERSION}")
    if path is None:
        raise RuntimeError(
            f"The gfx950 emulator needs {name}-{LLVM_VERSION}, which is not on PATH. "
            f"On Debian or Ubuntu, run `{INSTALL_COMMAND}`."
        )
    return path


def run_tool(name: str, *arguments: str, stdin: bytes = b"") -> bytes:
    result = subprocess.run([find_tool(name), *arguments], input=stdin, capture_output=True)
    if result.returncode:
        raise RuntimeError(f"{name} failed:\n{result.stderr.decode()}")
    return result.stdout


def compile_hip(source: str, *options: str) -> bytes:
    """Compile header-free HIP source to a gfx950 code object."""
    return run_tool(
        "clang",
        *("-x", "hip", "--offload-arch=gfx950", "--offload-device-only", "--no-gpu-bundle-output"),
        *("-nogpuinc", "-nogpulib", "-O3", *options, "-o", "-", "-"),
        stdin=source.encode(),
    )
