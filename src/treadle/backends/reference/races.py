"""Finding races: who has touched each element of a memory since they last synchronised."""

from __future__ import annotations

import numpy as np

from treadle.support.memory import Array

_NOBODY, _SEVERAL = -1, -2


class Ledger:
    """Each element's reader and writer in the current epoch. Those who take part are numbered from 0."""

    def __init__(self, size: int) -> None:
        self._readers, self._writers = np.full((2, size), _NOBODY, np.int32)
        self._epochs = np.zeros(size, np.int32)

    def record(self, places: Array, who: Array, is_write: bool, epochs: Array | None = None) -> tuple[int, str] | None:
        """Notes accesses that happen at once. If one races, gives its position and what someone else did there."""
        if epochs is not None:
            stale = places[self._epochs[places] != epochs]
            self._readers[stale] = self._writers[stale] = _NOBODY
            self._epochs[places] = epochs

        def is_foreign(table: Array) -> Array:
            found = table[places]
            return np.asarray((found != _NOBODY) & (found != who))

        own = self._writers if is_write else self._readers
        was_foreign = is_foreign(own)
        own[places] = who
        own[places[was_foreign | (own[places] != who)]] = _SEVERAL
        if (clashes := is_foreign(self._writers)).any():
            return int(clashes.argmax()), "wrote"
        if is_write and (clashes := is_foreign(self._readers)).any():
            return int(clashes.argmax()), "read"
        return None
