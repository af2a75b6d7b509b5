"""What one workgroup's stores look like to another, on a device of eight XCDs.

Each XCD has its own L2 and each compute unit its own L1, and nothing keeps them coherent while a
kernel runs. A word that another workgroup stored is fresh only after all of these, in order:

1. it left the writer's L2 (`buffer_wbl2`, or a write-through store, and the wait for it), unless
   both workgroups share an XCD;
2. the writer said so, with an atomic;
3. the reader dropped its cached lines (`buffer_inv`), unless its load bypasses them.

Any other such read fails at once. On the card it would return old data some of the time.
"""

import numpy as np

from .errors import StaleRead

XCDS = 8
_WORD = np.dtype([("writer", np.int32), ("visible_at", np.int32), ("dirty", bool)])


class Caches:
    def __init__(self, workgroups: int, random: np.random.Generator):
        # The card deals workgroups to XCDs in turn, but does not promise to.
        self.xcd = random.permutation(workgroups) % XCDS
        self.signalled_at = np.zeros(workgroups, np.int32)
        self.invalidated_at = np.zeros(workgroups, np.int32)
        self._clock = 0
        self._words: dict[object, np.ndarray] = {}
        self._dirty: list[tuple[np.ndarray, np.ndarray]] = []

    def _tick(self) -> int:
        self._clock += 1
        return self._clock

    def has_stores(self, allocation) -> bool:
        return allocation in self._words

    def store(self, allocation, words: np.ndarray, workgroups: np.ndarray):
        """Leave `words` dirty in their writers' L2. Returns what writes them through."""
        if allocation not in self._words:
            self._words[allocation] = np.zeros(allocation.size // 4 + 1, _WORD)
        state = self._words[allocation]
        state["writer"][words] = workgroups
        state["visible_at"][words] = self._tick()
        state["dirty"][words] = True
        self._dirty.append((state, words.reshape(-1)))
        return lambda: self._publish(state, words.reshape(-1))

    def _publish(self, state: np.ndarray, words: np.ndarray) -> None:
        words = words[state["dirty"][words]]
        state["dirty"][words] = False
        state["visible_at"][words] = self._tick()

    def write_back(self, workgroups: np.ndarray):
        """Start writing back the L2 of these workgroups. Returns what completes it."""
        flushed = np.isin(np.arange(XCDS), self.xcd[workgroups])
        leaving, staying = [], []
        for state, words in self._dirty:
            words = words[state["dirty"][words]]
            if words.size:
                staying.append((state, words))
                leaving.append((state, words[flushed[self.xcd[state["writer"][words]]]]))
        self._dirty = staying

        def complete():
            for state, words in leaving:
                self._publish(state, words)

        return complete

    def signal(self, workgroups: np.ndarray) -> None:
        self.signalled_at[workgroups] = self._tick()

    def invalidate(self, workgroups: np.ndarray) -> None:
        self.invalidated_at[workgroups] = self._tick()

    def check_load(self, allocation, words, workgroups, bypasses_caches: bool) -> None:
        state = self._words[allocation][words]
        foreign = (state["visible_at"] > 0) & (state["writer"] != workgroups)
        if not foreign.any():
            return
        state, readers = state[foreign], np.broadcast_to(workgroups, words.shape)[foreign]
        if (state["dirty"] & (self.xcd[state["writer"]] != self.xcd[readers])).any():
            raise StaleRead("it reads data that is still in another XCD's L2: no release fence")
        if (state["visible_at"] > self.signalled_at[state["writer"]]).any():
            raise StaleRead("it reads data that had not been released when its writer signalled")
        if not bypasses_caches and (state["visible_at"] > self.invalidated_at[readers]).any():
            raise StaleRead("it reads another workgroup's data through its cache: no acquire fence")

    def check_scalar_load(self, allocation, words: np.ndarray) -> None:
        if self._words[allocation]["visible_at"][words].any():
            raise StaleRead("the scalar cache does not see stores made during the same launch")
