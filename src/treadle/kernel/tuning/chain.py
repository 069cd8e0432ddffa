"""Schedules for kernels that stage a contraction: rows become tiles, and each stage is then scheduled by itself."""

from __future__ import annotations

from treadle.ir.dtype import dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import Load, loads, operands_of
from treadle.kernel.ir.stages import Axis, Kernel, likely_volume
from treadle.kernel.ir.terms import term_operands
from treadle.kernel.tuning.contraction import best_tiles, schedule_contraction
from treadle.kernel.tuning.costs import THREADED_CYCLES
from treadle.kernel.tuning.general import tile_stage
from treadle.kernel.tuning.tiles import as_contraction
from treadle.kernel.tuning.tuner import Tuner
from treadle.kernel.tuning.units import use_tile_unit, use_vector_unit
from treadle.targets.target import Target

ROWS = (128, 64, 32, 16, 8)
MASKED_ROWS = 64
"""A mask skips whole tiles only, so on average half a tile's length is wasted along each row."""
NEAR_VECTORS = 4
"""A block of rows that are this many vectors side by side stays in the first cache."""
FEWEST_NEAR_ROWS = 32
FEWEST_SHARED_ROWS = 16
"""Tiles are cut no smaller than this to make more tasks."""
TASKS_PER_THREAD = 4


def row_axis(kernel: Kernel) -> Axis | None:
    """The longest shared loop along which a whole matrix is read again on each iteration."""
    shared, found = list(filter(kernel.is_shared, kernel.outer_axes)), []
    for stage in kernel.stages:
        own = {axis.symbol for axis in kernel.own_axes(stage)}
        if stage.reduction is None or len(own) < 2 or own <= {axis.symbol for axis in stage.reduced_axes}:
            continue
        # A quantised weight is a factor of many operands, none of which varies along all its axes.
        for factor in (*term_operands(stage), *operands_of(stage.reduction.term, Op.MUL)):
            if own <= factor.symbols and all(each.storage in kernel.buffers for each in loads([factor])):
                found += [axis for axis in shared if axis.symbol not in factor.symbols]
    divisible = (axis for axis in found if axis.likely > 1 and (axis.carries_sums or not axis.ordered))
    return max(divisible, key=lambda axis: axis.likely, default=None)


def _useful_rows(kernel: Kernel, target: Target) -> int:
    """More rows share each packing of a factor. Fewer keep a block near, for the passes of a softmax over it."""
    terms = [stage.reduction.term for stage in kernel.stages if stage.reduction]
    factors = [factor for term in terms for factor in operands_of(term, Op.MUL)]
    is_read_in_place = all(isinstance(factor, Load) and factor.dtype is dtypes.float32 for factor in factors)
    reduces_rows = any(isinstance(term, Load) for term in terms)
    is_masked = any(stage.support for stage in kernel.stages)
    if is_read_in_place and (reduces_rows or is_masked):
        return max(NEAR_VECTORS * target.vector_bytes // dtypes.float32.itemsize, FEWEST_NEAR_ROWS)
    return MASKED_ROWS if is_masked else ROWS[0]


def schedule_chain(tuner: Tuner, axis: Axis) -> None:
    kernel, target = tuner.kernel, tuner.target
    shared = [each for each in kernel.outer_axes if not each.ordered]
    is_threaded = (
        target.threads > 1 and sum(likely_volume(stage.axes) for stage in kernel.stages) > 16 * THREADED_CYCLES
    )
    most = min(target.staging_bytes // kernel.staged_bytes, _useful_rows(kernel, target), 2 * axis.likely - 1)
    if axis in shared:  # Each tile of rows is then a task.
        wanted = TASKS_PER_THREAD * target.threads if is_threaded else 1
        most = min(most, max(pieces(likely_volume(shared), wanted), FEWEST_SHARED_ROWS))
    rows = next((each for each in ROWS if each <= most), min(axis.likely, most))
    if rows > 1:
        tuner.demote(axis.name, rows)
    if is_threaded:
        tuner.share_out([each.name for each in shared])
    # Counted from the end, since packing adds stages before the one that reads them.
    for place in range(-len(kernel.stages), 0):
        if use_tile_unit(tuner, place):
            continue
        use_vector_unit(tuner, place)
        stage = tuner.kernel.stages[place]
        if (contraction := as_contraction(tuner.kernel, stage)) and (tiles := best_tiles(contraction, target)):
            schedule_contraction(tuner, contraction, tiles[0])
        else:
            tile_stage(tuner, place)
