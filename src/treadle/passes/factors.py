"""Bringing a sum of longer products to the form of a matrix product, which takes one instruction for each term.

sum(a * b * c) = sum(a * b) * c for a constant c, and a factor that varies only as `a` does is multiplied into `a`.
A sum that is taken in two steps becomes one.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Container, Sequence

from treadle.analysis.contractions import TermFactor, are_crossed, arranged, as_factor, is_sum, term_operands
from treadle.analysis.policy import Policy
from treadle.analysis.shapes import long_axes
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Op
from treadle.passes.rewriting import has_opts, reader_counts, rebuilt
from treadle.support.recorder import recorder

LEAST_CONSTANT, GREATEST_CONSTANT = 1e-12, 1e12
"""A constant beyond these may be there to keep the terms in range, so it stays in them."""


def _is_moderate(node: Node) -> bool:
    return node.op is Op.CONSTANT and LEAST_CONSTANT <= abs(node.arg.value) <= GREATEST_CONSTANT


def _split(term: Node) -> tuple[list[Node], float]:
    """The factors of `term` that are not constants, and the product of those that are."""
    factors, scale, pending = [], 1.0, [term]
    for node in pending:
        if node.op is Op.MUL:
            pending += node.sources
        elif node.op is Op.NEG:
            scale = -scale
            pending += node.sources
        elif node.op is Op.DIV and _is_moderate(node.sources[1]):
            scale /= node.sources[1].arg.value
            pending.append(node.sources[0])
        elif _is_moderate(node):
            scale *= node.arg.value
        else:
            factors.append(node)
    return factors, scale


def _sides(factors: Sequence[Node]) -> tuple[list[Node], list[Node]] | None:
    """Two groups, in each of which one factor varies along all the axes that the others do."""
    axes = [as_factor(factor).axes for factor in factors]
    for first, second in itertools.combinations(axes, 2):
        if first - second and second - first and all(own <= first or own <= second for own in axes):
            left = [factor for factor, own in zip(factors, axes) if own <= first]
            return left, [factor for factor, own in zip(factors, axes) if not own <= first]
    return None


def _regrouped(node: Node) -> Node:
    if not is_sum(node) or node.dtype is not node.dtype.arithmetic or not are_crossed(node, term_operands(node)):
        return node
    factors, scale = _split(node.sources[0])
    sides = _sides(factors)
    if sides is None or (len(factors) == 2 and scale == 1) or not LEAST_CONSTANT <= abs(scale) <= GREATEST_CONSTANT:
        return node
    left, right = (functools.reduce(operator.mul, side) for side in sides)
    total = node.with_sources((left * right,)) * scale
    return total if scale > 0 else total + 0  # A sum of zeros is never -0.0.


def _merged(node: Node, shared: Container[Node]) -> Node:
    """A sum of sums as one sum, unless the inner sums are among the `shared` nodes."""
    if not is_sum(node):
        return node
    (view,) = node.sources
    inner, along = as_factor(view)
    if not is_sum(inner) or len(along) != len(long_axes(view.shape)):
        return node
    while view is not inner and view not in shared:
        view = view.sources[0]
    if view in shared:
        return node
    kept = {axis: place for axis, place in along.items() if place not in node.arg.axes}
    total = inner.sources[0].reduce(Op.ADD, sorted({*inner.arg.axes, *along} - {*kept}))
    return arranged(TermFactor(total, kept), len(node.shape))


def regroup_factors(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    order = topological_order(outputs)
    shared = {node for node, count in reader_counts(order, outputs).items() if count > 1}
    if all(_regrouped(_merged(node, shared)) is node for node in order) or any(map(has_opts, order)):
        return list(outputs)
    done: dict[Node, Node] = {}
    for node in recorder.attributed(order):
        done[node] = _regrouped(_merged(rebuilt(node, done), shared))
        if node in shared:
            shared.add(done[node])
    return [done[node] for node in outputs]
