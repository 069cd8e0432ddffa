"""Dividing one reduction into two, so that it has work for every core, or a loop to stage its input in."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.contractions import are_crossed, as_factor, term_operands
from treadle.analysis.estimate import Estimates
from treadle.analysis.policy import Policy
from treadle.analysis.rematerialisation import Rematerialisation
from treadle.analysis.shapes import long_axes
from treadle.ir.index import ceil_divide, low, product
from treadle.ir.node import Node, mapped, topological_order
from treadle.ir.ops import Op, Span
from treadle.ir.shape import capacity
from treadle.passes.rewriting import has_opts, rebuilt, split_axis

LONG_REDUCTION = 1 << 18
"""Terms in all. A reduction this long takes tens of microseconds, which is worth sharing out."""
LONG_TASK = 1 << 16
"""Terms in one task. A shorter one takes little longer than a second kernel would."""
ADJACENT_OUTPUTS = 64
"""Outputs that are neighbours in memory fill the lanes of a single task."""
PARTS = 64
"""The most parts that a sum is cut into, unless the threads need more to have two each."""
SHORTEST_PART = 64
"""Terms. Each part leaves a partial result, which the final reduction must read."""


def _has_lanes_of_outputs(node: Node) -> bool:
    """Whether a task holds neighbouring outputs in its lanes, and not neighbouring terms of one output."""
    operands = term_operands(node) or list(node.sources)
    if are_crossed(node, operands):
        return True
    axis = max(map(as_factor, operands), key=lambda factor: capacity(factor.base.shape)).innermost
    return axis is not None and axis not in node.arg.axes


def _wanted_parts(node: Node, threads: int) -> int:
    """Into how many parts to cut each of a reduction's sums. With 1, its outputs alone keep the threads busy."""
    shape, outputs = node.sources[0].shape, capacity(node.shape)
    if capacity(shape) < LONG_REDUCTION or outputs > threads * ADJACENT_OUTPUTS:
        return 1
    tasks = int(ceil_divide(outputs, ADJACENT_OUTPUTS)) if _has_lanes_of_outputs(node) else outputs
    if tasks > 2 * threads or capacity(shape) < tasks * LONG_TASK:
        return 1
    wanted_tasks, terms = max(4 * PARTS, 8 * threads), capacity(shape) // outputs
    return min(max(PARTS, 2 * threads), wanted_tasks // tasks, terms // SHORTEST_PART)


def _in_parts(node: Node, threads: int) -> Node:
    """A long reduction with few outputs becomes a partial one, which has work for every core, and a final one."""
    (x,), (combine, axes, _) = node.sources, node.arg
    parts = _wanted_parts(node, threads)
    long = [axis for axis in axes if low(x.shape[axis]) >= 2 * max(parts, PARTS)]
    if parts < 2 or not long:
        return node
    rows = [axis for axis in axes if axis < long[0]]
    if low(product(x.shape[axis] for axis in rows)) >= 2 * threads and long[0] == len(x.shape) - 1:
        # The rows are parts already. Cutting each of them would leave only short runs of memory.
        return x.reduce(combine, long).apply(Op.CONTIGUOUS).reduce(combine, rows)
    axis, size = long[0], x.shape[long[0]]
    # A number of parts that divides the axis leaves no rest to reduce by itself.
    parts = next((count for count in range(parts, max(parts // 4, 1), -1) if size % count == 0), parts)
    length = size // parts
    cut = split_axis(x.slice(axis, Span(0, parts * length)), axis, parts, length)
    partial = cut.reduce(combine, [each + 1 if each >= axis else each for each in axes]).apply(Op.CONTIGUOUS)
    total = partial.reduce(combine, [axis]).reshape(node.shape)
    if size % parts == 0:
        return total
    rest = x.slice(axis, Span(parts * length, size % parts))
    return total.apply(combine, rest.reduce(combine, axes))


def split_reductions(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    order, threads = topological_order(outputs), max(policy.target.threads, 2)
    is_needed = any(node.op is Op.REDUCE and _wanted_parts(node, threads) > 1 for node in order)
    if not is_needed or any(map(has_opts, order)):
        return list(outputs)
    return mapped(outputs, lambda node: _in_parts(node, threads) if node.op is Op.REDUCE else node)


def _reduces_rows_and_columns(node: Node) -> bool:
    return node.op is Op.REDUCE and len({*long_axes(node.sources[0].shape)[-2:]} & {*node.arg.axes}) == 2


def reduce_rows_first(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    """A reduction over rows and columns leaves no loop to stage a rematerialised value in, so it becomes two."""
    order = topological_order(outputs)
    whole = set(filter(_reduces_rows_and_columns, order))
    if not whole or any(map(has_opts, order)):
        return list(outputs)
    estimates = Estimates(order, policy.target)
    rematerialisation = Rematerialisation(order, outputs, estimates, policy)
    done: dict[Node, Node] = {}
    for node in order:
        done[node] = rebuilt(node, done)
        if node in whole and rematerialisation.is_read_by(node) and not estimates.is_contraction(node):
            (term,) = done[node].sources
            rows = term.reduce(node.arg.combine, long_axes(term.shape)[-1:]).apply(Op.CONTIGUOUS)
            done[node] = rows.reduce(node.arg.combine, node.arg.axes)
    return [done[node] for node in outputs]
