"""Indices in C, which promotes the narrower operand of an operator by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from treadle.backends.gpu.indices import Indices, index_type, unsigned_type
from treadle.backends.gpu.writer import Writer
from treadle.ir.index import Atom, Index, Product, Quotient, Symbol, low, offset, product, terms
from treadle.kernel.ir.expression import Guards
from treadle.kernel.ir.stages import Axis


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
        numerator, divisor = operands
        if low(atom.operands[1]) < 1:
            divisor = let(kind, f"{divisor} < 1 ? 1 : {divisor}")
        is_negative = f"({numerator} % {divisor} < 0)"  # C truncates a quotient, and an index rounds it down.
        if low(atom.operands[0]) >= 0:
            operator, unsigned = "/" if isinstance(atom, Quotient) else "%", unsigned_type(kind)
            text = f"({unsigned}){numerator} {operator} ({unsigned}){divisor}"
        elif isinstance(atom, Quotient):
            text = f"{numerator} / {divisor} - {is_negative}"
        else:
            text = f"{numerator} % {divisor} + {is_negative} * {divisor}"
        return let(index_type(atom.index), text)

    def value(self, index: Index) -> str:
        """The constant is added last, so that the copies of a tile share the rest."""
        if isinstance(index, int):
            return str(index) if index >= 0 else f"({index + 1} - 1)"  # The least integer has no literal.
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
        kind = unsigned_type(index_type(product(axis.extent for axis in axes)))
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
