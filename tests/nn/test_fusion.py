"""`FusedLinear` keeps the contract on every backend, or runs its steps apart and says so."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from mxfp4_linear import Activation, FusedLinear, MXFP4Error, MXFP4Linear, warm_up
from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels.dispatch import execute, planning
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES
from tests import oracle, oracle_fused
from tests.nn.test_on_gpu import capture
from tests.oracle import random_input
from tests.oracle_fused import Weight, random_projection

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("error::mxfp4_linear.errors.FallbackWarning"),
]
# Limits low enough for random sums to reach.
EVERY_ACTIVATION = [
    *ACTIVATIONS.values(),
    Activation("silu", limit=1.5),
    Activation("silu_step", limit=1.5),
    Activation("situ", limit=2.0, alpha=1.5),
]


@dataclass
class Case:
    scheme: str = "w4a16"
    activation: Activation | None = ACTIVATIONS["silu"]
    norm: bool = True
    residual: bool = True
    merged: bool = True
    bias: bool = True
    rotate: bool = False
    static: bool = False
    n: int = 96
    k: int = 352
    dtype: torch.dtype = torch.bfloat16
    device: str = "cpu"

    def __post_init__(self):
        bias_dtype = self.dtype if self.bias else None
        self.up = random_projection(self.n, self.k, 1, bias_dtype, self.static)
        is_gated = self.activation is not None and self.activation.gated
        self.gate = random_projection(self.n, self.k, 2, bias_dtype) if is_gated else None
        linear, gate = self.up, self.gate
        if gate and self.merged:
            parts = zip(gate[:3], linear[:3], strict=True)
            joined = (None if pair[0] is None else torch.cat(pair) for pair in parts)
            linear, gate = Weight(*joined, self.up.input_scale), None
        norm = nn.RMSNorm(self.k, 0.5, dtype=self.dtype).requires_grad_(False)
        norm.weight.copy_(random_input(1, self.k, seed=3)[0] / 2)
        self.module = FusedLinear(
            self.layer(linear),
            gate=gate and self.layer(gate),
            activation=self.activation,
            norm=norm if self.norm else None,
        ).to(self.device)

    def layer(self, weight):
        options = {"rotate": self.rotate, "input_scale": weight.input_scale, "dtype": self.dtype}
        return MXFP4Linear.from_packed(*weight[:3], self.scheme, **options)

    def inputs(self, tokens):
        seeds = (4, 5) if self.norm and self.residual else (4,)
        return [random_input(tokens, self.k, self.dtype, seed, self.device) for seed in seeds]

    def check(self, x, residual=None):
        before = x.clone(), residual if residual is None else residual.clone()
        result = self.module(x, residual)
        torch.testing.assert_close((x, residual), before, rtol=0, atol=0, equal_nan=True)
        y, total = (result, None) if residual is None else result
        settings = self.module._calls(self.dtype)[-(residual is not None)]
        plan = execute.plan_for(execute.problem_for(max(x[..., 0].numel(), 1), *settings))
        oracle_fused.assert_fused_matches(
            *(y, x, self.up, self.scheme, self.activation, self.gate),
            *(self.module.norm.weight if self.norm else None, 0.5, residual, total),
            rotated=self.rotate,
            sum_bits=oracle.sum_bits_of(plan, self.scheme),
            product=oracle.product_of(plan, self.scheme),
        )


def test_a_residual_a_norm_and_a_gate_at_once(any_backend, scheme):
    case = Case(scheme, device=any_backend.device)
    x, residual = case.inputs(5)
    x[1, 351], x[3], residual[3] = torch.nan, 0, 0
    case.check(x, residual)


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (1, {"norm": False, "bias": False, "n": 1056, "k": 2880}),
        (70, {"merged": False, "n": 100, "rotate": True, "residual": False}),
        (33, {"activation": None, "n": 100, "dtype": torch.float16}),
        (300, {"n": 288}),
    ],
    ids=["gate", "separate gate", "norm", "prefill"],
)
def test_each_part_at_other_sizes(backend, scheme, tokens, options):
    is_static = SCHEMES[scheme].scales_tokens and tokens == 300
    case = Case(scheme, static=is_static, device=backend.device, **options)
    case.check(*case.inputs(tokens))


@pytest.mark.parametrize("activation", EVERY_ACTIVATION, ids=str)
def test_every_activation(backend, activation):
    case = Case(activation=activation, norm=False, device=backend.device)
    (x,) = case.inputs(5)
    x[1], x[2, 0] = x[1] * 64, torch.nan
    case.check(x)


@pytest.mark.parametrize("shape", [(0, 352), (2, 3, 352)])
def test_any_leading_dimensions_and_strides(shape):
    case = Case()
    x, residual = (each[::2][: 6 * bool(shape[0])].view(shape) for each in case.inputs(12))
    case.check(x, residual)


@pytest.mark.parametrize("wrong", ["row", "token", "gate"])
def test_the_oracle_catches_a_small_fault(scheme, wrong):
    case = Case(scheme, residual=False)
    (x,) = case.inputs(5)
    y, up, gate = case.module(x), case.up, case.gate
    if wrong == "row":
        y[:, 7] = y[:, 8]
    elif wrong == "token":
        y[3] *= 1.02
    else:
        up, gate = gate, up
    norm = case.module.norm.weight, 0.5
    with pytest.raises(AssertionError, match="outputs are wrong"):
        oracle_fused.assert_fused_matches(
            y, x, up, scheme, case.activation, gate, *norm, sum_bits=12
        )


@pytest.mark.parametrize("merged", [False, True])
def test_gradients_are_those_of_the_steps(merged):
    case = Case(merged=merged, dtype=torch.float32)
    norm = case.module.norm.requires_grad_()
    x, residual = (each.requires_grad_() for each in case.inputs(5))

    def by_hand():
        inputs = norm(x + residual).double()
        g, u = (inputs @ oracle.decode(*each[:2]).T + each.bias for each in (case.gate, case.up))
        return nn.functional.silu(g) * u, x + residual

    gradients = (
        torch.autograd.grad(y.sum() + total.square().sum(), (x, residual, norm.weight))
        for y, total in (case.module(x, residual), by_hand())
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("merged", [False, True])
def test_it_compiles_whole(merged):
    torch.compiler.reset()
    case = Case("w4a8", merged=merged, static=merged)
    compiled = torch.compile(case.module, fullgraph=True, dynamic=True, backend="aot_eager")
    for inputs in (case.inputs(3), case.inputs(40)):
        assert all(map(torch.equal, compiled(*inputs), case.module(*inputs)))


def doubled(module):
    module.register_forward_hook(lambda module, inputs, output: 2 * output)


@pytest.mark.parametrize(
    ("options", "change", "cause"),
    [
        ({}, lambda fused: doubled(fused.linear), "hook"),
        ({}, lambda fused: doubled(fused.norm), "hook"),
        ({}, lambda fused: setattr(fused, "gate", nn.Sequential(fused.gate, nn.Tanh())), "adapter"),
        ({}, lambda fused: setattr(fused.gate, "scheme", "w4a4"), "differ in scheme"),
        ({"scheme": "w4a8", "static": True}, lambda fused: None, "static input scale"),
    ],
)
def test_it_steps_aside_for_what_a_kernel_would_skip(options, change, cause):
    case = Case(merged=False, dtype=torch.float32, residual=False, **options)
    fused, (x,) = case.module, case.inputs(3)
    change(fused)
    with pytest.warns(FallbackWarning, match=cause):
        y = fused(x)
    inputs = fused.norm(x)
    torch.testing.assert_close(y, nn.functional.silu(fused.gate(inputs)) * fused.linear(inputs))


def test_the_default_epsilon_is_torchs():
    fused = FusedLinear(Case().module.linear, norm=nn.RMSNorm(352, dtype=torch.bfloat16))
    x = random_input(3, 352) * 2.0**-12
    with torch.no_grad():
        torch.testing.assert_close(fused(x), fused.linear(fused.norm(x)), rtol=0.02, atol=0.02)


def test_a_forced_backend_that_cannot_fuse_gets_the_steps(monkeypatch):
    from mxfp4_linear.kernels import reference
    from mxfp4_linear.kernels.problem import Support

    case = Case(dtype=torch.float32)
    expected = case.module(*case.inputs(3))
    monkeypatch.setenv(execute.BACKEND_VARIABLE, "reference")
    monkeypatch.setattr(reference, "SUPPORT", Support(SCHEMES.values()))
    with pytest.warns(FallbackWarning, match="unfused: reference has no activation, norm"):
        warm_up(case.module, 4)
        torch.testing.assert_close(case.module(*case.inputs(3)), expected)


@pytest.mark.parametrize("merged", [False, True])
def test_warm_up_prepares_the_fused_calls(merged, monkeypatch):
    case = Case("w4a8", merged=merged, static=merged)
    monkeypatch.setattr(execute, "_launchers", {})
    warm_up(case.module, 8)
    monkeypatch.setattr(planning, "prepare", lambda *_: pytest.fail("prepared while serving"))
    case.check(*case.inputs(7))
    case.check(case.inputs(1)[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda layer: FusedLinear(nn.Linear(32, 32)), "quantize them first"),
        (lambda layer: FusedLinear(layer, activation="swish"), "unknown activation 'swish'"),
        (lambda layer: FusedLinear(layer, activation=Activation("silu", limit=0)), "positive"),
        (lambda layer: FusedLinear(layer, gate=layer), "needs a gated activation"),
        (lambda layer: FusedLinear(layer, norm=nn.LayerNorm(64)), r"nn.RMSNorm\(64\)"),
        (lambda layer: FusedLinear(layer)(torch.ones(64), torch.ones(64)), "only before a norm"),
        (
            lambda layer: FusedLinear(layer, norm=nn.RMSNorm(64))(
                torch.ones(2, 64), torch.ones(64)
            ),
            r"the residual is .* shape \[64\]",
        ),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(MXFP4Error, match=message):
        make(MXFP4Linear(64, 64))


def test_replays_equal_eager_calls(gpu_backend, scheme):
    case = Case(scheme, device="cuda")
    x, residual = case.inputs(5)
    graph, replayed = capture(lambda: case.module(x, residual))
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, replayed, case.module(x, residual)))
