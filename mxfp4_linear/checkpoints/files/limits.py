"""How much a checkpoint may claim: far more than any real one does. See docs/limits.md."""

import math
import re
from typing import Any

from mxfp4_linear.errors import MXFP4Error

JSON_BYTES = 64_000_000  # a config, an index or a safetensors header
JSON_DEPTH = 64
NAME_CHARACTERS = 1024
EXPERTS = 2**16
TENSOR_DIMENSIONS, TENSOR_ELEMENTS = 16, 2**48

# Libraries build a model of the config's sizes before they look at any weight.
LARGEST_OF_KEY = {
    re.compile(keys): largest
    for keys, largest in {
        r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth": 1024,
        r"(\w+_)?(num|n)_(\w+_)?experts|\w+_heads|n_head|num_experts_per_tok": EXPERTS,
        r"(\w+_)?(hidden|intermediate)_size|(\w+_)?head_dim|\w+_rank|n_embd|d_model": 2**24,
        r"vocab_size|max_position_embeddings|n_positions": 2**30,
    }.items()
}


def check_tensor(name: str, shape: tuple[int, ...]) -> None:
    if len(name) > NAME_CHARACTERS:
        raise MXFP4Error(
            f"the tensor name {name[:60]!r}... is over the limit of {NAME_CHARACTERS:,} characters"
        )
    # A file of a few bytes can claim any shape that has a zero in it.
    if len(shape) > TENSOR_DIMENSIONS or math.prod(filter(None, shape)) > TENSOR_ELEMENTS:
        raise MXFP4Error(
            f"the shape of {name} is over the limit of {TENSOR_DIMENSIONS} dimensions or "
            f"{TENSOR_ELEMENTS:,} elements; the file is damaged"
        )


def check_experts(count: int) -> None:
    if count > EXPERTS:
        raise MXFP4Error(f"a stack of {count:,} experts is over the limit of {EXPERTS:,}")


def check_depth(content: Any) -> None:
    level = [content]
    for _ in range(JSON_DEPTH):
        children = (value.values() if isinstance(value, dict) else value for value in level)
        level = [child for values in children for child in values if isinstance(child, dict | list)]
    if level:
        raise MXFP4Error(f"it is nested beyond the limit of {JSON_DEPTH} levels")


def check_sizes(config: dict[str, Any]) -> None:
    """Check a model's config, and those of its parts."""
    for key, value in config.items():
        if isinstance(value, dict) and key != "quantization_config":
            check_sizes(value)
        elif isinstance(value, int | float) and len(key) < NAME_CHARACTERS:
            for keys, largest in LARGEST_OF_KEY.items():
                if value > largest and keys.fullmatch(key):
                    raise MXFP4Error(
                        f"{key} is {value:,}, over the limit of {largest:,}; correct the config"
                    )
