"""Putting a timed run down to the lines that wrote its graph, when its plan was made for another.

Equal graphs share a plan, and so do the members of a family. So a graph is compiled with its steps numbered, each node
of the plan remembers the step that it came from, and each run says where the steps of its own graph were written.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace

from treadle.ir.graph import Graph
from treadle.ir.ops import Op
from treadle.runtime.executable import Executable, Wrapper
from treadle.support.memory import Memory
from treadle.support.origins import Attribution, Line, Origin, Origins

running: ContextVar[Attribution | None] = ContextVar("running", default=None)
"""Where the graph that is now running was written."""


def _own_origins(graph: Graph) -> list[Origin]:
    each = graph.origins.each if graph.origins else [None] * len(graph.steps)
    return [origin or Origin() for origin in each]


def origins_of(graph: Graph) -> list[Origin]:
    """The origins of the graph's steps, and then of the steps in the body of each of its loops."""
    bodies = [arg.body.graph for op, _, arg, *_ in graph.steps if op is Op.LOOP]
    return [*_own_origins(graph), *itertools.chain.from_iterable(map(origins_of, bodies))]


def numbered(graph: Graph, numbers: Iterator[int] | None = None) -> Graph:
    """An equal graph, each of whose origins knows its place in `origins_of`."""
    numbers = numbers or itertools.count()
    origins = [Origin(each.lines, each.method, each.is_gradient, next(numbers)) for each in _own_origins(graph)]
    steps = []
    for op, sources, arg, shape, dtype, device in graph.steps:
        if op is Op.LOOP:
            arg = arg._replace(body=replace(arg.body, graph=numbered(arg.body.graph, numbers)))
        steps.append((op, sources, arg, shape, dtype, device))
    return graph._replace(steps=tuple(steps), origins=Origins(origins))


class Attributed(Wrapper):
    """The executable of a numbered graph, as it serves a graph with these `origins`."""

    def __init__(self, shared: Executable, origins: Sequence[Origin], traced_at: tuple[Line, ...] = ()) -> None:
        if isinstance(shared, Attributed):  # Its origins are numbered steps of this graph, so the two maps compose.
            origins = [Origin() if each.step is None else origins[each.step] for each in shared._origins]
            shared = shared._shared
        super().__init__(shared)
        self._origins: Sequence[Origin] = origins
        self._attribution = Attribution(origins, traced_at)

    def run(self, inputs: list[Memory], sizes: Sequence[int], results: list[Memory]) -> None:
        token = running.set(self._attribution)
        try:
            self._shared.run(inputs, sizes, results)
        finally:
            running.reset(token)
