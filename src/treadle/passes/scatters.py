"""Cutting a long scatter to few places into parts, so that many cores can share it."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.policy import Policy
from treadle.ir.index import high, likely, product
from treadle.ir.node import Node, mapped, topological_order, with_size
from treadle.ir.ops import Op, Scattering, Span, identity_of
from treadle.passes.rewriting import split_axis
from treadle.targets.target import Target

LONG_SCATTER = 1 << 16
"""Values. Scattering this many takes tens of microseconds, which is worth sharing out."""
CPU_CHAINS, GPU_CHAINS = 64, 1 << 16
"""How many independent walks over the positions are wanted. Fixed, so that no result depends on the threads."""
CPU_RUN_BYTES = 256
"""The least piece of a row that is worth a core of its own."""
VALUES_PER_COPY = 4
"""Each element of a private copy is filled and read again, which this many values must pay for."""
SHORTEST_PART = 64
"""Values in one part, however few places they go to."""


def _parts(node: Node, target: Target) -> int:
    """Into how many parts to cut the values of `node`: a power of two, or 1 if it is best left whole."""
    if node.op is not Op.SCATTER or node.arg.combine is None or node.dtype.arithmetic is not node.dtype:
        return 1
    if node.arg.combine is Op.MUL and node.dtype.is_float:
        return 1  # A part may overflow where the whole, which has met a zero, does not.
    shape, axis = node.sources[2].shape, node.arg.axis
    if likely(product(shape)) < LONG_SCATTER:
        return 1
    before, after = (max(likely(product(part)), 1) for part in (shape[:axis], shape[axis + 1 :]))
    if target.has_work_groups:
        wanted = GPU_CHAINS // (before * after)
    else:
        wanted = CPU_CHAINS // (before * max(after * node.dtype.itemsize // CPU_RUN_BYTES, 1))
    affordable = likely(shape[axis]) // max(VALUES_PER_COPY * high(node.shape[axis]), SHORTEST_PART)
    return 1 << (max(min(wanted, affordable), 1).bit_length() - 1)


def _in_parts(node: Node, parts: int) -> Node:
    """Each part of the values goes to a private copy, and the copies are combined in a fixed order."""
    if parts == 1:
        return node
    (base, positions, values), (combine, axis) = node.sources, node.arg
    length, rest = values.shape[axis] // parts, values.shape[axis] % parts
    positions = positions.expand(with_size(positions.shape, axis, values.shape[axis]))

    def cut(whole: Node) -> Node:
        return split_axis(whole.slice(axis, Span(0, parts * length)), axis, parts, length)

    shape = (*base.shape[:axis], parts, *base.shape[axis:])
    copies = Node.constant(identity_of(combine, node.dtype).value, shape, node.dtype, node.device)
    copies = copies.apply(Op.SCATTER, cut(positions), cut(values), arg=Scattering(combine, axis + 1))
    total = base.apply(combine, copies.reduce(combine, [axis]).reshape(base.shape))
    if rest == 0:
        return total
    last = Span(parts * length, rest)
    return total.apply(Op.SCATTER, positions.slice(axis, last), values.slice(axis, last), arg=node.arg)


def split_scatters(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    if all(_parts(node, policy.target) == 1 for node in topological_order(outputs)):
        return list(outputs)
    return mapped(outputs, lambda node: _in_parts(node, _parts(node, policy.target)))
