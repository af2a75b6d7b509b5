"""vLLM's own quantization configs, with the dense MXFP4 layers handed to our kernel.

They keep their names and classes, because model code looks at both.
"""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.input_hadamard import InputHadamardLinearMethod
from vllm.model_executor.layers.quantization.online.mxfp4 import Mxfp4OnlineMoEMethod
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Static
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from mxfp4_linear.format import BLOCK_SIZE, FLOAT_DTYPES
from mxfp4_linear.integrations.serving import METHOD_NAME
from mxfp4_linear.integrations.serving.rotation import InputRotation
from mxfp4_linear.integrations.serving.selection import (
    SCHEME_VARIABLE,
    OnlineConfigBase,
    compressed_tensors_scheme,
    quantizes_online,
    warn_of_surprises,
)
from mxfp4_linear.integrations.vllm.linear import (
    ACTIVATION_KEYS,
    MXFP4CheckpointScheme,
    MXFP4LinearKernel,
    MXFP4OnlineMethod,
    logger,
)


def checkpoint_config(config: dict[str, Any]) -> Any:
    warn_of_surprises({**config, "algo_config": None}, logger)  # vLLM runs Quark's rotations
    if config["quant_method"] == "quark":
        return MXFP4QuarkConfig.from_config(config)
    return MXFP4CompressedTensorsConfig.from_config(config)


class MXFP4QuarkConfig(QuarkConfig):
    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    def init_scheme(
        self, scheme_cls: type, weight_quant_key: Any, activation_quant_key: Any, **options: Any
    ) -> Any:
        for scheme, key in ACTIVATION_KEYS.items():
            if (weight_quant_key, activation_quant_key) == (kMxfp4Static, key):
                return MXFP4CheckpointScheme(scheme, "weight")
        return super().init_scheme(scheme_cls, weight_quant_key, activation_quant_key, **options)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        # vLLM reads Quark's rotations, and applies any that the scheme does not take over.
        if (
            isinstance(method, InputHadamardLinearMethod)
            and method.size == BLOCK_SIZE
            and isinstance(getattr(layer.scheme, "kernel", None), MXFP4LinearKernel)
        ):
            layer.scheme.rotate = True
        return method


class MXFP4CompressedTensorsConfig(CompressedTensorsConfig):
    rotation: InputRotation

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        # vLLM's own rotation runs on NVIDIA alone, and refuses a bias and tensor parallelism.
        instance = super().from_config({**config, "transform_config": None})
        instance.rotation = InputRotation(config)
        return instance

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        def rename(patterns: list[str]) -> list[str]:
            carrier = CompressedTensorsConfig({}, patterns, self.quant_format)
            carrier.apply_vllm_mapper(hf_to_vllm_mapper)
            return carrier.ignore

        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self.rotation.rename(rename)

    def get_scheme(self, layer: Any, layer_name: str | None = None) -> Any:
        """vLLM's own would round the activations of a weight-only checkpoint too."""
        scheme = compressed_tensors_scheme(self.get_scheme_dict(layer, layer_name))
        if scheme and isinstance(layer, LinearBase):
            return MXFP4CheckpointScheme(scheme, "weight_packed")
        return super().get_scheme(layer, layer_name)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            self.rotation.refuse_on_experts(prefix)
        method = super().get_quant_method(layer, prefix)
        if isinstance(getattr(layer, "scheme", None), MXFP4CheckpointScheme):
            layer.scheme.rotate = self.rotation.attach(layer, prefix, self.packed_modules_mapping)
        elif isinstance(layer, LinearBase):
            self.rotation.refuse_on_linear(prefix, self.packed_modules_mapping)
        elif isinstance(layer, ParallelLMHead):
            self.rotation.refuse_on_head(prefix)
        return method


class OnlineConfig(OnlineConfigBase, QuantizationConfig):
    """For an unquantized checkpoint."""

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return None if self._is_ignored(prefix) else self._experts_method(layer)
        if not isinstance(layer, LinearBase):
            return None
        if self._is_ignored(prefix) or not quantizes_online(prefix, layer.input_size, logger):
            return UnquantizedLinearMethod()
        # The scheme is part of the compiled graph, so it must be part of the graph cache's key.
        get_current_vllm_config().additional_config[SCHEME_VARIABLE] = self.scheme
        return MXFP4OnlineMethod(self.scheme)

    def _is_ignored(self, prefix: str) -> bool:
        """Whether vLLM's `--quantization-config` lists the layer under `ignore`."""
        options = self.online_quantization_config
        return options is not None and should_ignore_layer(
            prefix, options.ignored_layers, self.packed_modules_mapping, use_fnmatch=True
        )

    def _experts_method(self, layer: Any) -> Any:
        key = ACTIVATION_KEYS[self.scheme]
        try:
            return Mxfp4OnlineMoEMethod(moe=layer.moe_config, activation_quant_key=key)
        except (NotImplementedError, ValueError) as reason:
            logger.warning_once(
                f"{METHOD_NAME} leaves the MoE experts unquantized, as vLLM cannot run them as "
                f"{self.scheme} here: {reason}"
            )
            return None
