"""Extends another library where it offers no hook."""

import functools
from collections.abc import Callable
from typing import Any

from mxfp4_linear.errors import MXFP4Error


@functools.cache
def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `owner.name(...)` call `wrapper(original, ...)`."""
    if (original := getattr(owner, name, None)) is None:
        raise MXFP4Error(
            f"{owner.__name__}.{name}, which MXFP4 layers need to extend, is not in this version "
            "of its library; upgrade that and mxfp4-linear"
        )

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
