"""Forming fused multiply-adds.

This is decided on the graph, so that a value which several kernels recompute is the same in all of them.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Op
from treadle.passes.rewriting import reader_counts
from treadle.support.recorder import recorder


def contract_multiply_adds(outputs: Sequence[Node]) -> list[Node]:
    """a * b + c becomes an FMA where nothing else reads the product."""
    order = topological_order(outputs)
    readers = reader_counts(order, outputs)
    done: dict[Node, Node] = {}
    for node in recorder.attributed(order):
        sources = tuple(map(done.__getitem__, node.sources))
        is_addition = node.op is Op.ADD and node.dtype.is_float and node.dtype.itemsize > 2
        if is_addition and (products := [each for each in node.sources if each.op is Op.MUL and readers[each] == 1]):
            product, addend = sources if products[0] is node.sources[0] else reversed(sources)
            left, right = product.sources
            done[node] = left.apply(Op.FMA, right, addend)
        else:
            done[node] = node.with_sources(sources)
    return [done[node] for node in outputs]
