"""A graph whose sizes have no bound is compiled once for each class of sizes that it meets.

One plan cannot serve 1 row and 4,000: what is fused, what is staged in a cache and how threads share the work all
depend on roughly how large things are. Within a class, sizes are arguments of the kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.graph import Graph, symbols_in
from treadle.ir.index import UNBOUNDED, Index, Symbol
from treadle.ir.ops import Op
from treadle.runtime.compiling import compile_graph
from treadle.runtime.executable import Donations, Executable
from treadle.support.settings import Settings


def class_of(size: int) -> tuple[int, int]:
    """The least and the greatest size in the class of `size`."""
    return size, size


def _in_class(variable: Symbol, size: int) -> Index:
    least, most = class_of(size)
    return size if least == most else Symbol(variable.name, max(least, variable.low), most).index


class Versions:
    def __init__(self, graph: Graph, donations: Donations, settings: Settings) -> None:
        self._graph, self._donations, self._settings = graph, donations, settings
        self._classed = _unbounded_extents(graph)
        self._compiled: dict[tuple[tuple[int, int], ...], Executable] = {}

    def executable(self, sizes: Sequence[int]) -> Executable:
        """The one that serves these values of the graph's variables."""
        key = tuple([class_of(sizes[number]) for number in self._classed])
        if key not in self._compiled:
            graph = self._graph
            if key:
                values: list[Index] = [variable.index for variable in graph.variables]
                for number in self._classed:
                    values[number] = _in_class(graph.variables[number], sizes[number])
                graph = graph.narrowed(values)
            self._compiled[key] = compile_graph(graph, self._donations, self._settings)
        return self._compiled[key]


def _unbounded_extents(graph: Graph) -> list[int]:
    """The numbers of the variables that need classes. One that is only an offset or a scalar does not."""
    if not any(variable.high == UNBOUNDED for variable in graph.variables):
        return []
    found: set[Symbol] = set()
    for op, _, arg, shape, _, _ in graph.steps:
        found |= symbols_in((shape, arg) if op is Op.LOOP else shape)
    return [number for number, each in enumerate(graph.variables) if each.high == UNBOUNDED and each in found]
