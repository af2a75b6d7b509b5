"""Quark's and compressed-tensors' own loaders read what the converter writes."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mxfp4_linear import load_model
from mxfp4_linear.convert import convert
from mxfp4_linear.model.linears import quantized_layers
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    SMOLLM2,
    SOURCE,
    capital_of_france,
    logits,
    mxfp4_layers,
)

pytestmark = pytest.mark.tools
each_scheme = pytest.mark.parametrize("scheme", ["w4a4", "w4a16"])
each_source = pytest.mark.parametrize("source", ["source-bf16", "source-bf16-bias"])
MIXED = [("lm_head", "w4a16"), ("layers.0.mlp", "w4a16"), ("o_proj", "w4a8"), ("qkv_proj", "fp8")]


def assert_computes_the_same(theirs, folder):
    ours = load_model(folder, dtype=theirs.dtype)
    torch.testing.assert_close(logits(ours), logits(theirs), atol=0.02, rtol=0.02)


def assert_each_layer_computes_the_same(theirs, folder, fp8_tolerance=1e-4):
    """In float32, and layer by layer, since rounded activations magnify any small difference."""
    for name, layer in quantized_layers(load_model(folder, dtype=torch.float32)).items():
        x = torch.randn(1, 5, layer.in_features, generator=torch.Generator().manual_seed(0))
        tolerance = fp8_tolerance if layer.scheme == "fp8" else 1e-4
        with torch.no_grad():
            torch.testing.assert_close(
                layer(x), theirs.get_submodule(name)(x), atol=tolerance, rtol=tolerance
            )


def loaded_by_quark(folder, dtype):
    import quark.torch as quark

    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    empty = AutoModelForCausalLM.from_config(config, dtype=dtype)
    return quark.import_model_from_safetensors(empty, str(folder), device="cpu").eval()


@pytest.mark.parametrize(
    "recipe", [{"scheme": "w4a8"}, {"scheme_for": MIXED}, {"rotate": True, "ignore": ["o_proj"]}]
)
def test_quark_runs_each_layer_as_we_do(recipe, tmp_path):
    convert(SOURCE, tmp_path / "out", format_name="quark", **recipe)
    theirs = loaded_by_quark(tmp_path / "out", torch.float32)
    assert_each_layer_computes_the_same(theirs, tmp_path / "out")


@pytest.mark.parametrize("recipe", [{"scheme": "w4a8"}, {"scheme_for": MIXED}])
def test_compressed_tensors_runs_each_layer_as_we_do(recipe, tmp_path):
    convert(SOURCE, tmp_path / "out", **recipe)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    logits(theirs)  # the first call decompresses the weights
    assert not mxfp4_layers(theirs)
    # It decodes FP8 to bfloat16, which holds MXFP4's values exactly but rounds those.
    assert_each_layer_computes_the_same(theirs.to(torch.float32), tmp_path / "out", 0.02)


@each_scheme
@each_source
def test_quark(source, scheme, tmp_path):
    convert(CHECKPOINTS / source, tmp_path / "out", scheme=scheme, shard_bytes=50_000)
    assert_computes_the_same(loaded_by_quark(tmp_path / "out", torch.bfloat16), tmp_path / "out")


@each_scheme
@each_source
def test_compressed_tensors(source, scheme, tmp_path):
    convert(CHECKPOINTS / source, tmp_path / "out", scheme=scheme, format_name="compressed-tensors")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not mxfp4_layers(theirs)
    assert_computes_the_same(theirs, tmp_path / "out")


@each_scheme
@each_source
def test_compressed_tensors_applies_the_rotation_that_we_record(source, scheme, tmp_path):
    from compressed_tensors import transform

    out = tmp_path / "out"
    convert(CHECKPOINTS / source, out, scheme=scheme, rotate=True, format_name="compressed-tensors")
    config = AutoConfig.from_pretrained(out)
    recorded = transform.TransformConfig(**config.quantization_config.pop("transform_config"))
    for group in recorded.config_groups.values():
        group.apply = [step for step in group.apply if step.is_online()]
    theirs = AutoModelForCausalLM.from_pretrained(out, config=config)
    logits(theirs)  # the first call decompresses the weights
    theirs.to(torch.float32)  # in bfloat16 it would round the rotated input twice
    transform.apply_transform_config(theirs, recorded)  # Transformers leaves this step out
    assert not mxfp4_layers(theirs)
    assert_computes_the_same(theirs, out)
    assert mxfp4_layers(AutoModelForCausalLM.from_pretrained(out))


def test_a_calibrated_model_answers_in_transformers_without_us(cli, tmp_path):
    assert cli("convert", SMOLLM2, tmp_path / "out", "--calibrate").status == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not mxfp4_layers(model)
    assert "Paris" in capital_of_france(model)
