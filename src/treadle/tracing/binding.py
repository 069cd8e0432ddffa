"""From the integers of a call to what a trace needs for it: whether it serves, its code, and its results' shapes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir.graph import Graph, map_sizes
from treadle.ir.index import Symbol, evaluate, symbols
from treadle.ir.node import Type
from treadle.lazy.trace import Requirement
from treadle.passes.cutting import cut_at_sizes
from treadle.runtime.executable import Donations, Executable
from treadle.runtime.versions import Versions
from treadle.support.settings import settings
from treadle.tracing.integers import TracedIntegers, with_values

CACHED_BINDINGS = 4096


class Binding(NamedTuple):
    executable: Executable
    sizes: Sequence[int]
    """The value of each of the graph's variables."""
    dimensions: dict[Symbol, int]
    """The value of each size of the trace that is not a `Variable`."""
    types: tuple[Type, ...]
    """Those of the outputs. They may still hold `Variable`s, and sizes that are yet to be measured."""


class Bindings:
    """A call's integers are its `Variable`s, the sizes of its tensors, and then each size that it has measured so far.

    Until it has measured them all, the executable of its binding is the one that finds the next.
    """

    def __init__(
        self, graph: Graph, variables: Sequence[Symbol], donations: Donations, types: tuple[Type, ...],
        integers: TracedIntegers, requirements: Sequence[Requirement],
    ) -> None:  # fmt: skip
        """`variables` are what the graph's own stand for."""
        self._variables, self._assumptions = variables, (assumptions := integers.assumptions)
        self._requirements = [requirements[:count] for count in [*integers.requirements_before, len(requirements)]]
        self._named, self._first_measured = set(integers.variables), len(integers.variables) + len(integers.dimensions)
        self._symbols = [*integers.variables, *integers.dimensions, *assumptions.measured]
        self._types = map_sizes(types, assumptions.resolved)
        *measuring, last = cut_at_sizes(graph, len(assumptions.measured))
        self._versions = [
            *(Versions(each, (), settings()) for each in measuring),
            Versions(last, donations, settings()),
        ]
        self.of = functools.lru_cache(CACHED_BINDINGS)(self._bind)

    def _values(self, integers: tuple[int, ...]) -> dict[Symbol, int]:
        values = dict(zip(self._symbols, integers))
        for symbol, definition in self._assumptions.definitions.items():
            if symbols(definition) <= values.keys():
                values[symbol] = evaluate(definition, values)
        return values

    def _bind(self, integers: tuple[int, ...]) -> Binding | None:
        """None if the function would have gone another way."""
        values = self._values(integers)
        unknown = {*self._symbols, *self._assumptions.definitions} - values.keys()

        if any(not symbol.low <= value <= symbol.high for symbol, value in values.items()):
            return None
        if not all(each.holds(values) for each in self._assumptions.made if unknown.isdisjoint(symbols(each.value))):
            return None
        part = len(integers) - self._first_measured
        for requirement in self._requirements[part]:
            requirement.check(values)
        sizes = [each.low if each in unknown else evaluate(each.index, values) for each in self._variables]
        dimensions = {symbol: value for symbol, value in values.items() if symbol not in self._named}
        executable = self._versions[part].executable(sizes)
        return Binding(executable, sizes, dimensions, with_values(self._types, dimensions))
