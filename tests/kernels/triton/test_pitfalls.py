"""Faults that other libraries shipped, tried on gfx950 code through the layer itself."""

import re
from unittest import mock

import pytest
import torch
import triton

from mxfp4_linear import MXFP4Linear, ops
from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.runtime import workspace
from mxfp4_linear.kernels.triton import plans
from mxfp4_linear.nn.base import warm_up
from mxfp4_linear.operation import SCHEMES, W4A16, Operation
from mxfp4_linear.weights.packed import PackedWeight, buffer_shapes
from tests import oracle
from tests.emulator import MissingWait, OutOfBounds, StaleRead, emulate
from tests.kernels.triton import harness

pytestmark = pytest.mark.usefixtures("triton_backend")


def check(x, packed, scales, scheme):
    y = MXFP4Linear.from_packed(packed, scales, scheme=scheme)(x)
    oracle.assert_matches(y, x, packed, scales, scheme=scheme)
    return y


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 12, 32), (31, 48, 96), (97, 100, 384), (33, 1, 1856)], ids=str
)
def test_sizes_that_fill_no_tile(scheme, m, n, k):
    with emulate() as device:
        check(oracle.random_input(m, k), *oracle.random_weight(n, k), scheme)
    assert "mxfp4_gemm" in [launch.code.name for launch in device.launches]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_float16_inputs_near_the_limit(scheme):
    x = (oracle.random_input(7, 704, torch.float32) * 3e4).clamp(-65504, 65504).half()
    with emulate():
        y = check(x, *oracle.random_weight(100, 704, scale_bytes=(108, 112)), scheme)
    assert y.isfinite().all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_split_k_gives_the_same_bits_in_any_order_and_leaves_its_counters_zero(scheme):
    packed, scales = oracle.random_weight(100, 4096, scale_bytes=(110, 130))
    x, outputs = oracle.random_input(4, 4096), []
    for seed in range(4):
        with emulate(seed=seed) as device:
            outputs.append(check(x, packed, scales, scheme))
            assert not workspace.counters(torch.device("cpu"), 2).any()
        assert device.launches[-1].workgroups == 2 * 8
    assert all(torch.equal(y, outputs[0]) for y in outputs)
    assert len({y.data_ptr() for y in outputs}) == 4


def test_a_prepared_kernel_follows_new_weights_of_any_range():
    """A graph replays the kernel that dispatch chose for the old weights."""
    layer = MXFP4Linear.from_packed(*oracle.random_weight(100, 704), scheme="w4a16")
    x = oracle.random_input(7, 704, torch.float16)
    x[0, 32:] = 0
    packed, scales = oracle.random_weight(100, 704, seed=3, scale_bytes=(90, 130))
    with emulate():
        captured = execute.launcher_for(7, x.dtype, layer.packed_weight, None, Operation(W4A16))
        old_weight = layer.packed_weight
        layer.load_packed(packed, scales)
        y = captured(x, old_weight, None)
    oracle.assert_matches(y, x, packed, scales, scheme="w4a16")


def test_only_tiles_with_a_wide_row_take_the_slow_loop_and_it_is_announced():
    x, (packed, scales) = oracle.random_input(7, 704, torch.float16), oracle.random_weight(100, 704)
    with emulate() as device:
        check(x, packed, scales, "w4a16")
        with pytest.warns(FallbackWarning, match="N = 100, K = 704 .* slower float32 loop"):
            scales[99, 0] = 60
            check(x, packed, scales, "w4a16")
        scales[0, 0] = 60
        check(x, packed, scales, "w4a16")
    narrow, one_tile, both = (run.opcodes["v_mfma_f32_16x16x4_f32"] for run in device.launches)
    assert narrow == 0 < one_tile == both / 2


@pytest.mark.parametrize(
    ("variant", "decodes"),
    [
        (harness.FUSED, False),
        (harness.STAGED, False),
        (harness.STAGED, True),
        (harness.FP8_FUSED, False),
    ],
    ids=["fused", "staged", "as on Blackwell", "w4a8"],
)
def test_tiny_blocks_cost_under_three_times_the_instructions(variant, decodes):
    """The weights are so large that only the tiny blocks count in the result."""
    ordinary = oracle.random_input(16, 2048)
    tiny = ordinary * 2.0**-126
    packed, scales = oracle.random_weight(64, 2048, scale_bytes=(220, 224))
    counts = []
    for x in (ordinary, tiny):
        with (
            emulate() as device,
            mock.patch.object(plans, "has_fp4_hardware", return_value=not decodes),
        ):
            harness.run(MI355X, variant, x, packed, scales)
        counts.append(sum(launch.instructions for launch in device.launches))
    assert counts[1] < 3 * counts[0]


def test_a_float16_output_that_overflows_is_inf_under_w4a8():
    x, (packed, scales) = (
        torch.full((1, 32), 6e4).half(),
        oracle.random_weight(12, 32, 0, (130, 130)),
    )
    with emulate():
        assert check(x, packed, scales, "w4a8").isinf().any()


def test_nothing_compiles_after_warm_up():
    layer = MXFP4Linear.from_packed(*oracle.random_weight(48, 96), scheme="w4a4")
    with emulate(workgroups=slice(1)):
        warm_up(layer)
        with mock.patch.object(triton, "compile", side_effect=AssertionError("it compiled")):
            for tokens in (1, 2, 15, 16, 17, 32, 33, 255, 256, 1000, 4096, 9000):
                layer(torch.ones(tokens, 96, dtype=torch.bfloat16))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(32769, 65536, 32), (2**20 + 1, 32, 2048), (1, 2**22, 2304)],
    ids=["output", "input", "weights"],
)
def test_offsets_past_two_to_the_31(monkeypatch, scheme, m, n, k):
    """Only the last workgroups run, so most of these gigabytes are never touched."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    x = torch.empty(m, k, dtype=torch.bfloat16)
    x[-1:] = oracle.random_input(1, k)
    packed, scales = oracle.random_weight(32, k)
    buffers = [torch.empty(shape, dtype=torch.uint8) for shape in buffer_shapes(n, k)]
    for buffer, last_rows in zip(buffers, PackedWeight.from_plain(packed, scales), strict=False):
        buffer[n - 32 : n] = last_rows[:32]
    with emulate(workgroups=slice(-16, None)):
        y = ops.linear(x, PackedWeight(*buffers, n, k, 0), None, Operation.named(scheme))
    oracle.assert_matches(y[-1:, -32:], x[-1:], packed, scales, scheme=scheme)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        # Either of these two would do alone.
        (r"buffer_wbl2 sc1|(.*store.*) sc0 sc1", lambda found: found[1] or "s_nop 0", StaleRead),
        (r"buffer_inv sc1", "s_nop 0", StaleRead),
        (r"vmcnt\(\d+\)", "vmcnt(63)", MissingWait),
        (r"s_barrier", "s_nop 0", (AssertionError, StaleRead)),
        (r"v_min_(i32\S* v\d+), \S+,", r"v_max_\1, 0,", OutOfBounds),
    ],
    ids=["release", "acquire", "waits", "barriers", "row clamps"],
)
def test_a_fault_planted_in_the_real_kernel_is_caught(pattern, replacement, fault):
    x, (packed, scales) = oracle.random_input(4, 4096), oracle.random_weight(100, 4096)
    with (
        emulate(edit=lambda text: re.sub(pattern, replacement, text)),
        pytest.raises(fault),
    ):
        check(x, packed, scales, "w4a4")
