"""Following the outermost loop of a run, and ending it early."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from treadle.runtime.interrupts import handling_ctrl_c


class Watcher:
    """Follows the last loop of a plan. Any before it are invariant work that was moved out of that one."""

    def __init__(self, report: Callable[[int], object] | None) -> None:
        self._report, self._finished = report, 0
        self.is_interrupted = False
        """Ctrl-C was pressed, so the loop is to end after the current iteration."""

    def note(self, finished: int) -> None:
        self._finished = finished
        if self._report:
            # The callback may run loops of its own.
            token = watcher.set(None)
            try:
                self._report(finished)
            finally:
                watcher.reset(token)

    def _on_interrupt(self, *_: object) -> None:
        """The run is abandoned if there is nothing to keep yet, and at a second Ctrl-C."""
        if self.is_interrupted or not self._finished:
            raise KeyboardInterrupt
        self.is_interrupted = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Holds Ctrl-C back until the block ends, unless the program has a handler of its own."""
        token = watcher.set(self)
        try:
            with handling_ctrl_c(self._on_interrupt):
                yield
        finally:
            watcher.reset(token)
        if self.is_interrupted:
            raise KeyboardInterrupt


watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
