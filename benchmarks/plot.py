"""Plot speed-up over bf16 against token count, for Llama-3's layers. publish.py calls it."""

from statistics import geometric_mean

import matplotlib.pyplot as plt

from mxfp4_linear.bench.shapes import LLAMA_3_8B, LLAMA_3_70B

MODELS = {"Llama-3-8B": LLAMA_3_8B, "Llama-3-70B": LLAMA_3_70B}
STYLES = {
    "w4a8": {"color": "#7048e8", "marker": "o"},
    "w4a16": {"color": "#0b63ce", "marker": "o"},
    "w4a4": {"color": "#d9480f", "marker": "o"},
    "Humming W4A8": {"color": "#444444", "marker": "^", "label": "Humming W4A8 (stock vLLM)"},
    "Humming W4A16": {"color": "#999999", "marker": "s"},
    "plain read": {"color": "#2b8a3e", "linestyle": "--", "label": "only reading the weights"},
}


def plot(report, destination):
    times = {
        (row["contender"], row["m"], row["n"], row["k"]): row["microseconds"]
        for row in report["results"]
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speedup"})
    figure, panels = plt.subplots(1, len(MODELS), figsize=(10, 4.5), layout="constrained")
    for axes, (model, shapes) in zip(panels, MODELS.items(), strict=True):
        tokens = sorted({shape.m for shape in shapes})
        for name, style in STYLES.items():
            if all((each, *shape) in times for shape in shapes for each in (name, "bf16")):
                ratios = {shape: times["bf16", *shape] / times[name, *shape] for shape in shapes}
                means = [geometric_mean(ratios[s] for s in shapes if s.m == m) for m in tokens]
                axes.plot(tokens, means, **{"label": name} | style)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", ylim=(0, 4.2), xlabel="tokens", title=f"{model}'s linear layers")
        axes.set_xticks(tokens, map(str, tokens))
        axes.minorticks_off()
    panels[0].set_ylabel(f"speed-up over bf16 cuBLAS on {report['device']}")
    panels[0].legend(frameon=False, loc="upper right")
    figure.savefig(destination, metadata={"Date": None})
