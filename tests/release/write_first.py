"""Write `first/` with the release that is on the path. README.md has the command."""

import contextlib
import gzip
import pickle
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file
from stored import ADAPTERS, CONVERSIONS, FIRST, LAYERS, output_of
from tokenizers import Tokenizer, models
from writing import float_model, run, save

from mxfp4_linear import MXFP4Config, MXFP4Linear, load_model, quantize_model

outputs = {}


def write_checkpoints():
    for name in ("dense", "qwen3-moe", "mixtral"):
        float_model(name).bfloat16().save_pretrained(name)
    characters = Tokenizer(models.BPE({chr(i): i for i in range(128)}, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained("dense")
    for name, (source, options) in CONVERSIONS.items():
        run("convert", source, name, *options)
        outputs[name] = output_of(load_model(name, dtype=torch.float32))


def write_layers():
    torch.manual_seed(0)
    linear = torch.nn.Linear(64, 40)
    for name, options in LAYERS.items():
        layer = MXFP4Linear.from_linear(linear, **options)
        outputs[name] = output_of(layer)
        save(name, layer)
        save(f"{name}.state", layer.state_dict())
        save_file(layer.state_dict(), f"{name}.safetensors")
        Path(f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(layer), mtime=0))


def write_models():
    def swapped(model, **options):
        save("report", quantize_model(model, **options))
        return model

    def configured(source):
        return transformers.AutoModelForCausalLM.from_pretrained(
            source, quantization_config=MXFP4Config(scheme="w4a16"), dtype=torch.float32
        )

    plain = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
    made = {
        "swapped-plain": swapped(plain),
        "swapped-dense": swapped(float_model("dense")),
        "swapped-llama4": swapped(float_model("llama4"), scheme="w4a16"),
        "swapped-moe": swapped(float_model("qwen3-moe"), scheme="w4a16"),
        "loaded-rotated": load_model("rotated", dtype=torch.float32),
        "loaded-moe": load_model("moe-ct", dtype=torch.float32),
        "configured-dense": configured("dense"),
        "configured-moe": configured("qwen3-moe"),
    }
    for name, model in made.items():
        save(name, model)
        outputs[name] = output_of(model)
    for name in ("loaded-rotated", "loaded-moe"):
        save(f"{name}.state", made[name].state_dict())
    made["configured-moe"].save_pretrained("moe-saved")
    outputs["moe-saved"] = outputs["configured-moe"].clone()


def write_adapters():
    for name, (base, targets) in ADAPTERS.items():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(load_model(base, dtype=torch.float32), config).eval()
        model.save_pretrained(name)
        Path(name, "README.md").unlink()
        outputs[name] = output_of(model)


if __name__ == "__main__":
    FIRST.mkdir()
    with contextlib.chdir(FIRST):  # so that no file records an absolute path
        write_checkpoints()
        write_layers()
        write_models()
        write_adapters()
        save_file(outputs, "outputs.safetensors")
