"""What this machine has: versions, the device, and the backends that can run."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from mxfp4_linear import __version__
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels.cpu import library
from mxfp4_linear.kernels.dispatch import autotune, execute, selftest, tuning
from mxfp4_linear.kernels.dispatch.choose import BACKENDS, backend_module
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.isa import disassembly
from mxfp4_linear.kernels.runtime.cache import cache_directory

_PACKAGES = ("transformers", "vllm", "sglang", "amd-aiter")


def environment(device: torch.device) -> Iterator[tuple[str, str]]:
    architecture = execute.architecture_of(device)
    yield "mxfp4-linear", __version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "torch", f"{torch.__version__} ({_torch_build()})"
    yield "Triton", _triton_version()
    for package in _PACKAGES:
        yield package, _installed_version(package)
    yield "device", _describe_device(device, architecture)
    if architecture.is_amd:
        yield "llvm-objdump", disassembly.objdump() or "not found, so no kernel is scanned"
    yield "kernel cache", str(cache_directory())
    yield "tuning", _describe_tuning(architecture)
    for variable in (execute.BACKEND_VARIABLE, tuning.PATH_VARIABLE, autotune.VARIABLE):
        yield variable, os.environ.get(variable) or "not set"


def backends(device: torch.device) -> Iterator[tuple[str, str | None]]:
    """Each backend, with what keeps it from running here."""
    for name in BACKENDS:
        try:
            lacking = backend_module(name).missing(execute.architecture_of(device))
        except Exception as error:  # A broken installation is what this report is for.
            lacking = f"looking for it failed ({selftest.summarize_error(error)})"
        yield name, lacking


def _torch_build() -> str:
    if torch.version.hip:
        return f"ROCm, HIP {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU only"


def _triton_version() -> str:
    """Its distribution has another name in ROCm's builds, and having two is a common fault."""
    names = dict.fromkeys(metadata.packages_distributions().get("triton", []))
    return ", ".join(f"{name} {metadata.version(name)}" for name in names) or "not installed"


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_device(device: torch.device, architecture: Architecture) -> str:
    if device.type != "cuda":
        name = library.cpu_information("model name") or platform.machine()
        remark = "" if torch.cuda.is_available() else " (torch sees no GPU)"
        return f"CPU{remark}: {name}, {library.usable_instruction_sets()[0]}"
    properties = torch.cuda.get_device_properties(device)
    units = f"{architecture.compute_units} compute units"
    units += f" on {architecture.xcds} XCDs" if architecture.is_amd else ""
    return (
        f"{device} of {torch.cuda.device_count()}: {properties.name}, {architecture.name}, "
        f"{units}, {properties.total_memory / 2**30:.0f} GiB"
    )


def _describe_tuning(architecture: Architecture) -> str:
    try:
        table = tuning.read(architecture)
    except MXFP4Error as error:
        return f"IGNORED: {error}"
    return f"{len(table)} plans in {tuning.path_for(architecture)}" if table else "none"
