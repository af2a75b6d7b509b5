"""A new checkpoint folder, which is either absent or complete, whatever happens while it fills."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from mxfp4_linear.checkpoints.files.checkpoint import INDEX_FILE, WEIGHTS_FILE
from mxfp4_linear.checkpoints.files.tensor_files import TensorFileWriter, TensorSpec
from mxfp4_linear.errors import MXFP4Error

SHARD_BYTES = 4_000_000_000
_LOCK_FILE, _STAGE = "lock", "checkpoint"


def check_destination(destination: Path, source: Path) -> None:
    target, origin = Path(os.path.realpath(destination)), Path(os.path.realpath(source))
    if target.is_relative_to(origin):
        relation = "is" if target == origin else "lies inside"
        raise MXFP4Error(f"{destination}: the destination {relation} the source; choose another")
    _remove_abandoned(destination.parent)
    _refuse_existing(destination)


@contextmanager
def staged_folder(destination: Path, needed_bytes: int) -> Iterator[Path]:
    """Yield a hidden folder beside `destination`, which takes its name if the block succeeds."""
    prefix = f".{destination.name[:50]}.partial-"
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(destination.parent).free) < needed_bytes:
            raise MXFP4Error(
                f"{destination}: not enough space on the disk: {needed_bytes:,} bytes are needed "
                f"and {free:,} are free"
            )
        with (
            tempfile.TemporaryDirectory(
                prefix=prefix, dir=destination.parent, ignore_cleanup_errors=True
            ) as scratch,
            FileLock(Path(scratch, _LOCK_FILE)),
        ):
            folder = Path(scratch, _STAGE)
            folder.mkdir()
            yield folder
            for path in folder.rglob("*"):
                flush(path)
            _refuse_existing(destination)
            folder.rename(destination)
    except OSError as error:
        raise MXFP4Error(
            f"{destination}: cannot write it: {error.strerror or error}; nothing was left there"
        ) from None


class ShardWriter:
    """Spreads tensors over files, keeping each layer's together, and writes the index."""

    def __init__(self, folder: Path, specs: Mapping[str, TensorSpec], shard_bytes: int) -> None:
        shards = _split(specs, shard_bytes)
        names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
        self.files = [
            TensorFileWriter(folder / (name if len(shards) > 1 else WEIGHTS_FILE), shard)
            for name, shard in zip(names, shards, strict=True)
        ]
        self._file_of = {
            name: file for file, shard in zip(self.files, shards, strict=True) for name in shard
        }
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(spec.nbytes for spec in specs.values())},
                "weight_map": {name: file.path.name for name, file in self._file_of.items()},
            }
            write_json(folder / INDEX_FILE, index)

    def append(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, rows in tensors.items():
            self._file_of[name].append(name, rows)

    def check_complete(self) -> None:
        for file in self.files:
            file.check_complete()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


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


def _refuse_existing(destination: Path) -> None:
    if os.path.lexists(destination):
        raise MXFP4Error(f"{destination}: the destination exists; remove it or choose another")


def _remove_abandoned(parent: Path) -> None:
    """Free what killed conversions left. A running one still holds its lock."""
    with suppress(OSError):
        for scratch in parent.glob(".*.partial-????????"):
            with suppress(OSError):
                if {path.name for path in scratch.iterdir()} <= {_LOCK_FILE, _STAGE}:
                    with FileLock(scratch / _LOCK_FILE, timeout=0):
                        shutil.rmtree(scratch)


def flush(path: Path) -> None:
    """Without this, a power cut could keep the rename and lose the data."""
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
