"""`grad`: from a function to the function that gives its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle.lazy.autograd import differentiable_order, given_out, gradients_for
from treadle.support.errors import ArgumentError
from treadle.support.settings import Context
from treadle.support.tree import flatten_tree, unflatten_tree
from treadle.tensor.arguments import to_integer
from treadle.tensor.base import TensorBase
from treadle.tensor.methods.gradients import float_value, seed_of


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
        targets = [float_value("grad", leaf).alias() for leaf in leaves]
        for value in targets:
            value.track(_no_slot)
        with Context(NO_GRAD=0):
            chosen = unflatten_tree(structure, (leaf._of(value) for leaf, value in zip(leaves, targets)))
            result = fn(*(chosen.get(place, each) for place, each in enumerate(args)), **kwargs)
        output = float_value("the function given to grad", result[0] if has_aux else result)
        found = gradients_for(output, seed_of("grad", output, None), targets)
        gradients = [given_out(found, value) for value in targets]

        # The arguments were tracked only to keep the history for this call. Those of a `grad` around it stay so.
        returned: list[Any] = []
        own = set(targets)
        flatten_tree(result, returned)
        for value in differentiable_order(
            [*gradients, *(each._value for each in returned if isinstance(each, TensorBase))]
        ):
            if value in own or (value.is_tracked and not value.slot and value.sources):
                value.track(None)
        by_place = unflatten_tree(structure, (leaf._of(each) for leaf, each in zip(leaves, gradients)))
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
