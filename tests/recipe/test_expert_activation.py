"""A config's activation is read whole or refused."""

import importlib
from functools import partial

import pytest
import torch
import transformers

from mxfp4_linear import MXFP4Error, MXFP4Experts
from mxfp4_linear.model.activations import activation_of
from mxfp4_linear.model.expert_loop import apply_gate
from mxfp4_linear.operation import ACTIVATIONS, Activation
from mxfp4_linear.recipe.expert_activation import experts_activation
from tests.checkpoints.helpers import CHECKPOINTS, read_config, read_tensors, write_checkpoint

BLOCK = "model.layers.1.mlp.experts"
KIMI = {"hidden_act": "situ", "activation_situ_beta": 4, "activation_situ_linear_beta": 25}
UNRELATED = {
    "time_step_limit": [0, 1],
    "swiglu_limits_shared": [3, 3],
    "activation_dropout": 0.1,
    "final_logit_softcapping": 30,
    "moe_router_logit_softcapping": 30,
    "moe_aux_loss_alpha": 0.1,
}


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        (KIMI, Activation("situ", limit=25, alpha=4)),
        (KIMI | {"activation_situ_linear_beta": None}, Activation("situ", alpha=4)),
        ({"hidden_act": "swigluoai", "swiglu_limit": 5}, Activation("silu", True, 5, 1.702, 1)),
        ({"model_type": "exaone_moe", "swiglu_limits": [0, 7]}, Activation("silu", limit=7)),
        ({"model_type": "step3p5", "swiglu_limits": [7, 0]}, ACTIVATIONS["silu"]),
        ({"model_type": "deepseek_v4", "swiglu_limit": 0}, ACTIVATIONS["silu"]),
        ({"hidden_act": "silu", "activation_situ_beta": None}, ACTIVATIONS["silu"]),
        (UNRELATED, ACTIVATIONS["silu"]),
    ],
)
def test_constants_are_read(config, activation):
    assert experts_activation(config, BLOCK) == activation


@pytest.mark.parametrize(
    ("model_type", "module", "name", "settings"),
    [
        ("minimax_m3_vl_text", "minimax_m3_vl", "MiniMaxM3VLExperts", {"swiglu_alpha": 1.5}),
        ("inkling2_text", "inkling2", "Inkling2Experts", {"mlp_gate_softcap": 3.0}),
        ("deepseek_v4", "deepseek_v4", "DeepseekV4Experts", {}),
        ("gpt_oss", "gpt_oss", "GptOssExperts", {"swiglu_limit": 5.0}),
    ],
)
def test_the_config_gives_what_the_models_own_code_computes(model_type, module, name, settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    modeling = importlib.import_module(f"transformers.models.{module}.modeling_{module}")
    with torch.device("meta"):
        experts = getattr(modeling, name)(config)
    computed = activation_of(partial(apply_gate, experts), True, experts.modules())
    assert experts_activation(config.to_dict(), BLOCK) == computed


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"hidden_act": "situ"}, "activation_situ_beta"),
        (KIMI | {"activation_situ_gate_limit": 2}, "activation_situ_gate_limit"),
        (KIMI | {"activation_situ_beta": "4"}, "activation_situ_beta"),
        (KIMI | {"mlp_gate_softcap": 2}, "another alpha"),
        ({"hidden_act": "silu", "swiglu_alpha": 1.702}, "swiglu_alpha"),
        ({"hidden_act": "gelu", "swiglu_limit": 7}, "swiglu_limit"),
        ({"hidden_act": "relu2", "activation_clamp_value": 9}, "activation_clamp_value"),
        ({"ffn_clamp_threshold": 9}, "ffn_clamp_threshold"),
        ({"swiglu_limits": [7, 7]}, "before or after"),
        ({"model_type": "step3p5", "swiglu_limits": [7]}, "no entry"),
    ],
)
def test_an_activation_that_is_partly_understood_is_refused(config, named):
    with pytest.raises(MXFP4Error, match=f"partly understood.*{named}"):
        experts_activation(config, BLOCK)


def test_a_block_loads_with_its_own_layers_limit_or_with_the_activation_given(tmp_path):
    source, block = CHECKPOINTS / "moe-ct-qwen3", "model.layers.0.mlp.experts"
    config = read_config(source) | {"expert_swiglu_limit_list": [3, 5]}
    tensors = read_tensors(source)
    ling = write_checkpoint(tmp_path / "ling", config | {"model_type": "bailing_hybrid"}, tensors)
    loaded = MXFP4Experts.from_safetensors(ling, block)
    assert loaded.operation.activation == Activation("silu_step", limit=3)
    unknown = write_checkpoint(tmp_path / "unknown", config, tensors)
    with pytest.raises(MXFP4Error, match="pass activation="):
        MXFP4Experts.from_safetensors(unknown, block)
    given = MXFP4Experts.from_safetensors(unknown, block, activation="swiglustep")
    assert given.operation.activation == ACTIVATIONS["swiglustep"]
