import ast
import csv
import inspect
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mxfp4_linear import MXFP4Linear, quantize
from mxfp4_linear.bench import aiter_peer
from mxfp4_linear.kernels import aiter
from mxfp4_linear.kernels.dispatch.choose import plan_of
from mxfp4_linear.kernels.hardware import MI355X
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Problem, Unsupported
from mxfp4_linear.operation import W4A4, W4A16, Operation
from mxfp4_linear.weights import preshuffle_scales
from mxfp4_linear.weights.packed import PackedWeight
from tests import oracle
from tests.emulator import aiter_assembly
from tests.kernels.dispatch import aiter_stand_in

CHECKOUT = os.environ.get(aiter_assembly.CHECKOUT_VARIABLE)
PROBLEM = Problem(MI355X, Operation(W4A4), 384, 96, 1184)

pytestmark = pytest.mark.filterwarnings("error::mxfp4_linear.errors.FallbackWarning")
needs_checkout = pytest.mark.skipif(
    not CHECKOUT, reason=f"needs {aiter_assembly.CHECKOUT_VARIABLE}"
)


@pytest.mark.parametrize("rotate", [False, True])
def test_a_large_call_runs_on_the_layers_own_buffers(mi355x, installed_aiter, rotate):
    x, (packed, scales) = oracle.random_input(290, 1184), oracle.random_weight(96, 1184)
    x[7, 100] = torch.inf
    layer, calls = MXFP4Linear.from_packed(packed, scales, scheme="w4a4", rotate=rotate), []

    def recording(**arguments):
        calls.append(arguments)
        return aiter_stand_in.gemm_a4w4_asm(**arguments)

    installed_aiter.gemm_a4w4_asm = recording
    y = layer(x)

    oracle.assert_matches(y, x, packed, scales, rotated=rotate)
    assert y.is_contiguous() and y._base is None
    assert calls[-1]["B"].data_ptr() == layer.shuffled_codes.data_ptr()
    assert calls[-1]["B_scale"].data_ptr() == layer.shuffled_scales.data_ptr()


def test_a_call_beyond_its_offsets_runs_in_chunks(mi355x, installed_aiter, monkeypatch):
    monkeypatch.setattr(aiter, "_OFFSET_LIMIT", 256 * 640 + 1)
    x, (packed, scales) = oracle.random_input(530, 1184), oracle.random_weight(96, 1184)
    launch = aiter.prepare(PROBLEM, aiter.plan(PROBLEM), x.device)
    oracle.assert_matches(
        launch(x, PackedWeight.from_plain(packed, scales), None), x, packed, scales
    )
    assert sum("aiter" not in launch.code.name for launch in mi355x.launches) == 3


def test_no_tile_is_offered_for_an_n_that_it_would_overrun():
    offered = {
        n: {
            (plan.tokens, plan.rows)
            for tokens in TOKEN_BUCKETS
            for plan in aiter.candidates(replace(PROBLEM, tokens=tokens, n=n))
        }
        for n in (8192, 8192 + 32)
    }
    assert offered[8192].issuperset(aiter_assembly.UNMASKED_TILES)
    assert offered[8192 + 32].isdisjoint(aiter_assembly.UNMASKED_TILES)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"operation": Operation(W4A16)}, "not w4a16"),
        ({"dtype": torch.float16}, "not torch.float16"),
        ({"bias_dtype": torch.bfloat16}, "round twice"),
        ({"n": 100}, "multiple of 32"),
        ({"k": 768}, "K above 768"),
        ({"n": 65536, "k": 65536}, "2 GiB of weights"),
    ],
)
def test_what_it_cannot_compute_is_refused_with_the_reason(change, reason):
    with pytest.raises(Unsupported, match=reason):
        plan_of("aiter", replace(PROBLEM, **change))


def test_pypis_unrelated_aiter_is_neither_mistaken_nor_imported(tmp_path, monkeypatch):
    (tmp_path / "aiter/ops").mkdir(parents=True)
    (tmp_path / "aiter/__init__.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    monkeypatch.setattr(aiter, "is_installed", aiter.is_installed.__wrapped__)
    assert "amd-aiter" in aiter.missing(MI355X)
    (tmp_path / "aiter/ops/gemm_op_a4w4.py").touch()
    assert aiter.missing(MI355X) is None


def test_the_bench_peer_is_within_its_tolerance_under_aiters_scale_rule(mi355x, installed_aiter):
    def quantize_rounding_up(x, shuffle):
        codes, scales = quantize(x, "rceil")
        return codes.view(torch.float4_e2m1fn_x2), preshuffle_scales(scales)

    def gemm_a4w4(A, B, **others):
        out = torch.empty(64, len(B), dtype=torch.bfloat16)
        name = aiter.AiterPlan(32, 128).kernel_name
        aiter_stand_in.gemm_a4w4_asm(A, B, out=out, kernelName=name, log2_k_split=0, **others)
        return out[: len(A)]

    installed_aiter.per_1x32_f4_quant_hip = quantize_rounding_up
    installed_aiter.gemm_a4w4 = gemm_a4w4
    x = torch.randn(60, 480, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight = oracle.random_weight(500, 480)
    exact = oracle.round_to_mxfp4(x) @ oracle.decode(*weight).T
    errors = (aiter_peer.build(x, *weight, copies=2)[1]() - exact).norm(dim=1) / exact.norm(dim=1)
    assert aiter_peer.TOLERANCE / 4 < errors.max() < aiter_peer.TOLERANCE


@needs_checkout
def test_the_stand_in_and_the_kernel_names_are_aiters():
    source = ast.parse(Path(CHECKOUT, "aiter/ops/gemm_op_a4w4.py").read_text())
    (real,) = (node for node in source.body if getattr(node, "name", "") == "gemm_a4w4_asm")
    ours = inspect.signature(aiter_stand_in.gemm_a4w4_asm).parameters
    assert [argument.arg for argument in real.args.args] == list(ours)
    table = Path(CHECKOUT, "hsa/gfx950/f4gemm/f4gemm_bf16_per1x32Fp4.csv").read_text()
    names = {row["knl_name"] for row in csv.DictReader(table.splitlines())}
    assert names.issuperset(aiter.AiterPlan(*tile).kernel_name for tile in aiter.TILES)


@needs_checkout
@pytest.mark.parametrize("tile", aiter.TILES, ids=str)
def test_every_tile_at_the_edge_of_the_limits(mi355x, installed_aiter, tile):
    """The shortest K, with N and M that fill their padding, so that any overrun leaves a buffer."""
    n, k = (512 if tile in aiter.UNMASKED_TILES else 256), aiter.MIN_K
    x, (packed, scales) = oracle.random_input(256, k), oracle.random_weight(n, k)
    launch = aiter.prepare(replace(PROBLEM, n=n, k=k), aiter.AiterPlan(*tile), x.device)
    oracle.assert_matches(
        launch(x, PackedWeight.from_plain(packed, scales), None), x, packed, scales
    )
