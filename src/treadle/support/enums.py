"""Enums whose members are as quick to look up as any attribute of a class."""

from enum import EnumType
from typing import TypeVar

E = TypeVar("E", bound=EnumType)


class _FinishedEnumType(type):
    """What an enum needs of its metaclass once it has all its members."""

    __call__, __contains__, __getitem__ = EnumType.__call__, EnumType.__contains__, EnumType.__getitem__
    __iter__, __len__, __members__ = EnumType.__iter__, EnumType.__len__, vars(EnumType)["__members__"]


def quick_members(enum: E) -> E:
    """Before Python 3.12, `EnumType` has a `__getattr__`, which makes every `Op.ADD` several times slower."""
    if "__getattr__" in vars(EnumType):
        enum.__class__ = _FinishedEnumType  # type: ignore[assignment]
    return enum
