"""The dispatch rules, which need neither Triton nor a GPU."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_linear.kernels import triton as backend
from mxfp4_linear.kernels.hardware import CPU, H100, MI300X, MI355X, Architecture
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Problem, Unsupported
from mxfp4_linear.kernels.triton import plans, steps
from mxfp4_linear.operation import SCHEMES, W4A4, W4A16, Operation
from tests.kernels.triton import harness

LLAMA_LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]


def assert_splits_cover_k_once(problem, plan):
    splits, padded_k = plans.splits_of(problem, plan), -(-problem.k // 256) * 256
    ranges = splits.ranges(padded_k)
    assert len(ranges) == plan.splits <= plans.MAX_SPLITS
    assert [part.start for part in ranges] == [0, *(part.stop for part in ranges[:-1])]
    assert ranges[-1].stop == padded_k
    assert all(part and len(part) % plan.block_k == 0 for part in ranges)
    assert (plan.reduction == "none") == (plan.splits == 1)


@pytest.mark.parametrize("architecture", [MI355X, MI300X, H100, harness.B200], ids=lambda a: a.name)
def test_every_plan_covers_k_exactly_once(architecture):
    for problem in harness.every_problem(architecture):
        assert_splits_cover_k_once(problem, backend.plan(problem))


@given(
    architecture=st.sampled_from([MI355X, MI300X, H100, harness.B200]),
    scheme=st.sampled_from(list(SCHEMES)),
    tokens=st.sampled_from(TOKEN_BUCKETS),
    n=st.integers(1, 300_000),
    blocks=st.integers(1, 4096),
)
def test_candidates_are_distinct_and_sound_for_any_shape(architecture, scheme, tokens, n, blocks):
    problem = Problem(architecture, Operation.named(scheme), tokens, n, 32 * blocks)
    candidates = backend.candidates(problem)
    assert candidates[0] == backend.plan(problem)
    assert len(set(candidates)) == len(candidates)
    for plan in candidates:
        assert_splits_cover_k_once(problem, plan)
    chosen = harness.Variant.of(problem, candidates[0])
    assert chosen in harness.dispatched_variants(architecture), "the tests miss this variant"


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("n", "k"), [*LLAMA_LAYERS, (2112, 7168), (7168, 2048)])
def test_real_layers_fill_three_quarters_of_the_card(scheme, n, k):
    for tokens in TOKEN_BUCKETS:
        problem = Problem(MI355X, Operation.named(scheme), tokens, n, k)
        assert plans.workgroups(problem, backend.plan(problem)) >= 192


def test_small_calls_are_one_launch_and_large_ones_quantize_first():
    decode = Problem(MI355X, Operation(W4A4), 16, 2112, 7168)
    assert (backend.plan(decode).splits, backend.plan(decode).reduction) == (7, "last_arriver")
    for problem, roles in [
        (decode, ["gemm"]),
        (replace(decode, operation=Operation(W4A4, True)), ["gemm"]),
        (replace(decode, tokens=4096), ["quantize", "gemm"]),
        (replace(decode, tokens=4096, operation=Operation(W4A16, True)), ["gemm"]),
        (replace(decode, tokens=64, n=256, k=32768), ["quantize", "gemm", "reduce"]),
    ]:
        assert list(steps.steps_of(problem, backend.plan(problem))) == roles


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("n", "k"), LLAMA_LAYERS)
def test_a_layer_needs_few_compilations_for_all_token_counts(scheme, n, k):
    problems = [Problem(MI355X, Operation.named(scheme), tokens, n, k) for tokens in TOKEN_BUCKETS]
    calls = [steps.steps_of(problem, backend.plan(problem)).values() for problem in problems]
    assert len({step.kernel for call in calls for step in call}) <= 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": torch.float32}, "bfloat16 or float16, not torch.float32"),
        ({"architecture": CPU}, "not cpu"),
        ({"architecture": Architecture("sm_75", 40)}, "from Ampere on, not sm_75"),
        ({"k": 2**23}, "N and K up to 4194304"),
    ],
)
def test_what_it_cannot_run_is_refused_with_the_reason(change, message):
    with pytest.raises(Unsupported, match=message):
        backend.plan(replace(Problem(MI355X, Operation(W4A4), 16, 64, 64), **change))


def test_planning_works_without_triton():
    script = """
import sys
sys.modules["triton"] = None
from mxfp4_linear.kernels import triton as backend
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.operation import W4A4, Operation
print(backend.plan(Problem(MI355X, Operation(W4A4), 16, 64, 64)).backend, backend.missing(MI355X))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert printed.startswith("triton Triton is not installed")
