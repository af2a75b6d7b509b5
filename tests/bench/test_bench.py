import dataclasses
import json
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from mxfp4_linear import MXFP4Error, dequantize
from mxfp4_linear.bench import aiter_peer, contenders, ours, results, shapes
from mxfp4_linear.bench.contenders import Contender, contenders_for
from mxfp4_linear.bench.measure import ShapeResult, measure
from mxfp4_linear.bench.shapes import ExpertShape, Shape, StepShape
from mxfp4_linear.bench.workloads import ExpertsWorkload
from mxfp4_linear.cli import build_app
from mxfp4_linear.kernels import cpu
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.kernels.runtime import timing
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, W4A16, Operation
from mxfp4_linear.weights import unshuffle_scales, unshuffle_weight
from tests.emulator import emulate

CPU = torch.device("cpu")
STEP = StepShape(3, "tiny", hidden=96, inner=64, qkv=160, blocks=2)
EXPERTS = ExpertShape(5, experts=6, top_k=2, hidden=64, inner=96)
PUBLISH = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "publish.py"))


def bench(*arguments):
    return CliRunner().invoke(build_app(), ["bench", *arguments], catch_exceptions=False).stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_prints_a_table_and_json(device):
    options = ["--device", device, "--shape", "4x288x512", "--jobs", "1"]
    assert "x bf16" in bench(*options)
    rows = {row["contender"]: row for row in json.loads(bench(*options, "--json"))["results"]}
    assert {"bf16", *SCHEMES} <= set(rows)
    assert "bf16" in rows["w4a4"]["speedup"]


def test_options_choose_the_shapes_and_the_contenders():
    printed = bench(
        *("--device", "cpu", "--experts", "1x4x2x64x32", "--tokens", "1, 6,40", "--uneven"),
        *("--max-tokens", "8", "--only", "w4a8*", "--rotate", "--json"),
    )
    rows = json.loads(printed)["experts"]["results"]
    assert {row["contender"] for row in rows} == {"w4a8", "w4a8, rotated"}
    assert {(row["m"], row["uneven"]) for row in rows} == {(1, False), (6, False), (6, True)}


@pytest.mark.parametrize("shape", [STEP, EXPERTS], ids=str)
def test_every_scheme_passes_the_check_of_a_chain(shape):
    result = measure(shape, contenders_for(CPU, SCHEMES.values(), rotate=True), CPU)
    assert (result.failures, len(result.microseconds)) == ({}, 2 * len(SCHEMES))


@pytest.mark.parametrize("shape", [Shape(2, 32, 64), STEP, EXPERTS], ids=str)
def test_a_wrong_result_is_never_timed(shape):
    def swapping_gate_and_up(build, *arguments):
        def spoiled(value):
            if isinstance(value, tuple):
                return value._make(map(spoiled, value))
            is_weight = isinstance(value, torch.Tensor) and value.dtype == torch.uint8
            return value.roll(value.shape[-2] // 2, -2) if is_weight else value

        return build(*map(spoiled, arguments))

    wrong = [
        dataclasses.replace(each, build=partial(swapping_gate_and_up, each.build))
        for each in contenders_for(CPU, SCHEMES.values(), rotate=False)
    ]
    result = measure(shape, wrong, CPU)
    assert set(result.microseconds) <= {"plain read"}  # which computes nothing
    assert all("it is wrong" in result.failures[scheme] for scheme in SCHEMES)


def test_our_own_failure_ends_in_an_error_after_the_other_results(monkeypatch):
    monkeypatch.setattr(ours, "layers", lambda *_: [lambda x: x[:, :32]])
    result = CliRunner().invoke(build_app(), "bench --device cpu --shape 2x32x64 --json")
    assert "failed at shape 2x32x64" in str(result.exception)
    timed = [row["contender"] for row in json.loads(result.stdout)["results"]]
    assert timed == ["bf16", "torch INT4", "plain read"]


@pytest.mark.parametrize("shape", [STEP, EXPERTS], ids=str)
def test_the_kernels_between_the_layers_of_a_peer_are_right(shape, monkeypatch):
    monkeypatch.setattr(contenders, "_runs_triton", lambda device: True)
    monkeypatch.setattr("mxfp4_linear.bench.measure._timer", lambda *_: lambda n: [1.0])
    peers = contenders_for(CPU, [], rotate=False)
    with emulate():
        result = measure(shape, peers, CPU)
    assert (result.failures, set(result.microseconds)) == ({}, {"bf16", "plain read"})


def test_aiters_experts_get_padded_stacks_in_its_layout(monkeypatch):
    def values(codes, scales):
        assert codes.is_shuffled and codes.shape[1] % 256 == codes.shape[2] % 128 == 0
        flat = (each.view(torch.uint8).flatten(0, 1) for each in (codes, scales))
        rows, k = codes.shape[0] * codes.shape[1], 2 * codes.shape[2]
        plain = unshuffle_weight(next(flat)), unshuffle_scales(next(flat), rows, k)
        return dequantize(*plain).unflatten(0, codes.shape[:2])

    class StandIn:
        class QuantType:
            per_1x32 = "blocks"

        def fused_moe(hidden_states, w1, w2, topk_weight, topk_ids, quant_type, w1_scale, w2_scale):
            first, second = values(w1, w1_scale)[topk_ids], values(w2, w2_scale)[topk_ids]
            gate, up = torch.einsum("th,tjih->tji", hidden_states.float(), first).chunk(2, -1)
            return torch.einsum("tji,tjhi,tj->th", gate * gate.sigmoid() * up, second, topk_weight)

    for name in ("aiter", "aiter.fused_moe"):
        monkeypatch.setitem(sys.modules, name, StandIn)
    operation = Operation(W4A16, activation=ACTIVATIONS["silu"])
    peer = Contender("aiter", ExpertShape, aiter_peer.experts, operation)
    assert measure(ExpertShape(3, 4, 2, 96, 160), [peer], CPU).failures == {}


@pytest.mark.parametrize("shape", [Shape(2, 32, 64), STEP, EXPERTS], ids=str)
def test_what_is_compiled_ahead_is_what_is_then_called(shape, monkeypatch):
    called = set()
    monkeypatch.setattr(execute, "_launchers", {})
    monkeypatch.setattr(
        cpu,
        "prepare",
        lambda p, *rest, real=cpu.prepare: called.add(p) or real(p, *rest),
    )
    measure(shape, contenders_for(CPU, [W4A16], rotate=False), CPU)
    assert called == set(ours.problems_of(shape, Operation(W4A16), execute.architecture_of(CPU)))


def test_uneven_routing_sends_half_of_the_tokens_to_one_expert():
    workload = ExpertsWorkload(ExpertShape(200, 64, 2, 32, 32, uneven=True), CPU)
    assert all(100 <= (index == 0).sum() < 120 for index, _ in workload.routings)


def test_rates_and_ratios_follow_from_the_times():
    result = ShapeResult(Shape(16, 1000, 4096), {"bf16": 10.0, "w4a16": 4.0})
    row = results.as_json([result], contenders_for(CPU, [W4A16], False), CPU)["results"][1]
    assert row["gigabytes_per_second"] == (2_176_000 + 131_072 + 32_000) / 4000
    assert row["teraflops"] == 32.768
    assert row["speedup"] == {"bf16": 2.5}


def made_up_report():
    """w4a8 takes 10 µs everywhere, and its peer 20, but 5 on the first two contest shapes."""
    every_shape = [shape for each in shapes.SETS.values() for shape in each]
    entries = [
        Contender(name, kind, None, Operation(W4A16), is_ours=name.startswith("w4a8"))
        for kind in results.PARTS
        for name in ("Humming W4A8", "w4a8", "w4a8, rotated")
    ]
    times = {"w4a8": 10.0, "w4a8, rotated": 11.0}
    measured = [
        ShapeResult(shape, times | {"Humming W4A8": 5.0 if shape in shapes.CONTEST[:2] else 20.0})
        for shape in every_shape
    ]
    served = {
        name: {"tokens_per_second": [rate, 4 * rate, 1], "steps": {"16": {"busy_ms": 6000 / rate}}}
        for name, rate in {"stock": 1000, "fp8": 3000, "w4a8": 1500}.items()
    }
    vllm = dict.fromkeys(PUBLISH["MODELS"], served)
    return results.as_json(measured, entries, CPU) | {"vllm": vllm}


def test_the_pages_tables_follow_from_the_data():
    page = "".join(f"<!-- table: {name} -->\nstale\n<!-- end -->\n" for name in PUBLISH["TABLES"])
    filled = PUBLISH["filled"](page, made_up_report())
    assert "stale" not in filled
    assert PUBLISH["filled"](filled, made_up_report()) == filled
    # Of the 18 shapes with up to 16 tokens, two have 0.5 and the rest 2.
    assert f"| Layers, 1 to 16 | {2 ** (14 / 18):.2f} (0.50) |" in filled
    assert "| Experts, above 16 | 2.00 (2.00) |" in filled
    assert "| 4x2880x512 | 5.0 | 10.0 | 11.0 |" in filled
    assert "| 1,500 (1 to 6,000) | 1.50 | 0.50 |" in filled
    assert "| Decode at batch 16, busy ms | 6.00 | 2.00 | 4.00 | 1.50 | 0.50 |" in filled
    assert "| `w4a8` | 10% (10%) |" in filled


@pytest.mark.parametrize("page", PUBLISH["PAGES"], ids=lambda page: page.name)
def test_the_published_tables_are_those_of_the_stored_run(page):
    assert PUBLISH["filled"](page.read_text(), PUBLISH["read_results"]()) == page.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 4x64", "MxNxK"),
        ("--shape 4x64x48", "multiple of 32"),
        ("--shape 4x²x64", "MxNxK"),
        (f"--shape {'9' * 5000}x32x32", "no size may be above"),
        ("--shape 1x1000000x1048576 --device cpu", "more than half of the .* memory"),
        ("--shape 1000000x1000000x32 --device cpu", "more than half of the .* memory"),
        ("--experts 1x100000x2x4096x4096 --device cpu", "more than half of the .* memory"),
        ("--experts 1x2x3x32x32", "cannot choose 3 of 2"),
        ("--experts 1x2x1x32x48", "multiple of 32"),
        ("--set llama", "no set 'llama'; use contest"),
        ("--tokens 1,,2", "--tokens"),
        ("--shape 1x32x32 --uneven", "is for experts"),
        ("--shape 1x32x32 --device cpu --only humming", "matches none of 'bf16'"),
        ("--scheme w4a2", "unknown scheme"),
        ("--device cuda:99", "no GPU cuda:99"),
        ("--max-tokens 0", "no shape"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_options_name_their_cause(arguments, message):
    with pytest.raises(MXFP4Error, match=message):
        bench(*arguments.split())


@pytest.mark.gpu
def test_timing_many_graphs_keeps_none_of_their_memory():
    def reserved_after_timing():
        timing.microseconds_per_call([lambda: torch.ones(1 << 24, device="cuda")], replays=1)
        return torch.cuda.memory_reserved()

    reserved = [reserved_after_timing() for _ in range(10)]
    assert reserved[-1] <= reserved[1]
