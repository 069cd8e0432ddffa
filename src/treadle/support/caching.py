"""Caches that threads share. A thread waits only for the very entry that another is making."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from treadle.support.forks import fork_delay

T = TypeVar("T")


class _Entry(Generic[T]):
    """The place for one result. `lru_cache` makes it from the key, which it has no use for."""

    def __init__(self, *key: Hashable) -> None:
        self.lock = threading.RLock()
        self.made: tuple[T] | None = None
        """The result is wrapped, since it may itself be None."""


class MadeOnce(Generic[T]):
    """As `functools.lru_cache`, but when several threads miss the same key, only one calls `make`."""

    def __init__(self, make: Callable[..., T], size: int) -> None:
        self.make, self._entry = make, functools.lru_cache(size)(_Entry[T])
        self.cache_clear = self._entry.cache_clear

    def __call__(self, *key: Hashable) -> T:
        entry = self._entry(*key)
        if entry.made is None:
            with fork_delay.lock, entry.lock:
                if entry.made is None:
                    entry.made = (self.make(*key),)
        return entry.made[0]


def made_once(size: int) -> Callable[[Callable[..., T]], MadeOnce[T]]:
    return lambda make: MadeOnce(make, size)


class cached_property(Generic[T]):
    """As `functools.cached_property`, which before Python 3.12 holds one lock for all instances of a class."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, instance: Any, _: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        found: T = vars(instance).setdefault(self._make.__name__, self._make(instance))
        return found
