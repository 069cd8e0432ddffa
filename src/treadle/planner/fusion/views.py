"""Views as index arithmetic: where in its source an element of a view lies."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from treadle.ir.index import Affine, Index, Shape, flatten, product, unflatten, upper_shape
from treadle.ir.node import Node, inverse_order, with_size
from treadle.ir.ops import Op, Span
from treadle.kernel.ir.expression import Guards, open_guards

Position: TypeAlias = tuple[Index, ...]


def _reshaped(position: Position, shape: Shape, source: Shape) -> Position:
    """Each group of axes that maps onto a group is handled alone, so that no other axis meets a division."""
    own = [(index, size) for index, size in zip(position, shape) if size != 1]
    sizes = [size for size in source if size != 1]
    indices: list[Index] = []
    while sizes:
        pairs = ((some, count) for count in range(1, len(sizes) + 1) for some in range(1, len(own) + 1))
        some, count = next(
            (pair for pair in pairs if product(size for _, size in own[: pair[0]]) == product(sizes[: pair[1]])),
            (len(own), len(sizes)),
        )
        flat = flatten([index for index, _ in own[:some]], [size for _, size in own[:some]])
        indices += unflatten(flat, sizes[:count])
        own, sizes = own[some:], sizes[count:]
    remaining = iter(indices)
    return tuple(0 if size == 1 else next(remaining) for size in source)


def sliced(position: Position, spans: Sequence[Span]) -> Position:
    return tuple(span.start + index * span.step for index, span in zip(position, spans))


@functools.lru_cache(4096)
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
                guards += (index,) * (before != 0) + (size - 1 - index,) * (after != 0)
    return broadcast(position, source), open_guards(guards)


def source_position(view: Node, position: Position) -> tuple[Position, Guards]:
    """For a view of one source: the source's element, and the guards that hold unless this is padding."""
    return _source_position(view.op, view.arg, view.sources[0].shape, position)


def broadcast(position: Position, shape: Shape) -> Position:
    return tuple(0 if size == 1 else index for index, size in zip(position, shape))


def pieces(concatenation: Node) -> Iterator[tuple[Node, Index]]:
    """Each source, and where it starts."""
    start: Index = 0
    for piece in concatenation.sources:
        yield piece, start
        start += piece.shape[concatenation.arg]


@functools.lru_cache(4096)
def address_of(position: Position, shape: Shape) -> Index:
    return flatten(position, upper_shape(shape))


def keeps_layout(node: Node) -> bool:
    """Whether the memory of the node's source, once that is stored, also serves as the node's."""
    if node.op is not Op.RESHAPE:
        return node.op is Op.CONTIGUOUS and node.arg is None
    first, second = ([size for size in each.shape if size != 1] for each in (node, node.sources[0]))
    return first == second or not any(isinstance(size, Affine) for size in first[1:] + second[1:])
