"""The contest shapes: what the compiler made of them, what they do, and that they are right."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from mxfp4_linear import MXFP4Linear
from mxfp4_linear.kernels import hip
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.hip import decode
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime.binary import resources_of
from mxfp4_linear.operation import W4A4, W4A8, W4A16, Operation
from mxfp4_linear.weights.packed import PackedWeight
from tests import oracle
from tests.emulator import CodeObject, emulate
from tests.kernels.hip.support import check, check_operation, label, launch, problem_of


class Figures(NamedTuple):
    instructions: int
    waves_a_simd: int


# The strongest HIP entry of GPU MODE's amd-mxfp4-mm contest, read from its disassembly.
CONTEST_ENTRY = {
    (4, 2880, 512): Figures(466, 8),
    (16, 2112, 7168): Figures(1026, 4),
    (32, 4096, 512): Figures(389, 8),
    (32, 2880, 512): Figures(389, 8),
    (64, 7168, 2048): Figures(1170, 3),
    (256, 3072, 1536): Figures(958, 4),
}
# Those and the contest's other shapes, with the static instructions that they may not outgrow.
CONTEST_SHAPES = {
    **dict(zip(CONTEST_ENTRY, (302, 553, 314, 320, 631, 582), strict=True)),
    (8, 2112, 7168): 670,
    (16, 3072, 1536): 473,
    (64, 3072, 1536): 559,
    (256, 2880, 512): 412,
}


@pytest.mark.parametrize("shape", CONTEST_ENTRY, ids=str)
def test_a_benchmark_shape_is_one_lean_kernel(shape):
    problem = Problem(MI355X, Operation(W4A4), *shape)
    with emulate():
        (binary,) = hip.binaries(problem, decode.candidates(problem)[0])
    code, resources = CodeObject(binary.image), resources_of(binary, "gfx950")

    assert code.opcodes.total() <= 1.25 * CONTEST_ENTRY[shape].instructions
    assert resources.waves_per_simd >= CONTEST_ENTRY[shape].waves_a_simd
    assert binary.workgroups >= MI355X.compute_units * 2 / 3
    assert resources.spills == resources.scratch_bytes == 0
    assert code.opcodes["v_cvt_scalef32_pk_fp4_bf16"] and code.opcodes["buffer_load_dwordx4"]
    assert any(opcode.startswith("v_mfma_scale") for opcode in code.opcodes)
    assert {opcode for opcode in code.opcodes if "atomic" in opcode} <= {"global_atomic_inc"}


@pytest.mark.parametrize("shape", CONTEST_SHAPES, ids=str)
def test_a_contest_shape_grows_by_no_more_than_5_percent(shape):
    problem = Problem(MI355X, Operation(W4A4), *shape)
    with emulate():
        (binary,) = hip.binaries(problem, decode.candidates(problem)[0])
    assert CodeObject(binary.image).opcodes.total() <= 1.05 * CONTEST_SHAPES[shape]


def test_a_whole_ring_of_loads_is_in_flight_before_the_first_wait():
    problem = Problem(MI355X, Operation(W4A4), 16, 2112, 7168)
    plan = hip.plan(problem)
    with emulate():
        (binary,) = hip.binaries(problem, plan)
    text = "\n".join(line.text for line in CodeObject(binary.image).lines.values())
    loads_a_round = 4 + plan.fold * plan.rows // plan.tile
    assert plan.depth > 1
    assert text.partition("vmcnt")[0].count("buffer_load_dwordx4") == plan.depth * loads_a_round


def test_the_weight_is_read_once_and_padding_costs_nothing():
    x, (packed, scales) = oracle.random_input(3, 2816), oracle.random_weight(96, 2816)
    plan = hip.plan(problem_of(x, 96))
    _, counts = check(plan, x, packed, scales)
    assert counts.bytes_read_from(x) == x.nbytes * plan.row_groups(96)
    assert counts.bytes_read - counts.bytes_read_from(x) == packed.nbytes + scales.nbytes


@pytest.mark.parametrize(
    "operation",
    [Operation(W4A8), Operation(W4A16), Operation(W4A8, norm=True, residual=True)],
    ids=label,
)
def test_one_token_takes_one_launch_that_reads_it_once_a_workgroup(operation):
    x = oracle.random_input(1, 4096)
    plan = hip.plan(Problem(MI355X, operation, 1, 4096, 4096))
    _, (counts,) = check_operation(plan, operation, x, 64)
    assert counts.bytes_read_from(x) == x.nbytes * plan.row_groups(64)


def test_staging_reads_x_once_and_then_about_a_quarter_as_much():
    x, (packed, scales) = oracle.random_input(16, 2048), oracle.random_weight(128, 2048)
    plan = decode.DecodePlan(16, 32, fold=1, waves=4, splits=1, depth=2, staged=True)
    weight = PackedWeight.from_plain(packed, scales)
    y, (stage, linear) = launch(problem_of(x, 128), plan, x, weight, None)
    assert torch.equal(y, check(replace(plan, staged=False), x, packed, scales)[0])
    assert stage.bytes_read == x.nbytes
    assert linear.bytes_read - packed.nbytes - scales.nbytes < 0.29 * x.nbytes * plan.row_groups(
        128
    )


@pytest.mark.parametrize(
    ("operation", "dtype", "staged"),
    [
        (Operation(W4A4), torch.bfloat16, False),
        (Operation(W4A4, rotate=True), torch.bfloat16, False),
        (Operation(W4A16), torch.bfloat16, False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (Operation(W4A4), torch.float16, False),
                (Operation(W4A4), torch.bfloat16, True),
                (Operation(W4A8), torch.bfloat16, True),
                (Operation(W4A8, static_scale=True), torch.bfloat16, False),
                (Operation(W4A8), torch.float16, False),
                (Operation(W4A8, rotate=True), torch.bfloat16, False),
                (Operation(W4A16, rotate=True), torch.bfloat16, False),
                (Operation(W4A16, norm=True), torch.bfloat16, False),
                (Operation(W4A16, norm=True, residual=True), torch.bfloat16, False),
            ]
        ),
    ],
)
def test_the_rules_know_what_a_round_costs(operation, dtype, staged):
    plan = decode.DecodePlan(16, 32, fold=1, waves=4, splits=1, depth=2, staged=staged)
    a_wave = []
    for rounds in (6, 16):
        x = oracle.random_input(16, 512 * rounds, dtype)
        counts = check_operation(plan, operation, x, 32)[1][-1]
        a_wave.append(counts.instructions / counts.waves)
    problem = replace(problem_of(x, 32), operation=operation)
    assumed = decode.round_instructions(problem, plan) + decode.measuring_instructions(
        problem, plan
    )
    assert (a_wave[1] - a_wave[0]) / 10 == pytest.approx(assumed, rel=0.15)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::mxfp4_linear.errors.FallbackWarning")
@pytest.mark.parametrize("shape", CONTEST_SHAPES, ids=str)
def test_a_contest_shape_at_full_size(shape):
    m, n, k = shape
    x, (packed, scales) = oracle.random_input(m, k), oracle.random_weight(n, k)
    with emulate() as device:
        y = MXFP4Linear.from_packed(packed, scales, scheme="w4a4")(x)
    oracle.assert_matches(y, x, packed, scales)
    expected = {"mxfp4_linear"} if m <= 128 else {"mxfp4_stage", "mxfp4_tiled"}
    assert {launch.code.name for launch in device.launches} == expected
