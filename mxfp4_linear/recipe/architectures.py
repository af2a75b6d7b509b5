"""What we know of architectures: how engines fuse and cut each layer, and how experts are held."""

import re
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any, NamedTuple


class Cut(Enum):
    """What tensor parallelism divides among the ranks."""

    OUTPUTS = "column-parallel: N"
    INPUTS = "row-parallel: K"
    KEY_HEADS = "N, but with more ranks than key heads each holds a copy of one head"
    NOTHING = "replicated"


class Role(NamedTuple):
    cut: Cut
    fused: str | None = None  # the layer into which vLLM and SGLang join it and its siblings


# By the last two parts of a layer's name, or else by the last.
_ROLES = {
    ending: role
    for role, endings in (
        (Role(Cut.OUTPUTS, "qkv_proj"), ("q_proj", "query")),
        (Role(Cut.KEY_HEADS, "qkv_proj"), ("k_proj", "v_proj", "key", "value")),
        (Role(Cut.OUTPUTS, "gate_up_proj"), ("gate_proj", "up_proj", "w1", "w3")),
        (Role(Cut.NOTHING, "fused_qkv_a_proj_with_mqa"), ("q_a_proj", "kv_a_proj_with_mqa")),
        (Role(Cut.OUTPUTS, "in_proj_qkvz"), ("in_proj_qkv", "in_proj_z")),
        (Role(Cut.OUTPUTS, "in_proj_ba"), ("in_proj_b", "in_proj_a")),
        (Role(Cut.INPUTS), ("o_proj", "out_proj", "wo", "wo_b", "dense", "c_proj", "x_proj")),
        (Role(Cut.INPUTS), ("down_proj", "w2", "fc2", "fc_out", "dense_4h_to_h", "output_linear")),
        (Role(Cut.INPUTS), ("Wo", "attn_out", "ff_out")),
        (Role(Cut.OUTPUTS), ("intermediate.dense",)),
        (Role(Cut.NOTHING), ("wq_a", "wkv", "indexer.wq_b", "indexer.wk", "indexer.weights_proj")),
    )
    for ending in endings
}
_ORDINARY = Role(Cut.OUTPUTS)

EXPERT_NAME = re.compile(r"(?P<experts>(?:.*\.)?experts)\.(?P<index>\d+)\.(?P<projection>\w+)")
NUMBERED_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class FloatStacks(NamedTuple):
    """How the names of a block's 3-D tensors end, and the name under which engines seek experts."""

    gate_up: str
    down: str
    experts: str
    up: str | None = None  # if it is a tensor of its own, and `gate_up` holds only the gates
    in_transformers: str | None = None  # if it has no rule to rename `experts`


FLOAT_STACKS = (
    FloatStacks("experts.gate_up_proj", "experts.down_proj", "experts"),
    FloatStacks("experts.fc1.weight", "experts.fc2.weight", "experts"),  # Aria
    FloatStacks(  # Granite
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.experts",
    ),
    FloatStacks(  # Step
        "moe.gate_proj.weight",
        "moe.down_proj.weight",
        "moe.experts",
        up="moe.up_proj.weight",
        in_transformers="mlp.experts",
    ),
)


class ExpertsForm(NamedTuple):
    interleaved: bool = False  # gate and up rows alternate in one tensor, gate first
    padded: bool = False  # the engines' own loaders give the last rank fewer blocks than the others
    weighs_input: bool = False


_EXPERTS_FORMS = {
    "gpt_oss": ExpertsForm(interleaved=True, padded=True),
    "llama4_text": ExpertsForm(weighs_input=True),
}

# By the whole model's `model_type`: layers that an engine builds under other names, and those.
_ENGINE_ALIASES = {
    "bailing_hybrid": (r"\.f_proj$", r".*\.fused_qkvbfg_proj$"),
    "blip-2": (r"vision_model\.encoder\.", r"\.encoder\.layers\..*"),
    "ergo": (r"\.feed_forward\.experts$", r".*\.shared_expert\..*"),  # stored as bare tensors
    "molmo3": (r"\.subpatch_pos_embed\.", r".*\.subpatch_pos_embed$"),
    "zamba2": (
        r"\.shared_transformer\.",
        r"model\.(layers\.\d+\.)?(\w+_proj|feed_forward\..*|linear_[qkv]_adapter\..*)$",
    ),
}

# By either `model_type`: how stored names become those by which vLLM looks a layer's precision up,
# where it does not translate them itself. `{after}` numbers a block after all attention layers.
_KEYS_AS_VALUES = ((r"\.k_proj$", ".v_proj"),)  # in some blocks only the first is stored
_WITHOUT_PREFIX = ((r"^(language_model\.)?model\.(language_model\.)?layers", "layers"),)
_RENAMED_IN_VLLM = {
    "beam": ((r"self_attn\.gate_proj$", "self_attn.output_gate_proj"),),
    "diffusion_gemma_text": _KEYS_AS_VALUES,
    "falcon_h1": ((r"\.self_attn\.", "."), (r"layers\.\d+\.mamba\.", "{after}.mixer.")),
    "gemma3n_text": ((r"\.altup_projections\.", ".self_decoder.altup_projections."),),
    "gemma4_text": _KEYS_AS_VALUES,
    "gemma4_unified_text": _KEYS_AS_VALUES,
    "granitemoehybrid": ((r"\.mamba\.", ".mixer."),),
    "lfm2_vl": ((r"^model\.language_model\.", "language.model."),),
    "longcat_flash": ((r"\.q_a_proj$", ".fused_qkv_a_proj"),),
    "molmo3": (
        *((r"\.att_proj$", f".self_attn.{part}_proj") for part in "qkv"),
        *((r"\.ff_proj$", f".mlp.{part}_proj") for part in ("gate", "up")),
        (r"\.attn_out$", ".self_attn.o_proj"),
        (r"\.ff_out$", ".mlp.down_proj"),
    ),
    "olmo_hybrid": (
        (r"linear_attn\.([ab]_proj)$", r"linear_attn.in_proj_ba.\1"),
        (r"linear_attn\.o_proj$", "linear_attn.out_proj"),
    ),
    "paddleocr_vl": _WITHOUT_PREFIX,
    "paligemma": _WITHOUT_PREFIX,
    "zamba2": (
        (r"^model\.layers\.\d+\.(mamba_decoder\.)?mamba\.", "{after}.mixer."),
        (r"^model\.layers\.\d+\.linear$", "{after}.linear"),
    ),
    "zaya": ((r"qkv_proj\.q_proj$", "qkv_proj.proj"),),
}

# These models keep `Conv1D` weights, which are [K, N]. Others use the same names for [N, K].
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")

# The keys under which configs state each size.
_SIZE_KEYS = {
    "blocks": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "draft blocks": ("num_nextn_predict_layers",),
    "width": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "num_heads"),
    "key heads": ("num_key_value_heads", "num_kv_heads"),
    "head width": ("head_dim",),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "chosen experts": (
        "num_experts_per_tok",
        "experts_per_token",
        "top_k_experts",
        "moe_k",
        "moe_topk",
    ),
    "vocabulary": ("vocab_size",),
}
_DRAFT_PART = re.compile(r"(^|\.)(mtp|nextn)(_\w+)?\.")
_NUMBERED_BLOCK = re.compile(r"(?:\w+\.)*?layers\.(?P<index>\d+)\.(?P<rest>.*)")


def role_of(layer: str) -> Role:
    parts = layer.split(".")
    return _ROLES.get(".".join(parts[-2:])) or _ROLES.get(parts[-1], _ORDINARY)


def fused_name(layer: str) -> str:
    """Return the name of the engine layer that holds this one. All of a block's experts are one."""
    if expert := EXPERT_NAME.fullmatch(layer):
        return expert["experts"]
    parent, dot, leaf = layer.rpartition(".")
    return parent + dot + (role_of(layer).fused or leaf)


def block_of_stack(tensor: str) -> str | None:
    """Return the engines' name for the experts that a 3-D tensor holds, if it looks like theirs."""
    owner, _, member = tensor.rpartition(".")
    if block := re.match(r"(.*\.)?experts(?=\.)", tensor):
        return block[0]
    if member in NUMBERED_PROJECTIONS.values():
        return f"{owner}.experts"
    return f"{owner.rpartition('.')[0]}.experts" if re.search("expert|moe", tensor) else None


def engine_aliases(layers: Collection[str], model_type: object) -> list[str]:
    """Return expressions for the names that the engines have for some of these layers."""
    stored, built = _ENGINE_ALIASES.get(str(model_type), (None, ""))
    return [built] if stored and any(re.search(stored, layer) for layer in layers) else []


def vllm_names(layer: str, model_type: object, config: Mapping[str, Any]) -> list[str]:
    """Return further names under which a config must list a layer, for vLLM to find it."""
    by_text_model = _RENAMED_IN_VLLM.get(str(config.get("model_type")), ())
    block = _NUMBERED_BLOCK.fullmatch(layer)
    attending = len(config.get("hybrid_layer_ids") or ()) or stated_size(config, "blocks") or 0
    after = attending + int(block["index"]) if block else None
    return [
        re.sub(stored, built.format(after=after), layer)
        for stored, built in _RENAMED_IN_VLLM.get(str(model_type), by_text_model)
        if re.search(stored, layer)
    ]


def size_keys(size: str) -> tuple[str, ...]:
    return _SIZE_KEYS[size]


def stated_size(config: Mapping[str, Any], size: str) -> int | None:
    """Return one of `_SIZE_KEYS` from a language model's config, if it is a plain number there."""
    return next((config[key] for key in size_keys(size) if type(config.get(key)) is int), None)


def experts_form(config: Mapping[str, Any]) -> ExpertsForm:
    return _EXPERTS_FORMS.get(str(config.get("model_type")), ExpertsForm())


def is_conv1d_weight(layer: str, config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in _CONV1D_MODELS and layer.endswith(_CONV1D_LAYERS)


def can_be_fp8(layer: str, config: Mapping[str, Any]) -> bool:
    """Engines load gpt-oss's experts in no FP8, and would transpose a `Conv1D`'s."""
    is_interleaved = experts_form(config).interleaved and EXPERT_NAME.fullmatch(layer)
    return not (is_interleaved or is_conv1d_weight(layer, config))


def is_draft(name: str, config: Mapping[str, Any]) -> bool:
    """Whether a layer or a tensor is of a draft (MTP) block, for speculative decoding."""
    return bool(_DRAFT_PART.search(name) or _in_trailing_block(name, config))


def sglang_draft_names(layer: str, config: Mapping[str, Any]) -> list[str]:
    """SGLang builds a draft that follows the last block as a model of its own, with other names."""
    block = _in_trailing_block(layer, config)
    if block is None:
        return []
    is_outside_decoder = block["rest"].startswith(("eh_proj", "shared_head"))
    return [f"model.{'' if is_outside_decoder else 'decoder.'}{block['rest']}"]


def _in_trailing_block(name: str, config: Mapping[str, Any]) -> re.Match[str] | None:
    blocks, drafts = stated_size(config, "blocks"), stated_size(config, "draft blocks")
    block = _NUMBERED_BLOCK.fullmatch(name) if blocks and drafts else None
    return block if blocks and block and int(block["index"]) >= blocks else None
