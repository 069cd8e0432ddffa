"""Prefetching on a CPU: asking for memory ahead of time, where the hardware's own prefetcher falls behind.

A sum that reads a large operand once asks for it a fixed distance ahead. A kernel's busiest stage leaves memory idle,
so it fetches, bit by bit, what the other stages will touch in the next iteration of the loops that they share with it,
such as the next block to pack. A register tile also fetches the next block of a factor that it reads in place, and
what its own epilogue will touch.

Those requests are spread over visits, which come every few iterations of one of the stage's loops. An errand is the
code that asks for one block, a batch of its cache lines at each visit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from treadle.ir.index import (
    Affine,
    Index,
    ceil_divide,
    is_affine,
    likely,
    low,
    product,
    run_time_stride,
    stride,
    substitute,
)
from treadle.ir.opt import AxisType
from treadle.ir.shape import flatten, unflatten
from treadle.kernel.ir.counts import pieces, power_above
from treadle.kernel.ir.expression import Apply, Expr, Guards, Load, Space, Storage, cost, lookups, walk
from treadle.kernel.ir.footprints import is_one_to_one
from treadle.kernel.ir.nest import Assign, Block, For, If, Prefetch, Statement, read_in
from treadle.kernel.ir.stages import (
    SERIAL,
    THREADS,
    TILE,
    Axis,
    Kernel,
    Stage,
    Store,
    expressions_of,
    of_type,
    offset_in,
    volume,
)
from treadle.kernel.lower.guards import conditional
from treadle.support.memory import ALIGNMENT

LARGE_BYTES = 128 << 10
"""A smaller tensor is probably in a core's own cache."""
STREAM_DISTANCE_BYTES = 1024
"""What arrives from memory while one request is under way. It carries a stream across the edge of a page."""
LANES = 16
"""The lanes of the widest registers. On narrower ones the visits are further apart, as are the requests' answers."""
FEWEST_COPIES = 6
"""A tile of fewer register copies is waiting for memory already."""
VISIT_OPERATIONS = 128
"""Vector operations from one batch of requests to the next: enough to hide working out their addresses."""
MOST_LINES = 12
"""Cache lines in one batch. A core has about this many requests under way at a time."""
NEAR_LINES = 80
"""So few lines can wait in the first cache."""
LARGEST_BLOCK_BYTES = 1 << 20
"""A larger block would not stay in a core's own cache until it is used."""
MOST_VISITS_PER_LINE = 16
"""Where a block is reused more than this, waiting for it costs less than the room that it would take in the cache."""


Lines: TypeAlias = list[tuple[int, Index]]
"""Cache lines, as a count and a step in elements for each dimension, the densest last."""


class Pace(NamedTuple):
    """A visit, at which the errands are run, starts each `period`-th iteration of `loop`."""

    loop: Axis
    period: int


def _is_large(storage: Storage) -> bool:
    return storage.space is Space.GLOBAL and storage.nbytes >= LARGE_BYTES


def _streams(kernel: Kernel, stage: Stage) -> tuple[Prefetch, ...]:
    """Requests for the operands of a lone sum that are read once, along the lanes."""
    if len(kernel.stages) > 1 or stage.reduction is None:
        return ()
    lane, serial = stage.axes[-1], of_type(stage.axes, *SERIAL)
    if lane.type is not AxisType.VECTOR:
        return ()
    # An operand that is read once varies along all these axes. Unrolled terms may be the fields of one code.
    everything = {axis.symbol for axis in stage.axes if axis.size > 1 and axis.type is not AxisType.UNROLL}

    def is_stream(address: Index) -> bool:
        """Lanes along outputs make a stream too, if the terms of a panel follow each other."""
        is_panel = bool(serial) and stage.reduces(serial[-1]) and stride(address, serial[-1].symbol) == lane.size
        return stride(address, lane.symbol) == 1 and (stage.reduces(lane) or is_panel) and not lookups([address])

    return tuple(
        Prefetch(each.storage, each.address + STREAM_DISTANCE_BYTES // each.dtype.itemsize)
        for each in stage.term_loads
        if _is_large(each.storage) and everything <= each.symbols and is_stream(each.address)
    )


def _lines(access: Load | Store, axes: Sequence[Axis]) -> Lines | None:
    """Those that `access` touches over `axes`. None if it goes backwards, or by steps that vary."""
    steps = [run_time_stride(access.address, axis.symbol) for axis in axes]
    if lookups([access.address]) or any(step is None or low(step) < 0 for step in steps):
        return None
    rows: Lines = [(axis.size, step) for step, axis in zip(steps, axes) if isinstance(step, Affine) and axis.size > 1]
    fixed = [(step, axis.size) for step, axis in zip(steps, axes) if isinstance(step, int) and step and axis.size > 1]
    line = ALIGNMENT // access.storage.dtype.itemsize
    merged = [(1, 1)]  # Axes whose elements leave no whole line between them count as one dimension.
    for step, size in sorted(fixed):
        count, unit = merged[-1]
        if step % unit == 0 and step <= max(count * unit, line):
            merged[-1] = count + (size - 1) * (step // unit), unit
        else:
            merged.append((size, step))
    start = substitute(access.address, {axis.symbol: 0 for axis in axes})
    is_aligned = start % line == 0 and all(step % line == 0 for _, step in [*rows, *merged[1:]])
    length = merged[0][0] if is_aligned else merged[0][0] + line - 1
    return [*rows, *reversed(merged[1:]), (pieces(length, line), line)]


def _line_count(lines: Lines) -> int:
    return math.prod(count for count, _ in lines)


def _errand(storage: Storage, start: Index, lines: Lines, visit: Index, visits: int, guards: Guards) -> Block:
    """Asks for a share of `lines` at each visit where `guards` hold. Of plenty of visits, the first are left idle."""
    total = _line_count(lines)
    wanted = min(pieces(total, visits), MOST_LINES)
    # Each dimension is split into the offsets that one visit asks for, and the turns that the visits take along it.
    batch: list[list[Index]] = []
    rounds: Lines = []
    for count, step in reversed(lines):
        turns = pieces(count, wanted)
        taken = pieces(count, turns)
        batch.append([number * step for number in range(taken)])
        rounds.insert(0, (turns, taken * step))
        wanted = pieces(wanted, taken) if turns == 1 else 1
    needed = _line_count(rounds)
    visit -= max(visits - 2 * needed, 0)
    start += sum(at * step for at, (_, step) in zip(unflatten(visit, [count for count, _ in rounds]), rounds))
    hints = tuple(Prefetch(storage, start + sum(each), total <= NEAR_LINES) for each in itertools.product(*batch))
    return conditional((visit, needed - 1 - visit, *guards), lambda: (Assign((), (), prefetches=hints),))


def _shared_depth(stage: Stage, other: Stage) -> int:
    return sum(axis in other.axes for axis in stage.axes)


def _is_window(access: Load) -> bool:
    """A tile over windows moves on by a few elements at a time, which the hardware follows in its results too."""
    return is_affine(access.address, access.symbols) and not is_one_to_one(access.address)


def _blocks(kernel: Kernel, stage: Stage, run: Sequence[Axis]) -> Iterator[tuple[Load | Store, int, Sequence[Axis]]]:
    """Each access, how many of the stage's loops stand around one block of it, and the block's axes."""
    others = [other for other in kernel.stages if other is not stage]
    for other in others:
        depth = _shared_depth(stage, other)
        yield from ((each, depth, other.axes[depth:]) for each in other.accesses)
    if not run:
        depth = max(_shared_depth(stage, other) for other in others)
        yield from ((each, depth, stage.axes[depth:]) for each in stage.accesses)
        return
    serial = [axis for axis in stage.axes if axis.type in SERIAL and axis.size > 1]
    for each in itertools.filterfalse(_is_window, stage.term_loads):
        reusing = next((axis for axis in serial if axis.symbol not in each.symbols), run[0])
        depth = min(stage.axes.index(run[0]), stage.axes.index(reusing))
        yield each, depth, stage.axes[depth:]


def _repeated(stage: Stage) -> Sequence[Expr]:
    """What the stage computes in its innermost loop."""
    return [stage.reduction.term] if stage.reduction else list(expressions_of(stage.stores))


def _operations(stage: Stage, axes: Iterable[Axis], hoisted: int = 0) -> int:
    """Vector operations in all iterations of `axes`. Loading two operands comes free with the first."""
    count = math.prod(pieces(axis.size, LANES) if axis.type is AxisType.VECTOR else axis.size for axis in axes)
    return count * max(cost(_repeated(stage)) - hoisted - 2, 1)


def _work(kernel: Kernel, stage: Stage) -> int:
    """A stage's operations, less those that are the same all through its own loops, and so are done before them."""
    own = {axis.symbol for axis in kernel.own_axes(stage)}
    exprs = walk(_repeated(stage))
    hoisted = sum(expr.op.cost for expr in exprs if isinstance(expr, Apply) and own.isdisjoint(expr.symbols))
    return _operations(stage, stage.axes, hoisted)


def _visit(axes: Sequence[Axis], pace: Pace) -> tuple[Index, int]:
    """The number of this visit within `axes`, and how many there are likely to be."""
    loop, period = pace
    extents = [*(axis.extent for axis in axes), ceil_divide(loop.extent, period)]
    return flatten([*(axis.index for axis in axes), loop.index // period], extents), max(likely(product(extents)), 1)


def _for_next_blocks(kernel: Kernel, stage: Stage, run: Sequence[Axis], pace: Pace) -> Iterator[Statement]:
    """An errand for each large block that the next iteration of the loops around it will touch."""
    around, seen = stage.axes[: stage.axes.index(pace.loop)], set()
    for access, depth, axes in _blocks(kernel, stage, run):
        if not _is_large(access.storage) or not (lines := _lines(access, axes)) or depth > len(around):
            continue
        outer = around[:depth]
        number, count = offset_in(outer), volume(outer)
        visit, visits = _visit(around[depth:], pace)
        total = _line_count(lines)
        if count > 1 and total * ALIGNMENT <= LARGEST_BLOCK_BYTES and visits <= MOST_VISITS_PER_LINE * total:
            following = zip(outer, unflatten(number + 1, [axis.size for axis in outer]))
            values = {axis.symbol: 0 for axis in axes} | {axis.symbol: at for axis, at in following}
            start = substitute(access.address, values)
            if (access.storage, start) not in seen:
                seen.add((access.storage, start))
                yield from _errand(access.storage, start, lines, visit, visits, (count - 2 - number,))


def _for_epilogue(stage: Stage, run: Sequence[Axis], pace: Pace) -> Iterator[Statement]:
    """An errand for each large buffer that the tile's epilogue will touch."""
    tile = of_type(stage.axes, *TILE)
    visit, visits = _visit(run[: run.index(pace.loop)], pace)
    passes = [axis for axis in stage.axes if axis.type in SERIAL and stage.reduces(axis) and axis not in run]
    is_last_pass = tuple(axis.index + 1 - axis.extent for axis in passes)
    for access in dict.fromkeys(each for each in stage.accesses if each not in stage.term_loads):
        if _is_large(access.storage) and (lines := _lines(access, tile)):
            start = substitute(access.address, {axis.symbol: 0 for axis in tile})
            yield from _errand(access.storage, start, lines, visit, visits, is_last_pass)


def _pace(stage: Stage, loops: Sequence[Axis]) -> Pace:
    """Visits come about `VISIT_OPERATIONS` apart, in the innermost of `loops` that is long enough."""
    place, operations = len(loops) - 1, _operations(stage, of_type(stage.axes, *TILE))
    while place and operations * loops[place].size < VISIT_OPERATIONS:
        operations, place = operations * loops[place].size, place - 1
    return Pace(loops[place], power_above(pieces(VISIT_OPERATIONS, operations)))


def _visits(kernel: Kernel, stage: Stage, run: Sequence[Axis]) -> dict[Axis, Block]:
    """If `stage` is the busiest, the loop whose body starts with its errands, and the statements that run them."""
    if volume(of_type(stage.axes, AxisType.UPCAST)) < FEWEST_COPIES:
        run = ()
    loops = run or of_type(kernel.own_axes(stage), *SERIAL)
    if not loops or not (run or len(kernel.stages) > 1):
        return {}
    if stage is not max(kernel.stages, key=lambda each: _work(kernel, each)):
        return {}
    loop, period = pace = _pace(stage, loops)
    errands = tuple(_for_next_blocks(kernel, stage, run, pace))
    if run and not any(map(_is_window, stage.term_loads)):
        errands += tuple(_for_epilogue(stage, run, pace))
    # On most iterations there is no visit, so that is the likelier branch.
    return {loop: conditional((loop.index % period - 1,), tuple, lambda: errands)}


def _inserted(block: Block, streams: tuple[Prefetch, ...], visits: Mapping[Axis, Block]) -> Block:
    """`block`, with `streams` asked for wherever a term is added, and with `visits` in the likelier branches."""

    def changed(statement: Statement) -> Statement:
        match statement:
            case For(axis=axis, body=body):
                return replace(statement, body=visits.get(axis, ()) + _inserted(body, streams, visits))
            case If(guards, then, otherwise):
                return If(guards, _inserted(then, streams, visits), _inserted(otherwise, streams, {}))
            case Assign(stores=[Store(storage=Storage(space=Space.REGISTER) as sums)]) if streams:
                read = read_in((statement,))
                return replace(statement, prefetches=tuple(each for each in streams if {sums, each.storage} <= read))
        return statement

    return tuple(map(changed, block))


def with_prefetches(block: Block, kernel: Kernel, stage: Stage, run: Sequence[Axis] = ()) -> Block:
    """`block` is `stage` lowered, and `run` are the loops over which its reduction accumulates in registers."""
    if any(axis.type in THREADS for axis in kernel.axes):
        return block
    return _inserted(block, _streams(kernel, stage), _visits(kernel, stage, run))
