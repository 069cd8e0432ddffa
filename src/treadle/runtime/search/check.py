"""Whether a schedule computes what the untuned kernel does, but for the order of its float sums and products.

There is no fixed tolerance. Each such total is nudged up and down by what reordering can do to it, and an output may
differ by as much as that moves it. So an output that depends on no float total must be equal.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from treadle.ir.index import symbols
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Apply, Dot, Expr, Load, Reduce, Rewriter, walk
from treadle.kernel.ir.stages import GRID, Axis, Kernel, Stage
from treadle.kernel.ir.words import spelled_out
from treadle.planner.tasks import is_fault_record
from treadle.runtime.search.bench import Arguments, Bench, Timer
from treadle.runtime.search.scratch import Fill, Scratch
from treadle.support.caching import cached_property
from treadle.support.memory import Array

UNTUNED_POINTS = 1 << 23
"""The most points of its loops that the untuned kernel is run at, since each takes it nanoseconds."""
SUM_ROUNDINGS = 128
"""How far two orders of a sum may lie apart, in epsilons of the sum of its terms' sizes: 1.5e-5 in float32."""
_EXACT_OPS = (Op.CAST, Op.NEG, Op.ADD, Op.SUB, Op.MUL)


def _depends_on_order(stage: Stage) -> bool:
    reduction = stage.reduction
    return reduction is not None and reduction.dtype.is_float and reduction.combine in (Op.ADD, Op.MUL)


def _is_exact_on_signs(kernel: Kernel) -> bool:
    """Whether operands of 1 and -1 make every term a small whole number, so that any order gives the same total."""

    def is_exact(expr: Expr) -> bool:
        if isinstance(expr, Load):
            return expr.storage in kernel.operands
        return isinstance(expr, Apply) and expr.op in _EXACT_OPS

    terms = [stage.reduction.term for stage in kernel.stages if stage.reduction and _depends_on_order(stage)]
    return all(map(is_exact, walk(terms)))


def _nudged(kernel: Kernel, stage: Stage, sign: int) -> Kernel:
    """`kernel` with the total of `stage` moved up or down, by as much as another order could move it."""
    assert stage.reduction is not None
    total, term = stage.reduction, stage.reduction.term.cast(stage.reduction.dtype.arithmetic)
    if isinstance(term, Dot):
        term = spelled_out(term)
    share = sign * float(np.finfo(term.dtype.numpy).eps) * (SUM_ROUNDINGS if total.combine is Op.ADD else 2)
    moved = Reduce(total.combine, term + term.apply(Op.ABS) * share).cast(total.dtype)
    changed = replace(stage.rewritten(Rewriter(replaced={total: moved})), tile_unit=None)
    return kernel.with_stages(changed if each is stage else each for each in kernel.stages)


def _independent_axes(kernel: Kernel, scratch: Scratch) -> Iterator[Axis]:
    """The loops around all the stages, of which any iteration can be left out without changing the others."""
    bounding = {symbol for axis in kernel.axes for symbol in symbols(axis.extent)}
    for axis in kernel.axes:
        is_parallel = axis.type in (AxisType.LOOP, *GRID) and not axis.ordered
        has_known_extent = symbols(axis.extent) <= scratch.values.keys()
        is_around_all = len(kernel.inside(axis)) == len(kernel.stages)
        if is_parallel and has_known_extent and is_around_all and axis.symbol not in bounding:
            yield axis


def _sampled(kernel: Kernel, scratch: Scratch) -> Kernel:
    """A long kernel, cut down to an even lattice of its independent iterations, the first and last included."""
    whole = {axis: scratch.extent(axis.extent) for axis in _independent_axes(kernel, scratch)}
    counts = dict(whole)
    points = sum(math.prod(scratch.extent(axis.extent) for axis in stage.axes) for stage in kernel.stages)
    while points > UNTUNED_POINTS and max(counts.values(), default=0) > 2:
        axis = max(counts, key=counts.__getitem__)
        fewer = (counts[axis] + 1) // 2
        points, counts[axis] = points * fewer // counts[axis], fewer
    for axis, count in counts.items():
        if count < whole[axis]:
            short = replace(axis, extent=count)
            value = {axis.symbol: short.index * (whole[axis] - 1) // (count - 1)}
            kernel = kernel.with_stages(stage.reindexed([axis], [short], value) for stage in kernel.stages)
    return kernel


def _differs(first: Array, second: Array) -> Array:
    """Two NaNs count as equal."""
    return np.asarray((first != second) & ((first == first) | (second == second)))


def _distance(first: Array, second: Array) -> Array:
    """Infinite where only one is NaN."""
    gap = np.nan_to_num(np.abs(first.astype(np.float64) - second.astype(np.float64)), nan=np.inf, posinf=np.inf)
    return np.where(_differs(first, second), np.maximum(gap, np.finfo(np.float64).tiny), 0)


class Checker:
    """Where the untuned kernel runs only a sample, the default schedule answers for all the other outputs."""

    def __init__(self, scratch: Scratch, bench: Bench, default: Kernel, default_timer: Timer) -> None:
        self._scratch, self._bench, self._default, self._default_timer = scratch, bench, default, default_timer
        kernel, sample = scratch.kernel, _sampled(scratch.kernel, scratch)
        self._untuned, self._is_sampled = bench.build(sample), sample is not kernel
        self._written = [number for number, buffer in enumerate(kernel.buffers) if buffer in kernel.written]
        self._fills = [fill for fill in Fill if fill is not Fill.SIGNS or _is_exact_on_signs(kernel)]

    @cached_property
    def _nudged_pairs(self) -> list[list[Timer]]:
        stages = filter(_depends_on_order, self._default.stages)
        return [[self._bench.build(_nudged(self._default, stage, sign)) for sign in (1, -1)] for stage in stages]

    def accepts(self, candidate: Timer) -> bool:
        with np.errstate(all="ignore"):
            return all(self._agrees(candidate, fill) for fill in self._fills)

    def _visible(self, arrays: Iterator[Array]) -> list[Array]:
        """Past its first word, a fault record holds whichever index was written last."""
        buffers = self._scratch.kernel.buffers
        return [
            array[:1] if is_fault_record(buffers[number]) else array for number, array in zip(self._written, arrays)
        ]

    def _outputs(self, timer: Timer, arguments: Arguments) -> list[Array]:
        self._bench.hold(arguments)
        timer()
        return self._visible(map(self._bench.read, self._written))

    def _agrees(self, candidate: Timer, fill: Fill) -> bool:
        arguments = self._scratch.arguments(fill)
        got, expected = self._outputs(candidate, arguments), self._outputs(self._untuned, arguments)
        usual = self._outputs(self._default_timer, arguments)
        if self._is_sampled:
            before = self._visible(arguments.arrays[number] for number in self._written)
            expected = [np.where(_differs(new, old), new, rest) for new, old, rest in zip(expected, before, usual)]
        places = [np.flatnonzero(_differs(*pair)) for pair in zip(got, expected)]
        if not any(map(len, places)):
            return True
        if fill is Fill.SIGNS or not self._nudged_pairs:
            return False

        def distances(first: Sequence[Array], second: Sequence[Array]) -> Array:
            return np.concatenate([_distance(a[at], b[at]) for a, b, at in zip(first, second, places)])

        # What follows a total rounds too, and a rounding may fall either way for a change as small as a nudge.
        allowed = np.concatenate([_rounding(array[at]) for array, at in zip(expected, places)])
        for pair in self._nudged_pairs:
            allowed += np.maximum(*(distances(self._outputs(timer, arguments), usual) for timer in pair))
        return bool(np.all(distances(got, expected) <= allowed))


def _rounding(values: Array) -> Array:
    """Two units in the last place of the arithmetic that gave `values`."""
    if values.dtype.kind in "biu":
        return np.zeros(len(values))
    epsilon = float(np.finfo(np.float64 if values.itemsize == 8 else np.float32).eps)
    return np.asarray(2 * epsilon * np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0))
