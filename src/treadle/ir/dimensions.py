"""Sizes that vary from call to call, and what a trace has taken for granted about them.

While a function is traced, each such size is a symbol with a hint, which is its value in that call. A question that the
symbol's range does not settle is answered by the hint, and the answer becomes an assumption. The trace then serves the
calls for which all its assumptions hold.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple

from treadle.ir.index import (
    UNBOUNDED,
    Affine,
    Atom,
    Index,
    Product,
    Quotient,
    Remainder,
    Shape,
    Symbol,
    evaluate,
    high,
    low,
    next_serial,
    offset,
    product,
    substitute,
    symbols,
    terms,
)
from treadle.support.errors import TraceError


class Assumption(NamedTuple):
    """`relation(value, 0)` holds."""

    value: Index
    relation: Callable[[int, int], bool]

    @property
    def is_proven(self) -> bool:
        least, most = low(self.value), high(self.value)
        if self.relation is operator.ne:
            return least > 0 or most < 0
        return self.relation(least, 0) and self.relation(most, 0)


@dataclass(frozen=True, eq=False)
class Hinted(Symbol):
    """A run-time integer of a trace, whose value in the traced call is known."""

    owner: Callable[[], Assumptions | None] = NoneType
    """The trace's assumptions, held weakly, since the table of interned atoms would keep a cycle alive."""
    is_dimension: bool = True
    """Whether the symbol stands for a size that plain code has as a Python integer, and not for a `Variable`."""

    def read(self) -> int:
        return number_of(self.index)

    def __str__(self) -> str:
        assumptions = self.owner()
        return f"{self.name}={assumptions.hints[self]}" if assumptions and self in assumptions.hints else self.name


@dataclass(frozen=True, eq=False)
class LoopIndex(Symbol):
    """The index of a loop whose length is a run-time integer."""

    last: Index = 0


class Assumptions:
    """The hints of one trace's symbols, and the assumptions that it has `made` about them, in order."""

    def __init__(self) -> None:
        self.hints: dict[Symbol, int] = {}
        self.made: dict[Assumption, None] = {}
        self.measured: list[Symbol] = []
        """The sizes that depend on data, in the order in which a call finds them."""
        self.definitions: dict[Symbol, Index] = {}
        """A size that proves to be a multiple of k is written as k times a new symbol, which is defined here."""
        self._solved: dict[Symbol, Index] = {}
        """What each symbol that an assumed equality has removed is equal to."""

    def symbol(self, name: str, least: int, hint: int, is_dimension: bool = True) -> Symbol:
        symbol = Hinted(name, least, UNBOUNDED, next_serial(), None, weakref.ref(self), is_dimension)
        self.hints[symbol] = hint
        return symbol

    def close(self) -> None:
        """Ends the trace. A size that was left behind has no value from now on."""
        self.hints.clear()

    def resolved(self, index: Index) -> Index:
        """`index` without the symbols that have proved equal to something else."""
        return index if self._solved.keys().isdisjoint(symbols(index)) else substitute(index, self._solved)

    def hint(self, index: Index) -> int:
        return evaluate(index, self.hints)

    def answer(self, index: Index, relation: Callable[[int, int], bool]) -> bool:
        """Whether `relation(index, 0)` holds for the hints, which is then assumed. `relation` is `ge` or `eq`."""
        index = self.resolved(index)
        is_so = relation(self.hint(index), 0)
        if is_so:
            assumption = Assumption(index, relation)
        elif relation is operator.ge:
            assumption = Assumption(-1 - index, operator.ge)
        else:
            assumption = Assumption(index, operator.ne)
        if not assumption.is_proven:
            self.made[assumption] = None
            if assumption.relation is operator.eq:
                self._solve(index)
        return is_so

    def _solve(self, zero: Index) -> None:
        """Removes a symbol, if `zero == 0` allows. Kernels then see that two sizes are one, or that one is constant."""
        # A size that is known before the data has been read cannot be written in terms of one that is not.
        latest = max(map(self._rank, symbols(zero)))
        for atom, factor in reversed(terms(zero)):
            if isinstance(atom, Symbol) and self._rank(atom) == latest:
                rest = zero - factor * atom.index
                if atom not in symbols(rest) and rest % factor == 0:
                    return self._replace(atom, -rest // factor)
        for atom, _ in terms(zero):
            if isinstance(atom, Quotient | Remainder) and isinstance(divisor := atom.operands[1], int):
                whole, *others = symbols(atom.operands[0])
                if not others and atom.operands[0] == whole.index:
                    return self._factor(whole, divisor, zero)

    def _factor(self, whole: Symbol, divisor: int, zero: Index) -> None:
        """Writes `whole` as `divisor * part + remainder`, if `zero == 0` only fixes that remainder."""
        remainder = self.hints[whole] % divisor
        part = self.symbol(f"{whole.name}_{divisor}", whole.low // divisor, self.hints[whole] // divisor)
        factored = part.index * divisor + remainder
        if substitute(zero, {whole: factored}) == 0 and substitute(zero, {whole: factored + 1}) != 0:
            self.made[Assumption(whole.index % divisor - remainder, operator.eq)] = None
            self.definitions[part] = whole.index // divisor
            self._replace(whole, factored)

    def _rank(self, symbol: Symbol) -> int:
        """How many sizes a call has measured once it knows `symbol`."""
        if symbol in self.definitions:
            return max(map(self._rank, symbols(self.definitions[symbol])))
        return self.measured.index(symbol) + 1 if symbol in self.measured else 0

    def _replace(self, symbol: Symbol, value: Index) -> None:
        self._solved = {old: substitute(new, {symbol: value}) for old, new in self._solved.items()} | {symbol: value}


def assumptions_of(index: Index) -> Assumptions | None:
    """The assumptions of the trace that all symbols in `index` belong to, if there is one."""
    owners = {each.owner if isinstance(each, Hinted) else None for each in symbols(index)}
    if len(owners) != 1 or (owner := owners.pop()) is None:
        return None
    if (assumptions := owner()) is None or not assumptions.hints:
        raise TraceError("this size has escaped from a jitted function, and has no value outside. Return it instead.")
    return assumptions


def is_dynamic(index: Index) -> bool:
    """Whether `index` varies, but would be a Python integer if the function were not traced."""
    own = symbols(index)
    return bool(own) and all(map(_is_dimension, own))


def is_number(index: Index) -> bool:
    """Whether `index` is a Python integer, or would be one if the function were not traced."""
    return not isinstance(index, Affine) or all(map(_is_dimension, symbols(index)))


def _is_dimension(symbol: Symbol) -> bool:
    return isinstance(symbol, Hinted) and symbol.is_dimension


def resolved(index: Index) -> Index:
    """`index` in its simplest form, given what the trace has assumed so far."""
    for symbol in symbols(index):
        if isinstance(symbol, Hinted) and (assumptions := symbol.owner()):
            return assumptions.resolved(index)
    return index


def hint_of(index: Index) -> Index:
    """The value in the traced call, with nothing assumed. Only for messages, and choices that change no result."""
    assumptions = assumptions_of(index)
    return index if assumptions is None else assumptions.hint(index)


def hints_in(sizes: Any) -> Any:
    """A size, or tuples and lists of sizes, as a message of plain code would show them."""
    if type(sizes) in (tuple, list):
        return type(sizes)(map(hints_in, sizes))
    for symbol in filter(_is_dimension, symbols(sizes)):
        if isinstance(symbol, Hinted) and (assumptions := symbol.owner()) and assumptions.hints:
            sizes = substitute(sizes, {symbol: assumptions.hints[symbol]})
    return sizes


def at_least(index: Index, least: Index) -> bool:
    """Whether `index >= least`. A trace assumes the answer. For a `Variable` it is true only if bounds prove it."""
    margin = index - least
    if isinstance(margin, Affine) and margin.low < 0 <= margin.high and (assumptions := assumptions_of(margin)):
        return assumptions.answer(margin, operator.ge)
    return low(margin) >= 0


def are_equal(first: Index, second: Index) -> bool:
    """Whether two sizes are equal. A trace assumes the answer. `Variable`s are equal only as equal expressions."""
    if first == second or (type(first) is int and type(second) is int):
        return first == second
    difference = first - second
    assumptions = assumptions_of(difference)
    return assumptions is not None and is_dynamic(difference) and assumptions.answer(difference, operator.eq)


def are_same_shape(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(map(are_equal, first, second))


def is_empty(shape: Shape) -> bool:
    return 0 in shape or (Affine in map(type, shape) and any(are_equal(size, 0) for size in shape))


def has_one_element(shape: Shape) -> bool:
    return all(high(size) == 1 or are_equal(size, 1) for size in shape)


def smaller(first: Index, second: Index) -> Index:
    """The lesser of two sizes. If nothing decides which that is, an index that computes the minimum at run time."""
    margin = second - first
    if at_least(margin, 0):
        return first
    if at_least(0, margin):
        return second
    if all(symbol.value is not None for symbol in symbols(margin)):
        return first if evaluate(margin) >= 0 else second
    # The quotient is -1 where the margin is negative, and 0 elsewhere.
    return first - margin // (max(-low(margin), high(margin)) + 1) * margin


def larger(first: Index, second: Index) -> Index:
    return first + second - smaller(first, second)


def number_of(index: Index) -> int:
    """The value of `index`. A trace then serves only the calls in which it has that value."""
    if (assumptions := assumptions_of(index)) is None:
        return evaluate(index)
    number = assumptions.hint(index)
    assumptions.answer(index - number, operator.eq)
    return number


def _extreme(index: Index, is_upper: bool, is_kept: Callable[[Symbol], bool]) -> Index:
    """An upper or a lower bound of `index`, in terms of the symbols that are kept."""

    def of_atom(atom: Atom, is_upper: bool) -> Index:
        if all(map(is_kept, atom.symbols)):
            return atom.index
        if isinstance(atom, LoopIndex) and is_upper:
            return _extreme(atom.last, True, is_kept)
        if isinstance(atom, Quotient) and all(map(is_kept, symbols(atom.operands[1]))):
            return _extreme(atom.operands[0], is_upper, is_kept) // atom.operands[1]
        if isinstance(atom, Remainder) and is_upper and low(atom.operands[1]) > 0:
            return _extreme(atom.operands[1], True, is_kept) - 1
        if isinstance(atom, Remainder) and is_upper and is_dynamic(divisor := atom.operands[1]):
            return larger(0, divisor - 1)
        if isinstance(atom, Product) and all(low(each) >= 0 for each in atom.operands):
            return product(_extreme(each, is_upper, is_kept) for each in atom.operands)
        least, most = atom.bounds
        return most if is_upper else least

    total: Index = offset(index)
    for atom, factor in terms(index):
        total += factor * of_atom(atom, is_upper if factor > 0 else not is_upper)
    return total


def over_loops(index: Index) -> Index:
    """The most that `index` is in any iteration of the loops around it.

    This bound is taken before any other, so that a loop's length cancels against its index.
    """
    return _extreme(index, True, lambda symbol: not isinstance(symbol, LoopIndex))


def most_of(index: Index) -> Index:
    """The upper bound that plain code has for `index`: `Variable`s are at their bounds, and sizes that vary stay."""
    return index if type(index) is int else _extreme(over_loops(index), True, _is_dimension)


def least_of(index: Index) -> Index:
    return -most_of(-index)


def largest_of(index: Index) -> Index:
    """As `most_of`, but a `Variable` with no bound counts as its value."""
    index = over_loops(index)
    given = {each: each.value for each in symbols(index) if each.value is not None and each.high == UNBOUNDED}
    return _extreme(substitute(index, given) if given else index, True, lambda symbol: isinstance(symbol, Hinted))


def fits_below(index: Index, limit: int) -> bool:
    """Whether `index <= limit`, to choose a dtype or an algorithm. A `Variable` with no bound counts as its value."""
    if type(index) is int:
        return index <= limit
    return high(index) <= limit or at_least(limit, largest_of(index))


def doublings(size: Index) -> int:
    """How often 1 must be doubled to reach `size`. A trace then serves the sizes that need no more."""
    largest = largest_of(size)
    count = max(int(hint_of(largest)) - 1, 0).bit_length()
    at_least(1 << count, largest)
    return count
