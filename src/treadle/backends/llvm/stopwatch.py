"""Timing every call of a native run, inside loops too: the table gets a call that reads the clock on each side."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.backends.llvm.cache import cached_object
from treadle.backends.llvm.compiler import Loaded, compile_object, load
from treadle.backends.llvm.pool import HostCall, Instruction, NativeCall
from treadle.support.caching import made_once
from treadle.support.memory import Array
from treadle.support.platform import native_source, now
from treadle.targets.target import target_for

_LOG_WORDS, _TOTAL_WORDS = 4, 3
"""The sizes of `%Log` and `%Total` in `stopwatch.ll`."""


class Times(NamedTuple):
    """Of one run. Calls go by their place among the innermost ones."""

    counts: Array
    nanoseconds: Array
    laps: Array
    """Rows of (call, start, nanoseconds), for as many as there was room."""


@made_once(1)
def _stamp() -> Loaded:
    host, text = target_for("host", 1), Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
    source = text + native_source(host.triple)
    return load(cached_object(f"stopwatch {host}", lambda: compile_object(source, host)), "stamp")


class Stopwatch:
    """Puts a reading of the clock on each side of some calls. They find their run's `Log` through a slot."""

    def __init__(self) -> None:
        self.count = 0

    def around(self, call: NativeCall | HostCall, slot: int) -> list[Instruction]:
        log, total = (slot, 0), (slot, 8 * (_LOG_WORDS + _TOTAL_WORDS * self.count))
        self.count += 1
        before, after = (NativeCall(_stamp().address, (log, each), is_threaded=False) for each in (log, total))
        return [before, call, after]

    @staticmethod
    def correct(log_address: int, seconds: float) -> None:
        """Has the call that is ending count as `seconds`, which a device has measured by its own clock."""
        ctypes.c_int64.from_address(log_address).value = now() - round(1e9 * seconds)


class Log:
    """What the stopwatch notes during one run, with at most `room` laps."""

    def __init__(self, calls: int, room: int) -> None:
        self._laps = np.empty((room, 3), np.int64)
        self._words = np.zeros(_LOG_WORDS + _TOTAL_WORDS * calls, np.int64)
        self._words[:_LOG_WORDS] = 0, 0, room, self._laps.ctypes.data
        self._totals = self._words[_LOG_WORDS:].reshape(-1, _TOTAL_WORDS)
        self._totals[:, 0] = np.arange(calls)
        self.address: int = self._words.ctypes.data

    def times(self) -> Times:
        _, counts, nanoseconds = self._totals.T
        _, kept, _, _ = self._words[:_LOG_WORDS]
        return Times(counts, nanoseconds, self._laps[:kept].copy())
