"""The error that users see, and the warning that announces a fallback."""

from collections.abc import Iterator
from contextlib import contextmanager


class MXFP4Error(ValueError):
    """Bad input. The message names the cause and the way out, so it needs no traceback."""


class FallbackWarning(UserWarning):
    """A slower path ran in place of the usual one. The result is still right."""


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put a layer's or a file's name in front of any `MXFP4Error` raised inside."""
    try:
        yield
    except MXFP4Error as error:
        error.args = (f"{subject}: {error}",)
        raise
