"""Packing: a matrix that stays the same from run to run is copied once into the layout that its product reads best."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Container, Sequence

from treadle.analysis.contractions import TermFactor, arranged, as_factor, is_sum
from treadle.analysis.roundings import is_narrowing, is_ready_to_multiply, is_rounding
from treadle.ir.graph import symbols_in
from treadle.ir.node import Node, inverse_order, mapped, topological_order
from treadle.ir.ops import Op
from treadle.ir.shape import capacity
from treadle.passes.simplify import simplify
from treadle.targets.target import Target

FEWEST_PACKED_ROWS = 4
"""With fewer rows on the other side, a product streams its matrix once, in any layout."""
FEWEST_PRODUCTS = 1 << 16
"""Packing an input gains less on a smaller product than looking after the copy costs."""

_WHOLE_VIEWS = (Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.ALIAS, Op.DETACH)


def _packed(factor: Node, other: Node, summed: Sequence[int], target: Target, copies: dict[object, Node]) -> Node:
    """`factor`, read from a copy that holds one panel after another, each as wide as a vector."""
    base, along = as_factor(factor)
    others = as_factor(other).along.values()
    columns = [axis for axis, label in along.items() if label not in others and label not in summed]
    rows = capacity(tuple(other.shape[label] for label in others if label not in along.values()))
    is_widened = base.op is Op.CAST and not is_ready_to_multiply(base, target)
    if len(columns) != 1 or rows < FEWEST_PACKED_ROWS or is_widened:
        return factor
    axis, width = columns[0], target.vector_bytes // base.dtype.itemsize
    if base.shape[axis] % width != 0:
        return factor
    terms = sorted((each for each in along if along[each] in summed), key=along.__getitem__)
    # A convolution's inner loop runs along the channels, so a block of those goes inside its taps.
    blocked = [each for each in terms[:-1][:1] if base.shape[each] % width == 0] + [axis]
    halves = ((size // width, width) if each in blocked else (size,) for each, size in enumerate(base.shape))
    split = base.reshape(itertools.chain(*halves))
    moved = {each: each + sum(other < each for other in blocked) for each in along}
    inner = [*(moved[each] for each in terms), *(moved[each] + 1 for each in blocked)]
    order = [*(each for each in range(len(split.shape)) if each not in inner), *inner]
    copy = copies.setdefault((base, axis, *order), split.permute(order).apply(Op.CONTIGUOUS))
    panels = copy.permute(inverse_order(order)).reshape(base.shape)
    return arranged(TermFactor(panels, along), len(factor.shape)).expand(factor.shape)


def pack_factors(
    outputs: Sequence[Node], steady: Container[Node], target: Target, pays: Callable[[Node], bool] = lambda term: True
) -> tuple[list[Node], list[Node]]:
    """Packs the `steady` factor of each product whose other factor is not. Gives the graph, and the packed copies."""
    copies: dict[object, Node] = {}

    def pack(node: Node) -> Node:
        if target.has_work_groups or not is_sum(node) or (term := node.sources[0]).op is not Op.MUL or not pays(term):
            return node
        left, right = term.sources
        if left in steady and right not in steady:
            left = _packed(left, right, node.arg.axes, target, copies)
        elif right in steady and left not in steady:
            right = _packed(right, left, node.arg.axes, target, copies)
        return node.with_sources((term.with_sources((left, right)),))

    return mapped(outputs, pack), list(copies.values())


def packed_inputs(outputs: Sequence[Node], numbers: Collection[int], target: Target) -> tuple[list[Node], list[Node]]:
    """`pack_factors` for a jitted function, where the inputs with these `numbers`, and views of them, are steady."""
    if any(node.op is Op.ROUND_TO for node in topological_order(outputs)):
        outputs = simplify(outputs)  # That spells each rounding as casts.
    steady: set[Node] = set()
    for node in topological_order(outputs):
        is_weight = node.op is Op.PARAMETER and node.arg in numbers and node.dtype.arithmetic is node.dtype
        is_derived = node.op in _WHOLE_VIEWS or is_narrowing(node) or is_rounding(node)
        if is_weight or (is_derived and node.sources[0] in steady):
            steady.add(node)

    def pays(term: Node) -> bool:
        """A copy serves every call, so its own sizes must be constants."""
        weights = (as_factor(factor).base for factor in term.sources if factor in steady)
        return capacity(term.shape) >= FEWEST_PRODUCTS and not any(symbols_in(each.shape) for each in weights)

    return pack_factors(outputs, steady, target, pays)
