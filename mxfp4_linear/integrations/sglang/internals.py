"""Every use of a private name of SGLang's."""

from typing import Any

VERIFY_QUANTIZATION = "sglang.srt.configs.model_config.ModelConfig._verify_quantization"


def quark_entry(config: Any, layer: Any, prefix: str) -> dict[str, Any]:
    """Return the part of a Quark config that governs a layer."""
    return config._find_matched_config(prefix, layer)


def is_quark_mxfp4(config: Any, weights: Any, inputs: Any) -> bool:
    return config._is_mx_fp4(weights, inputs)
