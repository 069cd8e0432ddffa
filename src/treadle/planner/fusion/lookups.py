"""Gathers and scatters of whole matrices, which a product can read and write in place."""

from __future__ import annotations

from treadle.analysis.contractions import as_factor
from treadle.analysis.estimate import Estimates
from treadle.analysis.shapes import long_axes
from treadle.ir.index import product
from treadle.ir.node import Node
from treadle.ir.ops import Op


def _moves_matrices(positions: Node, moved: Node) -> bool:
    """Whether each position stands for two or more long axes of `moved`, which are its last."""
    last = long_axes(moved.shape)[-2:]
    return len(last) == 2 and all(positions.shape[axis] == 1 for axis in last)


def looks_up_matrices(node: Node) -> bool:
    """Whether `node` gathers whole matrices. Inside each, addresses are as plain as in a copy of it."""
    return node.op is Op.GATHER and _moves_matrices(node.sources[1], node)


def _axis_in_source(view: Node, axis: int) -> int | None:
    """The axis of a permutation's or a reshape's source that is `axis`, unless the reshape splits or merges it."""
    if view.op is Op.PERMUTE:
        return int(view.arg[axis])
    shape, before = view.sources[0].shape, product(view.shape[:axis])
    same = (each for each, size in enumerate(shape) if size == view.shape[axis] and product(shape[:each]) == before)
    return next(same, None)


def adds_up_products(scatter: Node, estimates: Estimates) -> bool:
    """Whether `scatter` adds one contraction at each position. Its ordered loop then stands around whole tiles."""
    _, positions, values = scatter.sources
    if scatter.arg.combine is not Op.ADD or not _moves_matrices(positions, values):
        return False
    axis = scatter.arg.axis
    while values.op in (Op.RESHAPE, Op.PERMUTE):
        if (axis := _axis_in_source(values, axis)) is None:
            return False
        values = values.sources[0]
    if values.op is not Op.REDUCE or not estimates.is_tiled(values):
        return False
    return all(axis in as_factor(operand).axes for operand in estimates.operands(values))
