"""Words: neighbouring terms of a factor in 32 bits, as matrix units take them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from treadle.ir.dtype import DType, dtypes, unsigned_of
from treadle.ir.ops import Op
from treadle.ir.ranges import Range, range_of
from treadle.kernel.ir.expression import Apply, Const, Dot, Expr, factors_of, narrowest, operands_of, walk
from treadle.targets.dot_units import DotUnit


def range_in(value: Expr) -> Range:
    """The least and the greatest value of an integer expression."""
    found: dict[Expr, Range] = {}
    for expr in (each for each in walk([value]) if not each.dtype.is_float):
        if isinstance(expr, Const):
            found[expr] = Range(int(expr.constant.value), int(expr.constant.value))
        elif isinstance(expr, Apply):
            found[expr] = range_of(expr.op, expr.dtype, [found.get(each) for each in expr.operands])
        else:
            found[expr] = Range.of(expr.dtype)
    return found[value]


def _uncast(value: Expr) -> Expr:
    """An integer without the casts that keep its value."""
    while (sources := operands_of(value, Op.CAST)) and sources[0].dtype.is_integer:
        if not range_in(sources[0]).fits(value.dtype):
            break
        value = sources[0]
    return value


def narrowed(value: Expr) -> Expr:
    """`value` as a GPU's matrix units take it: with no cast that widens a float, or in 8 bits if it fits them."""
    if not value.dtype.is_integer:
        return narrowest(value)
    value = _uncast(value)
    if value.dtype.itemsize == 1:
        return value
    return next((value.cast(each) for each in (dtypes.int8, dtypes.uint8) if range_in(value).fits(each)), value)


def unit_factors(term: Expr) -> tuple[Expr, ...]:
    """What `term` multiplies, each narrowed; none if it is no product."""
    return tuple(map(narrowed, factors_of(term)))


def factors_for(unit: DotUnit, term: Expr) -> tuple[Expr, Expr] | None:
    """The unit's left and right factor, if it computes a sum of `term` exactly."""
    factors = factors_of(term)
    if not factors or (term.dtype.is_float, term.dtype.itemsize) != (unit.sums.is_float, unit.sums.itemsize):
        return None
    first, second = factors
    if term.dtype.is_float:
        # A product that was rounded to 16 bits is not the unit's.
        return (first, second) if operands_of(term, Op.MUL) and first.dtype is second.dtype is unit.left else None
    orders = ((first, second), (second, first))
    return next((pair for pair in orders if unit.takes(*map(range_in, pair))), None)


def _bits(value: Expr, field: DType) -> Expr:
    """The bits of `value` in the type `field`, with zeros above them."""
    if not field.is_float:
        value = _uncast(value)
    return value.cast(field).bitcast(unsigned_of(field)).cast(dtypes.uint32)


def word_of(values: Sequence[Expr], field: DType) -> Expr:
    """`values` packed into one word, the first in the lowest bits."""
    first, *others = (_bits(value, field) for value in values)
    return functools.reduce(operator.or_, (bits << place * field.bits for place, bits in enumerate(others, 1)), first)


def field_of(word: Expr, field: DType, place: int) -> Expr:
    return (word >> place * field.bits if place else word).cast(unsigned_of(field)).bitcast(field)


def spelled_out(dot: Dot) -> Expr:
    """`dot` in plain arithmetic."""
    left, right, total = dot.operands
    for place in range(dot.unit.fields):
        first, second = field_of(left, dot.unit.left, place), field_of(right, dot.unit.right, place)
        total += first.cast(dot.dtype) * second.cast(dot.dtype)
    return total
