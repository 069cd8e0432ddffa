"""Work that stays the same from one run of a graph to the next, and is better done once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from treadle.ir.index import capacity
from treadle.ir.node import Node, inverse_order, mapped, pending_order
from treadle.ir.ops import STORED, Kind, Op
from treadle.passes.sums import TermFactor, arranged, as_factor, is_sum
from treadle.targets.target import Target

FEWEST_PACKED_ROWS = 4
"""With fewer rows on the other side, a product streams its matrix once, in any layout."""
FEWEST_PRODUCTS = 1 << 16
"""Packing gains less on a smaller product than looking after the copy costs."""

_SHOWING = (Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.ALIAS, Op.DETACH)


def _may_fail(node: Node) -> bool:
    """Such a node counts as varying, so that it fails only if it is reached."""
    return node.op is Op.CHECK or (node.op is Op.LOOP and node.arg.body.may_fail)


def _varying(order: Sequence[Node], varies: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    for node in order:
        if _may_fail(node) or not found.isdisjoint(node.sources) or varies(node):
            found.add(node)
    return found


def _packed(factor: Node, other: Node, summed: Sequence[int], target: Target, made: dict[object, Node]) -> Node:
    """`factor`, read from a copy that holds one panel after another, each as wide as a vector."""
    base, along = as_factor(factor)
    others = as_factor(other).along.values()
    own = [axis for axis, label in along.items() if label not in others and label not in summed]
    rows = capacity(tuple(other.shape[label] for label in others if label not in along.values()))
    width = target.vector_bytes // base.dtype.itemsize
    if len(own) != 1 or base.shape[axis := own[0]] % width != 0 or rows < FEWEST_PACKED_ROWS or base.op is Op.CAST:
        return factor
    split = base.reshape((*base.shape[:axis], base.shape[axis] // width, width, *base.shape[axis + 1 :]))
    terms = sorted((each for each in along if along[each] in summed), key=along.__getitem__)
    inner = [*(each + (each > axis) for each in terms), axis + 1]
    order = [*(each for each in range(len(split.shape)) if each not in inner), *inner]
    copy = made.setdefault((base, axis, *order), split.permute(order).apply(Op.CONTIGUOUS))
    panels = copy.permute(inverse_order(order)).reshape(base.shape)
    return arranged(TermFactor(panels, along), len(factor.shape)).expand(factor.shape)


def with_packed_factors(outputs: Sequence[Node], varies: Callable[[Node], bool], target: Target) -> list[Node]:
    """Each invariant matrix in a product with a varying one is packed, which then counts as invariant work."""
    varying: set[Node] = set()

    def change(node: Node) -> Node:
        term = node.sources[0] if is_sum(node) else node
        if term is not node and term.op is Op.MUL and not target.has_work_groups:
            for place, (factor, other) in enumerate((term.sources, term.sources[::-1])):
                if factor not in varying and other in varying:
                    factors = (_packed(factor, other, node.arg.axes, target, {}), other)
                    node = node.with_sources((term.with_sources(factors[:: 1 - 2 * place]),))
        if term in varying or _may_fail(node) or not varying.isdisjoint(node.sources) or varies(node):
            varying.add(node)
        return node

    return mapped(outputs, change)


def packed_inputs(outputs: Sequence[Node], steady: Collection[int], target: Target) -> tuple[list[Node], list[Node]]:
    """The graph with the inputs `steady` packed for their products, and the packed copies."""
    shown: set[Node] = set()
    packings: dict[object, Node] = {}

    def change(node: Node) -> Node:
        if (node.op is Op.PARAMETER and node.arg in steady and node.dtype.arithmetic is node.dtype) or (
            node.op in _SHOWING and node.sources[0] in shown
        ):
            shown.add(node)
        elif is_sum(node) and (term := node.sources[0]).op is Op.MUL and capacity(term.shape) >= FEWEST_PRODUCTS:
            factor, other = term.sources[:: 1 if term.sources[0] in shown else -1]
            if factor in shown and other not in shown and all(isinstance(size, int) for size in term.shape):
                packed = _packed(factor, other, node.arg.axes, target, packings)
                return node.with_sources(
                    (term.with_sources(tuple(packed if each is factor else each for each in term.sources)),)
                )
        return node

    return mapped(outputs, change), list(packings.values())


def invariants(outputs: Sequence[Node], varies: Callable[[Node], bool]) -> list[Node]:
    """The last invariant nodes that cost more to compute than to read."""
    order = pending_order(outputs)
    varying = _varying(order, varies)
    costly: set[Node] = set()
    for node in order:
        if node.op is Op.REDUCE or node.op.kind in STORED or node.op.cost > 2 or not costly.isdisjoint(node.sources):
            costly.add(node)
    pending = list(dict.fromkeys([*outputs, *(source for node in order if node in varying for source in node.sources)]))
    found: dict[Node, None] = {}
    for node in pending:
        if node in costly and node not in varying:
            if node.op.kind is Kind.VIEW and node.op is not Op.GATHER:
                pending += node.sources
            else:
                found[node] = None
    return list(found)
