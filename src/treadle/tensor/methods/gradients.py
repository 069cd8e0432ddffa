"""Gradients of tensors, given back or added to `.grad`."""

from __future__ import annotations

from typing import Self

from treadle.ir.index import capacity
from treadle.ir.node import type_text
from treadle.ir.ops import Op
from treadle.lazy.autograd import GRADIENT, Differentiation, differentiable_order, given_out, gradients_for
from treadle.lazy.boundaries import boundary_of
from treadle.lazy.cell import Cell, active_trace
from treadle.lazy.trace import visible
from treadle.lazy.transaction import bookkeeping
from treadle.lazy.value import Value
from treadle.support.errors import DTypeError, GradientError, ShapeError
from treadle.support.settings import Context
from treadle.support.traversal import postorder
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import common_device, conformed


def no_grad() -> Context:
    """A context or decorator inside which results have no history: no gradient flows back through them."""
    return Context(NO_GRAD=1)


def float_value(name: str, tensor: object) -> Value:
    if not isinstance(tensor, TensorBase) or not tensor.dtype.is_float:
        raise DTypeError(f"{name} needs float tensors, got {tensor!r:.60}.")
    return tensor._value


def seed_of(name: str, output: Value, gradient: TensorBase | None) -> Value:
    if gradient is None:
        if capacity(output.shape) != 1:
            raise ShapeError(f"{name} needs a tensor of one element or gradient=, got shape {output.shape}.")
        return output.filled(1)
    if (given := float_value(name, gradient)).shape != output.shape:
        raise ShapeError(f"{name} needs a gradient of shape {output.shape}, got {given.shape}.")
    return conformed(name, given, output)


class Gradients(TensorBase):
    __slots__ = ()

    @property
    def grad(self) -> Self | None:
        """The sum of what `backward` has found for this tensor, or None. It can be assigned."""
        return None if (cell := self._slot.get()) is None else self._handle(cell, None)

    @grad.setter
    def grad(self, value: TensorBase | None) -> None:
        if value is not None:
            node, own = float_value("grad", value), self._cell.read(self._view)
            common_device("grad", (own, node))
            if node.type != own.type:
                raise ShapeError(
                    f"grad must be {type_text(own.dtype, own.shape)}, got {type_text(node.dtype, node.shape)}."
                )
        self._slot.set(None if value is None else visible((value.clone() if value._view else value)._cell))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `requires_grad`, and returns this tensor."""
        self.requires_grad = requires_grad
        return self

    def gradient(self, *targets: Self, gradient: Self | None = None) -> list[Self]:
        """The gradient of this tensor for each of `targets`. One of several elements needs its own `gradient`."""
        output, nodes = float_value("gradient", self), [float_value("gradient", target) for target in targets]
        found = gradients_for(output, seed_of("gradient", output, gradient), nodes)
        if missing := [node for node in nodes if node not in found]:
            ancestors = set(postorder([output], lambda node: node.sources))
            is_higher_order = any(node.arg is GRADIENT for node in ancestors)
            for node in (node for node in missing if node not in ancestors and not is_higher_order):
                raise GradientError(f"gradient: this tensor was not computed from target {nodes.index(node)}.")
        if (trace := active_trace.get()) is not None:
            places = [(visible(target._cell), target._view) for target in targets]
            trace.boundaries.append(boundary_of(trace, differentiable_order([output]), places))
        return [self._of(given_out(found, node)) for node in nodes]

    def backward(self, gradient: Self | None = None) -> Self:
        """Adds the gradient to the `.grad` of each tensor that was given `requires_grad`. Returns this tensor."""
        output, trace = float_value("backward", self), active_trace.get()
        seed = seed_of("backward", output, gradient)
        if not output.is_tracked:
            raise GradientError("backward needs a tensor that was computed from one with requires_grad=True.")
        differentiation = Differentiation(output)
        order = differentiation.order
        slots = {node: slot for node in order if node.slot and (slot := node.slot())}
        found = differentiation.gradients(seed, slots)
        with bookkeeping:  # Several threads may add to one gradient.
            for leaf, part in found.items():
                before = slots[leaf].get(adding=part)
                total = part if before is None else before.value.cast(part.dtype) + part
                slots[leaf].set(Cell(total.detached(), trace))
        if trace is not None:
            trace.differentiated.update(node for node in order if node.op is Op.PARAMETER and not node.is_tracked)
        return self

    def contiguous_backward(self) -> Self:
        """The same values, whose gradient is stored by a kernel of its own."""
        return self._of(self._value.apply(Op.CONTIGUOUS_BACKWARD))
