"""The sizes of a shape, and row-major positions in it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from treadle.ir.index import REMEMBERED_RESULTS, Affine, Index, Shape, Symbol, evaluate, recombine


def upper_shape(shape: Shape) -> tuple[int, ...]:
    """`shape` with run-time sizes at their upper bounds. A kernel lays its scratch out so, for constant strides."""
    return tuple(max(size.high, 0) if isinstance(size, Affine) else size for size in shape)


@functools.lru_cache(REMEMBERED_RESULTS)
def capacity(shape: Shape) -> int:
    """The most elements that a value of this shape can have."""
    total = 1
    for size in shape:
        total *= max(size.high, 0) if isinstance(size, Affine) else size
    return total


def actual_shape(shape: Shape, values: Mapping[Symbol, int] | None = None) -> tuple[int, ...]:
    return tuple([evaluate(size, values) for size in shape])


def flatten(position: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major offset of `position` in `shape`."""
    total: Index = 0
    for index, size in zip(position, shape):
        total = total * size + index
    return recombine(total)


def unflatten(flat: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The position in `shape` of a row-major offset."""
    position = []
    for size in reversed(shape[1:]):
        position.append(flat % size)
        flat = flat // size
    return (flat, *reversed(position)) if shape else ()
