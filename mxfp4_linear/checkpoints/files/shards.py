"""Safetensors files whose tensors are declared first, and then filled a few rows at a time.

A name such as `stack[3]` stands for one item of the tensor `stack`, so items can come in any order.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from mxfp4_linear.checkpoints.files.checkpoint import WEIGHTS_FILE
from mxfp4_linear.checkpoints.files.destination import write_json
from mxfp4_linear.checkpoints.files.tensor_files import CODE_OF_DTYPE, LENGTH_BYTES, TensorSpec

SHARD_BYTES = 4_000_000_000
_ITEM = re.compile(r"(?P<stack>.*)\[(?P<index>\d+)\]")


def by_tensor(names: Iterable[str]) -> dict[str, list[str]]:
    """Return each whole tensor's own name, or the names of its items in order."""
    found: dict[str, dict[int, str]] = {}
    for name in names:
        item = _ITEM.fullmatch(name)
        found.setdefault(item["stack"] if item else name, {})[int(item["index"]) if item else 0] = (
            name
        )
    return {tensor: [items[index] for index in sorted(items)] for tensor, items in found.items()}


class TensorFileWriter:
    """Each tensor or item is filled from its first row down."""

    def __init__(self, path: Path, specs: Mapping[str, TensorSpec]) -> None:
        self.path = path
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._unwritten: dict[str, range] = {}
        position, tensors = 0, by_tensor(specs)
        # Widest elements first, so that every tensor is aligned without padding.
        for name in sorted(tensors, key=lambda name: -specs[tensors[name][0]].dtype.itemsize):
            items, start = tensors[name], position
            dtype, shape = specs[items[0]]
            shape = shape if items == [name] else (len(items), *shape)
            if dtype == torch.float4_e2m1fn_x2:
                shape = (*shape[:-1], shape[-1] * 2)
            for item in items:
                self._unwritten[item] = range(position, position := position + specs[item].nbytes)
            offsets = [start, position]
            header[name] = {"dtype": CODE_OF_DTYPE[dtype], "shape": shape, "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % LENGTH_BYTES)
        self._data_start = path.write_bytes(len(text).to_bytes(LENGTH_BYTES, "little") + text)

    def append(self, name: str, rows: torch.Tensor) -> None:
        raw = rows.cpu().contiguous().view(-1).view(torch.uint8).numpy()
        span = self._unwritten[name]
        if len(raw) > len(span):
            raise RuntimeError(f"{name} was given more bytes than it declared")
        with self.path.open("r+b") as file:
            file.seek(self._data_start + span.start)
            file.write(raw.data)
        self._unwritten[name] = span[len(raw) :]

    def check_complete(self) -> None:
        if unfinished := [name for name, span in self._unwritten.items() if span]:
            raise RuntimeError(f"{unfinished[0]} was declared but not written in full")


class ShardWriter:
    """Spreads tensors over files, keeping each layer's together, and writes the index."""

    def __init__(
        self,
        folder: Path,
        specs: Mapping[str, TensorSpec],
        shard_bytes: int,
        whole: str = WEIGHTS_FILE,
    ) -> None:
        """`whole` is the name of the file if one holds all."""
        shards, stem = _split(specs, shard_bytes), Path(whole).stem
        names = [f"{stem}-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
        self.files = [
            TensorFileWriter(folder / (name if len(shards) > 1 else whole), shard)
            for name, shard in zip(names, shards, strict=True)
        ]
        self._file_of = {
            name: file for file, shard in zip(self.files, shards, strict=True) for name in shard
        }
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(spec.nbytes for spec in specs.values())},
                "weight_map": {
                    name: self._file_of[items[0]].path.name
                    for name, items in by_tensor(specs).items()
                },
            }
            write_json(folder / f"{whole}.index.json", index)

    def append(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, rows in tensors.items():
            self._file_of[name].append(name, rows)

    def check_complete(self) -> None:
        for file in self.files:
            file.check_complete()


def _split(specs: Mapping[str, TensorSpec], shard_bytes: int) -> list[dict[str, TensorSpec]]:
    layers: dict[str, dict[str, TensorSpec]] = {}
    for name, spec in specs.items():
        layers.setdefault(name.rpartition(".")[0], {})[name] = spec
    shards: list[dict[str, TensorSpec]] = [{}]
    filled = 0
    for layer in layers.values():
        size = sum(spec.nbytes for spec in layer.values())
        if filled and filled + size > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1] |= layer
        filled += size
    return shards
