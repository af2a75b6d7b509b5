"""Estimate `convert --calibrate` of Llama-3-8B from one block with random weights, on a GPU.

python benchmarks/calibration.py

Reading the source, building the model and writing the checkpoint are not timed. As in `convert`,
the model waits on the host, and its embeddings and its output head's gradients are counted once.
"""

import copy
import itertools
import math
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from mxfp4_linear.calibration.data.generation import generate_text
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.calibration.fitting import fit_blocks
from mxfp4_linear.operation import Operation

BLOCKS = 32
SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
SEQUENCES, LENGTH = 64, 896  # what calibration chooses for this width
ROWS_AT_ONCE, TIMED_STEPS = 64, 32


def random_model(blocks, shape, device):
    config = LlamaConfig(
        **shape, num_hidden_layers=blocks, num_key_value_heads=8, vocab_size=128_256
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def seconds_to_write(model):
    """Time the steps of a short text. Later steps read a longer cache, and may take longer."""
    times = []
    encoder, tokens = Encoder(model.config, lambda: None, ""), ROWS_AT_ONCE * TIMED_STEPS
    generate_text(
        encoder, tokens, 0, lambda *_: times.append(time.perf_counter()), model, TIMED_STEPS
    )
    step = statistics.median(after - before for before, after in itertools.pairwise(times))
    return step * LENGTH * math.ceil(SEQUENCES / ROWS_AT_ONCE)


def seconds_to_fit(model, sequences, device):
    """Return the time that each block takes, and that of the steps which are taken once."""
    model.model.layers = model.model.layers[:1]
    block = copy.deepcopy(model.model.layers[0]).to(device)
    model.to("cpu", torch.float32)
    starts, ends = [], []  # of the block's turns: forward, back, and to be fitted

    def now():
        if block.mlp.up_proj.weight.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def take_block(_):
        starts.append(now())
        return copy.deepcopy(block).float()

    paths = [p for p, m in block.named_modules(prefix="model.layers.0") if p.endswith("_proj")]
    operations = dict.fromkeys(paths, Operation.named("w4a8", rotate=True))
    vectors = {path: p.dtype for path, p in model.named_parameters() if p.ndim == 1}
    started = now()
    list(
        fit_blocks(model, operations, vectors, sequences, take_block, lambda *_: ends.append(now()))
    )
    ends.append(now())
    each = sum(end - start for start, end in zip(starts, ends, strict=True))
    return each, ends[-1] - started - each


@torch.no_grad()
def main():
    model = random_model(BLOCKS, SHAPE, "cuda")
    writing = seconds_to_write(model)
    print(f"{torch.cuda.get_device_name()}: writing the text, at least {writing:.0f} s", flush=True)
    sequences = list(torch.randint(128_256, (SEQUENCES, LENGTH)).split(1))
    block, once = seconds_to_fit(model, sequences, "cuda")
    print(f"The embeddings and the output head's gradients: {once:.1f} s")
    print(f"Fitting one block to {SEQUENCES * LENGTH:,} tokens: {block:.1f} s")
    print(f"{BLOCKS} blocks and the rest: {(BLOCKS * block + once + writing) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
