"""Views as index arithmetic: where in its source an element of a view lies."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from treadle.analysis.shapes import long_axes, long_sizes
from treadle.ir.index import REMEMBERED_RESULTS, Index, Shape, product
from treadle.ir.node import Node, inverse_order, with_size
from treadle.ir.ops import Op, Span
from treadle.ir.shape import flatten, unflatten
from treadle.kernel.ir.expression import Guards, open_guards

Position: TypeAlias = tuple[Index, ...]


def _first_groups(sizes: Sequence[Index], source_sizes: Sequence[Index]) -> tuple[int, int]:
    """The fewest leading axes of a reshape, and of its source, that have the same number of elements."""
    for source_count in range(1, len(source_sizes) + 1):
        for count in range(1, len(sizes) + 1):
            if product(sizes[:count]) == product(source_sizes[:source_count]):
                return count, source_count
    return len(sizes), len(source_sizes)


def _reshaped(position: Position, shape: Shape, source: Shape) -> Position:
    """Each group of axes that maps onto a group is handled alone, so that no other axis meets a division."""
    own = [position[axis] for axis in long_axes(shape)]
    sizes, source_sizes = long_sizes(shape), long_sizes(source)
    indices: list[Index] = []
    while source_sizes:
        count, source_count = _first_groups(sizes, source_sizes)
        indices += unflatten(flatten(own[:count], sizes[:count]), source_sizes[:source_count])
        own, sizes, source_sizes = own[count:], sizes[count:], source_sizes[source_count:]
    remaining = iter(indices)
    return tuple(0 if size == 1 else next(remaining) for size in source)


def sliced(position: Position, spans: Sequence[Span]) -> Position:
    return tuple(span.start + index * span.step for index, span in zip(position, spans))


def _inside(index: Index, size: Index, may_precede: bool, may_follow: bool) -> Guards:
    """The guards that hold where `index` lies on an axis of `size`."""
    guards: Guards = (index,) if may_precede else ()
    return (*guards, size - 1 - index) if may_follow else guards


@functools.lru_cache(REMEMBERED_RESULTS)
def _source_position(op: Op, arg: Any, source: Shape, position: Position) -> tuple[Position, Guards]:
    guards: Guards = ()
    match op:
        case Op.RESHAPE:
            position = _reshaped(position, arg, source)
        case Op.PERMUTE:
            position = tuple(position[axis] for axis in inverse_order(arg))
        case Op.SLICE:
            position = sliced(position, arg)
        case Op.WINDOW:
            position, taps = position[: len(source)], position[len(source) :]
            for (axis, _, step, dilation), tap in zip(arg, taps):
                position = with_size(position, axis, position[axis] * step + tap * dilation)
        case Op.PAD:
            position = tuple(index - before for index, (before, _) in zip(position, arg.widths))
            for index, size, (before, after) in zip(position, source, arg.widths):
                guards += _inside(index, size, before != 0, after != 0)
    return broadcast(position, source), open_guards(guards)


def source_positions(view: Node, position: Position) -> list[tuple[Position, Guards]]:
    """For each source of a view: its element, and the guards that hold where the view shows that element."""
    if view.op is not Op.CONCATENATE:
        return [_source_position(view.op, view.arg, view.sources[0].shape, position)]
    found = []
    for number, (piece, start) in enumerate(pieces(view)):
        index = position[view.arg] - start
        guards = _inside(index, piece.shape[view.arg], number > 0, number + 1 < len(view.sources))
        found.append((broadcast(with_size(position, view.arg, index), piece.shape), open_guards(guards)))
    return found


def broadcast(position: Position, shape: Shape) -> Position:
    return tuple(0 if size == 1 else index for index, size in zip(position, shape))


def pieces(concatenation: Node) -> Iterator[tuple[Node, Index]]:
    """Each source, and where it starts."""
    start: Index = 0
    for piece in concatenation.sources:
        yield piece, start
        start += piece.shape[concatenation.arg]


@functools.lru_cache(REMEMBERED_RESULTS)
def address_of(position: Position, shape: Shape) -> Index:
    return flatten(position, shape)


def keeps_layout(node: Node) -> bool:
    """Whether the memory of the node's source, once that is stored, also serves as the node's."""
    return node.op is Op.RESHAPE or (node.op is Op.CONTIGUOUS and node.arg is None)
