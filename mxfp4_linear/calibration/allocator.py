"""Settings for a process that calibrates. A library call leaves its caller's alone."""

import ctypes
import os

# glibc's numbers for the trim threshold, the mmap threshold and the most arenas, with our values.
_MALLOC_OPTIONS = {-1: 1 << 30, -3: 1 << 27, -8: 1}
_KEPT_PRIMITIVES = "64"


def tune_allocator() -> None:
    """Reuse freed tensors' pages, whose faults would take a sixth of the time on a CPU."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in _MALLOC_OPTIONS.items():
            mallopt(option, value)
    # Each expert has a new number of tokens, and oneDNN would keep code for a thousand of them.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, _KEPT_PRIMITIVES)
