"""LDS: its bounds, the reads that are in flight, and its banks."""

import functools
from dataclasses import dataclass

import numpy as np

from .errors import MissingWait, OutOfBounds
from .waves import LANE, LANES

_BANKS = {"gfx942": 32, "gfx950": 64}  # of four bytes each
# gfx950 serves a 16-byte read in four phases: these lanes, the rest of 32, and the same plus 32.
_FIRST_PHASE = [*range(4), *range(12, 16), *range(20, 28)]


@dataclass(eq=False)
class _Read:
    wave: int
    places: np.ndarray
    size: int
    crossed_barrier: bool = False
    is_retired: bool = False


class LocalMemory:
    """The LDS of each workgroup that is resident. It starts as 0xFF, a NaN in every format."""

    def __init__(self, workgroups: int, size: int):
        self.size = size
        self.data = np.full(workgroups * size, 0xFF, np.uint8)
        self._reads: set[_Read] = set()
        self._marks = np.zeros(self.data.size // 4 + 1, bool)

    def locate(self, waves, addresses: np.ndarray, size: int) -> np.ndarray:
        """Where the active lanes' addresses lie in `data`."""
        addresses = waves.every_lane(addresses)
        end = int(addresses.max(where=waves.all_active or waves.active, initial=0)) + size
        if end > self.size and waves.active.any():
            raise OutOfBounds(f"it reaches byte {end} of LDS, which has {self.size}")
        return (addresses + waves.lds_slots[:, None] * self.size)[waves.active]

    def start_read(self, waves, places: np.ndarray, size: int):
        """A read may take its data at any time before its wait. Returns what ends it."""
        read = _Read(waves.index, places, size)
        self._reads.add(read)

        def retire():
            # Past a barrier, other waves cannot know when this one waits, until the next barrier.
            read.is_retired = True
            if not read.crossed_barrier:
                self._reads.discard(read)

        return retire

    def pass_barrier(self) -> None:
        self._reads = {read for read in self._reads if not read.is_retired}
        for read in self._reads:
            read.crossed_barrier = True

    def check_write(self, waves, places: np.ndarray, size: int, is_in_order: bool) -> None:
        """A `ds_write` keeps its order with its own wave's reads, and a load to LDS does not."""
        exposed = [
            read
            for read in self._reads
            if read.wave != waves.index or not (is_in_order or read.is_retired)
        ]
        if not (exposed and waves.launch.code.is_strict):
            return
        written = _words(places, size)
        self._marks[written] = True
        for read in exposed:
            if self._marks[_words(read.places, read.size)].any() and _overlap(read, places, size):
                raise MissingWait(f"it overwrites LDS under wave {read.wave}'s unwaited ds_read")
        self._marks[written] = False


def _words(places: np.ndarray, size: int) -> np.ndarray:
    return (places >> 2)[:, None] + np.arange(max(size // 4, 1))


def _overlap(read: _Read, places: np.ndarray, size: int) -> bool:
    taken, written = read.places[:, None] + np.arange(read.size), places[:, None] + np.arange(size)
    return bool(np.isin(taken, written).any())


def bank_conflicts(waves, addresses: np.ndarray, size: int, is_read: bool) -> int:
    """The cycles that one access loses, summed over the waves."""
    addresses, target = waves.every_lane(addresses), waves.launch.code.target
    words = np.where(waves.active, (addresses >> 2).astype(np.int32), np.int32(-1))
    if (words == words[0]).all():
        return len(words) * _lost_cycles(words[0].tobytes(), size, is_read, target)
    return sum(_lost_cycles(row.tobytes(), size, is_read, target) for row in words)


@functools.lru_cache(maxsize=1 << 14)
def _lost_cycles(first_words: bytes, size: int, is_read: bool, target: str) -> int:
    """A phase takes a cycle for each word of its busiest bank. Lanes share a word for free."""
    words, banks, lost = np.frombuffer(first_words, np.int32), _BANKS[target], 0
    for lanes in _phases(size, is_read, target):
        asked = np.unique(_words(4 * words[lanes & (words >= 0)], size))
        lost += max(int(np.bincount(asked % banks, minlength=1).max()) - 1, 0)
    return lost


@functools.cache
def _phases(size: int, is_read: bool, target: str) -> list[np.ndarray]:
    """Where the order is not documented, neighbours that fill the banks once are taken together."""
    if is_read and size == 16 and target == "gfx950":
        phase = 2 * (LANE // 32) + np.isin(LANE % 32, _FIRST_PHASE)
    else:
        phase = LANE // min(4 * _BANKS[target] // {12: 16}.get(size, size), _BANKS[target], LANES)
    return [phase == each for each in np.unique(phase)]
