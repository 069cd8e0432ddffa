"""Exchanging nested sums, where that lets a sum over a large intermediate reuse a contraction that the graph has.

sum_j P[i, j] * (sum_e G[i, e] * V[j, e]) = sum_e G[i, e] * (sum_j P[i, j] * V[j, e])
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from treadle.analysis.contractions import TermFactor, arranged, as_factor, is_sum
from treadle.analysis.cost import CostModel
from treadle.analysis.policy import Policy
from treadle.analysis.rematerialisation import RECOMPUTED_WIDENING
from treadle.analysis.roundings import unrounded
from treadle.analysis.shapes import long_axes
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Op
from treadle.ir.shape import capacity
from treadle.passes.rewriting import rebuilt
from treadle.support.traversal import postorder


class _Contraction(NamedTuple):
    """`total` is the sum of `weights` times `values`: P and V above."""

    total: Node
    weights: TermFactor
    values: TermFactor


Contractions: TypeAlias = dict[Node, list[_Contraction]]
"""Those that the graph has, by the base of their weights."""


def _factors(term: Node) -> Iterator[tuple[TermFactor, ...]]:
    """The two factors of a product in both orders, or nothing for another term."""
    return itertools.permutations(map(as_factor, term.sources if term.op is Op.MUL else ()), 2)


def _exchanged(term: Node, axes: tuple[int, ...], contraction: _Contraction) -> Node | None:
    """The sum of `term` over `axes` by way of `contraction`, if the term is its weights times a sum with its values.

    Three terms are matched up: the outer sum's, the inner sum's and the contraction's. A label is an axis of the last.
    """
    known, weights, values = contraction
    for own_weights, (inner, places) in _factors(term):
        if own_weights.base is not weights.base or not is_sum(inner):
            continue
        outer_labels = {own_weights.along[axis]: label for axis, label in weights.along.items()}
        spans_term = len(own_weights.along) == len(long_axes(term.shape))
        if not spans_term or {outer_labels.get(axis) for axis in axes} != {*known.arg.axes}:
            continue
        for other, own_values in _factors(inner.sources[0]):
            if own_values.base is not values.base:
                continue
            by_outer = {axis: outer_labels[place] for axis, place in places.items()}
            by_values = {own_values.along[axis]: label for axis, label in values.along.items()}
            inner_labels = by_outer | by_values
            summed = [by_values.get(axis, -1) for axis in inner.arg.axes]
            do_agree = inner_labels == by_values | by_outer
            if not do_agree or {*summed} != {*long_axes(known.shape)} - {*outer_labels.values()}:
                continue
            along = {axis: inner_labels[place] for axis, place in other.along.items()}
            if {*along.values()}.isdisjoint(known.arg.axes):
                total = (TermFactor(other.base, along).expanded(known.shape) * known).reduce(Op.ADD, summed)
                back = {label: axis for axis, label in outer_labels.items() if axis not in axes}
                return arranged(TermFactor(total, back), len(term.shape))
    return None


def _worth_making(term: Node, axes: tuple[int, ...], costs: CostModel) -> Iterator[_Contraction]:
    """Contractions that the graph lacks, and that cost no more than computing the huge inner sum again would."""
    for own, (inner, places) in _factors(term):
        if not is_sum(inner) or not costs.reaches_memory(capacity(inner.shape) * inner.dtype.itemsize):
            continue
        labels, shape = {place: axis for axis, place in places.items()}, inner.sources[0].shape
        if not {*own.along.values(), *axes} <= labels.keys():
            continue
        weights = TermFactor(own.base, {axis: labels[place] for axis, place in own.along.items()})
        summed = {labels[axis] for axis in axes}
        for other, values in _factors(inner.sources[0]):
            read = capacity(other.base.shape) + capacity(values.base.shape)
            is_wide = RECOMPUTED_WIDENING * read <= capacity(inner.shape)
            if is_wide and summed <= {*values.along.values()}:
                total = (weights.expanded(shape) * values.expanded(shape)).reduce(Op.ADD, summed)
                yield _Contraction(total, weights, values)


def _through_factors(term: Node, axes: tuple[int, ...], contractions: Contractions, costs: CostModel) -> Node | None:
    """The exchanged sum of `term`, if it has one. A sign, and a factor that does not vary along the sum, move out."""
    if term.op is Op.NEG:
        inner = _through_factors(term.sources[0], axes, contractions, costs)
        return inner and -inner
    pairs = [term.sources] if term.op in (Op.MUL, Op.DIV) else []
    if term.op is Op.MUL:
        pairs.insert(0, term.sources[::-1])
    for rest, scale in pairs:
        is_invariant = scale.op is Op.EXPAND and all(scale.sources[0].shape[axis] == 1 for axis in axes)
        if is_invariant and rest.op in (Op.MUL, Op.NEG):
            inner = _through_factors(rest, axes, contractions, costs)
            return inner and inner.apply(term.op, scale.sources[0].expand(inner.shape))
    known = (each for own, _ in _factors(term) for each in contractions.get(own.base, ()))
    for contraction in itertools.chain(known, _worth_making(term, axes, costs)):
        is_smaller = capacity(contraction.total.shape) < capacity(term.shape)
        if is_smaller and (total := _exchanged(term, axes, contraction)):
            return total
    return None


def exchange_sums(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    if not policy.pcontig:
        return list(outputs)
    costs = CostModel(policy.target)
    contractions: Contractions = defaultdict(list)
    order = topological_order(outputs)
    for node in filter(is_sum, order):
        for weights, values in _factors(node.sources[0]):
            exact = weights._replace(base=unrounded(weights.base))
            contractions[exact.base].append(_Contraction(node, exact, values))
    # Nested this way, the known contraction reads nothing that the exchanged sum does not, so no cycle arises.
    exchanged = {
        node: new
        for node in filter(is_sum, order)
        if (new := _through_factors(node.sources[0], node.arg.axes, contractions, costs))
    }
    if not exchanged:
        return list(outputs)
    done: dict[Node, Node] = {}
    for node in postorder(outputs, lambda each: (exchanged[each],) if each in exchanged else each.sources):
        if node in exchanged:
            done[node] = done[exchanged[node]]
        else:
            done[node] = rebuilt(node, done)
    return [done[node] for node in outputs]
