"""Our format for diffusers' models: each layer's own state, and lists of the layers by scheme."""

from collections.abc import Mapping
from typing import Any

from mxfp4_linear.checkpoints.formats.description import Quantization, Setting
from mxfp4_linear.operation import SCHEMES, Operation, checked_scheme
from mxfp4_linear.recipe.names import group_by_value

NAME, METHOD = "diffusers", "mxfp4_linear"
CODES, SCALES, INPUT_SCALE_SHAPE = "weight", "weight_scale", (1,)
INPUTS = dict.fromkeys(SCHEMES.values())


def read(config: Mapping[str, Any]) -> Quantization:
    layers = config["layers"].items()
    rules = [
        (path, Setting(checked_scheme(s), static=None)) for s, paths in layers for path in paths
    ]
    return Quantization(METHOD, list(rules))


def describe(operations: Mapping[str, Operation]) -> dict[str, Any]:
    for operation in operations.values():
        operation.scheme.entry_in(INPUTS, "a diffusers checkpoint")
    return {
        "quant_method": METHOD,
        "layers": group_by_value({path: each.scheme.name for path, each in operations.items()}),
        "rotated": [path for path, each in operations.items() if each.rotate],
    }
