"""A product on a GPU. A block stages tiles of both factors in shared memory, for matrix units if they can take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir.dtype import dtypes
from treadle.ir.index import stride
from treadle.ir.opt import AxisType, OptOps
from treadle.kernel.ir.counts import power_above
from treadle.kernel.ir.expression import Load, loads
from treadle.kernel.ir.stages import Axis, Stage, of_type, volume
from treadle.kernel.ir.words import unit_factors
from treadle.kernel.lower.pipelining import loop_of_copy
from treadle.kernel.opts.padding import ANY_REDUCTION
from treadle.kernel.opts.tensor_cores import WITH_INSTRUCTION, choices
from treadle.kernel.tuning.contraction import outermost_place
from treadle.kernel.tuning.threads import by_stride, spread_unrolled
from treadle.kernel.tuning.tiles import Contraction, Multiplicand
from treadle.kernel.tuning.tuner import Tuner
from treadle.targets.banks import NARROWEST_COPY_BYTES
from treadle.targets.matrix_units import MatrixUnit
from treadle.targets.target import WARP, Target

WHOLE_DEPTH = 128
"""In a chain, a sum of no more terms is staged whole, so that a factor can stay for all the blocks of a row."""
SMALLEST_SIDE = 8
"""A product with fewer rows or columns reuses too little to pay for staging."""
MOST_UNROLLED_STEPS = 4
"""Of a matrix unit, through the terms of one staged tile."""
LONGEST_RUN = 4
"""The float32s that a thread can read with one access."""
FEWEST_SUMS = 4
"""For each thread. A smaller tile gets fewer threads."""


class BlockTile(NamedTuple):
    """The part of a product's result that one block computes."""

    rows: int
    columns: int
    threads: int
    depth_bytes: int = 64
    """The bytes of each row's terms that are staged at a time. The default is two sectors of memory."""


class TileAxes(NamedTuple):
    """The names of a tile's three axes."""

    rows: str
    columns: str
    terms: str


def unit_for(contraction: Contraction, target: Target) -> MatrixUnit | None:
    """A matrix unit that can take the contraction, with the first factor as its left operand."""
    reduction = contraction.stage.reduction
    assert reduction is not None
    if contraction.instructions > 1 or not (factors := unit_factors(reduction.term)):
        return None
    given = tuple(factor.dtype for factor in factors)
    if contraction.factors[0].source.storage not in {each.storage for each in loads(factors[:1])}:
        given = given[::-1]
    fitting = (unit for unit in target.matrix_units if unit.dtypes == given and unit.sum_dtype is reduction.dtype)
    return next(fitting, None)


def longest(axes: Sequence[Axis]) -> Axis:
    return max(reversed(axes), key=lambda axis: axis.size)


def _axes_to_tile(contraction: Contraction) -> list[Axis]:
    """The longest axis of the rows, of the columns and of the terms."""
    return [*(longest(factor.own) for factor in contraction.factors), longest(contraction.summed)]


def is_tiled(contraction: Contraction) -> bool:
    sides = [longest(factor.own).size for factor in contraction.factors]
    return min(sides) >= SMALLEST_SIDE and volume(contraction.summed) > 1


def rows_first(contraction: Contraction) -> Contraction:
    """The contraction with its rows' factor first. The columns are the side along which the result is contiguous."""
    result = contraction.stage.stores[0].address
    rows, columns = sorted(contraction.factors, key=lambda each: stride(result, longest(each.own).symbol) == 1)
    return contraction._replace(factors=(rows, columns))


def use_unit(tuner: Tuner, place: int, unit: MatrixUnit, names: TileAxes) -> None:
    kernel = tuner.kernel
    place %= len(kernel.stages)
    options = [[axis.name for axis in choice.axes] for choice in choices(kernel, place, unit, ANY_REDUCTION)]
    reduction = sum(stage.reduction is not None for stage in kernel.stages[:place])
    core = tuner.target.matrix_units.index(unit)
    tuner.apply(OptOps.TC, options.index([*names]), (core, ANY_REDUCTION, WITH_INSTRUCTION, reduction))


def _on_warps(tuner: Tuner, unit: MatrixUnit, names: TileAxes, threads: int) -> None:
    """Shares the tile out among the warps. Each holds its part in registers."""
    warps = {names.rows: 1, names.columns: 1}
    for _ in range((threads // WARP).bit_length() - 1):
        # Warps divide the longer side, so that each loads as few fragments as can be.
        sides = {name: tuner[name].size // warps[name] * unit.size(side) for name, side in zip(warps, "mn")}
        if divisible := [name for name in warps if tuner[name].size > warps[name]]:
            warps[max(divisible, key=sides.__getitem__)] *= 2
    for name, count in warps.items():
        tuner.split(name, count, AxisType.LOCAL, top=True)
        tuner.convert(name, AxisType.UPCAST)
    if tuner[names.terms].size <= MOST_UNROLLED_STEPS:
        tuner.convert(names.terms, AxisType.UNROLL)


def _on_threads(tuner: Tuner, names: TileAxes, threads: int) -> None:
    """Each thread holds short runs of rows and of columns, which it reads with one access each."""
    counts = {names.rows: 1, names.columns: 1}
    for _ in range(threads.bit_length() - 1):
        name = max(counts, key=lambda each: tuner[each].size // counts[each])
        if tuner[name].size > counts[name]:
            counts[name] *= 2
    for (name, count), role in zip(counts.items(), (AxisType.UPCAST, AxisType.VECTOR)):
        tuner.split(name, min(tuner[name].size // count, LONGEST_RUN), role)
        tuner.split(name, count, AxisType.LOCAL)
        tuner.convert(name, AxisType.UPCAST)


def _lies_along_terms(factor: Multiplicand, side: Axis, summed: Axis, unit: MatrixUnit | None) -> bool:
    """Whether the terms of each row of `factor` should be neighbours in shared memory.

    Without a unit, threads read their runs along the side. A unit can transpose wider operands than bytes as it reads
    them, so those keep the tensor's layout.
    """
    if unit is None:
        return False
    return unit.dtypes[0].itemsize == 1 or by_stride(factor.source, [side, summed])[0] == summed


def stage_factors(
    tuner: Tuner, contraction: Contraction, sizes: Sequence[int], unit: MatrixUnit | None, threads: int
) -> TileAxes:
    """Cuts a tile whose rows, columns and terms have these `sizes`, and stages its operands."""
    summed, is_chained = longest(contraction.summed), len(tuner.kernel.stages) > 1
    axes = _axes_to_tile(contraction)

    def inner_piece(axis: Axis, size: int) -> str:
        added = tuner.split(axis.name, size, axis.type if axis == summed else AxisType.LOOP)
        return added[0] if added else axis.name

    names = TileAxes(*map(inner_piece, axes, sizes))
    loops = of_type(contraction.stage.axes, AxisType.LOOP)
    own = [axis.name for axis in loops if not tuner.kernel.is_shared(tuner[axis.name])]
    outer = [*own, *(axis.name for axis in contraction.summed if axis != summed), summed.name]
    for factor, axis, name in zip(contraction.factors, axes, names):
        if factor.is_operand:
            inner = [name, names.terms] if _lies_along_terms(factor, axis, summed, unit) else [names.terms, name]
            free = [each for each in outer if not tuner.kernel.is_shared(tuner[each])]
            tuner.reorder([*free, *(each for each in names if each not in inner), *inner])
            loop = outermost_place(tuner, outer[-1], factor.value) if is_chained else outer[-1]
            for copy in tuner.stage(loop, factor.source.storage):
                spread_unrolled(tuner, copy, threads)
    return names


def tile_product(tuner: Tuner, place: int, contraction: Contraction, tile: BlockTile) -> None:
    contraction = rows_first(contraction)
    unit, summed = unit_for(contraction, tuner.target), longest(contraction.summed)
    depth = tile.depth_bytes // (unit.dtypes[0] if unit else dtypes.float32).itemsize
    if len(tuner.kernel.stages) > 1 and summed.size <= WHOLE_DEPTH:
        depth = WHOLE_DEPTH
    axes = _axes_to_tile(contraction)
    sizes = [min(most, power_above(axis.size)) for axis, most in zip(axes, (tile.rows, tile.columns, depth))]
    if unit and any(size < unit.size(dimension) for size, dimension in zip(sizes, "mnk")):
        unit = None
    threads = min(tile.threads, max(sizes[0] * sizes[1] // FEWEST_SUMS, WARP))
    names = stage_factors(tuner, contraction, sizes, unit, threads)
    if unit:
        use_unit(tuner, place, unit, names)
        _on_warps(tuner, unit, names, threads)
    else:
        _on_threads(tuner, names, threads)


def _moves_aligned_runs(copy: Stage) -> bool:
    """Whether each thread moves runs that are wide and aligned enough for an asynchronous copy."""
    source, lanes = copy.stores[0].value, of_type(copy.axes, AxisType.VECTOR)
    if not isinstance(source, Load) or volume(lanes) * source.dtype.itemsize < NARROWEST_COPY_BYTES:
        return False
    return (source.address - lanes[0].index) % lanes[0].size == 0


def can_pipeline(tuner: Tuner, loop: Axis) -> bool:
    """Whether tiles are copied inside `loop`, all of which could be copied asynchronously."""
    copies = [stage for stage in tuner.kernel.inside(loop) if loop_of_copy(tuner.kernel, stage) == loop]
    is_worth_it = tuner.target.has_asynchronous_copies and bool(copies) and loop.size > 1
    return is_worth_it and all(map(_moves_aligned_runs, copies))
