"""Print the table in docs/hip.md that sets the hip backend's counts beside Triton's."""

from mxfp4_linear.kernels import hip, triton
from mxfp4_linear.kernels.dispatch.choose import choose_plan
from mxfp4_linear.weights.packed import PackedWeight
from tests import oracle
from tests.emulator import emulate
from tests.kernels.hip.support import problem_of
from tests.kernels.hip.test_counts import CONTEST_ENTRY

SHAPES = [*CONTEST_ENTRY, (1, 4096, 4096), (32, 14336, 4096), (64, 14336, 4096), (128, 4096, 4096)]
CASES = [
    *(("w4a4", *shape) for shape in SHAPES),
    *((scheme, m, 4096, 4096) for scheme in ("w4a8", "w4a16") for m in (1, 32)),
]
COLUMNS = ["Call", "Launches", "Instructions a wave", "In all, thousands", "Reads", "Dispatch"]


def cells(backend, problem, x, weight):
    with emulate() as device:
        backend.prepare(problem, backend.plan(problem), x.device)(x, weight, None)
    launches, least_bytes = device.launches, x.nbytes + weight.n * weight.k * 17 / 32
    return [
        str(len(launches)),
        " + ".join(f"{launch.instructions / launch.waves:.0f}" for launch in launches),
        f"{sum(launch.instructions for launch in launches) / 1000:.0f}",
        f"{sum(launch.bytes_read for launch in launches) / least_bytes:.1f}",
    ]


def print_row(row):
    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    print_row(COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    for scheme, m, n, k in CASES:
        x, weight = oracle.random_input(m, k), PackedWeight.from_plain(*oracle.random_weight(n, k))
        problem = problem_of(x, n, scheme=scheme)
        pairs = zip(*(cells(backend, problem, x, weight) for backend in (hip, triton)), strict=True)
        chosen = choose_plan(problem, usable=["hip", "triton"]).backend
        print_row([f"`{scheme}` {m} x {n} x {k}", *map(", ".join, pairs), chosen])
