import warnings
from dataclasses import replace

import pytest
import torch

from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels import hip
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.kernels.dispatch.choose import choose_plan, ranked_backends
from mxfp4_linear.kernels.hardware import CPU, H100, MI300X, MI355X, Architecture
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.operation import ACTIVATIONS, W4A4, W4A8, W4A16, Operation

SILU = ACTIVATIONS["silu"]
DECODE = Problem(MI355X, Operation(W4A4), 1, 4096, 4096)
PREFILL = replace(DECODE, tokens=4096)


@pytest.mark.parametrize(
    ("problem", "backend"),
    [
        (DECODE, "hip"),
        (replace(DECODE, tokens=32, n=28672), "hip"),
        (replace(DECODE, tokens=64, n=28672), "hip"),
        (replace(DECODE, tokens=128, n=3072, k=1536), "hip"),
        (replace(DECODE, tokens=256), "aiter"),
        (PREFILL, "aiter"),
        (replace(PREFILL, bias_dtype=torch.bfloat16), "hip"),
        (replace(DECODE, operation=Operation(W4A16)), "hip"),
        (replace(DECODE, operation=Operation(W4A8, activation=SILU, norm=True)), "hip"),
        (replace(DECODE, operation=Operation(W4A16), tokens=64, n=2048, k=2048), "hip"),
        (
            replace(DECODE, operation=Operation(W4A4, activation=SILU), routing=Routing(8, 2)),
            "hip",
        ),
        (replace(DECODE, architecture=MI300X), "hip"),
        (replace(PREFILL, architecture=MI300X), "triton"),
        (replace(PREFILL, architecture=H100), "cuda"),
        (replace(DECODE, architecture=Architecture("sm_80", 108)), "cuda"),
        (replace(DECODE, architecture=Architecture("sm_100", 148)), "triton"),
        (replace(PREFILL, architecture=Architecture("sm_80", 108)), "triton"),
        (replace(DECODE, architecture=CPU), "cpu"),
    ],
)
def test_each_kind_of_call_goes_to_its_backend(problem, backend):
    assert choose_plan(problem).backend == backend


@pytest.mark.parametrize("architecture", [Architecture("sm_80", 108), Architecture("sm_100", 148)])
@pytest.mark.parametrize(
    "operation", [Operation(W4A8), Operation(W4A16, norm=True), Operation(W4A4, activation=SILU)]
)
def test_off_hopper_triton_is_the_first_choice_for_the_rest(architecture, operation):
    problem = replace(DECODE, architecture=architecture, operation=operation)
    assert ranked_backends(problem) == ["triton", "reference"]


def test_having_no_aiter_is_no_fallback(monkeypatch):
    monkeypatch.setattr(hip, "missing", lambda architecture: None)
    with warnings.catch_warnings(action="error"):
        assert execute.plan_for(PREFILL).backend == "hip"


def test_having_no_hiprtc_is_announced(monkeypatch):
    monkeypatch.setattr(hip, "missing", lambda architecture: "libhiprtc.so is gone")
    with pytest.warns(FallbackWarning, match="triton backend, not hip: libhiprtc"):
        assert execute.plan_for(DECODE).backend == "triton"
