import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.quantizers import auto

from mxfp4_linear import MXFP4Config, MXFP4Error, load_model, quantize
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.checkpoints.reader import read_layer
from mxfp4_linear.convert import convert
from mxfp4_linear.format import rotate_blocks
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    SOURCE,
    UP,
    edited_copy,
    logits,
    mxfp4_layers,
    read_config,
    read_tensors,
)
from tests.checkpoints.models import tiny_model

ROTATED = "rotated-ct-mxfp4a16"
THEIR_MATRIX = "model.layers.0.self_attn.q_proj.v_input.weight"


def transform_group(config):
    (group,) = config["quantization_config"]["transform_config"]["config_groups"].values()
    return group


def test_llm_compressors_rotated_checkpoint_gives_its_logits():
    model = load_model(CHECKPOINTS / ROTATED)
    assert all(layer.rotate for layer in mxfp4_layers(model).values())
    expected = load_file(CHECKPOINTS / ROTATED / "logits.safetensors")["logits"]
    torch.testing.assert_close(logits(model), expected, atol=0.03, rtol=0.03)
    assert read_layer(CHECKPOINTS / ROTATED, UP).rotate


def test_the_rotation_is_recorded_as_llm_compressor_records_it(tmp_path):
    out = tmp_path / "out"
    convert(SOURCE, out, rotate=True, scheme="w4a4", format_name="compressed-tensors")
    ours, theirs = (transform_group(read_config(f)) for f in (out, CHECKPOINTS / ROTATED))
    for step in ours["apply"]:
        assert "experts" in step["ignore"].pop()
    assert ours | {"precision": "torch.float64"} == theirs
    stored = read_tensors(out)
    matrix = read_tensors(CHECKPOINTS / ROTATED)[THEIR_MATRIX]
    assert torch.equal(stored[f"{UP}.rotation_input.weight"].double(), matrix)
    packed, _ = quantize(read_tensors(SOURCE)[f"{UP}.weight"], rotate=True)
    assert torch.equal(stored[f"{UP}.weight_packed"], packed)


def test_experts_are_not_rotated_and_a_rotated_model_round_trips(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", rotate=True)
    model = load_model(tmp_path / "out")
    assert all(layer.rotate != ("experts" in name) for name, layer in mxfp4_layers(model).items())
    config = MXFP4Config(rotate=True)
    live = AutoModelForCausalLM.from_pretrained(tmp_path / "in", quantization_config=config)
    live.save_pretrained(tmp_path / "saved")
    for twin in (live, AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        assert torch.equal(logits(twin), logits(model))


def test_a_float_layer_with_a_rotated_input_is_rotated_back(tmp_path):
    weight = read_tensors(SOURCE)[f"{UP}.weight"].float()

    def unpack(tensors):
        del tensors[f"{UP}.weight_packed"], tensors[f"{UP}.weight_scale"]
        tensors[f"{UP}.weight"] = rotate_blocks(weight)

    model = load_model(edited_copy(ROTATED, tmp_path / "in", tensors=unpack), dtype=torch.float32)
    torch.testing.assert_close(model.get_submodule(UP).weight, weight)


def test_another_matrix_and_targets_that_miss_are_refused(tmp_path):
    def retarget(config):
        transform_group(config)["apply"][0]["targets"] = ["renamed.layer"]

    flipped = edited_copy(ROTATED, tmp_path / "a", tensors=lambda t: t[THEIR_MATRIX][3].neg_())
    with pytest.raises(MXFP4Error, match="q_proj: unknown rotation"):
        load_model(flipped)
    with pytest.raises(MXFP4Error, match="matches no stored layer"):
        load_model(edited_copy(ROTATED, tmp_path / "b", retarget))


@pytest.mark.parametrize("scheme", ["w4a4", "w4a16"])
def test_the_command_warns_where_rotation_hurts(scheme, cli, tmp_path):
    outcome = cli("convert", SOURCE, tmp_path / "out", "--rotate", "--scheme", scheme)
    assert ("less accurate" in outcome.err) == (scheme == "w4a16")
    assert json.loads(cli("inspect", tmp_path / "out", "--json").out)["rotated"]


def test_quarks_format_records_the_same_rotated_model(tmp_path):
    for format_name in ("quark", "compressed-tensors"):
        convert(
            SOURCE, tmp_path / format_name, rotate=True, format_name=format_name, ignore=["o_proj"]
        )
    quark, other = (load_model(tmp_path / name) for name in ("quark", "compressed-tensors"))
    assert torch.equal(logits(quark), logits(other))
    (algorithm,) = read_config(tmp_path / "quark")["quantization_config"]["algo_config"]
    assert set(algorithm["online_config"]["online_rotation_layers"]) == set(mxfp4_layers(quark))
    matrix = read_tensors(tmp_path / "quark")[f"{UP}.input_rotation"]
    assert matrix.dtype == torch.int8
    assert torch.equal(matrix.double(), read_tensors(CHECKPOINTS / ROTATED)[THEIR_MATRIX])


def quark_rotated(tmp_path, changes, tensors=None):
    convert(SOURCE, tmp_path / "rotated", rotate=True, format_name="quark")
    edit = lambda config: config["quantization_config"]["algo_config"][0].update(changes)  # noqa: E731
    return edited_copy(tmp_path / "rotated", tmp_path / "edited", edit, tensors)


def test_an_older_quark_config_names_its_rotated_layers_by_pattern(tmp_path):
    found = inspect(quark_rotated(tmp_path, {"online_config": None}))
    assert (found.faults, sum(layer.rotated for layer in found.layers)) == ([], 14)


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"rotation_size": 128}, None, "rotation_size = 128"),
        ({"r3": True}, None, "r3 = True"),
        ({"trainable": True}, None, "trainable"),
        (
            {"online_config": {"online_rotation_layers": ["*o_proj"]}},
            None,
            "input_rotation belongs",
        ),
        ({}, lambda t: t.pop(f"{UP}.input_rotation"), "input_rotation is missing"),
        ({}, lambda t: t[f"{UP}.input_rotation"][3].neg_(), "unknown rotation"),
    ],
)
def test_quarks_other_rotations_are_refused(changes, tensors, message, tmp_path):
    with pytest.raises(MXFP4Error, match=message):
        read_layer(quark_rotated(tmp_path, changes, tensors), UP)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "mixtral"])
def test_transformers_without_this_package_refuses_a_rotated_checkpoint(
    kind, tmp_path, monkeypatch
):
    tiny_model(kind).save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", rotate=True)
    assert read_config(tmp_path / "out")["quantization_config"]["quant_method"] == "mxfp4_linear"
    for table in (auto.AUTO_QUANTIZATION_CONFIG_MAPPING, auto.AUTO_QUANTIZER_MAPPING):
        monkeypatch.delitem(table, "mxfp4_linear")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")
