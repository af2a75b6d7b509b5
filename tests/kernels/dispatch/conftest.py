import sys
import types

import pytest

from mxfp4_linear.kernels import aiter
from mxfp4_linear.kernels.dispatch import execute, tuning
from tests.emulator import emulate
from tests.kernels.dispatch import aiter_stand_in


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """Where tuning is kept during a test. Nothing is there at first."""
    monkeypatch.delenv(tuning.PATH_VARIABLE, raising=False)
    monkeypatch.delenv(execute.BACKEND_VARIABLE, raising=False)
    monkeypatch.setattr(tuning, "cache_directory", lambda: tmp_path)
    yield tmp_path / "tuning/gfx950-256.json"
    execute.forget_launchers()


@pytest.fixture
def mi355x():
    with emulate() as device:
        yield device


@pytest.fixture
def installed_aiter(monkeypatch):
    module = types.ModuleType("aiter")
    module.gemm_a4w4_asm = aiter_stand_in.gemm_a4w4_asm
    monkeypatch.setitem(sys.modules, "aiter", module)
    monkeypatch.setattr(aiter, "is_installed", lambda: True)
    return module
