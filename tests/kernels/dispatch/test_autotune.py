"""On a card that the rules were not measured on, warm-up keeps the fastest kernel that is right."""

import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mxfp4_linear import FusedLinear, MXFP4Linear, warm_up
from mxfp4_linear.errors import FallbackWarning, MXFP4Error
from mxfp4_linear.kernels import cuda, hip, triton
from mxfp4_linear.kernels.dispatch import autotune, execute, guard, tuning
from mxfp4_linear.kernels.hardware import CPU, H100, MI300X, MI355X, Architecture
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Problem
from mxfp4_linear.kernels.runtime import timing
from mxfp4_linear.operation import W4A4, Operation
from tests import oracle
from tests.nn.experts_case import Case

N, K = 32, 256
WEIGHT = oracle.random_weight(N, K)

pytestmark = pytest.mark.filterwarnings("error::mxfp4_linear.errors.FallbackWarning")


def restart():
    """As in a new process."""
    autotune._seen.clear()
    autotune._budget.__init__()
    execute.forget_launchers()


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv(autotune.VARIABLE, raising=False)
    monkeypatch.setattr(guard, "_failures", {})
    restart()
    yield
    restart()


@pytest.fixture
def card(mi355x, monkeypatch):
    """The emulator has no time, so here a call takes as long as its instructions are many."""

    def microseconds(calls):
        before = len(mi355x.launches)
        calls[0]()
        mi355x.timings += 1
        return sum(launch.instructions for launch in mi355x.launches[before:])

    mi355x.timings = 0
    monkeypatch.setattr(autotune, "_can_time", lambda device: True)
    monkeypatch.setattr(timing, "copies_to_cover_cache", lambda *_: 1)
    monkeypatch.setattr(timing, "microseconds_per_call", microseconds)
    return mi355x


def plant(monkeypatch, backend, change):
    def prepare(problem, plan, device):
        launch = real_prepare(problem, plan, device)
        return lambda *operands: change(lambda: launch(*operands))

    real_prepare = backend.prepare
    monkeypatch.setattr(backend, "prepare", prepare)


def slow(call):
    return [call() for _ in range(6)][-1]


def warmed_layer(tokens=1):
    layer = MXFP4Linear.from_packed(*WEIGHT, scheme="w4a4")
    warm_up(layer, max_tokens=tokens)
    return layer


def test_a_slow_first_choice_loses_once_and_for_all(card, monkeypatch):
    plant(monkeypatch, hip, slow)
    layer, x = warmed_layer(), oracle.random_input(1, K)
    oracle.assert_matches(layer(x), x, *WEIGHT)
    assert card.launches[-1].code.name == "mxfp4_gemm" and card.timings == 4
    assert [choice.backend for choice in tuning.read(MI355X).values()] == ["triton"]
    restart()
    assert warmed_layer().plan(1).backend == "triton" and card.timings == 4


def test_a_first_choice_that_wins_is_not_timed_again_either(card, monkeypatch):
    plant(monkeypatch, triton, slow)
    for _ in range(2):
        assert warmed_layer().plan(1).backend == "hip" and card.timings == 2
        restart()
    assert list(tuning.read(MI355X).values()) == [tuning.RULES]


@pytest.mark.parametrize(("wrong", "right"), [(hip, triton), (triton, hip)], ids=["hip", "triton"])
def test_a_wrong_kernel_never_wins_however_fast(card, monkeypatch, wrong, right):
    plant(monkeypatch, right, slow)
    plant(monkeypatch, wrong, lambda call: call().roll(1, 1))
    with pytest.warns(FallbackWarning, match="does not use its .* outputs are wrong"):
        layer, x = warmed_layer(), oracle.random_input(1, K)
    assert layer.plan(1).backend == right.PLANS[0].backend
    oracle.assert_matches(layer(x), x, *WEIGHT)


def test_serving_times_nothing_and_the_variable_turns_it_off(card, tuning_file, monkeypatch):
    MXFP4Linear.from_packed(*WEIGHT, scheme="w4a4")(oracle.random_input(1, K))
    monkeypatch.setenv(autotune.VARIABLE, "off")
    warmed_layer()
    assert card.timings == 0 and not tuning_file.exists()


def test_which_cards_are_timed(monkeypatch):
    cards = [MI355X, MI300X, Architecture("sm_89", 128), H100, CPU]
    assert list(map(autotune.is_on, cards)) == [True, True, True, False, False]
    monkeypatch.setenv(autotune.VARIABLE, "on")
    assert list(map(autotune.is_on, cards)) == [True, True, True, True, False]
    monkeypatch.setenv(execute.BACKEND_VARIABLE, "triton")
    assert not autotune.is_on(MI355X)
    monkeypatch.setenv(autotune.VARIABLE, "0")
    with pytest.raises(MXFP4Error, match="use 'on' or 'off'"):
        autotune.is_on(MI355X)


def test_a_file_that_cannot_be_used_costs_a_warning_and_no_timing(card, tmp_path, monkeypatch):
    (tmp_path / "tuning").write_text("in the way")
    with pytest.warns(FallbackWarning, match="could not time.*cannot write the tuning file"):
        assert warmed_layer().plan(1).backend == "hip"
    assert card.timings == 0


@pytest.fixture
def slow_compiler(card, monkeypatch):
    """Each kernel takes 0.4 s to prepare, and Triton's are the faster ones."""
    clock = SimpleNamespace(now=0.0, timed=[])

    def checked(problem, plan, device):
        clock.now += 0.4
        clock.timed.append((problem.n, problem.tokens))
        return lambda *_: 1 if plan.backend == "triton" else 2

    monkeypatch.setattr(autotune, "monotonic", lambda: clock.now)
    monkeypatch.setattr(guard, "checked", checked)
    monkeypatch.setattr(timing, "microseconds_per_call", lambda calls: calls[0]())
    return clock


def test_all_kinds_of_call_share_one_minute_and_none_is_left_for_later(slow_compiler):
    problem = Problem(MI355X, Operation(W4A4), 1, N, 32)
    kinds = [[replace(problem, n=n, tokens=m) for m in TOKEN_BUCKETS] for n in range(32, 1000, 32)]
    for buckets in kinds:
        autotune.tune_new(buckets, torch.device("cpu"))
    assert autotune.MAX_SECONDS - 2 < slow_compiler.now <= autotune.MAX_SECONDS
    assert len({n for n, _ in slow_compiler.timed}) >= 8
    assert len(tuning.read(MI355X)) == len(kinds) * len(TOKEN_BUCKETS)
    # Sizes between two that Triton won get it too, and those of a kind that was not timed do not.
    assert (128, 8) not in slow_compiler.timed
    assert execute.plan_for(replace(problem, n=128, tokens=8)).backend == "triton"
    assert execute.plan_for(kinds[-1][0]).backend == "hip"


def assert_agrees(layer, x, weight):
    """Whichever kernel won. Each backend's own tests hold it to its exact sums."""
    expected = oracle.round_to_mxfp4(x) @ oracle.decode(*weight).T
    assert ((layer(x.cuda()).cpu() - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()


@pytest.mark.gpu
def test_forced_on_it_times_layers_fused_calls_and_experts_once(monkeypatch):
    monkeypatch.setenv(autotune.VARIABLE, "on")
    timed, real_timing = Counter(), timing.microseconds_per_call
    monkeypatch.setattr(
        timing, "microseconds_per_call", lambda calls: timed.update(["all"]) or real_timing(calls)
    )
    weight, x = oracle.random_weight(2048, 2048), oracle.random_input(16, 2048)
    layer = MXFP4Linear.from_packed(*weight, scheme="w4a4")
    fused = FusedLinear(layer, gate=layer, activation="silu")
    block = Case().module
    block.top_k = 2
    model = torch.nn.ModuleList([layer, fused, block]).cuda()
    started = time.monotonic()
    warm_up(model, max_tokens=16)
    table, timings = tuning.read(execute.architecture_of(torch.device("cuda", 0))), timed["all"]
    print(f"{timings} timings in {time.monotonic() - started:.1f} s: {table}")
    assert timings >= 4 and {key.tokens for key in table} == {1, 2, 4, 8, 16}
    assert any("experts" in key.variant for key in table) and not guard._failures
    assert_agrees(layer, x, weight)
    restart()
    warm_up(model, max_tokens=16)
    assert timed["all"] == timings


@pytest.mark.gpu
def test_forced_on_a_real_clock_finds_a_planted_slow_kernel(monkeypatch):
    monkeypatch.setenv(autotune.VARIABLE, "on")
    weight, x = oracle.random_weight(2048, 2048), oracle.random_input(1, 2048)
    layer = MXFP4Linear.from_packed(*weight, scheme="w4a4").cuda()
    first = layer.plan(1).backend
    if first == "triton":
        pytest.skip("this card has one backend")
    for _ in range(2):
        plant(monkeypatch, {"cuda": cuda, "hip": hip}[first], slow)
    warm_up(layer, max_tokens=1)
    assert layer.plan(1).backend == "triton"
    assert_agrees(layer, x, weight)
