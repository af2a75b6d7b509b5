"""What the releases' files were made from, and how their outputs are taken."""

import gzip
import io
from pathlib import Path

import torch

FIRST, SECOND = (Path(__file__).parent / name for name in ("first", "second"))
TOKENS = torch.tensor([[5, 97, 31, 64, 12, 110]])
INPUT = torch.sin(torch.arange(3 * 64.0) ** 2).view(3, 64)
ROUTING = torch.tensor([[0, 1], [1, 2], [2, 0]]), torch.tensor([[0.75, 0.25]]).expand(3, 2)

# The folder, its source, and `convert`'s options.
CONVERSIONS = {
    "quark-w4a4": ("dense", []),
    "quark-w4a16": ("dense", ["--scheme", "w4a16", "--ignore", "o_proj"]),
    "ct-w4a4": ("dense", ["--format", "compressed-tensors"]),
    "ct-w4a16": ("dense", ["--format", "compressed-tensors", "--scheme", "w4a16"]),
    "rotated": ("dense", ["--rotate"]),
    "moe-quark": ("qwen3-moe", []),
    "moe-ct": ("mixtral", ["--format", "compressed-tensors", "--scheme", "w4a16"]),
}
W4A8 = ["--scheme", "w4a8"]
SECOND_CONVERSIONS = {
    "w4a8": ("dense", W4A8),
    "mixed": ("dense", [*W4A8, "--scheme-for", "down_proj=w4a16", "--scheme-for", "lm_head=w4a4"]),
    "recipe": ("dense", [*W4A8, "--rotate", "--calibrate", "--calibration-tokens", "512"]),
    "rotated-quark": ("dense", [*W4A8, "--rotate", "--format", "quark"]),
    "moe-w4a8": ("qwen3-moe", [*W4A8, "--rotate"]),
    "moe-biased": ("gpt-oss", W4A8),
}
LAYERS = {
    "layer-w4a4": {"scheme": "w4a4"},
    "layer-w4a16": {"scheme": "w4a16"},
    "layer-rotated": {"scheme": "w4a4", "rotate": True},
}
SECOND_LAYERS = {"layer-static": {"scheme": "w4a8", "rotate": True}}
EXPERTS = {
    "experts": {"scheme": "w4a16"},
    "experts-static": {"scheme": "w4a8", "activation": "gpt-oss", "rotate": True},
}
# The adapter, the checkpoint that it was made on, and the layers that carry it.
ADAPTERS = {
    "lora": ("quark-w4a16", "all-linear"),
    "lora-experts": ("moe-ct", r".*(q_proj|experts\.\d\.(up|down)_proj)"),
}
SECOND_ADAPTERS = {
    "lora-calibrated": ("recipe", ["q_proj"]),
    "lora-all": ("moe-w4a8", "all-linear"),
}


@torch.no_grad()
def output_of(module):
    if hasattr(module, "transformer_blocks"):
        states = INPUT[None, :, :32], INPUT[None, :2, 32:], INPUT[:1, :32], torch.tensor([0.5])
        return module(*states, torch.zeros(3, 3), torch.zeros(2, 3)).sample
    if hasattr(module, "config"):
        return module(input_ids=TOKENS).logits
    return module(INPUT, *ROUTING) if hasattr(module, "num_experts") else module(INPUT)


def opened(path):
    """Pickles hold padded weights, which are mostly zeros, so they are kept compressed."""
    return io.BytesIO(gzip.decompress(Path(f"{path}.gz").read_bytes()))
