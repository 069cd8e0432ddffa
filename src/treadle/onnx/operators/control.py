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
from treadle.onnx.graph import Closure, apply
from treadle.onnx.operators.axes import moved
from treadle.onnx.registry import OPERATORS, operator
from treadle.onnx.sizes import Size
from treadle.onnx.values import DataNeededError, Ints, OnnxValue, ValueNeededError, current_traversal, values_in

MOST_ITERATIONS = 2**62
"""Stands for no bound."""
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
    """The results of `build`, or None if its loop does not fit. A size that its body needs is read ahead of it."""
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


def _types(branch: Closure, flag: Tensor) -> list[tuple[Any, ...]]:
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


def _chosen(condition: Tensor, branches: Sequence[Closure]) -> list[Tensor]:
    """Each branch is a loop of at most one iteration, so the indices of the one that is not taken cannot fail."""
    first, second = (_types(branch, condition) for branch in branches)
    if first != second:
        raise _MisfitError

    def taken_if(flag: Tensor, branch: Closure, otherwise: list[Tensor]) -> Any:
        return td.while_loop(lambda _: flag, lambda _: _tensors(branch()), otherwise, 1)

    zeros = [Tensor.zeros(shape, dtype=dtype) for dtype, *shape in first]
    return list(taken_if(~condition, branches[1], taken_if(condition, branches[0], zeros)))


@operator("If", is_structural=True)
def choose(condition: OnnxValue, *, then_branch: Closure, else_branch: Closure) -> tuple[Any, ...]:
    can_stay_data = condition.is_data and not current_traversal().is_differentiated
    if can_stay_data and (results := _in_graph(lambda: _chosen(condition.tensor, (then_branch, else_branch)), [])):
        return results
    return tuple((then_branch if _holds(condition) else else_branch)())


def _stacked(rows: Sequence[Sequence[OnnxValue]]) -> list[OnnxValue]:
    columns = [[apply(OPERATORS["Unsqueeze"], [value], {"axes": [0]})[0] for value in column] for column in zip(*rows)]
    return [apply(OPERATORS["Concat"], column, {"axis": 0})[0] for column in columns]


def _counted(trips: Size, carries: Sequence[OnnxValue], body: Closure) -> list[Tensor]:
    """A loop that its body never stops."""

    def step(tensors: list[Tensor], number: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        again, *results = body(*_values([number]), TRUE, *_values(tensors))
        if not again.number and trips:
            raise _MisfitError
        return _tensors(results[: len(carries)]), _tensors(results[len(carries) :])

    last, stacks = td.scan(step, _tensors(carries), Tensor.arange(trips, dtype="int64"))
    return [*last, *stacks]


def _conditional(
    limit: OnnxValue | None, condition: OnnxValue, carries: Sequence[OnnxValue], body: Closure
) -> list[Tensor]:
    trips = MOST_ITERATIONS if limit is None else limit.tensor.reshape(())

    def step(state: list[Tensor]) -> list[Tensor]:
        again, *results = _tensors(body(*_values(state[:1]), TRUE, *_values(state[2:])))
        return [state[0] + 1, again.reshape(()), *results]

    start = [Tensor.zeros((), dtype="int64"), condition.tensor.reshape(()), *_tensors(carries)]
    return list(td.while_loop(lambda state: state[1] & (state[0] < trips), step, start, MOST_ITERATIONS)[2:])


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
    if len(results) < outputs and not (results := _in_graph(lambda: _counted(0, carries, body), captured)):
        raise UnsupportedError("it makes no iteration, so the shapes of what it stacks are not known.")
    return results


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

    def step(state: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _tensors(body(*_values(state), *_values(row)))
        return results[:count], results[count:]

    results = _in_graph(lambda: list(itertools.chain(*td.scan(step, _tensors(inputs[:count]), xs))), body.captured)
    if results is None:
        rows, state = [], list(inputs[:count])
        for row in zip(*xs):
            values = body(*state, *_values(row))
            state = values[:count]
            rows.append(values[count:])
        results = *state, *_stacked(rows)
    ys = [
        y.tensor.flip(0) if is_reversed else y.tensor
        for y, is_reversed in zip(results[count:], scan_output_directions or zeros)
    ]
    return *results[:count], *(OnnxValue(moved(y, 0, axis)) for y, axis in zip(ys, scan_output_axes or zeros))
