"""Index algebra: integers as canonical affine sums of atoms with known bounds.

An `Index` is a plain `int` whenever it is constant, so static shapes cost nothing. Otherwise it is an `Affine`, in
which a stride is a coefficient to read.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from treadle.support.caching import cached_property
from treadle.support.errors import ArgumentError, OutOfRangeError, TraceError
from treadle.support.interning import Interned

UNBOUNDED = 1 << 60
"""The upper bound of a size that has none. No memory holds as many elements, and sums of a few such fit an int64."""
REMEMBERED_RESULTS = 4096
"""The size of each cache of results. Kernels name their loops alike, so the same few indices come again and again."""


class Atom(metaclass=Interned):
    """An integer that is not a sum. Subclasses give its inclusive bounds and its text, by which terms are ordered."""

    operands: tuple[Index, ...] = ()

    def _bounds(self) -> tuple[int, int]:
        raise NotImplementedError

    def rebuild(self, *operands: Index) -> Index:
        """The same operation on other operands."""
        return self.index

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return self._bounds()

    @cached_property
    def text(self) -> str:
        return str(self)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*map(symbols, self.operands))

    @property
    def index(self) -> Affine:
        return Affine(((self, 1),), 0)


@dataclass(frozen=True, eq=False)
class Symbol(Atom):
    """A loop counter or a run-time integer. `serial` tells apart the bindings of one `Variable`."""

    name: str
    low: int
    high: int
    serial: int = 0
    value: int | None = None

    def _bounds(self) -> tuple[int, int]:
        return self.low, self.high

    @cached_property
    def text(self) -> str:
        return f"{self.name} {self.serial}"

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset([self])

    def read(self) -> int:
        if self.value is None:
            raise TraceError(
                f"variable '{self.name}' has no value here: it changes with each call of a jitted function or each "
                "iteration of a loop, and cannot be read inside or used outside. It can index a Tensor, but not a "
                "list or an array. In place of `if`, use where()."
            )
        return self.value

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


class Quotient(Atom):
    """Floor division by a positive divisor."""

    def __init__(self, numerator: Index, divisor: Index) -> None:
        self.operands = (numerator, divisor)

    def _bounds(self) -> tuple[int, int]:
        numerator, divisor = self.operands
        corners = [top // max(bottom, 1) for top in bounds(numerator) for bottom in bounds(divisor)]
        return min(corners), max(corners)

    def rebuild(self, *operands: Index) -> Index:
        return floor_divide(*operands)

    def __str__(self) -> str:
        return "({} // {})".format(*map(_grouped, self.operands))


class Remainder(Atom):
    """What floor division by a positive divisor leaves."""

    def __init__(self, numerator: Index, divisor: Index) -> None:
        self.operands = (numerator, divisor)

    def _bounds(self) -> tuple[int, int]:
        return 0, max(high(self.operands[1]) - 1, 0)

    def rebuild(self, *operands: Index) -> Index:
        return modulo(*operands)

    def __str__(self) -> str:
        return "({} % {})".format(*map(_grouped, self.operands))


class Product(Atom):
    """A product of atoms, such as a row's number and a run-time length of rows."""

    def __init__(self, *factors: Atom) -> None:
        self.factors = factors
        self.operands = tuple(factor.index for factor in factors)

    def _bounds(self) -> tuple[int, int]:
        corners = [math.prod(corner) for corner in itertools.product(*map(bounds, self.operands))]
        return min(corners), max(corners)

    def rebuild(self, *operands: Index) -> Index:
        return product(operands)

    def __str__(self) -> str:
        return "*".join(map(str, self.operands))


class Affine(metaclass=Interned):
    """`constant + sum(coefficient * atom)`, with at least one term. `Variable.bind` gives one to compute with."""

    __slots__ = ("__weakref__", "_symbols", "constant", "high", "low", "terms")
    __array_ufunc__ = None  # Makes a NumPy integer on the left defer to the reflected operators.

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        # Equal sums are one object, so none may keep the NumPy integers that it happened to be made from first.
        self.terms, self.constant = tuple([(atom, int(factor)) for atom, factor in terms]), int(constant)
        self.low = self.high = self.constant
        for atom, factor in self.terms:
            least, most = atom.bounds
            self.low += factor * (least if factor > 0 else most)
            self.high += factor * (most if factor > 0 else least)
        self._symbols: frozenset[Symbol] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Affine, (self.terms, self.constant)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Loads a pickle of commit e3792bf, which holds the slots."""
        Affine.__init__(self, state[1]["terms"], state[1]["constant"])

    def __add__(self, other: Index) -> Index:
        if type(other) is int:
            return Affine(self.terms, self.constant + other) if other else self
        return _plus(self, other, 1) if _is_index(other) else NotImplemented

    def __sub__(self, other: Index) -> Index:
        if type(other) is int:
            return self + -other
        return _plus(self, other, -1) if _is_index(other) else NotImplemented

    def __rsub__(self, other: Index) -> Index:
        return _plus(other, self, -1) if _is_index(other) else NotImplemented

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, other: Index) -> Index:
        if not isinstance(other, Affine):
            return _plus(0, self, operator.index(other)) if _is_index(other) else NotImplemented
        crossed = [(_times(a, b), m * n) for a, m in self.terms for b, n in other.terms]
        return combination([*crossed, (self, other.constant), (other - other.constant, self.constant)])

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Index) -> Index:
        return floor_divide(self, other) if _is_index(other) else NotImplemented

    def __rfloordiv__(self, other: Index) -> Index:
        return floor_divide(other, self) if _is_index(other) else NotImplemented

    def __mod__(self, other: Index) -> Index:
        return modulo(self, other) if _is_index(other) else NotImplemented

    def __rmod__(self, other: Index) -> Index:
        return modulo(other, self) if _is_index(other) else NotImplemented

    def __int__(self) -> int:
        return evaluate(self)

    def __bool__(self) -> bool:
        return self.low > 0 or self.high < 0 or evaluate(self) != 0

    def __repr__(self) -> str:
        parts = [{1: "", -1: "-"}.get(factor, f"{factor}*") + str(atom) for atom, factor in self.terms]
        if self.constant:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


Index: TypeAlias = int | Affine
Shape: TypeAlias = tuple[Index, ...]


def _is_index(value: object) -> bool:
    return isinstance(value, (int, Affine, numbers.Integral))


@functools.lru_cache(REMEMBERED_RESULTS)
def _plus(index: Index, other: Index, scale: int) -> Index:
    """`index + other * scale`."""
    return combination([(index, 1), (other, scale)])


def _grouped(index: Index) -> str:
    """The text of `index`, in brackets unless it is a number or one atom."""
    return f"({index})" if isinstance(index, Affine) and index != index.terms[0][0].index else str(index)


def _times(*atoms: Atom) -> Affine:
    return Product(*sorted((each for atom in atoms for each in factors(atom)), key=lambda each: each.text)).index


def combination(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """`constant + sum(index * scale)`, in canonical form."""
    totals: dict[Atom, int] = {}
    for index, scale in parts:
        if isinstance(index, Affine):
            constant += index.constant * scale
            for atom, factor in index.terms:
                totals[atom] = totals.get(atom, 0) + factor * scale
        else:
            constant += operator.index(index) * scale
    return _from_terms(totals.items(), constant)


def _from_terms(pairs: Iterable[tuple[Atom, int]], constant: int) -> Index:
    kept = [pair for pair in pairs if pair[1]]
    if len(kept) > 1:
        kept.sort(key=lambda pair: pair[0].text)
    return Affine(tuple(kept), constant) if kept else constant


def terms(index: Index) -> tuple[tuple[Atom, int], ...]:
    return index.terms if isinstance(index, Affine) else ()


def offset(index: Index) -> int:
    """The constant term."""
    return index.constant if isinstance(index, Affine) else index


def low(index: Index) -> int:
    return index.low if isinstance(index, Affine) else index


def high(index: Index) -> int:
    return index.high if isinstance(index, Affine) else index


def bounds(index: Index) -> tuple[int, int]:
    return low(index), high(index)


def symbols(index: Index) -> frozenset[Symbol]:
    if not isinstance(index, Affine):
        return frozenset()
    if index._symbols is None:
        index._symbols = frozenset().union(*(atom.symbols for atom, _ in index.terms))
    return index._symbols


def is_affine(index: Index, counters: Collection[Symbol]) -> bool:
    """Whether `index` has a constant stride along each of `counters`."""
    return all(isinstance(atom, Symbol) or atom.symbols.isdisjoint(counters) for atom, _ in terms(index))


@functools.lru_cache(REMEMBERED_RESULTS)
def atoms(index: Index) -> tuple[Atom, ...]:
    """Every atom in `index`, nested ones included, outermost first."""
    found = [atom for atom, _ in terms(index)]
    for atom in found:
        for operand in atom.operands:
            found += [inner for inner, _ in terms(operand)]
    return tuple(found)


def stride(index: Index, symbol: Symbol) -> int | None:
    """How much `index` grows with `symbol`, or None where that is not constant."""
    step = 0
    for atom, factor in terms(index):
        if atom is symbol:
            step = factor
        elif not isinstance(atom, Symbol) and symbol in atom.symbols:
            return None
    return step


def factors(atom: Atom) -> tuple[Atom, ...]:
    """The atoms whose product is `atom`."""
    return atom.factors if isinstance(atom, Product) else (atom,)


def _without(atom: Atom, divisor: Atom) -> Index | None:
    """`atom` divided by `divisor`, if that is among its factors."""
    rest = list(factors(atom))
    for factor in factors(divisor):
        if factor not in rest:
            return None
        rest.remove(factor)
    return product(each.index for each in rest)


@functools.lru_cache(REMEMBERED_RESULTS)
def run_time_stride(index: Index, symbol: Symbol) -> Index | None:
    """As `stride`, but it may depend on other symbols, as the length of a row does."""
    step: Index = 0
    for atom, factor in terms(index):
        if symbol in atom.symbols:
            if (rest := _without(atom, symbol)) is None or symbol in symbols(rest):
                return None
            step += rest * factor
    return step


def substitute(index: Index, values: Mapping[Any, Index]) -> Index:
    """`index` with `values` for some of its symbols or other atoms, simplified again."""
    if not isinstance(index, Affine):
        return index
    parts, constant, is_rearranged = [], index.constant, False
    for atom, factor in index.terms:
        value = values.get(atom)
        if value is None and atom.operands:
            value = atom.rebuild(*[substitute(operand, values) for operand in atom.operands])
        if type(value) is int:
            constant += value * factor
        else:
            parts.append((atom, value, factor))
            is_rearranged = is_rearranged or value is not None
    if not is_rearranged:  # The terms that are left are plain, and still in order.
        return Affine(tuple([(atom, factor) for atom, _, factor in parts]), constant) if parts else constant
    return recombine(
        combination([(atom.index if new is None else new, factor) for atom, new, factor in parts], constant)
    )


def evaluate(index: Index, values: Mapping[Symbol, int] | None = None) -> int:
    """The value of `index`, with symbols taken from `values` or from their bindings."""
    if not isinstance(index, Affine):
        return index
    total = index.constant
    for atom, factor in index.terms:
        if not isinstance(atom, Symbol):
            total += factor * int(atom.rebuild(*[evaluate(operand, values) for operand in atom.operands]))
        elif values is not None and atom in values:
            total += factor * values[atom]
        else:
            total += factor * atom.read()
    return total


def likely(index: Index) -> int:
    """A typical value, to tune for: each symbol is at half its upper bound."""
    if not isinstance(index, Affine):
        return index
    value = evaluate(index, {each: max(each.low, (each.high + 1) // 2) for each in symbols(index)})
    return value if value > 1 else high(index)  # A difference of sizes may be anything.


def _divide_terms(index: Affine, divisor: int) -> tuple[Index, Index]:
    """(whole, rest) such that index = whole * divisor + rest."""
    whole = [(atom, factor // divisor) for atom, factor in index.terms if factor % divisor == 0]
    rest = [(atom, factor) for atom, factor in index.terms if factor % divisor]
    return _from_terms(whole, index.constant // divisor), _from_terms(rest, index.constant % divisor)


def _divide_coefficients(index: Affine, divisor: int) -> tuple[Index, Index] | None:
    """(quotient, remainder), if dividing each coefficient leaves a rest that never carries.

    On the diagonal of a matrix of width 5, for example, `6*i // 5` is `i` and `6*i % 5` is `i`, since `i < 5`.
    """
    rest = _from_terms([(atom, factor % divisor) for atom, factor in index.terms], index.constant)
    if (carry := low(rest) // divisor) != high(rest) // divisor:
        return None
    return _from_terms([(atom, factor // divisor) for atom, factor in index.terms], carry), rest - carry * divisor


def _common_unit(index: Affine, divisor: int) -> tuple[int, Index, Index] | None:
    """(unit, coarse, fine) such that index = coarse * unit + fine, 0 <= fine < unit, and unit divides `divisor`."""
    for unit in sorted({math.gcd(factor, divisor) for _, factor in index.terms} - {1}, reverse=True):
        coarse, fine = _divide_terms(index, unit)
        if (carry := low(fine) // unit) == high(fine) // unit:
            return unit, coarse + carry, fine - carry * unit
    return None


def _divide_polynomial(index: Index, divisor: Affine) -> tuple[Index, Index]:
    """(whole, rest) such that index = whole * divisor + rest. Nothing is taken out unless that shortens the rest."""
    leading, scale = max(divisor.terms, key=lambda term: len(factors(term[0])))
    parts = ((_without(atom, leading), factor // scale) for atom, factor in terms(index) if factor % scale == 0)
    whole = combination((part, factor) for part, factor in parts if part is not None)
    rest = index - whole * divisor
    return (whole, rest) if len(terms(rest)) < len(terms(index)) else (0, index)


def _is_below(rest: Index, divisor: Affine) -> bool:
    """Whether bounds prove that dividing `rest` gives 0, and leaves it whole."""
    return rest == 0 or 0 <= low(rest) <= high(rest) < divisor.low


@functools.lru_cache(REMEMBERED_RESULTS, typed=True)
def floor_divide(numerator: Index, divisor: Index) -> Index:
    """`numerator // divisor`, with as little as possible left inside a `Quotient`. A divisor of 0 gives 0."""
    if isinstance(divisor, Affine):
        whole, rest = _divide_polynomial(numerator, divisor)
        return whole if _is_below(rest, divisor) else whole + Quotient(rest, divisor).index
    if not isinstance(numerator, Affine):
        return numerator // divisor if divisor else 0
    if divisor <= 0:
        return floor_divide(-numerator, -divisor) if divisor else 0
    whole, rest = _divide_terms(numerator, int(divisor))
    if not isinstance(rest, Affine) or rest.low // divisor == rest.high // divisor:
        return whole + low(rest) // divisor
    if exact := _divide_coefficients(rest, divisor):
        quotient, _ = exact
        return whole + quotient
    if split := _common_unit(rest, divisor):
        unit, coarse, _ = split
        return whole + coarse // (divisor // unit)
    (atom, factor), *others = rest.terms
    if isinstance(atom, Quotient) and factor == 1 and not others and isinstance(inner := atom.operands[1], int):
        # (x // a + c) // b = (x + c * a) // (a * b)
        return whole + (atom.operands[0] + rest.constant * inner) // (inner * divisor)
    return whole + Quotient(rest, divisor).index


@functools.lru_cache(REMEMBERED_RESULTS, typed=True)
def modulo(numerator: Index, divisor: Index) -> Index:
    """`numerator % divisor`, simplified by the same steps as `floor_divide`. A divisor of 0 gives 0."""
    if isinstance(divisor, Affine):
        _, rest = _divide_polynomial(numerator, divisor)
        return rest if _is_below(rest, divisor) else Remainder(rest, divisor).index
    if not isinstance(numerator, Affine):
        return numerator % divisor if divisor else 0
    if divisor <= 0:
        return -modulo(-numerator, -divisor) if divisor else 0
    _, rest = _divide_terms(numerator, int(divisor))
    if not isinstance(rest, Affine) or rest.low // divisor == rest.high // divisor:
        return rest - low(rest) // divisor * divisor
    if exact := _divide_coefficients(rest, divisor):
        _, remainder = exact
        return remainder
    if split := _common_unit(rest, divisor):
        unit, coarse, fine = split
        return coarse % (divisor // unit) * unit + fine
    for atom, factor in rest.terms:
        if isinstance(atom, Remainder) and isinstance(inner := atom.operands[1], int) and inner % divisor == 0:
            # (x % (k * d)) % d = x % d
            return (rest + (atom.operands[0] - atom.index) * factor) % divisor
    return Remainder(rest, divisor).index


@functools.lru_cache(REMEMBERED_RESULTS, typed=True)
def recombine(index: Index) -> Index:
    """Applies (x // d) * d + x % d = x for as long as that removes divisions."""

    def divisions(candidate: Index) -> int:
        return sum(isinstance(atom, Quotient | Remainder) for atom in atoms(candidate))

    for atom, factor in terms(index):
        for each in factors(atom):
            if isinstance(each, Remainder) and (scale := _without(atom, each)) is not None:
                numerator, divisor = each.operands
                merged = index + (numerator - numerator // divisor * divisor - each.index) * (scale * factor)
                if divisions(merged) < divisions(index):
                    return recombine(merged)
    return index


def product(factors: Iterable[Index]) -> Index:
    total: Index = 1
    for factor in factors:
        total = total * factor
    return total


def ceil_divide(numerator: Index, divisor: int) -> Index:
    return (numerator + (divisor - 1)) // divisor


next_serial = itertools.count(1).__next__


def fresh_symbol(name: str, least: int, most: int, value: int | None = None) -> Symbol:
    return Symbol(name, least, most, next_serial(), value)


# Released pickles name this class by its module, so it stays here.
@dataclass(frozen=True)
class Variable:
    """A run-time integer from `lo` to `hi`, for indices, slice bounds and sizes. One compilation serves every value.

    Without `hi` it has no bound, and one compilation serves each class of sizes.
    """

    name: str
    lo: int
    hi: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and all(hasattr(end, "__index__") for end in (self.lo, self._high))):
            raise ArgumentError(f"Variable needs a name and one or two integers, got {self}.")
        if self.lo > self._high:
            raise ArgumentError(f"Variable '{self.name}' needs lo <= hi, got {self.lo} and {self._high}.")

    @property
    def _high(self) -> int:
        return UNBOUNDED if self.hi is None else self.hi

    def bind(self, value: int) -> Affine:
        """This variable with the value `value`. Each call gives a separate integer."""
        if not self.lo <= (value := operator.index(value)) <= self._high:
            raise VariableRangeError(
                f"variable '{self.name}' takes values from {self.lo} to {self._high}, got {value}."
            )
        return fresh_symbol(self.name, int(self.lo), int(self._high), value).index


class VariableRangeError(OutOfRangeError, ValueError):
    """A `Variable` was bound to a value outside its bounds."""
