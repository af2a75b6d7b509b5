"""Our own format, for checkpoints that no reader may run without this package.

It is Quark's under another `quant_method`. vLLM and SGLang stop at an unknown method. Transformers
only warns, but then stops at the shape of `weight`; with compressed-tensors' `weight_packed` it
would fill the layers at random.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mxfp4_linear.checkpoints.formats import diffusers, quark
from mxfp4_linear.checkpoints.formats.description import Contents, Quantization

NAME = "mxfp4_linear"
CODES, SCALES, INPUTS = quark.CODES, quark.SCALES, quark.INPUTS
MATRIX, MATRIX_DTYPE, INPUT_SCALE_SHAPE = quark.MATRIX, quark.MATRIX_DTYPE, quark.INPUT_SCALE_SHAPE
FP8_SCALES_SHAPE = quark.FP8_SCALES_SHAPE


def read(config: Mapping[str, Any]) -> Quantization:
    if "layers" in config:
        return diffusers.read(config)
    return replace(quark.read(config), format_name=NAME)


def write(contents: Contents) -> dict[str, Any]:
    return quark.write(contents) | {"quant_method": NAME}
