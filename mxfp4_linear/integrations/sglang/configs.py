"""SGLang's own quantization configs, with the MXFP4 layers handed to our methods.

They keep their names and classes, because model code looks at both.
"""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.auto_round import AutoRoundConfig
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.compressed_tensors import utils as compressed_tensors_utils
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.layers.quantization.quark import utils as quark_utils
from sglang.srt.layers.quantization.quark.quark import QuarkConfig
from sglang.srt.layers.quantization.unquant import (
    UnquantizedFusedMoEMethod,
    UnquantizedLinearMethod,
)
from sglang.srt.layers.quantization.utils import is_layer_skipped
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.runtime_context import process_model_config
from sglang.srt.utils import is_gfx95_supported
from torch import nn
from transformers import PreTrainedConfig

from mxfp4_linear.checkpoints.formats import Quantization, read_rotation
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.integrations.serving import (
    FP8_FORMATS,
    GPT_OSS_FORMATS,
    METHOD_NAME,
    read_if_mxfp4,
)
from mxfp4_linear.integrations.serving.block import (
    ExpertsBlock,
)
from mxfp4_linear.integrations.serving.config import (
    ANY_LINEAR,
    CheckpointConfig,
    FloatConfig,
    GptOssConfig,
    Kind,
    LabsConfig,
    ServedConfig,
)
from mxfp4_linear.integrations.serving.rotation import InputRotation
from mxfp4_linear.integrations.serving.settings import (
    USUAL_FUSIONS,
    LayerFormat,
    check_auto_round,
    compressed_tensors_format,
    quantizes_online,
    quark_format,
    warn_of_surprises,
)
from mxfp4_linear.integrations.sglang import drafts, fusion, hooks, internals, latent_attention
from mxfp4_linear.integrations.sglang.experts import MXFP4ExpertsMethod, describe_block
from mxfp4_linear.integrations.sglang.linear import (
    MXFP4LinearMethod,
    Repacking,
    loads_dummy_weights,
    logger,
)
from mxfp4_linear.operation import W4A4, W4A8

_METHOD_OF_LAYER = {
    latent_attention.LAYER_NAME: latent_attention.LatentExpansionMethod,
    fusion.LAYER_NAME: fusion.GateUpMethod,
}
_NO_MLP = re.compile(r"^[^|]*(attn|attention|lm_head)[^|]*$")  # a pattern that can name none
SHARED_EXPERTS_STEP = "sglang.srt.layers.moe.utils.resolve_shared_experts_config"


def checkpoint_config(config: dict[str, Any]) -> Any:
    if config["quant_method"] in GPT_OSS_FORMATS:
        return MXFP4GptOssConfig.from_config(config)
    if config["quant_method"] in FP8_FORMATS:
        return MXFP4LabsConfig.from_config(config)
    if config["quant_method"] == METHOD_NAME:
        config = {**config, "quant_method": "quark"}
    warn_of_surprises(config, logger)
    stated = read_if_mxfp4(config)
    # SGLang fills in undeclared fusions only under the name "quark", and not for `qkv_proj`.
    config["packed_modules_mapping"] = USUAL_FUSIONS | config.get("packed_modules_mapping", {})
    if config["quant_method"] == "auto-round":  # which SGLang restates as compressed-tensors
        check_auto_round(config)
        config = AutoRoundConfig.from_config(config).mx_delegate.config
    is_quark = config["quant_method"] == "quark"
    instance = (MXFP4QuarkConfig if is_quark else MXFP4CompressedTensorsConfig).from_config(config)
    instance.rotation = InputRotation(read_rotation(config))
    instance.has_mixed_mlps = stated is not None and len(_precisions_of_mlps(stated)) > 1
    if not is_quark and _builds_own_experts(config, instance.quant_format):
        instance.rotation.refuse_on_experts("experts")
        instance.leave_experts("Kimi K3", "this model's code gives them kernels of its own")
    hooks.wrap(SHARED_EXPERTS_STEP, _keep_shared_experts_apart)
    return instance


def _precisions_of_mlps(stated: Quantization) -> set[str]:
    return {
        setting.precision
        for pattern, setting in stated.rules
        if setting and not _NO_MLP.search(pattern)
    }


def _builds_own_experts(config: dict[str, Any], stored_format: str | None) -> bool:
    """Kimi K3 then makes a config of its own for them, and never asks ours."""
    architectures = getattr(config.get("hf_config"), "architectures", None) or [""]
    return architectures[0].startswith("KimiK3") and "mxfp4" in (stored_format or "")


def _keep_shared_experts_apart(
    resolve: Callable[..., Any], model_class: Any, hf_config: Any, quant_config: Any
) -> Any:
    """On a GPU, SGLang loads a shared expert as a routed one. GLM-4.5 does not ask the config."""
    layout = resolve(model_class, hf_config, quant_config)
    is_ours = isinstance(quant_config, _CheckpointConfig)
    if not (is_ours and layout.num_fused_shared_experts) or quant_config.can_fuse_shared_expert():
        return layout
    reason = "The shared and routed experts may differ in precision or rotation."
    gate = {"shared_experts_fusion_disable_reason": staticmethod(lambda *_: reason)}
    return resolve(type(model_class.__name__, (model_class,), gate), hf_config, quant_config)


class _Config(ServedConfig):
    logger = logger
    kinds: ClassVar = {LinearBase: Kind.LINEAR, ParallelLMHead: Kind.HEAD, FusedMoE: Kind.EXPERTS}

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        if method is not None and isinstance(layer, ParallelLMHead):
            drafts.guard_head()
        return method

    def loads_dummy_weights(self) -> bool:
        return loads_dummy_weights()

    def type_of_model(self) -> str:
        return str(process_model_config().hf_config.model_type)

    def is_unquantized(self, method: Any) -> bool:
        return isinstance(method, UnquantizedLinearMethod | UnquantizedFusedMoEMethod)

    def runs_our_kernels(self, layer: Any, method: Any) -> bool:
        return isinstance(method, Repacking)

    def linear_method(self, layer: Any, prefix: str, stored: LayerFormat) -> Any:
        return _METHOD_OF_LAYER.get(prefix.rpartition(".")[2], MXFP4LinearMethod)(stored, prefix)

    def rotation_switch(self, layer: Any, method: Any) -> Callable[[], None]:
        return method.start_rotating

    def experts_block(self, layer: Any, prefix: str) -> ExpertsBlock:
        return describe_block(layer, prefix)

    def experts_method(self, layer: Any, prefix: str, stored: LayerFormat) -> Any:
        return MXFP4ExpertsMethod(layer, stored, prefix)


class _CheckpointConfig(_Config, CheckpointConfig, QuantizationConfig):
    has_mixed_mlps = False

    def can_fuse_shared_expert(self) -> bool:
        """A block of experts has one precision and one rotation."""
        return not (self.rotation or self.has_mixed_mlps) and super().can_fuse_shared_expert()

    def update_packed_modules_mapping(self, mapping: dict[str, list[str]]) -> None:
        super().update_packed_modules_mapping(USUAL_FUSIONS | mapping)

    def apply_weight_name_mapper(self, hf_to_sglang_mapper: Any) -> None:
        super().apply_weight_name_mapper(hf_to_sglang_mapper)
        self.rotation.rename(hf_to_sglang_mapper.apply_list)


class MXFP4QuarkConfig(_CheckpointConfig, QuarkConfig):
    aiter_experts = ((W4A4, False), (W4A8, True))
    quantized_layers = None  # else SGLang logs the layers that it runs as quantized online

    def excludes(self, name: str) -> bool:
        fusions = self.packed_modules_mapping
        return bool(quark_utils.should_ignore_layer(name, self.exclude_layers, fusions))

    def format_by_name(self, name: str) -> LayerFormat | None:
        return quark_format(internals.quark_entry_of(self, name, ANY_LINEAR))

    def names(self, name: str) -> bool:
        general = internals.quark_entry_of(self, "", ANY_LINEAR)
        return internals.quark_entry_of(self, name, ANY_LINEAR) is not general


class MXFP4CompressedTensorsConfig(_CheckpointConfig, CompressedTensorsConfig):
    _fp8_block: list[int] | None = None

    @property
    def weight_block_size(self) -> Any:
        return self._fp8_block or super().weight_block_size

    def engine_method(self, layer: Any, prefix: str, kind: Kind | None) -> Any:
        """SGLang's loaders take an FP8 layer's block size from the group of all linear layers."""
        method = super().engine_method(layer, prefix, kind)
        block = getattr(getattr(layer, "scheme", None), "weight_block_size", None)
        if block and kind is Kind.LINEAR:
            method.quant_config = copy.copy(self)
            method.quant_config._fp8_block = method.weight_block_size = block
        return method

    def excludes(self, name: str) -> bool:
        fusions = self.packed_modules_mapping
        return bool(compressed_tensors_utils.should_ignore_layer(name, self.ignore, fusions))

    def is_linear_unquantized(self, prefix: str) -> bool:
        """SGLang's own would ask for a method, which we would count as a layer."""
        return self.linear_fp8_config is None and self.excludes(prefix)

    def get_scheme_dict(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """SGLang would prefer the group of all linear layers to one that names q, k and v."""
        with suppress(ValueError):
            return super().get_scheme_dict(nn.Module(), *args, **kwargs)
        return super().get_scheme_dict(layer, *args, **kwargs)

    def format_by_name(self, name: str) -> LayerFormat | None:
        try:
            return compressed_tensors_format(self.get_scheme_dict(ANY_LINEAR, name))
        except ValueError:  # no target matches; SGLang says so if it has none either
            return None

    def stated_format(self, layer: Any, prefix: str, kind: Kind) -> LayerFormat | None:
        if kind is Kind.LINEAR and self.linear_fp8_config is not None:
            return None
        return super().stated_format(layer, prefix, kind)

    def names(self, name: str) -> bool:
        targets = self.target_scheme_map
        return bool(compressed_tensors_utils.check_equal_or_regex_match(name, targets))


class MXFP4GptOssConfig(_Config, GptOssConfig, Mxfp4Config):
    def engine_method(self, layer: Any, prefix: str, kind: Kind | None) -> Any:
        if kind is Kind.EXPERTS:
            return super().engine_method(layer, prefix, kind)
        return UnquantizedLinearMethod() if kind is Kind.LINEAR else None


class MXFP4LabsConfig(_Config, LabsConfig, Fp8Config):
    def are_mxfp4(self, experts: str) -> bool:
        """SGLang tells DeepSeek-V4's type from the tensors, whatever the config says."""
        is_float = is_layer_skipped(experts, self.ignored_layers, self.packed_modules_mapping)
        return bool(self.is_fp4_experts and not is_float)

    def experts_method(self, layer: Any, prefix: str, stored: LayerFormat) -> Any:
        return MXFP4ExpertsMethod(layer, stored, prefix, scales_name="weight_scale_inv")


class OnlineConfig(_Config, FloatConfig, QuantizationConfig):
    """For an unquantized checkpoint."""

    def get_scaled_act_names(self) -> list[str]:
        return []

    def is_linear_unquantized(self, prefix: str) -> bool:
        return not quantizes_online(prefix, BLOCK_SIZE, logger)

    def engine_method(self, layer: Any, prefix: str, kind: Kind | None) -> Any:
        if kind is not Kind.EXPERTS:
            return UnquantizedLinearMethod() if kind is Kind.LINEAR else None
        if self.scheme.rounds_to_mxfp4 and is_gfx95_supported():
            built_in = QuarkConfig(online_scheme="quark_mxfp4", hf_config=PreTrainedConfig())
            return built_in.get_quant_method(layer, prefix)
        logger.warning_once(
            f"{METHOD_NAME} leaves the MoE experts unquantized, as SGLang quantizes them at load "
            f"only for {W4A4} on gfx950"
        )
        return None
