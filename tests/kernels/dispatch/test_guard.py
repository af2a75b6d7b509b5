"""A kernel for AMD that is wrong, or will not build, costs one warning and no wrong result."""

import re
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mxfp4_linear import FusedLinear, MXFP4Linear
from mxfp4_linear.errors import FallbackWarning, MXFP4Error
from mxfp4_linear.kernels import hip, reference, triton
from mxfp4_linear.kernels.dispatch import choose, execute, guard, selftest
from mxfp4_linear.kernels.hip import launch, programs
from tests import oracle
from tests.kernels.dispatch.aiter_stand_in import gemm_a4w4_asm
from tests.nn.experts_case import Case

N, K = 32, 1024
WEIGHT = oracle.random_weight(N, K)


@pytest.fixture
def layer(mi355x, monkeypatch):
    monkeypatch.setattr(launch, "_loaded", {})
    return MXFP4Linear.from_packed(*WEIGHT, scheme="w4a4")


def rewrite_source(monkeypatch, right, wrong):
    sources = {name: text.replace(right, wrong) for name, text in programs._sources().items()}
    assert sources != programs._sources()
    monkeypatch.setattr(programs, "_sources", lambda: sources)


def warnings_of_right_calls(layer, *token_counts):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in token_counts:
            x = oracle.random_input(tokens, K)
            oracle.assert_matches(layer(x), x, *WEIGHT)
    return [str(each.message) for each in caught if each.category is FallbackWarning]


def test_a_right_kernel_is_checked_once_and_quietly(layer, mi355x):
    state = torch.get_rng_state()
    assert warnings_of_right_calls(layer, 3) == []
    launches = len(mi355x.launches)
    assert warnings_of_right_calls(layer, 4) == []
    assert launches > 1 and len(mi355x.launches) == launches + 1
    assert layer.plan(4).backend == "hip"
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("block % 4 * 64", "block % 2 * 64", "on random data, .* outputs are wrong"),
        ("poison(sums, non_finite_lanes);", ";", "a token with a NaN gave finite outputs"),
        ("sums = one_round_at_a_time();", "", r"with inputs near 2\^-124"),
        ("_pk_fp4_bf16(", "_of_another_llvm(", "CompileError: .* undeclared identifier"),
    ],
)
def test_a_wrong_hip_kernel_gives_way_to_triton(layer, monkeypatch, right, wrong, cause):
    rewrite_source(monkeypatch, right, wrong)
    (warning,) = warnings_of_right_calls(layer, 3, 4, 2)
    assert re.search(f"triton backend, not hip: .*w4a4 4x32x1024.*{cause}.*report", warning)
    assert layer.plan(3).backend == "triton"


def renamed_arguments(XQ, WQ, x_scale, w_scale, out, **options):
    raise AssertionError("it cannot be called")


def swapped_scales(A, B, A_scale, B_scale, out, **options):
    return gemm_a4w4_asm(A, B, A_scale.flip(0), B_scale, out, **options)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (renamed_arguments, "TypeError"),
        (swapped_scales, "outputs are wrong"),
        (lambda out, **_: torch.zeros_like(out), "outputs are wrong"),
        (None, "AttributeError"),
    ],
    ids=["signature", "layout", "returns its result", "function gone"],
)
def test_a_changed_aiter_gives_way_to_triton(layer, installed_aiter, changed, cause):
    del installed_aiter.gemm_a4w4_asm
    if changed:
        installed_aiter.gemm_a4w4_asm = changed
    (warning,) = warnings_of_right_calls(layer, 257, 258)
    assert "triton backend, not aiter" in warning and cause in warning
    assert layer.plan(4096).backend == "triton"


def test_reordered_aiter_arguments_do_no_harm(layer, installed_aiter):
    def reordered(out, B_scale, A_scale, B, A, **options):
        return gemm_a4w4_asm(A, B, A_scale, B_scale, out, **options)

    installed_aiter.gemm_a4w4_asm = reordered
    assert warnings_of_right_calls(layer, 257) == []
    assert layer.plan(257).backend == "aiter"


def test_a_forced_backend_fails_and_does_not_fall_back(layer, monkeypatch):
    rewrite_source(monkeypatch, "block % 4 * 64", "block % 2 * 64")
    monkeypatch.setenv(execute.BACKEND_VARIABLE, "hip")
    for _ in range(2):
        with pytest.raises(MXFP4Error, match=r"BACKEND=hip.*outputs are wrong"):
            layer(oracle.random_input(3, K))


@pytest.fixture
def wrong_triton(monkeypatch):
    """Its kernels lose the last block of each token, as one with a wrong bound would."""

    def prepare(problem, plan, device):
        launch = reference.prepare(problem, plan, device)
        return lambda x, *rest: launch(torch.nn.functional.pad(x[:, :-32], (0, 32)), *rest)

    monkeypatch.setattr(triton, "prepare", prepare)
    monkeypatch.setattr(triton, "plan", lambda problem: SimpleNamespace(backend="triton"))
    monkeypatch.setattr(triton, "SUPPORT", reference.SUPPORT)


@pytest.mark.parametrize("kind", ["layer", "fused", "experts"])
def test_with_no_right_kernel_serving_stops(layer, wrong_triton, kind):
    layer.scheme, x, experts = "w4a16", oracle.random_input(300, K), Case()
    call = {
        "layer": lambda: layer(x),
        "fused": lambda: FusedLinear(layer, gate=layer, activation="silu")(x),
        "experts": lambda: experts.module(*experts.inputs(3)),
    }[kind]
    with mock.patch.object(hip, "missing", lambda architecture: "it is not there"):
        for _ in range(2):
            with pytest.raises(MXFP4Error, match=r"no kernel .*outputs are wrong.*linear report"):
                call()


def test_a_wrong_triton_kernel_gives_way_to_any_other(layer, wrong_triton, monkeypatch):
    monkeypatch.setattr(choose, "_suits_one_launch", lambda problem: False)
    (warning,) = warnings_of_right_calls(layer, 3, 4)
    assert re.search("hip backend, not triton: .*outputs are wrong", warning)


def out_of_memory(*arguments):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    "obstacle", [(guard, "_is_capturing", lambda device: True), (selftest, "check", out_of_memory)]
)
def test_of_kernels_that_cannot_be_checked_only_triton_runs_and_none_is_blamed(
    layer, mi355x, obstacle
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*obstacle)
        step_down, unchecked = warnings_of_right_calls(layer, 3)
    assert "not hip" in step_down and "triton unchecked" in unchecked and "warm_up" in unchecked
    # The same call keeps its kernel, and so its bits, while another size gets hip.
    assert warnings_of_right_calls(layer, 3) == []
    assert "mxfp4_linear" not in {launch.code.name for launch in mi355x.launches}
    assert warnings_of_right_calls(layer, 1) == []
    assert mi355x.launches[-1].code.name == "mxfp4_linear"
