"""What a general shrinking of Transformers' defaults misses.

Mostly these are keys and names that the labs' releases have and vLLM reads, but that Transformers
no longer writes.
"""

_BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_LFM2 = {"block_dim": 256, "conv_dim": 256, "block_auto_adjust_ff_dim": False}
_LFM2 |= {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_COMPRESSED_ATTENTION = ("compressed_sparse_attention", "heavily_compressed_attention")
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
_MROPE |= {"partial_rotary_factor": 0.5}
_WHOLE_ROTARY = {"mrope_section": [16, 24, 24], "partial_rotary_factor": 1.0}
_KIMI_ATTENTION = {"kda_layers": [1, 2, 3, 4], "full_attn_layers": [5], "head_dim": 128}
_KIMI_ATTENTION |= {"num_heads": 2, "short_conv_kernel_size": 4}
_SMALL_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}

# By the `model_type` of a config, or of a part of one.
SETTINGS = {
    "afmoe": {"n_group": 1, "topk_group": 1, "route_norm": True, "score_func": "sigmoid"},
    "bailing_hybrid": {"layer_types": ["linear_attention", "full_attention"], "layer_group_size": 2}
    | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "mlp_layer_types": ["dense", "sparse"]}
    | {"moe_shared_expert_intermediate_size": 64, "use_bias": False, "num_mtp_layers": 0}
    | {"swiglu_limits": None, "swiglu_limits_shared": None, "head_dim": 64, "no_kda_lora": True}
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "linear_head_dim": 64},
    **{name: {"logit_scale": 1.0} for name in ("cohere", "cohere2", "cohere2_moe")},
    "cohere_compass": {"tie_word_embeddings": True},
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _BIASED_ROUTER,
    "deepseek_v32": _BIASED_ROUTER,
    "deepseek_v4": {"topk_method": "noaux_tc", "num_hash_layers": 0, "compress_ratios": [0, 4, 128]}
    | {"num_hidden_layers": 3, "mlp_layer_types": ["moe"] * 3, "num_nextn_predict_layers": 0}
    | {"layer_types": ["sliding_attention", *_COMPRESSED_ATTENTION]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "emu3": {"vocabulary_map": {}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1]},
    "falcon": {"ffn_hidden_size": 1024},
    "falcon_h1": {"mamba_d_state": 32},
    "gemma3n_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "intermediate_size": [128] * 4}
    | {"activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma3n_vision": {"architecture": "test_resnet", "vocab_offset": 256},
    "gemma3n_audio": {"vocab_offset": 384},
    "gemma4": {"vision_config": _SMALL_TOWER},
    "gemma4_text": {"attention_k_eq_v": True},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64}},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1, **_BIASED_ROUTER},
    "glm4v_text": {"rope_parameters": _MROPE, "attention_bias": True},
    "glm_ocr_text": {"rope_parameters": _MROPE | _WHOLE_ROTARY},
    "glm4v_moe_text": {"head_dim": 128, "use_qk_norm": False},
    "glm5_next_text": {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}
    | _BIASED_ROUTER,
    "glm_moe_dsa": _BIASED_ROUTER,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"}
    | {"qformer_config": None}
    | {
        "vision_config": {
            "model_type": "siglip_vision_model",
            "num_attention_heads": 1,
            **_SMALL_TOWER,
        }
    },
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 32}
    | {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4, "moe_topk": 2},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": _MROPE | _WHOLE_ROTARY},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 64}
    | {"route_norm": True, "qk_norm": True},
    "kimi_linear": {"mla_use_nope": True, "first_k_dense_replace": 1, **_BIASED_ROUTER}
    | {"linear_attn_config": _KIMI_ATTENTION},
    "lfm2": _LFM2 | {"full_attn_idxs": [1]},
    "lfm2_moe": _LFM2 | {"num_dense_layers": 1},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
    | {"zero_expert_type": "identity", "num_layers": 1},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], **_BIASED_ROUTER}
    | {"layernorm_epsilon": 1e-5, "sliding_window_size": 128, "swa_head_dim": 192}
    | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "num_key_value_heads": 1}
    | {"swa_v_head_dim": 128, "add_swa_attention_sink_bias": True}
    | {"partial_rotary_factor": 0.334, "rope_theta": 5e6, "swa_rope_theta": 1e4},
    "minicpm_ocr": {"tie_word_embeddings": False},  # vLLM reads that from the text's config
    "minimax_m2": {"rotary_dim": 128, "scoring_func": "sigmoid", "use_routing_bias": True},
    "minimax_m3_vl_text": {"num_key_value_heads": 2, "shared_intermediate_size": 128},
    "molmo3_adapter": {"vision_feature_layer": [1, 0], "head_dim": 64},
    "molmo3_vision": {"head_dim": 64},
    "muse_glimmer_text": {"output_multiplier": 1.0},
    "nemotron": {"num_key_value_heads": 2},
    "olmo_hybrid": {"linear_allow_neg_eigval": False}  # which vLLM refuses on a CPU
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "qwen3_omni_moe_vision_encoder": {"image_size": 768, "apply_vit_abs_pos_embed": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"},
    "qwen4_exp_vision": {"deepstack_visual_indexes": []},
    "qwen4_moe_text": {"output_gate_type": "sigmoid"},
    "qwen4_moe_vision": {"deepstack_visual_indexes": []},
    "siglip2_vision_model": {"vision_use_head": False},
    "step3p5": {"num_key_value_heads": 2, "num_sliding_attention_heads": 2, "need_fp32_gate": True}
    | {"norm_expert_weight": True, "use_moe_router_bias": True, "use_head_wise_attn_gate": True}
    | {"sliding_window": 64},
    "step3p5_vision": {"mlp_ratio": 1.0, "intermediate_size": 64, "image_size": 56},
    "zamba2": {"num_hidden_layers": 3, "use_shared_attention_adapter": True}
    | {"layers_block_type": ["linear_attention", "hybrid", "hybrid"], "hybrid_layer_ids": [1, 2]},
}

# The rest is by the whole model's `model_type`. Keys that Transformers drops as it reads a config:
OVERRIDES = {
    "bailing_hybrid": {"architectures": ["BailingMoeV3ForCausalLM"]},
    "step3p7": {
        "vision_config": {"width": 64, "heads": 1, "layers": 2, "ls_init_value": 0.1}
        | {"use_abs_posemb": True, "use_cls_token": False, "use_rope2d": True}
        | {"use_ln_pre": True, "use_ln_post": False, "output_dim": None},
        "text_config": {"moe_num_experts": 4, "moe_top_k": 2, "num_attention_groups": 2}
        | {"architectures": ["Step3p5ForCausalLM"]},
    },
}
_NESTED_TOWER = {r"vision_tower\.": "vision_tower.vision_model."}
RELEASED_NAMES = {
    **dict.fromkeys(("cohere2_vision", "gemma3", "lfm2_vl", "paligemma"), _NESTED_TOWER),
    **dict.fromkeys(("llava", "llava_next", "llava_next_video", "llava_onevision"), _NESTED_TOWER),
    "deepseek_v4": {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_"}
    | {r"attn\.norm": "attn.kv_norm"},
    "bailing_hybrid": {r"0\.attention\.dense": "0.attention.o_proj"},
    **{name: {"^": "thinker."} for name in ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")},
    "granite4_vision": _NESTED_TOWER,
    "hy_v4": {r"(mlp|shared_experts)\.linear_gate": r"\1.gate_proj"}
    | {r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre", r"hc_pre\.hc_head": "hc_head"},
    "kimi_linear": {r"layers\.0\.block_sparse_moe": "layers.0.mlp"},
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm"}
    | {r"\.feedforward_layer_norm": ".post_attention_layernorm"},
}
RELEASED_WITH_TRANSPOSED_STACKS = ("qwen3_vl_moe",)
