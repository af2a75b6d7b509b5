"""What `make demo` runs: calibrate a chat model on its own text, load it, and ask it things.

python examples/demo.py [SOURCE]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding, PreTrainedModel
from transformers.utils import logging

from mxfp4_linear import MXFP4Linear, load_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = ("--calibrate",)
SHORTCUT = ("--calibration-tokens", "4096")  # half of the usual, for the sake of small CPUs
QUESTIONS = ("What is the capital of France?", "Why do plants need sunlight?")


def ask(model: PreTrainedModel, prompt: BatchEncoding) -> tuple[torch.Tensor, float]:
    """Return the reply, and its tokens a second."""
    model.generate(**prompt, max_new_tokens=2, do_sample=False)  # the first call builds the kernels
    started = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False).cpu()
    reply = tokens[0, prompt["input_ids"].shape[1] :]
    return reply, len(reply) / (time.perf_counter() - started)


def answer(checkpoint: Path, source: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokenizer = load_model(checkpoint, device), AutoTokenizer.from_pretrained(checkpoint)
    original = AutoModelForCausalLM.from_pretrained(source, dtype=model.dtype).to(device)
    layers = [module for module in model.modules() if isinstance(module, MXFP4Linear)]
    backends = ", ".join(sorted({layer.plan(tokens=1).backend for layer in layers}))
    print(f"\n{layers[0].scheme} on {device}, backend: {backends}")

    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        (reply, rate), (_, source_rate) = ask(model, prompt), ask(original, prompt)
        print(f"\n> {question}\n{tokenizer.decode(reply, skip_special_tokens=True)}")
        print(f"({rate:.0f} tokens a second; the source writes {source_rate:.0f})", flush=True)


def main(source: str = MODEL) -> None:
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch, "mxfp4")
        arguments = ["convert", source, str(checkpoint), *RECIPE, *SHORTCUT]
        print("$ mxfp4-linear", *arguments, flush=True)
        if status := subprocess.run([sys.executable, "-m", "mxfp4_linear", *arguments]).returncode:
            sys.exit(status)
        answer(checkpoint, source)
    print(f"\nFor a checkpoint to keep, leave out {SHORTCUT[0]}. See docs/accuracy.md.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
