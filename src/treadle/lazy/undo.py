"""Taking back writes that cannot be computed. Otherwise every later read of their tensors would fail too."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from treadle.ir.ops import STORED, Kind, Op
from treadle.ir.shape import capacity
from treadle.ir.sharding import is_distributed
from treadle.lazy.transaction import WriteGroup, active_transaction, bookkeeping
from treadle.lazy.value import Value, pending_order
from treadle.support.errors import KernelOptError, NanError, OutOfRangeError

if TYPE_CHECKING:
    from treadle.lazy.cell import Cell

LASTING_ERRORS = (OutOfRangeError, KernelOptError, NanError, MemoryError)
"""The errors that come from the graph itself, and so would come again."""

_written: set[weakref.ref[Cell]] = set()
"""The cells that may have a pending write."""


class Version:
    """What a cell held until a write. Unless it is `held`, it lasts as long as later values need it."""

    __slots__ = ("group", "held", "value")

    def __init__(self, value: Value, group: WriteGroup | None) -> None:
        self.group = group
        self.value = weakref.ref(value)
        self.held: Value | None = value


class Undo(NamedTuple):
    """Belongs to the pending value of `cell`. The `versions` are those since it was last computed, oldest first."""

    cell: weakref.ref[Cell]
    versions: list[Version]


def note_write(cell: Cell, old: Value, new: Value) -> None:
    """Gives `new` the means to go back to `old`.

    Only the first and last versions are held, so a tensor that is assigned again and again takes no more memory.
    """
    undo, old.undo = old.undo, None
    versions = undo.versions if undo and old.buffer is None else []
    if len(versions) > 1:
        versions[-1].held = None
    while versions and versions[-1].value() is None:
        versions.pop()
    if new.buffer is None:
        transaction = active_transaction.get()()
        group = transaction.group if transaction else None
        if group:
            group.cells.append(weakref.ref(cell))
        versions.append(Version(old, group))
        new.undo = Undo(weakref.ref(cell, _written.discard), versions)
        _written.add(new.undo.cell)


def companions(values: Iterable[Value]) -> list[Value]:
    """The pending writes that share a group with a write among `values`."""
    groups = dict.fromkeys(version.group for version in _versions(values) if version.group)
    writes = dict.fromkeys(cell.value for group in groups for each in group.cells if (cell := each()))
    return [write for write in writes if any(version.group in groups for version in _versions([write]))]


def _take_back(write: Value, groups: Collection[WriteGroup | Version]) -> bool:
    """Returns the cell of `write` to what it held before its first write in one of `groups`, if there was one.

    A write that is in no group is given by its version.
    """
    while True:
        with bookkeeping:
            if (rival := write.transaction) is None:
                return _take_back_now(write, groups)
        rival.wait()  # Another thread is trying the same write.


def _take_back_now(write: Value, groups: Collection[WriteGroup | Version]) -> bool:
    undo = write.undo
    if undo is None or (cell := undo.cell()) is None or cell.value is not write:
        return False
    for place, version in enumerate(undo.versions):
        if (version.group or version) in groups and (value := version.value()) is not None:
            cell.set(value)
            cell.keep()
            value.undo = Undo(undo.cell, undo.versions[:place]) if value.buffer is None else None
            write.undo, write.replaces, write.is_kept = None, None, False
            return True
    return False


def undo_failed(
    error: Exception, order: Sequence[Value], wanted: Sequence[Value], fails: Callable[[list[Value]], bool]
) -> None:
    """Takes back the writes at fault, after computing `wanted` by way of `order` has raised `error`.

    `fails` computes some values, and says whether that raised.

    Writes that the computation did not include go too, if they share its fault. Left pending, they would take along the
    good writes that the program makes once it has caught the error.
    """
    included = set(_with_versions(order))
    writes = [cell.value for each in _written.copy() if (cell := each()) and cell.value.undo]
    related = _following(pending_order(writes), included.__contains__)
    if any(is_distributed(value.device) for value in related):
        return  # Other ranks would not take part in finding the cause.
    suspects = _with_versions([write for write in writes if write in related])
    if isinstance(error, MemoryError):
        failed = _following(suspects, _largest(included, wanted).__contains__)
        is_proven = all(value.buffer or value.undo for value in wanted)
        if not is_proven and not fails([write for write in writes if write in failed]):
            return
    else:
        failed = _following(suspects, lambda value: value in included and _may_raise(value, error) and fails([value]))
    groups: set[WriteGroup | Version] = set()
    for write in failed.intersection(writes):
        if sound := [each for each in _versions([write]) if (value := each.value()) and value not in failed]:
            groups.add(sound[-1].group or sound[-1])
    if count := sum(_take_back(write, groups) for write in writes):
        error.add_note(f"The write that failed, and any after it, were taken back in {count} of your tensors.")


def _with_versions(values: Sequence[Value]) -> list[Value]:
    """The `pending_order` of `values`, and of the earlier versions that their cells could go back to."""
    return pending_order([*values, *(value for version in _versions(values) if (value := version.value()))])


def _versions(values: Iterable[Value]) -> list[Version]:
    return [version for value in values if (undo := value.undo) for version in undo.versions]


def _largest(values: Iterable[Value], wanted: Sequence[Value]) -> set[Value]:
    """The largest of the pending values that are likely to take memory of their own."""
    likely = [*wanted, *(value for value in values if value.undo or value.op.kind in {Kind.REDUCTION, *STORED})]
    sizes = {value: capacity(value.shape) for value in likely if value.buffer is None}
    most = max(sizes.values(), default=0)
    return {value for value, size in sizes.items() if size == most}


def _may_raise(value: Value, error: Exception) -> bool:
    if isinstance(error, NanError):  # Any other value may hold a NaN that is masked later.
        return value.undo is not None
    return value.op in (Op.CHECK, Op.OUTPUT) or (value.op is Op.CONTIGUOUS and value.arg is not None)


def _following(order: Sequence[Value], is_cause: Callable[[Value], bool]) -> set[Value]:
    """The causes, and all that depends on them."""
    found: set[Value] = set()
    # Asking whether a value is a cause may compute others, which then let go of their sources.
    for value, sources in [(value, value.sources) for value in order if value.buffer is None]:
        if not found.isdisjoint(sources) or is_cause(value):
            found.update([value, *sources] if value.op is Op.OUTPUT else [value])
    return found
