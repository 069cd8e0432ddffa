"""Guards as statements: loop bounds where they can be, conditions on whole tiles, and masks at the edges alone.

A guard holds where its index is not negative. It cuts through a tile if it holds at only some of the tile's points.
Most functions here take `build`, which makes a tile's statements, given the guards that still cut through that tile.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from treadle.ir.index import Index, high, is_affine, low, stride, symbols
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import (
    Argument,
    Expr,
    Guards,
    Holds,
    IndexValue,
    Load,
    Rewriter,
    Space,
    holds,
    load,
    lookups,
    never_hold,
    open_guards,
    walk,
)
from treadle.kernel.ir.footprints import is_one_to_one
from treadle.kernel.ir.nest import Assign, Block, For, If
from treadle.kernel.ir.stages import SERIAL, THREADS, TILE, Axis, Store, at_corner, expressions_of, of_type

MOST_EDGES = 2
"""The edges for which a tile has versions. Each doubles the tile's code."""
MOST_REMAINDERS = 6
"""Versions of a tile at an edge whose place is known only at run time."""
MOST_CUTS = 4
"""The ways in which one guard may cut through a tile's rows. Each is one more copy of the tile's code."""


def involves(index: Index, axes: Sequence[Axis]) -> bool:
    return any(axis.symbol in symbols(index) for axis in axes)


def conditional(guards: Guards, then: Callable[[], Block], otherwise: Callable[[], Block] = tuple) -> Block:
    """An `If`, unless the guards' ranges decide it. A branch that cannot be taken is not built."""
    if not (guards := open_guards(guards)):
        return then()
    if never_hold(guards):
        return otherwise()
    first, second = then(), otherwise()
    return first if first == second else (If(guards, first, second),)


def full_or_edge(guards: Guards, tile: Sequence[Axis], build: Callable[[Guards], Block]) -> Block:
    """Only a tile that some guard cuts through pays for masks."""
    whole = tuple(at_corner(guard, tile, is_best=False) for guard in guards)
    return conditional(whole, lambda: build(()), lambda: build(guards))


def _at_edge(guard: Index, tile: Sequence[Axis]) -> Index | None:
    """What `guard` comes to in a tile that it cuts through, if that is always the same."""
    start = at_corner(guard, tile, is_best=True)
    fall = guard - start
    rest = start % (1 - low(fall))
    return rest + fall if isinstance(rest, int) else None


def _without(guards: Guards, guard: Index) -> Guards:
    return tuple(each for each in guards if each != guard)


def by_edges(
    guards: Guards,
    tile: Sequence[Axis],
    build: Callable[[Guards], Block],
    unknown: Callable[..., Block],
    fixed: Guards = (),
) -> Block:
    """As `full_or_edge`, with a version for each combination of known edges, whose masks are then constants.

    `unknown` deals with the other edges, as `full_or_edge` does. `fixed` are the constant masks that have been chosen.
    """
    for guard in guards:
        if len(guards) + len(fixed) <= MOST_EDGES and (edge := _at_edge(guard, tile)) is not None:
            others = _without(guards, guard)
            return conditional(
                (at_corner(guard, tile, is_best=False),),
                functools.partial(by_edges, others, tile, build, unknown, fixed),
                functools.partial(by_edges, others, tile, build, unknown, (*fixed, edge)),
            )
    return unknown(guards, tile, lambda left: build(fixed + left))


def _ends_at_run_time(guard: Index, axes: Sequence[Axis]) -> bool:
    """Whether `guard` is the end of a run-time size, which may lie anywhere among the points of `axes`."""
    steps = [stride(guard, axis.symbol) or 0 for axis in axes if axis.symbol in symbols(guard)]
    if not any(isinstance(each, Argument) for each in symbols(guard)):
        return False
    return bool(steps) and max(steps) < 0 and _at_edge(guard, axes) is None and not of_type(axes, *THREADS)


def _copies_along(guard: Index, tile: Sequence[Axis]) -> Axis | None:
    """The register copies that an edge at a run-time size cuts through, if they are the slowest axis that it cuts."""
    if not _ends_at_run_time(guard, tile):
        return None
    slowest = min(tile, key=lambda axis: stride(guard, axis.symbol) or 0)
    return slowest if slowest.type is AxisType.UPCAST else None


def by_remainders(guards: Guards, tile: Sequence[Axis], build: Callable[[Guards], Block]) -> Block:
    """Where the size is known only at run time, an edge tile has a version for each number of copies that are left.

    If two edges cut through it, only the one that cuts lanes chooses the version.
    """
    lanes = of_type(tile, AxisType.VECTOR)
    guard = max(guards, key=lambda each: involves(each, lanes), default=0)
    if len(guards) > MOST_EDGES or not any(_copies_along(each, tile) for each in guards):
        return full_or_edge(guards, tile, build)
    others = _without(guards, guard)
    axis, best = _copies_along(guard, tile), at_corner(guard, tile, is_best=True)

    def versions(count: int) -> Block:
        """For at most `count` copies."""
        assert axis is not None
        spacing = pieces(axis.size, MOST_REMAINDERS)
        fewer = (count - 1) // spacing * spacing
        is_exact = count - fewer == 1 and guard == best - axis.index
        own = open_guards([count - 1 - axis.index, *others, *([] if is_exact else [guard])])
        if not fewer:
            return build(own)
        reaches = best + fewer * (stride(guard, axis.symbol) or 0)
        return conditional((reaches,), lambda: build(own), lambda: versions(fewer))

    def edge() -> Block:
        if axis is None:
            return build(guards)
        return versions(axis.size - 1 if guard == best - axis.index else axis.size)

    return conditional((at_corner(guard, tile, is_best=False),), lambda: by_remainders(others, tile, build), edge)


def whole_loop(axis: Axis, body: Block) -> For:
    """A reduction loop runs at least once, since its last iteration writes the result."""
    stop: Expr = IndexValue(axis.extent)
    if axis.type is AxisType.REDUCE and low(axis.extent) < 1:
        stop = stop.apply(Op.MAX, 1)
    return For(axis, IndexValue(0), stop, body)


def bounded_loops(
    axes: Sequence[Axis], tile: Sequence[Axis], guards: Guards, build: Callable[[Guards], Block]
) -> Block:
    """Loops over `axes` that skip what `guards` rule out, around `build` of the guards that cut through the tile."""

    def nested(depth: int) -> Block:
        if depth == len(axes):
            return build(tuple(guard for guard in guards if involves(guard, tile)))
        axis = axes[depth]
        start: Expr = IndexValue(0)
        stop: Expr = IndexValue(axis.extent)
        for guard in guards:
            if step := stride(guard, axis.symbol):
                rest = at_corner(guard - step * axis.index, [*axes[depth + 1 :], *tile], is_best=True)
                if step > 0:
                    start = start.apply(Op.MAX, IndexValue(-(rest // step)))
                elif low((end := rest // -step + 1) - axis.extent) < 0:
                    stop = stop.apply(Op.MIN, IndexValue(end))
        return (For(axis, start, stop, nested(depth + 1)),)

    outside = tuple(at_corner(guard, tile, is_best=True) for guard in guards if not involves(guard, axes))
    return conditional(outside, lambda: nested(0))


def _cuts(guard: Index, tile: Sequence[Axis]) -> list[tuple[int, int]] | None:
    """If `guard` cuts through a tile's rows in few ways, its least and greatest value at the best row for each."""
    axes = [axis for axis in tile if axis.symbol in symbols(guard)]
    if [axis.type for axis in axes] != [AxisType.UPCAST]:
        return None
    best, step = at_corner(guard, axes, is_best=True), abs(stride(guard, axes[0].symbol) or 1)
    span = step * axes[0].size
    starts = range(max(low(best), 0) // step * step, min(high(best) + 1, span - step), step)
    cuts = [(start, start + step - 1) for start in starts if low((best - start) % span) < step]
    return cuts if len(cuts) <= MOST_CUTS else None


def loops_by_cuts(
    axes: Sequence[Axis], tile: Sequence[Axis], guards: Guards, build: Callable[[Guards], Block], fixed: Guards = ()
) -> Block:
    """As `bounded_loops`, in any order: first where the guards hold for the whole tile, then where each cut is known.

    So a window that hangs over an edge leaves out some rows of the tile, and no loop has a mask or a branch inside it.
    Only a cut at a run-time size is masked, in loops of its own.
    """

    def reached(limits: Guards) -> Guards:
        """The conditions under which each of `limits` holds somewhere in the loops."""
        return open_guards(at_corner(each, [*axes, *tile], is_best=True) for each in limits)

    if any(high(first + second) < 0 for first, second in itertools.combinations(guards, 2)):
        return ()  # Two guards contradict each other.
    for guard in guards:
        if _ends_at_run_time(guard, tile):
            others, whole = _without(guards, guard), at_corner(guard, tile, is_best=False)
            limits = (*guards, -1 - whole)
            edge = functools.partial(bounded_loops, axes, tile, limits, lambda cut: build(fixed + cut))
            return loops_by_cuts(axes, tile, (*others, whole), build, fixed) + conditional(reached(limits), edge)
    for guard in guards:
        if (cuts := _cuts(guard, tile)) is not None:
            others, best = _without(guards, guard), at_corner(guard, tile, is_best=True)
            block = loops_by_cuts(axes, tile, (*others, at_corner(guard, tile, is_best=False)), build, fixed)
            for least, greatest in cuts:
                limits = (*others, best - least, greatest - best)
                loops = functools.partial(loops_by_cuts, axes, tile, limits, build, (*fixed, guard - best + least))
                block += conditional(reached(limits), loops)
            return block
    return bounded_loops(axes, tile, guards, lambda cut: full_or_edge(cut, tile, lambda left: build(fixed + left)))


def masking(guards: Guards) -> Rewriter:
    """Guards the loads that could otherwise leave their buffers. The rest may read what nobody uses."""

    def mask(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.storage.contains(expr.address):
            return expr
        counters = {each for each in symbols(expr.address) if not isinstance(each, Argument)}
        relevant = [guard for guard in guards if symbols(guard) & counters]
        return load(expr.storage, expr.address, (*expr.guards, *relevant))

    return Rewriter(change=mask)


def _has_room(store: Store) -> bool:
    """Whether every point of the loops, those of the padding too, has an element of scratch to itself."""
    storage, address = store.storage, store.address
    return storage.space in (Space.LOCAL, Space.REGISTER) and storage.contains(address) and is_one_to_one(address)


def assignment(tile: Sequence[Axis], stores: Sequence[Store], guards: Guards, is_padding: bool) -> Block:
    """The stores, under a mask of `guards`. `is_padding` says that the guards rule out only padded iterations."""
    if not guards:
        return (Assign(tuple(tile), tuple(stores)),)
    masked = masking(guards)
    # Scratch that has room for the padding takes it, which spares a mask here and another where it is read.
    has_room = is_padding and all(map(_has_room, stores))
    return (Assign(tuple(tile), tuple(each.rewritten(masked) for each in stores), () if has_room else guards),)


def by_masks(tile: Sequence[Axis], stores: Sequence[Store]) -> Block:
    """A tile that lies wholly on the open side of a mask such as attention's does not test each element."""
    counters = {axis.symbol for axis in tile}

    def is_across(guard: Index) -> bool:
        return involves(guard, tile) and is_affine(guard, counters) and not lookups([guard])

    masks = [each for each in walk(expressions_of(stores)) if isinstance(each, Holds)]
    masks = [each for each in masks if all(map(is_across, each.guards))]
    opened = Rewriter(replaced={mask: holds(()) for mask in masks})
    return conditional(
        tuple(at_corner(guard, tile, is_best=False) for mask in masks for guard in mask.guards),
        lambda: (Assign(tuple(tile), tuple(store.rewritten(opened) for store in stores)),),
        lambda: (Assign(tuple(tile), tuple(stores)),),
    )


def _by_margins(tile: Sequence[Axis], stores: Sequence[Store]) -> Block:
    """Padding a tensor takes a mask only for the vectors that reach into a margin."""
    masked: Block = (Assign(tuple(tile), tuple(stores)),)
    source = stores[0].value
    if len(stores) > 1 or not isinstance(source, Load) or [axis.type for axis in tile] != [AxisType.VECTOR]:
        return masked
    if not all(is_affine(guard, source.symbols) for guard in source.guards) or lookups(source.guards):
        return masked
    plain = Assign(tuple(tile), (stores[0]._replace(value=Load(source.storage, source.address, ())),))
    inside = tuple(at_corner(guard, tile, is_best=False) for guard in source.guards)
    return conditional(inside, lambda: (plain,), lambda: masked)


def plain_stores(axes: Sequence[Axis], stores: Sequence[Store], guards: Guards, is_padding: bool) -> Block:
    """The loops and stores of a stage that has no reduction."""
    serial, tile = of_type(axes, *SERIAL), of_type(axes, *TILE)

    def version(cutting: Guards) -> Block:
        return assignment(tile, stores, cutting, is_padding) if cutting else _by_margins(tile, stores)

    def body(cutting: Guards) -> Block:
        return full_or_edge(cutting, tile, version)

    return bounded_loops(serial, tile, guards, body)
