"""The grouped plans that dispatch chooses for real models, forced onto a small block."""

import itertools
from dataclasses import replace

import pytest
import torch

from mxfp4_linear.kernels import cuda
from mxfp4_linear.kernels.cuda import launch
from mxfp4_linear.kernels.cuda.decode import whole_token_steps
from mxfp4_linear.kernels.cuda.experts import FewPairsPlan
from mxfp4_linear.kernels.cuda.stream import StreamPlan
from mxfp4_linear.kernels.hardware import H100
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, W4A8, Operation
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts
from tests import oracle, oracle_fused
from tests.kernels.cuda.plans import DEVICE, SILU, best_of_kind, name_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
MODELS = [(Routing(32, 4), 2880, 2880), (Routing(128, 8), 768, 2048)]
INNER, HIDDEN = 288, 800


def chosen_plans():
    chosen = {}
    for scheme, (routing, n, k), tokens in itertools.product(
        SCHEMES.values(), MODELS, (1, 2, 4, 16, 128, 512, 2048)
    ):
        problem = Problem(H100, Operation(scheme, activation=SILU), tokens, n, k, routing=routing)
        plan = cuda.plan(problem)
        chosen.setdefault(f"{scheme}-{name_of(plan)}", (problem.operation, plan))
    return chosen


def check(operation, plan, index, experts, dtype=torch.bfloat16):
    (tokens, top_k), index = index.shape, index.to(DEVICE)
    routing = Routing(experts, top_k, index.dtype, dtype)
    problem = Problem(H100, operation, tokens, INNER, HIDDEN, dtype, dtype, routing=routing)
    if isinstance(plan, FewPairsPlan):
        plan = replace(plan, chunk_steps=whole_token_steps(problem))
    else:
        plan = replace(plan, blocks=7)  # so that blocks take several tiles
    gate, up, down = stacks = [
        oracle_fused.random_stack(experts, n, k, seed, dtype, operation.static_scale).to(DEVICE)
        for seed, (n, k) in enumerate([(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)])
    ]
    for row, stack in enumerate(stacks):  # rows that no operand type holds, for the repair
        stack.scales[1, -1 - row, 0] = 60
    packed = [PackedWeight.from_plain_stack(*each[:2], each.input_scale) for each in stacks]
    block = PackedExperts(*packed, *(each.bias for each in stacks))
    if not operation.gated:
        gate, block = None, block._replace(gate=None, gate_bias=None)
    x = oracle.random_input(tokens, HIDDEN, dtype, device=DEVICE)
    weights = oracle_fused.random_routing(tokens, top_k, top_k)[1].to(DEVICE, dtype)

    run = cuda.prepare(problem, plan, DEVICE)
    y, name = run(x, block, index, weights), operation.scheme.name
    oracle_fused.assert_experts_match(
        *(y, x, gate, up, down, index, weights, name, operation.activation),
        *(operation.weighs_input, operation.rotate, oracle.sum_bits_of(plan, name)),
        oracle.product_of(plan, name),
    )
    assert torch.equal(run(x, block, index, weights), y)


def uneven_routing(tokens):
    """Expert 0 takes every token and expert 5 none. The others' shares fall by halves."""
    second = 1 + torch.arange(1, tokens + 1).log2().long().clamp(max=40) % 4
    index = torch.stack([torch.zeros_like(second), second, second.flip(0)], dim=1)
    index[tokens // 2, 2], index[tokens // 3, 1] = -1, 6 if tokens > 1 else 1
    return index


@pytest.mark.parametrize(
    ("operation", "plan"), [pytest.param(*case, id=name) for name, case in chosen_plans().items()]
)
def test_matches_the_reference(operation, plan):
    tokens = 2 * plan.tokens + 3 if isinstance(plan, StreamPlan) else 2 * plan.tokens - 1
    check(operation, plan, uneven_routing(tokens), experts=6)


def small_plan(operation, kind):
    tokens = 4 if kind is FewPairsPlan else 64
    return best_of_kind(
        Problem(H100, operation, tokens, INNER, HIDDEN, routing=Routing(6, 3)), kind
    )


@pytest.mark.parametrize("kind", [FewPairsPlan, StreamPlan])
@pytest.mark.parametrize(
    "operation",
    [
        Operation(W4A8, static_scale=True, activation=ACTIVATIONS["gpt-oss"]),
        Operation(SCHEMES["w4a16"], True, activation=ACTIVATIONS["gelu_no_mul"], weighs_input=True),
    ],
    ids=["static", "weighed"],
)
def test_each_pair_may_have_an_input_of_its_own(operation, kind):
    check(operation, small_plan(operation, kind), uneven_routing(15).int(), 6, torch.float16)


@pytest.mark.parametrize("kind", [FewPairsPlan, StreamPlan])
def test_a_call_with_no_expert_gives_zeros(kind):
    operation = Operation(W4A8, activation=SILU)
    check(operation, small_plan(operation, kind), torch.full((4, 3), -1), experts=6)


@pytest.mark.parametrize("top_k", [32, 33])
def test_a_token_may_have_more_experts_than_a_warp_has_lanes(top_k):
    operation, index = (
        Operation(W4A8, activation=SILU),
        oracle_fused.random_routing(9, 40, top_k)[0],
    )
    check(operation, small_plan(operation, StreamPlan), index, experts=40)


@pytest.mark.parametrize("kind", [FewPairsPlan, StreamPlan])
def test_an_index_is_not_cut_to_32_bits(kind):
    operation, index = Operation(W4A8, activation=SILU), uneven_routing(4)
    index[:, 0] += 1 << 32
    check(operation, small_plan(operation, kind), index, experts=6)


def test_many_experts_are_sorted_in_chunks(monkeypatch):
    monkeypatch.setattr(launch, "EXPERTS_SCRATCH_BYTES", 1 << 21)
    operation, index = Operation(W4A8, activation=SILU), oracle_fused.random_routing(700, 40, 3)[0]
    index[:, 2] += 560 * (index[:, 2] % 2)
    check(operation, replace(small_plan(operation, StreamPlan), stream_k=True), index, experts=600)
