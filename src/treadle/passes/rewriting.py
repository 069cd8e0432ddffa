"""What many passes share: questions about a whole graph, and the steps of making a new one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from treadle.ir.index import Index
from treadle.ir.node import AnyOperation, Node, mapped, topological_order
from treadle.ir.ops import Op


def has_opts(node: Node) -> bool:
    """Explicit opts name the axes of a kernel as it was written, so passes that change axes skip a graph with any."""
    return node.op is Op.CONTIGUOUS and node.arg is not None


def reader_counts(order: Iterable[Node], outputs: Iterable[Node]) -> Counter[Node]:
    """How many times each node is a source or an output."""
    return Counter([*outputs, *(source for node in order for source in node.sources)])


def rebuilt(node: Node, done: Mapping[Node, Node]) -> Node:
    """`node` over what its sources have become."""
    return node.with_sources(tuple(map(done.__getitem__, node.sources)))


def mapped_where(
    outputs: Sequence[Node], applies: Callable[[Node], bool], change: Callable[[Node], Node]
) -> list[Node]:
    """The graph with `change` made to each node that it `applies` to. Most graphs have none, and are only looked at."""
    if not any(map(applies, topological_order(outputs))):
        return list(outputs)
    return mapped(outputs, lambda node: change(node) if applies(node) else node)


def split_axis(x: AnyOperation, axis: int, count: Index, length: Index) -> AnyOperation:
    """`x` with one axis made into two: `count` blocks of `length` elements."""
    return x.reshape((*x.shape[:axis], count, length, *x.shape[axis + 1 :]))
