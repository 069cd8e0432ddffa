"""Changes of a kernel's loop counters that keep the order of its work."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from treadle.ir.index import (
    Index,
    Product,
    Quotient,
    Remainder,
    Symbol,
    atoms,
    ceil_divide,
    combination,
    factors,
    high,
    low,
    run_time_stride,
    symbols,
    terms,
)
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Rewriter, lookups
from treadle.kernel.ir.stages import Axis, Kernel


def padded(kernel: Kernel, axis: Axis, multiple: int) -> Kernel:
    """Rounds the extent of `axis` up, and guards the iterations that this adds."""
    longer = replace(axis, extent=ceil_divide(axis.extent, multiple) * multiple)
    guard = axis.extent - 1 - longer.index
    kernel = kernel.reindexed([axis], [longer], {axis.symbol: longer.index})
    if low(guard) >= 0:
        return kernel
    stages = (stage.guarded(guard, stage.reduces(axis)) if longer in stage.axes else stage for stage in kernel.stages)
    return kernel.with_stages(stages)


def tiled(kernel: Kernel, axis: Axis, amount: Index) -> Kernel:
    """Makes two nested loops of `axis`. The inner one has `amount` iterations, which divides the extent."""
    slow = replace(axis, extent=axis.extent // amount)
    fast = replace(axis, name=next(kernel.fresh_names(f"{axis.name}l")), extent=amount)
    return kernel.reindexed([axis], [slow, fast], {axis.symbol: slow.index * amount + fast.index})


def _divisions(kernel: Kernel) -> Iterator[Quotient | Remainder]:
    for stage in kernel.stages:
        for index in stage.indices:
            for atom in atoms(index):
                if isinstance(atom, Quotient | Remainder):
                    yield atom


def _period(axis: Axis, step: int, divisor: Index) -> Index | None:
    """After how many iterations `step * axis` has moved by `divisor`, if `axis` can be cut into pieces that long."""
    if isinstance(divisor, int):
        amount = divisor // abs(step)
        return amount if divisor % step == 0 and 1 < amount < axis.size and axis.extent % amount == 0 else None
    if step < 0 or divisor % step != 0:
        return None
    part = divisor // step
    divides = axis.extent % part == 0 and axis.extent // part * part == axis.extent
    return part if divides and axis.extent != part else None


def _useful_splits(kernel: Kernel) -> Iterator[tuple[Axis, Index]]:
    """Axes, each with the length of an inner piece that would drop out of some quotient, as 4 does for `i // 4`."""
    axes = {axis.symbol: axis for axis in kernel.axes if not axis.ordered}
    for division in _divisions(kernel):
        numerator, divisor = division.operands
        if symbols(divisor).isdisjoint(axes):
            for atom, step in terms(numerator):
                axis = axes.get(atom) if isinstance(atom, Symbol) else None
                if axis and (amount := _period(axis, step, divisor)) is not None:
                    yield axis, amount


def _without_needless_divisions(kernel: Kernel) -> Kernel:
    """`i // n` is 0 and `i % n` is `i` in a loop of `n` iterations, which their bounds alone do not show."""

    def is_below(index: Index, limit: Index) -> bool:
        for axis in kernel.axes:
            if (step := run_time_stride(index, axis.symbol)) is None or low(step) < 0:
                return False
            index += step * (axis.extent - 1 - axis.index)
        return high(index - limit) < 0

    values: dict[Any, Index] = {}
    for division in set(_divisions(kernel)):
        numerator, divisor = division.operands
        if isinstance(divisor, int) or lookups(division.operands):
            continue
        if low(numerator) >= 0 and is_below(numerator, divisor):
            values[division] = 0 if isinstance(division, Quotient) else numerator
    if not values:
        return kernel
    return _without_needless_divisions(kernel.with_stages(stage.rewritten(Rewriter(values)) for stage in kernel.stages))


def _refined(kernel: Kernel) -> Kernel:
    """`kernel` with its loops split for as long as that removes divisions from its indices."""
    while True:
        if kernel.variables:
            kernel = _without_needless_divisions(kernel)
        if (found := next(_useful_splits(kernel), None)) is None:
            return kernel
        kernel = tiled(kernel, *found)


def _are_contiguous(kernel: Kernel, slow: Axis, fast: Axis) -> bool:
    """Whether the two loops only ever appear as `slow * extent + fast`."""
    stages = kernel.inside(slow)
    if slow.type is not fast.type or slow.ordered or fast.ordered:
        return False
    pair = {slow.symbol, fast.symbol}
    if stages != kernel.inside(fast) or any(pair & symbols(axis.extent) for axis in kernel.axes):
        return False
    outermost = [index for stage in stages for index in stage.indices]
    divisions = (atom for index in outermost for atom in atoms(index) if not isinstance(atom, Product))
    found = [*outermost, *(each for atom in divisions for each in atom.operands)]

    def step(index: Index, axis: Axis) -> Index | None:
        """The stride along `axis`, leaving out the divisions, whose operands are looked at by themselves."""
        own = [(atom.index, factor) for atom, factor in terms(index) if not pair.isdisjoint(factors(atom))]
        return run_time_stride(combination(own), axis.symbol)

    steps = ((step(index, slow), step(index, fast)) for index in found)
    return all(inner is not None and outer == inner * fast.extent for outer, inner in steps)


def merged(kernel: Kernel, among: Collection[str] | None = None) -> Kernel:
    """Makes one loop of contiguous neighbours, of those named in `among` if it is given."""
    while True:
        pairs = (pair for stage in kernel.stages for pair in zip(stage.axes, stage.axes[1:]))
        allowed = (pair for pair in pairs if among is None or pair[0].name in among)
        if (found := next((pair for pair in allowed if _are_contiguous(kernel, *pair)), None)) is None:
            return kernel
        slow, fast = found
        whole = replace(slow, extent=slow.extent * fast.extent)
        kernel = kernel.reindexed(found, [whole], {slow.symbol: 0, fast.symbol: whole.index})


def _numbered(kernel: Kernel) -> Kernel:
    """Names output axes i0, i1, ... and reduction axes r0, r1, ..., in nest order."""
    reduced = frozenset().union(*(stage.reduced for stage in kernel.stages))
    names: dict[str, str] = {}
    for letter, is_reduced in (("i", False), ("r", True)):
        group = [axis for axis in kernel.axes if (axis.name in reduced) == is_reduced]
        names |= {axis.name: f"{letter}{number}" for number, axis in enumerate(group)}
    return kernel.with_stages(stage.renamed(names) for stage in kernel.stages)


def reindexed(kernel: Kernel) -> Kernel:
    """The loops that opts start from: split until no index needs division, then merged where they are contiguous."""
    return _numbered(merged(_refined(kernel)))


def with_grid(kernel: Kernel) -> Kernel:
    """For a GPU: the output loops that enclose every stage become the grid."""
    for axis in kernel.outer_axes:
        if axis.type is AxisType.LOOP and not axis.ordered:
            kernel = kernel.reindexed([axis], [replace(axis, type=AxisType.GLOBAL)], {})
    return kernel
