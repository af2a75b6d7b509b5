"""What only a GPU shows: graphs, streams, threads and 64-bit offsets."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mxfp4_linear import warm_up
from mxfp4_linear.kernels.dispatch.choose import backend_module
from mxfp4_linear.kernels.runtime.compiler import Compiler
from tests import oracle
from tests.oracle import random_input, random_weight


def capture(function):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result


@pytest.mark.parametrize("tokens", [4, 64, 300])
def test_replays_of_two_layers_equal_eager_calls(gpu_backend, scheme, tokens):
    first = gpu_backend.layer(*random_weight(1024, 4096), scheme=scheme)
    second = gpu_backend.layer(*random_weight(512, 1024), scheme=scheme)
    x = random_input(tokens, 4096, device="cuda")
    graph, y = capture(lambda: second(first(x)))
    for _ in range(100):
        x.normal_()
        graph.replay()
        hidden = first(x)
        torch.cuda.synchronize()  # so that the expected value owes nothing to overlapped launches
        assert torch.equal(y, second(hidden))


@pytest.mark.parametrize("tokens", [7, 70, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale_bytes", [(120, 123), (60, 122), (90, 140)])
def test_a_graph_follows_new_weights_of_any_range(gpu_backend, scheme, tokens, dtype, scale_bytes):
    layer = gpu_backend.layer(*random_weight(100, 704), scheme=scheme)
    x = random_input(tokens, 704, dtype, device="cuda")
    x[0, 32:] = 0  # this token sees one block of each row, however small
    graph, y = capture(lambda: layer(x))
    plan = layer.plan(tokens, dtype)
    bits, product = oracle.sum_bits_of(plan, scheme), oracle.product_of(plan, scheme)
    packed, scales = random_weight(100, 704, seed=3, scale_bytes=scale_bytes)
    layer.load_state_dict({"weight": packed, "weight_scale": scales})
    graph.replay()
    oracle.assert_matches(y, x, packed, scales, scheme=scheme, sum_bits=bits, product=product)


@pytest.mark.parametrize("tokens", [4, 64])
def test_threads_on_their_own_streams(gpu_backend, scheme, tokens):
    layer = gpu_backend.layer(*random_weight(1024, 4096), scheme=scheme)
    inputs = [random_input(tokens, 4096, seed=seed, device="cuda") for seed in range(4)]
    expected = [layer(x) for x in inputs]
    torch.cuda.synchronize()

    def agrees(x, y):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(result, y) for result in [layer(x) for _ in range(20)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, inputs, expected))


@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [(32769, 65536, 32), (65600, 32, 32768), (2, 262400, 32768), (40, 262400, 32768)],
    ids=["output", "input", "weights-decode", "weights-batch"],
)
def test_offsets_past_two_to_the_31(gpu_backend, scheme, tokens, n, k):
    if torch.cuda.mem_get_info()[1] < 40 << 30:
        pytest.skip("needs a 40 GB card")
    packed = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    scales = torch.randint(118, 124, (n, k // 32), dtype=torch.uint8, device="cuda")
    layer = gpu_backend.layer(packed, scales, scheme=scheme)
    packed, scales = packed[-64:].clone(), scales[-64:].clone()
    x = torch.randn(tokens, k, dtype=torch.bfloat16, device="cuda")
    corner, bits = layer(x)[-8:, -64:].clone(), oracle.sum_bits_of(layer.plan(tokens), scheme)
    x, layer = x[-8:].clone(), None
    torch.cuda.empty_cache()
    oracle.assert_matches(corner, x, packed, scales, scheme=scheme, sum_bits=bits)


def test_nothing_compiles_or_loads_after_warm_up(gpu_backend, scheme, monkeypatch):
    import triton

    layer = gpu_backend.layer(*random_weight(96, 512), scheme=scheme)
    warm_up(layer)

    def refuse(*arguments, **options):
        pytest.fail("a kernel was prepared while serving")

    monkeypatch.setattr(backend_module(gpu_backend.name), "prepare", refuse)
    monkeypatch.setattr(Compiler, "cached", refuse)
    monkeypatch.setattr(triton.compiler.compiler.CompiledKernel, "__init__", refuse)
    x = random_input(4096, 512, device="cuda")
    assert all(layer(x[:tokens]).shape == (tokens, 96) for tokens in range(1, 4097))
