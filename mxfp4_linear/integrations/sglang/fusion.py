"""SiLU-and-multiply in gate_up's epilogue, for the MLPs that ask a `DualGemm` (Llama's, Qwen2's).

SGLang has no such seam between a norm and its layer: the residual is due before the layer runs.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.linear import WEIGHT_LOADER_V2_SUPPORTED
from sglang.srt.runtime_context import get_forward

from mxfp4_linear import ops
from mxfp4_linear.integrations.serving import METHOD_NAME
from mxfp4_linear.integrations.serving.fusion import SILU, steps_of, warm_up_fused, why_not_fused
from mxfp4_linear.integrations.serving.settings import fusion_is_on
from mxfp4_linear.integrations.sglang import hooks
from mxfp4_linear.integrations.sglang.linear import MXFP4LinearMethod, logger
from mxfp4_linear.kernels.dispatch.warmup import CallSettings
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS

LAYER_NAME = "gate_up_proj"
DUAL_GEMM = "sglang.srt.layers.dual_gemm.DualGemm"


class GateUpMethod(hooks.KnowsParent, MXFP4LinearMethod):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.fuses = False
        hooks.wrap(f"{DUAL_GEMM}.can_run", _can_run)
        hooks.wrap(f"{DUAL_GEMM}.__call__", _run)

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        mlp = self.parent()
        # A subclass may keep the `DualGemm` beside another activation, as Inkling's does.
        if not hasattr(mlp, "dual_gemm") or type(mlp.act_fn) is not SiluAndMul:
            return
        call = self.fused_call(layer)
        reason = why_not_fused(call, TOKEN_BUCKETS[-1]) if fusion_is_on() else "it is switched off"
        self.fuses = reason is None
        if self.fuses:
            warm_up_fused(call, TOKEN_BUCKETS[-1], logger)
        else:
            logger.info_once(f"{METHOD_NAME} does not fuse {steps_of(call.operation)}: {reason}")

    def fused_call(self, layer: Any) -> CallSettings:
        operation = self.served.operation._replace(activation=SILU)
        weight = self.served.packed_weight(layer)
        return CallSettings(layer.params_dtype, weight, layer.bias, operation)


WEIGHT_LOADER_V2_SUPPORTED.append(GateUpMethod.__name__)


def _can_run(can_run: Callable[..., bool], gemm: Any, x: Any, layer: Any) -> bool:
    method = getattr(layer, "quant_method", None)
    if not isinstance(method, GateUpMethod):
        return can_run(gemm, x, layer)
    # A LoRA wrapper adds to the sums, and under sequence parallelism the layer gathers its input.
    is_plain = not (hasattr(layer, "base_layer") or (gemm.tp_size > 1 and get_forward().sp_active))
    return method.fuses and method.is_packed and is_plain and not isinstance(x, tuple)


def _run(run: Callable[..., Any], gemm: Any, x: Any, layer: Any) -> Any:
    if not isinstance(layer.quant_method, GateUpMethod):
        return run(gemm, x, layer)
    _, weight, bias, operation, _ = layer.quant_method.fused_call(layer)
    return ops.fused_linear(x, weight, bias, operation, name=layer.quant_method.served.name)[0]
