"""torchao, saved by Transformers: `<layer>._weight_qdata` and `<layer>._weight_scale`."""

import json
from collections.abc import Mapping
from typing import Any

from mxfp4_linear.checkpoints.formats.description import (
    Quantization,
    Setting,
    scale_rule_note,
)
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.operation import W4A4, W4A16

NAME = "torchao"
CODES, SCALES = "_weight_qdata", "_weight_scale"

_FP4 = "float4_e2m1fn_x2"


def read(config: Mapping[str, Any]) -> Quantization:
    recipe = config["quant_type"]
    if isinstance(recipe, str) or not recipe["default"]["_type"].startswith("MX"):
        kind = recipe if isinstance(recipe, str) else recipe["default"]["_type"]
        raise MXFP4Error(f"torchao's {kind} is not MXFP4, and cannot be read")
    settings = recipe["default"]["_data"]
    _check_fp4("weights", settings["weight_dtype"], settings.get("block_size", BLOCK_SIZE))
    if not settings.get("activation_dtype"):
        return Quantization(NAME, [("*", Setting(W4A16.name))])
    _check_fp4("activations", settings["activation_dtype"], BLOCK_SIZE)
    note = scale_rule_note((settings.get("scaling_mode") or {}).get("_data"))
    return Quantization(NAME, [("*", Setting(W4A4.name, note=note))])


def read_description(text: str | None) -> tuple[str, bool]:
    """Return a weight's scheme and whether its scales are swizzled, from the file's metadata."""
    try:
        description = json.loads(text or "")
        if description["_type"] != "MXTensor":
            raise MXFP4Error(f"torchao's {description['_type']} is not MXFP4, and cannot be read")
        settings = description["_data"]
        _check_fp4("weights", settings["elem_dtype"], settings["block_size"])
        if inputs := settings.get("act_quant_kwargs"):
            _check_fp4("activations", inputs["_data"]["elem_dtype"], inputs["_data"]["block_size"])
        return (W4A4 if inputs else W4A16).name, bool(settings["is_swizzled_scales"])
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError, RecursionError):
        raise MXFP4Error(
            "the file's metadata does not describe this torchao weight, so the layout of its "
            "scales is unknown; save the model again with save_pretrained"
        ) from None


def _check_fp4(what: str, dtype: Mapping[str, Any], block_size: int) -> None:
    if (dtype["_data"], block_size) != (_FP4, BLOCK_SIZE):
        raise MXFP4Error(f"the {what} are {dtype['_data']} in blocks of {block_size}, not MXFP4")
