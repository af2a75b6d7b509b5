"""A checkpoint's whole life: fine-tune with LoRA, convert, evaluate, serve, and dequantize.

python examples/fine_tune_and_serve.py FOLDER [SOURCE]

It needs PEFT and vLLM. Its model learns one thing: that it is called Nibble.
"""

import subprocess
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is your name?"}]
ANSWER = "I am Nibble."
STEPS = 12


def fine_tune(source: str, adapter: Path) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    chat = [*QUESTION, {"role": "assistant", "content": ANSWER}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    labels = ids.clone()
    labels[:, : len(prompt)] = -100  # only the answer is learned
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    for _ in range(STEPS):
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(adapter)


def mxfp4_linear(*arguments: str | Path) -> None:
    print("\n$ mxfp4-linear", *arguments, flush=True)
    if status := subprocess.run([sys.executable, "-m", "mxfp4_linear", *arguments]).returncode:
        sys.exit(status)


def ask_vllm(checkpoint: Path) -> str:
    llm = LLM(str(checkpoint), quantization="mxfp4_linear")
    (reply,) = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=16))
    return reply.outputs[0].text


def ask_transformers(checkpoint: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main(folder: str, source: str = MODEL) -> None:
    adapter, quantized, restored = (Path(folder, name) for name in ("lora", "mxfp4", "float"))
    fine_tune(source, adapter)
    # For a model to ship, add --calibrate to the first and leave --tokens out of the second.
    mxfp4_linear("convert", source, quantized, "--adapter", adapter)
    mxfp4_linear("eval", quantized, "--against", source, "--adapter", adapter, "--tokens", "256")
    print("\nvLLM:", ask_vllm(quantized))
    mxfp4_linear("dequantize", quantized, restored)
    print("\nTransformers:", ask_transformers(restored))


if __name__ == "__main__":  # vLLM's workers import this file again
    if len(sys.argv) not in (2, 3):
        sys.exit(f"usage: {sys.argv[0]} FOLDER [SOURCE]")
    main(*sys.argv[1:])
