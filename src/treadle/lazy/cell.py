"""Where mutation lives: cells that hold a current node, views of them, and the trace that shadows them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from treadle.ir.dtype import DType
from treadle.ir.index import Index, Shape, Symbol, evaluate, high, low, symbols
from treadle.ir.loop import uses_symbol
from treadle.ir.node import Node, inverse_order, pending_order
from treadle.ir.ops import Op
from treadle.lazy.undo import note_write
from treadle.runtime.distributed.sharded import placed_like
from treadle.support.errors import TraceError, WriteError

Result = TypeVar("Result")


class GradientSlot:
    """Where a tensor's `.grad` is kept."""

    __slots__ = ("__weakref__", "cell", "trace")

    def __init__(self, trace: Trace | None, cell: Cell | None = None) -> None:
        self.trace, self.cell = trace, cell

    def get(self, adding: Node | None = None) -> Cell | None:
        """`adding` is what the caller is about to add to it."""
        return self.seen_from(active_trace.get(), adding)

    def seen_from(self, trace: Trace | None, adding: Node | None = None) -> Cell | None:
        return self.cell if trace is None or trace is self.trace else trace.gradient(self, adding)

    def set(self, cell: Cell | None) -> None:
        if (trace := active_trace.get()) is None or trace is self.trace:
            self.cell = cell
        else:
            trace.gradients[self] = cell


class View:
    """One step from a cell's value, or from another view of it."""

    __slots__ = ("__weakref__", "arg", "op", "parent", "slot", "trace")

    def __init__(self, parent: View | None, op: Op, arg: Any) -> None:
        self.parent, self.op, self.arg, self.trace = parent, op, arg, active_trace.get()
        self.slot: GradientSlot | None = None


def same_steps(first: View | None, second: View | None) -> bool:
    """Whether two views of one cell are made alike, and so show the same elements."""
    while first is not second:
        if first is None or second is None or (first.op, first.arg) != (second.op, second.arg):
            return False
        first, second = first.parent, second.parent
    return True


def _no_buffer() -> None:
    return None


class Cell:
    """The current value of a tensor and of all its views."""

    __slots__ = ("__weakref__", "_derived", "node", "slot", "trace", "wanted")
    _NOTHING: frozenset[GradientSlot] = frozenset()

    def __init__(self, node: Node, trace: Trace | None) -> None:
        self.node, self.trace = node, trace
        self.slot: GradientSlot | None = None
        self.wanted = self._NOTHING
        """The slots, of the cell and of its views, that `backward` fills."""
        self._derived: weakref.WeakKeyDictionary[View, Node] | None = None

    def read(self, view: View | None) -> Node:
        if view is None:
            return self.node
        if self._derived is None:
            self._derived = weakref.WeakKeyDictionary()
        missing = []
        while view is not None and view not in self._derived:
            missing.append(view)
            view = view.parent
        node = self.node if view is None else self._derived[view]
        for step in reversed(missing):
            if step.trace is not None:
                step.trace.refuse_spent_index(step.arg)
            node = self._derived[step] = node.apply(step.op, arg=step.arg)
            if step.slot in self.wanted:
                node.tracking = weakref.ref(step.slot)
        return node

    def want_gradient(self, view: View | None, slot: GradientSlot, is_wanted: bool) -> None:
        if (slot in self.wanted) == is_wanted:
            return
        self.wanted ^= {slot}
        node = self.read(view)
        node.tracking = weakref.ref(slot) if is_wanted else node.leads_to_leaf
        self._derived = weakref.WeakKeyDictionary({view: node}) if view else None
        if is_wanted:
            self.keep()

    def keep(self) -> None:
        """Has the value computed once, by whatever first needs it."""
        if self.trace is None and self.node.result is None:
            self.node.replaces = self.node.replaces or _no_buffer

    def write(self, view: View | None, value: Node, keeps_placement: bool = True) -> None:
        """Makes `view` read as `value`, by undoing its steps one at a time."""
        is_partial = False
        while view is not None:
            around = self.read(view.parent)
            if view.op is Op.RESHAPE:
                value = value.reshape(around.shape)
            elif view.op is Op.PERMUTE:
                value = value.permute(inverse_order(view.arg))
            elif view.op is Op.SLICE:
                value, is_partial = around.apply(Op.UPDATE, value, arg=view.arg), True
            elif view.op is not Op.DETACH:
                raise WriteError(
                    f"cannot write to a view made by {view.op.name.lower()}: several of its elements are one element "
                    "of the base. Write to a clone() of it."
                )
            view = view.parent
        old, new = self.node, self.version(placed_like(value, self.node) if keeps_placement else value)
        if self.trace is None:
            new.replaces = (
                weakref.ref(old.result) if old.result else old.replaces or (_no_buffer if is_partial else None)
            )
            note_write(self, new)
        old.replaces = None
        self.set(new)

    def version(self, value: Node) -> Node:
        """A node of its own for `value`. A tensor that wants a gradient starts a new history with each write."""
        return value.apply(Op.DETACH if self.wanted else Op.ALIAS)

    def set(self, node: Node) -> None:
        self.node, self._derived = node, None
        if self.slot in self.wanted and node.dtype.is_float:
            node.tracking = weakref.ref(self.slot)


class Requirement(NamedTuple):
    """`margin` must not be negative. `error` builds the error from a function that evaluates sizes."""

    margin: Index
    error: Callable[[Callable[[Index], Index]], Exception]


class Cut(NamedTuple):
    """The parameters at which a `gradient` had to stop, and those of its targets that came from outside the trace."""

    reached: frozenset[Node]
    targets: list[tuple[Cell, View | None]]


class Trace:
    """Records what a function does to the tensors around it, and leaves them as they are."""

    spent_index: Symbol | None = None
    """The index of a loop whose body has returned."""

    def __init__(self, parent: Trace | None = None, trips: Index | None = None) -> None:
        self.parent, self.trips = parent, trips
        """The trace that this one is part of; and for the body of a loop, how often it runs."""
        self.shadows: dict[Cell, Cell] = {}
        """For each outer cell that was touched, the cell that stands in for it."""
        self.captured: list[Cell | GradientSlot] = []
        """What each parameter after the arguments stands for."""
        self.gradients: dict[GradientSlot, Cell | None] = {}
        """The outer tensors' gradients as the function sees them."""
        self.found_gradients: dict[GradientSlot, Cell | None] = {}
        """What it found in those that it read before setting them."""
        self.differentiated: set[Node] = set()
        """The parameters at which a `backward` had to stop."""
        self.cuts: list[Cut] = []
        self.parameters: dict[Cell, Node] = {}
        """What each stand-in held at first."""
        self.requirements: dict[Index, Requirement] = {}

    def call(self, function: Callable[[], Result]) -> Result:
        """Calls `function` with this trace active. An interrupt could skip the end of a `with` block, but not this."""
        outer = active_trace.get()
        try:
            active_trace.set(self)
            return function()
        finally:
            active_trace.set(outer)

    def clear(self) -> None:
        """Lets go of the traced graph, since tensors that were left behind keep this object alive."""
        self.__init__()  # type: ignore[misc]

    def refuse_spent_index(self, sizes: object) -> None:
        if self.spent_index is not None and uses_symbol(sizes, self.spent_index):
            raise TraceError(
                f"the index '{self.spent_index.name}' has escaped its loop: it has no value outside the body. "
                "Return what depends on it from the body."
            )

    def refuse_escaped(self, cell: Cell) -> None:
        """What a loop's body left behind may be used only if it was the same in every iteration."""
        for node in pending_order([cell.node]):
            self.refuse_spent_index((node.arg, node.shape))
            if node.op is Op.PARAMETER and node.result is None:
                raise TraceError(
                    "this tensor has escaped from a loop's body, and has no value outside it. "
                    "Return it from the body, or assign it to a tensor made outside."
                )

    def parameter(self, shape: Shape, dtype: DType, device: str) -> Cell:
        cell = Cell(Node(Op.PARAMETER, (), None, shape, dtype, device), self)
        self.parameters[cell] = cell.node
        return cell

    def is_written(self, stand_in: Cell) -> bool:
        return stand_in.node is not self.parameters[stand_in]

    def shadow(self, cell: Cell) -> Cell:
        if self.parent is not None and cell.trace is not self.parent:
            cell = self.parent.shadow(cell)
        if cell not in self.shadows:
            self.captured.append(cell)
            shadow = self.shadows[cell] = self.parameter(*cell.node.type)
            shadow.slot, shadow.wanted = cell.slot, cell.wanted
            shadow.set(shadow.node)
        return self.shadows[cell]

    def gradient(self, slot: GradientSlot, adding: Node | None) -> Cell | None:
        if slot not in self.gradients:
            outer = slot.seen_from(self.parent, adding)
            # A loop may add to what its last iteration left, so there an absent gradient counts as zero.
            like = outer.node if outer else adding if self.trips is not None else None
            self.captured += [slot] if like else []
            self.gradients[slot] = self.found_gradients[slot] = self.parameter(*like.type) if like else None
        return self.gradients[slot]


active_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def visible(cell: Cell) -> Cell:
    """`cell`, or its stand-in while a function is traced."""
    trace = active_trace.get()
    if cell.trace is trace:
        return cell
    if cell.trace is not None and cell.trace.spent_index is not None:
        cell.trace.refuse_escaped(cell)
        cell.trace = None
    return cell if trace is None else trace.shadow(cell)


def require(margin: Index, error: Callable[[Callable[[Index], Index]], Exception]) -> None:
    """Demands `margin >= 0`: now if its value is known, and otherwise on each call of the function being traced."""
    if low(margin) >= 0:
        return
    trace = active_trace.get()
    if trace is not None and trace.trips == 0:
        return
    if trace is not None and any(symbol.value is None for symbol in symbols(margin)):
        if high(margin) < 0 and trace.trips is None:
            raise error(lambda size: size)
        trace.requirements.setdefault(margin, Requirement(margin, error))
    elif evaluate(margin) < 0:
        raise error(evaluate)
