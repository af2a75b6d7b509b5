"""Time every plan of the cuda backend on many shapes, and fit the weights in kernels/cuda/cost.py.

python benchmarks/fit_cuda_costs.py measure times.jsonl    # on a Hopper card
python benchmarks/fit_cuda_costs.py fit times.jsonl        # prints the weights
"""

import dataclasses
import itertools
import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import typer

from mxfp4_linear import quantize
from mxfp4_linear.kernels import cuda, timing
from mxfp4_linear.kernels.cuda import cost
from mxfp4_linear.kernels.cuda.programs import compile_in_parallel, programs_for
from mxfp4_linear.kernels.cuda.rules import ranked_plans
from mxfp4_linear.kernels.problem import H100, Problem
from mxfp4_linear.weights.packed import PackedWeight

SHAPES = [
    *((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (1024, 4096)),
    *((4608, 3584), (3584, 18944), (10240, 8192), (2048, 2048)),
]
TOKENS = (1, 16, 32, 48, 64, 96, 128, 192, 256, 512, 768, 1024, 4096)
FAMILIES = ("DECODE", "GEMM_16_BITS", "GEMM_FLOAT8")

app = typer.Typer()


@app.command()
def measure(times: Path, shapes: int = len(SHAPES), max_tokens: int = TOKENS[-1]):
    device = torch.device("cuda", 0)
    with times.open("w") as file:
        for (n, k), scheme, m in itertools.product(SHAPES[:shapes], ("w4a16", "w4a4"), TOKENS):
            if m > max_tokens:
                continue
            problem = Problem(H100, scheme, m, n, k)
            plans = ranked_plans(problem)
            compile_in_parallel(each for plan in plans for each in programs_for(problem, plan))
            plain = quantize(torch.randn(n, k, device=device))
            copies = timing.copies_to_cover_cache(n * k // 2, device)
            weights = [PackedWeight.from_plain(*plain) for _ in range(copies)]
            x = torch.randn(m, k, device=device, dtype=torch.bfloat16)
            for plan in plans:
                launch = cuda.prepare(problem, plan, device)
                time = timing.microseconds_per_call([partial(launch, x, w, None) for w in weights])
                row = {"problem": [scheme, m, n, k], "plan": dataclasses.asdict(plan), "us": time}
                print(json.dumps(row), file=file)


@app.command()
def fit(times: Path):
    """Minimize the time lost to wrong choices, while keeping the estimates near the truth."""
    works, families, measured, groups = read_samples(times)
    start = torch.tensor([getattr(cost, family) for family in FAMILIES], dtype=torch.float64).log()
    logs = start.clone().requires_grad_()
    slowdown = measured[groups].where(groups >= 0, measured.max()).log()
    slowdown = slowdown - slowdown.amin(1, keepdim=True)

    def estimates():
        return (cost.nanoseconds(works, cost.Costs(*logs.exp()[families].T)) / 1000).log()

    optimizer = torch.optim.Adam([logs], lr=0.04)
    for _ in range(700):
        estimated = estimates()
        odds = (-estimated[groups] / 0.03).where(groups >= 0, -torch.inf).softmax(1)
        error = (estimated - measured.log()).abs().mean()
        loss = (odds * slowdown).sum(1).mean() + error / 2 + 1e-3 * (logs - start).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    chosen = estimates()[groups].where(groups >= 0, torch.inf).argmin(1, keepdim=True)
    lost = slowdown.gather(1, chosen).exp() - 1
    print(
        f"# The chosen plan is {lost.mean():.1%} slower than the best, {lost.max():.0%} at worst."
    )
    for family, values in zip(FAMILIES, logs.exp().tolist(), strict=True):
        pairs = zip(cost.Costs._fields, values, strict=True)
        print(f"{family} = Costs({', '.join(f'{name}={value:.3g}' for name, value in pairs)})")


def read_samples(times):
    """Return columns for the plans on offer, and each problem's indices, padded with -1."""
    works, families, measured, groups = [], [], [], defaultdict(list)
    for row in map(json.loads, times.read_text().splitlines()):
        problem = Problem(H100, *row["problem"])
        for plan in ranked_plans(problem):
            if vars(plan) == row["plan"]:
                groups[problem].append(len(works))
                works.append(cost.work_of(problem, plan))
                families.append(
                    [getattr(cost, name) for name in FAMILIES].index(cost.costs_of(plan))
                )
                measured.append(row["us"])
    indices = [torch.tensor(group) for group in groups.values()]
    return (
        cost.Work(*torch.tensor(works, dtype=torch.float64).T),
        torch.tensor(families),
        torch.tensor(measured, dtype=torch.float64),
        torch.nn.utils.rnn.pad_sequence(indices, batch_first=True, padding_value=-1),
    )


if __name__ == "__main__":
    app()
