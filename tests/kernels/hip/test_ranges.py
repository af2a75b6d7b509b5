"""w4a8 and w4a16 at the ends of every range: inputs, scale bytes and the weight's own memory."""

from dataclasses import replace

import pytest
import torch

from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels.hip.decode import DecodePlan
from mxfp4_linear.kernels.problem import Fused
from mxfp4_linear.operation import ACTIVATIONS, W4A8, W4A16, Operation
from mxfp4_linear.weights.packed import PackedWeight, ScaleSpread
from tests import oracle
from tests.kernels.hip.support import check, every_finite_value, identity, launch, problem_of
from tests.oracle_fused import assert_fused_matches, random_projection

DTYPES = [torch.bfloat16, torch.float16]
SMALL = DecodePlan(tile=16, rows=32, fold=1, waves=4, splits=1, depth=1)
LARGE = replace(SMALL, tile=32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [None, 0.0123, 1e-38])
def test_every_input_value_rounds_to_float8_like_the_reference(dtype, scale):
    x, weight = every_finite_value(dtype), identity(127)
    scale = scale and torch.tensor([scale])
    problem = replace(problem_of(x, 32), operation=Operation(W4A8).with_scale(scale))
    y, _ = launch(problem, LARGE, x, PackedWeight.from_plain(*weight, scale), None)
    oracle.assert_matches(y, x, *weight, scheme="w4a8", static_scale=scale)


@pytest.mark.parametrize("scheme", ["w4a8", "w4a16"])
@pytest.mark.parametrize(
    ("plan", "dtype", "exponents"),
    [(SMALL, torch.bfloat16, (-126, 0, 120)), (LARGE, torch.float16, (-24, 0, 15))],
)
def test_every_scale_byte_of_the_weight(scheme, plan, dtype, exponents):
    packed, _ = oracle.random_weight(255, 32)
    scales = torch.arange(255, dtype=torch.uint8)[:, None]
    x = torch.cat([torch.eye(32, dtype=dtype) * 2.0**exponent for exponent in exponents])
    check(plan, x, packed, scales, scheme=scheme)


def one_block_a_token(blocks, dtype):
    """So that a small block's error is not hidden by a large one."""
    x = oracle.random_input(blocks, 32 * blocks, dtype)
    return x * torch.eye(blocks, dtype=dtype).repeat_interleave(32, 1)


@pytest.mark.parametrize(("dtype", "lowest"), [(torch.bfloat16, 0), (torch.float16, 108)])
def test_the_widest_narrow_row_takes_one_pass_whatever_its_zero_blocks_hold(dtype, lowest):
    x, (packed, scales) = one_block_a_token(27, dtype), oracle.random_weight(32, 27 * 32)
    x *= 2.0 ** (100 if lowest == 0 else 0)
    packed[:, -32:] = 0
    scales[:] = torch.tensor([*range(lowest, lowest + 25), 0, 254])
    _, counts = check(LARGE, x, packed, scales, scheme="w4a16")
    assert counts.bytes_read_from(x) == x.nbytes


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("plan", [replace(SMALL, splits=2), LARGE])
def test_wide_rows_are_exact_also_in_a_kernel_prepared_for_narrow_ones(plan, dtype):
    x, (packed, scales) = one_block_a_token(32, dtype), oracle.random_weight(64, 1024)
    x *= 2.0**-10
    scales[40:48] = torch.arange(256).clamp(max=254).view(32, 8).T
    scales[48, 5] = scales[48].max() - 25
    _, counts = check(plan, x, packed, scales, scheme="w4a16")
    assert counts.bytes_read_from(x) == x.nbytes * (1 + 2), "only their own tiles are repeated"


def test_wide_rows_are_announced():
    x, weight = oracle.random_input(1, 64), oracle.random_weight(32, 64, scale_bytes=(60, 120))
    problem = replace(problem_of(x, 32, scheme="w4a16"), spread=ScaleSpread.FITS_BFLOAT16)
    with pytest.warns(FallbackWarning, match="N = 32, K = 64 has rows whose scales"):
        y, _ = launch(problem, None, x, PackedWeight.from_plain(*weight), None)
    oracle.assert_matches(y, x, *weight, scheme="w4a16")


def test_nothing_is_read_past_the_halves_of_a_merged_weight():
    x, (packed, scales, *_) = oracle.random_input(3, 256), random_projection(192, 256)
    gate, up = (
        PackedWeight.of([tensor.clone() for tensor in half.tensors], 96, 256, 0)
        for half in PackedWeight.from_plain(packed, scales).halves()
    )
    operation = Operation(W4A16, activation=ACTIVATIONS["silu"])
    problem = replace(problem_of(x, 96), operation=operation)
    y, _ = launch(problem, replace(SMALL, rows=64), x, up, None, Fused(gate))
    plain_gate, plain_up = zip(packed.chunk(2), scales.chunk(2), strict=True)
    assert_fused_matches(y, x, plain_up, "w4a16", operation.activation, plain_gate)
