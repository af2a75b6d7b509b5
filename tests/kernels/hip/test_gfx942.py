"""The decode kernel on MI300X, where software decodes the weights and rounds the input."""

import itertools
from dataclasses import replace

import pytest
import torch

from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels.hardware import MI300X
from mxfp4_linear.kernels.hip.decode import DecodePlan
from mxfp4_linear.operation import SCHEMES, W4A8, Operation
from mxfp4_linear.weights.packed import PackedWeight, ScaleSpread
from tests import oracle
from tests.kernels.hip.support import (
    check,
    every_finite_value,
    identity,
    launch,
    problem_of,
    run,
    sample,
)
from tests.kernels.hip.test_operations import variants
from tests.kernels.hip.test_ranges import one_block_a_token

DTYPES = [torch.bfloat16, torch.float16]
SMALL = DecodePlan(tile=16, rows=32, fold=1, waves=4, splits=1, depth=1)
LARGE = replace(SMALL, tile=32)
VARIANTS = list(variants(MI300X))


@pytest.mark.parametrize("variant", sample(53, VARIANTS), ids=str)
def test_every_variant_on_a_ragged_shape(variant):
    variant.check()


@pytest.mark.parametrize("dtype", sample(2, DTYPES), ids=str)
def test_every_input_value_rounds_to_fp4_like_the_reference(dtype):
    x = every_finite_value(dtype)
    y, _ = run(LARGE, x, *identity(127), card=MI300X)
    assert torch.equal(y, oracle.round_to_mxfp4(x).to(dtype))


@pytest.mark.parametrize(
    "case", sample(6, itertools.product(DTYPES, [None, 0.0123, 1e-38])), ids=str
)
def test_every_input_value_rounds_to_float8_like_the_reference(case):
    dtype, scale = case
    x, weight, scale = every_finite_value(dtype), identity(127), scale and torch.tensor([scale])
    problem = replace(problem_of(x, 32, card=MI300X), operation=Operation(W4A8).with_scale(scale))
    y, _ = launch(problem, LARGE, x, PackedWeight.from_plain(*weight, scale), None)
    oracle.assert_matches(y, x, *weight, scheme="w4a8", static_scale=scale)


CASES = list(itertools.product(SCHEMES, DTYPES))


@pytest.mark.parametrize("case", sample(5, CASES), ids=str)
def test_every_scale_byte_of_the_weight(case):
    scheme, dtype = case
    packed, _ = oracle.random_weight(255, 32)
    exponents = (-126, 0, 120) if dtype == torch.bfloat16 else (-24, 0, 15)
    x = torch.cat([torch.eye(32, dtype=dtype) * 2.0**exponent for exponent in exponents])
    check(
        SMALL, x, packed, torch.arange(255, dtype=torch.uint8)[:, None], scheme=scheme, card=MI300X
    )


@pytest.mark.parametrize("case", sample(6, CASES[2:] + CASES[:2]), ids=str)
def test_wide_rows_and_zero_blocks_of_any_scale_are_exact(case):
    scheme, dtype = case
    x, (packed, scales) = one_block_a_token(32, dtype), oracle.random_weight(64, 1024)
    packed[:, :32], scales[:, :2] = 0x80, torch.tensor([0, 254], dtype=torch.uint8)
    scales[40:48] = torch.arange(256).clamp(max=254).view(32, 8).T
    check(SMALL, x * 2.0**-10, packed, scales, scheme=scheme, card=MI300X)


def test_wide_rows_are_announced_under_every_scheme():
    x, weight = oracle.random_input(32, 1024), oracle.random_weight(64, 1024, scale_bytes=(60, 120))
    problem = problem_of(x, 64, scheme="w4a8", card=MI300X)
    with pytest.warns(FallbackWarning, match="N = 64, K = 1024 has rows whose scales"):
        arguments = x, PackedWeight.from_plain(*weight), None
        y, _ = launch(replace(problem, spread=ScaleSpread.FITS_BFLOAT16), SMALL, *arguments)
    oracle.assert_matches(y, x, *weight, scheme="w4a8")
