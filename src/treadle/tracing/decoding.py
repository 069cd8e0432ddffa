"""A jitted function that captures a quantised weight decodes it on each call, so that its floats are never stored."""

from __future__ import annotations

from weakref import WeakKeyDictionary, WeakSet

from treadle.analysis.decoding import decoding_steps
from treadle.lazy.cell import Cell
from treadle.lazy.trace import Trace
from treadle.lazy.value import Value

MOST_VALUES = 3
"""A trace serves one value of such a tensor. One that keeps changing, as a batch of images may, is computed first."""

_values: WeakKeyDictionary[Cell, tuple[WeakSet[Value], int]] = WeakKeyDictionary()
"""For each cell, the values that traces have decoded, and how many there have been."""


def _has_changed_often(cell: Cell) -> bool:
    known, count = _values.get(cell, (WeakSet(), 0))
    if cell.value not in known:
        count += 1
    known.add(cell.value)
    _values[cell] = known, count
    return count > MOST_VALUES


def decode_inside(trace: Trace) -> list[tuple[Cell, Value]]:
    """Makes each such decoding a part of `trace`. Gives the cells, with the values that they must keep."""
    found = []
    for cell, stand_in in trace.shadows.items():
        value = cell.value
        if value.buffer or value.is_tracked or value.is_kept or len(value.shape) < 2 or trace.is_written(stand_in):
            continue
        if decoding_steps(value, lambda each: each.buffer is not None) and not _has_changed_often(cell):
            trace.parameters[stand_in].become(value)
            found.append((cell, value))
    return found
