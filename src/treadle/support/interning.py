"""Hash-consing, so that equal values are one object and comparing or hashing a deep one does not recurse."""

from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """A metaclass for frozen classes that are built from positional arguments and compared by identity."""

    def __call__(cls: type[T], *fields: Any) -> T:
        key = (cls, *fields)
        instance: T | None = _instances.get(key)
        if instance is None:
            instance = _instances.setdefault(key, type.__call__(cls, *fields))
        return instance
