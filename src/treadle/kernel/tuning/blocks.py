"""Schedules for targets with work groups. Products are staged in shared memory, and go to tensor cores if they can."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from treadle.ir.index import stride
from treadle.ir.opt import AxisType, OptOps
from treadle.kernel.ir.counts import pieces, power_above
from treadle.kernel.ir.expression import factors_of
from treadle.kernel.ir.stages import Axis, Kernel, of_type, volume
from treadle.kernel.opts.apply import apply_opts
from treadle.kernel.opts.tensor_cores import choices
from treadle.kernel.tuning.chain import row_axis
from treadle.kernel.tuning.contraction import outermost_place
from treadle.kernel.tuning.threads import BLOCK_THREADS, by_stride, spread, spread_copy
from treadle.kernel.tuning.tiles import Contraction, as_contraction
from treadle.kernel.tuning.tuner import Tuner
from treadle.support.errors import KernelOptError
from treadle.targets.matrix_units import MatrixUnit
from treadle.targets.target import WARP, Target

SIDES = (128, 64, 32)
"""The sides of a block's tile of a product."""
DEPTH_BYTES = 64
"""The bytes of the terms that are staged at a time: two sectors of memory for each row."""
WHOLE_DEPTH = 128
"""In a chain, a sum of no more terms is staged whole, so that a factor can stay for all the blocks of a row."""
SMALLEST_SIDE = 8
CHAIN_ROWS = (64, 32, 16)
CHAIN_THREADS = 128


def _unit_for(contraction: Contraction, target: Target) -> MatrixUnit | None:
    assert contraction.stage.reduction is not None
    if contraction.instructions > 1:
        return None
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


def _is_tiled(contraction: Contraction) -> bool:
    sides = [_longest(factor.own).size for factor in contraction.factors]
    return min(sides) >= SMALLEST_SIDE and volume(contraction.summed) > 1


def _tile_product(tuner: Tuner, place: int, contraction: Contraction, side: int, threads: int) -> None:
    stage, unit, is_chained = contraction.stage, _unit_for(contraction, tuner.target), len(tuner.kernel.stages) > 1
    # The columns are the side along which the result is contiguous.
    result = stage.stores[0].address
    factors = sorted(contraction.factors, key=lambda each: stride(result, _longest(each.own).symbol) == 1)
    summed = _longest(contraction.summed)
    axes = [*(_longest(factor.own) for factor in factors), summed]
    depth = DEPTH_BYTES // (unit.dtype.itemsize if unit else 4)
    if is_chained and summed.size <= WHOLE_DEPTH:
        depth = WHOLE_DEPTH
    sizes = [min(most, power_above(axis.size)) for axis, most in zip(axes, (side, side, depth))]
    if unit and any(size < unit.size(dimension) for size, dimension in zip(sizes, "mnk")):
        unit = None
    names = []
    for axis, size in zip(axes, sizes):
        added = tuner.split(axis.name, size, axis.type if axis == summed else AxisType.LOOP)
        names.append(added[0] if added else axis.name)
    own = [axis.name for axis in of_type(stage.axes, AxisType.LOOP) if not tuner.kernel.is_shared(tuner[axis.name])]
    outer = [*own, *(axis.name for axis in contraction.summed if axis != summed), summed.name]
    threads = min(threads, max(sizes[0] * sizes[1] // 4, WARP))
    for factor, axis, name in zip(factors, axes, names):
        if factor.is_operand:
            # A matrix unit reads either layout, so the copy keeps the tensor's. Threads read their runs along the rows.
            is_along_terms = unit is not None and by_stride(factor.source, [axis, summed])[0] == summed
            inner = [name, names[2]] if is_along_terms else [names[2], name]
            free = [each for each in outer if not tuner.kernel.is_shared(tuner[each])]
            tuner.reorder([*free, *(each for each in names if each not in inner), *inner])
            loop = outermost_place(tuner, outer[-1], factor.value) if is_chained else outer[-1]
            for copy in tuner.stage(loop, factor.source.storage):
                spread_copy(tuner, copy, threads)
    if unit:
        _on_matrix_unit(tuner, place, unit, names, threads)
    else:
        _on_threads(tuner, names, threads)


def _schedule_product(contraction: Contraction, side: int, tuner: Tuner) -> None:
    _tile_product(tuner, -1, contraction, side, BLOCK_THREADS if side == SIDES[0] else BLOCK_THREADS // 2)


def _schedule_chain(axis: Axis, rows: int, tuner: Tuner) -> None:
    tuner.demote(axis.name, rows)
    # Counted from the end, since staging adds stages before the one that reads them.
    for place in range(-len(tuner.kernel.stages), 0):
        contraction = as_contraction(tuner.kernel, tuner.kernel.stages[place])
        if contraction and _is_tiled(contraction):
            _tile_product(tuner, place, contraction, SIDES[0], CHAIN_THREADS)
        else:
            spread(tuner, place, CHAIN_THREADS)


def _schedule_columns(axis: Axis, tuner: Tuner) -> None:
    """Each thread takes all the stages of one column."""
    tuner.split(axis.name, min(power_above(axis.size), 2 * WARP), AxisType.LOCAL)


def _schedule_stages(tuner: Tuner) -> None:
    for place in range(len(tuner.kernel.stages)):
        spread(tuner, place, min(BLOCK_THREADS, tuner.target.block_threads))


def _heuristics(kernel: Kernel, target: Target) -> Iterator[Callable[[Tuner], None]]:
    grid = of_type(kernel.axes, AxisType.GLOBAL)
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

        for side in sorted(SIDES, key=is_short_of_blocks):
            yield functools.partial(_schedule_product, contraction, side)
    yield _schedule_stages


def block_schedules(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    """The schedules that fit the target's limits, the likeliest to be fast first. One thread to a block always fits."""
    for heuristic in _heuristics(kernel, target):
        try:
            heuristic(tuner := Tuner(kernel, target))
            yield apply_opts(tuner.kernel, (), target)
        except KernelOptError:
            continue
    yield kernel
