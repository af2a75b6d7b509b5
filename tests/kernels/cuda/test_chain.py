"""Calls that follow one another in a graph overlap, and give the bits that they give apart."""

import pytest
import torch

from mxfp4_linear.kernels import cuda
from mxfp4_linear.kernels.cuda import chain
from mxfp4_linear.kernels.hardware import H100
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.operation import SCHEMES, Operation
from mxfp4_linear.weights.packed import PackedWeight
from tests import oracle
from tests.kernels.cuda.plans import DEVICE

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper", "adjacent_calls")]
SHAPES = (4096, 4096), (12320, 4096), (4096, 12320)


@pytest.fixture(scope="module")
def weights():
    return [PackedWeight.from_plain(*oracle.random_weight(*each, device=DEVICE)) for each in SHAPES]


def launcher(scheme, tokens, weight):
    problem = Problem(H100, Operation.named(scheme), tokens, weight.n, weight.k)
    return cuda.prepare(problem, cuda.plan(problem), DEVICE)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("tokens", [1, 16, 128])
def test_layers_in_a_graph_give_the_bits_of_single_calls(weights, scheme, tokens, monkeypatch):
    layers = [(launcher(scheme, tokens, weight), weight) for weight in weights]
    x, calls, capture = oracle.random_input(tokens, 4096, device=DEVICE), [], chain.capture
    monkeypatch.setattr(
        chain, "capture", lambda *step: (calls.append(step[2].owner), capture(*step))
    )

    def run(after_each):
        y = x
        for layer, weight in layers:
            y = layer(y, weight, None)
            after_each()
        return y

    run(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run(lambda: None)
    first, *others = calls
    assert not first.follows_our_call and all(call.follows_our_call for call in others)
    for _ in range(3):
        x.copy_(x.roll(1, 1))
        graph.replay()
        assert y.isfinite().all() and torch.equal(y, run(torch.cuda.synchronize))


def test_weights_that_a_graph_changes_between_two_calls_are_the_ones_used(weights):
    weight = weights[0]._replace(codes=weights[0].codes.clone())
    layer, x = launcher("w4a8", 16, weight), oracle.random_input(16, 4096, device=DEVICE)
    layer(x, weight, None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        before = layer(x, weight, None)
        weight.codes.view(torch.uint8).bitwise_xor_(0x88)  # every sign
        after = layer(x, weight, None)
    for _ in range(3):
        graph.replay()
        assert before.any() and torch.equal(after, -before)
