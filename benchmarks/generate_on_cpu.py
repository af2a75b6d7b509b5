"""Tokens a second of a model on the CPU, in bfloat16 and in MXFP4, taking turns.

python benchmarks/generate_on_cpu.py MODEL [MODEL ...]
"""

import statistics
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mxfp4_linear import quantize_model
from mxfp4_linear.kernels.cpu.library import cpu_information
from mxfp4_linear.kernels.runtime.timing import host_seconds

PROMPT, NEW_TOKENS, ROUNDS = "Why do plants need sunlight? Plants need sunlight because", 32, 5


def rate(model, prompt):
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return NEW_TOKENS / host_seconds(lambda: model.generate(**prompt, **lengths, do_sample=False))


def main(names):
    print(f"{cpu_information('model name')}, {torch.get_num_threads()} thread(s)")
    for name in names:
        prompt = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
        models = [
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16) for _ in range(2)
        ]
        quantize_model(models[1])
        _warm_up, *rounds = ([rate(model, prompt) for model in models] for _ in range(ROUNDS + 1))
        source, ours = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name}: bfloat16 {source:.1f}, MXFP4 {ours:.1f} tokens/s, {ours / source:.2f} times"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
