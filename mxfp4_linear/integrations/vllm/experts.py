"""Our method for vLLM's routed experts."""

import weakref
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from mxfp4_linear.integrations.serving.block import (
    ExpertsBlock,
    config_activation,
    layer_activation,
)
from mxfp4_linear.integrations.serving.experts import FIRST, SECOND, ServedExperts
from mxfp4_linear.integrations.serving.linear import frozen
from mxfp4_linear.integrations.vllm import internals
from mxfp4_linear.integrations.vllm.linear import logger
from mxfp4_linear.integrations.vllm.reload import LoadedParts
from mxfp4_linear.operation import Activation


class MXFP4ExpertsMethod(FusedMoEMethodBase):
    """With no `moe_kernel`, vLLM routes, runs the shared experts and sums over the ranks."""

    def __init__(self, moe: Any, served: ServedExperts) -> None:
        super().__init__(moe)
        self.served, self.loaded = served, LoadedParts()
        self.max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self.max_tokens *= moe.dp_size  # each rank sees the tokens of all

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        # vLLM keeps loaders in a global table, where a strong reference would pin the model.
        proxy = weakref.proxy(layer)
        for stack, role, tensor in self.served.unloaded_tensors():
            param: Any = frozen(tensor)
            param.weight_loader = _loader(self.served, self.loaded, proxy, stack, role)
            param.fill_on_reload = True  # the padding must be zero again
            layer.register_parameter(self.served.parameter_name(stack, role), param)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not getattr(layer, internals.PROCESSED_FLAG, False):
            self.loaded.check(self.served.name, self._part_counts())
            self.served.pack(layer, replace_parameter, logger)
            self.served.warm_up(layer, logger, self.max_tokens)
            setattr(layer, internals.PROCESSED_FLAG, True)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if (slots := layer.expert_map) is not None:  # -1 marks padding, and must stay -1
            topk_ids = torch.where(topk_ids < 0, -1, slots[topk_ids])
        return self.served.apply(layer, x, topk_ids, topk_weights)

    def _part_counts(self) -> dict[str, int]:
        block = self.served.block
        return {
            self.served.parameter_name(stack, role): block.local_experts * halves
            for stack, halves in ((FIRST, block.halves), (SECOND, 1))
            for role in self.served.suffixes
        }


def describe_block(layer: Any, prefix: str) -> ExpertsBlock:
    moe = layer.moe_config
    return ExpertsBlock(
        experts=moe.num_experts,
        local_experts=moe.num_local_experts,
        top_k=moe.experts_per_token,
        hidden=moe.hidden_dim,
        intermediate=moe.intermediate_size,
        tp_rank=moe.tp_rank,
        tp_size=moe.tp_size,
        dtype=layer.params_dtype,
        activation=_activation(moe, prefix),
        weighs_input=layer.apply_router_weight_on_input,
        has_bias=moe.has_bias,
        is_interleaved=moe.activation.value == "swigluoai",
        has_shared_expert=bool(layer.expert_map_manager.num_fused_shared_experts),
        has_aiter=moe.rocm_aiter_fmoe_enabled and current_platform.supports_mx(),
        obstacle=_obstacle(layer),
    )


def _loader(served: ServedExperts, loaded: LoadedParts, layer: Any, stack: str, role: str) -> Any:
    def load(
        param: Any,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None,
        return_success: bool = False,
    ) -> bool:
        # Llama 4 passes all of a rank's experts under the first one's number.
        is_stack = expert_id is None or (loaded_weight.ndim == 3 and shard_id in ("w1", "w2", "w3"))
        slot = None if is_stack else layer.expert_map_manager.map_global_to_local(expert_id)
        if slot != -1:
            slots = range(served.block.local_experts) if slot is None else [slot]
            for name, half in served.load(layer, stack, role, loaded_weight, slot, shard_id):
                loaded.add(name, ((each, half) for each in slots))
        return slot != -1

    return load


def _activation(moe: Any, prefix: str) -> Activation | None:
    name, model = moe.activation.value, get_current_vllm_config().model_config
    if name == "silu" and model.using_transformers_backend():
        return config_activation(model.hf_text_config, prefix)
    if (
        name == "swigluoai_uninterleave"
        and moe.swiglu_limit
        and moe.swiglu_alpha
        and moe.swiglu_beta
    ):
        name = "swigluoai"
    constants = {key: value for key, value in vars(moe).items() if value is not None}
    return layer_activation(name.removesuffix("_no_mul"), moe.activation.is_gated, constants)


def _obstacle(layer: Any) -> str | None:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    settings = {
        "--enable-lora": moe.is_lora_enabled,
        "--enable-eplb": parallel.enable_eplb,
        "--moe-backend": moe.moe_backend != "auto",
        "--all2all-backend": parallel.use_all2all_kernels
        and not parallel.use_ag_rs_all2all_kernels,
        # vLLM gathers all ranks' rows for a method such as ours, but not their token ids.
        "routing by token id over several ranks": moe.has_hash_routing
        and (moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel),
        "fusing the shared experts": layer.expert_map_manager.num_fused_shared_experts,
    }
    return next(
        (f"{name} needs its own kernels" for name, is_on in settings.items() if is_on), None
    )
