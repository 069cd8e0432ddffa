"""A cell holds the current value of a tensor and of all its views. A write points it at a new value."""

from __future__ import annotations

import functools
import weakref
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from treadle.ir.dtype import DType
from treadle.ir.node import inverse_order
from treadle.ir.ops import CONVERTING_COMPLEX, Op
from treadle.lazy.transaction import active_transaction, bookkeeping
from treadle.lazy.undo import Undo, note_write
from treadle.lazy.value import Value, placed_like
from treadle.support.buffers import Buffer, note_reader
from treadle.support.errors import WriteError
from treadle.support.origins import users_line

if TYPE_CHECKING:
    from treadle.lazy.trace import Trace

active_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


class GradientSlot:
    """Where a tensor's `.grad` is kept."""

    __slots__ = ("__weakref__", "cell", "trace")

    def __init__(self, trace: Trace | None, cell: Cell | None = None) -> None:
        self.trace, self.cell = trace, cell

    def get(self, adding: Value | None = None) -> Cell | None:
        """The gradient, as the active trace sees it. `adding` is what the caller is about to add to it."""
        return self.seen_from(active_trace.get(), adding)

    def seen_from(self, trace: Trace | None, adding: Value | None = None) -> Cell | None:
        return self.cell if trace is None or trace is self.trace else trace.gradient(self, adding)

    def set(self, cell: Cell | None) -> None:
        if (trace := active_trace.get()) is not None and trace is not self.trace:
            trace.gradients[self] = cell
            return
        if transaction := active_transaction.get()():
            transaction.note(None, functools.partial(self.restore, self.cell, cell))
        self.cell = cell

    def restore(self, old: Cell | None, new: Cell | None) -> None:
        if self.cell is new:
            self.cell = old


class ViewStep:
    """One step from a cell's value, or from another view of it."""

    __slots__ = ("__weakref__", "arg", "dtype", "line", "op", "parent", "slot", "trace")

    def __init__(self, parent: ViewStep | None, op: Op, arg: Any) -> None:
        self.parent, self.op, self.arg, self.trace = parent, op, arg, active_trace.get()
        self.line = None if self.trace is None else users_line()
        self.slot: GradientSlot | None = None
        self.dtype: DType | None = parent.dtype if parent else None
        """The view's dtype, if that may not be the cell's."""
        if op in CONVERTING_COMPLEX:
            self.dtype = arg


def same_steps(first: ViewStep | None, second: ViewStep | None) -> bool:
    """Whether two views of one cell are made alike, and so show the same elements."""
    while first is not second:
        if first is None or second is None or (first.op, first.arg) != (second.op, second.arg):
            return False
        first, second = first.parent, second.parent
    return True


_NO_SLOTS: frozenset[GradientSlot] = frozenset()


class Cell:
    __slots__ = ("__weakref__", "partings", "slot", "trace", "value", "views", "wanted")

    def __init__(self, value: Value, trace: Trace | None) -> None:
        note_reader(value.readers, self)
        self.value, self.trace = value, trace
        if trace is not None and value.line is None:
            value.line = users_line()
        self.slot: GradientSlot | None = None
        self.wanted = _NO_SLOTS
        """The slots, of the cell and of its views, that `backward` fills."""
        self.views: weakref.WeakKeyDictionary[ViewStep, Value] | None = None
        """The value of each view that has been read since the last write."""
        self.partings = 0
        """How many views have left it for cells of their own. A trace from before may have read one of them here."""

    def read(self, view: ViewStep | None) -> Value:
        if view is None:
            return self.value
        with bookkeeping:
            if self.views is None:
                self.views = weakref.WeakKeyDictionary()
            missing = []
            while view is not None and view not in self.views:
                missing.append(view)
                view = view.parent
            value = self.value if view is None else self.views[view]
            for step in reversed(missing):
                if step.trace is not None:
                    step.trace.refuse_spent_index(step.arg)
                value = value.detached() if step.op is Op.DETACH else value.apply(step.op, arg=step.arg)
                self.views[step] = value
                value.line = step.line
                if step.slot in self.wanted:
                    value.track(weakref.ref(step.slot))
            return value

    def want_gradient(self, view: ViewStep | None, slot: GradientSlot, is_wanted: bool) -> None:
        """Makes `view` a leaf whose gradient `backward` puts in `slot`, or stops it being one."""
        with bookkeeping:
            if (slot in self.wanted) == is_wanted:
                return
            self.wanted ^= {slot}
            value = self.read(view)
            value.track(weakref.ref(slot) if is_wanted else None)
            self.views = weakref.WeakKeyDictionary({view: value}) if view else None
            if is_wanted:
                self.keep()

    def keep(self) -> None:
        """Has the value computed once, by whatever first needs it."""
        if self.trace is None:
            self.value.is_kept = True

    def write(self, view: ViewStep | None, value: Value, keeps_placement: bool = True) -> None:
        """Makes `view` read as `value`."""
        with bookkeeping:
            whole, is_partial = self._around(view, value)
            old = self.value
            new = self.version(placed_like(whole, old) if keeps_placement else whole)
            self.set(new)
            if self.trace is None:
                new.replaces = old.replaces if old.buffer is None else weakref.ref(old.buffer)
                new.is_kept = old.buffer is not None or old.is_kept or is_partial
                note_write(self, old, new)
            else:
                new.line = users_line()
            old.replaces, old.is_kept = None, False

    def _around(self, view: ViewStep | None, value: Value) -> tuple[Value, bool]:
        """The whole value in which `view` reads as `value`, and whether some of the old one is left in it."""
        is_partial = False
        while view is not None:
            around = self.read(view.parent)
            if view.op is Op.RESHAPE:
                value = value.reshape(around.shape)
            elif view.op is Op.PERMUTE:
                value = value.permute(inverse_order(view.arg))
            elif view.op is Op.SLICE:
                value, is_partial = around.apply(Op.UPDATE, value, arg=view.arg), True
            elif view.op is Op.REINTERPRET:
                value = value.apply(Op.REINTERPRET, arg=around.dtype)
            elif view.op in (Op.REAL, Op.IMAG):
                real, imag = around.parts()
                value = value.with_imag(imag) if view.op is Op.REAL else real.with_imag(value)
                is_partial = True
            elif view.op is not Op.DETACH:
                raise WriteError(
                    f"cannot write to a view made by {view.op.name.lower()}: several of its elements are one element "
                    "of the base. Write to a clone() of it."
                )
            view = view.parent
        return value, is_partial

    def version(self, value: Value) -> Value:
        """An equal value of the cell's own. A tensor that wants a gradient starts a new history with each write."""
        return value.detached() if self.wanted else value.alias()

    def set(self, value: Value) -> None:
        """Points the cell at `value`. The caller holds `bookkeeping`, unless no other thread can have this cell."""
        if transaction := active_transaction.get()():
            old = self.value
            undo = old.undo and Undo(old.undo.cell, old.undo.versions.copy())
            transaction.note(old, functools.partial(self._restore, old, value, old.is_kept, old.replaces, undo))
        note_reader(value.readers, self)
        if self.slot in self.wanted and value.dtype.is_inexact:
            value.track(weakref.ref(self.slot))
        self.views, self.value = None, value

    def _restore(
        self, old: Value, new: Value, is_kept: bool, replaces: weakref.ref[Buffer] | None, undo: Undo | None
    ) -> None:
        """Takes back `set`, unless another thread has written since."""
        if self.value is new:
            if old.buffer is None:
                old.is_kept, old.replaces, old.undo = is_kept, replaces, undo
            self.views, self.value = None, old
