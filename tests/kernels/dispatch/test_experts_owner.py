"""`tune` times our experts beside aiter's, and an engine follows what it stored."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mxfp4_linear.bench import contenders, engine_experts, measure
from mxfp4_linear.bench.contenders import AITER
from mxfp4_linear.bench.shapes import ExpertShape
from mxfp4_linear.bench.workloads import Plain
from mxfp4_linear.cli import tune
from mxfp4_linear.diagnostics import trials
from mxfp4_linear.integrations.serving.config import ServedConfig
from mxfp4_linear.integrations.serving.settings import LayerFormat
from mxfp4_linear.kernels import reference
from mxfp4_linear.kernels.dispatch import execute, planning, tuning
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.operation import ACTIVATIONS, W4A8, W4A16, Operation
from mxfp4_linear.weights.packed_experts import PackedExperts

CPU = torch.device("cpu")
GPT_OSS = Operation(W4A16, activation=ACTIVATIONS["gpt-oss"])
BLOCK = Problem(MI355X, GPT_OSS, 1, 32, 64, bias_dtype=torch.bfloat16, routing=Routing(2, 1))


@pytest.fixture
def aiter(installed_aiter, monkeypatch):
    """Its shuffles do nothing, so that its kernel can be the reference."""

    def fused_moe(hidden_states, w1, w1_scale, w2, w2_scale, topk_ids, topk_weight, **options):
        assert (options["activation"], options["gate_mode"]) == ("swiglu", "interleave")
        stacks = (
            Plain(codes.view(torch.uint8), scales.unflatten(0, (len(codes), -1)))
            for codes, scales in ((w1, w1_scale), (w2, w2_scale))
        )
        weights = PackedExperts.from_plain(*(tensor for stack in stacks for tensor in stack))
        y = reference.experts(BLOCK, hidden_states, weights, topk_ids, topk_weight)
        return y * installed_aiter.factor

    unchanged = {f"shuffle_{name}_a16w4": lambda data, *_: data for name in ("weight", "scale")}
    installed_aiter.ActivationType = SimpleNamespace(Swiglu="swiglu")
    installed_aiter.QuantType, installed_aiter.factor = SimpleNamespace(per_1x32=None), 1
    monkeypatch.setitem(sys.modules, "aiter.fused_moe", SimpleNamespace(fused_moe=fused_moe))
    monkeypatch.setitem(sys.modules, "aiter.ops.shuffle", SimpleNamespace(**unchanged))
    monkeypatch.setenv(execute.BACKEND_VARIABLE, "reference")
    monkeypatch.setattr(engine_experts, "TOKENS", (1, 8))
    return installed_aiter


def choose_owner(block):
    tune._choose_owner(block, CPU)
    execute.forget_launchers()
    return planning.ours_beat_the_engines(block)


@pytest.mark.parametrize(("aiters_times", "ours_win"), [((40, 9), True), ((10.1, 10.1), False)])
def test_the_owner_follows_the_geometric_mean(aiter, monkeypatch, capsys, aiters_times, ours_win):
    def timed(shape, contenders, device):
        result = measure.measure(shape, contenders, device)
        assert not result.failures
        result.microseconds.update({"ours": 10, AITER: aiters_times[shape.m > 1]})
        return result

    monkeypatch.setattr(engine_experts, "measure", timed)
    assert planning.ours_beat_the_engines(BLOCK) is None
    assert choose_owner(BLOCK) is ours_win
    assert f"10.00{aiters_times[1]:10.2f}" in capsys.readouterr().out
    assert planning.ours_beat_the_engines(replace(BLOCK, n=64)) is None


def test_nothing_is_stored_unless_both_were_timed(aiter, capsys):
    aiter.factor = 2
    assert choose_owner(BLOCK) is None and "aiter failed" in capsys.readouterr().err
    assert choose_owner(replace(BLOCK, operation=GPT_OSS._replace(scheme=W4A8))) is None
    assert "not timed beside aiter's" in capsys.readouterr().out


def test_a_report_times_every_block_of_experts_beside_aiters(aiter, mi355x, monkeypatch):
    monkeypatch.setattr(contenders, "architecture_of", lambda device: MI355X)
    rows = [
        trial.described()
        for trial in trials.trials_of(["triton", "reference"], CPU, quick=True)
        if isinstance(trial.shape, ExpertShape)
    ]
    ours = {row["shape"] for row in rows if row.get("by_rules")}
    assert ours and ours == {row["shape"] for row in rows if row.get("peer") == AITER}


@pytest.mark.parametrize(
    ("stored", "asked", "is_ours"),
    [
        (None, "", False),
        (tuning.ENGINE, "", False),
        (tuning.OURS, "", True),
        (tuning.OURS, "engine", False),
    ],
)
def test_an_engine_follows_the_file_unless_the_user_asks(
    mi355x, monkeypatch, stored, asked, is_ours
):
    monkeypatch.setenv("MXFP4_LINEAR_EXPERTS", asked)
    tuning.update(MI355X, {tuning.Key.of(replace(BLOCK, tokens=0)): stored})
    block = SimpleNamespace(
        width=BLOCK.n,
        hidden=BLOCK.k,
        local_experts=2,
        top_k=1,
        activation=GPT_OSS.activation,
        weighs_input=False,
        dtype=torch.bfloat16,
        has_bias=True,
        has_aiter=True,
        obstacle_for=lambda stated: None,
    )
    config = SimpleNamespace(
        experts_block=lambda *_: block,
        selects_aiter=lambda *_: True,
        aiter_experts=[(W4A16, False)],
        logger=mock.Mock(),
    )
    stated = LayerFormat(W4A16, "weight")
    assert (ServedConfig._why_experts_stay(config, None, "", stated, stated) is None) == is_ours
