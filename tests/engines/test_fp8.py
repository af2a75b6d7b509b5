"""FP8 layers beside MXFP4 ones run on the engine's own FP8 methods."""

import pytest
import torch
import transformers

from mxfp4_linear import load_model
from tests.checkpoints.helpers import CHECKPOINTS, read_tensors, write_fp8_source
from tests.engines import models
from tests.engines.models import assert_serves, edited_copy, served_layers

FORMATS = ["quark", "compressed-tensors"]
FP8_LAYERS = (("layers.0.self_attn", "fp8"), ("layers.1.mlp.down_proj", "fp8"))


@pytest.fixture(autouse=True)
def fp8_kernels(driver):
    with driver.fp8_kernels():
        yield


def fp8_layers(engine):
    layers = engine.model.named_modules()
    return {n: layer for n, layer in layers if "Fp8" in type(vars(layer).get("scheme")).__name__}


@torch.no_grad()
def assert_runs_fp8(driver, engine, checkpoint):
    """Each stored FP8 weight must be the engine's, and multiply an input that is FP8 by token."""
    tensors = read_tensors(checkpoint)
    weights = {
        name.removesuffix(".weight"): codes.double() * tensors[f"{name}_scale"].view(-1, 1)
        for name, codes in tensors.items()
        if codes.dtype == torch.float8_e4m3fn
    }
    assert weights
    for name, layer in fp8_layers(engine).items():
        assert type(layer.scheme).__module__.startswith(f"{driver.ENGINE.package}.")
        parent, dot, leaf = name.rpartition(".")
        parts = models.FUSIONS.get(leaf, [leaf])
        weight = torch.cat([weights.pop(parent + dot + part) for part in parts])
        x = torch.randn(5, weight.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()
        scales = x.float().abs().amax(-1, keepdim=True) / 448
        expected = ((x / scales).to(torch.float8_e4m3fn).double() * scales) @ weight.T
        found = layer.quant_method.apply(layer, x, None).double()
        torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-3, msg=name)
    assert not weights


def expert_names(block, *projections):
    return [f"{block}.{expert}.{part}" for expert in range(4) for part in projections]


def assert_holds(layer, stack, checkpoint, names):
    """For the methods whose kernels a CPU lacks."""
    tensors = read_tensors(checkpoint)
    assert getattr(layer, f"{stack}weight").dtype == torch.float8_e4m3fn
    for member in ("weight", "weight_scale"):
        expected = torch.cat([tensors[f"{name}.{member}"].float().flatten() for name in names])
        assert torch.equal(getattr(layer, stack + member).float().flatten(), expected)


@pytest.mark.parametrize(
    ("format_name", "rotate"),
    [(None, True), *((name, rotate) for name in FORMATS for rotate in (False, True))],
)
def test_each_layer_has_the_method_of_its_precision(driver, llama, format_name, rotate):
    checkpoint = llama.converted(format_name=format_name, rotate=rotate, scheme_for=FP8_LAYERS)
    with driver.running(checkpoint, quantization=None if rotate else "mxfp4_linear") as engine:
        ours = served_layers(engine).values()
        assert [engine.served(layer).rotate for layer in ours] == [rotate] * 5
        assert_runs_fp8(driver, engine, checkpoint)
        assert_serves(engine, checkpoint)


@pytest.mark.parametrize("name", ["quark-mixed-fp8attn", "ct-mixed-fp8attn"])
def test_those_that_other_tools_wrote(driver, name):
    with driver.running(CHECKPOINTS / name) as engine:
        assert "model.layers.0.self_attn.qkv_proj" in fp8_layers(engine)
        assert_serves(engine, CHECKPOINTS / name)


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_head_that_another_tool_made_fp8(driver, llama, tmp_path, format_name):
    checkpoint = models.with_fp8_head(llama, format_name, tmp_path / "copy")
    with driver.running(checkpoint) as engine:
        assert_runs_fp8(driver, engine, checkpoint)
        assert_serves(engine, checkpoint)


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_shared_expert_and_part_of_latent_attention(driver, deepseek, format_name):
    scheme_for = (("shared_experts", "fp8"), ("q_a_proj", "fp8"), ("kv_a_proj_with_mqa", "fp8"))
    checkpoint = deepseek.converted(format_name=format_name, scheme_for=scheme_for)
    with driver.running(checkpoint) as engine:
        assert len(models.served_experts(engine)) == 1
        assert_runs_fp8(driver, engine, checkpoint)
        models.assert_same_layers(engine, load_model(checkpoint))


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_block_of_experts_is_loaded_by_the_engines_method(driver, qwen_moe, format_name):
    name = "model.layers.1.mlp.experts"
    checkpoint = qwen_moe.converted(format_name=format_name, scheme_for=((name, "fp8"),))
    with driver.unpacked_fp8(), driver.running(checkpoint) as engine:
        assert len(models.served_experts(engine)) == 1
        (layer,) = (m for m in engine.model.get_submodule(name).modules() if "w2_weight" in dir(m))
        assert_holds(layer, "w13_", checkpoint, expert_names(name, "gate_proj", "up_proj"))
        assert_holds(layer, "w2_", checkpoint, expert_names(name, "down_proj"))


def test_a_sources_blocks_of_128_are_loaded_by_the_engines_method(driver, tmp_path):
    config = transformers.LlamaConfig(**models.TINY | {"intermediate_size": 256})
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "float")
    write_fp8_source(tmp_path / "release", source=tmp_path / "float")
    checkpoint = models.Family(tmp_path / "release", tmp_path).converted(scheme_for={"mlp": "fp8"})
    with driver.unpacked_fp8(), driver.running(checkpoint) as engine:
        assert len(served_layers(engine)) == len(fp8_layers(engine)) == 4
        parts = [f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up")]
        assert_holds(engine.model.model.layers[1].mlp.gate_up_proj, "", checkpoint, parts)


@pytest.mark.parametrize("format_name", FORMATS)
def test_only_the_experts_are_mxfp4(driver, qwen_moe, format_name):
    checkpoint = qwen_moe.converted(format_name=format_name, scheme_for=(("self_attn", "fp8"),))
    with driver.running(checkpoint) as engine:
        assert len(models.served_experts(engine)) == 2
        assert_runs_fp8(driver, engine, checkpoint)
        expected = models.next_logprobs(load_model(checkpoint))
        found = engine.next_logprobs(models.PROMPTS)
    assert models.divergence(expected, found) < models.TOLERANCE["w4a8"]


def test_a_group_may_name_only_the_parts_of_a_fused_layer(driver, llama, tmp_path):
    """As llm-compressor's do."""
    checkpoint = llama.converted(format_name="compressed-tensors", scheme_for=FP8_LAYERS)
    with edited_copy(checkpoint, tmp_path / "parts") as (config, _):
        config["config_groups"]["group_1"]["targets"].remove("model.layers.0.self_attn.qkv_proj")
    with driver.running(tmp_path / "parts") as engine:
        assert_runs_fp8(driver, engine, checkpoint)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(("member", "what"), [("weight", "weights"), ("weight_scale", "scales")])
def test_a_missing_tensor_is_refused(driver, llama, tmp_path, format_name, member, what):
    checkpoint = llama.converted(format_name=format_name, rotate=False, scheme_for=FP8_LAYERS)
    with edited_copy(checkpoint, tmp_path / "bad") as (_, tensors):
        del tensors[f"model.layers.0.self_attn.v_proj.{member}"]
    message = f"qkv_proj: no {what} were loaded for 64 of its 256 rows"
    with pytest.raises(ValueError, match=message), driver.running(tmp_path / "bad"):
        pass


def test_gpt_2_whose_loaders_transpose_each_weight_is_refused(driver, monkeypatch, tmp_path):
    # We would not write it, but another tool may.
    monkeypatch.setattr("mxfp4_linear.checkpoints.writer.can_be_fp8", lambda *_: True)
    config = transformers.GPT2Config(vocab_size=128, n_embd=128, n_layer=1, n_head=4)
    family = models.Family(transformers.GPT2LMHeadModel(config), tmp_path)
    checkpoint = family.converted(scheme_for={"attn.c_proj": "fp8"})
    message = "attn.c_proj: the engine would transpose"
    with pytest.raises(ValueError, match=message), driver.running(checkpoint):
        pass
