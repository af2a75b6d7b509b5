"""Run tests again under the newest Triton, which `make test` installs beside the oldest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

NEWEST = Path(sys.prefix, "triton-newest")
HERE = Path(__file__).parent


def run_on_newest(*arguments):
    assert (NEWEST / "triton").is_dir(), f"run `make test`, which installs Triton in {NEWEST}"
    paths = [str(NEWEST), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    script = (
        "import sys, pytest, triton;"
        f"assert triton.__file__.startswith({str(NEWEST)!r});"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    command = [
        sys.executable,
        "-c",
        script,
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *map(str, arguments),
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]


def test_gfx950_machine_code():
    run_on_newest(
        HERE / "test_machine_code.py", "-k", "not gfx942 and not other_gpus and not nvidia"
    )


def test_one_variant_of_each_method_in_the_emulator():
    names = [
        "w4a4-fp4-fused-16x64x512-last_arriver-one_row",
        "w4a4-fp4-staged-128x128x256-none-rows",
        "w4a16-float-fused-32x64x256-kernel-rows",
    ]
    test = f"{HERE}/test_variants.py::test_variant_matches_on_a_ragged_shape"
    run_on_newest(*(f"{test}[{name}]" for name in names))


@pytest.mark.slow
@pytest.mark.parametrize("file", ["test_variants.py", "test_machine_code.py", "test_pitfalls.py"])
def test_everything(file):
    run_on_newest(HERE / file)
