"""A sample of `make test-architectures`: one for each way in which a model has failed to load."""

import json

import pytest
from vllm.config import LoadConfig, ModelConfig, VllmConfig

from mxfp4_linear.convert import convert
from mxfp4_linear.integrations.serving.config import ServedConfig
from tests.checkpoints.helpers import read_config
from tests.engines.models import edited_copy
from tests.engines.sweep import limits, stand_ins, tiny
from tests.engines.sweep.check import architectures, assert_same_weights, check
from tests.engines.vllm_driver import quick_start

SAMPLE = {
    "a float layer is moved": "Gemma3nForCausalLM",
    "float layers have unrelated names": "Zamba2ForCausalLM",
    "a tower has no prefix": "Blip2ForConditionalGeneration",
    "a layer has no name": "MiniCPM3ForCausalLM",
    "experts are in three stacks": "Step3p7ForConditionalGeneration",
    "experts are in unknown stacks": "ErgoForCausalLM",
    "experts load only as stacks": "ZayaForCausalLM",
    "a float layer is joined with others": "BailingHybridForCausalLM",
    "a value is stored as a key": "Gemma4ForCausalLM",
    "a fused layer is stored whole": "Glm4ForCausalLM",
    "a tower has an unusual name": "MiniCPMV4_6ForConditionalGeneration",
}


@pytest.mark.parametrize("architecture", SAMPLE.values(), ids=SAMPLE)
def test_it_is_served_rightly(architecture, tmp_path):
    check(architecture, tmp_path)


def test_the_comparison_sees_scales_in_the_wrong_rows(tmp_path):
    tiny.write_model("LlamaForCausalLM", tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "converted")
    with edited_copy(tmp_path / "converted", tmp_path / "bad") as (_, tensors):
        name = "model.layers.1.self_attn.k_proj.weight_scale"
        tensors[name] = tensors[name].roll(1, 0)
    with pytest.raises(AssertionError, match=r"\['model.layers.1.self_attn.qkv_proj.weight'\]"):
        assert_same_weights(tmp_path / "source", tmp_path / "bad")


def test_the_limits_name_only_architectures_of_the_sweep():
    assert {*limits.NOT_RUN, *limits.NOT_CHECKED, *limits.FAILING_OPTIONS} < set(architectures())


@pytest.mark.parametrize("flag", ["mxfp4_linear", None])
def test_kimi_k3_keeps_its_format_only_if_it_is_ours_to_run(llama, tmp_path, flag):
    """vLLM renames it for kernels of its own. Transformers cannot build this model."""
    stated = read_config(llama.converted())["quantization_config"]
    text = {"model_type": "kimi_linear", "quantization_config": stated}
    config = {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text}))
    with stand_ins.isolated(), quick_start():
        options = {"skip_tokenizer_init": True, "language_model_only": True}
        model = ModelConfig(str(tmp_path), quantization=flag, **options)
        found = VllmConfig.get_quantization_config(model, LoadConfig())
    assert found.get_name() == ("compressed-tensors" if flag else "mxfp4")
    assert isinstance(found, ServedConfig) == bool(flag)
