"""What computed nodes were made from, kept without keeping anything alive.

Computing drops a node's sources. A gradient that met such a node could not tell an unrelated value from one whose
contribution is lost, so the edges are remembered here, and those through dead nodes are merged from time to time.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from typing import TypeAlias

from treadle.ir.graph import Node
from treadle.support.traversal import postorder

Reference: TypeAlias = "weakref.ref[Node]"

LEAST_COMPACTED = 1024
MOST_MERGED = 4096
"""A dead node with more live ancestors stays, so that merging takes linear time."""


def references(nodes: Iterable[Node]) -> tuple[Reference, ...]:
    found = tuple(map(weakref.ref, nodes))
    hash(found)  # A reference remembers its hash, which it can no longer find once its node is dead.
    return found


class History:
    def __init__(self) -> None:
        self._edges: dict[Reference, Collection[Reference]] = {}
        """Sources come before the nodes that are made from them."""
        self._sources: set[Reference] = set()
        self._limit = LEAST_COMPACTED

    def remember(self, nodes: Iterable[Node]) -> None:
        """Notes the sources of `nodes`, and of all before them, such as a clone, that have not been noted yet."""
        for node in postorder(nodes, self._unknown_sources):
            if sources := self._unknown_sources(node):
                self.link(node, references(sources))

    def _unknown_sources(self, node: Node) -> tuple[Node, ...]:
        return () if not node.sources or weakref.ref(node) in self._edges else node.differentiable_sources

    def link(self, node: Node, sources: Collection[Reference]) -> None:
        if len(self._edges) >= self._limit:
            self._compact()
        self._sources.update(sources)
        self._edges[weakref.ref(node)] = sources

    def _compact(self) -> None:
        kept: dict[Reference, Collection[Reference]] = {}
        merged: dict[Reference, Collection[Reference]] = {}
        for node, sources in self._edges.items():
            found: set[Reference] = set()
            for source in sources:
                found.update(merged.get(source) or ([source] if source() or source in kept else ()))
            if found:
                (kept if node() or len(found) > MOST_MERGED else merged)[node] = found
        self._edges, self._limit = kept, 2 * len(kept) + LEAST_COMPACTED
        self._sources = set().union(*kept.values())

    def may_be_ancestors(self, nodes: Iterable[Node]) -> bool:
        """Whether anything was computed from one of `nodes`. It is quick, and false for weights just updated."""
        return not self._sources.isdisjoint(map(weakref.ref, nodes))

    def ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """The live nodes that a gradient could have reached from `nodes`, had their sources been kept."""
        starts = [source for node in nodes for source in self._edges.get(weakref.ref(node), ())]
        return {node for each in postorder(starts, lambda each: self._edges.get(each, ())) if (node := each())}


history = History()
