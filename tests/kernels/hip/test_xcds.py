"""The XCD count, from a library built on HIP's own header."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from mxfp4_linear.kernels import hardware
from mxfp4_linear.kernels.hardware import MI355X, Architecture
from mxfp4_linear.kernels.hip.decode import DecodePlan
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.operation import W4A4, Operation
from tests.emulator.toolchain import run_tool

# Device n has n XCDs. Device 0 answers as HIP 6 does.
RUNTIME = b"""#include <hip/hip_runtime_api.h>
static hipError_t last;
hipError_t hipGetLastError() { hipError_t error = last; last = hipSuccess; return error; }
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  if (attribute != hipDeviceAttributeNumberOfXccs || !device) return last = hipErrorInvalidValue;
  *value = device;
  return hipSuccess;
}"""


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    path = tmp_path_factory.mktemp("rocm") / "libamdhip64.so.7"
    headers = Path(triton.__file__).parent / "backends/amd/include"
    options = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-I{headers}", "-x", "c", "-"]
    run_tool("clang", *options, "-o", str(path), stdin=RUNTIME)
    return path


@pytest.mark.parametrize(
    ("name", "units", "index", "xcds"),
    [
        ("gfx950", 256, 8, 8),
        ("gfx950", 256, 3, 3),  # the device's word counts, and not its size
        ("gfx950", 32, 0, 1),
        ("gfx942", 228, 0, 6),
        ("gfx1201", 64, 0, 1),
    ],
)
def test_the_device_is_asked_and_an_older_runtime_leaves_no_error(
    runtime, monkeypatch, name, units, index, xcds
):
    properties = SimpleNamespace(gcnArchName=f"{name}:xnack-", multi_processor_count=units)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(hardware, "loaded_hip_runtime", lambda: runtime)
    found = hardware.architecture_of.__wrapped__(torch.device("cuda", index))
    assert found == Architecture(name, units, xcds)
    assert ctypes.CDLL(str(runtime)).hipGetLastError() == 0


def test_the_grid_is_padded_to_the_xcds_that_there_are():
    plan = DecodePlan(tile=16, rows=16, fold=1, waves=4, splits=1, depth=1)
    parts = MI355X, Architecture("gfx950", 64, 2), Architecture("gfx950", 32, 1)
    widths = [plan.grid_width(Problem(part, Operation(W4A4), 32, 144, 512)) for part in parts]
    assert widths == [16, 10, 9]
