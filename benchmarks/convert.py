"""Time and peak memory of `mxfp4-linear convert`, as whole processes on the CPU.

python benchmarks/convert.py compare SOURCE --peer-python PYTHON   # against llm-compressor
python benchmarks/convert.py scale --gigabytes 1 2 4               # on generated checkpoints
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PEER = (
    "import sys; from llmcompressor import model_free_ptq; "
    "model_free_ptq(sys.argv[1], sys.argv[2], scheme='MXFP4', device='cpu', "
    "ignore=['lm_head', 'model.embed_tokens'])"
)
OURS = [sys.executable, "-m", "mxfp4_linear", "convert", "--device", "cpu"]


class Usage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return "{:7.2f} s wall {:7.2f} s CPU {:7.0f} MB".format(*self)


def measure(command: list[str], source: Path) -> Usage:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen([*command, source, Path(scratch, "out")], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(log.read())
    return Usage(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def compare(source: str, peer_python: str, repeats: int) -> None:
    from huggingface_hub import snapshot_download

    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "model*.safetensors"])
    commands = {"mxfp4-linear": OURS, "llm-compressor": [peer_python, "-c", PEER]}
    runs = {name: [] for name in commands}
    for _ in range(1 + repeats):  # in turns, so that both meet the same load
        for name, command in commands.items():
            runs[name].append(measure(command, Path(source)))
    # The first turn only warms the caches.
    ours, peer = (Usage(*map(statistics.median, zip(*r[1:], strict=True))) for r in runs.values())
    print(f"mxfp4-linear   {ours}\nllm-compressor {peer}")
    print(
        "ratio          " + "".join(f"{a / b:7.2f}       " for a, b in zip(ours, peer, strict=True))
    )


def generate(folder: Path, gigabytes: float) -> None:
    """One file of random bf16 layers, the largest of them a fifth of it."""
    import torch

    from mxfp4_linear.checkpoints.files.shards import TensorFileWriter
    from mxfp4_linear.checkpoints.files.tensor_files import TensorSpec

    rows = (torch.randn(2048, 4096) * 0.02).bfloat16()
    repeats = max(round(gigabytes * 1e9 / rows.nbytes / 20), 1)
    counts = {f"model.layers.{i}.mlp.up_proj.weight": repeats for i in range(16)}
    counts["model.embed_tokens.weight"] = 4 * repeats
    specs = {name: TensorSpec(rows.dtype, (n * len(rows), 4096)) for name, n in counts.items()}
    file = TensorFileWriter(folder / "model.safetensors", specs)
    for name, count in counts.items():
        for _ in range(count):
            file.append(name, rows)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))


def scale(sizes: list[float]) -> None:
    for gigabytes in sizes:
        folder = Path(tempfile.mkdtemp())
        try:
            # In a process of its own, because a child's peak memory starts from its parent's.
            subprocess.run(
                [sys.executable, __file__, "generate", folder, str(gigabytes)], check=True
            )
            size = (folder / "model.safetensors").stat().st_size / 1e9
            print(f"{size:5.2f} GB {measure(OURS, folder)}", flush=True)
        finally:
            shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    comparing = commands.add_parser("compare")
    comparing.add_argument("source")
    comparing.add_argument("--peer-python", required=True, help="a Python with llmcompressor")
    comparing.add_argument("--repeats", type=int, default=3)
    comparing.set_defaults(run=lambda a: compare(a.source, a.peer_python, a.repeats))
    scaling = commands.add_parser("scale")
    scaling.add_argument("--gigabytes", type=float, nargs="+", default=[1, 2, 4])
    scaling.set_defaults(run=lambda a: scale(a.gigabytes))
    generating = commands.add_parser("generate")
    generating.add_argument("folder", type=Path)
    generating.add_argument("gigabytes", type=float)
    generating.set_defaults(run=lambda a: generate(a.folder, a.gigabytes))
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
