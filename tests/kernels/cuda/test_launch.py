"""What the launcher tells the kernels, recorded in place of a GPU."""

import itertools
from ctypes import c_void_p
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mxfp4_linear.kernels import cuda
from mxfp4_linear.kernels.cuda import launch
from mxfp4_linear.kernels.cuda.call import Call
from mxfp4_linear.kernels.hardware import H100
from mxfp4_linear.kernels.problem import Fused, Problem, Routing, token_bucket
from mxfp4_linear.kernels.runtime import nvidia
from mxfp4_linear.operation import SCHEMES, W4A4, W4A8, Operation
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts
from tests import oracle, oracle_fused
from tests.kernels.cuda.plans import SILU

N, K = 96, 1024


@pytest.fixture
def record(monkeypatch):
    record = SimpleNamespace(calls=[], kernels=[], allocated=[], freed=[])

    def load(program, problem, device_index):
        def bind(stream, blocks, threads, shared, overlap, cluster):
            assert blocks % cluster == 0

            def run(arguments):
                record.kernels.append(program.name.removeprefix("mxfp4_"))
                fields = Call.from_buffer_copy(
                    Call.from_address(c_void_p.from_buffer(arguments).value)
                )
                is_again = fields.has_wide_tokens and "e5m2" not in program.headers["wgmma.h"]
                if record.kernels[-1] in ("decode", "gemm", "stream") and not is_again:
                    record.calls.append(fields)

            return run

        return SimpleNamespace(bind=bind)

    monkeypatch.setattr(launch, "load", load)
    monkeypatch.setattr(launch, "current_stream", lambda index: 0)
    monkeypatch.setattr(launch, "SCRATCH_BYTES", 1 << 20)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(nvidia, "tensor_map", lambda *arguments: b"")
    monkeypatch.setattr(nvidia, "allocate", lambda size, _: record.allocated.append(size) or 4096)
    monkeypatch.setattr(torch.cuda, "caching_allocator_delete", record.freed.append)
    return record


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("tokens", [3, 33, 100, 257, 700, 1025, 9001])
@pytest.mark.parametrize("planned_n", [N, 28672])
def test_tiles_cover_each_token_once_within_the_scratch_limit(record, scheme, tokens, planned_n):
    problem = Problem(H100, Operation.named(scheme), token_bucket(tokens), N, K)
    plan, x = cuda.plan(replace(problem, n=planned_n)), torch.empty(tokens, K, dtype=torch.bfloat16)
    weight = PackedWeight.from_plain(*oracle.random_weight(N, K))
    y = cuda.prepare(problem, plan, torch.device("cuda", 0))(x, weight, None)

    covered = []
    for call in record.calls:
        first, count, height = (call.x - x.data_ptr()) // (2 * K), call.tokens, call.tile_tokens
        assert call.y == y.data_ptr() + 2 * N * first
        tiles = [range(count)[at : at + height] for at in range(0, count, height)]
        assert height <= plan.tokens
        assert len(tiles) == -(-count // plan.tokens)  # as the kernel counts them
        covered += [first + token for tile in tiles for token in tile]
    assert covered == list(range(tokens))
    plans = [each for _, each in plan.projections(problem)]
    partial_sums = max(
        each.blocks * (each.rows * each.tokens + 64) * 4 if getattr(each, "stream_k", 0) else 0
        for each in plans
    )
    limit = launch.SCRATCH_BYTES * len(plans) + partial_sums
    assert all(size <= limit for size in record.allocated)
    assert len(record.freed) == len(record.allocated)


def test_a_remembered_launch_is_not_used_for_other_tensors(record):
    problem = Problem(H100, Operation(W4A4), 64, N, K)
    launcher = cuda.prepare(problem, cuda.plan(problem), torch.device("cuda", 0))
    weights = [PackedWeight.from_plain(*oracle.random_weight(N, K)) for _ in range(2)]
    x = torch.empty(64, K, dtype=torch.bfloat16)
    for weight, inputs in itertools.product(weights * 2, (x, x[:60], x[4:])):
        y = launcher(inputs, weight, None)
        tensors = inputs, weight.codes, weight.scales, weight.row_ranges
        call = record.calls[-1]
        assert (call.x, *call.weight) == (*(each.data_ptr() for each in tensors), 0)
        assert (call.y, call.tokens) == (y.data_ptr(), len(inputs))


@pytest.mark.parametrize("has_halves", [False, True])
@pytest.mark.parametrize("tokens", [2, 2500])
def test_each_tensor_of_a_fused_call_is_in_its_field(record, tokens, has_halves):
    operation = Operation(W4A8, static_scale=True, activation=SILU, norm=True, residual=True)
    problem = Problem(H100, operation, token_bucket(tokens), N, K, bias_dtype=torch.float32)
    both = PackedWeight.from_plain(*oracle.random_weight(2 * N, K), torch.ones(1))
    (gate, up), biases = both.halves(), torch.empty(2, N)
    x, residual, total = torch.empty(3, tokens, K, dtype=torch.bfloat16)
    launcher = cuda.prepare(problem, cuda.plan(problem), torch.device("cuda", 0))
    norm = torch.empty(K, dtype=torch.bfloat16), 0.25, residual, total
    if has_halves:
        y = launcher(x, both, biases.flatten(), Fused(None, None, *norm))
    else:
        y = launcher(x, up, biases[1], Fused(gate, biases[0], *norm))
    first = 0
    for call in record.calls:
        by_token = call.x, call.y, call.residual, call.new_residual
        assert by_token == tuple(each[first].data_ptr() for each in (x, y, residual, total))
        fixed = *up[:3], biases[1], *gate[:3], biases[0], both.input_scale, norm[0]
        found = *call.weight, *call.gate, call.input_scale, call.norm_weight, call.epsilon
        assert found == (*(each.data_ptr() for each in fixed), 0.25)
        first += call.tokens
    assert (first, y.shape, len(record.calls) > 1) == (tokens, (tokens, N), tokens > 2)


def run_experts(tokens):
    operation, routing = Operation(W4A8, activation=SILU), Routing(8, 2)
    problem = Problem(H100, operation, token_bucket(tokens), N, K, routing=routing)
    stack = PackedWeight.from_plain_stack(*oracle_fused.random_stack(8, N, K)[:2])
    x, choices = (
        torch.empty(tokens, K, dtype=torch.bfloat16),
        oracle_fused.random_routing(tokens, 8, 2),
    )
    launcher = cuda.prepare(problem, cuda.plan(problem), torch.device("cuda", 0))
    launcher(x, PackedExperts(stack, stack, stack), *choices)
    return x, choices[0]


def test_a_few_tokens_take_three_launches_and_no_sort(record):
    run_experts(2)
    assert record.kernels == ["decode", "decode", "combine"]


def test_chunks_of_experts_cover_each_pair_once(record, monkeypatch):
    monkeypatch.setattr(launch, "EXPERTS_SCRATCH_BYTES", 1 << 20)
    x, index = run_experts(1000)
    first = 0
    for gate_up, down in zip(record.calls[::2], record.calls[1::2], strict=True):
        assert (gate_up.x, down.x) == (x[first].data_ptr(), gate_up.y)
        assert gate_up.top_k_index == down.top_k_index == index[first].data_ptr()
        first += gate_up.tokens // 2
    assert first == 1000 and len(record.calls) > 2


@pytest.fixture
def graph(record, monkeypatch):
    """A capture whose last node is its last kernel."""
    graph = SimpleNamespace(number=object())
    monkeypatch.setattr(launch, "SCRATCH_BYTES", 64 << 20)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(
        nvidia, "capture_end", lambda _: nvidia.Node(graph.number, len(record.kernels))
    )
    return graph


def run_layer(weight, tokens=16):
    problem = Problem(H100, Operation(W4A8), tokens, weight.n, weight.k)
    launcher = cuda.prepare(problem, cuda.plan(problem), torch.device("cuda", 0))
    return launcher(torch.empty(tokens, weight.k, dtype=torch.bfloat16), weight, None)


def test_a_call_reads_its_weights_early_only_straight_after_one_of_ours(record, graph):
    weight = PackedWeight.zeros(N, K, torch.device("cpu"))
    run_layer(weight), run_layer(weight)
    record.kernels.append("foreign")
    run_layer(weight), run_layer(weight)
    graph.number = object()
    run_layer(weight)
    assert [call.follows_our_call for call in record.calls] == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("part", ["codes", "scales"])
def test_a_call_waits_for_weights_that_the_one_before_writes(record, graph, part):
    weight = PackedWeight.zeros(N, K, torch.device("cpu"))
    old = getattr(weight, part)
    written = run_layer(PackedWeight.zeros(2048, K, torch.device("cpu"))).view(torch.uint8)
    run_layer(weight._replace(**{part: written.flatten()[-old.numel() :].view_as(old)}))
    assert not record.calls[-1].follows_our_call
