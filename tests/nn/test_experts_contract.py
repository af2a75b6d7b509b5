"""The contract of experts, on every backend that declares them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_linear import MXFP4Linear
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES
from tests.nn.experts_case import Case
from tests.nn.test_on_gpu import capture

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def with_trouble(x, index, factors, count):
    """A NaN, ids out of range, a token with no expert at all, and an expert chosen twice."""
    x[0, -1] = x[2, 0] = torch.nan
    index[1, 0], index[2], index[3, -1], index[4] = -1, count, torch.iinfo(index.dtype).max, 1
    factors[1, 0] = factors[2] = torch.nan  # an engine's padding may hold anything
    return x, index, factors


def test_a_small_block_with_all_that_can_go_wrong(any_backend, scheme):
    case = Case(scheme, activation=ACTIVATIONS["gpt-oss"], device=any_backend.device)
    y = case.check(*with_trouble(*case.inputs(6), case.count))
    assert not y[2].any()


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (1, {"bias": False, "hidden": 1056, "inner": 736, "top_k": 4}),
        (33, {"weighs_input": True, "top_k": 1, "dtype": torch.float16}),
        (70, {"rotate": True, "activation": ACTIVATIONS["relu2_no_mul"]}),
        (12, {"count": 512, "hidden": 32, "inner": 32, "top_k": 10, "bias": False}),
    ],
    ids=["one token", "weighed input", "rotated, no gate", "512 experts"],
)
def test_each_option_at_other_sizes(backend, scheme, tokens, options):
    case = Case(scheme, device=backend.device, **options)
    case.check(*case.inputs(tokens))


def test_many_tokens_under_uneven_routing(backend, scheme):
    case = Case(scheme, static=True, device=backend.device)
    x, index, factors = case.inputs(300)
    index, factors = index.int(), factors.bfloat16()
    for routing in (index, torch.full_like(index, 3), index.masked_fill(index > 0, -1)):
        case.check(x, routing, factors)
    inputs = with_trouble(x, index, factors, case.count)
    calls = [case.check(*inputs), *(case.module(*inputs) for _ in range(5))]
    assert all(torch.equal(y[1:], calls[0][1:]) for y in calls)


def test_no_tokens_and_no_choices(backend):
    case = Case(device=backend.device)
    assert case.module(*case.inputs(0)).shape == (0, case.hidden)
    x, index, factors = case.inputs(3)
    assert torch.equal(case.module(x, index[:, :0], factors[:, :0]), torch.zeros_like(x))


def test_any_leading_dimensions_and_strides(backend):
    case = Case(activation=ACTIVATIONS["gpt-oss"], device=backend.device)
    inputs = case.inputs(6)
    views = (each.T.contiguous().T.unflatten(0, (2, 3)) for each in inputs)
    assert torch.equal(case.module(*views), case.check(*inputs).unflatten(0, (2, 3)))


@given(st.data())
def test_random_blocks_on_the_reference(data):
    count = data.draw(st.integers(1, 6))
    case = Case(
        data.draw(st.sampled_from(list(SCHEMES))),
        count,
        *(32 * data.draw(st.integers(1, 9)) for _ in range(2)),
        data.draw(st.integers(1, count)),
        data.draw(st.sampled_from(list(ACTIVATIONS.values()))),
        *(data.draw(st.booleans()) for _ in range(4)),
        data.draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32])),
    )
    case.check(*case.inputs(data.draw(st.integers(1, 9))))


def test_each_projection_is_a_linear_layer(scheme):
    case = Case(scheme, top_k=1, dtype=torch.float32)
    x, index, factors = case.inputs(4)
    gate, up, down = (
        MXFP4Linear.from_packed(*stack.expert(3)[:3], scheme)
        for stack in (case.gate, case.up, case.down)
    )
    expected = factors * down(torch.nn.functional.silu(gate(x)) * up(x))
    torch.testing.assert_close(case.module(x, index.fill_(3), factors), expected)


@pytest.mark.parametrize("wrong", ["expert", "factor", "column"])
def test_the_oracle_catches_a_small_fault(scheme, wrong):
    case = Case(scheme)
    x, index, factors = case.inputs(9)
    other_index, other_factors = index.clone(), factors.clone()
    other_index[4, 1] ^= wrong == "expert"
    other_factors[4, 1] *= 1.05 if wrong == "factor" else 1
    y = case.module(x, other_index, other_factors)
    y[:, 7] = y[:, 7 + (wrong == "column")]
    with pytest.raises(AssertionError, match="outputs are wrong"):
        case.check(x, index, factors, y)


@pytest.mark.parametrize("tokens", [6, 300])
def test_a_graph_follows_new_routing_and_new_weights(gpu_backend, scheme, tokens):
    if gpu_backend.name == "reference":
        pytest.skip("the reference reads the routing on the host")
    case, other = (Case(scheme, device="cuda", seed=seed) for seed in (0, 1))
    inputs = case.inputs(tokens)
    graph, y = capture(lambda: case.module(*inputs))
    for seed in range(1, 20):
        torch._foreach_copy_(inputs, case.inputs(tokens, seed))
        graph.replay()
        assert torch.equal(y, case.module(*inputs))
    case.module.load_state_dict(other.module.state_dict())
    graph.replay()
    other.check(*inputs, y)
