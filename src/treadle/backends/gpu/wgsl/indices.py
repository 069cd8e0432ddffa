"""Indices in WGSL, where the operands of an operator must have one type."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from treadle.backends.gpu.indices import Indices, index_type, unsigned_type
from treadle.backends.gpu.wgsl.types import converted, integer
from treadle.ir.index import Atom, Index, Product, Quotient, Symbol, low, offset, product, terms
from treadle.kernel.ir.expression import Guards
from treadle.kernel.ir.stages import Axis


class WgslIndices(Indices):
    def converted(self, value: str, source: str, kind: str) -> str:
        return converted(value, source, kind)

    def widened(self, index: Index) -> str:
        return self.as_type(index, "i64")

    def as_type(self, index: Index, kind: str) -> str:
        if isinstance(index, int) and kind[0] == "i":
            return integer(index, kind)
        return converted(self.value(index), index_type(index), kind)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self.names[atom]
        kind, let = index_type(atom.index, *atom.operands), self.writer.let
        operands = [self.as_type(operand, kind) for operand in atom.operands]
        if isinstance(atom, Product):
            return converted(let(kind, " * ".join(operands)), kind, index_type(atom.index))
        (numerator, divisor), unsigned = operands, unsigned_type(kind)
        if low(atom.operands[1]) < 1:
            divisor = let(kind, f"max({divisor}, 1)")
        if low(atom.operands[0]) < 0:  # WGSL's quotient is truncated.
            numerator = let(kind, f"select({numerator}, {numerator} - {divisor} + 1, {numerator} < 0)")
            result = let(kind, f"{numerator} / {divisor}")
        else:
            result = let(kind, f"{kind}({unsigned}({numerator}) / {unsigned}({divisor}))")
        if not isinstance(atom, Quotient):
            result = let(kind, f"{operands[0]} - {result} * {divisor}")
        return converted(result, kind, index_type(atom.index))

    def value(self, index: Index) -> str:
        """The constant is added last, so that the copies of a tile share the rest."""
        kind = index_type(index)
        if isinstance(index, int):
            return self.writer.let(kind, integer(index, kind))
        if offset(index):
            varying = self.as_type(index - offset(index), kind)
            return self.writer.let(kind, f"{varying} + {integer(offset(index), kind)}")
        parts = []
        for atom, factor in terms(index):
            value = converted(self._atom(atom), index_type(atom.index), kind)
            parts.append(value if factor == 1 else f"{value} * {integer(factor, kind)}")
        return parts[0] if parts[0].isidentifier() and len(parts) == 1 else self.writer.let(kind, " + ".join(parts))

    def condition(self, guards: Guards) -> str:
        tests = [f"({self.value(guard)} >= 0)" for guard in guards if low(guard) < 0]
        return self.writer.let("bool", " & ".join(tests)) if tests else ""

    @contextmanager
    def tasks(self, axes: Sequence[Axis], is_repeated: bool) -> Iterator[None]:
        # The counter's last step may take it to nearly twice the number of tasks.
        kind, let = index_type(2 * product(axis.extent for axis in axes)), self.writer.let
        extents = [let(kind, f"max({self.as_type(axis.extent, kind)}, 0)") for axis in axes]
        stop = " * ".join(extents) or "1"
        self.writer.line(f"var task = {converted('block.x', 'u32', kind)};")
        step = converted("blocks.x", "u32", kind)
        with self.writer.scope(f"for (; task < {stop}; task += {step})" if is_repeated else f"if (task < {stop})"):
            rest = let(kind, "task")
            for axis, extent in reversed(list(zip(axes, extents))[1:]):
                self.bind(axis.symbol, converted(f"({rest} % {extent})", kind, index_type(axis.symbol.index)))
                rest = let(kind, f"{rest} / {extent}")
            if axes:
                self.bind(axes[0].symbol, converted(rest, kind, index_type(axes[0].symbol.index)))
            yield

    def loop(self, counter: str, kind: str, start: str | int, stop: str | int) -> str:
        return f"for (var {counter}: {kind} = {start}; {counter} < {stop}; {counter}++)"
