"""Quantizing a float checkpoint while vLLM loads it."""

from typing import Any

from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.online.mxfp4 import Mxfp4OnlineMoEMethod
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from mxfp4_linear.integrations.serving import METHOD_NAME
from mxfp4_linear.integrations.serving.config import FloatConfig, Kind
from mxfp4_linear.integrations.serving.load_check import Watched, not_loaded
from mxfp4_linear.integrations.serving.settings import LayerFormat
from mxfp4_linear.integrations.vllm import internals
from mxfp4_linear.integrations.vllm.adapter import VllmAdapter
from mxfp4_linear.integrations.vllm.linear import MXFP4OnlineMethod, activation_key, logger


class OnlineConfig(VllmAdapter, FloatConfig, QuantizationConfig):
    """For an unquantized checkpoint."""

    def stated_format(self, layer: Any, prefix: str, kind: Kind) -> LayerFormat | None:
        return None if self._is_ignored(prefix) else super().stated_format(layer, prefix, kind)

    def linear_method(self, layer: Any, prefix: str, stored: LayerFormat) -> Any:
        return MXFP4OnlineMethod(stored.scheme)

    def engine_method(self, layer: Any, prefix: str, kind: Kind | None) -> Any:
        if kind is not Kind.EXPERTS or self._is_ignored(prefix):
            return UnquantizedLinearMethod() if kind is Kind.LINEAR else None
        key = activation_key(self.scheme)
        try:
            return Mxfp4OnlineMoEMethod(moe=layer.moe_config, activation_quant_key=key)
        except (NotImplementedError, ValueError) as reason:
            logger.warning_once(
                f"{METHOD_NAME} leaves the MoE experts unquantized, as vLLM cannot run them as "
                f"{self.scheme} here: {reason}"
            )
            return None

    def watch(self, method: Any, watched: Watched) -> None:
        """A layer that waits on the meta device cannot be marked, but vLLM counts what it loads."""
        if not method.uses_meta_device:
            super().watch(method, watched)
            return
        process = method.process_weights_after_loading

        def check_and_process(layer: Any) -> None:
            needed = _unpadded_size(layer) if watched.is_experts else layer.weight.numel()
            info, is_done = (
                get_layerwise_info(layer),
                getattr(layer, internals.PROCESSED_FLAG, False),
            )
            if not is_done and info.can_load() and info.load_numel < needed:
                raise not_loaded(
                    watched.name, f"only {info.load_numel} of {needed} values were loaded"
                )
            process(layer)

        method.process_weights_after_loading = check_and_process

    def _is_ignored(self, prefix: str) -> bool:
        """Whether vLLM's `--quantization-config` lists the layer under `ignore`."""
        options = self.online_quantization_config
        return options is not None and should_ignore_layer(
            prefix, options.ignored_layers, self.packed_modules_mapping, use_fnmatch=True
        )


def _unpadded_size(experts: Any) -> int:
    moe = experts.moe_config
    size = moe.hidden_dim_unpadded * moe.intermediate_size_per_partition_unpadded
    return int(moe.num_local_experts * (moe.w13_num_shards + 1) * size)
