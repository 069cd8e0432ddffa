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
from treadle.onnx.values import ITERATION, Ints, OnnxValue, ValueNeededError, current_traversal, derived, values_in

MOST_ITERATIONS = 2**62
"""Stands for no bound."""
TRUE = OnnxValue(known=np.array(True))


class _MisfitError(Exception):
    """The node cannot be a loop of the graph."""


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(value, OnnxValue) for value in values):
        raise _MisfitError
    return [value.tensor for value in values]


def _varying(tensors: Sequence[Tensor]) -> list[OnnxValue]:
    return [OnnxValue(tensor, origins=frozenset([ITERATION])) for tensor in tensors]


def _in_graph(build: Callable[[], Sequence[Tensor]], sources: Sequence[Any]) -> tuple[OnnxValue, ...] | None:
    """The results of `build`, or None if its loop does not fit."""
    try:
        return tuple(derived(tensor, values_in(sources)) for tensor in build())
    except ValueNeededError as need:
        if ITERATION not in need.origins:
            raise
    except (_MisfitError, TraceError):
        pass
    return None


def _holds(condition: OnnxValue) -> bool:
    return bool(condition.array(is_condition=True).item())


def _chosen(condition: Tensor, branches: Sequence[Closure]) -> list[Tensor]:
    """Each branch is a loop of at most one iteration, so the indices of the one that is not taken cannot fail."""
    try:
        first, second = (_tensors(branch()) for branch in branches)
    except (td.TreadleError, ValueNeededError):
        raise _MisfitError from None  # A branch need be valid only when it is taken.
    if [(each.shape, each.dtype) for each in first] != [(each.shape, each.dtype) for each in second]:
        raise _MisfitError

    def taken_if(flag: Tensor, branch: Closure, otherwise: list[Tensor]) -> Any:
        return td.while_loop(lambda _: flag, lambda _: _tensors(branch()), otherwise, 1)

    zeros = [each.zeros_like() for each in first]
    return list(taken_if(~condition, branches[1], taken_if(condition, branches[0], zeros)))


@operator("If", is_structural=True)
def choose(condition: OnnxValue, *, then_branch: Closure, else_branch: Closure) -> tuple[Any, ...]:
    traversal = current_traversal()
    if condition.known is None and not (traversal.can_read or traversal.is_differentiated):
        sources = [condition, *then_branch.captured, *else_branch.captured]
        if results := _in_graph(lambda: _chosen(condition.tensor, (then_branch, else_branch)), sources):
            return results
    return tuple((then_branch if _holds(condition) else else_branch)())


def _stacked(rows: Sequence[Sequence[OnnxValue]]) -> list[OnnxValue]:
    columns = [[apply(OPERATORS["Unsqueeze"], [value], {"axes": [0]})[0] for value in column] for column in zip(*rows)]
    return [apply(OPERATORS["Concat"], column, {"axis": 0})[0] for column in columns]


def _counted(trips: int, carries: Sequence[OnnxValue], body: Closure) -> list[Tensor]:
    """A loop that its body never stops."""

    def step(tensors: list[Tensor], number: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        again, *results = body(*_varying([number]), TRUE, *_varying(tensors))
        if trips and not again.number:
            raise _MisfitError
        return _tensors(results[: len(carries)]), _tensors(results[len(carries) :])

    last, stacks = td.scan(step, _tensors(carries), Tensor.arange(trips, dtype="int64"))
    return [*last, *stacks]


def _conditional(
    limit: OnnxValue | None, condition: OnnxValue, carries: Sequence[OnnxValue], body: Closure
) -> list[Tensor]:
    trips = MOST_ITERATIONS if limit is None else limit.tensor.reshape(())

    def step(state: list[Tensor]) -> list[Tensor]:
        again, *results = _tensors(body(*_varying(state[:1]), TRUE, *_varying(state[2:])))
        return [state[0] + 1, again.reshape(()), *results]

    start = [Tensor.zeros((), dtype="int64"), condition.tensor.reshape(()), *_tensors(carries)]
    return list(td.while_loop(lambda state: state[1] & (state[0] < trips), step, start, MOST_ITERATIONS)[2:])


def _unrolled(limit: OnnxValue | None, condition: OnnxValue, carries: Sequence[Any], body: Closure) -> tuple[Any, ...]:
    rows, state = [], list(carries)
    for number in range(int(limit.array().item())) if limit else itertools.count():
        if not _holds(condition):
            break
        condition, *values = body(OnnxValue(known=np.array(number, np.int64)), TRUE, *state)
        if current_traversal().can_read:
            current_traversal().compute([condition, *values])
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
    sources, outputs = [limit, condition, *carries, *body.captured], len(body.graph.outputs) - 1
    needs_count = outputs > len(carries) or current_traversal().is_differentiated
    if limit and (needs_count or (limit.known is not None and condition.known is not None)):
        trips = max(int(limit.array().item()), 0) if _holds(condition) else 0
        if trips < MOST_ITERATIONS and (results := _in_graph(lambda: _counted(trips, carries, body), sources)):
            return results
    if not needs_count and (results := _in_graph(lambda: _conditional(limit, condition, carries, body), sources)):
        return results
    results = _unrolled(limit, condition, carries, body)
    if len(results) < outputs and not (results := _in_graph(lambda: _counted(0, carries, body), sources)):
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
    if len({x.shape[0] for x in xs}) != 1:
        raise ShapeError(f"its inputs need one length, got {[x.shape[0] for x in xs]}.")

    def step(state: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _tensors(body(*_varying(state), *_varying(row)))
        return results[:count], results[count:]

    sources = [*inputs, *body.captured]
    results = _in_graph(lambda: list(itertools.chain(*td.scan(step, _tensors(inputs[:count]), xs))), sources)
    if results is None:
        rows, state = [], list(inputs[:count])
        for row in zip(*xs):
            values = body(*state, *(derived(x, [source]) for x, source in zip(row, inputs[count:])))
            state = values[:count]
            rows.append(values[count:])
        results = *state, *_stacked(rows)
    ys = [
        y.tensor.flip(0) if is_reversed else y.tensor
        for y, is_reversed in zip(results[count:], scan_output_directions or zeros)
    ]
    return *results[:count], *(derived(moved(y, 0, axis), sources) for y, axis in zip(ys, scan_output_axes or zeros))
