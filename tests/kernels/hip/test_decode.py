"""The kernel's machine code, in the emulator, against the float64 reference."""

import itertools
import re
from dataclasses import replace

import pytest
import torch

from mxfp4_linear.kernels import hip
from mxfp4_linear.kernels.hip import decode
from mxfp4_linear.kernels.hip.decode import DecodePlan
from mxfp4_linear.kernels.runtime.driver import DriverError
from mxfp4_linear.weights.packed import PackedWeight, buffer_shapes
from tests import oracle
from tests.emulator import emulate
from tests.kernels.hip.support import check, every_finite_value, identity, name, problem_of, run

DTYPES = [torch.bfloat16, torch.float16]
ANY_LAYER = problem_of(torch.empty(1, 32), 32)
VARIANTS = [
    plan
    for tiling, waves, splits in itertools.product(decode.TILINGS, decode.WAVE_COUNTS, (1, 2))
    if (plan := DecodePlan(*tiling, waves, splits, depth=2)).exchange_bytes(ANY_LAYER)
    <= decode.MAX_EXCHANGE_BYTES["gfx950"]
]
FOLDED = DecodePlan(tile=16, rows=32, fold=2, waves=4, splits=1, depth=1)
SPLIT = DecodePlan(tile=32, rows=32, fold=1, waves=4, splits=3, depth=1)
PLAIN = DecodePlan(tile=16, rows=32, fold=1, waves=4, splits=1, depth=1)


@pytest.mark.parametrize("plan", VARIANTS, ids=name)
def test_every_variant_on_a_ragged_shape(plan):
    """K runs the loop, its tail and the padding. Types, bias, rotation and N take turns."""
    turn = VARIANTS.index(plan)
    m = plan.tokens + 3 if plan.fold == 1 else plan.tokens - 1
    n = plan.rows + (20, 9, 48)[turn % 3]
    k = (5 * plan.splits * plan.waves - 1) * plan.round_length - 96
    bias_dtype = (None, torch.bfloat16, None, torch.float32, torch.float16)[turn % 5]
    bias = bias_dtype and oracle.random_input(1, 256, bias_dtype, seed=2)[0, :n].clone()
    x = oracle.random_input(m, k, torch.float16 if turn % 7 == 3 else torch.bfloat16)
    check(plan, x, *oracle.random_weight(n, k), bias, rotate=turn % 8 == 3, seed=turn)


@pytest.mark.parametrize(("depth", "rounds"), [(1, 1), (3, 3), (3, 5), (3, 10)])
def test_every_depth_of_the_ring(depth, rounds):
    plan = replace(PLAIN, rows=16, depth=depth)
    k = rounds * plan.waves * plan.round_length
    check(plan, oracle.random_input(16, k), *oracle.random_weight(32, k))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 32), (31, 12, 96), (33, 100, 704), (3, 48, 2880)])
def test_the_rules_own_plan_on_awkward_shapes(m, n, k):
    check(None, oracle.random_input(m, k), *oracle.random_weight(n, k))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("plan", [FOLDED, SPLIT], ids=name)
def test_odd_tokens_leave_the_others_bits_alone(plan, rotate, dtype):
    x, weight = oracle.random_input(8, 1536, dtype), oracle.random_weight(40, 1536)
    ordinary, _ = check(plan, x, *weight, rotate=rotate)
    x[0, 1500], x[2, 200], x[3, 33] = torch.nan, torch.inf, -torch.inf
    x[4] = 0
    x[5, :64] *= torch.finfo(dtype).smallest_normal
    y, _ = check(plan, x, *weight, rotate=rotate, seed=1)
    assert torch.equal(y[[1, 6, 7]], ordinary[[1, 6, 7]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_input_value_rounds_like_the_reference(dtype):
    x = every_finite_value(dtype)
    y, _ = run(replace(SPLIT, splits=1), x, *identity(127))
    assert torch.equal(y, oracle.round_to_mxfp4(x).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rotated_inputs_round_like_the_reference(dtype):
    x = every_finite_value(dtype)[::7].contiguous()
    check(replace(SPLIT, splits=1), x, *identity(127), rotate=True)


@pytest.mark.parametrize("input_exponent", [-126, 0, 120])
def test_every_scale_byte_of_the_weight(input_exponent):
    packed, _ = oracle.random_weight(255, 32)
    scales = torch.arange(255, dtype=torch.uint8)[:, None]
    check(PLAIN, torch.eye(32, dtype=torch.bfloat16) * 2.0**input_exponent, packed, scales)


def test_float16_near_its_limit_stays_finite():
    x = torch.full((2, 1536), 6e4, dtype=torch.float16)
    y, _ = check(None, x, *oracle.random_weight(32, 1536, scale_bytes=(108, 112)))
    assert y.isfinite().all()


def test_split_k_gives_the_same_bits_in_any_order_of_arrival():
    x, weight = oracle.random_input(20, 1536), oracle.random_weight(64, 1536, scale_bytes=(90, 140))
    first, *others = (run(SPLIT, x, *weight, seed=seed)[0] for seed in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        ("buffer_wbl2.*", "s_nop 0", "StaleRead"),
        ("buffer_inv.*", "s_nop 0", "StaleRead"),
        (r"vmcnt\(\d+\)", "vmcnt(63)", "MissingWait"),
    ],
)
def test_its_fences_and_waits_are_needed(pattern, replacement, fault):
    x, weight = oracle.random_input(20, 1536), oracle.random_weight(64, 1536)
    with pytest.raises(DriverError, match=fault):
        run(SPLIT, x, *weight, edit=lambda text: re.sub(pattern, replacement, text))


@pytest.mark.parametrize(
    ("m", "n", "k"), [(32769, 65536, 32), (65537, 32, 32768), (1, 131104, 65536)]
)
def test_the_last_outputs_of_tensors_past_4_gib(m, n, k, monkeypatch):
    """Only the last workgroup runs, and only the memory that it uses is ever touched."""
    monkeypatch.setattr(torch._C, "_set_deterministic_algorithms", lambda *_, **__: None)  # no junk
    plan = replace(PLAIN, depth=1 + (k > 512))
    tail_x, (packed, scales) = oracle.random_input(1, k), oracle.random_weight(32, k)
    tail = PackedWeight.from_plain(packed, scales)
    codes, all_scales, ranges = (
        torch.empty(shape, dtype=torch.uint8) for shape in buffer_shapes(n, k)
    )
    x = torch.empty(m, k, dtype=tail_x.dtype)
    x[-1:], codes[-32:], all_scales[n - 32 : n] = tail_x, tail.codes, tail.scales[:32]
    problem = problem_of(x, n)
    last = (m - 1) // plan.tokens * plan.grid_width(problem) + plan.row_groups(n) - 1
    with emulate(workgroups=[last]):
        launch = hip.prepare(problem, plan, x.device)
        y = launch(x, PackedWeight(codes, all_scales, ranges, n, k, 0), None)
    oracle.assert_matches(y[-1:, -32:], tail_x, packed, scales)
