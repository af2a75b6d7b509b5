"""Convert a checkpoint with the command line, load it and generate.

python examples/convert_and_generate.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-mxfp4
"""

import subprocess
import sys

import torch
from transformers import AutoTokenizer

from mxfp4_linear import load_model

if len(sys.argv) != 3:
    sys.exit(f"usage: {sys.argv[0]} SOURCE DESTINATION")
source, destination = sys.argv[1:]

# The same as `mxfp4-linear convert SOURCE DESTINATION`.
command = [sys.executable, "-m", "mxfp4_linear", "convert", source, destination]
if status := subprocess.run(command).returncode:
    sys.exit(status)

model = load_model(destination, device="cuda" if torch.cuda.is_available() else "cpu")
tokenizer = AutoTokenizer.from_pretrained(destination)
prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
