"""Experts at a few tokens, on source/decode.hip. A workgroup finds its own pairs, with no sort."""

import functools
from dataclasses import astuple, dataclass
from typing import ClassVar

from mxfp4_linear.kernels.hip import card, decode, experts, stage
from mxfp4_linear.kernels.hip.decode import DecodePlan
from mxfp4_linear.kernels.hip.launch import Step
from mxfp4_linear.kernels.problem import Plan, Problem

MAX_PAIRS = 512  # Every wave reads them all.
_TILE = 16


@dataclass(frozen=True)
class DecodeExpertsPlan(Plan):
    """The fields of a `DecodePlan` for gate and up, and then for down."""

    backend: ClassVar[str] = "hip"
    kernel: ClassVar[str] = "decode_experts"

    rows: int
    fold: int
    waves: int
    splits: int
    depth: int
    staged: bool
    down_rows: int
    down_fold: int
    down_waves: int
    down_splits: int
    down_depth: int
    down_staged: bool

    @classmethod
    def of(cls, up: DecodePlan, down: DecodePlan) -> "DecodeExpertsPlan":
        return cls(*astuple(up)[1:7], *astuple(down)[1:7])

    @property
    def halves(self) -> tuple[DecodePlan, DecodePlan]:
        fields = astuple(self)
        return DecodePlan(_TILE, *fields[:6]), DecodePlan(_TILE, *fields[6:])


def refusal(problem: Problem) -> str | None:
    if card.input_rows(problem) > MAX_PAIRS:
        return f"without a sort its kernels take up to {MAX_PAIRS} pairs of a token and an expert"
    return experts.refusal(problem)


def is_valid(problem: Problem, plan: DecodeExpertsPlan) -> bool:
    halves = map(decode.is_valid, experts.projections(problem), plan.halves)
    return refusal(problem) is None and all(halves)


@functools.lru_cache(maxsize=4096)
def candidates(problem: Problem) -> tuple[DecodeExpertsPlan, ...]:
    """The best of each projection together, and then others for one of the two."""
    if refusal(problem):
        return ()
    (up, *other_ups), (down, *other_downs) = map(_ranked, experts.projections(problem))
    pairs = [
        (up, down),
        *((each, down) for each in other_ups),
        *((up, each) for each in other_downs),
    ]
    return tuple(DecodeExpertsPlan.of(*pair) for pair in pairs)


def _ranked(problem: Problem) -> list[DecodePlan]:
    def shortfalls(plan: DecodePlan) -> tuple[bool, bool]:
        fills_card = card.fills_card(problem, plan.splits * plan.tiles(problem))
        return not decode.is_lean(problem, plan), not fills_card

    direct, staged = (
        sorted(decode.by_cost(problem, each), key=shortfalls) for each in (False, True)
    )
    if staged and shortfalls(staged[0]) < shortfalls(direct[0]) and not card.has_fp4(problem):
        return staged[:3] + direct[:1]
    return direct[:3] + staged[:1]


def steps(problem: Problem, plan: DecodeExpertsPlan) -> dict[str, Step]:
    assert problem.routing
    (up, down), second = plan.halves, experts.projections(problem)[1]
    found = {}
    if up.staged:
        found["stage"] = stage.for_decode(problem, up.waves, problem.routing.top_k)
    found["up"] = decode.projection(problem, up, experts.input_pairs_a_row(problem, up.staged))
    if down.staged:
        found["stage_down"] = stage.for_decode(second, down.waves)
    found["down"] = decode.projection(second, down)
    return experts.with_combine(problem, found)
