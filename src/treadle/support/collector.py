"""Keeping Python's cycle collector out of work that makes many objects and little garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A growing graph sets off full collections, each of which walks every object of the process and finds nothing."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # Otherwise the thread that paused it might resume it just before this line.
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
