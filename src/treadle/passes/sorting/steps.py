"""What the sorting algorithms need to take a number of steps that depends on a size, in one loop of the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.ir.index import Index, high, low
from treadle.ir.loop import closed_loop, loop_index, row, stand_ins
from treadle.ir.node import Node
from treadle.ir.ops import Op


def exceeds(index: Index, limit: int) -> Index:
    """1 where `index > limit`, and 0 elsewhere. An index has no power or logarithm, but either is a sum of these."""
    margin = index - limit - 1
    return margin // (max(-low(margin), high(margin)) + 1) + 1


def number_like(value: Index, like: Node) -> Node:
    return Node(Op.SIZE, (), value, *like.type)


def repeated(trips: Index, start: Node, captured: Sequence[Node], body: Callable[..., Node]) -> Node:
    """A loop with one carry. `body` gets the index, the carry and the captured values."""
    index, (carry, *inner) = loop_index(trips), stand_ins([start, *captured])
    return closed_loop(trips, index, {carry: start}, dict(zip(inner, captured)), [body(index.index, carry, *inner)])[0]


def mapped_rows(stack: Node, body: Callable[[Node], Node]) -> Node:
    """A loop that stacks what `body` gives for each entry along the first axis."""
    index, (inner,) = loop_index(stack.shape[0]), stand_ins([stack])
    return closed_loop(stack.shape[0], index, {}, {inner: stack}, [body(row(inner, index.index))])[0]
