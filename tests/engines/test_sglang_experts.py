"""SGLang's blocks of experts, on branches that only GPUs take."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.models import bailing_moe, glm4_moe

from mxfp4_linear.integrations.sglang import experts
from mxfp4_linear.operation import Activation
from tests.checkpoints.helpers import CHECKPOINTS
from tests.engines import models
from tests.engines.models import edited_copy, served_experts
from tests.engines.sglang_driver import fp8_kernels, running

IDS = torch.tensor([[0, 3], [2, -1]], dtype=torch.int32)
ROUTING = StandardTopKOutput(torch.full((2, 2), 0.5), IDS, None)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config = transformers.Glm4MoeConfig(num_key_value_heads=2, head_dim=32, **sizes, **models.TINY)
    return models.Family(transformers.Glm4MoeForCausalLM(config), tmp_path_factory.mktemp("glm"))


def assert_scales_by(layer, factor):
    x = torch.randn(2, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = layer.quant_method.served.apply(layer, x, IDS, ROUTING.topk_weights * factor)
    assert expected.any() and torch.equal(layer(x, ROUTING), expected)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, 1),
        ({"rotate": True}, 0),
        ({"rotate": True, "format_name": "compressed-tensors"}, 0),
        ({"scheme_for": (("shared_experts", "w4a4"),), "format_name": "compressed-tensors"}, 0),
        ({"scheme_for": (("self_attn", "w4a4"),), "format_name": "compressed-tensors"}, 1),
    ],
)
def test_a_shared_expert_joins_the_routed_ones_only_if_it_runs_as_they_do(
    glm, monkeypatch, options, fused
):
    model = glm4_moe.Glm4MoeForCausalLM
    monkeypatch.setattr(model, "shared_experts_fusion_disable_reason", lambda *_: None)
    checkpoint = glm.converted(scheme="w4a16", **options)
    with running(checkpoint, dtype="float32") as engine:
        assert [layer.num_fused_shared_experts for layer in served_experts(engine)] == [fused]
        if not fused:
            models.assert_same_logprobs(engine, checkpoint)


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
@pytest.mark.parametrize(("layers", "fused"), [("shared_experts", 0), ("self_attn", 1)])
def test_nor_does_one_that_is_fp8(glm, monkeypatch, format_name, layers, fused):
    model = glm4_moe.Glm4MoeForCausalLM
    monkeypatch.setattr(model, "shared_experts_fusion_disable_reason", lambda *_: None)
    checkpoint = glm.converted(format_name=format_name, scheme_for=((layers, "fp8"),))
    with fp8_kernels(), running(checkpoint) as engine:
        assert [layer.num_fused_shared_experts for layer in served_experts(engine)] == [fused]
        if not fused:
            models.assert_serves(engine, checkpoint)


@pytest.mark.parametrize("on_cuda", [True, False])
def test_deepseek_leaves_the_routed_factor_to_us_only_on_cuda(deepseek, monkeypatch, on_cuda):
    monkeypatch.setattr(experts, "is_cuda", lambda: on_cuda)
    with running(deepseek.converted(scheme="w4a16")) as engine:
        assert_scales_by(*served_experts(engine), 2.5 if on_cuda else 1)


@pytest.mark.parametrize("has_aiter", [False, True])
def test_ling_leaves_it_to_us_unless_aiters_router_applies_it(qwen_moe, monkeypatch, has_aiter):
    config = SimpleNamespace(
        num_experts=4,
        num_experts_per_tok=2,
        num_shared_experts=None,
        hidden_size=128,
        moe_intermediate_size=32,
        hidden_act="silu",
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        score_function="sigmoid",
        n_group=2,
        topk_group=1,
        moe_router_enable_expert_bias=True,
    )
    with running(qwen_moe.source, load_format="dummy") as engine:
        quant_config = engine.model.quant_config
        block = bailing_moe.BailingMoESparseMoeBlock(0, config, quant_config, prefix="layers.0.mlp")
        monkeypatch.setattr("sglang.srt.layers.moe.topk._use_aiter", has_aiter)
        block.experts.quant_method.process_weights_after_loading(block.experts)
        assert_scales_by(block.experts, 1 if has_aiter else 2.5)


def test_gpt_oss_may_hand_over_an_input_that_is_padded_for_aiter(tmp_path):
    with edited_copy(CHECKPOINTS / "moe-gpt-oss", tmp_path / "copy"):
        pass
    x = torch.randn(3, 64).bfloat16()
    with running(tmp_path / "copy") as engine:
        block = engine.model.model.layers[0].mlp
        padded = torch.nn.functional.pad(x, (0, 256 - 64))
        assert torch.equal(block.forward_normal(padded), block.forward_normal(x))


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"gemm1_clamp_limit": 3.0}, Activation("silu_step", limit=3)),
        ({"swiglu_limit": 3.0}, Activation("silu", limit=3)),
        ({"activation": "situ", "gemm1_clamp_limit": 25.0}, Activation("situ", True, 25, 4)),
        ({"activation": "gelu", "gemm1_clamp_limit": 3.0}, None),
    ],
)
def test_constants_that_a_model_sets_after_building_the_layer(qwen_moe, settings, activation):
    """As GigaChat does."""
    with running(qwen_moe.converted()) as engine:
        layer = served_experts(engine)[0]
        layer.quant_method.restore_weights_before_loading(layer)
        for name, value in settings.items():
            setattr(layer.moe_runner_config, name, value)
        if activation is None:
            with pytest.raises(ValueError, match="our kernels lack this model's activation"):
                layer.quant_method.process_weights_after_loading(layer)
        else:
            layer.quant_method.process_weights_after_loading(layer)
            assert engine.served(layer).operation.activation == activation
