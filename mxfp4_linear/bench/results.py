"""Benchmark results as JSON, their summary, and both as tables."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table

from mxfp4_linear import __version__
from mxfp4_linear.bench.contenders import Contender
from mxfp4_linear.bench.measure import ShapeResult
from mxfp4_linear.bench.shapes import AnyShape, ExpertShape, Shape, StepShape

Row = dict[str, Any]


class Part(NamedTuple):
    key: str | None  # in the JSON. Layers are at its top level
    title: str
    heading: str
    token_limits: tuple[int, ...]  # of the summary's ranges

    def section_of(self, report: Row) -> Row:
        return report[self.key] if self.key else report


PARTS: dict[type, Part] = {
    Shape: Part(None, "Layers", "M x N x K", (16, 256)),
    StepShape: Part("steps", "Decode steps", "Tokens x model", (1, 16)),
    ExpertShape: Part("experts", "Experts", "M x experts x top k x H x I", (16,)),
}


class Speedup(NamedTuple):
    geometric_mean: float
    worst: float
    worst_shape: AnyShape


def as_json(
    results: Sequence[ShapeResult], contenders: Sequence[Contender], device: torch.device
) -> Row:
    report = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "versions": {"mxfp4_linear": __version__, "torch": str(torch.__version__)}
        | {
            name: each.version
            for name in ("triton", "humming-kernels", "amd-aiter")
            for each in metadata.distributions(name=name)
        },
    }
    for kind, part in PARTS.items():
        section = _section(
            [result for result in results if type(result.shape) is kind],
            {each.name: each for each in contenders if each.kind is kind}.values(),
        )
        report |= {part.key: section} if part.key else section
    return report


def shape_of(row: Row, kind: Any) -> AnyShape:
    return kind(*(row[field] for field in kind._fields))


def by_token_range(rows: Sequence[Row], kind: type) -> Iterator[tuple[str, list[Row]]]:
    limits = PARTS[kind].token_limits
    for low, high in zip((0, *limits), (*limits, None), strict=True):
        label = f"above {low}" if not high else f"{low + 1} to {high}" if high > low + 1 else high
        if inside := [row for row in rows if low < row["m"] <= (high or row["m"])]:
            yield str(label), inside


def speedup(rows: Iterable[Row], kind: type, contender: str, peer: str) -> Speedup | None:
    ratios = {
        shape_of(row, kind): row["speedup"][peer]
        for row in rows
        if row["contender"] == contender and row["speedup"].get(peer)
    }
    if not ratios:
        return None
    worst = min(ratios, key=ratios.__getitem__)
    return Speedup(statistics.geometric_mean(ratios.values()), ratios[worst], worst)


def as_tables(report: Row) -> Iterator[Table]:
    for kind, part in PARTS.items():
        section = part.section_of(report)
        peers, rows = section["peers"], section["results"]
        if not rows:
            continue
        figures = {"µs": "microseconds"}
        if kind is Shape:
            figures |= {"GB/s": "gigabytes_per_second", "TFLOPS": "teraflops"}
        title = f"{part.title} on {report['device']}"
        table = Table(part.heading, "Contender", title=title, box=box.SIMPLE_HEAD)
        for heading in (*figures, *(f"x {peer}" for peer in peers)):
            table.add_column(heading, justify="right")
        for row in rows:
            table.add_row(
                str(shape_of(row, kind)),
                row["contender"],
                *(_cell(row[key]) for key in figures.values()),
                *(_cell(row["speedup"].get(peer), digits=2) for peer in peers),
            )
        yield table


def summaries(report: Row) -> Iterator[Table]:
    for kind, part in PARTS.items():
        section = part.section_of(report)
        title = f"{part.title}: geometric mean of the speed-ups (the worst, and where)"
        peers = [f"x {peer}" for peer in section["peers"]]
        table = Table("Tokens", "Contender", *peers, title=title, box=box.SIMPLE_HEAD)
        for label, rows in by_token_range(section["results"], kind):
            for name in dict.fromkeys(row["contender"] for row in rows if row["speedup"]):
                found = (speedup(rows, kind, name, peer) for peer in section["peers"])
                cells = ("{:.2f} ({:.2f}, {})".format(*each) if each else "" for each in found)
                table.add_row(label, name, *cells)
        if table.rows:
            yield table


def _section(results: list[ShapeResult], contenders: Iterable[Contender]) -> Row:
    peers = [each.name for each in contenders if each.operation and not each.is_ours]
    return {
        "peers": peers,
        "results": [
            _row(result, contender, peers)
            for result in results
            for contender in contenders
            if contender.name in result.microseconds
        ],
        "failures": [
            {**result.shape._asdict(), "contender": name, "reason": reason}
            for result in results
            for name, reason in result.failures.items()
        ],
    }


def _row(result: ShapeResult, contender: Contender, peers: list[str]) -> Row:
    times = result.microseconds
    microseconds = times[contender.name]
    compared = [peer for peer in peers if peer in times] if contender.is_ours else []
    return {
        **result.shape._asdict(),
        "contender": contender.name,
        "microseconds": round(microseconds, 2),
        **(_rates(result.shape, contender, microseconds) if type(result.shape) is Shape else {}),
        "speedup": {peer: round(times[peer] / microseconds, 3) for peer in compared},
    }


def _rates(shape: Shape, contender: Contender, microseconds: float) -> Row:
    (m, n, k), computes = shape, contender.operation is not None
    moved_bytes = n * k * contender.weight_bits / 8 + (2 * m * (n + k) if computes else 0)
    return {
        "gigabytes_per_second": round(moved_bytes / microseconds / 1e3, 3),
        "teraflops": round(2 * m * n * k / microseconds / 1e6, 6) if computes else None,
    }


def _cell(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}f}"
