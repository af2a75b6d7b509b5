"""Every kernel that dispatch can choose on gfx950, run as machine code in the emulator."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from mxfp4_linear.kernels.hardware import MI300X, MI355X
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.triton import plans
from mxfp4_linear.operation import Operation
from tests import oracle
from tests.emulator import emulate
from tests.kernels.triton import harness

VARIANTS = harness.dispatched_variants(MI355X)
PORTABLE_VARIANTS = harness.dispatched_variants(MI300X)
DTYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize(
    "variant",
    [
        harness.slow_if(variant.scheme == "w4a8" and index % 6 > 0, variant)
        for index, variant in enumerate(VARIANTS)
    ],
    ids=str,
)
def test_variant_matches_on_a_ragged_shape(variant):
    index = VARIANTS.index(variant)
    # A finite scale 255 shows that a NaN token does not depend on the matrix instruction.
    with emulate(seed=index, scale_255=1.0) as device:
        harness.check_variant(MI355X, variant, "cpu", **harness.options_for(index))
    harness.assert_no_spills(device)


@pytest.mark.parametrize(
    "variant",
    [
        harness.slow_if(v.one_tile_row or (v.scheme == "w4a8" and v.plan.splits > 1), v)
        for v in PORTABLE_VARIANTS
    ],
    ids=str,
)
def test_gfx942_variant_matches_on_a_ragged_shape(variant):
    """These are the kernels of other GPUs too, and gfx950 has every instruction that they use."""
    index = PORTABLE_VARIANTS.index(variant)
    with emulate(MI300X, seed=index):
        harness.check_variant(MI300X, variant, "cpu", **harness.options_for(index))


@pytest.mark.parametrize(
    "variant",
    [
        harness.slow_if(method.scheme != "w4a16", method)
        for method in (harness.FUSED, harness.FP8_FUSED, harness.FP8_STAGED, harness.WEIGHT_ONLY)
    ],
    ids=str,
)
def test_the_wide_tile_with_write_through_stores_that_only_tune_chooses(variant):
    plan = replace(variant.plan, block_m=16, block_n=128, write_through=True)
    plan = replace(plan, splits=3, reduction="last_arriver")
    assert plans.is_valid(Problem(MI355X, Operation.named(variant.scheme), 16, 141, 1184), plan)
    with emulate() as device:
        wide = harness.Variant(variant.scheme, plan, one_tile_row=True)
        harness.check_variant(MI355X, wide, "cpu", torch.bfloat16)
    harness.assert_no_spills(device)


def test_fp4_operands_with_the_software_conversion_of_other_gpus():
    with emulate() as device, mock.patch.object(plans, "has_fp4_hardware", return_value=False):
        harness.check_variant(MI355X, harness.STAGED, "cpu", torch.bfloat16)
    assert not any("scalef32" in opcode for opcode in device.launches[0].opcodes)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("variant", [*harness.ONE_OF_EACH_METHOD, harness.FP8_STAGED], ids=str)
def test_every_scale_byte_with_every_code(variant, dtype):
    with emulate():
        harness.check_every_scale_and_code(MI355X, variant, "cpu", dtype)


@pytest.mark.parametrize(
    ("architecture", "variant", "dtype"),
    [
        (MI355X, harness.FP8_FUSED, torch.float16),
        (MI355X, harness.FP8_STAGED, torch.bfloat16),
        (MI300X, harness.FP8_AS_FLOAT, torch.bfloat16),
    ],
    ids=["fused", "staged", "software"],
)
class TestFloat8:
    def test_every_value_and_tie_rounds_like_the_reference(self, architecture, variant, dtype):
        with emulate(architecture):
            harness.check_rounding_to_float8(architecture, variant, "cpu", dtype)

    def test_a_static_scale_saturates_after_rotation(self, architecture, variant, dtype):
        with emulate(architecture):
            harness.check_static_scale(architecture, variant, "cpu", dtype, rotate=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_quantize_kernel_rounds_every_value_like_the_reference(dtype):
    with emulate():
        harness.check_quantize_kernel(MI355X, harness.every_value(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_quantize_kernel_rotates_and_writes_its_padding(dtype):
    with emulate():
        harness.check_quantize_kernel(MI355X, oracle.random_input(33, 352, dtype), rotate=True)
