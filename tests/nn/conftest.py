"""Run a test on each backend, and under each scheme of the table.

`backend` has those that this machine really has, and `any_backend` adds the emulated MI355X.
"""

from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch

from mxfp4_linear import MXFP4Linear
from mxfp4_linear.kernels import cpu
from mxfp4_linear.kernels.cpu import library
from mxfp4_linear.kernels.dispatch import execute, guard, planning
from mxfp4_linear.kernels.dispatch.choose import BACKENDS, backend_module, ranked_backends
from mxfp4_linear.kernels.hardware import architecture_of
from mxfp4_linear.kernels.problem import Unsupported
from mxfp4_linear.operation import SCHEMES
from mxfp4_linear.weights.packed import ScaleSpread
from tests import oracle


@dataclass
class Backend:
    name: str
    device: str
    is_emulated: bool = False
    instruction_set: str | None = None

    def layer(self, packed, scales, bias=None, scheme="w4a4", rotate=False, input_scale=None):
        options = {"rotate": rotate, "input_scale": input_scale}
        return MXFP4Linear.from_packed(packed, scales, bias, scheme, **options).to(self.device)

    def check(self, x, packed, scales, bias=None, scheme="w4a4", rotate=False, input_scale=None):
        layer, x = self.layer(packed, scales, bias, scheme, rotate, input_scale), x.to(self.device)
        y = layer(x)
        plan = layer.plan(max(x[..., 0].numel(), 1), x.dtype)
        bits, product = oracle.sum_bits_of(plan, scheme), oracle.product_of(plan, scheme)
        arguments = (y, x, packed, scales, bias, scheme, rotate, bits, product)
        oracle.assert_matches(*arguments, static_scale=input_scale)
        return y


def may_refuse(name, problem):
    """Whether the backend's `SUPPORT`, or a limit that the docs state, leaves this problem out."""
    support, operation = backend_module(name).SUPPORT, problem.operation
    is_declared = (
        operation.scheme in support.schemes
        and operation.features <= set(support.features)
        and (support.experts or not problem.routing)
    )
    if not is_declared or (problem.dtype == torch.float32 and name not in ("reference", "cpu")):
        return True
    if name == "cuda":
        return problem.spread > ScaleSpread.FITS_FLOAT16 or name not in ranked_backends(problem)
    if name == "aiter":
        is_plain = problem.dtype == torch.bfloat16 and problem.bias_dtype is None
        return not (is_plain and problem.n % 32 == 0 and problem.k > 768)
    return False


def gpu_backends():
    if not torch.cuda.is_available():
        return []
    architecture = architecture_of(torch.device("cuda", 0))
    names = [name for name in BACKENDS if not backend_module(name).missing(architecture)]
    return [pytest.param((name, "cuda"), id=f"{name}-gpu", marks=pytest.mark.gpu) for name in names]


def use(request, monkeypatch):
    """Force the backend. A refusal that `may_refuse` does not expect fails the test."""
    backend, plan_for = Backend(*request.param), planning.plan_for

    def plan_or_skip(problem):
        try:
            return plan_for(problem)
        except Unsupported as reason:
            if may_refuse(backend.name, problem):
                pytest.skip(str(reason))
            raise

    monkeypatch.setenv(execute.BACKEND_VARIABLE, backend.name)
    monkeypatch.setattr(planning, "plan_for", plan_or_skip)
    monkeypatch.setattr(execute, "can_fuse", lambda operation: True)
    with ExitStack() as stack:
        if backend.instruction_set:
            monkeypatch.setattr(cpu, "plan", lambda problem: cpu.CpuPlan(backend.instruction_set))
            monkeypatch.setattr(execute, "_launchers", {})
        if backend.is_emulated:
            from tests.emulator import emulate

            monkeypatch.setattr(guard, "GUARDED_BACKENDS", ())  # it would emulate five calls more
            stack.enter_context(emulate())
        yield backend


def cpu_backends():
    """tests/kernels/cpu has a quick test of the lesser instruction sets."""
    return [
        pytest.param(
            ("cpu", "cpu", False, name), id=f"cpu-{name}", marks=[pytest.mark.slow] * (rank > 0)
        )
        for rank, name in enumerate(library.usable_instruction_sets())
    ]


REAL_BACKENDS = [
    pytest.param(("reference", "cpu"), id="reference"),
    *cpu_backends(),
    *gpu_backends(),
]
EMULATED_BACKENDS = [
    pytest.param((name, "cpu", True), id=f"{name}-emulated") for name in ("triton", "hip")
]


@pytest.fixture(params=REAL_BACKENDS)
def backend(request, monkeypatch):
    yield from use(request, monkeypatch)


@pytest.fixture(params=REAL_BACKENDS + EMULATED_BACKENDS)
def any_backend(request, monkeypatch):
    yield from use(request, monkeypatch)


@pytest.fixture(params=gpu_backends())
def gpu_backend(request, monkeypatch):
    yield from use(request, monkeypatch)


@pytest.fixture(params=list(SCHEMES))
def scheme(request):
    return request.param
