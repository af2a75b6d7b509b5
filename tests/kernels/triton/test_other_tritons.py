"""Run tests again under each later Triton, which `make test` installs beside the oldest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SAMPLE = {
    "test_machine_code.py::test_split_k_waits_for_its_stores_in_each_generations_words": [
        "gfx1250-s_wait_storecnt"
    ],
    "test_machine_code.py::test_the_largest_tiles_do_not_spill": ["w4a4", "w4a8", "w4a16"],
    "test_variants.py::test_variant_matches_on_a_ragged_shape": [
        "w4a4-fp4-fused-16x64x512-last_arriver-one_row",
        "w4a16-float-fused-32x64x256-kernel-rows",
    ],
    "test_experts.py::test_variant_matches_under_awkward_routing": ["gfx950-w4a8-32x64x256-sorted"],
}

pytestmark = pytest.mark.parametrize("version", ["3.7", "3.8", "newest"])


def run_on(version, *arguments):
    folder = Path(sys.prefix, f"triton-{version}")
    assert (folder / "triton").is_dir(), f"run `make test`, which installs Triton in {folder}"
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    script = (
        "import sys, pytest, triton;"
        f"assert triton.__file__.startswith({str(folder)!r});"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", ""]
    command = [sys.executable, "-c", script, *options, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]


def test_the_largest_tiles_compile_and_a_sample_runs(version):
    run_on(version, *(f"{HERE}/{test}[{name}]" for test in SAMPLE for name in SAMPLE[test]))


@pytest.mark.slow
@pytest.mark.parametrize("file", ["variants", "fused", "experts", "machine_code", "pitfalls"])
def test_everything(version, file):
    run_on(version, HERE / f"test_{file}.py")
