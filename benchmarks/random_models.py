"""The shapes of some models, and random weights for them."""

COMMON = {
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
MODELS = {
    "llama": {  # Llama-3-8B
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "moe": {  # a quarter of Qwen3-30B-A3B's blocks
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
}
MODELS["llama-70b"] = MODELS["llama"] | {  # 24 of Llama-3-70B's 80 blocks
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "hidden_size": 8192,
    "intermediate_size": 28672,
}


def random_checkpoint(config, is_quantized, device):
    import torch

    from mxfp4_linear import dequantize

    generator = torch.Generator(device).manual_seed(0)
    draw = {"generator": generator, "device": device}
    for name, shape in weight_shapes(config):
        if len(shape) == 1:
            yield f"{name}.weight", torch.rand(shape, **draw).add(0.5).bfloat16()
        elif not name.endswith("_proj"):
            deviation = 1.0 if name.endswith("embed_tokens") else 0.05
            yield f"{name}.weight", torch.randn(shape, dtype=torch.bfloat16, **draw).mul_(deviation)
        else:
            n, k = shape
            codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, **draw)
            scales = torch.randint(118, 121, (n, k // 32), dtype=torch.uint8, **draw)
            if is_quantized:
                yield from ((f"{name}.weight_packed", codes), (f"{name}.weight_scale", scales))
            else:
                yield f"{name}.weight", dequantize(codes, scales, torch.bfloat16)


def weight_shapes(config):
    hidden, head, experts = config["hidden_size"], config["head_dim"], config.get("num_experts")
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    inner = config["moe_intermediate_size" if experts else "intermediate_size"]
    block = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [queries, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, queries],
    }
    if experts:
        block |= {"self_attn.q_norm": [head], "self_attn.k_norm": [head]}
        block |= {"mlp.gate": [experts, hidden]}
    for mlp in [f"mlp.experts.{index}" for index in range(experts)] if experts else ["mlp"]:
        block |= {f"{mlp}.gate_proj": [inner, hidden], f"{mlp}.up_proj": [inner, hidden]}
        block |= {f"{mlp}.down_proj": [hidden, inner]}
    yield "model.embed_tokens", [config["vocab_size"], hidden]
    for layer in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in block.items())
    yield "model.norm", [hidden]
    yield "lm_head", [config["vocab_size"], hidden]
