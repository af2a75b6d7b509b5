"""The ctypes calls into HIP, against a library built from HIP's own headers."""

import shutil
from dataclasses import replace

import pytest
import torch

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels import hardware
from mxfp4_linear.kernels import hip as backend
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.hip import offline
from mxfp4_linear.kernels.runtime import hip, workspace
from mxfp4_linear.kernels.runtime.compiler import CompileError, Program
from mxfp4_linear.kernels.runtime.driver import DriverError
from tests import oracle
from tests.emulator import emulate
from tests.emulator.hip_stand_in import stand_in
from tests.kernels.hip.support import check

SOURCE = """#include "value.h"
extern "C" __attribute__((global)) void fill(long* out) {
  out[__builtin_amdgcn_workgroup_id_x() * 64 + __builtin_amdgcn_workitem_id_x()] = VALUE + EXTRA;
}"""
PROGRAM = Program(
    "fill", SOURCE, {"value.h": "#define VALUE 40"}, ["--offload-arch=gfx950", "-O3", "-DEXTRA=2"]
)


@pytest.fixture
def stand_in_hip(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with emulate():
        yield stand_in()


def test_source_headers_options_grid_and_arguments_all_arrive(stand_in_hip):
    out = torch.zeros(3 * 64 + 1, dtype=torch.int64)
    kernel = hip.Kernel(hip.hiprtc().cached(PROGRAM), "fill")
    kernel.launch(3, 64, 0, out.data_ptr().to_bytes(8, "little"))
    assert out.tolist() == [42] * 192 + [0]


def test_a_kernel_is_compiled_once_for_each_release_of_hip(stand_in_hip, monkeypatch):
    before = stand_in_hip.compilations
    assert hip.hiprtc().cached(PROGRAM) == hip.hiprtc().cached(PROGRAM)
    assert stand_in_hip.compilations == before + 1
    monkeypatch.setattr(hip.HipDriver, "version", 70125424)
    hip.hiprtc().cached(PROGRAM)
    assert stand_in_hip.compilations == before + 2


def test_a_compile_error_carries_the_log(stand_in_hip):
    with pytest.raises(CompileError, match="undeclared identifier 'VALUE'"):
        hip.hiprtc().cached(replace(PROGRAM, headers={"value.h": ""}))


def test_a_failed_call_raises_and_leaves_no_error_for_pytorch_to_find(stand_in_hip):
    with pytest.raises(DriverError, match="hipModuleLoadData failed: invalid image"):
        hip.Kernel(b"not a code object", "fill")
    with pytest.raises(DriverError, match="hipModuleGetFunction failed"):
        hip.Kernel(hip.hiprtc().cached(PROGRAM), "another")
    with pytest.raises(DriverError, match="hipModuleLaunchKernel failed: OutOfBounds"):
        hip.Kernel(hip.hiprtc().cached(PROGRAM), "fill").launch(1, 64, 0, bytes(8))
    assert stand_in_hip.library.hipGetLastError() == 0


def test_the_layer_launches_on_the_current_stream(monkeypatch):
    for stream in (0x7F1234567890, 0):
        monkeypatch.setattr(workspace, "current_stream", lambda device, stream=stream: stream)
        check(None, oracle.random_input(1, 32), *oracle.random_weight(1, 32))
        assert stand_in().latest_stream == stream


def test_it_opens_the_runtime_that_pytorch_loaded(tmp_path, monkeypatch):
    memory_map = tmp_path / "maps"
    monkeypatch.setattr(hardware, "_MEMORY_MAP", memory_map)
    line = "7f3a00000000-7f3a00021000 r-xp 00000000 08:01 1234    {}\n"
    memory_map.write_text(line.format("/usr/lib/libc.so.6"))
    assert "install a ROCm build of PyTorch" in backend.missing(MI355X)

    wanted = "/my envs/torch/lib/libamdhip64.so.7.1.25424"
    memory_map.write_text(line.format("/usr/lib/libc.so.6") + line.format(wanted))
    assert str(hardware.loaded_hip_runtime()) == wanted


def test_without_rocm_clang_compiles_and_without_clang_the_error_says_what_to_do(monkeypatch):
    assert offline.compile_program(PROGRAM).startswith(b"\x7fELF")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(MXFP4Error, match="apt-get install clang-22 lld-22"):
        offline.compile_program(PROGRAM)
