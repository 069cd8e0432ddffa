"""A tensor's values as text, shortened as NumPy shortens an array's."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from treadle.ir.ops import Op, Span
from treadle.ir.shape import actual_shape
from treadle.lazy.value import Value
from treadle.support.arrays_as_text import printable
from treadle.support.memory import Array

MOST_READ = 1 << 22
"""Copying more elements takes longer than compiling a kernel that picks the few that are shown."""
_OPENING = "Tensor("


def _edges(value: Value, count: int) -> Value:
    """`count` elements from each end of each axis, and one between them for the dots to stand for."""
    for axis, size in enumerate(actual_shape(value.shape)):
        if size > 2 * count + 1:
            last = value.slice(axis, Span(size - count, count))
            value = value.slice(axis, Span(0, count + 1)).apply(Op.CONCATENATE, last, arg=axis)
    return value


def tensor_text(value: Value, read: Callable[[Value], Array]) -> str:
    shape, options = actual_shape(value.shape), np.get_printoptions()
    count, threshold = math.prod(shape), options["threshold"]
    is_shortened = count > threshold
    if is_shortened and count > MOST_READ:
        value, threshold = _edges(value, options["edgeitems"]), 0
    facts = [np.array2string(printable(read(value)), separator=", ", prefix=_OPENING, threshold=threshold)]
    if is_shortened or not count:
        facts.append(f"shape={shape}")
    facts.append(f"dtype={value.dtype}")
    if value.device != "CPU":
        facts.append(f"device={value.device}")
    return f"{_OPENING}{', '.join(facts)})"
