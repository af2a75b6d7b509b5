"""The class that vLLM knows our name by. It only hands over to the configs in `configs.py`.

Every vLLM process imports this, so it uses nothing that an older or newer vLLM could lack.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import LoRAConfig
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.platforms import current_platform

from mxfp4_linear.integrations.patching import wrap
from mxfp4_linear.integrations.serving import (
    METHOD_NAME,
    is_readable,
    needs_us,
    quantization_configs,
    read_if_mxfp4,
    refuse_lora_if_smoothed,
    relabel_as_quark,
    unsupported_format,
)
from mxfp4_linear.integrations.vllm import VLLM


@register_quantization_config(METHOD_NAME)
class MXFP4LinearConfig(QuantizationConfig):
    def __new__(cls) -> Any:
        """vLLM calls the class itself when a checkpoint has no quantization config."""
        return VLLM.load_adapter().OnlineConfig()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return VLLM.load_adapter().checkpoint_config(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Claim a checkpoint. vLLM asks this about every quantized one."""
        stated = _as_stored(hf_quant_cfg)
        is_needed = needs_us(stated, user_quant)
        if not (user_quant == METHOD_NAME or is_needed or _would_lose_w4a8(stated, user_quant)):
            return None
        if not is_readable(stated["quant_method"], hf_config):
            raise unsupported_format(stated["quant_method"])
        for config in quantization_configs(hf_config):
            config.update(_as_stored(config))
        relabel_as_quark(hf_config)
        return METHOD_NAME

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


def _as_stored(config: dict[str, Any]) -> dict[str, Any]:
    """vLLM gives Kimi K3's compressed-tensors the name of gpt-oss's format, to get its kernels."""
    is_renamed = config.get("quant_method") == "mxfp4" and "config_groups" in config
    return config | {"quant_method": "compressed-tensors"} if is_renamed else config


def _would_lose_w4a8(config: dict[str, Any], user_quant: str | None) -> bool:
    """On ROCm, vLLM would run compressed-tensors' w4a8 with 4-bit activations."""
    if (
        user_quant
        or config["quant_method"] != "compressed-tensors"
        or not current_platform.is_rocm()
    ):
        return False
    stated = read_if_mxfp4(config)
    return stated is not None and "w4a8" in stated.schemes


def _verify_lora(verify: Callable[[Any, Any], None], lora_config: Any, model_config: Any) -> None:
    if model_config.runner_type != "draft":  # which runs no adapter
        refuse_lora_if_smoothed(model_config.hf_config)
    verify(lora_config, model_config)


wrap(LoRAConfig, "verify_with_model_config", _verify_lora)
