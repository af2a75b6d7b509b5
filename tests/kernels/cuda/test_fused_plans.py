"""The norm before a layer and the activation after it, in each kernel that offers them."""

from dataclasses import replace

import pytest
import torch

from mxfp4_linear.kernels import cuda
from mxfp4_linear.kernels.cuda import launch
from mxfp4_linear.kernels.cuda.decode import DecodePlan, WholeTokensPlan
from mxfp4_linear.kernels.cuda.gemm import GemmPlan
from mxfp4_linear.kernels.cuda.stream import StreamPlan
from mxfp4_linear.kernels.hardware import H100
from mxfp4_linear.kernels.problem import Fused, Problem
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, W4A4, W4A16
from mxfp4_linear.weights.packed import PackedWeight, ScaleSpread
from tests import oracle, oracle_fused
from tests.kernels.cuda.plans import DEVICE, FUSED, best_of_kind

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
EPSILON = 2.0**-5
NO_NORM = {"norm": False, "residual": False}


def problem_for(tokens, n=1000, k=1376, dtype=torch.bfloat16, spread=0, **changes):
    few_sms = replace(H100, compute_units=14)  # so that blocks take several tiles
    operation = FUSED._replace(**changes)
    return Problem(few_sms, operation, tokens, n, k, dtype, torch.float32, ScaleSpread(spread))


def check(problem, plan, tokens, spoil=lambda x: None):
    operation, (n, k) = problem.operation, (problem.n, problem.k)
    up, gate = (
        oracle_fused.random_projection(n, k, seed, torch.float32, operation.static_scale).to(DEVICE)
        for seed in (0, 1)
    )
    # A row of each that no operand type holds, so that the repair runs too.
    up.scales[n - 1, 0], gate.scales[17, 1] = 60, 60
    x, residual, norm_weight = (
        oracle.random_input(count, k, problem.dtype, seed, DEVICE)
        for seed, count in enumerate((tokens, tokens, 1))
    )
    spoil(x)
    fused = {
        "norm_weight": norm_weight[0] if operation.norm else None,
        "epsilon": EPSILON,
        "residual": residual if operation.residual else None,
        "new_residual": torch.empty_like(x) if operation.residual else None,
    }
    gate = gate if operation.gated else None
    packed_gate = (PackedWeight.from_plain(*gate[:2]), gate.bias) if gate else ()
    weight = PackedWeight.from_plain(up.packed, up.scales, up.input_scale)
    y = cuda.prepare(problem, plan, DEVICE)(x, weight, up.bias, Fused(*packed_gate, **fused))
    oracle_fused.assert_fused_matches(
        *(y, x, up, operation.scheme.name, operation.activation, gate),
        rotated=operation.rotate,
        sum_bits=oracle.sum_bits_of(plan, operation.scheme.name),
        product=oracle.product_of(plan, operation.scheme.name),
        **fused,
    )


CASES = {
    "one token": (problem_for(1), WholeTokensPlan, {"splits": 1}),
    "a cluster": (problem_for(4, scheme=W4A16), WholeTokensPlan, {"splits": 2}),
    "several passes": (problem_for(8, k=2848, rotate=True, residual=False), WholeTokensPlan, {}),
    "24 tokens": (problem_for(24, k=544, static_scale=True), WholeTokensPlan, {}),
    "gate alone": (problem_for(16, scheme=W4A4, **NO_NORM), DecodePlan, {}),
    "norm alone": (problem_for(64, scheme=W4A16, activation=None), GemmPlan, {}),
    "no gate": (
        problem_for(64, scheme=W4A16, activation=ACTIVATIONS["relu2_no_mul"]),
        GemmPlan,
        {},
    ),
    "a norm in several passes": (problem_for(16, 64, 16416, activation=None), StreamPlan, {}),
    "prefill": (problem_for(448), StreamPlan, {"tokens": 160, "stream_k": False}),
    "prefill w4a4": (
        problem_for(256, scheme=W4A4, dtype=torch.float16),
        StreamPlan,
        {"float8": True},
    ),
    "prefill, stream-K": (problem_for(448), StreamPlan, {"tokens": 160, "stream_k": True}),
    "stream, teams": (problem_for(16, n=200), StreamPlan, {"k_warps": 4, "splits": 2}),
    "stream, a cluster": (problem_for(64, 301, scheme=W4A16), StreamPlan, {"splits": 2}),
    "stream, odd N": (problem_for(64, n=1001), StreamPlan, {"stream_k": True, "row_warps": 16}),
    "stream, 2 tiles": (problem_for(128, scheme=W4A16), StreamPlan, {"tokens": 128, "tiles": 2}),
    "stream, 3 groups": (problem_for(192, scheme=W4A16), StreamPlan, {"row_warps": 12}),
    "stream, wide rows": (problem_for(48, spread=1), StreamPlan, {"float8": False}),
    "stream w4a4": (problem_for(48, scheme=W4A4, rotate=True), StreamPlan, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(case):
    problem, kind, fields = CASES[case]
    check(problem, best_of_kind(problem, kind, **fields), max(problem.tokens * 7 // 8, 1))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("planned", "tokens"), [(16, 9), (128, 131)])
def test_a_norm_takes_tokens_that_do_not_fill_its_last_cluster(scheme, planned, tokens):
    problem = replace(problem_for(planned, scheme=SCHEMES[scheme]), architecture=H100)
    check(problem, best_of_kind(problem, StreamPlan, k_warps=1, splits=1), tokens)


def test_a_wide_token_keeps_its_gate():
    def widen(x):
        x[100, 64:96] *= 2.0**-40

    problem = problem_for(256, scheme=W4A4, **NO_NORM)
    check(problem, best_of_kind(problem, StreamPlan, float8=True), 250, widen)


def test_each_chunk_has_its_own_residual(monkeypatch):
    monkeypatch.setattr(launch, "SCRATCH_BYTES", 1 << 18)
    problem = problem_for(448)
    check(problem, best_of_kind(problem, StreamPlan, stream_k=False), 447)
