"""Prefetching for register tiles. They leave the memory system idle, so they fetch what comes next, bit by bit.

That is the next block of each factor, which packing or the first tiles would otherwise wait for, and what the tile's
own epilogue will touch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.ir.index import Index, flatten, stride, substitute, unflatten
from treadle.ir.opt import AxisType
from treadle.kernel.expression import Guards, Load, loads, lookups
from treadle.kernel.form import COPIES, SERIAL, THREADS, TILE, Axis, Kernel, Stage, Store
from treadle.kernel.prefetch import Prefetch, is_large
from treadle.support.memory import ALIGNMENT

FEWEST_COPIES = 6
"""A smaller tile is waiting for memory already."""
VISIT_OPERATIONS = 256
"""Vector operations from one batch of requests to the next: enough to hide working out their addresses."""
MOST_LINES = 12
"""In one batch. A core has about this many requests under way at a time."""
LARGEST_BLOCK_BYTES = 1 << 20
MOST_VISITS_PER_LINE = 4
"""Where a block is reused more than this, waiting for it costs less than the room that it would take in the cache."""


class Errand(NamedTuple):
    guards: Guards
    hints: tuple[Prefetch, ...]


class Lookahead(NamedTuple):
    """The errands are run at the start of each `period`-th iteration of `loop`."""

    loop: Axis
    period: int
    errands: tuple[Errand, ...]


def _lines(access: Load | Store, axes: Sequence[Axis]) -> list[tuple[int, int]] | None:
    """The cache lines that `axes` reach, as a count and a step in elements for each dimension, the densest last."""
    steps = [stride(access.address, axis.symbol) for axis in axes]
    if lookups([access.address]) or any(step is None or step < 0 for step in steps):
        return None
    line = ALIGNMENT // access.storage.dtype.itemsize
    merged = [(1, 1)]
    for step, size in sorted((step, axis.size) for step, axis in zip(steps, axes) if step and axis.size > 1):
        count, unit = merged[-1]
        if step % unit == 0 and step <= max(count * unit, line):
            merged[-1] = count + (size - 1) * (step // unit), unit
        else:
            merged.append((size, step))
    start = substitute(access.address, {axis.symbol: 0 for axis in axes})
    is_aligned = start % line == 0 and all(step % line == 0 for _, step in merged[1:])
    return [*merged[:0:-1], (-(-(merged[0][0] + (not is_aligned) * (line - 1)) // line), line)]


def _errand(access: Load | Store, start: Index, lines: list[tuple[int, int]], visit: Index, visits: int) -> Errand:
    """Shares `lines` out among the visits. If there are plenty, the first ones are left idle."""
    wanted = min(-(-math.prod(count for count, _ in lines) // visits), MOST_LINES)
    batch: list[range] = []
    rounds: list[tuple[int, int]] = []
    for count, step in reversed(lines):
        pieces = -(-count // wanted)
        taken = -(-count // pieces)
        batch.append(range(0, taken * step, step))
        rounds.insert(0, (pieces, taken * step))
        wanted = -(-wanted // taken) if pieces == 1 else 1
    needed = math.prod(count for count, _ in rounds)
    visit -= max(visits - 2 * needed, 0)
    start += sum(at * step for at, (_, step) in zip(unflatten(visit, [count for count, _ in rounds]), rounds))
    hints = (Prefetch(access.storage, start + sum(each), is_soon=False) for each in itertools.product(*batch))
    return Errand((visit, needed - 1 - visit), tuple(hints))


def _blocks(kernel: Kernel, stage: Stage, run: Sequence[Axis]) -> Iterator[tuple[Load, int, Sequence[Axis]]]:
    """Each operand of the terms, how many of the stage's loops stand around one block of it, and the block's axes."""
    for packer in kernel.stages[:-1]:
        depth = sum(axis in stage.axes for axis in packer.axes)
        yield from ((each, depth, packer.axes[depth:]) for each in packer.loads)
    assert stage.total is not None
    for each in loads([stage.total.term]):
        reusing = (
            axis for axis in stage.axes if axis.type in SERIAL and axis.size > 1 and axis.symbol not in each.symbols
        )
        depth = min(stage.axes.index(run[0]), stage.axes.index(next(reusing, run[0])))
        yield each, depth, stage.axes[depth:]


def _counter(axes: Sequence[Axis], inner: Index = 0, count: int = 1) -> tuple[Index, int]:
    """The number of the iteration of `axes`, each of which has `count` steps, and how many steps there are in all."""
    sizes = [axis.size for axis in axes]
    return flatten([axis.index for axis in axes], sizes) * count + inner, math.prod(sizes) * count


def lookahead(kernel: Kernel, stage: Stage, run: Sequence[Axis]) -> Lookahead | None:
    """For a stage whose total accumulates in registers over the loops `run`."""
    operations = math.prod(axis.size for axis in stage.axes if axis.type in COPIES)
    is_tiled = math.prod(axis.size for axis in stage.axes if axis.type is AxisType.UPCAST) >= FEWEST_COPIES
    is_alone = stage is kernel.stages[-1] and not any(each.total for each in kernel.stages[:-1])
    if not (run and is_tiled and is_alone) or any(axis.type in THREADS for axis in kernel.axes):
        return None
    place = len(run) - 1
    while place and operations * run[place].size < VISIT_OPERATIONS:
        operations, place = operations * run[place].size, place - 1
    loop, period = run[place], 1 << (-(-VISIT_OPERATIONS // operations) - 1).bit_length()
    in_tile = _counter(run[:place], loop.index // period, -(-loop.size // period))
    around = stage.axes[: stage.axes.index(run[0])]

    errands = []
    for source, depth, axes in _blocks(kernel, stage, run):
        lines = _lines(source, axes) if is_large(source.storage) else None
        outer, (number, count) = around[:depth], _counter(around[:depth])
        visit, visits = _counter(around[depth:], *in_tile)
        total = math.prod(each for each, _ in lines or ())
        if lines and count > 1 and total * ALIGNMENT <= LARGEST_BLOCK_BYTES and visits <= MOST_VISITS_PER_LINE * total:
            following = zip(outer, unflatten(number + 1, [axis.size for axis in outer]))
            values = {axis.symbol: 0 for axis in axes} | {axis.symbol: at for axis, at in following}
            guards, hints = _errand(source, substitute(source.address, values), lines, visit, visits)
            errands.append(Errand((*guards, count - 2 - number), hints))

    assert stage.total is not None
    tile, terms = [axis for axis in stage.axes if axis.type in TILE], loads([stage.total.term])
    is_last = tuple(axis.index + 1 - axis.extent for axis in around if stage.reduces(axis))
    for access in dict.fromkeys(each for each in stage.accesses if each not in terms):
        if is_large(access.storage) and (lines := _lines(access, tile)):
            start = substitute(access.address, {axis.symbol: 0 for axis in tile})
            guards, hints = _errand(access, start, lines, *in_tile)
            errands.append(Errand(guards + is_last, hints))
    return Lookahead(loop, period, tuple(errands)) if errands else None
