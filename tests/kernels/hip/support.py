"""Run one plan of the hip backend in the emulator, and hold it to the float64 reference."""

import re
from dataclasses import replace

import pytest
import torch

from mxfp4_linear import quantize
from mxfp4_linear.kernels import hip
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.problem import Fused, Problem, token_bucket
from mxfp4_linear.kernels.runtime import workspace
from mxfp4_linear.operation import Operation
from mxfp4_linear.weights.packed import PackedWeight
from tests import oracle
from tests.emulator import emulate
from tests.oracle_fused import assert_fused_matches, random_projection


def label(operation):
    return "-".join([operation.scheme.name, *sorted(operation.features)])


def name(plan):
    return "-".join([plan.kernel, *(str(int(value)) for value in vars(plan).values())])


def sample(every, cases):
    """`make test` runs one case in `every`, and `make test-slow` the others."""
    return [
        pytest.param(case, marks=[pytest.mark.slow] * bool(index % every))
        for index, case in enumerate(cases)
    ]


def problem_of(x, n, bias=None, rotate=False, scheme="w4a4", card=MI355X):
    bias_dtype = None if bias is None else bias.dtype
    sizes = token_bucket(len(x)), n, x.shape[1]
    return Problem(card, Operation.named(scheme, rotate), *sizes, x.dtype, bias_dtype)


def loops_over_lanes(code):
    """LLVM repeats a load for each lane's value if its descriptor is not scalar."""
    text = "\n".join(line.text for line in code.lines.values())
    return bool(re.search(r"v_cmp_eq_u64_e32 vcc, s\[.*, v\[", text))


def launch(problem, plan, *arguments, scale_255=1.0, **options):
    """Returns the output and the counts.

    What scale 255 means is not established. Finite, it shows a NaN that must not come from it. As
    NaN, it shows a scale that was never written.
    """
    plan = plan or hip.plan(problem)
    with emulate(problem.architecture, scale_255=scale_255, **options) as device:
        y = hip.prepare(problem, plan, torch.device("cpu"))(*arguments)
        assert not workspace.counters(y.device, 64).any(), "the counters must be left zero"
    assert problem.routing or len(device.launches) == len(hip.steps(problem, plan))
    for counts in device.launches:
        needs = counts.code.metadata
        assert needs[".private_segment_fixed_size"] == 0
        assert needs[".vgpr_spill_count"] == needs[".sgpr_spill_count"] == 0
        assert not loops_over_lanes(counts.code)
        if counts.code.name == "mxfp4_tiled":
            reads = (at for at, line in counts.code.lines.items() if "ds_read" in line.text)
            assert not any(counts.bank_conflicts[address] for address in reads)
    return y, device.launches


def run(plan, x, packed, scales, bias=None, rotate=False, scheme="w4a4", card=MI355X, **options):
    problem = problem_of(x, len(packed), bias, rotate, scheme, card)
    y, launches = launch(problem, plan, x, PackedWeight.from_plain(packed, scales), bias, **options)
    return y, launches[-1]


def check(plan, x, packed, scales, bias=None, rotate=False, scheme="w4a4", **options):
    y, counts = run(plan, x, packed, scales, bias, rotate, scheme, **options)
    oracle.assert_matches(y, x, packed, scales, bias, scheme, rotate)
    return y, counts


def check_operation(plan, operation, x, n, bias_dtype=None, card=MI355X, **options):
    """Draw whatever else the operation takes. Returns the output and each launch's counts."""
    m, k = x.shape
    up, gate = (
        random_projection(n, k, seed, bias_dtype, operation.static_scale) for seed in (3, 4)
    )
    gate = gate._replace(input_scale=up.input_scale) if operation.gated else None
    fused = Fused(
        gate and PackedWeight.from_plain(gate.packed, gate.scales),
        gate and gate.bias,
        oracle.random_input(1, k, x.dtype, seed=5)[0] if operation.norm else None,
        0.25,
        oracle.random_input(m, k, x.dtype, seed=6) if operation.residual else None,
        torch.full_like(x, torch.nan) if operation.residual else None,
    )
    problem = replace(problem_of(x, n, up.bias, card=card), operation=operation)
    weight = PackedWeight.from_plain(up.packed, up.scales, up.input_scale)
    y, launches = launch(problem, plan, x, weight, up.bias, fused, **options)
    scheme, activation = operation.scheme.name, operation.activation
    assert_fused_matches(y, x, up, scheme, activation, gate, *fused[2:], operation.rotate)
    return y, launches


def identity(scale_byte):
    packed, _ = quantize(torch.eye(32) * 4)
    return packed, torch.full((32, 1), scale_byte - 2, dtype=torch.uint8)


def every_finite_value(dtype):
    """In blocks of neighbours, and in blocks whose largest value is 4 to 8 times the others."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    neighbours = values[values.isfinite()].view(-1, 32)
    spread_out = neighbours.flatten().view(16, -1).T.flatten()[: neighbours.numel()]
    led = neighbours.clone()
    led[:, 0] = (neighbours[:, 1].double() * 7).clamp(
        -torch.finfo(dtype).max, torch.finfo(dtype).max
    )
    return torch.cat([neighbours, led, spread_out.view(-1, 32)])
