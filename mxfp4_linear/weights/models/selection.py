"""Which layers of a language model are quantized, judged by name and width alone."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.operation import checked_scheme
from mxfp4_linear.weights.models.architectures import fused_name
from mxfp4_linear.weights.models.names import NamePatterns, group_by_value, summarize

IGNORED = "ignored on request"
EMBEDDING = "embedding"
HEAD = "lm_head"
TOWER = "vision or audio tower"
READ_DIRECTLY = "the model reads its weight directly"
FLOAT_IN_ENGINES = "vLLM or SGLang builds it only in float"

_TOWER_PART = (
    r"\w*(?:vision|visual|audio|image|speech|projector|resampler)\w*"
    r"|vit|vpm|apm|mlp1|connector|qformer|vqmodel|sam_model"
)
# The first expression to match a whole dotted part of the name gives the reason.
_REASON_OF_PART = {
    re.compile(expression): reason
    for expression, reason in {
        _TOWER_PART: TOWER,
        r"\w*lm_head|embed_out|shared_head": "output head",
        r"\w*emb(?:ed\w*)?|wte|wpe|\w*relative_attention_bias": EMBEDDING,
        r"gate|\w*router\w*|shared_expert_gate|wg": "MoE router",
        r"mtp|eh_proj": "draft head for speculative decoding",
        r"[qk]_(?:layer)?norm|norm\d*": "normalization",
        r"shared_transf\w*": "tied between blocks",
        r"altup|wo_a": READ_DIRECTLY,
    }.items()
}
# Certainly lookup tables. Other layers that are named like embeddings may be linear ones.
_LOOKUP_TABLES = ("embed_tokens", "embed_in", "word_embeddings", "wte", "wpe")
# Mamba's time step, LongCat's router, and the two layers that RWKV rescales in place.
WEIGHT_IS_READ = re.compile(
    r"(^|\.)(dt_proj|router\.classifier|blocks\.\d+\.(attention\.output|feed_forward\.value))$"
)
# Layers that an engine builds with no quantization config, by how their names end.
_FLOAT_IN_ENGINES = re.compile(
    r"""(^|\.)(
        # The indexers and compressors of sparse attention.
        indexer\.(\w+\.)?(wk|weights_proj|wk_weights_proj|linear_gate|w[kv]+_index|key_\w*projection)
        | sparse_indexer_\w+
        | compressor\.(indexer\.)?(wkv|wgate|kv_proj|gate_proj)
        # What mixes residual streams.
        | (\w+_)?res_proj | hc_fn | input_mix_weight_\w+ | block_inject_weight
        # The projections around latent experts.
        | routed_expert_(up|down)_proj | routed_latent_(up|down) | (pre|post)_expert_proj
        # A gated norm, and an n-gram memory.
        | gate_(up|down)_lowrank | engram\w*\.value_proj
    )$""",
    re.VERBOSE,
)
# Those whose names other models give to ordinary layers, by `model_type`.
_FLOAT_IN_ENGINES_OF_MODEL = {
    "bailing_hybrid": r"attention\.[bg]_proj",
    "inkling2_text": r"(self_)?attn\..*",
    "jet_nemotron": r"self_attn\.o_proj",
    "spark2_5": r"self_attn\.g_proj",
    "step3p5": r"self_attn\.g_proj",
    "step5": r"self_attn\.g_proj",
}


def default_skip_reason(name: str, k: int) -> str | None:
    """Say why `convert` leaves the layer of this checkpoint name and width alone, if it does."""
    parts = name.split(".")
    for expression, reason in _REASON_OF_PART.items():
        if any(map(expression.fullmatch, parts)):
            return reason
    if WEIGHT_IS_READ.search(name):
        return READ_DIRECTLY
    if _FLOAT_IN_ENGINES.search(name):
        return FLOAT_IN_ENGINES
    if not any(part.isdecimal() for part in parts):
        return "outside the repeated blocks"
    return width_skip_reason(k)


def width_skip_reason(k: int) -> str | None:
    return None if k and k % BLOCK_SIZE == 0 else f"K = {k} is not a multiple of {BLOCK_SIZE}"


def float_in_engines(names: Collection[str], model_type: object) -> list[str]:
    """Return the layers that an engine has no place for if they are quantized."""
    ending = _FLOAT_IN_ENGINES_OF_MODEL.get(str(model_type))
    return [
        name
        for name in names
        if _FLOAT_IN_ENGINES.search(name)
        or (ending and re.search(rf"\.{ending}$", name) and not _is_fused_gate(name, names))
    ]


def _is_fused_gate(name: str, names: Collection[str]) -> bool:
    """Ling's linear attention joins its `g_proj` with `f_proj`, q, k and v, which are quantized."""
    return name.endswith(".g_proj") and name.removesuffix("g_proj") + "f_proj" in names


def choose_skipped(
    widths: Mapping[str, int], ignore: Iterable[str], model_type: object = None
) -> dict[str, str]:
    """Return the layers to leave alone, with reasons. No fused group gets two precisions."""
    ignored = ignored_layers(widths, ignore)
    defaults = {name: why for name, k in widths.items() if (why := default_skip_reason(name, k))}
    in_float = dict.fromkeys(float_in_engines(widths, model_type), FLOAT_IN_ENGINES)
    skipped = skip_whole_groups(widths, in_float | defaults)
    for fused, members in fused_groups(widths).items():
        if members[0] not in skipped and (asked := ignored.intersection(members)):
            if len(asked) < len(members):
                raise MXFP4Error(
                    f"cannot ignore {summarize(sorted(asked))} alone: engines fuse "
                    f"{summarize(members)} into one layer of one precision; "
                    f"ignore all of them, as {fused!r} does, or none"
                )
            skipped.update(dict.fromkeys(members, IGNORED))
    return {name: skipped[name] for name in widths if name in skipped}


def skip_whole_groups(names: Iterable[str], skipped: Mapping[str, str]) -> dict[str, str]:
    """Add to `skipped` the layers that engines fuse with those in it."""
    causes = {fused_name(name): reason for name, reason in skipped.items()}
    return {
        name: skipped.get(name, f"engines fuse it with a layer left alone ({cause})")
        for name in names
        if (cause := causes.get(fused_name(name)))
    }


def ignored_layers(names: Iterable[str], ignore: Iterable[str]) -> set[str]:
    """Return the names that a person's patterns match. A pattern that matches none is an error."""
    names, patterns = list(names), NamePatterns(ignore, loose=True)
    # Recipes ignore `lm_head` by habit, though a tied one has no tensor and many models have none.
    if unmatched := patterns.unmatched([*names, HEAD]):
        raise MXFP4Error(
            f"the ignore pattern {unmatched[0]!r} matches no layer; give a name, a glob or a "
            f"'re:' expression for some of {summarize(names, limit=12)}"
        )
    return set(filter(patterns.matches, names))


def choose_schemes(
    quantized: Iterable[str], heads: Iterable[str], scheme_for: Sequence[tuple[str, str]]
) -> dict[str, str]:
    """Return the layers that these (pattern, scheme) pairs give a scheme. The last match decides.

    A pattern takes in one of `heads` only if it matches nothing else, so that `*` does not.
    """
    quantized, heads = list(quantized), list(heads)
    schemes: dict[str, str] = {}
    for pattern, scheme in scheme_for:
        patterns = NamePatterns([pattern], loose=True)
        matched = [*filter(patterns.matches, quantized)] or [*filter(patterns.matches, heads)]
        if not matched:
            raise MXFP4Error(
                f"the pattern {pattern!r} matches no layer that can be quantized; give a name, a "
                f"glob or a 're:' expression for some of {summarize([*quantized, *heads], 12)}"
            )
        schemes |= dict.fromkeys(matched, checked_scheme(scheme))
    return schemes


def check_groups_agree(schemes: Mapping[str, str]) -> None:
    for fused, members in fused_groups(schemes).items():
        if len(found := {schemes[name] for name in members}) > 1:
            raise MXFP4Error(
                f"engines fuse {summarize(members)} into one layer, which cannot be both "
                f"{' and '.join(sorted(found))}; give all of them one scheme, as the pattern "
                f"{fused!r} does"
            )


def is_head(name: str) -> bool:
    return name.rpartition(".")[2] in (HEAD, "embed_out")


def is_tower(name: str) -> bool:
    return default_skip_reason(name, BLOCK_SIZE) == TOWER


def is_lookup_table(name: str) -> bool:
    return name.rpartition(".")[2] in _LOOKUP_TABLES


def fused_groups(names: Iterable[str]) -> dict[str, list[str]]:
    return group_by_value({name: fused_name(name) for name in names})


def exclusion_patterns(skipped: Mapping[str, str], has_float_head: bool = True) -> list[str]:
    """Spell skipped layers for a config. Engines read names and `re:`, but no globs."""
    names = [name for name in skipped if not is_lookup_table(name)]
    # Loaders move towers under prefixes of their own, where the literal names would miss.
    towers = {
        next(part for part in name.split(".") if re.fullmatch(_TOWER_PART, part))
        for name, reason in skipped.items()
        if reason == TOWER
    }
    experts = {fused_name(name) for name in names if fused_name(name).endswith(".experts")}
    return [
        # A tied head has no tensor, but loaders still build the layer and must leave it alone.
        *dict.fromkeys([*names, *sorted(experts), *[HEAD] * has_float_head]),
        *(rf"re:(.*\.)?{tower}\..*" for tower in sorted(towers)),
    ]
