"""From the integers of a call to what a trace needs for it: whether it serves, its code, and its results' shapes."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir.dimensions import Assumption, Assumptions
from treadle.ir.formulas import formula
from treadle.ir.graph import Graph, map_sizes, symbols_in
from treadle.ir.index import Index, Symbol, substitute, symbols
from treadle.ir.node import Type
from treadle.lazy.trace import Requirement
from treadle.passes.cutting import cut_at_sizes
from treadle.runtime.diagnosis import diagnosed, name_refused_opts
from treadle.runtime.executable import Donations, Executable
from treadle.runtime.versions import Versions
from treadle.support.errors import KernelOptError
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
    """Those of the outputs. They may still hold `Variable`s, and any size until all have been measured."""
    has_open_types: bool
    """Whether they do."""


def conditions_on(known: Sequence[Symbol], assumptions: Assumptions) -> tuple[dict[Symbol, Index], list[Assumption]]:
    """The symbols that follow from those `known`, in terms of them, and what all these must meet."""
    defined: dict[Symbol, Index] = {symbol: symbol.index for symbol in known}
    for symbol, definition in assumptions.definitions.items():
        if symbols(definition) <= defined.keys():
            defined[symbol] = substitute(definition, defined)
    # The ranges of the other integers are those of the call's signature.
    ranged = [each for each in defined if each in assumptions.measured or each in assumptions.definitions]
    due = []
    for each in ranged:
        due += [Assumption(each.index - each.low, operator.ge), Assumption(each.high - each.index, operator.ge)]
    due += [each for each in assumptions.made if symbols(each.value) <= defined.keys()]
    return defined, due


class _Part:
    """The graph up to the next size from data, or after the last, and the checks that are due before it runs."""

    def __init__(
        self, versions: Versions, known: Sequence[Symbol], assumptions: Assumptions, variables: Sequence[Symbol],
        requirements: Sequence[Requirement],
    ) -> None:  # fmt: skip
        """`known` are the integers that a call has by then."""
        self.versions, self.requirements = versions, requirements
        self.defined, due = conditions_on(known, assumptions)
        self.relations = [each.relation for each in due]
        # A size that is not measured yet is not used by this part either, so any value will do.
        later = {*assumptions.measured, *assumptions.definitions} - self.defined.keys()
        sizes = tuple(each.low if each in later else each.index for each in variables)
        self.values = formula(tuple(self.defined.values()), known)
        self.checked_and_sizes = formula((tuple(each.value for each in due), sizes), [*self.defined])


class Bindings:
    """A call's integers are its `Variable`s, the sizes of its tensors, and then each size that it has measured so far.

    Until it has measured them all, the executable of its binding is the one that finds the next.
    """

    def __init__(
        self, graph: Graph, variables: Sequence[Symbol], donations: Donations, types: tuple[Type, ...],
        integers: TracedIntegers, requirements: Sequence[Requirement],
    ) -> None:  # fmt: skip
        """`variables` are what the graph's own stand for."""
        assumptions, given = integers.assumptions, [*integers.variables, *integers.dimensions]
        self._named, self._first_measured, self._settings = set(integers.variables), len(given), settings()
        graphs = cut_at_sizes(graph, len(assumptions.measured))
        self._parts: list[_Part] = []
        for number, count in enumerate([*integers.requirements_before, len(requirements)]):
            versions = Versions(graphs[number], donations if number == len(graphs) - 1 else (), settings())
            known = [*given, *assumptions.measured[:number]]
            self._parts.append(_Part(versions, known, assumptions, variables, requirements[:count]))
        self._types: tuple[Type, ...] = map_sizes(types, assumptions.resolved)
        self._shapes = None
        """Gives the outputs' shapes from the values of the last part, unless they hold `Variable`s."""
        if symbols_in(self._types) <= self._parts[-1].defined.keys() - self._named:
            self._shapes = formula(tuple(shape for shape, _, _ in self._types), [*self._parts[-1].defined])
        self.of = functools.lru_cache(CACHED_BINDINGS)(self._bind)

    def _bind(self, integers: tuple[int, ...]) -> Binding | None:
        """None if the function would have gone another way."""
        part = self._parts[len(integers) - self._first_measured]
        numbers = part.values(*integers)
        checked, sizes = part.checked_and_sizes(*numbers)
        if not all(map(operator.call, part.relations, checked, itertools.repeat(0))):
            return None
        values = dict(zip(part.defined, numbers))
        for requirement in part.requirements:
            requirement.check(values)
        for symbol in self._named:
            del values[symbol]
        types, is_last = self._types, part is self._parts[-1]
        if is_last and self._shapes:
            shapes = self._shapes(*numbers)
            types = tuple([(shape, dtype, device) for shape, (_, dtype, device) in zip(shapes, types)])
        elif is_last:
            types = with_values(types, values)
        has_open_types = not is_last or self._shapes is None
        return Binding(self._executable(part, sizes), sizes, values, types, has_open_types)

    def _executable(self, part: _Part, sizes: Sequence[int]) -> Executable:
        graph = part.versions.graph
        try:
            shared = part.versions.executable(sizes)
        except KernelOptError as error:
            name_refused_opts(error, graph, sizes, self._settings)
            raise
        return diagnosed(shared, graph, sizes, self._settings)
