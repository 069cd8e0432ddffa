"""Whether the pieces of a concatenation are best computed together, as the outputs of a butterfly are."""

from __future__ import annotations

from treadle.analysis.estimate import MOST_OPS
from treadle.ir.node import Node
from treadle.ir.ops import Kind, Op

MOST_JOINT_PIECES = 16
"""Each is held in a register until all are stored."""


def _aligned_work(piece: Node) -> set[Node]:
    """The nearest elementwise ops and gathers that `piece` reads element for element."""
    found: set[Node] = set()
    pending = [piece]
    for node in pending:
        if node in found or len(found) >= MOST_OPS:
            continue
        if node.op.kind is Kind.ELEMENTWISE or node.op is Op.GATHER:
            found.add(node)
        if node.op.kind is Kind.ELEMENTWISE or node.op is Op.RESHAPE:
            pending += node.sources
    return found


def pieces_share_work(concatenation: Node) -> bool:
    first, *others = concatenation.sources
    if len(concatenation.sources) > MOST_JOINT_PIECES or any(piece.shape != first.shape for piece in others):
        return False
    work = _aligned_work(first)
    return all(not work.isdisjoint(_aligned_work(piece)) for piece in others)
