"""Indices, guards and the loops that count them, in 32 bits wherever their bounds allow."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from treadle.backends.gpu.writer import Writer
from treadle.ir.index import Atom, Index, Product, Quotient, Symbol, combination, low, offset, product, terms
from treadle.kernel.ir.expression import Guards, open_guards
from treadle.kernel.ir.stages import Axis


def index_type(*indices: Index) -> str:
    """The type that holds every partial sum of each index."""
    reaches = (
        abs(offset(index)) + sum(abs(factor) * max(1, *map(abs, atom.bounds)) for atom, factor in terms(index))
        for index in indices
    )
    return "i32" if max(reaches) < 1 << 31 else "i64"


def unit_of(index: Index) -> int:
    """A number that divides every value of the index's varying part; 0 if it has none."""
    return math.gcd(*(factor for _, factor in terms(index)))


def reduced(guards: Iterable[Index]) -> Guards:
    """Guards in lowest terms, so that neighbours which are always on the same side of an edge have equal ones."""

    def in_lowest_terms(guard: Index) -> Index:
        unit = unit_of(guard) or 1
        return combination([(atom.index, factor // unit) for atom, factor in terms(guard)], offset(guard) // unit)

    return open_guards(map(in_lowest_terms, guards))


class Indices(ABC):
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.names: dict[Symbol, str] = {}

    @abstractmethod
    def converted(self, value: str, source: str, kind: str) -> str:
        """An integer of the type `source` as one of the type `kind`."""

    @abstractmethod
    def value(self, index: Index) -> str:
        """It has the type that `index_type` gives."""

    @abstractmethod
    def widened(self, index: Index) -> str:
        """The text with which to define an int64."""

    @abstractmethod
    def condition(self, guards: Guards) -> str:
        """Whether the guards hold; empty if they always do."""

    @abstractmethod
    def tasks(self, axes: Sequence[Axis], is_repeated: bool) -> AbstractContextManager[None]:
        """Runs the points of `axes` that fall to this block: one at most, unless it `is_repeated`."""

    @abstractmethod
    def loop(self, counter: str, kind: str, start: str | int, stop: str | int) -> str:
        """The header of a loop."""

    def named(self, value: str, least: int, most: int, kind: str = "i32") -> Index:
        """An index that stands for a value of the type `kind`."""
        symbol = Symbol(value, least, most, -1)  # No variable or axis has this serial.
        self.names[symbol] = self.converted(value, kind, index_type(symbol.index))
        return symbol.index

    def bind(self, symbol: Symbol, text: str) -> None:
        self.names[symbol] = self.writer.let(index_type(symbol.index), text)

    def narrowed(self, value: str, kind: str) -> str:
        """The text with which to define an integer of the type `kind` from an int64."""
        return self.converted(value, "i64", kind)


class CIndices(Indices):
    def __init__(self, writer: Writer, block: str, blocks: str) -> None:
        super().__init__(writer)
        self._block, self._blocks = block, blocks

    def converted(self, value: str, source: str, kind: str) -> str:
        return f"({kind}){value}"

    def widened(self, index: Index) -> str:
        return self.value(index)

    def narrowed(self, value: str, kind: str) -> str:
        return value

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self.names[atom]
        kind, let = index_type(atom.index, *atom.operands), self.writer.let
        operands = [self.value(operand) for operand in atom.operands]
        if isinstance(atom, Product):
            return let(kind, f"({kind})" + " * ".join(operands))
        (numerator, divisor), sign = operands, "/" if isinstance(atom, Quotient) else "%"
        if low(atom.operands[1]) < 1:
            divisor = let(kind, f"{divisor} < 1 ? 1 : {divisor}")
        if low(atom.operands[0]) >= 0:
            text = f"(u{kind[1:]}){numerator} {sign} (u{kind[1:]}){divisor}"
        else:
            is_below = f"({numerator} % {divisor} < 0)"
            correction = f"- {is_below}" if isinstance(atom, Quotient) else f"+ {is_below} * {divisor}"
            text = f"{numerator} {sign} {divisor} {correction}"
        return let(index_type(atom.index), text)

    def value(self, index: Index) -> str:
        """The constant is added last, so that the copies of a tile share the rest."""
        if isinstance(index, int):
            return str(index) if index >= 0 else f"({index + 1} - 1)"
        kind = index_type(index)
        if offset(index):
            return self.writer.let(kind, f"({kind}){self.value(index - offset(index))} + {offset(index)}")
        widened, parts = "(i64)" if kind == "i64" else "", []
        for atom, factor in terms(index):
            value = widened + self._atom(atom)
            parts.append(value if factor == 1 else f"{value} * {factor}")
        return parts[0] if parts[0].isidentifier() and len(parts) == 1 else self.writer.let(kind, " + ".join(parts))

    def condition(self, guards: Guards) -> str:
        tests = [f"({self.value(guard - offset(guard))} >= {-offset(guard)})" for guard in guards if low(guard) < 0]
        return self.writer.let("bool", " & ".join(tests)) if tests else ""

    def _at_least_zero(self, extent: Index) -> str:
        value = self.value(extent)
        return str(max(extent, 0)) if isinstance(extent, int) else f"{value} < 0 ? 0 : {value}"

    @contextmanager
    def tasks(self, axes: Sequence[Axis], is_repeated: bool) -> Iterator[None]:
        kind = f"u{index_type(product(axis.extent for axis in axes))[1:]}"
        extents = [self.writer.let(kind, self._at_least_zero(axis.extent)) for axis in axes]
        stop = " * ".join(extents) or "1"
        self.writer.line(f"{kind} task = {self._block};")
        header = f"for (; task < {stop}; task += {self._blocks})" if is_repeated else f"if (task < {stop})"
        with self.writer.scope(header):
            rest = "task"
            for axis, extent in reversed(list(zip(axes, extents))[1:]):
                self.bind(axis.symbol, f"{rest} % {extent}")
                rest = self.writer.let(kind, f"{rest} / {extent}")
            if axes:
                self.bind(axes[0].symbol, rest)
            yield

    def loop(self, counter: str, kind: str, start: str | int, stop: str | int) -> str:
        return f"for ({kind} {counter} = {start}; {counter} < {stop}; {counter}++)"
