"""Packing: a matrix that stays the same from run to run is copied once into the layout that its product reads best."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Sequence

from treadle.analysis.contractions import TermFactor, as_factor, is_sum
from treadle.analysis.roundings import is_ready_to_multiply
from treadle.ir.graph import symbols_in
from treadle.ir.index import Index, Shape
from treadle.ir.node import Node, inverse_order, mapped, topological_order
from treadle.ir.ops import Kind, Op
from treadle.ir.shape import capacity
from treadle.passes.integers import for_dot_unit, is_integer_product
from treadle.passes.simplify import simplify
from treadle.targets.target import Target

FEWEST_PACKED_ROWS = 4
"""With fewer rows on the other side, a product streams its matrix once, in any layout."""
FEWEST_PRODUCTS = 1 << 16
"""Packing an input gains less on a smaller product than looking after the copy costs."""

_WHOLE_VIEWS = (Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.ALIAS, Op.DETACH)


def _panel_layout(shape: Shape, column: int, terms: Sequence[int], width: int, fields: int) -> tuple[Shape, list[int]]:
    """The shape to cut a matrix into, and the order of that shape's axes in the packed copy.

    The axis `column` is cut into panels of `width` lanes, and the first of `terms` into blocks of words of `fields`.
    From the outside in, the copy has the panels, the terms, a block's words, a panel's lanes and a word's fields.
    """
    first = terms[0]
    # A convolution's inner loop runs along the channels, so a block of those goes inside its taps.
    block = width if len(terms) > 1 and shape[first] % (width * fields) == 0 else 1
    inner_sizes = {first: (block, fields), column: (width,)}
    sizes: dict[tuple[int, int], Index] = {}  # By an axis and the number of its part, where 0 is the outermost.
    for axis, whole in enumerate(shape):
        inner = inner_sizes.get(axis, ())
        sizes[axis, 0] = whole // math.prod(inner)
        sizes |= {(axis, part): size for part, size in enumerate(inner, 1) if size > 1}
    parts = list(sizes)
    inside = [*((axis, 0) for axis in terms), (first, 1), (column, 1), (first, 2)]
    outside = [part for part in parts if part not in inside]
    return tuple(sizes.values()), [parts.index(part) for part in (*outside, *inside) if part in sizes]


def _packed(
    factor: Node, other: Node, summed: Sequence[int], width: int, fields: int, copies: dict[object, Node]
) -> Node:
    """`factor`, read from a copy that holds one panel after another. A panel has `width` lanes of `fields` terms."""
    base, along = as_factor(factor)
    others = as_factor(other).along.values()
    columns = [axis for axis, label in along.items() if label not in others and label not in summed]
    rows = capacity(tuple(other.shape[label] for label in others if label not in along.values()))
    terms = sorted((axis for axis in along if along[axis] in summed), key=along.__getitem__)
    if len(columns) != 1 or not terms or rows < FEWEST_PACKED_ROWS:
        return factor
    (column,) = columns
    if base.shape[column] % width != 0 or base.shape[terms[0]] % fields != 0:
        return factor
    shape, order = _panel_layout(base.shape, column, terms, width, fields)
    copy = copies.setdefault((base, column, *order), base.reshape(shape).permute(order).apply(Op.CONTIGUOUS))
    panels = copy.permute(inverse_order(order)).reshape(base.shape)
    return TermFactor(panels, along).expanded(factor.shape)


def _before_widening(factor: Node) -> Node:
    """The same view of the narrow values, if `factor` shows values that were widened."""
    base, along = as_factor(factor)
    if base.op is not Op.CAST or base.sources[0].dtype.itemsize >= base.dtype.itemsize:
        return factor
    return TermFactor(base.sources[0], along).expanded(factor.shape)


def pack_factors(
    outputs: Sequence[Node], steady: Container[Node], target: Target, pays: Callable[[Node], bool] = lambda term: True
) -> tuple[list[Node], list[Node]]:
    """Packs the `steady` factor of each product whose other factor is not. Gives the graph, and the packed copies."""
    copies: dict[object, Node] = {}

    def packed(factor: Node, other: Node, node: Node) -> Node:
        narrow, other_narrow = _before_widening(factor), _before_widening(other)
        width, kinds = target.vector_bytes // node.dtype.itemsize, {narrow.dtype, other_narrow.dtype}
        if unit := next((each for each in target.dot_units if {each.left, each.right} == kinds), None):
            words = _packed(narrow, other_narrow, node.arg.axes, width, unit.fields, copies)
            return factor if words is narrow else words.cast(node.dtype)
        base = as_factor(factor).base
        is_widened = base.op is Op.CAST and not is_ready_to_multiply(base, target)
        return _packed(factor, other, node.arg.axes, width, 1, copies) if is_sum(node) and not is_widened else factor

    def pack(node: Node) -> Node:
        if target.has_work_groups or not (is_sum(node) or is_integer_product(node)):
            return node
        if (term := node.sources[0]).op is not Op.MUL or not pays(term):
            return node
        left, right = term.sources
        if left in steady and right not in steady:
            left = packed(left, right, node)
        elif right in steady and left not in steady:
            right = packed(right, left, node)
        return node.with_sources((term.with_sources((left, right)),))

    return mapped(outputs, pack), list(copies.values())


def _steady_nodes(order: Sequence[Node], numbers: Collection[int]) -> set[Node]:
    """The inputs with these `numbers`, views of them, and the integers that are worked out from them alone."""
    steady: set[Node] = set()
    for node in order:
        if node.op is Op.PARAMETER:
            is_steady = node.arg in numbers
        elif node.op in _WHOLE_VIEWS or node.op is Op.CAST:
            is_steady = node.sources[0] in steady
        else:
            is_plain = node.op.kind is Kind.ELEMENTWISE or node.op in (Op.CONSTANT, Op.CONTIGUOUS, Op.REDUCE)
            is_steady = is_plain and node.dtype.is_integer and steady.issuperset(node.sources)
        if is_steady:
            steady.add(node)
    return steady


def packed_inputs(outputs: Sequence[Node], numbers: Collection[int], target: Target) -> tuple[list[Node], list[Node]]:
    """`pack_factors` for a jitted function, where the inputs with these `numbers` are steady: the same in each call."""
    order = topological_order(outputs)
    if any(node.op is Op.ROUND_TO for node in order):
        outputs = simplify(outputs)  # That spells each rounding as casts.
        order = topological_order(outputs)
    sums: list[Node] = []
    if any(map(is_integer_product, order)):
        written, outputs = set(order), mapped(outputs, lambda node: for_dot_unit(node, target))
        order = topological_order(outputs)
        sums = [node for node in order if node.op is Op.REDUCE and node not in written]
    steady = _steady_nodes(order, numbers)

    def pays(term: Node) -> bool:
        """A copy serves every call, so its own sizes must be constants."""
        weights = (as_factor(_before_widening(factor)).base for factor in term.sources if factor in steady)
        return capacity(term.shape) >= FEWEST_PRODUCTS and not any(symbols_in(each.shape) for each in weights)

    # The sums of a weight's columns, which the other factor's zero point is multiplied by, are kept with the copies.
    outputs, copies = pack_factors(outputs, steady, target, pays)
    return outputs, [*copies, *(node for node in sums if node in steady and not symbols_in(node.sources[0].shape))]
