"""Removing AFTER, which has done its work once the order of nodes is settled and equal ones are no longer merged."""

from __future__ import annotations

from treadle.ir.node import Node, Outputs, topological_order
from treadle.ir.ops import Op


def settle_order(outputs: Outputs) -> Outputs:
    """The graph without AFTER, in the order that it had. Kernels run in the order of their nodes."""
    if not any(node.op is Op.AFTER for node in outputs.order):
        return outputs
    done: dict[Node, Node] = {}
    for node in outputs.order:
        sources = tuple(done[source] for source in node.sources)
        done[node] = sources[0] if node.op is Op.AFTER else node.with_sources(sources)
    settled = Outputs(done[node] for node in outputs)
    needed = set(topological_order(settled))
    settled.order = [node for node in dict.fromkeys(done.values()) if node in needed]
    return settled
