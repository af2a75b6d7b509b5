"""Carries out a conversion's plan, a slice of a tensor at a time."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from mxfp4_linear.checkpoints.calibrated import Calibrated, Rescaled, SmoothingFactors
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.checkpoints.files.shards import ShardWriter
from mxfp4_linear.checkpoints.files.tensor_files import row_ranges
from mxfp4_linear.checkpoints.float_layer import FloatLayer, check_finite, checked_slices
from mxfp4_linear.checkpoints.smoothing_record import Factors
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import (
    NAN_SCALE,
    dequantize,
    quantize,
    quantize_tokens,
    rotate_blocks,
    row_slices,
)

Progress = Callable[[int, int], None]  # how much of the source is done, and its total

_MAX_THREADS = 8  # each holds a slice of a layer, and more would outrun the disk


class Writing:
    def __init__(
        self, plan: ConversionPlan, shards: ShardWriter, device: torch.device, progress: Progress
    ) -> None:
        self.plan, self.shards, self.device, self.progress = plan, shards, device, progress
        self.errors: dict[str, float] = {}
        self.changed: dict[str, torch.Tensor] = {}
        self.factors: Factors = {}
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
            is_transposed = self.plan.is_written_transposed(layer)
            for rows in [layer.read(self.device).T] if is_transposed else layer.slices(self.device):
                self.shards.append({f"{layer.name}.weight": rows.to(layer.float_dtype)})
            self._advance(_stored_bytes(layer))

    def keep_packed_layers(self) -> None:
        for name, layer in self.plan.kept.items():
            encoding, (n, k) = self.plan.source.packed[name].encoding, layer.shape
            is_whole = self.plan.output.is_interleaved(name)
            for start, stop in [(0, n)] if is_whole else row_ranges(n, k // 2):
                with naming(name):
                    packed, scales = encoding.read(start, stop)
                if (scales == NAN_SCALE).any():
                    raise MXFP4Error(f"{name}: scale byte 255, which means NaN; repair the source")
                self._append(name, packed, scales)
            self._finish(layer)

    def write_fp8_layers(self) -> None:
        for name, layer in self.plan.fp8.items():
            if name in self.errors:  # calibrated
                continue
            start = 0
            for rows in layer.slices(self.device):  # which also checks the values that are kept
                stop = start + len(rows)
                if (form := self.plan.kept_fp8.get(name)) and layer.as_fp8:
                    values, scales = layer.as_fp8.read(start, stop)
                    height = form.block[0] if form.block else 1
                    self._append(name, values, scales[-start % height :: height])
                else:
                    self._append(name, *quantize_tokens(rows))
                start = stop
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
            self._finish(self.plan.rounded[fitted.name])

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
        is_static = self.plan.operation(layer.name).static_scale
        scale = self.plan.source.stored_mxfp4[layer.name].read_input_scale() if is_static else None
        self.shards.append(self.plan.output.other_tensors(layer.name, bias, scale))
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
