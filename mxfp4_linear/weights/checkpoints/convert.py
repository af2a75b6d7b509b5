"""The converter: a checkpoint in, an MXFP4 one out, a slice of a tensor at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import NAN_SCALE, dequantize, quantize, rotate_blocks, row_slices
from mxfp4_linear.operation import DEFAULT_SCHEME
from mxfp4_linear.weights.checkpoints import smoothing
from mxfp4_linear.weights.checkpoints.checkpoint import CONFIG_FILE, Checkpoint
from mxfp4_linear.weights.checkpoints.destination import (
    SHARD_BYTES,
    ShardWriter,
    check_destination,
    staged_folder,
    write_json,
)
from mxfp4_linear.weights.checkpoints.float_layer import FloatLayer, check_finite, checked_slices
from mxfp4_linear.weights.checkpoints.hub import Location, local_path
from mxfp4_linear.weights.checkpoints.output import Output, check_dialect
from mxfp4_linear.weights.checkpoints.plan import Choices, Plan
from mxfp4_linear.weights.checkpoints.side_files import copy_side_files
from mxfp4_linear.weights.checkpoints.source import Source
from mxfp4_linear.weights.checkpoints.tensor_files import row_ranges

_MOST_THREADS = 8  # each holds a slice of a layer, and more would outrun the disk


@dataclass(frozen=True)
class CalibratedLayer:
    name: str
    packed: torch.Tensor
    scales: torch.Tensor
    error: float  # of its outputs on the calibration text, relative to their size


@dataclass(frozen=True)
class ChangedTensor:
    """A norm's weight or a bias, which calibration rescaled along with the layers that follow."""

    name: str
    values: torch.Tensor


@dataclass(frozen=True)
class SmoothingFactors:
    key: str
    values: torch.Tensor


@dataclass(frozen=True)
class Report:
    output: Output
    source_bytes: int
    destination_bytes: int
    errors: dict[str, float]  # each quantized layer's relative RMS error
    calibrated: list[str]
    skipped: dict[str, str]  # each layer left in float, with the reason
    kept: list[str]  # the layers that were already MXFP4
    lossy: dict[str, int]  # how many layers the source held in each other quantized format
    copied: list[str]  # the files that were carried over
    is_smoothed: bool
    left_out: dict[str, str]  # the source's files and tensors that were not carried over, and why


Sparer = Callable[[Plan, torch.device], Mapping[str, str]]  # more layers to skip, with reasons
Calibrated = CalibratedLayer | ChangedTensor | SmoothingFactors
Calibrator = Callable[[Plan, torch.device], Iterable[Calibrated]]
Progress = Callable[[int, int], None]  # how much of the source is done, and its total


def convert(
    source: Location,
    destination: Location,
    *,
    scheme: str = DEFAULT_SCHEME,
    dialect: str | None = None,
    ignore: Sequence[str] = (),
    scheme_for: Sequence[tuple[str, str]] = (),
    rotate: bool = False,
    revision: str | None = None,
    spare: Sparer | None = None,
    calibrator: Calibrator | None = None,
    device: torch.device | str | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress = lambda done, total: None,
) -> Report:
    """Write an MXFP4 checkpoint. Layers that `calibrator` does not yield are rounded to nearest."""
    for name in (scheme, *(name for _, name in scheme_for)):
        check_dialect(dialect, name)
    device, target = working_device(device), local_path(destination)
    check_destination(target, local_path(source))  # before any download
    checkpoint = Checkpoint.open(source, revision)
    checkpoint.refuse_adapter("merge it with PEFT's merge_and_unload(), or move it away")
    plan = Plan(Source(checkpoint), Choices(scheme, dialect, rotate, ignore, scheme_for))
    carried, left_out = checkpoint.sort_other_files()
    if spare:
        with torch.no_grad():
            plan = Plan(plan.source, plan.choices, spare(plan, device))
    specs = plan.specs()
    size = sum(spec.nbytes for spec in specs.values())

    with staged_folder(target, size) as folder, torch.no_grad():
        copy_side_files(carried, checkpoint.folder, folder)
        writing = _Writing(plan, ShardWriter(folder, specs, shard_bytes), device, progress)
        for fitted in calibrator(plan, device) if calibrator else ():
            writing.store(fitted)
        calibrated, config = list(writing.errors), plan.config()
        if writing.factors:
            smoothing.write_factors(folder, writing.factors)
            config[smoothing.RECORD] = smoothing.marked_as_smoothed(config)
        write_json(folder / CONFIG_FILE, config)
        writing.keep_float_tensors()
        writing.keep_packed_layers()
        writing.round_remaining_layers()
        writing.shards.check_complete()
        checkpoint.check_unchanged()
    others = (layer for name, layer in plan.source.layers.items() if name not in plan.kept)
    return Report(
        *(plan.output, checkpoint.nbytes, size, writing.errors, calibrated, plan.skipped),
        kept=list(plan.kept),
        lossy=Counter(layer.encoding.label for layer in others if layer.encoding),
        copied=[path.relative_to(checkpoint.folder).as_posix() for path in carried],
        is_smoothed=smoothing.is_smoothed(config),
        left_out=left_out | dict.fromkeys(plan.dropped, "scales of the source's activations"),
    )


def working_device(device: torch.device | str | None) -> torch.device:
    """Return the device asked for, having tried it, or else the GPU if there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=device).cpu().to(device).device  # "meta" holds no values
    except (RuntimeError, AssertionError, ImportError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise MXFP4Error(f"cannot use the device {str(device)!r} ({cause}); try 'cpu'") from None


class _Writing:
    def __init__(
        self, plan: Plan, shards: ShardWriter, device: torch.device, progress: Progress
    ) -> None:
        self.plan, self.shards, self.device, self.progress = plan, shards, device, progress
        self.errors: dict[str, float] = {}
        self.changed: dict[str, torch.Tensor] = {}
        self.factors: smoothing.Factors = {}
        self.done = 0
        self.total = sum(tensor.spec.nbytes for tensor in plan.copied.values()) + sum(
            map(_stored_bytes, (*plan.quantized.values(), *plan.kept.values(), *plan.decoded))
        )

    def keep_float_tensors(self) -> None:
        for name, tensor in self.plan.copied.items():
            with naming(name):
                for rows in (
                    [self.changed[name]] if name in self.changed else checked_slices(tensor)
                ):
                    self.shards.append({name: rows})
            self._advance(tensor.spec.nbytes)
        for layer in self.plan.decoded:
            for rows in layer.slices(self.device):
                self.shards.append({f"{layer.name}.weight": rows.bfloat16()})
            self._advance(_stored_bytes(layer))

    def keep_packed_layers(self) -> None:
        for name, layer in self.plan.kept.items():
            encoding, (n, k) = self.plan.source.packed[name].encoding, layer.shape
            is_whole = self.plan.output.is_interleaved(name)
            for start, stop in [(0, n)] if is_whole else row_ranges(n, k // 2):
                packed, scales = encoding.read(start, stop)
                if (scales == NAN_SCALE).any():
                    raise MXFP4Error(f"{name}: scale byte 255, which means NaN; repair the source")
                self._append(name, packed, scales)
            self._finish(layer)

    def store(self, fitted: Calibrated) -> None:
        if isinstance(fitted, SmoothingFactors):
            self.factors[fitted.key] = fitted.values
        elif isinstance(fitted, ChangedTensor):
            with naming(fitted.name):
                self.changed[fitted.name] = check_finite(fitted.values.cpu())
        else:
            self._append(fitted.name, fitted.packed, fitted.scales)
            self.errors[fitted.name] = fitted.error
            self._finish(self.plan.quantized[fitted.name])

    def round_remaining_layers(self) -> None:
        layers = [layer for name, layer in self.plan.quantized.items() if name not in self.errors]
        with _layer_threads(self.device) as threads:
            for layer, error in zip(layers, threads.map(self._round, layers), strict=True):
                self.errors[layer.name] = error
                self._finish(layer)

    def _round(self, layer: FloatLayer) -> float:
        """Write the layer and return its relative error."""
        rotate = self.plan.output.rotates(layer.name)
        is_whole = self.plan.output.is_interleaved(layer.name)
        error = size = 0.0
        for rows in [layer.read(self.device)] if is_whole else layer.slices(self.device):
            parts = []
            for part in row_slices(len(rows), layer.shape[1], rows.device):
                with naming(layer.stored.name):
                    values = rotate_blocks(rows[part]) if rotate else rows[part].float()
                    parts.append(quantize(values))
                error = math.hypot(error, dequantize(*parts[-1]).sub_(values).norm().item())
                size = math.hypot(size, values.norm().item())
            packed, scales = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
            self._append(layer.name, packed, scales)
        return error / size if 0 < size < math.inf else 0.0

    def _append(self, name: str, packed: torch.Tensor, scales: torch.Tensor) -> None:
        self.shards.append(self.plan.output.weight_tensors(name, packed.cpu(), scales.cpu()))

    def _finish(self, layer: FloatLayer) -> None:
        stored = self.plan.expert_biases.get(layer.name)
        with naming(layer.name):
            bias = check_finite(stored.read()) if stored else None
        self.shards.append(self.plan.output.other_tensors(layer.name, bias))
        self._advance(_stored_bytes(layer))

    def _advance(self, nbytes: int) -> None:
        self.done += nbytes
        self.progress(self.done, self.total)


@contextmanager
def _layer_threads(device: torch.device) -> Iterator[ThreadPoolExecutor]:
    """On a CPU, a layer for each core beats all cores on each of the quantizer's short steps."""
    cores = torch.get_num_threads()
    count = min(cores, _MOST_THREADS) if device.type == "cpu" else 1
    threads = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


def _stored_bytes(layer: FloatLayer) -> int:
    return math.prod(layer.shape) * (1 if layer.encoding else layer.stored.dtype.itemsize)
