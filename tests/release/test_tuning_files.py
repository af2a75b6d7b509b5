"""The tuning files of both releases open whole, and still select the plans that they name."""

import json
import shutil
import warnings
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from mxfp4_linear.kernels.dispatch import execute, planning, tuning
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.operation import ACTIVATIONS, Operation

FILES = sorted((Path(__file__).parents[1] / "data" / "tuning").glob("*.json"))
# The (backend, kernel) pairs that have lost stored plans. Those warn, and the rules choose.
RETIRED = {("cuda", kernel) for kernel in ("gemm", "prefill", "prefill_stream_k", "stream")}


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def stored(request, tmp_path, monkeypatch):
    """The device and the entries of a file, of which a copy is in force."""
    monkeypatch.setenv(tuning.PATH_VARIABLE, str(shutil.copy(request.param, tmp_path)))
    monkeypatch.delenv(planning.BACKEND_VARIABLE, raising=False)
    monkeypatch.setattr(planning, "obstacle", lambda *_: None)  # as if each backend were installed
    execute.forget_launchers()
    content = json.loads(request.param.read_text())
    yield Architecture(**content["device"]), content["plans"]
    execute.forget_launchers()


def problem_of(architecture, entry):
    words = dict(word.partition("=")[::2] for word in entry.get("variant", "").split())
    routing = Routing(int(words["experts"]), int(words["top_k"])) if "experts" in words else None
    flags = {flag: flag in words for flag in ("static_scale", "norm", "residual", "weighs_input")}
    name = "silu" if "gated" in words else "relu2_no_mul" if "activation" in words else None
    operation = Operation.named(entry["scheme"], entry["rotate"])
    operation = operation._replace(activation=ACTIVATIONS.get(name), **flags)
    dtype, sizes = getattr(torch, entry["dtype"]), (entry["tokens"], entry["n"], entry["k"])
    bias_dtype = dtype if entry["bias"] else None
    return Problem(architecture, operation, *sizes, dtype, bias_dtype, routing=routing)


def test_dispatch_follows_every_entry(stored):
    architecture, entries = stored
    table = tuning.read(architecture)
    for entry in entries:
        problem = problem_of(architecture, entry)
        kernel = table[tuning.Key.of(problem)].kernel
        with warnings.catch_warnings(record=True, action="always") as caught:
            plan = execute.plan_for(problem)
        if caught:
            assert (entry["backend"], kernel) in RETIRED, entry
            assert "does not offer" in str(caught[0].message)
            assert plan == planning.plan_by_rules(problem)
        else:
            assert (plan.backend, plan.kernel) == (entry["backend"], kernel), entry
            kept = asdict(plan)
            assert entry["plan"].keys() - kept.keys() <= {"float8", "spans", "decodes_ahead"}
            assert all(kept.get(name, value) == value for name, value in entry["plan"].items())
            assert kept.get("float8", False) == entry["plan"].get("float8", False)


def test_rewriting_a_file_keeps_every_entry(stored):
    architecture, entries = stored
    before = tuning.read(architecture)
    tuning.update(architecture, {})
    assert json.loads(tuning.path_for(architecture).read_text())["version"] == tuning.VERSION
    assert tuning.read(architecture) == before and len(before) == len(entries)
