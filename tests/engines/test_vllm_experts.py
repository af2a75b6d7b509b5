"""Who runs a block of experts in vLLM, under settings that only GPUs have."""

from unittest.mock import Mock

import pytest
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as oracle
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym

from mxfp4_linear.integrations.vllm import experts
from mxfp4_linear.operation import Activation
from tests.checkpoints.helpers import CHECKPOINTS
from tests.engines.models import edited_copy, served_experts
from tests.engines.vllm_driver import running

NAME = "model.layers.0.mlp.experts"


@pytest.fixture
def first_block(monkeypatch):
    """Give a running engine's first block, and a function that says whether we would take it."""

    def find(engine):
        layer = served_experts(engine)[0]
        monkeypatch.setattr(layer.quant_config, "engine_method", lambda *_: None)

        def is_ours():
            with engine.configured():
                return layer.quant_config.get_quant_method(layer, NAME) is not None

        return layer, is_ours

    return find


@pytest.mark.parametrize("setting", ["dp_size", "pcp_size", "sp_size"])
def test_routing_by_token_id_over_several_ranks_stays_with_vllm(
    qwen_moe, first_block, logged, setting
):
    with running(qwen_moe.converted()) as engine:
        layer, is_ours = first_block(engine)
        setattr(layer.moe_config.moe_parallel_config, setting, 2)
        assert is_ours()
        layer.moe_config.has_hash_routing = True
        assert not is_ours()
    assert any("routing by token id" in line for line in logged)


def test_experts_are_left_to_aiter_only_if_vllm_would_choose_it(first_block, monkeypatch, tmp_path):
    with edited_copy(CHECKPOINTS / "moe-quark-gpt-oss", tmp_path / "copy"):
        pass
    with running(tmp_path / "copy") as engine:
        layer, is_ours = first_block(engine)
        layer.moe_config.rocm_aiter_fmoe_enabled = True
        monkeypatch.setattr(experts, "current_platform", Mock())  # which supports MX
        assert is_ours()  # vLLM's own chooser finds no aiter here
        for backend, stays in (("AITER_MXFP4_FP8", False), ("EMULATION", True)):
            select = Mock(return_value=(oracle.Mxfp4MoeBackend[backend], None))
            monkeypatch.setattr(oracle, "select_mxfp4_moe_backend", select)
            assert is_ours() == stays
            select.assert_called_with(layer.moe_config, activation_key=kFp8StaticTensorSym)


def test_a_rotated_shared_expert_is_not_loaded_as_a_routed_one(qwen_moe, first_block):
    with running(qwen_moe.converted(rotate=True)) as engine:
        layer, is_ours = first_block(engine)
        layer.expert_map_manager.num_fused_shared_experts = 1
        with pytest.raises(ValueError, match="turn its fusion of shared experts off"):
            is_ours()


def test_a_layers_activation_is_read_whole_or_left_to_vllm(qwen_moe, monkeypatch):
    situ = {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    clamped = {"swiglu_limit": 5.0, "swiglu_alpha": 1.5, "swiglu_beta": 1.0}
    cases = [
        ("situ", situ, Activation("situ", True, 25, 4)),
        ("swigluoai_uninterleave", clamped, Activation("silu", True, 5, 1.5, 1)),
        ("swiglustep", {}, Activation("silu_step", limit=7)),
        ("relu2_no_mul", {}, Activation("relu2", gated=False)),
        ("relu2_no_mul", {"activation_clamp_value": 9.0}, None),
        ("gelu", {"swiglu_limit": 5.0}, None),
    ]
    with running(qwen_moe.converted()) as engine, engine.configured():
        layer = served_experts(engine)[0]
        monkeypatch.setattr("vllm.config.ModelConfig.using_transformers_backend", lambda _: False)
        for name, constants, activation in cases:
            with monkeypatch.context() as patch:
                for key, value in (constants | {"activation": MoEActivation(name)}).items():
                    patch.setattr(layer.moe_config, key, value, raising=False)
                assert experts.describe_block(layer, NAME).activation == activation


def test_who_runs_a_block_is_in_the_compile_cache_key(qwen_moe):
    with running(qwen_moe.converted()) as engine:
        config = engine.llm.collective_rpc(lambda worker: worker.vllm_config)[0]
        ours = repr(config.compile_factors())
        del config.additional_config["mxfp4_linear"][NAME]
        assert repr(config.compile_factors()) != ours
