"""DeepSeek-V4's own format: its MXFP4 experts are ours, and its FP8 layers the engine's."""

import dataclasses

import pytest
import torch

from tests.engines.deepseek_v4 import assert_close, expected_outputs, found_outputs
from tests.engines.models import edited_copy, served_experts, served_layers

pytestmark = pytest.mark.usefixtures("v4_stand_ins")


@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_its_moe_blocks_give_what_load_models_do(
    driver, v4_checkpoint, logged, monkeypatch, scheme
):
    if scheme:
        monkeypatch.setenv("MXFP4_LINEAR_SCHEME", scheme)
    with driver.running(v4_checkpoint) as engine:
        assert len(served_experts(engine)) == 2 and not served_layers(engine)
        assert_close(found_outputs(driver, engine), expected_outputs(v4_checkpoint, scheme=scheme))
    line = f"mxfp4_linear: experts in scheme {scheme or 'w4a8'}, backend cpu, on cpu"
    assert line in logged
    assert any("here each token has one" in line for line in logged) == (scheme is None)


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("experts.2.w3.scale", "experts: no scales were loaded for 1 of its 4 experts"),
        ("experts.2.w2.weight", "experts: no weights were loaded for 1 of its 4 experts"),
        ("shared_experts.w2.scale", "down_proj: no scales were loaded"),
    ],
)
def test_a_missing_tensor_is_refused(driver, v4_checkpoint, tmp_path, missing, message):
    with edited_copy(v4_checkpoint, tmp_path / "bad") as (_, tensors):
        del tensors[f"layers.1.ffn.{missing}"]
    with pytest.raises(ValueError, match=message), driver.running(tmp_path / "bad"):
        pass


def test_true_int8_experts_are_refused(driver, v4_checkpoint, tmp_path):
    with edited_copy(v4_checkpoint, tmp_path / "bad") as (_, tensors):
        tensors["layers.1.ffn.experts.0.w2.weight"] = torch.ones(128, 256, dtype=torch.int8)
    with pytest.raises(ValueError, match="w2 codes have shape"), driver.running(tmp_path / "bad"):
        pass


@pytest.mark.parametrize(
    ("expert_dtype", "stated"), [("fp8", {}), ("fp4", {"moe_quant_algo": "NVFP4"})]
)
def test_releases_with_other_experts_are_refused(
    driver, v4_checkpoint, tmp_path, expert_dtype, stated
):
    with edited_copy(v4_checkpoint, tmp_path / "other", expert_dtype=expert_dtype) as (config, _):
        config |= stated
    with pytest.raises(ValueError, match="fp8'; drop the flag"), driver.running(tmp_path / "other"):
        pass


def test_aiter_keeps_the_experts_by_default(driver, v4_checkpoint, logged, monkeypatch):
    with driver.running(v4_checkpoint) as engine, engine.configured():
        layer = served_experts(engine)[0]
        config, name = layer.quant_config, engine.served(layer).name
        monkeypatch.setattr(config, "engine_method", lambda *_: None)
        block = dataclasses.replace(engine.served(layer).block, has_aiter=True)
        monkeypatch.setattr(config, "experts_block", lambda *_: block)
        monkeypatch.setattr(config, "selects_aiter", lambda *_: True)
        assert config.get_quant_method(layer, name) is None
        assert any("to the engine: it has aiter's kernels" in line for line in logged)
        monkeypatch.setenv("MXFP4_LINEAR_EXPERTS", "ours")
        assert config.runs_our_kernels(layer, config.get_quant_method(layer, name))
