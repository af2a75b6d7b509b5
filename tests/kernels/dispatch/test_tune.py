from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from mxfp4_linear import MXFP4Linear
from mxfp4_linear.bench import tuner
from mxfp4_linear.checkpoints import served_shapes
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
from mxfp4_linear.cli import build_app
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels import hip, reference, triton
from mxfp4_linear.kernels.dispatch import execute, tuning
from mxfp4_linear.kernels.dispatch.stopwatch import Stopwatch
from mxfp4_linear.kernels.hardware import CPU, MI355X
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.kernels.runtime import timing
from mxfp4_linear.operation import ACTIVATIONS, W4A4, Operation
from tests import oracle

CHECKPOINTS = Path(__file__).parents[2] / "data/checkpoints"
MODEL = CHECKPOINTS / "quark-mxfp4"
PROBLEM = Problem(MI355X, Operation(W4A4), 1, 64, 160)
BY_RULES, SECOND, THIRD = hip.candidates(PROBLEM)[:3]


def tune(*arguments):
    return CliRunner().invoke(build_app(), ["tune", *map(str, arguments)], catch_exceptions=False)


def shapes_of(model, fused=True, ranks=1):
    stored = QuantizedCheckpoint.require(Checkpoint.open(CHECKPOINTS / model))
    return served_shapes.served_shapes(stored, fused, ranks)


def test_shapes_are_fused_as_engines_fuse_them():
    assert {shape[1:3] for shape in shapes_of("quark-mxfp4", fused=False)} == {
        (64, 64),
        (32, 64),
        (160, 64),
        (64, 160),
    }
    assert {shape[1:3] for shape in shapes_of("quark-mxfp4")} == {
        (128, 64),
        (64, 64),
        (320, 64),
        (64, 160),
    }
    assert {shape.scheme for shape in shapes_of("ct-mxfp4a16")} == {"w4a16"}
    assert any(shape.has_bias for shape in shapes_of("quark-mxfp4-bias"))


def test_a_shard_that_would_split_a_block_is_refused():
    with pytest.raises(MXFP4Error, match=r"down_proj .* cannot be cut into 2"):
        shapes_of("quark-mxfp4", ranks=2)


@pytest.fixture
def clock(mi355x, monkeypatch):
    """The emulator has no time, so the test gives each plan its timings. The rest is real."""
    timings, real_prepare = {}, hip.prepare

    def prepare(problem, plan, device):
        launch = real_prepare(problem, plan, device)
        launch.plan = plan
        return launch

    def microseconds(calls):
        remaining = timings.get(getattr(calls[0].func, "plan", "triton"), [100])
        return remaining.pop(0) if len(remaining) > 1 else remaining[0]

    monkeypatch.setattr(hip, "_CANDIDATES", 3)
    monkeypatch.setattr(hip, "prepare", prepare)
    monkeypatch.setattr(timing, "copies_to_cover_cache", lambda *_: 2)
    monkeypatch.setattr(timing, "microseconds_per_call", microseconds)
    return timings


@pytest.mark.parametrize(
    ("second", "winner"),
    [([8], SECOND), ([9.9], BY_RULES), ([8, 10], BY_RULES)],
    ids=["faster", "within the noise", "faster only once"],
)
def test_a_plan_must_be_clearly_faster_twice(clock, second, winner):
    clock.update({BY_RULES: [10], SECOND: list(second)})
    outcome = tuner.Tuner(torch.device("cpu")).tune(PROBLEM)
    assert outcome.best == winner
    assert set(outcome.microseconds) == {BY_RULES, SECOND, THIRD, triton.plan(PROBLEM)}


def test_a_wrong_kernel_never_wins(clock, monkeypatch):
    right = hip.prepare
    monkeypatch.setattr(
        hip,
        "prepare",
        lambda problem, plan, device: (
            (lambda x, *_: x.new_zeros(1, 64)) if plan == SECOND else right(problem, plan, device)
        ),
    )
    clock.update({BY_RULES: [10], SECOND: [1], THIRD: [9]})
    outcome = tuner.Tuner(torch.device("cpu")).tune(PROBLEM)
    assert outcome.best == THIRD and "outputs are wrong" in outcome.failures[SECOND]


def test_the_command_saves_winners_that_a_layer_then_runs(clock, tuning_file, monkeypatch):
    only_down_proj = [shape for shape in shapes_of("quark-mxfp4") if shape.k == PROBLEM.k]
    monkeypatch.setattr(served_shapes, "served_shapes", lambda *_: only_down_proj)
    clock.update({BY_RULES: [10], THIRD: [7]})
    output = tune(MODEL, "--max-tokens", 1, "--device", "cpu").stdout
    assert "10.00      7.00  hip decode tile=" in output and "1 of 1 cases" in output
    assert str(tuning_file) in output

    execute.forget_launchers()
    x, weight = oracle.random_input(1, PROBLEM.k), oracle.random_weight(PROBLEM.n, PROBLEM.k)
    layer = MXFP4Linear.from_packed(*weight, scheme="w4a4")
    assert layer.plan(1) == THIRD
    oracle.assert_matches(layer(x), x, *weight)

    clock[THIRD] = [11]
    tune(MODEL, "--max-tokens", 1, "--device", "cpu")
    assert tuning.read(MI355X) == {tuning.Key.of(PROBLEM): tuning.RULES}


def test_every_kind_of_call_that_a_model_makes_is_tuned(mi355x, monkeypatch):
    def tune_one(self, problem):
        problems.append(problem)
        return tuner.Outcome(BY_RULES, SECOND, {BY_RULES: 2, SECOND: 1})

    monkeypatch.setattr(tuner.Tuner, "tune", tune_one)
    problems = []
    tune(CHECKPOINTS / "moe-quark-gpt-oss", "--max-tokens", 2, "--device", "cpu")
    blocks = [(p.tokens, p.n, p.k, p.variant, p.bias_dtype) for p in problems if p.routing]
    variant = "experts=4 top_k=2 gated static_scale"
    assert blocks == [(tokens, 96, 64, variant, torch.bfloat16) for tokens in (1, 2)]
    assert tuning.read(MI355X).keys() == set(map(tuning.Key.of, problems))

    problems = []
    tune(MODEL, "--max-tokens", 1, "--device", "cpu", "--scheme", "w4a8")
    assert {problem.operation.scheme.name for problem in problems} == {"w4a8"}
    fused = {(problem.n, problem.variant) for problem in problems if problem.variant}
    assert fused == {(128, "norm residual"), (160, "gated"), (160, "gated norm residual")}
    assert len(problems) == 7


def test_a_timing_of_few_tokens_walks_over_all_experts(monkeypatch):
    monkeypatch.setattr(timing, "copies_to_cover_cache", lambda *_: 2)
    operation = Operation(W4A4, activation=ACTIVATIONS["silu"])
    problem = Problem(CPU, operation, 1, 32, 32, routing=Routing(8, 1))
    calls = Stopwatch(problem, torch.device("cpu")).calls
    assert (
        len({(weights.up.codes.data_ptr(), index.item()) for _, weights, index, _ in calls}) == 16
    )
    assert all(call[0].shape == reference.experts(problem, *call).shape for call in calls[:2])


def test_it_refuses_a_cpu():
    with pytest.raises(MXFP4Error, match="nothing to tune on cpu"):
        tune(MODEL, "--device", "cpu")


def test_it_refuses_a_float_model_and_a_damaged_file_before_timing(mi355x, tuning_file):
    with pytest.raises(MXFP4Error, match="mxfp4-linear convert"):
        tune(CHECKPOINTS / "source-bf16", "--device", "cpu")
    tuning_file.parent.mkdir()
    tuning_file.write_text("{")
    with pytest.raises(MXFP4Error, match="damaged"):
        tune(MODEL, "--device", "cpu")
    assert mi355x.launches == []


@pytest.mark.gpu
def test_it_tunes_on_the_gpu():
    result = tune(MODEL, "--max-tokens", 1)
    assert "of 7 cases" in result.stdout and "left out" not in result.output, result.output
    architecture = execute.architecture_of(torch.device("cuda", 0))
    plain = {key: choice for key, choice in tuning.read(architecture).items() if not key.variant}
    for key, choice in plain.items():
        plan = execute.plan_for(
            Problem(architecture, Operation.named(key.scheme), key.tokens, key.n, key.k)
        )
        assert choice in (tuning.Choice.of(plan), tuning.RULES)
