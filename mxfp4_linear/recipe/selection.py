"""Which layers of a language model are quantized, judged by name and width alone."""

import re
from collections.abc import Collection, Iterable, Mapping

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.recipe.architectures import fused_name
from mxfp4_linear.recipe.names import group_by_value, summarize

IGNORED = "ignored on request"
EMBEDDING = "embedding"
HEAD = "lm_head"
TOWER = "vision or audio tower"
READ_DIRECTLY = "the model reads its weight directly"
FLOAT_IN_ENGINES = "vLLM or SGLang builds it only in float"
KEPT_IN_FLOAT32 = "the model keeps it in float32"
OUTPUT_HEAD, ROUTER, OUTSIDE = "output head", "MoE router", "outside the repeated blocks"
ALREADY_QUANTIZED, ADAPTER = "already quantized", "part of an adapter"
# Layers left alone for these reasons can be quantized, by a pattern that names only them.
OPTIONAL = (OUTPUT_HEAD, TOWER, ROUTER, OUTSIDE, FLOAT_IN_ENGINES)

Reasons = dict[str, str]  # by layer

_TABLE_PART = re.compile(r"\w*emb(?:ed\w*)?|wte|wpe|\w*relative_attention_bias")
TOWER_PART = (
    r"\w*(?:vision|visual|audio|image|speech|projector|resampler)\w*"
    r"|vit|vpm|apm|mlp1|merger|connector|qformer|vqmodel|sam_model"
)
# The first expression to match a whole dotted part of the name gives the reason.
_REASON_OF_PART = {
    re.compile(expression): reason
    for expression, reason in {
        TOWER_PART: TOWER,
        r"\w*lm_head|embed_out|shared_head": OUTPUT_HEAD,
        _TABLE_PART.pattern: EMBEDDING,
        r"gate|\w*router\w*|shared_expert_gate|wg": ROUTER,
        r"mtp|eh_proj": "draft head for speculative decoding",
        r"[qk]_(?:layer)?norm|norm\d*": "normalization",
        r"shared_transf\w*": "tied between blocks",
    }.items()
}
# Certainly lookup tables. Other layers that are named like embeddings may be linear ones.
_LOOKUP_TABLES = ("embed_tokens", "embed_in", "word_embeddings", "wte", "wpe")
# A test holds this to Transformers' code.
_WEIGHT_IS_READ = re.compile(
    r"""(^|\.)(
        dt_proj | router\.classifier | altup\.\w+ | wo_a | o_a_proj
        | blocks\.\d+\.(attention\.output|feed_forward\.value)
    )$""",
    re.VERBOSE,
)
_WEIGHT_IS_READ_IN_MODEL = {
    "wavlm": r"\.attention\.(q|k|v|out)_proj",
    "mask2former": r"\.cross_attn\.out_proj",
    "oneformer": r"(\.multihead_attn|query_transformer\..*\.self_attn)\.out_proj",
}
# What Transformers lists in `_keep_in_fp32_modules`, since it would overflow in 16 bits.
_KEPT_IN_FLOAT32 = re.compile(r"DenseReluDense\.wo$|_message_gate\.")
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
_REASON_OF_ENDING = {
    _WEIGHT_IS_READ: READ_DIRECTLY,
    _KEPT_IN_FLOAT32: KEPT_IN_FLOAT32,
    _FLOAT_IN_ENGINES: FLOAT_IN_ENGINES,
}
# Those whose names other models give to ordinary layers, by `model_type`.
_FLOAT_IN_ENGINES_OF_MODEL = {
    "bailing_hybrid": r"(attention|self_attn)\.[bg]_proj",
    "inkling2_text": r"(self_)?attn\..*",
    "jet_nemotron": r"self_attn\.o_proj",
    "spark2_5": r"self_attn\.g_proj",
    "step3p5": r"self_attn\.g_proj",
    "step5": r"self_attn\.g_proj",
    "zaya": r"experts\..*",
}


def default_reasons(names: Collection[str], model_type: object, is_whole: bool = True) -> Reasons:
    """Say which layers of a Transformers model, or of a part of one, stay in float, and why."""
    reasons = {name: why for name in names if (why := _reason_by_name(name, is_whole))}
    if len(reasons) == len(names):  # a tower that stands alone is the model
        reasons = {n: why for n in names if (why := _reason_by_name(n, is_whole, has_towers=False))}
    in_engines = dict.fromkeys(float_in_engines(names, model_type), FLOAT_IN_ENGINES)
    return in_engines | reasons | dict.fromkeys(read_directly(names, model_type), READ_DIRECTLY)


def default_skip_reason(name: str, k: int) -> str | None:
    """The same for one layer of a language model, which has this width."""
    return _reason_by_name(name, is_whole=True) or width_skip_reason(k)


def _reason_by_name(name: str, is_whole: bool, has_towers: bool = True) -> str | None:
    parts = name.split(".")
    for expression, reason in _REASON_OF_PART.items():
        if any(map(expression.fullmatch, parts)) and (has_towers or reason != TOWER):
            is_table = reason == TOWER and _TABLE_PART.fullmatch(parts[-1])
            return EMBEDDING if is_table else reason
    for expression, reason in _REASON_OF_ENDING.items():
        if expression.search(name):
            return reason
    return OUTSIDE if is_whole and not any(part.isdecimal() for part in parts) else None


def read_directly(names: Iterable[str], model_type: object) -> list[str]:
    """Return the layers whose `.weight` Transformers' models compute with."""
    ending = _WEIGHT_IS_READ_IN_MODEL.get(str(model_type))
    return [
        n for n in names if _WEIGHT_IS_READ.search(n) or (ending and re.search(rf"{ending}$", n))
    ]


def width_skip_reason(k: int) -> str | None:
    return None if k and k % BLOCK_SIZE == 0 else f"K = {k} is not a multiple of {BLOCK_SIZE}"


def float_in_engines(names: Collection[str], model_type: object) -> list[str]:
    """Return the layers that an engine has no place for if they are quantized."""
    ending = _FLOAT_IN_ENGINES_OF_MODEL.get(str(model_type))
    return [
        name
        for name in names
        if _FLOAT_IN_ENGINES.search(name)
        or (ending and re.search(rf"\.{ending}$", name))
        or (model_type == "bailing_hybrid" and _is_joined_with_beta(name, names))
    ]


def _is_joined_with_beta(name: str, names: Collection[str]) -> bool:
    """In Ling's linear attention, vLLM joins `b_proj` with q, k and v, and SGLang those with f."""
    joined = re.fullmatch(r"(.*?)\.(?:forget_gate\.)?[qkvf]_proj", name)
    return joined is not None and f"{joined[1]}.b_proj" in names


def skip_whole_groups(names: Iterable[str], skipped: Mapping[str, str]) -> dict[str, str]:
    """Add to `skipped` the layers that engines fuse with those in it."""
    causes = {fused_name(name): why for name, why in skipped.items() if why != ALREADY_QUANTIZED}
    return {
        name: f"engines fuse it with a layer left alone ({cause})"
        for name in names
        if (cause := causes.get(fused_name(name)))
    } | dict(skipped)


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
