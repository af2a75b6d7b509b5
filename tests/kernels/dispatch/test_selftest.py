"""The self-test passes what is right, and fails each kind of operation that is slightly wrong."""

from dataclasses import replace

import pytest
import torch

from mxfp4_linear.kernels import reference
from mxfp4_linear.kernels.dispatch import selftest
from mxfp4_linear.kernels.hardware import CPU, H100
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, W4A8, W4A16, Operation
from tests import hopper_sums, oracle

DEVICE = torch.device("cpu")
GATED = {"activation": ACTIVATIONS["silu"]}


def problem_of(scheme, routing=None, **features):
    operation = Operation(scheme, static_scale=scheme.scales_tokens, **features)
    return Problem(CPU, operation, 8, 96, 256, torch.float16, torch.float32, routing=routing)


def check(problem, change=lambda *operands: operands, computed=None):
    launch = reference.prepare(computed or problem, None, DEVICE)
    selftest.check(problem, lambda *operands: launch(*change(*operands)), 8, DEVICE)


def swapped(x, up, bias, fused):
    return x, fused.gate._replace(input_scale=up.input_scale), bias, fused._replace(gate=up)


FUSED_FAULTS = {
    "gate and up swapped": swapped,
    "no gate bias": lambda *call: (*call[:3], call[3]._replace(gate_bias=None)),
    "no epsilon": lambda *call: (*call[:3], call[3]._replace(epsilon=0.0)),
    "residual unwritten": lambda *call: (*call[:3], call[3]._replace(new_residual=None)),
}
EXPERTS_FAULTS = {
    "next expert": lambda x, weights, index, factors: (x, weights, index ^ 1, factors),
    "padding runs": lambda x, weights, index, factors: (x, weights, index.clamp(0, 6), factors),
    "factors swapped": lambda x, weights, index, factors: (x, weights, index, factors.flip(1)),
    "no down bias": lambda x, weights, *rest: (x, weights._replace(down_bias=None), *rest),
}


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
@pytest.mark.parametrize(
    ("options", "faults"),
    [
        ({"norm": True, "residual": True}, FUSED_FAULTS),
        ({"routing": Routing(7, 2)}, EXPERTS_FAULTS),
    ],
    ids=["fused", "experts"],
)
@pytest.mark.parametrize("card", [CPU, H100], ids=["exact sums", "FP8 sums"])
def test_it_tells_right_from_wrong(scheme, options, faults, card):
    problem = replace(problem_of(scheme, **GATED, **options), architecture=card)
    check(problem)
    for name, fault in faults.items():
        with pytest.raises(selftest.WrongResult):
            check(problem, fault)
            print(f"missed: {name}")


def test_it_sees_a_static_scale_ignored_and_one_scheme_run_as_another():
    problem = problem_of(W4A8)
    check(problem)

    def unscaled(x, weight, bias):
        return x, weight._replace(input_scale=None), bias

    for computed in (problem, replace(problem, operation=Operation(W4A16))):
        with pytest.raises(selftest.WrongResult):
            check(problem, unscaled, computed)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
def test_it_passes_sums_that_keep_fourteen_bits(scheme, monkeypatch):
    """As Hopper's FP8 instructions give, which flips some roundings between the steps."""

    def coarse_sums(inputs, weight, bias):
        starts = torch.arange(-(-weight.k // 256)) % hopper_sums.RUN_CHUNKS == 0
        sums = hopper_sums.sum_in_runs(inputs.double(), oracle.decode(*weight.to_plain()), starts)
        yield slice(None), sums.float() + bias

    monkeypatch.setattr(reference, "_sums", coarse_sums)
    for rotate in (False, True):
        check(problem_of(scheme, Routing(7, 2), rotate=rotate, **GATED))
        check(problem_of(scheme, norm=True, rotate=rotate, **GATED))
