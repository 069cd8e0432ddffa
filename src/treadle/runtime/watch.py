"""Following the outermost loop of a run, and ending it early."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Watcher:
    report: Callable[[int], object] | None = None
    """Gets the number of finished iterations, about ten times a second."""
    is_interrupted: bool = False
    """Ctrl-C was pressed, so the loop is to end after the current iteration. Pressing it again abandons the run."""

    def note(self, finished: int, was_interrupted: bool) -> None:
        if was_interrupted and self.is_interrupted:
            raise KeyboardInterrupt
        self.is_interrupted |= was_interrupted
        if self.report:
            self.report(finished)


watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
