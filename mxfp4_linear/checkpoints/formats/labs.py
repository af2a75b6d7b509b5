"""FP8 in the several spellings in which labs release their models, some with MXFP4 experts."""

from collections.abc import Mapping
from typing import Any

from mxfp4_linear.checkpoints.encodings import fp8, nvfp4
from mxfp4_linear.checkpoints.encodings.scales import block_size
from mxfp4_linear.checkpoints.formats.description import (
    EXPERTS,
    FP8_BY_GROUP,
    Quantization,
    Rule,
    Setting,
)
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE

FP8_METHODS = ("fp8", "fbgemm_fp8", "mxfp8")
# The key by which a release gives its routed experts' precision, the first deciding. Kimi K3 needs
# none, since its config is compressed-tensors'.
EXPERTS_KEYS = (
    "moe_quant_algo",  # NVIDIA's releases of DeepSeek-V4
    "routed_experts_quant_method",  # Ling
    "store_dtype",  # MiMo and Step
    "expert_dtype",  # DeepSeek-V4
)
# MXFP4 experts take FP8 inputs, like the checkpoint's other layers.
_SETTING_OF_EXPERTS = {
    "fp4": FP8_BY_GROUP,
    "mxfp4": FP8_BY_GROUP,
    "nvfp4": Setting(nvfp4.Nvfp4.label),
    "fp8": None,
}


def read_fp8(config: Mapping[str, Any]) -> Quantization:
    rules: list[Rule] = []
    if key := next(filter(config.get, EXPERTS_KEYS), None):
        if (stated := str(config[key]).lower()) not in _SETTING_OF_EXPERTS:
            known = ", ".join(_SETTING_OF_EXPERTS)
            raise MXFP4Error(f"{key} is {config[key]!r}; only {known} can be read")
        experts, group = _SETTING_OF_EXPERTS[stated], config.get("routed_experts_group_size")
        if experts is FP8_BY_GROUP and group not in (None, BLOCK_SIZE):
            raise MXFP4Error(
                f"the experts are in groups of {group}, and MXFP4's are of {BLOCK_SIZE}"
            )
        rules += [(EXPERTS, experts)] if experts else []
    setting = Setting(fp8.Fp8.label, block=block_size(config.get("weight_block_size")))
    return Quantization(config["quant_method"], [*rules, ("*", setting)])
