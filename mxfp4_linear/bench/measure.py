"""Check every contender on one shape, then time them in turns."""

import contextlib
import functools
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from mxfp4_linear.bench.contenders import TRITON_KERNELS, Contender
from mxfp4_linear.bench.shapes import AnyShape
from mxfp4_linear.bench.workloads import Call, Workload, workload_for
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels.dispatch.selftest import summarize_error
from mxfp4_linear.kernels.runtime import timing
from mxfp4_linear.operation import W4A16, Operation

# Taking turns gives every contender the same clocks and temperature.
_ROUNDS = 5
_REPLAYS_PER_ROUND = 3
_CHECKED_TOKENS = 64


@dataclass
class ShapeResult:
    shape: AnyShape
    microseconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # who could not run, and why


def check_fits(shape: AnyShape, device: torch.device) -> None:
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if (needed := 2 * shape.elements) > memory / 2:
        raise MXFP4Error(
            f"shape {shape} takes {needed / 1e9:,.0f} GB in bf16, which is more than half of the "
            f"{memory / 1e9:,.0f} GB of memory on {device}; time a smaller one"
        )


@torch.inference_mode()
def measure(shape: AnyShape, contenders: Sequence[Contender], device: torch.device) -> ShapeResult:
    workload, result, entries = workload_for(shape, device), ShapeResult(shape), []
    check = _Checker(workload)
    for contender in contenders:
        if contender.kind is not type(shape):
            continue
        try:
            calls = workload.calls(contender.build, contender.weight_bits)
            check(contender, calls[-1]())
            # The calls keep their weights.
            entries.append((contender.name, _timer(calls, device), list[float](), calls))
        except Exception as error:  # a library may fail in any way, and must not hide the rest
            result.failures[contender.name] = summarize_error(error)
    for _ in range(_ROUNDS):
        for _name, timer, samples, _calls in entries:
            samples += timer(_REPLAYS_PER_ROUND)
    for name, _, samples, _ in entries:
        median = statistics.median(samples) * workload.calls_in_all
        result.microseconds[name] = min(median, result.microseconds.get(name, median))
    return result


def compile_ahead(
    shapes: Sequence[AnyShape], contenders: Sequence[Contender], device: torch.device, jobs: int
) -> None:
    """Whatever fails here fails again when it is timed, and is reported then."""
    with ThreadPoolExecutor(jobs, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        for each in sorted(contenders, key=lambda each: each.name != TRITON_KERNELS):  # the longest
            chosen = [shape for shape in shapes if type(shape) is each.kind]
            with contextlib.suppress(Exception):
                for job in each.compilations(chosen, device) if each.compilations else ():
                    pool.submit(job)


class _Checker:
    def __init__(self, workload: Workload) -> None:
        count = len(workload.x)
        self._tokens = torch.linspace(0, count - 1, min(count, _CHECKED_TOKENS)).long()
        self._expected = functools.cache(functools.partial(workload.expected, tokens=self._tokens))
        self._is_chain = workload.is_chain

    def __call__(self, contender: Contender, y: torch.Tensor) -> None:
        if operation := contender.operation:
            error = _worst_error(y[self._tokens], self._expected(operation))
            if not error <= contender.tolerance + self._drift(operation):
                raise MXFP4Error(f"it is wrong (relative error {error:.3g}), so it was not timed")

    def _drift(self, operation: Operation) -> float:
        """In a chain, one last bit changes how the next layer rounds its input, and so on.

        Two right results can then differ by up to the square root of 2 times what rounding costs.
        """
        if not self._is_chain:
            return 0.0
        unrounded = self._expected(operation._replace(scheme=W4A16))
        return 0.02 + 1.5 * _worst_error(self._expected(operation), unrounded)


def _worst_error(y: torch.Tensor, expected: torch.Tensor) -> float:
    return ((y.float() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def _timer(calls: list[Call], device: torch.device) -> Callable[[int], list[float]]:
    if device.type == "cuda":
        return timing.CapturedCalls(calls).replay_microseconds
    return lambda repeats: [_host_microseconds(calls) for _ in range(repeats)]


def _host_microseconds(calls: list[Call]) -> float:
    return 1e6 * statistics.mean(map(timing.host_seconds, calls))
