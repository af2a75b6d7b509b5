"""Every tiling that dispatch chooses, forced onto a small ragged shape on the GPU."""

import itertools
from dataclasses import replace

import pytest
import torch

from mxfp4_linear.kernels import cuda
from mxfp4_linear.kernels.cuda import launch
from mxfp4_linear.kernels.cuda.plans import (
    DecodePlan,
    GemmPlan,
    PrefillPlan,
    ScratchSplitPlan,
    StreamKPrefillPlan,
    WholeTokensPlan,
)
from mxfp4_linear.kernels.cuda.stream_plan import StreamPlan
from mxfp4_linear.kernels.cuda.traits import streams_input, whole_token_steps
from mxfp4_linear.kernels.hardware import H100
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.operation import W4A4, W4A8, W4A16, Operation
from mxfp4_linear.weights.packed import PackedWeight
from tests import oracle
from tests.kernels.cuda.plans import DEVICE, FLAVOURS, best_of_kind, chosen_plans

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
K = 2848  # 23 steps, the last of one block: no split or chunk comes out even


def check(problem, plan, tokens, n, k=K, on_the_float8_grid=False, **precision):
    k = next(k for k in itertools.count(k, 128) if plan.split(k).count == plan.k_parts)
    packed, scales = oracle.random_weight(n, k, device=DEVICE)
    x = oracle.random_input(tokens, k, problem.dtype, device=DEVICE)
    # A row that no operand type holds, so that the repair runs too.
    scales[n - 1, 0], packed[: n - 1, :16], x[0, 1:32] = 160, 0, 0
    if on_the_float8_grid:
        x = (16 * x).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)
        x[:, 0] = 448
    bias = torch.randn(n, generator=torch.Generator().manual_seed(2)).to(DEVICE)
    # So few SMs make every block walk through several tiles.
    problem = replace(problem, architecture=replace(H100, compute_units=3))
    problem = replace(problem, n=n, k=k, bias_dtype=bias.dtype)
    if isinstance(plan, WholeTokensPlan):
        plan = replace(plan, chunk_steps=whole_token_steps(problem))
    if isinstance(plan, StreamPlan | StreamKPrefillPlan):
        plan = replace(plan, blocks=4 if tokens > plan.tokens else 11)
    run, weight = cuda.prepare(problem, plan, DEVICE), PackedWeight.from_plain(packed, scales)
    scheme, rotate = problem.operation.scheme, problem.operation.rotate

    def compare(**precision):
        y = run(x, weight, bias)
        oracle.assert_matches(y, x, packed, scales, bias, scheme.name, rotate, **precision)

    compare(**(precision or {"sum_bits": oracle.sum_bits_of(plan, scheme.name)}))
    if not scheme.scales_tokens:
        # A token that E5M2 cannot hold takes the whole call off the FP8 instructions.
        x[tokens - 1, 0] = 2.0**15
        x[tokens - 1, 32:64] *= 2.0**-20
        in_one_slab = tokens * k < launch.SCRATCH_BYTES
        compare(sum_bits=20 if in_one_slab else oracle.sum_bits_of(plan))


@pytest.mark.parametrize(
    ("problem", "plan"),
    [
        pytest.param(*case, id=f"{flavour}-{name}")
        for flavour in FLAVOURS
        for name, case in chosen_plans(H100, flavour).items()
    ],
)
def test_matches_the_reference(problem, plan):
    k = K
    if isinstance(plan, WholeTokensPlan):  # no longer than it was planned for, or it would not fit
        tokens, k = plan.tokens * 7 // 8, min(K, problem.k - 96)
    elif isinstance(plan, DecodePlan):
        plan, tokens = replace(plan, chunk_steps=min(plan.chunk_steps, 5)), plan.tokens * 7 // 8
    else:
        tokens = 2 * plan.tokens + 3
    check(
        problem,
        plan,
        max(tokens, 1),
        n=2 * plan.rows + (24 if isinstance(plan, PrefillPlan) else 20),
        k=k,
    )


@pytest.mark.parametrize(("tile_tokens", "tokens"), [(8, 5), (16, 16), (24, 17), (32, 31)])
@pytest.mark.parametrize(
    ("row_warps", "k_warps", "splits"), [(1, 8, 1), (3, 5, 2), (2, 2, 2), (14, 1, 4)]
)
def test_the_decode_kernel_may_start_before_x_has_arrived(
    tile_tokens, tokens, row_warps, k_warps, splits
):
    problem = Problem(H100, Operation(W4A16), tile_tokens, 100, K)
    tiling = {"row_warps": row_warps, "k_warps": k_warps, "splits": splits, "depth": 2}
    plan = replace(
        best_of_kind(problem, DecodePlan, tiles=1), chunk_steps=23 // splits + 1, **tiling
    )
    assert streams_input(problem, plan)
    check(problem, plan, tokens, n=100)


@pytest.mark.parametrize("flavour", ["w4a4", "w4a8", "w4a4-wide-rows"])
def test_tokens_beyond_the_scratch_limit_run_in_slabs(flavour, monkeypatch):
    monkeypatch.setattr(launch, "SCRATCH_BYTES", 1 << 20)
    problem = Problem(H100, tokens=1024, n=4095, k=K, **FLAVOURS[flavour])
    check(problem, cuda.plan(problem), tokens=1000, n=301)


@pytest.mark.parametrize(
    ("tokens", "row_warps", "k_warps"), [(24, 4, 4), (112, 12, 1), (256, 4, 2)]
)
def test_wide_tokens_have_room_beside_the_shortest_queues(tokens, row_warps, k_warps):
    problem = Problem(H100, Operation(W4A4), tokens, 1024, 8192)
    plan = GemmPlan(tokens, 1, row_warps, k_warps, 1, 1, 0, True, stages=2, float8=True)
    assert cuda.accepts(problem, plan)
    check(problem, plan, tokens - 3, n=200)


PREFILL = Problem(H100, Operation(W4A4), 4096, 4096, 4096)


def cut_unless_repaired(inputs, weight):
    """Over a short K the hardware's cuts do not average out, so the reference makes them too."""
    sums, exact = oracle.hopper_float8_product(inputs, weight), oracle.exact_product(inputs, weight)
    sums[:, -1] = exact[:, -1]
    return sums


EXACT_CUTS = {"on_the_float8_grid": True, "product": cut_unless_repaired, "sum_bits": 20}


@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [
        (1, 8, 64),  # one step, and nothing for the second warpgroup
        (17, 136, 256),
        (129, 1032, 128),  # the decoding warpgroups take alternate tiles
        (256, 512, 384),
        (1300, 296, 672),  # a second band of tiles
    ],
)
@pytest.mark.parametrize(("dtype", "rotate"), [(torch.bfloat16, False), (torch.float16, True)])
@pytest.mark.parametrize("kind", [PrefillPlan, StreamKPrefillPlan])
def test_the_prefill_kernel_takes_any_shape(tokens, n, k, dtype, rotate, kind):
    problem = replace(PREFILL, dtype=dtype, operation=Operation(W4A4, rotate))
    assert isinstance(cuda.plan(problem), PrefillPlan)
    plan = replace(best_of_kind(problem, kind, tokens=256), prefetch=int(rotate))
    check(problem, plan, tokens, n, k, product=cut_unless_repaired, sum_bits=20)


def test_a_slab_of_the_prefill_kernel_stores_only_its_own_tokens(monkeypatch):
    monkeypatch.setattr(launch, "SCRATCH_BYTES", 1 << 20)
    check(PREFILL, cuda.plan(PREFILL), tokens=1000, n=296)


@pytest.mark.parametrize(("tokens", "n"), [(1, 1), (17, 33), (100, 301), (250, 640)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_from_scratch_memory_take_any_shape(tokens, n, dtype):
    problem = Problem(H100, Operation(W4A16), 112, 5120, 25600, dtype)
    check(problem, best_of_kind(problem, ScratchSplitPlan), tokens, n)


@pytest.mark.parametrize("kind", [GemmPlan, PrefillPlan, StreamPlan])
def test_w4a8_loses_only_what_the_fp8_instructions_cut(kind):
    problem = Problem(H100, Operation(W4A8), 256, 28672, 4096)
    check(problem, best_of_kind(problem, kind), 130, 296, 672, **EXACT_CUTS)


@pytest.mark.parametrize("flavour", ["w4a16", "w4a8"])
@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [
        (1, 1, 64),  # one chunk for all blocks
        (17, 33, 2848),  # one tile, cut among all blocks
        (64, 1536, 544),  # whole waves and then a shared one
        (1300, 200, 288),  # a second band of tiles
    ],
)
def test_stream_k_takes_any_shape(flavour, tokens, n, k):
    problem = Problem(H100, tokens=64, n=57344, k=8192, **FLAVOURS[flavour])
    plan = best_of_kind(problem, StreamPlan, stream_k=True, tokens=64, tiles=1, row_warps=8)
    check(problem, plan, tokens, n, k, **(EXACT_CUTS if plan.float8 else {}))


@pytest.mark.parametrize("flavour", ["w4a16", "w4a8"])
@pytest.mark.parametrize(
    ("tile_tokens", "row_warps", "k_warps", "splits"),
    [(16, 4, 4, 2), (48, 4, 2, 3), (32, 8, 2, 1), (80, 12, 1, 4)],
)
@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [
        (1, 1, 64),  # most teams have neither inputs nor outputs
        (43, 200, 2336),  # a last chunk of one team's scales
    ],
)
@pytest.mark.parametrize("prefetch", [0, 1])
def test_teams_take_any_shape(
    flavour, tile_tokens, row_warps, k_warps, splits, tokens, n, k, prefetch
):
    problem = Problem(H100, tokens=tile_tokens, n=1024, k=16384, **FLAVOURS[flavour])
    tiling = {"tiles": 1, "row_warps": row_warps, "k_warps": k_warps, "splits": splits}
    plan = replace(
        best_of_kind(problem, StreamPlan, tokens=tile_tokens, **tiling), prefetch=prefetch
    )
    check(problem, plan, tokens, n, k, **(EXACT_CUTS if plan.float8 else {}))


@pytest.mark.parametrize("kind", [GemmPlan, PrefillPlan, StreamPlan])
def test_a_kernel_that_starts_early_waits_for_new_weights(kind):
    """Ours are the only kernels here that let the next one start early, so one writes the codes."""
    problem = Problem(H100, Operation(W4A8), 128, 256, 512)
    writer_problem = Problem(H100, Operation(W4A16), 1, 32768, 8192)
    run = cuda.prepare(problem, best_of_kind(problem, kind), DEVICE)
    write = cuda.prepare(writer_problem, cuda.plan(writer_problem), DEVICE)
    source = PackedWeight.from_plain(*oracle.random_weight(32768, 8192, device=DEVICE))
    weight = PackedWeight.from_plain(*oracle.random_weight(256, 512, device=DEVICE))
    x = oracle.random_input(128, 512, device=DEVICE)
    seeds = oracle.random_input(2, 8192, device=DEVICE)

    def write_and_run(seed):
        codes = write(seed[None], source, None).view(torch.uint8).view_as(weight.codes)
        written = PackedWeight(codes, *weight.tensors[1:], 256, 512, weight.spread)
        return written, run(x, written, None)

    write_and_run(seeds[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        written, y = write_and_run(seeds[0])
    for _ in range(2):
        seeds.copy_(seeds.flip(0))
        graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(y, run(x, written, None))
