"""Hash-consing, so that equal values are one object and comparing or hashing a deep one does not recurse."""

import dataclasses
import functools
import os
import threading
from typing import Any
from weakref import WeakValueDictionary

RECENT_INSTANCES = 1 << 13
"""Most instances die young and are soon asked for again. These many are kept, and found without running any Python."""

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_adding = threading.RLock()
"""A weak dictionary's `setdefault` is not atomic, and two threads must not each add their own instance."""
os.register_at_fork(after_in_child=lambda: globals().update(_adding=threading.RLock()))


@functools.lru_cache(RECENT_INSTANCES)
def _instance(*key: Any) -> Any:
    """`key` is a class, and the arguments to make it from."""
    instance = _instances.get(key)
    if instance is None:
        fresh = type.__call__(*key)
        with _adding:
            instance = _instances.setdefault(key, fresh)
    return instance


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
