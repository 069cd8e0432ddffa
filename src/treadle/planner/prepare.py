"""Rewrites that give fusion a better graph to work on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from treadle.analysis.rematerialisation import Policy, reduce_rows_first
from treadle.ir.dtype import Constant
from treadle.ir.index import capacity
from treadle.ir.node import Node, mapped, pending_order
from treadle.ir.ops import STORED, Kind, Op, Span
from treadle.ir.pattern import Pattern, Rules
from treadle.passes.hoist import prepared_loops
from treadle.passes.simplify import REARRANGING, contract_multiply_adds, simplify
from treadle.passes.sums import exchange_sums
from treadle.planner.emit import fitting_tasks
from treadle.planner.fusion.decisions import MOST_OPS
from treadle.support.recorder import recorder

LONG_REDUCTION = 1 << 18
"""Terms in all. A reduction this long takes tens of microseconds, which is worth sharing out."""
FEW_OUTPUTS = 4
FEW_ADJACENT_OUTPUTS = 128
"""Outputs that are neighbours in memory fill the lanes of a single task."""
PARTS = 64
"""Fixed, so that a result does not depend on the number of threads."""
SHORTEST_PART = 64

_splitting, _isolating, _narrowing = Rules(), Rules(), Rules()


@_splitting(Pattern(Op.REDUCE, "x"))
def reduce_in_parts(node: Node, x: Node) -> Node | None:
    """A long reduction with few outputs becomes a partial one, which has work for every core, and a final one."""
    combine, axes, _ = node.arg
    innermost = max((axis for axis, size in enumerate(x.shape) if size != 1), default=0)
    few = FEW_OUTPUTS if innermost in axes else FEW_ADJACENT_OUTPUTS
    long = [axis for axis in axes if isinstance(size := x.shape[axis], int) and size >= 2 * PARTS]
    if capacity(x.shape) < LONG_REDUCTION or capacity(node.shape) > few or not long:
        return None
    axis, terms = long[0], capacity(x.shape) // capacity(node.shape)
    size, parts = int(x.shape[axis]), min(PARTS, terms // SHORTEST_PART)
    parts = next((count for count in range(parts, parts // 4, -1) if size % count == 0), parts)
    if parts * capacity(node.shape) <= few:
        return None
    length = size // parts
    cut = x.slice(axis, Span(0, parts * length)).reshape((*x.shape[:axis], parts, length, *x.shape[axis + 1 :]))
    partial = cut.reduce(combine, [each + (each >= axis) for each in axes]).apply(Op.CONTIGUOUS)
    total = partial.reduce(combine, [axis]).reshape(node.shape)
    rest = x.slice(axis, Span(parts * length, size % parts))
    return total.apply(combine, rest.reduce(combine, axes)) if size % parts else total


def _fusible(values: Node, aligned: Node | None) -> Iterator[Node]:
    """What the kernel of `values` may read, leaving out what it reaches through `aligned` element for element."""
    pending, seen = [(values, True)], {(values, True)}
    for node, is_aligned in pending:
        if is_aligned and node is aligned:
            continue
        yield node
        if node.op.kind not in STORED:
            keeps = node.op.kind is Kind.ELEMENTWISE or node.op is Op.RESHAPE
            found = [each for source in node.sources if (each := (source, is_aligned and keeps)) not in seen]
            seen.update(found)
            pending += found


@_isolating(Pattern([Op.UPDATE, Op.SCATTER]))
def store_values_that_read_the_base(node: Node) -> Node | None:
    """Otherwise the write could not be made in place, and the whole base would be copied."""
    base, *middle, values = node.sources
    nearby = list(itertools.islice(_fusible(values, None), MOST_OPS))
    if values is base or base not in nearby:
        return None
    same = (each for each in nearby if each.op is Op.SLICE and each.sources[0] is base and each.arg == node.arg)
    if base not in itertools.islice(_fusible(values, next(same, None)), MOST_OPS):
        return None
    return node.with_sources((base, *middle, values.apply(Op.CONTIGUOUS)))


def _before_widening(node: Node) -> Node | None:
    """If `node` is a view of 16-bit floats that were widened to float32, the same view of them as they were."""
    views = []
    while node.op in REARRANGING:
        views.append(node)
        node = node.sources[0]
    if node.op is not Op.CAST or (narrow := node.sources[0]).dtype.arithmetic is not node.dtype:
        return None
    for view in reversed(views):
        narrow = Node(view.op, (narrow,), view.arg, view.shape, narrow.dtype, view.device)
    return narrow


@_narrowing(Pattern(Op.PAD, "x"))
def pad_before_widening(node: Node, x: Node) -> Node | None:
    """pad(widen(x)) = widen(pad(x)), for zeros. The padded copy then has the type that a tensor core takes."""
    if node.arg.fill.value != 0 or (narrow := _before_widening(x)) is None:
        return None
    fill = Constant.of(node.arg.fill.value, narrow.dtype)
    return narrow.apply(Op.PAD, arg=node.arg._replace(fill=fill)).cast(node.dtype)


def _has_opts(node: Node) -> bool:
    return node.op is Op.CONTIGUOUS and node.arg is not None


def _unshared(node: Node, policy: Policy) -> Node:
    """`node` over its own copy of what its kernel computes, so that other readers cannot change that kernel."""
    order = pending_order([node])
    fusion = fitting_tasks(order, [node], policy)[0].fusion
    copies: dict[Node, Node] = {}
    for each in order:
        if each is node or any(use.stage.kernel.node is node for use in fusion.computed.get(each, ())):
            copies[each] = Node(each.op, tuple(map(copies.__getitem__, each.sources)), each.arg, *each.type)
        else:
            copies[each] = each if each.op is Op.PARAMETER else each.apply(Op.CONTIGUOUS)
    return copies[node]


def prepared(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    """In order: simplifying shows which writes read their base; contraction must see every reader of a product."""
    outputs = recorder.passed("simplify", simplify(outputs))
    if (hoisted := prepared_loops(outputs, policy.target)) != outputs:
        outputs = recorder.passed("hoist from loops", simplify(hoisted))
    if policy.level and (exchanged := exchange_sums(outputs)) != outputs:
        outputs = recorder.passed("exchange sums", simplify(exchanged))
    if policy.target.matrix_units and (narrowed := _narrowing.rewrite(outputs)) != outputs:
        outputs = recorder.passed("pad before widening", simplify(narrowed))
    order = pending_order(outputs)
    # Explicit opts name the axes of the kernel as it was written.
    has_opts = any(map(_has_opts, order))
    if policy.level and not has_opts and (divided := reduce_rows_first(outputs, policy)) != outputs:
        order = pending_order(outputs := recorder.passed("reduce rows first", simplify(divided)))
    if not has_opts and any(node.op is Op.REDUCE and reduce_in_parts(node, *node.sources) for node in order):
        outputs = recorder.passed("split reductions", simplify(_splitting.rewrite(outputs)))
    if any(node.op in (Op.UPDATE, Op.SCATTER) for node in order):
        outputs = recorder.passed("isolate writes", _isolating.rewrite(outputs))
    if has_opts:
        outputs = mapped(outputs, lambda node: _unshared(node, policy) if _has_opts(node) else node)
        recorder.passed("isolate opts", outputs)
    return recorder.passed("form FMAs", contract_multiply_adds(outputs))
