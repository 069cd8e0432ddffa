"""A graph whose sizes have no bound is compiled once for each class of sizes that it meets.

One plan cannot serve 1 row and 4,000: what is fused, what is staged in a cache and how threads share the work all
depend on roughly how large things are. Within a class, sizes are arguments of the kernels.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.ir.graph import Graph, require_countable, symbols_in
from treadle.ir.index import UNBOUNDED, Index, Shape, Symbol
from treadle.ir.ops import Kind
from treadle.ir.shape import actual_shape
from treadle.runtime.compiling import executable_of
from treadle.runtime.executable import Donations, Executable
from treadle.runtime.timing import is_timed
from treadle.support.origins import users_lines
from treadle.support.recorder import recorder
from treadle.support.settings import Settings

EDGES = (16, 64, 256, 1024, *(1 << bits for bits in range(12, 60, 4)), UNBOUNDED - 1)
"""The greatest size of each class after 0 and 1. Past a few thousand, schedules hardly depend on the size."""


def class_of(size: int) -> tuple[int, int]:
    """The least and the greatest size in the class of `size`."""
    if size < 0:
        return -UNBOUNDED, -1
    if size <= 1:
        return size, size
    number = min(bisect.bisect_left(EDGES, size), len(EDGES) - 1)
    least = EDGES[number - 1] + 1 if number else 2
    return least, EDGES[number]


def _in_class(variable: Symbol, size: int) -> Index:
    least, most = class_of(size)
    return size if least == most else Symbol(variable.name, max(least, variable.low), most).index


@dataclass
class _Version:
    graph: Graph
    vast_shapes: set[Shape]
    executable: Executable | None = None


class Versions:
    """The executables of one graph, each made when its classes of sizes are first met."""

    def __init__(self, graph: Graph, donations: Donations, settings: Settings) -> None:
        self.graph, self._donations, self._settings = graph, donations, settings
        self._traced_at = users_lines() if is_timed(settings) else ()
        self._classed = unbounded_extents(graph)
        self._narrowed: dict[tuple[tuple[int, int], ...], _Version] = {}

    def _version(self, sizes: Sequence[int]) -> _Version:
        graph = self.graph
        if self._classed:
            values: list[Index] = [variable.index for variable in graph.variables]
            for number in self._classed:
                values[number] = _in_class(graph.variables[number], sizes[number])
            graph = graph.narrowed(values)
        return _Version(graph, graph.vast_shapes)

    def executable(self, sizes: Sequence[int]) -> Executable:
        """The executable that serves these values of the graph's variables."""
        key = tuple([class_of(sizes[number]) for number in self._classed])
        version = self._narrowed.get(key) or self._narrowed.setdefault(key, self._version(sizes))
        for shape in version.vast_shapes:
            require_countable(actual_shape(shape, dict(zip(version.graph.variables, sizes))))
        if version.executable is None:
            classes = ", ".join(f"{least:,} to {most:,}" for least, most in key)
            with recorder.because(classes and f"its sizes are in new classes: {classes}"):
                version.executable = executable_of(version.graph, self._donations, self._settings, self._traced_at)
        return version.executable


def unbounded_extents(graph: Graph) -> list[int]:
    """The numbers of the variables that need classes. One that is only an offset or a scalar does not."""
    if not any(variable.high == UNBOUNDED for variable in graph.variables):
        return []
    found: set[Symbol] = set()
    for op, _, arg, shape, _, _ in graph.steps:
        found |= symbols_in((shape, arg) if op.kind is Kind.CALL else shape)
    return [number for number, each in enumerate(graph.variables) if each.high == UNBOUNDED and each in found]
