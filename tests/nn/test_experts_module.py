"""`MXFP4Experts` has the manners of `MXFP4Linear`."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch._dynamo
from safetensors.torch import load, save
from torch import func, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.utils.flop_counter import FlopCounterMode

from mxfp4_linear import MXFP4Error, MXFP4Experts, warm_up
from mxfp4_linear.kernels.dispatch import execute, planning
from mxfp4_linear.operation import ACTIVATIONS
from mxfp4_linear.weights.packed import ScaleSpread
from tests import oracle, oracle_fused
from tests.nn.experts_case import Case
from tests.nn.test_module import addresses

CHECKPOINTS = Path(__file__).parents[1] / "data/checkpoints"


@pytest.fixture
def case():
    return Case("w4a8", static=True, rotate=True)


def like(case, **options):
    sizes = case.count, case.hidden, case.inner
    return MXFP4Experts(*sizes, True, dtype=case.dtype, scheme="w4a8", rotate=True, **options)


def test_it_holds_one_copy_of_the_weights():
    case = Case(hidden=256, inner=256, bias=False)
    case.module(*case.inputs(2))
    held = sum(tensor.untyped_storage().nbytes() for tensor in case.module.buffers())
    assert held == 3 * case.count * (256 * 256 * 4.25 / 8 + 2 * 256)
    assert not set(addresses(case.module)) & {tensor.data_ptr() for tensor in case.tensors[:4]}


def test_the_state_is_what_from_packed_takes():
    case = Case("w4a8", static=True)
    state = load(save(case.module.state_dict()))
    assert all(map(torch.equal, case.module.state_dict().values(), case.tensors))
    inputs = case.inputs(3)
    case.check(*inputs, MXFP4Experts.from_packed(**state, scheme="w4a8")(*inputs))
    assert len(get_model_state_dict(nn.Sequential(case.module))) == len(state)


def test_a_bias_that_is_left_out_is_zero():
    case = Case()
    case.up.bias.zero_(), case.gate.bias.zero_()
    inputs = case.inputs(3)
    case.check(
        *inputs, MXFP4Experts.from_packed(*case.tensors[:4], None, case.down.bias, "w4a16")(*inputs)
    )


def test_loading_keeps_the_storage_and_follows_the_weights(case):
    other, before = Case("w4a8", static=True, rotate=True, seed=1), addresses(case.module)
    case.module.load_state_dict(other.module.state_dict())
    other.check(*case.inputs(3), case.module(*case.inputs(3)))
    case.module.load_packed(*case.tensors[:4])
    state = list(case.module.state_dict().values())
    assert all(map(torch.equal, state, (*case.tensors[:4], *other.tensors[4:])))
    assert addresses(case.module) == before


def test_a_block_loads_from_a_checkpoint_with_its_scheme_and_activation():
    """The two checkpoints hold the same bytes, one by expert and with static scales."""
    blocks = [
        MXFP4Experts.from_safetensors(CHECKPOINTS / name, "model.layers.0.mlp.experts")
        for name in ("moe-gpt-oss", "moe-quark-gpt-oss")
    ]
    assert [block.scheme for block in blocks] == ["w4a16", "w4a8"]
    assert {str(block.operation.activation) for block in blocks} == {"gpt-oss"}
    assert "down_input_scale" in blocks[1].state_dict()
    assert all(map(torch.equal, *(block.dequantize() for block in blocks)))


@pytest.mark.parametrize("assign", [False, True])
def test_a_meta_block_gives_shapes_and_then_loads(case, assign):
    empty, inputs = like(case, device="meta"), case.inputs(3)
    assert empty(*(each.to("meta") for each in inputs)).shape == inputs[0].shape
    with pytest.raises(RuntimeError, match="assign=True"):
        empty.load_state_dict(case.module.state_dict())
    if not assign:
        empty.to_empty(device="cpu")
    empty.load_state_dict(case.module.state_dict(), assign=assign)
    assert torch.equal(empty(*inputs), case.module(*inputs))


def test_experts_load_one_by_one(case):
    module = like(case, static_scale=True)
    for name in ("gate", "up", "down"):
        for index in range(case.count):
            module.load_expert(index, name, *getattr(case, name).expert(index))
    assert torch.equal(module(*case.inputs(9)), case.module(*case.inputs(9)))
    packed, scales = case.up.expert(1)[:2]
    module.load_expert(1, "up", packed, scales.index_fill(1, torch.tensor(0), 200))
    assert module.packed_experts.spread == ScaleSpread.EXTREME
    module.load_expert(1, "up", packed, scales)
    assert module.packed_experts.spread == ScaleSpread.FITS_FLOAT8


@pytest.mark.parametrize(
    "transform",
    [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), nn.Module.float],
    ids=["deepcopy", "pickle", "float"],
)
def test_copies_and_casts_keep_the_function(case, transform):
    expected = case.module(*case.inputs(3))
    assert torch.equal(transform(case.module)(*case.inputs(3)), expected)


def test_half_casts_the_biases_alone(case):
    before = case.module.state_dict()
    for key, tensor in case.module.half().state_dict().items():
        assert torch.equal(tensor, before[key].half() if "bias" in key else before[key])


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("down_scales", lambda t: t.index_fill(0, torch.tensor(3), 255), "expert 3: scale byte"),
        ("gate_up", lambda t: t[:, :96], r"gate_up: .* shape \[5, 192, 80\]"),
        ("gate_up_scales", lambda t: t.float(), "gate_up: scales have dtype"),
        ("down", lambda t: t[:4], r"down: .* shape \[5, 160, 48\]"),
        ("down_bias", lambda t: t / 0, "down: the bias holds non-finite"),
        ("down_input_scale", lambda t: -t, "down: .* not a positive"),
        ("down_input_scale", lambda t: None, "down_input_scale is missing"),
        ("input_rotation", lambda t: None, "saved with rotate=False"),
    ],
)
def test_a_refused_load_changes_nothing(case, key, spoil, message):
    expected = case.module(*case.inputs(3))
    state = Case("w4a8", static=True, rotate=True, seed=1).module.state_dict()
    if (spoiled := spoil(state.pop(key))) is not None:
        state[key] = spoiled
    with pytest.raises(RuntimeError, match=message):
        case.module.load_state_dict(state)
    assert torch.equal(case.module(*case.inputs(3)), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, i, w: m(x[:, :64], i, w), r"the input has shape \[3, 64\]"),
        (lambda m, x, i, w: m(x, w, i), "top_k_index is torch.float32"),
        (lambda m, x, i, w: m(x, i[:2], w[:2]), r"top_k_index .* of shape \[3, 2\]"),
        (lambda m, x, i, w: m(x, i, w[:, :1]), r"top_k_weights .* shape \[3, 1\]"),
        (lambda m, x, i, w: m(x, i.to("meta"), w), "top_k_index .* on meta"),
        (lambda m, x, i, w: m.load_expert(5, "up", x, x), "no such weight"),
        (lambda m, x, i, w: m.load_expert(0, "w1", x, x), "no such weight"),
    ],
)
def test_a_bad_call_names_the_block(case, call, message):
    with pytest.raises(MXFP4Error, match=rf"^mlp\.experts.*{message}"):
        call(case.module, *case.inputs(3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda t: MXFP4Experts.from_packed(*t, activation="swish"), "unknown activation"),
        (lambda t: MXFP4Experts.from_packed(*t, scheme="w8a8"), "unknown scheme"),
        (lambda t: MXFP4Experts.from_packed(*t, activation="relu2_no_mul"), r"\[5, 96, 80\]"),
        (lambda t: MXFP4Experts.from_packed(*(each[0] for each in t)), r"not \[E, H, I/2\]"),
        (lambda t: MXFP4Experts.from_packed(*t, down_input_scale=t[5][0, 0]), "or neither"),
        (lambda t: MXFP4Experts(0, 64, 64), "at least 1"),
        (lambda t: MXFP4Experts(4, 64, 48), "multiple of 32"),
    ],
)
def test_bad_weights_are_named(make, message):
    with pytest.raises(MXFP4Error, match=message):
        make(Case().tensors)


def in_float(case, index):
    """The block's function by plain autograd: every expert on every token."""

    def sums(stack, x):
        x = oracle.rotate(x) if case.rotate else x
        return (
            torch.einsum("tjk,tjnk->tjn", x, oracle.decode(*stack[:2]).float()[index])
            + (stack.bias[index])
        )

    def block(x, factors):
        x, factors = x[:, None].expand(-1, case.top_k, -1), factors[..., None]
        x, factors = (x * factors, 1) if case.weighs_input else (x, factors)
        gate = case.gate and sums(case.gate, x)
        y = sums(case.down, oracle_fused.activate(case.activation, gate, sums(case.up, x)))
        return (y * factors * (index >= 0)[..., None]).sum(1)

    return block


def backward(block, *inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    return torch.autograd.grad(block(*inputs).square().sum(), inputs)


def hessian_product(block, *inputs):
    return torch.autograd.functional.hvp(lambda *at: block(*at).sum(), inputs, inputs)


def tangent(block, *inputs):
    return func.jvp(block, inputs, inputs)


def jacobian(block, *inputs):
    return func.jacrev(lambda *at: block(*at).sum(1), (0, 1))(*inputs)


@pytest.mark.parametrize("derivative", [backward, hessian_product, tangent, jacobian])
@pytest.mark.parametrize(
    "options",
    [{}, {"weighs_input": True, "rotate": True, "activation": ACTIVATIONS["gelu_no_mul"]}],
    ids=["plain", "all options"],
)
def test_derivatives_are_those_of_the_float_block(derivative, options):
    case = Case(count=3, hidden=64, inner=32, dtype=torch.float32, **options)
    x, index, factors = case.inputs(4)
    index[1, 0] = -1
    blocks = (lambda x, factors: case.module(x, index, factors), in_float(case, index))
    results = (derivative(block, x, factors) for block in blocks)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_gradients_pass_through_each_scheme_as_through_layers(backend, scheme):
    case = Case(scheme, count=1, top_k=1, bias=False, device=backend.device)
    gate, up, down = (
        backend.layer(*stack.expert(0)[:2], scheme=scheme)
        for stack in (case.gate, case.up, case.down)
    )
    x, index, factors = case.inputs(6)
    leaves = x.requires_grad_(), factors.requires_grad_()
    inner = oracle_fused.activate(case.activation, gate(x).float(), up(x).float()).to(x.dtype)
    results = case.module(x, index, factors), (down(inner) * factors).to(x.dtype)
    ours, expected = (torch.autograd.grad(y, leaves, x.detach()) for y in results)
    for got, wanted in zip(ours, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0.01, atol=0.01 * wanted.abs().mean().item())


def test_with_no_expert_the_gradients_are_zero(case):
    x, index, factors = case.inputs(3)
    gradients = backward(lambda x, factors: case.module(x, index * 0 - 1, factors), x, factors)
    assert not any(each.any() for each in gradients)


def test_a_backward_pass_after_a_reload_is_refused(case):
    x, *routing = case.inputs(3)
    y = case.module(x.requires_grad_(), *routing)
    case.module.load_expert(0, "down", *case.down.expert(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("activation", ["silu", "relu2_no_mul"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_token_count_and_gives_gradients(activation):
    torch.compiler.reset()
    case = Case("w4a8", static=True, activation=ACTIVATIONS[activation])
    compiled = torch.compile(case.module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 33):
        x, index, factors = case.inputs(tokens)
        gradients = (
            backward(lambda x, w, block=block, index=index: block(x, index, w), x, factors)
            for block in (compiled, case.module)
        )
        assert all(map(torch.equal, *gradients))


def test_tracers_see_one_call(case):
    inputs = case.inputs(3)
    exported = torch.export.export(case.module, tuple(inputs))
    assert torch.equal(exported.module()(*inputs), case.module(*inputs))
    with FlopCounterMode(display=False) as counter:
        case.module(*inputs)
    assert counter.get_total_flops() == 2 * 3 * case.top_k * 3 * case.hidden * case.inner


def test_warm_up_prepares_every_call_once_top_k_is_known(case, monkeypatch):
    monkeypatch.setattr(execute, "_launchers", {})
    with pytest.warns(UserWarning, match=r"skips mlp\.experts.*top_k"):
        warm_up(case.module, 16)
    case.module(*case.inputs(1))
    warm_up(nn.Sequential(case.module), 16)
    monkeypatch.setattr(planning, "prepare", lambda *_: pytest.fail("prepared while serving"))
    x, index, factors = case.inputs(13)
    case.check(x, index, factors)
    case.check(x, index, factors.bfloat16())
