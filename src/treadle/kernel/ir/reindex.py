"""Changes of a kernel's loop counters that keep the order of its work."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from treadle.ir.index import Affine, Quotient, Remainder, Symbol, atoms, ceil_divide, low, symbols, terms
from treadle.ir.opt import AxisType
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


def tiled(kernel: Kernel, axis: Axis, amount: int) -> Kernel:
    """Makes two nested loops of `axis`. The inner one has `amount` iterations, which divides the extent."""
    slow = replace(axis, extent=axis.extent // amount)
    fast = replace(axis, name=next(kernel.fresh_names(f"{axis.name}l")), extent=amount)
    return kernel.reindexed([axis], [slow, fast], {axis.symbol: slow.index * amount + fast.index})


def _useful_splits(kernel: Kernel) -> Iterator[tuple[Axis, int]]:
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


def _refined(kernel: Kernel) -> Kernel:
    while found := next(_useful_splits(kernel), None):
        kernel = tiled(kernel, *found)
    return kernel


def _are_contiguous(kernel: Kernel, slow: Axis, fast: Axis) -> bool:
    """Whether the two loops only ever appear as `slow * extent + fast`."""
    stages = kernel.inside(slow)
    if slow.type is not fast.type or slow.ordered or fast.ordered or isinstance(fast.extent, Affine):
        return False
    if stages != kernel.inside(fast) or any({slow.symbol, fast.symbol} & symbols(axis.extent) for axis in kernel.axes):
        return False
    outermost = [index for stage in stages for index in stage.indices]
    nested = [operand for index in outermost for atom in atoms(index) for operand in atom.operands]
    factors = [dict(terms(index)) for index in outermost + nested]
    return all(each.get(slow.symbol, 0) == each.get(fast.symbol, 0) * fast.extent for each in factors)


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
