"""Our method for SGLang's routed experts."""

import functools
import math
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel, process_model_config
from sglang.srt.utils import get_bool_env_var, is_cpu, is_cuda, is_gfx95_supported

from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.integrations.serving.experts import (
    CODES,
    FIRST,
    SCALES,
    SECOND,
    ExpertsBlock,
    ServedExperts,
)
from mxfp4_linear.integrations.serving.linear import frozen
from mxfp4_linear.integrations.serving.selection import LayerFormat
from mxfp4_linear.integrations.sglang import internals
from mxfp4_linear.integrations.sglang.linear import Repacking, fill_if_dummy
from mxfp4_linear.intmath import round_up
from mxfp4_linear.operation import ACTIVATIONS, Activation


class MXFP4ExpertsMethod(Repacking, FusedMoEMethodBase):
    """With no `runner`, SGLang routes, numbers this rank's experts from 0 and sums over ranks."""

    def __init__(
        self, layer: Any, stored: LayerFormat, name: str, scales_name: str = "weight_scale"
    ) -> None:
        block = describe_block(layer)
        self.served = ServedExperts(block, stored, name, "weight_bias", scales_name=scales_name)
        # On other platforms the model's code applies this factor.
        self.factor = (is_cuda() and layer.moe_runner_config.routed_scaling_factor) or 1.0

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

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        self.check_is_packed()
        routing = dispatch_output.topk_output
        weights = routing.topk_weights if self.factor == 1 else routing.topk_weights * self.factor
        y = self.served.apply(layer, dispatch_output.hidden_states, routing.topk_ids, weights)
        return StandardCombineInput(y)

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


def describe_block(layer: Any) -> ExpertsBlock:
    config = layer.moe_runner_config
    activation = _activation(config)
    return ExpertsBlock(
        experts=config.num_experts,
        local_experts=config.num_local_experts,
        top_k=config.top_k,
        hidden=layer.hidden_size_unpadded,
        intermediate=_unpadded(config.intermediate_size_per_partition * layer.moe_tp_size),
        tp_rank=layer.moe_tp_rank,
        tp_size=layer.moe_tp_size,
        dtype=config.params_dtype,
        activation=activation,
        weighs_input=config.apply_router_weight_on_input,
        has_bias=layer.with_bias,
        is_interleaved=bool(activation and activation.offset and config.gate_up_interleaved),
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


def _activation(config: Any) -> Activation | None:
    """As SGLang's Triton runner reads these settings."""
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit or math.inf
    if config.gemm1_beta not in (None, 1.0):
        return None
    if config.activation == "situ" and config.is_gated:
        return Activation("situ", True, limit, alpha or 4.0)
    if config.activation == "silu" and config.is_gated:
        if alpha is not None:
            return Activation("silu", True, limit, alpha, offset=1.0)
        if config.gemm1_clamp_limit:
            return Activation("silu_step", True, limit)
        return Activation("silu", True, config.swiglu_limit or math.inf)
    if alpha or config.gemm1_clamp_limit or config.swiglu_limit:
        return None
    return ACTIVATIONS.get(config.activation + "_no_mul" * (not config.is_gated))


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
