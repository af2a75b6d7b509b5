import json
import re

import pytest
import torch
from typer.testing import CliRunner

from mxfp4_linear.cli import build_app
from mxfp4_linear.diagnostics import diagnosis
from mxfp4_linear.kernels import reference, triton
from mxfp4_linear.kernels.hardware import CPU
from mxfp4_linear.operation import SCHEMES, Operation


def doctor(*arguments):
    result = CliRunner().invoke(build_app(), ["doctor", *arguments], catch_exceptions=False)
    return result.exit_code, result.stdout


@pytest.fixture
def small_cases(monkeypatch):
    cases = [
        (4, 32, 1024, False, {}),
        (3, 12, 96, True, {"dtype": torch.float32}),
    ]
    monkeypatch.setattr(diagnosis, "CASES", cases)


def test_on_a_cpu_it_says_why_each_gpu_backend_cannot_run(small_cases):
    status, text = doctor("--device", "cpu")
    assert status == 0
    assert torch.__version__ in text and re.search(r"Triton: +triton \d", text)
    assert "reference: usable\n  ok      w4a4 4x32x1024 bfloat16\n  ok " in text
    assert "hip: not usable: it needs a gfx950 card" in text
    assert "triton: not usable" in text
    assert re.search(r"cpu: usable\n  ok .* instruction_set=", text)


def test_on_an_mi355x_it_tests_every_backend(small_cases, mi355x, installed_aiter):
    status, text = doctor("--device", "cpu")
    assert status == 0
    for backend in ("triton", "hip", "aiter"):
        assert re.search(rf"{backend}: usable\n  ok .*\n  n/a .*float32", text)


def test_a_wrong_result_is_shown_and_sets_the_exit_status(small_cases, monkeypatch):
    monkeypatch.setattr(reference, "HEADROOM", 4.1)
    status, text = doctor("--device", "cpu")
    assert status == 1
    assert re.search(r"FAILED +w4a4 4x32x1024.*\n.*outputs are wrong.* should be", text)
    assert "FAILED: reference" in text


def test_json_holds_the_same_findings(small_cases, monkeypatch):
    status, text = doctor("--device", "cpu", "--json")
    found = json.loads(text)
    assert (status, found["failed"], found["backends"]["reference"]) == (0, [], None)
    assert torch.__version__ in found["environment"]["torch"]
    assert [row["verdict"] for row in found["checks"]] == ["ok"] * 4 * len(SCHEMES)
    monkeypatch.setattr(reference, "HEADROOM", 4.1)
    status, text = doctor("--device", "cpu", "--json")
    assert (status, json.loads(text)["failed"]) == (1, ["reference"])


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
def test_every_scheme_is_tested_plain_fused_and_as_experts(scheme):
    problems = [check.problem for check in diagnosis.checks_of("reference", CPU)]
    problems = [problem for problem in problems if problem.operation.scheme is scheme]
    features = set().union(*(problem.operation.features for problem in problems))
    assert features >= {"rotate", "activation", "norm", "residual"}
    assert ("static_scale" in features) == scheme.scales_tokens
    assert any(problem.routing for problem in problems)
    assert any(problem.operation == Operation(scheme) for problem in problems)


def test_a_backend_that_crashes_does_not_hide_the_others(small_cases, mi355x, installed_aiter):
    del installed_aiter.gemm_a4w4_asm
    status, text = doctor("--device", "cpu")
    assert status == 1 and "AttributeError" in text and "FAILED: aiter." in text


def test_it_survives_a_package_that_does_not_import(small_cases, monkeypatch):
    def broken(architecture):
        raise ImportError("libtriton.so: undefined symbol")

    monkeypatch.setattr(triton, "missing", broken)
    assert re.search("triton: not usable: .*undefined symbol", doctor("--device", "cpu")[1])


def test_it_reports_a_damaged_tuning_file(small_cases, tmp_path, monkeypatch):
    (tmp_path / "tuning.json").write_text("{")
    monkeypatch.setenv("MXFP4_LINEAR_TUNING", str(tmp_path / "tuning.json"))
    assert re.search(r"tuning: +IGNORED: .*damaged", doctor("--device", "cpu")[1])


@pytest.mark.slow
def test_its_real_cases_pass_on_the_emulated_card(mi355x, installed_aiter):
    status, text = doctor("--device", "cpu")
    assert status == 0, text


@pytest.mark.gpu
def test_it_passes_on_the_gpu():
    status, text = doctor()
    assert status == 0 and "triton: usable" in text, text
