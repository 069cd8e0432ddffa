"""Values as a frozen graph for a pass to read, and the way back for the nodes that the pass makes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from treadle.ir.node import Node
from treadle.ir.ops import Op
from treadle.lazy.value import Value, pending_sources
from treadle.support.traversal import postorder


class Snapshot:
    """A value has one node, and thawing that node gives the very same value."""

    def __init__(self) -> None:
        self.nodes: dict[Value, Node] = {}
        self._values: dict[Node, Value] = {}

    def copy(self) -> Snapshot:
        other = Snapshot()
        other.nodes, other._values = self.nodes.copy(), self._values.copy()
        return other

    def __contains__(self, node: Node) -> bool:
        return node in self._values

    def _paired(self, value: Value, node: Node) -> Node:
        self.nodes[value], self._values[node] = node, value
        return node

    def node(self, value: Value) -> Node:
        """The node of `value`. If it has none yet, that is a parameter, so the pass cannot look behind it."""
        return self.nodes.get(value) or self._paired(value, Node(Op.PARAMETER, (), None, *value.type, value.origin))

    def pairs(self, values: Mapping[Value, Value]) -> dict[Node, Node]:
        return {self.node(key): self.node(value) for key, value in values.items()}

    def freeze(
        self, values: Sequence[Value], followed: Callable[[Value], Sequence[Value]] = pending_sources
    ) -> list[Node]:
        """The nodes of `values`. A value none of whose sources are `followed` becomes a parameter."""
        for value in postorder(values, lambda each: () if each in self.nodes else followed(each)):
            sources = value.sources  # Another thread may compute the value meanwhile.
            is_leaf = not sources and value.buffer is None and value.op is not Op.BUFFER
            if value not in self.nodes and (is_leaf or (sources and followed(value))):
                self._paired(value, Node(value.op, (*map(self.node, sources),), value.arg, *value.type, value.origin))
            else:
                self.node(value)
        return [self.nodes[value] for value in values]

    def thaw(self, nodes: Iterable[Node]) -> list[Value]:
        nodes, known = list(nodes), self._values
        for node in postorder(nodes, lambda each: () if each in known else each.sources):
            if node not in known:
                value = Value(node.op, (*map(known.__getitem__, node.sources),), node.arg, *node.type)
                value.origin = node.origin
                self._paired(value, node)
        return [known[node] for node in nodes]
