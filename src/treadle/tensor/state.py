"""Where mutation lives: cells that hold a current node, views of them, and the trace that shadows them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from treadle.ir.dtype import DType
from treadle.ir.graph import Node, inverse_order
from treadle.ir.index import Index, Shape, evaluate, high, low, symbols
from treadle.ir.ops import Op
from treadle.support.errors import WriteError


class View:
    """One step from a cell's value, or from another view of it."""

    __slots__ = ("__weakref__", "arg", "op", "parent")

    def __init__(self, parent: View | None, op: Op, arg: Any) -> None:
        self.parent, self.op, self.arg = parent, op, arg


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

    __slots__ = ("__weakref__", "_derived", "node", "trace")

    def __init__(self, node: Node, trace: Trace | None) -> None:
        self.node, self.trace = node, trace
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
            node = self._derived[step] = node.apply(step.op, arg=step.arg)
        return node

    def write(self, view: View | None, value: Node) -> None:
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
            else:
                raise WriteError(
                    f"cannot write to a view made by {view.op.name.lower()}: several of its elements are one element "
                    "of the base. Write to a clone() of it."
                )
            view = view.parent
        old, new = self.node, value.apply(Op.ALIAS)
        if self.trace is None:
            new.replaces = (
                weakref.ref(old.result) if old.result else old.replaces or (_no_buffer if is_partial else None)
            )
        old.replaces = None
        self.set(new)

    def set(self, node: Node) -> None:
        self.node, self._derived = node, None


class Requirement(NamedTuple):
    """`margin` must not be negative. `error` builds the error from a function that evaluates sizes."""

    margin: Index
    error: Callable[[Callable[[Index], Index]], Exception]


class Trace:
    """Records what a function does to the tensors around it, and leaves them as they are."""

    def __init__(self) -> None:
        self.shadows: dict[Cell, Cell] = {}
        """For each outer cell that was touched, the cell that stands in for it."""
        self.parameters: dict[Cell, Node] = {}
        """What each stand-in held at first."""
        self.requirements: dict[Index, Requirement] = {}

    def parameter(self, shape: Shape, dtype: DType, device: str) -> Cell:
        cell = Cell(Node(Op.PARAMETER, (), None, shape, dtype, device), self)
        self.parameters[cell] = cell.node
        return cell

    def shadow(self, cell: Cell) -> Cell:
        if cell not in self.shadows:
            self.shadows[cell] = self.parameter(cell.node.shape, cell.node.dtype, cell.node.device)
        return self.shadows[cell]


active_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def visible(cell: Cell) -> Cell:
    """`cell`, or its stand-in while a function is traced."""
    trace = active_trace.get()
    return cell if trace is None or cell.trace is trace else trace.shadow(cell)


def require(margin: Index, error: Callable[[Callable[[Index], Index]], Exception]) -> None:
    """Demands `margin >= 0`: now if its value is known, and otherwise on each call of the function being traced."""
    if low(margin) >= 0:
        return
    trace = active_trace.get()
    if trace is not None and any(symbol.value is None for symbol in symbols(margin)):
        if high(margin) < 0:
            raise error(lambda size: size)
        trace.requirements.setdefault(margin, Requirement(margin, error))
    elif evaluate(margin) < 0:
        raise error(evaluate)
