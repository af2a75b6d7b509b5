"""The grouped kernels, run as machine code in the emulator."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_linear.kernels import triton as backend
from mxfp4_linear.kernels.hardware import H100, MI300X, MI355X
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Problem, Routing, Unsupported
from mxfp4_linear.kernels.triton import grouped_plans, steps
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, W4A8, W4A16, Operation
from tests import oracle, oracle_fused
from tests.emulator import emulate
from tests.kernels.triton import fused, harness

VARIANTS = [
    (each, variant) for each in (MI355X, MI300X) for variant in fused.grouped_variants(each)
]
SAMPLE = [
    "gfx950-w4a4-32x64x256-sorted",
    "gfx950-w4a8-16x64x256-unsorted",
    "gfx950-w4a16-16x64x256-unsorted",
    "gfx942-w4a8-16x64x256-sorted",
]
NAMES = [f"{architecture.name}-{variant}" for architecture, variant in VARIANTS]
SILU = Operation(W4A16, activation=ACTIVATIONS["silu"])


@pytest.mark.parametrize("name", [harness.slow_if(name not in SAMPLE, name) for name in NAMES])
def test_variant_matches_under_awkward_routing(name):
    number = NAMES.index(name)
    architecture, variant = VARIANTS[number]
    with emulate(architecture, seed=number, scale_255=1.0) as device:
        fused.check_grouped_variant(architecture, variant, "cpu", number)
    harness.assert_no_spills(device)
    assert variant.plan.sorts or len(device.launches) == 3


@pytest.mark.slow
@pytest.mark.parametrize("sorts", [False, True])
@pytest.mark.parametrize("static_scale", [False, True])
@pytest.mark.parametrize("weighs_input", [False, True])
def test_inputs_that_differ_by_expert_with_no_gate(sorts, static_scale, weighs_input):
    activation = ACTIVATIONS["relu2_no_mul"]
    operation = Operation(W4A8, False, static_scale, activation, weighs_input=weighs_input)
    plan = next(
        each.plan
        for each in fused.grouped_variants(MI355X)
        if each.scheme == "w4a8" and each.plan.sorts == sorts
    )
    x, routed = oracle.random_input(7, 64), fused.awkward_routing(7)
    with emulate():
        fused.Block(operation, "cpu", 5, 64, 32).check(MI355X, plan, x, *routed)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [16, 130])
def test_512_experts(tokens):
    block, x = fused.Block(SILU, "cpu", 512, 32, 32), oracle.random_input(tokens, 32)
    index, weights = oracle_fused.random_routing(tokens, 512, 8)
    index[0, 0], index[1:60, 7] = 511, 0
    with emulate() as device:
        block.check(MI355X, None, x, index, weights)
    assert (device.launches[0].code.name == "mxfp4_sort") == (tokens > 16)


def test_all_tokens_on_one_expert_give_the_same_bits_in_any_order_and_in_chunks(monkeypatch):
    block, x = fused.Block(SILU, "cpu", 5, 64, 64), oracle.random_input(40, 64)
    routed = torch.full((40, 1), 2), torch.linspace(0.5, 1, 40)[:, None]
    with emulate(seed=0):
        whole = block.check(MI355X, None, x, *routed)
    monkeypatch.setattr(grouped_plans, "SCRATCH_BYTES", 15 * 256)
    with emulate(seed=1) as device:
        assert torch.equal(block.check(MI355X, None, x, *routed), whole)
    assert len(device.launches) == 3 * 4


@pytest.mark.parametrize("tokens", [harness.slow_if(True, 16), 40])
def test_tokens_that_share_an_expert_share_its_weights_and_padding_reads_none(tokens):
    block, x = fused.Block(SILU, "cpu", 5, 64, 64), oracle.random_input(tokens, 64)
    packed, weights = block.packed(), torch.ones(tokens, 1)
    for expert, reads in ((4, 1), (-1, 0)):
        index = torch.full((tokens, 1), expert)
        index[16:] = -1
        with emulate() as device:
            y = block.launcher(MI355X, None, x, index, weights)(x, packed, index, weights)
        block.assert_matches(y, x, index, weights)
        read = sum(launch.bytes_read_from(packed.down.codes) for launch in device.launches)
        assert read == reads * packed.down.codes[0].nbytes


@given(
    architecture=st.sampled_from([MI355X, MI300X, H100]),
    scheme=st.sampled_from(list(SCHEMES.values())),
    tokens=st.sampled_from(TOKEN_BUCKETS),
    sizes=st.tuples(st.integers(1, 512), st.integers(1, 512)),
    routing=st.tuples(st.integers(1, 512), st.integers(1, 32)).map(lambda pair: Routing(*pair)),
)
def test_plans_are_tested_ones_and_few_tokens_take_three_launches(
    architecture, scheme, tokens, sizes, routing
):
    operation = SILU._replace(scheme=scheme)
    problem = Problem(architecture, operation, tokens, *(32 * s for s in sizes), routing=routing)
    for plan in backend.candidates(problem):
        assert backend.accepts(problem, plan)
        assert (scheme.name, plan) in fused.grouped_variants(architecture)
        assert not backend.accepts(replace(problem, routing=None), plan)
    if tokens <= 16:
        assert list(steps.steps_of(problem, backend.plan(problem))) == ["up", "down", "combine"]


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
@pytest.mark.parametrize("block", [(256, 7168, 257, 9), (2048, 7168, 256, 8), (2880, 2880, 128, 4)])
def test_a_prefill_of_8192_tokens_is_one_chunk(scheme, block):
    operation = SILU._replace(scheme=scheme, static_scale=scheme.scales_tokens)
    problem = Problem(MI355X, operation, 8192, *block[:2], routing=Routing(*block[2:]))
    assert grouped_plans.chunk_tokens(problem) >= 8192


def test_a_token_too_large_for_the_scratch_is_refused():
    problem = Problem(MI355X, SILU, 1, 2**22, 2**22, routing=Routing(256, 256))
    with pytest.raises(Unsupported, match=r"256 of 256 experts .* 2 GiB of scratch"):
        backend.plan(problem)
