"""The loop op. Its body is a closed graph; passes open it to nodes, change those, and close it again."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.ir.dimensions import LoopIndex
from treadle.ir.graph import Graph, map_sizes, record
from treadle.ir.index import Index, Symbol, fresh_symbol, high, next_serial, substitute
from treadle.ir.node import Node, Type, call_results, parameter, topological_order
from treadle.ir.ops import Op, Span
from treadle.support.bits import set_bits
from treadle.support.caching import cached_property


@dataclass(frozen=True)
class Body:
    """From (carries, captured values) to (carries, outputs). The loop gives the last carries and stacked outputs."""

    graph: Graph
    carries: int
    has_condition: bool = False
    """Whether the first carry is a bool, and the loop ends early once it is false."""
    is_checkpointed: bool = False
    is_hoisted: bool = False
    """Whether the body's invariant work has been moved out."""
    totals: int = 0
    """How many of the last carries are only added to, so that adding to their start adds to their end."""
    written: Body | None = field(default=None, compare=False)
    """What a hoisted body was before, for the viewer alone."""

    @cached_property
    def may_fail(self) -> bool:
        return any(op is Op.CHECK or (op is Op.LOOP and arg.body.may_fail) for op, _, arg, *_ in self.graph.steps)

    @cached_property
    def _influences(self) -> list[set[int]]:
        """For each result, the inputs that its gradient reaches within one iteration."""
        masks: list[int] = []  # For each step, a bit for each input.
        for op, sources, arg, _, dtype, _ in self.graph.steps:
            if not dtype.is_inexact or op is Op.DETACH:
                masks.append(0)
                continue
            if op is Op.OUTPUT:
                call_op, call_sources, callee, *_ = self.graph.steps[sources[0]]
                if call_op is Op.LOOP:
                    sources = tuple(call_sources[number] for number in callee.body.reached_from([arg]))
            own = 1 << arg if op is Op.PARAMETER else 0
            masks.append(functools.reduce(operator.or_, (masks[source] for source in sources), own))
        return [set(set_bits(masks[at])) for at in self.graph.outputs]

    def reached_from(self, results: Iterable[int]) -> set[int]:
        """The loop's sources that a gradient of these results can reach, over any number of iterations."""
        pending = list(results)
        reached = {number for number in pending if number < self.carries}
        for number in pending:
            found = self._influences[number] - reached
            reached |= found
            pending += [each for each in found if each < self.carries]
        return reached

    @cached_property
    def _hash(self) -> int:
        return hash(self.graph)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"<{len(self.graph.steps)} nodes, {self.carries} carries>"


class Loop(NamedTuple):
    """The `arg` of a loop, which runs `body` up to `trips` times."""

    trips: Index
    sizes: tuple[Index | None, ...]
    """What each of the graph's variables stands for; None for the index."""
    body: Body

    def _values(self, index: Index) -> list[Index]:
        return [index if size is None else size for size in self.sizes]

    @property
    def types(self) -> list[Type]:
        """The types of the loop's results: the carries, and then each output with a first axis for the iterations."""
        graph = self.body.graph
        values = dict(zip(graph.variables, self._values(0)))
        types: list[Type] = []
        for number, place in enumerate(graph.outputs):
            _, _, _, shape, dtype, device = graph.steps[place]
            shape = map_sizes(shape, lambda size: substitute(size, values))
            types.append((shape if number < self.body.carries else (self.trips, *shape), dtype, device))
        return types

    def iteration(self, index: Index, inputs: Sequence[Node]) -> list[Node]:
        """The body's results at `index`, as a graph over `inputs`: the carries, then the captured values."""
        return self.body.graph.rebuild(lambda node: inputs[node.arg], self._values(index))


def loop_index(trips: Index) -> Symbol:
    if isinstance(trips, int):
        return fresh_symbol("i", 0, max(trips - 1, 0))
    return LoopIndex("i", 0, max(high(trips) - 1, 0), next_serial(), None, trips - 1)


def stand_ins(nodes: Sequence[Node]) -> list[Node]:
    """A parameter of the same type for each of `nodes`."""
    return [parameter(*node.type, number) for number, node in enumerate(nodes)]


def row(stack: Node, index: Index) -> Node:
    return stack.slice(0, Span(index, 1)).reshape(stack.shape[1:])


def closed_loop(
    trips: Index, index: Symbol, carries: Mapping[Node, Node], captured: Mapping[Node, Node], results: Sequence[Node],
    has_condition: bool = False, is_checkpointed: bool = False, written: Body | None = None, totals: int = 0,
) -> list[Node]:  # fmt: skip
    """The results of a loop whose body gives `results`: the next carries, then the outputs to stack.

    The body is a graph over parameters. `carries` and `captured` give what each stands for outside. A body that
    hoisting has made comes with the one that was `written`.
    """
    order = list(dict.fromkeys([*carries, *topological_order(results)]))
    graph, inputs, variables = record(order, results)
    sources = [carries.get(node) or captured.get(node, node) for node in inputs]
    sizes = tuple(None if variable is index else variable.index for variable in variables)
    body = Body(graph, len(carries), has_condition, is_checkpointed, written is not None, totals, written)
    return call_results(Op.LOOP, sources, Loop(trips, sizes, body))
