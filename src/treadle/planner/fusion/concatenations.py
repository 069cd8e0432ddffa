"""Whether the pieces of a concatenation are best computed together, as the outputs of a butterfly are."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.analysis.estimate import MOST_OPS, Estimates
from treadle.ir.index import product
from treadle.ir.node import Node
from treadle.ir.ops import Kind, Op

MOST_JOINT_PIECES = 16
"""Each is held in a register until all are stored."""
MOST_JOINT_READERS = 4
"""Each piece may read its own part of an input, and the hardware prefetches only so many streams."""


def _aligned_work(piece: Node) -> set[Node]:
    """The nearest elementwise ops, gathers and slices that `piece` reads element for element."""
    found: set[Node] = set()
    pending = [piece]
    for node in pending:
        if node in found or len(found) >= MOST_OPS:
            continue
        if node.op.kind is Kind.ELEMENTWISE or node.op in (Op.GATHER, Op.SLICE):
            found.add(node)
        if node.op.kind is Kind.ELEMENTWISE or node.op is Op.RESHAPE:
            pending += node.sources
    return found


def _read_the_same_input(pieces: Sequence[Node], estimates: Estimates) -> bool:
    """Whether a few pieces share an input. One kernel then reads it in one pass, and not a part of it in each."""
    if len(pieces) > MOST_JOINT_READERS:
        return False
    first, *others = (estimates[piece].inputs for piece in pieces)
    return bool(first.intersection(*others))


def _are_interleaved(concatenation: Node) -> bool:
    """Whether the pieces take turns element by element, so that a kernel for each would write to every cache line."""
    return product(concatenation.sources[0].shape[concatenation.arg :]) == 1


def pieces_share_work(concatenation: Node, estimates: Estimates) -> bool:
    pieces = concatenation.sources
    first, *others = pieces
    if len(pieces) > MOST_JOINT_PIECES or any(piece.shape != first.shape for piece in others):
        return False
    has_reduction = any(estimates[piece].owns_reduction for piece in pieces)
    if not has_reduction and (_are_interleaved(concatenation) or _read_the_same_input(pieces, estimates)):
        return True
    # Two pieces may share nothing, and each share with a third, as the real and imaginary parts of a butterfly do.
    work, apart = _aligned_work(first), [*map(_aligned_work, others)]
    while joined := [each for each in apart if not work.isdisjoint(each)]:
        apart = [each for each in apart if work.isdisjoint(each)]
        work = work.union(*joined)
    return not apart
