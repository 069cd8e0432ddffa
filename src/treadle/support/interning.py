"""Hash-consing, so that equal values are one object and comparing or hashing a deep one does not recurse."""

import dataclasses
import functools
import threading
from typing import Any
from weakref import ref

from treadle.support.platform import at_fork

RECENT_INSTANCES = 1 << 13
"""Most instances die young and are soon asked for again. These many are kept, and found without running any Python."""


class _Table:
    """Weak references to all instances. A `WeakValueDictionary` takes several times as long to add and drop one."""

    def __init__(self) -> None:
        self._references: dict[tuple[Any, ...], ref[Any]] = {}
        self._room = RECENT_INSTANCES
        self.renew_lock()

    def renew_lock(self) -> None:
        self._adding = threading.RLock()

    def instance(self, key: tuple[Any, ...]) -> Any:
        """`key` is a class, and the arguments to make it from."""
        if (known := self._references.get(key)) and (instance := known()) is not None:
            return instance
        fresh = type.__call__(*key)
        with self._adding:  # Two threads must not each add their own instance.
            if (known := self._references.get(key)) and (instance := known()) is not None:
                return instance
            self._references[key] = ref(fresh)
            if len(self._references) > self._room:
                self._drop_dead()
        return fresh

    def _drop_dead(self) -> None:
        """Forgets dead instances, the newest first, since their keys may be all that keeps older instances alive."""
        keys = list(self._references)  # Each is popped once seen, so that this list does not keep it alive.
        while keys:
            if (known := self._references.get(keys[-1])) and known() is None:
                del self._references[keys[-1]]
            keys.pop()
        self._room = max(2 * len(self._references), RECENT_INSTANCES)


_table = _Table()
at_fork(after_in_child=_table.renew_lock)


@functools.lru_cache(RECENT_INSTANCES)
def _instance(*key: Any) -> Any:
    return _table.instance(key)


class Interned(type):
    """A metaclass for frozen classes that are built from positional arguments and compared by identity."""

    __call__ = _instance


@functools.lru_cache(RECENT_INSTANCES)
def _instance_by_fields(cls: type, /, *given: Any, **named: Any) -> Any:
    fresh = type.__call__(cls, *given, **named)
    return _instance(cls, *(getattr(fresh, field.name) for field in dataclasses.fields(fresh)))


class InternedDataclass(type):
    """As `Interned`, for a dataclass that is also built from keywords and defaults, as `replace` builds it."""

    __call__ = _instance_by_fields
