"""Schedules for targets with work groups. Products are staged in shared memory, and go to tensor cores if they can."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from treadle.ir.index import stride
from treadle.ir.opt import AxisType, OptOps
from treadle.kernel.ir.expression import factors_of
from treadle.kernel.ir.stages import Axis, Kernel
from treadle.kernel.opts.apply import apply_opts
from treadle.kernel.opts.tensor_cores import choices
from treadle.kernel.tuning.chain import row_axis
from treadle.kernel.tuning.contraction import outermost_place
from treadle.kernel.tuning.costs import pieces, volume
from treadle.kernel.tuning.threads import BLOCK_THREADS, by_stride, power_above, spread, spread_copy
from treadle.kernel.tuning.tiles import Contraction, as_contraction
from treadle.kernel.tuning.tuner import Tuner
from treadle.support.errors import KernelOptError
from treadle.targets.matrix_units import MatrixUnit
from treadle.targets.target import WARP, Target

SIDES = (128, 64, 32)
"""Of a block's tile of a product."""
DEPTH_BYTES = 64
"""Of the terms that are staged at a time: two sectors of memory for each row."""
WHOLE_DEPTH = 128
"""In a chain, a sum of no more terms is staged whole, so that a factor can stay for all the blocks of a row."""
SMALLEST_SIDE = 8
CHAIN_ROWS = (64, 32, 16)
CHAIN_THREADS = 128


def _unit_for(contraction: Contraction, target: Target) -> MatrixUnit | None:
    assert contraction.stage.reduction is not None
    dtypes = {factor.dtype for factor in factors_of(contraction.stage.reduction.term)}
    return next((unit for unit in target.matrix_units if dtypes == {unit.dtype}), None)


def _longest(axes: list[Axis]) -> Axis:
    return max(reversed(axes), key=lambda axis: axis.size)


def _on_matrix_unit(tuner: Tuner, place: int, unit: MatrixUnit, names: list[str], threads: int) -> None:
    kernel = tuner.kernel
    place %= len(kernel.stages)
    options = [[axis.name for axis in choice.axes] for choice in choices(kernel, place, unit, 1)]
    reduction = sum(stage.reduction is not None for stage in kernel.stages[:place])
    tuner.apply(OptOps.TC, options.index(names), (tuner.target.matrix_units.index(unit), 1, 1, reduction))
    warps = dict.fromkeys(names[:2], 1)
    for _ in range((threads // WARP).bit_length() - 1):
        # Warps divide the longer side, so that each loads as few fragments as can be.
        sides = {name: tuner[name].size // warps[name] * unit.size(side) for name, side in zip(warps, "mn")}
        if divisible := [name for name in warps if tuner[name].size > warps[name]]:
            warps[max(divisible, key=sides.__getitem__)] *= 2
    for name, count in warps.items():
        tuner.split(name, count, AxisType.LOCAL, top=True)
        tuner.convert(name, AxisType.UPCAST)
    if tuner[names[2]].size <= 2:
        tuner.convert(names[2], AxisType.UNROLL)


def _on_threads(tuner: Tuner, names: list[str], threads: int) -> None:
    """Each thread holds runs of up to four rows and columns, which it reads with one access each."""
    counts = dict.fromkeys(names[:2], 1)
    for _ in range(threads.bit_length() - 1):
        if tuner[name := max(counts, key=lambda each: tuner[each].size // counts[each])].size > counts[name]:
            counts[name] *= 2
    for (name, count), role in zip(counts.items(), (AxisType.UPCAST, AxisType.VECTOR)):
        tuner.split(name, min(tuner[name].size // count, 4), role)
        tuner.split(name, count, AxisType.LOCAL)
        tuner.convert(name, AxisType.UPCAST)


def _tile_product(
    tuner: Tuner, place: int, contraction: Contraction, side: int, threads: int, is_chained: bool
) -> None:
    stage, unit = contraction.stage, _unit_for(contraction, tuner.target)
    # The columns are the side along which the result is contiguous.
    factors = sorted(
        contraction.factors, key=lambda each: stride(stage.stores[0].address, _longest(each.own).symbol) == 1
    )
    axes = [*(_longest(factor.own) for factor in factors), _longest(contraction.summed)]
    depth = (
        WHOLE_DEPTH
        if is_chained and axes[2].size <= WHOLE_DEPTH
        else DEPTH_BYTES // (unit.dtype.itemsize if unit else 4)
    )
    sizes = [min(most, power_above(axis.size)) for axis, most in zip(axes, (side, side, depth))]
    if unit and any(size < unit.size(dimension) for size, dimension in zip(sizes, "mnk")):
        unit = None
    names = [
        (tuner.split(axis.name, size, axis.type if axis == axes[2] else AxisType.LOOP) or [axis.name])[0]
        for axis, size in zip(axes, sizes)
    ]
    own = [
        axis.name
        for axis in stage.axes
        if axis.type is AxisType.LOOP and len(tuner.kernel.inside(tuner[axis.name])) == 1
    ]
    outer = [*own, *(axis.name for axis in contraction.summed if axis != axes[2]), axes[2].name]
    threads = min(threads, max(sizes[0] * sizes[1] // 4, WARP))
    for factor, axis, name in zip(factors, axes, names):
        if factor.is_operand:
            # A core reads either layout, so the copy keeps the tensor's. Threads read their runs along the rows.
            is_along_terms = unit is not None and by_stride(factor.source, [axis, axes[2]])[0] == axes[2]
            inner = [name, names[2]] if is_along_terms else [names[2], name]
            free = [each for each in outer if len(tuner.kernel.inside(tuner[each])) == 1]
            tuner.reorder([*free, *(each for each in names if each not in inner), *inner])
            before, count = tuner.kernel.stages, len(tuner.kernel.stages)
            at = outermost_place(tuner, outer[-1], factor) if is_chained else outer[-1]
            first = before.index(tuner.kernel.inside(tuner[at])[0])
            tuner.apply(OptOps.STAGE, at, factor.source.storage.name)
            for added in range(len(tuner.kernel.stages) - count):
                spread_copy(tuner, first + added, threads)
    if unit:
        _on_matrix_unit(tuner, place, unit, names, threads)
    else:
        _on_threads(tuner, names, threads)


def _is_tiled(contraction: Contraction) -> bool:
    sides = [_longest(factor.own).size for factor in contraction.factors]
    return min(sides) >= SMALLEST_SIDE and volume(contraction.summed) > 1


def _schedule_product(contraction: Contraction, side: int, tuner: Tuner) -> None:
    _tile_product(tuner, -1, contraction, side, BLOCK_THREADS if side == SIDES[0] else BLOCK_THREADS // 2, False)


def _schedule_chain(axis: Axis, rows: int, tuner: Tuner) -> None:
    tuner.pad(axis.name, rows)
    tuner.apply(OptOps.DEMOTE, axis.name, rows)
    # Counted from the end, since staging adds stages before the one that reads them.
    for place in range(-len(tuner.kernel.stages), 0):
        contraction = as_contraction(tuner.kernel, tuner.kernel.stages[place])
        if contraction and _is_tiled(contraction):
            _tile_product(tuner, place, contraction, SIDES[0], CHAIN_THREADS, is_chained=True)
        else:
            spread(tuner, place, CHAIN_THREADS)


def _schedule_columns(axis: Axis, tuner: Tuner) -> None:
    """Each thread takes all the stages of one column."""
    tuner.split(axis.name, min(power_above(axis.size), 2 * WARP), AxisType.LOCAL)


def _schedule_stages(tuner: Tuner) -> None:
    for place in range(len(tuner.kernel.stages)):
        spread(tuner, place, min(BLOCK_THREADS, tuner.target.block_threads))


def _heuristics(kernel: Kernel, target: Target) -> Iterator[Callable[[Tuner], None]]:
    grid = [axis for axis in kernel.axes if axis.type is AxisType.GLOBAL]
    if axis := row_axis(kernel):
        yield from (functools.partial(_schedule_chain, axis, rows) for rows in CHAIN_ROWS if rows < 2 * axis.size)
    elif len(kernel.stages) > 1:
        if grid and grid[-1].size >= WARP and stride(kernel.stages[-1].stores[0].address, grid[-1].symbol) == 1:
            yield functools.partial(_schedule_columns, grid[-1])
    elif (contraction := as_contraction(kernel, kernel.stages[0])) and _is_tiled(contraction):
        sides = [_longest(factor.own) for factor in contraction.factors]

        def is_short_of_blocks(side: int) -> bool:
            tiles = pieces(sides[0].size, side) * pieces(sides[1].size, side)
            return tiles * volume(grid) // volume(sides) < target.threads and side > SIDES[-1]

        yield from (
            functools.partial(_schedule_product, contraction, side) for side in sorted(SIDES, key=is_short_of_blocks)
        )
    yield _schedule_stages


def block_schedules(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    """Those that fit the target's limits, the likeliest to be fast first. One thread to a block always fits."""
    for plan in _heuristics(kernel, target):
        try:
            plan(tuner := Tuner(kernel, target))
            yield apply_opts(tuner.kernel, (), target)
        except KernelOptError:
            continue
    yield kernel
