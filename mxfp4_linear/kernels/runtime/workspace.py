"""Memory for split-K that no two launches in flight ever share.

Partial sums need no initial value, so each call takes them from torch's allocator, which knows
about streams and graphs. Arrival counters must be zero at launch. Kernels leave them zero, so that
no launch is spent on clearing them, and they are cut from a zeroed arena that is never freed:

- Eager calls share one slice for each stream, whose launches run in order.
- A captured call keeps a slice to itself, because graphs that were captured on one stream may be
  replayed on several at once.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from mxfp4_linear.intmath import round_up
from mxfp4_linear.kernels.runtime.driver import is_capturing

_ARENA_COUNTERS = 1 << 20
_STREAM_COUNTERS = 4096
_CACHE_LINE_COUNTERS = 32


class _Arena:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.chunks: list[torch.Tensor] = []  # graphs hold only addresses, so these stay alive
        self.free = 0
        self.of_stream: dict[int, torch.Tensor] = {}
        self.lock = threading.Lock()

    def top_up(self) -> None:
        """Leave room for the captures to come, which cannot allocate lasting memory."""
        if self.free < _ARENA_COUNTERS // 2:
            with self.lock, ThreadPoolExecutor(1) as other_thread:
                # This thread may be allocating from a pool that is later reused or discarded, as
                # in torch.compile's graph warm-up and vLLM's sleep mode. Pools are per thread.
                self.chunks.append(other_thread.submit(self._zeroed_chunk).result())
                self.free = _ARENA_COUNTERS

    def take(self, count: int) -> torch.Tensor | None:
        count = round_up(count, _CACHE_LINE_COUNTERS)
        with self.lock:
            if count > self.free:
                return None
            self.free -= count
            return self.chunks[-1][self.free : self.free + count]

    def _zeroed_chunk(self) -> torch.Tensor:
        chunk = torch.zeros(_ARENA_COUNTERS, dtype=torch.int32, device=self.device)
        if chunk.is_cuda:
            torch.cuda.current_stream(self.device).synchronize()
        return chunk


_arenas: dict[torch.device, _Arena] = {}


def reserve(device: torch.device) -> None:
    """Set counters aside. Backends call it while preparing, so that launches need not wait."""
    if not is_capturing(device):
        _arena(device).top_up()


def counters(device: torch.device, count: int) -> torch.Tensor:
    """Return at least `count` int32 zeros for one launch, which must leave them zero."""
    arena = _arena(device)
    if count > _STREAM_COUNTERS:
        zeros = None
    elif is_capturing(device):
        zeros = arena.take(count)
    else:
        arena.top_up()
        stream = current_stream(device)
        zeros = arena.of_stream.get(stream)
        if zeros is None and (zeros := arena.take(_STREAM_COUNTERS)) is not None:
            arena.of_stream[stream] = zeros
    # Clearing fresh memory costs a launch, but is right anywhere.
    return torch.zeros(count, dtype=torch.int32, device=device) if zeros is None else zeros


def partials(device: torch.device, count: int) -> torch.Tensor:
    """Return `count` uninitialised float32 values for one call."""
    return torch.empty(count, dtype=torch.float32, device=device)


def current_stream(device: torch.device) -> int:
    """Return the raw handle of the current stream, and 0 on a device without streams."""
    if device.type != "cuda":
        return 0
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch._C._cuda_getCurrentRawStream(index)


def _arena(device: torch.device) -> _Arena:
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _arenas.get(device) or _arenas.setdefault(device, _Arena(device))
