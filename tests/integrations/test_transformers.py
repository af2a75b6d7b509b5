"""Many architectures through each way in (convert, MXFP4Config, quantize_model) and out again."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from mxfp4_linear import MXFP4Config, MXFP4Error, dequantize, load_model, quantize, quantize_model
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.convert import convert
from mxfp4_linear.recipe import selection
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    SOURCE,
    TOKENS,
    edited_copy,
    logits,
    mxfp4_layers,
    read_config,
    read_tensors,
    weight_of,
)
from tests.checkpoints.models import (
    MODELS,
    MOE,
    MROPE,
    NO_HEAD_DIM,
    TEXT,
    build_model,
    round_in_place,
    tiny_model,
)
from tests.model.helpers import assert_same_logits


@pytest.mark.parametrize("kind", MODELS)
def test_architecture(kind, tmp_path):
    source, converted, saved = tmp_path / "source", tmp_path / "converted", tmp_path / "saved"
    original = tiny_model(kind)
    original.save_pretrained(source)
    unquantized = logits(original)
    convert(source, converted, scheme="w4a16")
    model = load_model(converted)
    layers = mxfp4_layers(model)
    assert len(layers) == MODELS[kind][2]
    assert_same_logits(model, round_in_place(original, layers))
    assert (logits(model) - unquantized).abs().max() > 5e-3
    assert model.generate(TOKENS[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 14)

    while_loading = type(original).from_pretrained(source, quantization_config=MXFP4Config("w4a16"))
    assert torch.equal(logits(while_loading), logits(model))
    for live in (while_loading, model):
        live.save_pretrained(saved)
        torch.testing.assert_close(read_tensors(saved), read_tensors(converted), rtol=0, atol=0)
        assert inspect(saved).faults == inspect(converted).faults == []
        assert torch.equal(logits(type(original).from_pretrained(saved)), logits(model))


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "falcon", "mixtral", "llama4", "gemma3"])
@pytest.mark.filterwarnings("ignore:Quantized")
def test_a_live_model_is_swapped_and_saved(kind, tmp_path):
    model = tiny_model(kind)
    report = quantize_model(model, "w4a16")
    assert set(report.quantized) == set(mxfp4_layers(model))
    assert len(report.quantized) >= MODELS[kind][2]
    assert_same_logits(model, round_in_place(tiny_model(kind), report.quantized))
    model.save_pretrained(tmp_path)
    for twin in (load_model(tmp_path), copy.deepcopy(model)):
        assert torch.equal(logits(twin), logits(model))


def test_w4a4_rounds_the_input_of_every_quantized_layer():
    model = load_model(CHECKPOINTS / "quark-mxfp4", dtype=torch.float32)
    oracle = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    assert_same_logits(model, round_in_place(oracle, mxfp4_layers(model), "w4a4"))
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))


def test_gpt2_saved_without_its_prefix_as_on_the_hub(tmp_path):
    original = tiny_model("gpt2")
    original.save_pretrained(tmp_path / "in")
    tensors = {k.removeprefix("transformer."): v for k, v in read_tensors(tmp_path / "in").items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()
    save_file({k: v.clone() for k, v in tensors.items()}, tmp_path / "in" / "model.safetensors")
    convert(tmp_path / "in", tmp_path / "out", scheme="w4a16", format_name="compressed-tensors")
    model = load_model(tmp_path / "out")
    assert len(mxfp4_layers(model)) == 8
    assert_same_logits(model, round_in_place(original, mxfp4_layers(model)))


def test_stacked_experts_are_written_one_by_one(tmp_path):
    original = tiny_model("qwen2_moe")
    for name, as_on_the_hub in (("stacked", False), ("apart", True)):
        original.save_pretrained(tmp_path / name, save_original_format=as_on_the_hub)
        convert(tmp_path / name, tmp_path / f"{name}-out")
    assert "model.layers.0.mlp.experts.gate_up_proj" in read_tensors(tmp_path / "stacked")
    stacked, apart = (read_tensors(tmp_path / f"{name}-out") for name in ("stacked", "apart"))
    torch.testing.assert_close(stacked, apart, rtol=0, atol=0)


def test_routers_towers_and_ignored_experts_are_excluded_by_their_names_on_disk(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "in")
    config = MXFP4Config(ignore=["layers.1.*experts"], scheme="w4a4")
    AutoModelForCausalLM.from_pretrained(
        tmp_path / "in", quantization_config=config
    ).save_pretrained(tmp_path / "saved")
    convert(tmp_path / "in", tmp_path / "converted", ignore=config.ignore, scheme="w4a4")
    for name in ("saved", "converted"):
        excluded = read_config(tmp_path / name)["quantization_config"]["exclude"]
        assert "model.layers.0.block_sparse_moe.gate" in excluded
        assert "model.layers.1.block_sparse_moe.experts.3.w2" in excluded
        assert len(mxfp4_layers(load_model(tmp_path / name))) == 20


def test_fp8_and_float_experts_load_beside_mxfp4_ones(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", scheme="w4a4")
    source, tensors = (read_tensors(tmp_path / name) for name in ("in", "out"))
    fp8, plain = (f"model.layers.0.block_sparse_moe.experts.{i}.w3.weight" for i in (1, 2))
    tensors |= {fp8: source[fp8].to(torch.float8_e4m3fn), f"{fp8}_scale": torch.tensor(2.0)}
    tensors[plain] = source[plain]
    del tensors[f"{plain}_scale"]
    save_file({k: v.clone() for k, v in tensors.items()}, tmp_path / "out" / "model.safetensors")
    with pytest.warns(UserWarning, match="FP8 layers"):
        experts = load_model(tmp_path / "out").model.layers[0].mlp.experts
    assert torch.equal(experts[1].up_proj.weight, 2 * tensors[fp8].float())
    assert torch.equal(experts[2].up_proj.weight, source[plain])


def test_a_quantized_embedding_is_decoded_and_a_quantized_head_is_untied(tmp_path):
    def pack(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name], tensors[f"{name}_scale"] = quantize(tensors[name])

    def config(content):
        content["quantization_config"]["exclude"] = []
        content["tie_word_embeddings"] = True

    model = load_model(edited_copy("quark-mxfp4", tmp_path / "in", config, pack))
    source = read_tensors(SOURCE)
    for name in ("model.embed_tokens", "lm_head"):
        expected = dequantize(*quantize(source[f"{name}.weight"]))
        assert torch.equal(weight_of(model.get_submodule(name)).float(), expected)


def test_a_missing_expert_is_refused(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out")
    kept = {k: v.clone() for k, v in read_tensors(tmp_path / "out").items() if "3.w2" not in k}
    save_file(kept, tmp_path / "out" / "model.safetensors")
    with pytest.raises(MXFP4Error, match=r"no weights for .*experts\.3\.down_proj"):
        load_model(tmp_path / "out")


def test_quantizing_while_loading_from_a_state_dict():
    original = tiny_model("mixtral")
    model = type(original).from_pretrained(
        None,
        config=original.config,
        state_dict=original.state_dict(),
        quantization_config=MXFP4Config("w4a16"),
    )
    assert len(mxfp4_layers(model)) == 32
    assert_same_logits(model, round_in_place(original, mxfp4_layers(model)))


def test_a_linear_layer_named_like_an_embedding_is_excluded_and_not_rotated(tmp_path):
    sizes = {"input_embedding_size": 32, "output_embedding_size": 32}
    original = build_model("RemBertForMaskedLM", NO_HEAD_DIM | sizes)
    original.save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", rotate=True, scheme="w4a4")
    name = "rembert.encoder.embedding_hidden_mapping_in"
    assert name in read_config(tmp_path / "out")["quantization_config"]["exclude"]
    loaded = load_model(tmp_path / "out").get_submodule(name)
    assert torch.equal(loaded.weight, original.get_submodule(name).weight)


def test_a_rotated_checkpoint_may_hold_an_empty_layer(tmp_path):
    sizes = {"embedding_size": 64, "intra_bottleneck_size": 64}
    build_model("MobileBertForMaskedLM", NO_HEAD_DIM | sizes).save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", rotate=True)
    model = load_model(tmp_path / "out")
    assert model.cls.predictions.dense.weight.shape == (0, 128)
    assert logits(model).isfinite().all()


def test_experts_whose_parent_initializes_them(tmp_path):
    audio = {
        "d_model": 32,
        "encoder_layers": 1,
        "encoder_attention_heads": 1,
        "encoder_ffn_dim": 32,
    }
    settings = MODELS["qwen3_vl_moe"][1] | {
        "text_config": TEXT | MOE | MROPE,
        "audio_config": audio | {"output_dim": 64, "downsample_hidden_size": 8},
    }
    original = build_model("Qwen3OmniMoeThinkerForConditionalGeneration", settings)
    original.save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", scheme="w4a16")
    model = load_model(tmp_path / "out")
    assert len(mxfp4_layers(model)) == 32
    assert_same_logits(model, round_in_place(original, mxfp4_layers(model)))


@pytest.mark.filterwarnings("ignore:Quantized")
def test_layers_that_a_model_keeps_in_float32_do_not_overflow(tmp_path, monkeypatch):
    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1}
    original = build_model("T5EncoderModel", sizes)
    wo = "encoder.block.0.layer.1.DenseReluDense.wo"
    original.get_submodule(wo).weight.data *= 2**18
    original.save_pretrained(tmp_path / "in")
    with monkeypatch.context() as patch:  # as other converters do
        patch.delitem(selection._REASON_OF_ENDING, selection._KEPT_IN_FLOAT32)
        convert(tmp_path / "in", tmp_path / "out", scheme="w4a16")
    loaded = load_model(tmp_path / "out", dtype=torch.float16)
    while_loading = type(original).from_pretrained(
        tmp_path / "in", dtype=torch.float16, quantization_config=MXFP4Config("w4a16")
    )
    assert wo in mxfp4_layers(loaded)
    for model in (loaded, while_loading):
        assert model.get_submodule(wo).weight.dtype == torch.float32
        assert model(TOKENS)[0].isfinite().all()
    assert "float32" in quantize_model(original).skipped[wo]


def test_bad_generation_settings_are_refused_by_file(tmp_path):
    folder = edited_copy("quark-mxfp4", tmp_path / "in")
    (folder / "generation_config.json").write_text('{"num_return_sequences": 3}')
    with pytest.raises(MXFP4Error, match=r"generation_config\.json: .*num_return_sequences"):
        load_model(folder)


def test_bad_configs():
    with pytest.raises(MXFP4Error, match="unknown scheme"):
        MXFP4Config("w8a8")
    with pytest.raises(MXFP4Error, match="matches no layer"):
        AutoModelForCausalLM.from_pretrained(SOURCE, quantization_config=MXFP4Config(ignore=["x"]))
    with pytest.raises(MXFP4Error, match="cannot be offloaded"):
        AutoModelForCausalLM.from_pretrained(
            SOURCE,
            quantization_config=MXFP4Config(),
            device_map={"model": "cpu", "lm_head": "disk"},
        )


@pytest.mark.parametrize("scheme", ["w4a16", "w4a4"])
def test_a_lora_adapter_trains_saves_and_runs(scheme, tmp_path):
    def base():
        return load_model(CHECKPOINTS / "quark-mxfp4", dtype=torch.float32, scheme=scheme)

    torch.manual_seed(0)
    model = get_peft_model(base(), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    losses = []
    for _ in range(10):
        loss = model(input_ids=TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.3
    # The first layer's gradient has come through every quantized layer after it.
    assert model.get_submodule("model.model.layers.0.self_attn.v_proj").lora_B.default.weight.any()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(PeftModel.from_pretrained(base(), tmp_path)), logits(model.eval()))


@pytest.mark.gpu
def test_experts_are_quantized_while_loading_onto_the_gpu(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    cpu, gpu = (
        AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=MXFP4Config(), dtype=torch.bfloat16, device_map=device
        )
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(gpu.state_dict(), cpu.state_dict(), check_device=False)
    assert logits(gpu).isfinite().all()
