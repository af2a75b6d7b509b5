"""A new checkpoint folder, which is either absent or complete, whatever happens while it fills."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from mxfp4_linear.errors import MXFP4Error

_LOCK_FILE, _STAGE = "lock", "checkpoint"


def check_destination(destination: Path, source: Path) -> None:
    target, origin = Path(os.path.realpath(destination)), Path(os.path.realpath(source))
    if target.is_relative_to(origin):
        relation = "is" if target == origin else "lies inside"
        raise MXFP4Error(f"{destination}: the destination {relation} the source; choose another")
    _remove_abandoned(destination.parent)
    _refuse_existing(destination)


def check_room(destination: Path, needed_bytes: int) -> None:
    parent = next(each for each in destination.absolute().parents if each.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise MXFP4Error(f"{destination}: cannot write it: {parent} is not a writable folder")
    if (free := shutil.disk_usage(parent).free) < needed_bytes:
        raise MXFP4Error(
            f"{destination}: not enough space on the disk: {needed_bytes:,} bytes are needed "
            f"and {free:,} are free"
        )


@contextmanager
def staged_folder(destination: Path, needed_bytes: int) -> Iterator[Path]:
    """Yield a hidden folder beside `destination`, which takes its name if the block succeeds."""
    prefix = f".{destination.name[:50]}.partial-"
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        check_room(destination, needed_bytes)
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


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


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
