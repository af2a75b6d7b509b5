"""Blocks of experts, with and without a sort, against the float64 reference."""

import itertools
import random
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from mxfp4_linear.kernels import hip
from mxfp4_linear.kernels.hardware import MI300X, MI355X
from mxfp4_linear.kernels.hip import decode, experts, gemm
from mxfp4_linear.kernels.hip.decode import DecodePlan
from mxfp4_linear.kernels.hip.decode_experts import DecodeExpertsPlan
from mxfp4_linear.kernels.hip.gemm_experts import GemmExpertsPlan
from mxfp4_linear.kernels.problem import Problem, Routing, token_bucket
from mxfp4_linear.operation import ACTIVATIONS, W4A4, W4A8, W4A16, Operation
from tests import oracle, oracle_fused
from tests.kernels.hip.support import label, launch, name, sample
from tests.kernels.hip.test_operations import ALL_ACTIVATIONS, ROUNDINGS
from tests.kernels.triton.fused import Block, awkward_routing

SILU = Operation(W4A16, activation=ACTIVATIONS["silu"])


def problem_of(block, x, index, weights, card=MI355X):
    routing = Routing(len(block.up.packed), index.shape[1], index.dtype, weights.dtype)
    sizes = token_bucket(len(x)), *block.sizes
    return Problem(card, block.operation, *sizes, x.dtype, block.bias_dtype, routing=routing)


def check(block, plan, x, index, weights, card=MI355X, **options):
    """Returns the output, each launch's counts, and the packed weights."""
    problem, packed = problem_of(block, x, index, weights, card), block.packed()
    y, launches = launch(problem, plan, x, packed, index, weights, **options)
    block.assert_matches(y, x, index, weights)
    return y, launches, packed


class Variant(NamedTuple):
    problem: Problem
    plan: DecodeExpertsPlan | GemmExpertsPlan
    tokens: int

    def __str__(self):
        return f"{self.problem.architecture.name}-{label(self.problem.operation)}-{name(self.plan)}"

    def check(self):
        problem, plan, tokens = self
        block = Block(problem.operation, "cpu", 5, problem.k, problem.n, problem.bias_dtype)
        x = oracle.random_input(max(tokens, 4), problem.k, problem.dtype)
        x[1, -1], x[3, 0] = torch.inf, torch.nan
        index, weights = awkward_routing(len(x), *problem.routing[2:])
        check(
            block,
            plan,
            x[:tokens],
            index[:tokens],
            weights[:tokens],
            problem.architecture,
            seed=tokens,
            scale_255=torch.nan,
        )


def drawn_problem(lot, card, rounding, gated, tokens):
    activation = lot.choice([each for each in ALL_ACTIVATIONS if each.gated == gated])
    operation = rounding._replace(
        rotate=lot.random() < 0.3, activation=activation, weighs_input=lot.random() < 0.3
    )
    dtype = lot.choice((torch.bfloat16, torch.bfloat16, torch.float16))
    routing = Routing(5, 3, *lot.choice([(torch.int32, dtype), (torch.int64, torch.float32)]))
    bias_dtype = lot.choice((None, dtype, torch.float32))
    return Problem(
        card, operation, token_bucket(tokens), 288, 352, dtype, bias_dtype, routing=routing
    )


def sorted_variants():
    """Each rounding on each size of slot. One expert has two slots."""
    lot = random.Random(0)
    for turn, (tokens, rounding) in enumerate(itertools.product(gemm.TILE_TOKENS, ROUNDINGS)):
        rows, gated, down_rows = [(128, True, 256), (128, True, 128), (256, False, 128)][turn % 3]
        problem = drawn_problem(lot, MI355X, rounding, gated, tokens + 3)
        problem = replace(problem, n=288, k=lot.choice((352, 352, 1376)))
        plan = GemmExpertsPlan(
            tokens, rows, lot.choice((1, 1, 2)), down_rows, lot.choice((1, 1, 2))
        )
        yield Variant(problem, plan, tokens + 3)


def unsorted_variants(card):
    """Each rounding on each tiling of the first GEMM. The rest is drawn by lot."""
    lot, tilings = random.Random(1), [each for each in decode.TILINGS if each[0] == 16]

    def half(problem, tiling, staged):
        every = [
            plan
            for waves, splits, depth in itertools.product(
                decode.EXPERT_WAVE_COUNTS, (1, 2), (1, 2, 3)
            )
            if decode.is_valid(problem, plan := DecodePlan(*tiling, waves, splits, depth, staged))
        ]
        return lot.choice(every) if every else None

    for tiling, rounding in itertools.product(tilings, ROUNDINGS):
        gated = (16, 2 * tiling[1], tiling[2]) in tilings and lot.random() < 0.7
        staged = lot.random() < (0.3 if card == MI355X else 0.7)
        tokens = {1: 9, 2: 7, 4: 4, 8: 2}[tiling[2]]
        problem = drawn_problem(lot, card, rounding, gated, tokens)
        problem = replace(problem, n=lot.choice((96, 288)), k=lot.choice((160, 544)))
        second = experts.projections(problem)[1]
        downs = [half(second, each, lot.choice((False, staged))) for each in tilings]
        up = half(problem, tiling, staged) or half(problem, tiling, False)
        yield Variant(problem, DecodeExpertsPlan.of(up, lot.choice([*filter(None, downs)])), tokens)


SORTED = list(sorted_variants())
UNSORTED = [*unsorted_variants(MI355X), *unsorted_variants(MI300X)]


@pytest.mark.parametrize(
    "variant", sample(24, SORTED) + sample(42, UNSORTED[1:] + UNSORTED[:1]), ids=str
)
def test_every_variant_under_awkward_routing(variant):
    assert hip.accepts(variant.problem, variant.plan)
    variant.check()


@pytest.mark.parametrize("tokens", sample(2, [16, 40]))
def test_tokens_that_share_an_expert_share_its_weights_and_padding_reads_none(tokens):
    block, x = Block(SILU, "cpu", 5, 256, 128), oracle.random_input(tokens, 256)
    for expert, reads in ((4, 1), (-1, 0)):
        index = torch.full((tokens, 1), expert)
        index[16:] = -1
        _, launches, packed = check(block, None, x, index, torch.ones(tokens, 1))
        for weight in packed[:3]:
            read = sum(each.bytes_read_from(weight.codes) for each in launches)
            assert read == reads * weight.codes[0].nbytes


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [16, 300])
def test_512_experts(tokens):
    block, x = Block(SILU, "cpu", 512, 32, 32), oracle.random_input(tokens, 32)
    index, weights = oracle_fused.random_routing(tokens, 512, 8)
    index[0, 0], index[1:60, 7] = 511, 0
    _, launches, _ = check(block, None, x, index, weights)
    assert (launches[0].code.name == "mxfp4_sort_pairs") == (tokens > 16)


@pytest.mark.slow
def test_a_sort_of_many_pairs_on_one_expert():
    block, x = Block(SILU, "cpu", 3, 32, 32), oracle.random_input(1100, 32)
    index = torch.tensor([1, 1, 2, 1]).repeat(1100, 1)
    check(block, None, x, index, torch.linspace(0.5, 1, 4400).view(1100, 4))


def test_the_same_bits_in_any_order_and_in_chunks(monkeypatch):
    block, x = Block(SILU, "cpu", 5, 64, 64), oracle.random_input(40, 64)
    routed = torch.full((40, 1), 2), torch.linspace(0.5, 1, 40)[:, None]
    whole, launches, _ = check(block, None, x, *routed)
    monkeypatch.setattr(experts, "SCRATCH_BYTES", 15 * 512)
    y, chunked, _ = check(block, None, x, *routed, seed=1)
    assert torch.equal(y, whole) and len(chunked) == 3 * len(launches)


@pytest.mark.parametrize(
    "operation",
    sample(4, [Operation(W4A4), Operation(W4A8, static_scale=True), Operation(W4A8)]),
    ids=label,
)
def test_an_intermediate_that_overflows_spoils_only_its_own_token(operation):
    block = Block(operation._replace(activation=ACTIVATIONS["relu2"]), "cpu", 2, 64, 288)
    block.up.scales[1, 200], block.gate.scales[1, 200] = 140, 140
    block.gate.packed[1, 200], block.up.packed[1, 200] = 0x77, 0x77
    x = oracle.random_input(40, 64, torch.float16).abs()
    index, weights = (torch.arange(40) == 17).long()[:, None], torch.ones(40, 1)
    problem = problem_of(block, x, index, weights)
    y, _ = launch(problem, None, x, block.packed(), index, weights)
    others = torch.arange(40) != 17
    assert y[17].isnan().all()
    block.assert_matches(y[others], x[others], index[others], weights[others])


@pytest.mark.parametrize(
    ("operation", "launches"),
    [
        (Operation(W4A16), "sort up down combine"),
        (Operation(W4A16, rotate=True), "sort stage up down combine"),
        (Operation(W4A4), "sort stage up down combine"),
        (Operation(W4A8, static_scale=True), "sort stage up down combine"),
        (Operation(W4A8), "sort stage up stage_down down combine"),
    ],
)
def test_the_first_gemm_rounds_its_output_unless_that_needs_the_whole_token(operation, launches):
    operation = operation._replace(activation=SILU.activation)
    problem = Problem(MI355X, operation, 8192, 256, 7168, routing=Routing(257, 9))
    assert list(hip.steps(problem, hip.plan(problem))) == launches.split()
    assert experts.chunk_tokens(problem) >= 8192, "one round of launches reads the weights once"
