"""The shapes that a checkpoint's layers take once an engine has fused and sharded them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint, StoredLayer
from mxfp4_linear.checkpoints.stored_experts import StoredExperts, expert_blocks
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.operation import DEFAULT_SCHEME, Operation, scheme_named
from mxfp4_linear.recipe.architectures import (
    EXPERT_NAME,
    Cut,
    experts_form,
    fused_name,
    role_of,
    stated_size,
)
from mxfp4_linear.recipe.expert_activation import experts_activation
from mxfp4_linear.recipe.selection import is_head

_LARGEST_TENSOR_PARALLEL_SIZE = 64
_VOCABULARY_MULTIPLE = 64  # engines pad the head to this before they cut it


class LayerShape(NamedTuple):
    scheme: str
    n: int
    k: int
    has_bias: bool
    rotate: bool
    static_scale: bool = False
    is_gate_up: bool = False  # merged, so that engines can run it with its activation
    follows_norm: bool = False  # engines can run it with the norm and the residual before it


class ExpertsShape(NamedTuple):
    operation: Operation
    experts: int
    top_k: int | None
    hidden: int
    inner: int
    has_bias: bool


def served_shapes(stored: QuantizedCheckpoint, fused: bool, ranks: int) -> list[LayerShape]:
    """List the distinct shapes of dense layers on one rank. Unfused, experts count as such."""
    key_heads = stated_size(stored.checkpoint.text_config, "key heads")
    shapes: dict[str, LayerShape] = {}
    for name in stored.mxfp4_names:
        layer = None if fused and EXPERT_NAME.fullmatch(name) else stored.layer(name)
        if not isinstance(layer, StoredLayer) or layer.scheme is None:
            continue
        if (shard := _shard(name, layer.shape, ranks, key_heads)) is None:
            raise MXFP4Error(
                f"{name} (N = {layer.shape[0]}, K = {layer.shape[1]}) cannot be cut into {ranks} "
                "equal parts of whole blocks; use a smaller tensor-parallel size"
            )
        group = fused_name(name) if fused else name
        n = shard[0] + (shapes[group].n if group in shapes else 0)
        shapes[group] = LayerShape(
            *(layer.scheme, n, shard[1], layer.bias is not None, layer.rotate),
            static_scale=layer.input_scale is not None,
            is_gate_up=fused and group.endswith(".gate_up_proj"),
            follows_norm=fused and group.endswith((".qkv_proj", ".gate_up_proj")),
        )
    return list(dict.fromkeys(shapes.values()))


def served_experts(
    stored: QuantizedCheckpoint, ranks: int, expert_parallel: bool = False
) -> list[ExpertsShape]:
    """List the distinct blocks of experts on the first rank. Engines pad I to whole blocks."""
    config, shapes = stored.checkpoint.text_config, []
    for name, layers in expert_blocks(stored).items():
        experts = StoredExperts.of(stored, name, layers)
        (count, hidden, inner), first = experts.shape, experts.up[0]
        if expert_parallel:
            count = math.ceil(count / ranks)
        else:
            inner = math.ceil(inner / BLOCK_SIZE / ranks) * BLOCK_SIZE
        operation = Operation(
            scheme_named(first.scheme or DEFAULT_SCHEME),
            first.rotate,
            static_scale=first.input_scale is not None,
            activation=experts_activation(config, name, gated=bool(experts.gate)),
            weighs_input=experts_form(config).weighs_input,
        )
        top_k = stated_size(config, "chosen experts")
        shapes.append(ExpertsShape(operation, count, top_k, hidden, inner, first.bias is not None))
    return list(dict.fromkeys(shapes))


def tensor_parallel_sizes(
    shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]
) -> list[int]:
    """Return the sizes that divide the heads and cut no MXFP4 layer inside a block."""
    heads = stated_size(config, "heads")
    key_heads = stated_size(config, "key heads") or heads
    pads = experts_form(config).padded
    examples = {
        (role_of(name), is_head(name), shape): name
        for name, shape in shapes.items()
        if not (pads and EXPERT_NAME.fullmatch(name))
    }

    def fits(size: int) -> bool:
        if heads and key_heads and (heads % size or (key_heads % size and size % key_heads)):
            return False
        return all(_shard(name, shapes[name], size, key_heads) for name in examples.values())

    return list(filter(fits, range(1, _LARGEST_TENSOR_PARALLEL_SIZE + 1))) if shapes else []


def _shard(
    name: str, shape: tuple[int, ...], ranks: int, key_heads: int | None
) -> tuple[int, int] | None:
    """Return a rank's N and K, or None if the layer cannot be cut so."""
    (n, k), cut = shape, role_of(name).cut
    if cut == Cut.NOTHING:
        return n, k
    if cut == Cut.INPUTS:
        return None if k % (ranks * BLOCK_SIZE) else (n, k // ranks)
    if is_head(name):
        n = math.ceil(n / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
    parts = min(ranks, key_heads or ranks) if cut == Cut.KEY_HEADS else ranks
    return None if n % parts else (n // parts, k)
