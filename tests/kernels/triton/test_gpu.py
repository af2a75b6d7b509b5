"""The kernels on a real GPU. Off gfx950 they convert to FP4 and back in software."""

import pytest
import torch

from mxfp4_linear import MXFP4Linear
from mxfp4_linear.kernels import triton as backend
from mxfp4_linear.kernels.hardware import H100, architecture_of
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime import workspace
from mxfp4_linear.operation import Operation
from mxfp4_linear.weights.packed import PackedWeight
from tests import oracle
from tests.kernels.triton import harness

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_memory")]

# Dispatch multiplies FP4 by FP4 only where the hardware can, but NVIDIA's can check the logic.
FP4_VARIANTS = [
    harness.make_variant("w4a4", "fp4", False, (16, 64, 512)),
    harness.make_variant("w4a4", "fp4", False, (16, 64, 256), "last_arriver"),
    harness.make_variant("w4a4", "fp4", True, (32, 64, 256), "last_arriver"),
    harness.make_variant("w4a4", "fp4", True, (64, 64, 256), "kernel"),
]
# Here w4a8 has the GEMMs of w4a4, and `test_gpu_fused.py` covers what is its own.
VARIANTS = FP4_VARIANTS + [v for v in harness.dispatched_variants(H100) if v.scheme != "w4a8"]
SPLIT_VARIANTS = [
    FP4_VARIANTS[1],
    FP4_VARIANTS[3],
    harness.make_variant("w4a16", "float", False, (16, 64, 256), "last_arriver"),
]
DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture
def architecture(request):
    found = architecture_of(torch.device("cuda", 0))
    variant = request.node.callspec.params.get("variant")
    if variant and variant.plan.operands == "fp4" and found.is_amd and found.name != "gfx950":
        pytest.skip(f"Triton cannot compile FP4 by FP4 for {found.name}")
    return found


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_variant_matches_on_a_ragged_shape(architecture, variant):
    options = harness.options_for(VARIANTS.index(variant))
    harness.check_variant(architecture, variant, "cuda", **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("variant", harness.ONE_OF_EACH_METHOD, ids=str)
def test_every_scale_byte_with_every_code(architecture, variant, dtype):
    harness.check_every_scale_and_code(architecture, variant, "cuda", dtype)


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_quantize_kernel_rounds_every_value_like_the_reference(architecture, dtype, rotate):
    x = oracle.random_input(33, 352, dtype) if rotate else harness.every_value(dtype)
    harness.check_quantize_kernel(architecture, x.cuda(), rotate)


@pytest.mark.parametrize("scheme", ["w4a4", "w4a16"])
@pytest.mark.parametrize("shape", [*harness.BENCHMARK_SHAPES, (1000, 4096, 4096)], ids=str)
def test_benchmark_shapes_through_the_layer(triton_backend, shape, scheme):
    m, n, k = shape
    packed, scales = oracle.random_weight(n, k, device="cuda")
    x = oracle.random_input(m, k, device="cuda")
    y = MXFP4Linear.from_packed(packed, scales, scheme=scheme)(x)
    oracle.assert_matches(y, x, packed, scales, scheme=scheme)


@pytest.mark.parametrize("variant", SPLIT_VARIANTS, ids=str)
def test_split_k_graphs_replayed_at_once_equal_eager_calls(architecture, variant):
    m, n, k = 13, 2112, 3072
    problem = Problem(architecture, Operation.named(variant.scheme), 16, n, k)
    launch = backend.prepare(problem, variant.plan, torch.device("cuda", 0))
    plains = [oracle.random_weight(n, k, seed, device="cuda") for seed in range(2)]
    weights = [PackedWeight.from_plain(*plain) for plain in plains]
    inputs = [oracle.random_input(m, k, seed=seed, device="cuda") for seed in range(3)]
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, x in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            outputs.append([launch(x, weight, None) for weight in weights])

    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(100):
        for x in inputs:
            x.normal_()
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        eager = [[launch(x, weight, None) for weight in weights] for x in inputs]
        torch.cuda.synchronize()
        torch.testing.assert_close(outputs, eager, rtol=0, atol=0)
    oracle.assert_matches(outputs[2][1], inputs[2], *plains[1], scheme=variant.scheme)


def test_counters_are_private_to_each_stream_and_captured_call():
    device = torch.device("cuda", 0)
    workspace.reserve(device)
    taken = [workspace.counters(device, 100)]
    with torch.cuda.stream(torch.cuda.Stream()):
        taken.append(workspace.counters(device, 100))
    for _ in range(2):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            taken += [workspace.counters(device, 100), workspace.counters(device, 100)]
            torch.zeros(1, device=device)  # an empty graph draws a warning
    for counters in taken:
        assert not counters.any()
        counters.fill_(1)
    for counters in taken:
        counters.zero_()
