"""Running one trace of a jitted function on the tensors of a call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.ir.annotations import without_annotations
from treadle.ir.graph import Graph
from treadle.ir.index import Affine, Index, Symbol, fresh_symbol
from treadle.ir.node import Node, Type
from treadle.ir.ops import Op
from treadle.lazy.boundaries import refuse_dependence
from treadle.lazy.cell import Cell, GradientSlot
from treadle.lazy.evaluation import compute
from treadle.lazy.ownership import Hold, hold
from treadle.lazy.snapshot import Snapshot
from treadle.lazy.transaction import Transaction, bookkeeping, execute
from treadle.lazy.value import Value, unshared
from treadle.runtime.packing import with_packing
from treadle.support.bits import set_bits
from treadle.support.buffers import Buffer, note_reader
from treadle.support.errors import TraceError
from treadle.support.settings import settings
from treadle.support.tree import unflatten_tree
from treadle.tensor.base import TensorBase
from treadle.tracing.ancestry import Ancestry
from treadle.tracing.binding import Binding, Bindings
from treadle.tracing.integers import integer_in, recorded, with_values
from treadle.tracing.traced import TracedFunction

UNFIT: Any = object()
"""What a replay gives, with nothing done, if the captured tensors are no longer as they were traced."""

_cell_of, _value_of, _is_tracked = map(operator.attrgetter, ("_cell", "value", "is_tracked"))


class _Redo:
    """Gives the outputs of one call again, with their sources, for a gradient."""

    def __init__(self, graph: Graph, inputs: Sequence[Value | Buffer]) -> None:
        self._graph, self._inputs = graph, inputs
        self.sizes: Sequence[Index] = ()
        for each in inputs:
            note_reader(each.readers, self)

    def __call__(self, number: int) -> Value:
        snapshot = Snapshot()

        def input_node(parameter: Node) -> Node:
            given = self._inputs[parameter.arg]
            return snapshot.node(given if isinstance(given, Value) else Value.stored(given, *parameter.type))

        return snapshot.thaw([self._graph.rebuild(input_node, self.sizes)[number]])[0]


class Call(NamedTuple):
    """What a call gives a trace."""

    arguments: Sequence[TensorBase]
    variables: Sequence[Symbol] = ()
    integers: tuple[int, ...] = ()
    """The values of the variables, and then the sizes of the tensors, as far as those vary."""


class Unfit(NamedTuple):
    """What a replay gives, with nothing done, if the sizes that it `measured` take the function another way."""

    measured: tuple[int, ...]


class Replay:
    """A traced function, compiled. Its operands and outputs are those of the `TracedFunction`.

    It copies the facts that a call needs, and does not hold the `TracedFunction`, whose values may then be freed.
    """

    def __init__(self, traced: TracedFunction) -> None:
        self._captured, self._argument_slots = traced.captured, traced.argument_slots
        self._variables, self.measures = traced.integers.variables, len(traced.integers.counts)
        self.guards, self._found_gradients, self._decoded = traced.guards, traced.found_gradients, traced.decoded
        self._differentiated, self._boundaries = traced.differentiated, traced.boundaries
        self.has_gradient_checks = bool(self._differentiated or self._boundaries)
        self._written, self._gradients = traced.written, traced.gradients
        self.has_effects = bool(self._written or self._gradients)
        # A step of training is not differentiated, and a history would keep its old weights from being overwritten.
        self._keeps_history = not traced.is_training_step
        self.structure, self._results, self._first_result = traced.structure, traced.results, traced.first_result
        self._compile(traced)
        self._ancestry = Ancestry(traced.outputs, traced.operands)

    def _compile(self, traced: TracedFunction) -> None:
        operands, integers = traced.operands, traced.integers
        self._graph, inputs, self._graph_variables = recorded([*traced.outputs, *integers.counts], operands)
        self.inputs: list[Buffer | int] = [value.buffer or operands[value] for value in inputs]
        """For each input of the executable, a buffer that was made while tracing, or the number of an operand."""
        self._used = [each for each in self.inputs if isinstance(each, int)]
        for each in self.inputs:
            if isinstance(each, Buffer):
                note_reader(each.readers, self)
        places = {each: number for number, each in enumerate(self.inputs)}
        donations = tuple((output, places[each]) for output, each in enumerate(self._written) if each in places)
        captured = range(len(self._argument_slots), len(operands))
        weights = {*traced.constant_arguments, *captured} - {*self._written}
        steady = {number for each, number in places.items() if isinstance(each, Buffer) or each in weights}
        packed, self.packing = with_packing(without_annotations(self._graph), steady, settings())
        types = tuple(value.type for value in traced.outputs)
        self.bind = Bindings(packed, self._graph_variables, donations, types, integers, traced.requirements).of

    def new_tensors(self, binding: Binding) -> list[tuple[type[TensorBase], Type, list[int] | None]]:
        """If the function only returns new tensors on the host: each one's class and type, and the operands that its
        gradient would reach, or None for all."""
        executable, kinds = binding.executable, [kind for kind, _ in self._results if kind]
        if self.has_effects or self._found_gradients or self.measures or len(kinds) < len(self._results):
            return []
        if executable.homes or not executable.has_own_results or self._decoded:
            return []
        operand_count = len(self._argument_slots) + len(self._captured)
        ancestors = [None if mask.bit_count() == operand_count else set_bits(mask) for mask in self._ancestry.masks]
        return [*zip(kinds, binding.types, ancestors)]

    # Checking a call.

    def _slot(self, slot: GradientSlot, arguments: Sequence[TensorBase]) -> GradientSlot:
        """The slot that one of the trace's stands for in a call."""
        return arguments[self._argument_slots[slot]]._slot if slot in self._argument_slots else slot

    def _cells(self, arguments: Sequence[TensorBase]) -> list[Cell]:
        """The cells of the captured operands."""
        if not self._found_gradients:
            return self._captured  # type: ignore[return-value]
        return [each if isinstance(each, Cell) else self._slot(each, arguments).cell for each in self._captured]  # type: ignore[misc]

    def fits(self, arguments: Sequence[TensorBase]) -> bool:
        """Whether the captured tensors, and the gradients that the function reads, are as they were traced."""
        for cell, dtype, device, wanted, partings in self.guards:
            value = cell.value
            if value.dtype is not dtype or value.device != device or cell.wanted != wanted or cell.partings != partings:
                return False
        for slot, gradient_type in self._found_gradients.items():
            if ((gradient := self._slot(slot, arguments).cell) and gradient.value.type[1:]) != gradient_type:
                return False
        return not self._decoded or all(cell.value is value for cell, value in self._decoded)

    def writes_through_alias(self, arguments: Sequence[TensorBase]) -> bool:
        """Whether a written tensor is also reached as another operand, which the trace took to be independent."""
        if not arguments or not self.has_effects:
            return False
        if self._gradients and len({self._slot(slot, arguments) for slot in self._gradients}) < len(self._gradients):
            return True
        cells = [*map(_cell_of, arguments), *self._cells(arguments)]
        return len(set(cells)) < len(cells) and any(cells.count(cells[operand]) > 1 for operand in self._written)

    def _refuse_lost_gradients(self, arguments: Sequence[TensorBase], operands: Sequence[Value]) -> None:
        if any(operands[number].is_tracked and not operands[number].slot for number in self._differentiated):
            raise TraceError(
                "backward in a jitted function cannot go on into the history of a tensor that was computed outside. "
                "Compute that tensor inside, or detach() it."
            )
        captured = self._cells(arguments)
        for reached, targets in self._boundaries:
            # An argument's stand-in has no view from outside, so one belongs to a captured cell.
            wanted = [(at, captured[at - len(arguments)].read(view) if view else operands[at]) for at, view in targets]
            refuse_dependence({number: operands[number] for number in reached}, wanted)

    # Calling.

    def __call__(self, call: Call, binding: Binding) -> Any:
        """The results, UNFIT, or an `Unfit`."""
        if self.has_effects:
            transaction = Transaction()
            ran = transaction.perform(functools.partial(self._run_with_effects, call, binding))
            if ran is UNFIT or isinstance(ran, Unfit):
                return ran
            (outputs, binding), buffers = ran, transaction.buffers
        else:
            if (operands := self._operands(call.arguments)) is None:
                return UNFIT
            if self.has_gradient_checks:
                self._refuse_lost_gradients(call.arguments, operands)
            outputs, redo = self._new_outputs(operands, call, binding)
            if isinstance(ready := self._ready(call, binding, operands, outputs, redo), Unfit):
                return ready
            binding, inputs = ready
            buffers = execute(binding.executable, inputs, binding.sizes)
        results, number = [], self._first_result
        for kind, result in self._results:
            if kind is not None:
                outputs[number].fill(unshared(buffers[number]))
                result = kind._of(outputs[number])
                number += 1
            elif isinstance(result, Affine):
                result = self._with_variables(with_values(result, binding.dimensions), call)
            results.append(result)
        return results[0] if self.structure is None else unflatten_tree(self.structure, iter(results))

    def _with_variables(self, traced: Any, call: Call) -> Any:
        """`traced`, with the caller's `Variable`s for the trace's own."""
        if not call.variables:
            return traced
        return with_values(traced, {own: given.index for own, given in zip(self._variables, call.variables)})

    def _operands(self, arguments: Sequence[TensorBase]) -> Hold | None:
        """The operands' values at one moment, or None if the trace does not fit that moment."""
        operands = hold(())
        with bookkeeping:
            if not self.fits(arguments):
                return None
            for tensor in arguments:
                operands.append(tensor._cell.read(tensor._view))
            operands += map(_value_of, self._cells(arguments))
        return operands

    def input_buffers(self, arguments: Sequence[TensorBase], operands: Sequence[Value]) -> list[Buffer]:
        """Those of the executable's inputs. Pending operands are computed first, and writers are waited for."""
        buffers = []
        for each in self.inputs:
            buffer = operands[each].buffer if isinstance(each, int) else each
            if buffer is None or buffer.writer:
                used = [operands[number] for number in self._used]
                compute(used, [value for value, tensor in zip(operands, arguments) if tensor._view])
                return self.input_buffers(arguments, operands)
            buffers.append(buffer)
        return buffers

    def _ready(
        self, call: Call, binding: Binding, operands: Sequence[Value], outputs: Sequence[Value], redo: _Redo | None
    ) -> tuple[Binding, list[Buffer]] | Unfit:
        """The last executable's binding and inputs. Finding the sizes that depend on data writes nothing."""
        inputs, integers = self.input_buffers(call.arguments, operands), call.integers
        if self.packing:
            inputs += self.packing.copies(inputs)
        for _ in range(self.measures):
            count, *handed = execute(binding.executable, inputs, binding.sizes)
            inputs += [Buffer(each.memory.copy()) if each in inputs else each for each in handed]
            integers = (*integers, integer_in(count))
            if (following := self.bind(integers)) is None:
                return Unfit(integers[len(call.integers) :])
            binding = following
        if self.measures:
            for value, (shape, _, _) in zip(outputs, self._with_variables(binding.types, call)):
                value.shape = shape
        if redo:
            redo.sizes = [
                size if symbol in binding.dimensions else fresh_symbol(symbol.name, symbol.low, symbol.high, size).index
                for symbol, size in zip(self._graph_variables, binding.sizes)
            ]
        return binding, inputs

    def _new_outputs(self, operands: Sequence[Value], call: Call, binding: Binding) -> tuple[list[Value], _Redo | None]:
        """Values for the run to fill. Each has a way back to the operands, if a gradient may need one."""
        types = self._with_variables(binding.types, call) if binding.has_open_types else binding.types
        outputs = [Value(Op.BUFFER, (), None, shape, dtype, device) for shape, dtype, device in types]
        for value, made_from in zip(outputs, self._ancestry.made_from(operands)):
            value.made_from = made_from
        if not self._keeps_history or not any(map(_is_tracked, operands)):
            return outputs, None
        tracked = sum(1 << number for number, value in enumerate(operands) if value.is_tracked)
        if not (reached := [number for number, mask in enumerate(self._ancestry.masks) if mask & tracked]):
            return outputs, None
        redo = _Redo(self._graph, [operands[each] if isinstance(each, int) else each for each in self.inputs])
        for number in reached:
            value = outputs[number]
            value.is_tracked, value.redo, value.made_from = True, functools.partial(redo, number), ()
        return outputs, redo

    def _run_with_effects(self, call: Call, binding: Binding, transaction: Transaction) -> Any:
        """The writes are made before the run, so calls from several threads take effect in the order they began."""
        arguments = call.arguments
        while True:
            with bookkeeping:
                if (operands := self._operands(arguments)) is None:
                    return UNFIT
                used = map(operands.__getitem__, self._used)
                pending = [value for value in used if not value.buffer and not value.transaction]
                if not pending:
                    if self.has_gradient_checks:
                        self._refuse_lost_gradients(arguments, operands)
                    outputs, redo = self._new_outputs(operands, call, binding)
                    self._write(arguments, operands, outputs, transaction)
                    break
            # A pending write that fails can be taken back only while it is still the value of its cell.
            compute(pending, [value for value, tensor in zip(operands, arguments) if tensor._view])
        if isinstance(ready := self._ready(call, binding, operands, outputs, redo), Unfit):
            return ready
        binding, inputs = ready
        transaction.run(binding.executable, inputs, binding.sizes, operands)
        return outputs, binding

    def _write(
        self, arguments: Sequence[TensorBase], operands: Sequence[Value], outputs: Sequence[Value],
        transaction: Transaction,
    ) -> None:  # fmt: skip
        """Gives each tensor that is written, and each gradient that is set, its output of the run."""
        cells = [*map(_cell_of, arguments), *self._cells(arguments)]
        written, through_views = {}, []
        for operand, new in zip(self._written, outputs):
            if operand < len(arguments) and (view := arguments[operand]._view):
                through_views.append((cells[operand], view, new))
            else:
                written[cells[operand]] = new
        olds: list[Value | None] = [*map(operands.__getitem__, self._written)]
        gradients: dict[GradientSlot, Cell | None] = {}
        for traced, is_set in self._gradients.items():
            slot = self._slot(traced, arguments)
            gradients[slot] = None
            if is_set:
                gradients[slot] = Cell(outputs[len(olds)], None)
                olds.append(slot.cell.value if slot.cell else None)
        transaction.mark(outputs[: len(olds)], written)
        transaction.replace(olds, gradients)
        for cell, view, new in through_views:
            transaction.record(functools.partial(cell.write, view, new))
