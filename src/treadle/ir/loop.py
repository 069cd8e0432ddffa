"""The loop op. Its body is a closed tape; transforms open it to a graph, change that, and close it again."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.ir.graph import Node, Type, call_results, parameter, pending_order
from treadle.ir.index import Index, Symbol, fresh_symbol, high, substitute
from treadle.ir.ops import Op
from treadle.ir.tape import Tape, map_sizes, record


@dataclass(frozen=True)
class Body:
    """From (carries, captured values) to (carries, outputs). The loop gives the last carries and stacked outputs."""

    tape: Tape
    carries: int
    has_condition: bool = False
    """The first carry is a bool, and the loop ends early once it is false."""
    is_checkpointed: bool = False

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.tape)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"<{len(self.tape.steps)} nodes, {self.carries} carries>"


class Loop(NamedTuple):
    trips: Index
    sizes: tuple[Index | None, ...]
    """What each of the tape's variables stands for; None for the index."""
    body: Body

    def _values(self, index: Index) -> list[Index]:
        return [index if size is None else size for size in self.sizes]

    @property
    def types(self) -> list[Type]:
        tape = self.body.tape
        values = dict(zip(tape.variables, self._values(0)))
        own = [map_sizes(tape.steps[place][3:], lambda size: substitute(size, values)) for place in tape.outputs]
        return own[: self.body.carries] + [((self.trips, *shape), *rest) for shape, *rest in own[self.body.carries :]]

    def iteration(self, index: Index, inputs: Sequence[Node]) -> list[Node]:
        """The body's results at `index`, as a graph over `inputs`: the carries, then the captured values."""
        return self.body.tape.rebuild(lambda node: inputs[node.arg], self._values(index))


def loop_index(trips: Index) -> Symbol:
    return fresh_symbol("i", 0, max(high(trips) - 1, 0))


def stand_ins(nodes: Sequence[Node]) -> list[Node]:
    return [parameter(*node.type, number) for number, node in enumerate(nodes)]


def closed_loop(
    trips: Index, index: Symbol, carries: Mapping[Node, Node], captured: Mapping[Node, Node], results: Sequence[Node],
    has_condition: bool = False, is_checkpointed: bool = False,
) -> list[Node]:  # fmt: skip
    """The results of a loop whose body gives `results`: the next carries, then the outputs to stack.

    The body is a graph over parameters. `carries` and `captured` give what each stands for outside.
    """
    order = list(dict.fromkeys([*carries, *pending_order(results)]))
    tape, inputs, variables = record(order, results)
    sources = [carries.get(node) or captured.get(node, node) for node in inputs]
    sizes = tuple(None if variable is index else variable.index for variable in variables)
    return call_results(Op.LOOP, sources, Loop(trips, sizes, Body(tape, len(carries), has_condition, is_checkpointed)))
