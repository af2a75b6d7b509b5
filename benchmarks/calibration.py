"""Estimate the time of `convert --calibrate` for a large model's shape.

python benchmarks/calibration.py llama      # Llama-3-8B
python benchmarks/calibration.py moe        # Qwen3-30B-A3B

The real command runs once, on random weights with a few blocks, and its progress reports time its
stages. Each stage is then scaled to the whole model, erring on the slow side:

- Starting Python's libraries and the GPU, and the check against RTN, count once.
- Loading the model to generate with, and finishing the result, are scaled by their bytes.
- Generating, the forward pass of the gradients, and writing the layers are scaled by the blocks, as
  if the embeddings and the head took no time.
- The backward pass and the fitting count their first block as it was, with the set-up, and every
  other as the slowest of the rest.

The source is in the page cache. The command reads it four times, so add that for a slow disk.
"""

import argparse
import json
import math
import multiprocessing
import resource
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from unittest import mock

from random_models import COMMON, MODELS, random_checkpoint, weight_shapes

BLOCKS = {"llama": 32, "moe": 48, "llama-70b": 80}


def config_of(model, blocks):
    return COMMON | MODELS[model] | {"num_hidden_layers": blocks}


def write_source(config, folder):
    import torch
    from safetensors.torch import save_file

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    tensors = {  # with noise, or they would be MXFP4 already
        name: tensor.addcmul(tensor, torch.randn_like(tensor), value=0.2).cpu()
        for name, tensor in random_checkpoint(config, False, device)
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def timed_command(source, destination):
    """Return the seconds from the start to each progress report, by stage."""
    started, times = time.perf_counter(), defaultdict(list)

    def note(stage):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times[stage].append(time.perf_counter() - started)

    @contextmanager
    def noting(description, is_shown):
        with progress_bar(description, is_shown) as show:

            def progress(done, total, stage=description):
                note(stage)
                show(done, total, stage)

            yield progress

    import torch
    import transformers

    import mxfp4_linear.calibration.streamed  # noqa: F401
    from mxfp4_linear import cli
    from mxfp4_linear.cli._display import progress_bar

    getattr(transformers, json.loads((source / "config.json").read_text())["architectures"][0])
    note("Started")
    with mock.patch("mxfp4_linear.cli.convert.progress_bar", noting):
        cli.build_app()(
            ["convert", str(source), str(destination), "--calibrate"], standalone_mode=False
        )
    note("Ended")
    return times


def stages(times, model, few):
    """Yield each one's name, its seconds, and those estimated for the whole model."""
    whole = BLOCKS[model]
    small, large = (dict(weight_shapes(config_of(model, blocks))) for blocks in (few, whole))
    last_layer = times["Converting"][sum(name.endswith("_proj") for name in small) - 1]

    def growth(layer_bits):
        def bits(shapes):
            return sum(
                math.prod(shape) * (layer_bits if name.endswith("_proj") else 16)
                for name, shape in shapes.items()
            )

        return bits(large) / bits(small)

    def scaled(name, start, end, factor=1):
        return name, end - start, (end - start) * factor

    def by_block(name, start, ends):
        first, *rest = (end - before for before, end in pairwise([start, *ends]))
        return name, ends[-1] - start, first + (whole - 1) * max(rest)

    (started,), (ended,) = times["Started"], times["Ended"]
    text, gradients, fits = times["Generating text"], times["Measuring gradients"], times["Fitting"]
    yield scaled("Starting", 0, started)
    yield scaled("Loading", started, text[0], growth(16))
    yield scaled("Generating text", text[0], text[-1], whole / few)
    yield scaled("Gradients, forward", text[-1], gradients[few - 1], whole / few)
    yield by_block("Gradients, back", gradients[few - 1], gradients[few:])
    yield by_block("Fitting", gradients[-1], fits)
    yield scaled("Checking", fits[-1], times["Converting"][0])
    yield scaled("Writing the layers", times["Converting"][0], last_layer, whole / few)
    yield scaled("Finishing the result", last_layer, ended, growth(4.25))


def report(times, model, few):
    import torch

    rows = list(stages(times, model, few))
    rows.append(("All", *map(sum, list(zip(*rows, strict=True))[1:])))
    print(f"| Stage | {few} blocks, measured | {BLOCKS[model]} blocks, estimated |\n|---|---|---|")
    for name, measured, estimated in rows:
        print(f"| {name} | {measured:.1f} s | {estimated:.0f} s |")
    peaks = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB on the host"
    where = "CPU"
    if torch.cuda.is_available():
        where = torch.cuda.get_device_name()
        peaks += f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB on the GPU"
    print(f"{where}: about {rows[-1][2] / 60:.1f} minutes. Peaks with {few} blocks: {peaks}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=BLOCKS)
    parser.add_argument("--blocks", type=int, default=4, help="that the command runs on")
    parser.add_argument("--folder", help="for the source and the result")
    options = parser.parse_args()
    if options.blocks < 2:
        parser.error("--blocks must be 2 or more, since the first also takes the set-up")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        source = Path(folder, "source")
        # Apart, so that the command starts cold and the peaks are its own.
        writer = multiprocessing.Process(
            target=write_source, args=(config_of(options.model, options.blocks), source)
        )
        writer.start()
        writer.join()
        if writer.exitcode:
            sys.exit("the source could not be written")
        report(timed_command(source, Path(folder, "out")), options.model, options.blocks)


if __name__ == "__main__":
    main()
