"""Which large intermediates need never reach memory: contractions far larger than their factors, and what follows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from treadle.analysis.contractions import as_factor
from treadle.analysis.estimate import Estimates
from treadle.analysis.policy import Policy
from treadle.analysis.reasons import Reason
from treadle.ir.index import Shape
from treadle.ir.node import Node
from treadle.ir.ops import STORED, Kind, Op

WIDENING = 2
"""A result this many times larger than its factors costs more to store than they cost to read again."""
RECOMPUTED_WIDENING = 4
RECOMPUTED_TERMS = 256
"""With more terms in each element, computing it again for every reader costs too much time for the memory saved."""
MOST_ORIGINS = 4


class Rows(NamedTuple):
    """What a reduction runs along: these axes of a value of this shape, which is made from the contraction `origin`."""

    origin: Node
    shape: Shape
    axes: frozenset[int]


class Rematerialisation:
    """A node is rematerialised if it is an elementwise function of a contraction that is computed where it is read."""

    def __init__(self, order: Sequence[Node], outputs: Sequence[Node], estimates: Estimates, policy: Policy) -> None:
        self._estimates, self._policy = estimates, policy
        origins: dict[Node, frozenset[Node]] = {}
        readers: Counter[Node] = Counter()
        barred, returned = set(policy.refused), set(outputs)
        for node in order:
            if node.op is not Op.REDUCE and origins.keys().isdisjoint(node.sources):
                continue
            found = frozenset().union(*(origins[source] for source in node.sources if source in origins))
            if node.op is Op.REDUCE and estimates.is_contraction(node):
                readers.update(found)
                found = frozenset([node] if policy.pcontig and self._is_wide(node) else ())
            elif node.op is Op.REDUCE:
                found = frozenset()
            is_rearranged = node.op.kind is not Kind.VIEW or node.op in (Op.RESHAPE, Op.PERMUTE, Op.EXPAND)
            if node in returned or node.op.kind in STORED or not is_rearranged or len(found) > MOST_ORIGINS:
                barred |= found
            elif found:
                origins[node] = found
        self._escaped = frozenset(barred)
        barred.update(node for node, count in readers.items() if count > 1 and not self._is_recomputed(node))
        self._reached, self._barred = origins, barred
        self.origins = {
            node: own
            for node, found in origins.items()
            if (own := {each for each in found - barred if estimates[each].size == estimates[node].size})
        }

    def _widening(self, node: Node) -> float:
        return self._estimates[node].size / sum(
            self._estimates[each].distinct for each in self._estimates.operands(node)
        )

    def _bytes(self, node: Node) -> int:
        return self._estimates[node].size * node.dtype.itemsize

    def _is_wide(self, node: Node) -> bool:
        is_large = not self._estimates.costs.fits_staging(self._bytes(node))
        return self._policy.pcontig == 2 or (is_large and self._widening(node) >= WIDENING)

    def _is_recomputed(self, node: Node) -> bool:
        terms = self._estimates[node.sources[0]].size // self._estimates[node].size
        is_huge = (
            self._estimates.costs.reaches_memory(self._bytes(node)) and self._widening(node) >= RECOMPUTED_WIDENING
        )
        return terms <= RECOMPUTED_TERMS and (is_huge or (self._policy.pcontig == 2 and self._widening(node) > 1))

    def refusal(self, contraction: Node) -> Reason | None:
        """Why a contraction is not rematerialised, if it is not."""
        if not self._policy.pcontig:
            return Reason.PCONTIG
        if not self._is_wide(contraction):
            return Reason.NARROW if self._widening(contraction) < WIDENING else Reason.FITS_IN_CACHE
        if contraction in self._escaped:
            return Reason.LONG_ROWS if contraction in self._policy.refused else Reason.ESCAPES
        return Reason.NOT_WORTH_REPEATING if contraction in self._barred else None

    def is_read_by(self, reduction: Node) -> bool:
        return not self._reached.get(reduction.sources[0], frozenset()) <= self._barred

    def rows_of(self, reduction: Node) -> set[Rows]:
        """Reductions along the same rows can share a kernel, which then computes each tile once for them all."""
        rows: set[Rows] = set()
        if self.is_read_by(reduction):
            for base, along in map(as_factor, self._estimates.operands(reduction) or reduction.sources):
                axes = frozenset(axis for axis, label in along.items() if label in reduction.arg.axes)
                rows.update(Rows(origin, base.shape, axes) for origin in self.origins.get(base, ()))
        return rows

    def may_repeat(self, node: Node) -> bool:
        """Whether several kernels may each compute the node."""
        return all(map(self._is_recomputed, self.origins[node]))
