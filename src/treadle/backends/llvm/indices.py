"""Indices and guards as LLVM values, at one point of a tile."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from treadle.backends.llvm.builder import IrBuilder, IrValue, integer, integers
from treadle.ir.dtype import dtypes
from treadle.ir.index import (
    Atom,
    Index,
    Product,
    Quotient,
    Symbol,
    atoms,
    factors,
    high,
    low,
    offset,
    product,
    stride,
    substitute,
    symbols,
    terms,
)
from treadle.kernel.ir.expression import Argument, Expr, Guards, Lookup, lookups, open_guards
from treadle.kernel.ir.stages import Axis


@functools.lru_cache(4096)
def _strides(index: Index) -> dict[Atom, Index]:
    """The terms of `index`, with one for each counter. A run-time stride is then worked out outside all loops."""
    found: dict[Atom, Index] = {}
    for atom, factor in terms(index):
        varying = [each for each in factors(atom) if not all(isinstance(own, Argument) for own in each.symbols)]
        key = varying[0] if len(varying) == 1 else atom
        rest = 1 if key is atom else product(each.index for each in factors(atom) if each is not key)
        found[key] = found.get(key, 0) + rest * factor
    return found


@functools.lru_cache(4096)
def _at(index: Index, counters: tuple[tuple[Symbol, int], ...]) -> Index:
    return substitute(index, dict(counters))


@functools.lru_cache(4096)
def _fits_int32(index: Index) -> bool:
    """Whether `index` and every step of its computation fit in an int32."""
    steps = [index, *(operand for atom in atoms(index) for operand in atom.operands)]
    return all(dtypes.int32.min <= low(step) and high(step) <= dtypes.int32.max for step in steps)


class VectorPoint(NamedTuple):
    """One register copy of a tile, on all its lanes."""

    builder: IrBuilder
    counters: Mapping[Symbol, IrValue]
    lane: Axis | None
    copy: Mapping[Symbol, int]
    values: dict[Expr, IrValue]
    """The expressions evaluated so far, for the lookups."""

    @property
    def lanes(self) -> int:
        return self.lane.size if self.lane else 0

    def at(self, symbol: Symbol, number: int) -> VectorPoint:
        return VectorPoint(self.builder, self.counters, self.lane, {**self.copy, symbol: number}, self.values)

    def fixed(self, index: Index) -> Index:
        """`index`, with this copy's numbers for the counters of register copies."""
        if not self.copy or self.copy.keys().isdisjoint(symbols(index)):
            return index
        return _at(index, tuple(self.copy.items()))

    def lane_stride(self, index: Index) -> int | None:
        return stride(index, self.lane.symbol) if self.lane else 0

    def _atom(self, atom: Atom, element: str) -> IrValue:
        builder = self.builder
        if self.lane and atom is self.lane.symbol:
            return integers(range(self.lanes), element)
        if isinstance(atom, Symbol | Lookup):
            value = self.counters[atom] if isinstance(atom, Symbol) else self.values[atom.value]
            return builder.convert("trunc", value, element)
        operands = [self._sum(operand, element) for operand in atom.operands]
        if isinstance(atom, Product):
            return functools.reduce(functools.partial(builder.binary, "mul"), operands)
        numerator, divisor = operands
        if low(atom.operands[1]) < 1:
            divisor = builder.call("llvm.smax", divisor, integer(1, element))
        if low(atom.operands[0]) >= 0:
            return builder.binary("udiv" if isinstance(atom, Quotient) else "urem", numerator, divisor)
        # The instructions round towards zero, and an index rounds down.
        remainder = builder.binary("srem", numerator, divisor)
        is_negative = builder.binary("icmp slt", remainder, integer(0, element))
        if isinstance(atom, Quotient):
            truncated = builder.binary("sdiv", numerator, divisor)
            return builder.binary("add", truncated, builder.convert("sext", is_negative, element))
        return builder.select(is_negative, builder.binary("add", remainder, divisor), remainder)

    def _sum(self, index: Index, element: str) -> IrValue:
        """Adds scalars before vectors, and outer terms first, so that the partial sums leave the inner loops."""
        parts = [integer(offset(index), element)] if offset(index) or not terms(index) else []
        for atom, step in _strides(index).items():
            value = self._atom(atom, element)
            scale = integer(step, element) if isinstance(step, int) else self._sum(step, element)
            parts.append(value if step == 1 else self.builder.binary("mul", value, scale))
        parts.sort(key=lambda part: (part.lanes, part.level))
        return functools.reduce(self._add, parts)

    def _add(self, outer: IrValue, inner: IrValue) -> IrValue:
        # Given sums with run-time strides, LLVM's strength reduction moves them back into a short inner loop.
        # It does not look through a `freeze`, which costs no instruction.
        is_hoisted = 0 < outer.level < inner.level and not inner.lanes
        if is_hoisted and any(isinstance(each, Argument) for each in self.counters):
            outer = self.builder.emit(f"freeze {outer}", outer.element, 0, [outer])
        return self.builder.binary("add", outer, inner)

    def value(self, index: Index) -> IrValue:
        """An i64, or a vector of the narrowest type that holds every step of the computation."""
        index = self.fixed(index)
        key = index, self.lane
        if (value := self.builder.recalled(key)) is None:
            value = self._sum(index, "i32" if _fits_int32(index) and self.lane_stride(index) != 0 else "i64")
            if not lookups([index]):  # What is looked up may differ from one copy to the next.
                self.builder.remember(key, value)
        return value

    def _high_word(self, value: IrValue) -> IrValue:
        if value.element == "i32":
            return value
        return self.builder.convert("trunc", self.builder.binary("ashr", value, integer(32)), "i32")

    def mask(self, guards: Guards) -> IrValue | None:
        """Where the guards hold, or None if that is everywhere."""
        if not guards:
            return None
        values = [self.value(guard) for guard in open_guards(map(self.fixed, guards))]
        if not values:
            return None
        # The sign bits are merged before one comparison. LLVM 22 turns a masked load into a plain one when it splits
        # a mask that is the `and` of a broadcast bit and a constant.
        builder = self.builder
        if any(value.element == "i32" for value in values):
            values = [self._high_word(value) for value in values]
        values.sort(key=lambda value: (value.lanes, value.level))
        signs = functools.reduce(functools.partial(builder.binary, "or"), values)
        return builder.binary("icmp sge", signs, integer(0, signs.element))

    def only_cut(self, guards: Guards) -> int | None:
        """The lane before which the guards may change their verdict, if it is always the same one."""
        cuts = set()
        for guard in map(self.fixed, guards):
            if (step := self.lane_stride(guard)) == 0:
                continue
            assert self.lane is not None
            last_lane = (guard + self.lane.index) % self.lanes
            if step != -1 or not isinstance(last_lane, int) or last_lane + 1 == self.lanes:
                return None
            cuts.add(last_lane + 1)
        return cuts.pop() if len(cuts) == 1 else None
