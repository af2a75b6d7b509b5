"""The formats in which labs release their models: gpt-oss's, and FP8 in its several spellings."""

from collections.abc import Mapping
from typing import Any

from mxfp4_linear.checkpoints.encodings import fp8
from mxfp4_linear.checkpoints.encodings.scales import block_size
from mxfp4_linear.checkpoints.formats.description import (
    EXPERTS,
    FP8_BY_GROUP,
    Quantization,
    Rule,
    Setting,
)
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.operation import W4A16

GPT_OSS = "mxfp4"
FP8_METHODS = ("fp8", "fbgemm_fp8", "mxfp8")


def read_gpt_oss(config: Mapping[str, Any]) -> Quantization:
    return Quantization(GPT_OSS, [(EXPERTS, Setting(W4A16.name)), ("*", None)])


def read_fp8(config: Mapping[str, Any]) -> Quantization:
    """DeepSeek-V4 has MXFP4 experts in such a checkpoint, whose inputs are FP8 like all others."""
    experts = config.get("expert_dtype")
    if experts not in (None, "fp8", "fp4", "mxfp4"):
        raise MXFP4Error(f"expert_dtype is {experts!r}; only fp4 and fp8 can be read")
    rules: list[Rule] = [(EXPERTS, FP8_BY_GROUP)] if experts in ("fp4", "mxfp4") else []
    setting = Setting(fp8.Fp8.label, block=block_size(config.get("weight_block_size")))
    return Quantization(config["quant_method"], [*rules, ("*", setting)])
