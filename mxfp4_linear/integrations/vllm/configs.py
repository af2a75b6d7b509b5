"""vLLM's own quantization configs, with the MXFP4 layers handed to our kernels.

They keep their names and classes, because model code looks at both.
"""

import re
from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as moe_oracle
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.inc.inc import INCConfig
from vllm.model_executor.layers.quantization.input_hadamard import InputHadamardLinearMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.quark import utils as quark_utils
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig, QuarkLinearMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.models.utils import WeightsMapper

from mxfp4_linear.checkpoints.formats import read_rotation
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.integrations.serving import (
    FP8_FORMATS,
    GPT_OSS_FORMATS,
    METHOD_NAME,
    read_if_mxfp4,
)
from mxfp4_linear.integrations.serving.config import (
    ANY_LINEAR,
    CheckpointConfig,
    GptOssConfig,
    LabsConfig,
)
from mxfp4_linear.integrations.serving.experts import ServedExperts
from mxfp4_linear.integrations.serving.rotation import InputRotation
from mxfp4_linear.integrations.serving.settings import (
    USUAL_FUSIONS,
    LayerFormat,
    check_auto_round,
    compressed_tensors_format,
    format_in,
    quark_format,
    warn_of_surprises,
)
from mxfp4_linear.integrations.vllm import internals
from mxfp4_linear.integrations.vllm.adapter import VllmAdapter
from mxfp4_linear.integrations.vllm.experts import MXFP4ExpertsMethod, describe_block
from mxfp4_linear.integrations.vllm.linear import MXFP4CheckpointScheme, logger
from mxfp4_linear.integrations.vllm.online import OnlineConfig
from mxfp4_linear.operation import W4A4, W4A8, W4A16
from mxfp4_linear.recipe.architectures import EXPERT_NAME

__all__ = ["OnlineConfig", "checkpoint_config"]

DeepseekV4FP8Config: Any = get_quantization_config("deepseek_v4_fp8")  # it depends on the platform


def checkpoint_config(config: dict[str, Any]) -> Any:
    if config["quant_method"] in GPT_OSS_FORMATS:
        return MXFP4GptOssConfig.from_config(config)
    if config["quant_method"] in FP8_FORMATS:
        is_deepseek = config["quant_method"] != "fp8" or not read_if_mxfp4(config)
        return (MXFP4DeepseekV4Config if is_deepseek else MXFP4LabsConfig).from_config(config)
    if config["quant_method"] == METHOD_NAME:
        config = {**config, "quant_method": "quark"}
    warn_of_surprises({**config, "algo_config": None}, logger)  # which `from_config` checks
    classes: dict[str, Any] = {"quark": MXFP4QuarkConfig, "auto-round": MXFP4AutoRoundConfig}
    return classes.get(config["quant_method"], MXFP4CompressedTensorsConfig).from_config(config)


class MXFP4QuarkConfig(VllmAdapter, CheckpointConfig, QuarkConfig):
    aiter_experts = ((W4A4, False), (W4A8, True), (W4A16, False))
    _gpt_oss_blocks: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        # vLLM applies a rotation of another width to dense layers. It ignores all other algorithms.
        widths = {each.get("rotation_size") for each in _algorithms(config)}
        as_ours = [each | {"rotation_size": BLOCK_SIZE} for each in _algorithms(config)]
        rotation = read_rotation({"algo_config": as_ours})
        is_ours = rotation is None or BLOCK_SIZE in widths
        instance = super().from_config({**config, "algo_config": None} if is_ours else config)
        instance.rotation = InputRotation(rotation if is_ours else None)
        return instance

    def maybe_update_config(self, *args: Any, **kwargs: Any) -> None:
        super().maybe_update_config(*args, **kwargs)
        rotated = list(self.input_rotation_sizes)
        if self.quant_config.get("algo_config") and (
            not rotated or any(map(EXPERT_NAME.fullmatch, rotated))
        ):
            raise MXFP4Error(
                f"this checkpoint's rotation is not {BLOCK_SIZE} wide, so it is vLLM's to apply, "
                "which needs an input_rotation tensor in each layer and cannot rotate experts"
            )

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self.rotation.rename(hf_to_vllm_mapper.apply_list)

    def excludes(self, name: str) -> bool:
        ignore, fusions = self.quant_config.get("exclude") or [], self.packed_modules_mapping
        is_experts = name.endswith(".experts")
        return bool(
            quark_utils.should_ignore_layer(name, ignore, fusions, check_children=is_experts)
        )

    def _find_matched_config(self, layer_name: str, module: Any) -> Any:
        """vLLM seeks a fused layer only by its parts, though a checkpoint may store it whole."""
        entry = (self.quant_config.get("layer_quant_config") or {}).get(layer_name)
        return entry or internals.quark_entry_of(self, layer_name, module)

    def format_by_name(self, name: str) -> LayerFormat | None:
        return quark_format(self._find_matched_config(name, LinearBase))

    def names(self, name: str) -> bool:
        return self.get_layer_quant_config_from_name(name) is not None

    def linear_method(self, layer: Any, prefix: str, stored: LayerFormat) -> Any:
        size = internals.quark_rotation_size_of(self, prefix)
        layer.scheme, method = MXFP4CheckpointScheme(stored), QuarkLinearMethod(self)
        return InputHadamardLinearMethod(method, size, rotate_weight=False) if size else method

    def experts_method(self, layer: Any, prefix: str, stored: LayerFormat) -> Any:
        block = describe_block(layer, prefix)
        if not block.is_interleaved:
            return super().experts_method(layer, prefix, stored)
        self._gpt_oss_blocks += (prefix,)
        served = ServedExperts(block, stored, prefix, "weight_bias", "token_scale")
        return MXFP4ExpertsMethod(layer.moe_config, served)

    def get_checkpoint_weight_mapper(self) -> Any:
        """gpt-oss writes Quark's biases and input scales past their loaders, and to the wrong
        places under expert parallelism. Under other names they come to ours."""
        renames = {
            re.compile(rf"^({re.escape(block)}\.\d+)\.{projection}\.{old}$"): rf"\1.{stack}_{new}"
            for block in self._gpt_oss_blocks
            for projection, stack in (("gate_up_proj", "w13"), ("down_proj", "w2"))
            for old, new in (("bias", "weight_bias"), ("input_scale", "token_scale"))
        }
        return super().get_checkpoint_weight_mapper() | WeightsMapper(orig_to_new_regex=renames)


class MXFP4CompressedTensorsConfig(VllmAdapter, CheckpointConfig, CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        # vLLM's own rotation runs on NVIDIA alone, and refuses a bias and tensor parallelism.
        instance = super().from_config({**config, "transform_config": None})
        instance.rotation = InputRotation(read_rotation(config))
        return instance

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        def rename(patterns: list[str]) -> list[str]:
            carrier = CompressedTensorsConfig({}, patterns, self.quant_format)
            carrier.apply_vllm_mapper(hf_to_vllm_mapper)
            return carrier.ignore

        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self.rotation.rename(rename)

    def excludes(self, name: str) -> bool:
        return bool(should_ignore_layer(name, self.ignore, self.packed_modules_mapping))

    def format_by_name(self, name: str) -> LayerFormat | None:
        return compressed_tensors_format(self.get_scheme_dict(ANY_LINEAR, name))

    def names(self, name: str) -> bool:
        return self.get_scheme_dict(nn.Module(), name) is not None


class MXFP4AutoRoundConfig(VllmAdapter, CheckpointConfig, INCConfig):
    """vLLM's config knows which layers AutoRound quantized, but not their activations."""

    rotation = InputRotation(None)
    stated: dict[str, Any]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        check_auto_round(config)
        instance = super().from_config(config)
        instance.stated = config
        return instance

    def excludes(self, name: str) -> bool:
        bits, *_ = self.get_layer_config(ANY_LINEAR, name)
        return bool(bits >= 16)

    def format_by_name(self, name: str) -> LayerFormat | None:
        parent, dot, leaf = name.rpartition(".")
        part = parent + dot + (USUAL_FUSIONS | self.packed_modules_mapping).get(leaf, [leaf])[0]
        return format_in({**self.stated, "extra_config": self.extra_config}, "weight_packed", part)

    def names(self, name: str) -> bool:
        return not name.endswith("lm_head") or name in (self.extra_config or {})


class MXFP4GptOssConfig(VllmAdapter, GptOssConfig, GptOssMxfp4Config):
    pass


class MXFP4LabsConfig(VllmAdapter, LabsConfig, Fp8Config):
    def are_mxfp4(self, experts: str) -> bool:
        ignored, fusions = self.ignored_layers, self.packed_modules_mapping
        return not is_layer_skipped(
            experts, ignored, fusions, match_mode=self.ignored_layers_match_mode
        )

    def select_moe_backend(self, moe: Any, stated: LayerFormat) -> Any:
        return moe_oracle.select_deepseek_v4_mxfp4_moe_backend(moe)


class MXFP4DeepseekV4Config(MXFP4LabsConfig, DeepseekV4FP8Config):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        # The model then builds experts of its own, and asks us only about its other layers.
        if (backend := get_current_vllm_config().kernel_config.moe_backend).endswith("mega_moe"):
            self.leave_experts("DeepSeek-V4", f"--moe-backend {backend} needs its own kernels")
        return super().get_quant_method(layer, prefix)


def _algorithms(config: dict[str, Any]) -> list[dict[str, Any]]:
    algorithms = config.get("algo_config") or []
    return [algorithms] if isinstance(algorithms, dict) else algorithms
