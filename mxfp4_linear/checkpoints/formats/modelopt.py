"""NVIDIA's Model Optimizer: `<layer>.weight` and `<layer>.weight_scale`."""

from collections.abc import Mapping
from typing import Any

from mxfp4_linear.checkpoints.encodings import fp8, nvfp4
from mxfp4_linear.checkpoints.formats.description import (
    KV_CACHE_NOTE,
    Quantization,
    Setting,
    exclusions,
    scale_rule_note,
)
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.operation import SCHEMES, W4A4, W4A8, W4A16

NAME = "modelopt"

_UNCALIBRATED_NOTE = "its FP8 activations get a scale for each token, unless a layer stores one"
_SETTING_OF_ALGORITHM = {
    "MXFP4": Setting(W4A4.name, note=scale_rule_note("rceil")),
    "W4A8_MXFP4_FP8": Setting(W4A8.name, static=None, note=_UNCALIBRATED_NOTE),
    "W4A16_MXFP4": Setting(W4A16.name),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), Setting(fp8.Fp8.label)),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), Setting(nvfp4.Nvfp4.label)),
    "MXFP8": Setting(fp8.Fp8.label, block=fp8.MX_BLOCK),
}


def read(config: Mapping[str, Any]) -> Quantization:
    """Read the entry of config.json, or that of hf_quant_config.json."""
    is_mixed = config["quant_algo"] == "MIXED_PRECISION"
    entries = config["quantized_layers"] if is_mixed else {"*": config}
    rules = exclusions(config.get("ignore") or config.get("exclude_modules"))
    for name, entry in entries.items():
        # A block of experts is listed as one layer.
        rules.append((f"{name}.*" if name.endswith("experts") else name, _setting(entry)))
    has_kv_scales = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    return Quantization(NAME, rules, notes=[KV_CACHE_NOTE] if has_kv_scales else [])


def _setting(entry: Mapping[str, Any]) -> Setting:
    algorithm, group = entry["quant_algo"], entry.get("group_size") or BLOCK_SIZE
    if algorithm not in _SETTING_OF_ALGORITHM:
        raise MXFP4Error(
            f"quant_algo {algorithm!r} cannot be read; those that can are "
            + ", ".join(_SETTING_OF_ALGORITHM)
        )
    setting = _SETTING_OF_ALGORITHM[algorithm]
    if setting.precision in SCHEMES and group != BLOCK_SIZE:
        raise MXFP4Error(f"the weights are in groups of {group}, and MXFP4's are of {BLOCK_SIZE}")
    return setting
