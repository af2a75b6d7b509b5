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
from mxfp4_linear.kernels.runtime import hip as runtime
from mxfp4_linear.kernels.runtime.hip import check_wait_states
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


def test_a_kernel_with_a_hazard_gives_way_before_it_runs(layer, mi355x, monkeypatch):
    hazard = 'asm volatile("v_exp_f32 v1, v1\\nv_mov_b32 v1, v1" ::: "v1");'
    rewrite_source(
        monkeypatch, "poison(sums, non_finite_lanes);", f"poison(sums, non_finite_lanes); {hazard}"
    )
    monkeypatch.setattr(runtime, "check_wait_states", check_wait_states)
    (warning,) = warnings_of_right_calls(layer, 3)
    assert re.search("not hip: .*hiprtc left a hazard .* a transcendental's result", warning)
    assert all(launch.code.name == "mxfp4_gemm" for launch in mi355x.launches)


def test_a_right_kernel_passes_the_scan(layer, monkeypatch):
    monkeypatch.setattr(runtime, "check_wait_states", check_wait_states)
    assert warnings_of_right_calls(layer, 3) == [] and layer.plan(3).backend == "hip"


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
def test_a_changed_aiter_gives_way_to_hip(layer, installed_aiter, changed, cause):
    del installed_aiter.gemm_a4w4_asm
    if changed:
        installed_aiter.gemm_a4w4_asm = changed
    (warning,) = warnings_of_right_calls(layer, 257, 258)
    assert "hip backend, not aiter" in warning and cause in warning
    assert layer.plan(4096).backend == "hip"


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


@pytest.mark.filterwarnings("ignore:.*triton backend, not hip")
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
    monkeypatch.setattr(choose, "_suits_hip", lambda problem: False)
    (warning,) = warnings_of_right_calls(layer, 3, 4)
    assert re.search("hip backend, not triton: .*outputs are wrong", warning)


class Capture:
    """Stands in for torch's graph, which a CPU lacks."""

    current = None

    def __enter__(self):
        Capture.current, self.is_replayable = self, True
        return self

    def __exit__(self, *_):
        self.capture_end()

    def capture_end(self):
        Capture.current = None

    def reset(self):
        self.is_replayable = False


@pytest.fixture
def checks(monkeypatch):
    """The problems that are checked, none of them inside a capture."""
    problems, check = [], selftest.check

    def recording(problem, *rest):
        assert Capture.current is None
        problems.append(problem)
        check(problem, *rest)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Capture)
    monkeypatch.setattr(guard, "is_capturing", lambda device: Capture.current is not None)
    monkeypatch.setattr(selftest, "check", recording)
    return problems


def test_in_a_capture_triton_serves_and_is_checked_as_the_capture_ends(layer, mi355x, checks):
    unwrapped = Capture.capture_end
    with Capture() as graph:
        (step_down,) = warnings_of_right_calls(layer, 3, 3)
    assert "not hip" in step_down and "warm_up" in step_down
    assert len(checks) == 1 and graph.is_replayable and Capture.capture_end is unwrapped
    # The same call keeps its kernel, and so its bits, while another size gets hip.
    assert warnings_of_right_calls(layer, 3) == [] and len(checks) == 1
    assert "mxfp4_linear" not in {launch.code.name for launch in mi355x.launches}
    assert warnings_of_right_calls(layer, 1) == []
    assert mi355x.launches[-1].code.name == "mxfp4_linear"


@pytest.mark.filterwarnings("ignore::mxfp4_linear.errors.FallbackWarning")
def test_a_graph_that_captured_a_wrong_kernel_cannot_be_replayed(layer, wrong_triton, checks):
    x = oracle.random_input(3, K)
    for _ in range(2):
        with pytest.raises(MXFP4Error, match="outputs are wrong"), Capture() as graph:
            layer(x)
        assert not graph.is_replayable
    with pytest.raises(MXFP4Error, match="outputs are wrong"):
        layer(x)


def with_room_for(monkeypatch, rows):
    def short_of_memory(problem, *rest):
        if problem.n > rows:
            raise torch.OutOfMemoryError
        check(problem, *rest)

    check = selftest.check
    monkeypatch.setattr(guard, "_SMALL_N", N // 2)
    monkeypatch.setattr(selftest, "check", short_of_memory)


def test_short_of_memory_triton_is_checked_on_a_smaller_layer(layer, checks, monkeypatch):
    with_room_for(monkeypatch, N // 2)
    step_down, smaller = warnings_of_right_calls(layer, 3)
    assert "not hip" in step_down and "smaller layer" in smaller and "warm_up" in smaller
    assert [problem.n for problem in checks] == [N // 2] and not guard.failure_of("hip")


@pytest.mark.filterwarnings("ignore::mxfp4_linear.errors.FallbackWarning")
def test_with_no_memory_for_any_check_nothing_serves(layer, monkeypatch):
    with_room_for(monkeypatch, 0)
    with pytest.raises(MXFP4Error, match=r"too little free memory.*warm_up"):
        layer(oracle.random_input(3, K))


@pytest.mark.gpu
@pytest.mark.parametrize("is_right", [True, False])
def test_a_real_capture_ends_with_the_check(monkeypatch, is_right):
    def prepare(problem, plan, device):
        launch = real_prepare(problem, plan, device)
        return launch if is_right else lambda *operands: 2 * launch(*operands)

    real_prepare, x = triton.prepare, oracle.random_input(3, K).cuda()
    monkeypatch.setenv(execute.BACKEND_VARIABLE, "triton")
    monkeypatch.setattr(triton, "prepare", prepare)
    monkeypatch.setattr(guard, "_is_guarded", lambda *_: True)
    monkeypatch.setattr(guard, "_failures", {})
    execute.forget_launchers()
    layer, graph = MXFP4Linear.from_packed(*WEIGHT, scheme="w4a4").cuda(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        graph.capture_begin()
        y = layer(x)
        if is_right:
            graph.capture_end()
            graph.replay()
            assert torch.equal(y, layer(x))
        else:
            with pytest.raises(MXFP4Error, match="outputs are wrong"):
                graph.capture_end()
            with pytest.raises(RuntimeError):
                graph.replay()
