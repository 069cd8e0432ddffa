"""One trace of a jitted function, and running it again on other tensors."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.ir.graph import map_sizes, record
from treadle.ir.index import Affine, Index, Symbol, evaluate, fresh_symbol, substitute
from treadle.ir.node import Node, pending_order, stored
from treadle.ir.ops import Op
from treadle.lazy.cell import Cell, GradientSlot, Trace
from treadle.lazy.evaluation import Inputs, compute, results_of, unshared
from treadle.lazy.history import Trails, history
from treadle.runtime.compiled import CompiledProgram
from treadle.runtime.packing import with_packing
from treadle.runtime.program import prepare
from treadle.support.bits import set_bits
from treadle.support.errors import TraceError
from treadle.support.memory import Buffer
from treadle.support.settings import settings
from treadle.support.tree import flatten_tree, unflatten_tree
from treadle.tensor.base import TensorBase
from treadle.tracing.ancestry import Ancestry
from treadle.tracing.boundaries import refuse_dependence
from treadle.tracing.shortcut import Shortcut


class Origins(NamedTuple):
    """Where the outputs of one call come from. The operands' nodes are held only if some are `tracked`."""

    made_from: list[Trails]
    tracked: int
    """A bit for each operand."""
    nodes: list[Node]


class Replay:
    """A traced function as a program. Its operands are the tensor arguments, then the captured cells."""

    def __init__(
        self, function: Callable[..., Any], structure: tuple[Any, Any], leaves: list[Any], variables: list[Symbol]
    ) -> None:
        self._variables = [fresh_symbol(each.name, each.low, each.high) for each in variables]
        trace = Trace()
        self._argument_slots: dict[GradientSlot, int] = {}
        returned = trace.call(lambda: self._call_traced(function, structure, self._stand_ins(trace, leaves, variables)))

        operands = {parameter: number for number, parameter in enumerate(trace.parameters.values())}
        self._captured = trace.captured
        self._note_conditions(trace, operands)
        written = {cell: operands[first] for cell, first in trace.parameters.items() if trace.is_written(cell)}
        self._written = list(written.values())
        gradients = {
            slot: cell for slot, cell in trace.gradients.items() if cell is not trace.found_gradients.get(slot, slot)
        }
        self._gradients = {slot: cell and cell.node.type for slot, cell in gradients.items()}
        # A step of training is not differentiated, and a history would keep its old weights from being overwritten.
        self._keeps_history = not gradients and not any(cell.wanted for cell in written)

        outputs = [*(cell.node for cell in (*written, *gradients.values()) if cell), *returned]
        self._compile(outputs, operands)
        self._ancestry = Ancestry(outputs, operands)
        self.shortcut = self._shortcut(structure, leaves, trace)
        trace.clear()

    def _call_traced(
        self, function: Callable[..., Any], structure: tuple[Any, Any], stand_ins: list[Any]
    ) -> list[Node]:
        """Notes the form of what `function` returns, and gives the nodes of the tensors in it."""
        leaves = iter(stand_ins)
        args = unflatten_tree(structure[0], leaves)
        kwargs = unflatten_tree(structure[1], leaves) if structure[1] else {}
        results: list[Any] = []
        self._structure = flatten_tree(function(*args, **kwargs), results)
        self._results = [
            (type(leaf), leaf._node.type) if isinstance(leaf, TensorBase) else (None, leaf) for leaf in results
        ]
        return [leaf._node for leaf in results if isinstance(leaf, TensorBase)]

    def _note_conditions(self, trace: Trace, operands: dict[Node, int]) -> None:
        """What the trace took for granted, which each call must check."""
        self._guards = [(cell, cell.node.dtype, cell.node.device, cell.wanted) for cell in trace.shadows]
        self._found = {slot: cell and cell.node.type for slot, cell in trace.found_gradients.items()}
        self._requirements = list(trace.requirements.values())
        self._differentiated = [operands[node] for node in trace.differentiated if node in operands]
        self._cuts = [
            (
                [operands[node] for node in reached if node in operands],
                [(operands[trace.parameters[cell]], view) for cell, view in targets],
            )
            for reached, targets in trace.cuts
            if targets and len(reached) > 1
        ]

    def _compile(self, outputs: list[Node], operands: dict[Node, int]) -> None:
        """The first of `outputs` are the new values of the written operands, and may take over their memory."""
        self._graph, inputs, self._graph_variables = record(pending_order(outputs), outputs)
        if any(node.result is None and node not in operands for node in inputs):
            raise TraceError("a jitted function used a tensor that was left behind by another trace.")
        self._inputs = [node.result or operands[node] for node in inputs]
        """For each input of the program, a buffer that was made while tracing, or the number of an operand."""
        donations = [
            (output, self._inputs.index(each)) for output, each in enumerate(self._written) if each in self._inputs
        ]
        only_read = {*range(len(self._argument_slots), len(operands))} - {*self._written}
        steady = {number for number, each in enumerate(self._inputs) if not isinstance(each, int) or each in only_read}
        packed, self._packing = with_packing(self._graph, steady, settings())
        self._program = prepare(packed, tuple(donations), settings())

    def _shortcut(self, structure: tuple[Any, Any], leaves: list[Any], trace: Trace) -> Shortcut | None:
        """There is one for a function on the CPU from positional tensors to new tensors, with no effects."""
        program, count = self._program, len(self._results)
        if structure[1] or any(structure[0][2]) or not all(isinstance(leaf, TensorBase) for leaf in leaves):
            return None
        if self._written or self._gradients or self._found or self._variables or self._graph_variables:
            return None
        if any(cell.wanted for cell in (*trace.shadows, *(leaf._cell for leaf in leaves))):
            return None
        if not isinstance(program, CompiledProgram) or program.outputs != [*range(count)] or program.unchanged:
            return None
        masks = self._ancestry.masks
        results = [(kind, of, set_bits(mask)) for (kind, of), mask in zip(self._results, masks) if kind]
        types = [node.type for node in trace.parameters.values()]
        return Shortcut(
            program, self._packing, types, self._cells([]), self._inputs, results, self._structure, bool(self._cuts)
        )

    def _stand_ins(self, trace: Trace, leaves: list[Any], variables: list[Symbol]) -> list[Any]:
        traced = {variable: own.index for variable, own in zip(variables, self._variables)}
        stand_ins = []
        for leaf in leaves:
            if isinstance(leaf, TensorBase):
                node, real = leaf._cell.read(leaf._view), leaf
                shape = map_sizes(node.shape, lambda size: substitute(size, traced))
                leaf = leaf._of(node.filled(0))
                leaf._cell = trace.parameter(shape, node.dtype, node.device)
                slot = leaf._cell.slot = GradientSlot(None, real._slot.cell)
                self._argument_slots[slot] = len(self._argument_slots)
                leaf.requires_grad = True if real._is_leaf else None
            stand_ins.append(substitute(leaf, traced) if isinstance(leaf, Affine) else leaf)
        return stand_ins

    def _slot(self, slot: GradientSlot, arguments: list[TensorBase]) -> GradientSlot:
        return arguments[self._argument_slots[slot]]._slot if slot in self._argument_slots else slot

    def _cells(self, arguments: list[TensorBase]) -> list[Cell]:
        """The cells of the captured operands."""
        if not self._found:
            return self._captured  # type: ignore[return-value]
        return [each if isinstance(each, Cell) else self._slot(each, arguments).cell for each in self._captured]  # type: ignore[misc]

    def fits(self, arguments: list[TensorBase]) -> bool:
        """Whether the captured tensors, and the gradients that the function reads, are as they were traced."""
        for cell, dtype, device, wanted in self._guards:
            if cell.node.dtype is not dtype or cell.node.device != device or cell.wanted != wanted:
                return False
        for slot, node_type in self._found.items():
            if ((gradient := self._slot(slot, arguments).cell) and gradient.node.type) != node_type:
                return False
        return True

    def writes_through_alias(self, arguments: list[TensorBase]) -> bool:
        """Whether a written tensor is also reached as another operand, which the trace took to be independent."""
        if not arguments or not (self._written or self._gradients):
            return False
        if len({self._slot(slot, arguments) for slot in self._gradients}) < len(self._gradients):
            return True
        cells = [*(tensor._cell for tensor in arguments), *self._cells(arguments)]
        return len(set(cells)) < len(cells) and any(cells.count(cells[operand]) > 1 for operand in self._written)

    def __call__(self, arguments: list[TensorBase], variables: list[Symbol]) -> Any:
        values = self._check_requirements(variables) if variables else {}
        integers = [values[each] if each in values else evaluate(each.index) for each in self._graph_variables]
        actual = {own: variable.index for own, variable in zip(self._variables, variables)} if variables else None
        captured = self._cells(arguments)
        inputs, origins = self._gather_inputs(arguments, captured)
        if self._written:
            buffers = self._run_writing(inputs, integers, arguments, captured, origins)
        else:
            buffers = inputs.run(self._program, integers)
        numbers = itertools.count(len(self._written))

        def output(node_type: Any) -> Node:
            if actual:
                node_type = map_sizes(node_type, lambda size: substitute(size, actual))
            return self._output(number := next(numbers), buffers[number], node_type, origins, integers)

        for slot, node_type in self._gradients.items():
            self._slot(slot, arguments).cell = node_type and Cell(output(node_type), None)
        results = []
        for kind, result in self._results:
            if kind is not None:
                result = kind._of(output(result))
            elif actual:
                result = map_sizes(result, lambda size: substitute(size, actual))
            results.append(result)
        return results[0] if self._structure is None else unflatten_tree(self._structure, iter(results))

    def _output(self, number: int, buffer: Buffer, node_type: Any, origins: Origins, integers: list[int]) -> Node:
        """The node of an output, with a way back to the operands if a gradient may need one."""
        node = stored(unshared(buffer) if buffer.sharer else buffer, *node_type)
        if origins.tracked & self._ancestry.masks[number]:
            node.op, node.tracking = Op.DEFERRED, True
            node.arg = functools.partial(self._redone, number, origins.nodes, integers)
        else:
            node.made_from = origins.made_from[number]
        return node

    def _redone(self, number: int, nodes: list[Node], integers: list[int]) -> Node:
        def make_input(parameter: Node) -> Node:
            source = self._inputs[parameter.arg]
            return nodes[source] if isinstance(source, int) else stored(source, *parameter.type)

        values = [fresh_symbol(each.name, each.low, each.high, at) for each, at in zip(self._graph_variables, integers)]
        return self._graph.rebuild(make_input, [each.index for each in values])[number]

    def _check_requirements(self, variables: list[Symbol]) -> dict[Symbol, int]:
        values = {own: evaluate(variable.index) for own, variable in zip(self._variables, variables)}

        def value_of(size: Index) -> int:
            return evaluate(size, values)

        for margin, error in self._requirements:
            if value_of(margin) < 0:
                raise error(value_of)
        return values

    def _gather_inputs(self, arguments: list[TensorBase], captured: list[Cell]) -> tuple[Inputs, Origins]:
        nodes = [tensor._cell.read(tensor._view) for tensor in arguments] + [cell.node for cell in captured]
        if self._differentiated and any(nodes[operand].tracking is True for operand in self._differentiated):
            raise TraceError(
                "backward in a jitted function cannot go on into the history of a tensor that was computed outside. "
                "Compute that tensor inside, or detach() it."
            )
        for reached, targets in self._cuts:
            # An argument's stand-in has no view from outside, so one belongs to a captured cell.
            wanted = [(at, captured[at - len(arguments)].read(view) if view else nodes[at]) for at, view in targets]
            refuse_dependence({operand: nodes[operand] for operand in reached}, wanted)
        if derived := [node for node in nodes if node.sources and not node.made_from]:
            history.remember(derived)
        buffers = [nodes[each].result if isinstance(each, int) else each for each in self._inputs]
        if None in buffers:
            views = [node for node, tensor in zip(nodes, arguments) if tensor._view]
            compute([nodes[each] for each in self._inputs if isinstance(each, int)], views)
            buffers = [results_of([nodes[each]])[0] if isinstance(each, int) else each for each in self._inputs]
        if self._packing:
            buffers += self._packing.copies(buffers)  # type: ignore[arg-type]
        tracked = sum([1 << number for number, node in enumerate(nodes) if node.tracking]) if self._keeps_history else 0
        return Inputs(buffers), Origins(self._ancestry.made_from(nodes), tracked, nodes if tracked else [])  # type: ignore[arg-type]

    def _run_writing(
        self, inputs: Inputs, integers: list[int], arguments: list[TensorBase], captured: list[Cell], origins: Origins
    ) -> list[Buffer]:
        """Runs the program and makes its writes."""
        cells = [*(tensor._cell for tensor in arguments), *captured]
        views = [*(tensor._view for tensor in arguments), *[None] * len(captured)]
        types = [cells[operand].read(views[operand]).type for operand in self._written]
        released: list[tuple[Cell, weakref.ref[Node], int, Node]] = []

        def write(buffers: list[Buffer]) -> list[Buffer]:
            for number, (operand, node_type) in enumerate(zip(self._written, types)):
                node = self._output(number, buffers[number], node_type, origins, integers)
                if views[operand] is None:
                    cells[operand].set(node)
                else:
                    cells[operand].write(views[operand], node)
            return buffers

        try:
            # Each cell lets go of its old value, whose buffer then lives on only if something else needs it.
            for number in self._program.overwritten:
                operand = self._inputs[number]
                if isinstance(operand, int) and views[operand] is None:
                    cell = cells[operand]
                    vacant = Node(Op.BUFFER, (), None, *cell.node.type)
                    released.append((cell, weakref.ref(cell.node), number, vacant))
                    cell.set(vacant)
            return write(inputs.run(self._program, integers))
        except BaseException:
            if (buffers := inputs.salvage(self._program)) is not None:
                write(buffers)
            else:
                for cell, old, number, _ in released:
                    cell.set(old() or stored(inputs.buffer(number), *cell.node.type))
            raise
        finally:
            # Another thread may have read the cell meanwhile.
            for cell, _, _, vacant in released:
                vacant.result = cell.node.result
