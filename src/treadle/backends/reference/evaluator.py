"""The reference evaluator: a graph, node by node, in NumPy. It shares nothing with the compiler but the graph."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle.backends.reference.elementwise import FUNCTIONS, apply_elementwise, widened
from treadle.ir.graph import map_sizes
from treadle.ir.index import Symbol, evaluate
from treadle.ir.loop import loop_index, stand_ins
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Kind, Op, Span, check_error, checked_size, identity_of
from treadle.ir.sharding import Collective, is_distributed
from treadle.support.errors import DeviceError, KernelOptError
from treadle.support.memory import Array

AcrossRanks: TypeAlias = Callable[[Collective, Array], Array]
"""Makes a collective call with this rank's source. Gives its result."""


def _slice(span: Span) -> slice:
    start, size, step = span
    if not size:
        return slice(0, 0)
    stop = int(start + size * step)
    return slice(int(start), stop if stop >= 0 else None, step)  # Python would count a negative stop from the end.


def _slices(spans: Sequence[Span]) -> Any:
    return (*map(_slice, spans), ...)


def _along(shape: tuple[int, ...], axis: int, positions: Array) -> tuple[Array, ...]:
    """The index that takes `positions` along `axis`, and each element's own place along the other axes of `shape`."""
    grid = np.indices(shape, sparse=True)
    return (*grid[:axis], np.broadcast_to(positions, shape), *grid[axis + 1 :])


def _unbroadcast(values: Array) -> Array:
    """With one element along each broadcast axis, so that elementwise work is not repeated."""
    if all(values.strides):
        return values
    return values[(*(slice(None) if step else slice(1) for step in values.strides), ...)]


def _evaluate_node(node: Node, arg: Any, shape: tuple[int, ...], operands: list[Array]) -> Any:
    if node.op is Op.ROUND_TO:
        return _unbroadcast(operands[0]).astype(arg.numpy).astype(node.dtype.numpy)
    if node.op.kind is Kind.ELEMENTWISE:
        return apply_elementwise(node.op, node.sources[0].dtype, node.dtype, list(map(_unbroadcast, operands)))
    match node.op:
        case Op.CONSTANT:
            return np.array(arg.value, node.dtype.numpy)
        case Op.SIZE:
            return arg
        case Op.IOTA:
            return np.arange(shape[0])
        case Op.RESHAPE:
            return operands[0].reshape(shape)
        case Op.PERMUTE:
            return operands[0].transpose(arg)
        case Op.SLICE:
            return operands[0][_slices(arg)]
        case Op.PAD:
            result = np.full(shape, arg.fill.value, node.dtype.numpy)
            inside = [Span(before, size) for (before, _), size in zip(arg.widths, operands[0].shape)]
            result[_slices(inside)] = operands[0]
            return result
        case Op.WINDOW:
            result = operands[0]
            for axis, size, step, dilation in arg:
                taps = np.arange(shape[axis])[:, None] * step + np.arange(size) * dilation
                result = np.moveaxis(result.take(taps, axis), axis + 1, -1)
            return result
        case Op.CONCATENATE:
            return np.concatenate(operands, arg)
        case Op.GATHER:
            return operands[0][_along(shape, arg, operands[1])]
        case Op.REDUCE:
            combine: Any = FUNCTIONS[arg.combine]
            wide = np.float64 if node.dtype.is_float else node.dtype.numpy
            start = identity_of(arg.combine, node.dtype).value
            return combine.reduce(operands[0], arg.axes, wide, keepdims=True, initial=start)
        case Op.PREFIX:
            combine, values = FUNCTIONS[arg.combine], widened(operands[0])
            return combine.accumulate(values, arg.axes[0], values.dtype)
        case Op.UPDATE:
            result = operands[0].copy()
            result[_slices(arg)] = operands[1]
            return result
        case Op.SCATTER:
            result, places = np.array(widened(operands[0])), _along(operands[2].shape, arg.axis, operands[1])
            if arg.combine is None:
                result[places] = widened(operands[2])
            else:
                combine = FUNCTIONS[arg.combine]
                combine.at(result, places, widened(operands[2]))
            return result
        case Op.SORT:
            values = widened(operands[0])
            if not arg.is_descending:
                return np.argsort(values, arg.axis, kind="stable")
            # Reversing before and after keeps equal values in their order.
            backwards = np.argsort(np.flip(values, arg.axis), arg.axis, kind="stable")
            return shape[arg.axis] - 1 - np.flip(backwards, arg.axis)
        case Op.SEARCH:
            rows, values = map(widened, operands)
            result = np.empty(shape, np.int64)
            for row in np.ndindex(shape[:-1]):
                result[row] = np.searchsorted(rows[row], values[row], "right" if arg.is_right else "left")
            return result
        case Op.CHECK:
            positions, size = operands[0], int(checked_size(arg))
            if (bad := positions[(positions < -size) | (positions >= size)]).size:
                raise check_error(arg, int(bad.astype(np.int64)[-1]))
            return positions.astype(np.int64) % max(size, 1)
        case Op.CUSTOM:
            raise DeviceError("the REF device evaluates graphs without kernels, so it runs no custom one. Use SIM.")
        case Op.CONTIGUOUS if arg is not None:
            raise KernelOptError("the REF device evaluates graphs without kernels, so it takes no opts. Use CPU.")
    return operands[0]  # The other ops change no value. The caller broadcasts for EXPAND.


def _evaluate_loop(
    call: Node, operands: list[Array], variables: Mapping[Symbol, int], across: AcrossRanks | None
) -> Any:
    loop, index = call.arg, loop_index(call.arg.trips)
    outputs, count = loop.iteration(index.index, stand_ins(call.sources)), loop.body.carries
    types = map_sizes(tuple(loop.types[count:]), lambda size: evaluate(size, variables))
    stacks = [np.zeros(shape, dtype.numpy) for shape, dtype, _ in types]
    for step in range(evaluate(loop.trips, variables)):
        if loop.body.has_condition and not operands[0]:
            break
        results = evaluate_graph(outputs, lambda node: operands[node.arg], {**variables, index: step}, across)
        operands[:count] = results[:count]
        for stack, result in zip(stacks, results[count:]):
            stack[step] = result
    return operands[:count] + stacks


def _evaluate_allreduce(
    call: Node, operands: list[Array], variables: Mapping[Symbol, int], across: AcrossRanks | None
) -> Any:
    if across and is_distributed(call.arg.group):
        return [across(map_sizes(call.arg, lambda size: evaluate(size, variables)), operands[0]), operands[1]]
    combine: Any = FUNCTIONS[call.arg.combine]
    total = functools.reduce(combine, map(widened, operands))
    if call.arg.bounds is None:
        return [total] * len(call.arg.types)
    return np.split(total, np.cumsum([evaluate(shape[0], variables) for shape, _, _ in call.arg.types])[:-1])


def evaluate_graph(
    outputs: Sequence[Node],
    read: Callable[[Node], Array],
    variables: Mapping[Symbol, int],
    across: AcrossRanks | None = None,
) -> list[Array]:
    """The values of `outputs`. `read` gives each parameter's."""
    order = topological_order(outputs)
    readers = Counter([*outputs, *(source for node in order for source in node.sources)])
    values: dict[Node, Array] = {}
    value_of = functools.partial(evaluate, values=variables)
    with np.errstate(all="ignore"):
        for node in order:
            arg, shape = map_sizes(node.arg, value_of), map_sizes(node.shape, value_of)
            operands = [values[source] for source in node.sources]
            if node.op is Op.PARAMETER:
                result = read(node)
            elif node.op is Op.LOOP:
                result = _evaluate_loop(node, operands, variables, across)
            elif node.op is Op.ALLREDUCE:
                result = _evaluate_allreduce(node, operands, variables, across)
            elif node.op is Op.OUTPUT:
                result = operands[0][arg]
            else:
                result = _evaluate_node(node, arg, shape, operands)
            if node.op.kind is not Kind.CALL:
                result = np.asarray(result).astype(node.dtype.numpy, copy=False)
                result = result if result.shape == shape else np.broadcast_to(result, shape)
            values[node] = result
            for source in node.sources:
                readers[source] -= 1
                if not readers[source]:
                    del values[source]
    return [values[node] for node in outputs]
