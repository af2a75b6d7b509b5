"""A sample of every kernel under an older clang. ROCm 7.0 and 7.1 come with clang 20."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from mxfp4_linear.kernels.hip import launch, offline
from tests.kernels.hip import test_experts, test_gemm, test_gfx942, test_operations

# Where scripts/environment.py puts it, unless the machine has one.
SEARCH_PATH = os.pathsep.join([os.environ["PATH"], str(Path(sys.prefix, "clang-20", "bin"))])
SAMPLE = [
    *test_gemm.VARIANTS[::-11],
    *test_operations.VARIANTS[::37],
    *test_gfx942.VARIANTS[1::53],
    *test_experts.SORTED[:4],
    *test_experts.UNSORTED[::21],
]


@pytest.fixture
def older_clang(tmp_path, monkeypatch):
    found = (shutil.which(f"clang-{version}", path=SEARCH_PATH) for version in (20, 21))
    clang = next(filter(None, found), None)
    assert clang, "this needs clang 20 or 21, with its lld; `make test-slow` installs one"
    monkeypatch.setattr(offline, "_CLANGS", (clang,))
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # The cache does not know them apart.


@pytest.mark.slow
@pytest.mark.parametrize("variant", SAMPLE, ids=str)
def test_a_variant_is_right_and_does_not_spill(older_clang, variant):
    variant.check()
