"""Who may still read a buffer. Its memory is overwritten or lent out only if the record shows no one else.

A buffer lists the values that lie in it, and a value lists its readers: the values that have it as a source, each cell
that has held it, and whatever else keeps it for later. Code that uses a buffer for a moment takes a `Hold`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from treadle.lazy.value import Value
from treadle.support.buffers import Buffer


class Hold(list[Value]):
    """For as long as this list lasts, no run begins to overwrite a buffer that its values need."""

    __slots__ = ("__weakref__",)
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


holds: set[Callable[[], list[Value] | None]] = set()
"""Each gives the values that some code is using, or None once it has finished."""


def hold(values: Iterable[Value]) -> Hold:
    held = Hold(values)
    holds.add(weakref.ref(held, holds.discard))
    return held


def _are_alike(first: Value, second: Value) -> bool:
    return first.shape == second.shape and first.dtype is second.dtype and first.device == second.device


class Ownership:
    """Answers whether anyone but the asker may still read a buffer.

    Three kinds of reader are the asker's own: `held`; the values that its `transaction` is computing, if they will let
    go of their sources; and the `cells`, each of which is given with the one value that it still needs, if any.
    """

    def __init__(self, held: Hold, transaction: object, cells: Mapping[Any, Value | None]) -> None:
        self._held: set[Value] = set()
        for each in holds.copy():
            if (other := each()) and other is not held:
                self._held.update(other)
        self._transaction, self._cells = transaction, cells
        self._is_needed: dict[Value, bool] = {}
        self.cell_of: dict[Value, Any] = {}
        """For each value that is known to be a version or a view of one of the cells, that cell."""

    def sole_cell(self, buffer: Buffer) -> Any:
        """The one of the cells that has held a value in `buffer`, if no one else may read it. Otherwise None."""
        found = None
        for reference in buffer.readers[:]:
            if (reader := reference()) is None or (reader.__class__ is Value and reader.buffer is not buffer):
                continue
            if reader.__class__ is not Value or (later := self._later(reader)) is None:
                return None
            if later and self._may_be_read(later):
                return None
            cell = self.cell_of.get(reader)
            if found and cell and cell is not found:
                return None
            found = found or cell
        return found

    def _later(self, value: Value) -> list[Value] | None:
        """The values through which someone else might read `value`, or None if someone else reads it directly."""
        if value in self._held:
            return None
        later, is_read = [], value in self.cell_of
        for reference in value.readers[:]:
            if (reader := reference()) is None:
                continue
            if reader.__class__ is not Value:
                current = self._cells.get(reader, value)
                if current is value or (current and not _are_alike(current, value)):
                    return None
                if self.cell_of.setdefault(value, reader) is not reader:
                    return None
            elif not reader.sources:  # The reader has been computed since.
                continue
            elif reader.transaction is not self._transaction or reader.leads_to_leaf:
                later.append(reader)
            is_read = True
        # A value that lives with no reader at all is in the hands of code that is about to give it one.
        return later if is_read else None

    def _may_be_read(self, values: list[Value]) -> bool:
        """Whether someone else may read any of `values`.

        The search is depth first, and its answers are kept, so all the buffers of one run take linear time together.
        """
        known, path, waiting = self._is_needed, list[Value](), [values]
        while waiting:
            if not waiting[-1]:
                waiting.pop()
                del path[-1:]
                continue
            value = waiting[-1].pop()
            if known.get(value) is False:
                continue
            if value in known or (later := self._later(value)) is None:
                known.update(dict.fromkeys([*path, value], True))
                return True
            known[value] = False  # Until a reader is found behind it. No path leads back to it meanwhile.
            if later:
                path.append(value)
                waiting.append(later)
        return False

    @property
    def pending_versions(self) -> list[tuple[Value, Any]]:
        """The cells' pending versions and views that no one else may read, each with its cell."""
        found = []
        for value, is_needed in self._is_needed.items():
            if not is_needed and value.buffer is None and value in self.cell_of:
                found.append((value, self.cell_of[value]))
        return found
