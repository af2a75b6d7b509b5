"""Every tiling that dispatch chooses, forced onto a small ragged shape on the GPU."""

import itertools
from dataclasses import replace

import pytest
import torch

from mxfp4_linear.format import quantize
from mxfp4_linear.kernels import cuda
from mxfp4_linear.kernels.cuda import launch
from mxfp4_linear.kernels.cuda.decode import DecodePlan, WholeTokensPlan, whole_token_steps
from mxfp4_linear.kernels.cuda.gemm import GemmPlan, ScratchSplitPlan
from mxfp4_linear.kernels.cuda.stream import StreamPlan
from mxfp4_linear.kernels.hardware import H100
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.operation import W4A4, W4A8, W4A16, Operation
from mxfp4_linear.weights.packed import PackedWeight
from tests import oracle
from tests.kernels.cuda.plans import DEVICE, FLAVOURS, best_of_kind, chosen_plans

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
K = 2848  # 23 steps, the last of one block: no split or chunk comes out even


def check(problem, plan, tokens, n, k=K):
    k = next(k for k in itertools.count(k, 128) if plan.split(k).count == plan.k_parts)
    packed, scales = oracle.random_weight(n, k, device=DEVICE)
    x = oracle.random_input(tokens, k, problem.dtype, device=DEVICE)
    # A row that no operand type holds, so that the repair runs too.
    scales[n - 1, 0], packed[: n - 1, :16], x[0, 1:32] = 160, 0, 0
    bias = torch.randn(n, generator=torch.Generator().manual_seed(2)).to(DEVICE)
    # So few SMs make every block walk through several tiles.
    problem = replace(problem, architecture=replace(H100, compute_units=3))
    problem = replace(problem, n=n, k=k, bias_dtype=bias.dtype)
    if isinstance(plan, WholeTokensPlan):
        plan = replace(plan, chunk_steps=whole_token_steps(problem))
    if isinstance(plan, StreamPlan):
        blocks = 4 if tokens > plan.tokens else 11
        plan = replace(plan, blocks=blocks, tma_stores=plan.tma_stores and n % 8 == 0)
    run, weight = cuda.prepare(problem, plan, DEVICE), PackedWeight.from_plain(packed, scales)
    scheme, rotate = problem.operation.scheme, problem.operation.rotate

    def compare(rows=slice(None)):
        y, product = run(x, weight, bias)[rows], oracle.product_of(plan, scheme.name)
        oracle.assert_matches(
            y, x[rows], packed, scales, bias, scheme.name, rotate, product=product
        )

    compare()
    if not scheme.scales_tokens:
        # A token that E5M2 cannot hold makes its chunk of tokens run again, on bfloat16.
        x[tokens - 1, 0] = 2.0**15
        x[tokens - 1, 32:64] *= 2.0**-20
        compare(slice(None if tokens * k < launch.SCRATCH_BYTES else -8, None))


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
        n=2 * plan.rows + (24 if getattr(plan, "tma_stores", False) else 20),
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
    assert plan.streams_input(problem)
    check(problem, plan, tokens, n=100)


@pytest.mark.parametrize("flavour", ["w4a4", "w4a8", "w4a4-wide-rows"])
@pytest.mark.parametrize("n", [296, 301])
def test_tokens_beyond_the_scratch_limit_run_in_chunks(flavour, n, monkeypatch):
    monkeypatch.setattr(launch, "SCRATCH_BYTES", 1 << 20)
    problem = Problem(H100, tokens=1024, n=4096, k=K, **FLAVOURS[flavour])
    check(problem, best_of_kind(problem, StreamPlan, stream_k=False), tokens=1000, n=n)


@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [
        (1, 8, 64),  # one step, and nothing for the second warpgroup
        (17, 136, 256),
        (129, 1032, 800),  # a second run of one chunk
        (256, 512, 1536),  # whole runs
        (1300, 296, 2400),  # a second band of tiles
    ],
)
@pytest.mark.parametrize(
    ("operation", "dtype"), [(Operation(W4A8), torch.bfloat16), (Operation(W4A4, True), torch.half)]
)
@pytest.mark.parametrize("stream_k", [False, True])
def test_the_tallest_tiles_take_any_shape(tokens, n, k, operation, dtype, stream_k):
    problem = Problem(H100, operation, 4096, 4096, 4096, dtype)
    plan = best_of_kind(problem, StreamPlan, tokens=192, float8=True, stream_k=stream_k)
    assert plan.tma_stores
    check(problem, replace(plan, prefetch=int(operation.rotate)), tokens, n, k)


@pytest.mark.parametrize("tokens", [16, 128, 1024])
@pytest.mark.parametrize("draw", [torch.ones, torch.rand, torch.randn])
def test_products_of_one_sign_stay_within_one_percent(tokens, draw):
    """Unbounded, the tensor cores' sum would be a third too small."""
    torch.manual_seed(0)
    problem = Problem(H100, Operation(W4A8), tokens, 1024, 28672)
    packed, scales = quantize(draw(problem.n, problem.k, device=DEVICE).abs())
    x = draw(tokens, problem.k, device=DEVICE).abs().bfloat16()
    run = cuda.prepare(problem, best_of_kind(problem, StreamPlan), DEVICE)
    y = run(x, PackedWeight.from_plain(packed, scales), None)
    exact = oracle.effective_input(x, "w4a8") @ oracle.decode(packed, scales).T
    assert (y / exact - 1).abs().max() < 0.01


@pytest.mark.parametrize(("tokens", "n"), [(1, 1), (17, 33), (100, 301), (250, 640)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_from_scratch_memory_take_any_shape(tokens, n, dtype):
    problem = Problem(H100, Operation(W4A16), 112, 5120, 25600, dtype)
    check(problem, best_of_kind(problem, ScratchSplitPlan), tokens, n)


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
    check(problem, plan, tokens, n, k)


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
    check(problem, plan, tokens, n, k)


@pytest.mark.usefixtures("adjacent_calls")
@pytest.mark.parametrize(
    ("kind", "scheme", "tokens"),
    [(GemmPlan, W4A4, 128), (StreamPlan, W4A8, 128), (StreamPlan, W4A8, 16)],
)
def test_a_kernel_that_starts_early_waits_for_new_weights(kind, scheme, tokens):
    """Ours are the only kernels here that let the next one start early, so one writes the codes."""
    problem = Problem(H100, Operation(scheme), tokens, 256, 512)
    writer_problem = Problem(H100, Operation(W4A16), 1, 32768, 8192)
    run = cuda.prepare(problem, best_of_kind(problem, kind), DEVICE)
    write = cuda.prepare(writer_problem, cuda.plan(writer_problem), DEVICE)
    source = PackedWeight.from_plain(*oracle.random_weight(32768, 8192, device=DEVICE))
    weight = PackedWeight.from_plain(*oracle.random_weight(256, 512, device=DEVICE))
    x = oracle.random_input(tokens, 512, device=DEVICE)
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
