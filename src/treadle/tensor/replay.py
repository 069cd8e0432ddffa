"""One trace of a jitted function, and running it again on other tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from treadle.ir.graph import Node, pending_order, stored
from treadle.ir.index import Affine, Index, Symbol, evaluate, fresh_symbol, substitute
from treadle.ir.tape import map_sizes, record
from treadle.runtime.compute import Inputs, compute, results_of
from treadle.runtime.program import prepare
from treadle.support.errors import TraceError
from treadle.support.memory import Buffer
from treadle.support.settings import settings
from treadle.support.tree import flatten_tree, unflatten_tree
from treadle.tensor.core import Core
from treadle.tensor.state import Cell, Trace, active_trace


class Replay:
    """A traced function as a program. Its operands are the tensor arguments, then the captured cells."""

    def __init__(
        self, function: Callable[..., Any], structure: tuple[Any, Any], leaves: list[Any], variables: list[Symbol]
    ) -> None:
        self._variables = [fresh_symbol(each.name, each.low, each.high) for each in variables]
        self._tensor_places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Core)]
        trace = Trace()
        token = active_trace.set(trace)
        try:
            stand_ins = iter(self._stand_ins(trace, leaves, variables))
            args = unflatten_tree(structure[0], stand_ins)
            kwargs = unflatten_tree(structure[1], stand_ins) if structure[1] else {}
            results: list[Any] = []
            self._structure = flatten_tree(function(*args, **kwargs), results)
            self._results = [
                (type(leaf), _type_of(leaf._node)) if isinstance(leaf, Core) else (None, leaf) for leaf in results
            ]
            returned = [leaf._node for leaf in results if isinstance(leaf, Core)]
        finally:
            active_trace.reset(token)

        self._captured = list(trace.shadows)
        self._requirements = list(trace.requirements.values())
        operands = {parameter: number for number, parameter in enumerate(trace.parameters.values())}
        self._captured_types = [_type_of(node) for node in operands][len(self._tensor_places) :]
        written = {operands[first]: cell.node for cell, first in trace.parameters.items() if cell.node is not first}
        outputs = [*written.values(), *returned]
        tape, inputs, self._tape_variables = record(pending_order(outputs), outputs)
        if any(node.result is None and node not in operands for node in inputs):
            raise TraceError("a jitted function used a tensor that was left behind by another trace.")
        self._inputs = [node.result or operands[node] for node in inputs]
        """For each input of the program, a buffer that was made while tracing, or the number of an operand."""
        self._written = list(written)
        donations = [(output, self._inputs.index(each)) for output, each in enumerate(written) if each in self._inputs]
        self._program = prepare(tape, tuple(donations), settings())
        trace.shadows, trace.parameters = {}, {}

    def _stand_ins(self, trace: Trace, leaves: list[Any], variables: list[Symbol]) -> list[Any]:
        traced = {variable: own.index for variable, own in zip(variables, self._variables)}
        stand_ins = []
        for leaf in leaves:
            if isinstance(leaf, Core):
                node = leaf._cell.read(leaf._view)
                shape = map_sizes(node.shape, lambda size: substitute(size, traced))
                leaf = leaf._of(node)
                leaf._cell = trace.parameter(shape, node.dtype, node.device)
            stand_ins.append(substitute(leaf, traced) if isinstance(leaf, Affine) else leaf)
        return stand_ins

    def is_stale(self) -> bool:
        """Whether a captured tensor has been given another dtype or device since the trace."""
        for cell, (_, dtype, device) in zip(self._captured, self._captured_types):
            if cell.node.dtype is not dtype or cell.node.device != device:
                return True
        return False

    def writes_through_alias(self, leaves: list[Any]) -> bool:
        """Whether a written tensor is also reached as another operand, which the trace took to be independent."""
        if not self._written or not self._tensor_places:
            return False
        cells = [*(leaves[place]._cell for place in self._tensor_places), *self._captured]
        return len(set(cells)) < len(cells) and any(cells.count(cells[operand]) > 1 for operand in self._written)

    def __call__(self, leaves: list[Any], variables: list[Symbol]) -> Any:
        values = self._check_requirements(variables) if variables else {}
        arguments: list[Core] = [leaves[place] for place in self._tensor_places]
        inputs = self._gather_inputs(arguments)
        integers = [values[each] if each in values else evaluate(each.index) for each in self._tape_variables]
        buffers = iter(
            self._run_writing(inputs, integers, arguments) if self._written else inputs.run(self._program, integers)
        )
        actual = {own: variable.index for own, variable in zip(self._variables, variables)} if variables else None
        results = []
        for kind, result in self._results:
            if actual:
                result = map_sizes(result, lambda size: substitute(size, actual))
            results.append(result if kind is None else kind._of(stored(next(buffers), *result)))
        return results[0] if self._structure is None else unflatten_tree(self._structure, iter(results))

    def _check_requirements(self, variables: list[Symbol]) -> dict[Symbol, int]:
        values = {own: evaluate(variable.index) for own, variable in zip(self._variables, variables)}

        def value_of(size: Index) -> int:
            return evaluate(size, values)

        for margin, error in self._requirements:
            if value_of(margin) < 0:
                raise error(value_of)
        return values

    def _gather_inputs(self, arguments: list[Core]) -> Inputs:
        nodes = [tensor._cell.read(tensor._view) for tensor in arguments] + [cell.node for cell in self._captured]
        buffers = [nodes[each].result if isinstance(each, int) else each for each in self._inputs]
        if None in buffers:
            compute([nodes[each] for each in self._inputs if isinstance(each, int)])
            buffers = [results_of([nodes[each]])[0] if isinstance(each, int) else each for each in self._inputs]
        return Inputs(buffers)  # type: ignore[arg-type]

    def _run_writing(self, inputs: Inputs, integers: list[int], arguments: list[Core]) -> list[Buffer]:
        """Runs the program and makes its writes. Returns the buffers of the function's results."""
        cells = [*(tensor._cell for tensor in arguments), *self._captured]
        views = [*(tensor._view for tensor in arguments), *[None] * len(self._captured)]
        types = [_type_of(cells[operand].read(views[operand])) for operand in self._written]
        released: list[tuple[Cell, weakref.ref[Node], int]] = []
        try:
            # Each cell lets go of its old value, whose buffer then lives on only if something else needs it.
            for number in self._program.overwritten:
                operand = self._inputs[number]
                if isinstance(operand, int) and views[operand] is None:
                    cell = cells[operand]
                    released.append((cell, weakref.ref(cell.node), number))
                    cell.set(Node(cell.node.op, (), None, *_type_of(cell.node)))
            buffers = inputs.run(self._program, integers)
        except BaseException:
            for cell, old, number in released:
                cell.set(old() or stored(inputs.buffer(number), *_type_of(cell.node)))
            raise
        for operand, buffer, node_type in zip(self._written, buffers, types):
            if views[operand] is None:
                cells[operand].set(stored(buffer, *node_type))
            else:
                cells[operand].write(views[operand], stored(buffer, *node_type))
        return buffers[len(self._written) :]


def _type_of(node: Node) -> tuple[Any, Any, Any]:
    return node.shape, node.dtype, node.device
