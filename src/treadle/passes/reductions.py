"""Dividing one reduction into two, so that it has work for every core, or a loop to stage its input in."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.estimate import Estimates
from treadle.analysis.rematerialisation import Policy, Rematerialisation
from treadle.analysis.shapes import long_axes
from treadle.ir.index import capacity, low
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Op, Span
from treadle.ir.pattern import Pattern, Rules

LONG_REDUCTION = 1 << 18
"""Terms in all. A reduction this long takes tens of microseconds, which is worth sharing out."""
FEW_OUTPUTS = 4
FEW_ADJACENT_OUTPUTS = 128
"""Outputs that are neighbours in memory fill the lanes of a single task."""
PARTS = 64
"""Fixed, so that a result does not depend on the number of threads."""
SHORTEST_PART = 64

rule = Rules()


def has_opts(node: Node) -> bool:
    """Explicit opts name the axes of a kernel as it was written, so no reduction is divided in a graph with any."""
    return node.op is Op.CONTIGUOUS and node.arg is not None


@rule(Pattern(Op.REDUCE, "x"))
def reduce_in_parts(node: Node, x: Node) -> Node | None:
    """A long reduction with few outputs becomes a partial one, which has work for every core, and a final one."""
    combine, axes, _ = node.arg
    innermost = max(long_axes(x.shape), default=0)
    few = FEW_OUTPUTS if innermost in axes else FEW_ADJACENT_OUTPUTS
    long = [axis for axis in axes if low(x.shape[axis]) >= 2 * PARTS]
    if capacity(x.shape) < LONG_REDUCTION or capacity(node.shape) > few or not long:
        return None
    axis, terms = long[0], capacity(x.shape) // capacity(node.shape)
    size, parts = x.shape[axis], min(PARTS, terms // SHORTEST_PART)
    parts = next((count for count in range(parts, parts // 4, -1) if size % count == 0), parts)
    if parts * capacity(node.shape) <= few:
        return None
    length = size // parts
    cut = x.slice(axis, Span(0, parts * length)).reshape((*x.shape[:axis], parts, length, *x.shape[axis + 1 :]))
    partial = cut.reduce(combine, [each + 1 if each >= axis else each for each in axes]).apply(Op.CONTIGUOUS)
    total = partial.reduce(combine, [axis]).reshape(node.shape)
    rest = x.slice(axis, Span(parts * length, size % parts))
    return total.apply(combine, rest.reduce(combine, axes)) if size % parts != 0 else total


def split_reductions(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    order = topological_order(outputs)
    is_needed = any(node.op is Op.REDUCE and reduce_in_parts(node, *node.sources) for node in order)
    return rule.rewrite(outputs) if is_needed and not any(map(has_opts, order)) else list(outputs)


def _reduces_rows_and_columns(node: Node) -> bool:
    return node.op is Op.REDUCE and len({*long_axes(node.sources[0].shape)[-2:]} & {*node.arg.axes}) == 2


def reduce_rows_first(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    """A reduction over rows and columns leaves no loop to stage a rematerialised value in, so it becomes two."""
    order = topological_order(outputs)
    whole = set(filter(_reduces_rows_and_columns, order))
    if not whole or any(map(has_opts, order)):
        return list(outputs)
    estimates = Estimates(order)
    rematerialisation = Rematerialisation(order, outputs, estimates, policy)
    done: dict[Node, Node] = {}
    for node in order:
        done[node] = node.with_sources(tuple(done[source] for source in node.sources))
        if node in whole and rematerialisation.is_read_by(node) and not estimates.is_contraction(node):
            (term,) = done[node].sources
            rows = term.reduce(node.arg.combine, long_axes(term.shape)[-1:]).apply(Op.CONTIGUOUS)
            done[node] = rows.reduce(node.arg.combine, node.arg.axes)
    return [done[node] for node in outputs]
