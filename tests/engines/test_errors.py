"""What cannot be served faithfully is refused, with the cause and the way out."""

import importlib
import sys

import pytest
import torch

from mxfp4_linear.checkpoints.smoothing_record import RECORD, marked_as_smoothed
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import CHECKPOINTS
from tests.engines.models import assert_serves, edited_copy, served_layers

LAYER = "model.layers.1.self_attn.k_proj"
ROTATED = {"scheme": "w4a4", "rotate": True, "format_name": "compressed-tensors"}
FUSED = "model.layers.1.self_attn.qkv_proj"


@pytest.fixture
def refused(driver):
    def check(checkpoint, message):
        with pytest.raises(ValueError, match=message), driver.running(checkpoint):
            pass

    return check


def rotation_steps(config):
    (group,) = config["transform_config"]["config_groups"].values()
    return group["apply"]


@pytest.mark.parametrize(
    ("fixture", "missing", "message"),
    [
        ("quark-mxfp4", "weight_scale", "no scales were loaded for 32 of its 128 rows"),
        ("quark-mxfp4", "weight", "no weights were loaded for 32 of its 128 rows"),
        ("quark-w4a8-static", "input_scale", "its static input scale was not loaded"),
        ("source-bf16", "weight", "(no weights|only .* values) were loaded"),
    ],
)
def test_a_missing_tensor(refused, tmp_path, fixture, missing, message):
    with edited_copy(CHECKPOINTS / fixture, tmp_path / "bad") as (_, tensors):
        del tensors[f"{LAYER}.{missing}"]
    refused(tmp_path / "bad", f"{FUSED}: {message}")


@pytest.mark.parametrize("flag", ["mxfp4_linear", None])
def test_lora_on_a_smoothed_checkpoint(driver, llama, tmp_path, flag):
    checkpoint, mark = tmp_path / "smoothed", {RECORD: marked_as_smoothed({})}
    with edited_copy(llama.converted(), checkpoint, **mark):
        pass
    for lora in driver.WAYS_TO_ASK_FOR_LORA:
        with (
            pytest.raises(ValueError, match=r"LoRA .* with --smooth.*convert --adapter"),
            driver.running(checkpoint, quantization=flag, **lora),
        ):
            pass
    if flag:
        with driver.running(checkpoint) as engine:
            assert served_layers(engine)


def test_a_nan_scale(refused, llama, tmp_path):
    with edited_copy(llama.converted(scheme="w4a4"), tmp_path / "bad") as (_, tensors):
        tensors[f"{LAYER}.weight_scale"][3, 1] = 255
    refused(tmp_path / "bad", f"{FUSED}: scale byte 255")


def test_a_non_finite_float_weight(refused, llama, tmp_path):
    with edited_copy(llama.source, tmp_path / "bad") as (_, tensors):
        tensors[f"{LAYER}.weight"][3, 1] = torch.inf
    refused(tmp_path / "bad", f"{FUSED}: non-finite weight inf")


def test_a_float_layer_that_the_config_does_not_exclude(refused, llama, tmp_path):
    checkpoint = llama.converted(scheme="w4a4", ignore=["o_proj"])
    with edited_copy(checkpoint, tmp_path / "bad") as (config, _):
        config["exclude"] = ["lm_head"]
    refused(tmp_path / "bad", "o_proj: .* holds a torch.bfloat16 tensor")


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_another_kind_of_quantization(refused, llama, tmp_path, method):
    with edited_copy(llama.converted(scheme="w4a4"), tmp_path / "bad") as (config, _):
        config.clear()
        config.update(quant_method=method, activation_scheme="dynamic")
    refused(tmp_path / "bad", f"quantized as '{method}'; drop the flag")


@pytest.mark.parametrize("name", ["modelopt-mxfp4", "modelopt-w4a8"])
def test_modelopts_mxfp4_is_served_once_it_is_rewritten(driver, refused, tmp_path, name):
    refused(CHECKPOINTS / name, "ModelOpt's MXFP4, .*convert SOURCE DESTINATION --format quark")
    convert(CHECKPOINTS / name, tmp_path / "rewritten", format_name="quark")
    with driver.running(tmp_path / "rewritten") as engine:
        assert_serves(engine, CHECKPOINTS / name)


def test_modelopts_mxfp4_mixed_with_mxfp8(refused, tmp_path):
    with edited_copy(CHECKPOINTS / "modelopt-mxfp4", tmp_path / "mixed") as (config, _):
        layers = {LAYER: {"quant_algo": "MXFP8"}, "model.layers.1.mlp": {"quant_algo": "MXFP4"}}
        config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    refused(tmp_path / "mixed", "if it is ModelOpt's MXFP4")


@pytest.mark.parametrize(
    ("variable", "message"),
    [("SCHEME", ": unknown scheme 'w4a2'"), ("EXPERTS", " is 'w4a2'; use 'ours' or 'engine'")],
)
def test_an_unknown_value_of_a_variable(refused, qwen_moe, monkeypatch, variable, message):
    monkeypatch.setenv(f"MXFP4_LINEAR_{variable}", "w4a2")
    refused(qwen_moe.source, f"MXFP4_LINEAR_{variable}{message}")


def test_an_unknown_rotation(refused, llama, tmp_path):
    with edited_copy(llama.converted(**ROTATED), tmp_path / "bad") as (config, _):
        rotation_steps(config)[0]["location"] = "output"
    refused(tmp_path / "bad", "unknown rotation")


def test_another_rotation_matrix(refused, llama, tmp_path):
    with edited_copy(llama.converted(**ROTATED), tmp_path / "bad") as (_, tensors):
        tensors[f"{LAYER}.rotation_input.weight"][0] *= -1
    refused(tmp_path / "bad", f"{FUSED}: unknown rotation")


@pytest.mark.parametrize(
    ("unrotated", "message"),
    [
        (["lm_head"], "o_proj: the checkpoint rotates this layer's input"),
        (["re:.*o_proj"], "lm_head: the checkpoint rotates this layer's input"),
        (["lm_head", "re:.*o_proj", LAYER], f"{FUSED}: .* only some of"),
    ],
)
def test_a_rotation_that_could_not_be_applied(refused, llama, tmp_path, unrotated, message):
    checkpoint = llama.converted(**ROTATED, ignore=["o_proj"])
    with edited_copy(checkpoint, tmp_path / "bad") as (config, _):
        rotation_steps(config)[0]["ignore"] = unrotated
    refused(tmp_path / "bad", message)


def test_experts_of_which_one_projection_is_rotated(refused, deepseek, tmp_path):
    checkpoint = deepseek.converted(**ROTATED)
    with edited_copy(checkpoint, tmp_path / "bad") as (config, _):
        rotation_steps(config)[0]["targets"] = ["re:.*down_proj$"]
        rotation_steps(config)[0]["ignore"] = []
    refused(tmp_path / "bad", "mlp.experts: .* only some of an expert's projections")


@pytest.mark.parametrize("is_quantized", [True, False])
def test_a_tensor_parallel_size_that_cuts_a_block(driver, llama, is_quantized):
    checkpoint = llama.converted(scheme="w4a4") if is_quantized else llama.source
    with driver.running(checkpoint) as engine:
        layer = served_layers(engine)["model.layers.0.mlp.down_proj"]
        message = r"down_proj: tensor-parallel size 4 .* shards of 48.* are \[1, 2, 3, 6\]"
        with pytest.raises(ValueError, match=message):
            layer.quant_method.create_weights(
                layer, 48, [128], 192, 128, torch.bfloat16, weight_loader=layer.weight_loader
            )


def test_an_engine_that_is_too_old(driver, refused, llama, monkeypatch):
    engine = importlib.import_module(driver.ENGINE.package)
    monkeypatch.setattr(engine, "__version__", "0.26.0+rocm700")
    refused(llama.converted(scheme="w4a4"), f"{driver.ENGINE.title} 0.26.0.* is too old")
    with driver.running(llama.source, quantization=None) as stock:
        assert not served_layers(stock)


def test_an_engine_that_has_moved_a_name(driver, refused, llama, monkeypatch):
    driver.ENGINE.load_adapter()
    monkeypatch.delitem(sys.modules, f"mxfp4_linear.integrations.{driver.ENGINE.package}.configs")
    (quark,) = (name for name in sys.modules if name.endswith("quantization.quark.quark"))
    monkeypatch.delattr(sys.modules[quark], "QuarkConfig")
    with pytest.raises(ValueError, match=r"cannot work with .*QuarkConfig.*; install"):
        driver.ENGINE.load_adapter()
