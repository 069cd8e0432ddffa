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
    """One kernel then reads that input in one pass, and not some of each row in every pass."""
    first, *others = own = [estimates[piece] for piece in pieces]
    if len(pieces) > MOST_JOINT_READERS or any(each.owns_reduction for each in own):
        return False
    return bool(first.inputs.intersection(*(each.inputs for each in others)))


def _are_interleaved(concatenation: Node, estimates: Estimates) -> bool:
    """Whether the pieces take turns element by element, so that a kernel for each would write to every cache line."""
    pieces = concatenation.sources
    return product(pieces[0].shape[concatenation.arg :]) == 1 and not any(
        estimates[each].owns_reduction for each in pieces
    )


def pieces_share_work(concatenation: Node, estimates: Estimates) -> bool:
    first, *others = concatenation.sources
    if len(concatenation.sources) > MOST_JOINT_PIECES or any(piece.shape != first.shape for piece in others):
        return False
    if _are_interleaved(concatenation, estimates) or _read_the_same_input(concatenation.sources, estimates):
        return True
    # Two pieces may share nothing, and each share with a third, as the real and imaginary parts of a butterfly do.
    work, apart = _aligned_work(first), [*map(_aligned_work, others)]
    while joined := [each for each in apart if not work.isdisjoint(each)]:
        apart = [each for each in apart if work.isdisjoint(each)]
        work = work.union(*joined)
    return not apart
