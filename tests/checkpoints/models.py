"""Tiny random models of many architectures, and an oracle for their quantized form."""

import copy

import pytest
import torch
import transformers
from torch import nn

from mxfp4_linear import dequantize, quantize
from mxfp4_linear.format import round_activations

TEXT = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 16,
    "patch_size": 8,
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}}
GPT2 = {"vocab_size": 128, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 128}
NO_HEAD_DIM = {key: value for key, value in TEXT.items() if key != "head_dim"}
TRANSPOSED = ("Conv1D", "Llama4TextExperts", "AriaExperts", "GptOssExperts")

# The class, its config, and how many layers the defaults quantize.
MODELS = {
    "qwen2": ("Qwen2ForCausalLM", TEXT | {"tie_word_embeddings": True}, 14),
    "qwen3": ("Qwen3ForCausalLM", TEXT | {"intermediate_size": 80}, 12),
    "mistral": ("MistralForCausalLM", TEXT, 14),
    "gemma2": ("Gemma2ForCausalLM", TEXT | {"sliding_window": 4}, 14),
    "phi": ("PhiForCausalLM", TEXT, 12),
    "phi3": ("Phi3ForCausalLM", TEXT, 8),
    "gpt2": ("GPT2LMHeadModel", GPT2, 8),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", GPT2, 8),
    "gpt_neox": ("GPTNeoXForCausalLM", NO_HEAD_DIM, 8),
    "falcon": ("FalconForCausalLM", NO_HEAD_DIM, 8),
    "opt": (
        "OPTForCausalLM",
        TEXT | {"num_key_value_heads": 2, "ffn_dim": 96, "word_embed_proj_dim": 32},
        12,
    ),
    "mixtral": ("MixtralForCausalLM", TEXT | {"num_local_experts": 4}, 32),
    "qwen2_moe": ("Qwen2MoeForCausalLM", TEXT | MOE | {"shared_expert_intermediate_size": 64}, 38),
    "qwen3_moe": ("Qwen3MoeForCausalLM", TEXT | MOE | {"moe_intermediate_size": 48}, 8),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        NO_HEAD_DIM
        | {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 32}
        | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "first_k_dense_replace": 1}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"n_group": 1, "topk_group": 1},
        28,
    ),
    "llama4": (
        "Llama4ForCausalLM",
        TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 96},
        26,
    ),
    # Its checkpoints merge four layers of unequal heights.
    "lara_mini": (
        "LaraMiniForCausalLM",
        TEXT
        | MOE
        | {"shared_expert_intermediate_size": 32, "linear_key_head_dim": 32}
        | {"linear_value_head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
        39,
    ),
    "gpt_oss": ("GptOssForCausalLM", TEXT | {"num_local_experts": 4}, 32),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
        14,
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION},
        14,
    ),
    # Its checkpoints hold a block's experts in three stacks, under another name than the model's.
    "step3p7": (
        "Step3p7ForConditionalGeneration",
        {
            "text_config": TEXT
            | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
            | {"share_expert_dim": 32, "mlp_layer_types": ["dense", "sparse"]}
            | {"layer_types": ["full_attention"] * 2, "sliding_window": 16},
            "vision_config": VISION | {"mlp_ratio": 1.0},
        },
        26,
    ),
    "aria": (
        "AriaForConditionalGeneration",
        {"text_config": TEXT | {"moe_num_experts": 4}, "vision_config": VISION},
        38,
    ),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        {
            "text_config": TEXT | MOE | MROPE,
            "vision_config": QWEN_VISION | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]},
        },
        32,
    ),
}


def tiny_model(kind):
    return build_model(*MODELS[kind][:2])


def build_model(class_name, settings):
    if not hasattr(transformers, class_name):
        pytest.skip(f"Transformers {transformers.__version__} has no {class_name}")
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(settings))).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or not parameter.any():
            nn.init.normal_(parameter, std=0.1)
    return model


def round_in_place(model, layers, scheme="w4a16"):
    """Give the float model the values of these layers, with the model's own forward pass."""
    experts = {name.rsplit(".", 2)[0] for name in layers if ".experts." in name}
    for name, module in model.named_modules():
        if name in layers or name in experts:
            is_transposed = type(module).__name__ in TRANSPOSED
            for key, weight in module.named_parameters(recurse=False):
                if not key.endswith("bias"):
                    rows = weight.data.mT if is_transposed else weight.data
                    rows.copy_(dequantize(*quantize(rows)))
            if scheme == "w4a4":
                module.register_forward_pre_hook(lambda _, args: round_activations(args[0]))
    return model
