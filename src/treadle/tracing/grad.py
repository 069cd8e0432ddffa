"""Derivatives of functions: `grad` and `vjp` in reverse mode, and `jvp` in forward mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.dimensions import hints_in
from treadle.ir.node import type_text
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.support.tree import matched_leaves
from treadle.tensor.base import TensorBase
from treadle.tensor.methods.gradients import float_value, seed_of
from treadle.tensor.operands import common_device, has_type_of, resized, scalar_value
from treadle.tensor.tensor import Tensor
from treadle.tracing.linearisation import Arguments, Linearisation, Nest, as_tensor


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the new function returns what `fn` does and then the gradient."""
    arguments = Arguments("grad", argnums)

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = arguments.linearised(fn, args, kwargs, has_aux)
        output = float_value("the function given to grad", call.returned)
        found = call.inputs.of_derivatives(call.pulled_back([seed_of("grad", output, None)]))
        returned = (call.returned, call.aux) if has_aux else call.returned
        return returned, arguments.as_chosen(found, len(args))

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


def _direction(name: str, path: str, given: Any, value: Value) -> Value | None:
    if given is None:
        return None
    if isinstance(given, float | complex):
        given = Tensor._of(scalar_value(given, (), value.dtype, value.device))
    wanted = type_text(value.dtype, hints_in(value.shape))
    problem = f"{name} needs '{path}' to be {wanted} or None, got {given!r:.60}."
    given = as_tensor(given)
    if not isinstance(given, TensorBase) or given.dtype is not value.dtype:
        raise DTypeError(problem)
    common_device(name, (value, given._value))
    if not has_type_of(given._value, value):
        raise ShapeError(problem)
    return resized(given._value, value.shape)


def _directions(name: str, role: str, given: Any, like: Nest) -> list[Value | None]:
    """A tangent or a gradient for each float tensor of `like`, from the user's nest of them."""
    pairs = matched_leaves(like.of(like.values), given, role, lambda problem: ArgumentError(f"{name} {problem}"))
    return [_direction(name, path, own, value) for path, value, own in pairs if isinstance(value, Value)]


def jvp(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`fn(*primals)`, and its derivative in the direction `tangents`, which nest as `primals` do.

    With `has_aux`, `fn` returns `(results, anything)`, and that comes third.
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        kinds = f"{type(primals).__name__} and {type(tangents).__name__}"
        raise ArgumentError(f"jvp needs primals and tangents as tuples with an item for each argument, got {kinds}.")
    inputs = Nest(primals)
    directions = _directions("jvp", "tangents", tangents, inputs)
    call = Linearisation("jvp", lambda args: fn(*args), inputs, has_aux)
    outputs, found = call.pushed_forward(directions)
    results = call.outputs.of(map(Tensor._of, outputs)), call.outputs.of_derivatives(found)
    return (*results, call.aux) if has_aux else results


def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """`fn(*primals)`, and a function from the gradients of its results to a tuple of those of `primals`.

    With `has_aux`, `fn` returns `(results, anything)`, and that comes third.
    """
    call = Linearisation("vjp", lambda args: fn(*args), Nest(primals), has_aux)

    def pull_back(gradients: Any) -> tuple[Any, ...]:
        seeds = _directions("the function from vjp", "gradients", gradients, call.outputs)
        return tuple(call.inputs.of_derivatives(call.pulled_back(seeds)))

    return (call.returned, pull_back, call.aux) if has_aux else (call.returned, pull_back)
