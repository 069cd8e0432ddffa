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


def _useful_splits(kernel: Kernel) -> Iterator[tuple[Axis, Index]]:
    """Axes with a fast piece that would vanish from some quotient."""
    axes = {axis.symbol: axis for axis in kernel.axes if not axis.ordered}
    for stage in kernel.stages:
        for atom in (atom for index in stage.indices for atom in atoms(index)):
            if isinstance(atom, Quotient | Remainder) and isinstance(divisor := atom.operands[1], int):
                for inner, factor in terms(atom.operands[0]):
                    if isinstance(inner, Symbol) and inner in axes and divisor % factor == 0:
                        axis, amount = axes[inner], divisor // abs(factor)
                        if 1 < amount < axis.size and axis.extent % amount == 0:
                            yield axis, amount
            elif isinstance(atom, Quotient | Remainder) and symbols(length := atom.operands[1]).isdisjoint(axes):
                for inner, factor in terms(atom.operands[0]):
                    if isinstance(inner, Symbol) and inner in axes and factor > 0 and length % factor == 0:
                        axis, part = axes[inner], length // factor
                        if (
                            axis.extent != part
                            and axis.extent % part == 0
                            and axis.extent // part * part == axis.extent
                        ):
                            yield axis, part


def _without_needless_divisions(kernel: Kernel) -> Kernel:
    """`i // n` is 0 and `i % n` is `i` in a loop of `n` iterations, which their bounds alone do not show."""

    def is_below(index: Index, limit: Index) -> bool:
        for axis in kernel.axes:
            if (step := run_time_stride(index, axis.symbol)) is None or low(step) < 0:
                return False
            index += step * (axis.extent - 1 - axis.index)
        return high(index - limit) < 0

    values: dict[Any, Index] = {}
    for atom in {atom for stage in kernel.stages for index in stage.indices for atom in atoms(index)}:
        if not isinstance(atom, Quotient | Remainder) or isinstance(atom.operands[1], int) or lookups(atom.operands):
            continue
        if low(atom.operands[0]) >= 0 and is_below(*atom.operands):
            values[atom] = 0 if isinstance(atom, Quotient) else atom.operands[0]
    if not values:
        return kernel
    return _without_needless_divisions(kernel.with_stages(stage.rewritten(Rewriter(values)) for stage in kernel.stages))


def _refined(kernel: Kernel) -> Kernel:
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
    if stages != kernel.inside(fast) or any({slow.symbol, fast.symbol} & symbols(axis.extent) for axis in kernel.axes):
        return False
    outermost = [index for stage in stages for index in stage.indices]
    divisions = (atom for index in outermost for atom in atoms(index) if not isinstance(atom, Product))
    pair, found = {slow.symbol, fast.symbol}, [*outermost, *(each for atom in divisions for each in atom.operands)]

    def step(index: Index, axis: Axis) -> Index | None:
        """Leaving out the divisions, whose operands are looked at by themselves."""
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
    """A kernel's first loops: split until no index needs division, then merged where they are contiguous."""
    return _numbered(merged(_refined(kernel)))


def with_grid(kernel: Kernel) -> Kernel:
    """For a GPU: the output loops that enclose every stage become the grid."""
    for axis in kernel.outer_axes:
        if axis.type is AxisType.LOOP and not axis.ordered:
            kernel = kernel.reindexed([axis], [replace(axis, type=AxisType.GLOBAL)], {})
    return kernel
