import json
import os
import warnings
from dataclasses import asdict, replace

import pytest

from mxfp4_linear.errors import FallbackWarning, MXFP4Error
from mxfp4_linear.kernels import hip, triton
from mxfp4_linear.kernels.dispatch import execute, tuning
from mxfp4_linear.kernels.dispatch.choose import accepted_plan
from mxfp4_linear.kernels.dispatch.tuning import Choice, Key
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.operation import ACTIVATIONS, W4A4, W4A8, Operation
from mxfp4_linear.weights.packed import ScaleSpread

PROBLEM = Problem(MI355X, Operation(W4A4), 16, 4096, 4096)
BY_RULES, OTHER = hip.candidates(PROBLEM)[:2]

pytestmark = [
    pytest.mark.usefixtures("mi355x"),
    pytest.mark.filterwarnings("error::mxfp4_linear.errors.FallbackWarning"),
]


def store(plan, problem=PROBLEM):
    tuning.update(MI355X, {Key.of(problem): plan and Choice.of(plan)})
    execute.forget_launchers()


def test_dispatch_follows_the_file_for_that_problem_alone():
    assert execute.plan_for(PROBLEM) == BY_RULES
    store(OTHER)
    neighbour = replace(PROBLEM, operation=Operation(W4A4, rotate=True))
    assert execute.plan_for(PROBLEM) == OTHER
    assert execute.plan_for(neighbour) == hip.plan(neighbour)
    store(None)
    assert execute.plan_for(PROBLEM) == BY_RULES


def test_each_kind_of_operation_has_entries_of_its_own():
    gated = Operation(W4A8, activation=ACTIVATIONS["silu"])
    operations = [
        *(Operation(W4A8), Operation(W4A8, static_scale=True), Operation(W4A8, norm=True)),
        *(gated, gated._replace(norm=True), gated._replace(norm=True, residual=True)),
        Operation(W4A8, activation=ACTIVATIONS["relu2_no_mul"]),
    ]
    problems = [replace(PROBLEM, operation=operation) for operation in operations]
    problems += [
        replace(problems[3], routing=Routing(*sizes)) for sizes in [(8, 2), (8, 4), (9, 2)]
    ]
    table = {
        Key.of(each): Choice("hip", "decode", {"tile": index})
        for index, each in enumerate(problems)
    }
    tuning.update(MI355X, table)
    assert tuning.read(MI355X) == table and len(table) == len(problems)


def test_a_valid_plan_need_not_be_a_candidate():
    plan = replace(BY_RULES, depth=1)
    assert plan not in hip.candidates(PROBLEM)
    store(plan)
    assert execute.plan_for(PROBLEM) == plan


def test_a_field_that_an_entry_lacks_gets_its_default():
    fields = asdict(replace(OTHER, write_through=False))
    del fields["write_through"]
    plan = accepted_plan(PROBLEM, Choice("hip", "decode", fields))
    assert plan == replace(OTHER, write_through=False)


def test_a_second_model_adds_to_the_file():
    second = replace(PROBLEM, n=1024)
    store(OTHER)
    store(triton.plan(second), second)
    assert execute.plan_for(PROBLEM) == OTHER
    assert execute.plan_for(second).backend == "triton"


def test_forcing_a_backend_outranks_the_file(monkeypatch):
    store(OTHER)
    monkeypatch.setenv(execute.BACKEND_VARIABLE, "triton")
    assert execute.plan_for(PROBLEM).backend == "triton"
    monkeypatch.setenv(execute.BACKEND_VARIABLE, "hip")
    assert execute.plan_for(PROBLEM) == OTHER


@pytest.mark.parametrize(
    "choice",
    [
        Choice.of(replace(OTHER, rows=4096)),
        Choice("hip", "retired", asdict(OTHER)),
        Choice("hip", "decode", asdict(OTHER) | {"retired": 1}),
        Choice("hip", "decode", {}),
        Choice("cuda", "decode", {}),
        Choice("os", "linear", {}),
    ],
)
def test_a_plan_that_is_not_on_offer_is_never_used(choice):
    tuning.update(MI355X, {Key.of(PROBLEM): choice})
    with pytest.warns(FallbackWarning, match="does not offer.*tune` again"):
        assert execute.plan_for(PROBLEM) == BY_RULES
    assert execute.plan_for(replace(PROBLEM, spread=ScaleSpread.EXTREME)) == BY_RULES


def test_a_tuned_backend_that_is_gone_is_announced():
    tuning.update(MI355X, {Key.of(PROBLEM): Choice("aiter", "gemm", {"tokens": 32, "rows": 128})})
    with pytest.warns(FallbackWarning, match="tuned aiter plans: .* not installed"):
        assert execute.plan_for(PROBLEM) == BY_RULES


def with_fields(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-20], "damaged .not valid JSON.* delete it"),
        (lambda text: "", "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace('"n": 4096', '"n": "4096"'), "plan 1 has no valid 'n'"),
        (with_fields(plans=[3]), "plan 1 has no valid 'scheme'"),
        (lambda text: text.replace('"plan": {', '"plan": {"a": [], '), "no valid 'plan'"),
        (lambda text: text + " " * tuning.MAX_BYTES, "at most 16 MiB"),
        (with_fields(device={"name": "\x1b[2J", "compute_units": 1}), "names no device"),
        (with_fields(plans=None), "no list of plans"),
        (with_fields(device="gfx950"), "names no device"),
        (with_fields(version=3), "has version 3, and this release reads up to version 2"),
        (lambda text: '{"model_type": "llama"}', "did not write it"),
        (lambda text: "[]", "did not write it"),
        (
            with_fields(device={"name": "sm_90", "compute_units": 132}),
            "made on sm_90 with 132 compute units, and this is gfx950 with 256",
        ),
    ],
)
def test_a_damaged_or_foreign_file_is_named_ignored_and_kept(tuning_file, spoil, message):
    store(OTHER)
    tuning_file.write_text(spoiled := spoil(tuning_file.read_text()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert execute.plan_for(PROBLEM) == BY_RULES
        execute.plan_for(replace(PROBLEM, tokens=1))
    (warning,) = caught
    assert f"ignores the tuning file {tuning_file}" in str(warning.message)
    with pytest.raises(MXFP4Error, match=message):
        store(OTHER)
    assert tuning_file.read_text() == spoiled


def test_a_named_file_that_is_not_there_is_announced(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.PATH_VARIABLE, str(tmp_path / "typo.json"))
    with pytest.warns(FallbackWarning, match=r"typo\.json: it cannot be read"):
        assert execute.plan_for(PROBLEM) == BY_RULES


def test_a_pipe_is_not_waited_for(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setenv(tuning.PATH_VARIABLE, str(tmp_path / "pipe"))
    with pytest.raises(MXFP4Error, match="not a regular file"):
        tuning.read(MI355X)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(tuning_file, encoding):
    store(OTHER)
    tuning_file.write_text(tuning_file.read_text(), encoding, newline="\r\n")
    assert tuning.read(MI355X) == {Key.of(PROBLEM): Choice.of(OTHER)}


def test_a_path_that_cannot_be_written_says_what_to_set(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(tuning.PATH_VARIABLE, str(tmp_path / "file/tuning.json"))
    with pytest.raises(MXFP4Error, match=r"cannot write .* set MXFP4_LINEAR_TUNING"):
        store(OTHER)
