"""Which elements an access touches, found by trying points of its loops. A clash that is found has a witness."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.ir.dimensions import resolved
from treadle.ir.index import (
    Atom,
    Index,
    Quotient,
    Remainder,
    Symbol,
    high,
    offset,
    run_time_stride,
    symbols,
    terms,
)
from treadle.kernel.ir.expression import Guards, Lookup, Storage
from treadle.kernel.ir.stages import Axis

MOST_POINTS = 1 << 16
"""Of an access with more points, only those near the ends of its longest axes are tried."""

_Integers: TypeAlias = NDArray[np.int64]


class Access(NamedTuple):
    storage: Storage
    address: Index
    guards: Guards

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols(self.address).union(*map(symbols, self.guards))


def _most(part: Index, guards: Guards) -> int:
    """An upper bound of `part` where the guards hold.

    A guard is not negative there, so adding it cannot lower `part`. But it may cancel some axes, and tighten the bound.
    """
    for guard in guards:
        steps = dict(terms(part))
        scales = {-steps.get(atom, 0) // step for atom, step in terms(guard)}
        part = min([part, *(part + guard * scale for scale in scales if scale > 0)], key=high)
    return high(part)


@functools.lru_cache(1024)
def is_one_to_one(address: Index, guards: Guards = ()) -> bool:
    """Whether the strides of `address` prove that different values of its axes give different elements."""
    if any(atom.operands for atom, _ in terms(address)):
        return False
    moving = [(atom, step) for atom, step in terms(address) if high(atom.index) > 0]
    finer: Index = 0  # Each stride must exceed the span of all the smaller ones together.
    for atom, step in sorted(moving, key=lambda term: abs(term[1])):
        if abs(step) <= _most(finer, guards) + _most(-finer, guards):
            return False
        finer += atom.index * step
    return True


def covers(access: Access, axes: Iterable[Axis], length: Index) -> bool:
    """Whether the strides prove that `access`, which stays inside its buffer of `length` elements, touches them all."""
    address = resolved(access.address)
    reach: Index = 1
    steps = {axis: run_time_stride(address, axis.symbol) for axis in axes if axis.symbol in symbols(address)}
    steps = {axis: step for axis, step in steps.items() if axis.size > 1}
    while finest := next((axis for axis, step in steps.items() if step in (reach, -reach)), None):
        reach *= resolved(finest.extent)
        del steps[finest]
    return not access.guards and not steps and reach == resolved(length)


def on_arrays(index: Index, values: Mapping[Any, Any]) -> Any:
    """As `evaluate`, on NumPy arrays. `values` has an array for each symbol, and for the expression of each lookup."""

    def value_of(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return values[atom]
        if isinstance(atom, Lookup):
            return values[atom.value]
        operands = [on_arrays(operand, values) for operand in atom.operands]
        if isinstance(atom, Quotient):
            return np.floor_divide(*operands)
        return np.mod(*operands) if isinstance(atom, Remainder) else math.prod(operands)

    return sum((factor * value_of(atom) for atom, factor in terms(index)), offset(index))


def _near_ends(counter: Symbol, count: int) -> _Integers:
    """`count` values of a counter: half from its start, and half from its end."""
    return np.arange(-(count // 2), (count + 1) // 2) % (counter.high + 1)


def _tried(access: Access, others: Iterable[Axis], *indices: Index) -> list[_Integers]:
    """The values of `indices` at points where the guards hold. Of `others` that it ignores, only the ends are tried."""
    counts = {axis.symbol: min(axis.size, 2) for axis in others} | {each: each.high + 1 for each in access.symbols}
    order = sorted(counts, key=str)
    while math.prod(counts.values()) > MOST_POINTS:
        longest = max(order, key=counts.__getitem__)
        counts[longest] = (counts[longest] + 1) // 2
    ends = (_near_ends(each, counts[each]) for each in order)
    values = dict(zip(order, np.meshgrid(*ends, indexing="ij", sparse=True)))
    is_inside = np.ones([counts[each] for each in order], bool)
    for guard in access.guards:
        is_inside &= on_arrays(guard, values) >= 0
    return [np.broadcast_to(on_arrays(index, values), is_inside.shape)[is_inside] for index in indices]


def elements(access: Access) -> set[int] | None:
    """Every address that `access` touches, or None if there are too many points to try."""
    if math.prod(each.high + 1 for each in access.symbols) > MOST_POINTS:
        return None
    return set(_tried(access, (), access.address)[0].tolist())


def clash(first: Access, second: Access, axis: Axis, fixed: Sequence[Axis] = ()) -> bool:
    """Whether the two were seen to touch one element at different values of `axis`, and equal values of `fixed`."""
    is_alike = first.address == second.address and axis.symbol in symbols(first.address)
    if first.storage is not second.storage or axis.size == 1:
        return False
    if is_alike and is_one_to_one(first.address, tuple(guard for guard in first.guards if guard in second.guards)):
        return False
    fixed = [each for each in fixed if each.symbol in first.symbols & second.symbols]

    def touches(access: Access) -> list[_Integers]:
        """At each point: one number for the address and the values of `fixed`, and the value of `axis`."""
        place = access.address
        for each in fixed:
            place = place * each.size + each.index
        return _tried(access, [axis], place, axis.index)

    (places, values), (other_places, other_values) = touches(first), touches(second)
    common = np.intersect1d(places, other_places)
    places, values = np.concatenate([places, other_places]), np.concatenate([values, other_values])
    is_common = np.isin(places, common)
    pairs = np.unique(places[is_common] * axis.size + values[is_common])
    return len(pairs) > len(common)  # Some place is then touched at two values of `axis`.
