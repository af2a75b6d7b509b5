"""What the host pays: start-up for a Llama-3-8B-shaped model, and one eager call.

XDG_CACHE_HOME=$(mktemp -d) python benchmarks/host_cost.py [SCHEME ...]   # from a cold kernel cache
"""

import random
import statistics
import sys
import time

import torch
from torch import nn

from mxfp4_linear import MXFP4Linear, warm_up
from mxfp4_linear.bench.shapes import LLAMA_3_8B
from mxfp4_linear.operation import SCHEMES

CALLS, ROUNDS = 128, 9  # few enough calls that the launch queue never fills
LAYERS = 32  # of one shape, as in a model
CHANGING = range(520, 1600)  # as in a server's mixed steps


def host_microseconds(layers, inputs):
    """Each input goes through all layers."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    for x in inputs:
        for layer in layers:
            layer(x)
    return (time.perf_counter() - started) / CALLS * 1e6


@torch.inference_mode()
def main(schemes=SCHEMES):
    print(torch.cuda.get_device_name())
    options = {"bias": False, "device": "cuda", "dtype": torch.bfloat16}
    models = {"nn.Linear": [nn.Linear(4096, 4096, **options) for _ in range(LAYERS)]}
    for scheme in schemes:
        shapes = {(shape.k, shape.n) for shape in LLAMA_3_8B}
        model = nn.ModuleList(MXFP4Linear(*shape, scheme=scheme, **options) for shape in shapes)
        started = time.perf_counter()
        warm_up(model)
        print(f"warm_up, {scheme}, every token count: {time.perf_counter() - started:.1f} s")
        models[scheme] = [MXFP4Linear(4096, 4096, scheme=scheme, **options) for _ in range(LAYERS)]
    x, steps = torch.randn(CHANGING.stop, 4096, device="cuda").bfloat16(), CALLS // LAYERS
    loads = {f"{tokens} tokens": [tokens] * ROUNDS * steps for tokens in (1, 16, 64, 1024)}
    loads["a new token count in each step"] = random.Random(0).sample(CHANGING, ROUNDS * steps)
    for load, counts in loads.items():
        inputs = ([x[:tokens] for tokens in counts[first::ROUNDS]] for first in range(ROUNDS))
        rounds = [[host_microseconds(model, each) for model in models.values()] for each in inputs]
        medians = map(statistics.median, zip(*rounds, strict=True))
        cells = (f"{name} {median:.1f}" for name, median in zip(models, medians, strict=True))
        print(f"µs a call, {load}:", ", ".join(cells))


if __name__ == "__main__":
    main(sys.argv[1:] or SCHEMES)
