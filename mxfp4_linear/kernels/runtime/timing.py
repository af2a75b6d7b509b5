"""Time a kernel as a model would run it: from a graph, with weights that are not in the cache."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

from mxfp4_linear.intmath import ceil_div

# The last cache before memory. On these AMD cards it is larger than the L2 that torch reports.
_LAST_LEVEL_CACHE_BYTES = {"gfx942": 256 << 20, "gfx950": 256 << 20}
_MAX_COPIES = 1024


def copies_to_cover_cache(weight_bytes: int, device: torch.device) -> int:
    """Return how many copies of a weight cover three times the cache, so that each read misses."""
    properties = torch.cuda.get_device_properties(device)
    architecture = getattr(properties, "gcnArchName", "").partition(":")[0]
    cache_bytes = _LAST_LEVEL_CACHE_BYTES.get(architecture, properties.L2_cache_size)
    return min(ceil_div(3 * cache_bytes, weight_bytes), _MAX_COPIES)


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """One for all graphs, because cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device_index)


class CapturedCalls:
    """One graph that makes every call in turn, on the current device."""

    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        self._count = len(calls)
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # a capture cannot reclaim the pools of graphs that are gone
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            calls[0]()  # compiles and allocates whatever a capture may not
            stream.synchronize()
            self._graph.capture_begin()
            try:
                for call in calls:
                    call()
            finally:
                self._graph.capture_end()

    def replay_microseconds(self, replays: int) -> list[float]:
        """Return the time of one call in each of several replays, after one to warm up."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            self._graph.replay()
            event.record()
        events[-1].synchronize()
        milliseconds = map(torch.cuda.Event.elapsed_time, events, events[1:])
        return [1000 * time / self._count for time in milliseconds]


def microseconds_per_call(calls: Sequence[Callable[[], object]], replays: int = 15) -> float:
    """Return the median time of a replay of all the calls, over their number."""
    return statistics.median(CapturedCalls(calls).replay_microseconds(replays))
