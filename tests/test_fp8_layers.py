"""FP8 for some layers of an MXFP4 model, through each use."""

import copy
import json
import pickle

import peft
import pytest
import torch

from mxfp4_linear import MXFP4Config, MXFP4Error, load_model, quantize_model, warm_up
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.checkpoints.files import tensor_files
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.convert import convert
from mxfp4_linear.nn.fp8_linear import FP8Linear
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    SOURCE,
    TOKENS,
    UP,
    assert_same,
    logits,
    read_config,
    read_tensors,
    write_fp8_source,
)
from tests.checkpoints.models import TEXT, build_model, tiny_model

E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def rounded_by_row(values):
    """In float64, by a search of all of E4M3's values."""
    scales = values.double().abs().amax(-1, keepdim=True) / 448
    nearest = ((values.abs() / scales)[..., None] - E4M3).abs().argmin(-1)
    return E4M3[nearest] * values.sign() * scales


def fp8_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, FP8Linear)}


def test_a_layer_computes_its_definition_and_keeps_it_through_casts_and_copies():
    model = tiny_model("qwen2")
    name = "model.layers.0.self_attn.q_proj"
    linear, x = model.get_submodule(name), torch.randn(2, 5, 64, requires_grad=True)
    quantize_model(model, scheme_for={"self_attn": "fp8"})
    warm_up(model, 1)
    layer, weight = model.get_submodule(name), rounded_by_row(linear.weight.detach())
    expected = rounded_by_row(x.detach()) @ weight.T + linear.bias.double()
    torch.testing.assert_close(layer(x), expected.float())
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).float().expand_as(x))
    assert model.num_parameters() == tiny_model("qwen2").num_parameters()

    twin = pickle.loads(pickle.dumps(layer)).half().float()
    assert_same(twin.dequantize(), layer.dequantize())
    other = model.get_submodule(name.replace("0", "1"))
    other.load_state_dict(layer.state_dict())
    assert_same(other(x), layer(x))
    with pytest.raises(RuntimeError, match="this FP8 layer needs"):
        other.load_state_dict(layer.state_dict() | {"weight": linear.weight})


@pytest.mark.parametrize(
    ("kind", "pattern", "options"),
    [
        ("qwen2", "self_attn", {}),
        ("qwen2", "down_proj", {"scheme": "w4a4"}),
        ("qwen2", "gate_up_proj", {"rotate": True}),
        ("gpt_neox", "dense", {}),
        ("mixtral", "layers.1.*experts", {}),
        ("gpt_oss", "self_attn", {"scheme": "w4a16"}),
    ],
)
def test_every_use_gives_the_same_model(kind, pattern, options, tmp_path):
    (live := tiny_model(kind)).save_pretrained(tmp_path / "in")
    options = options | {"scheme_for": {pattern: "fp8"}}
    report = convert(tmp_path / "in", tmp_path / "out", **options)
    found = inspect(tmp_path / "out")
    assert (found.faults, found.notes, found.layer_counts["fp8"]) == ([], [], len(report.plan.fp8))
    assert found.total_bytes == report.destination_bytes

    quantize_model(live, **options)
    live.save_pretrained(tmp_path / "saved")
    assert_same(read_tensors(tmp_path / "saved"), read_tensors(tmp_path / "out"))
    load = type(live).from_pretrained
    for model in (
        load_model(tmp_path / "out"),
        load_model(tmp_path / "saved"),
        load(tmp_path / "in", quantization_config=MXFP4Config(**options)),
    ):
        assert len(fp8_layers(model)) == len(report.plan.fp8) > 0
        assert_same(logits(model), logits(live))
    assert not fp8_layers(live.dequantize())


def test_calibration_leaves_them_right(cli, ids_file, tmp_path):
    """Smoothing rescales a norm for its readers, whatever their precision."""
    (source := tiny_model("qwen2")).save_pretrained(tmp_path / "in")
    for norm in ("input_layernorm", "post_attention_layernorm"):
        source.model.layers[0].get_submodule(norm).weight.data[::11] += 8
    source.save_pretrained(tmp_path / "in")
    errors = []
    for name, calibrator in (("rtn", None), ("smooth", Calibration(ids_file, smooth=True))):
        patterns = {"*": "fp8", "layers.1.mlp.down_proj": "w4a4", "layers.0.*.o_proj": "w4a4"}
        convert(tmp_path / "in", tmp_path / name, scheme_for=patterns, calibrator=calibrator)
        errors.append((logits(load_model(tmp_path / name)) - logits(source)).norm())
    assert errors[1] < 1.1 * errors[0] < 0.5 * logits(source).norm()


def test_an_adapter_trains_on_them_and_is_not_merged_into_them():
    model = load_model(CHECKPOINTS / "ct-mixed-fp8attn", dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)
    with pytest.raises(MXFP4Error):
        copy.deepcopy(model).merge_and_unload()


def test_a_sources_blocks_stay_as_they_are(cli, monkeypatch, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 320}
    build_model("LlamaForCausalLM", TEXT | sizes).bfloat16().save_pretrained(tmp_path / "float")
    values = write_fp8_source(tmp_path / "in", source=tmp_path / "float")
    monkeypatch.setattr(tensor_files, "_SLICE_BYTES", 50_000)
    outcome = cli("convert", tmp_path / "in", tmp_path / "out", "--scheme-for", "mlp=fp8")
    assert "already FP8, and kept" in outcome.out
    before, after = read_tensors(tmp_path / "in"), read_tensors(tmp_path / "out")
    assert_same(after[f"{UP}.weight"], before[f"{UP}.weight"])
    assert_same(after[f"{UP}.weight_scale"], before[f"{UP}.weight_scale_inv"])
    assert '"block_structure": [128, 128]' in json.dumps(read_config(tmp_path / "out"))
    with pytest.warns(UserWarning, match="decoded"):
        loaded = load_model(tmp_path / "out").get_submodule(UP).weight
    assert_same(loaded, values[f"{UP}.weight"].bfloat16())

    report = convert(tmp_path / "in", tmp_path / "rows", scheme_for={"mlp": "fp8"}, rotate=True)
    assert report.lossy == {"fp8": 14}
    by_row = load_model(tmp_path / "rows").get_submodule(UP).dequantize()
    torch.testing.assert_close(
        by_row, rounded_by_row(values[f"{UP}.weight"]).float(), atol=0, rtol=0.13
    )


@pytest.mark.parametrize(
    ("source", "patterns", "message"),
    [
        (SOURCE, {"q_proj": "fp8"}, "cannot be both fp8 and w4a8"),
        (SOURCE, {"*": "fp8"}, "none MXFP4"),
        (SOURCE, {"lm_head": "fp8"}, "no lm_head in FP8"),
        (CHECKPOINTS / "ct-mixed-fp8attn", {"down_proj": "fp8"}, "MXFP4 already"),
    ],
)
def test_what_cannot_be_served_is_refused(source, patterns, message, tmp_path):
    with pytest.raises(MXFP4Error, match=message):
        convert(source, tmp_path / "out", scheme_for=patterns)


@pytest.mark.parametrize(
    ("kind", "pattern"), [("gpt2", "c_proj"), ("gpt_oss", "layers.0.*experts")]
)
def test_layers_that_engines_would_misread_in_fp8_are_refused(kind, pattern, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path / "in")
    with pytest.raises(MXFP4Error, match=r"engines .* in FP8"):
        convert(tmp_path / "in", tmp_path / "out", scheme_for={pattern: "fp8"})
