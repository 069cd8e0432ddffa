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
SMALL_BYTES = 1 << 20
"""Below this, starting a transfer costs more than writing the data into a shared buffer."""
BUCKET_BYTES = 16 << 20


def placeholder(of: Type) -> Node:
    return Node(Op.ALIAS, (), None, *of)


class _Request(NamedTuple):
    stage: int
    """It may depend on requests of earlier stages only."""
    collective: Collective | None
    """None for a loop that makes calls of its own. Its result is the token that it takes, and its source the next."""
    sources: Sequence[Node]
    results: list[Node]
    """They are placeholders until the exchange is finished."""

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
        return self.stage, self.collective[:2], *(each[1:] for each in self.collective.types)


def _buckets(requests: Sequence[_Request]) -> Iterator[list[_Request]]:
    by_kind: dict[object, list[list[_Request]]] = {}
    filled: dict[object, int] = {}
    for request in sorted(requests, key=lambda each: each.stage):
        buckets = by_kind.setdefault(kind := request.kind, [[]])
        filled[kind] = filled.get(kind, 0) + request.nbytes
        if buckets[-1] and filled[kind] > BUCKET_BYTES:
            buckets.append([])
            filled[kind] = request.nbytes
        buckets[-1].append(request)
    return itertools.chain.from_iterable(by_kind.values())


def _flat(parts: Sequence[Node], sizes: Sequence[int]) -> Node:
    first, *others = (part.reshape((size,)) for part, size in zip(parts, sizes))
    return first.apply(Op.CONCATENATE, *others, arg=0)


class Exchange:
    """All that it decides follows from sizes and stages, which are the same on every rank."""

    def __init__(self) -> None:
        self._requests: list[_Request] = []

    @property
    def crosses_ranks(self) -> bool:
        return any(each.collective is None or is_distributed(each.collective.group) for each in self._requests)

    def request(self, stage: int, collective: Collective, sources: Sequence[Node]) -> list[Node]:
        results = [placeholder(each) for each in collective.types]
        self._requests.append(_Request(stage, collective, sources, results))
        return results

    def take_turn(self, stage: int, before: Node, after: Node) -> None:
        """Gives a loop its place in the order. `before` is a placeholder for the token."""
        self._requests.append(_Request(stage, None, [after], [before]))

    def finish(self, token: Node, outputs: Sequence[Node]) -> tuple[Node, list[Node]]:
        """Makes the calls, and gives `outputs` with their results in place.

        Those across ranks follow `token`, and the token that is given back follows them.
        """
        answers: dict[Node, Node] = {}
        for bucket in _buckets(self._requests):
            _, collective, sources, results = bucket[0]
            if collective is None:
                answers[results[0]], token = token, sources[0]
                continue
            sizes = [high(each.collective.size) for each in bucket if each.collective]
            if len(bucket) > 1:
                sources = [_flat(parts, sizes) for parts in zip(*(each.sources for each in bucket))]
                types = tuple(((sum(sizes),), *each[1:]) for each in collective.types)
                collective = collective._replace(size=sum(sizes), types=types)
            if is_distributed(collective.group):
                chained = collective._replace(types=(*collective.types, TOKEN))
                *wholes, token = call_results(Op.ALLREDUCE, [*sources, token], chained)
            else:
                wholes = call_results(Op.ALLREDUCE, sources, collective)
            for request, start, size in zip(bucket, itertools.accumulate(sizes, initial=0), sizes):
                for result, whole in zip(request.results, wholes):
                    own = whole.slice(0, Span(start, size)).reshape(result.shape) if len(bucket) > 1 else whole
                    answers[result] = own

        def sources_of(node: Node) -> tuple[Node, ...]:
            return (answers[node],) if node in answers else node.sources

        done: dict[Node, Node] = {}
        for node in postorder([token, *outputs], sources_of):
            done[node] = node.with_sources(tuple(done[source] for source in sources_of(node)))
        return done[token], [done[node] for node in outputs]
