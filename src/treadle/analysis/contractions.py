"""The structure of a reduction's term: its operands, and the axes that each varies along.

If two operands each lack an output axis of the other, every element of both is used many times, and the reduction is a
contraction. A matrix product is one, and so are squared distances and a min-plus product.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple, TypeAlias

from treadle.analysis.shapes import long_axes, long_sizes
from treadle.ir.index import Shape
from treadle.ir.node import Node
from treadle.ir.ops import Kind, Op
from treadle.support.traversal import postorder

MOST_TERM_COST = 12
"""Instructions for each term. With more, loads no longer limit the speed, and a register tile would only spill."""


class TermFactor(NamedTuple):
    """An operand of a reduction's term, seen through the views that only broadcast it or reorder its axes."""

    base: Node
    along: dict[int, int]
    """For each axis of `base`, its label: the axis of the term that it runs along. Axes of size 1 are left out."""

    @property
    def axes(self) -> set[int]:
        """The axes of the term that the factor varies along."""
        return set() if self.base.op is Op.CONSTANT else {*self.along.values()}

    @property
    def innermost(self) -> int | None:
        """The axis of the term along which the elements of `base` are neighbours. None for a single element."""
        return self.along[max(self.along)] if self.along else None

    def expanded(self, shape: Shape) -> Node:
        """The factor in a term of this shape."""
        return arranged(self, len(shape)).expand(shape)


Labels: TypeAlias = tuple[tuple[int, int], ...]
"""The items of `TermFactor.along`."""


@functools.lru_cache(4096)
def _own_labels(shape: Shape) -> Labels:
    return tuple((axis, axis) for axis in long_axes(shape))


@functools.lru_cache(4096)
def _source_labels(op: Op, arg: Any, shape: Shape, source: Shape, labels: Labels) -> Labels | None:
    """The labels of a view's source, given the view's own. None if the view merges or splits axes."""
    along = dict(labels)
    if op is Op.EXPAND:
        return tuple((axis, along[axis]) for axis in long_axes(source))
    if op is Op.PERMUTE:
        return tuple((arg[axis], label) for axis, label in labels)
    if long_sizes(source) != long_sizes(shape):
        return None
    return tuple((inner, along[outer]) for inner, outer in zip(long_axes(source), long_axes(shape)))


def as_factor(node: Node) -> TermFactor:
    labels = _own_labels(node.shape)
    while node.op in (Op.EXPAND, Op.PERMUTE, Op.RESHAPE) or node.op.kind is Kind.IDENTITY:
        (source,) = node.sources
        if node.op.kind is Kind.VIEW:
            if (inner := _source_labels(node.op, node.arg, node.shape, source.shape, labels)) is None:
                break
            labels = inner
        node = source
    return TermFactor(node, dict(labels))


def arranged(factor: TermFactor, rank: int) -> Node:
    """`factor.base`, with its axes where `along` puts them."""
    base, along = factor
    sizes = {label: base.shape[axis] for axis, label in along.items()}
    order = [*sorted(along, key=along.__getitem__), *(axis for axis in range(len(base.shape)) if axis not in along)]
    return base.permute(order).reshape(sizes.get(label, 1) for label in range(rank))


def is_sum(node: Node) -> bool:
    return node.op is Op.REDUCE and node.arg.combine is Op.ADD and node.dtype.is_float


def term_operands(reduction: Node) -> list[Node]:
    """What the term computes with, element by element, apart from constants. Empty above `MOST_TERM_COST`."""
    (term,) = reduction.sources
    if term.op is Op.MUL and not any(each.op.kind is Kind.ELEMENTWISE for each in term.sources):
        return list(term.sources)
    spent = 0

    def sources(node: Node) -> tuple[Node, ...]:
        nonlocal spent
        spent += node.op.cost
        return node.sources if node.op.kind is Kind.ELEMENTWISE and spent <= MOST_TERM_COST else ()

    nodes = postorder([term], sources)
    if spent > MOST_TERM_COST:
        return []
    return [node for node in nodes if node.op.kind is not Kind.ELEMENTWISE and node.op is not Op.CONSTANT]


def are_crossed(reduction: Node, operands: list[Node]) -> bool:
    """Whether two operands run along the reduction, and each lacks an output axis of the other."""
    summed = {*reduction.arg.axes}
    outputs = [axes - summed for each in operands if (axes := as_factor(each).axes) & summed]
    return any(first - second and second - first for first, second in itertools.combinations(outputs, 2))
