"""Indices, guards and the loops that count them, in 32 bits wherever their bounds allow."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from treadle.backends.gpu.writer import Writer
from treadle.ir.index import Index, Symbol, combination, offset, terms
from treadle.kernel.ir.expression import Guards, open_guards
from treadle.kernel.ir.stages import Axis


def index_type(*indices: Index) -> str:
    """The type that holds every partial sum of each index."""
    reaches = (
        abs(offset(index)) + sum(abs(factor) * max(1, *map(abs, atom.bounds)) for atom, factor in terms(index))
        for index in indices
    )
    return "i32" if max(reaches) < 1 << 31 else "i64"


def unsigned_type(kind: str) -> str:
    return f"u{kind[1:]}"


def common_factor(index: Index) -> int:
    """A number that divides every value of the index's varying part; 0 if it has none."""
    return math.gcd(*(factor for _, factor in terms(index)))


def in_lowest_terms(guards: Iterable[Index]) -> Guards:
    """Equivalent guards, which are equal for neighbours that are always on the same side of an edge."""

    def divided(guard: Index) -> Index:
        divisor = common_factor(guard) or 1
        smaller = [(atom.index, factor // divisor) for atom, factor in terms(guard)]
        return combination(smaller, offset(guard) // divisor)

    return open_guards(map(divided, guards))


class Indices(ABC):
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.names: dict[Symbol, str] = {}

    @abstractmethod
    def converted(self, value: str, source: str, kind: str) -> str:
        """An integer of the type `source` as one of the type `kind`."""

    @abstractmethod
    def value(self, index: Index) -> str:
        """The name or literal of `index`, in the type that `index_type` gives."""

    @abstractmethod
    def widened(self, index: Index) -> str:
        """The text with which to define an int64."""

    @abstractmethod
    def condition(self, guards: Guards) -> str:
        """Whether the guards hold; empty if they always do."""

    @abstractmethod
    def tasks(self, axes: Sequence[Axis], is_repeated: bool) -> AbstractContextManager[None]:
        """Runs the points of `axes` that fall to this block: one at most, unless `is_repeated`."""

    @abstractmethod
    def loop(self, counter: str, kind: str, start: str | int, stop: str | int) -> str:
        """The header of a loop."""

    def named(self, value: str, least: int, most: int, kind: str = "i32") -> Index:
        """An index that stands for a value of the type `kind`."""
        symbol = Symbol(value, least, most, -1)  # No variable or axis has this serial.
        self.names[symbol] = self.converted(value, kind, index_type(symbol.index))
        return symbol.index

    def bind(self, symbol: Symbol, text: str) -> None:
        """Defines `symbol` as the value of `text`."""
        self.names[symbol] = self.writer.let(index_type(symbol.index), text)

    def narrowed(self, value: str, kind: str) -> str:
        """The text with which to define an integer of the type `kind` from an int64."""
        return self.converted(value, "i64", kind)
