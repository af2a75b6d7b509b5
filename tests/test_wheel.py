"""The built wheel works on its own, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
FOUND_IF_INSTALLED = (
    "aiter",
    "cuda",
    "humming",
    "peft",
    "sglang",
    "triton",
    "triton_kernels",
    "vllm",
)
GENERATE = """
import sys, torch, mxfp4_linear
assert mxfp4_linear.__file__.startswith(sys.argv[1]), mxfp4_linear.__file__
model = mxfp4_linear.load_model("converted")
assert isinstance(model.model.layers[0].mlp.up_proj, mxfp4_linear.MXFP4Linear)
print(model.generate(torch.tensor([[1, 5]]), min_new_tokens=4, max_new_tokens=4).shape[1])
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_wheel_holds_every_file_and_converts_and_generates(tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    leftovers = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "mxfp4_linear", project / "mxfp4_linear", ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    files = [path for path in (project / "mxfp4_linear").rglob("*") if path.is_file()]

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
    (wheel,) = (project / "dist").iterdir()
    shipped = set(zipfile.ZipFile(wheel).namelist())
    assert {path.relative_to(project).as_posix() for path in files} <= shipped

    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    source = ROOT / "tests" / "data" / "checkpoints" / "source-bf16"
    run(site / "bin" / "mxfp4-linear", "convert", source, "converted", **outside)
    assert run(sys.executable, "-c", GENERATE, site, **outside).split()[-1] == "6"


def test_no_requirement_can_make_pip_replace_torch_or_triton():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    requirements = [Requirement(text) for each in lists for text in each]
    assert [str(each) for each in requirements if each.name.startswith(("torch", "triton"))] == [
        "torch"
    ]


def test_every_package_that_the_source_imports_is_declared_or_optional():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    extras = (optional[name] for name in optional if name not in ("test", "lint"))
    declared = {Requirement(text).name for text in chain(project["dependencies"], *extras)}
    source = "\n".join(path.read_text() for path in (ROOT / "mxfp4_linear").rglob("*.py"))
    imported = set(
        re.findall(r"^ *(?:from (?=\S+ import )|import (?=\S+(?: as \w+)?$))(\w+)", source, re.M)
    )
    imported -= {"mxfp4_linear", *sys.stdlib_module_names, *FOUND_IF_INSTALLED}
    assert {name.replace("_", "-").replace("yaml", "pyyaml") for name in imported} <= declared
