"""Merges a LoRA or DoRA adapter into a source's weights as they are read."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mxfp4_linear.checkpoints.files.checkpoint import ADAPTER_FILES, Checkpoint
from mxfp4_linear.checkpoints.files.hub import Location, as_hub_model, local_path
from mxfp4_linear.checkpoints.files.tensor_files import (
    FileVersion,
    StoredTensor,
    read_header,
    read_json,
)
from mxfp4_linear.checkpoints.members import halves
from mxfp4_linear.checkpoints.smoothing_record import is_smoothed
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.recipe.architectures import EXPERT_NAME, experts_form, fused_name
from mxfp4_linear.recipe.names import NamePatterns, bare_name, by_bare_name
from mxfp4_linear.recipe.selection import is_lookup_table

_REMEDY = "merge it with PEFT's merge_and_unload(), and give the result as the source"
_FACTOR = re.compile(r"(?P<path>.*)\.lora_(?P<factor>A|B|magnitude_vector)(\.weight)?")
# Variants that compute something else, and initializations that also change the base weights.
_UNMERGEABLE = re.compile(r"use_(?!dora$|rslora$)\w+|alora_\w+|arrow_config|layer_replication")
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class _Update:
    """`W + scale * B A`. DoRA then gives each row a length of its own."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    lengths: torch.Tensor | None = None
    dtype: torch.dtype = torch.float32

    def __call__(self, weight: torch.Tensor, rows: slice) -> torch.Tensor:
        merged = torch.addmm(weight, self.b[rows].to(weight), self.a.to(weight), alpha=self.scale)
        if self.lengths is not None:
            merged *= self.lengths[rows, None].to(weight) / merged.norm(dim=1, keepdim=True)
        return merged.to(self.dtype).float()  # as a merged model would hold it


def merged_source(checkpoint: Checkpoint, adapter: Location | None = None) -> tuple[Source, bool]:
    """Return the source with that adapter, or the one beside it, and whether there is one."""
    hub_model = None if adapter is None else as_hub_model(adapter, None)
    folder = checkpoint.folder if adapter is None else local_path(adapter)
    if checkpoint.has_adapter:
        if folder.resolve() != checkpoint.folder.resolve():
            raise MXFP4Error(f"{checkpoint.folder} has an adapter of its own; give only one")
        hub_model = checkpoint.hub_model
    elif adapter is None:
        return Source(checkpoint), False
    if hub_model:
        folder = hub_model.fetch(ADAPTER_FILES[:2], ADAPTER_FILES[0])
    if is_smoothed(checkpoint.config):
        raise MXFP4Error(f"{checkpoint.folder} is smoothed; merge the adapter into its source")
    config, tensors = _read_adapter(folder)
    factors: dict[str, dict[str, StoredTensor]] = {}
    for key in filter(_FACTOR.fullmatch, list(tensors)):
        path, _, factor = key.removesuffix(".weight").rpartition(".lora_")
        factors.setdefault(path, {})[factor] = tensors.pop(key)
    with naming(f"the adapter in {folder}"):
        checkpoint = _with_replaced(checkpoint, tensors)
    source = Source(checkpoint)
    with naming(f"the adapter in {folder}"):
        _merge(source, dict(_updates(source, factors, config)))
    source.files |= {FileVersion.of(folder / name) for name in ADAPTER_FILES[:2]}
    return source, True


def _read_adapter(folder: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    config_file, weights, pickle = (folder / name for name in ADAPTER_FILES)
    config = read_json(config_file)
    if pickle.exists() and not weights.exists():
        raise MXFP4Error(f"{pickle}: pickles are never loaded; save the adapter as safetensors")
    unusual = [key for key, value in config.items() if value and _UNMERGEABLE.fullmatch(key)]
    unusual += ["peft_type"] * (config.get("peft_type") != "LORA")
    unusual += ["init_lora_weights"] * (
        config.get("init_lora_weights") not in _PLAIN_INITIALIZATIONS
    )
    for key in unusual:
        raise MXFP4Error(
            f"{config_file}: {key} is {config.get(key)!r}, which cannot be merged here; {_REMEDY}"
        )
    tensors = read_header(weights)[0]
    if not tensors:
        raise MXFP4Error(f"{weights}: the adapter has no tensors; save it again")
    return config, tensors


def _with_replaced(checkpoint: Checkpoint, tensors: dict[str, StoredTensor]) -> Checkpoint:
    """An adapter holds some tensors whole, such as those of `modules_to_save`."""
    names, replaced = by_bare_name(checkpoint.tensors), {}
    has_head = any(bare.startswith("lm_head.") for bare in names)
    for key, tensor in tensors.items():
        name = names.get(bare_name(key))
        if name is None or checkpoint.tensors[name].shape != tensor.shape:
            raise MXFP4Error(
                f"the source has no place for {key} of shape {list(tensor.shape)}; {_REMEDY}"
            )
        if is_lookup_table(name.removesuffix(".weight")) and not has_head:
            raise MXFP4Error(f"it replaces {name}, to which the output head may be tied; {_REMEDY}")
        replaced[name] = replace(tensor, name=name)
    return replace(checkpoint, tensors=checkpoint.tensors | replaced)


def _updates(
    source: Source, factors: dict[str, dict[str, StoredTensor]], config: dict[str, Any]
) -> Iterator[tuple[str, _Update]]:
    names = by_bare_name(source.layers)
    for path, stored in factors.items():
        wanted = {"A", "B", *["magnitude_vector"] * bool(config.get("use_dora"))}
        if stored.keys() != wanted or any(len(stored[factor].shape) != 2 for factor in "AB"):
            raise MXFP4Error(f"{path} lacks a factor, or is no linear layer; {_REMEDY}")
        a, b = stored["A"].read(), stored["B"].read()
        lengths = stored["magnitude_vector"].read() if len(wanted) > 2 else None
        if (bare := bare_name(path)) in names:
            yield names[bare], _Update(a, b, _scale(config, path, len(a)), lengths)
        elif f"{bare}.0.down_proj" in names and lengths is None:
            yield from _split_among_experts(source, names, path, a, b, config)
        else:
            raise MXFP4Error(f"the source has no layer {path}; if it is the base model, {_REMEDY}")


def _split_among_experts(
    source: Source, names: dict[str, str], path: str, a: Any, b: Any, config: dict[str, Any]
) -> Iterator[tuple[str, _Update]]:
    """PEFT gives a stack of experts one pair of factors, `[E * r, K]` and `[N, r * E]`."""
    block, form = bare_name(path), experts_form(source.checkpoint.text_config)
    count = next(
        index for index in range(len(names) + 1) if f"{block}.{index}.down_proj" not in names
    )
    hidden, inner = source.layers[names[f"{block}.0.down_proj"]].shape
    if len(a) % count or len(a) != b.shape[1]:
        raise MXFP4Error(f"{path} is not for {count} experts; is the source its base model?")
    a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
    if form.weighs_input:  # in Llama 4, PEFT takes a stack's inputs for its outputs
        a, b = b.mT, a.mT
    stack, parts = "gate_up_proj", halves(b.shape[1], form.interleaved)
    if f"{block}.0.gate_proj" not in names:
        stack, parts = "up_proj", {"up_proj": range(b.shape[1])}
    # Without a gate both stacks may have one shape, and then the second wraps the first.
    if (b.shape[1], a.shape[2]) == (hidden, inner) and not (
        hidden == inner and path.endswith("base_layer")
    ):
        stack, parts = "down_proj", {"down_proj": range(hidden)}
    scale = _scale(config, f"{path.removesuffix('.base_layer')}.{stack}", a.shape[1])
    for index in range(count):
        for projection, rows in parts.items():
            update = _Update(a[index], b[index, rows.start : rows.stop : rows.step], scale)
            yield names[f"{block}.{index}.{projection}"], update


def _scale(config: dict[str, Any], path: str, rank: int) -> float:
    alphas = config.get("alpha_pattern") or {}
    patterns = NamePatterns(rf"re:(.*\.)?({key})$" for key in alphas)
    index = patterns.first_match(path.removeprefix("base_model.model."))
    alpha = config.get("lora_alpha") if index is None else list(alphas.values())[index]
    if not isinstance(alpha, int | float) or not rank:
        raise MXFP4Error(f"{path} has the alpha {alpha!r} and the rank {rank}; save it again")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _merge(source: Source, updates: dict[str, _Update]) -> None:
    blocks = {fused_name(name) for name in updates if EXPERT_NAME.fullmatch(name)}
    for name, layer in list(source.layers.items()):
        if update := updates.get(name):
            shape = len(update.b), update.a.shape[1]
            if shape != layer.shape or len(update.a) != update.b.shape[1]:
                raise MXFP4Error(
                    f"it is {list(shape)} for {name}, which is {list(layer.shape)}; "
                    "is the source its base model?"
                )
            source.layers[name] = layer.changed(replace(update, dtype=layer.float_dtype))
            source.packed.pop(name, None)
        elif fused_name(name) in blocks:  # a block's experts are rewritten together
            source.layers[name] = layer.changed(lambda rows, _: rows)
            source.packed.pop(name, None)
