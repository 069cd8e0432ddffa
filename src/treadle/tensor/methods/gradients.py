"""Gradients of tensors, given back or added to `.grad`."""

from __future__ import annotations

from typing import Self

from treadle.ir.dimensions import (
    are_same_shape,
    has_one_element,
    hints_in,
)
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
from treadle.tensor.operands import common_device, conformed, resized


def no_grad() -> Context:
    """A context or decorator inside which results have no history: no gradient flows back through them."""
    return Context(NO_GRAD=1)


def float_value(name: str, tensor: object) -> Value:
    if not isinstance(tensor, TensorBase) or not tensor.dtype.is_inexact:
        raise DTypeError(f"{name} needs float or complex tensors, got {tensor!r:.60}.")
    return tensor._value


def seed_of(name: str, output: Value, gradient: TensorBase | None) -> Value:
    """The gradient of `output` itself, from which the backward pass starts."""
    if gradient is None:
        if output.dtype.is_complex:
            raise DTypeError(f"{name} needs a real tensor or gradient=, got {output.dtype}. Take .real or .abs().")
        if not has_one_element(output.shape):
            raise ShapeError(f"{name} needs a tensor of one element or gradient=, got shape {hints_in(output.shape)}.")
        return output.filled(1)
    given = float_value(name, gradient)
    if not are_same_shape(given.shape, output.shape):
        raise ShapeError(f"{name} needs a gradient of shape {hints_in(output.shape)}, got {gradient.shape}.")
    return conformed(name, given, output)


def _require_related(output: Value, targets: list[Value], unreached: list[Value]) -> None:
    """A target that `output` does not depend on is a mistake, unless `output` is a gradient, which may be constant."""
    ancestors = set(postorder([output], lambda value: value.sources))
    is_higher_order = any(value.arg is GRADIENT for value in ancestors)
    unrelated = [value for value in unreached if value not in ancestors]
    if unrelated and not is_higher_order:
        raise GradientError(f"gradient: this tensor was not computed from target {targets.index(unrelated[0])}.")


class Gradients(TensorBase):
    __slots__ = ()

    @property
    def grad(self) -> Self | None:
        """The sum of what `backward` has found for this tensor, or None. It can be assigned."""
        return None if (cell := self._slot.get()) is None else self._handle(cell, None)

    @grad.setter
    def grad(self, tensor: TensorBase | None) -> None:
        if tensor is None:
            self._slot.set(None)
            return
        given, own = float_value("grad", tensor), self._cell.read(self._view)
        common_device("grad", (own, given))
        if given.dtype is not own.dtype or not are_same_shape(given.shape, own.shape):
            wanted, found = (type_text(each.dtype, hints_in(each.shape)) for each in (own, given))
            raise ShapeError(f"grad must be {wanted}, got {found}.")
        if given.shape != own.shape:
            tensor = self._of(resized(given, own.shape))
        self._slot.set(visible((tensor.clone() if tensor._view else tensor)._cell))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `requires_grad`, and returns this tensor."""
        self.requires_grad = requires_grad
        return self

    def gradient(self, *targets: Self, gradient: Self | None = None) -> list[Self]:
        """The gradient of this tensor for each of `targets`. One of several elements needs its own `gradient`."""
        output, values = float_value("gradient", self), [float_value("gradient", target) for target in targets]
        found = gradients_for(output, seed_of("gradient", output, gradient), values)
        if unreached := [value for value in values if value not in found]:
            _require_related(output, values, unreached)
        if (trace := active_trace.get()) is not None:
            places = [(visible(target._cell), target._view) for target in targets]
            trace.boundaries.append(boundary_of(trace, differentiable_order([output]), places))
        return [self._of(given_out(found, value)) for value in values]

    def backward(self, gradient: Self | None = None) -> Self:
        """Adds the gradient to the `.grad` of each tensor that was given `requires_grad`. Returns this tensor."""
        output, trace = float_value("backward", self), active_trace.get()
        seed = seed_of("backward", output, gradient)
        if not output.is_tracked:
            raise GradientError("backward needs a tensor that was computed from one with requires_grad=True.")
        differentiation = Differentiation([output])
        order = differentiation.order
        slots = {value: slot for value in order if value.slot and (slot := value.slot())}
        found = differentiation.gradients([seed], slots)
        with bookkeeping:  # Several threads may add to one gradient.
            for leaf, part in found.items():
                before = slots[leaf].get(adding=part)
                total = part if before is None else before.value.cast(part.dtype) + part
                slots[leaf].set(Cell(total.detached(), trace))
        if trace is not None:
            trace.differentiated.update(value for value in order if value.op is Op.PARAMETER and not value.is_tracked)
        return self

    def contiguous_backward(self) -> Self:
        """The same values, whose gradient is stored by a kernel of its own."""
        return self._of(self._value.apply(Op.CONTIGUOUS_BACKWARD))
