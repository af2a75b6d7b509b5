"""Write `second/` with the release that is on the path. README.md has the command."""

import contextlib
import shutil
from pathlib import Path

import diffusers
import peft
import torch
import transformers
from safetensors.torch import save_file
from stored import (
    EXPERTS,
    FIRST,
    SECOND,
    SECOND_ADAPTERS,
    SECOND_CONVERSIONS,
    SECOND_LAYERS,
    output_of,
)
from torch import nn
from writing import float_model, run, save

from mxfp4_linear import (
    FusedLinear,
    MXFP4Config,
    MXFP4Experts,
    MXFP4Linear,
    load_model,
    quantize,
    quantize_model,
)

outputs = {}


def store(name, module, with_state=False):
    outputs[name] = output_of(module)
    save(name, module)
    if with_state:
        save(f"{name}.state", module.state_dict())


def loaded(name):
    return load_model(name, dtype=torch.float32)


def write_checkpoints():
    for name in ("dense", "qwen3-moe"):
        shutil.copytree(FIRST / name, name)
    float_model("gpt-oss").bfloat16().save_pretrained("gpt-oss")
    for name, (source, options) in SECOND_CONVERSIONS.items():
        run("convert", source, name, *options)
        outputs[name] = output_of(loaded(name))


def write_modules():
    torch.manual_seed(0)
    modules = {
        name: MXFP4Linear.from_packed(
            *quantize(torch.randn(40, 64)), torch.randn(40), input_scale=0.01, **options
        )
        for name, options in SECOND_LAYERS.items()
    }
    for name, options in EXPERTS.items():
        weights = *quantize(torch.randn(3, 64, 64) / 8), *quantize(torch.randn(3, 64, 32) / 8)
        extras = {"gate_up_bias": torch.randn(3, 64), "down_bias": torch.randn(3, 64)}
        extras |= dict.fromkeys(("gate_up_input_scale", "down_input_scale"), torch.tensor(0.05))
        modules[name] = MXFP4Experts.from_packed(
            *weights, **options, **extras if "static" in name else {}
        )
    for name, module in modules.items():
        store(name, module, with_state=True)
        save_file({k: v.clone() for k, v in module.state_dict().items()}, f"{name}.safetensors")
    gate, up = (MXFP4Linear.from_linear(nn.Linear(64, 32), "w4a8") for _ in range(2))
    store("fused", FusedLinear(up, gate=gate, activation="silu", norm=nn.RMSNorm(64)), True)


def write_models():
    for name in ("dense", "phi3", "llama4", "qwen2-moe", "mixtral"):
        model = float_model(name)
        ignore = ["lm_head", *["experts.1"] * (name == "mixtral")]  # so that they run in a loop
        save("report", quantize_model(model, "w4a8", ignore))
        store(f"swapped-{name}", model, with_state=True)
    for name in ("recipe", "moe-w4a8", "moe-biased"):
        store(f"loaded-{name}", loaded(name), with_state=True)
    block = loaded("moe-biased").model.layers[0].mlp.experts
    save("projection", block[1].up_proj)
    outputs["projection"] = block[1].up_proj(torch.ones(1, 32))
    config = MXFP4Config("w4a8", calibrate=True, calibration_tokens=256)
    load = transformers.AutoModelForCausalLM.from_pretrained
    store("configured", load("dense", quantization_config=config, dtype=torch.float32))


def write_adapters():
    for name, (base, targets) in SECOND_ADAPTERS.items():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(loaded(base), config).eval()
        model.save_pretrained(name)
        Path(name, "README.md").unlink()
        outputs[name] = output_of(model)
    store("adapted", model, with_state=True)


def write_diffusers():
    torch.manual_seed(0)
    sizes = dict.fromkeys(("in_channels", "joint_attention_dim", "pooled_projection_dim"), 32)
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=0, **sizes, **heads)
    quantize_model(model, "w4a8", ["proj_out"], rotate=True, scheme_for={"ff": "w4a16"})
    model.save_pretrained("flux")
    outputs["flux"] = output_of(model.eval())
    store("loaded-flux", type(model).from_pretrained("flux"))


if __name__ == "__main__":
    SECOND.mkdir()
    with contextlib.chdir(SECOND):  # so that no file records an absolute path
        write_checkpoints()
        write_modules()
        write_models()
        write_adapters()
        write_diffusers()
        save_file(outputs, "outputs.safetensors")
        for source in ("dense", "qwen3-moe", "gpt-oss"):
            shutil.rmtree(source)
