"""Finding races: who has touched each element of a memory since they last synchronised."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from treadle.support.memory import Array

_NOBODY, _SEVERAL = -1, -2


class Race(NamedTuple):
    position: int
    """Among the accesses that were recorded together."""
    other_access: str
    """What someone else did to that element: "read" or "wrote"."""


class Ledger:
    """Each element's reader and writer in the current epoch, which lasts from one barrier to the next.

    Readers and writers are tasks or threads, numbered from 0.
    """

    def __init__(self, size: int) -> None:
        self._readers, self._writers = np.full((2, size), _NOBODY, np.int32)
        self._epochs = np.zeros(size, np.int32)

    def record(self, places: Array, who: Array, is_write: bool, epochs: Array | None = None) -> Race | None:
        """Notes accesses that happen at once. Gives the first that races."""
        if epochs is not None:
            stale = places[self._epochs[places] != epochs]
            self._readers[stale] = self._writers[stale] = _NOBODY
            self._epochs[places] = epochs

        def is_foreign(table: Array) -> Array:
            found = table[places]
            return np.asarray((found != _NOBODY) & (found != who))

        own = self._writers if is_write else self._readers
        was_foreign = is_foreign(own)
        own[places] = who  # Where several come to one place, only one of them is left, and the others then differ.
        own[places[was_foreign | (own[places] != who)]] = _SEVERAL
        if (clashes := is_foreign(self._writers)).any():
            return Race(int(clashes.argmax()), "wrote")
        if is_write and (clashes := is_foreign(self._readers)).any():
            return Race(int(clashes.argmax()), "read")
        return None


class CopiesUnderWay:
    """For each element that an asynchronous copy is on its way to, the thread that started it, and its group."""

    def __init__(self, size: int) -> None:
        self._threads, self._groups = np.full((2, size), _NOBODY, np.int32)

    def start(self, places: Array, threads: Array, groups: Array) -> None:
        self._threads[places], self._groups[places] = threads, groups

    def are_under_way(self, places: Any) -> Array:
        return np.asarray(self._threads[places] != _NOBODY)

    def finish(self, places: Array, groups: Array) -> tuple[Array, Array]:
        """Ends those copies to `places` that belong to earlier groups than `groups`. Gives their places and threads."""
        arrived = places[self.are_under_way(places) & (self._groups[places] < groups)]
        threads = self._threads[arrived]
        self._threads[arrived] = _NOBODY
        return arrived, threads
