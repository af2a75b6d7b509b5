"""Whole models on the emulated card, through dispatch and the guard, under the default scheme."""

import pytest
import torch

from mxfp4_linear import quantize_model
from mxfp4_linear.kernels.dispatch import planning
from mxfp4_linear.kernels.hardware import MI300X, MI355X
from mxfp4_linear.kernels.problem import UNFUSED
from mxfp4_linear.operation import W4A8
from tests import oracle_fused
from tests.checkpoints.models import MOE, TEXT, build_model
from tests.emulator import emulate

DENSE, ROUTED = ("Qwen2ForCausalLM", TEXT), ("Qwen3MoeForCausalLM", TEXT | MOE)
DECODE = {"mxfp4_linear"}
PREFILL = {"mxfp4_stage", "mxfp4_tiled"}
LAYERS, STEPS = TEXT["num_hidden_layers"], 3


def plain(weight, bias):
    return weight and (*weight.to_plain(), bias, weight.input_scale)


def assert_dense_matches(operation, y, x, weight, bias, fused=UNFUSED):
    up, gate = plain(weight, bias), plain(fused.gate, fused.gate_bias)
    oracle_fused.assert_fused_matches(y, x, up, "w4a8", operation.activation, gate, *fused[2:])


def assert_experts_match(operation, y, x, weights, *routing):
    stacks = map(plain, weights[:3], weights[3:])
    oracle_fused.assert_experts_match(y, x, *stacks, *routing, "w4a8", operation.activation)


@pytest.fixture
def checked_calls(monkeypatch):
    """Hold every call of every layer to float64, and list their problems."""
    problems, prepare = [], planning.prepare

    def prepare_checked(problem, *arguments):
        launch = prepare(problem, *arguments)
        assert planning.plan_for(problem).backend == "hip" and problem.operation.scheme is W4A8

        def checked(*operands):
            y = launch(*operands)
            assert y.isfinite().all()
            check = assert_experts_match if problem.routing else assert_dense_matches
            check(problem.operation, y, *operands)
            problems.append(problem)
            return y

        return checked

    monkeypatch.setattr(planning, "prepare", prepare_checked)
    return problems


@pytest.mark.slow
@pytest.mark.filterwarnings("error::mxfp4_linear.errors.FallbackWarning")
@pytest.mark.parametrize(
    ("kind", "card", "prompt_tokens", "calls_a_layer", "kernels"),
    [
        (DENSE, MI355X, 40, 7, DECODE | PREFILL),
        (ROUTED, MI355X, 40, 5, DECODE | PREFILL | {"mxfp4_sort_pairs", "mxfp4_add_terms"}),
        (ROUTED, MI300X, 12, 5, DECODE | {"mxfp4_stage", "mxfp4_add_terms"}),
    ],
    ids=["dense", "moe", "moe-gfx942"],
)
def test_a_prefill_and_decode_steps(
    checked_calls, kind, card, prompt_tokens, calls_a_layer, kernels
):
    model = build_model(*kind).bfloat16()
    quantize_model(model)
    prompt = torch.randint(3, 128, (1, prompt_tokens), generator=torch.Generator().manual_seed(0))
    with emulate(card) as device:
        model.generate(prompt, min_new_tokens=STEPS, max_new_tokens=STEPS, do_sample=False)
    assert len(checked_calls) == calls_a_layer * LAYERS * STEPS
    assert sum(problem.tokens == 1 for problem in checked_calls) == calls_a_layer * LAYERS * (
        STEPS - 1
    )
    assert {launch.code.name for launch in device.launches} == kernels
