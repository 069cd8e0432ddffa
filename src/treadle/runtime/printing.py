"""Running a graph that prints. It is cut at each print, and a loop that prints is repeated from Python.

So a line appears as soon as its values are known, even if the run later fails or never ends, and no planner or back end
knows of printing. The pieces between the cuts are compiled as any graph is.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from treadle.ir.graph import Graph, record
from treadle.ir.index import Symbol, evaluate
from treadle.ir.loop import loop_index, stand_ins
from treadle.ir.node import Node, constant, parameter, spans_along, topological_order
from treadle.ir.ops import Message, Op, Span
from treadle.ir.shape import actual_shape
from treadle.ir.turns import is_turn, prints, silenced
from treadle.passes.cutting import handed_on
from treadle.runtime.executable import Donations, Executable, run_aside
from treadle.runtime.watch import Watcher, watcher
from treadle.support.arrays_as_text import Formatted, printable
from treadle.support.memory import Array, Memory
from treadle.support.traversal import postorder

Compile: TypeAlias = Callable[[Graph, Donations], Executable]
Values: TypeAlias = dict[Node, Memory]
Integers: TypeAlias = Mapping[Symbol, int]


def lines_of(message: Message, arrays: Sequence[Array]) -> Iterator[str]:
    """The message as text: one line, or under `vmap` one for each example."""
    if message.batchings:
        *inner, varies = message.batchings
        for example in range(len(arrays[varies.index(True)])):
            own = [array[example, ...] if flag else array for array, flag in zip(arrays, varies)]
            yield from lines_of(message._replace(batchings=tuple(inner)), own)
        return
    values = (printable(array).view(Formatted) for array in arrays)
    arguments = [*zip(message.names, (next(values) if text is None else text for text in message.texts))]
    by_name = {name: argument for name, argument in arguments if name}
    yield message.format.format(*(argument for name, argument in arguments if not name), **by_name)


def show(message: Message, arrays: Sequence[Array]) -> None:
    for line in lines_of(message, arrays):
        print(line, flush=True)


def _array(node: Node, values: Values, integers: Integers) -> Array:
    return values[node].array(node.dtype.numpy, actual_shape(node.shape, integers))


def _pending(nodes: Sequence[Node], known: Collection[Node]) -> list[Node]:
    """`nodes` and their ancestors, back to the `known` ones, with each after its sources."""
    return postorder(nodes, lambda node: () if node in known else node.sources)


class _Piece:
    """Computes `outputs` from the `known` nodes. The first output may take the memory of the one that it `replaces`."""

    def __init__(self, outputs: list[Node], known: Collection[Node], compile: Compile, replaces: Node | None = None):
        order = _pending(outputs, known)
        graph, self._inputs, self._variables = record(order, outputs, {node: node for node in order if node in known})
        donations = ((0, self._inputs.index(replaces)),) if replaces else ()
        self.outputs, self._executable = outputs, compile(silenced(graph), donations)

    def run(self, values: Values, integers: Integers) -> None:
        sizes = [evaluate(variable.index, integers) for variable in self._variables]
        values.update(zip(self.outputs, run_aside(self._executable, [values[node] for node in self._inputs], sizes)))


class _Print:
    def __init__(self, node: Node) -> None:
        self.outputs = [node]

    def run(self, values: Values, integers: Integers) -> None:
        (node,) = self.outputs
        show(node.arg, [_array(source, values, integers) for source in node.sources[1:]])
        values[node] = values[node.sources[0]]


class _Stack:
    """One of a loop's stacked outputs, which gets the value of `row` in each iteration."""

    def __init__(self, stack: Node, row: Node, index: Symbol, compile: Compile) -> None:
        self._node, self._row = stack, row
        spans = spans_along(stack.shape, 0, Span(index.index, 1))
        updated = stack.apply(Op.UPDATE, row.reshape((1, *row.shape)), arg=spans)
        self._zeros = _Piece([constant(0, *stack.type)], (), compile)
        self._update = _Piece([updated], {stack, row}, compile, replaces=stack)

    def start(self, integers: Integers) -> Memory:
        values: Values = {}
        self._zeros.run(values, integers)
        return values[self._zeros.outputs[0]]

    def extended(self, stack: Memory, row: Memory, integers: Integers) -> Memory:
        values = {self._node: stack, self._row: row}
        self._update.run(values, integers)
        return values[self._update.outputs[0]]


class _Loop:
    def __init__(self, call: Node, outputs: list[Node], compile: Compile) -> None:
        """`outputs` are the results of the loop that are used."""
        self._call, self.outputs, self._index = call, outputs, loop_index(call.arg.trips)
        self._inputs, self._carries = stand_ins(call.sources), call.arg.body.carries
        results = call.arg.iteration(self._index.index, self._inputs)
        stacked = sorted({node.arg for node in outputs if node.arg >= self._carries})
        self._body = _Block(self._inputs, [*results[: self._carries], *map(results.__getitem__, stacked)], compile)
        self._stacks = {
            number: _Stack(parameter(*call.arg.types[number]), parameter(*results[number].type), self._index, compile)
            for number in stacked
        }

    def run(self, values: Values, integers: Integers, watching: Watcher | None = None) -> None:
        loop, inputs = self._call.arg, [values[source] for source in self._call.sources]
        stacks = {number: stack.start(integers) for number, stack in self._stacks.items()}
        for step in range(evaluate(loop.trips, integers)):
            if loop.body.has_condition and not inputs[0].array(self._inputs[0].dtype.numpy, ()):
                break
            own = {**integers, self._index: step}
            results = self._body.run(inputs, own)
            inputs[: self._carries] = results[: self._carries]
            for number, row in zip(stacks, results[self._carries :]):
                stacks[number] = self._stacks[number].extended(stacks[number], row, own)
            if watching:
                watching.note(step + 1)
                if watching.is_interrupted:
                    break
        values.update((node, stacks[node.arg] if node.arg in stacks else inputs[node.arg]) for node in self.outputs)


class _Block:
    """The pieces, prints and loops that compute `outputs`, in order."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], compile: Compile) -> None:
        self._inputs, self._outputs, self._compile = inputs, outputs, compile
        self._steps: list[_Piece | _Print | _Loop] = []
        self._known = set(inputs)
        order = topological_order(outputs)
        for node in order:
            if node.op is Op.PRINT:
                self._compute(node.sources)
                self._add(_Print(node))
            elif node.op is Op.LOOP and prints(node.arg.body.graph):
                results = [each for each in order if each.op is Op.OUTPUT and each.sources[0] is node]
                if any(map(is_turn, results)):
                    self._compute(node.sources)
                    self._add(_Loop(node, results, compile))
        self._compute(outputs)

    def _add(self, step: _Piece | _Print | _Loop) -> None:
        self._steps.append(step)
        self._known.update(step.outputs)

    def _compute(self, nodes: Sequence[Node]) -> None:
        """Adds a piece that computes `nodes`. It also keeps what it computes on the way, if that is needed later."""
        wanted = [*nodes, *handed_on({*self._known, *_pending(nodes, self._known)}, self._outputs)]
        if unknown := [node for node in dict.fromkeys(wanted) if node not in self._known]:
            self._add(_Piece(unknown, self._known, self._compile))

    def run(self, inputs: Sequence[Memory], integers: Integers, watching: Watcher | None = None) -> list[Memory]:
        values = dict(zip(self._inputs, inputs))
        for step in self._steps:
            if isinstance(step, _Loop):
                step.run(values, integers, watching)
            else:
                step.run(values, integers)
        return [values[node] for node in self._outputs]


class PrintingExecutable(Executable):
    def __init__(self, graph: Graph, compile: Compile) -> None:
        inputs, outputs = graph.opened()
        self._numbers, self._variables = [node.arg for node in inputs], graph.variables
        self._block = _Block(inputs, outputs, compile)

    def run(self, inputs: list[Memory], sizes: Sequence[int], results: list[Memory]) -> None:
        given = [inputs[number] for number in self._numbers]
        found = self._block.run(given, dict(zip(self._variables, sizes)), watcher.get())
        results += [memory.copy() if memory in given else memory for memory in found]  # A block has one owner.
