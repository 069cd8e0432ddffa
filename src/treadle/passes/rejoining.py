"""Recognising a concatenation whose pieces do the same elementwise work on consecutive slices."""

from __future__ import annotations

from treadle.ir.index import Index
from treadle.ir.node import Node, constant, with_size
from treadle.ir.ops import Kind, Op, Span
from treadle.support.traversal import postorder


def _operands_alike(pieces: tuple[Node, ...]) -> list[tuple[Node, ...]]:
    """If the pieces apply one elementwise op, then the pieces of each of its operands."""
    first = pieces[0]
    is_alike = first.op.kind is Kind.ELEMENTWISE and all(
        (each.op, each.arg) == (first.op, first.arg) for each in pieces
    )
    return list(zip(*(each.sources for each in pieces))) if is_alike else []


def _cut_from(pieces: tuple[Node, ...], axis: int, size: Index) -> Node | None:
    """The constant, the broadcast or the slice of `size` along `axis` whose consecutive parts the pieces are."""
    first, shape = pieces[0], with_size(pieces[0].shape, axis, size)
    if any((each.op, each.sources, each.dtype) != (first.op, first.sources, first.dtype) for each in pieces):
        return None
    if first.op is Op.CONSTANT and all(each.arg == first.arg for each in pieces):
        return constant(first.arg.value, shape, first.dtype, first.device)
    if first.op is Op.EXPAND and first.sources[0].shape[axis] == 1:
        return first.sources[0].expand(shape)
    if first.op is not Op.SLICE:
        return None

    def along(span: Span) -> tuple[Span, ...]:
        return (*first.arg[:axis], span, *first.arg[axis + 1 :])

    start = end = first.arg[axis].start
    for piece in pieces:
        if piece.arg != along(Span(end, piece.shape[axis])):
            return None
        end += piece.shape[axis]
    return first.sources[0].apply(Op.SLICE, arg=along(Span(start, size)))


def rejoined(concatenation: Node) -> Node | None:
    """The work of the pieces, done once on the whole; or None if they are not alike."""
    axis, size = concatenation.arg, concatenation.shape[concatenation.arg]
    whole: dict[tuple[Node, ...], Node] = {}
    for pieces in postorder([concatenation.sources], _operands_alike):
        if operands := _operands_alike(pieces):
            first, *others = (whole[each] for each in operands)
            whole[pieces] = first.apply(pieces[0].op, *others, arg=pieces[0].arg)
        elif joined := _cut_from(pieces, axis, size):
            whole[pieces] = joined
        else:
            return None
    return whole[concatenation.sources]
