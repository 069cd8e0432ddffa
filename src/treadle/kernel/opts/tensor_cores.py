"""The opt TC, which lays a tile of a sum of products out as a matrix unit holds it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from treadle.ir.index import combination
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Expr
from treadle.kernel.ir.reindex import padded
from treadle.kernel.ir.stages import TILE, Axis, Kernel, by_depth
from treadle.kernel.ir.words import unit_factors
from treadle.kernel.opts.dot_products import dot_choices, on_dot_unit
from treadle.kernel.opts.padding import ANY_REDUCTION, ONE_REDUCTION_AXIS, PADDING, may_be_padded
from treadle.kernel.opts.refusal import Refusal, demand
from treadle.targets.dot_units import DotUnit
from treadle.targets.matrix_units import MatrixUnit, Piece, UnitUse, pieces_of
from treadle.targets.target import Target

WITH_INSTRUCTION, LAYOUT_ONLY = 1, 2
"""The modes of the opt."""


class AxisChoice(NamedTuple):
    """A stage's place, whether its second factor is the unit's left operand, and the axes that become m, n and k."""

    place: int
    is_swapped: bool
    axes: tuple[Axis, ...]


def choices(kernel: Kernel, place: int, unit: MatrixUnit, level: int) -> list[AxisChoice]:
    """The ways to put a stage on `unit`, those with inner axes first. Refuses if there is none."""
    stage = kernel.stages[place]
    assert stage.reduction is not None
    factors = unit_factors(stage.reduction.term)
    demand(factors and stage.reduction.combine is Op.ADD, "the reduction is not a sum of products.")
    demand(not any(axis.type is AxisType.WARP for axis in stage.axes), "the reduction is on a core already.")
    given, taken = (factors[0].dtype, factors[1].dtype), " and ".join(map(str, dict.fromkeys(unit.dtypes)))
    is_typed = stage.reduction.dtype is unit.sum_dtype and unit.dtypes in (given, given[::-1])
    demand(is_typed, f"it multiplies {given[0]} by {given[1]}, and {unit} takes {taken} and sums in {unit.sum_dtype}.")
    own = [axis for axis in reversed(kernel.own_axes(stage)) if axis.type not in TILE and not axis.ordered]
    summed = [axis for axis in own if stage.reduces(axis)]
    demand(level != ONE_REDUCTION_AXIS or len(stage.reduced) == 1, "level 0 takes a single reduction axis.")

    def along_only(factor: Expr, other: Expr) -> list[Axis]:
        return [axis for axis in own if axis not in summed and axis.symbol in factor.symbols - other.symbols]

    first, second = along_only(factors[0], factors[1]), along_only(factors[1], factors[0])
    needed = "it needs a reduction axis, and an axis of its own that each factor alone varies along."
    demand(first and second and summed, needed)
    sizes = [unit.size(dimension) for dimension in "mnk"]

    def fits(axis: Axis, size: int) -> bool:
        may_pad = level == PADDING and may_be_padded(axis, size)
        return may_pad or axis.extent % size == 0

    every = []
    if unit.dtypes == given:
        every += [AxisChoice(place, False, axes) for axes in itertools.product(first, second, summed)]
    if unit.dtypes == given[::-1]:
        every += [AxisChoice(place, True, axes) for axes in itertools.product(second, first, summed)]
    found = [choice for choice in every if all(map(fits, choice.axes, sizes))]
    ending = ", nor near." if level == PADDING else ". Level 2 pads."
    demand(found, "no axes are multiples of {} x {} x {}".format(*sizes) + ending)
    return found


def _tiled(kernel: Kernel, unit: MatrixUnit, choice: AxisChoice, is_used: bool) -> Kernel:
    """Pads the chosen axes, and splits each along the bits in which the unit's lanes and registers hold the sums."""
    places = [kernel.stages[choice.place].axes.index(axis) for axis in choice.axes]
    for dimension, place in zip("mnk", places):
        if (axis := kernel.stages[choice.place].axes[place]).extent % unit.size(dimension) != 0:
            kernel = padded(kernel, axis, unit.size(dimension))
    stage = kernel.stages[choice.place]
    wholes = {dimension: stage.axes[place] for dimension, place in zip("mnk", places)}
    roles = [
        *((piece, AxisType.WARP) for piece in pieces_of(unit.sums.lanes)),
        *((piece, AxisType.UPCAST) for piece in pieces_of(unit.sums.registers)),
        (Piece("k", 0, unit.size("k").bit_length() - 1), AxisType.UNROLL),
    ]
    own = {}
    for piece, role in roles:
        stem = f"{wholes[piece.dimension].name}{piece.dimension}{piece.low}"
        own[piece] = Axis(next(kernel.fresh_names(stem)), 1 << piece.width, role)
    for dimension, whole in wholes.items():
        rest = replace(whole, extent=whole.extent // unit.size(dimension))
        bits = [(axis.index, 1 << piece.low) for piece, axis in own.items() if piece.dimension == dimension]
        stage = stage.reindexed([whole], [rest], {whole.symbol: rest.index * unit.size(dimension) + combination(bits)})
    use = UnitUse(unit, tuple((axis.name, piece) for piece, axis in own.items()), choice.is_swapped)
    stage = replace(
        stage,
        axes=by_depth([*stage.axes, *own.values()]),
        reduced=stage.reduced | {axis.name for piece, axis in own.items() if piece.dimension == "k"},
        unit=use if is_used else None,
    )
    return kernel.with_stages(stage if place == choice.place else each for place, each in enumerate(kernel.stages))


def _ways(kernel: Kernel, place: int, unit: MatrixUnit | DotUnit, level: int) -> list[Callable[[bool], Kernel]]:
    """For each choice of axes, a function from whether the instruction is used to the new kernel."""
    if isinstance(unit, DotUnit):
        return [partial(on_dot_unit, kernel, unit, choice) for choice in dot_choices(kernel, place, unit, level)]
    return [partial(_tiled, kernel, unit, choice) for choice in choices(kernel, place, unit, level)]


def use_matrix_unit(kernel: Kernel, number: Any, arg: Any, target: Target) -> Kernel:
    """`number` picks among the choices of axes, over the reductions in order. Each matrix unit is tried in turn."""
    is_well_formed = isinstance(arg, tuple) and len(arg) in (3, 4) and all(type(each) is int for each in arg)
    demand(is_well_formed, f"the argument must be (core, level, mode) or (core, level, mode, reduction), got {arg!r}.")
    wanted, level, mode, *which = arg
    demand(type(number) is int and number >= 0, f"its axis must be the number of a choice, from 0 on, got {number!r}.")
    units: list[MatrixUnit | DotUnit] = [*target.matrix_units, *target.dot_units]
    demand(units, f"the target {target.name} has no tensor cores.")
    demand(-1 <= wanted < len(units), f"the core must be -1 or the number of one of {units}.")
    is_known = level in (ONE_REDUCTION_AXIS, ANY_REDUCTION, PADDING) and mode in (WITH_INSTRUCTION, LAYOUT_ONLY)
    demand(is_known, "the level must be 0, 1 or 2, and the mode 1 or 2.")
    places = [place for place, stage in enumerate(kernel.stages) if stage.reduction]
    demand(places, "the kernel has no reduction.")
    demand(all(0 <= each < len(places) for each in which), f"the reduction must be from 0 to {len(places) - 1}.")
    if which:
        places = [places[which[0]]]
    if wanted >= 0:
        units = [units[wanted]]
    reasons: list[str] = []
    for unit in units:
        ways: list[Callable[[bool], Kernel]] = []
        for place in places:
            try:
                ways += _ways(kernel, place, unit, level)
            except Refusal as reason:
                reasons.append(str(reason))
        if number < len(ways):
            chosen: Callable[[bool], Kernel] = ways[number]
            return chosen(mode == WITH_INSTRUCTION)
        if ways:
            reasons.append(f"{unit} has {len(ways)} choices of axes.")
    raise Refusal(" ".join(dict.fromkeys(reasons)))
