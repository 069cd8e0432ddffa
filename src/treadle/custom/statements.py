"""From the statements of a custom kernel to its stages: which loops each one opens, and which it inherits.

A statement means its store at every value of its axes at once. It opens loops for the axes in its address. An axis that
only its value varies along is inherited: the buffer stands for one copy for each value of that axis. One loop over it
encloses the statement and all that read its result, so that a single copy serves. Where that loop, or running tasks and
threads side by side, would change the meaning, the kernel is refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from treadle.custom.sizes import Checks
from treadle.ir.index import Index, Symbol, symbols
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Expr, Guards, Load, Rewriter, Space, Storage, load, loads
from treadle.kernel.ir.footprints import Access, clash, covers, elements, is_one_to_one
from treadle.kernel.ir.stages import GRID, SERIAL, THREADS, Axis, Stage, Store
from treadle.support.caching import cached_property
from treadle.support.errors import KernelError

_REDUCING_ROLES = {
    AxisType.LOOP: AxisType.REDUCE,
    AxisType.UPCAST: AxisType.UNROLL,
    AxisType.LOCAL: AxisType.GROUP_REDUCE,
}
"""For each role over outputs, its counterpart over the terms of a reduction."""
_OUTPUT_ROLES = {reducing: role for role, reducing in _REDUCING_ROLES.items()}
_OWNERS = {Space.GLOBAL: (), Space.LOCAL: GRID, Space.PRIVATE: (*GRID, *THREADS)}
"""The roles along which each value has a buffer of its own."""
_IN_ORDER = "For steps in order, use `for ... in k.loop(n)`."


@dataclass(eq=False)
class LoopScope:
    """One loop over `axis`, around the statements from `first` to `last`."""

    axis: Axis
    first: int
    last: int
    is_explicit: bool = False

    def __contains__(self, number: int) -> bool:
        return self.first <= number <= self.last


@dataclass(eq=False)
class Statement:
    store: Store
    guards: Guards
    reduced: frozenset[Axis]
    explicit: tuple[LoopScope, ...]
    """The `for` loops that it was written in."""
    varying: set[Axis] = field(default_factory=set)
    """The axes that its value varies along, through the buffers that it reads too."""
    inherited: set[Axis] = field(default_factory=set)
    threads: set[Axis] = field(default_factory=set)

    @property
    def storage(self) -> Storage:
        return self.store.storage

    @property
    def write(self) -> Access:
        return Access(self.storage, self.store.address, self.guards)

    @cached_property
    def reads(self) -> list[Access]:
        return [Access(each.storage, each.address, each.guards + self.guards) for each in loads([self.store.value])]

    def touches(self, storage: Storage) -> bool:
        return any(each.storage is storage for each in (self.write, *self.reads))

    def refusal(self, reason: str) -> KernelError:
        return KernelError(f"the store to {self.storage.name} {reason}")


def unused_name(stem: str, taken: Container[str]) -> str:
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in taken)


def _guarding(storage: Storage, guards: Guards) -> Rewriter:
    """Threads that store nothing may still compute a total. They must not read the buffer that the others write."""

    def guarded(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.storage is storage:
            return load(storage, expr.address, expr.guards + guards)
        return expr

    return Rewriter(change=guarded)


def _check_set(reader: Statement, read: Access, writes: Sequence[Access]) -> None:
    stored = [*map(elements, writes)]
    if None not in stored and (unset := (elements(read) or set()).difference(*filter(None, stored))):
        raise reader.refusal(f"reads element {min(unset)} of {read.storage.name}, which nothing has written yet.")


def _check_apart(writer: Statement, write: Access, other: Access, axis: Axis, fixed: Sequence[Axis], race: str) -> None:
    if clash(write, other, axis, fixed):
        raise writer.refusal(f"races: {race}. {_IN_ORDER}")


class Nesting:
    """The loops around each statement of one kernel. `stages` checks them for races, and gives the stages."""

    def __init__(
        self, axes: Sequence[Axis], statements: Sequence[Statement], lengths: Mapping[Storage, Index], checks: Checks
    ) -> None:
        self._axes, self._statements, self._lengths, self._checks = list(axes), statements, lengths, checks
        self._loops = list(dict.fromkeys(loop for statement in statements for loop in statement.explicit))
        self._written = {storage: self._stores_to(storage) for storage in {each.storage for each in statements}}
        self._flows = [
            (number, read, self._sources(number, read))
            for number, statement in enumerate(statements)
            for read in statement.reads
            if read.storage in self._written or read.storage.space is not Space.GLOBAL
        ]
        """For each read of a buffer that the kernel writes: its statement, itself, and the stores that it may see."""
        self._inherit()
        while self._join_overlapping() or self._widen_crossing() or self._restart_overwritten():
            pass
        self._share_threads()
        used = set().union(*map(self._used, statements))
        self._grid = [axis for axis in self._axes if axis.type in GRID and axis in used]

    def _among(self, found: Iterable[Symbol]) -> set[Axis]:
        return {axis for axis in self._axes if axis.symbol in found}

    def _stores_to(self, storage: Storage) -> list[int]:
        return [number for number, statement in enumerate(self._statements) if statement.storage is storage]

    def _inside(self, loop: LoopScope) -> Sequence[Statement]:
        return self._statements[loop.first : loop.last + 1]

    def _is_reduced(self, loop: LoopScope) -> bool:
        return any(loop.axis in each.reduced for each in self._inside(loop))

    def _used(self, statement: Statement) -> set[Axis]:
        return statement.varying | statement.reduced | self._among(statement.write.symbols)

    def _elements(self, access: Access) -> set[int] | None:
        """Every address that `access` touches, if those are known and are the same at all sizes."""
        return None if self._checks.sizes_in(access) else elements(access)

    def _sources(self, number: int, read: Access) -> list[int]:
        """The stores back to those that set all that it reads, and those that earlier iterations leave for it."""
        reader, writers = self._statements[number], self._written.get(read.storage, [])
        under_way = {loop.axis.symbol for loop in reader.explicit}
        widest = read._replace(guards=tuple(guard for guard in read.guards if not self._checks.sizes_in(guard)))
        found, missing, start = [], self._elements(widest), -1
        for place in reversed([place for place in writers if place < number]):
            found.append(place)
            write = self._statements[place].write
            is_finished = not write.symbols & under_way
            is_whole = (is_finished and covers(write, self._axes, self._lengths[write.storage])) or write == read
            if is_finished and missing and not is_whole:
                missing -= self._elements(write) or set()
            if is_whole or missing == set():
                start = place
                break
        # A store that takes a whole loop to fill the buffer hides nothing that later iterations store before it.
        stores = [self._statements[place] for place in found]
        filling = [loop for each in stores for loop in each.explicit if loop.axis.symbol in each.write.symbols]
        found += [
            place
            for place in writers
            if place < start and any(place in loop and number not in loop for loop in filling)
        ]
        repeating = [loop for loop in reader.explicit if start not in loop]
        carried = [place for place in writers if place >= number and any(place in loop for loop in repeating)]
        if start < 0 and read.storage.space is not Space.GLOBAL:
            if not found:
                raise reader.refusal(f"reads {read.storage.name}, which nothing has written yet.")
            self._checks.add(_check_set, reader, read, tuple(self._statements[each].write for each in found + carried))
        return found + carried

    def _inherit(self) -> None:
        def add(statement: Statement, axes: set[Axis]) -> bool:
            is_new = not axes <= statement.varying
            statement.varying |= axes
            bound = self._among(symbols(statement.store.address)) | {loop.axis for loop in statement.explicit}
            statement.inherited = statement.varying - bound - statement.reduced
            return is_new

        for statement in self._statements:
            add(statement, self._among(statement.store.value.symbols))
        edges = [(place, number) for number, _, sources in self._flows for place in sources]
        while any(add(self._statements[number], self._statements[place].inherited) for place, number in edges):
            pass
        for place, number in edges:
            serial = self._statements[place].inherited & {axis for axis in self._axes if axis.type in SERIAL}
            for axis in sorted(serial, key=self._axes.index):
                self._loops.append(LoopScope(axis, min(place, number), max(place, number)))
                self._join_overlapping()

    def _join_overlapping(self) -> bool:
        for outer, inner in itertools.permutations(self._loops, 2):
            if outer.axis == inner.axis and inner.first in outer:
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

    def _restart_overwritten(self) -> bool:
        """An inherited loop that overwrites what it reads takes in the stores that set it, so no value is carried."""
        for loop, (number, read, sources) in itertools.product(self._loops, self._flows):
            if loop.is_explicit or number not in loop:
                continue
            writers = (each for each in self._inside(loop) if each.storage is read.storage)
            if all(loop.axis.symbol in symbols(each.store.address) for each in writers):
                continue
            if read.storage.space is Space.GLOBAL:
                reason = f"reads {read.storage.name}, whose stores would be repeated for each {loop.axis.name}."
                raise self._statements[number].refusal(f"{reason} To sum, use reduce_into. {_IN_ORDER}")
            if min(sources) < loop.first:
                loop.first = min(sources)
                return True
        return False

    def _share_threads(self) -> None:
        """Statements that pass values in registers must run on the same threads."""
        for statement in self._statements:
            statement.threads = {axis for axis in self._used(statement) if axis.type in THREADS}
        private = [storage for storage in self._written if storage.space is Space.PRIVATE]
        groups = [[each for each in self._statements if each.touches(storage)] for storage in private]
        while uneven := [group for group in groups if any(each.threads != group[0].threads for each in group)]:
            threads = set().union(*(each.threads for each in uneven[0]))
            for statement in uneven[0]:
                statement.threads = threads

    def _around(self, number: int) -> list[LoopScope]:
        def order(loop: LoopScope) -> tuple[int, ...]:
            is_innermost = self._is_reduced(loop) and not loop.is_explicit
            return loop.first, -loop.last, not loop.is_explicit, is_innermost, self._axes.index(loop.axis)

        return sorted((loop for loop in self._loops if number in loop), key=order)

    def _own(self, number: int) -> list[Axis]:
        """The loops that the statement opens for itself, outermost first."""
        statement, shared = self._statements[number], [loop.axis for loop in self._around(number)]
        wanted = (self._used(statement) | statement.threads).difference(self._grid, shared)
        own = [axis for axis in self._axes if axis in wanted]
        return sorted(own, key=lambda axis: (axis.depth, axis.type in SERIAL and axis in statement.reduced))

    def _guards(self, statement: Statement) -> Guards:
        """Of the tasks or threads that would all store one value, the first does."""
        idle = {*self._grid, *statement.threads} - self._used(statement)
        spare = (axis for axis in self._axes if axis in idle and axis.type not in _OWNERS[statement.storage.space])
        return (*statement.guards, *(-axis.index for axis in spare))

    def _accesses(self, statement: Statement) -> list[Access]:
        """The statement's write and then its reads, under the guards that they run with."""
        guards = self._guards(statement)
        return [each._replace(guards=each.guards + guards) for each in (statement.write, *statement.reads)]

    def _check_axes(self, statement: Statement) -> None:
        space, in_address = statement.storage.space, self._among(symbols(statement.store.address))
        for axis in self._axes:
            is_inherited = axis in statement.inherited and axis.size > 1 and axis.type not in _OWNERS[space]
            is_chosen = axis.symbol in statement.write.symbols
            if axis in statement.reduced and is_chosen:
                raise statement.refusal(f"both reduces over {axis.name} and is indexed by it.")
            if axis in in_address and axis.type in _OWNERS[space]:
                raise statement.refusal(f"is indexed by {axis.name}, but each {axis.name} has a buffer of its own.")
            if is_inherited and not is_chosen and (axis.type not in SERIAL or space is Space.GLOBAL):
                raise statement.refusal(
                    f"races: different values of {axis.name} write the same element. Index it by {axis.name}, or "
                    f"reduce over {axis.name}. {_IN_ORDER}"
                )

    def _check_races(
        self, writer: Statement, others: Iterable[Statement], axes: Iterable[Axis], fixed: Sequence[Axis] = ()
    ) -> None:
        """No two values of one of `axes` may touch an element that `writer` stores."""
        write = self._accesses(writer)[0]
        for other, axis in itertools.product((each for each in others if each.touches(write.storage)), axes):
            other_write, *reads = self._accesses(other)
            races = {other_write: f"different values of {axis.name} write the same element"}
            for read in reads:
                races.setdefault(read, f"one value of {axis.name} reads an element that another writes")
            for access, race in races.items():
                if access.storage is write.storage:
                    self._checks.add(_check_apart, writer, write, access, axis, tuple(fixed), race)

    def _check(self, number: int) -> None:
        statement, around = self._statements[number], self._around(number)
        self._check_axes(statement)
        owners = [axis for axis in self._axes if axis.type in _OWNERS[statement.storage.space]]
        outer, indexing = [*owners, *self._grid], self._among(statement.write.symbols) - {*owners}
        if statement.storage.space is Space.GLOBAL:
            self._check_races(statement, self._statements, self._grid)
        for loop in around:
            if loop.axis in statement.reduced:
                for other in self._inside(loop):
                    if other is not statement and other.touches(statement.storage):
                        raise other.refusal(f"uses {statement.storage.name} before {loop.axis.name} is reduced.")
            elif not loop.is_explicit and loop.axis in indexing:
                self._check_races(statement, self._inside(loop), [loop.axis], [*dict.fromkeys(outer)])
            outer.append(loop.axis)
        own = [axis for axis in self._own(number) if axis in indexing]
        self._check_races(statement, [statement], own, [*dict.fromkeys(outer)])

    def _needs_fence(self, loop: LoopScope) -> bool:
        """Whether a thread may touch what another stored with the same statement, on an earlier iteration."""

        def changes_hands(statement: Statement) -> bool:
            storage, address, _ = statement.store
            is_common = any(axis.symbol not in symbols(address) for axis in statement.threads)
            reads = (each for each in statement.reads if each.storage is storage)
            reads_others = any(is_common or each.address != address for each in reads)
            moves = loop.axis.symbol in statement.write.symbols and (statement.guards or not is_one_to_one(address))
            return bool(statement.threads and storage.space is not Space.PRIVATE and (reads_others or moves))

        return loop.is_explicit and any(map(changes_hands, self._inside(loop)))

    def stages(self) -> list[Stage]:
        names = {axis.name for axis in self._grid}

        def fresh(axis: Axis, is_reduced: bool, is_fenced: bool = False) -> Axis:
            names.add(name := unused_name(axis.name, names))
            roles = _REDUCING_ROLES if is_reduced else _OUTPUT_ROLES
            return replace(axis, type=roles.get(axis.type, axis.type), name=name, is_fenced=is_fenced)

        shared = {loop: fresh(loop.axis, self._is_reduced(loop), self._needs_fence(loop)) for loop in self._loops}
        stages = []
        for number, statement in enumerate(self._statements):
            self._check(number)
            path = {axis: axis for axis in self._grid} | {loop.axis: shared[loop] for loop in self._around(number)}
            path |= {axis: fresh(axis, axis in statement.reduced) for axis in self._own(number)}
            stage = Stage((), (statement.store,), guards=self._guards(statement), is_only_padded=False)
            if statement.reduced:
                stage = stage.rewritten(_guarding(statement.storage, stage.guards))
            stage = stage.rewritten(Rewriter({old.symbol: new.index for old, new in path.items()}))
            reduced = frozenset(path[axis].name for axis in statement.reduced)
            stages.append(replace(stage, axes=tuple(path.values()), reduced=reduced))
        return stages
