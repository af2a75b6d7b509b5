"""Activations in the epilogue, and the norm that rounds for the GEMM, in the emulator."""

from unittest import mock

import pytest
import torch

from mxfp4_linear.kernels.hardware import MI300X, MI355X
from mxfp4_linear.kernels.triton import plans
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, W4A4, W4A16, Operation
from tests.emulator import emulate
from tests.kernels.triton import fused, harness

GATED_VARIANTS = {
    f"{architecture.name}-{variant}": (architecture, variant)
    for architecture in (MI355X, MI300X)
    for variant in harness.dispatched_variants(architecture, gated=True)
}
SAMPLE = [
    "gfx950-w4a4-fp4-fused-16x64x256-last_arriver-one_row-gated",
    "gfx950-w4a8-fp8-staged-32x64x256-kernel-rows-gated",
]


@pytest.mark.parametrize("name", [harness.slow_if(n not in SAMPLE, n) for n in GATED_VARIANTS])
def test_gated_variant_matches_on_a_ragged_shape(name):
    (architecture, variant), number = GATED_VARIANTS[name], list(GATED_VARIANTS).index(name)
    options, scheme = harness.options_for(number), SCHEMES[variant.scheme]
    # A wider tile that rotates in its loop spills, so dispatch builds another in its place.
    may_rotate = variant.plan.staged or variant.plan.block_n == 64
    operation = Operation(
        scheme,
        rotate=options.pop("rotate") and may_rotate,
        static_scale=scheme.scales_tokens and number % 2 == 0,
        activation=fused.GATED[number % len(fused.GATED)],
        norm=variant.plan.staged and number % 4 < 2,
    )
    with emulate(architecture, seed=number, scale_255=1.0) as device:
        shape = variant.ragged_shape()
        fused.check_fused(architecture, variant.plan, operation, shape, "cpu", **options)
    harness.assert_no_spills(device)


@pytest.mark.parametrize(
    "activation",
    [harness.slow_if(not each.gated, each) for each in fused.EVERY_ACTIVATION],
    ids=str,
)
def test_every_activation_up_to_its_limits(activation):
    """Only the reduce kernel differs, which compiles quickly."""

    def spread_tokens(x, up, gate):
        x *= 2.0 ** torch.arange(-8, 8)[:, None]

    plan = harness.make_variant("w4a4", "fp4", True, (32, 64, 256), "kernel", 2).plan
    operation, shape = Operation(W4A4, activation=activation), (16, 40, 512)
    with emulate(scale_255=1.0):
        fused.check_fused(MI355X, plan, operation, shape, "cpu", torch.float16, edit=spread_tokens)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
@pytest.mark.parametrize(
    ("architecture", "shape", "dtype", "rotate"),
    [
        (MI355X, (35, 40, 608), torch.bfloat16, False),
        harness.slow_if(True, MI355X, (3, 40, 8192 + 96), torch.float16, True),
        harness.slow_if(True, MI300X, (3, 40, 768), torch.float16, True),
    ],
    ids=["one chunk", "two chunks", "gfx942"],
)
def test_the_norm_adds_the_residual_and_rounds_in_one_launch(
    scheme, architecture, shape, dtype, rotate
):
    operation = Operation(scheme, rotate, norm=True, residual=True)
    with emulate(architecture, scale_255=1.0) as device:
        fused.check_fused(architecture, None, operation, shape, "cpu", dtype)
    harness.assert_no_spills(device)
    first, second = device.launches[:2]
    assert (first.code.name, second.code.name) == ("mxfp4_prepare", "mxfp4_gemm")
    if shape[2] <= 8192:  # x, the residual and the norm's weight, up to a power of two
        assert first.bytes_read <= shape[0] * (3 * 2 * 1024 + 8)


@pytest.mark.parametrize("which", ["up", "gate"])
def test_a_wide_row_of_either_weight_takes_the_exact_loop(which):
    def widen(x, up, gate):
        x[:, 32:], x[:, :32] = 0, x[:, :32] * 2.0**40
        up.scales[:, 0] -= 40 if which == "up" else 20
        gate.scales[:, 0] -= 40 if which == "gate" else 20

    operation = Operation(W4A16, activation=ACTIVATIONS["silu"])
    with emulate():
        fused.check_fused(MI355X, None, operation, (5, 40, 96), "cpu", torch.bfloat16, edit=widen)


def test_blackwells_path_decodes_what_the_norm_staged_for_a_wide_row():
    def widen(x, up, gate):
        up.scales[0, 0] -= 40

    operation, plan = Operation(W4A4, norm=True), harness.STAGED.plan
    with emulate() as device, mock.patch.object(plans, "has_fp4_hardware", return_value=False):
        fused.check_fused(MI355X, plan, operation, (35, 40, 352), "cpu", torch.bfloat16, edit=widen)
    assert device.launches[1].opcodes["v_mfma_f32_16x16x4_f32"]
