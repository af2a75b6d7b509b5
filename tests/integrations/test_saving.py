"""`save_pretrained` writes a checkpoint that computes the same, loses nothing and is not stale."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from mxfp4_linear import MXFP4Config, MXFP4Error, MXFP4Experts, load_model, quantize, quantize_model
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    SOURCE,
    logits,
    mxfp4_layers,
    read_config,
    read_tensors,
)
from tests.checkpoints.models import MODELS, build_model, tiny_model


def operations(model):
    return {name: layer.operation for name, layer in mxfp4_layers(model).items()}


def assert_round_trips(model, folder, **options):
    model.save_pretrained(folder, **options)
    assert inspect(folder).faults == []
    loaded = load_model(folder)
    assert operations(loaded) == operations(model)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("fixture", sorted(path.name for path in CHECKPOINTS.glob("*w4a8*")))
def test_w4a8_checkpoints_keep_their_scheme_and_scales(fixture, tmp_path):
    model = load_model(CHECKPOINTS / fixture)
    layers = mxfp4_layers(model).values()
    assert {(layer.scheme, layer.input_scale is not None) for layer in layers} == {
        ("w4a8", "static" in fixture)
    }
    assert_round_trips(model, tmp_path / "same")
    assert_round_trips(load_model(CHECKPOINTS / fixture, scheme="w4a16"), tmp_path / "other")


def test_any_checkpoint_runs_as_w4a8_when_asked(tmp_path):
    model = load_model(CHECKPOINTS / "quark-mxfp4", scheme="w4a8")
    swapped = transformers.AutoModelForCausalLM.from_pretrained(SOURCE)
    quantize_model(swapped, "w4a8")
    assert torch.equal(logits(model), logits(swapped))
    assert not torch.equal(logits(model), logits(load_model(CHECKPOINTS / "quark-mxfp4")))
    assert_round_trips(model, tmp_path)
    assert read_config(tmp_path)["quantization_config"]["quant_method"] == "compressed-tensors"


@pytest.mark.parametrize("kind", ["qwen2", "mixtral", "gemma3"])
@pytest.mark.filterwarnings("ignore:Quantized")
def test_mixed_schemes_a_rotation_and_a_quantized_head(kind, tmp_path):
    options = {
        "scheme": "w4a4",
        "rotate": True,
        "scheme_for": {"layers.1": "w4a16", "lm_head": "w4a8"},
    }
    model = tiny_model(kind)
    model.save_pretrained(tmp_path / "in")
    config = MXFP4Config(**options)
    while_loading = type(model).from_pretrained(tmp_path / "in", quantization_config=config)
    quantize_model(model, ignore=["vision_tower"] * (kind == "gemma3"), **options)
    for each in (model, while_loading):
        assert {op.scheme.name for op in operations(each).values()} == {"w4a4", "w4a8", "w4a16"}
        assert each.lm_head.scheme == "w4a8"
        each.tie_weights()
        assert_round_trips(each, tmp_path / "saved")


def test_scales_of_the_kv_cache_are_named_as_left_out(tmp_path, caplog):
    with pytest.warns(UserWarning, match="KV-cache"):
        model = load_model(CHECKPOINTS / "quark-mxfp4-kvfp8")
    model.save_pretrained(tmp_path)
    assert "KV-cache scales" in caplog.text


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
def test_a_rotated_model_is_saved_in_our_own_format(format_name, tmp_path):
    convert(SOURCE, tmp_path / "in", rotate=True, format_name=format_name)
    convert(SOURCE, tmp_path / "own", rotate=True)
    assert_round_trips(load_model(tmp_path / "in"), tmp_path / "saved")
    assert (
        inspect(tmp_path / "saved").dialect == inspect(tmp_path / "own").dialect == "mxfp4_linear"
    )
    saved, converted = (read_tensors(tmp_path / name) for name in ("saved", "own"))
    torch.testing.assert_close(saved, converted, rtol=0, atol=0)


@pytest.mark.parametrize("part", ["model", "model.layers.0", "model.layers.1.mlp"])
def test_the_whole_saves_after_a_part_was_swapped(part, tmp_path):
    model = tiny_model("mistral")
    quantize_model(model.get_submodule(part))
    assert_round_trips(model, tmp_path)


def test_saving_over_an_earlier_checkpoint_leaves_none_of_its_weights(tmp_path):
    for fixture, size in (("quark-mxfp4", "1GB"), ("ct-mxfp4a16", "20KB"), ("ct-mxfp4", "1GB")):
        assert_round_trips(load_model(CHECKPOINTS / fixture), tmp_path, max_shard_size=size)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]


@pytest.fixture
def source_with_draft(tmp_path):
    class_name, settings, _ = MODELS["deepseek_v3"]
    folder = tmp_path / "source"
    build_model(class_name, settings | {"num_hidden_layers": 3}).save_pretrained(folder)
    config = read_config(folder) | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.clone() for name, tensor in read_tensors(folder).items()}
    tensors["model.layers.2.eh_proj.weight"] = torch.randn(64, 128)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text("{}")
    (folder / "modules.json").write_text('[{"path": "1_Pooling"}]')
    (folder / "recipe.yaml").write_text("")
    return folder


@pytest.mark.parametrize("max_shard_size", ["1GB", "50KB"])
def test_drafts_and_side_folders_are_carried_over(source_with_draft, max_shard_size, tmp_path):
    converted, saved = tmp_path / "converted", tmp_path / "saved"
    convert(source_with_draft, converted)
    wanted = read_tensors(converted)
    model = load_model(converted)
    for folder in (saved, converted, converted):  # the last two overwrite the model's own source
        assert_round_trips(model, folder, max_shard_size=max_shard_size)
        torch.testing.assert_close(read_tensors(folder), wanted, rtol=0, atol=0)
    assert (saved / "1_Pooling" / "config.json").exists()


def test_saving_over_a_source_replaces_its_file_of_drafts(source_with_draft, tmp_path):
    folder = tmp_path / "converted"
    convert(source_with_draft, folder)
    load_model(folder).save_pretrained(folder)
    (folder / "model-mtp.safetensors").rename(folder / "mtp.safetensors")
    assert_round_trips(load_model(folder), folder)
    assert [path.name for path in folder.glob("*mtp*")] == ["model-mtp.safetensors"]


def test_experts_that_were_put_in_by_hand_are_saved_if_the_config_describes_them(tmp_path):
    model = tiny_model("mixtral")
    block = model.model.layers[0].mlp
    weights = *quantize(block.experts.gate_up_proj), *quantize(block.experts.down_proj)
    block.experts = MXFP4Experts.from_packed(*weights, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load_model(tmp_path)), logits(model))
    block.experts = MXFP4Experts.from_packed(*weights, activation="gelu")
    with pytest.raises(MXFP4Error, match=r"cannot save model\.layers\.0\.mlp\.experts: .*silu"):
        model.save_pretrained(tmp_path)


def test_a_float_draft_stays_float_and_what_is_left_out_is_named(source_with_draft, caplog):
    saved = source_with_draft.with_name("saved")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source_with_draft, quantization_config=MXFP4Config()
    )
    assert_round_trips(model, saved)
    draft = {k: v for k, v in read_tensors(source_with_draft).items() if ".layers.2." in k}
    assert all(torch.equal(read_tensors(saved)[key], draft[key]) for key in list(draft)[::8])
    assert "recipe.yaml" in caplog.text
    assert not (saved / "recipe.yaml").exists()
    shutil.rmtree(source_with_draft)
    with pytest.warns(UserWarning, match="draft .* left out.*no longer there"):
        model.save_pretrained(saved)
