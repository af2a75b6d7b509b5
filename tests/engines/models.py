"""Checkpoints to serve, and the comparison of an engine's model with `load_model`'s."""

import copy
import json
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from mxfp4_linear import MXFP4Linear, load_model
from mxfp4_linear.convert import convert
from mxfp4_linear.integrations.serving.experts import ServedExperts
from mxfp4_linear.integrations.serving.linear import ServedLinear
from mxfp4_linear.integrations.serving.settings import USUAL_FUSIONS
from tests.checkpoints.helpers import CHECKPOINTS, read_config, read_tensors

PROMPTS = [[1, 17, 42, 99, 5, 64], [1, 3, 120], [1, 88, 23, 7, 101, 54, 9, 31, 77], [1, 60]]
# On `divergence`. Engines round norms and attention to bfloat16 at other points, and under w4a4
# such a difference can move an activation by a whole 4-bit step.
TOLERANCE = {"w4a16": 2e-4, "w4a8": 5e-3, "w4a4": 0.05}
FUSIONS = USUAL_FUSIONS | {"fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"]}
TINY = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.08,  # large enough for the linear layers to decide the logits
}


def tiny_llama(seed):
    """It splits in two for tensor parallelism, and each of its layers has a bias."""
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        num_key_value_heads=2, head_dim=32, attention_bias=True, **TINY
    )
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.5)
    return model


def tiny_qwen_moe(seed):
    """Its experts are three blocks wide, so that two ranks get unequal shares."""
    torch.manual_seed(seed)
    config = transformers.Qwen3MoeConfig(
        num_key_value_heads=2,
        head_dim=32,
        moe_intermediate_size=96,
        num_experts=4,
        num_experts_per_tok=2,
        **TINY,
    )
    return transformers.Qwen3MoeForCausalLM(config)


def tiny_granite():
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(
        num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=2, **TINY
    )
    return transformers.GraniteMoeForCausalLM(config)


def tiny_deepseek():
    """Latent attention, one dense block, and one with shared and routed experts."""
    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(
        num_key_value_heads=4,
        first_k_dense_replace=1,
        moe_layer_freq=1,
        moe_intermediate_size=128,
        n_routed_experts=8,
        num_experts_per_tok=2,
        n_group=2,
        topk_group=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 1.0,
            "original_max_position_embeddings": 128,
        },
        q_lora_rank=64,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        **TINY,
    )
    return transformers.DeepseekV3ForCausalLM(config)


class Family:
    """A bfloat16 checkpoint, and its conversions, each made once."""

    def __init__(self, source, folder):
        self.folder, self.conversions = folder, {}
        if isinstance(source, torch.nn.Module):
            self.source = folder / "source"
            source.bfloat16().save_pretrained(self.source)
        else:
            self.source = Path(source)

    def converted(self, **options):
        key = repr(sorted(options.items()))
        if key not in self.conversions:
            destination = self.folder / f"converted-{len(self.conversions)}"
            convert(self.source, destination, **options)
            self.conversions[key] = destination
        return self.conversions[key]


@contextmanager
def edited_copy(checkpoint, destination, **changes):
    """Yield a checkpoint's `quantization_config` and tensors, and save what they become."""
    config = read_config(checkpoint) | changes
    tensors = {name: tensor.clone() for name, tensor in read_tensors(checkpoint).items()}
    yield config.get("quantization_config"), tensors
    destination.mkdir()
    (destination / "config.json").write_text(json.dumps(config))
    save_file(tensors, destination / "model.safetensors")


@torch.no_grad()
def next_logprobs(model, prompts=PROMPTS):
    logits = [model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts]
    return torch.stack(logits).float().log_softmax(-1)


def divergence(expected, found):
    """The mean Kullback-Leibler divergence of rows of log-probabilities."""
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def served_layers(engine, kind=ServedLinear):
    layers = engine.model.named_modules()
    return {name: layer for name, layer in layers if isinstance(engine.served(layer), kind)}


def served_experts(engine):
    return list(served_layers(engine, ServedExperts).values())


def kernel_lines(logged):
    return [line for line in logged if line.startswith("mxfp4_linear: ")]


@torch.no_grad()
def assert_same_layers(engine, reference):
    """Each dense MXFP4 layer of `reference` must be in the engine, and compute the same there."""
    unmatched = {
        name: layer for name, layer in reference.named_modules() if isinstance(layer, MXFP4Linear)
    }
    generator = torch.Generator().manual_seed(0)
    for name, layer in served_layers(engine).items():
        parent, dot, leaf = name.rpartition(".")
        parts = [unmatched.pop(parent + dot + part) for part in FUSIONS.get(leaf, [leaf])]
        x = torch.randn(5, parts[0].in_features, generator=generator).bfloat16()
        expected = torch.cat([part(x) for part in parts], dim=-1)
        found = layer.quant_method.apply(layer, x, layer.bias)
        torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-5, msg=name)
    assert not [name for name in unmatched if "experts" not in name.split(".")]


def assert_serves(engine, checkpoint, **options):
    """The engine must compute what `load_model` does from `checkpoint`, by layer and as a whole."""
    reference = load_model(checkpoint, device="cpu", **options)
    assert_same_layers(engine, reference)
    schemes = {engine.served(layer).scheme for layer in served_layers(engine).values()}
    found = divergence(next_logprobs(reference), engine.next_logprobs(PROMPTS))
    assert found < max(map(TOLERANCE.get, schemes))


def assert_same_logprobs(engine, checkpoint):
    """For an engine in float32, where no rounding to 16 bits blurs the comparison."""
    expected = next_logprobs(load_model(checkpoint, dtype=torch.float32))
    torch.testing.assert_close(engine.next_logprobs(PROMPTS), expected, rtol=0, atol=2e-4)


def addresses(engine):
    """Where the tensors lie that a captured graph would read."""
    return {
        name: [tensor.data_ptr() for tensor in engine.served(layer).packed_weight(layer)[:3]]
        for name, layer in served_layers(engine).items()
    }


def with_fp8_head(llama, format_name, destination):
    """`convert` writes none, since stock engines would read Quark's without its scales."""
    like = "model.layers.0.mlp.down_proj"
    checkpoint = llama.converted(format_name=format_name, scheme_for=((like, "fp8"),))
    with edited_copy(checkpoint, destination) as (config, tensors):
        for member in ("weight", "weight_scale"):
            tensors[f"lm_head.{member}"] = tensors[f"{like}.{member}"].clone()
        tensors["lm_head.weight"] = tensors["lm_head.weight"][:, :128].contiguous()
        if format_name == "quark":
            config["layer_quant_config"]["lm_head"] = config["layer_quant_config"][like]
        else:
            config["config_groups"]["group_1"]["targets"].append("lm_head")
        config["exclude" if format_name == "quark" else "ignore"].remove("lm_head")
    return destination


def mixed_with_mxfp8(llama, format_name, destination):
    """A checkpoint whose `o_proj` layers are MXFP8, and its others MXFP4."""
    if format_name == "auto-round":
        return CHECKPOINTS / "auto-round-mixed"
    checkpoint = llama.converted(scheme="w4a4", format_name=format_name, ignore=["o_proj"])
    with edited_copy(checkpoint, destination) as (config, tensors):
        for name in [name for name in tensors if name.endswith("o_proj.weight")]:
            blocks = tensors[name].float().unflatten(1, (-1, 32))
            exponents = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil()
            tensors[name] = (blocks / exponents.exp2()).flatten(1).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = (exponents[..., 0] + 127).byte()
        if format_name == "quark":
            entry = copy.deepcopy(config["global_quant_config"])
            for key in ("weight", "input_tensors"):
                entry[key]["dtype"] = "fp8_e4m3"
            config |= {"exclude": ["lm_head"], "layer_quant_config": {"*o_proj": entry}}
        else:
            group = copy.deepcopy(config["config_groups"]["group_0"])
            group |= {"targets": ["re:.*o_proj"], "format": "mxfp8-quantized"}
            for key in ("weights", "input_activations"):
                group[key]["num_bits"] = 8
            config["config_groups"]["group_1"] = group
            config |= {"ignore": ["lm_head"], "format": "mixed-precision"}
    return destination
