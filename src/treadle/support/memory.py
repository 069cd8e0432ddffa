"""Aligned host memory, with a small pool in front of the allocator."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.support.counters import counters
from treadle.support.platform import untouched_pages

ALIGNMENT = 64
"""A cache line, and the widest vector register."""
POOL_BYTES = 256 << 20
"""Freed blocks are kept up to this total, because touching fresh pages costs more than most kernels."""
POOL_SIZES = 1024
"""The pool is emptied once it has seen more different sizes than this."""
MOST_SPARE = 2
"""A temporary takes a free block of up to this many times its size, in place of fresh pages."""

Array = NDArray[Any]


def aligned(nbytes: int) -> int:
    """`nbytes`, rounded up to a multiple of `ALIGNMENT`."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def standard_size(nbytes: int) -> int:
    """The next of four sizes in each doubling, so a fifth of a block at most is spare."""
    unit = max((1 << nbytes.bit_length()) // 8, ALIGNMENT)
    return -(-nbytes // unit) * unit


def allocate(nbytes: int) -> tuple[Array, int]:
    """Aligned bytes, and their address.

    They are zero, because a tile computes on rows past a run-time size, and what malloc leaves there, such as
    pointers, reads as subnormal floats, which are some thirty times slower.
    """
    try:
        block = np.zeros(nbytes + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError, OverflowError):
        raise MemoryError(f"cannot allocate {nbytes:,} bytes.") from None
    address = block.ctypes.data
    skip = -address % ALIGNMENT
    return block[skip : skip + nbytes], address + skip


class _Pool:
    """Free blocks by their size, each with its address."""

    def __init__(self) -> None:
        self.blocks: dict[int, list[tuple[Array, int]]] = defaultdict(list)
        self.nbytes, self.most_bytes, self.most_sizes = 0, POOL_BYTES, POOL_SIZES


_POOL = _Pool()


class Memory:
    """A block of bytes that goes back to the pool when it is dropped."""

    __slots__ = ("address", "bytes", "nbytes")
    # Class attributes outlive the module's globals while the interpreter shuts down.
    _pool, _counters = _POOL, counters

    def __init__(self, nbytes: int) -> None:
        try:
            self.bytes, self.address = _POOL.blocks[nbytes].pop()
            _POOL.nbytes -= nbytes
        except LookupError:
            self.bytes, self.address = allocate(nbytes)
        self.nbytes = nbytes
        counters.live_bytes = live = counters.live_bytes + nbytes
        if live > counters.peak_bytes:
            counters.peak_bytes = live

    def __del__(self) -> None:
        try:
            pool, nbytes = self._pool, self.nbytes
        except AttributeError:  # Allocating it failed, or was interrupted.
            return
        self._counters.live_bytes -= nbytes
        if 0 < nbytes <= pool.most_bytes:
            if pool.nbytes + nbytes > pool.most_bytes or len(pool.blocks) > pool.most_sizes:
                pool.blocks.clear()
                pool.nbytes = 0
            pool.blocks[nbytes].append((self.bytes, self.address))
            pool.nbytes += nbytes

    def array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        """The bytes as an array, valid only while this object lives."""
        return self.bytes.view(dtype).reshape(shape)

    def copy(self) -> Memory:
        other = Memory(self.nbytes)
        other.bytes[:] = self.bytes
        return other


class Roomy(Memory):
    """The start of a block of a standard size. Results whose sizes vary can then take each other's from the pool."""

    __slots__ = ("_whole",)

    def __init__(self, nbytes: int) -> None:
        self._whole = whole = Memory(standard_size(nbytes))
        self.bytes, self.address, self.nbytes = whole.bytes[:nbytes], whole.address, nbytes

    def __del__(self) -> None:
        """The whole block frees itself."""


def spare_memory(nbytes: int) -> Memory:
    """A block of the next standard size, or a larger one that the pool has."""
    room = nbytes = standard_size(nbytes)
    while not _POOL.blocks.get(room):
        if (room := standard_size(room + 1)) > MOST_SPARE * nbytes:
            return Memory(nbytes)
    return Memory(room)


class Borrowed(Memory):
    """Part of a larger block, which it keeps alive."""

    __slots__ = ()

    def __init__(self, block: Array) -> None:
        self.bytes, self.address, self.nbytes = block, block.ctypes.data, block.nbytes
        counters.live_bytes += self.nbytes
        counters.peak_bytes = max(counters.peak_bytes, counters.live_bytes)

    def __del__(self) -> None:
        self._counters.live_bytes -= getattr(self, "nbytes", 0)


def reserved(nbytes: int) -> Memory:
    """A block that will mostly be left untouched. In NumPy's huge pages, each first write would clear 2 MiB."""
    try:
        return Borrowed(np.frombuffer(untouched_pages(nbytes), np.uint8))
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {nbytes:,} bytes.") from None


def adjacent(sizes: Sequence[int]) -> list[Memory]:
    """Parts of one block, with these sizes. The block is large enough for huge pages, which are read faster."""
    starts = list(itertools.accumulate(map(aligned, sizes), initial=0))
    block, _ = allocate(starts[-1])
    return [Borrowed(block[start : start + size]) for start, size in zip(starts, sizes)]


def packed(parts: Sequence[Array]) -> list[Memory]:
    """Copies of byte arrays, in `adjacent` memory."""
    memories = adjacent([len(part) for part in parts])
    for memory, part in zip(memories, parts):
        memory.bytes[:] = part
    return memories
