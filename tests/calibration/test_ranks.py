import os
import re
import signal
from functools import partial

import pytest
import torch

from mxfp4_linear import MXFP4Error, load_model
from mxfp4_linear.calibration import fitting
from mxfp4_linear.calibration.ranks import Ranks
from tests.calibration.processes import run_ranks
from tests.calibration.test_architectures import IDS
from tests.calibration.test_resuming import contents
from tests.checkpoints.helpers import add_tokenizer, mxfp4_layers
from tests.checkpoints.models import tiny_model


@pytest.fixture
def command(tmp_path):
    tiny_model("qwen2_moe").save_pretrained(tmp_path / "in")
    add_tokenizer(tmp_path / "in")

    def arguments(name, *options):
        return "convert", tmp_path / "in", tmp_path / name, *options

    return arguments


def rtn_loss(output):
    return float(re.search(r"held back: \S+ calibrated, (\S+) ", output)[1])


@pytest.mark.parametrize("size", [1, 3, 8])
def test_every_thing_is_dealt_once_and_in_order(size):
    for count in range(12):
        shares = [Ranks(rank, size).dealt(range(count)) for rank in range(size)]
        assert [each for share in shares for each in share] == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize(
    ("size", "tokens", "device"),
    [(2, 1024, "cpu"), (3, 256, "cpu"), pytest.param(2, 2048, "cuda", marks=pytest.mark.gpu)],
    ids=["two", "one has no text", "two GPUs"],
)
def test_ranks_calibrate_as_one_process_does(size, tokens, device, command, cli, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip("needs two GPUs")
    options = ["--calibrate", "--calibration-tokens", tokens, "--smooth", "--bits", 5]
    options += ["--device", device]
    first, *others = run_ranks(size, *command("shared", *options))
    assert first.status == 0, first.output
    assert [(each.status, "Wrote" in each.output) for each in others] == [(0, False)] * (size - 1)
    alone = cli(*command("alone", *options))
    assert rtn_loss(first.output) == pytest.approx(rtn_loss(alone.out), rel=0.05)
    models = [load_model(tmp_path / name) for name in ("shared", "alone")]
    with torch.no_grad():
        exact = tiny_model("qwen2_moe")(IDS).logits
        errors = [(model(IDS).logits - exact).norm().item() for model in models]
    assert errors[0] == pytest.approx(errors[1], rel=0.05)
    ours, theirs = map(mxfp4_layers, models)
    assert ours.keys() == theirs.keys()
    # A code that differs by a last bit of a sum changes those that follow, so take the first.
    name = next(iter(ours))
    assert (ours[name].dequantize() == theirs[name].dequantize()).float().mean() > 0.9
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "in", "shared"]


def fail_in_the_second_block(is_killed):
    run, calls = fitting.BlockFit.run, []

    def fit(self):
        calls.append(self)
        if len(calls) == 2 and self.ranks.rank == 1:
            if is_killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise MXFP4Error("a planted fault")
        run(self)

    fitting.BlockFit.run = fit


def test_all_stop_with_the_message_of_one_that_fails_and_can_resume(command, ids_file, tmp_path):
    options = "--calibration", ids_file, "--device", "cpu"
    fail, kill = (partial(fail_in_the_second_block, each) for each in (False, True))
    endings = run_ranks(2, *command("out", *options), prepare=fail)
    for each in endings:
        assert (each.status, "a planted fault" in each.output) == (1, True), each.output
        assert "Traceback" not in each.output
    assert "waits in" in endings[0].output
    assert [each.status for each in run_ranks(2, *command("out", *options))] == [0, 0]

    first, _ = run_ranks(2, *command("other", *options), prepare=kill)
    assert (first.status, "another rank has stopped" in first.output) == (1, True)
    assert [each.status for each in run_ranks(2, *command("whole", *options))] == [0, 0]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_plain_conversion_is_left_to_the_first_rank(command):
    first, second = run_ranks(2, *command("out"))
    assert (first.status, "Wrote" in first.output, second.status, second.output) == (0, True, 0, "")
