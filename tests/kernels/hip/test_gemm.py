"""The tiled kernel's machine code, in the emulator, against the float64 reference."""

import itertools
import random
import re
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from mxfp4_linear.kernels import hip
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.hip import gemm
from mxfp4_linear.kernels.hip.gemm import GemmPlan
from mxfp4_linear.kernels.problem import Problem, token_bucket
from mxfp4_linear.kernels.runtime.driver import DriverError
from mxfp4_linear.operation import SCHEMES, Operation
from mxfp4_linear.weights.packed import PackedWeight, buffer_shapes
from tests import oracle
from tests.emulator import emulate
from tests.kernels.hip.support import check, check_operation, label, name, problem_of, run, sample
from tests.kernels.hip.test_operations import ALL_ACTIVATIONS, ROUNDINGS
from tests.kernels.hip.test_ranges import one_block_a_token

SMALL = GemmPlan(tokens=32, rows=128, splits=1)
SPLIT = GemmPlan(tokens=64, rows=128, splits=2)


class Variant(NamedTuple):
    problem: Problem
    plan: GemmPlan
    tokens: int

    def __str__(self):
        return f"{label(self.problem.operation)}-{name(self.plan)}-k{self.problem.k}"

    def check(self):
        problem, plan, tokens = self
        x = oracle.random_input(tokens, problem.k, problem.dtype)
        x[1, -1], x[-2, 0] = torch.inf, torch.nan
        check_operation(
            plan, problem.operation, x, problem.n, problem.bias_dtype, scale_255=torch.nan
        )


def variants():
    """Each scheme on each tile, with and without a gate, at each depth of its ring.

    K runs the loop and its tail. The rest is drawn by lot.
    """
    lot, both = random.Random(0), (False, True)
    for stages, tokens, (rows, gated), scheme in itertools.product(
        (12, 6), gemm.TILE_TOKENS, [(128, False), (256, False), (128, True)], SCHEMES.values()
    ):
        activations = [each for each in ALL_ACTIVATIONS if each.gated == gated]
        operation = Operation(
            scheme,
            rotate=lot.random() < 0.3,
            static_scale=scheme.scales_tokens and lot.choice(both),
            activation=lot.choice(activations) if gated or lot.random() < 0.3 else None,
            norm=(norm := lot.random() < 0.3),
            residual=norm and lot.choice(both),
        )
        dtype = lot.choice((torch.bfloat16, torch.bfloat16, torch.float16))
        plan, m = GemmPlan(tokens, rows, lot.choice((1, 1, 1, 2, 3))), tokens + lot.choice((3, 37))
        n, bias_dtype = rows + lot.choice((8, 9, 32, 100)), lot.choice((None, dtype, torch.float32))
        problem = Problem(MI355X, operation, token_bucket(m), n, 32, dtype, bias_dtype)
        blocks = plan.stage_blocks(problem)
        if stages == 12 and plan.depth(replace(problem, k=1 << 20)) == 3:
            continue
        k = 32 * (stages * plan.splits * blocks - lot.randrange(blocks))
        yield Variant(replace(problem, k=k), plan, m)


VARIANTS = list(variants())


@pytest.mark.parametrize("variant", sample(37, VARIANTS), ids=str)
def test_every_variant_on_a_ragged_shape(variant):
    assert hip.accepts(variant.problem, variant.plan)
    variant.check()


@pytest.mark.parametrize("scheme", sample(3, SCHEMES))
@pytest.mark.parametrize(
    "shape", sample(4, [(33, 1, 32), (300, 12, 96), (70, 300, 704), (1, 48, 2880)]), ids=str
)
def test_the_rules_own_plan_on_awkward_shapes(scheme, shape):
    m, n, k = shape
    x = oracle.random_input(m, k)
    plan = gemm.candidates(problem_of(x, n, scheme=scheme))[0]
    check(plan, x, *oracle.random_weight(n, k), scheme=scheme, scale_255=torch.nan)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_last_split_that_ends_long_before_the_others(scheme):
    plan = replace(SMALL, splits=6)
    x = oracle.random_input(35, 26 * 256 - 224)
    check(plan, x, *oracle.random_weight(40, x.shape[1]), scheme=scheme, scale_255=torch.nan)


def test_every_tile_of_several_bands_is_computed_once():
    x, weight = oracle.random_input(19 * 32 - 5, 32), oracle.random_weight(3 * 128, 32)
    y, counts = check(SMALL, x, *weight, scheme="w4a16")
    assert counts.bytes_written == y.nbytes


@pytest.mark.parametrize("operation", sample(4, ROUNDINGS[::-1]), ids=label)
def test_odd_tokens_leave_the_others_bits_alone(operation):
    x = oracle.random_input(40, 800)
    ordinary, _ = check_operation(SPLIT, operation, x, 40)
    x[0, 799], x[2, 0], x[3, 33] = torch.nan, torch.inf, -torch.inf
    x[4] = 0
    x[5] *= torch.finfo(x.dtype).smallest_normal
    y, _ = check_operation(SPLIT, operation, x, 40, seed=1)
    assert torch.equal(y[1], ordinary[1]) and torch.equal(y[6:], ordinary[6:])


@pytest.mark.parametrize(
    "case",
    sample(6, itertools.product(["w4a16", "w4a8", "w4a4"], [torch.float16, torch.bfloat16])),
    ids=str,
)
def test_every_scale_byte_of_the_weight(case):
    scheme, dtype = case
    packed, _ = oracle.random_weight(255, 32)
    exponents = (-126, 0, 120) if dtype == torch.bfloat16 else (-24, 0, 15)
    x = torch.cat([torch.eye(32, dtype=dtype) * 2.0**exponent for exponent in exponents])
    check(SMALL, x, packed, torch.arange(255, dtype=torch.uint8)[:, None], scheme=scheme)


@pytest.mark.parametrize(
    "case",
    sample(4, itertools.product([SPLIT, GemmPlan(96, 256, 1)], [torch.bfloat16, torch.float16])),
    ids=str,
)
def test_wide_rows_are_exact_also_in_a_kernel_prepared_for_narrow_ones(case):
    plan, dtype = case
    x, (packed, scales) = one_block_a_token(35, dtype), oracle.random_weight(128, 35 * 32)
    scales[40:48, :32] = torch.arange(256).clamp(max=254).view(32, 8).T
    scales[100, 34] = scales[100].max() - 25
    check(plan, x * 2.0**-10, packed, scales, scheme="w4a16")


@pytest.mark.slow
def test_split_k_gives_the_same_bits_in_any_order_of_arrival():
    x, weight = oracle.random_input(70, 1536), oracle.random_weight(64, 1536, scale_bytes=(90, 140))
    first, *others = (run(replace(SPLIT, splits=3), x, *weight, seed=seed)[0] for seed in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("s_barrier", "s_nop 0"),
        (r"vmcnt\([1-9]\d*\)", "vmcnt(63)"),
        (r"lgkmcnt\(0\)", "lgkmcnt(15)"),
        ("buffer_wbl2.*", "s_nop 0"),
    ],
)
def test_its_barriers_waits_and_fences_are_needed(pattern, replacement):
    x, weight = oracle.random_input(40, 2048), oracle.random_weight(128, 2048)
    with pytest.raises(
        (DriverError, AssertionError), match=r"MissingWait|StaleRead|outputs are wrong"
    ):
        check(
            SPLIT, x, *weight, scheme="w4a16", edit=lambda text: re.sub(pattern, replacement, text)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("m", "n", "k"), [(32769, 65536, 32), (65537, 32, 32768), (1, 131104, 65536)]
)
def test_the_last_outputs_of_tensors_past_4_gib(m, n, k, monkeypatch):
    """Only the last tile runs, and only the memory that it uses is ever touched."""
    monkeypatch.setattr(torch._C, "_set_deterministic_algorithms", lambda *_, **__: None)  # no junk
    tail_x, (packed, scales) = oracle.random_input(1, k), oracle.random_weight(32, k)
    tail = PackedWeight.from_plain(packed, scales)
    codes, all_scales, ranges = (
        torch.empty(shape, dtype=torch.uint8) for shape in buffer_shapes(n, k)
    )
    x = torch.empty(m, k, dtype=tail_x.dtype)
    x[-1:], codes[-32:], all_scales[n - 32 : n] = tail_x, tail.codes, tail.scales[:32]
    ranges[-32:] = tail.row_ranges
    problem = problem_of(x, n, scheme="w4a16", card=replace(MI355X, xcds=1))
    with emulate(workgroups=[-1]):
        launch = hip.prepare(problem, SMALL, x.device)
        y = launch(x, PackedWeight(codes, all_scales, ranges, n, k, 0), None)
    oracle.assert_matches(y[-1:, -32:], tail_x, packed, scales, scheme="w4a16")
