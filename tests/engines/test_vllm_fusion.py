"""The Inductor pass, in vLLM's piecewise compilation as a GPU has it."""

import json
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.config import CompilationMode, VllmConfig

from mxfp4_linear import MXFP4Error, MXFP4Linear, load_model
from mxfp4_linear.integrations.vllm import fusion
from mxfp4_linear.kernels import cpu
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.kernels.problem import Support
from mxfp4_linear.operation import SCHEMES
from tests.engines import models
from tests.engines.vllm_driver import running

COMPILED = {
    "enforce_eager": False,
    "worker_cls": "piecewise_worker.Worker",
    "kernel_config": {"enable_jit_warmup": False},
}
NORM, ADD_AND_NORM = torch.ops.vllm_ir.rms_norm, torch.ops.vllm_ir.fused_add_rms_norm


def swiglu(y, activation=F.silu):
    half = y.shape[-1] // 2
    return activation(y[..., :half]) * y[..., half:]


def as_transformers(layer, x, residual, weight):
    total = residual[None] + x[None]
    return swiglu(layer(NORM(total, weight, 1e-2))), total


def as_vllm(layer, x, residual, weight):
    normed, total = ADD_AND_NORM(x, residual, weight, 1e-2)
    return swiglu(layer(normed)), total


def with_lora(layer, x, residual, weight):
    normed, total = ADD_AND_NORM(x, residual, weight, 1e-2)
    return swiglu(layer(normed) + normed[:, :1]), total


def with_gate_read_twice(layer, x, residual, weight):
    y = layer(NORM(x, weight, 1e-2))
    gate = F.silu(y[:, :64])
    return gate * y[:, 64:], gate


BLOCKS = {
    "transformers": (as_transformers, "residual add + RMSNorm + linear + SiLU-and-multiply"),
    "vllm": (as_vllm, "residual add + RMSNorm + linear + SiLU-and-multiply"),
    "lora": (with_lora, None),
    "gate read twice": (with_gate_read_twice, "RMSNorm + linear"),
    "float32 norm": (
        lambda layer, x, _, weight: swiglu(layer(NORM(x, weight.float() + 1, 1e-2))),
        "linear + SiLU-and-multiply",
    ),
    "norm by head": (
        lambda layer, x, _, weight: layer(NORM(x.view(-1, 2, 32), weight[:32], 1e-2).flatten(1)),
        None,
    ),
    "broadcast add": (
        lambda layer, x, residual, weight: layer(NORM(x + residual[:1], weight, 1e-2)),
        "RMSNorm + linear",
    ),
    "gelu": (lambda layer, x, *_: swiglu(layer(x), F.gelu), None),
    "halves swapped": (lambda layer, x, *_: F.silu((y := layer(x))[:, 64:]) * y[:, :64], None),
}


@torch.no_grad()
def fuse(block, monkeypatch):
    """Return the block's results as written and after the pass."""
    monkeypatch.setattr(fusion, "_warmed_up", {})
    torch.manual_seed(0)
    layer = MXFP4Linear.from_linear(torch.nn.Linear(64, 128).bfloat16(), "w4a16", rotate=True)
    inputs = [torch.randn(shape).bfloat16() for shape in ([5, 64], [5, 64], [64])]
    options = {"tracing_mode": "fake", "_allow_non_fake_inputs": True}
    module = make_fx(lambda *x: block(layer, *x), select_decomp_table(), **options)(*inputs)
    fusion.FusionPass(max_tokens=16)(module.graph)
    torch._inductor.pattern_matcher.stable_topological_sort(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    return block(layer, *inputs), module(*inputs)


@pytest.mark.parametrize("name", BLOCKS)
def test_only_steps_that_nothing_else_reads_are_fused(logged, monkeypatch, name):
    block, steps = BLOCKS[name]
    expected, found = fuse(block, monkeypatch)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.01)
    assert list(logged) == ([f"mxfp4_linear fuses {steps}, backend cpu"] if steps else [])


def test_the_pass_takes_in_only_what_the_backend_offers(logged, monkeypatch):
    monkeypatch.setattr(cpu, "SUPPORT", Support(SCHEMES.values(), ["rotate", "activation"]))
    expected, found = fuse(as_vllm, monkeypatch)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.01)
    refusal, announcement = logged
    assert refusal.endswith("its kernels do not offer norm, residual")
    assert announcement == "mxfp4_linear fuses linear + SiLU-and-multiply, backend cpu"


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda x: x[:, :32], "do not fit"),
        (2, lambda scales: scales[:32], "do not fit"),
        (5, lambda bias: bias[:8], "the bias"),
        (6, torch.Tensor.float, "the norm's weight"),
        (7, lambda residual: residual[:1], "the residual"),
    ],
)
def test_the_op_checks_a_call_that_follows_a_good_one(position, spoil, message):
    layer = MXFP4Linear.from_linear(torch.nn.Linear(64, 128).bfloat16(), "w4a16")
    x, op = torch.randn(5, 64).bfloat16(), torch.ops.mxfp4_linear.served_linear
    settings = json.dumps([128, 64, layer.packed_weight.spread, "w4a16", False, 0.01, False, 8])
    arguments = [x, *layer.packed_weight[:3], None, layer.bias.detach(), x[0], x, settings]
    op(*arguments)
    arguments[position] = spoil(arguments[position])
    with pytest.raises(MXFP4Error, match=message):
        op(*arguments)


def test_a_compiled_llama_block_is_four_calls(llama, other_llama, logged, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(fusion, "_warmed_up", {})
    execute.forget_launchers()
    prompts, scheme = [[7], [3, 9] * 8, [5, 11, 2] * 30], "w4a16"
    with running(llama.converted(scheme=scheme), **COMPILED) as engine:
        engine.reload(other_llama.converted(scheme=scheme))
        with monkeypatch.context() as patch, torch.profiler.profile() as profile:
            patch.setattr(cpu, "prepare", lambda *_: pytest.fail("compiled a kernel"))
            found = torch.cat([engine.next_logprobs([prompt]) for prompt in prompts])
    calls = Counter(event.name for event in profile.events())
    assert (calls["mxfp4_linear::served_linear"], calls["mxfp4_linear::linear"]) == (4 * 2 * 3, 0)
    assert [line.removeprefix("mxfp4_linear fuses ") for line in logged if "fuses" in line] == [
        "RMSNorm + linear, backend cpu",
        "residual add + RMSNorm + linear + SiLU-and-multiply, backend cpu",
        "residual add + RMSNorm + linear, backend cpu",
    ]
    expected = models.next_logprobs(load_model(other_llama.converted(scheme=scheme)), prompts)
    assert models.divergence(expected, found) < models.TOLERANCE[scheme]


def test_the_switch_removes_the_pass_and_changes_the_cache_key(logged, monkeypatch):
    keys = []
    for switch in ("on", "off"):
        monkeypatch.setenv("MXFP4_LINEAR_FUSION", switch)
        config = VllmConfig()
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.backend = "inductor"
        fusion.set_up(config)
        passes = config.compilation_config.inductor_compile_config
        assert ("post_grad_custom_post_pass" in passes) == (switch == "on")
        keys.append(config.compile_factors())
    assert keys[0] != keys[1]
    assert list(logged) == ["mxfp4_linear fuses no norms or activations: it is switched off"]
