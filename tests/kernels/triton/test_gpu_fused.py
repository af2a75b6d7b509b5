"""w4a8, fused calls and experts on a real GPU, under the plans that the rules choose for it."""

import pytest
import torch

from mxfp4_linear.kernels import triton as backend
from mxfp4_linear.kernels.hardware import architecture_of
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.operation import ACTIVATIONS, W4A4, W4A8, W4A16, Operation
from tests import oracle, oracle_fused
from tests.kernels.triton import fused, harness

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_memory")]

BF16, FP16 = torch.bfloat16, torch.float16
FUSED_CALLS = [
    (Operation(W4A8, True, True, ACTIVATIONS["gpt-oss"]), (7, 100, 2880), FP16),
    (Operation(W4A8, activation=ACTIVATIONS["gelu_tanh"]), (16, 100, 352), BF16),
    (Operation(W4A8, norm=True, residual=True), (300, 7000, 8288), BF16),
    (Operation(W4A4, True, False, fused.GATED[-1], norm=True), (70, 100, 8192), BF16),
    (Operation(W4A16, False, False, ACTIVATIONS["gelu"], True, True), (600, 4100, 352), FP16),
]


@pytest.fixture
def architecture():
    return architecture_of(torch.device("cuda", 0))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_value_and_tie_rounds_to_float8_like_the_reference(architecture, dtype):
    plan = backend.plan(Problem(architecture, Operation(W4A8), 256, 256, 256))
    harness.check_rounding_to_float8(architecture, harness.Variant("w4a8", plan), "cuda", dtype)


@pytest.mark.parametrize(("operation", "shape", "dtype"), FUSED_CALLS)
def test_fused_call(architecture, operation, shape, dtype):
    fused.check_fused(architecture, None, operation, shape, "cuda", dtype, dtype)


@pytest.mark.parametrize("number", [0, 3, 4, 6, 8, 9])
def test_experts_under_awkward_routing(architecture, number):
    variant = fused.grouped_variants(architecture)[number]
    fused.check_grouped_variant(architecture, variant, "cuda", number)


def test_a_graph_of_512_experts_follows_new_routing(architecture):
    block = fused.Block(Operation(W4A16, activation=ACTIVATIONS["silu"]), "cuda", 512, 64, 32)
    x, packed = oracle.random_input(300, 64, device="cuda"), block.packed()
    index, weights = (each.cuda() for each in oracle_fused.random_routing(300, 512, 8))
    launch, graph = block.launcher(architecture, None, x, index, weights), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = launch(x, packed, index, weights)
    for routing in (index.clone(), torch.full_like(index, 511), index - 256):
        index.copy_(routing)
        graph.replay()
        block.assert_matches(y, x, index, weights)
        assert torch.equal(y, launch(x, packed, index, weights))
