"""Which executable runs a graph of plain code. Graphs that differ only in their numbers are a family.

The first members of a family are compiled as they are. Later ones run on a general graph, whose sizes, offsets and
scalars are arguments, until they have done enough work to pay for code of their own. Work is counted and never timed,
so a program makes the same choices, and gives the same bits, on every run.
"""

from __future__ import annotations

import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from treadle.ir.graph import Graph
from treadle.ir.index import Affine, Index, combination, evaluate, product
from treadle.ir.ops import Kind, Op
from treadle.ir.turns import prints
from treadle.passes.complex_numbers import without_complex
from treadle.passes.generalising.general import GeneralGraph, generalise
from treadle.passes.generalising.skeleton import Numbers, taken_apart
from treadle.runtime.attribution import Attributed, numbered, origins_of
from treadle.runtime.compiling import CACHED_EXECUTABLES, executable_of, runs_on_reference
from treadle.runtime.distributed.sharded import is_sharded
from treadle.runtime.executable import Donations, Executable
from treadle.runtime.timing import is_timed
from treadle.runtime.versions import Versions
from treadle.support.caching import made_once
from treadle.support.forks import fork_delay
from treadle.support.settings import Settings

Choice: TypeAlias = tuple[Executable, Sequence[int]]
"""An executable, and the sizes to run it with."""

FEWEST_EXAMPLES = 3
"""A line goes through any two points, so it takes three to tell which numbers follow one another."""
MOST_EXAMPLES = 16
MOST_SIZES = 6
"""With more independent sizes, a graph would rarely fall in classes that have been compiled together before."""
REMEMBERED_MEMBERS = 64
"""How many graphs with code of their own, and how many shapes, a family keeps track of."""
COMPILING_WORK = 1 << 27
"""About how many operations on elements a core does in the millisecond or two that it takes to compile one step."""
LEAST_WORK = 1 << 16
"""A run with fewer operations spends its time in Python, so better code would gain nothing."""
SCATTERED_RUN = 1 / 16
"""What a run counts for when another member ran last. Code of its own saves only a small part of each run, which pays
soon only for a graph that is running over and over."""


def _can_be_generalised(graph: Graph, settings: Settings) -> bool:
    """Opts, searches and calls are made for their shapes. The reference compiles nothing, and is the oracle."""
    if settings.BEAM or runs_on_reference(graph) or is_sharded(graph) or prints(graph):
        return False
    for op, _, arg, shape, _, _ in graph.steps:
        if op.kind is Kind.CALL or (op is Op.CONTIGUOUS and arg is not None):
            return False
        if graph.variables and Affine in map(type, shape):
            return False
    return True


def _work_of(graph: Graph) -> Index:
    """The operations on elements in one run. A write counts for what it writes, since it is mostly made in place."""
    parts = []
    for op, sources, _, shape, _, _ in graph.steps:
        if op.kind is Kind.ELEMENTWISE:
            parts.append((product(shape), op.cost))
        elif op.kind in (Kind.REDUCTION, Kind.BARRIER):
            _, _, _, source_shape, _, _ = graph.steps[sources[-1]]
            parts.append((product(source_shape), 1))
    return combination(parts)


class _Turns:
    """Tells the runs that repeat the one before from those that do not."""

    def __init__(self) -> None:
        self._latest: object = None
        self.is_repeating = False

    def take(self, token: object) -> float:
        """What the run of whoever holds `token` counts for."""
        self.is_repeating, self._latest = self._latest is token, token
        return 1 if self.is_repeating else SCATTERED_RUN


class _SharedShape:
    """The members that have the same sizes, and differ in offsets and scalars."""

    def __init__(self, *sizes: int) -> None:
        """`sizes` serve only as the key of the cache that calls this."""
        self.runs = 0.0
        self.versions: Versions | None = None


class _Generalisation:
    def __init__(self, general: GeneralGraph, donations: Donations, settings: Settings) -> None:
        self.general, self._donations, self._settings = general, donations, settings
        self._versions, self._work = Versions(general.graph, donations, settings), _work_of(general.graph)
        self._shape_of, self._turns = functools.lru_cache(REMEMBERED_MEMBERS)(_SharedShape), _Turns()

    def runs_to_pay(self, values: Sequence[int]) -> float:
        """How many runs take as long as a compilation."""
        graph = self.general.graph
        work = evaluate(self._work, dict(zip(graph.variables, values)))
        return COMPILING_WORK * len(graph.steps) / work if work >= LEAST_WORK else math.inf

    def executable(self, values: Sequence[int], runs_to_pay: float) -> Executable:
        """For a new member. Sizes that keep returning with other offsets or scalars become constants again."""
        graph, count = self.general.graph, self.general.size_count
        # The member's own variables are in no shape, so any values of them choose the same version.
        sizes = [*values, *(variable.low for variable in graph.variables[len(values) :])]
        if not 0 < count < len(values):  # The family's members differ only in sizes, or in none.
            return self._versions.executable(sizes)
        shape = self._shape_of(*values[:count])
        if shape.versions is None and shape.runs >= runs_to_pay:
            narrowed = graph.narrowed([*values[:count], *(variable.index for variable in graph.variables[count:])])
            shape.versions = Versions(narrowed, self._donations, self._settings)
        shape.runs += self._turns.take(shape)
        return (shape.versions or self._versions).executable(sizes)


class _Family:
    def __init__(self, skeleton: Hashable, donations: Donations, settings: Settings) -> None:
        """`skeleton` serves only as the key of the cache that calls this."""
        self._donations, self._settings = donations, settings
        self._lock = threading.RLock()
        self._examples: deque[Numbers] = deque(maxlen=MOST_EXAMPLES)
        self._generalisation: _Generalisation | None = None
        self._compiled: deque[Numbers] = deque(maxlen=REMEMBERED_MEMBERS)
        self.turns = _Turns()

    def compile(self, graph: Graph, numbers: Numbers) -> Executable:
        """Gives a member code of its own."""
        with fork_delay.lock, self._lock:
            if numbers not in self._compiled:
                self._compiled.append(numbers)
        return executable_of(graph, self._donations, self._settings)

    def serve(self, graph: Graph, numbers: Numbers) -> tuple[_Generalisation, list[int]] | None:
        """A generalisation for a member, and the values of its new variables. None if the member is to be compiled."""
        with fork_delay.lock, self._lock:
            if numbers in self._compiled:
                return None
            if (current := self._generalisation) and (values := current.general.values_for(numbers)) is not None:
                return current, values
            if numbers not in self._examples:
                self._examples.append(numbers)
            if len(self._examples) < FEWEST_EXAMPLES:
                return None
            general = generalise(graph, self._examples)
            if general.size_count > MOST_SIZES or (values := general.values_for(numbers)) is None:
                return None
            self._generalisation = _Generalisation(general, self._donations, self._settings)
            return self._generalisation, values


_family_of = made_once(CACHED_EXECUTABLES)(_Family)


class _Member:
    """One graph. Threads may lose one another's counts, which only delays a compilation."""

    def __init__(self, graph: Graph, donations: Donations, settings: Settings) -> None:
        skeleton, self._numbers = taken_apart(graph)
        self._graph, self._family = graph, _family_of(skeleton, donations, settings)
        self._token = object()  # The family must not hold its members, or the cache could not free them.
        self._runs, self._runs_to_pay = 0.0, math.inf
        self._choice: Choice
        if served := self._family.serve(graph, self._numbers):
            generalisation, values = served
            runs_to_pay = generalisation.runs_to_pay(values)
            # If the last member ran over and over, then so may this one, and its first run may pay already.
            if runs_to_pay > 1 or not self._family.turns.is_repeating:
                self._choice = generalisation.executable(values, runs_to_pay), values
                self._runs_to_pay = runs_to_pay
                return
        self._choice = self._family.compile(graph, self._numbers), ()

    def next_run(self, given: Sequence[int]) -> Choice:
        weight = self._family.turns.take(self._token)
        if self._runs and self._runs + weight >= self._runs_to_pay:
            self._choice = self._family.compile(self._graph, self._numbers), ()
            self._runs_to_pay = math.inf
        self._runs += weight
        if not given:
            return self._choice
        executable, values = self._choice
        return executable, [*values, *given]


@made_once(CACHED_EXECUTABLES)
def _chooser_for(graph: Graph, donations: Donations, settings: Settings) -> Callable[[Sequence[int]], Choice]:
    if not prints(graph):  # A complex value is printed as one.
        graph = without_complex(graph)
    if is_timed(settings):
        graph = numbered(graph)
    if _can_be_generalised(graph, settings):
        return _Member(graph, donations, settings).next_run
    if graph.variables:
        versions = Versions(graph, donations, settings)
        return lambda given: (versions.executable(given), given)
    executable = executable_of(graph, donations, settings)
    return lambda given: (executable, given)


def executable_for(graph: Graph, donations: Donations, settings: Settings, given: Sequence[int]) -> Choice:
    """What runs `graph` this time, when its variables have the values `given`."""
    choice = _chooser_for(graph, donations, settings)(given)
    if not is_timed(settings):
        return choice
    executable, sizes = choice
    return Attributed(executable, origins_of(graph if prints(graph) else without_complex(graph))), sizes


def forget_families() -> None:
    """Every graph is then the first of its family again."""
    _chooser_for.cache_clear()
    _family_of.cache_clear()
