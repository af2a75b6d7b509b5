"""Plot one model's results from compare_in_vllm.py. publish.py calls it."""

from statistics import median

import matplotlib.pyplot as plt

STYLES = {
    "stock": {"label": "stock MXFP4", "color": "#adb5bd"},
    "fp8": {"label": "FP8", "color": "#5c6770"},
    "w4a8": {"label": "mxfp4_linear w4a8", "color": "#7048e8"},
}
WIDTH = 0.27


def plot(cases, destination):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speedup"})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    figure, (load, busy) = plt.subplots(
        1, 2, figsize=(10, 3.8), width_ratios=(2, 3), layout="constrained"
    )
    stock = cases["stock"]["steps"]
    for place, (name, style) in enumerate(STYLES.items()):
        rates, steps = cases[name]["tokens_per_second"], cases[name]["steps"]
        bar = load.bar(place, median(rates), 0.7, color=style["color"])
        load.bar_label(bar, fmt="{:,.0f}", label_type="center", color="white" if place else "black")
        ratios = [stock[batch]["busy_ms"] / steps[batch]["busy_ms"] for batch in stock]
        places = [index + (place - 1) * WIDTH for index in range(len(stock))]
        busy.bar_label(busy.bar(places, ratios, WIDTH, **style), fmt="{:.2f}", fontsize=9)
    load.set(title="Mixed load, by the wall clock", ylabel="tokens a second")
    load.set_xticks(range(len(STYLES)), [style["label"] for style in STYLES.values()])
    busy.set(title="Single steps, by the card's busy time", ylabel="speed-up", ylim=(0, 1.7))
    busy.set_xticks(range(len(stock)), [f"batch {b}" if b.isdigit() else b for b in stock])
    busy.legend(frameon=False, ncols=len(STYLES), loc="upper center")
    figure.suptitle(f"Llama-3-8B's shape in vLLM, on an {cases['stock']['device']}")
    figure.savefig(destination, metadata={"Date": None})
