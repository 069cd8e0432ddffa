"""Counting the passes that a GPU's shared memory takes beyond one, because threads want different words of one bank.

Each statement counts once, for the first warp and the first iteration of its loops. A thread's neighbouring elements
make one access, as they do in generated code.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.kernel.ir.expression import Load, Space, Storage, loads, lookups
from treadle.kernel.ir.footprints import on_arrays
from treadle.kernel.ir.nest import Assign, Nest, assignments
from treadle.kernel.ir.stages import THREADS, Store, expressions_of, of_type, volume
from treadle.support.memory import Array
from treadle.targets.banks import BANK_BYTES, BANKS, CHUNK_BYTES, LINE_BYTES
from treadle.targets.target import WARP


def _addresses(assign: Assign) -> dict[tuple[Storage, bool], Array]:
    """For the reads and for the writes of each shared buffer: a row for each element, and a column for each thread."""
    threads = of_type(assign.tile, *THREADS)
    copies = [axis for axis in assign.tile if axis not in threads]
    thread_numbers, copy_numbers = np.arange(min(volume(threads), WARP))[None], np.arange(volume(copies))[:, None]
    counters: dict[Any, Any] = defaultdict(int)  # Every loop is at its first iteration.
    for axes, points in ((threads, thread_numbers), (copies, copy_numbers)):
        counters |= zip((axis.symbol for axis in axes), np.unravel_index(points, [axis.size for axis in axes] or [1]))
    accesses: list[Load | Store] = [*loads(expressions_of(assign.stores)), *assign.stores]
    found = defaultdict(list)
    for access in accesses:
        if access.storage.space is Space.LOCAL and not lookups([access.address]):
            rows = np.broadcast_to(on_arrays(access.address, counters), (copy_numbers.size, thread_numbers.size))
            found[access.storage, isinstance(access, Store)].append(rows)
    return {key: np.unique(np.concatenate(rows), axis=0) for key, rows in found.items()}


def _is_aligned_run(rows: Array, length: int) -> bool:
    """Whether, for every thread, the first `length` elements are neighbours that start at a multiple of that."""
    return bool(len(rows) >= length and (rows[0] % length == 0).all() and (np.diff(rows[:length], axis=0) == 1).all())


def _runs(rows: Array, longest: int) -> Iterator[tuple[Array, int]]:
    """The first addresses and the length of each access."""
    while len(rows):
        length = longest
        while length > 1 and not _is_aligned_run(rows, length):
            length //= 2
        yield rows[0], length
        rows = rows[length:]


def _conflicts(storage: Storage, starts: Array, length: int) -> int:
    if swizzle := storage.swizzle:
        starts = starts ^ (starts >> swizzle.shift & swizzle.mask)
    nbytes = max(length * storage.dtype.itemsize, BANK_BYTES)
    words = starts[:, None] * storage.dtype.itemsize // BANK_BYTES + np.arange(nbytes // BANK_BYTES)
    together = LINE_BYTES // nbytes  # Wide accesses are served for half or a quarter of the warp at a time.
    groups = (np.unique(words[first : first + together]) for first in range(0, len(words), together))
    return sum(int(np.bincount(group % BANKS).max()) - 1 for group in groups)


def bank_conflicts(nest: Nest) -> int:
    count = 0
    for assign in assignments(nest.body):
        for (storage, _), rows in _addresses(assign).items():
            runs = _runs(rows, CHUNK_BYTES // storage.dtype.itemsize)
            count += sum(_conflicts(storage, starts, length) for starts, length in runs)
    return count
