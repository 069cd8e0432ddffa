"""What computed nodes were made from, kept without keeping anything alive.

Computing drops a node's sources. A gradient that met such a node could not tell an unrelated value from one whose
contribution is lost, so the node keeps a trail for each source in `made_from`. Trails outlive their nodes, and those of
dead nodes are merged from time to time.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import TypeAlias

from treadle.ir.node import Node
from treadle.support.traversal import postorder

LEAST_COMPACTED = 1024
MOST_MERGED = 4096
"""A dead node with more live ancestors stays, so that merging takes linear time."""


class Trail(weakref.ref[Node]):
    """Stands for a node that something was made from."""

    __slots__ = ("made_from",)
    made_from: Trails
    # A plain reference hashes as its node did, and the nodes of a loop take one address in turn.
    __hash__, __eq__ = object.__hash__, object.__eq__


Trails: TypeAlias = tuple[Trail, ...] | frozenset[Trail]


class _Gone:
    """What a junction refers to."""


class History:
    def __init__(self) -> None:
        self._trails: list[Trail] = []
        """Those that may yet be shortened, sources first."""
        self._limit = LEAST_COMPACTED

    def trail(self, node: Node) -> Trail:
        node.trail = node.trail or self._listed(Trail(node), node.made_from)
        return node.trail

    def trails(self, nodes: Iterable[Node]) -> Trails:
        return tuple([node.trail or self.trail(node) for node in nodes])

    def junction(self, sources: Trails) -> Trail:
        """The trail of a dead node that was made from `sources`."""
        return self._listed(Trail(_Gone()), sources)  # type: ignore[arg-type]

    def _listed(self, trail: Trail, made_from: Trails) -> Trail:
        trail.made_from = made_from
        if made_from:
            self._trails.append(trail)
            if len(self._trails) >= self._limit:
                self._compact()
        return trail

    def remember(self, nodes: Iterable[Node]) -> None:
        """Notes the sources of `nodes`, and of all before them, such as a clone, that have not been noted yet."""
        self.note(postorder(nodes, _unknown_sources))

    def note(self, order: Iterable[Node]) -> None:
        """As `remember`, where whatever is still to be noted is in `order`, sources first."""
        for node in order:
            if sources := _unknown_sources(node):
                node.made_from = self.trails(sources)
                if node.trail:
                    node.trail.made_from = node.made_from

    def _compact(self) -> None:
        kept = []
        distinct: dict[Trails, Trails] = {}

        # The steps of a loop have the same live ancestors, so most unions have been taken before.
        @functools.cache
        def union(*parts: Trails) -> Trails:
            found = frozenset[Trail]().union(*parts)
            return distinct.setdefault(found, found)

        for trail in self._trails:
            sources = trail.made_from
            parts = [(each,) if each() or len(each.made_from) > MOST_MERGED else each.made_from for each in sources]
            trail.made_from = union(*parts)
            if node := trail():
                node.made_from = trail.made_from
                kept.append(trail)
        self._trails, self._limit = kept, 2 * len(kept) + LEAST_COMPACTED

    def may_be_ancestors(self, nodes: Iterable[Node]) -> bool:
        """Whether anything was computed from one of `nodes`. It is quick, and false for weights just updated."""
        return any(node.trail for node in nodes)

    def ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """The live nodes that a gradient could have reached from `nodes`, had their sources been kept."""
        starts = [source for node in nodes for source in node.made_from]
        return {node for each in postorder(starts, lambda each: each.made_from) if (node := each())}


def _unknown_sources(node: Node) -> tuple[Node, ...]:
    return () if not node.sources or node.made_from else node.differentiable_sources


history = History()
