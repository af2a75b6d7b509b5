"""Time the plans of the cuda backend on many shapes, and fit kernels/cuda/fitted.json.

python benchmarks/fit_cuda_costs.py measure times.jsonl    # on a Hopper card
python benchmarks/fit_cuda_costs.py fit times.jsonl        # rewrites the weights

`measure` times the plans that today's weights favour, and adds them to the file. Do both steps
twice, since a fit can come to favour a plan that was never timed.
"""

import itertools
import json
import statistics
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch
import typer

from mxfp4_linear.kernels import cuda, reference
from mxfp4_linear.kernels.cuda import cost
from mxfp4_linear.kernels.cuda.programs import programs_for
from mxfp4_linear.kernels.dispatch.tuning import Choice
from mxfp4_linear.kernels.hardware import H100
from mxfp4_linear.kernels.problem import Fused, Problem, Routing
from mxfp4_linear.kernels.runtime import timing
from mxfp4_linear.kernels.runtime.nvidia import nvrtc
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, Operation
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts

LAYERS = [  # N, K
    *((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (2880, 512), (2112, 7168)),
    *((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672), (7168, 2048), (1024, 4096)),
    *((4608, 3584), (3584, 18944), (5376, 21504)),
]
NORMED_LAYERS = [  # N, K, gated
    *((6144, 4096, False), (14336, 4096, True), (4864, 896, True)),
    *((10240, 8192, False), (28672, 8192, True)),
]
EXPERTS = [(32, 4, 2880, 2880), (128, 8, 2048, 768), (64, 6, 2048, 1408), (8, 2, 4096, 7168)]
TOKENS = (1, 4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 448, 704, 1024, 2048, 4096)
EXPERT_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
FAVOUR = (0, 0.3, 0, 0.7)  # of each call's router: the deviation of its bias, beside scores of 1
PLANS_TO_TIME = 4  # of each family for each problem, the best by today's estimate
DEVICE = torch.device("cuda", 0)

app = typer.Typer()


def rows_to_time(schemes):
    """Each problem as the fields that the file records."""
    for (n, k), tokens, scheme in itertools.product(LAYERS, TOKENS, schemes):
        if tokens * n * k < 5e11:
            yield {"scheme": scheme, "tokens": tokens, "n": n, "k": k}
        if 1 < tokens <= 32 and n * k < 2e7:  # where rotation changes the choice
            yield {"scheme": scheme, "tokens": tokens, "n": n, "k": k, "rotate": True}
    for (n, k, gated), tokens, scheme in itertools.product(NORMED_LAYERS, TOKENS[:8], schemes):
        yield {"scheme": scheme, "tokens": tokens, "n": n, "k": k, "norm": True, "gated": gated}
    for (*routing, k, n), tokens, scheme in itertools.product(EXPERTS, EXPERT_TOKENS, schemes):
        yield {
            "scheme": scheme,
            "tokens": tokens,
            "n": n,
            "k": k,
            "gated": True,
            "routing": routing,
        }


def problem_of(scheme, tokens, n, k, rotate=False, norm=False, gated=False, routing=None):
    activation = ACTIVATIONS["silu"] if gated else None
    operation = Operation(SCHEMES[scheme], rotate, activation=activation, norm=norm, residual=norm)
    return Problem(H100, operation, tokens, n, k, routing=routing and Routing(*routing))


def plans_to_time(problem):
    plans, seen = cuda.candidates(problem), Counter()
    hopeless = 1.4 * plans[0].microseconds(problem)
    for plan in plans:
        family = plan.family(problem)
        seen[family] += 1
        wanted = PLANS_TO_TIME * (2 if family == "few_pairs" else 1)
        if seen[family] == 1 or (seen[family] <= wanted and plan.microseconds(problem) < hopeless):
            yield plan


@app.command()
def measure(times: Path, scheme: list[str] | None = None):
    with times.open("a", buffering=1) as file, ThreadPoolExecutor() as pool:
        rows, compiling = list(rows_to_time(scheme or SCHEMES)), {}
        for problem in (problem_of(**row) for row in rows):
            for plan in plans_to_time(problem):
                for program in programs_for(problem, plan):
                    key = program.name, program.headers["settings.h"]
                    compiling[key] = compiling.get(key) or pool.submit(nvrtc().cached, program)
        for row in rows:
            for plan, time in time_plans(problem_of(**row)):
                choice = asdict(Choice.of(plan))
                print(json.dumps({"problem": row, **choice, "us": time}), file=file)


def time_plans(problem):
    calls = operands(problem)
    x, *rest = calls[0]
    first_token = [each[:1] if isinstance(each, torch.Tensor) else each for each in rest]
    if problem.operation.norm:
        first_token[-1] = rest[-1]._replace(residual=x[:1], new_residual=torch.empty_like(x[:1]))
    expected = reference.prepare(problem, None, DEVICE)(x[:1], *first_token).float()
    graphs = {}
    for plan in plans_to_time(problem):
        launch = cuda.prepare(problem, plan, DEVICE)
        error = (launch(*calls[0])[:1] - expected).norm() / expected.norm()
        if not error < 0.05:
            print(f"WRONG, and left out: {plan} for {problem}")
            continue
        graphs[plan] = timing.CapturedCalls([partial(launch, *call) for call in calls])
    # There and back, since the clock falls as the card warms to its work.
    samples = defaultdict(list)
    for plan in [*graphs, *reversed(graphs)]:
        samples[plan] += graphs[plan].replay_microseconds(2)
    return [(plan, round(statistics.median(times), 2)) for plan, times in samples.items()]


def operands(problem):
    """The arguments of enough calls to overflow the cache."""
    x = torch.randn(problem.tokens, problem.k, device=DEVICE, dtype=torch.bfloat16)
    if routing := problem.routing:
        favour = torch.tensor(2 * FAVOUR, device=DEVICE)[:, None, None]
        bias = favour * torch.randn(len(favour), 1, routing.experts, device=DEVICE)
        scores = torch.randn(len(favour), problem.tokens, routing.experts, device=DEVICE) + bias
        scores = scores.topk(routing.top_k)
        blocks = itertools.cycle(expert_blocks(routing.experts, problem.n, problem.k))
        calls = zip(blocks, scores.indices, scores.values.softmax(-1), strict=False)
        return [(x, *call) for call in calls][: 8 if problem.tokens <= 16 else 4]
    weights = weight_copies(problem.n, problem.k)[: 4 if problem.tokens >= 1024 else None]
    if not problem.operation.norm:
        return [(x, weight, None) for weight in weights]
    norm = (x[0].abs(), 1e-5, x, torch.empty_like(x))
    pairs = zip(weights, weights[len(weights) // 2 :], strict=False)
    return [
        (x, up, None, Fused(gate if problem.operation.gated else None, None, *norm))
        for up, gate in pairs
    ]


def random_weight(n, k, *stack):
    zeros = PackedWeight.zeros(n, k, DEVICE)
    codes, scales, ranges = (each.expand(*stack, -1, -1).clone() for each in zeros.tensors)
    ranges[..., 0] = 121
    return PackedWeight(codes.random_(256), scales.random_(118, 122), ranges, n, k, 0)


@lru_cache(1)
def weight_copies(n, k):
    return [
        random_weight(n, k)
        for _ in range(min(2 * timing.copies_to_cover_cache(n * k // 2, DEVICE), 48))
    ]


@lru_cache(1)
def expert_blocks(experts, n, k):
    shapes = (n, k, experts), (n, k, experts), (k, n, experts)
    return [PackedExperts(*(random_weight(*shape) for shape in shapes)) for _ in range(4)]


@app.command()
def fit(times: Path, steps: int = 3000, keep: list[str] | None = None):
    """Minimize the time lost to wrong choices, while keeping the estimates near the truth.

    `--keep FAMILY` leaves the weights of a family whose kernel has not changed.
    """
    works, families, samples, measured, groups = read_samples(times)
    names = list(cost.COSTS["decode"])
    start = [[weights[name] for name in names] for weights in cost.COSTS.values()]
    start = torch.tensor(start, dtype=torch.float64).log()
    logs = start.clone().requires_grad_()
    slowdown = measured[groups].where(groups >= 0, measured.max()).log()
    slowdown = slowdown - slowdown.amin(1, keepdim=True)

    def estimates():
        costs = dict(zip(names, logs.exp().T[:, families], strict=True))
        parts = cost.nanoseconds(works, SimpleNamespace(**costs)) / 1000
        return torch.zeros_like(measured).index_add(0, samples, parts).log()

    optimizer = torch.optim.Adam([logs], lr=0.02)
    for _ in range(steps):
        estimated = estimates()
        odds = (-estimated[groups] / 0.012).where(groups >= 0, -torch.inf).softmax(1)
        error = (estimated - measured.log()).abs().mean()
        loss = (odds * slowdown).sum(1).mean() + error / 4 + 2e-4 * (logs - start).square().mean()
        optimizer.zero_grad()
        loss.backward()
        logs.grad[[family in (keep or ()) for family in cost.COSTS]] = 0
        optimizer.step()

    chosen = estimates()[groups].where(groups >= 0, torch.inf).argmin(1, keepdim=True)
    lost = slowdown.gather(1, chosen).exp() - 1
    print(f"The chosen plan is {lost.mean():.1%} slower than the best, {lost.max():.0%} at worst.")
    weights = {
        family: {name: float(f"{value:.3g}") for name, value in zip(names, values, strict=True)}
        for family, values in zip(cost.COSTS, logs.exp().tolist(), strict=True)
    }
    Path(str(cost.FILE)).write_text(json.dumps(weights, indent=1) + "\n")


def read_samples(times):
    """Return columns for the projections, then the times, and each problem's indices in those."""
    works, families, samples, measured, groups = [], [], [], [], defaultdict(list)
    for row in map(json.loads, times.read_text().splitlines()):
        problem = problem_of(**row["problem"])
        plan = Choice("cuda", row["kernel"], row["plan"]).as_plan(cuda.PLANS)
        if plan and cuda.accepts(problem, plan):
            for work, family in plan.cost_terms(problem):
                works.append(work)
                families.append(list(cost.COSTS).index(family))
                samples.append(len(measured))
            groups[problem].append(len(measured))
            measured.append(row["us"])
    indices = [torch.tensor(group) for group in groups.values()]
    return (
        cost.Work(*torch.tensor(works, dtype=torch.float64).T.contiguous()),
        torch.tensor(families),
        torch.tensor(samples),
        torch.tensor(measured, dtype=torch.float64),
        torch.nn.utils.rnn.pad_sequence(indices, batch_first=True, padding_value=-1),
    )


if __name__ == "__main__":
    app()
