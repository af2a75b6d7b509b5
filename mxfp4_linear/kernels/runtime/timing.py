"""Time a kernel as a model would run it: from a graph, with weights that are not in the cache."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.runtime.driver import capture_stream

# The last cache before memory. On these AMD cards it is larger than the L2 that torch reports.
_LAST_LEVEL_CACHE_BYTES = {"gfx942": 256 << 20, "gfx950": 256 << 20}
_MAX_COPIES, _MAX_HOST_COPIES = 1024, 256


def copies_to_cover_cache(weight_bytes: int, device: torch.device) -> int:
    """Return how many copies of a weight cover three times the cache, so that each read misses."""
    limit = _MAX_HOST_COPIES if device.type == "cpu" else _MAX_COPIES
    return min(ceil_div(3 * _cache_bytes(device), weight_bytes), limit)


def _cache_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max((int(path.read_text().strip("K\n")) << 10 for path in sizes), default=32 << 20)
    properties = torch.cuda.get_device_properties(device)
    architecture = getattr(properties, "gcnArchName", "").partition(":")[0]
    return _LAST_LEVEL_CACHE_BYTES.get(architecture, properties.L2_cache_size)


def host_seconds(call: Callable[[], object]) -> float:
    """With one thread, this is its own CPU time, to which other processes add little."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    call()
    return clock() - start


class CapturedCalls:
    """One graph that makes every call in turn, on the current device."""

    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        self._count = len(calls)
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # a capture cannot reclaim the pools of graphs that are gone
        stream = capture_stream()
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
        return [1000 * each / self._count for each in milliseconds]


def microseconds_per_call(calls: Sequence[Callable[[], object]], replays: int = 15) -> float:
    """Return the median time of a replay of all the calls, over their number."""
    return statistics.median(CapturedCalls(calls).replay_microseconds(replays))
