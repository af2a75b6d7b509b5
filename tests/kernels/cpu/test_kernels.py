"""The C++ kernels on each instruction set. tests/nn holds them to the whole contract too."""

import itertools
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from mxfp4_linear import MXFP4Linear
from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels import cpu
from mxfp4_linear.kernels.cpu import launch, library
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.operation import SCHEMES
from tests import oracle
from tests.nn.experts_case import Case

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv(execute.BACKEND_VARIABLE, raising=False)
    threads, caches = torch.get_num_threads(), (cpu.missing, library.kernel)
    execute.forget_launchers()
    yield
    torch.set_num_threads(threads)
    execute.forget_launchers()
    for each in caches:
        each.cache_clear()


@pytest.fixture(params=library.usable_instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(library, "usable_instruction_sets", lambda: [request.param])
    return request.param


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_height_of_tile_on_ragged_shapes(instruction_set, dtype, poisoned_memory):
    for tokens in [*range(1, 26), 97, 205]:
        n, k, scheme = 1 + tokens * 7 % 75, 32 * (1 + tokens * 5 % 19), [*SCHEMES][tokens % 3]
        weight, x = oracle.random_weight(n, k), oracle.random_input(tokens, k, dtype)
        bias = oracle.random_input(1, 96, dtype, seed=5)[0, :n].clone()
        layer = MXFP4Linear.from_packed(*weight, bias, scheme, rotate=tokens % 4 == 0)
        assert layer.plan(tokens, dtype) == cpu.CpuPlan(instruction_set)
        oracle.assert_matches(layer(x), x, *weight, bias, scheme, tokens % 4 == 0)


def test_long_sums_of_one_sign_keep_their_precision(instruction_set):
    packed, scales = oracle.random_weight(8, 32768)
    weight = packed & 0x77, scales
    for tokens in (1, 13):
        x = oracle.random_input(tokens, 32768, torch.float32).abs()
        y = MXFP4Linear.from_packed(*weight, scheme="w4a16")(x)
        oracle.assert_matches(y, x, *weight, scheme="w4a16")


def test_products_that_leave_float32_are_summed_again(instruction_set):
    """Tiny inputs meet huge weights, and huge inputs tiny ones: beside other tokens, and alone."""
    for exponent, scale_bytes in ((-130, (230, 236)), (122, (0, 6))):
        weight, x = oracle.random_weight(40, 352, 0, scale_bytes), oracle.random_input(3, 352)
        x[1] = (x[1].double() * 2.0**exponent).bfloat16()
        for scheme, rows in itertools.product(SCHEMES, (x, x[1:2])):
            y = MXFP4Linear.from_packed(*weight, scheme=scheme)(rows)
            oracle.assert_matches(y, rows, *weight, scheme=scheme)


def test_the_bits_depend_neither_on_threads_nor_on_chunks(instruction_set, monkeypatch):
    layer, case = MXFP4Linear.from_packed(*oracle.random_weight(300, 704)), Case("w4a8")
    inputs = [oracle.random_input(tokens, 704) for tokens in (1, 200)]
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append([*map(layer, inputs), case.module(*case.inputs(70))])
    assert library.thread_pool()
    assert all(all(map(torch.equal, results[0], others)) for others in results[1:])
    monkeypatch.setattr(launch, "_MAX_PAIRS", 24)
    case.check(*case.inputs(70))


def test_each_instruction_set_has_its_own_entry_in_the_cache():
    names = library.INSTRUCTION_SETS
    assert len({library.program_for(name).identity for name in names}) == len(names)


@pytest.mark.parametrize(
    ("compiler", "cause"), [("", "no C.. compiler"), ("false", "cannot build")]
)
def test_without_a_compiler_the_reference_runs_with_one_warning(
    tmp_path, monkeypatch, compiler, cause
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    if not compiler:
        monkeypatch.setenv("PATH", "")
    cpu.missing.cache_clear()
    library.kernel.cache_clear()
    weight = oracle.random_weight(40, 64)
    layer = MXFP4Linear.from_packed(*weight, scheme="w4a8")
    with pytest.warns(FallbackWarning, match=f"reference backend, not cpu: .*{cause}") as caught:
        warnings.simplefilter("always")
        for x in (oracle.random_input(tokens, 64) for tokens in (1, 9, 70)):
            oracle.assert_matches(layer(x), x, *weight, scheme="w4a8")
    assert len(caught) == 1


UNDER_SANITIZER = """
import dataclasses, sys, pytest
from mxfp4_linear.kernels.cpu import library

def program_for(name, plain=library.program_for):
    program = plain(name)
    options = (*program.options, "-O1", "-fsanitize=address")
    source = program.source.replace(*sys.argv[1:3])
    return dataclasses.replace(program, source=source, options=options)

library.program_for = program_for
sys.exit(pytest.main(["-q", "-s", "-p", "no:cacheprovider", "-m", "", *sys.argv[3:]]))
"""


def under_sanitizer(*tests, edit=("", "")):
    """Torch's tensors come from the sanitizer's allocator too, so each has a guard at its end."""
    libraries = " ".join(
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    settings = {"CXX": "g++", "LD_PRELOAD": libraries, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-c", UNDER_SANITIZER, *edit, *tests]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )


@pytest.mark.slow
def test_no_access_is_out_of_bounds():
    contract = (f"tests/nn/test_{name}.py" for name in ("contract", "experts_contract", "fusion"))
    result = under_sanitizer(__file__, *contract, "-k", "avx or portable")
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:3000]


@pytest.mark.slow
def test_the_sanitizer_sees_a_store_past_a_ragged_edge():
    edit = "values, n - column);", "values);"
    result = under_sanitizer(__file__, "-k", "portable and ragged", edit=edit)
    assert "ERROR: AddressSanitizer" in result.stderr and "WRITE of size" in result.stderr
