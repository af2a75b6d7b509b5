"""What each backend declares. The contract tests hold it to that, and this holds the declaring."""

from dataclasses import replace

import pytest

from mxfp4_linear.kernels.dispatch.choose import BACKENDS, backend_module, refusal
from mxfp4_linear.kernels.hardware import H100, MI355X
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.operation import W4A4, Operation

EVERYTHING = "w4a4 w4a8 w4a16 rotate static_scale activation norm residual weighs_input experts"
PROMISED = {
    "reference": EVERYTHING,
    "triton": EVERYTHING,
    "cuda": EVERYTHING,
    "hip": "w4a4 w4a8 w4a16 rotate static_scale activation norm residual",
    "aiter": "w4a4 rotate",
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_backend_withdraws_what_it_has_offered(backend):
    support = backend_module(backend).SUPPORT
    declared = {*map(str, support.schemes), *support.features, *["experts"] * support.experts}
    assert declared >= set(PROMISED[backend].split())


@pytest.mark.parametrize("backend", sorted(set(BACKENDS) - {"reference"}))
def test_a_scheme_that_a_backend_does_not_know_is_refused_by_name(backend):
    lookalike = replace(W4A4, name="w4a6")
    problem = Problem(H100 if backend == "cuda" else MI355X, Operation(lookalike), 16, 4096, 4096)
    assert "not w4a6" in refusal(backend, problem)
