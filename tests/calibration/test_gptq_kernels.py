"""The Triton kernels round as torch does: on a GPU, and as gfx950 code in the emulator."""

from contextlib import ExitStack

import pytest
import torch

from mxfp4_linear import dequantize, quantize
from mxfp4_linear.calibration.methods import gptq
from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels import triton
from tests.emulator import emulate, emulated_triton

ON_EACH = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def problem(k, n):
    """Two layers' `[K, N]` columns, of many sizes and with a zero block, and their Hessians."""
    torch.manual_seed(0)
    inputs = torch.randn(2, 500, k) + torch.randn(2, 500, 8) @ torch.randn(2, 8, k)
    columns = torch.randn(2, k, n) * 2.0 ** torch.linspace(-60, 60, n)
    columns[0, :32, 1] = 0
    return columns, *map(torch.stack, zip(*map(gptq._factorize, inputs.mT @ inputs), strict=True))


def run_kernel(index, device, *tensors):
    with ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(emulate())
            stack.enter_context(emulated_triton())
        return [each.cpu() for each in gptq._kernels()[index](*(t.to(device) for t in tensors))]


@ON_EACH
def test_a_block_is_rounded_as_in_torch(device):
    columns, hessians, factors = problem(64, 11)
    rounding, block = gptq._Rounding(hessians, factors, gptq.ALONE), slice(32)
    given = columns[:, block], rounding.handed_on[:, block, block], rounding.cost[:, block]
    rounded, scales, errors = run_kernel(0, device, *given)
    expected = rounding.round_block(*given)
    assert torch.equal(rounded, expected[0]) and torch.equal(scales, expected[1])
    torch.testing.assert_close(errors / scales, expected[2] / scales, atol=1e-4, rtol=0)


@ON_EACH
def test_a_span_is_improved_as_in_torch(device):
    columns, hessians, _ = problem(128, 5)
    packed, exponents = quantize(columns.mT)
    rounded = dequantize(packed, exponents).mT
    scales = 2.0 ** (exponents.permute(2, 0, 1)[:, :, None].clamp(min=7) - 127.0)
    pull, span = hessians @ (columns - rounded), slice(96)
    given = rounded[:, span], scales[:3], pull[:, span], hessians[:, span, span]
    (improved,), (expected,) = run_kernel(1, device, *given), gptq._improve_span(*given)
    assert torch.equal(improved, expected)
    assert (improved != given[0]).sum() > 30


@pytest.mark.gpu
def test_a_gpu_without_triton_says_so_and_rounds_alike(monkeypatch, request):
    columns, hessians, _ = problem(352, 40)
    given = columns[1].T.cuda(), hessians[1].cuda()
    expected = gptq.fit(*given)
    monkeypatch.setattr(triton, "missing", lambda _: "no Triton")
    gptq._inner_loops.cache_clear()
    request.addfinalizer(gptq._inner_loops.cache_clear)
    with pytest.warns(FallbackWarning, match="no Triton"):
        assert (gptq.fit(*given).packed == expected.packed).float().mean() > 0.92
