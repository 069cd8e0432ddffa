"""Cutting a graph where a size depends on data. What follows can be laid out only once that size has been read."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.graph import Graph
from treadle.ir.node import Node, parameter, substituted, topological_order
from treadle.ir.ops import Kind, Op

_NOT_HANDED_ON = (Kind.LEAF, Kind.VIEW, Kind.IDENTITY, Kind.CALL)
"""These have no memory of their own, or are cheaper to make again from their sources."""


def handed_on(early: set[Node], later: Sequence[Node]) -> list[Node]:
    """The last values among `early` that computing `later` needs."""
    found: dict[Node, None] = {}
    pending, seen = list(later), set(later)
    for node in pending:
        is_broadcast = any(source.op is Op.EXPAND for source in node.sources) and len(node.sources) == 1
        if node in early and node.op.kind not in _NOT_HANDED_ON and not is_broadcast:
            found[node] = None
            continue
        pending += [source for source in dict.fromkeys(node.sources) if source not in seen]
        seen.update(node.sources)
    return list(found)


def cut_at_sizes(graph: Graph, count: int) -> list[Graph]:
    """The last `count` outputs of `graph` are sizes. Gives a graph for each, and then one for the other outputs.

    A size's graph gives that size, and then the values that later graphs need. These become further inputs of those.
    """
    if not count:
        return [graph]
    inputs, outputs = graph.opened()
    remaining, pieces = [*outputs[-count:], *outputs[:-count]], []
    for _ in range(count):
        size, *remaining = remaining
        handed = handed_on(set(topological_order([size])), remaining)
        pieces.append(graph.changed(inputs, [size, *handed]))
        first = max((node.arg for node in inputs), default=-1) + 1
        stand_ins = {node: parameter(*node.type, number) for number, node in enumerate(handed, first)}
        inputs, remaining = [*inputs, *stand_ins.values()], substituted(remaining, stand_ins)
    return [*pieces, graph.changed(inputs, remaining)]
