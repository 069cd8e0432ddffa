"""A chain of products on matrix units, as attention is, with each row in the registers of one warp.

Every stage is shared out among the threads as the unit's sums are. Each thread then reads only what it wrote, so
lowering moves the scores and the running sums into registers. Only the tensors' tiles pass through shared memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from treadle.ir.opt import AxisType, OptOps
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.stages import Axis, Kernel, of_type, volume
from treadle.kernel.opts.apply import LARGEST_PIECE
from treadle.kernel.tuning.block_products import can_pipeline, longest, stage_factors, unit_for, use_unit
from treadle.kernel.tuning.threads import free_axes, spread
from treadle.kernel.tuning.tiles import Contraction, as_contraction
from treadle.kernel.tuning.tuner import Tuner
from treadle.support.errors import KernelOptError
from treadle.targets.target import WARP, Target

THREAD_ROWS, THREAD_COLUMNS, NEIGHBOURS = 8, 4, 2
"""In NVIDIA's sums, a warp's threads stand 8 down and 4 across, and each holds two neighbouring columns."""
MOST_SUMS = 160
"""The registers of a thread, of 255, that the products' sums may take. With 192, attention spills."""


class WarpRows(NamedTuple):
    warps: int
    rows_per_warp: int

    @property
    def rows_per_block(self) -> int:
        return self.warps * self.rows_per_warp


CHOICES = (WarpRows(4, 32), WarpRows(8, 16), WarpRows(4, 16))
"""A block's rows share its reads of the tensors, and a warp's rows share its reads of shared memory."""
PIPELINE_DEPTH = 2


def _unroll(tuner: Tuner, name: str, role: AxisType) -> None:
    """Makes register copies of all of an axis, in pieces if it is long."""
    while (size := tuner[name].size) > LARGEST_PIECE[role]:
        tuner.split(name, next(each for each in range(2, size + 1) if size % each == 0), role)
    tuner.convert(name, role)


def _on_unit(tuner: Tuner, place: int, contraction: Contraction, row: Axis, warps: int) -> None:
    rows, columns = sorted(contraction.factors, key=lambda each: row not in each.own)
    contraction = contraction._replace(factors=(rows, columns))
    if rows.own != [row] or (unit := unit_for(contraction, tuner.target)) is None:
        raise KernelOptError("a product does not take the rows as those of a matrix unit.")
    axes = (row, longest(columns.own), longest(contraction.summed))
    sizes = [pieces(axis.size, unit.size(side)) * unit.size(side) for axis, side in zip(axes, "mnk")]
    names = stage_factors(tuner, contraction, sizes, unit, warps * WARP)
    use_unit(tuner, place, unit, names)
    tuner.split(names.rows, warps, AxisType.LOCAL, top=True)
    for name, role in zip(names, (AxisType.UPCAST, AxisType.UPCAST, AxisType.UNROLL)):
        _unroll(tuner, name, role)


def _as_sums(tuner: Tuner, row: Axis, column: Axis | None, is_reduced: bool, warps: int) -> None:
    """Shares a stage out among the threads as a unit's sums are."""
    threads = tuner.split(row.name, warps, AxisType.LOCAL, top=True)
    threads += tuner.split(row.name, THREAD_ROWS, AxisType.LOCAL)
    tuner.convert(row.name, AxisType.UPCAST)
    if column:
        copies, across = (AxisType.UNROLL, AxisType.GROUP_REDUCE) if is_reduced else (AxisType.UPCAST, AxisType.LOCAL)
        tuner.split(column.name, NEIGHBOURS, copies)
        threads += tuner.split(column.name, THREAD_COLUMNS, across)
        _unroll(tuner, column.name, copies)
    tuner.reorder(threads)


def schedule_warp_rows(axis: Axis, rows: WarpRows, tuner: Tuner) -> None:
    warps = rows.warps
    before = {each.name for each in tuner.kernel.axes}
    tuner.demote(axis.name, rows.rows_per_block)
    # Counted from the end, since staging adds stages before the one that reads them.
    for place in range(-len(tuner.kernel.stages), 0):
        stage = tuner.kernel.stages[place]
        own = free_axes(tuner.kernel, stage)
        (row,) = [each for each in own if each.name not in before]
        columns = [each for each in own if each.name in before]
        if contraction := as_contraction(tuner.kernel, stage):
            _on_unit(tuner, place, contraction, row, warps)
        elif not columns:
            _as_sums(tuner, row, None, False, warps)
        elif len(columns) == 1 and columns[0].extent % (THREAD_COLUMNS * NEIGHBOURS) == 0:
            _as_sums(tuner, row, columns[0], stage.reduces(columns[0]), warps)
        else:
            spread(tuner, place, warps * WARP)
    for loop in [each for each in tuner.kernel.axes if each.ordered and can_pipeline(tuner, each)]:
        tuner.apply(OptOps.PIPELINE, loop.name, PIPELINE_DEPTH)


def fitting_rows(kernel: Kernel, axis: Axis, target: Target) -> Iterator[WarpRows]:
    """The choices whose sums fit in registers, and that leave a block for every processor, if any does."""
    sides = [free_axes(kernel, stage) for stage in kernel.stages if stage.reduction]
    products = [own for own in sides if len(own) > 1]
    if not target.has_asynchronous_copies or not all(isinstance(each.extent, int) for own in products for each in own):
        return
    columns = sum(volume(of_type(own, AxisType.LOOP)) for own in products)
    others = volume(each for each in of_type(kernel.axes, AxisType.GLOBAL) if each != axis)
    for rows in CHOICES:
        count = rows.rows_per_block
        is_busy = rows == CHOICES[-1] or pieces(axis.likely, count) * others >= target.threads
        if is_busy and count < 2 * axis.size and columns * rows.rows_per_warp // WARP <= MOST_SUMS:
            yield rows
