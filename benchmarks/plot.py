"""Plot speed-up over bf16 against token count, for Llama-3-8B's four layers. Needs matplotlib.

mxfp4-linear bench --json > bench.json
python benchmarks/plot.py bench.json docs/speedup.svg
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

from mxfp4_linear.benchmarking.shapes import LLAMA_3_8B

STYLES = {
    "w4a16": {"color": "#0b63ce", "marker": "o"},
    "w4a4": {"color": "#d9480f", "marker": "o"},
    "w4a16, no overlap": {"color": "#0b63ce", "linestyle": ":"},
    "w4a4, no overlap": {"color": "#d9480f", "linestyle": ":"},
    "Humming W4A16": {"color": "#555555", "marker": "s"},
    "Humming W4A8": {"color": "#999999", "marker": "^"},
    "plain read": {"color": "#2b8a3e", "linestyle": "--", "label": "only reading the weights"},
}


def main(source, destination):
    report = json.loads(Path(source).read_text())
    times = {
        (row["contender"], row["m"], row["n"], row["k"]): row["microseconds"]
        for row in report["results"]
    }
    tokens = sorted({shape.m for shape in LLAMA_3_8B})

    def speedup(name, m):
        shapes = (shape for shape in LLAMA_3_8B if shape.m == m)
        return geometric_mean(times["bf16", *shape] / times[name, *shape] for shape in shapes)

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for name, style in STYLES.items():
        if (name, *LLAMA_3_8B[0]) in times:
            axes.plot(tokens, [speedup(name, m) for m in tokens], **{"label": name} | style)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", ylim=(0, 4.2), xlabel="tokens", ylabel="speed-up over bf16 cuBLAS")
    axes.set_xticks(tokens, map(str, tokens))
    axes.minorticks_off()
    axes.set_title(f"Llama-3-8B's linear layers on {report['device']}")
    axes.legend(frameon=False)
    figure.savefig(destination, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
