"""One launch of a call: its grid, its arguments, and the loaded kernel."""

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.hip.card import LANES
from mxfp4_linear.kernels.problem import UNFUSED, Fused, Launcher, Problem
from mxfp4_linear.kernels.runtime import hip, workspace
from mxfp4_linear.kernels.runtime.compiler import Program
from mxfp4_linear.weights.packed import PackedWeight

# The arguments of a GEMM, and of every other kernel. Both end with common.h's `Extras`.
_PROJECTION = struct.Struct("6P I 2P")
_PASS = struct.Struct("2P I 4x")
_EXTRAS = struct.Struct("13P f 4x")
_NO_EXTRAS = bytes(_EXTRAS.size)

# Several token buckets often share one kernel.
_loaded: dict[tuple[torch.device, str], hip.Kernel] = {}


class Records(NamedTuple):
    """The size of rounded tokens in memory. source/records.h has the layouts."""

    group: int
    group_bytes: int

    def empty(self, like: torch.Tensor, rows: int) -> torch.Tensor:
        return like.new_empty((ceil_div(rows, self.group), self.group_bytes), dtype=torch.uint8)


class Step(NamedTuple):
    """A kernel and its grid. Its rows are tokens, or with experts mostly pairs."""

    program: Program
    waves: int
    groups: Callable[[int], int]  # from the number of rows
    width: int = 1  # the workgroups of one group
    multiple: int = 1  # to which the grid is padded
    counters: int = 0  # for each group, if K is split
    partials: int = 0  # likewise, in floats
    records: Records | None = None  # what it writes, if not a matrix
    rows_a_token: int = 1

    @property
    def threads(self) -> int:
        return LANES * self.waves

    def workgroups(self, rows: int) -> int:
        return round_up(self.groups(rows) * self.width, self.multiple)


class Routes(NamedTuple):
    """The further tensors of a block of experts."""

    top_k_index: torch.Tensor | None = None
    top_k_weights: torch.Tensor | None = None
    order: torch.Tensor | None = None
    slots: torch.Tensor | None = None
    output_scale: torch.Tensor | None = None


_UNROUTED = Routes()


class LoadedStep:
    def __init__(self, step: Step, device: torch.device) -> None:
        key = (device, step.program.identity)
        if key not in _loaded:
            _loaded[key] = hip.Kernel(hip.hiprtc().cached(step.program), step.program.name)
        if step.counters:
            workspace.reserve(device)
        self.step, self._kernel, self._device = step, _loaded[key], device
        # Every eager call asks for these.
        self._workgroups, self._threads = functools.lru_cache(step.workgroups), step.threads

    def run(self, source: torch.Tensor, target: torch.Tensor, rows: int, extras: bytes) -> None:
        self._launch(rows, _PASS.pack(source.data_ptr(), target.data_ptr(), rows) + extras)

    def stage(self, x: torch.Tensor, rows: int, extras: bytes) -> torch.Tensor:
        assert self.step.records
        records = self.step.records.empty(x, rows)
        self.run(x, records, rows, extras)
        return records

    def project(
        self,
        source: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        y: torch.Tensor,
        rows: int,
        extras: bytes,
    ) -> None:
        step, split_addresses = self.step, (0, 0)
        if step.counters:
            groups = step.groups(rows)
            partials = workspace.partials(self._device, groups * step.partials)
            arrivals = workspace.counters(self._device, groups * step.counters)
            split_addresses = (partials.data_ptr(), arrivals.data_ptr())
        arguments = _PROJECTION.pack(
            source.data_ptr(),
            weight.codes.data_ptr(),
            weight.scales.data_ptr(),
            weight.row_ranges.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            y.data_ptr(),
            rows,
            *split_addresses,
        )
        self._launch(rows, arguments + extras)

    def _launch(self, rows: int, arguments: bytes) -> None:
        stream = workspace.current_stream(self._device)
        self._kernel.launch(self._workgroups(rows), self._threads, stream, arguments)


def pack_extras(weight: PackedWeight, fused: Fused, routes: Routes = _UNROUTED) -> bytes:
    gate = fused.gate[:3] if fused.gate else (None, None, None)
    norm = fused.norm_weight, fused.residual, fused.new_residual
    tensors = *gate, fused.gate_bias, weight.input_scale, *norm, *routes
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    return _EXTRAS.pack(*addresses, fused.epsilon)


def dense_launcher(problem: Problem, steps: dict[str, LoadedStep]) -> Launcher:
    stage, projection = steps.get("stage"), steps["linear"]
    has_extras = bool(problem.operation.features - {"rotate"})

    def launch(
        x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, fused: Fused = UNFUSED
    ) -> torch.Tensor:
        tokens = x.shape[0]
        y = x.new_empty((tokens, weight.n))
        extras = pack_extras(weight, fused) if has_extras else _NO_EXTRAS
        source = stage.stage(x, tokens, extras) if stage else x
        projection.project(source, weight, bias, y, tokens, extras)
        return y

    return launch
