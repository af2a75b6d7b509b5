"""The `quantization_config` of each tool that writes MXFP4 checkpoints."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mxfp4_linear.checkpoints.formats import (
    auto_round,
    compressed_tensors,
    diffusers,
    gpt_oss,
    labs,
    modelopt,
    own,
    quark,
    torchao,
)
from mxfp4_linear.checkpoints.formats.description import Quantization, Setting
from mxfp4_linear.checkpoints.formats.rotation import (
    Rotation,
    check_rotation_matrix,
    from_transform_config,
)
from mxfp4_linear.errors import MXFP4Error, naming

__all__ = [
    "READERS",
    "SPECIAL_WRITERS",
    "WRITERS",
    "Quantization",
    "Rotation",
    "Setting",
    "check_rotation_matrix",
    "read_quantization",
    "read_rotation",
]

# By `quant_method`.
READERS: dict[str, Callable[[Mapping[str, Any]], Quantization]] = {
    **{tool.NAME: tool.read for tool in (quark, compressed_tensors, torchao, auto_round, modelopt)},
    own.NAME: own.read,
    gpt_oss.METHOD: gpt_oss.read,
    **dict.fromkeys(labs.FP8_METHODS, labs.read_fp8),
}
WRITERS = {tool.NAME: tool for tool in (quark, compressed_tensors, own)}
# Those that serve one kind of model.
SPECIAL_WRITERS = {tool.NAME: tool for tool in (gpt_oss, diffusers)}
# How a config without a `quant_method` shows its tool.
_TOOL_OF_KEY = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "mode": "MLX",
    "bits": "MLX",
}


def read_quantization(config: Mapping[str, Any]) -> Quantization:
    """Read a `quantization_config`. Whatever cannot be computed faithfully is refused by name."""
    with _reading_config():
        method = config.get("quant_method")
        if method not in READERS:
            tool = next((tool for key, tool in _TOOL_OF_KEY.items() if key in config), None)
            named = f"the format of {tool}" if tool and not method else f"quant_method {method!r}"
            raise MXFP4Error(f"{named} cannot be read; those that can are " + ", ".join(READERS))
        return READERS[method](config)


def read_rotation(config: Mapping[str, Any]) -> Rotation | None:
    """Read only the rotation, and refuse any other online transform, whatever the precisions."""
    with _reading_config():
        return quark.read_rotation(config) or from_transform_config(config.get("transform_config"))


@contextmanager
def _reading_config() -> Iterator[None]:
    with naming("quantization_config"):
        try:
            yield
        except KeyError as error:
            raise MXFP4Error(f"the entry {error} is missing") from None
        except (AttributeError, IndexError, TypeError) as error:
            raise MXFP4Error(f"an entry has the wrong form ({error})") from None
