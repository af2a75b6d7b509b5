"""The self-test of each backend that `doctor` and `report` run."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import torch

from mxfp4_linear.diagnostics.processes import Crew, default_jobs
from mxfp4_linear.kernels.dispatch import selftest
from mxfp4_linear.kernels.dispatch.choose import backend_module, plan_of, refusal
from mxfp4_linear.kernels.dispatch.sample import Sample
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem, Routing, token_bucket
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, Operation

_FLOAT16_WITH_BIAS = {"dtype": torch.float16, "bias_dtype": torch.float16}
_SILU = {"activation": ACTIVATIONS["silu"]}
_GPT_OSS = {"activation": ACTIVATIONS["gpt-oss"], "bias_dtype": torch.bfloat16}
_AFTER_NORM = {"norm": True, "residual": True}
# (M, N, K, rotated, other fields of `Operation` and `Problem`). The first three are one of each
# kind, for a quick look.
CASES: list[tuple[int, int, int, bool, dict[str, Any]]] = [
    (1, 4096, 4096, False, {}),
    (4, 1408, 2048, False, _SILU | _AFTER_NORM),
    (2, 768, 2048, False, _SILU | {"routing": Routing(16, 4)}),
    # Split-K, both matrix tiles, prefill, and ragged edges.
    (16, 2112, 7168, False, {"bias_dtype": torch.bfloat16}),
    (256, 3072, 1536, False, {}),
    (1000, 2880, 2880, False, {}),
    (7, 100, 704, True, _FLOAT16_WITH_BIAS),
    (300, 1000, 2880, False, _FLOAT16_WITH_BIAS),
    (40, 512, 1024, False, {"static_scale": True}),
    (150, 1408, 2048, True, _SILU | _AFTER_NORM),
    (300, 736, 1440, False, _GPT_OSS | {"routing": Routing(32, 4, torch.int32)}),
]

_KERNELS_WORTH_A_PROCESS = 6  # which must first import torch

Verdict = Literal["ok", "n/a", "FAILED", "CRASHED", "HUNG", "not run"]
FAULTS = ("FAILED", "CRASHED", "HUNG")


class Finding(NamedTuple):
    verdict: Verdict
    detail: str = ""
    microseconds: float | None = None


@dataclass(frozen=True)
class Check:
    """One backend's own plan for one problem."""

    backend: str
    problem: Problem
    tokens: int

    @property
    def plan(self) -> Plan | None:
        is_refused = refusal(self.backend, self.problem)
        return None if is_refused else plan_of(self.backend, self.problem)

    def described(self) -> dict[str, Any]:
        plan, case = self.plan, selftest.describe(self.problem, self.tokens)
        return {"backend": self.backend, "case": case, "plan": describe_plan(plan) if plan else ""}

    def __call__(self, device: torch.device) -> Finding:
        problem, plan = self.problem, self.plan
        if plan is None:
            return Finding("n/a", str(refusal(self.backend, problem)))
        try:
            launch = backend_module(self.backend).prepare(problem, plan, device)
            selftest.check(problem, launch, self.tokens, device)
            reads_routing = problem.routing and self.backend == "reference"
            if device.type == "cuda" and not reads_routing:
                _check_graph_replay(problem, launch, self.tokens, device)
        except Exception as error:  # A compiler or a foreign library may raise anything.
            return Finding("FAILED", selftest.summarize_error(error))
        return Finding("ok")


def checks_of(backend: str, architecture: Architecture, quick: bool = False) -> Iterator[Check]:
    for scheme in SCHEMES.values():
        for tokens, n, k, rotate, fields in CASES[:3] if quick else CASES:
            of_operation = {key: fields[key] for key in fields if key in Operation._fields}
            others = {key: fields[key] for key in fields if key not in of_operation}
            operation = Operation(scheme, rotate, **of_operation)
            if scheme.scales_tokens or not operation.static_scale:
                problem = Problem(architecture, operation, token_bucket(tokens), n, k, **others)
                yield Check(backend, problem, tokens)


def compiling_ahead(plans: Iterable[tuple[Problem, Plan | None]], device: torch.device) -> Crew:
    """While this is open, other processes put the plans' kernels in the caches. They run none."""
    jobs = [
        _Compilation(problem, plan)
        for problem, plan in dict.fromkeys(plans)
        if plan and plan.backend != "reference"
    ]
    size = min(default_jobs() - 1, len(jobs) // _KERNELS_WORTH_A_PROCESS)
    return Crew(jobs, device, size if device.type == "cuda" else 0)


def describe_plan(plan: Plan) -> str:
    choices = [f"{field}={value}" for field, value in asdict(plan).items()]
    return " ".join([plan.kernel, *choices]) if choices else ""


@dataclass(frozen=True)
class _Compilation:
    problem: Problem
    plan: Plan

    def __call__(self, device: torch.device) -> None:
        with contextlib.suppress(Exception):  # it fails again when it is run, and is reported then
            backend_module(self.plan.backend).prepare(self.problem, self.plan, device)


def _check_graph_replay(
    problem: Problem, launch: Launcher, tokens: int, device: torch.device
) -> None:
    sample = Sample.draw(problem, tokens, device)
    sample.run(launch)  # packs the weights, which a capture may not
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = sample.run(launch)
    for _ in range(3):
        sample.x.copy_(sample.x.roll(1, dims=1))
        graph.replay()
        if not torch.equal(replayed, sample.run(launch)):
            raise selftest.WrongResult("a graph's replay gave other bits than an eager call")
