"""The opt TC, which lays a tile of a sum of products out as a core holds it, and the step that replaces that tile."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.ir.dtype import dtypes
from treadle.ir.index import Index, combination, substitute
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Apply, Expr, Fragment, Guards, Load, Rewriter, holds
from treadle.kernel.ir.nest import Assign
from treadle.kernel.ir.reindex import padded
from treadle.kernel.ir.stages import TILE, Axis, Kernel, Stage, Store
from treadle.kernel.opts.refusal import Refusal, demand
from treadle.targets.matrix_units import Core, CoreUse, Layout, Piece, pieces_of
from treadle.targets.target import Target


def narrowest(value: Expr) -> Expr:
    """`value` without a cast that only widens it."""
    is_cast = isinstance(value, Apply) and value.op is Op.CAST
    return value.operands[0] if is_cast and value.operands[0].dtype.arithmetic is value.dtype else value


def factors_of(term: Expr) -> tuple[Expr, ...]:
    product = narrowest(term)
    return tuple(map(narrowest, product.operands)) if isinstance(product, Apply) and product.op is Op.MUL else ()


class Choice(NamedTuple):
    """A stage's place, which of its factors is the core's left one, and the axes that become m, n and k."""

    place: int
    left: int
    axes: tuple[Axis, ...]


def choices(kernel: Kernel, place: int, core: Core, level: int) -> Iterator[Choice]:
    """Inner axes come first. It refuses if there is none."""
    stage = kernel.stages[place]
    assert stage.total is not None
    factors = factors_of(stage.total.term)
    demand(factors and stage.total.combine is Op.ADD, "the reduction is not a sum of products.")
    demand(not any(axis.type is AxisType.WARP for axis in stage.axes), "the reduction is on a core already.")
    is_typed = stage.total.dtype is dtypes.float32 and all(each.dtype is core.dtype for each in factors)
    demand(is_typed, f"it multiplies {factors[0].dtype} by {factors[1].dtype}, and {core} takes {core.dtype}.")
    own = [
        axis
        for axis in reversed(stage.axes)
        if len(kernel.inside(axis)) == 1 and axis.type not in TILE and not axis.ordered
    ]
    summed = [axis for axis in own if stage.reduces(axis)]
    demand(level or len(stage.reduced) == 1, "level 0 takes a single reduction axis.")
    sides = [
        [axis for axis in own if not stage.reduces(axis) and axis.symbol in first.symbols - second.symbols]
        for first, second in (factors, factors[::-1])
    ]
    demand(
        all(sides) and summed, "it needs a reduction axis, and an axis of its own that each factor alone varies along."
    )
    sizes = [core.size(dimension) for dimension in "mnk"]

    def fits(axis: Axis, size: int) -> bool:
        return axis.extent % size == 0 or (level == 2 and axis.size + -axis.size % size < 4 * axis.size)

    every = (
        Choice(place, left, axes) for left in (0, 1) for axes in itertools.product(sides[left], sides[1 - left], summed)
    )
    found = [choice for choice in every if all(map(fits, choice.axes, sizes))]
    demand(
        found,
        "no axes are multiples of {} x {} x {}".format(*sizes) + (", nor near." if level == 2 else ". Level 2 pads."),
    )
    return iter(found)


def _tiled(kernel: Kernel, core: Core, choice: Choice, is_used: bool) -> Kernel:
    places = [kernel.stages[choice.place].axes.index(axis) for axis in choice.axes]
    for dimension, place in zip("mnk", places):
        if (axis := kernel.stages[choice.place].axes[place]).extent % core.size(dimension) != 0:
            kernel = padded(kernel, axis, core.size(dimension))
    stage = kernel.stages[choice.place]
    wholes = {dimension: stage.axes[place] for dimension, place in zip("mnk", places)}
    roles = [
        *((piece, AxisType.WARP) for piece in pieces_of(core.sums.lanes)),
        *((piece, AxisType.UPCAST) for piece in pieces_of(core.sums.registers)),
        (Piece("k", 0, core.size("k").bit_length() - 1), AxisType.UNROLL),
    ]
    own = {
        piece: Axis(
            next(kernel.fresh_names(f"{wholes[piece.dimension].name}{piece.dimension}{piece.low}")),
            1 << piece.width,
            role,
        )
        for piece, role in roles
    }
    for dimension, whole in wholes.items():
        rest = replace(whole, extent=whole.extent // core.size(dimension))
        inside = combination(
            (axis.index, 1 << piece.low) for piece, axis in own.items() if piece.dimension == dimension
        )
        stage = stage.reindexed([whole], [rest], {whole.symbol: rest.index * core.size(dimension) + inside})
    stage = replace(
        stage,
        axes=tuple(sorted([*stage.axes, *own.values()], key=lambda axis: axis.depth)),
        reduced=stage.reduced | {axis.name for piece, axis in own.items() if piece.dimension == "k"},
        core=CoreUse(core, tuple((axis.name, piece) for piece, axis in own.items()), choice.left) if is_used else None,
    )
    return kernel.with_stages(stage if place == choice.place else each for place, each in enumerate(kernel.stages))


def use_core(kernel: Kernel, number: Any, arg: Any, target: Target) -> Kernel:
    """`number` picks among the choices of axes, over the reductions in order. Each core is tried in turn."""
    is_well_formed = isinstance(arg, tuple) and len(arg) in (3, 4) and all(type(each) is int for each in arg)
    demand(is_well_formed, f"the argument must be (core, level, mode) or (core, level, mode, reduction), got {arg!r}.")
    wanted, level, mode, *which = arg
    demand(type(number) is int and number >= 0, f"its axis must be the number of a choice, from 0 on, got {number!r}.")
    demand(target.cores, f"the target {target.name} has no tensor cores.")
    demand(-1 <= wanted < len(target.cores), f"the core must be -1 or the number of one of {list(target.cores)}.")
    demand(level in (0, 1, 2) and mode in (1, 2), "the level must be 0, 1 or 2, and the mode 1 or 2.")
    places = [place for place, stage in enumerate(kernel.stages) if stage.total]
    demand(places, "the kernel has no reduction.")
    demand(all(0 <= each < len(places) for each in which), f"the reduction must be from 0 to {len(places) - 1}.")
    reasons: list[str] = []
    for core in target.cores if wanted < 0 else target.cores[wanted : wanted + 1]:
        found: list[Choice] = []
        for place in [places[each] for each in which] or places:
            try:
                found += choices(kernel, place, core, level)
            except Refusal as reason:
                reasons.append(str(reason))
        if number < len(found):
            return _tiled(kernel, core, found[number], is_used=mode == 1)
        reasons += [f"{core} has {len(found)} choices of axes."] * bool(found)
    raise Refusal(" ".join(dict.fromkeys(reasons)))


def core_step(stage: Stage, tile: Sequence[Axis], term: Expr, sums: Load, term_guards: Guards) -> Assign:
    """One instruction for each copy of the core's tile. Both operands are zero where a term is left out."""
    assert stage.core is not None
    core, by_name = stage.core.core, {axis.name: axis for axis in tile}
    lane = Axis("lane", 1 << len(core.sums.lanes), AxisType.WARP)

    def at(layout: Layout, register: int) -> dict[Any, Index]:
        assert stage.core is not None
        bits = layout.bits(lane.index, register)
        return {
            by_name[name].symbol: combination((bits.get((dimension, low + bit), 0), 1 << bit) for bit in range(width))
            for name, (dimension, low, width) in stage.core.pieces
        }

    factors, operands = factors_of(term)[:: 1 - 2 * stage.core.left], []
    for factor, layout in zip(factors, (core.left, core.right)):
        value = holds(term_guards).where(factor, 0)
        operands += [Rewriter(at(layout, register))(value) for register in range(layout.elements)]
    addresses = [substitute(sums.address, at(core.sums, register)) for register in range(core.sums.elements)]
    operands += [Load(sums.storage, address, ()) for address in addresses]
    stores = (
        Store(sums.storage, address, Fragment(core, number, tuple(operands)))
        for number, address in enumerate(addresses)
    )
    others = [axis for axis in tile if axis.name not in stage.core.names]
    return Assign(tuple(sorted([*others, lane], key=lambda axis: axis.depth)), tuple(stores))
