"""gpt-oss's format: experts in stacks `<projection>_blocks` and `_scales`, the rest in float."""

from collections.abc import Mapping
from typing import Any

import torch

from mxfp4_linear.checkpoints.formats.description import EXPERTS, Contents, Quantization, Setting
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.operation import W4A16

NAME, METHOD = "gpt-oss", "mxfp4"
CODES, SCALES = "weight", "weight_scale"  # until `stacked` names them
INPUTS = {W4A16: None}

_SUFFIXES = {CODES: "blocks", SCALES: "scales", "bias": "bias"}
_FLOAT_MODULES = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]


def read(config: Mapping[str, Any]) -> Quantization:
    return Quantization(METHOD, [(EXPERTS, Setting(W4A16.name)), ("*", None)])


def write(contents: Contents) -> dict[str, Any]:
    return {"quant_method": METHOD, "modules_to_not_convert": list(_FLOAT_MODULES)}


def stacked(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """Turn a tensor of one expert into an item of its block's stack."""
    block, index, projection, member = name.rsplit(".", 3)
    items = tensor.unflatten(1, (-1, BLOCK_SIZE // 2)) if member == CODES else tensor
    return f"{block}.{projection}_{_SUFFIXES[member]}[{index}]", items
