"""The collective calls of one partitioned graph: small ones are merged, and those across ranks are put in one order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.ir.dtype import dtypes
from treadle.ir.index import high
from treadle.ir.node import Node, Type, call_results
from treadle.ir.ops import Op, Span
from treadle.ir.sharding import Collective, is_distributed
from treadle.support.traversal import postorder

TOKEN: Type = ((), dtypes.uint8, "CPU")
"""A value that holds nothing. Each call across ranks takes one and gives the next, which fixes their order."""
SMALL_BYTES = 1 << 20
"""Below this, starting a transfer costs more than writing the data into a shared buffer."""
BUCKET_BYTES = 16 << 20
"""The most that small requests are merged up to."""


def placeholder(of: Type) -> Node:
    return Node(Op.ALIAS, (), None, *of)


class _Request(NamedTuple):
    depth: int
    """How many collectives, one after another, it may come after. It depends only on requests of less depth."""
    collective: Collective | None
    """None for a loop with calls of its own: its result is the token that it takes, and its source the next token."""
    sources: Sequence[Node]
    results: list[Node]
    """Placeholders, until the exchange is finished."""

    @property
    def nbytes(self) -> int:
        return high(self.collective.size) * self.sources[0].dtype.itemsize if self.collective else 0

    @property
    def kind(self) -> object:
        """Requests of one kind can share a call."""
        if self.collective is None or self.collective.bounds or self.nbytes > SMALL_BYTES:
            return id(self)
        if not all(isinstance(size, int) for size in self.sources[0].shape):
            return id(self)
        places = [(dtype, device) for _, dtype, device in self.collective.types]
        return self.depth, self.collective.group, self.collective.combine, *places


def _buckets(requests: Sequence[_Request]) -> Iterator[list[_Request]]:
    """The requests that share each call, in an order in which the calls can be made."""
    by_kind: dict[object, list[list[_Request]]] = {}
    filled: dict[object, int] = {}
    for request in sorted(requests, key=lambda each: each.depth):
        kind = request.kind
        buckets = by_kind.setdefault(kind, [[]])
        filled[kind] = filled.get(kind, 0) + request.nbytes
        if buckets[-1] and filled[kind] > BUCKET_BYTES:
            buckets.append([])
            filled[kind] = request.nbytes
        buckets[-1].append(request)
    return itertools.chain.from_iterable(by_kind.values())


def _concatenated(parts: Sequence[Node], sizes: Sequence[int]) -> Node:
    first, *others = (part.reshape((size,)) for part, size in zip(parts, sizes))
    return first.apply(Op.CONCATENATE, *others, arg=0)


def _call(collective: Collective, sources: Sequence[Node], token: Node) -> tuple[Sequence[Node], Node]:
    """The results of one call, and the token that follows it."""
    if not is_distributed(collective.group):
        return call_results(Op.ALLREDUCE, sources, collective), token
    chained = collective._replace(types=(*collective.types, TOKEN))
    *results, token = call_results(Op.ALLREDUCE, [*sources, token], chained)
    return results, token


def _answered(bucket: Sequence[_Request], token: Node) -> tuple[dict[Node, Node], Node]:
    """Makes one call for `bucket`. Gives the node for each of its placeholders, and the token that follows."""
    _, collective, sources, placeholders = bucket[0]
    if collective is None:
        return {placeholders[0]: token}, sources[0]
    if len(bucket) == 1:
        results, token = _call(collective, sources, token)
        return dict(zip(placeholders, results)), token
    sizes = [high(each.collective.size) for each in bucket if each.collective]
    sources = [_concatenated(parts, sizes) for parts in zip(*(each.sources for each in bucket))]
    types = tuple(((sum(sizes),), dtype, device) for _, dtype, device in collective.types)
    wholes, token = _call(collective._replace(size=sum(sizes), types=types), sources, token)
    answers = {}
    for request, start, size in zip(bucket, itertools.accumulate(sizes, initial=0), sizes):
        for result, whole in zip(request.results, wholes):
            answers[result] = whole.slice(0, Span(start, size)).reshape(result.shape)
    return answers, token


class Exchange:
    """Collects requests, and then makes the calls. It goes only by sizes and depths, so every rank decides alike."""

    def __init__(self) -> None:
        self._requests: list[_Request] = []

    @property
    def crosses_ranks(self) -> bool:
        return any(each.collective is None or is_distributed(each.collective.group) for each in self._requests)

    def request(self, depth: int, collective: Collective, sources: Sequence[Node]) -> list[Node]:
        results = [placeholder(each) for each in collective.types]
        self._requests.append(_Request(depth, collective, sources, results))
        return results

    def take_turn(self, depth: int, before: Node, after: Node) -> None:
        """Gives a loop its place in the order. `before` is a placeholder for the token."""
        self._requests.append(_Request(depth, None, [after], [before]))

    def finish(self, token: Node, outputs: Sequence[Node]) -> tuple[Node, list[Node]]:
        """Makes the calls, and gives `outputs` with their results in place.

        The calls across ranks follow `token`, and the token that is given back follows them.
        """
        answers: dict[Node, Node] = {}
        for bucket in _buckets(self._requests):
            own, token = _answered(bucket, token)
            answers |= own

        def sources_of(node: Node) -> tuple[Node, ...]:
            return (answers[node],) if node in answers else node.sources

        done: dict[Node, Node] = {}
        for node in postorder([token, *outputs], sources_of):
            done[node] = node.with_sources(tuple(done[source] for source in sources_of(node)))
        return done[token], [done[node] for node in outputs]
