"""What only SGLang has, and what a run on a CPU would hide."""

import json
import pkgutil
from inspect import signature
from unittest.mock import Mock

import pytest
import torch
from sglang.srt.configs import model_config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4MoEMethod
from sglang.srt.layers.quantization.quark.schemes import QuarkW4A4MXFp4MoE
from sglang.srt.speculative import pp_draft_embedding

from mxfp4_linear import load_model, ops, quantize
from mxfp4_linear.convert import convert
from mxfp4_linear.format import rotate_blocks
from mxfp4_linear.integrations.sglang import VERIFY_QUANTIZATION, hooks, internals
from tests.checkpoints.helpers import CHECKPOINTS, read_config, read_tensors, write_fp8_source
from tests.engines import models, sglang_deepseek_v4
from tests.engines.models import assert_serves, edited_copy
from tests.engines.sglang_driver import fp8_kernels, running, unpacked_fp8


def test_a_hook_whose_target_has_moved_is_an_error():
    with pytest.raises(ValueError, match=r"lacks sglang.srt.layers.dual_gemm.Gone"):
        hooks.wrap("sglang.srt.layers.dual_gemm.Gone", print)


def test_the_names_that_we_reach_into_are_still_there():
    assert callable(pkgutil.resolve_name(VERIFY_QUANTIZATION))
    assert list(signature(internals.quark_entry_of).parameters) == ["self", "layer_name", "module"]
    assert list(signature(internals.slots_of).parameters) == ["self", "param", "expert_id"]


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors", None])
def test_our_name_is_accepted_on_rocm(llama, monkeypatch, format_name):
    checkpoint = (
        llama.converted(scheme="w4a4", format_name=format_name) if format_name else llama.source
    )
    monkeypatch.setattr(model_config, "is_hip", lambda: True)
    config = model_config.ModelConfig(str(checkpoint), quantization="mxfp4_linear")
    assert config.quantization == "mxfp4_linear"
    with pytest.raises(ValueError, match="not supported in ROCm"):
        model_config.ModelConfig(str(llama.source), quantization="gguf")


@pytest.mark.parametrize("is_explicit", [False, True])
def test_a_float_draft_stays_float_unless_the_user_asks(llama, is_explicit):
    options = {"is_draft_model": True, "is_draft_quantization_explicit": is_explicit}
    config = model_config.ModelConfig(str(llama.source), quantization="mxfp4_linear", **options)
    assert config.quantization == ("mxfp4_linear" if is_explicit else None)


@pytest.mark.parametrize("switch", ["on", "off"])
def test_gate_up_takes_in_its_activation(llama, logged, monkeypatch, switch):
    monkeypatch.setenv("MXFP4_LINEAR_FUSION", switch)
    checkpoint = llama.converted(scheme="w4a16")
    with running(checkpoint) as engine:
        monkeypatch.setattr(ops, "fused_linear", fused := Mock(wraps=ops.fused_linear))
        assert_serves(engine, checkpoint)
    assert fused.call_count == (2 if switch == "on" else 0)
    announced = "mxfp4_linear fuses linear + SiLU-and-multiply, backend cpu" in logged
    assert announced == (switch == "on")


def test_an_mlp_with_another_activation_is_not_fused(llama, monkeypatch):
    """As Inkling's, which keeps Llama's `DualGemm` though its gate and up alternate."""

    class Interleaved(torch.nn.Module):
        def forward(self, y):
            return torch.nn.functional.silu(y[..., ::2]) * y[..., 1::2]

    monkeypatch.setattr("sglang.srt.models.llama.SiluAndMul", Interleaved)
    x = torch.randn(3, 128).bfloat16()
    with running(llama.converted(scheme="w4a16")) as engine:
        mlp = engine.model.model.layers[0].mlp
        assert torch.equal(mlp(x), mlp.down_proj(mlp.act_fn(mlp.gate_up_proj(x)[0]))[0])


@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
def test_a_draft_that_would_borrow_a_quantized_head_is_refused(llama, tmp_path, scheme):
    if scheme == "fp8":
        checkpoint = models.with_fp8_head(llama, "quark", tmp_path / "copy")
    else:
        checkpoint = llama.converted(scheme_for=(("lm_head", scheme),))
    with fp8_kernels(), running(checkpoint) as engine:

        def share_with(draft):
            unused = dict.fromkeys(("model_path", "revision", "load_config"))
            resolve = pp_draft_embedding.resolve_draft_embed_and_head
            return resolve(target_model=engine.model, draft_model=draft, **unused)

        draft = torch.nn.Module()
        with pytest.raises(ValueError, match="needs the model's lm_head in float"):
            share_with(draft)
        draft.set_lm_head_from_target = Mock()
        assert share_with(draft)[1] is engine.model.lm_head.weight


def test_sglangs_own_experts_are_refused_if_their_weights_never_arrive(qwen_moe, monkeypatch):
    """Qwen3-MoE's loader seeks compressed-tensors' names, which SGLang's method does not use."""
    monkeypatch.setenv("MXFP4_LINEAR_EXPERTS", "engine")
    monkeypatch.setattr(Mxfp4MoEMethod, "process_weights_after_loading", Mock())
    checkpoint = qwen_moe.converted(scheme="w4a16", format_name="compressed-tensors")
    message = "mlp.experts: no weights were loaded for 4 of its 4 experts"
    with pytest.raises(ValueError, match=message), running(checkpoint):
        pass


@pytest.mark.parametrize(("scheme", "dtype"), [("w4a16", "bfloat16"), ("w4a4", "float16")])
def test_aiter_does_not_round_the_folded_weight_again(deepseek, monkeypatch, scheme, dtype):
    loader = "sglang.srt.models.deepseek_common.deepseek_weight_loader"
    monkeypatch.setattr(f"{loader}._use_aiter_gfx95", True)
    with running(deepseek.converted(scheme=scheme), dtype=dtype) as engine:
        assert engine.model.model.layers[1].self_attn.w_kc.dtype == getattr(torch, dtype)


def test_nor_does_it_beside_a_folded_weight_that_is_fp8(deepseek, monkeypatch):
    loader = "sglang.srt.models.deepseek_common.deepseek_weight_loader"
    monkeypatch.setattr(f"{loader}._use_aiter_gfx95", True)
    checkpoint = deepseek.converted(format_name="quark", scheme_for=(("0.self_attn", "fp8"),))
    with fp8_kernels(), running(checkpoint) as engine:
        folded = [layer.self_attn.w_kc.dtype for layer in engine.model.model.layers]
    assert folded == [torch.float8_e4m3fn, torch.bfloat16]


def test_latent_attention_folds_fp8_by_blocks(deepseek, tmp_path):
    values = write_fp8_source(tmp_path / "release", source=deepseek.source)
    family = models.Family(tmp_path / "release", tmp_path)
    checkpoint = family.converted(scheme_for={"kv_b_proj": "fp8"})
    with fp8_kernels(), unpacked_fp8(), running(checkpoint) as engine:
        attention = engine.model.model.layers[1].self_attn
    keys = values["model.layers.1.self_attn.kv_b_proj.weight"].view(4, 256, 512)[:, :128]
    found = attention.w_kc.float() * attention.w_scale  # SGLang rounds it again, by one scale
    torch.testing.assert_close(found, keys, rtol=2**-3, atol=1e-4)


def test_a_quark_rotation_of_another_size_is_refused(llama, tmp_path):
    with edited_copy(llama.converted(scheme="w4a4"), tmp_path / "rotated") as (config, _):
        config["algo_config"] = [
            {"name": "rotation", "online_r1_rotation": True, "rotation_size": 64}
        ]
    with pytest.raises(ValueError, match="rotation_size = 64"), running(tmp_path / "rotated"):
        pass


def test_the_tuples_of_deepseeks_model_code(llama):
    torch.manual_seed(0)
    x = torch.randn(3, 128).bfloat16()
    with running(llama.converted(scheme="w4a4")) as engine:
        layer = engine.model.model.layers[0].self_attn.qkv_proj
        expected, _ = layer(x)
        for inputs in ((x, None), quantize(x)):
            out = torch.full_like(expected, torch.nan)
            assert torch.equal(layer(inputs)[0], expected)
            assert torch.equal(layer((*inputs, out))[0], expected)
            assert torch.equal(out, expected)

        rotary = torch.randn(3, 1, 8).bfloat16().expand(-1, 4, -1)
        (keys, values), _ = layer((x, rotary, 40, 24, torch.float8_e4m3fn))
    heads = expected.view(3, 4, 64).to(torch.float8_e4m3fn).float()
    assert keys.dtype == values.dtype == torch.float8_e4m3fn
    assert torch.equal(keys.float()[..., :40], heads[..., :40])
    assert torch.equal(keys.float()[..., 40:], rotary.to(torch.float8_e4m3fn).float())
    assert torch.equal(values.float(), heads[..., 40:])


@pytest.mark.parametrize("options", [{"scheme": "w4a16"}, {"scheme": "w4a4", "rotate": True}])
def test_no_input_is_rounded_before_a_layer_that_needs_it_whole(llama, options):
    with running(llama.converted(**options)) as engine:
        layer = engine.model.model.layers[0].self_attn.qkv_proj
        assert layer.weight.dtype != torch.uint8  # which is the model code's cue to round
        with pytest.raises(ValueError, match="qkv_proj: the model rounded this layer's input"):
            layer(quantize(torch.randn(3, 128)))


def test_an_update_of_part_of_a_fused_layer(llama, other_llama, tmp_path):
    checkpoint = llama.converted(scheme="w4a16")
    donor = read_tensors(other_llama.converted(scheme="w4a16"))
    update = {name: tensor for name, tensor in donor.items() if ".k_proj." in name}
    with edited_copy(checkpoint, tmp_path / "updated") as (_, tensors):
        tensors.update(update)
    with running(checkpoint) as engine:
        addresses = models.addresses(engine)
        engine.updater.begin_weight_update()
        engine.updater.load_weights_from_distributed(list(update.items()))
        with pytest.raises(ValueError, match="a weight update is still open"):
            engine.next_logprobs(models.PROMPTS)
        engine.updater.end_weight_update(run_post_load=False)
        assert models.addresses(engine) == addresses
        assert_serves(engine, tmp_path / "updated")


def test_a_failed_update_rolls_back(llama, other_llama, tmp_path):
    checkpoint = llama.converted(scheme="w4a16")
    with edited_copy(other_llama.converted(scheme="w4a16"), tmp_path / "bad") as (_, tensors):
        tensors["model.layers.1.mlp.up_proj.weight_scale"][0, 0] = 255
    with running(checkpoint) as engine:
        succeeded, message = engine.updater.update_weights_from_disk(str(tmp_path / "bad"), "auto")
        assert not succeeded and "scale byte 255" in message
        assert_serves(engine, checkpoint)


def test_a_layer_compiles_into_one_graph(llama, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph)
        return graph

    with running(llama.converted(scheme="w4a4", rotate=True)) as engine:
        layer = engine.model.model.layers[0].self_attn.qkv_proj
        compiled = torch.compile(layer, backend=keep, fullgraph=True, dynamic=True)
        for tokens in (2, 33, 300):
            x = torch.randn(tokens, 128).bfloat16()
            assert torch.equal(compiled(x)[0], layer(x)[0])
    (graph,) = graphs
    assert "mxfp4_linear.linear" in graph.code


@pytest.mark.parametrize("rotate", [False, True])
def test_latent_attention_folds_the_decoded_weight(deepseek, rotate):
    checkpoint = deepseek.converted(scheme="w4a4", rotate=rotate, ignore=["experts"])
    reference = load_model(checkpoint)
    weight = reference.model.layers[1].self_attn.kv_b_proj.dequantize()
    weight = (rotate_blocks(weight) if rotate else weight).bfloat16()
    keys, values = weight.view(4, 256, 512).split(128, dim=1)
    with running(checkpoint) as engine:
        for _ in range(2):
            attention = engine.model.model.layers[1].self_attn
            assert torch.equal(attention.w_kc, keys)
            assert torch.equal(attention.w_vc, values.transpose(1, 2))
            assert not torch.is_tensor(attention.w_scale)
            models.assert_same_layers(engine, reference)
            engine.reload(checkpoint)


def test_a_model_that_would_fold_the_codes_is_refused(deepseek, monkeypatch):
    monkeypatch.setattr(
        "sglang.srt.models.deepseek_v2.DeepseekV2ForCausalLM.post_load_weights",
        lambda *a, **k: None,
    )
    checkpoint = deepseek.converted(scheme="w4a4", ignore=["experts"])
    with pytest.raises(ValueError, match=r"--ignore '\*kv_b_proj'"), running(checkpoint):
        pass


def experts_of(engine):
    return engine.model.model.layers[1].mlp.experts


@pytest.mark.parametrize("ignore", [[], ["self_attn"]])
def test_a_deepseek_checkpoint_loads_with_its_experts_left_to_sglang(deepseek, monkeypatch, ignore):
    monkeypatch.setattr(QuarkW4A4MXFp4MoE, "process_weights_after_loading", Mock())  # needs aiter
    monkeypatch.setenv("MXFP4_LINEAR_EXPERTS", "engine")
    checkpoint = deepseek.converted(scheme="w4a4", ignore=ignore)
    with running(checkpoint) as engine:
        assert isinstance(experts_of(engine).scheme, QuarkW4A4MXFp4MoE)
        assert experts_of(engine).w13_weight.any()
        models.assert_same_layers(engine, load_model(checkpoint))


def test_float_experts_go_to_sglangs_own_quantizer_on_gfx950(deepseek, logged, monkeypatch):
    monkeypatch.setenv("MXFP4_LINEAR_EXPERTS", "engine")
    monkeypatch.setenv("MXFP4_LINEAR_SCHEME", "w4a4")
    with running(deepseek.source) as engine:
        experts = experts_of(engine)
        assert type(experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
        assert any("leaves the MoE experts unquantized" in line for line in logged)
        models.assert_same_layers(engine, load_model(deepseek.converted(scheme="w4a4")))

        for module in ("mxfp4_linear.integrations.sglang.configs", QuarkW4A4MXFp4MoE.__module__):
            monkeypatch.setattr(f"{module}.is_gfx95_supported", lambda: True)
        engine.model.quant_config.get_quant_method(experts, "model.layers.1.mlp.experts")
        assert isinstance(experts.scheme, QuarkW4A4MXFp4MoE)
        assert not experts.scheme.is_checkpoint_mxfp4_serialized


def test_the_kv_cache_scales_stay_with_sglang():
    with running(CHECKPOINTS / "quark-mxfp4-kvfp8") as engine:
        attention = engine.model.model.layers[0].self_attn.attn
        assert type(attention.quant_method).__name__ == "QuarkKVCacheMethod"


def test_kimi_k3_which_never_asks_us_for_its_experts_is_announced(
    llama, logged, monkeypatch, tmp_path
):
    stated = read_config(llama.converted())["quantization_config"] | {"ignore": ["re:.*_proj.*"]}
    config = {"architectures": ["KimiK3LinearForCausalLM"], "model_type": "kimi_linear"}
    config |= models.TINY | {"num_experts": 4, "num_experts_per_token": 2, "dtype": "bfloat16"}
    config |= {"moe_intermediate_size": 128, "q_lora_rank": 64, "kv_lora_rank": 512}
    config |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    config |= {"linear_attn_config": {"kda_layers": [], "full_attn_layers": [1, 2]}}
    config |= {"mla_use_nope": True, "quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(Mxfp4MoEMethod, "process_weights_after_loading", Mock())
    monkeypatch.setattr(torch.cuda, "Stream", Mock)
    with sglang_deepseek_v4.installed(), running(tmp_path, load_format="dummy") as engine:
        assert isinstance(experts_of(engine).quant_method, Mxfp4MoEMethod)
    assert any("leaves the experts to the engine: this model's code" in line for line in logged)
    monkeypatch.setenv("MXFP4_LINEAR_EXPERTS", "ours")
    with pytest.raises(ValueError, match=r"Kimi K3: .* cannot be met"), running(tmp_path):
        pass


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors", "auto-round"])
def test_mxfp8_layers_which_sglang_refuses_are_served_once_rewritten(llama, tmp_path, format_name):
    checkpoint = models.mixed_with_mxfp8(llama, format_name, tmp_path / "mixed")
    with pytest.raises(NotImplementedError, match=r"mxfp8|fp8_e4m3"), running(checkpoint):
        pass
    convert(checkpoint, tmp_path / "rewritten", format_name="quark")
    with running(tmp_path / "rewritten") as engine:
        assert_serves(engine, checkpoint)
