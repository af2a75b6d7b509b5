"""Replacing a model's files inside a folder, which holds the old model or the new one throughout.

The folder itself stays, since it may be a mount point or the working directory, and hold other
files. A model is several files, and only one rename is atomic. So each name first becomes a link
through `current`, which points to the old files; one rename points it to the new ones; and then
the files take the places of the links:

    config.json -> .mxfp4-update-x/current/config.json        current -> old, and then -> new
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from mxfp4_linear.checkpoints.files.destination import flush
from mxfp4_linear.checkpoints.files.tensor_files import CONFIG_FILE, UPDATE_PREFIX
from mxfp4_linear.errors import MXFP4Error

_OLD, _NEW, _CURRENT, _LOCK = "old", "new", "current", "lock"


@contextmanager
def staged_update(folder: Path, stale: Iterable[Path]) -> Iterator[Path]:
    """Yield an empty folder. Its files then replace their namesakes, and `stale` ones go."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for abandoned in folder.glob(f"{UPDATE_PREFIX}*/{_NEW}"):  # a running update holds its lock
            with suppress(TimeoutError), FileLock(abandoned.with_name(_LOCK), timeout=0):
                _settle(abandoned.parent)
        scratch = Path(tempfile.mkdtemp(prefix=UPDATE_PREFIX, dir=folder))
        with FileLock(scratch / _LOCK):
            try:
                (scratch / _NEW).mkdir()
                yield scratch / _NEW
                _switch(scratch, [path.relative_to(folder) for path in stale])
            finally:
                _settle(scratch)
    except (OSError, SafetensorError) as error:
        raise MXFP4Error(
            f"{folder}: cannot write there ({getattr(error, 'strerror', None) or error}), so it "
            "holds what it held; make room, or save to a new folder"
        ) from None


def _switch(scratch: Path, stale: list[Path]) -> None:
    folder, written = scratch.parent, _files_in(scratch / _NEW)
    if not written:  # another rank writes
        return
    for name in written:
        flush(scratch / _NEW / name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    replaced = [name for name in {*written, *stale} if (folder / name).exists()]
    if not replaced:  # without its config it is no model yet, and no links are needed
        for name in sorted(written, key=lambda name: name == Path(CONFIG_FILE)):
            (scratch / _NEW / name).replace(folder / name)
        return
    for name in replaced:
        kept, path = scratch / _OLD / name, folder / name
        kept.parent.mkdir(parents=True, exist_ok=True)
        (os.symlink if path.is_symlink() else os.link)(path.resolve(), kept)
    _point(scratch, scratch / _CURRENT, _OLD)
    for name in {*written, *replaced}:
        target = os.path.relpath(
            scratch.resolve() / _CURRENT / name, (folder / name).parent.resolve()
        )
        _point(scratch, folder / name, target)
    _point(scratch, scratch / _CURRENT, _NEW)


def _point(scratch: Path, link: Path, target: str) -> None:
    (scratch / "link").symlink_to(target)
    (scratch / "link").replace(link)


def _settle(scratch: Path) -> None:
    """Put the current files in the places of their links, and remove all else."""
    for name in {*_files_in(scratch / _OLD), *_files_in(scratch / _NEW)}:
        path, current = scratch.parent / name, scratch / _CURRENT / name
        if path.is_symlink() and scratch.name in path.readlink().parts:
            if current.exists():
                current.replace(path)
            else:
                path.unlink()
    shutil.rmtree(scratch, ignore_errors=True)


def _files_in(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
