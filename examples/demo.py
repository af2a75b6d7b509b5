"""What `make demo` runs: convert a chat model, load it, and generate under both schemes.

python examples/demo.py [SOURCE]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer
from transformers.utils import logging

from mxfp4_linear import MXFP4Linear, load_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def answer(checkpoint: Path, scheme: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = load_model(checkpoint, device=device, scheme=scheme)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    ).to(device)

    started = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    seconds = time.perf_counter() - started

    reply = tokens[0, prompt["input_ids"].shape[1] :]
    layers = [module for module in model.modules() if isinstance(module, MXFP4Linear)]
    backends = ", ".join(sorted({layer.plan(tokens=1).backend for layer in layers}))
    print(f"\n{scheme} on {device}, backend: {backends} ({len(reply)} tokens in {seconds:.1f} s)")
    print(f"> {QUESTION}\n{tokenizer.decode(reply, skip_special_tokens=True)}", flush=True)


def main(source: str = MODEL) -> None:
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch, "mxfp4")
        print(f"$ mxfp4-linear convert {source} {checkpoint}", flush=True)
        command = [sys.executable, "-m", "mxfp4_linear", "convert", source, checkpoint]
        if status := subprocess.run(command).returncode:
            sys.exit(status)
        for scheme in ("w4a16", "w4a4"):  # the weights are the same under both
            answer(checkpoint, scheme)
    print("\nPlain rounding is hard on so small a model. docs/accuracy.md shows how to do better.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
