"""Algebra as data: patterns over graph nodes, tables of rules, and rewriting to a fixed point."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Op
from treadle.support.recorder import recorder

Rewrite = TypeVar("Rewrite", bound=Callable[..., Node | None])
Bindings = dict[str, Node]
_COMMUTATIVE = frozenset([Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE])
_op_of = operator.attrgetter("op")


class Pattern:
    """Matches a node with one of `ops`, whose sources match `sources`, if any are given.

    A string among the sources matches any node and names it. A name that occurs twice must be the same node.
    """

    def __init__(self, ops: Op | Iterable[Op], *sources: Pattern | str, name: str | None = None) -> None:
        self.ops = frozenset([ops] if isinstance(ops, Op) else ops)
        self.sources = tuple(Pattern(Op, name=source) if isinstance(source, str) else source for source in sources)
        self.name = name
        self._needed = [source.ops for source in self.sources if len(source.ops) < len(Op)]
        """For each source that does not match every op, the ops that it does match."""
        names = [source for source in sources if isinstance(source, str)]
        has_one_order = not names or self.ops.isdisjoint(_COMMUTATIVE)
        is_plain = name is None and len({*names}) == len(sources) and has_one_order
        self._plain_names = names if is_plain else None
        """If the pattern only names the sources, each once and in a fixed order, then those names."""

    def matches(self, node: Node, bound: Bindings) -> list[Bindings]:
        """The bindings for each way to match `node`. This recurses as deep as the pattern, not as the graph."""
        if node.op not in self.ops or (self.sources and len(self.sources) != len(node.sources)):
            return []
        if self._plain_names is not None and not bound:
            return [dict(zip(self._plain_names, node.sources)) if self.sources else {}]
        for ops in self._needed:  # A quick look at the ops of the sources turns most nodes away.
            if ops.isdisjoint(map(_op_of, node.sources)):
                return []
        if self.name is not None:
            if bound.get(self.name, node) is not node:
                return []
            bound = {**bound, self.name: node}
        if not self.sources:
            return [bound]
        found = self._sources_match(node.sources, bound)
        if node.op in _COMMUTATIVE:
            found += self._sources_match(node.sources[::-1], bound)
        return found

    def _sources_match(self, sources: Sequence[Node], bound: Bindings) -> list[Bindings]:
        partial = [bound]
        for pattern, source in zip(self.sources, sources):
            partial = [more for some in partial for more in pattern.matches(source, some)]
        return partial


class Rules:
    """A table of rules. Each gets the matched node and the named ones, and returns an equal node or None."""

    def __init__(self) -> None:
        self._by_op: dict[Op, list[tuple[Pattern, Callable[..., Node | None]]]] = {}

    def __call__(self, pattern: Pattern) -> Callable[[Rewrite], Rewrite]:
        def register(rule: Rewrite) -> Rewrite:
            for op in pattern.ops:
                self._by_op.setdefault(op, []).append((pattern, rule))
            return rule

        return register

    def _first_rewrite(self, node: Node) -> Node | None:
        for pattern, rule in self._by_op.get(node.op, ()):
            for bound in pattern.matches(node, {}):
                if (rewritten := rule(node, **bound)) is not None and rewritten is not node:
                    recorder.fired(rule)
                    return rewritten
        return None

    def _attributed_rewrite(self, node: Node) -> Node | None:
        """As `_first_rewrite`, but the nodes that a rule makes get the origin of `node`."""
        (rewritten,) = map(self._first_rewrite, recorder.attributed([node]))
        return rewritten

    def fires(self, outputs: Sequence[Node]) -> bool:
        """Whether any rule applies anywhere. That is far quicker to find out than `rewrite`, which merges nodes too."""
        return any(
            (rewritten := rule(node, **bound)) is not None and rewritten is not node
            for node in topological_order(outputs)
            for pattern, rule in self._by_op.get(node.op, ())
            for bound in pattern.matches(node, {})
        )

    def rewrite(self, outputs: Sequence[Node]) -> list[Node]:
        """Applies the rules from the leaves up until none fires, and merges equal nodes."""
        final: dict[Node, Node] = {}  # What each node has become, once no rule fires on that.
        merged: dict[Hashable, Node] = {}  # The same, by a key that equal nodes share.
        forwarded: dict[Node, Node] = {}  # What a rule has made of a node, while that is still being rewritten.
        stack = topological_order(outputs)[::-1]
        first_rewrite = self._attributed_rewrite if recorder.askers else self._first_rewrite
        while stack:
            node = stack.pop()
            if node in final:
                continue
            try:
                sources = tuple(map(final.__getitem__, node.sources))
            except KeyError:  # A rule has made the node, and some of its sources.
                stack += [node, *node.sources]
                continue
            key = (node.op, sources, node.arg, node.shape, node.dtype, node.device)
            if key in merged:
                final[node] = merged[key]
            elif node in forwarded:
                final[node] = merged[key] = final[forwarded[node]]
            elif (rewritten := first_rewrite(current := node.with_sources(sources))) is None:
                final[node] = final[current] = merged[key] = current
            elif rewritten in final:
                final[node] = merged[key] = final[rewritten]
            else:
                forwarded[node] = rewritten
                stack += [node, rewritten]
        return [final[node] for node in outputs]
