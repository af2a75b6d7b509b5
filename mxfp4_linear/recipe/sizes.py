"""Whether a language model's config states the sizes that its layers have.

Models bend every rule in some of their layers, so a size is contradicted only if none bears it out.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mxfp4_linear.recipe.architectures import (
    EXPERT_NAME,
    is_draft,
    size_keys,
    stated_size,
)
from mxfp4_linear.recipe.names import summarize
from mxfp4_linear.recipe.selection import is_tower

_N, _K = 0, 1
_BLOCK = re.compile(r"((?:[^.]+\.)*?(?:layers?|h|blocks))\.(\d+)\.")
_LOOP_KEY = re.compile(r"loop|cycle|recurren")
_SHARED_KV_KEY = re.compile(r"kv_shar|k_eq_v|share\w*_kv|cla_|kv_reuse|cross_layer")
_PROJECTIONS = {
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("gate_up_proj", "w1", "w2", "w3", "fc1", "fc2", "c_attn", "c_fc", "c_proj"),
}
_PAIRS = (("gate_up_proj", "down_proj"), ("w3", "w2"), ("c_fc", "c_proj"))
_INNER_KEY = re.compile(r"intermediate|ffn|d_ff")


def contradictions(
    shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]
) -> Iterator[str]:
    """`shapes` has `[N, K]` for each layer."""
    if "model_type" not in config or config.get("is_encoder_decoder"):
        return
    shapes = {n: shape for n, shape in shapes.items() if not (is_tower(n) or is_draft(n, config))}
    yield from _count_contradictions(shapes, config)
    yield from _lost_layers(shapes, config)
    for keys, allowed, ending, axis in _claims(config):
        found = {name: shape[axis] for name, shape in shapes.items() if re.search(ending, name)}
        if found and allowed.isdisjoint(found.values()):
            stated = " and ".join(f"{key} = {config[key]}" for key in keys if key in config)
            yield (
                f"it says {stated}, but {summarize(found, limit=1)} has "
                f"{'NK'[axis]} = {next(iter(found.values()))}"
            )


def _count_contradictions(
    shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]
) -> Iterator[str]:
    for size, pattern in (("blocks", _BLOCK), ("experts", EXPERT_NAME)):
        stacks: dict[str, set[str]] = {}
        for numbered in filter(None, map(pattern.match, shapes)):
            stacks.setdefault(numbered[1], set()).add(numbered[2])
        counts = {len(indices) for indices in stacks.values()}
        stated = {key: config[key] for key in size_keys(size) if type(config.get(key)) is int}
        if size == "blocks" and any(map(_LOOP_KEY.search, config)):
            continue  # such a model counts a block once for each pass through it
        if counts and stated and counts.isdisjoint(stated.values()):
            key, count = next(iter(stated.items()))
            yield f"it says {key} = {count}, but there are weights for {max(counts)} {size}"


def _lost_layers(shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]) -> Iterator[str]:
    """Find a module that lacks a usual projection, which its twin in another block has."""
    leaves: dict[str, set[str]] = {}
    for name in filter(_BLOCK.match, shapes):
        parent, _, leaf = name.rpartition(".")
        leaves.setdefault(parent, set()).add(leaf)
    forms: dict[str, set[frozenset[str]]] = {}
    for parent, own in leaves.items():
        forms.setdefault(re.sub(r"\d+", "", parent), set()).add(frozenset(own))
    optional = {"k_proj", "v_proj"} if any(map(_SHARED_KV_KEY.search, config)) else set()
    for parent, own in leaves.items():
        twins = forms[re.sub(r"\d+", "", parent)]
        lost = {leaf for twin in twins if own < twin for leaf in twin - own} & _PROJECTIONS
        lost |= {last for first, last in _PAIRS if first in own and last not in own}
        lost |= {"down_proj"} - own if {"gate_proj", "up_proj"} <= own else set()
        if "up_proj" not in own:  # attention has such a gate in only some blocks
            lost.discard("gate_proj")
        for leaf in sorted(lost - optional):
            yield f"its model has a layer {parent}.{leaf}, but there are no weights for it"
    is_untied = config.get("tie_word_embeddings") is False
    vocabulary = stated_size(config, "vocabulary")
    if vocabulary and "ForCausalLM" in str(config.get("architectures")):
        tables = sum(
            shape[0] >= vocabulary for name, shape in shapes.items() if not _BLOCK.match(name)
        )
        if tables < 1 + is_untied:
            yield "its model has an embedding and an output head, but weights for one are missing"


def _claims(config: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], set[int], str, int]]:
    """Yield the keys, the sizes that they allow, how the layers' names end, and their axis."""
    if (width := stated_size(config, "width")) is not None:
        outputs = r"\.(o_proj|out_proj|dense|dense_4h_to_h|fc2|w2|(mlp|\d+)\.down_proj)$"
        yield size_keys("width"), {width}, outputs, _N
    if (vocabulary := stated_size(config, "vocabulary")) is not None:
        yield size_keys("vocabulary"), {vocabulary}, r"(^|\.)(lm_head|embed_tokens|wte)$", _N
    inner = tuple(k for k, v in config.items() if _INNER_KEY.search(k) and type(v) is int)
    dense = tuple(key for key in inner if not key.startswith(("moe", "expert", "shared")))
    if type(config.get("intermediate_size")) is int:
        yield dense, {config[key] for key in dense}, r"\.mlp\.down_proj$", _K
    if inner:
        widths = {v for k, v in config.items() if re.search("expert|moe", k) and type(v) is int}
        yield inner, widths | {config[key] for key in inner}, r"\.experts\.\d+\.(down_proj|w2)$", _K
    heads = stated_size(config, "heads")
    head_width = stated_size(config, "head width")
    # Only at the top is a config whole. A nested one leaves out what is its model's default.
    if head_width is None and width and heads and "architectures" in config:
        head_width = width // heads
    if (
        heads
        and head_width
        and not any(re.search("head_dim|kv_channels", k) and k != "head_dim" for k in config)
    ):
        keys = (*size_keys("heads"), "head_dim")
        yield keys, {heads * head_width}, r"\.self_attn\.o_proj$", _K
        if key_heads := stated_size(config, "key heads"):
            keys = (*size_keys("key heads"), "head_dim")
            yield keys, {key_heads * head_width}, r"\.self_attn\.k_proj$", _N
