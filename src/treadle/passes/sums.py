"""Exchanging nested sums, where that lets a sum over a large intermediate reuse a contraction that the graph has.

sum_j P[i, j] * (sum_e G[i, e] * V[j, e]) = sum_e G[i, e] * (sum_j P[i, j] * V[j, e])
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from treadle.analysis.contractions import TermFactor, arranged, as_factor, is_sum
from treadle.analysis.cost import CostModel
from treadle.analysis.policy import Policy
from treadle.analysis.rematerialisation import RECOMPUTED_WIDENING
from treadle.analysis.roundings import unrounded
from treadle.analysis.shapes import long_axes
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Op
from treadle.ir.shape import capacity
from treadle.support.traversal import postorder

Contractions: TypeAlias = dict[Node, list[tuple[Node, TermFactor, TermFactor]]]
"""For each node, the sums that it is a factor of, with that factor and the other."""


def _factors(term: Node) -> Iterator[tuple[TermFactor, ...]]:
    return itertools.permutations(map(as_factor, term.sources if term.op is Op.MUL else ()), 2)


def _exchanged(term: Node, axes: tuple[int, ...], known: Node, weights: TermFactor, values: TermFactor) -> Node | None:
    """The sum of `term` over `axes` by way of `known`, which is the sum of `weights` times `values`."""
    for own, (inner, places) in _factors(term):
        if own.base is not weights.base or not is_sum(inner) or len(own.along) != len(long_axes(term.shape)):
            continue
        labels = {own.along[axis]: label for axis, label in weights.along.items()}
        if {labels.get(axis) for axis in axes} != {*known.arg.axes}:
            continue
        for other, same in _factors(inner.sources[0]):
            if same.base is not values.base:
                continue
            outer = {axis: labels[place] for axis, place in places.items()}
            found = {same.along[axis]: label for axis, label in values.along.items()}
            summed = [found.get(axis, -1) for axis in inner.arg.axes]
            if {*summed} != {*long_axes(known.shape)} - {*labels.values()} or (outer | found) != (found | outer):
                continue
            along = {axis: (outer | found)[place] for axis, place in other.along.items()}
            if {*along.values()}.isdisjoint(known.arg.axes):
                factor = arranged(TermFactor(other.base, along), len(known.shape)).expand(known.shape)
                total = (factor * known).reduce(Op.ADD, summed)
                back = {label: axis for axis, label in labels.items() if axis not in axes}
                return arranged(TermFactor(total, back), len(term.shape))
    return None


def _worth_making(term: Node, axes: tuple[int, ...], costs: CostModel) -> Iterator[tuple[Node, TermFactor, TermFactor]]:
    """Contractions that the graph lacks, and that cost no more than computing the huge inner sum again would."""
    for own, (inner, places) in _factors(term):
        if not is_sum(inner) or not costs.reaches_memory(capacity(inner.shape) * inner.dtype.itemsize):
            continue
        labels, shape = {place: axis for axis, place in places.items()}, inner.sources[0].shape
        if not {*own.along.values(), *axes} <= labels.keys():
            continue
        weights = TermFactor(own.base, {axis: labels[at] for axis, at in own.along.items()})
        summed = {labels[at] for at in axes}
        for other, values in _factors(inner.sources[0]):
            read = capacity(other.base.shape) + capacity(values.base.shape)
            is_wide = RECOMPUTED_WIDENING * read <= capacity(inner.shape)
            if is_wide and summed <= {*values.along.values()}:
                first, second = (arranged(each, len(shape)).expand(shape) for each in (weights, values))
                yield (first * second).reduce(Op.ADD, summed), weights, values


def _through_factors(term: Node, axes: tuple[int, ...], contractions: Contractions, costs: CostModel) -> Node | None:
    """A sign, and a factor that does not vary along the sum, move out of it."""
    if term.op is Op.NEG:
        return (inner := _through_factors(term.sources[0], axes, contractions, costs)) and -inner
    pairs = [term.sources] if term.op in (Op.MUL, Op.DIV) else []
    if term.op is Op.MUL:
        pairs.insert(0, term.sources[::-1])
    for rest, scale in pairs:
        is_invariant = scale.op is Op.EXPAND and all(scale.sources[0].shape[axis] == 1 for axis in axes)
        if is_invariant and rest.op in (Op.MUL, Op.NEG):
            inner = _through_factors(rest, axes, contractions, costs)
            return inner and inner.apply(term.op, scale.sources[0].expand(inner.shape))
    known = (each for own, _ in _factors(term) for each in contractions.get(own.base, ()))
    candidates = itertools.chain(known, _worth_making(term, axes, costs))
    smaller = (each for each in candidates if capacity(each[0].shape) < capacity(term.shape))
    return next(filter(None, (_exchanged(term, axes, *each) for each in smaller)), None)


def exchange_sums(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    if not policy.pcontig:
        return list(outputs)
    costs = CostModel(policy.target)
    contractions: Contractions = defaultdict(list)
    order = topological_order(outputs)
    for node in filter(is_sum, order):
        for weights, values in _factors(node.sources[0]):
            exact = weights._replace(base=unrounded(weights.base))
            contractions[exact.base].append((node, exact, values))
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
            done[node] = node.with_sources(tuple(done[source] for source in node.sources))
    return [done[node] for node in outputs]
