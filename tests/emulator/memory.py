"""Global memory, with its bounds."""

from dataclasses import dataclass

import numpy as np

from .caches import Caches
from .errors import OutOfBounds

# Allocations lie a terabyte apart, so that no stray offset reaches a neighbour. Each starts just
# under a multiple of 4 GiB, so that address arithmetic that drops its carry goes astray.
_SLOT_BITS = 40
_START_IN_SLOT = 2**39 - 256


def _items(data: np.ndarray, size: int) -> np.ndarray:
    """A view of bytes whose element i is the `size` bytes from offset i, aligned or not."""
    return np.ndarray(max(data.size - size + 1, 0), f"V{size}", data, strides=(1,))


def gather(data: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    return _items(data, size)[offsets].view(np.uint8).reshape(*offsets.shape, size)


def scatter(data: np.ndarray, offsets: np.ndarray, values: np.ndarray) -> None:
    size = values.shape[-1]
    _items(data, size)[offsets] = np.ascontiguousarray(values).view(f"V{size}")[..., 0]


@dataclass(eq=False)
class Allocation:
    name: str
    data: np.ndarray
    base: int
    bytes_read: int = 0
    bytes_written: int = 0

    @property
    def size(self) -> int:
        return self.data.size


class GlobalMemory:
    """The allocations that one launch can reach. Addresses and workgroups are flat arrays."""

    def __init__(self, caches: Caches):
        self.caches = caches
        self.allocations: dict[int, Allocation] = {}

    def map(self, name: str, data: np.ndarray) -> Allocation:
        slot = len(self.allocations) + 1
        self.allocations[slot] = Allocation(name, data, (slot << _SLOT_BITS) + _START_IN_SLOT)
        return self.allocations[slot]

    def _locate(self, addresses: np.ndarray, size: int) -> tuple[Allocation, np.ndarray]:
        allocation = self.allocations.get(int(addresses[0]) >> _SLOT_BITS)
        if allocation is None:
            raise OutOfBounds(f"address {int(addresses[0]):#x} is in no allocation")
        offsets = addresses - allocation.base
        first, end = int(offsets.min()), int(offsets.max()) + size
        if first < 0 or end > allocation.size:
            raise OutOfBounds(
                f"it reaches bytes {first} to {end} of {allocation.name}, "
                f"which has {allocation.size}"
            )
        return allocation, offsets

    def load(self, addresses, size: int, workgroups, bypasses_caches: bool) -> np.ndarray:
        allocation, offsets = self._locate(addresses, size)
        if self.caches.has_stores(allocation):
            words = _words(offsets, size)
            self.caches.check_load(allocation, words, workgroups[:, None], bypasses_caches)
        allocation.bytes_read += offsets.size * size
        return gather(allocation.data, offsets, size)

    def load_scalar(self, addresses, size: int) -> np.ndarray:
        allocation, offsets = self._locate(addresses, size)
        if self.caches.has_stores(allocation):
            self.caches.check_scalar_load(allocation, _words(offsets, size))
        allocation.bytes_read += offsets.size * size
        return gather(allocation.data, offsets, size)

    def store(self, addresses, values: np.ndarray, workgroups):
        """Returns what a write-through store does when it retires."""
        size = values.shape[-1]
        allocation, offsets = self._locate(addresses, size)
        scatter(allocation.data, offsets, values)
        allocation.bytes_written += values.size
        return self.caches.store(allocation, _words(offsets, size), workgroups[:, None])

    def atomic(self, addresses, operands: np.ndarray, workgroups, update) -> np.ndarray:
        """Apply `update(old, operand)` to one word after another. Returns the old words."""
        allocation, offsets = self._locate(addresses, 4)
        if self.caches.has_stores(allocation):
            self.caches.check_load(allocation, _words(offsets, 4), workgroups[:, None], True)
        self.caches.signal(workgroups)
        old = np.empty(len(offsets), np.uint32)
        for index, offset in enumerate(offsets.tolist()):
            word = allocation.data[offset : offset + 4].view(np.uint32)
            old[index] = word[0]
            word[:] = update(word, operands[index : index + 1]).view(np.uint32)
        allocation.bytes_written += old.nbytes
        return old


def _words(offsets: np.ndarray, size: int) -> np.ndarray:
    return (offsets >> 2)[:, None] + np.arange(max(size // 4, 1))
