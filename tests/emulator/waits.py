"""The operations that a wave has in flight, and what `s_waitcnt` retires."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from .errors import MissingWait


class Queue(Enum):
    VECTOR_MEMORY = "vmcnt"
    LDS = "lgkmcnt"
    SCALAR_MEMORY = "lgkmcnt(0)"


class InFlight(NamedTuple):
    fills: frozenset
    """Registers that must not be touched until it retires."""
    land: Callable[[], None] | None
    """What others see only once it retires."""


class Waits:
    def __init__(self):
        self.queues: dict[Queue, list[InFlight]] = {queue: [] for queue in Queue}
        self.pending: set = set()

    def copy(self) -> "Waits":
        """For waves that branch away. What has yet to land is shared, and lands only once."""
        other = Waits()
        other.queues = {queue: list(entries) for queue, entries in self.queues.items()}
        other.pending = set(self.pending)
        return other

    def issue(self, queue: Queue, fills: frozenset, land: Callable[[], None] | None) -> None:
        # A queue returns in order, so only another queue can overwrite a register out of turn.
        if not self.pending.isdisjoint(fills):
            for other, entries in self.queues.items():
                if other is not queue and any(entry.fills & fills for entry in entries):
                    raise MissingWait(f"its destination still awaits {other.value}")
        self.queues[queue].append(InFlight(fills, land and _once(land)))
        self.pending |= fills

    def check(self, registers: frozenset) -> None:
        if not self.pending.isdisjoint(registers):
            file, index = min(self.pending & registers)
            raise MissingWait(f"{file.lower()} register {index} is used before its s_waitcnt")

    def wait(self, vmcnt: int | None, lgkmcnt: int | None) -> None:
        if vmcnt is not None:
            self._retire(Queue.VECTOR_MEMORY, vmcnt)
        if lgkmcnt is not None:
            self._retire(Queue.LDS, lgkmcnt)
        if lgkmcnt == 0:  # Scalar loads return in any order, so no other count covers one.
            self._retire(Queue.SCALAR_MEMORY, 0)
        self.pending = set().union(
            *(entry.fills for entries in self.queues.values() for entry in entries)
        )

    def land_lds_writes(self) -> None:
        """LDS serves a wave in order: its reads see its own writes with no wait."""
        for entry in self.queues[Queue.LDS]:
            if entry.land and not entry.fills:
                entry.land()

    def _retire(self, queue: Queue, keep: int) -> None:
        entries = self.queues[queue]
        while len(entries) > keep:
            if land := entries.pop(0).land:
                land()


def _once(action: Callable[[], None]) -> Callable[[], None]:
    remaining = [action]

    def run():
        if remaining:
            remaining.pop()()

    return run
