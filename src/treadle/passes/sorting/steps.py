"""What the sorting algorithms need to take a number of steps that depends on a size, in one loop of the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.ir.index import Index, high, low
from treadle.ir.loop import row
from treadle.ir.node import Node
from treadle.passes.loops import looped


def exceeds(index: Index, limit: int) -> Index:
    """1 where `index > limit`, and 0 elsewhere. An index has no power or logarithm, but either is a sum of these."""
    margin = index - limit - 1
    return margin // (max(-low(margin), high(margin)) + 1) + 1


def number_like(value: Index, like: Node) -> Node:
    """`value` in every element of a node of the same type as `like`."""
    return Node.from_index(value, *like.type)


def repeated(trips: Index, start: Node, captured: Sequence[Node], body: Callable[..., Node]) -> Node:
    """A loop with one carry. `body` gets the index, the carry and the captured values."""
    return looped(trips, [start], captured, lambda index, inner: [body(index, *inner)])[0]


def mapped_rows(stack: Node, body: Callable[[Node], Node]) -> Node:
    """A loop that stacks what `body` gives for each entry along the first axis."""
    return looped(stack.shape[0], [], [stack], lambda index, inner: [body(row(inner[0], index))])[0]
