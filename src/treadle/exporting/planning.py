"""From a trace to programs for a target: one tuned for sizes like the example's, and one for any sizes."""

from __future__ import annotations

import operator
from collections.abc import Container
from typing import Any, NamedTuple

from treadle.analysis.policy import Policy
from treadle.exporting.capture import Capture
from treadle.exporting.interface import LARGEST_SIZE
from treadle.ir.dimensions import Assumption
from treadle.ir.graph import Graph
from treadle.ir.index import UNBOUNDED, Symbol, product
from treadle.lazy.cell import Cell
from treadle.lazy.evaluation import buffers_of, compute
from treadle.passes.complex_numbers import without_complex
from treadle.planner.plan import Call
from treadle.planner.planning import make_plan
from treadle.runtime.kernels import Request
from treadle.runtime.linking import link
from treadle.runtime.packing import with_packing
from treadle.runtime.program import Program
from treadle.runtime.versions import class_of, unbounded_extents
from treadle.support.buffers import Buffer
from treadle.support.settings import settings
from treadle.targets.target import Target


class Version(NamedTuple):
    program: Program
    variables: tuple[Symbol, ...]
    """The program's own symbol for each of the trace's variables."""
    conditions: list[Assumption]
    """What the variables must meet for this version to run."""


class Planned(NamedTuple):
    trace: Capture
    sources: list[int | Cell | Buffer]
    """For each input of the programs: the number of the export's input, a cell of its state, or a weight."""
    versions: list[Version]


def buffer_in(cell: Cell) -> Buffer:
    return buffers_of(compute([cell.value]))[0]


def _bounds(graph: Graph, trace: Capture) -> list[dict[int, int]]:
    """For each version, the greatest value of each variable that has no bound of its own, by its number."""
    unbounded = unbounded_extents(graph)
    if not unbounded:
        return [{}]
    near = {}
    for number in unbounded:
        _, greatest = class_of(trace.example(trace.variables[number].index))
        near[number] = max(greatest, 2)
    return [near, dict.fromkeys(unbounded, LARGEST_SIZE)]


class Planner:
    def __init__(self, target: Target, state: Container[Cell]) -> None:
        self._target, self._state = target, state
        self.kernels: dict[Request, str] = {}
        """The kernels that the programs launch, with their names."""

    def planned(self, trace: Capture) -> Planned:
        sources: list[Any] = [
            buffer_in(each) if isinstance(each, Cell) and each not in self._state else each for each in trace.sources
        ]
        steady = {number for number, each in enumerate(sources) if isinstance(each, Buffer)}
        graph, packing = with_packing(trace.graph, steady, settings(), self._target)
        if packing:
            sources += packing.copies(sources)
        donations = tuple((at, sources.index(cell)) for at, cell in enumerate(trace.written) if cell in sources)
        return Planned(trace, sources, [self._version(graph, most, donations) for most in _bounds(graph, trace)])

    def _version(self, graph: Graph, most: dict[int, int], donations: tuple[tuple[int, int], ...]) -> Version:
        variables = [
            Symbol(each.name, each.low, most.get(number, each.high)) for number, each in enumerate(graph.variables)
        ]
        graph = without_complex(graph.narrowed([each.index for each in variables]))
        policy = Policy(self._target, settings().PCONTIG, settings().ALLREDUCE)
        program = link(make_plan(graph.rebuild(), donations, policy, is_named=False), graph, self._name_of)
        margins = [variables[number].high - variables[number].index for number in most]
        margins += sorted((UNBOUNDED - product(shape) for shape in graph.vast_shapes), key=str)
        return Version(program, graph.variables, [Assumption(each, operator.ge) for each in dict.fromkeys(margins)])

    def _name_of(self, call: Call) -> str:
        request = Request(call.kernel, () if call.opts is None and settings().NOOPT else call.opts, self._target)
        return self.kernels.setdefault(request, f"kernel_{len(self.kernels)}")
