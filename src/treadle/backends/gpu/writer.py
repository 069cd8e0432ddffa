"""Statements in nested scopes, where each value is named once.

A `kind` is the name of a type, such as `i32`, `u8`, `f32` or `bool`. Each dialect says what that is in its language.
"""

from __future__ import annotations

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterator, Mapping

from treadle.ir.dtype import DType, dtypes


def value_type(dtype: DType) -> str:
    """The type in registers. 16-bit floats are only ever moved, as their bits."""
    if dtype is dtypes.bool:
        return "bool"
    if dtype.is_float and dtype.itemsize > 2:
        return f"f{dtype.bits}"
    return f"i{dtype.bits}" if dtype.kind == "signed" else f"u{dtype.bits}"


def stored_type(dtype: DType) -> str:
    return "u8" if dtype is dtypes.bool else value_type(dtype)


class Writer(ABC):
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.helpers: dict[str, None] = {}
        """Definitions that must stand before the kernel."""
        self._names: ChainMap[tuple[str, str], str] = ChainMap()
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._names.maps) + text)

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def read(self, kind: str, text: str) -> str:
        """A name for what `text` gives at this moment. It is never reused, since memory may change."""
        name = self.fresh("v")
        self.line(self.declaration(kind, name, text))
        return name

    @abstractmethod
    def declaration(self, kind: str, name: str, text: str) -> str:
        """The statement that defines `name` as the value of `text`."""

    @abstractmethod
    def header(self, name: str, parameters: Mapping[str, str], result: str) -> str:
        """The first line of a function, from the types of its parameters and of its result."""

    def let(self, kind: str, text: str) -> str:
        """A name for `text`, which reads no memory, so that an earlier name for it will do."""
        if (kind, text) not in self._names:
            self._names[kind, text] = self.read(kind, text)
        return self._names[kind, text]

    @contextlib.contextmanager
    def scope(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self.line("}")

    def provided(self, condition: str) -> contextlib.AbstractContextManager[None]:
        """A branch on `condition`. The empty condition always holds, and needs no branch."""
        return self.scope(f"if ({condition})") if condition else contextlib.nullcontext()
