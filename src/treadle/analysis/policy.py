"""What the passes and the planner decide by, besides the graph."""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir.node import Node
from treadle.targets.target import Target


class Policy(NamedTuple):
    target: Target
    pcontig: int
    """The setting PCONTIG: 0 rematerialises no contraction, 1 those for which it pays, and 2 all that it can."""
    allreduce: str = "auto"
    """The setting ALLREDUCE."""
    refused: frozenset[Node] = frozenset()
    """Contractions to store, however large they are."""
    isolated: frozenset[Node] = frozenset()
    """The roots of kernels that are to stage no reduction over a rematerialised value."""
