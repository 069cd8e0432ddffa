"""Schedules for sums of products in which both factors are reused: matrix products and convolutions alike.

Every register tile is priced, and the cheapest is blocked for the caches and shared out among the threads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.ir.dtype import dtypes
from treadle.ir.index import high, stride
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType, OptOps
from treadle.kernel.expression import Apply, Expr, Load, Space, loads
from treadle.kernel.form import GRID, Axis, Kernel, Stage
from treadle.kernel.heuristics.costs import (
    ACROSS_LANES,
    LATENCY,
    MEMORY_BYTES_PER_CYCLE,
    PORTS,
    PREFETCHED_RUN_BYTES,
    THREADED_CYCLES,
    compute_cycles,
    even_piece,
    lane_count,
    pieces,
    store_cycles,
    volume,
    width_for,
)
from treadle.kernel.heuristics.general import STREAMS, tile_copy
from treadle.kernel.heuristics.tuner import Tuner
from treadle.kernel.lower import LONGEST_CHAIN, SHORT_SUM
from treadle.kernel.target import Target, architecture

ISSUE_WIDTH = 4
SECOND_CACHE_CYCLES = 0.15
"""What each vector of `right` adds to a step, since its panels stream from the second cache."""
TILE_CYCLES = 25
"""Entering and leaving a tile: its addresses, a mispredicted branch, and draining the last sums."""
ROW_CYCLES = 2
"""Each row of a tile ends in a cache line that it shares with the next tile."""
MISS_CYCLES = 40
"""Starting to read a run of memory that the prefetcher has not seen."""
PAGE_BYTES = 4096
CACHE_WAYS = 8
"""Of the first cache. More rows than this, a multiple of a page apart, keep evicting each other."""
LARGEST_PACKED_BYTES = 512 << 10
"""A larger block gains nothing, and leaves no room for the next one to arrive."""
MOST_SCHEDULES = 6
CLOSE = 1.25
PANELS_PER_PACKING = 8
"""About how many tiles of the other factor pass by a packed strip before it is dropped."""


class Factor(NamedTuple):
    value: Expr
    source: Load
    own: list[Axis]
    """The output axes that only this factor varies along."""
    nbytes: int
    is_operand: bool
    """It comes from tensors alone, and so can be packed."""

    def step_bytes(self, axis: Axis) -> int:
        step = stride(self.source.address, axis.symbol)
        return PAGE_BYTES if step is None else abs(step) * self.source.dtype.itemsize


class Contraction(NamedTuple):
    stage: Stage
    factors: tuple[Factor, Factor]
    batch: list[Axis]
    summed: list[Axis]


class Tile(NamedTuple):
    """`rows` elements of the factor `left` times `columns` of `right`, in each of `width` lanes along `lane`."""

    cycles: float
    left: Factor
    right: Factor
    lane: Axis
    width: int
    row_axis: Axis
    rows: int
    column_axis: Axis
    columns: int
    pack_cycles: float = 0
    """For each vector of `right`; 0 if that is read in place."""

    def counts(self, axes: Sequence[Axis]) -> list[int]:
        """How many tiles there are along each axis."""
        extents = [(self.lane, self.width), (self.row_axis, self.rows), (self.column_axis, self.columns)]
        counts = [axis.size for axis in axes]
        for tiled, extent in extents:
            counts = [pieces(count, extent) if axis is tiled else count for axis, count in zip(axes, counts)]
        return counts

    def count(self, axes: Sequence[Axis]) -> int:
        return math.prod(self.counts(axes))


def as_contraction(kernel: Kernel, stage: Stage) -> Contraction | None:
    """The stage as a contraction over the loops that are its own."""
    term = stage.total.term if stage.total else None
    if not isinstance(term, Apply) or term.op is not Op.MUL:
        return None
    axes = [axis for axis in stage.axes if len(kernel.inside(axis)) == 1]
    outputs = [axis for axis in axes if not stage.reduces(axis)]
    factors = []
    for value, other in (term.operands, term.operands[::-1]):
        own = [axis for axis in outputs if axis.symbol in value.symbols - other.symbols]
        if volume(own) == 1 or not (sources := loads([value])):
            return None
        source = max(sources, key=lambda each: len(each.symbols))
        count = min(source.storage.size, volume(axis for axis in axes if axis.symbol in source.symbols))
        is_operand = all(each.storage.space is Space.GLOBAL for each in sources)
        factors.append(Factor(value, source, own, count * source.dtype.itemsize, is_operand))
    batch = [axis for axis in outputs if not any(axis in factor.own for factor in factors)]
    return Contraction(stage, (factors[0], factors[1]), batch, [axis for axis in axes if stage.reduces(axis)])


def _shapes(most_rows: int, most_columns: int, target: Target) -> Iterator[tuple[int, int]]:
    """Tiles whose sums fit in registers beside one row of `right` and one value of `left`, and a product if need be."""
    spare = target.registers - 1 - (not target.has_fma)
    if architecture(target.triple) == "aarch64":
        spare -= 2  # LLVM loads values of `left` ahead, since a multiplication there cannot read memory.
    for columns in range(1, min(most_columns, 6) + 1):
        for rows in range(1, min(most_rows, 14, (spare - columns) // columns) + 1):
            yield rows, columns


def _step_cycles(rows: int, columns: int, row_load: float, column_load: float) -> float:
    """One term for a whole tile. It is bound by the multipliers, their latency, the loads, or instruction issue."""
    sums, loading = rows * columns, rows * row_load + columns * column_load
    bound = max(sums / PORTS, 1.08 * LATENCY, loading, (sums + PORTS * loading + 2) / ISSUE_WIDTH)
    return bound + loading / 4 + columns * SECOND_CACHE_CYCLES


def _mean_step_cycles(tile: Tile, row_load: float, column_load: float) -> float:
    """Over whole tiles and those at the edges, which leave out the copies that they do not need."""

    def shares(axis: Axis, amount: int) -> list[tuple[int, float]]:
        size = pieces(axis.size, tile.width) if axis is tile.lane else axis.size
        last = 1 / pieces(size, amount) if size % amount and isinstance(axis.extent, int) else 0
        return [(amount, 1 - last), (size % amount, last)]

    pairs = itertools.product(shares(tile.row_axis, tile.rows), shares(tile.column_axis, tile.columns))
    return sum(a * b * _step_cycles(rows, columns, row_load, column_load) for (rows, a), (columns, b) in pairs)


def _in_place_penalty(factor: Factor, summed: Sequence[Axis], target: Target) -> float:
    """Rows far apart need many pages, and those a multiple of a page apart also compete for few cache sets."""
    axis = max(summed, key=factor.step_bytes)
    if factor.step_bytes(axis) * axis.size == volume(summed) * target.vector_bytes and factor.value is factor.source:
        return 1  # It lies as packing would leave it.
    if not factor.is_operand or factor.step_bytes(axis) * axis.size <= target.l2_bytes // 8:
        return 1.01
    return 1.5 if factor.step_bytes(axis) % (PAGE_BYTES // 4) == 0 or volume(summed) < 3 * axis.size else 1.05


def _is_strided(left: Factor, summed: Sequence[Axis], target: Target) -> bool:
    """Whether the terms lie each on a page of its own, or in so few cache sets that a block of them does not stay."""
    step = left.step_bytes(summed[-1])
    is_crowded = math.gcd(step, 2 * PAGE_BYTES) * 4 * LONGEST_CHAIN > target.l2_bytes
    return left.is_operand and (is_crowded or step > PAGE_BYTES) and step * summed[-1].size > 16 * PAGE_BYTES


def _left_packing_cycles(left: Factor, summed: Sequence[Axis], target: Target) -> float:
    """For each element of the broadcast factor; 0 if that is read in place."""
    if not left.is_operand:
        return 0
    if left.value is not left.source:
        return 1 + compute_cycles([left.value], None, 1)
    return 0.5 if _is_strided(left, summed, target) else 0


def _outer_product_tiles(contraction: Contraction, left: Factor, right: Factor, target: Target) -> Iterator[Tile]:
    """Lanes along an output axis: elements of `left` are broadcast, and `right` may be packed."""
    stage, terms = contraction.stage, volume(contraction.summed)
    converting = _left_packing_cycles(left, contraction.summed, target)
    for lane, row_axis in itertools.product(right.own, left.own):
        width = width_for(lane, lane_count([left.value, right.value], target))
        reading = compute_cycles([right.value], lane, width)
        packing = 2 + compute_cycles([right.value], lane, width, contraction.summed)
        penalty = _in_place_penalty(right, contraction.summed, target)
        for column_axis in (
            dict.fromkeys([lane, *[axis for axis in right.own if axis is not lane][-1:]]) if width > 1 else ()
        ):
            most_columns = pieces(lane.size, width) if column_axis is lane else column_axis.size
            storing = {}
            for rows, columns in _shapes(row_axis.size, most_columns, target):
                if rows not in storing:
                    storing[rows] = store_cycles(
                        stage, lane, width, [Axis(row_axis.name, row_axis.size)] if 1 < rows <= width else ()
                    )
                tile = Tile(0, left, right, lane, width, row_axis, rows, column_axis, columns)
                strips, panels = tile.count(left.own), tile.count(right.own)
                ending = TILE_CYCLES + rows * (columns * storing[rows] + ROW_CYCLES)
                ending += terms * rows * converting / min(panels, PANELS_PER_PACKING)
                row_load = (
                    2 if rows > CACHE_WAYS and not converting and left.step_bytes(row_axis) % PAGE_BYTES == 0 else 1
                ) / PORTS
                in_place = terms * _mean_step_cycles(tile, row_load, reading) * (penalty if strips > 2 else 1)
                yield tile._replace(cycles=panels * strips * (in_place + ending))
                packed = strips * (terms * _mean_step_cycles(tile, row_load, 1 / PORTS) + ending)
                if right.is_operand:
                    yield tile._replace(cycles=panels * (packed + terms * columns * packing), pack_cycles=packing)


def _dot_product_tiles(contraction: Contraction, left: Factor, right: Factor, target: Target) -> Iterator[Tile]:
    """Lanes along a summed axis: nothing is packed, but every sum ends with a step across the lanes."""
    lane, row_axis, column_axis = contraction.summed[-1], left.own[-1], right.own[-1]
    width = width_for(lane, lane_count([left.value, right.value], target))
    if width == 1 or left.nbytes > right.nbytes:
        return
    readings = [compute_cycles([factor.value], lane, width) for factor in (left, right)]
    ending = ACROSS_LANES + store_cycles(contraction.stage, None, 1)
    # All of `left` passes by each tile of `right`, and from beyond the first cache it comes at half the rate.
    per_batch = left.nbytes // volume(contraction.batch)
    readings[0] *= 1 if per_batch <= target.l1_bytes // 2 else 4 if per_batch <= target.l2_bytes // 2 else 10
    # Without an instruction for them, halves take several registers to widen.
    is_decoded = not target.has_f16c and dtypes.float16 in (left.source.dtype, right.source.dtype)
    for rows, columns in _shapes(row_axis.size, 1 if is_decoded else column_axis.size, target):
        tile = Tile(0, left, right, lane, width, row_axis, rows, column_axis, columns)
        summing = tile.count(contraction.summed) * _mean_step_cycles(tile, *readings)
        yield tile._replace(cycles=tile.count(left.own + right.own) * (summing + TILE_CYCLES + rows * columns * ending))


class Blocks(NamedTuple):
    """A task takes `strips` along the first axis of `left`, and `panels` tiles of `right`, `terms` at a time."""

    cycles: float
    strips: int
    panels: int
    terms: int


def _blockings(contraction: Contraction, tile: Tile, threads: int, target: Target) -> Iterator[Blocks]:
    left, right, all_terms = tile.left, tile.right, volume(contraction.summed)
    (all_strips, *inner_strips), (all_panels,) = tile.counts(left.own), tile.counts([tile.column_axis])
    along_lane = 1 if tile.lane is tile.column_axis else tile.count([tile.lane])
    panel_bytes = along_lane * tile.columns * tile.width * right.value.dtype.itemsize
    sum_bytes = math.prod(inner_strips) * tile.rows * panel_bytes
    outer = volume(contraction.batch) * tile.count(right.own) // (all_panels * along_lane)
    tile_cycles = tile.cycles / tile.count(left.own + right.own) * along_lane * math.prod(inner_strips)
    is_far = right.nbytes > target.l2_bytes and right.step_bytes(contraction.summed[-1]) >= PREFETCHED_RUN_BYTES
    is_streamed = is_far and not tile.pack_cycles and tile.count(left.own) <= 2
    is_left_far, is_right_far = (
        each.nbytes // volume(contraction.batch) > target.l2_bytes // 4 for each in (left, right)
    )
    longest = SHORT_SUM if all_terms <= SHORT_SUM else LONGEST_CHAIN
    for most_terms in (2 * STREAMS,) if is_streamed else (longest, longest // 2, longest // 4):
        terms = even_piece(all_terms, most_terms)
        passes = pieces(all_terms, terms)
        fewest = pieces(
            all_panels,
            max(min(target.l2_bytes // 2, LARGEST_PACKED_BYTES) // (terms * panel_bytes), 1),
        )
        for panels in {pieces(all_panels, count) for count in range(fewest, fewest + 2 * threads + 1)}:
            fewest_strips = pieces(all_strips * panels * sum_bytes, 2 * target.l2_bytes) if passes > 1 else 1
            if _is_strided(left, contraction.summed, target):
                strip_bytes = math.prod(inner_strips) * tile.rows * terms * left.value.dtype.itemsize
                fewest_strips = max(fewest_strips, pieces(all_strips * strip_bytes, target.l2_bytes // 2))
            for strips in {
                pieces(all_strips, fewest_strips * count)
                for count in (
                    *range(1, 2 * threads + 1),
                    4 * threads,
                )
            }:
                vectors = panels * along_lane * tile.columns
                rows = strips * math.prod(inner_strips) * tile.rows
                cycles = strips * panels * tile_cycles + all_terms * (vectors * tile.pack_cycles + is_far * MISS_CYCLES)
                cycles += (passes - 1) * rows * vectors * (3 + TILE_CYCLES / (tile.rows * tile.columns))
                cycles += is_left_far * rows * all_terms * left.source.dtype.itemsize / (2 * MEMORY_BYTES_PER_CYCLE)
                cycles += is_right_far * panels * all_terms * panel_bytes / (2 * MEMORY_BYTES_PER_CYCLE)
                cycles += rows * all_terms * _left_packing_cycles(left, contraction.summed, target)
                # Tasks that divide the output's rows between them fight for the cache lines at the cuts.
                cycles += (panels < all_panels) * rows * MISS_CYCLES
                cycles *= 1.5 if terms * panels * panel_bytes > target.l2_bytes // 2 and all_strips > 1 else 1
                tasks = outer * pieces(all_strips, strips) * pieces(all_panels, panels)
                # Cores differ in speed, so the last task often runs alone for part of its time.
                yield Blocks(cycles * (pieces(tasks, threads) + (threads > 1) / 16), strips, panels, terms)


def _block_terms(tuner: Tuner, summed: Sequence[Axis], terms: int, width: int) -> tuple[list[str], list[str]]:
    """The loops over blocks of about `terms` terms, and the loops within a block."""
    cut = next(place for place in range(len(summed) + 1) if volume(summed[place:]) <= terms)
    outer, inner = ([axis.name for axis in part] for part in (summed[:cut], summed[cut:]))
    if not outer:
        return outer, inner
    axis = summed[cut - 1]
    amount = even_piece(axis.size, max(terms // volume(summed[cut:]), 1))
    if exact := [each for each in range(amount, amount * 2 // 3, -1) if axis.extent % each == 0 and inner]:
        amount = exact[0]  # Padding would keep the packing from treating the terms as one run.
    elif not inner and amount > 4 * width:
        amount = pieces(amount, width) * width  # Whole vectors, for a packing that transposes.
    return outer, tuner.split(axis.name, amount, AxisType.REDUCE) + inner


def _stage(tuner: Tuner, place: str, factor: Factor) -> None:
    count = len(tuner.kernel.stages)
    first = tuner.kernel.stages.index(tuner.kernel.inside(tuner[place])[0])
    tuner.apply(OptOps.STAGE, place, factor.source.storage.name)
    for added in range(len(tuner.kernel.stages) - count):
        tile_copy(tuner, first + added)


def outermost_place(tuner: Tuner, place: str, factor: Factor) -> str:
    """A factor that is the same for every block of a staged row is packed once, outside the loop over the blocks."""
    path = tuner.kernel.inside(tuner[place])[-1].axes
    path = path[: path.index(tuner[place]) + 1]
    while len(path) > 1 and path[-1].type not in GRID and (path[-1].extent == 1 or path[-1].ordered):
        if path[-1].extent != 1 and path[-1].symbol in factor.value.symbols:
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
    blocks = min(_blockings(contraction, tile, threads, tuner.target))
    tuner.pad(column_axis.name, blocks.panels * tile.columns * (tile.width if column_axis is lane else 1))
    tuner.pad(left.own[0].name, blocks.strips * (tile.rows if left.own[0] is tile.row_axis else 1))
    copies = _split_tile(tuner, tile)

    tasks = [axis.name for axis in contraction.batch + right.own if axis is not lane and axis is not column_axis]
    tasks.append(column_axis.name)
    strips = [axis.name for axis in left.own]
    if blocks.strips < tuner[strips[0]].size:
        tasks.append(strips[0])
        strips[:1] = tuner.split(strips[0], blocks.strips, AxisType.LOOP)
    panels = tuner.split(column_axis.name, blocks.panels, AxisType.LOOP) + [lane.name] * (lane is not column_axis)
    passes, terms = _block_terms(tuner, contraction.summed, blocks.terms, tile.width)
    tuner.reorder([*tasks, *passes, *strips, *panels, *terms])
    length = tuner[terms[-1]].extent if terms else 1
    if length % 2 == 0 and tuner.target.has_fma and tile.rows * tile.columns <= 4 * ISSUE_WIDTH < high(length):
        tuner.reorder(tuner.split(terms[-1], 2, AxisType.UNROLL) + copies)
    if threads > 1:
        tuner.share_out(tasks)
    if tile.pack_cycles:
        _stage(tuner, outermost_place(tuner, [*tasks, *passes][-1], right), right)
    if _left_packing_cycles(left, contraction.summed, tuner.target) and volume(map(tuner.__getitem__, panels)) > 1:
        # Neighbouring strips of a strided factor share cache lines, so they are packed together.
        _stage(tuner, [*tasks, *passes, *strips * (not _is_strided(left, contraction.summed, tuner.target))][-1], left)


def _schedule_dot_products(tuner: Tuner, contraction: Contraction, tile: Tile, threads: int) -> None:
    _split_tile(tuner, tile)
    outer, inner = ([axis.name for axis in axes] for axes in (contraction.batch + tile.right.own, tile.left.own))
    tuner.reorder(outer + inner)
    if threads > 1:
        tuner.share_out(outer if volume(map(tuner.__getitem__, outer)) >= 4 * threads else outer + inner)


def best_tiles(contraction: Contraction, target: Target, threads: int = 1) -> list[Tile]:
    """The cheapest tile for each choice of axes and of packing, cheapest first."""
    tiles = (
        tile
        for left, right in (contraction.factors, contraction.factors[::-1])
        for kind in (_outer_product_tiles, _dot_product_tiles)
        for tile in kind(contraction, left, right, target)
    )
    kinds: dict[tuple[object, ...], Tile] = {}
    for tile in sorted(tiles, key=lambda each: each.cycles):
        kinds.setdefault((tile.lane, tile.row_axis, tile.column_axis, bool(tile.pack_cycles)), tile)
    best = list(kinds.values())[:MOST_SCHEDULES]
    # Of tiles that are nearly as good as each other, the best is the one that can be blocked and shared out best.
    close = [
        *itertools.takewhile(
            lambda tile: tile.lane not in contraction.summed and tile.cycles < CLOSE * best[0].cycles, best
        )
    ]
    if len(close) > 1:
        best[: len(close)] = sorted(close, key=lambda tile: min(_blockings(contraction, tile, threads, target)).cycles)
    return best


def schedule_contraction(tuner: Tuner, contraction: Contraction, tile: Tile) -> None:
    target = tuner.target
    traffic = sum(factor.nbytes for factor in contraction.factors) / MEMORY_BYTES_PER_CYCLE
    is_threaded = len(tuner.kernel.stages) == 1 and tile.cycles * volume(contraction.batch) + traffic > THREADED_CYCLES
    threads = target.threads if is_threaded else 1
    schedule = _schedule_dot_products if tile.lane in contraction.summed else _schedule_outer_products
    schedule(tuner, contraction, tile, threads)
