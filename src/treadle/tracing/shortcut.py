"""The commonest call of a jitted function: one like the last."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from types import NoneType
from typing import Any

import numpy as np

from treadle.ir.dtype import DType
from treadle.ir.ops import Op
from treadle.lazy.cell import Cell
from treadle.lazy.history import are_unrelated, history
from treadle.lazy.ownership import holds
from treadle.lazy.transaction import bookkeeping
from treadle.lazy.value import Value
from treadle.support.buffers import Buffer
from treadle.support.memory import Memory
from treadle.support.settings import settings
from treadle.support.tree import flatten_tree, unflatten_tree
from treadle.tensor.base import TensorBase
from treadle.tracing.binding import Binding
from treadle.tracing.replay import UNFIT, Call, Replay

_IMMUTABLE = (NoneType, int, float, str, DType)


def has_shortcut(leaves: Sequence[Any]) -> bool:
    """Whether a call with these arguments can be recognised again by their types, and by comparing constants."""
    others = (leaf for leaf in leaves if not isinstance(leaf, _IMMUTABLE))
    return all(isinstance(leaf, TensorBase) and not leaf._value.slot for leaf in others)


def constant_key(leaf: Any) -> tuple[type, Hashable]:
    """What a signature knows of an argument that is no tensor. Floats go by their text, so that 0.0 and -0.0 differ
    and NaN equals itself."""
    return type(leaf), repr(leaf) if isinstance(leaf, (float, complex, np.inexact)) else leaf


class Shortcut:
    """Checks such a call without building its signature.

    Most often nothing is pending, written or differentiated either, and the replay's bookkeeping would take longer than
    a small kernel. Then the replay's executable is run from here.
    """

    __slots__ = (
        "_constants", "_guards", "_integers", "_results", "_settings", "_structure", "_types", "binding", "is_flat",
        "replay",
    )  # fmt: skip

    def __init__(self, replay: Replay, binding: Binding, call: Call, structure: Any, leaves: Sequence[Any]) -> None:
        """`structure` and `leaves` are those of the call's positional and keyword arguments."""
        self.replay, self.binding, self._integers, self._settings = replay, binding, call.integers, settings()
        self._structure = structure
        self._constants = [None if isinstance(leaf, TensorBase) else constant_key(leaf) for leaf in leaves]
        self.is_flat = structure == ((tuple, None, (None,) * len(call.arguments)), None)
        """Whether the arguments are tensors alone, by position."""
        self._types = [(number, *each._value.type) for number, each in enumerate(call.arguments)]
        self._results = [
            (number, kind, *type_, ancestors)
            for number, (kind, type_, ancestors) in enumerate(replay.new_tensors(binding))
        ]
        """Empty if the call needs the replay's bookkeeping."""
        self._guards = replay.guards if self._results else []

    def run_nested(self, args: Any, kwargs: Any) -> Any:
        """As `run`, for a call with keywords, containers or constants."""
        leaves: list[Any] = []
        if (flatten_tree(args, leaves), flatten_tree(kwargs, leaves) if kwargs else None) != self._structure:
            return UNFIT
        arguments = []
        for leaf, constant in zip(leaves, self._constants):
            if constant is None:
                arguments.append(leaf)
            elif type(leaf) is not constant[0] or constant_key(leaf) != constant:
                return UNFIT
        return self.run(arguments)

    def _replayed(self, arguments: Sequence[Any]) -> Any:
        return self.replay(Call(arguments, (), self._integers), self.binding)

    def run(self, arguments: Sequence[Any]) -> Any:
        """The results; or UNFIT, with nothing done.

        A Python call costs a good part of this function's time, so it is not split, and has no comprehensions.
        """
        now = settings()
        if len(arguments) != len(self._types) or (now is not self._settings and now != self._settings):
            return UNFIT
        replay = self.replay
        operands: list[Value] = []
        held = operands.copy
        try:
            holds.add(held)  # This takes a third of the time of a `Hold`.
            with bookkeeping:
                for number, shape, dtype, device in self._types:
                    argument = arguments[number]
                    if not isinstance(argument, TensorBase) or argument._view is not None or argument._cell.trace:
                        return UNFIT
                    value = argument._cell.value
                    if value.shape != shape or value.dtype is not dtype or value.device != device or value.slot:
                        return UNFIT
                    operands.append(value)
                for cell, dtype, device, wanted, partings in self._guards:
                    value = cell.value
                    if value.dtype is not dtype or value.device != device or cell.wanted != wanted:
                        return UNFIT
                    if cell.partings != partings:
                        return UNFIT
                    operands.append(value)
            if not self._results:
                operands.clear()  # While these are held, the replay would have to copy what it overwrites.
                return UNFIT if replay.writes_through_alias(arguments) else self._replayed(arguments)

            provenances = []
            for value in operands:
                if (buffer := value.buffer) is None or buffer.writer or value.is_tracked:
                    return self._replayed(arguments)
                if value.sources and not value.made_from:
                    history.remember([value])
                provenances.append(value.provenance or history.provenance(value))
            # A gradient that the function takes for one operand is whole only if no other was computed from that one.
            if replay.has_gradient_checks and not are_unrelated(provenances):
                return self._replayed(arguments)
            memories: list[Memory] = []
            for each in replay.inputs:
                memories.append((operands[each].buffer if isinstance(each, int) else each).memory)  # type: ignore[union-attr]
            if replay.packing:
                memories += [copy.memory for copy in replay.packing.copies(replay.input_buffers(arguments, operands))]
            results: list[Memory] = []
            self.binding.executable.run(memories, self.binding.sizes, results)
        finally:
            holds.discard(held)

        tensors = []
        for number, kind, shape, dtype, device, ancestors in self._results:
            value = Value(Op.BUFFER, (), None, shape, dtype, device, Buffer(results[number]))
            value.made_from = tuple(provenances if ancestors is None else map(provenances.__getitem__, ancestors))
            tensor = object.__new__(kind)
            tensor._cell, tensor._view = Cell(value, None), None
            tensors.append(tensor)
        return tensors[0] if replay.structure is None else unflatten_tree(replay.structure, iter(tensors))
