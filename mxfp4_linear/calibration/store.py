"""Where finished work waits: in memory, or in a folder from which a later run can go on."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from mxfp4_linear.calibration.ranks import ALONE, Ranks
from mxfp4_linear.checkpoints.files.destination import check_room, flush, write_json
from mxfp4_linear.errors import MXFP4Error

Tree = dict[str, Any]  # of tensors, and of more trees

_LOCK_FILE, _SETTINGS_FILE = "mxfp4-linear.lock", "settings.json"
_FINISHED, _UNFINISHED = ".safetensors", ".unfinished"

logger = logging.getLogger(__name__)


class Store:
    """The first rank holds all. Any rank may `put`, and all must call `has` and `get` together."""

    def __init__(self, ranks: Ranks = ALONE) -> None:
        self.ranks = ranks
        self._held: dict[str, dict[str, torch.Tensor]] = {}

    def begin(self, settings: Mapping[str, object], needed_bytes: int) -> None:
        """Say all that decides the work, each under a name that a user would know."""

    def put(self, key: str, tree: Tree) -> None:
        if self.ranks.is_first:
            self._write(key, dict(_flattened(tree)))

    def has(self, key: str) -> bool:
        return self.ranks.from_first(lambda: self._has(key))

    def get(self, key: str) -> Tree | None:
        return self.ranks.from_first(lambda: self.read(key))

    def read(self, key: str) -> Tree | None:
        """For the first rank alone."""
        if not self._has(key):
            return None
        tree: Tree = {}
        for name, tensor in self._read(key).items():
            *parents, leaf = name.split("/")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[leaf] = tensor
        return tree

    def scratch_file(self) -> IO[bytes]:
        """It has no name, so nothing is left of it however the process ends."""
        return tempfile.TemporaryFile()

    def _has(self, key: str) -> bool:
        return key in self._held

    def _read(self, key: str) -> dict[str, torch.Tensor]:
        return self._held[key]

    def _write(self, key: str, tensors: dict[str, torch.Tensor]) -> None:
        self._held[key] = {name: tensor.clone() for name, tensor in tensors.items()}


class WorkFolder(Store):
    """Lies beside a conversion's destination. A file in it is either absent or complete."""

    def __init__(self, destination: Path, ranks: Ranks = ALONE) -> None:
        super().__init__(ranks)
        self.path = destination.parent / f"{destination.name[:200]}.calibrating"
        self._lock = FileLock(self.path / _LOCK_FILE, timeout=0, thread_local=False)

    def __enter__(self) -> "WorkFolder":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._lock.is_locked:
            if failure is None or not self.name_if_needed():
                with suppress(OSError):
                    self._clear()
                    (self.path / _LOCK_FILE).unlink()
                    self.path.rmdir()
            self._lock.release()

    def name_if_needed(self) -> bool:
        """Tell the user of a run that stops, if it leaves any work."""
        if has_work := self._lock.is_locked and self._holds_work():
            logger.info(f"The work so far waits in {self.path}; run the same command to go on")
        return has_work

    def begin(self, settings: Mapping[str, object], needed_bytes: int) -> None:
        if not self.ranks.is_first:
            return
        with self._writing():
            self._take()
            before: dict[str, object] = {}
            with suppress(OSError, ValueError):
                before = json.loads((self.path / _SETTINGS_FILE).read_bytes())
            changed = [name for name in settings if before.get(name, ...) != settings[name]]
            if self._holds_work() and changed:
                logger.info(
                    f"Starting afresh: {', '.join(changed)} changed since {self.path} began"
                )
            elif self._holds_work():
                logger.info(f"Resuming from {self.path}")
            if changed:
                self._clear()
                write_json(self.path / _SETTINGS_FILE, settings)
                flush(self.path / _SETTINGS_FILE)
            held = sum(path.stat().st_size for path in self.path.iterdir())
            check_room(self.path, needed_bytes - held)

    def scratch_file(self) -> IO[bytes]:
        with self._writing():  # /tmp is often small, or is memory
            self.path.parent.mkdir(parents=True, exist_ok=True)
            return tempfile.TemporaryFile(dir=self.path.parent)

    def _take(self) -> None:
        is_ours = self.path.is_dir() and (
            ((self.path / _SETTINGS_FILE).exists() and (self.path / _LOCK_FILE).exists())
            or {path.name for path in self.path.iterdir()} <= {_LOCK_FILE}
        )
        if os.path.lexists(self.path) and not is_ours:
            raise MXFP4Error(f"{self.path}: calibration needs this name for its work; move it away")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise MXFP4Error(f"{self.path}: another run is at work on this destination") from None

    def _holds_work(self) -> bool:
        return any(self.path.glob(f"*{_FINISHED}"))

    def _clear(self) -> None:
        for pattern in (f"*{_FINISHED}", f"*{_UNFINISHED}", ".tmp*", _SETTINGS_FILE):
            for path in self.path.glob(pattern):
                path.unlink()

    def _has(self, key: str) -> bool:
        return (self.path / f"{key}{_FINISHED}").exists()

    def _read(self, key: str) -> dict[str, torch.Tensor]:
        try:
            return load_file(self.path / f"{key}{_FINISHED}")
        except (OSError, SafetensorError) as error:
            raise MXFP4Error(f"{self.path} is damaged ({error}); remove it") from None

    def _write(self, key: str, tensors: dict[str, torch.Tensor]) -> None:
        names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
        tensors = {  # safetensors refuses one tensor under two names
            name: t if names[t.data_ptr()] == name else t.clone() for name, t in tensors.items()
        }
        with self._writing():
            save_file(tensors, path := self.path / f"{key}{_UNFINISHED}")
            flush(path)
            path.replace(path.with_suffix(_FINISHED))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise MXFP4Error(f"{self.path}: cannot write it: {cause}") from None


def _flattened(tree: Tree, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value.cpu().contiguous()
