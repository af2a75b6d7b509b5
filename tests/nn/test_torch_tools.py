"""Torch's tools do to the layer what they do to `nn.Linear`, or are refused by name."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from mxfp4_linear import MXFP4Error, MXFP4Linear
from tests import oracle
from tests.oracle import random_input, random_weight

X, V = (random_input(3, 64, torch.float32, seed) for seed in (1, 2))
WEIGHT, BIAS = random_weight(32, 64), V[0, :32].clone()


def layer_and_twin(rotate=False, scheme="w4a16"):
    twin, weight = nn.Linear(64, 32).requires_grad_(False), oracle.decode(*WEIGHT)
    twin.load_state_dict({"weight": oracle.rotate(weight) if rotate else weight, "bias": BIAS})
    return MXFP4Linear.from_packed(*WEIGHT, BIAS, scheme, rotate=rotate), twin


def loss_of(module):
    return lambda x: module(x).sin().sum()


def dual(module):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(X, V))).tangent


def tangent_of_the_bias(module):
    def with_bias(bias):
        return func.functional_call(module, {"bias": bias}, X)

    return func.jvp(with_bias, (BIAS,), (V[1, :32],))[1]


def checkpointed(module):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(checkpoint(loss_of(module), x, use_reentrant=False), x)[0]


def flops(module):
    with FlopCounterMode(display=False) as counter:
        module(X.clone().requires_grad_()).sum().backward()
    return counter.get_total_flops()


def distributed_checkpoint(module):
    model = nn.Sequential(module)
    set_model_state_dict(model, get_model_state_dict(model))
    return model(X)


def ensemble(module):
    state = func.stack_module_state([module, copy.deepcopy(module)])
    return func.vmap(lambda *state: func.functional_call(module, state, X))(*state)


USES = {
    "dual": dual,
    "jvp": lambda module: func.jvp(module, (X,), (V,)),
    "bias tangent": tangent_of_the_bias,
    "jacfwd": lambda module: func.jacfwd(module)(X[0]),
    "jacrev": lambda module: func.jacrev(module)(X[0]),
    "hessian": lambda module: func.hessian(loss_of(module))(X[0]),
    "gradient by sample": lambda module: func.vmap(func.grad(loss_of(module)))(X),
    "vmap": lambda module: func.vmap(module, in_dims=1)(torch.stack((X, V))),
    "ensemble": ensemble,
    "double backward": lambda module: torch.autograd.functional.hvp(loss_of(module), X, V),
    "checkpoint": checkpointed,
    "flops": flops,
    "fx": lambda module: torch.fx.symbolic_trace(nn.Sequential(module, nn.ReLU()))(X),
    "jit.trace": lambda module: torch.jit.trace(nn.Sequential(module), X)(V),
    "distributed checkpoint": distributed_checkpoint,
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_gives_what_a_float_layer_gives(use, rotate):
    torch.testing.assert_close(*map(use, layer_and_twin(rotate)), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["dual", "gradient by sample", "vmap"])
def test_transforms_inside_compiled_code(name):
    torch.compiler.reset()
    layer, twin = layer_and_twin()
    compiled = torch.compile(USES[name], backend="aot_eager", fullgraph=name == "vmap")
    torch.testing.assert_close(compiled(layer), USES[name](twin), rtol=1e-4, atol=1e-4)


def test_a_tangent_is_not_rounded(scheme):
    torch.testing.assert_close(*map(dual, layer_and_twin(scheme=scheme)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda layer: torch.jit.script(nn.Sequential(layer)), "torch.jit.script"),
        (torch.fx.symbolic_trace, "torch.fx traces it only inside"),
        (lambda layer: func.functional_call(layer, layer.state_dict(), X), "load_state_dict"),
        (lambda layer: setattr(layer, "weight", nn.Parameter(X)), "load_state_dict"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "holds no values"),
        (lambda layer: dual(torch.export.export(layer, (X,)).module()), "forward-mode"),
    ],
    ids=["script", "fx", "functional_call", "assignment", "prune", "exported tangent"],
)
def test_a_tool_that_cannot_work_is_refused_and_harms_nothing(use, message):
    layer, twin = layer_and_twin()
    with pytest.raises(MXFP4Error, match=message):
        use(layer)
    torch.testing.assert_close(layer(X), twin(X))


@pytest.mark.parametrize("made_in_inference_mode", [False, True])
def test_a_backward_pass_after_a_reload_is_refused(made_in_inference_mode):
    with torch.inference_mode(made_in_inference_mode):
        layer = MXFP4Linear.from_packed(*WEIGHT)
    y = layer(X.clone().requires_grad_())
    layer.load_packed(*random_weight(32, 64, seed=9))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_weights_with_no_version_counter_give_the_gradient_of_those_that_ran():
    with torch.inference_mode():
        layer = copy.deepcopy(MXFP4Linear.from_packed(*WEIGHT))
    x = X.clone().requires_grad_()
    y = layer(x)
    layer.load_packed(*random_weight(32, 64, seed=9))
    y.sum().backward()
    torch.testing.assert_close(x.grad[0], oracle.decode(*WEIGHT).sum(0).float())
