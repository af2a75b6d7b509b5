"""What a report shows: the faults, and how the rules' plans compare with the rest."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from rich import box
from rich.table import Table

from mxfp4_linear.bench.contenders import AITER, BASELINE
from mxfp4_linear.diagnostics.diagnosis import FAULTS

Row = dict[str, Any]

WORTH_TUNING = 1.05
_DECODE_TOKENS = 16


class Comparison(NamedTuple):
    """The timings of one scheme at one shape."""

    by_rules: Row
    best: Row
    peers: dict[str, float]  # the speed-up of the rules' plan over each

    @property
    def gain(self) -> float:
        return self.by_rules["microseconds"] / self.best["microseconds"]


def faults(report: Row) -> Iterator[Row]:
    return (row for row in (*report["checks"], *report["timings"]) if row["verdict"] in FAULTS)


def describe_fault(row: Row) -> str:
    who = row.get("backend") or f"the peer {row['peer']}"
    case = row.get("case") or f"{row.get('scheme', '')} {row['shape']}".strip()
    plan = f" ({row['plan']})" if row.get("plan") else ""
    return f"{row['verdict']}: {who} at {case}{plan}: {row['detail']}"


def comparisons(report: Row) -> Iterator[Comparison]:
    timed = [row for row in report["timings"] if row["verdict"] == "ok"]
    for row in timed:
        if row.get("by_rules"):
            same = [other for other in timed if other["shape"] == row["shape"]]
            plans = (other for other in same if other.get("scheme") == row["scheme"])
            peers = {
                r["peer"]: r["microseconds"] / row["microseconds"] for r in same if "peer" in r
            }
            yield Comparison(row, min(plans, key=lambda plan: plan["microseconds"]), peers)


def speed_table(report: Row) -> Table:
    groups: dict[tuple[str, ...], list[Comparison]] = {}
    for each in comparisons(report):
        kind, tokens, scheme = (each.by_rules[key] for key in ("kind", "tokens", "scheme"))
        size = f"{'1 to' if tokens <= _DECODE_TOKENS else 'above'} {_DECODE_TOKENS}"
        groups.setdefault((kind, size, scheme), []).append(each)
    headings = ("", "Tokens", "Scheme", f"x {BASELINE}", f"x {AITER}", "Best plan x rules'")
    table = Table(*headings, title="Speed-ups, as geometric means", box=box.SIMPLE_HEAD)
    for labels, group in sorted(groups.items()):
        columns = [[c.peers[peer] for c in group if peer in c.peers] for peer in (BASELINE, AITER)]
        columns.append([each.gain for each in group])
        table.add_row(*labels, *(f"{geometric_mean(each):.2f}" if each else "" for each in columns))
    return table
