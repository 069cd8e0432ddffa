"""Following the outermost loop of a run, and ending it early."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar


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
            with _handling_ctrl_c(self._on_interrupt):
                yield
        finally:
            watcher.reset(token)
        if self.is_interrupted:
            raise KeyboardInterrupt


@contextmanager
def _handling_ctrl_c(handler: Callable[..., None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    is_ours = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        if is_ours:
            signal.signal(signal.SIGINT, handler)
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds a first Ctrl-C back until the block ends, unless the program has a handler of its own."""
    presses: list[object] = []

    def on_interrupt(*press: object) -> None:
        raise_held_interrupt()
        presses.append(press)

    token = _presses.set(presses)
    try:
        with _handling_ctrl_c(on_interrupt):
            yield
        raise_held_interrupt()
    finally:
        _presses.reset(token)


def raise_held_interrupt() -> None:
    """For a place where a run may be abandoned. In a loop it may, since inputs are overwritten only after loops."""
    if _presses.get():
        raise KeyboardInterrupt


_presses: ContextVar[Sequence[object]] = ContextVar("presses", default=())
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
