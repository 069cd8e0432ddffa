"""The data flow of a custom kernel: for each read of a buffer that the kernel writes, the stores that it may see."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from treadle.custom.sizes import Checks
from treadle.custom.statements import LoopScope, Statement
from treadle.ir.index import Index
from treadle.kernel.ir.expression import Space, Storage
from treadle.kernel.ir.footprints import Access, covers, elements
from treadle.kernel.ir.stages import Axis

_NO_STATEMENT = -1
"""A number before that of every statement, and so in no loop."""


class Flow(NamedTuple):
    """Statements are given by their numbers."""

    reader: int
    read: Access
    writers: list[int]


def _check_set(reader: Statement, read: Access, writes: Sequence[Access]) -> None:
    unset = elements(read) or set()
    for write in writes:
        stored = elements(write)
        if stored is None:  # It has too many elements to list, and may set the rest.
            return
        unset -= stored
    if unset:
        raise reader.refusal(f"reads element {min(unset)} of {read.storage.name}, which nothing has written yet.")


class DataFlow:
    """Finds the flows, and refuses a read of a local buffer or of registers that nothing has set."""

    def __init__(
        self, axes: Sequence[Axis], statements: Sequence[Statement], lengths: Mapping[Storage, Index], checks: Checks
    ) -> None:
        self._axes, self._statements, self._lengths, self._checks = axes, statements, lengths, checks

    def flows(self) -> list[Flow]:
        found = []
        for number, statement in enumerate(self._statements):
            for read in statement.reads:
                writers = [place for place, each in enumerate(self._statements) if each.storage is read.storage]
                if writers or read.storage.space is not Space.GLOBAL:
                    found.append(Flow(number, read, self._visible(number, read, writers)))
        return found

    def _elements(self, access: Access) -> set[int] | None:
        """Every address that `access` touches, if those are known and are the same at all sizes."""
        return None if self._checks.sizes_in(access) else elements(access)

    def _latest(self, number: int, read: Access, writers: list[int]) -> tuple[list[int], int]:
        """The stores before statement `number`, latest first, until they set all that `read` touches.

        The second result is the store that completes this, or `_NO_STATEMENT` if none is known to.
        """
        under_way = {loop.axis.symbol for loop in self._statements[number].explicit}
        widest = read._replace(guards=tuple(guard for guard in read.guards if not self._checks.sizes_in(guard)))
        found, missing = [], self._elements(widest)
        for place in reversed([place for place in writers if place < number]):
            found.append(place)
            write = self._statements[place].write
            is_finished = not write.symbols & under_way
            if write == read or (is_finished and covers(write, self._axes, self._lengths[write.storage])):
                return found, place
            if is_finished and missing:
                missing -= self._elements(write) or set()
            if missing == set():
                return found, place
        return found, _NO_STATEMENT

    def _visible(self, number: int, read: Access, writers: list[int]) -> list[int]:
        """Those of `writers` whose values may reach `read`, in this iteration or from an earlier one."""
        reader = self._statements[number]
        found, completing = self._latest(number, read, writers)

        # A store that takes a whole loop to fill the buffer does not hide the stores before it in that loop, since
        # their later iterations follow its earlier ones.
        filling: list[LoopScope] = []
        for store in (self._statements[place] for place in found):
            filling += [loop for loop in store.explicit if loop.axis.symbol in store.write.symbols]
        filling = [loop for loop in filling if number not in loop]
        found += [place for place in writers if place < completing and _is_inside_any(place, filling)]

        # A loop that does not set the elements anew carries its later stores to the next iteration.
        repeating = [loop for loop in reader.explicit if completing not in loop]
        carried = [place for place in writers if place >= number and _is_inside_any(place, repeating)]

        if completing == _NO_STATEMENT and read.storage.space is not Space.GLOBAL:
            if not found:
                raise reader.refusal(f"reads {read.storage.name}, which nothing has written yet.")
            self._checks.add(_check_set, reader, read, tuple(self._statements[each].write for each in found + carried))
        return found + carried


def _is_inside_any(number: int, loops: Iterable[LoopScope]) -> bool:
    return any(number in loop for loop in loops)
