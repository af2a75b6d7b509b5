import getpass
import json
import multiprocessing
import os
import platform
import runpy
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from mxfp4_linear import MXFP4Error
from mxfp4_linear.bench import measure
from mxfp4_linear.bench.shapes import ExpertShape, Shape
from mxfp4_linear.cli import build_app
from mxfp4_linear.diagnostics import diagnosis, processes, survey, trials
from mxfp4_linear.kernels import hip, reference, triton
from mxfp4_linear.operation import SCHEMES, W4A4
from tests.emulator import emulate

READER = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "read_report.py"))

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def report(out, *arguments, device="cpu"):
    command = ["report", "--out", str(out), "--device", device, *arguments]
    result = CliRunner().invoke(build_app(), command, catch_exceptions=False)
    return result.exit_code, result.stdout, json.loads(out.read_text())


def verdicts_of(found, backend):
    return [row["verdict"] for row in found["checks"] if row["backend"] == backend]


def die(device):
    os._exit(1)


def answer(path, device):
    path.touch()


def hang(device):
    threading.Event().wait()


@pytest.fixture
def small_cases(monkeypatch):
    monkeypatch.setattr(diagnosis, "CASES", [(4, 32, 256, False, {})])


@pytest.fixture
def forked(monkeypatch, small_cases):
    """Forked workers see the emulator and whatever a test has planted."""
    monkeypatch.setattr(processes, "_CONTEXT", multiprocessing.get_context("fork"))


@pytest.fixture
def mi355x(monkeypatch, forked):
    monkeypatch.setattr(trials, "QUICK_SHAPES", [Shape(4, 32, 256)])
    monkeypatch.setattr(measure, "_ROUNDS", 1)
    monkeypatch.setattr(measure, "_REPLAYS_PER_ROUND", 1)
    with emulate():
        yield


def test_without_a_gpu_it_records_what_it_can(tmp_path, small_cases):
    status, text, found = report(tmp_path / "report.json")
    assert (status, found["timings"]) == (0, [])
    assert verdicts_of(found, "reference") == ["ok"] * len(SCHEMES)
    assert "needs a gfx950 card" in found["backends"]["hip"]
    assert "Next: run this on the GPU" in text
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]


def test_on_an_mi355x_it_names_a_wrong_kernel_and_a_crash_and_goes_on(
    tmp_path, mi355x, monkeypatch
):
    prepare_hip, prepare_triton = hip.prepare, triton.prepare

    def wrong(problem, plan, device):
        launch = prepare_hip(problem, plan, device)
        return lambda *operands: launch(*operands) * 1.05

    def crashing(problem, plan, device):
        if problem.operation.scheme is W4A4:
            os.write(2, f"Memory access fault in {Path.home()}/secret/kernel.hsaco\n".encode())
            signal.raise_signal(signal.SIGKILL)
        return prepare_triton(problem, plan, device)

    monkeypatch.setattr(hip, "prepare", wrong)
    monkeypatch.setattr(triton, "prepare", crashing)
    status, text, found = report(tmp_path / "report.json", "--quick", "--minutes", "20")
    assert status == 1 and "attach it to a bug report" in text
    assert "FAILED: hip at w4a4 4x32x256 bfloat16 (decode tile=" in text
    assert "CRASHED: triton at w4a4 4x32x256" in text
    assert "Killed; Memory access fault in .../kernel.hsaco" in text
    assert verdicts_of(found, "triton") == ["CRASHED", "ok", "ok"]
    timed = {row.get("backend") or row["peer"] for row in found["timings"] if row["microseconds"]}
    assert timed == {"bf16", "plain read", "triton"}
    assert not any(row["verdict"] == "not run" for row in found["timings"])


@pytest.mark.slow
def test_on_an_mi355x_it_times_the_rules_plan_and_others(tmp_path, mi355x, monkeypatch):
    monkeypatch.setattr(trials, "SHAPES", [Shape(4, 64, 512), ExpertShape(2, 4, 2, 64, 64)])
    monkeypatch.setattr(trials, "_CANDIDATES", 2)
    status, text, found = report(tmp_path / "report.json", "--minutes", "60")
    assert status == 0, text
    assert {row["verdict"] for row in found["timings"]} == {"ok"}
    assert sum(row.get("by_rules", False) for row in found["timings"]) == 2 * len(SCHEMES)
    assert "Speed-ups" in text and "experts" in text


def test_a_hang_is_recorded_and_the_rest_goes_on(tmp_path, forked, monkeypatch):
    prepare = reference.prepare

    def hanging(problem, plan, device):
        if problem.operation.scheme is W4A4:
            threading.Event().wait()
        return prepare(problem, plan, device)

    monkeypatch.setattr(reference, "prepare", hanging)
    monkeypatch.setattr(survey, "HANG_SECONDS", 5)
    status, text, found = report(tmp_path / "report.json")
    assert (status, verdicts_of(found, "reference")) == (1, ["HUNG", "ok", "ok"])
    assert "HUNG: reference at w4a4" in text
    assert multiprocessing.active_children() == []


def test_a_backend_that_keeps_crashing_gets_no_more_time(tmp_path, forked, monkeypatch):
    monkeypatch.setattr(reference, "prepare", lambda *_: os._exit(3))
    monkeypatch.setattr(survey, "_MAX_LOST_SECONDS", 0)
    _, text, found = report(tmp_path / "report.json")
    assert verdicts_of(found, "reference") == ["CRASHED", "not run", "not run"]
    assert "exit status 3" in text


def test_a_crew_goes_on_after_a_crash_and_leaves_no_process(tmp_path, forked):
    done = tmp_path / "done"
    with processes.Crew([die, partial(answer, done), hang], torch.device("cpu"), size=1):
        assert any(done.exists() or time.sleep(0.1) for _ in range(1200))
    assert multiprocessing.active_children() == []


def test_what_misses_the_deadline_is_not_called_right(tmp_path, forked):
    status, text, found = report(tmp_path / "report.json", "--minutes", "1e-9")
    assert (status, set(verdicts_of(found, "reference"))) == (0, {"not run"})
    assert "not every check has run" in text


def test_an_interrupted_run_keeps_what_it_found(tmp_path, forked, monkeypatch):
    answers = iter([diagnosis.Finding("ok")])

    def interrupted_at_the_second(*_):
        return next(answers, None) or signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(processes.Worker, "run", interrupted_at_the_second)
    status, _, found = report(tmp_path / "report.json")
    assert status != 0 and verdicts_of(found, "reference") == ["ok", "not run", "not run"]


def test_the_file_names_no_user_host_or_folder(tmp_path, forked, monkeypatch):
    def failing(*_):
        raise OSError("ada on node7.lab.example (node7) cannot open '/srv/My Home/x y/lib.so'")

    monkeypatch.setenv("HOME", "/srv/My Home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "private"))
    monkeypatch.setenv("MXFP4_LINEAR_TUNING", "/srv/My Home/ada-plans.json")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "node7.lab.example")
    monkeypatch.setattr(reference, "prepare", failing)
    written = json.dumps(report(tmp_path / "report.json")[2])
    assert "USER on HOST (HOST)" in written
    for secret in ("ada", "node7", "example", "Home", "srv", "private", str(tmp_path)):
        assert secret not in written


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("notes.json", [], "is no earlier report"),
        (".", [], "is no earlier report"),
        ("absent/report.json", [], "cannot write"),
        ("report.json", ["--minutes", "0"], "above 0"),
        ("report.json", ["--minutes", "nan"], "above 0"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, out, options, message):
    (tmp_path / "notes.json").write_text("{}")
    with pytest.raises(MXFP4Error, match=message):
        report(tmp_path / out, *options)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.json": "{}"}


def test_the_reader_lists_where_the_rules_chose_badly(tmp_path, capsys):
    def timed(shape, microseconds, **fields):
        return {"shape": shape, "verdict": "ok", "microseconds": microseconds, **fields}

    ours = {"scheme": "w4a4", "backend": "hip"}
    timings = [
        timed("1x32x32", 6.0, **ours, plan="waves=4", by_rules=True),
        timed("1x32x32", 4.0, **ours, plan="waves=8", by_rules=False),
        timed("1x32x32", 3.0, peer="aiter"),
        timed("2x32x32", 5.0, **ours, plan="waves=4", by_rules=True),
        timed("2x32x32", 4.9, **ours, plan="waves=8", by_rules=False),
    ]
    found = {"format": survey.FORMAT, "version": 1, "checks": [], "timings": timings}
    (tmp_path / "r.json").write_text(json.dumps(found | {"environment": {"device": "\x1b[2J"}}))
    READER["main"](tmp_path / "r.json")
    text = capsys.readouterr().out
    assert "badly in 1 of 2 cases" in text and "1.50 times too slow: w4a4 1x32x32" in text
    assert "No plan is as fast as aiter at w4a4 1x32x32: the best reaches 0.75" in text
    assert "\x1b" not in text
    (tmp_path / "r.json").write_text(json.dumps(found))
    with pytest.raises(SystemExit, match=r"damaged .*environment"):
        READER["main"](tmp_path / "r.json")


@pytest.mark.gpu
def test_it_runs_to_its_end_on_the_gpu(tmp_path):
    status, text, found = report(tmp_path / "r.json", "--quick", "--minutes", "5", device="cuda")
    assert status == 0, text
    assert {row["verdict"] for row in found["timings"]} == {"ok"}
