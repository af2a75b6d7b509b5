"""The two ways back to float: the command, and the model's method."""

import copy

import pytest
import torch
import transformers

from mxfp4_linear import MXFP4Error, MXFP4Experts, MXFP4Linear, load_model, quantize_model
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.convert import convert
from mxfp4_linear.dequantization import dequantize_checkpoint
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    FIXTURES,
    SOURCE,
    UP,
    assert_same,
    digest,
    edited_copy,
    expected_digests,
    logits,
    read_config,
    read_tensors,
)
from tests.checkpoints.models import tiny_model

KINDS = ["qwen2", "phi3", "gpt2", "mixtral", "llama4", "gpt_oss", "step3p7", "qwen3_vl_moe"]


def assert_is_float_and_computes(model, expected):
    assert not any(isinstance(m, MXFP4Linear | MXFP4Experts) for m in model.modules())
    torch.testing.assert_close(logits(model), expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("fixture", FIXTURES)
def test_the_values_are_those_of_the_tool_that_wrote_it(fixture, cli, tmp_path):
    assert cli("dequantize", CHECKPOINTS / fixture, tmp_path / "out").status == 0
    tensors, expected = read_tensors(tmp_path / "out"), expected_digests(fixture)
    assert {name: digest(tensors[f"{name}.weight"]) for name in expected} == expected
    assert all(name.endswith((".weight", ".bias")) for name in tensors)
    assert "quantization_config" not in read_config(tmp_path / "out")


@pytest.mark.parametrize("kind", KINDS)
def test_each_way_gives_the_source_its_form_back(kind, tmp_path):
    (source := tiny_model(kind)).save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "mxfp4", scheme="w4a16", rotate=True)
    loaded = load_model(tmp_path / "mxfp4")
    expected = logits(loaded)

    dequantize_checkpoint(tmp_path / "mxfp4", tmp_path / "command")
    loaded.dequantize().save_pretrained(tmp_path / "method")
    assert_is_float_and_computes(loaded, expected)
    shapes = {name: tensor.shape for name, tensor in read_tensors(tmp_path / "in").items()}
    for folder in (tmp_path / "command", tmp_path / "method"):
        assert {name: tensor.shape for name, tensor in read_tensors(folder).items()} == shapes
        assert not read_config(folder).keys() & {"quantization_config", "mxfp4_linear"}
        assert_is_float_and_computes(type(source).from_pretrained(folder), expected)

    quantize_model(source, "w4a16", rotate=True)
    assert_is_float_and_computes(source.dequantize(), expected)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_smoothing_is_undone_so_that_the_sources_adapters_merge(kind, ids_file, tmp_path):
    (source := tiny_model(kind)).save_pretrained(tmp_path / "in")
    smoothing = Calibration(ids_file, smooth=True)
    convert(tmp_path / "in", tmp_path / "mxfp4", scheme="w4a4", calibrator=smoothing)
    loaded = load_model(tmp_path / "mxfp4", scheme="w4a16")
    expected = logits(loaded)
    dequantize_checkpoint(tmp_path / "mxfp4", tmp_path / "out")
    vectors = {name: t for name, t in source.state_dict().items() if t.ndim == 1}
    assert any(not torch.equal(loaded.state_dict()[name], t) for name, t in vectors.items())
    for model in (loaded.dequantize(), type(source).from_pretrained(tmp_path / "out")):
        assert_is_float_and_computes(model, expected)
        assert_same({name: model.state_dict()[name] for name in vectors}, vectors)


def test_a_hook_is_not_lost():
    model = load_model(CHECKPOINTS / "ct-mxfp4")
    model.get_submodule(UP).register_forward_hook(lambda *_: None)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(MXFP4Error, match=f"{UP} has an adapter or a hook"):
        model.dequantize()
    assert_same(model.state_dict(), state)


def test_bad_input_leaves_nothing(cli, tmp_path):
    assert "not an MXFP4 checkpoint" in cli("dequantize", SOURCE, tmp_path / "out").status
    huge = edited_copy(
        "ct-mxfp4", tmp_path / "in", tensors=lambda t: t[f"{UP}.weight_scale"].fill_(150)
    )
    assert UP in cli("dequantize", huge, tmp_path / "out", "--dtype", "float16").status
    assert "exists" in cli("dequantize", CHECKPOINTS / "ct-mxfp4", huge).status
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_merged_fine_tune_of_gpt_oss_goes_back_to_its_format(tmp_path):
    released = CHECKPOINTS / "moe-gpt-oss"
    dequantize_checkpoint(released, tmp_path / "float")
    convert(tmp_path / "float", tmp_path / "again")
    ours, theirs = read_tensors(tmp_path / "again"), read_tensors(released)
    assert {n: (t.dtype, t.shape) for n, t in ours.items()} == {
        n: (t.dtype, t.shape) for n, t in theirs.items()
    }
    stock = transformers.AutoModelForCausalLM.from_pretrained
    decoding = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    assert_same(logits(stock(tmp_path / "again", **decoding)), logits(stock(released, **decoding)))


def test_a_rotation_of_every_linear_layer_spares_what_is_not_one(tmp_path):
    rotated = CHECKPOINTS / "rotated-ct-mxfp4a16"
    dequantize_checkpoint(rotated, tmp_path / "out", dtype=torch.float32)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert_is_float_and_computes(model, logits(load_model(rotated, dtype=torch.float32)))

    router = {"model.layers.0.mlp.gate.weight": torch.ones(4, 64)}
    unclear = edited_copy(rotated.name, tmp_path / "in", tensors=lambda t: t.update(router))
    with pytest.raises(MXFP4Error, match=r"mlp\.gate: .*only the model knows"):
        dequantize_checkpoint(unclear, tmp_path / "again")
