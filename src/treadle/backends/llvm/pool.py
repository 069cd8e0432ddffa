"""Runs a list of kernels in one native call, on a persistent pool of threads: `runner.ll` and `pool.ll`.

A kernel is `i64 f(ptr arguments, i64 start, i64 end, ptr scratch)`. It performs those of tasks start to end - 1 that it
has, and returns how many it has in all. `scratch` is aligned memory that only the running thread uses.

The calls become a table of int64: a header, then instructions that each begin with an opcode. Runs share the table,
and each has its own frame.
"""

from __future__ import annotations

import array
import ctypes
import functools
import string
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from treadle.backends.llvm.cache import cached_object
from treadle.backends.llvm.compiler import Loaded, compile_object, load
from treadle.kernel.ir.counts import power_above
from treadle.support import platform
from treadle.support.caching import made_once
from treadle.support.cpus import MAX_THREADS
from treadle.support.errors import verify
from treadle.support.memory import Array, allocate
from treadle.targets.target import Target, architecture, target_for

SPIN_NANOSECONDS = 200_000
"""How long a worker watches for the next kernel. Waking it from sleep takes some tens of microseconds."""
SPINS_PER_YIELD = 256
"""A few microseconds of pauses, which is several times the cost of the system call."""

PAUSE_NANOSECONDS = 100_000_000
"""How long loops run before Python gets a turn."""

_STOP, _CALL, _THREADED_CALL, _ENTER, _NEXT, _HOST_CALL = range(6)
_HEADER_BYTES = 48
"""The size of `%Header`."""
_POSITION, _DEADLINE, _SCRATCH, _STATE_WORDS = -3, -2, -1, 3
"""Where the fields of `%State` lie in a frame."""
_PAUSES = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.isb(i32 15)"}
POOL_ALIGNMENT = 128
POOL_BYTES = 256 + 384 * MAX_THREADS
"""The size of `%Pool`, with a `%Seat` for every thread."""


class NativeCall(NamedTuple):
    function: int
    """The kernel's address. Whoever makes the call keeps its code loaded."""
    arguments: tuple[tuple[int, int], ...]
    """A (slot, addend) for each argument, whose value is `slots[slot] + addend`."""
    is_threaded: bool
    fault: int | None = None
    """An argument that points to an int64. If that is not zero after the call, the run stops."""


class HostCall(NamedTuple):
    """The run stops here, for its caller to act, and then goes on."""

    action: Callable[..., object]


class NativeLoop(NamedTuple):
    calls: list[Instruction]
    counter: int
    """The counter's slot. The one after it holds the bound."""
    condition: tuple[int, int] | None
    """The (slot, addend) of the address of a bool that must be true for another iteration."""


Instruction: TypeAlias = NativeCall | HostCall | NativeLoop
Frame: TypeAlias = "ctypes.Array[ctypes.c_int64]"
"""The slots of one run, and then its state."""


class Runner:
    """A fixed list of instructions, run with different slots. Any number of threads may run it at once."""

    def __init__(
        self, instructions: Sequence[Instruction], scratch_bytes: int, threads: int, slots: int = 0,
        is_brief: bool = False, on_openmp: bool = False,
    ) -> None:  # fmt: skip
        """A run is given `slots`, or as many as the calls read. Unless it `is_brief`, it releases the GIL.

        With `on_openmp`, its threads are those of the process's OpenMP runtime, if that has one.
        """
        verify(1 <= threads <= MAX_THREADS, f"a runner cannot use {threads} threads")
        self.calls: list[NativeCall | HostCall] = []
        """Those inside loops too, in order."""
        self._table = array.array("q", bytes(_HEADER_BYTES))
        self._stops: dict[int, int | NativeLoop] = {}
        """For each byte offset in the table, the number of its call or the loop that it repeats."""
        self._slot_count, self._scratch_bytes = slots, scratch_bytes
        self._encode(instructions, threads)
        self._end = 8 * len(self._table)
        self._table.append(_STOP)

        kernels = [call for call in self.calls if isinstance(call, NativeCall)]
        threads = threads if any(call.is_threaded for call in kernels) else 1
        blocks = [_scratch(_worker_blocks, worker, scratch_bytes) for worker in range(1, threads)]
        scratches = array.array("q", [0, *(address for _, address in blocks)])
        most_arguments = max((len(call.arguments) for call in kernels), default=0)
        parallel = _openmp_parallel() if on_openmp and threads > 1 else 0
        header = [_pool(), threads, _address(scratches), most_arguments, self._slot_count, parallel]
        self._table[: len(header)] = array.array("q", header)
        self._frame_type = ctypes.c_int64 * (self._slot_count + _STATE_WORDS)
        entry = _entry("run_on_team" if parallel else "run")
        self._run = entry.run_briefly if is_brief else entry.run
        self._address, self._owned = ctypes.c_void_p(_address(self._table)), (scratches, blocks)

    def _encode(self, instructions: Sequence[Instruction], threads: int) -> None:
        table = self._table
        for each in instructions:
            if isinstance(each, NativeLoop):
                enter = len(table)
                table.extend((_ENTER, 0, each.counter, -1, 0))
                body = len(table)
                self._encode(each.calls, threads)
                table[enter + 1] = 8 * len(table)  # ENTER jumps to NEXT, whose place is known only now.
                self._stops[8 * len(table)] = each
                table.extend((_NEXT, 8 * body, each.counter, *(each.condition or (-1, 0))))
                self._slot_count = max(self._slot_count, each.counter + 2)
                continue
            self._stops[8 * len(table)] = len(self.calls)
            self.calls.append(each)
            if isinstance(each, HostCall):
                table.append(_HOST_CALL)
                continue
            opcode = _THREADED_CALL if each.is_threaded and threads > 1 else _CALL
            table.extend((opcode, each.function, -1 if each.fault is None else each.fault, len(each.arguments)))
            table.extend([number for pair in each.arguments for number in pair])
            self._slot_count = max([self._slot_count, *(slot + 1 for slot, _ in each.arguments)])

    def frames(self, slots: Sequence[int]) -> Callable[[], Frame]:
        """A function that gives a new frame with these slots, for one run."""
        if len(slots) != self._slot_count:
            raise IndexError(f"the calls read {self._slot_count} slots, got {len(slots)}")
        start = array.array("q", [*slots, _HEADER_BYTES, 0, 0]).tobytes()
        return functools.partial(self._frame_type.from_buffer_copy, start)

    def run(self, slots: Sequence[int]) -> int | None:
        """Makes the calls in order. Returns the number of the one that faulted, if one did."""
        return self.run_in(self.frames(slots)(), None)

    def run_in(self, frame: Frame, on_stop: Callable[[Frame, HostCall | NativeLoop], None] | None) -> int | None:
        """As `run`. `on_stop` gets the frame, which it may change, at each host call. Now and then it also gets a loop
        that is between two iterations."""
        if self._scratch_bytes:
            frame[_SCRATCH] = _scratch(vars(_caller_blocks), 0, self._scratch_bytes)[1]
        while (place := self._run(self._address, frame)) != self._end:
            stop = self._stops[place]
            at = self.calls[stop] if isinstance(stop, int) else stop
            if isinstance(at, NativeCall):  # A run stops at a kernel only if that has faulted.
                assert isinstance(stop, int)
                return stop
            if on_stop:
                on_stop(frame, at)
            if isinstance(at, HostCall):
                frame[_POSITION] = place + 8
            else:
                frame[_DEADLINE] = 0
        return None

    def has_finished(self, frame: Frame) -> bool:
        """Whether a run came to its end. Native code records that, so no exception can hide it."""
        return bool(frame[_POSITION] == self._end)

    def timed(self, slots: Sequence[int]) -> tuple[int | None, float]:
        """As `run`, and also how many seconds the calls took."""
        frame, start = self.frames(slots)(), time.perf_counter()
        return self.run_in(frame, None), time.perf_counter() - start


def _filled(name: str, **values: object) -> str:
    return string.Template(Path(__file__).with_name(name).read_text(encoding="utf-8")).substitute(values)


def pool_source(target: Target) -> str:
    """The pool as LLVM IR."""
    pause = _PAUSES.get(architecture(target.triple), "@llvm.donothing()")
    pool = _filled("pool.ll", PAUSE=pause, SPIN_NANOSECONDS=SPIN_NANOSECONDS, SPINS_PER_YIELD=SPINS_PER_YIELD)
    return pool + platform.native_source(target.triple)


def runner_source(target: Target) -> str:
    """The runner with its pool, as LLVM IR."""
    opcodes = {"CALL": _CALL, "THREADED_CALL": _THREADED_CALL, "ENTER": _ENTER, "NEXT": _NEXT}
    files = (_filled(name, PAUSE_NANOSECONDS=PAUSE_NANOSECONDS, **opcodes) for name in ("runner.ll", "openmp.ll"))
    return pool_source(target) + "".join(files)


class _Entry(NamedTuple):
    run: Callable[[ctypes.c_void_p, Frame], int]
    run_briefly: Callable[[ctypes.c_void_p, Frame], int]
    """The same function, called with the GIL held."""
    code: Loaded


@made_once(2)
def _entry(symbol: str) -> _Entry:
    host = target_for("host", 1)
    code = load(cached_object(f"pool {host}", lambda: compile_object(runner_source(host), host)), symbol)
    # Declared types of arguments would be converted on each call, which takes longer than a small kernel.
    run, run_briefly = (kind(ctypes.c_int64)(code.address) for kind in (ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE))
    return _Entry(run, run_briefly, code)


@made_once(1)
def _pool() -> int:
    """The address of the `%Pool`."""
    # Workers are never stopped, so their state must outlive everything that the interpreter frees as it exits.
    calloc = platform.c_library().calloc
    calloc.argtypes, calloc.restype = (ctypes.c_size_t, ctypes.c_size_t), ctypes.c_size_t
    if not (block := calloc(POOL_BYTES + POOL_ALIGNMENT, 1)):
        raise MemoryError(f"cannot allocate {POOL_BYTES:,} bytes.")
    state: int = block + -block % POOL_ALIGNMENT
    # A fork copies no threads. With its count of workers cleared, and the pool free, the child starts its own.
    platform.at_fork(after_in_child=lambda: ctypes.memset(state, 0, 16))
    return state


def _openmp_parallel() -> int:
    """The address of GCC's entry to a parallel region, which LLVM's and Intel's runtimes have too; or 0."""
    function = getattr(platform.c_library(), "GOMP_parallel", ctypes.c_void_p())
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_worker_blocks: dict[int, tuple[Array, int]] = {}
_caller_blocks = threading.local()


def _scratch(blocks: dict[Any, tuple[Array, int]], seat: int, nbytes: int) -> tuple[Array, int]:
    """A thread's scratch. A runner keeps the blocks that it was given, and sizes double, so at most half is stale."""
    block = blocks.get(seat)
    if block is None or len(block[0]) < nbytes:
        block = blocks[seat] = allocate(power_above(max(nbytes, 1)))
    return block


def _address(values: array.array[int]) -> int:
    return values.buffer_info()[0]
