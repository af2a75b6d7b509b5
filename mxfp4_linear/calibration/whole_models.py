"""A source as one whole model, for the one step that needs it: generating text."""

import gc
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils import is_accelerate_available

from mxfp4_linear.calibration.methods.products import cpu_has_bfloat16
from mxfp4_linear.calibration.ranks import ALONE, Ranks
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.errors import FallbackWarning, MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE, MXFP4_BITS
from mxfp4_linear.model.loader.filling import defer_floats
from mxfp4_linear.model.loader.loading import build_model
from mxfp4_linear.model.loader.skeleton import Skeleton
from mxfp4_linear.operation import W4A16, Operation
from mxfp4_linear.recipe.architectures import stated_size
from mxfp4_linear.recipe.selection import default_reasons, skip_whole_groups

ROWS_AT_ONCE = (128, 64, 32, 16, 8)  # of text; with fewer it would take too long
_USABLE_SHARE = 0.9
_CACHED_TOKENS = 1280  # for each row, with room for the copy that a step makes
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")

# Has a model generate one rank's share of a text, with at most so many rows at once.
Generate = Callable[[Any, Ranks, int], list[torch.Tensor]]


class Form(NamedTuple):
    is_rounded: bool
    is_spread: bool  # one rank runs it, on all of its host's GPUs or memory
    rows: int


def host_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        return min(memory, int(_CONTAINER_LIMIT.read_text()))
    return memory


def parameters(source: Source) -> int:
    in_layers = {name for layer in source.layers.values() for name in layer.tensor_names}
    others = (t for name, t in source.checkpoint.tensors.items() if name not in in_layers)
    shapes = [*(layer.shape for layer in source.layers.values()), *(t.shape for t in others)]
    return sum(map(math.prod, shapes))


def working_dtype(count: int, device: torch.device) -> torch.dtype | None:
    """Most CPUs are far quicker in float32, so they use it if it takes under half the memory."""
    return torch.float32 if device.type != "cuda" and 4 * count < host_memory() / 2 else None


def with_named_outputs(model: Any) -> Any:
    """A config may ask for tuples, on which a causal model fails inside Transformers."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.config.return_dict = True
    return model


def generated_by_best_model(
    source: Source, device: torch.device, ranks: Ranks, generate: Generate, option: str
) -> list[torch.Tensor]:
    """The source in float if it fits, and else rounded. `option` is the way to give text."""
    forms = _fitting_forms(source, device, ranks)
    while form := ranks.from_first(lambda: next(forms, None)):
        if form.is_rounded:
            message = "the float model does not fit, so its RTN form generates the text"
            warnings.warn(message, FallbackWarning, stacklevel=2)
        own: list[torch.Tensor] | None = [] if form.is_spread and not ranks.is_first else None
        with suppress(torch.OutOfMemoryError):
            if own is None:
                own = generate(
                    _built(source, device, form), ALONE if form.is_spread else ranks, form.rows
                )
        gc.collect()
        torch.cuda.empty_cache()  # for the other ranks, whose GPUs it may have used
        if None not in (shares := ranks.each(own)):
            return [ids for share in shares for ids in share or ()]
    where = "the GPUs" if device.type == "cuda" else "memory"
    raise MXFP4Error(
        f"even in MXFP4, where it needs about {bytes_to_generate(source, True) / 1e9:,.1f} GB, the "
        f"model does not fit {where}, so it cannot generate text; give some with {option}"
    )


def bytes_to_generate(source: Source, is_rounded: bool, rows: int = 8, itemsize: int = 2) -> int:
    """Its weights, and the cache of keys and values."""
    config, rounded = source.checkpoint.text_config, _roundable(source) if is_rounded else []
    width, heads = stated_size(config, "width") or 0, stated_size(config, "heads") or 1
    keys = (stated_size(config, "key heads") or heads) * (
        stated_size(config, "head width") or width // heads
    )
    cache = 2 * keys * (stated_size(config, "blocks") or 0) * _CACHED_TOKENS * rows
    packed = sum(math.prod(source.layers[name].shape) for name in rounded)
    return int((parameters(source) - packed + cache) * itemsize + packed * MXFP4_BITS / 8)


def _fitting_forms(source: Source, device: torch.device, ranks: Ranks) -> Iterator[Form]:
    itemsize = _generating_dtype(source, device).itemsize
    for is_rounded in (False, True):
        for is_spread in (False, True):
            room = _USABLE_SHARE * _memory(device, ranks, is_spread)
            for rows in ROWS_AT_ONCE:
                if bytes_to_generate(source, is_rounded, rows, itemsize) <= room:
                    yield Form(is_rounded, is_spread, rows)
                    break


def _generating_dtype(source: Source, device: torch.device) -> torch.dtype:
    stored = max(source.layers.values(), key=lambda layer: math.prod(layer.shape)).float_dtype
    if stored == torch.bfloat16 and cpu_has_bfloat16():
        return stored
    return working_dtype(parameters(source), device) or stored


def _memory(device: torch.device, ranks: Ranks, is_spread: bool) -> float:
    """0 where spreading adds nothing."""
    if device.type != "cuda":
        alone = ranks.on_this_host == 1
        return host_memory() * (not alone) if is_spread else host_memory() / ranks.on_this_host
    if not is_spread:
        return torch.cuda.mem_get_info(device)[0]
    if (count := torch.cuda.device_count()) == 1 or not is_accelerate_available():
        return 0
    return sum(torch.cuda.mem_get_info(index)[0] for index in range(count))


def _roundable(source: Source) -> list[str]:
    floats = default_reasons(source.layers, source.checkpoint.text_config.get("model_type"))
    floats |= {name: "" for name, layer in source.layers.items() if layer.shape[1] % BLOCK_SIZE}
    floats = skip_whole_groups(source.layers, {name: why or "K" for name, why in floats.items()})
    return [name for name in source.layers if name not in floats]


def _built(source: Source, device: torch.device, form: Form) -> Any:
    rounded = set(_roundable(source) if form.is_rounded else ())

    def defer(skeleton: Skeleton) -> None:
        ours = (each for name, each in source.layers.items() if each.encoding or name in rounded)
        layers = skeleton.place(ours)
        paths = (path for path, layer in layers.items() if layer.name in rounded)
        defer_floats(skeleton, layers, dict.fromkeys(paths, Operation(W4A16)))

    where = "auto" if form.is_spread and device.type == "cuda" else device
    dtype = _generating_dtype(source, device)
    return with_named_outputs(build_model(source.checkpoint, where, dtype, defer))
