import re

import pytest
import torch
from typer.testing import CliRunner

from mxfp4_linear import MXFP4Linear
from mxfp4_linear.cli import build_app
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels import triton as backend
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.isa import disassembly
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime.binary import resources_of
from mxfp4_linear.kernels.triton import compiler, steps
from mxfp4_linear.operation import W4A4, Operation
from tests import oracle
from tests.emulator import CodeObject, emulate


def run(options, out):
    arguments = ["compile", *options.split(), "--out", str(out)]
    return CliRunner().invoke(build_app(), arguments, catch_exceptions=False).output


def test_it_writes_the_code_that_the_call_launches(tmp_path, triton_backend):
    printed = run(
        "--target gfx950 --backend triton --scheme w4a4 --shape 97x100x384",
        tmp_path / "new" / "out",
    )
    with emulate() as device:
        MXFP4Linear.from_packed(*oracle.random_weight(100, 384), scheme="w4a4")(
            torch.ones(97, 384).bfloat16()
        )
    assert "plan: triton (operands=fp4, staged=True" in printed
    paths = re.findall(r"\S+\.hsaco", printed)
    assert sorted(paths) == sorted(map(str, (tmp_path / "new" / "out").iterdir()))
    for path, launched in zip(paths, device.launches, strict=True):
        code = CodeObject((tmp_path / path).read_bytes())
        assert code.lines == launched.code.lines
        assert f"{launched.workgroups} workgroups of 256 threads" in printed
        registers = code.metadata[".vgpr_count"], code.metadata[".sgpr_count"]
        assert "registers  {} vector, {} scalar".format(*registers) in printed


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--target gfx942 --scheme w4a16 --bias --shape 16x4096x4096", "on 304 CUs"),
        ("--backend hip --scheme w4a4 --shape 16x2112x7168", "plan: hip"),
    ],
)
def test_other_targets_and_backends(tmp_path, options, expected):
    printed = run(options, tmp_path)
    assert expected in printed
    assert "spills     0 registers" in printed
    (path,) = tmp_path.iterdir()
    assert path.read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("options", "first_line", "kernels"),
    [
        (
            "--shape 40x5x1x64x64 --scheme w4a16",
            "w4a16 experts=5 top_k=1 gated on gfx950",
            ["sort", "grouped_gemm", "grouped_gemm", "combine"],
        ),
        (
            "--shape 3x40x64 --scheme w4a8 --static-scale --residual --activation gpt-oss",
            "w4a8 gated norm residual static_scale on gfx950",
            ["prepare", "gemm"],
        ),
    ],
    ids=["experts", "fused"],
)
def test_each_launch_gets_a_file_of_its_own(tmp_path, options, first_line, kernels):
    printed = run(f"--backend triton {options}", tmp_path)
    assert printed.startswith(first_line)
    assert re.findall(r"/mxfp4_(\w+)-\S+\.hsaco", printed) == kernels
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == len(kernels)


def test_it_counts_the_main_loop(tmp_path):
    printed = run("--backend triton --scheme w4a4 --shape 256x4096x4096", tmp_path)
    assert printed.count("hazards    all padded") == 2 and "none with an MFMA" in printed
    # A step of a 64 x 64 x 256 tile loads 128 rows of 136 bytes for 32 MFMAs.
    assert re.search(r"per MFMA   \d\.\d\d other instructions.*\n +544 bytes loaded", printed)


def test_without_a_disassembler_it_still_builds_and_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(disassembly, "_OBJDUMPS", ())
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    printed = run("--backend triton --scheme w4a4 --shape 256x4096x4096", tmp_path)
    assert "not counted: it needs ROCm's llvm-objdump" in printed and "registers" in printed


@pytest.mark.parametrize("shape", [(16, 2112, 7168), (256, 3072, 1536)], ids=str)
def test_occupancy_is_the_compilers_own_figure(shape):
    problem = Problem(MI355X, Operation(W4A4), *shape)
    plan = backend.plan(problem)
    launched = steps.steps_of(problem, plan).values()
    for binary, step in zip(backend.binaries(problem, plan), launched, strict=True):
        listing = compiler.compile_kernel(step.kernel).asm["amdgcn"]
        expected = int(re.search(r"; Occupancy: (\d+)", listing)[1])
        assert resources_of(binary, "gfx950").waves_per_simd == expected
        crowded = binary._replace(dynamic_lds=100_000)
        assert resources_of(crowded, "gfx950").workgroups_per_unit == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape 16x4096", "shape '16x4096': write positive numbers as MxNxK"),
        ("--shape 0x64x64", "write positive numbers"),
        ("--shape 1x2x4x64x64", "cannot choose 4 of 2 experts"),
        ("--shape 1x4x2x64x64 --residual", "are for dense layers"),
        ("--shape 1x64x64 --weighs-input", "is for experts"),
        ("--shape 1x64x64 --scheme w4a4 --static-scale", "needs --scheme w4a8, not w4a4"),
        ("--shape 1x64x64 --activation swish", "unknown activation 'swish'"),
        ("--shape 1x64x100", "K .* is 100, which is not a positive multiple of 32"),
        ("--shape 512x4x2x64x64 --backend hip --target gfx942", "--backend hip: .* not gfx942"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, message):
    with pytest.raises(MXFP4Error, match=message):
        run(options, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_an_output_that_is_a_file_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(MXFP4Error, match=r"cannot write to .*notes: File exists"):
        run("--backend triton --shape 1x12x32", tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"
