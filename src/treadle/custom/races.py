"""Refusing a custom kernel whose meaning would depend on the order of its loops, its tasks or its threads."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from treadle.custom.nesting import Nesting
from treadle.custom.sizes import Checks
from treadle.custom.statements import IN_ORDER, OWNERS, Statement, axes_among
from treadle.ir.index import symbols
from treadle.kernel.ir.expression import Space
from treadle.kernel.ir.footprints import Access, clash
from treadle.kernel.ir.stages import SERIAL, Axis


def check_races(nesting: Nesting, checks: Checks) -> None:
    """Raises for a race that shows now, and adds to `checks` those that depend on run-time sizes."""
    races = _Races(nesting, checks)
    for number, statement in enumerate(nesting.statements):
        _check_axes(statement, nesting.axes)
        races.check(number)


def _check_axes(statement: Statement, axes: Sequence[Axis]) -> None:
    space = statement.storage.space
    for axis in axes:
        is_owner, is_indexing = axis.type in OWNERS[space], axis.symbol in statement.write.symbols
        if is_indexing and axis in statement.reduced:
            raise statement.refusal(f"both reduces over {axis.name} and is indexed by it.")
        if is_owner and axis.symbol in symbols(statement.store.address):
            raise statement.refusal(f"is indexed by {axis.name}, but each {axis.name} has a buffer of its own.")
        overwrites = axis in statement.inherited and axis.size > 1 and not is_owner and not is_indexing
        takes_turns = axis.type in SERIAL and space is not Space.GLOBAL  # Each value is read before the next is stored.
        if overwrites and not takes_turns:
            raise statement.refusal(
                f"races: different values of {axis.name} write the same element. Index it by {axis.name}, or "
                f"reduce over {axis.name}. {IN_ORDER}"
            )


def _check_apart(writer: Statement, write: Access, other: Access, axis: Axis, fixed: Sequence[Axis], race: str) -> None:
    if clash(write, other, axis, fixed):
        raise writer.refusal(f"races: {race}. {IN_ORDER}")


class _Races:
    def __init__(self, nesting: Nesting, checks: Checks) -> None:
        self._nesting, self._checks = nesting, checks

    def _accesses(self, statement: Statement) -> list[Access]:
        """The statement's write and then its reads, under the guards that they run with."""
        guards = self._nesting.guards(statement)
        return [each._replace(guards=each.guards + guards) for each in (statement.write, *statement.reads)]

    def _require_apart(
        self, writer: Statement, others: Iterable[Statement], axes: Iterable[Axis], fixed: Iterable[Axis] = ()
    ) -> None:
        """No two values of one of `axes` may touch an element that `writer` stores, at equal values of `fixed`."""
        write, fixed = self._accesses(writer)[0], tuple(dict.fromkeys(fixed))
        for other, axis in itertools.product((each for each in others if each.touches(write.storage)), axes):
            other_write, *reads = self._accesses(other)
            races = {other_write: f"different values of {axis.name} write the same element"}
            for read in reads:
                races.setdefault(read, f"one value of {axis.name} reads an element that another writes")
            for access, race in races.items():
                if access.storage is write.storage:
                    self._checks.add(_check_apart, writer, write, access, axis, fixed, race)

    def check(self, number: int) -> None:
        """Checks one statement's store along the tasks, then the loops that it shares, and then its own loops."""
        nesting, statement = self._nesting, self._nesting.statements[number]
        if statement.storage.space is Space.GLOBAL:
            self._require_apart(statement, nesting.statements, nesting.grid)
        owners = [axis for axis in nesting.axes if axis.type in OWNERS[statement.storage.space]]
        indexing = axes_among(nesting.axes, statement.write.symbols) - set(owners)
        outer = [*owners, *nesting.grid]
        for loop in nesting.around(number):
            if loop.axis in statement.reduced:
                for other in nesting.inside(loop):
                    if other is not statement and other.touches(statement.storage):
                        raise other.refusal(f"uses {statement.storage.name} before {loop.axis.name} is reduced.")
            elif not loop.is_explicit and loop.axis in indexing:
                self._require_apart(statement, nesting.inside(loop), [loop.axis], outer)
            outer.append(loop.axis)
        own = [axis for axis in nesting.own(number) if axis in indexing]
        self._require_apart(statement, [statement], own, outer)
