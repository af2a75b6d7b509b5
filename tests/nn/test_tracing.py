"""Autograd, `torch.compile` and `torch.export`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from mxfp4_linear import MXFP4Linear
from tests import oracle
from tests.oracle import random_input, random_weight

BIAS = random_input(1, 64, seed=2)[0, :40]


@pytest.mark.parametrize("rotate", [False, True])
def test_the_gradient_is_that_of_the_dequantized_weight(backend, scheme, rotate):
    packed, scales = random_weight(40, 96)
    layer = backend.layer(packed, scales, BIAS, scheme, rotate)
    layer.bias.requires_grad_()
    x = random_input(6, 96, device=backend.device).view(2, 3, 96).requires_grad_()
    gradient = random_input(6, 64, seed=4)[:, :40].view(2, 3, 40)
    layer(x).backward(gradient.to(backend.device))
    expected = gradient.double() @ oracle.decode(packed, scales)
    expected = oracle.rotate(expected) if rotate else expected
    torch.testing.assert_close(x.grad.cpu(), expected.bfloat16())
    torch.testing.assert_close(layer.bias.grad.cpu(), gradient.double().sum((0, 1)).bfloat16())


def test_a_layer_loaded_in_inference_mode_still_passes_gradients():
    packed, scales = random_weight(40, 96)
    with torch.inference_mode():
        layer = MXFP4Linear.from_packed(packed, scales)
    x = random_input(1, 96, torch.float32).requires_grad_()
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad[0], oracle.decode(packed, scales).sum(0).float())


def test_opcheck(backend, scheme):
    layer = backend.layer(*random_weight(40, 96), BIAS, scheme)
    x = random_input(3, 96, device=backend.device).requires_grad_()
    arguments = (x, layer.bias, *layer.packed_weight[:6], scheme, False)
    results = torch.library.opcheck(torch.ops.mxfp4_linear.linear.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_token_count(backend, scheme):
    torch.compiler.reset()
    layer = backend.layer(*random_weight(40, 96), BIAS, scheme)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (2, 16, 17, 32, 33, 257, 1, 0):
        x = random_input(tokens, 96, device=backend.device)
        assert torch.equal(compiled(x), layer(x))
        assert counter.frame_count == 1 or tokens < 2  # torch itself specializes on 0 and 1


def test_export_keeps_the_op():
    layer, x = MXFP4Linear.from_packed(*random_weight(40, 96), BIAS), random_input(3, 96)
    exported = torch.export.export(layer, (x,))
    assert torch.ops.mxfp4_linear.linear.default in [node.target for node in exported.graph.nodes]
    assert torch.equal(exported.module()(x), layer(x))
