"""If, Loop and Scan, as loops of the graph.

A graph's loop needs shapes that stay the same, and one that can stop early has no gradient and stacks nothing. Where
that does not fit, the body is traced once for each iteration, and its condition is read.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import treadle as td
from treadle import ShapeError, Tensor, TraceError
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.graph import Closure
from treadle.onnx.operators.axes import moved
from treadle.onnx.operators.sequences import join
from treadle.onnx.registry import operator
from treadle.onnx.sizes import Size
from treadle.onnx.traversal import DataNeededError, current_traversal
from treadle.onnx.values import Ints, OnnxValue, ValueNeededError, values_in

MOST_ITERATIONS = 2**62
"""The trip count of a loop that has no bound."""
TRUE = OnnxValue(known=np.array(True))


class _MisfitError(Exception):
    """The node cannot be a loop of the graph."""


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(value, OnnxValue) for value in values):
        raise _MisfitError
    return [value.tensor for value in values]


def _values(tensors: Sequence[Tensor]) -> list[OnnxValue]:
    return [OnnxValue(tensor) for tensor in tensors]


def _in_graph(build: Callable[[], Sequence[Tensor]], captured: Sequence[OnnxValue]) -> tuple[OnnxValue, ...] | None:
    """The results of `build`, or None if the node cannot be a loop of the graph.

    A body cannot read data. If it needs the elements of a `captured` value, those are read here and it is built again.
    """
    while True:
        try:
            return tuple(_values(build()))
        except ValueNeededError as need:
            wanted = [value for value in need.values if value in captured]
        except (_MisfitError, TraceError):
            return None
        if not wanted:
            return None
        wanted[0].read()


def _holds(condition: OnnxValue) -> bool:
    return bool(condition.read().objects.item())


def _result_types(branch: Closure, flag: Tensor) -> list[tuple[Any, ...]]:
    """The dtype and sizes of each result. The branch is traced in a loop that never runs, where it can read no data."""
    types: list[tuple[Any, ...]] = []

    def note(carry: Tensor) -> Tensor:
        types.extend((each.dtype, *each.shape) for each in _tensors(branch()))
        return carry

    try:
        td.while_loop(lambda carry: carry, note, flag.zeros_like(), 1)
    except td.TreadleError:
        raise _MisfitError from None  # A branch need be valid only when it is taken.
    return types


def _chosen(condition: Tensor, then_branch: Closure, else_branch: Closure) -> list[Tensor]:
    """Each branch is a loop of at most one iteration, so the indices of the one that is not taken cannot fail."""
    types = _result_types(then_branch, condition)
    if types != _result_types(else_branch, condition):
        raise _MisfitError

    def taken_if(flag: Tensor, branch: Closure, otherwise: list[Tensor]) -> Any:
        return td.while_loop(lambda _: flag, lambda _: _tensors(branch()), otherwise, 1)

    zeros = [Tensor.zeros(shape, dtype=dtype) for dtype, *shape in types]
    return list(taken_if(~condition, else_branch, taken_if(condition, then_branch, zeros)))


@operator("If", is_structural=True)
def choose(condition: OnnxValue, *, then_branch: Closure, else_branch: Closure) -> tuple[Any, ...]:
    can_stay_data = condition.is_data and not current_traversal().is_differentiated
    if can_stay_data and (results := _in_graph(lambda: _chosen(condition.tensor, then_branch, else_branch), [])):
        return results
    return tuple((then_branch if _holds(condition) else else_branch)())


def _stacked(rows: Sequence[Sequence[OnnxValue]]) -> list[OnnxValue]:
    """`rows` has each iteration's scan outputs."""
    return [join(list(column), axis=0, new_axis=1) for column in zip(*rows)]


def _counted(trips: Size, carries: Sequence[OnnxValue], body: Closure) -> list[Tensor]:
    """A loop of exactly `trips` iterations, as a scan. The body's condition must be the constant true."""

    def step(tensors: list[Tensor], number: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        again, *results = body(OnnxValue(number), TRUE, *_values(tensors))
        if not again.number and trips:
            raise _MisfitError
        return _tensors(results[: len(carries)]), _tensors(results[len(carries) :])

    last, stacks = td.scan(step, _tensors(carries), Tensor.arange(trips, dtype="int64"))
    return [*last, *stacks]


def _conditional(
    limit: OnnxValue | None, condition: OnnxValue, carries: Sequence[OnnxValue], body: Closure
) -> list[Tensor]:
    """A loop that runs while its condition holds, as a `while_loop`. It has no scan outputs."""
    trips = MOST_ITERATIONS if limit is None else limit.tensor.reshape(())

    def goes_on(state: list[Tensor]) -> Tensor:
        number, again, *_ = state
        return again & (number < trips)

    def step(state: list[Tensor]) -> list[Tensor]:
        number, _, *tensors = state
        again, *results = _tensors(body(OnnxValue(number), TRUE, *_values(tensors)))
        return [number + 1, again.reshape(()), *results]

    start = [Tensor.zeros((), dtype="int64"), condition.tensor.reshape(()), *_tensors(carries)]
    _, _, *last = td.while_loop(goes_on, step, start, MOST_ITERATIONS)
    return list(last)


def _unrolled(limit: OnnxValue | None, condition: OnnxValue, carries: Sequence[Any], body: Closure) -> tuple[Any, ...]:
    rows, state = [], list(carries)
    for number in itertools.count():
        if (limit and number >= limit.read().objects.item()) or not _holds(condition):
            break
        condition, *values = body(OnnxValue(known=np.array(number, np.int64)), TRUE, *state)
        if condition.is_data:
            if current_traversal().is_jitted:
                raise DataNeededError  # Each number of iterations would be a trace, cut after every iteration.
            Tensor.realize(*(value.tensor for value in values_in([condition, *values]) if value.is_data))
        state = values[: len(carries)]
        rows.append(values[len(carries) :])
    return *state, *_stacked(rows)


def _never_stopping(body: Closure) -> Closure:
    """`body`, with the constant true in place of the condition that it gives."""
    name, graph = f"not {body.graph.outputs[0]}", body.graph
    return body._replace(
        graph=dataclasses.replace(graph, outputs=[name, *graph.outputs[1:]], constants=graph.constants | {name: TRUE})
    )


@operator("Loop", is_structural=True)
def loop(
    limit: OnnxValue | None = None, given: OnnxValue | None = None, *carries: Any, body: Closure
) -> tuple[Any, ...]:
    """Unless a condition is `given`, the one that the body computes is ignored."""
    condition, body = (given, body) if given else (TRUE, _never_stopping(body))
    captured, outputs = body.captured, len(body.graph.outputs) - 1
    needs_count = outputs > len(carries) or current_traversal().is_differentiated
    if limit and (needs_count or not (limit.is_data or condition.is_data)):
        trips = max(limit.read().objects.item(), 0) if _holds(condition) else 0
        if trips < MOST_ITERATIONS and (results := _in_graph(lambda: _counted(trips, carries, body), captured)):
            return results
    if not needs_count and (results := _in_graph(lambda: _conditional(limit, condition, carries, body), captured)):
        return results
    results = _unrolled(limit, condition, carries, body)
    if len(results) >= outputs:
        return results
    # No iteration was made, so only a scan of no steps can give the scan outputs their shapes.
    if results := _in_graph(lambda: _counted(0, carries, body), captured):
        return results
    raise UnsupportedError("it makes no iteration, so the shapes of what it stacks are not known.")


def _scanned(carries: Sequence[OnnxValue], xs: list[Tensor], body: Closure) -> tuple[OnnxValue, ...]:
    """The last carries and then the scan outputs, for steps along the first axis of `xs`."""
    count = len(carries)

    def step(state: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _tensors(body(*_values(state), *_values(row)))
        return results[:count], results[count:]

    def as_one_scan() -> list[Tensor]:
        last, stacks = td.scan(step, _tensors(carries), xs)
        return [*last, *stacks]

    if (results := _in_graph(as_one_scan, body.captured)) is not None:
        return results
    rows, state = [], list(carries)
    for row in zip(*xs):
        values = body(*state, *_values(row))
        state = values[:count]
        rows.append(values[count:])
    return *state, *_stacked(rows)


@operator("Scan", since=9, is_structural=True)
def scan(
    *inputs: OnnxValue, body: Closure, num_scan_inputs: int, scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None, scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[OnnxValue, ...]:  # fmt: skip
    count, zeros = len(inputs) - num_scan_inputs, [0] * (len(inputs) + len(body.graph.outputs))
    fronts = [moved(value.tensor, axis, 0) for value, axis in zip(inputs[count:], scan_input_axes or zeros)]
    xs = [x.flip(0) if is_reversed else x for x, is_reversed in zip(fronts, scan_input_directions or zeros)]
    if not xs or any(x.shape[0] != xs[0].shape[0] for x in xs):
        raise ShapeError(f"its inputs need one length, got {[x.shape[0] for x in xs]}.")
    results = _scanned(inputs[:count], xs, body)
    ys = [
        y.tensor.flip(0) if is_reversed else y.tensor
        for y, is_reversed in zip(results[count:], scan_output_directions or zeros)
    ]
    return *results[:count], *(OnnxValue(moved(y, 0, axis)) for y, axis in zip(ys, scan_output_axes or zeros))
