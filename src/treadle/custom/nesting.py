"""Which loops each statement of a custom kernel opens, and which it inherits.

A statement means its store at every value of its axes at once. It opens loops for the axes in its address. An axis that
only its value varies along is inherited: the buffer stands for one copy for each value of that axis. One loop over it
encloses the statement and all that read its result, so that a single copy serves. Where that loop, or running tasks and
threads side by side, would change the meaning, `races` refuses the kernel.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from treadle.custom.flows import Flow
from treadle.custom.statements import IN_ORDER, OWNERS, LoopScope, Statement, axes_among
from treadle.ir.index import symbols
from treadle.kernel.ir.expression import Guards, Space
from treadle.kernel.ir.stages import GRID, SERIAL, THREADS, Axis


class Nesting:
    """The loops around each statement of one kernel. A statement's number is its place in `statements`."""

    def __init__(self, axes: Sequence[Axis], statements: Sequence[Statement], flows: Sequence[Flow]) -> None:
        self.axes, self.statements, self._flows = list(axes), statements, flows
        self.loops = list(dict.fromkeys(loop for statement in statements for loop in statement.explicit))
        self._inherit_axes()
        self._add_inherited_loops()
        # Each of these mends one loop, which may break what another has mended.
        while self._join_overlapping() or self._widen_crossing() or self._restart_overwritten():
            pass
        self._share_threads()
        used = set().union(*map(self._used, statements))
        self.grid = [axis for axis in self.axes if axis.type in GRID and axis in used]
        """The axes of the kernel's tasks, which enclose every statement."""

    def inside(self, loop: LoopScope) -> Sequence[Statement]:
        return self.statements[loop.first : loop.last + 1]

    def is_reduced(self, loop: LoopScope) -> bool:
        return any(loop.axis in each.reduced for each in self.inside(loop))

    def _used(self, statement: Statement) -> set[Axis]:
        return statement.varying | statement.reduced | axes_among(self.axes, statement.write.symbols)

    def _add_varying(self, statement: Statement, axes: set[Axis]) -> bool:
        """Notes that the statement's value varies along `axes`, and says whether that is news."""
        is_new = not axes <= statement.varying
        statement.varying |= axes
        bound = axes_among(self.axes, symbols(statement.store.address)) | {loop.axis for loop in statement.explicit}
        statement.inherited = statement.varying - bound - statement.reduced
        return is_new

    def _inherit_axes(self) -> None:
        """A value varies along the axes in its own indices, and along those that the stores that it reads inherit."""
        for statement in self.statements:
            self._add_varying(statement, axes_among(self.axes, statement.store.value.symbols))
        has_changed = True
        while has_changed:
            has_changed = False
            for reader, _, writers in self._flows:
                inherited = set().union(*(self.statements[writer].inherited for writer in writers))
                has_changed |= self._add_varying(self.statements[reader], inherited)

    def _add_inherited_loops(self) -> None:
        """A loop over each serial axis that a store inherits, around the store and each of its readers."""
        serial = [axis for axis in self.axes if axis.type in SERIAL]
        for reader, _, writers in self._flows:
            for writer, axis in itertools.product(writers, serial):
                if axis in self.statements[writer].inherited:
                    self.loops.append(LoopScope(axis, min(writer, reader), max(writer, reader)))
                    self._join_overlapping()

    def _join_overlapping(self) -> bool:
        """Makes one of two loops over the same axis that overlap. Says whether it found any."""
        for outer, inner in itertools.permutations(self.loops, 2):
            if outer.axis == inner.axis and inner.first in outer:
                outer.last = max(outer.last, inner.last)
                self.loops.remove(inner)
                return True
        return False

    def _widen_crossing(self) -> bool:
        """Of two loops that overlap but do not nest, widens one that the user did not write."""
        for earlier, later in itertools.permutations(self.loops, 2):
            if earlier.first < later.first <= earlier.last < later.last:
                if later.is_explicit:
                    earlier.last = later.last
                else:
                    later.first = earlier.first
                return True
        return False

    def _restart_overwritten(self) -> bool:
        """An inherited loop that overwrites what it reads takes in the stores that set it, so no value is carried."""
        for loop, (reader, read, writers) in itertools.product(self.loops, self._flows):
            if loop.is_explicit or reader not in loop:
                continue
            stores = (each for each in self.inside(loop) if each.storage is read.storage)
            if all(loop.axis.symbol in symbols(each.store.address) for each in stores):
                continue
            if read.storage.space is Space.GLOBAL:
                reason = f"reads {read.storage.name}, whose stores would be repeated for each {loop.axis.name}."
                raise self.statements[reader].refusal(f"{reason} To sum, use reduce_into. {IN_ORDER}")
            if min(writers) < loop.first:
                loop.first = min(writers)
                return True
        return False

    def _share_threads(self) -> None:
        """Statements that pass values in registers must run on the same threads."""
        for statement in self.statements:
            statement.threads = {axis for axis in self._used(statement) if axis.type in THREADS}
        private = {each.storage for each in self.statements if each.storage.space is Space.PRIVATE}
        groups = [[each for each in self.statements if each.touches(storage)] for storage in private]
        while uneven := [group for group in groups if any(each.threads != group[0].threads for each in group)]:
            threads = set().union(*(each.threads for each in uneven[0]))
            for statement in uneven[0]:
                statement.threads = threads

    def around(self, number: int) -> list[LoopScope]:
        """The shared loops around a statement, outermost first."""

        def order(loop: LoopScope) -> tuple[int, ...]:
            is_innermost = self.is_reduced(loop) and not loop.is_explicit
            return loop.first, -loop.last, not loop.is_explicit, is_innermost, self.axes.index(loop.axis)

        return sorted((loop for loop in self.loops if number in loop), key=order)

    def own(self, number: int) -> list[Axis]:
        """The loops that the statement opens for itself, outermost first."""
        statement, shared = self.statements[number], [loop.axis for loop in self.around(number)]
        wanted = (self._used(statement) | statement.threads).difference(self.grid, shared)
        own = [axis for axis in self.axes if axis in wanted]
        return sorted(own, key=lambda axis: (axis.depth, axis.type in SERIAL and axis in statement.reduced))

    def guards(self, statement: Statement) -> Guards:
        """The statement's own guards, and those that let only the first of equal tasks or threads store the value."""
        idle = {*self.grid, *statement.threads} - self._used(statement)
        spare = (axis for axis in self.axes if axis in idle and axis.type not in OWNERS[statement.storage.space])
        return (*statement.guards, *(-axis.index for axis in spare))  # A guard holds if it is at least 0.
