"""The disk cache of compiled kernels."""

import hashlib
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from mxfp4_linear.errors import FallbackWarning

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    except RuntimeError:  # a container's user can lack a home; a shared folder would not be safe
        base = Path("/nonexistent")
    return base / "mxfp4_linear"


def cached_binary(identity: str, build: Callable[[], bytes]) -> bytes:
    """Return the binary stored for `identity`, or build and store it.

    Of several processes that start together, one builds and the rest wait. A damaged file is
    built again, and a cache that cannot be written costs only time.
    """
    path = cache_directory() / "kernels" / f"{hashlib.sha256(identity.encode()).hexdigest()}.bin"
    if binary := _read(path):
        return binary
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        except (OSError, NotImplementedError) as error:  # the latter: a file system without locks
            _warn_uncached(path, error)
            return build()
        if binary := _read(path):
            return binary
        binary = build()
        try:
            partial = path.with_suffix(".partial")
            partial.write_bytes(hashlib.sha256(binary).digest() + binary)
            partial.replace(path)
        except OSError as error:
            _warn_uncached(path, error)
        return binary


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, binary = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _warn_uncached(path: Path, error: Exception) -> None:
    reason = getattr(error, "strerror", None) or error
    warnings.warn(
        f"cannot cache kernels in {path.parent} ({reason}), so every start compiles them again; "
        "set XDG_CACHE_HOME to a writable folder",
        FallbackWarning,
        stacklevel=1,
    )
