"""The plans that the hip backend offers. These need no compiler."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mxfp4_linear.kernels import hip
from mxfp4_linear.kernels.dispatch.choose import accepted_plan, plan_of
from mxfp4_linear.kernels.dispatch.tuning import Choice
from mxfp4_linear.kernels.hardware import H100, MI300X, MI355X
from mxfp4_linear.kernels.hip import decode
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Problem, Routing, Unsupported
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, W4A4, W4A8, W4A16, Operation
from tests.kernels.hip.test_operations import VARIANTS

operations = st.builds(
    lambda scheme, rotate, static, activation, norms: Operation(
        scheme, rotate, static and scheme.scales_tokens, activation, norms > 0, norms > 1
    ),
    st.sampled_from(list(SCHEMES.values())),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, ACTIVATIONS["silu"], ACTIVATIONS["gelu_no_mul"]]),
    st.integers(0, 2),
)
problems = st.builds(
    Problem,
    architecture=st.just(MI355X),
    operation=operations,
    tokens=st.sampled_from(TOKEN_BUCKETS),
    n=st.integers(1, 60_000),
    k=st.integers(1, 1_000).map(lambda blocks: 32 * blocks),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)


def kind(problem, plan):
    operation = problem.operation
    prologue = "staged" if plan.staged else (operation.static_scale, operation.norm)
    return operation.scheme, prologue, operation.gated, plan.tile, plan.rows, plan.fold


TESTED = {kind(variant.problem, variant.plan) for variant in VARIANTS}


@settings(max_examples=50, derandomize=True, deadline=None)
@given(problems)
def test_every_candidate_is_a_tested_variant_that_covers_k_once(problem):
    for plan in decode.candidates(problem):
        assert kind(problem, plan) in TESTED
        assert accepted_plan(problem, Choice.of(plan)) == plan
        assert 1 <= plan.depth <= plan.rounds(problem.k)
        length = plan.waves * plan.rounds(problem.k) * plan.round_length
        assert (plan.splits - 1) * length < problem.k <= plan.splits * length


def test_tuning_tries_a_second_launch_and_write_through_where_the_rules_choose_neither():
    plans = hip.candidates(Problem(MI355X, Operation(W4A4), 64, 7168, 2048))
    assert type(plans[0]) is decode.DecodePlan
    assert len(plans) == 12 and plans[-1].kernel == "gemm"
    options = {(plan.staged, plan.write_through) for plan in plans if plan.kernel == "decode"}
    assert options == set(itertools.product((False, True), repeat=2))


def test_a_second_launch_is_chosen_only_to_measure_many_long_tokens():
    def is_staged(operation, tokens):
        return hip.plan(Problem(MI355X, operation, tokens, 4096, 14336)).staged

    for operation in (Operation(W4A16, rotate=True), Operation(W4A8, static_scale=True)):
        assert not any(is_staged(operation, tokens) for tokens in (1, 8, 32))
    assert [is_staged(Operation(W4A8), tokens) for tokens in (1, 32)] == [False, True]


@pytest.mark.parametrize(
    "change",
    [{"rows": 8}, {"rows": 128}, {"fold": 0}, {"waves": 0}, {"depth": 9}, {"staged": True}],
    ids=str,
)
def test_a_plan_that_a_gated_layer_cannot_run_is_not_accepted(change):
    problem = Problem(MI355X, Operation(W4A16, activation=ACTIVATIONS["silu"]), 16, 4096, 4096)
    plan = decode.DecodePlan(tile=16, rows=16, fold=1, waves=4, splits=1, depth=2)
    assert hip.accepts(problem, plan) and not hip.accepts(problem, replace(plan, **change))


def test_both_matrix_instructions_are_chosen_by_shape():
    assert hip.plan(Problem(MI355X, Operation(W4A4), 16, 4096, 4096)).tile == 16
    assert hip.plan(Problem(MI355X, Operation(W4A4), 32, 28672, 4096)).tile == 32


def test_only_a_long_k_with_a_narrow_n_is_split():
    shapes = [(16, 2112, 7168), (16, 2112, 512), (16, 28672, 7168)]
    assert [hip.plan(Problem(MI355X, Operation(W4A4), *shape)).splits > 1 for shape in shapes] == [
        True,
        False,
        False,
    ]


def test_decode_on_common_layers_keeps_most_of_the_card_busy():
    layers = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (8192, 8192), (5120, 2880)]
    for tokens, (n, k) in itertools.product((1, 4, 16, 32), layers):
        plan = hip.plan(problem := Problem(MI355X, Operation(W4A4), tokens, n, k))
        assert plan.splits * plan.tiles(problem) >= 160


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"architecture": H100}, "not sm_90"),
        (
            {"routing": Routing(8, 2), "tokens": 512, "architecture": MI300X},
            "not gfx942.*512 pairs",
        ),
        ({"routing": Routing(9000, 2), "tokens": 512}, "8192 experts"),
        ({"routing": Routing(8, 2), "n": 2**20}, "2 GiB of scratch"),
        ({"dtype": torch.float32}, "not torch.float32"),
        ({"k": 2**25}, "K up to"),
    ],
)
def test_what_it_cannot_compute_is_refused_with_the_reason(change, reason):
    with pytest.raises(Unsupported, match=reason):
        plan_of("hip", replace(Problem(MI355X, Operation(W4A4), 1, 64, 64), **change))


def test_a_plan_for_another_k_is_refused():
    problem = Problem(MI355X, Operation(W4A4), 16, 2112, 7168)
    with pytest.raises(ValueError, match="does not fit K = 512"):
        hip.steps(replace(problem, k=512), hip.plan(problem))
