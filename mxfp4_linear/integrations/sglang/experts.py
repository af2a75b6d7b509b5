"""Our method for SGLang's routed experts."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.configs.model_config import ModelImpl
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import is_routed_scaling_factor_fused_in_topk
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.model_loader.utils import get_resolved_model_impl
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel, process_model_config
from sglang.srt.utils import get_bool_env_var, is_cpu, is_cuda, is_gfx95_supported

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.integrations.serving.block import (
    ExpertsBlock,
    config_activation,
    layer_activation,
)
from mxfp4_linear.integrations.serving.experts import CODES, FIRST, SCALES, SECOND, ServedExperts
from mxfp4_linear.integrations.serving.linear import frozen
from mxfp4_linear.integrations.serving.settings import EXPERTS_VARIABLE, LayerFormat
from mxfp4_linear.integrations.sglang import hooks, internals
from mxfp4_linear.integrations.sglang.linear import Repacking, fill_if_dummy
from mxfp4_linear.intmath import round_up
from mxfp4_linear.operation import Activation

# These blocks apply `routed_scaling_factor` themselves. All others leave it to their experts.
_SCALE_EXCEPT_ON_CUDA = {
    "DeepseekV2MoE",
    "Glm4MoeSparseMoeBlock",
    "Glm4MoeLiteSparseMoeBlock",
    "MiniCPM5Moe",
}
_SCALE_EVERYWHERE = {"Dots3MoE"}


class MXFP4ExpertsMethod(hooks.KnowsParent, Repacking, FusedMoEMethodBase):
    """With no `runner`, SGLang routes, numbers this rank's experts from 0 and sums over ranks."""

    def __init__(
        self, layer: Any, stored: LayerFormat, name: str, scales_name: str = "weight_scale"
    ) -> None:
        super().__init__()
        block = describe_block(layer, name)
        self.served = ServedExperts(block, stored, name, "weight_bias", scales_name=scales_name)
        self.factor = 1.0

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        name_of = self.served.parameter_name
        for stack, role, tensor in self.served.unloaded_tensors():
            param: Any = frozen(tensor)
            param.weight_loader = functools.partial(self._load, layer, stack, role)
            layer.register_parameter(name_of(stack, role), param)
        for stack in (FIRST, SECOND):
            fill_if_dummy(*(getattr(layer, name_of(stack, role)).data for role in (CODES, SCALES)))

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        pass

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.is_packed:
            # GigaChat sets its limit after the layer is built.
            activation = _activation(layer.moe_runner_config, self.served.name)
            if activation is None:
                raise MXFP4Error(
                    f"{self.served.name}: our kernels lack this model's activation; "
                    f"set {EXPERTS_VARIABLE}=engine"
                )
            self.served.operation = self.served.operation._replace(activation=activation)
            self.factor = _routed_factor(layer, self.parent())
        super().process_weights_after_loading(layer)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        self.check_is_packed()
        routing = dispatch_output.topk_output
        weights = routing.topk_weights if self.factor == 1 else routing.topk_weights * self.factor
        x, width = dispatch_output.hidden_states, self.served.block.hidden
        padding = x.shape[-1] - width  # gpt-oss's norm may pad for aiter
        y = self.served.apply(layer, x[..., :width] if padding else x, routing.topk_ids, weights)
        return StandardCombineInput(F.pad(y, (0, padding)) if padding else y)

    def _load(
        self,
        layer: Any,
        stack: str,
        role: str,
        param: Any,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None = None,
    ) -> None:
        self.restore_weights_before_loading(layer)
        slots = [None] if expert_id is None else internals.slots_of(layer, param, expert_id)
        for slot in slots:
            self.served.load(layer, stack, role, loaded_weight, slot, shard_id)


def _routed_factor(layer: Any, block: Any) -> float:
    """Return the share of `routed_scaling_factor` that neither the router nor the block applies."""
    classes = {each.__name__ for each in type(block).__mro__}
    if classes & _SCALE_EVERYWHERE or (classes & _SCALE_EXCEPT_ON_CUDA and not is_cuda()):
        return 1.0
    router = getattr(getattr(block, "topk", None), "topk_config", None)
    if router and router.routed_scaling_factor and is_routed_scaling_factor_fused_in_topk(router):
        return 1.0
    return layer.moe_runner_config.routed_scaling_factor or 1.0


def describe_block(layer: Any, prefix: str) -> ExpertsBlock:
    config = layer.moe_runner_config
    return ExpertsBlock(
        experts=config.num_experts,
        local_experts=config.num_local_experts,
        top_k=config.top_k,
        hidden=layer.hidden_size_unpadded,
        intermediate=_unpadded(config.intermediate_size_per_partition * layer.moe_tp_size),
        tp_rank=layer.moe_tp_rank,
        tp_size=layer.moe_tp_size,
        dtype=config.params_dtype,
        activation=_activation(config, prefix),
        weighs_input=config.apply_router_weight_on_input,
        has_bias=layer.with_bias,
        is_interleaved=_is_gpt_oss_swiglu(config) and config.gate_up_interleaved,
        has_shared_expert=bool(layer.num_fused_shared_experts),
        has_aiter=get_bool_env_var("SGLANG_USE_AITER") and is_gfx95_supported(),
        obstacle=_obstacle(layer),
    )


def _unpadded(size: int) -> int:
    """On a CPU, SGLang rounds the config's sizes up to whole blocks for each rank."""
    if not is_cpu():
        return size
    config, multiple = process_model_config().hf_text_config, BLOCK_SIZE * get_parallel().tp_size
    names = ("moe_intermediate_size", "intermediate_size")
    stated = (getattr(config, f"original_{name}", getattr(config, name, 0)) for name in names)
    return next((each for each in stated if round_up(each or 0, multiple) == size), size)


def _activation(config: Any, prefix: str) -> Activation | None:
    """As SGLang's Triton runner reads these settings."""
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    model = process_model_config()
    if name == "silu" and get_resolved_model_impl(model) == ModelImpl.TRANSFORMERS:
        return config_activation(model.hf_text_config, prefix)
    constants = {
        "swiglu_limit": limit or config.swiglu_limit,
        "swiglu_alpha": alpha,
        "swiglu_beta": config.gemm1_beta,
    }
    if name == "situ":
        constants = {"activation_situ_beta": alpha or 4.0, "activation_situ_linear_beta": limit}
    elif _is_gpt_oss_swiglu(config):
        name = "swigluoai" if config.gemm1_beta in (None, 1.0) else "unknown"
    elif name == "silu" and limit:
        name = "swiglustep"
    return layer_activation(name, config.is_gated, constants)


def _is_gpt_oss_swiglu(config: Any) -> bool:
    return config.activation == "silu" and config.is_gated and config.gemm1_alpha is not None


def _obstacle(layer: Any) -> str | None:
    moe, lora = get_exec().moe, get_lora()
    is_beside_fp8 = getattr(layer.quant_config, "is_fp4_experts", False)  # as in DeepSeek-V4
    settings = {
        "--enable-lora": lora.enable_lora or lora.lora_paths,
        "--enable-eplb": moe.enable_eplb,
        "--enable-paged-experts": moe.enable_paged_experts,
        "--moe-a2a-backend": not get_moe_a2a_backend().is_none(),
        "--dwdp-size": get_parallel().dwdp_size > 1,
        "--kt-weight-path": moe.kt_weight_path,
        "fusing the FP8 shared expert": is_beside_fp8 and layer.num_fused_shared_experts,
        "SGLANG_DSV4_FP4_DEQUANT": is_beside_fp8 and layer.quant_config.dequant_fp4_to_fp8,
        "this model's code": layer.moe_runner_config.no_combine or layer.use_presharded_weights,
    }
    return next(
        (f"{name} needs its own kernels" for name, is_on in settings.items() if is_on), None
    )
