"""Runs a list of kernels in one native call, on a persistent pool of threads: `runner.ll` and `pool.ll`.

A kernel is `i64 f(ptr arguments, i64 start, i64 end, ptr scratch)`. It performs those of tasks start to end - 1 that it
has, and returns how many it has in all. `scratch` is aligned memory that only the running thread uses.

The calls become a table of int64: a header, then instructions that each begin with an opcode.
"""

from __future__ import annotations

import array
import ctypes
import functools
import os
import string
import struct
import time
from collections.abc import Callable, MutableSequence, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.backends.llvm.cache import cached_object
from treadle.backends.llvm.compiler import Loaded, compile_object, load
from treadle.support.errors import verify
from treadle.support.memory import Array, allocate
from treadle.support.settings import MAX_THREADS
from treadle.targets.target import Target, architecture, target_for

SPIN_NANOSECONDS = 200_000
"""How long a worker watches for the next kernel. Waking it from sleep takes some tens of microseconds."""
SPINS_PER_YIELD = 256
"""A few microseconds of pauses, which is several times the cost of the system call."""

PAUSE_NANOSECONDS = 100_000_000
"""How long loops run before Python gets a turn."""

_STOP, _CALL, _THREADED_CALL, _ENTER, _NEXT = range(5)
_START, _HEADER_BYTES = 4, 40
_COUNTER = 2
"""The field of a `%Jump` that holds the counter's slot."""
_PAUSED = -2
_PAUSES = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.isb(i32 15)"}
_POOL_ALIGNMENT = 128
_POOL_BYTES = 256 + 384 * MAX_THREADS
"""The size of `%Pool`, with a `%Seat` for every thread."""


class NativeCall(NamedTuple):
    function: int
    """The kernel's address. Whoever makes the call keeps its code loaded."""
    arguments: tuple[tuple[int, int], ...]
    """A (slot, addend) for each argument, whose value is `slots[slot] + addend`."""
    is_threaded: bool
    fault: int | None = None
    """An argument that points to an int64. If that is not zero after the call, the run stops."""


class NativeLoop(NamedTuple):
    calls: Sequence[NativeCall | NativeLoop]
    counter: int
    """The counter's slot. The one after it holds the bound."""
    condition: tuple[int, int] | None
    """The (slot, addend) of the address of a bool that must be true for another iteration."""


def _innermost(calls: Sequence[NativeCall | NativeLoop]) -> list[NativeCall]:
    return [each for call in calls for each in (_innermost(call.calls) if isinstance(call, NativeLoop) else [call])]


class Runner:
    """A fixed list of calls, run with different slots. No two runs may overlap, even of different runners."""

    __slots__ = ("_address", "_has_loops", "_numbers", "_owned", "_pack", "_run", "_slot_count", "_table")

    def __init__(self, calls: Sequence[NativeCall | NativeLoop], scratch_bytes: int, threads: int) -> None:
        verify(1 <= threads <= MAX_THREADS, f"a runner cannot use {threads} threads")
        kernels = _innermost(calls)
        if not any(call.is_threaded for call in kernels):
            threads = 1
        pool = _pool()
        blocks = [_scratch(thread, scratch_bytes) for thread in range(threads)]
        scratches = array.array("q", [address for _, address in blocks])
        arguments = array.array("q", [0]) * max((len(call.arguments) for call in kernels), default=0)
        self._table = array.array("q", [pool.state, threads, _address(scratches), _address(arguments), 0])
        self._numbers: dict[int, int] = {}
        self._slot_count = 1 + max((slot for call in kernels for slot, _ in call.arguments), default=-1)
        self._encode(calls, threads)
        self._table.append(_STOP)
        self._has_loops = any(isinstance(call, NativeLoop) for call in calls)
        self._pack = struct.Struct(f"{self._slot_count}q").pack
        self._run, self._address = pool.run, ctypes.c_void_p(_address(self._table))
        self._owned = (arguments, scratches, blocks, pool)

    def _encode(self, calls: Sequence[NativeCall | NativeLoop], threads: int) -> None:
        table = self._table
        for call in calls:
            if isinstance(call, NativeLoop):
                table.extend((_ENTER, 0, call.counter, -1, 0))
                body = len(table)
                self._encode(call.calls, threads)
                table[body - 4] = 8 * len(table)
                table.extend((_NEXT, 8 * body, call.counter, *(call.condition or (-1, 0))))
                self._slot_count = max(self._slot_count, call.counter + 2)
                continue
            self._numbers[8 * len(table)] = len(self._numbers)
            opcode = _THREADED_CALL if call.is_threaded and threads > 1 else _CALL
            table.extend((opcode, call.function, -1 if call.fault is None else call.fault, len(call.arguments)))
            table.extend([number for pair in call.arguments for number in pair])

    def run(
        self, slots: Sequence[int], on_pause: Callable[[MutableSequence[int], int], None] | None = None
    ) -> int | None:
        """Makes the calls in order, with the GIL released. Returns the number of the call that faulted, if one did.

        Loops pause now and then. `on_pause` then gets the slots, which it may change, and the counter's slot of
        the loop that is between two iterations.
        """
        if len(slots) < self._slot_count:
            raise IndexError(f"the calls read {self._slot_count} slots, got {len(slots)}")
        self._table[_START] = _HEADER_BYTES
        if self._has_loops:
            own = array.array("q", slots)
            while (outcome := self._run(self._address, ctypes.c_void_p(_address(own)))) == _PAUSED:
                if on_pause:
                    on_pause(own, self._table[self._table[_START] // 8 + _COUNTER])
        else:  # Only loops write to the slots, and bytes are the quickest thing to pass.
            outcome = self._run(self._address, self._pack(*slots[: self._slot_count]))
        return None if outcome < 0 else self._numbers[outcome]

    def rewind(self) -> None:
        self._table[_START] = _HEADER_BYTES

    @property
    def has_finished(self) -> bool:
        """Whether a run has come to its end since `rewind`. Native code records that, so no exception can hide it."""
        return self._table[_START] == 8 * (len(self._table) - 1) > _HEADER_BYTES

    def timed(self, slots: Sequence[int]) -> tuple[int | None, float]:
        """As `run`, and also how many seconds the calls took."""
        start = time.perf_counter()
        return self.run(slots), time.perf_counter() - start


def pool_source(target: Target) -> str:
    """The runner and the pool as LLVM IR."""
    files = (Path(__file__).with_name(name) for name in ("runner.ll", "pool.ll"))
    return string.Template("".join(file.read_text(encoding="utf-8") for file in files)).substitute(
        CALL=_CALL,
        ENTER=_ENTER,
        NEXT=_NEXT,
        PAUSE_NANOSECONDS=PAUSE_NANOSECONDS,
        THREADED_CALL=_THREADED_CALL,
        PAUSE=_PAUSES.get(architecture(target.triple), "@llvm.donothing()"),
        CLOCK=time.CLOCK_MONOTONIC,
        SPIN_NANOSECONDS=SPIN_NANOSECONDS,
        SPINS_PER_YIELD=SPINS_PER_YIELD,
    )


class _Pool(NamedTuple):
    run: Callable[[ctypes.c_void_p, ctypes.c_void_p | bytes], int]
    state: int
    code: Loaded


@functools.cache
def _pool() -> _Pool:
    host = target_for("host", 1)
    code = load(cached_object(f"pool {host}", lambda: compile_object(pool_source(host), host)), "run")
    # Workers are never stopped, so their state must outlive everything that the interpreter frees as it exits.
    calloc = ctypes.CDLL(None).calloc
    calloc.argtypes, calloc.restype = (ctypes.c_size_t, ctypes.c_size_t), ctypes.c_size_t
    if not (block := calloc(_POOL_BYTES + _POOL_ALIGNMENT, 1)):
        raise MemoryError(f"cannot allocate {_POOL_BYTES:,} bytes.")
    state = block + -block % _POOL_ALIGNMENT
    # A fork copies no threads. With its count of workers cleared, the child starts its own.
    os.register_at_fork(after_in_child=lambda: ctypes.memset(state, 0, 8))
    # Declared types of arguments would be converted on each call, which takes longer than a small kernel.
    pool = _Pool(ctypes.CFUNCTYPE(ctypes.c_int64)(code.address), state, code)
    _pools.append(pool)
    return pool


_pools: list[_Pool] = []
"""Threads that race to make the first runner each make a pool, and no pool's code may ever be unloaded."""
_scratch_blocks: dict[int, tuple[Array, int]] = {}


def _scratch(thread: int, nbytes: int) -> tuple[Array, int]:
    """A thread's scratch. A runner keeps the blocks that it was given, and sizes double, so at most half is stale."""
    block = _scratch_blocks.get(thread)
    if block is None or len(block[0]) < nbytes:
        block = _scratch_blocks[thread] = allocate(1 << max(nbytes - 1, 0).bit_length())
    return block


def _address(values: array.array[int]) -> int:
    return values.buffer_info()[0]
