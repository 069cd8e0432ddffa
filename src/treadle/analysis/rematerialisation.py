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
from treadle.support.traversal import postorder

WIDENING = 2
"""A result this many times larger than its factors costs more to store than they cost to read again."""
NORMALISED_WIDENING = 1
"""As `WIDENING`, for one whose rows are reduced on its way to another contraction, as a softmax between two products
does. Stored, it would be written and read several times."""
LONG_WIDENING = 8
"""As `WIDENING`, for a plain chain with more than `RECOMPUTED_TERMS` terms. Beside their work, storing costs less than
packing the factors for each tile of rows, so the chain is fused only to save much memory."""
RECOMPUTED_WIDENING = 4
"""As `WIDENING`, for a contraction that several kernels would each compute."""
RECOMPUTED_TERMS = 256
"""With more terms in each element, computing it again for every reader costs too much time for the memory saved."""
MOST_ORIGINS = 4
"""Contractions that one rematerialised node may be made from. Its kernel computes a tile of each."""


class Rows(NamedTuple):
    """What a reduction runs along: these axes of a value of this shape, which is made from the contraction `origin`."""

    origin: Node
    shape: Shape
    axes: frozenset[int]


class Rematerialisation:
    """A node is rematerialised if it is an elementwise function of a contraction that is computed where it is read."""

    def __init__(self, order: Sequence[Node], outputs: Sequence[Node], estimates: Estimates, policy: Policy) -> None:
        self._estimates, self._policy = estimates, policy
        self._reached: dict[Node, frozenset[Node]] = {}
        """For each node, the wide contractions that lead to it through elementwise work and rearranging views."""
        self._escaped = set(policy.refused)
        """The contractions that lead to something which must be stored, or which cannot be computed by tiles."""
        self._readers: Counter[Node] = Counter()
        """How many other contractions read each wide one."""
        self._reduced: set[Node] = set()
        """Those that another kind of reduction reads."""
        self._masked: set[Node] = set()
        """The nodes that follow a mask on the indices, and the contractions that those are made from."""
        candidates = self._follow_contractions(order, set(outputs))
        shared = (node for node, count in self._readers.items() if count > 1)
        narrow = {node for node in candidates if not self._is_wide(node, self._least_widening(node))}
        self._barred = self._escaped | narrow | {node for node in shared if not self._is_recomputed(node)}
        """The wide contractions that are stored after all."""
        self.origins = {
            node: own
            for node, found in self._reached.items()
            if (own := {each for each in found - self._barred if estimates[each].size == estimates[node].size})
        }
        """For each rematerialised node, the contractions that it is made from."""

    def _follow_contractions(self, order: Sequence[Node], outputs: set[Node]) -> list[Node]:
        """Notes what becomes of each contraction that may be wide enough, and gives those."""
        reached, candidates = self._reached, list[Node]()
        for node in order:
            if node.op is not Op.REDUCE and reached.keys().isdisjoint(node.sources):
                continue
            found = frozenset().union(*(reached[source] for source in node.sources if source in reached))
            if node.op is Op.REDUCE and self._estimates.is_contraction(node):
                self._readers.update(found)
                found = frozenset([node] if self._policy.pcontig and self._is_wide(node, NORMALISED_WIDENING) else ())
                candidates += found
            elif node.op is Op.REDUCE:
                self._reduced |= found
                found = frozenset()
            breaks_tiles = node.op.kind is Kind.VIEW and node.op not in (Op.RESHAPE, Op.PERMUTE, Op.EXPAND)
            if node in outputs or node.op.kind in STORED or breaks_tiles or len(found) > MOST_ORIGINS:
                self._escaped |= found
            elif found:
                reached[node] = found
                if node.op is not Op.REDUCE and self._follows_mask(node):
                    self._masked.update((node, *found))
        return candidates

    def _is_made_of_indices(self, condition: Node) -> bool:
        """Only such a mask lets tiles be skipped. One that reads a tensor, such as a row's label, does not."""
        synthetic = self._estimates.synthetic
        return synthetic.issuperset(postorder([condition], lambda node: node.sources if node in synthetic else ()))

    def _follows_mask(self, node: Node) -> bool:
        if node.op is Op.WHERE and self._is_made_of_indices(node.sources[0]):
            return True
        return not self._masked.isdisjoint(node.sources)

    def _widening(self, node: Node) -> float:
        """How many times larger a contraction is than its factors."""
        read = sum(self._estimates[each].distinct for each in self._estimates.operands(node))
        return self._estimates[node].size / read

    def _bytes(self, node: Node) -> int:
        return self._estimates[node].size * node.dtype.itemsize

    def _terms(self, node: Node) -> int:
        return self._estimates[node.sources[0]].size // self._estimates[node].size

    def _least_widening(self, node: Node) -> int:
        if node in self._masked and self._readers[node]:
            return NORMALISED_WIDENING
        if node in self._reduced:
            return NORMALISED_WIDENING if self._readers[node] else WIDENING
        return LONG_WIDENING if self._terms(node) > RECOMPUTED_TERMS else WIDENING

    def _is_wide(self, node: Node, widening: int) -> bool:
        is_large = not self._estimates.costs.fits_staging(self._bytes(node))
        return self._policy.pcontig == 2 or (is_large and self._widening(node) >= widening)

    def _is_recomputed(self, node: Node) -> bool:
        """Whether a wide contraction is worth computing once in each of several kernels."""
        if self._terms(node) > RECOMPUTED_TERMS:
            return False
        if node in self._masked:  # The tiles that are skipped make up for those that are repeated.
            return self._widening(node) >= NORMALISED_WIDENING
        if self._policy.pcontig == 2:
            return self._widening(node) > 1
        return self._estimates.costs.reaches_memory(self._bytes(node)) and self._widening(node) >= RECOMPUTED_WIDENING

    def refusal(self, contraction: Node) -> Reason | None:
        """Why a contraction is not rematerialised, if it is not."""
        if not self._policy.pcontig:
            return Reason.PCONTIG
        if not self._is_wide(contraction, least := self._least_widening(contraction)):
            return Reason.NARROW if self._widening(contraction) < least else Reason.FITS_IN_CACHE
        if contraction in self._escaped:
            return Reason.LONG_ROWS if contraction in self._policy.refused else Reason.ESCAPES
        return Reason.NOT_WORTH_REPEATING if contraction in self._barred else None

    def is_read_by(self, reduction: Node) -> bool:
        """Whether the term of `reduction` is made from a rematerialised contraction."""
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
