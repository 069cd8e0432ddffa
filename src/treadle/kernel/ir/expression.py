"""Expressions: what a kernel computes at one point of its loops. Equal expressions are one object."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from treadle.ir import index as algebra
from treadle.ir.dtype import Constant, DType, Number, dtypes
from treadle.ir.index import REMEMBERED_RESULTS, Atom, Index, Symbol, atoms, high, low
from treadle.ir.ops import COMPARISONS, Op
from treadle.support.enums import quick_members
from treadle.support.interning import Interned
from treadle.support.traversal import postorder
from treadle.targets.banks import Swizzle
from treadle.targets.dot_units import DotUnit
from treadle.targets.matrix_units import MatrixUnit

Guards: TypeAlias = tuple[Index, ...]
"""Conditions, each of which holds when it is not negative."""
_operands = operator.attrgetter("operands")


class Argument(Symbol):
    """An integer that a kernel is given on each call."""


@quick_members
class Space(Enum):
    """Where a buffer lies."""

    GLOBAL = auto()
    """A tensor's memory, passed as an argument."""
    LOCAL = auto()
    """Scratch memory of one task. On a GPU it is the shared memory of a block."""
    PRIVATE = auto()
    """A small array of each thread's own, in registers if its addresses are constants."""
    REGISTER = auto()
    """As PRIVATE, and indexed by register copies and lanes alone."""
    TILE = auto()
    """The tile registers of a CPU's matrix unit. They can only be cleared, added to, and stored whole."""

    __hash__ = object.__hash__


@dataclass(frozen=True, eq=False)
class Storage(metaclass=Interned):
    """A flat buffer of `size` elements. If its length varies from run to run, it may be up to `shortfall` shorter."""

    name: str
    dtype: DType
    size: int
    space: Space
    shortfall: int = 0
    swizzle: Swizzle | None = None

    def __repr__(self) -> str:
        least = f"{self.size - self.shortfall}.." if self.shortfall else ""
        return f"{self.name}: {self.dtype}[{least}{self.size}]" + (" swizzled" if self.swizzle else "")

    @staticmethod
    @functools.lru_cache(REMEMBERED_RESULTS)
    def of(name: str, dtype: DType, length: Index) -> Storage:
        """A tensor's memory."""
        least, most = max(low(length), 0), max(high(length), 0)
        if least == most:  # Interning goes by the arguments as they are given, so defaults are always left out.
            return Storage(name, dtype, most, Space.GLOBAL)
        return Storage(name, dtype, most, Space.GLOBAL, most - least)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def resized(self, size: int) -> Storage:
        if self.swizzle:
            return Storage(self.name, self.dtype, size, self.space, 0, self.swizzle)
        return Storage(self.name, self.dtype, size, self.space)

    def contains(self, address: Index) -> bool:
        """Whether `address` is inside at every point of the loops, padded ones included."""
        return low(address) >= 0 and high(address) < self.size - self.shortfall and not lookups([address])


class Expr(metaclass=Interned):
    """A typed value. `operands` has every expression that it needs, those inside its `indices` too."""

    dtype: DType
    operands: tuple[Expr, ...]
    indices: tuple[Index, ...]
    symbols: frozenset[Symbol]

    def __init__(self, dtype: DType, operands: tuple[Expr, ...] = (), indices: tuple[Index, ...] = ()) -> None:
        self.dtype, self.indices = dtype, indices
        self.operands = operands + tuple(lookup.value for lookup in lookups(indices))
        self.symbols = frozenset().union(*(each.symbols for each in operands), *map(algebra.symbols, indices))

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        """The same kind of expression on other operands and indices, folded where they now allow it."""
        return self

    def apply(self, op: Op, *others: Expr | Number) -> Expr:
        """`op(self, *others)`. Numbers take this expression's dtype."""
        operands = (self, *(each if isinstance(each, Expr) else const(each, self.dtype) for each in others))
        return Apply(op, dtypes.bool if op in COMPARISONS else self.dtype, operands)

    def cast(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else Apply(Op.CAST, dtype, (self,))

    def bitcast(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else Apply(Op.BITCAST, dtype, (self,))

    def where(self, chosen: Expr | Number, otherwise: Expr | Number) -> Expr:
        """`chosen` where this holds. One of the two may be a number."""
        dtype = next(each.dtype for each in (chosen, otherwise) if isinstance(each, Expr))
        first, second = (each if isinstance(each, Expr) else const(each, dtype) for each in (chosen, otherwise))
        if isinstance(self, Const):
            return first if self.constant.value else second
        return Apply(Op.WHERE, dtype, (self, first, second))

    def __neg__(self) -> Expr:
        return self.apply(Op.NEG)

    def __add__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.SUB, other)

    def __rsub__(self, other: Number) -> Expr:
        return const(other, self.dtype) - self

    def __mul__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.MUL, other)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.DIV, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return const(other, self.dtype) / self

    def __and__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.AND, other)

    def __or__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.OR, other)

    def __lshift__(self, other: Expr | int) -> Expr:
        return self.apply(Op.SHL, other)

    def __rshift__(self, other: Expr | int) -> Expr:
        return self.apply(Op.SHR, other)

    def __lt__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.LT, other)

    def __gt__(self, other: Expr | Number) -> Expr:
        return (other if isinstance(other, Expr) else const(other, self.dtype)) < self

    __radd__, __rmul__ = __add__, __mul__


class Const(Expr):
    def __init__(self, constant: Constant) -> None:
        super().__init__(constant.dtype)
        self.constant = constant


class IndexValue(Expr):
    """An index as an int64."""

    def __init__(self, index: Index) -> None:
        super().__init__(dtypes.int64, (), (index,))
        self.index = index

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return IndexValue(indices[0])


class Holds(Expr):
    """Whether all the guards hold."""

    def __init__(self, guards: Guards) -> None:
        super().__init__(dtypes.bool, (), guards)
        self.guards = guards

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return holds(indices)


class Load(Expr):
    """An element of a buffer. Where a guard fails it is zero, and memory is not touched."""

    def __init__(self, storage: Storage, address: Index, guards: Guards) -> None:
        super().__init__(storage.dtype, (), (address, *guards))
        self.storage, self.address, self.guards = storage, address, guards

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return load(self.storage, indices[0], indices[1:])


class Apply(Expr):
    """An elementwise op."""

    def __init__(self, op: Op, dtype: DType, operands: tuple[Expr, ...]) -> None:
        super().__init__(dtype, operands)
        self.op = op

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return operands[0].where(*operands[1:]) if self.op is Op.WHERE else Apply(self.op, self.dtype, operands)


class Dot(Apply):
    """A multiply-add of words on a CPU's matrix unit: the dot product of two words' fields, plus a third operand."""

    def __init__(self, unit: DotUnit, operands: tuple[Expr, ...]) -> None:
        super().__init__(Op.FMA, unit.sums, operands)
        self.unit = unit

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return Dot(self.unit, operands)


class BlockSum(Apply):
    """The float32 sum of one block of terms, cast to float64 only so that a running sum of many does not drift."""

    def __init__(self, total: Expr) -> None:
        super().__init__(Op.CAST, dtypes.float64, (total,))

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return BlockSum(operands[0])


class Reduce(Expr):
    """`term`, combined over its stage's reduced axes. In a nest: combined across the lanes."""

    def __init__(self, combine: Op, term: Expr) -> None:
        super().__init__(term.dtype, (term,))
        self.combine, self.term = combine, term

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return Reduce(self.combine, operands[0])


class Shuffle(Expr):
    """In a nest: another thread's `value`. That thread's number differs from ours in the bits of `mask`."""

    def __init__(self, value: Expr, mask: int) -> None:
        super().__init__(value.dtype, (value,))
        self.value, self.mask = value, mask

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return Shuffle(operands[0], self.mask)


class Fragment(Expr):
    """In a nest: this thread's element `number` of a MatrixUnit's result, from its elements of left, right and sums."""

    def __init__(self, unit: MatrixUnit, number: int, operands: tuple[Expr, ...]) -> None:
        super().__init__(unit.sum_dtype, operands)
        self.unit, self.number = unit, number

    def rebuild(self, operands: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return Fragment(self.unit, self.number, operands)


class Lookup(Atom):
    """An int64 expression inside an index, such as the position of a gather.

    At every point of the loops that is not padding, it is at least 0 and below `limit`.
    """

    def __init__(self, value: Expr, limit: int) -> None:
        self.value, self.limit = value, limit

    def _bounds(self) -> tuple[int, int]:
        return 0, max(self.limit - 1, 0)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return self.value.symbols

    def __str__(self) -> str:
        return f"lookup({self.limit})"


def const(value: Number, dtype: DType) -> Expr:
    return Const(Constant.of(value, dtype))


def block_sum(total: Expr, dtype: DType) -> Expr:
    """`total` as a term of a running sum of `dtype`."""
    return BlockSum(total) if (total.dtype, dtype) == (dtypes.float32, dtypes.float64) else total.cast(dtype)


def operands_of(expr: Expr | None, op: Op) -> tuple[Expr, ...]:
    """The operands of `expr` if it applies `op`, and otherwise none."""
    return expr.operands if isinstance(expr, Apply) and expr.op is op else ()


def narrowest(value: Expr) -> Expr:
    """`value` without a cast that only widens it."""
    sources = operands_of(value, Op.CAST)
    return sources[0] if sources and sources[0].dtype.arithmetic is value.dtype else value


def factors_of(term: Expr) -> tuple[Expr, ...]:
    """What `term` multiplies, before any widening; none if it is no product."""
    return tuple(map(narrowest, operands_of(narrowest(term), Op.MUL)))


def open_guards(guards: Iterable[Index]) -> Guards:
    """The guards that bounds alone do not prove."""
    return tuple(dict.fromkeys(guard for guard in guards if low(guard) < 0)) if guards else ()


def never_hold(guards: Guards) -> bool:
    return bool(guards) and any(high(guard) < 0 for guard in guards)


def holds(guards: Iterable[Index]) -> Expr:
    guards = open_guards(guards)
    if never_hold(guards):
        return const(False, dtypes.bool)
    return Holds(guards) if guards else const(True, dtypes.bool)


def load(storage: Storage, address: Index, guards: Iterable[Index] = ()) -> Expr:
    guards = open_guards(guards)
    return const(0, storage.dtype) if never_hold(guards) else Load(storage, address, guards)


def lookups(indices: Iterable[Index]) -> list[Lookup]:
    return [lookup for index in indices if not isinstance(index, int) for lookup in _lookups_in(index)]


@functools.lru_cache(REMEMBERED_RESULTS)
def _lookups_in(index: Index) -> tuple[Lookup, ...]:
    return tuple(atom for atom in atoms(index) if isinstance(atom, Lookup))


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under `roots`, once, operands first."""
    return postorder(roots, _operands)


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [expr for expr in walk(roots) if isinstance(expr, Load)]


def cost(roots: Iterable[Expr]) -> int:
    """About how many vector instructions the expressions take."""
    return sum(expr.op.cost if isinstance(expr, Apply) else 1 for expr in walk(roots) if not isinstance(expr, Const))


def readers_of(buffers: Collection[Storage], order: Iterable[Expr]) -> set[Expr]:
    """The expressions that depend on any of `buffers`. `order` has operands first."""
    found: set[Expr] = set()
    for expr in order:
        if (isinstance(expr, Load) and expr.storage in buffers) or not found.isdisjoint(expr.operands):
            found.add(expr)
    return found


class Rewriter:
    """Rebuilds expressions from the leaves up, putting `values` for symbols and passing each result to `change`.

    Expressions in `replaced` are swapped whole. Each expression is rebuilt once, so what was shared stays shared.
    """

    def __init__(
        self, values: Mapping[Symbol, Index] | None = None, change: Callable[[Expr], Expr] | None = None,
        replaced: Mapping[Expr, Expr] | None = None,
    ) -> None:  # fmt: skip
        self._values: dict[Atom, Index] = dict((values or {}).items())
        self._change = change
        self._done = dict(replaced or {})
        self._substituted: frozenset[Symbol] | None = None
        """If substituting is all that is asked, the symbols. An expression with none of them stays as it is."""
        if not change and not replaced:
            self._substituted = frozenset().union(*(each.symbols for each in self._values))

    def index(self, index: Index) -> Index:
        for lookup in _lookups_in(index):
            self._values[lookup] = Lookup(self(lookup.value), lookup.limit).index
        return algebra.substitute(index, self._values) if self._values else index

    def guards(self, guards: Guards) -> Guards:
        return open_guards(map(self.index, guards)) if guards else ()

    def _unfinished_operands(self, expr: Expr) -> tuple[Expr, ...]:
        if self._substituted is not None and self._substituted.isdisjoint(expr.symbols):
            self._done[expr] = expr
        return () if expr in self._done else expr.operands

    def __call__(self, root: Expr) -> Expr:
        done = self._done
        if root in done:
            return done[root]
        for expr in postorder([root], self._unfinished_operands):
            if expr not in done:
                operands = tuple(map(done.__getitem__, expr.operands))
                rebuilt = expr.rebuild(operands, tuple(map(self.index, expr.indices)))
                done[expr] = self._change(rebuilt) if self._change else rebuilt
        return done[root]
