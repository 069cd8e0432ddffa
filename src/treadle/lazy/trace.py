"""A trace records what a function does to the tensors around it, by giving it a stand-in for each of their cells."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from treadle.ir.dimensions import at_least, hint_of, is_dynamic
from treadle.ir.dtype import DType
from treadle.ir.graph import uses_symbol
from treadle.ir.index import Index, Shape, Symbol, evaluate, high, low, symbols
from treadle.ir.ops import Op
from treadle.lazy.cell import Cell, GradientSlot, ViewStep, active_trace
from treadle.lazy.value import Value, pending_order, trace_error
from treadle.support.blame import written_on
from treadle.support.errors import TraceError
from treadle.support.origins import users_line

Result = TypeVar("Result")


class Requirement(NamedTuple):
    """`margin` must not be negative. `error` builds the error from a function that evaluates sizes."""

    margin: Index
    error: Callable[[Callable[[Index], Index]], Exception]

    def check(self, values: Mapping[Symbol, int]) -> None:
        if evaluate(self.margin, values) < 0:
            raise self.error(lambda size: evaluate(size, values))


class Boundary(NamedTuple):
    """The parameters at which a `gradient` had to stop, and those of its targets that came from outside the trace."""

    reached: frozenset[Value]
    targets: list[tuple[Cell, ViewStep | None]]


class Trace:
    """The stand-ins of one call of a function. The tensors that they stand for are left as they are."""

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
        self.differentiated: set[Value] = set()
        """The parameters at which a `backward` had to stop."""
        self.boundaries: list[Boundary] = []
        self.parameters: dict[Cell, Value] = {}
        """What each stand-in held at first."""
        self.requirements: dict[Index, Requirement] = {}
        self.measure: Callable[[Value], Index] | None = None
        """Gives a size for the one integer in a value, if this trace can find that on each call."""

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

    def refuse_spent_index(self, sizes: object, user: Value | None = None) -> None:
        if self.spent_index is not None and uses_symbol(sizes, self.spent_index):
            message = (
                f"the index '{self.spent_index.name}' has escaped its loop: it has no value outside the body. "
                "Return what depends on it from the body."
            )
            raise trace_error(message, user) if user else TraceError(message)

    def refuse_escaped(self, cell: Cell) -> None:
        """What a loop's body left behind may be used only if it was the same in every iteration."""
        for value in pending_order([cell.value]):
            self.refuse_spent_index((value.arg, value.shape), cell.value)
            if value.op is Op.PARAMETER and value.buffer is None:
                raise trace_error(
                    "this tensor has escaped from a loop's body, and has no value outside it. "
                    "Return it from the body, or assign it to a tensor made outside.",
                    cell.value,
                )

    def parameter(self, shape: Shape, dtype: DType, device: str) -> Cell:
        cell = Cell(Value.parameter(shape, dtype, device), self)
        self.parameters[cell] = cell.value
        return cell

    def is_written(self, stand_in: Cell) -> bool:
        return stand_in.value is not self.parameters[stand_in]

    def shadow(self, cell: Cell) -> Cell:
        """The stand-in for an outer `cell`. Each trace in between gets one too."""
        if self.parent is not None and cell.trace is not self.parent:
            cell = self.parent.shadow(cell)
        if cell not in self.shadows:
            self.captured.append(cell)
            self.shadows[cell] = self._stand_in(cell)
        return self.shadows[cell]

    def _stand_in(self, cell: Cell) -> Cell:
        shadow = self.parameter(*cell.value.type)
        shadow.slot, shadow.wanted = cell.slot, cell.wanted
        shadow.set(shadow.value)
        return shadow

    def gradient(self, slot: GradientSlot, adding: Value | None) -> Cell | None:
        """The stand-in for the gradient in an outer `slot`, if it has one."""
        if slot not in self.gradients:
            outer = slot.seen_from(self.parent, adding)
            like = outer.value if outer else None
            # A loop may add to what its last iteration left, so there an absent gradient counts as zero.
            if like is None and self.trips is not None:
                like = adding
            stand_in = None
            if like is not None:
                self.captured.append(slot)
                stand_in = self.parameter(*like.type)
            self.gradients[slot] = self.found_gradients[slot] = stand_in
        return self.gradients[slot]


class Overlay(Trace):
    """A trace that sees the actual values of the tensors around it, and keeps its writes to itself."""

    def __init__(self, parent: Trace | None = None) -> None:
        super().__init__(parent)
        self.measure = parent.measure if parent else None

    def _stand_in(self, cell: Cell) -> Cell:
        shadow = Cell(cell.value.alias(), self)
        shadow.slot, shadow.wanted = cell.slot, cell.wanted
        self.parameters[shadow] = shadow.value
        return shadow


def shadow_of(cell: Cell, trace: Trace | None) -> Cell | None:
    """What stands in for the global `cell`, if it has been touched."""
    if trace is None:
        return cell
    outer = shadow_of(cell, trace.parent)
    return None if outer is None else trace.shadows.get(outer)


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
    if is_dynamic(margin):
        if not at_least(margin, 0):
            raise error(hint_of)
    elif trace is not None and any(symbol.value is None for symbol in symbols(margin)):
        if high(margin) < 0 and trace.trips is None:
            raise error(lambda size: size)
        line = users_line()
        trace.requirements.setdefault(margin, Requirement(margin, lambda at: written_on(error(at), line)))
    elif evaluate(margin) < 0:
        raise error(evaluate)
