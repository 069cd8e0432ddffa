"""Gradients: of tensors, into `.grad`, and of functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from treadle.ir.index import capacity
from treadle.ir.node import Node, type_text
from treadle.ir.ops import Op
from treadle.lazy.cell import Cell, GradientSlot, active_trace, visible
from treadle.lazy.history import history
from treadle.passes.autodiff.reverse import differentiable_order, gradients
from treadle.runtime.distributed.sharded import placed_like
from treadle.runtime.program import lock
from treadle.support.errors import ArgumentError, DTypeError, GradientError, ShapeError
from treadle.support.settings import Context
from treadle.support.traversal import postorder
from treadle.support.tree import flatten_tree, unflatten_tree
from treadle.tensor.arguments import to_integer
from treadle.tensor.base import TensorBase
from treadle.tensor.methods.layers import Layers
from treadle.tensor.operands import common_device, conformed
from treadle.tracing.boundaries import cut_of

_GRADIENT = "gradient"
"""The `arg` of an alias that holds a gradient. It is a function of any target, even one that its formula lacks."""


def _given_out(found: dict[Node, Node], target: Node) -> Node:
    return (found[target] if target in found else target.filled(0)).apply(Op.ALIAS, arg=_GRADIENT)


def no_grad() -> Context:
    """A context or decorator inside which results have no history: no gradient flows back through them."""
    return Context(NO_GRAD=1)


def _float_node(name: str, tensor: object) -> Node:
    if not isinstance(tensor, TensorBase) or not tensor.dtype.is_float:
        raise DTypeError(f"{name} needs float tensors, got {tensor!r:.60}.")
    return tensor._node


def _seed(name: str, output: Node, gradient: TensorBase | None) -> Node:
    if gradient is None:
        if capacity(output.shape) != 1:
            raise ShapeError(f"{name} needs a tensor of one element or gradient=, got shape {output.shape}.")
        return output.filled(1)
    if (given := _float_node(name, gradient)).shape != output.shape:
        raise ShapeError(f"{name} needs a gradient of shape {output.shape}, got {given.shape}.")
    return conformed(name, given, output)


def _placed(found: dict[Node, Node]) -> dict[Node, Node]:
    """On a group, each member gets the gradient of just the part that it holds."""
    return {target: placed_like(gradient, target) for target, gradient in found.items()}


def _gradients_for(output: Node, seed: Node, targets: Sequence[Node]) -> dict[Node, Node]:
    with lock:
        order = differentiable_order([output])
        lost = history.ancestors(node for node in order if not node.sources)
        # What a lost ancestor was itself made from is lost too.
        if lost and not set(targets).isdisjoint(differentiable_order(lost)):
            raise GradientError(
                "the history between this tensor and a target was dropped when a value between them was computed. "
                "Take the gradient before computing, or give the target requires_grad=True."
            )
        return _placed(gradients(order, {output: seed}, targets))


class Gradients(Layers):
    __slots__ = ()

    @property
    def grad(self) -> Self | None:
        """The sum of what `backward` has found for this tensor, or None. It can be assigned."""
        return None if (cell := self._slot.get()) is None else self._handle(cell, None)

    @grad.setter
    def grad(self, value: TensorBase | None) -> None:
        if value is not None:
            node, own = _float_node("grad", value), self._cell.read(self._view)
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
        output, nodes = _float_node("gradient", self), [_float_node("gradient", target) for target in targets]
        found = _gradients_for(output, _seed("gradient", output, gradient), nodes)
        if missing := [node for node in nodes if node not in found]:
            ancestors = set(postorder([output], lambda node: node.sources))
            is_higher_order = any(node.arg is _GRADIENT for node in ancestors)
            for node in (node for node in missing if node not in ancestors and not is_higher_order):
                raise GradientError(f"gradient: this tensor was not computed from target {nodes.index(node)}.")
        if (trace := active_trace.get()) is not None:
            places = [(visible(target._cell), target._view) for target in targets]
            trace.cuts.append(cut_of(trace, differentiable_order([output]), places))
        return [self._of(_given_out(found, node)) for node in nodes]

    def backward(self, gradient: Self | None = None) -> Self:
        """Adds the gradient to the `.grad` of each tensor that was given `requires_grad`. Returns this tensor."""
        output, trace = _float_node("backward", self), active_trace.get()
        seed = _seed("backward", output, gradient)
        if not output.tracking:
            raise GradientError("backward needs a tensor that was computed from one with requires_grad=True.")
        with lock:
            order = differentiable_order([output])
            slots = {node: slot for node in order if callable(node.tracking) and (slot := node.tracking())}
            for node, found in _placed(gradients(order, {output: seed}, slots)).items():
                slot = slots[node]
                assert isinstance(slot, GradientSlot)
                before = slot.get(adding=found)
                total = found if before is None else before.node.cast(found.dtype) + found
                slot.set(Cell(total.apply(Op.DETACH), trace))
        if trace is not None:
            trace.differentiated.update(node for node in order if node.op is Op.PARAMETER and not node.tracking)
        return self

    def contiguous_backward(self) -> Self:
        """The same values, whose gradient is stored by a kernel of its own."""
        return self._of(self._node.apply(Op.CONTIGUOUS_BACKWARD))


def _no_slot() -> None:
    return None


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the new function returns what `fn` does and then the gradient."""
    numbers = [
        to_integer("grad's argnums", number) for number in (argnums if isinstance(argnums, Iterable) else [argnums])
    ]

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise ArgumentError(f"grad got argnums={argnums}, but only {len(args)} positional arguments.")
        leaves: list[Any] = []
        places = list(dict.fromkeys(number % len(args) for number in numbers))
        structure = flatten_tree({place: args[place] for place in places}, leaves)
        nodes = [_float_node("grad", leaf).apply(Op.ALIAS) for leaf in leaves]
        for node in nodes:
            node.tracking = _no_slot
        with Context(NO_GRAD=0):
            chosen = unflatten_tree(structure, (leaf._of(node) for leaf, node in zip(leaves, nodes)))
            result = fn(*(chosen.get(place, each) for place, each in enumerate(args)), **kwargs)
        output = _float_node("the function given to grad", result[0] if has_aux else result)
        found = _gradients_for(output, _seed("grad", output, None), nodes)
        values = [_given_out(found, node) for node in nodes]

        # The arguments were tracked only to keep the history for this call. Those of a `grad` around it stay so.
        returned: list[Any] = []
        own = set(nodes)
        flatten_tree(result, returned)
        for node in differentiable_order([*values, *(each._node for each in returned if isinstance(each, TensorBase))]):
            if node in own or (node.tracking is True and node.sources):
                node.tracking = node.leads_to_leaf
        by_place = unflatten_tree(structure, (leaf._of(value) for leaf, value in zip(leaves, values)))
        answers = tuple(by_place[number % len(args)] for number in numbers)
        return result, answers if isinstance(argnums, Iterable) else answers[0]

    return differentiated


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar `fn` for the arguments at `argnums`, nested as they are.

    With `has_aux`, `fn` returns `(scalar, anything)`, and the new function `(gradient, anything)`.
    """
    both = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        result, found = both(*args, **kwargs)
        return (found, result[1]) if has_aux else found

    return differentiated
