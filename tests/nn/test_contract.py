"""The numerical contract, on every backend."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mxfp4_linear import quantize
from mxfp4_linear.operation import SCHEMES
from tests import oracle
from tests.oracle import random_input, random_weight

pytestmark = pytest.mark.usefixtures("poisoned_memory")
HALF_DTYPES = [torch.bfloat16, torch.float16]
ROUNDING_SCHEMES = [name for name, each in SCHEMES.items() if each.rounds_inputs]
TOKEN_SCHEMES = [name for name, each in SCHEMES.items() if each.scales_tokens]


def identity_weight(size):
    return quantize(torch.eye(size))


def every_finite_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).nan_to_num(0, 0, 0)


@pytest.mark.parametrize("rotate", [False, True])
def test_a_small_layer_with_all_that_can_go_wrong(any_backend, scheme, rotate):
    x, bias = random_input(7, 352), random_input(1, 64, seed=5)[0, :40]
    x[1], x[2, 351], x[3, 32:64] = 0, torch.nan, 0
    x[4] *= 2.0**-40
    x[5] *= 2.0**40
    x = torch._neg_view(-x)  # the same values, whose memory has the other sign
    any_backend.check(x, *random_weight(40, 352), bias, scheme, rotate)


@pytest.mark.parametrize("tokens", [1, 33])
@pytest.mark.parametrize(("n", "k"), [(12, 32), (48, 96), (100, 704), (1, 1856), (131, 2880)])
def test_sizes_that_fill_no_tile(backend, scheme, tokens, n, k):
    backend.check(random_input(tokens, k), *random_weight(n, k), scheme=scheme)


@pytest.mark.parametrize("tokens", [0, 2, 7, 16, 31, 32, 65, 129, 300, 1100])
def test_any_token_count(backend, scheme, tokens):
    backend.check(random_input(tokens, 704), *random_weight(100, 704), scheme=scheme)


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize(
    ("dtype", "bias_dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float32),
    ],
)
def test_dtypes_with_a_bias(backend, scheme, tokens, dtype, bias_dtype):
    bias = random_input(1, 128, bias_dtype, seed=5)[0, :100]
    backend.check(random_input(tokens, 704, dtype), *random_weight(100, 704), bias, scheme)


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_rotated_input(backend, scheme, tokens, dtype):
    x = random_input(tokens, 704, dtype)
    backend.check(x, *random_weight(100, 704), scheme=scheme, rotate=True)


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda base: base[0, :704], id="vector"),
        pytest.param(lambda base: base[:6, :704].unflatten(0, (2, 1, 3)), id="leading-dimensions"),
        pytest.param(lambda base: base[:0, :704].reshape(2, 0, 704), id="empty-dimension"),
        pytest.param(lambda base: base[:7, ::2], id="column-stride"),
        pytest.param(lambda base: torch._neg_view(base.flatten()[:704]), id="negative-bit"),
        pytest.param(lambda base: base.T[:7, :704], id="transposed"),
        pytest.param(lambda base: base[:1, :704].expand(7, 704), id="expanded"),
        pytest.param(lambda base: base.flatten()[1 : 1 + 7 * 704].view(7, 704), id="misaligned"),
    ],
)
def test_any_view_of_the_input(backend, scheme, view):
    x = view(random_input(704, 1408, device=backend.device))
    before = x.clone()
    backend.check(x, *random_weight(100, 704), scheme=scheme)
    assert torch.equal(x, before)


@pytest.mark.parametrize("tokens", [7, 70])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_non_finite_tokens_spoil_only_themselves(backend, scheme, tokens, dtype):
    packed, scales = random_weight(100, 704)
    packed[3] = 0
    clean = random_input(tokens, 704, dtype)
    x = clean.clone()
    x[0, 703], x[2, 0], x[5, 100] = torch.nan, torch.inf, -torch.inf
    y = backend.check(x, packed, scales, scheme=scheme)
    others = [token for token in range(tokens) if token not in (0, 2, 5)]
    assert torch.equal(y[others], backend.check(clean, packed, scales, scheme=scheme)[others])


@pytest.mark.parametrize("tokens", [16, 80])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("layout", ["a scale for each row", "all scales in each row"])
def test_every_scale_with_every_code(backend, scheme, tokens, dtype, layout):
    every_code = torch.arange(0, 16, 2) + 16 * torch.arange(1, 16, 2)
    packed = every_code.repeat(255, 10).to(torch.uint8)
    stride = 0 if layout == "a scale for each row" else 51
    scales = ((torch.arange(255)[:, None] + stride * torch.arange(5)) % 255).to(torch.uint8)
    picks = torch.zeros(tokens, 160)
    token = torch.arange(tokens)
    picks[token, token // 16 * 32 + token % 16] = 1
    # A small input brings the largest weights into range, and a large one the subnormal weights.
    for size in (1.0, 2.0**-14, 2.0**14):
        x = (picks * size).to(dtype)
        y = backend.check(x, packed, scales, scheme=scheme)
        exact = (x.double() @ oracle.decode(packed, scales).T).to(dtype)
        assert torch.equal(y.cpu(), exact) or scheme in TOKEN_SCHEMES  # whose scale is inexact


@pytest.mark.parametrize("tokens", [16, 512])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("scheme", ROUNDING_SCHEMES)
def test_every_16_bit_value_rounds_as_the_reference_does(backend, scheme, tokens, dtype):
    weight, values = identity_weight(128), every_finite_value(dtype)
    layer = backend.layer(*weight, scheme=scheme)
    # In order, each value meets its neighbours. Transposed, it meets blocks a few binades larger.
    for arranged in (values, values.view(-1, 32, 16).transpose(1, 2).flatten()):
        x = arranged.view(-1, 128).to(backend.device)
        y = torch.cat([layer(part) for part in x.split(tokens)])
        oracle.assert_matches(y, x, *weight, scheme=scheme)
        assert scheme in TOKEN_SCHEMES or torch.equal(
            y, oracle.effective_input(x, scheme).to(dtype)
        )


@pytest.mark.parametrize("tokens", [16, 512])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("scheme", TOKEN_SCHEMES)
def test_every_16_bit_value_under_a_static_scale(backend, scheme, tokens, dtype):
    """The first scale makes ties exact. Most values saturate, or round to zero."""
    weight, x = identity_weight(128), every_finite_value(dtype).view(-1, 128).to(backend.device)
    for scale in torch.tensor([[2.0**-4], [0.0123], [2.0**-120]]):
        layer = backend.layer(*weight, scheme=scheme, input_scale=scale)
        y = torch.cat([layer(part) for part in x.split(tokens)])
        oracle.assert_matches(y, x, *weight, scheme=scheme, static_scale=scale)


@pytest.mark.parametrize("scheme", TOKEN_SCHEMES)
def test_a_static_scale_saturates_and_still_shows_an_inf(any_backend, scheme):
    x, scale = random_input(7, 352), torch.tensor([3 / 448])
    x[0, 5], x[2, 351] = torch.inf, torch.nan
    y = any_backend.check(x, *random_weight(40, 352), scheme=scheme, input_scale=scale)
    assert y.isfinite().all(1).tolist() == [False, True, False, True, True, True, True]


@pytest.mark.parametrize("scheme", TOKEN_SCHEMES)
def test_rotation_comes_before_a_static_scale(backend, scheme):
    scale = torch.tensor([3 / 448])
    backend.check(random_input(70, 704), *random_weight(100, 704), None, scheme, True, scale)


@pytest.mark.parametrize("tokens", [7, 70])
@pytest.mark.parametrize("scheme", TOKEN_SCHEMES)
def test_tokens_of_any_size_side_by_side(backend, scheme, tokens):
    """From zeros and subnormals, through the smallest scale of a token, to the largest value."""
    exponents = torch.tensor([-200, -133, -108, -100, 0, 100, 123]).repeat(tokens // 7)
    x = (random_input(tokens, 704).double() * oracle.powers_of_two(exponents)[:, None]).bfloat16()
    x[6, 9] = torch.finfo(torch.bfloat16).max
    y = backend.check(x, *random_weight(100, 704, scale_bytes=(112, 118)), scheme=scheme)
    assert y.isfinite().all() and not y[0].any() and y[2].any()


@pytest.mark.parametrize("tokens", [7, 70])
def test_float16_inputs_near_the_limit(backend, scheme, tokens):
    x = (random_input(tokens, 704, torch.float32) * 3e4).clamp(-65504, 65504).half()
    y = backend.check(x, *random_weight(100, 704, scale_bytes=(108, 112)), scheme=scheme)
    assert y.isfinite().all()


@pytest.mark.parametrize("tokens", [7, 70])
def test_an_outlier_that_meets_zero_weights_hides_nothing(backend, scheme, tokens):
    packed, scales = random_weight(100, 704)
    packed[:, :16] = 0
    x = random_input(tokens, 704)
    x[1, 3], x[4, 5], x[6, 7] = 1e30, 2.0**24, 3.3e38
    backend.check(x, packed, scales, scheme=scheme)


@pytest.mark.parametrize("tokens", [7, 70])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_blocks_of_zeros_under_any_scale(backend, scheme, tokens, dtype):
    packed, scales = random_weight(100, 704)
    packed[:, 16:80], packed[9] = 0x80, 0
    scales[:, 1:5] = torch.tensor([0, 1, 127, 254], dtype=torch.uint8)
    x = random_input(tokens, 704, dtype)
    x[:, 320:352], x[2] = 0, 0
    backend.check(x, packed, scales, scheme=scheme)


@pytest.mark.parametrize("ranks", [2, 3])
def test_tensor_parallel_shards_make_the_whole(backend, scheme, ranks):
    packed, scales = random_weight(2880, 2880)
    x = random_input(3, 2880)
    rows = zip(packed.chunk(ranks), scales.chunk(ranks), strict=True)
    shards = [backend.layer(*shard, scheme=scheme) for shard in rows]
    joined = torch.cat([shard(x.to(backend.device)) for shard in shards], 1)
    bits = oracle.sum_bits_of(shards[0].plan(3), scheme)
    oracle.assert_matches(joined.cpu(), x, packed, scales, scheme=scheme, sum_bits=bits)
    columns = zip(*(whole.chunk(ranks, 1) for whole in (x, packed, scales)), strict=True)
    parts = torch.stack([backend.check(*shard, scheme=scheme).double() for shard in columns])
    if scheme in TOKEN_SCHEMES:  # each rank scales its own part of a token
        return
    assert ((parts.sum(0) - joined).abs() <= 2**-7 * parts.abs().sum(0) + 1e-4).all()


def test_every_call_gives_the_same_bits_in_a_fresh_tensor(backend, scheme):
    n, k, calls = (7168, 4096, 100) if backend.device == "cuda" else (256, 4096, 5)
    layer = backend.layer(*random_weight(n, k), scheme=scheme)
    x = random_input(4, k, device=backend.device)
    outputs = [layer(x) for _ in range(calls)]
    assert all(torch.equal(y, outputs[0]) for y in outputs)
    assert len({y.data_ptr() for y in outputs}) == calls


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(tokens=st.integers(1, 80), n=st.integers(1, 300), blocks=st.integers(1, 40))
def test_random_shapes(backend, scheme, tokens, n, blocks):
    x = random_input(tokens, 32 * blocks, seed=n)
    backend.check(x, *random_weight(n, 32 * blocks, seed=tokens), scheme=scheme)
