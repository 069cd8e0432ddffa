"""The pass that replaces each SORT and SEARCH. It finds only as much of an order as is read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from treadle.ir.index import high, product
from treadle.ir.node import Node, inverse_order, topological_order
from treadle.ir.ops import Op
from treadle.passes.rewriting import rebuilt
from treadle.passes.sorting.keys import ascending_keys
from treadle.passes.sorting.orders import order_of
from treadle.passes.sorting.searching import insertion_points
from treadle.support.recorder import recorder
from treadle.targets.target import Target


def _count_read(sort: Node, readers: Sequence[Node]) -> int | None:
    """How many of the first positions the readers need, if that may be fewer than all."""
    axis, count = sort.arg.axis, 1
    for reader in readers:
        if reader.op is not Op.SLICE or reader.arg[axis].step < 0:
            return None
        start, size, step = reader.arg[axis]
        count = max(count, high(start + (size - 1) * step) + 1)
    return count if count < high(sort.shape[axis]) else None


def _lowered(sort: Node, count: int | None, target: Target) -> Node:
    axis, is_descending, dtype = sort.arg
    axes = [*(each for each in range(len(sort.shape)) if each != axis), axis]
    values = sort.sources[0].permute(axes)
    *others, size = values.shape
    order = order_of(ascending_keys(values.reshape((product(others), size)), is_descending), count, target)
    positions = order.cast(dtype).apply(Op.CONTIGUOUS)
    return positions.reshape((*others, order.shape[1])).permute(inverse_order(axes))


def lower_sorts(outputs: Sequence[Node], target: Target) -> list[Node]:
    """A sort that is read only through slices becomes a shorter value, in which those slices still fit."""
    order = topological_order(outputs)
    if not any(node.op in (Op.SORT, Op.SEARCH) for node in order):
        return list(outputs)
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in order:
        for source in node.sources:
            readers[source].append(node)
    done: dict[Node, Node] = {}
    for node in recorder.attributed(order):
        done[node] = rebuilt(node, done)
        if node.op is Op.SORT:
            count = None if node in outputs else _count_read(node, readers[node])
            done[node] = _lowered(done[node], count, target)
        elif node.op is Op.SEARCH:
            rows, values = done[node].sources
            done[node] = insertion_points(rows, values, node.arg.is_right).cast(node.dtype)
    return [done[node] for node in outputs]
