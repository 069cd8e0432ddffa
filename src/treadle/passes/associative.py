"""A scan by any associative function, as ordinary ops: the work is linear in the length, and the depth logarithmic."""

from __future__ import annotations

from collections.abc import Callable

from treadle.ir.dimensions import doublings
from treadle.ir.index import Index, ceil_divide, high
from treadle.ir.node import AnyOperation, with_size
from treadle.ir.ops import Op, Span


def _interleaved(evens: AnyOperation, odds: AnyOperation, axis: int, size: Index) -> AnyOperation:
    count = evens.shape[axis]
    column = (*evens.shape[:axis], count, 1, *evens.shape[axis + 1 :])
    odds = odds.pad(axis, 0, 1).slice(axis, Span(0, count))
    pairs = evens.reshape(column).apply(Op.CONCATENATE, odds.reshape(column), arg=axis + 1)
    return pairs.reshape(with_size(evens.shape, axis, 2 * count)).slice(axis, Span(0, size))


def scan_by_pairs(
    combine: Callable[[list[AnyOperation], list[AnyOperation]], list[AnyOperation]],
    elements: list[AnyOperation],
    axes: list[int],
) -> list[AnyOperation]:
    """The running result of `combine(earlier, later)`. Each of `elements` is scanned along its own of `axes`.

    The scan of neighbouring pairs gives the results at odd places, and one more step those at even places.
    """

    def taken(values: list[AnyOperation], span: Span) -> list[AnyOperation]:
        return [value.slice(axis, span) for value, axis in zip(values, axes)]

    def scanned(values: list[AnyOperation], size: Index, levels: int) -> list[AnyOperation]:
        if levels == 0 or high(size) < 2:
            return values
        half = size // 2
        first = ceil_divide(size, beyond)  # 1, or 0 if there is no element. Asking which would narrow a trace.
        later = size - half - first  # The even places after the first.
        pairs = combine(taken(values, Span(0, half, 2)), taken(values, Span(1, half, 2)))
        odds = scanned([pair.apply(Op.CONTIGUOUS) for pair in pairs], half, levels - 1)
        evens = taken(values, Span(0, first))
        if high(later) > 0:
            rest = combine(taken(odds, Span(0, later)), taken(values, Span(2, later, 2)))
            evens = [head.apply(Op.CONCATENATE, tail, arg=axis) for head, tail, axis in zip(evens, rest, axes)]
        return [_interleaved(*each, size).apply(Op.CONTIGUOUS) for each in zip(evens, odds, axes)]

    length = elements[0].shape[axes[0]]
    depth = doublings(length)
    beyond = 16 << depth  # Above the length's whole class, so that dividing by it simplifies.
    return scanned(elements, length, depth)
