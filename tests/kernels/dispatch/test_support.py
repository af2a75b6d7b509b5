"""What each backend declares. The contract tests hold it to that."""

from dataclasses import replace

import pytest

from mxfp4_linear.kernels.dispatch.choose import BACKENDS, backend_module, refusal
from mxfp4_linear.kernels.hardware import CPU, H100, MI355X
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.operation import W4A4, Operation


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_kind_of_plan_has_a_name_of_its_own(backend):
    kinds = backend_module(backend).PLANS
    assert len({kind.kernel for kind in kinds}) == len(kinds)
    assert {kind.backend for kind in kinds} == {backend}


@pytest.mark.parametrize("backend", sorted(set(BACKENDS) - {"reference"}))
def test_a_scheme_that_a_backend_does_not_know_is_refused_by_name(backend):
    lookalike = replace(W4A4, name="w4a6")
    problem = Problem(
        {"cuda": H100, "cpu": CPU}.get(backend, MI355X), Operation(lookalike), 16, 4096, 4096
    )
    assert "not w4a6" in refusal(backend, problem)
