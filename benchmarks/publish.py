"""Make the tables of README.md and docs/performance.md, and the plot, from one run of `bench`.

    python benchmarks/publish.py [benchmarks/results/h200.json]

Each table replaces what stands between `<!-- table: NAME -->` and `<!-- end -->`. `TABLES` has the
names. The plot needs matplotlib.
"""

import json
import re
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean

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
DATA = ROOT / "benchmarks" / "results" / "h200.json"
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
MARKED = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)

STOCK, WEIGHT_ONLY = "Humming W4A8", "Humming W4A16"
TITLES = {STOCK: "stock vLLM (Humming W4A8)"}
BENCHMARK_SET = {*CONTEST, *LLAMA_3_8B, *LLAMA_3_70B}
# The kind of shape, and which of those shapes belong.
GROUPS = {
    "layers": (Shape, lambda shape: shape in BENCHMARK_SET),
    "other": (Shape, lambda shape: shape not in BENCHMARK_SET),
    "steps": (StepShape, lambda shape: True),
    "experts": (ExpertShape, lambda shape: not shape.uneven),
    "uneven": (ExpertShape, lambda shape: shape.uneven),
}


def rows_of(report, group):
    kind, belongs = GROUPS[group]
    rows = PARTS[kind].section_of(report)["results"]
    return kind, [row for row in rows if belongs(shape_of(row, kind))]


def rival_of(scheme):
    return STOCK if SCHEMES[scheme].rounds_inputs else WEIGHT_ONLY


def headline(report):
    pairs = [("w4a8", STOCK), ("w4a16", STOCK), ("w4a16", WEIGHT_ONLY), ("w4a8", "bf16")]
    yield ["Tokens", *(f"`{ours}` over {TITLES.get(peer, peer)}" for ours, peer in pairs)]
    for group in ("layers", "experts"):
        kind, rows = rows_of(report, group)
        for label, inside in by_token_range(rows, kind):
            cells = (mean_and_worst(speedup(inside, kind, *pair)) for pair in pairs)
            yield [f"{PARTS[kind].title}, {label}", *cells]


def summary(group, report):
    kind, rows = rows_of(report, group)
    peers = [STOCK, WEIGHT_ONLY, "triton_kernels", "bf16"]
    peers = [peer for peer in peers if any(peer in row["speedup"] for row in rows)]
    yield ["Ours", "Tokens", *(f"over {TITLES.get(peer, peer)}" for peer in peers)]
    names = dict.fromkeys(row["contender"] for row in rows if row["speedup"])
    for name in (name for name in names if "rotated" not in name):  # those have their own table
        for label, inside in by_token_range(rows, kind):
            found = [speedup(inside, kind, name, peer) for peer in peers]
            yield [quoted(name), label, *(mean_and_worst(each, where=True) for each in found)]


def times(group, report):
    kind, rows = rows_of(report, group)
    measured = {(shape_of(row, kind), row["contender"]): row["microseconds"] for row in rows}
    names = [name for name in dict.fromkeys(name for _, name in measured) if "rotated" not in name]
    yield [f"{PARTS[kind].heading}, µs", *map(quoted, names)]
    for shape in dict.fromkeys(shape for shape, _ in measured):
        cells = (measured.get((shape, name)) for name in names)
        yield [str(shape), *(f"{each:.{int(each < 100)}f}" if each else "" for each in cells)]


def losses(report):
    """Every shape where a scheme is slower than the mode of Humming that is most like it."""
    yield ["Ours", "Peer", "Shapes", "Slower at", "Speed-up there"]
    for scheme in reversed(SCHEMES):
        peer = rival_of(scheme)
        for group in GROUPS:
            kind, rows = rows_of(report, group)
            ratios = sorted(
                (row["speedup"][peer], shape_of(row, kind))
                for row in rows
                if row["contender"] == scheme and peer in row["speedup"]
            )
            if lost := [f"{shape} ({ratio:.2f})" for ratio, shape in ratios if ratio < 1]:
                yield [
                    quoted(scheme),
                    peer,
                    group,
                    f"{len(lost)} of {len(ratios)}",
                    "; ".join(lost),
                ]


def rotation(report):
    kind, rows = rows_of(report, "layers")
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


def mean_and_worst(found, where=False):
    if found is None:
        return ""
    place = f" at {found.worst_shape}" if where else ""
    return f"{found.geometric_mean:.2f} ({found.worst:.2f}{place})"


def quoted(name):
    scheme, comma, variant = name.partition(",")
    return f"`{scheme}`{comma}{variant}" if scheme in SCHEMES else name


TABLES = {
    "headline": headline,
    "losses": losses,
    "rotation": rotation,
    **{f"{group}-summary": partial(summary, group) for group in GROUPS},
    **{f"{group}-times": partial(times, group) for group in GROUPS},
}


def filled(page, report):
    def table(match):
        heading, *rows = TABLES[match[2]](report)
        lines = [f"| {' | '.join(row)} |\n" for row in (heading, *rows)]
        lines.insert(1, "|---" * len(heading) + "|\n")
        return match[1] + ("".join(lines) if rows else "None in this run.\n") + match[3]

    return MARKED.sub(table, page)


def main(source=DATA):
    from plot import plot

    report = json.loads(Path(source).read_text())
    for page in PAGES:
        page.write_text(filled(page.read_text(), report))
    plot(report, ROOT / "docs" / "speedup.svg")


if __name__ == "__main__":
    main(*sys.argv[1:])
