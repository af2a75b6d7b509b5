"""Make the tables of docs/performance.md and results/h200.md, and the plot.

    python benchmarks/publish.py

It reads one run of `bench` and one of compare_in_vllm.py, from results/. Each table replaces what
stands between `<!-- table: NAME -->` and `<!-- end -->`. The plot needs matplotlib.
"""

import json
import re
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from mxfp4_linear.bench.results import PARTS, by_token_range, shape_of, speedup
from mxfp4_linear.bench.shapes import (
    CONTEST,
    LLAMA_3_8B,
    LLAMA_3_70B,
    ExpertShape,
    Shape,
    StepShape,
)
from mxfp4_linear.operation import SCHEMES

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = (ROOT / "docs" / "performance.md", RESULTS / "h200.md")
MARKED = re.compile(r"(<!-- table: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)

STOCK, FP8 = "Humming W4A8", "cuBLAS FP8"
CASES = {"stock": "Stock MXFP4", "fp8": "FP8", "w4a8": "`w4a8`"}
MODELS = {
    "llama": "Llama-3-8B",
    "llama-70b": "Llama-3-70B, 24 blocks",
    "moe": "Qwen3-30B-A3B, 12 blocks",
}
BENCHMARK_SET = {*CONTEST, *LLAMA_3_8B, *LLAMA_3_70B}
# The kind of shape, and which of those shapes belong.
GROUPS = {
    "Layers": (Shape, lambda shape: shape in BENCHMARK_SET),
    "Other layers": (Shape, lambda shape: shape not in BENCHMARK_SET),
    "Steps": (StepShape, lambda shape: True),
    "Experts": (ExpertShape, lambda shape: True),
}


def rows_of(report, group):
    kind, belongs = GROUPS[group]
    rows = PARTS[kind].section_of(report)["results"]
    return kind, [row for row in rows if belongs(shape_of(row, kind))]


def in_vllm(model, report):
    cases, names = report["vllm"][model], list(CASES)
    ratios = (f"`w4a8` over {name.replace('fp8', 'FP8')}" for name in names[:-1])
    yield [MODELS[model], *CASES.values(), *ratios]
    if all(rates := [cases[name]["tokens_per_second"] for name in names]):
        ratios = (f"{median(rates[-1]) / median(each):.2f}" for each in rates[:-1])
        yield ["Mixed load, tokens a second", *map(median_and_range, rates), *ratios]
    for batch in cases["stock"]["steps"]:
        busy = [cases[name]["steps"][batch]["busy_ms"] for name in names]
        label = "Prefill" if batch == "prefill" else f"Decode at batch {batch}"
        ratios = (f"{each / busy[-1]:.2f}" for each in busy[:-1])
        yield [f"{label}, busy ms", *(f"{each:.2f}" for each in busy), *ratios]


def median_and_range(rates):
    return f"{median(rates):,.0f}" + f" ({min(rates):,.0f} to {max(rates):,.0f})" * (len(rates) > 1)


def speedups(schemes, peers, report):
    pairs = [(scheme, peer) for scheme in schemes for peer in peers]
    yield ["Tokens", *(f"`{scheme}` over {peer}" for scheme, peer in pairs)]
    for group in GROUPS:
        kind, rows = rows_of(report, group)
        for label, inside in by_token_range(rows, kind):
            cells = (mean_and_worst(speedup(inside, kind, *pair)) for pair in pairs)
            yield [f"{group}, {label}", *cells]


def times(group, report):
    kind, rows = rows_of(report, group)
    measured = {(shape_of(row, kind), row["contender"]): row["microseconds"] for row in rows}
    names = list(dict.fromkeys(name for _, name in measured))
    yield [f"{PARTS[kind].heading}, µs", *map(quoted, names)]
    for shape in dict.fromkeys(shape for shape, _ in measured):
        cells = (measured.get((shape, name)) for name in names)
        yield [str(shape), *(f"{each:.{int(each < 100)}f}" if each else "" for each in cells)]


def rotation(report):
    kind, rows = rows_of(report, "Layers")
    ranges = dict(by_token_range(rows, kind))
    yield ["Time added", *(f"{label} tokens" for label in ranges)]
    for scheme in reversed(SCHEMES):
        if all(added := [rotation_costs(inside, scheme) for inside in ranges.values()]):
            cells = (f"{geometric_mean(each) - 1:.0%} ({max(each) - 1:.0%})" for each in added)
            yield [quoted(scheme), *cells]


def rotation_costs(rows, scheme):
    plain, rotated = (
        {shape_of(row, Shape): row["microseconds"] for row in rows if row["contender"] == name}
        for name in (scheme, f"{scheme}, rotated")
    )
    return [rotated[shape] / plain[shape] for shape in rotated.keys() & plain.keys()]


def mean_and_worst(found):
    return f"{found.geometric_mean:.2f} ({found.worst:.2f})" if found else ""


def quoted(name):
    scheme, comma, variant = name.partition(",")
    return f"`{scheme}`{comma}{variant}" if scheme in SCHEMES else name


TABLES = {
    **{model: partial(in_vllm, model) for model in MODELS},
    "w4a8": partial(speedups, ["w4a8"], [STOCK, FP8, "bf16"]),
    "other schemes": partial(speedups, ["w4a16", "w4a4"], [STOCK, "bf16"]),
    "rotation": rotation,
    **{group: partial(times, group) for group in GROUPS},
}


def filled(page, report):
    def table(match):
        heading, *rows = TABLES[match[2]](report)
        lines = [f"| {' | '.join(row)} |\n" for row in (heading, *rows)]
        lines.insert(1, "|---" * len(heading) + "|\n")
        return match[1] + "".join(lines) + match[3]

    return MARKED.sub(table, page)


def read_results():
    report = json.loads((RESULTS / "h200.json").read_text())
    return report | {"vllm": json.loads((RESULTS / "h200-vllm.json").read_text())}


def main():
    from plot import plot

    report = read_results()
    for page in PAGES:
        page.write_text(filled(page.read_text(), report))
    plot(report["vllm"]["llama"], ROOT / "docs" / "speedup.svg")


if __name__ == "__main__":
    main()
