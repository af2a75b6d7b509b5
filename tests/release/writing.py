"""What the two scripts that write the stored files share."""

import gzip
import io
import subprocess
import sys
from pathlib import Path

import torch
import transformers

SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ROUTED = {"num_experts_per_tok": 2, "intermediate_size": 32}
SOURCES = {
    "dense": ("LlamaForCausalLM", {"attention_bias": True}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", ROUTED | {"num_experts": 3, "moe_intermediate_size": 32}),
    "mixtral": ("MixtralForCausalLM", ROUTED | {"num_local_experts": 3}),
    "qwen2-moe": (
        "Qwen2MoeForCausalLM",
        ROUTED
        | {"num_experts": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    ),
    "phi3": ("Phi3ForCausalLM", {}),
    "gpt-oss": ("GptOssForCausalLM", ROUTED | {"num_local_experts": 2}),
    "llama4": (
        "Llama4ForCausalLM",
        {"num_local_experts": 2, "intermediate_size": 32, "intermediate_size_mlp": 32},
    ),
}


def float_model(name):
    class_name, settings = SOURCES[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**SIZES | settings)).eval()
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def save(name, value):
    torch.save(value, content := io.BytesIO())
    Path(f"{name}.pt.gz").write_bytes(gzip.compress(content.getvalue(), mtime=0))


def run(*arguments):
    subprocess.run([sys.executable, "-m", "mxfp4_linear", *arguments], check=True)
