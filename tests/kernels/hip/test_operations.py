"""Every scheme, prologue and epilogue, on every tiling, against the float64 reference."""

import itertools
import random
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from mxfp4_linear.kernels import hip
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.hip import decode
from mxfp4_linear.kernels.hip.decode import DecodePlan
from mxfp4_linear.kernels.problem import Problem, token_bucket
from mxfp4_linear.operation import ACTIVATIONS, W4A4, W4A8, W4A16, Activation, Operation
from tests import oracle
from tests.kernels.hip.support import check_operation, label, name, sample

ROUNDINGS = [Operation(W4A4), Operation(W4A8), Operation(W4A8, static_scale=True), Operation(W4A16)]
ALL_ACTIVATIONS = [
    *ACTIVATIONS.values(),
    Activation("situ", limit=25.0, alpha=4.0),
    Activation("situ", gated=False, alpha=0.5),
    Activation("gelu", limit=1.5, offset=-0.5),
]
FOLDED = DecodePlan(tile=16, rows=16, fold=2, waves=4, splits=1, depth=1)
SPLIT = DecodePlan(tile=32, rows=32, fold=1, waves=4, splits=2, depth=1)
STAGED = replace(FOLDED, staged=True, write_through=True)


class Variant(NamedTuple):
    problem: Problem
    plan: DecodePlan
    tokens: int

    def __str__(self):
        return f"{label(self.problem.operation)}-{name(self.plan)}"

    def check(self):
        problem, plan, tokens = self
        x = oracle.random_input(tokens, problem.k, problem.dtype)
        layer = problem.operation, x, problem.n, problem.bias_dtype, problem.architecture
        check_operation(plan, *layer, seed=problem.k)


def variants(card):
    """Each accepted mix of rounding, tiling, gate and prologue, at its deepest ring.

    The rest is drawn by lot. K runs the loop, its tail and the padding, or fits the ring whole.
    """
    lot, both = random.Random(0), (False, True)
    for operation, tiling, gated, prologue in itertools.product(
        ROUNDINGS, decode.TILINGS, both, ("none", "norm", "staged")
    ):
        # After staging, the second kernel knows nothing of the norm or of a static scale.
        staged = prologue == "staged"
        if staged and operation.static_scale:
            continue
        norm = lot.choice(both) if staged else prologue == "norm"
        if staged and operation.scheme.scales_tokens:
            operation = operation._replace(static_scale=lot.choice(both))
        activations = [each for each in ALL_ACTIVATIONS if each.gated == gated]
        operation = operation._replace(
            rotate=lot.random() < 0.4 or (staged and operation.scheme is W4A16 and not norm),
            activation=lot.choice(activations) if gated or lot.random() < 0.3 else None,
            norm=norm,
            residual=norm and lot.choice(both),
        )
        waves, splits = lot.choice(decode.WAVE_COUNTS), lot.choice((1, 1, 2))
        dtype = lot.choice((torch.bfloat16, torch.bfloat16, torch.float16))
        bias_dtype, fits_ring = lot.choice((None, dtype, torch.float32)), lot.random() < 0.3
        plan = DecodePlan(*tiling, waves, splits, 1, staged, lot.choice(both))
        n = plan.rows + lot.choice((20, 9, 48))
        counts = [plan.tokens + 3] * (plan.fold == 1) + [plan.tokens - 1]
        for tokens, waves, depth in itertools.product(counts, (plan.waves, 4), range(6, 0, -1)):
            plan = replace(plan, waves=waves, depth=depth)
            rounds = depth if fits_ring else 2 * depth + 1
            k = rounds * splits * waves * plan.round_length - 96
            problem = Problem(card, operation, token_bucket(tokens), n, k, dtype, bias_dtype)
            if hip.accepts(problem, plan):
                yield Variant(problem, plan, tokens)
                break


VARIANTS = list(variants(MI355X))


@pytest.mark.parametrize("variant", sample(17, VARIANTS), ids=str)
def test_every_variant_on_a_ragged_shape(variant):
    variant.check()


@pytest.mark.parametrize("activation", ALL_ACTIVATIONS, ids=str)
def test_every_activation_from_tiny_sums_to_huge_ones(activation):
    x = oracle.random_input(16, 32) * 2.0 ** torch.arange(-20, 12, 2).bfloat16()[:, None]
    x = torch.cat([x, oracle.random_input(16, 32, seed=2)])
    x[-1, 3], x[-2, 5], x[-3, 7] = torch.nan, torch.inf, -torch.inf
    check_operation(replace(FOLDED, fold=1), Operation(W4A16, activation=activation), x, 128)


@pytest.mark.parametrize(
    ("operation", "plan", "dtype"),
    [
        pytest.param(
            rounding._replace(activation=ACTIVATIONS["gpt-oss"], **extra),
            plan,
            torch.float16 if index % 4 == 2 else torch.bfloat16,
            marks=[pytest.mark.slow] * bool(index % 5),
            id=f"{label(rounding._replace(**extra))}-{name(plan)}",
        )
        for index, (rounding, extra, plan) in enumerate(
            itertools.product(
                ROUNDINGS, [{}, {"rotate": True}, {"norm": True}], [FOLDED, SPLIT, STAGED]
            )
        )
    ],
)
def test_odd_tokens_leave_the_others_bits_alone(operation, plan, dtype):
    x = oracle.random_input(8, 1024, dtype)
    ordinary, _ = check_operation(plan, operation, x, 40)
    x[0, 1000], x[2, 200], x[3, 33] = torch.nan, torch.inf, -torch.inf
    x[4] = 0
    x[5] *= torch.finfo(dtype).smallest_normal
    y, _ = check_operation(plan, operation, x, 40, seed=1)
    assert torch.equal(y[[1, 6, 7]], ordinary[[1, 6, 7]])


def test_one_workgroup_writes_each_token_of_the_new_residual():
    x, operation = oracle.random_input(40, 1024), Operation(W4A16, norm=True, residual=True)
    y, (counts,) = check_operation(replace(FOLDED, fold=1), operation, x, 64)
    assert counts.bytes_written == y.nbytes + x.nbytes


@pytest.mark.parametrize("n", [32, 33])
def test_write_through_reaches_every_store_and_changes_no_bit(n):
    x, outputs = oracle.random_input(8, 512), []
    for write_through in (False, True):
        plan = replace(FOLDED, write_through=write_through)
        y, (counts,) = check_operation(plan, Operation(W4A4), x, n)
        stores = [line.text for line in counts.code.lines.values() if "_store_" in line.text]
        assert {"sc0 sc1" in text for text in stores} == {write_through}
        outputs.append(y)
    assert torch.equal(*outputs)
