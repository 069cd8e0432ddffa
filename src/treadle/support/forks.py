"""A fork copies one thread only, so the child must inherit no work half done, and no lock that another thread holds."""

import threading
import weakref
from contextlib import ExitStack
from typing import Any

from treadle.support.platform import at_fork

_registering = threading.RLock()
_delays: weakref.WeakSet[Any] = weakref.WeakSet()
"""The delay of each live thread."""
_brief_locks: list[Any] = []
_held: list[ExitStack] = []
"""The locks that a fork in progress has taken."""


class _ForkDelay(threading.local):
    """A thread holds `lock` while it compiles or writes. Each thread has its own, so only a fork ever waits for one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _registering:
            _delays.add(self.lock)


fork_delay = _ForkDelay()


def hold_across_forks(lock: Any) -> None:
    """Has each fork wait for `lock` too. Such locks are taken after the delays, in the reverse order of these calls."""
    _brief_locks.insert(0, lock)


def _before_fork() -> None:
    locks = ExitStack()
    locks.enter_context(_registering)
    _held.append(locks)
    for lock in [*_delays, *_brief_locks]:
        locks.enter_context(lock)


def _after_fork() -> None:
    _held.pop().close()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
