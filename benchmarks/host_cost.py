"""What the host pays: start-up for a Llama-3-8B-shaped model, and one eager call.

XDG_CACHE_HOME=$(mktemp -d) python benchmarks/host_cost.py    # from a cold kernel cache
"""

import statistics
import time

import torch
from torch import nn

from mxfp4_linear import MXFP4Linear, warm_up
from mxfp4_linear.bench.shapes import LLAMA_3_8B
from mxfp4_linear.operation import SCHEMES

CALLS = 200  # few enough that the launch queue never fills


def host_microseconds(layer, x):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        layer(x)
    return (time.perf_counter() - started) / CALLS * 1e6


@torch.inference_mode()
def main():
    print(torch.cuda.get_device_name())
    options = {"bias": False, "device": "cuda", "dtype": torch.bfloat16}
    layers = {"nn.Linear": nn.Linear(4096, 4096, **options)}
    for scheme in SCHEMES:
        shapes = {(shape.k, shape.n) for shape in LLAMA_3_8B}
        model = nn.ModuleList(MXFP4Linear(*shape, scheme=scheme, **options) for shape in shapes)
        started = time.perf_counter()
        warm_up(model)
        print(f"warm_up, {scheme}, every token count: {time.perf_counter() - started:.1f} s")
        layers[scheme] = MXFP4Linear.from_linear(layers["nn.Linear"], scheme)
    for tokens in (1, 16, 64, 1024):
        x = torch.randn(tokens, 4096, device="cuda", dtype=torch.bfloat16)
        rounds = [[host_microseconds(layer, x) for layer in layers.values()] for _ in range(9)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        cells = (f"{name} {median:.1f}" for name, median in zip(layers, medians, strict=True))
        print(f"µs a call, {tokens} tokens:", ", ".join(cells))


if __name__ == "__main__":
    main()
