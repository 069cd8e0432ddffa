"""Schedules for reductions in which two operands are reused: matrix products, convolutions and distances alike.

The cheapest register tile is blocked for the caches and shared out among the threads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir.index import likely, symbols
from treadle.ir.opt import AxisType
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import Expr
from treadle.kernel.ir.stages import GRID, Axis, likely_volume
from treadle.kernel.lower.accumulators import LONGEST_CHAIN, SHORT_SUM
from treadle.kernel.tuning.costs import (
    MEMORY_BYTES_PER_CYCLE,
    PREFETCHED_RUN_BYTES,
    SEAT_CYCLES,
    THREADED_CYCLES,
    even_piece,
    useful_threads,
)
from treadle.kernel.tuning.general import STREAMS, tile_copy
from treadle.kernel.tuning.tiles import (
    TILE_CYCLES,
    Contraction,
    Multiplicand,
    Tile,
    is_strided,
    left_packing_cycles,
    priced_tiles,
    separate_steps,
)
from treadle.kernel.tuning.tuner import Tuner
from treadle.targets.target import Target

MISS_CYCLES = 40
"""Starting to read a run of memory that the prefetcher has not seen."""
FAR_PACKING_CYCLES = 2
"""What it adds to decoding a vector that it goes to the second cache and comes back. That shows with few rows."""
LARGEST_PACKED_BYTES = 512 << 10
"""A larger block gains nothing, and leaves no room for the next one to arrive."""
MOST_SCHEDULES = 6
MOST_BLOCKED = 12
CLOSE = 1.25
"""Blocking changes the cost of a tile by about this factor at most."""
MOST_UNROLLED_SUMS = 16
"""A step with more hides the loop's own instructions, and would spill if it were unrolled."""


class Blocks(NamedTuple):
    """A task takes `strips` along the first axis of `left`, and `panels` tiles of `right`, `terms` at a time."""

    cycles: float
    strips: int
    panels: int
    terms: int


def _whole_loops(summed: Sequence[Axis], terms: int) -> Sequence[Axis]:
    """The inner loops that a block of at most `terms` terms holds whole."""
    return next(summed[place:] for place in range(len(summed) + 1) if likely_volume(summed[place:]) <= terms)


class _CacheBlocking:
    """The ways to divide a contraction with a given tile among the caches and the threads."""

    def __init__(self, contraction: Contraction, tile: Tile, threads: int, target: Target) -> None:
        self.contraction, self.tile, self.threads, self.target = contraction, tile, threads, target
        left, right = tile.left, tile.right
        (self.strips, *inner), (self.panels,) = tile.counts(left.own), tile.counts([tile.column_axis])
        self.terms, self.strip_rows = likely_volume(contraction.summed), math.prod(inner) * tile.rows
        along_lane = 1 if tile.lane is tile.column_axis else tile.count([tile.lane])
        self.panel_vectors = along_lane * tile.columns
        self.panel_bytes = self.panel_vectors * tile.width * right.value.dtype.itemsize
        """The bytes of a panel for one term."""
        self.turns = likely_volume(axis for axis in contraction.batch if axis.ordered)
        """How many products each task takes one after another."""
        batch = likely_volume(contraction.batch) // self.turns
        self.repeats = batch * tile.count(right.own) // (self.panels * along_lane)
        self.pair_cycles = tile.cycles / tile.count(left.own + right.own) * along_lane * math.prod(inner)
        """The cycles for one strip and one panel."""
        step = right.step_bytes(contraction.summed[-1])
        is_missed = right.nbytes > target.l2_bytes and step >= PREFETCHED_RUN_BYTES
        self.miss_cycles = MISS_CYCLES if is_missed else 0
        self.left_packing = left_packing_cycles(left, contraction.summed, target)
        self.left_reading, self.right_reading = self._reading_cycles(left), self._reading_cycles(right)
        self.is_left_strided = is_strided(left, contraction.summed, target)
        self.is_right_decoded = right.is_decoded
        self.task_count_varies = not all(isinstance(axis.extent, int) for axis in (*contraction.batch, *right.own))

    def _reading_cycles(self, factor: Multiplicand) -> float:
        """For each byte. A large factor comes from beyond the core's caches, and about half of that time is hidden."""
        is_far = factor.nbytes // likely_volume(self.contraction.batch) > self.target.l2_bytes // 4
        return 1 / (2 * MEMORY_BYTES_PER_CYCLE) if is_far else 0

    def _task_cycles(self, strips: int, panels: int, terms: int) -> float:
        tile, rows, vectors = self.tile, strips * self.strip_rows, panels * self.panel_vectors
        packed_bytes = terms * panels * self.panel_bytes
        cycles = strips * panels * self.pair_cycles
        cycles += self.terms * (vectors * tile.pack_cycles + self.miss_cycles)
        if self.is_right_decoded and packed_bytes > self.target.l1_bytes // 2:
            cycles += self.terms * vectors * FAR_PACKING_CYCLES
        cycles += (pieces(self.terms, terms) - 1) * rows * vectors * (3 + TILE_CYCLES / (tile.rows * tile.columns))
        cycles += rows * self.terms * tile.left.source.dtype.itemsize * self.left_reading
        cycles += panels * self.terms * self.panel_bytes * self.right_reading
        cycles += rows * self.terms * self.left_packing
        # Tasks that divide the output's rows between them fight for the cache lines at the cuts.
        if panels < self.panels:
            cycles += rows * MISS_CYCLES
        if packed_bytes > self.target.l2_bytes // 2 and self.strips > 1:
            cycles *= 1.5
        return cycles * self.turns

    def _rounds(self, tasks: int, divides_rows: bool) -> float:
        """The time until all tasks have ended, in units of one task's."""
        if self.task_count_varies or (divides_rows and not isinstance(self.tile.left.own[0].extent, int)):
            # Any number of tasks is as likely, and the smallest sizes suffer most from threads that idle at the end.
            return tasks / self.threads + 1 - 1 / self.threads
        # Cores differ in speed, so the last task often runs alone for part of its time.
        return pieces(tasks, self.threads) + (1 / 16 if self.threads > 1 else 0)

    def _priced(self, strips: int, panels: int, terms: int) -> Blocks:
        tasks = self.repeats * pieces(self.strips, strips) * pieces(self.panels, panels)
        cycles = self._task_cycles(strips, panels, terms) * self._rounds(tasks, strips < self.strips)
        if self.threads > 1:
            cycles += min(tasks, self.target.threads) * SEAT_CYCLES
        return Blocks(cycles, strips, panels, terms)

    def _term_counts(self) -> list[int]:
        if self.miss_cycles and not self.tile.pack_cycles and self.tile.count(self.tile.left.own) <= 2:
            return [even_piece(self.terms, 2 * STREAMS)]  # The right factor is read in place, a few rows at a time.
        longest = SHORT_SUM if self.terms <= SHORT_SUM else LONGEST_CHAIN
        counts = (even_piece(self.terms, longest // share) for share in (1, 2, 4))
        return [count - count % likely_volume(_whole_loops(self.contraction.summed, count)) for count in counts]

    def _panel_counts(self, terms: int) -> set[int]:
        room = min(self.target.l2_bytes // 2, LARGEST_PACKED_BYTES)
        fewest = pieces(self.panels, max(room // (terms * self.panel_bytes), 1))
        counts = {pieces(self.panels, count) for count in range(fewest, fewest + 2 * self.threads + 1)}
        return counts | {1} if self.is_right_decoded else counts

    def _strip_counts(self, panels: int, terms: int) -> set[int]:
        """Partial sums, and a packed block of `left`, must stay near."""
        rows, left, cache = self.strips * self.strip_rows, self.tile.left, self.target.l2_bytes
        fewest = pieces(rows * panels * self.panel_bytes, 2 * cache) if terms < self.terms else 1
        if self.is_left_strided:
            fewest = max(fewest, pieces(rows * terms * left.value.dtype.itemsize, cache // 2))
        counts = [*range(1, 2 * self.threads + 1), 4 * self.threads]
        if not isinstance(left.own[0].extent, int):
            counts += [16 * self.threads, 64 * self.threads]  # Small tasks balance the smallest sizes of a class too.
        return {pieces(self.strips, fewest * count) for count in counts}

    def best(self) -> Blocks:
        return min(
            self._priced(strips, panels, terms)
            for terms in set(self._term_counts())
            for panels in self._panel_counts(terms)
            for strips in self._strip_counts(panels, terms)
        )


def _block_terms(tuner: Tuner, summed: Sequence[Axis], terms: int, width: int) -> tuple[list[str], list[str]]:
    """The loops over blocks of about `terms` terms, and the loops within a block."""
    cut = len(summed) - len(_whole_loops(summed, terms))
    outer, inner = ([axis.name for axis in part] for part in (summed[:cut], summed[cut:]))
    if not outer:
        return outer, inner
    axis = summed[cut - 1]
    amount = even_piece(axis.likely, max(terms // likely_volume(summed[cut:]), 1))
    if exact := [each for each in range(amount, amount * 2 // 3, -1) if axis.extent % each == 0 and inner]:
        amount = exact[0]  # Padding would keep the packing from treating the terms as one run.
    elif not inner and amount > 4 * width:
        amount = pieces(amount, width) * width  # Whole vectors, for a packing that transposes.
    return outer, tuner.split(axis.name, amount, AxisType.REDUCE) + inner


def _taps_outermost(tuner: Tuner, terms: list[str]) -> list[str]:
    """Loops that padding cuts short cost more to enter, so they go outside any longer one that it does not."""
    guards = [guard for each in tuner.kernel.inside(tuner[terms[-1]])[0].loads for guard in each.guards]
    taps = [name for name in terms if any(tuner[name].symbol in symbols(guard) for guard in guards)]
    others = [name for name in terms if name not in taps]
    return taps + others if others and tuner[others[-1]].likely > tuner[terms[-1]].likely else terms


def _pack(tuner: Tuner, loop: str, factor: Multiplicand) -> None:
    for place in tuner.stage(loop, factor.source.storage):
        tile_copy(tuner, place)


def outermost_place(tuner: Tuner, place: str, factor: Expr) -> str:
    """A factor that is the same for every block of a staged row is packed once, outside the loop over the blocks."""
    path = tuner.kernel.inside(tuner[place])[-1].axes
    path = path[: path.index(tuner[place]) + 1]
    while len(path) > 1 and path[-1].type not in GRID and (path[-1].extent == 1 or path[-1].ordered):
        if path[-1].extent != 1 and path[-1].symbol in factor.symbols:
            break
        path = path[:-1]
    return path[-1].name


def _split_tile(tuner: Tuner, tile: Tile) -> list[str]:
    """The columns go inside the rows, so that only one value of `left` is live at a time."""
    tuner.split(tile.lane.name, tile.width, AxisType.VECTOR)
    copies = tuner.split(tile.row_axis.name, tile.rows, AxisType.UPCAST)
    copies += tuner.split(tile.column_axis.name, tile.columns, AxisType.UPCAST)
    tuner.reorder(copies)
    return copies


def _schedule_outer_products(tuner: Tuner, contraction: Contraction, tile: Tile, threads: int) -> None:
    left, right, lane, column_axis = tile.left, tile.right, tile.lane, tile.column_axis
    blocks = _CacheBlocking(contraction, tile, threads, tuner.target).best()
    tuner.pad(column_axis.name, blocks.panels * tile.columns * (tile.width if column_axis is lane else 1))
    is_divided = blocks.strips < tile.count(left.own[:1])
    if is_divided:
        tuner.pad(left.own[0].name, blocks.strips * (tile.rows if left.own[0] is tile.row_axis else 1))
    elif left.own[0] is tile.row_axis:
        tuner.pad(left.own[0].name, tile.rows)
    copies = _split_tile(tuner, tile)

    tasks = [axis.name for axis in contraction.batch + right.own if axis is not lane and axis is not column_axis]
    tasks.append(column_axis.name)
    strips = [axis.name for axis in left.own]
    if is_divided:
        tasks.append(strips[0])
        strips[:1] = tuner.split(strips[0], blocks.strips, AxisType.LOOP)
    turns = [axis.name for axis in contraction.batch if axis.ordered]
    tasks = [name for name in tasks if name not in turns]
    panels = tuner.split(column_axis.name, blocks.panels, AxisType.LOOP)
    if lane is not column_axis:
        panels.append(lane.name)
    passes, terms = _block_terms(tuner, contraction.summed, blocks.terms, tile.width)
    passes = turns + passes
    is_cut = any(factor.source.guards for factor in contraction.factors)
    if is_cut and terms:
        terms = _taps_outermost(tuner, terms)
    tuner.reorder([*tasks, *passes, *strips, *panels, *terms])
    length = tuner[terms[-1]].extent if terms else 1
    is_small = contraction.instructions * tile.rows * tile.columns <= MOST_UNROLLED_SUMS < likely(length)
    # LLVM would add a unit's two products up first, and spill; and decoding in place leaves no registers.
    is_small &= not separate_steps(contraction) and not (right.is_decoded and not tile.pack_cycles)
    # Unrolled, a tile that has lost a row to padding makes LLVM spill.
    # So does a last term that may be left over at run time.
    is_whole = not tuner.kernel.inside(tuner[terms[-1]])[0].term_guards if terms and tuner.kernel.variables else True
    if length % 2 == 0 and tuner.target.has_fma and is_small and is_whole and not is_cut:
        tuner.reorder(tuner.split(terms[-1], 2, AxisType.UNROLL) + copies)
    if threads > 1:
        tuner.share_out(tasks)
    if tile.pack_cycles:
        place = [*tasks, *passes][-1]
        _pack(tuner, outermost_place(tuner, place, right.value) if right.is_operand else place, right)
    if (
        left_packing_cycles(left, contraction.summed, tuner.target)
        and likely_volume(tuner[name] for name in panels) > 1
    ):
        # Neighbouring strips of a strided factor share cache lines, so they are packed together.
        is_whole = is_strided(left, contraction.summed, tuner.target)
        around = [*tasks, *passes] if is_whole else [*tasks, *passes, *strips]
        _pack(tuner, around[-1], left)


def _schedule_dot_products(tuner: Tuner, contraction: Contraction, tile: Tile, threads: int) -> None:
    _split_tile(tuner, tile)
    batch = [axis for axis in contraction.batch if not axis.ordered]
    outer, inner = ([axis.name for axis in axes] for axes in (batch + tile.right.own, tile.left.own))
    tuner.reorder(outer + inner)
    if threads > 1:
        tuner.share_out(outer if likely_volume(tuner[name] for name in outer) >= 4 * threads else outer + inner)


def _kind(tile: Tile) -> tuple[object, ...]:
    return tile.lane, tile.row_axis, tile.column_axis, bool(tile.pack_cycles)


def best_tiles(contraction: Contraction, target: Target, threads: int = 1) -> list[Tile]:
    """The cheapest tile for each choice of axes and of packing, the best first."""
    widths: dict[tuple[object, ...], Tile] = {}
    for tile in sorted(priced_tiles(contraction, target), key=lambda each: each.cycles):
        widths.setdefault((*_kind(tile), tile.columns), tile)
    tiles = list(widths.values())

    def is_close(tile: Tile) -> bool:
        return tile.lane not in contraction.summed and tile.cycles < CLOSE * tiles[0].cycles

    if len(close := [*itertools.takewhile(is_close, tiles[:MOST_BLOCKED])]) > 1:
        close.sort(key=lambda tile: _CacheBlocking(contraction, tile, threads, target).best().cycles)
        tiles[: len(close)] = close
    kinds: dict[tuple[object, ...], Tile] = {}
    for tile in tiles:
        kinds.setdefault(_kind(tile), tile)
    return list(kinds.values())[:MOST_SCHEDULES]


def schedule_contraction(tuner: Tuner, contraction: Contraction, tile: Tile) -> None:
    target = tuner.target
    traffic = sum(factor.nbytes for factor in contraction.factors) / MEMORY_BYTES_PER_CYCLE
    cycles = tile.cycles * likely_volume(contraction.batch) + traffic
    threads = useful_threads(cycles, target) if len(tuner.kernel.stages) == 1 and cycles > THREADED_CYCLES else 1
    heuristic = _schedule_dot_products if tile.lane in contraction.summed else _schedule_outer_products
    heuristic(tuner, contraction, tile, threads)
