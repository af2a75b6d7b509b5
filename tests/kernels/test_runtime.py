"""The compile cache, and NVRTC, which needs no GPU."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels.runtime.cache import cached_binary
from mxfp4_linear.kernels.runtime.compiler import CompileError, Program
from mxfp4_linear.kernels.runtime.nvidia import nvrtc


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def program(value):
    source = '#include "value.h"\nextern "C" __global__ void fill(int* out) { *out = VALUE; }'
    headers = {"value.h": f"#define VALUE {value}"}
    return Program("fill", source, headers, ["--gpu-architecture=sm_80"])


def test_of_eight_that_start_together_one_builds():
    builds = []

    def build():
        builds.append(1)
        time.sleep(0.1)
        return b"code"

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: cached_binary("kernel", build), range(8))) == [b"code"] * 8
    assert len(builds) == 1


def test_a_damaged_file_is_built_again(cache):
    cached_binary("kernel", lambda: b"machine code")
    (stored,) = cache.rglob("*.bin")
    stored.write_bytes(stored.read_bytes()[:-1])
    assert cached_binary("kernel", lambda: b"rebuilt") == b"rebuilt"
    assert cached_binary("kernel", lambda: b"not needed") == b"rebuilt"


def test_a_cache_that_cannot_be_written_is_announced(cache):
    (cache / "mxfp4_linear").write_text("a file is in the way")
    with pytest.warns(FallbackWarning, match="XDG_CACHE_HOME"):
        assert cached_binary("kernel", lambda: b"code") == b"code"


def test_a_warm_cache_compiles_nothing_but_sees_a_changed_header(monkeypatch):
    first, second = nvrtc().cached(program(1)), nvrtc().cached(program(2))
    assert first.startswith(b"\x7fELF")
    assert first != second
    monkeypatch.setattr(nvrtc(), "compile", lambda _: pytest.fail("compiled again"))
    assert nvrtc().cached(program(1)) == first


def test_a_compile_error_carries_the_log():
    with pytest.raises(CompileError, match="no_such_name"):
        nvrtc().cached(program("no_such_name"))
