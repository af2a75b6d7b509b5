"""A tiny random model of any architecture, shrunk from its default config."""

import copy
import re

import numpy
import torch
import transformers
from safetensors.torch import load_file, save_file

from mxfp4_linear.recipe.architectures import size_keys
from tests.engines.sweep.settings import RELEASED_NAMES, RELEASED_WITH_TRANSPOSED_STACKS, SETTINGS

WIDTH, TOWER_WIDTH, VOCABULARY, EXPERTS = 256, 64, 256, 4
# By a whole key. The first match gives the largest value that it may have.
_TEXT_SIZES = {
    r"vocab_size(_per_layer_input)?|unpadded_vocab_size": VOCABULARY,
    r"hidden_size|n_embd|word_embed_proj_dim|(text|out)_hidden_size|projection_dim": WIDTH,
    r"(moe|shared?|expert)_\w*(intermediate_size|hidden_size|expert_dim)": 64,
    r"\w*intermediate_size\w*|ffn_(dim|hidden_size)|\w+_hidden_size": 128,
    r"\w*num_(local_)?experts|n_routed_experts|zero_expert_num": EXPERTS,
    r"num_experts_per_tok\w*|moe_k|moe_topk|top_k_experts": 2,
    r"n_groups?|topk_group": 1,
    r"[qo]_lora_rank|hc_lowrank|hidden_size_per_layer_input|ple_embed_dim": 64,
    r"(linear|index|swa)_(n|num)_(key_|value_|attention_|key_value_)?heads|o_groups": 2,
    r"ngram_vocab_size_base": 128,
    r"split_ngram_parts": 2,
    r"logits_scaling": 1.0,
}
_TOWER_SIZES = {
    r"(text|out)_hidden_size|output_dim|adapter_out_dim": WIDTH,
    r"\w*(hidden|intermediate)_(size|dim)|embed_dim|d_model|encoder_ffn_dim": TOWER_WIDTH,
    r"\w*num_(attention_|key_value_)?heads|encoder_attention_heads": 1,
    r"\w*num_hidden_layers|depth|encoder_layers": 2,
    r"num_local_experts": EXPERTS,
    r"position_embedding_size|codebook_size": 64,
}
_LAYER_NUMBERS = re.compile(r"\w+_(idxs|layer_ids|layers|indexes)")
_TOKEN_KEY = re.compile(r"\w*token_(id|index)|\w+_(start|end|newline|patch|res|loc|mask)_id")
_DERIVED_KEYS = ("per_layer_config", "attention_hidden_size", "attention_head_dim", "mamba_headdim")
_MAX_BLOCKS = 8


def write_model(architecture, folder):
    model_class = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = model_class(tiny_config(model_class.config_class))
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and min(parameter.shape[-2:]) > 1 and not name.endswith("bias"):
            parameter.data = _exact_in_mxfp4(parameter.shape)
        elif name.endswith("bias") and "moe_statics" not in name:  # vLLM's CPU router drops ERNIE's
            torch.nn.init.normal_(parameter, std=0.1)
    model.bfloat16().save_pretrained(folder)
    _as_released(f"{folder}/model.safetensors", model.config.model_type)
    return model


def tiny_config(config_class):
    return config_class(**_shrunk(config_class().to_dict(), is_tower=False))


def _as_released(path, model_type):
    tensors = {}
    for name, tensor in load_file(path).items():
        for old, new in RELEASED_NAMES.get(model_type, {}).items():
            name = re.sub(old, new, name)
        is_transposed = model_type in RELEASED_WITH_TRANSPOSED_STACKS and ".experts." in name
        tensors[name] = tensor.mT.contiguous() if is_transposed else tensor.clone()
    save_file(tensors, path, {"format": "pt"})


def _exact_in_mxfp4(shape):
    """Blocks along either axis lose nothing, so the float model is the quantized one's oracle."""
    *_, rows, columns = shape
    values = torch.tensor([-3, -2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2, 3])[torch.randint(10, shape)]
    by_block = torch.randint(2, (-(-columns // 32),)).repeat_interleave(32)[:columns]
    return values * torch.exp2(torch.randint(2, (rows, 1)) + by_block - 6.0)


def _shrunk(default, is_tower):
    config, sizes = dict(default), _TOWER_SIZES if is_tower else _TEXT_SIZES
    special_tokens = iter(range(VOCABULARY - 1, 0, -1))
    for key, value in default.items():
        if isinstance(value, dict) and "model_type" in value:
            config[key] = _shrunk(value, is_tower or key not in ("text_config", "llm_config"))
        elif _TOKEN_KEY.fullmatch(key) and value and numpy.max(value) >= VOCABULARY:
            config[key] = next(special_tokens)
        elif type(value) in (int, float):
            limits = (size for pattern, size in sizes.items() if re.fullmatch(pattern, key))
            config[key] = min(value, next(limits, value))
    if not is_tower:
        config |= _heads(default)
    config |= _first_blocks(default, is_tower)
    for derived in _DERIVED_KEYS:
        config.pop(derived, None)
    return config | copy.deepcopy(SETTINGS.get(default.get("model_type"), {}))


def _heads(default):
    """Heads keep their width where the config states it, as its rotary sections depend on that."""
    key = next((key for key in size_keys("heads") if default.get(key)), None)
    if key is None:
        return {}
    heads = 4 if default.get("head_dim") == 64 else 2
    groups = {
        other: heads if default[other] == default[key] else heads // 2
        for other in size_keys("key heads")
        if default.get(other)
    }
    return {key: heads, **groups}


def _first_blocks(default, is_tower):
    """As few blocks as show each kind, with the lists that describe them cut to match."""
    keys = [key for key in (*size_keys("blocks"), "depth") if default.get(key)]
    if not keys:
        return {}
    lists = {key: value for key, value in default.items() if isinstance(value, list)}
    by_block = {key: value for key, value in lists.items() if len(value) == default[keys[0]]}
    numbered = {
        key: value
        for key, value in lists.items()
        if _LAYER_NUMBERS.fullmatch(key) and len(set(map(str, value))) == len(value)
    }
    firsts = [v.index(kind) for key, v in by_block.items() if key not in numbered for kind in v]
    firsts += [1, default.get("first_k_dense_replace") or 0]
    count = 2 if is_tower else 1 + max(first for first in firsts if first < _MAX_BLOCKS)
    return (
        dict.fromkeys(keys, count)
        | {key: value[:count] for key, value in by_block.items()}
        | {
            key: [n for n in value if n < count] or [count - 1][: len(value)]
            for key, value in numbered.items()
        }
    )
