"""Fixtures on disk, tiny random models, and ways to edit a checkpoint."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mxfp4_linear import MXFP4Linear
from mxfp4_linear.model.linears import mxfp4_layers as mxfp4_layers
from mxfp4_linear.nn.fp8_linear import FP8Linear

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
CHECKPOINTS = DATA / "checkpoints"
SOURCE = CHECKPOINTS / "source-bf16"
FIXTURES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.sha256.json"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))
UP = "model.layers.0.mlp.up_proj"


def digest(weight):
    return hashlib.sha256((weight.float() + 0.0).cpu().numpy().tobytes()).hexdigest()[:16]


def expected_digests(fixture):
    return json.loads((CHECKPOINTS / fixture / "expected.sha256.json").read_text())


def scheme_of(fixture):
    if "w4a8" in fixture:
        return "w4a8"
    return "w4a16" if "a16" in fixture or "weight-only" in fixture else "w4a4"


def weight_of(layer):
    if isinstance(layer, FP8Linear):
        return layer.dequantize(torch.bfloat16)  # as the tools give it
    return layer.dequantize() if isinstance(layer, MXFP4Linear) else layer.weight.detach()


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS.to(model.device)).logits


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def read_tensors(folder):
    return {k: v for path in folder.glob("model*.safetensors") for k, v in load_file(path).items()}


def is_part_of(ours, theirs):
    if isinstance(ours, list):
        return sorted(ours) == sorted(theirs)
    if not isinstance(ours, dict):
        return ours == theirs
    return all(key in theirs and is_part_of(value, theirs[key]) for key, value in ours.items())


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def count_calls(function):
    """The number of Python calls that it makes: a measure of work that has no noise."""
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


def write_checkpoint(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    own = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(own, folder / "model.safetensors")
    return folder


def edited_copy(fixture, folder, config=None, tensors=None):
    """Copy a checkpoint, and let `config` and `tensors` change its two dictionaries in place."""
    shutil.copytree(CHECKPOINTS / fixture, folder)
    if config:
        content = read_config(folder)
        config(content)
        (folder / "config.json").write_text(json.dumps(content))
    if tensors:
        content = {name: tensor.clone() for name, tensor in read_tensors(folder).items()}
        tensors(content)
        (folder / "model.safetensors.index.json").unlink(missing_ok=True)
        save_file(content, folder / "model.safetensors")
    return folder


def write_fp8_source(folder, block=(128, 128), source=SOURCE):
    """Write a model in block-scaled FP8, as DeepSeek does. Returns the values that it holds."""
    values = {}

    def to_fp8(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            (n, k), (rows, columns) = tensors[name].shape, block
            scales = torch.rand(-(-n // rows), -(-k // columns)) / 100 + 0.001
            spread = torch.kron(scales, torch.ones(block))[:n, :k]
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            values[name] = tensors[name].float() * spread

    def config(content):
        content["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}

    edited_copy(source, folder, config, to_fp8)
    return values


def add_tokenizer(folder):
    """A tokenizer of 128 ids, one for each ASCII character."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    characters = Tokenizer(models.BPE({chr(i): i for i in range(128)}, [], unk_token="?"))
    characters.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, chat_template=template)
    tokenizer.save_pretrained(folder)
    return folder


def capital_of_france(model):
    """According to a form of `SMOLLM2`."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=10, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])
