"""The converter: a checkpoint in, an MXFP4 one out, a slice of a tensor at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from mxfp4_linear.calibration.results import Calibrated, Rescaled, SmoothingFactors
from mxfp4_linear.checkpoints import smoothing_record
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.checkpoints.files.checkpoint import CONFIG_FILE, Checkpoint
from mxfp4_linear.checkpoints.files.destination import (
    SHARD_BYTES,
    ShardWriter,
    check_destination,
    staged_folder,
    write_json,
)
from mxfp4_linear.checkpoints.files.hub import Location, local_path
from mxfp4_linear.checkpoints.files.side_files import copy_side_files
from mxfp4_linear.checkpoints.files.tensor_files import row_ranges
from mxfp4_linear.checkpoints.float_layer import FloatLayer, check_finite, checked_slices
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.checkpoints.writer import Output, check_format
from mxfp4_linear.device import working_device
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import NAN_SCALE, dequantize, quantize, rotate_blocks, row_slices
from mxfp4_linear.operation import DEFAULT_SCHEME
from mxfp4_linear.recipe.recipe import Recipe

_MAX_THREADS = 8  # each holds a slice of a layer, and more would outrun the disk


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


HighPrecision = Callable[
    [ConversionPlan, torch.device], Mapping[str, str]
]  # more layers to skip, with reasons
Calibrator = Callable[[ConversionPlan, torch.device], Iterable[Calibrated]]
Progress = Callable[[int, int], None]  # how much of the source is done, and its total


def convert(
    source: Location,
    destination: Location,
    *,
    scheme: str = DEFAULT_SCHEME,
    format_name: str | None = None,
    ignore: Sequence[str] = (),
    scheme_for: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    rotate: bool = False,
    revision: str | None = None,
    high_precision: HighPrecision | None = None,
    calibrator: Calibrator | None = None,
    device: torch.device | str | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress = lambda done, total: None,
) -> Report:
    """Write an MXFP4 checkpoint. Layers that `calibrator` does not yield are rounded to nearest."""
    recipe = Recipe.of(scheme, ignore, scheme_for, rotate)
    for name in (scheme, *(name for _, name in recipe.scheme_for)):
        check_format(format_name, name)
    device, target = working_device(device), local_path(destination)
    check_destination(target, local_path(source))  # before any download
    checkpoint = Checkpoint.open(source, revision)
    checkpoint.refuse_adapter("merge it with PEFT's merge_and_unload(), or move it away")
    plan = ConversionPlan(Source(checkpoint), recipe, format_name)
    carried, left_out = checkpoint.sort_other_files()
    if high_precision:
        with torch.no_grad():
            plan = ConversionPlan(plan.source, recipe, format_name, high_precision(plan, device))
    specs = plan.specs()
    size = sum(spec.nbytes for spec in specs.values())

    with staged_folder(target, size) as folder, torch.no_grad():
        copy_side_files(carried, checkpoint.folder, folder)
        writing = _Writing(plan, ShardWriter(folder, specs, shard_bytes), device, progress)
        for fitted in calibrator(plan, device) if calibrator else ():
            writing.store(fitted)
        calibrated, config = list(writing.errors), plan.config()
        if writing.factors:
            smoothing_record.write_factors(folder, writing.factors)
            config[smoothing_record.RECORD] = smoothing_record.marked_as_smoothed(config)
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
        is_smoothed=smoothing_record.is_smoothed(config),
        left_out=left_out | dict.fromkeys(plan.dropped, "scales of the source's activations"),
    )


class _Writing:
    def __init__(
        self, plan: ConversionPlan, shards: ShardWriter, device: torch.device, progress: Progress
    ) -> None:
        self.plan, self.shards, self.device, self.progress = plan, shards, device, progress
        self.errors: dict[str, float] = {}
        self.changed: dict[str, torch.Tensor] = {}
        self.factors: smoothing_record.Factors = {}
        self.done = 0
        self.total = sum(tensor.spec.nbytes for tensor in plan.copied.values()) + sum(
            map(_stored_bytes, plan.rewritten)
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
        elif isinstance(fitted, Rescaled):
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
    count = min(cores, _MAX_THREADS) if device.type == "cpu" else 1
    threads = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


def _stored_bytes(layer: FloatLayer) -> int:
    return math.prod(layer.shape) * (1 if layer.encoding else layer.stored.dtype.itemsize)
