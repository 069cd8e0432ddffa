"""Whole Jacobians: the function runs once, and one mode of differentiation is mapped over a basis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from treadle.ir.index import product
from treadle.lazy.value import Value
from treadle.tensor.tensor import Tensor
from treadle.tracing.linearisation import Arguments, Linearisation
from treadle.tracing.vmap import vmap

Blocks: TypeAlias = list[list[Value]]
"""For each output, its derivative for each input."""


def _over_basis(linear: Callable[[list[Value | None]], list[Value]], values: Sequence[Value], axis: int) -> Blocks:
    """For each of `values`, what `linear` gives for each of its unit vectors, which lie along `axis`."""

    def apply(place: int, vector: Tensor) -> list[Tensor]:
        found = linear([vector._value if each == place else None for each in range(len(values))])
        return [*map(Tensor._of, found)]

    blocks = []
    for place, value in enumerate(values):
        size = product(value.shape)
        square = Value.constant(0, (size, size), value.dtype, value.device)
        basis = square.positions(0).equals(square.positions(1)).cast(value.dtype).reshape((size, *value.shape))
        blocks.append([each._value for each in vmap(functools.partial(apply, place), 0, axis)(Tensor._of(basis))])
    return blocks


def _by_columns(call: Linearisation) -> Blocks:
    columns = _over_basis(lambda tangents: call.pushed_forward(tangents)[1], call.inputs.values, -1)
    return [[column[number] for column in columns] for number in range(len(call.outputs.values))]


def _by_rows(call: Linearisation) -> Blocks:
    return _over_basis(call.pulled_back, call.outputs.values, 0)


def _jacobian(
    name: str, blocks_of: Callable[[Linearisation], Blocks], fn: Callable[..., Any], argnums: int | Sequence[int],
    has_aux: bool,
) -> Callable[..., Any]:  # fmt: skip
    arguments = Arguments(name, argnums)

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = arguments.linearised(fn, args, kwargs, has_aux)
        call.outputs.require_floats(name, "result")
        for nest in (call.inputs, call.outputs):  # Between two complex numbers lie four derivatives, and not one.
            nest.require_real(name)
        rows = []
        for output, row in zip(call.outputs.values, blocks_of(call)):
            blocks = [block.reshape((*output.shape, *each.shape)) for block, each in zip(row, call.inputs.values)]
            rows.append(arguments.as_chosen(call.inputs.of_derivatives(blocks), len(args)))
        return (call.outputs.of(rows), call.aux) if has_aux else call.outputs.of(rows)

    return differentiated


def jacfwd(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the Jacobian of `fn`, a column at a time. It suits a function of few numbers.

    In place of each result stands its derivative for the arguments at `argnums`, nested as they are. Each has the
    axes of the result and then those of the argument. `has_aux` is as in `grad`.
    """
    return _jacobian("jacfwd", _by_columns, fn, argnums, has_aux)


def jacrev(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """As `jacfwd`, but a row at a time. It suits a function that gives few numbers."""
    return _jacobian("jacrev", _by_rows, fn, argnums, has_aux)


def hessian(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the second derivatives of `fn`: `jacfwd` of `jacrev`."""
    first = _jacobian("hessian", _by_rows, fn, argnums, has_aux)
    return _jacobian("hessian", _by_columns, first, argnums, has_aux)
