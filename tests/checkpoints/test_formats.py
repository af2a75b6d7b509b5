"""How each format spells a layer's scheme, read and written."""

import json
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from mxfp4_linear import MXFP4Error, MXFP4Linear, load_model, operation, quantize
from mxfp4_linear.checkpoints.formats import WRITERS, read_quantization
from mxfp4_linear.checkpoints.formats.description import BY_TOKEN_NOTE
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.checkpoints.reader import read_layer
from mxfp4_linear.checkpoints.writer import Output
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    SOURCE,
    UP,
    assert_same,
    digest,
    edited_copy,
    is_part_of,
    read_config,
    read_tensors,
    weight_of,
)


def quantization_of(fixture):
    return read_config(CHECKPOINTS / fixture)["quantization_config"]


def with_inputs(format_name, changes):
    config = quantization_of(
        "quark-w4a8-per-token" if format_name == "quark" else "ct-w4a8-per-token"
    )
    if format_name == "quark":
        config["global_quant_config"]["input_tensors"] |= changes
    else:
        config["config_groups"]["group_0"]["input_activations"] |= changes
    return config


def schemes_in(folder):
    found = inspect(folder)
    assert found.faults == []
    return {layer.name: layer.precision for layer in found.layers if "float" not in layer.precision}


@pytest.mark.parametrize(
    ("format_name", "changes", "static", "by_group"),
    [
        ("quark", {}, False, False),
        ("quark", {"qscheme": "per_tensor", "is_dynamic": False}, True, False),
        ("quark", {"qscheme": "per_tensor"}, False, True),
        ("quark", {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}, False, True),
        ("ct", {}, False, False),
        ("ct", {"strategy": "tensor", "dynamic": False}, True, False),
        ("ct", {"strategy": "group", "group_size": 128}, False, True),
    ],
)
def test_the_spellings_of_fp8_activations(format_name, changes, static, by_group):
    quantization = read_quantization(with_inputs(format_name, changes))
    assert quantization.setting_of(UP)[:2] == ("w4a8", static)
    assert quantization.notes == [BY_TOKEN_NOTE] * by_group


@pytest.mark.parametrize(
    ("format_name", "changes"),
    [
        ("quark", {"dtype": "fp8_e5m2"}),
        ("quark", {"dtype": "int8"}),
        ("quark", {"is_dynamic": False}),
        ("ct", {"type": "int"}),
        ("ct", {"symmetric": False}),
        ("ct", {"strategy": "group", "group_size": 128, "dynamic": False}),
    ],
)
def test_other_eight_bit_activations_are_refused(format_name, changes):
    with pytest.raises(MXFP4Error, match="the activations are"):
        read_quantization(with_inputs(format_name, changes))


def test_a_static_input_scale_is_read():
    folder = CHECKPOINTS / "quark-w4a8-static"
    stored = read_tensors(folder)[f"{UP}.input_scale"]
    assert_same(read_layer(folder, UP).input_scale, stored.float().view(1))
    assert read_layer(CHECKPOINTS / "quark-w4a8-per-token", UP).input_scale is None


@pytest.mark.parametrize(
    ("fixture", "scale", "message"),
    [
        ("quark-w4a8-static", torch.tensor(0.0), "not positive"),
        ("quark-w4a8-static", torch.tensor(torch.nan), "not positive"),
        ("quark-w4a8-static", torch.ones(2), "not one float"),
        ("quark-w4a8-per-token", torch.tensor(1.0), "config does not describe"),
    ],
)
def test_an_input_scale_that_cannot_be_used_is_refused(fixture, scale, message, tmp_path):
    edit = lambda tensors: tensors.update({f"{UP}.input_scale": scale})  # noqa: E731
    with pytest.raises(MXFP4Error, match=f"{UP}: .*{message}"):
        read_layer(edited_copy(fixture, tmp_path / "in", tensors=edit), UP)


def test_a_static_scale_is_written_as_quark_writes_it():
    output = Output({UP: operation.Operation(operation.W4A8, static_scale=True)}, {}, {})
    assert is_part_of(output.config(), quantization_of("quark-w4a8-static"))


def test_w4a8_is_written_in_the_format_that_stock_vllm_reads(tmp_path):
    assert (
        convert(SOURCE, tmp_path / "out", scheme="w4a8").output.format_name == "compressed-tensors"
    )


@pytest.mark.parametrize("format_name", WRITERS)
@pytest.mark.parametrize("scheme", operation.SCHEMES)
def test_a_scheme_is_read_back_as_it_was_written(format_name, scheme):
    if operation.SCHEMES[scheme] not in WRITERS[format_name].INPUTS:
        pytest.skip(f"{format_name} has no {scheme}")
    config = Output({UP: operation.Operation.named(scheme)}, {}, {}, format_name).config()
    assert read_quantization(config).schemes == {scheme}


@pytest.mark.parametrize("format_name", WRITERS)
def test_a_scheme_that_a_format_lacks_is_refused_by_name(format_name, monkeypatch, tmp_path):
    monkeypatch.setitem(operation.SCHEMES, "w4a6", operation.Scheme("w4a6", "is new", 6))
    for options in ({"scheme": "w4a6"}, {"scheme_for": [("mlp", "w4a6")]}):
        with pytest.raises(MXFP4Error, match=f"{format_name} has no scheme w4a6"):
            convert(SOURCE, tmp_path / "out", format_name=format_name, **options)


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
def test_schemes_by_pattern_of_which_the_last_wins(format_name, cli, tmp_path):
    patterns = ("*=w4a8", "layers.1=w4a4", "qkv_proj=w4a16")
    options = [word for pattern in patterns for word in ("--scheme-for", pattern)]
    outcome = cli("convert", SOURCE, tmp_path / "out", "--format", format_name, *options)
    schemes = schemes_in(tmp_path / "out")
    assert len(schemes) == 14  # `*` does not take the head in
    for name, scheme in schemes.items():
        is_qkv = name.endswith(("q_proj", "k_proj", "v_proj"))
        assert scheme == ("w4a16" if is_qkv else "w4a4" if ".1." in name else "w4a8"), name
    assert "w4a8: model.layers.0.mlp.down_proj" in outcome.out
    # Engines ask for a fused layer by its own name.
    quantization = read_quantization(read_config(tmp_path / "out")["quantization_config"])
    assert quantization.precision_of("model.layers.1.mlp.gate_up_proj") == "w4a4"


@pytest.mark.parametrize("format_name", WRITERS)
def test_a_block_of_experts_takes_one_scheme(format_name, tmp_path):
    source, block = CHECKPOINTS / "moe-gpt-oss", "model.layers.1.mlp.experts"
    with pytest.raises(MXFP4Error, match="cannot be both"):
        convert(source, tmp_path / "out", scheme_for=[("down_proj", "w4a8")], scheme="w4a4")
    layers = [f"model.layers.{i}.mlp.experts.{e}.w2" for i in (1, 10, 11) for e in (0, 1)]
    schemes = {name: "w4a16" if name.startswith(f"{block}.") else "w4a4" for name in layers}
    operations = {name: operation.Operation.named(scheme) for name, scheme in schemes.items()}
    quantization = read_quantization(Output(operations, {}, {}, format_name).config())
    assert {name: quantization.precision_of(name) for name in layers} == schemes
    assert quantization.precision_of(block) == "w4a16"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("format_name", [None, "compressed-tensors", "quark"])
def test_the_head_can_be_opted_in(tied, format_name, tmp_path):
    source = edited_copy(
        *("source-bf16", tmp_path / "in"),
        lambda config: config.update(tie_word_embeddings=tied),
        lambda tensors: tied and tensors.pop("lm_head.weight"),
    )
    out, before = tmp_path / "out", read_tensors(source)
    convert(
        source,
        out,
        format_name=format_name,
        rotate=True,
        scheme_for=[("lm_head", "w4a4")],
        scheme="w4a4",
    )
    head, embedding = read_layer(out, "lm_head"), before["model.embed_tokens.weight"]
    assert_same(head[:2], quantize(before.get("lm_head.weight", embedding)))
    assert_same(read_tensors(out)["model.embed_tokens.weight"], embedding)
    assert not head.rotate and not read_config(out)["tie_word_embeddings"]
    assert len(schemes_in(out)) == 15
    config = read_config(out)["quantization_config"]
    named = config.get("layer_quant_config") or config["config_groups"]["group_1"]["targets"]
    assert list(named) == ["lm_head"]


def test_spared_layers_stay_in_float(tmp_path):
    spare = lambda plan, device: {UP: "sensitive"} if UP in plan.quantized else {}  # noqa: E731
    report = convert(SOURCE, tmp_path / "out", high_precision=spare)
    assert report.plan.skipped[UP] == "sensitive"
    assert len(schemes_in(tmp_path / "out")) == 12  # the gate goes with it


@pytest.mark.parametrize("name", ["gptq", "blockwise_tuning", "blockwise_joint_tuning"])
def test_quarks_offline_algorithms_need_nothing_of_us(name):
    config = quantization_of("quark-mxfp4") | {"algo_config": [{"name": name}]}
    assert read_quantization(config).rotation is None


def test_a_rotated_layers_own_state_is_read_as_rotated(tmp_path):
    for rotate in (False, True):
        layer = MXFP4Linear.from_linear(nn.Linear(64, 8), rotate=rotate)
        save_file(layer.state_dict(), tmp_path / "layer.safetensors")
        assert read_layer(tmp_path / "layer.safetensors").rotate == rotate


def test_auto_rounds_mix_of_mxfp4_mxfp8_and_float_has_its_own_values():
    folder = CHECKPOINTS / "auto-round-mixed"
    with pytest.warns(UserWarning, match="FP8 layers|'floor' rule"):
        model = load_model(folder)
    expected = json.loads((folder / "decoded.sha256.json").read_text())
    assert {name: digest(weight_of(model.get_submodule(name))) for name in expected} == expected
    assert Counter(schemes_in(folder).values()) == {"w4a4": 11, "fp8": 2}


def test_modelopts_own_description_file_is_enough(tmp_path):
    edit = lambda config: config.pop("quantization_config")  # noqa: E731
    add_scale = lambda tensors: tensors.update({f"{UP}.input_scale": torch.ones(())})  # noqa: E731
    folder = edited_copy("modelopt-w4a8", tmp_path / "in", edit, add_scale)
    assert set(schemes_in(folder).values()) == {"w4a8"}
    assert read_layer(folder, UP).input_scale == 1


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "mx_fp"}


@pytest.mark.parametrize(
    ("changes", "precision"),
    [
        ({}, "w4a16"),
        ({"act_bits": 4, "act_data_type": "mx_fp_rceil"}, "w4a4"),
        ({"act_bits": 8, "act_data_type": "mx_fp"}, "w4a8"),
        ({"act_bits": 4, "extra_config": {UP: {"act_bits": 16}}}, "w4a16"),
        ({"extra_config": {".*up_proj.*": {"bits": 8}}}, "fp8"),
        ({"extra_config": {".*mlp.*": {"bits": 8}, UP: {"bits": 16}}}, None),
    ],
)
def test_auto_rounds_spellings(changes, precision):
    assert read_quantization(AUTO_ROUND | changes).precision_of(UP) == precision


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AUTO_ROUND | {"data_type": "int"}, "int of 4 bits"),
        (AUTO_ROUND | {"data_type": "nv_fp", "group_size": 16}, "nv_fp"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP4", "group_size": 16}, "groups of 16"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "fp6"),
        ({"quant_method": "gptq"}, "'gptq' cannot be read"),
    ],
)
def test_their_other_formats_are_refused_by_name(config, message):
    with pytest.raises(MXFP4Error, match=message):
        read_quantization(config)
