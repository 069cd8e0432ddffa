"""Overlap-add: the adjoint of taking windows. It is also the transposed convolution.

Position `q * step + phase` of the result gets only the taps `phase`, `phase + step`, ... So each phase is a sum over
windows of step 1, and no work is spent on taps that miss it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.ir.dimensions import resolved
from treadle.ir.dtype import Constant
from treadle.ir.index import Index, Shape, ceil_divide, low
from treadle.ir.node import AnyOperation, spans_along, with_size
from treadle.ir.ops import Op, Padding, Span, Window
from treadle.ir.shape import capacity


class Phases(NamedTuple):
    """`number` consecutive phases from `first` on, which each get `taps` taps."""

    first: int
    number: int
    taps: int


def _phases(window: Window) -> Iterator[Phases]:
    taps, extra = divmod(window.size, window.step)
    both = Phases(0, extra, taps + 1), Phases(extra, window.step - extra, taps)
    return (phases for phases in both if phases.number and phases.taps)


def _reach(window: Window) -> int:
    """How many positions of one phase a window covers beyond its first."""
    return int(ceil_divide(window.size, window.step) - 1) * window.dilation


def _before_expanding(node: AnyOperation) -> AnyOperation:
    return node.sources[0] if node.op is Op.EXPAND and node.sources else node


def _as_sum_of_products(
    values: AnyOperation, windows: Sequence[Window]
) -> tuple[AnyOperation, list[AnyOperation], tuple[int, ...]]:
    """`values` as the factor that varies along the windows' positions, any weights, and the axes that are summed."""
    is_sum = values.op is Op.REDUCE and values.sources and values.arg.combine is Op.ADD
    term, summed = (values.sources[0], values.arg.axes) if is_sum else (values, ())
    axes, taps = [window.axis for window in windows], range(len(values.shape) - len(windows), len(values.shape))
    has_weights = term.op is Op.MUL and any(term.shape[axis] != 1 for axis in axes)  # One window shares nothing.
    if has_weights and not {*axes, *taps} & {*summed}:
        for moving, fixed in itertools.permutations(map(_before_expanding, term.sources)):
            spans_positions = all(moving.shape[axis] == term.shape[axis] for axis in axes)
            spans_sum = all(term.shape[axis] in (moving.shape[axis], fixed.shape[axis]) for axis in summed)
            if spans_positions and spans_sum and all(fixed.shape[axis] == 1 for axis in axes):
                return moving, [fixed], summed
    narrow = _before_expanding(values)
    spans_positions = all(narrow.shape[axis] == values.shape[axis] for axis in axes)
    return (narrow if spans_positions else values), [], ()


def _with_taps(factor: AnyOperation, axis: int, window: Window, phases: Phases) -> AnyOperation:
    """The tap axis `axis` becomes the phases, and a new last axis has their taps, latest first."""
    if factor.shape[axis] == 1:
        return factor.reshape((*factor.shape, 1))
    grouped = factor.apply(Op.WINDOW, arg=(Window(axis, phases.taps, 1, window.step),))
    return grouped.slice(axis, Span(phases.first, phases.number)).flip(len(factor.shape))


def _with_shifts(factor: AnyOperation, window: Window, phases: Phases, positions: Index) -> AnyOperation:
    """Each tap on the last axis reads the padded positions from one step further on."""
    shifted = factor.apply(Op.WINDOW, arg=(Window(window.axis, phases.taps, 1, window.dilation),))
    shifted = shifted.slice(window.axis, Span(_reach(window) - (phases.taps - 1) * window.dilation, positions))
    *others, own, _ = shifted.shape
    square = shifted.reshape((*others, own * phases.taps))
    return square if own == 1 else square.slice(len(others), Span(0, phases.taps, phases.taps + 1))


def _spread(values: AnyOperation, window: Window) -> AnyOperation:
    """With zeros between the positions, so that the step becomes 1."""
    count = values.shape[window.axis]
    shape = with_size(values.shape, window.axis, (count - 1) * window.step + 1)
    zeros = values.constant(0, shape, values.dtype, values.device)
    return zeros.apply(Op.UPDATE, values, arg=spans_along(shape, window.axis, Span(0, count, window.step)))


def _sums_by_phase(values: AnyOperation, windows: Sequence[Window]) -> AnyOperation:
    """The result, with each window's axis counting whole steps, and its phases on the axis that held its taps."""
    rank = len(values.shape) - len(windows)
    moving, weights, summed = _as_sum_of_products(values, windows)
    widths, sizes = [(0, 0)] * len(values.shape), list(values.shape[:rank])
    for window in windows:
        widths[window.axis] = (_reach(window), _reach(window))
        sizes[window.axis] += _reach(window)
    for axis in summed:
        sizes[axis] = next((each.shape[axis] for each in (moving, *weights) if each.shape[axis] != 1), 1)
    moving = moving.apply(Op.PAD, arg=Padding(tuple(widths), Constant.of(0, values.dtype)))

    pieces = []
    for group in itertools.product(*map(_phases, windows)):
        factors = [moving, *weights]
        for axis, (window, phases) in enumerate(zip(windows, group), rank):
            factors = [_with_taps(factor, axis, window, phases) for factor in factors]
            factors[0] = _with_shifts(factors[0], window, phases, sizes[window.axis])
        whole = (*sizes, *(phases.number for phases in group), *(phases.taps for phases in group))
        piece = functools.reduce(operator.mul, (factor.expand(whole) for factor in factors))
        piece = piece.reduce(Op.ADD, [*summed, *range(len(values.shape), len(whole))])
        piece = piece.reshape(piece.shape[: len(values.shape)])
        for axis, (window, phases) in enumerate(zip(windows, group), rank):
            piece = piece.pad(axis, phases.first, window.step - phases.first - phases.number)
        pieces.append(piece)
    return functools.reduce(operator.add, pieces)


def _interleaved(by_phase: AnyOperation, windows: Sequence[Window], shape: Shape) -> AnyOperation:
    """Merges each axis of steps with that of its phases. The other axes have their sizes in `shape`."""
    phase_axes = {window.axis: [axis] for axis, window in enumerate(windows, len(shape))}
    order = [each for axis in range(len(shape)) for each in (axis, *phase_axes.get(axis, ()))]
    for window in windows:
        shape = with_size(shape, window.axis, by_phase.shape[window.axis] * window.step)
    return by_phase.permute(order).reshape(shape)


def overlap_add(values: AnyOperation, windows: Sequence[Window], shape: Shape) -> AnyOperation:
    """A tensor of `shape` in which each element is the sum of the `values` that `windows` would take from it."""
    if not capacity(values.shape):
        return values.constant(0, shape, values.dtype, values.device)
    phased = list(windows)
    for number, window in enumerate(windows):
        if window.step > 1 and window.dilation > 1:
            values, phased[number] = _spread(values, window), window._replace(step=1)
    total = _interleaved(_sums_by_phase(values, phased), phased, shape)
    # The last window may end before the axis does, and its last step may reach beyond it.
    for window in windows:
        missing = resolved(shape[window.axis] - total.shape[window.axis])
        if low(missing) >= 0:
            total = total.pad(window.axis, 0, missing)
        elif not isinstance(missing, int):  # Its sign is known only at run time, and a whole step always covers it.
            total = total.pad(window.axis, 0, window.step)
    return total.apply(Op.SLICE, arg=tuple(Span(0, size) for size in shape))
