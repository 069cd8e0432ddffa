"""From the statements of a custom kernel to its stages: which loops each one opens, and which it inherits.

A statement opens loops for the axes in its address. An axis that only its value varies along is inherited: one loop
over it encloses the statement and all that read its result, so that a small buffer is reused on each iteration.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from treadle.ir.index import Index, stride, symbols, terms
from treadle.ir.opt import AxisType
from treadle.kernel.expression import Guards, Rewriter, Space, Storage, loads
from treadle.kernel.form import GRID, SERIAL, THREADS, Axis, Stage, Store
from treadle.support.errors import KernelError

_ROLES = [
    (AxisType.LOOP, AxisType.REDUCE),
    (AxisType.UPCAST, AxisType.UNROLL),
    (AxisType.LOCAL, AxisType.GROUP_REDUCE),
]
"""Pairs of roles: over outputs, and over the terms of a reduction."""


@dataclass(eq=False)
class Loop:
    """One loop over `axis`, around the statements from `first` to `last`."""

    axis: Axis
    first: int
    last: int
    is_explicit: bool = False


@dataclass(eq=False)
class Statement:
    store: Store
    guards: Guards
    reduced: frozenset[Axis]
    explicit: tuple[Loop, ...]
    """The `for` loops that it was written in."""
    varying: set[Axis] = field(default_factory=set)
    """The axes that its value varies along, through the buffers that it reads too."""
    inherited: set[Axis] = field(default_factory=set)
    threads: set[Axis] = field(default_factory=set)

    @property
    def reads(self) -> list[Storage]:
        return [each.storage for each in loads([self.store.value])]

    def refusal(self, reason: str) -> KernelError:
        return KernelError(f"the store to {self.store.storage.name} {reason}")


def covers(statement: Statement, axes: Sequence[Axis]) -> bool:
    """Whether it stores to every element of its buffer."""
    storage, address, _ = statement.store
    reach = 1
    steps = ((stride(address, axis.symbol), axis) for axis in axes if axis.size > 1)
    for step, size in sorted((abs(-1 if step is None else step), axis.size) for step, axis in steps if step != 0):
        reach = reach * size if step == reach else 0
    is_affine = all(not atom.operands for atom, _ in terms(address))
    return is_affine and not statement.guards and reach == storage.size


def _in_role(axis: Axis, is_reduced: bool) -> Axis:
    return replace(axis, type=next((pair[is_reduced] for pair in _ROLES if axis.type in pair), axis.type))


def _meet(address: Index, first: Axis, second: Axis) -> bool:
    """Whether steps along one axis can be undone by steps along the other."""
    steps = [abs(stride(address, axis.symbol) or 0) for axis in (first, second)]
    return all(steps) and all(math.lcm(*steps) // step < axis.size for step, axis in zip(steps, (first, second)))


class Nesting:
    def __init__(self, axes: Sequence[Axis], statements: Sequence[Statement]) -> None:
        self._axes, self._statements = list(axes), statements
        self._loops = list(dict.fromkeys(loop for statement in statements for loop in statement.explicit))
        self._inherit()
        while self._join_overlapping() or self._widen_crossing():
            pass
        self._share_threads()

    def _in(self, *indices: Index) -> set[Axis]:
        found = frozenset().union(*map(symbols, indices))
        return {axis for axis in self._axes if axis.symbol in found}

    def _inherit(self) -> None:
        writers: dict[Storage, list[int]] = {}
        for number, statement in enumerate(self._statements):
            storage, address, value = statement.store
            statement.varying = {axis for axis in self._axes if axis.symbol in value.symbols}
            for source in statement.reads:
                if source not in writers and source.space is not Space.GLOBAL:
                    raise statement.refusal(f"reads {source.name}, which nothing has written yet.")
                for place in writers.get(source, ()):
                    statement.varying |= (inherited := self._statements[place].inherited)
                    self._loops += [Loop(axis, place, number) for axis in inherited if axis.type in SERIAL]
            explicit = {loop.axis for loop in statement.explicit}
            statement.inherited = statement.varying - self._in(address) - statement.reduced - explicit
            if storage not in statement.reads and covers(statement, self._axes):
                writers[storage] = []
            writers.setdefault(storage, []).append(number)

    def _join_overlapping(self) -> bool:
        for outer, inner in itertools.permutations(self._loops, 2):
            if outer.axis == inner.axis and outer.first <= inner.first <= outer.last and not inner.is_explicit:
                if outer.is_explicit and inner.last > outer.last:
                    raise KernelError(f"a buffer that varies along {inner.axis.name} is read after that loop.")
                outer.last = max(outer.last, inner.last)
                self._loops.remove(inner)
                return True
        return False

    def _widen_crossing(self) -> bool:
        for earlier, later in itertools.permutations(self._loops, 2):
            if earlier.first < later.first <= earlier.last < later.last:
                if later.is_explicit:
                    earlier.last = later.last
                else:
                    later.first = earlier.first
                return True
        return False

    def _share_threads(self) -> None:
        """Statements that pass values in registers must run on the same threads."""
        groups: list[tuple[set[Storage], list[Statement]]] = []
        for statement in self._statements:
            own = {each for each in (statement.store.storage, *statement.reads) if each.space is Space.PRIVATE}
            joined = [group for group in groups if group[0] & own]
            groups = [group for group in groups if group not in joined]
            groups.append(
                (own.union(*(each for each, _ in joined)), [statement, *(each for _, some in joined for each in some)])
            )
        for _, members in groups:
            used = {axis for each in members for axis in self._used(each) if axis.type in THREADS}
            for statement in members:
                statement.threads = used

    def _used(self, statement: Statement) -> set[Axis]:
        return statement.varying | statement.reduced | self._in(statement.store.address, *statement.guards)

    def _around(self, number: int) -> list[Loop]:
        def order(loop: Loop) -> tuple[int, ...]:
            is_reduced = any(loop.axis in each.reduced for each in self._statements[loop.first : loop.last + 1])
            return (
                loop.first,
                -loop.last,
                loop.is_explicit,
                is_reduced and not loop.is_explicit,
                self._axes.index(loop.axis),
            )

        return sorted((loop for loop in self._loops if loop.first <= number <= loop.last), key=order)

    def _check(self, statement: Statement, around: Iterable[Loop], path: Sequence[Axis]) -> None:
        (storage, address, value), in_address = statement.store, self._in(statement.store.address)
        own_reads = [each.address for each in loads([value]) if each.storage is storage]
        parallel = [axis for axis in path if axis.type in (*GRID, *THREADS, AxisType.VECTOR) and axis.size > 1]
        owners = {Space.GLOBAL: (), Space.LOCAL: GRID, Space.PRIVATE: (*GRID, *THREADS)}[storage.space]
        parallel = [axis for axis in parallel if axis.type not in owners and axis not in statement.reduced]
        for axis in statement.reduced & in_address:
            raise statement.refusal(f"both reduces over {axis.name} and is indexed by it.")
        for axis in (axis for axis in in_address if axis.type in owners):
            raise statement.refusal(f"is indexed by {axis.name}, but each {axis.name} has a buffer of its own.")
        for axis in parallel:
            is_shared = axis not in in_address and axis in statement.varying and axis not in self._in(*statement.guards)
            others = (each for each in in_address if each != axis and not statement.guards)
            if is_shared or any(
                _meet(address, axis, other) for other in others if other.type not in SERIAL or axis.type in GRID
            ):
                raise statement.refusal(f"races: different values of {axis.name} write the same element.")
            for read in (read for read in own_reads if read != address and axis in in_address and not statement.guards):
                if isinstance(gap := read - address, int) and any(
                    gap == step * (stride(address, axis.symbol) or 0) for step in range(1 - axis.size, axis.size)
                ):
                    raise statement.refusal(f"races: it reads an element that another {axis.name} writes.")
        for axis in (axis for axis in statement.inherited if axis.type not in (*GRID, *SERIAL, *THREADS)):
            raise statement.refusal(f"must be indexed by the {axis.type.name} axis {axis.name}, or reduce over it.")
        for loop in around:
            if own_reads and not loop.is_explicit and loop.axis not in self._used(statement):
                raise statement.refusal(f"reads its own buffer, and would be repeated for each {loop.axis.name}.")
            for earlier in self._statements[loop.first : loop.last + 1]:
                if loop.axis in earlier.reduced and earlier.store.storage in statement.reads:
                    raise statement.refusal(f"reads {earlier.store.storage.name} before {loop.axis.name} is summed.")

    def stages(self) -> list[Stage]:
        used = set().union(*map(self._used, self._statements))
        grid = [axis for axis in self._axes if axis.type in GRID and axis in used]
        names = {axis.name for axis in grid}

        def fresh(axis: Axis, is_reduced: bool) -> Axis:
            candidates = (f"{axis.name}_{number}" if number > 1 else axis.name for number in itertools.count(1))
            names.add(name := next(each for each in candidates if each not in names))
            return replace(_in_role(axis, is_reduced), name=name)

        shared = {
            loop: fresh(
                loop.axis, any(loop.axis in each.reduced for each in self._statements[loop.first : loop.last + 1])
            )
            for loop in self._loops
        }
        stages = []
        for number, statement in enumerate(self._statements):
            around = self._around(number)
            path = {axis: axis for axis in grid} | {loop.axis: shared[loop] for loop in around}
            own = [
                axis for axis in self._axes if axis in self._used(statement) | statement.threads and axis not in path
            ]
            own.sort(key=lambda axis: (axis.depth, axis.type in SERIAL and axis in statement.reduced))
            path |= {axis: fresh(axis, axis in statement.reduced) for axis in own}
            self._check(statement, around, list(path))
            # Of the tasks or threads that would all store one value, the first does.
            spare = {Space.GLOBAL: (*GRID, *THREADS), Space.LOCAL: THREADS}.get(statement.store.storage.space, ())
            firsts = (-axis.index for axis in path if axis.type in spare and axis not in self._used(statement))
            stage = Stage((), (statement.store,), guards=(*statement.guards, *firsts), is_only_padded=False)
            stage = stage.rewritten(Rewriter({old.symbol: new.index for old, new in path.items()}))
            reduced = frozenset(path[axis].name for axis in statement.reduced)
            stages.append(replace(stage, axes=tuple(path.values()), reduced=reduced))
        return stages
