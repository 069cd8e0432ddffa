"""Tracing a function once: what it read, wrote and returned. `jit` compiles that, and so does an export."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.index import Affine, Symbol
from treadle.lazy.cell import Cell, GradientSlot
from treadle.lazy.trace import Trace
from treadle.lazy.value import Value
from treadle.support.tree import flatten_tree, unflatten_tree
from treadle.tensor.arguments import as_size
from treadle.tensor.base import TensorBase
from treadle.tracing.decoding import decode_inside
from treadle.tracing.integers import TracedIntegers, is_constant


class TracedFunction:
    """A function that has been called on stand-ins for its arguments.

    Its operands are the tensor arguments, and then the cells and gradients that it captured. Its outputs are the new
    values of the operands that it wrote, then the gradients that it set, and then the tensors that it returned.
    """

    def __init__(
        self, function: Callable[..., Any], structure: tuple[Any, Any], leaves: list[Any], variables: list[Symbol],
        is_dynamic: bool, hints: Sequence[int] = (),
    ) -> None:  # fmt: skip
        """`hints` are the first of the sizes that depend on data, if this call has measured any already."""
        trace = Trace()
        self.integers = TracedIntegers(variables, is_dynamic)
        self.argument_slots: dict[GradientSlot, int] = {}
        """The slot of each tensor argument's stand-in, with the number of that argument."""
        self.constant_arguments: set[int] = set()
        """The arguments that count as weights. Other values in their places are packed on each call."""
        trace.measure = functools.partial(self.integers.measure, trace, lambda: self._actual(trace, leaves), hints)
        try:
            returned = trace.call(lambda: self._call(function, structure, self._stand_ins(trace, leaves)))
        finally:
            trace.measure = None
            self.integers.assumptions.close()
        self.operands = {parameter: number for number, parameter in enumerate(trace.parameters.values())}
        self.captured = trace.captured
        self._note_conditions(trace)
        self.decoded = decode_inside(trace)
        effects = self._note_effects(trace)
        self.outputs, self.first_result = [*effects, *returned], len(effects)
        trace.clear()

    def _stand_ins(self, trace: Trace, leaves: list[Any]) -> list[Any]:
        stand_ins: list[Any] = []
        for leaf in leaves:
            if isinstance(leaf, TensorBase):
                stand_ins.append(self._stand_in(trace, leaf))
            else:
                stand_ins.append(self.integers.own(leaf) if isinstance(leaf, Affine) else leaf)
        return stand_ins

    def _stand_in(self, trace: Trace, argument: TensorBase) -> TensorBase:
        value, number = argument._cell.read(argument._view), len(self.argument_slots)  # `_value` would capture it.
        shape = self.integers.shape(value)
        cell = trace.parameter(shape, value.dtype, value.device)
        cell.slot = GradientSlot(None)
        if gradient := argument._slot.cell:  # The trace takes only the type of a gradient that it finds.
            cell.slot.cell = Cell(Value.parameter(shape, gradient.value.dtype, gradient.value.device), None)
        self.argument_slots[cell.slot] = number
        if is_constant(value):
            self.constant_arguments.add(number)
        stand_in = argument._handle(cell, None)
        stand_in.requires_grad = True if argument._is_leaf else None
        return stand_in

    def _actual(self, trace: Trace, leaves: list[Any]) -> dict[Value, Value]:
        """What each of the parameters so far stands for, in the call that is being traced."""
        arguments = [leaf for leaf in leaves if isinstance(leaf, TensorBase)]
        slots = {slot: argument._slot for slot, argument in zip(self.argument_slots, arguments)}
        cells = (each if isinstance(each, Cell) else slots.get(each, each).cell for each in trace.captured)
        actual = [*(each._cell.read(each._view) for each in arguments), *(cell.value for cell in cells if cell)]
        return dict(zip(trace.parameters.values(), actual))

    def _call(self, function: Callable[..., Any], structure: tuple[Any, Any], stand_ins: list[Any]) -> list[Value]:
        """Notes the form of what `function` returns, and gives the values of the tensors in it."""
        leaves, (positional, named) = iter(stand_ins), structure
        args = unflatten_tree(positional, leaves)
        kwargs = unflatten_tree(named, leaves) if named else {}
        results: list[Any] = []
        self.structure = flatten_tree(function(*args, **kwargs), results)
        self.results = [
            (type(leaf), None) if isinstance(leaf, TensorBase) else (None, as_size(leaf)) for leaf in results
        ]
        """For each leaf that was returned: a tensor's class and None, or else None and the leaf itself."""
        return [leaf._value for leaf in results if isinstance(leaf, TensorBase)]

    def _note_conditions(self, trace: Trace) -> None:
        """What the trace took for granted, which each call must check."""
        operands = self.operands
        self.requirements = list(trace.requirements.values())
        self.guards = [
            (cell, cell.value.dtype, cell.value.device, cell.wanted, cell.partings) for cell in trace.shadows
        ]
        """Each captured cell, and what must stay true of it."""
        self.found_gradients = {slot: cell and cell.value.type[1:] for slot, cell in trace.found_gradients.items()}
        """The dtype and device of each gradient that the function read, or None if it found none there."""
        self.differentiated = [operands[value] for value in trace.differentiated if value in operands]
        self.boundaries = [
            (
                [operands[value] for value in reached if value in operands],
                [(operands[trace.parameters[cell]], view) for cell, view in targets],
            )
            for reached, targets in trace.boundaries
            if targets and len(reached) > 1
        ]
        """These two are as in `Trace`, with operands by number."""

    def _note_effects(self, trace: Trace) -> list[Value]:
        """Notes what the function wrote and which gradients it changed, and gives their new values."""
        written = [cell for cell in trace.parameters if trace.is_written(cell)]
        found = trace.found_gradients
        changed = {slot: cell for slot, cell in trace.gradients.items() if slot not in found or cell is not found[slot]}
        self.written = [self.operands[trace.parameters[cell]] for cell in written]
        self.gradients = {slot: cell is not None for slot, cell in changed.items()}
        """Whether each gradient that changed was set. The others were cleared."""
        self.is_training_step = bool(changed) or any(cell.wanted for cell in written)
        return [cell.value for cell in (*written, *changed.values()) if cell]
