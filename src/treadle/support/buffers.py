"""The memory of a computed value, with the record of who may still read it. `lazy/ownership.py` reads that record."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import ref

import numpy as np

from treadle.support.forks import hold_across_forks
from treadle.support.memory import Array, Memory

FEWEST_PRUNED = 8
"""A shorter list of readers is not worth searching for dead ones."""

Readers: TypeAlias = list[ref[Any]]
"""Those who may still read something. The list keeps none of them alive."""
_pruning = threading.RLock()
hold_across_forks(_pruning)


def note_reader(readers: Readers, reader: object) -> None:
    """Adds a reader. Whenever the list reaches a power of two, it is searched for dead and repeated ones."""
    readers.append(ref(reader))
    if len(readers) >= FEWEST_PRUNED and (count := len(readers)).bit_count() == 1:
        with _pruning:  # Other threads may append meanwhile.
            first = readers[:count]
            alive = {id(each): each for each in first if each() is not None}.values()
            # Otherwise the list is left to double, or it would be searched again within a few notes.
            if 2 * len(alive) <= count:
                readers[: len(first)] = alive


class Buffer:
    """The memory of a computed value, and who may read or write it."""

    __slots__ = ("__weakref__", "memory", "readers", "sharer", "version", "writer")
    is_constant = False
    """Whether the memory belongs to another library, which has promised not to change it."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.readers: Readers = []
        self.sharer: Callable[[], object] | None = None
        """Set once another library can write to the memory. Gives the one value that is meant to see such writes."""
        self.writer: Any = None
        """The transaction that is overwriting the memory now."""
        self.version = 0
        """How often the memory has been overwritten."""

    @staticmethod
    def of(values: Array, dtype: np.dtype[Any]) -> Buffer:
        """A dense copy of `values`, converted to `dtype`."""
        memory = Memory(values.size * dtype.itemsize)
        np.copyto(memory.array(dtype, values.shape), values, casting="unsafe")
        return Buffer(memory)
