"""The rules, and what NVRTC makes of the kernels."""

import ctypes
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mxfp4_linear.kernels import cuda
from mxfp4_linear.kernels.cuda.call import Call
from mxfp4_linear.kernels.cuda.decode import DecodePlan
from mxfp4_linear.kernels.cuda.gemm import GemmPlan, ScratchSplitPlan
from mxfp4_linear.kernels.cuda.launch import SCRATCH_BYTES
from mxfp4_linear.kernels.cuda.plans import shared_limit
from mxfp4_linear.kernels.cuda.programs import programs_for, routing_programs
from mxfp4_linear.kernels.cuda.rules import ranked_plans
from mxfp4_linear.kernels.cuda.stream import StreamPlan
from mxfp4_linear.kernels.dispatch.choose import choose_plan
from mxfp4_linear.kernels.hardware import H100, Architecture
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Problem, Routing
from mxfp4_linear.kernels.runtime.nvidia import nvrtc
from mxfp4_linear.operation import SCHEMES, W4A4, W4A16, Operation
from mxfp4_linear.weights.packed import ScaleSpread
from tests.kernels.cuda.plans import FLAVOURS, FUSED, SILU, best_of_kind, chosen_plans

A100, RTX_4090 = Architecture("sm_80", 108), Architecture("sm_89", 128)
SLICE_OF_H100 = Architecture("sm_90", 16)


@settings(max_examples=300)
@given(
    architecture=st.sampled_from([H100, SLICE_OF_H100, A100, RTX_4090]),
    flavour=st.sampled_from(list(FLAVOURS)),
    tokens=st.sampled_from(TOKEN_BUCKETS),
    n=st.integers(1, 300_000),
    blocks=st.integers(1, 2048),
)
def test_every_plan_fits_the_card_and_covers_k_once(architecture, flavour, tokens, n, blocks):
    tokens = tokens if architecture.capability == 90 else min(tokens, 32)
    assume(architecture.capability == 90 or flavour != "w4a8")
    problem = Problem(architecture, tokens=tokens, n=n, k=32 * blocks, **FLAVOURS[flavour])
    plans = ranked_plans(problem)
    assert plans
    for plan in plans:
        ranges = plan.split(problem.k).ranges(problem.k)
        assert len(ranges) == plan.k_parts
        assert all(ranges)
        assert [part.start for part in ranges] + [problem.k] == [0] + [part.stop for part in ranges]
        assert plan.shared_bytes <= shared_limit(architecture)
        assert 1 <= plan.warps <= 32
        assert cuda.accepts(problem, plan)
        if isinstance(plan, ScratchSplitPlan):
            assert flavour == "w4a16"
            assert plan.splits * tokens * (n + 31) * 4 <= SCRATCH_BYTES
        if isinstance(plan, StreamPlan):
            assert n % 8 == 0 or not plan.tma_stores
            assert flavour in ("w4a4", "w4a8") or not plan.float8
        if architecture.capability != 90:
            assert isinstance(plan, DecodePlan)
            assert (plan.splits, plan.overlap) == (1, False)


@pytest.mark.parametrize(
    ("changes", "backend", "float8"),
    [
        ({}, "cuda", True),
        ({"spread": ScaleSpread.FITS_FLOAT16}, "cuda", False),
        ({"spread": ScaleSpread.EXTREME}, "triton", False),
        ({"operation": Operation(W4A16), "spread": ScaleSpread.FITS_BFLOAT16}, "cuda", False),
        ({"operation": Operation(W4A16), "spread": 2, "dtype": torch.float16}, "triton", False),
        ({"dtype": torch.float32}, "reference", False),
        ({"architecture": A100}, "triton", False),
        ({"architecture": A100, "tokens": 32}, "cuda", False),
        ({"architecture": Architecture("sm_100", 148), "tokens": 1}, "triton", False),
    ],
)
def test_each_path_takes_only_what_it_holds_exactly(changes, backend, float8):
    plan = choose_plan(replace(Problem(H100, Operation(W4A4), 1024, 4096, 4096), **changes))
    assert (plan.backend, getattr(plan, "float8", False)) == (backend, float8)


@pytest.mark.parametrize("scheme", ["w4a16", "w4a4"])
@pytest.mark.parametrize("tokens", [4, 24, 128])
def test_no_plan_needs_a_fortieth_cluster_of_three(scheme, tokens):
    """5120 rows are 40 tiles of 128, and an H100 would run the last alone, doubling the time."""
    problem = Problem(H100, Operation.named(scheme), tokens, 5120, 13824)
    plan = cuda.plan(problem)
    if isinstance(plan, StreamPlan):
        assert plan.grid(problem, tokens) <= 132
    elif isinstance(
        plan, ScratchSplitPlan
    ):  # in no cluster, but its blocks too must all run at once
        assert plan.splits * plan.tile_count(tokens, 5120) <= 132
    else:
        assert plan.splits != 3 or plan.tile_count(tokens, 5120) <= 39


def has_illegal_copy(binary):
    """CUDA 13.0 can give a copy with a cache policy a descriptor in an odd register."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary)
        listing = subprocess.run(
            [triton.knobs.nvidia.nvdisasm.path, file.name],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    assert "LDGSTS" in listing
    return re.search(r"LDGSTS.*desc\[UR\d*[13579]\]", listing)


def assert_compiles_cleanly(problem, plan, spilled_bytes=64):
    for part, its_plan in plan.projections(problem):
        for program in its_plan.programs(part):
            assert_program_is_clean(program, its_plan, spilled_bytes)
    for program in routing_programs(problem, plan) if problem.routing else ():
        assert_program_is_clean(program, plan, spilled_bytes)


def assert_program_is_clean(program, plan, spilled_bytes):
    binary, log = nvrtc().compile(replace(program, options=[*program.options, "-Xptxas=-v"]))
    assert "warning" not in log
    # The compiler can quietly make every wgmma wait for the one before.
    assert "serialized" not in log
    # With fewer at the start, its warps would wait for ever for the registers they ask for.
    if program.name == "mxfp4_stream":
        at_launch = int(re.search(r"Used (\d+) registers", log)[1]) * plan.threads
        assert at_launch >= 32 * plan.warps * plan.registers + 128 * plan.fetching_registers
    if program.name in ("mxfp4_decode", "mxfp4_gemm"):
        assert not has_illegal_copy(binary), plan
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= spilled_bytes, plan


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("tokens", [1, 16, 64, 256, 4096])
def test_hopper_kernels_compile_cleanly(flavour, tokens):
    problem = Problem(H100, tokens=tokens, n=4096, k=4096, **FLAVOURS[flavour])
    plan = cuda.plan(problem)
    assert tokens <= 32 or isinstance(plan, GemmPlan | StreamPlan)
    assert_compiles_cleanly(problem, plan)


@pytest.mark.parametrize(("flavour", "tokens"), [("w4a16", 208), ("w4a8", 176), ("w4a8", 192)])
def test_the_tallest_instructions_fit_the_registers_at_launch(flavour, tokens):
    problem = Problem(H100, tokens=tokens, n=28672, k=4096, **FLAVOURS[flavour])
    assert_compiles_cleanly(problem, best_of_kind(problem, StreamPlan, tokens=tokens))


@pytest.mark.parametrize(("tokens", "row_warps"), [(48, 16), (96, 12)])
def test_leaving_registers_for_the_next_kernel_costs_no_spill(tokens, row_warps):
    operation = Operation(W4A16, activation=SILU)
    problem = Problem(H100, operation, 8 * tokens, 768, 2048, routing=Routing(64, 8))
    plan = best_of_kind(problem, StreamPlan, tokens=tokens, row_warps=row_warps)
    assert_compiles_cleanly(problem, plan, spilled_bytes=0)


def test_splits_leave_their_clusters_where_those_would_idle_much_of_the_card():
    problem = Problem(H100, Operation(W4A16), 112, 6144, 16384)
    in_scratch = best_of_kind(problem, ScratchSplitPlan)
    for plan in (cuda.plan(problem), in_scratch):
        assert 120 <= plan.grid(problem, 112) <= 132
        assert_compiles_cleanly(problem, plan)


@pytest.mark.parametrize(("tokens", "n"), [(1, 14336), (128, 14336), (2048, 14336)])
def test_fused_kernels_compile_cleanly(tokens, n):
    problem = Problem(H100, FUSED, tokens, n, 4096)
    assert_compiles_cleanly(problem, cuda.plan(problem))


@pytest.mark.parametrize(("scheme", "tokens"), [("w4a8", 1), ("w4a16", 128), ("w4a8", 2048)])
def test_grouped_kernels_compile_cleanly(scheme, tokens):
    operation = Operation.named(scheme)._replace(activation=SILU)
    problem = Problem(H100, operation, tokens, 768, 2048, routing=Routing(128, 8))
    assert_compiles_cleanly(problem, cuda.plan(problem))


@settings(max_examples=60)
@given(
    scheme=st.sampled_from(list(SCHEMES.values())),
    tokens=st.sampled_from(TOKEN_BUCKETS),
    routing=st.none()
    | st.tuples(st.integers(1, 1024), st.integers(1, 16)).map(lambda e: Routing(*e)),
    sizes=st.tuples(st.integers(1, 1024), st.integers(1, 1024)),
)
def test_every_fused_call_and_block_of_experts_has_a_plan(scheme, tokens, routing, sizes):
    operation = FUSED._replace(scheme=scheme, norm=not routing, residual=not routing)
    problem = Problem(H100, operation, tokens, 32 * sizes[0], 32 * sizes[1], routing=routing)
    assert all(cuda.accepts(problem, plan) for plan in ranked_plans(problem))


def test_the_host_packs_a_call_as_the_kernels_read_it():
    problem = Problem(H100, Operation(W4A16), 1, 32, 32)
    (program,) = programs_for(problem, cuda.plan(problem))
    members = re.search(r"struct Call \{(.*?)__device__", program.headers["call.cuh"], re.S)[1]
    names = re.findall(r"(\w+)[,;]", re.sub("//.*", "", members))
    assert names == [name for name, _ in Call._fields_]
    check = f'#include "call.cuh"\nstatic_assert(sizeof(Call) == {ctypes.sizeof(Call)});'
    assert nvrtc().compile(replace(program, source=check))[0]


@pytest.mark.parametrize("flavour", ["w4a4", "w4a16", "w4a16-float16-rotated"])
@pytest.mark.parametrize(("architecture", "tokens"), [(A100, 1), (RTX_4090, 32)])
def test_the_decode_kernel_compiles_for_ampere_and_ada(flavour, architecture, tokens):
    problem = Problem(architecture, tokens=tokens, n=4096, k=14336, **FLAVOURS[flavour])
    assert_compiles_cleanly(problem, cuda.plan(problem))


@pytest.mark.slow
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_every_chosen_kernel_compiles_cleanly(flavour):
    for problem, plan in chosen_plans(H100, flavour).values():
        assert_compiles_cleanly(problem, plan)
