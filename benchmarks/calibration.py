"""Estimate the time and memory of `convert --calibrate` for a large model's shape.

python benchmarks/calibration.py llama      # Llama-3-8B
python benchmarks/calibration.py moe        # Qwen3-30B-A3B

The real command runs on random weights with few blocks, and again with twice as many. The time for
the whole model is on the line through those two. The sources take up to 11 GB of `--folder`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from random_models import COMMON, MODELS, random_checkpoint
from safetensors.torch import save_file

BLOCKS = {"llama": 32, "moe": 48, "llama-70b": 80}


def write_source(config, folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensors = {name: tensor.cpu() for name, tensor in random_checkpoint(config, False, device)}
    torch.cuda.empty_cache()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def measure(config, parent):
    """Return the command's seconds, and its peak on the host in bytes."""
    with tempfile.TemporaryDirectory(dir=parent) as name:
        write_source(config, source := Path(name, "source"))
        arguments = ["convert", source, Path(name, "out"), "--calibrate"]
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "mxfp4_linear", *arguments])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the conversion failed")
        return time.perf_counter() - started, usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=BLOCKS)
    parser.add_argument("--blocks", type=int, default=4, help="in the smaller of the two runs")
    parser.add_argument("--folder", help="for the sources and the results")
    options = parser.parse_args()
    few, whole, times = options.blocks, BLOCKS[options.model], []
    for blocks in (few, 2 * few):
        config = COMMON | MODELS[options.model] | {"num_hidden_layers": blocks}
        seconds, peak = measure(config, options.folder)
        print(f"{blocks} blocks: {seconds:.0f} s, and {peak / 1e9:.1f} GB on the host", flush=True)
        times.append(seconds)
    each = (times[1] - times[0]) / few
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    minutes = (times[0] + each * (whole - few)) / 60
    print(f"{where}: {each:.1f} s a block, so about {minutes:.1f} minutes for {whole}")


if __name__ == "__main__":
    main()
