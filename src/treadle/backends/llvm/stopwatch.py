"""Timing every call of a native run, inside loops too: the table gets a call that reads the clock on each side."""

from __future__ import annotations

import functools
import itertools
import string
import time
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from treadle.backends.llvm.cache import cached_object
from treadle.backends.llvm.compiler import Loaded, compile_object, load
from treadle.backends.llvm.pool import NativeCall, NativeLoop, Runner
from treadle.support.memory import Array
from treadle.targets.target import target_for

Calls: TypeAlias = Sequence[NativeCall | NativeLoop]
_LOG_WORDS, _TOTAL_WORDS = 4, 3


class Times(NamedTuple):
    """Of one run. Calls go by their place among the innermost ones."""

    counts: Array
    nanoseconds: Array
    laps: Array
    """Rows of (call, start, nanoseconds), for as many as there was room."""


@functools.cache
def _stamp() -> Loaded:
    host, text = target_for("host", 1), Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
    source = string.Template(text).substitute(CLOCK=time.CLOCK_MONOTONIC)
    return load(cached_object(f"stopwatch {host}", lambda: compile_object(source, host)), "stamp")


class Stopwatch:
    """A runner that also times its calls. It adds one slot, for its log."""

    def __init__(self, calls: Calls, make_runner: Callable[[Calls], Runner], slot: int) -> None:
        """`slot` is the number of slots that a run is given."""
        self._slot, self._code, numbers = slot, _stamp(), itertools.count()
        self._runner = make_runner(list(self._stamped(calls, numbers)))
        self._count = next(numbers)

    def _stamped(self, calls: Calls, numbers: Iterator[int]) -> Iterator[NativeCall | NativeLoop]:
        for call in calls:
            if isinstance(call, NativeLoop):
                yield call._replace(calls=list(self._stamped(call.calls, numbers)))
                continue
            log, total = (self._slot, 0), (self._slot, 8 * (_LOG_WORDS + _TOTAL_WORDS * next(numbers)))
            yield NativeCall(self._code.address, (log, log), is_threaded=False)
            yield call
            yield NativeCall(self._code.address, (log, total), is_threaded=False)

    def run(
        self, slots: Sequence[int], on_pause: Callable[[MutableSequence[int], int], None] | None, room: int
    ) -> tuple[int | None, Times]:
        """As `Runner.run`, and the times, with at most `room` laps."""
        log, laps = np.zeros(_LOG_WORDS + _TOTAL_WORDS * self._count, np.int64), np.empty((room, 3), np.int64)
        totals = log[_LOG_WORDS:].reshape(-1, _TOTAL_WORDS)
        log[2:4], totals[:, 0] = (room, laps.ctypes.data), np.arange(self._count)
        faulted = self._runner.run([*slots, log.ctypes.data], on_pause)
        return None if faulted is None else faulted // 3, Times(totals[:, 1], totals[:, 2], laps[: log[1]].copy())
