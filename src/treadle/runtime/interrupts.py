"""Holding Ctrl-C back, until a run comes to a place where it can stop."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_presses: ContextVar[Sequence[object]] = ContextVar("presses", default=())


@contextmanager
def handling_ctrl_c(handler: Callable[..., None]) -> Iterator[None]:
    """Puts `handler` in the place of Python's own. Only the main thread can, and a program's handler is left alone."""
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
        with handling_ctrl_c(on_interrupt):
            yield
        raise_held_interrupt()
    finally:
        _presses.reset(token)


def raise_held_interrupt() -> None:
    """For a place where a run may be abandoned. In a loop it may, since inputs are overwritten only after loops."""
    if _presses.get():
        raise KeyboardInterrupt
