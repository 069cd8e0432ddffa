"""Hash-consing, so that equal values are one object and comparing or hashing a deep one does not recurse."""

import os
import threading
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_adding = threading.RLock()
"""A weak dictionary's `setdefault` is not atomic, and two threads must not each add their own instance."""
os.register_at_fork(after_in_child=lambda: globals().update(_adding=threading.RLock()))


class Interned(type):
    """A metaclass for frozen classes that are built from positional arguments and compared by identity."""

    def __call__(cls: type[T], *fields: Any) -> T:
        key = (cls, *fields)
        instance: T | None = _instances.get(key)
        if instance is None:
            fresh = type.__call__(cls, *fields)
            with _adding:
                instance = _instances.setdefault(key, fresh)
        return instance
