"""Refuse a quantized layer whose weights never arrived, whoever runs it.

Engines check that only for unquantized models, and some loaders skip a name that they do not know
or write past a parameter's own loader. So the first bytes of each part are marked, and looked at
again after loading.
"""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from mxfp4_linear.errors import MXFP4Error

_WEIGHT_NAME = re.compile(r"(w13_|w2_)?(q?weight|weight_packed|weight_scale|weight_scale_inv)")
# NaN in every float type. As codes, it is a block of 32 that no real weight begins with.
_MARK = list(bytes.fromhex("ffffffff5ac31e87d2694bb4f00f96a5"))


class Watched(NamedTuple):
    name: str
    is_experts: bool
    has_halves: bool  # in each expert's first stack, up's rows begin in the middle
    stores_scales: bool  # else the method makes them itself


def watch(method: Any, watched: Watched) -> None:
    """Make a method check its layer once. It keeps its class, which model code looks at."""
    create, process = method.create_weights, method.process_weights_after_loading
    is_checked = False

    def create_and_mark(layer: Any, *args: Any, **kwargs: Any) -> None:
        create(layer, *args, **kwargs)
        for _, starts, _ in _parts(layer, watched):
            starts.copy_(_mark_for(starts))

    def check_and_process(layer: Any) -> None:
        nonlocal is_checked  # this wrapper stays, since a model may have put its own around it
        if not is_checked:
            _check(layer, watched)
            is_checked = True
        process(layer)

    method.create_weights, method.process_weights_after_loading = create_and_mark, check_and_process


def not_loaded(name: str, what: str) -> MXFP4Error:
    return MXFP4Error(
        f"{name}: {what}; the checkpoint lacks a tensor, the model's loader does not know its "
        "name, or the load format bypasses the layer's loader"
    )


def _check(layer: Any, watched: Watched) -> None:
    missing: dict[str, int] = {}
    for tensor_name, starts, size in _parts(layer, watched):
        count = int((starts == _mark_for(starts)).all(dim=-1).sum()) * size
        total = missing.get(tensor_name, 0)
        missing[tensor_name] = max(total, count) if starts.ndim > 1 else total + count
    for tensor_name, count in missing.items():
        if count:
            tensor = getattr(layer, tensor_name)
            what = "scales" if "scale" in tensor_name else "weights"
            unit = "experts" if watched.is_experts else "rows"
            raise not_loaded(
                watched.name,
                f"no {what} were loaded for {count} of its {len(tensor)} {unit} ({tensor_name})",
            )


def _parts(layer: Any, watched: Watched) -> Iterator[tuple[str, torch.Tensor, int]]:
    """Yield the bytes at which a checkpoint's tensors begin, which are never padding, and how many
    rows or experts each start stands for."""
    tensors = {name: param.data for name, param in layer.named_parameters(recurse=False)}
    for name, param in tensors.items():
        weight = tensors.get(name.removesuffix("_scale"))
        if weight is not None and param.shape == weight.shape[:-1]:  # Quark's FP8 scales, by row
            param = param[..., None]
        if not _WEIGHT_NAME.fullmatch(name) or param.ndim != 2 + watched.is_experts:
            continue
        if "scale" in name and not watched.stores_scales:
            continue
        if param.is_meta or not param.numel() or param.stride(-1) != 1:
            continue
        width = param.element_size() if "scale" in name else len(_MARK)
        rows = param.view(torch.uint8)[..., :width]
        if watched.is_experts:
            yield name, rows[:, 0], 1
            if watched.has_halves and name.startswith("w13_"):
                yield name, rows[:, rows.shape[1] // 2], 1
            continue
        sizes = getattr(layer, "output_partition_sizes", [])
        if sum(sizes) != len(rows):  # transposed, or scaled by blocks of rows
            sizes = [len(rows)]
        for stop, size in zip(accumulate(sizes), sizes, strict=True):
            if size:
                yield name, rows[stop - size], size


def _mark_for(starts: torch.Tensor) -> torch.Tensor:
    return starts.new_tensor(_MARK[: starts.shape[-1]])
