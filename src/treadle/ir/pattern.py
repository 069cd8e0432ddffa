"""Algebra as data: patterns over graph nodes, tables of rules, and rewriting to a fixed point."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Op
from treadle.support.recorder import recorder

Rewrite = TypeVar("Rewrite", bound=Callable[..., Node | None])
Bindings = dict[str, Node]
_COMMUTATIVE = frozenset([Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE])


class Pattern:
    """Matches a node with one of `ops`, whose sources match `sources`, if any are given.

    A string among the sources matches any node and names it. A name that occurs twice must be the same node.
    """

    def __init__(self, ops: Op | Iterable[Op], *sources: Pattern | str, name: str | None = None) -> None:
        self.ops = frozenset([ops] if isinstance(ops, Op) else ops)
        self.sources = tuple(Pattern(Op, name=source) if isinstance(source, str) else source for source in sources)
        self.name = name
        self._needed = [source.ops for source in self.sources if len(source.ops) < len(Op)]

    def might_match(self, node: Node) -> bool:
        """A quick look at the ops of the sources, which turns most nodes away."""
        for ops in self._needed:
            for source in node.sources:
                if source.op in ops:
                    break
            else:
                return False
        return True

    def matches(self, node: Node, bound: Bindings) -> Iterator[Bindings]:
        """Each way to match `node`. It recurses as deep as the pattern, not as deep as the graph."""
        if node.op not in self.ops or (self.name is not None and bound.get(self.name, node) is not node):
            return
        if self.name is not None:
            bound = {**bound, self.name: node}
        if not self.sources:
            yield bound
        elif len(self.sources) == len(node.sources):
            for sources in (node.sources, node.sources[::-1])[: 1 + (node.op in _COMMUTATIVE)]:
                partial = [bound]
                for pattern, source in zip(self.sources, sources):
                    partial = [more for some in partial for more in pattern.matches(source, some)]
                yield from partial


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
            for bound in pattern.matches(node, {}) if pattern.might_match(node) else ():
                if (rewritten := rule(node, **bound)) is not None and rewritten is not node:
                    recorder.fired(rule)
                    return rewritten
        return None

    def _attributed_rewrite(self, node: Node) -> Node | None:
        (rewritten,) = map(self._first_rewrite, recorder.attributed([node]))
        return rewritten

    def rewrite(self, outputs: Sequence[Node]) -> list[Node]:
        """Applies the rules from the leaves up until none fires, and merges equal nodes."""
        final: dict[Node, Node] = {}
        merged: dict[Hashable, Node] = {}
        forwarded: dict[Node, Node] = {}
        stack = topological_order(outputs)[::-1]
        first_rewrite = self._attributed_rewrite if recorder.askers else self._first_rewrite
        while stack:
            node = stack.pop()
            if node in final:
                continue
            needed = (forwarded[node],) if node in forwarded else node.sources
            if waiting := [each for each in needed if each not in final]:
                stack += [node, *waiting]
            elif node in forwarded:
                final[node] = final[forwarded[node]]
            else:
                current = node.with_sources(tuple([final[source] for source in node.sources]))
                key = (node.op, current.sources, node.arg, node.shape, node.dtype, node.device)
                if key in merged:
                    final[node] = merged[key]
                elif (rewritten := first_rewrite(current)) is None:
                    final[node] = final[current] = merged[key] = current
                else:
                    forwarded[node] = rewritten
                    stack.append(node)
        return [final[node] for node in outputs]
