"""Quantized sources are decoded, and nothing is lost or left stale on the way."""

import json

import pytest
import torch
from safetensors.torch import save_file

from mxfp4_linear import MXFP4Error, load_model, quantize
from mxfp4_linear.checkpoints.files import tensor_files
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.checkpoints.reader import read_layer
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    SOURCE,
    UP,
    assert_same,
    digest,
    edited_copy,
    read_config,
    read_tensors,
    write_checkpoint,
    write_fp8_source,
)

INTEGERS = "ct-integer-mxfp8"
DOWN = "model.layers.0.mlp.down_proj"


def decoded(folder):
    layers = Source(Checkpoint.open(folder)).layers
    return {name: layer.read() for name, layer in layers.items() if layer.encoding}


def assert_converts_to(source, values, out):
    """The output holds these values, rounded, and no tensor but those of a float source's."""
    convert(source, out, format_name="quark")
    for name, weight in values.items():
        assert_same(read_layer(out, name)[:2], quantize(weight))
    assert read_tensors(out).keys() == read_tensors(CHECKPOINTS / "quark-mxfp4").keys()
    assert inspect(out).faults == []


def test_int4_int8_and_mxfp8_decode_to_compressed_tensors_own_values(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_SLICE_BYTES", 3000)
    values = decoded(CHECKPOINTS / INTEGERS)
    expected = json.loads((CHECKPOINTS / INTEGERS / "decoded.sha256.json").read_text())
    assert {name: digest(weight.bfloat16()) for name, weight in values.items()} == expected
    assert_converts_to(CHECKPOINTS / INTEGERS, values, tmp_path / "out")


@pytest.mark.parametrize("fixture", ["ct-nvfp4", "quark-nvfp4"])
def test_nvfp4_decodes_as_its_tool_does_and_is_called_lossy_twice(fixture, cli, tmp_path):
    source = CHECKPOINTS / fixture
    values, expected = decoded(source), json.loads((source / "decoded.sha256.json").read_text())
    assert {name: digest(weight.bfloat16()) for name, weight in values.items()} == expected
    assert_converts_to(source, values, tmp_path / "out")
    printed = " ".join(cli("convert", source, tmp_path / "again").out.split())
    assert "14 layers in NVFP4. Quantizing them is lossy twice" in printed
    with pytest.raises(MXFP4Error, match=r"but as NVFP4; .*convert"):
        load_model(source)


def test_modelopts_config_for_nvfp4_is_read(tmp_path):
    """Its tensors are named as Quark's are."""
    stated = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    source = edited_copy(
        "quark-nvfp4", tmp_path / "in", lambda c: c.update(quantization_config=stated)
    )
    assert_converts_to(source, decoded(CHECKPOINTS / "quark-nvfp4"), tmp_path / "out")


def test_integer_layers_beside_mxfp4_ones_load_decoded(tmp_path):
    name, values = "model.layers.0.self_attn.o_proj", decoded(CHECKPOINTS / INTEGERS)
    mxfp4 = read_config(CHECKPOINTS / "ct-mxfp4")["quantization_config"]["config_groups"]["group_0"]

    def config(content):
        content["quantization_config"]["config_groups"]["mxfp4"] = mxfp4 | {"targets": [name]}

    def tensors(content):
        weight = content.pop(f"{name}.weight").float()
        content[f"{name}.weight_packed"], content[f"{name}.weight_scale"] = quantize(weight)

    with pytest.warns(UserWarning, match="FP8 and integer layers are decoded"):
        model = load_model(edited_copy(INTEGERS, tmp_path / "in", config, tensors))
    assert model.get_submodule(name).scheme == "w4a4"
    assert_same(model.get_submodule(DOWN).weight, values[DOWN].bfloat16())


def test_groups_that_are_out_of_order(tmp_path):
    groups = torch.randperm(64, generator=torch.Generator().manual_seed(0)).int() // 32
    ordered = read_tensors(CHECKPOINTS / INTEGERS)[f"{UP}.weight_scale"].float()
    edit = lambda tensors: tensors.update({f"{UP}.weight_g_idx": groups})  # noqa: E731
    integers = decoded(CHECKPOINTS / INTEGERS)[UP] / ordered.repeat_interleave(32, dim=1)
    found = decoded(edited_copy(INTEGERS, tmp_path / "in", tensors=edit))[UP]
    assert_same(found, integers * ordered[:, groups])


@pytest.mark.parametrize(
    ("member", "tensor", "message"),
    [
        ("weight_shape", torch.tensor([64, 200]), "weight_shape"),
        ("weight_zero_point", torch.zeros(3, 5, dtype=torch.int32), "zero points"),
        ("weight_scale", torch.ones(64, 4), "scales of shape"),
        ("weight_g_idx", torch.full((160,), 5), "weight_g_idx"),
        ("pre_quant_scale", torch.ones(160), "pre_quant_scale"),
    ],
)
def test_an_integer_layer_that_does_not_add_up_is_refused(member, tensor, message, tmp_path):
    edit = lambda tensors: tensors.update({f"{DOWN}.{member}": tensor})  # noqa: E731
    with pytest.raises(MXFP4Error, match=f"{DOWN}: .*{message}"):
        convert(edited_copy(INTEGERS, tmp_path / "in", tensors=edit), tmp_path / "out")


def test_an_mxfp8_release(tmp_path):
    tensors, values = read_tensors(SOURCE), {}
    for name in [name.removesuffix(".weight") for name in tensors if "_proj" in name]:
        weight = (100 * tensors[f"{name}.weight"]).to(torch.float8_e4m3fn)
        exponents = torch.randint(118, 124, (len(weight), weight.shape[1] // 32), dtype=torch.uint8)
        tensors |= {f"{name}.weight": weight, f"{name}.weight_scale_inv": exponents}
        values[name] = weight.float() * (exponents.float() - 127).exp2().repeat_interleave(32, 1)
    config = read_config(SOURCE) | {"quantization_config": {"quant_method": "mxfp8"}}
    assert_converts_to(write_checkpoint(tmp_path / "in", config, tensors), values, tmp_path / "out")


@pytest.mark.parametrize("in_config", [True, False])
def test_modelopts_fp8_leaves_no_scale_and_no_description_behind(in_config, cli, tmp_path):
    edit = None if in_config else lambda config: config.pop("quantization_config")
    source = edited_copy("modelopt-fp8", tmp_path / "in", edit)
    stored = read_tensors(source)
    values = {UP: stored[f"{UP}.weight"].float() * stored[f"{UP}.weight_scale"]}
    assert_converts_to(source, values, tmp_path / "out")
    assert not (tmp_path / "out" / "hf_quant_config.json").exists()
    printed = cli("convert", source, tmp_path / "again").out
    for said in ("already lossy, with 14 layers in FP8", "hf_quant_config.json", "input_scale (2)"):
        assert said in printed


@pytest.mark.parametrize(
    "name", [f"{UP}.activation_scale", f"{UP}.input_scale_ub", "model.layers.0.self_attn.kv_scale"]
)
def test_scales_of_activations_are_dropped_from_a_quantized_source(name, tmp_path):
    values = write_fp8_source(tmp_path / "in")
    tensors = read_tensors(tmp_path / "in") | {name: torch.tensor(0.5)}
    source = write_checkpoint(tmp_path / "scaled", read_config(tmp_path / "in"), tensors)
    assert_converts_to(source, {UP: values[f"{UP}.weight"]}, tmp_path / "out")


@pytest.mark.parametrize("fixture", ["ct-mixed-fp8attn", "quark-mixed-fp8attn"])
def test_layers_that_are_already_mxfp4_keep_their_bytes(fixture, tmp_path):
    source, out = CHECKPOINTS / fixture, tmp_path / "out"
    report = convert(source, out, scheme="w4a16", rotate=True, ignore=["down_proj"])
    assert (len(report.plan.kept), len(report.errors), report.lossy) == (6, 8, {"fp8": 8})
    for name in report.plan.kept:
        kept = read_layer(out, name)
        assert_same(kept[:2], read_layer(source, name)[:2])
        assert (kept.scheme, kept.rotate) == ("w4a4" if "down" in name else "w4a16", False)
    assert read_layer(out, "model.layers.0.self_attn.q_proj").rotate
    assert inspect(out).faults == []


@pytest.mark.parametrize("block", ["model.layers.2", "mtp.layers.0"])
def test_a_draft_in_a_file_of_its_own_is_converted_with_the_model(block, tmp_path):
    edit = lambda config: config.update(num_nextn_predict_layers=1)  # noqa: E731
    source, out = edited_copy("source-bf16", tmp_path / "in", edit), tmp_path / "out"
    draft = {
        f"{block}.{leaf}.weight": torch.randn(64, 64) for leaf in ("eh_proj", "self_attn.o_proj")
    }
    save_file(draft, source / "extra.safetensors")
    report = convert(source, out, ignore=["o_proj"], scheme="w4a4")
    assert_same({name: read_tensors(out)[name] for name in draft}, draft)
    assert (report.left_out, inspect(out).faults) == ({}, [])
    excluded = set(read_config(out)["quantization_config"]["exclude"])
    in_sglang = {"model.eh_proj", "model.decoder.self_attn.o_proj"}
    assert excluded >= {f"{block}.eh_proj", *(in_sglang if "mtp" not in block else ())}


def test_scaled_fp8_that_is_no_layer_is_refused(tmp_path):
    table = torch.ones(4, 4).to(torch.float8_e4m3fn)
    edit = lambda tensors: tensors.update({"model.table": table})  # noqa: E731
    with pytest.raises(MXFP4Error, match=r"model\.table: FP8"):
        convert(edited_copy("modelopt-fp8", tmp_path / "in", tensors=edit), tmp_path / "out")


def test_a_damaged_draft_is_not_passed_over(tmp_path):
    source = edited_copy("source-bf16", tmp_path / "in")
    (source / "mtp.safetensors").touch()
    with pytest.raises(MXFP4Error, match=r"mtp\.safetensors: truncated"):
        convert(source, tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.float8_e5m2fnuz])
def test_tensors_of_rare_dtypes_are_copied(dtype, tmp_path):
    table = torch.arange(12, dtype=torch.uint8).view(3, 4)
    edit = lambda tensors: tensors.update({"model.table": table.view(dtype)})  # noqa: E731
    convert(edited_copy("source-bf16", tmp_path / "in", tensors=edit), tmp_path / "out")
    copied = read_tensors(tmp_path / "out")["model.table"]
    assert copied.dtype == dtype and torch.equal(copied.view(torch.uint8), table)
