"""What all our configs answer alike in vLLM."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as moe_oracle
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsLinearMethod,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from mxfp4_linear.integrations.serving import METHOD_NAME
from mxfp4_linear.integrations.serving.block import (
    ExpertsBlock,
)
from mxfp4_linear.integrations.serving.config import Kind, ServedConfig
from mxfp4_linear.integrations.serving.experts import ServedExperts
from mxfp4_linear.integrations.serving.settings import LayerFormat
from mxfp4_linear.integrations.vllm import fusion
from mxfp4_linear.integrations.vllm.experts import MXFP4ExpertsMethod, describe_block
from mxfp4_linear.integrations.vllm.linear import (
    MXFP4CheckpointScheme,
    MXFP4LinearKernel,
    activation_key,
    logger,
)


class VllmAdapter(ServedConfig):
    logger = logger
    kinds: ClassVar = {
        LinearBase: Kind.LINEAR,
        ParallelLMHead: Kind.HEAD,
        RoutedExperts: Kind.EXPERTS,
    }
    _has_set_up_compilation = False

    def get_name(self) -> str:
        # The Transformers backend asks nothing else of us before it fixes how it will compile.
        self._set_up_compilation()
        return super().get_name()  # type: ignore[misc]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        self._set_up_compilation()
        method = super().get_quant_method(layer, prefix)
        if isinstance(method, MXFP4ExpertsMethod):
            # For the compile cache's key: a tuning file, too, decides who runs the experts.
            key = get_current_vllm_config().additional_config.setdefault(METHOD_NAME, {})
            key[prefix] = "ours"
        return method

    def loads_dummy_weights(self) -> bool:
        return bool(get_current_vllm_config().load_config.load_format == "dummy")

    def type_of_model(self) -> str:
        return str(get_current_vllm_config().model_config.hf_config.model_type)

    def is_unquantized(self, method: Any) -> bool:
        return isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod)

    def runs_our_kernels(self, layer: Any, method: Any) -> bool:
        kernel = getattr(getattr(layer, "scheme", method), "kernel", None)
        return isinstance(kernel, MXFP4LinearKernel) or isinstance(method, MXFP4ExpertsMethod)

    def linear_method(self, layer: Any, prefix: str, stored: LayerFormat) -> Any:
        layer.scheme = MXFP4CheckpointScheme(stored)
        return CompressedTensorsLinearMethod(self)  # which only calls the scheme

    def rotation_switch(self, layer: Any, method: Any) -> Callable[[], None]:
        return partial(setattr, layer.scheme, "rotate", True)

    def experts_block(self, layer: Any, prefix: str) -> ExpertsBlock:
        return describe_block(layer, prefix)

    def selects_aiter(self, layer: Any, stated: LayerFormat) -> bool:
        """Where aiter lacks the activation or the parallelism, vLLM would emulate MXFP4."""
        try:
            backend, _ = self.select_moe_backend(layer.moe_config, stated)
        except (NotImplementedError, ValueError):
            return False
        return bool(backend.name.startswith("AITER"))

    def select_moe_backend(self, moe: Any, stated: LayerFormat) -> Any:
        key = kFp8StaticTensorSym if stated.has_input_scale else activation_key(stated.scheme)
        return moe_oracle.select_mxfp4_moe_backend(moe, activation_key=key)

    def experts_method(self, layer: Any, prefix: str, stored: LayerFormat) -> Any:
        served = ServedExperts(describe_block(layer, prefix), stored, prefix, "bias")
        return MXFP4ExpertsMethod(layer.moe_config, served)

    def _set_up_compilation(self) -> None:
        if not self._has_set_up_compilation and (config := get_current_vllm_config_or_none()):
            self._has_set_up_compilation = config.quant_config is self
            if self._has_set_up_compilation:
                fusion.set_up(config)
