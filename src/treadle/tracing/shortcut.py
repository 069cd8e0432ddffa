"""The commonest call of a jitted function: like the last one, on computed tensors, and without effects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from treadle.ir.node import Node, Type
from treadle.ir.ops import Op
from treadle.lazy.cell import Cell
from treadle.lazy.history import history
from treadle.runtime.compiled import CompiledProgram
from treadle.runtime.packing import Packing
from treadle.support.memory import Buffer, Memory
from treadle.support.settings import Settings, settings
from treadle.support.tree import Structure, unflatten_tree
from treadle.tensor.base import TensorBase

_BUFFER = Op.BUFFER  # Looking it up on the enum takes as long as making a cell.

Result: TypeAlias = tuple[type[TensorBase], Type, list[int]]
"""A result's class and type, and the operands that its gradient would reach."""


class Shortcut:
    """What `Replay` does for a trace that only returns new tensors, in a third of the time.

    Nothing is overwritten and no operand wants a gradient, so no buffer has to be watched, copied or salvaged.
    """

    __slots__ = (
        "_captured", "_has_cuts", "_inputs", "_packing", "_program", "_results", "_settings", "_structure", "_types",
    )  # fmt: skip

    def __init__(
        self, program: CompiledProgram, packing: Packing | None, types: list[Type], captured: list[Cell],
        inputs: Sequence[Buffer | int], results: list[Result], structure: Structure, has_cuts: bool,
    ) -> None:  # fmt: skip
        """`types` are those of the arguments, and then those of the `captured` cells."""
        self._program, self._packing, self._types, self._captured = program, packing, types, captured
        self._inputs, self._results, self._structure = inputs, results, structure
        self._settings: Settings = settings()
        self._has_cuts = has_cuts
        """The function takes a gradient for some operands, which is whole only if no other was computed from those."""

    def run(self, arguments: tuple[Any, ...]) -> Any:
        """The results; or None, with nothing done, if this call is not of that kind."""
        cells = []
        for argument in arguments:
            if not isinstance(argument, TensorBase) or argument._view is not None:
                return None
            cells.append(argument._cell)
        cells += self._captured
        if len(cells) != len(self._types) or ((now := settings()) is not self._settings and now != self._settings):
            return None

        # These are plain loops, because a comprehension is a call, and a call is a fiftieth of the whole.
        operands: list[Buffer] = []
        trails = []
        for cell, (shape, dtype, device) in zip(cells, self._types):
            node = cell.node
            if node.shape != shape or node.dtype is not dtype or node.device != device:
                return None
            if node.result is None or node.tracking or cell.wanted or cell.trace is not None:
                return None
            if node.sources and not node.made_from:
                history.remember([node])
            operands.append(node.result)
            trails.append(node.trail or history.trail(node))
        if self._has_cuts and (any(trail.made_from for trail in trails) or len(set(trails)) < len(trails)):
            return None
        memories = []
        for nbytes in self._program.plan.result_bytes:
            memories.append(Memory(nbytes))
        for source in self._inputs:
            memories.append((operands[source] if isinstance(source, int) else source).memory)
        if self._packing:
            buffers = [operands[source] if isinstance(source, int) else source for source in self._inputs]
            memories += [copy.memory for copy in self._packing.copies(buffers)]
        self._program.perform(memories, ())

        tensors = []
        for memory, (kind, (shape, dtype, device), ancestors) in zip(memories, self._results):
            node = Node(_BUFFER, (), None, shape, dtype, device, Buffer(memory))
            node.made_from = tuple(trails if len(ancestors) == len(trails) else map(trails.__getitem__, ancestors))
            tensor = object.__new__(kind)
            tensor._cell, tensor._view = Cell(node, None), None
            tensors.append(tensor)
        return tensors[0] if self._structure is None else unflatten_tree(self._structure, iter(tensors))
