"""Work that releases the GIL, done while the caller goes on in Python."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    """Calls `work` in a thread of its own, or at once if the process may not start another."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._error: BaseException | None = None
        self._finished = threading.Event()
        try:
            threading.Thread(target=self._perform, args=(work,), name="treadle").start()
        except RuntimeError:
            self._perform(work)

    def _perform(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        self._finished.set()

    def wait(self) -> None:
        self._finished.wait()

    def result(self) -> T:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value
