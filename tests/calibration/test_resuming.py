import json
import random
import shutil
import signal
from functools import partial

import pytest
from filelock import FileLock

from mxfp4_linear.calibration import fitting
from mxfp4_linear.calibration.methods import fisher
from tests.calibration.processes import Command, count_steps
from tests.calibration.test_calibration import with_outliers
from tests.checkpoints.helpers import SOURCE, add_tokenizer, edited_copy
from tests.checkpoints.models import MODELS, build_model, tiny_model


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("kills", [5, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_at_random_moments_leave_the_bytes_of_an_undisturbed_run(kills, tmp_path):
    name, config, _ = MODELS["qwen2_moe"]
    model = build_model(name, config | {"num_hidden_layers": 4, "max_position_embeddings": 32})
    with_outliers(model).bfloat16().save_pretrained(tmp_path / "in")
    add_tokenizer(tmp_path / "in")
    options = ["--calibrate", "--calibration-tokens", 256, "--smooth", "--rotate", "--bits", 5]

    def convert(name, kill_at=None):
        arguments = "convert", tmp_path / "in", tmp_path / name, *options, "--device", "cpu"
        return Command(*arguments, prepare=partial(count_steps, kill_at)).wait()

    whole, chance, stages = convert("whole"), random.Random(0), set()
    assert "calibrated, smoothed" in whole.output
    killed = 0
    while killed < kills:  # early enough that it takes many runs to finish
        status = convert("out", chance.randrange(whole.steps // 3)).status
        assert status in (0, -signal.SIGKILL)
        killed += status != 0
        stages.add(len(list(tmp_path.glob("out.calibrating/*.safetensors"))))
        if (tmp_path / "out").exists():
            assert contents(tmp_path / "out") == contents(tmp_path / "whole")
            shutil.rmtree(tmp_path / "out")
    last = convert("out")
    assert (last.status, "Resuming from" in last.output) == (0, True)
    assert len(stages) > kills // 5
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out", "whole"]


@pytest.mark.gpu
def test_a_gpu_resumes_to_the_same_bytes(cli, tmp_path, monkeypatch):
    with_outliers(tiny_model("qwen2_moe")).bfloat16().save_pretrained(tmp_path / "in")
    source, run, fitted = add_tokenizer(tmp_path / "in"), fitting.BlockFit.run, []
    options = "--calibrate", "--calibration-tokens", 2048, "--smooth", "--bits", 5
    assert "calibrated" in cli("convert", source, tmp_path / "whole", *options).out
    monkeypatch.setattr(fitting.BlockFit, "run", stopping_at_the_second(run, fitted))
    assert cli("convert", source, tmp_path / "out", *options).status != 0
    assert "Resuming from" in cli("convert", source, tmp_path / "out", *options).err
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    found = json.loads(
        cli("eval", tmp_path / "out", "--against", source, "--tokens", 256, "--json").out
    )
    assert found["answers"] and found["worst_layers"]


def stopping_at_the_second(run, fitted):
    def fit(self):
        fitted.append(self)
        if len(fitted) == 2:
            raise KeyboardInterrupt
        run(self)

    return fit


@pytest.fixture
def stopped(cli, ids_file, tmp_path, monkeypatch):
    """The command of a run that stopped in its second block, and the blocks that were fitted."""
    source, run, fitted = edited_copy("source-bf16", tmp_path / "in"), fitting.BlockFit.run, []
    monkeypatch.setattr(fitting.BlockFit, "run", stopping_at_the_second(run, fitted))
    command = ["convert", source, tmp_path / "out", "--calibration", ids_file]
    outcome = cli(*command)
    assert outcome.status != 0
    assert f"waits in {tmp_path / 'out.calibrating'}" in outcome.err
    assert not (tmp_path / "out").exists()
    return command, fitted


def test_finished_work_is_not_done_again(stopped, cli, tmp_path, monkeypatch):
    command, fitted = stopped
    monkeypatch.setattr(fisher, "pass_back", None)
    assert cli(*command).status == 0
    assert len(fitted) == 3
    assert not (tmp_path / "out.calibrating").exists()


@pytest.mark.parametrize(
    ("options", "edited", "named"),
    [
        (["--seed", 1], None, "--seed"),
        (["--scheme", "w4a4"], None, "the layers' schemes"),
        (["--bits", 4.25], None, "--bits"),
        ([], "in/config.json", "the source"),
        ([], "ids.jsonl", "the text"),
    ],
)
def test_a_change_starts_afresh_and_says_so(options, edited, named, stopped, cli, tmp_path):
    command, fitted = stopped
    if edited:
        old = (tmp_path / edited).read_text()
        (tmp_path / edited).write_text(old + " " if "config" in edited else old.replace("7", "8"))
    outcome = cli(*command, *options)
    assert "Starting afresh" in outcome.err and named in outcome.err
    assert (outcome.status, len(fitted)) == (0, 4)


def test_work_that_is_in_use_or_damaged_is_refused(stopped, cli, tmp_path):
    folder = tmp_path / "out.calibrating"
    before = contents(folder)
    with FileLock(folder / "mxfp4-linear.lock"):
        assert "another run" in cli(*stopped[0], "--seed", 1).status
    assert contents(folder) == before
    next(folder.glob("fitted*")).write_bytes(b"torn")
    assert "is damaged" in cli(*stopped[0]).status


def test_a_users_folder_of_that_name_is_left_alone(cli, ids_file, tmp_path):
    (tmp_path / "out.calibrating").mkdir()
    (tmp_path / "out.calibrating" / "model.safetensors").write_text("theirs")
    assert (
        "move it away" in cli("convert", SOURCE, tmp_path / "out", "--calibration", ids_file).status
    )
    assert list(contents(tmp_path / "out.calibrating").values()) == [b"theirs"]
