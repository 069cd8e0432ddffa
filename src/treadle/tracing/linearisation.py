"""One call of a function, recorded so that it can be differentiated in either direction, any number of times."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from treadle.ir.dtype import require_real
from treadle.ir.ops import Kind
from treadle.lazy.autograd import GRADIENT, Differentiation, differentiable_order, given_out
from treadle.lazy.cell import Cell, active_trace
from treadle.lazy.trace import visible
from treadle.lazy.value import Value, live_results
from treadle.support.errors import ArgumentError, DTypeError
from treadle.support.settings import Context
from treadle.support.tree import flatten_tree, leaf_paths, unflatten_tree
from treadle.tensor.arguments import to_integer
from treadle.tensor.base import TensorBase
from treadle.tensor.tensor import Tensor


def _no_slot() -> None:
    """Stands for a weak reference to a `.grad`, for a value that is tracked but has none."""
    return None


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, float | complex | np.ndarray | np.inexact)


def as_tensor(leaf: Any) -> Any:
    return Tensor(leaf) if _is_data(leaf) else leaf


def _require_no_data(name: str, results: Any) -> None:
    """A value that was read from a tensor has left the graph, so its derivative would pass for zero."""
    leaves: list[Any] = []
    structure = flatten_tree(results, leaves)
    for path, leaf in zip(leaf_paths(structure, "result"), leaves):
        if _is_data(leaf):
            raise DTypeError(
                f"{name} needs a function that returns tensors, got {type(leaf).__name__} for '{path}'. "
                "No derivative passes through item(), numpy() or the module math."
            )


def is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, TensorBase) and leaf.dtype.is_inexact


class Nest:
    """Leaves in tuples, lists and dicts. Only the float and complex tensors among them have derivatives."""

    def __init__(self, tree: Any) -> None:
        leaves: list[Any] = []
        self.structure = flatten_tree(tree, leaves)
        self.leaves = [*map(as_tensor, leaves)]
        self.values: list[Value] = [leaf._value.alias() for leaf in self.leaves if is_inexact(leaf)]

    def require_floats(self, name: str, role: str) -> None:
        for path, leaf in zip(leaf_paths(self.structure, role), self.leaves):
            if leaf is not None and not is_inexact(leaf):
                raise DTypeError(f"{name} needs float tensors, got {leaf!r:.60} for '{path}'.")

    def require_real(self, name: str) -> None:
        for value in self.values:
            require_real(value.dtype, name)

    def of(self, items: Iterable[Any], other: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
        """The same nest with `items` for the float tensors. `other` replaces each of the other leaves."""
        given = iter(items)
        return unflatten_tree(
            self.structure, (next(given) if is_inexact(leaf) else other(leaf) for leaf in self.leaves)
        )

    def of_derivatives(self, values: Iterable[Value]) -> Any:
        """An integer tensor gets zeros, and what is no tensor gets None."""
        tensors = map(Tensor._of, values)
        return self.of(tensors, lambda leaf: leaf._of(leaf._value.filled(0)) if isinstance(leaf, TensorBase) else None)


class Arguments:
    """The positional arguments that `argnums` chooses: one, or a tuple of them."""

    def __init__(self, name: str, argnums: int | Sequence[int]) -> None:
        self._name, self._argnums, self._is_tuple = name, argnums, isinstance(argnums, Iterable)
        given = argnums if isinstance(argnums, Iterable) else [argnums]
        self._numbers = [to_integer(f"{name}'s argnums", number) for number in given]

    def linearised(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], has_aux: bool
    ) -> Linearisation:
        """One call of `fn`. Its inputs are a dict of the chosen arguments, by their places."""
        if not all(-len(args) <= number < len(args) for number in self._numbers):
            raise ArgumentError(f"{self._name} got argnums={self._argnums}, but only {len(args)} positional arguments.")
        inputs = Nest({number % len(args): args[number] for number in self._numbers})
        inputs.require_floats(self._name, "args")

        def call(chosen: dict[int, Any]) -> Any:
            return fn(*(chosen.get(place, each) for place, each in enumerate(args)), **kwargs)

        return Linearisation(self._name, call, inputs, has_aux)

    def as_chosen(self, by_place: dict[int, Any], count: int) -> Any:
        """Something for each chosen argument, among `count`, in the form of `argnums`."""
        found = tuple(by_place[number % count] for number in self._numbers)
        return found if self._is_tuple else found[0]


class Linearisation:
    """Calls `function` on `inputs`, and freezes the history of what it returns."""

    def __init__(self, name: str, function: Callable[[Any], Any], inputs: Nest, has_aux: bool) -> None:
        self.inputs, self._trace = inputs, active_trace.get()
        for value in inputs.values:
            value.track(_no_slot)
        with Context(NO_GRAD=0):
            returned = function(inputs.of(map(Tensor._of, inputs.values)))
        if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise ArgumentError(f"{name} with has_aux needs a function that returns a pair, got {returned!r:.60}.")
        self.returned: Any = returned[0] if has_aux else returned
        self.aux: Any = returned[1] if has_aux else None
        _require_no_data(name, self.returned)
        self.outputs = Nest(self.returned)
        self._differentiation = Differentiation(self.outputs.values)
        self._differentiation.require_whole(inputs.values)
        self._stop_tracking()

    def _stop_tracking(self) -> None:
        """The inputs were tracked only to keep the history until it was frozen. Those of an outer `grad` stay so."""
        own = set(self.inputs.values)
        for value in [*own, *self._differentiation.order, *differentiable_order(Nest(self.aux).values)]:
            if value in own or (value.is_tracked and not value.slot and value.sources):
                value.track(None)
            if value.op.kind is Kind.CALL and not value.is_tracked:
                for result in live_results(value):
                    result.track(result.slot)

    def _current(self) -> Differentiation:
        """A trace that has begun since the call must capture the recorded values, as it does any tensor's."""
        if active_trace.get() is self._trace:
            return self._differentiation.forked()
        return self._differentiation.forked(functools.cache(lambda value: visible(Cell(value, self._trace)).value))

    def pulled_back(self, gradients: Sequence[Value | None]) -> list[Value]:
        """From the gradients of the outputs to those of the inputs."""
        found = self._current().gradients(gradients, self.inputs.values)
        return [given_out(found, value) for value in self.inputs.values]

    def pushed_forward(self, tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value]]:
        """From the tangents of the inputs to the outputs and theirs."""
        seeds = {value: tangent for value, tangent in zip(self.inputs.values, tangents) if tangent}
        with Context(NO_GRAD=0):
            outputs, found = self._current().tangents(seeds)
        return outputs, [(tangent or output.filled(0)).alias(GRADIENT) for tangent, output in zip(found, outputs)]
