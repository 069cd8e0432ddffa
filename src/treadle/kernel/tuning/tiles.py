"""The register tiles that a contraction could have, each with its price."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.analysis.contractions import MOST_TERM_COST
from treadle.ir.dtype import dtypes
from treadle.ir.index import stride, symbols
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import Dot, Expr, Load, Space, loads
from treadle.kernel.ir.stages import Axis, Kernel, Stage, likely_volume
from treadle.kernel.ir.terms import crossed_operands, term_instructions, term_operands
from treadle.kernel.lower.accumulators import LONGEST_CHAIN
from treadle.kernel.tuning.costs import (
    ACROSS_LANES,
    LATENCY,
    PORTS,
    PREFETCHED_RUN_BYTES,
    compute_cycles,
    inner_work,
    lane_count,
    likely_stride,
    store_cycles,
    width_for,
)
from treadle.targets.target import Target, architecture

SECOND_CACHE_CYCLES = 0.15
"""What each vector of `right` adds to a step, since its panels stream from the second cache."""
TILE_CYCLES = 25
"""Entering and leaving a tile: its addresses, a mispredicted branch, and draining the last sums."""
JUMP_CYCLES = 0.5
"""What a step loses when `left` has each term in a cache line and a page that the last one did not bring."""
ROW_CYCLES = 2
"""Each row of a tile ends in a cache line that it shares with the next tile."""
SCATTERED_LOADS = 1.4
"""What a load of `left` counts for, if the rows could have been nearer to each other, as pixels are than images."""
MASK_CYCLES = 2
"""Finding the lanes of a vector that are not padding."""
TEMPORARIES = 2
"""Registers for the steps of a term that is more than one multiplication."""
MOST_DECODING_ROWS = 3
"""Beside the sums of more rows, decoding a factor in place runs out of registers."""
PAGE_BYTES = 4096
CACHE_WAYS = 8
"""The ways of the first cache. More rows than this, a multiple of a page apart, keep evicting each other."""
MOST_ROWS, MOST_COLUMNS = 14, 6
"""Of any tile. A more lopsided one would load nearly as often as it multiplies."""
FEWEST_ROWS = 4
"""Of a usual tile."""
PANELS_PER_PACKING = 8
"""About how many tiles of the other factor pass by a packed strip before it is dropped."""


class Multiplicand(NamedTuple):
    value: Expr
    source: Load
    own: list[Axis]
    """The output axes that only this factor varies along."""
    nbytes: int
    is_operand: bool
    """The factor comes from tensors alone."""
    blocks: int
    """How many blocks of a staged row one packing of it serves."""

    @property
    def can_be_packed(self) -> bool:
        """A staged value already lies as its reader wants it, unless that puts words together from its elements."""
        return self.is_operand or (
            self.value.dtype.is_integer and self.source.dtype.itemsize < self.value.dtype.itemsize
        )

    @property
    def is_decoded(self) -> bool:
        """Whether it is floats that are worked out from integer codes and their scales."""
        return self.source.dtype.is_integer and self.value.dtype.is_float and len(loads([self.value])) > 1

    def step_bytes(self, axis: Axis) -> int:
        step = likely_stride(self.source.address, axis)
        return PAGE_BYTES if step is None else abs(step) * self.source.dtype.itemsize

    def has_constant_step(self, axis: Axis) -> bool:
        return stride(self.source.address, axis.symbol) is not None


class Contraction(NamedTuple):
    stage: Stage
    factors: tuple[Multiplicand, Multiplicand]
    batch: list[Axis]
    summed: list[Axis]
    instructions: int
    """For each term. It is 1 in a sum of products."""


class Tile(NamedTuple):
    """`rows` elements of the factor `left` times `columns` of `right`, in each of `width` lanes along `lane`."""

    cycles: float
    left: Multiplicand
    right: Multiplicand
    lane: Axis
    width: int
    row_axis: Axis
    rows: int
    column_axis: Axis
    columns: int
    pack_cycles: float = 0
    """The cycles to pack each vector of `right`; 0 if that is read in place."""

    def counts(self, axes: Sequence[Axis]) -> list[int]:
        """How many tiles there are along each axis."""
        return [pieces(axis.likely, self.length(axis)) for axis in axes]

    def count(self, axes: Sequence[Axis]) -> int:
        return math.prod(self.counts(axes))

    def length(self, axis: Axis) -> int:
        """How many iterations of `axis` one tile covers."""
        lanes = self.width if axis is self.lane else 1
        if axis is self.row_axis:
            return lanes * self.rows
        return lanes * self.columns if axis is self.column_axis else lanes


class _Side(NamedTuple):
    """A tile's rows, or its columns."""

    tiles: float
    """How many tiles lie along all the axes of this side's factor."""
    shares: tuple[tuple[int, float], ...]
    """Each number of copies that a tile has on this side, with its share of the tiles. Those at an edge have fewer."""


def _mean_tiles(axis: Axis, width: int, copies: int = 1) -> float:
    """How many tiles cover `axis`. Along a run-time size the last one is partly padding, by half on average."""
    length = width * copies
    if isinstance(axis.extent, int):
        return pieces(axis.likely, length)
    # Copies in the padding are left out, though fewer are slower; lanes there are masked.
    return axis.likely / length + (0.75 * width / length if width > 1 else 0) + (0.2 if length > width else 0)


def _sides(factor: Multiplicand, copied: Axis, most: int, lane: Axis, width: int) -> dict[int, _Side]:
    """By the number of copies along the axis `copied`, up to `most`."""
    widths = {axis: width if axis is lane else 1 for axis in factor.own}
    size, sides = pieces(copied.likely, widths[copied]), {}
    for copies in range(1, most + 1):
        tiles = math.prod([_mean_tiles(axis, widths[axis], copies if axis is copied else 1) for axis in factor.own])
        if size % copies and isinstance(copied.extent, int):
            last = 1 / pieces(size, copies)
            sides[copies] = _Side(tiles, ((copies, 1 - last), (size % copies, last)))
        else:
            sides[copies] = _Side(tiles, ((copies, 1),))
    return sides


def as_contraction(kernel: Kernel, stage: Stage) -> Contraction | None:
    """The stage as a contraction over the loops that are its own."""
    if stage.reduction is None:
        return None
    axes = kernel.own_axes(stage)
    outputs = [axis for axis in axes if not stage.reduces(axis) and not axis.ordered]
    operands = crossed_operands(stage, [axis.symbol for axis in outputs])
    if operands is None or (instructions := term_instructions(stage)) > MOST_TERM_COST:
        return None
    factors = []
    for value, other in itertools.permutations(operands):
        own = [axis for axis in outputs if axis.symbol in value.symbols - other.symbols]
        if likely_volume(own) == 1 or not (sources := loads([value])):
            return None
        reach = {each: likely_volume(axis for axis in axes if axis.symbol in each.symbols) for each in sources}
        source = max(sources, key=reach.__getitem__)
        count = min(source.storage.size, reach[source])
        is_operand = all(each.storage.space is Space.GLOBAL for each in sources)
        around = (axis for axis in stage.axes if axis.ordered and not axis.carries_sums)
        blocks = likely_volume(axis for axis in around if axis.symbol not in value.symbols)
        factors.append(Multiplicand(value, source, own, count * source.dtype.itemsize, is_operand, blocks))
    batch = [axis for axis in axes if not stage.reduces(axis) and not any(axis in each.own for each in factors)]
    summed = [axis for axis in axes if stage.reduces(axis)]
    return Contraction(stage, (factors[0], factors[1]), batch, summed, instructions)


def _lanes(contraction: Contraction, target: Target) -> int:
    assert contraction.stage.reduction is not None
    return lane_count([contraction.stage.reduction], target)


def separate_steps(contraction: Contraction) -> int:
    """How many instructions a matrix unit takes before the one that adds. Each needs a register."""
    term = contraction.stage.reduction and contraction.stage.reduction.term
    return len(term.unit.template) - 1 if isinstance(term, Dot) else 0


def _spare_registers(contraction: Contraction, target: Target) -> int:
    """Those for a tile's sums and one row of `right`, beside one value of `left` and a product if need be."""
    spare = target.registers - (1 if target.has_fma else 2)
    spare -= separate_steps(contraction)
    if contraction.instructions > 1:
        spare -= TEMPORARIES + len(term_operands(contraction.stage)) - 2
    if architecture(target.triple) == "aarch64":
        spare -= 2  # LLVM loads values of `left` ahead, since a multiplication there cannot read memory.
    return spare


def _shapes(registers: int, most_rows: int, most_columns: int) -> Iterator[tuple[int, int]]:
    """The rows and columns of the tiles that fit in `registers`."""
    for columns in range(1, most_columns + 1):
        for rows in range(1, min(most_rows, (registers - columns) // columns) + 1):
            yield rows, columns


def _step_cycles(
    instructions: int, left: _Side, right: _Side, row_load: float, column_load: float, target: Target
) -> float:
    """One term for a mean tile. It is bound by the multipliers, their latency, the loads, or instruction issue."""
    mean = 0.0
    for rows, row_share in left.shares:
        for columns, column_share in right.shares:
            sums, loading = instructions * rows * columns, rows * row_load + columns * column_load
            issuing = (sums + PORTS * loading + 2) / target.issue_width
            bound = max(sums / target.multipliers, 1.08 * LATENCY, loading, issuing)
            mean += row_share * column_share * (bound + loading / 4 + columns * SECOND_CACHE_CYCLES)
    return mean


def _in_place_penalty(factor: Multiplicand, summed: Sequence[Axis], target: Target) -> float:
    """Rows far apart need many pages, and those a multiple of a page apart also compete for few cache sets."""
    axis = max(summed, key=factor.step_bytes)
    if (
        factor.step_bytes(axis) * axis.likely == likely_volume(summed) * target.vector_bytes
        and factor.value is factor.source
    ):
        return 1  # The factor lies as packing would leave it.
    if not factor.is_operand or factor.step_bytes(axis) * axis.likely <= target.l2_bytes // 8:
        return 1.01
    return 1.5 if factor.step_bytes(axis) % (PAGE_BYTES // 4) == 0 or likely_volume(summed) < 3 * axis.likely else 1.05


def is_strided(left: Multiplicand, summed: Sequence[Axis], target: Target) -> bool:
    """Whether the terms lie each on a page of its own, or in so few cache sets that a block of them does not stay."""

    def misses(axis: Axis) -> bool:
        step = left.step_bytes(axis)
        is_crowded = math.gcd(step, 2 * PAGE_BYTES) * 4 * LONGEST_CHAIN > target.l2_bytes
        if axis is not summed[-1]:  # The terms inside it share lines and pages, so only a sure clash counts.
            is_crowded, step = step % PAGE_BYTES == 0 and left.has_constant_step(axis), min(step, PAGE_BYTES)
        return (is_crowded or step > PAGE_BYTES) and step * axis.likely > 16 * PAGE_BYTES

    return left.is_operand and any(map(misses, summed))


def left_packing_cycles(left: Multiplicand, summed: Sequence[Axis], target: Target) -> float:
    """The cycles to pack each element of the broadcast factor; 0 if that is read in place."""
    if not left.can_be_packed:
        return 0
    if left.value is not left.source:
        # The copy has its lanes along neighbours in memory: the terms, or else the few rows of a tile.
        lanes, width = lane_count([left.value], target), 1
        if left.step_bytes(summed[-1]) == left.source.dtype.itemsize:
            width = width_for(summed[-1], lanes)
        elif any(left.step_bytes(axis) == left.source.dtype.itemsize for axis in left.own):
            width = min(lanes, FEWEST_ROWS)
        return (1 + compute_cycles([left.value], None, 1)) / width
    return 0.5 if is_strided(left, summed, target) else 0


class _OuterProducts:
    """Tiles with lanes along an output axis: elements of `left` are broadcast, and `right` may be packed."""

    def __init__(
        self, contraction: Contraction, left: Multiplicand, right: Multiplicand, lane: Axis, target: Target
    ) -> None:
        self.contraction, self.left, self.right, self.lane, self.target = contraction, left, right, lane, target
        stage, summed = contraction.stage, contraction.summed
        self.width = width = width_for(lane, _lanes(contraction, target))
        self.converting = left_packing_cycles(left, summed, target)
        is_jumping = not self.converting and left.step_bytes(summed[-1]) >= PREFETCHED_RUN_BYTES
        self.jumping = JUMP_CYCLES if is_jumping else 0
        decoded = inner_work(right.value, stage)
        self.reading = compute_cycles([decoded], lane, width)
        if any(lane.symbol in symbols(guard) for guard in right.source.guards):
            self.reading += MASK_CYCLES
        self.packing = (2 + compute_cycles([decoded], lane, width, summed)) / right.blocks
        self.penalty = _in_place_penalty(right, summed, target)
        self.storing = functools.cache(functools.partial(store_cycles, stage, lane, width))
        """Of one vector, by the axes along which the tile could transpose it."""
        self.has_few_rows = likely_volume(left.own) <= MOST_DECODING_ROWS

    def _row_loads(self, row_axis: Axis) -> tuple[float, float]:
        """The cycles to load an element of `left`: with few rows, and with more rows than a cache has ways."""
        left, step = self.left, self.left.step_bytes(row_axis)
        is_scattered = any(left.step_bytes(axis) < step for axis in left.own if axis.likely > LATENCY)
        usual = (SCATTERED_LOADS if is_scattered else 1) / PORTS
        # Rows at a run-time distance each take a register for their address, and there are few of those too.
        is_far = step % PAGE_BYTES == 0 or not left.has_constant_step(row_axis)
        return usual, 2 / PORTS if is_far and not self.converting else usual

    def _most_columns(self, column_axis: Axis) -> int:
        count = pieces(column_axis.likely, self.width) if column_axis is self.lane else column_axis.likely
        return min(count, 2 if self.right.is_decoded and self.has_few_rows else MOST_COLUMNS)

    def _along(self, row_axis: Axis, column_axis: Axis) -> Iterator[Tile]:
        contraction, left, right, target = self.contraction, self.left, self.right, self.target
        lane, width, terms = self.lane, self.width, likely_volume(contraction.summed)
        row_sides = _sides(left, row_axis, min(row_axis.likely, MOST_ROWS), lane, width)
        column_sides = _sides(right, column_axis, self._most_columns(column_axis), lane, width)
        usual_load, crowded_load = self._row_loads(row_axis)
        can_be_packed = right.can_be_packed
        can_stay = not right.is_decoded or self.has_few_rows or not right.is_operand
        for rows, columns in _shapes(_spare_registers(contraction, target), len(row_sides), len(column_sides)):
            sides, shape = (row_sides[rows], column_sides[columns]), (row_axis, rows, column_axis, columns)
            strips, panels = sides[0].tiles, sides[1].tiles
            partners: tuple[Axis, ...] = (row_axis,) if 1 < rows <= width else ()
            if column_axis is not lane and 1 < columns <= width:
                partners += (column_axis,)
            ending = TILE_CYCLES + rows * (columns * self.storing(partners) + ROW_CYCLES)
            ending += terms * (rows * self.converting / min(panels, PANELS_PER_PACKING) + self.jumping)
            row_load = crowded_load if rows > CACHE_WAYS else usual_load
            if can_stay:
                step = _step_cycles(contraction.instructions, *sides, row_load, self.reading, target)
                summing = terms * step * (self.penalty if strips > 2 else 1)
                yield Tile(panels * strips * (summing + ending), left, right, lane, width, *shape)
            if can_be_packed:
                step = _step_cycles(contraction.instructions, *sides, row_load, 1 / PORTS, target)
                cycles = panels * (strips * (terms * step + ending) + terms * columns * self.packing)
                yield Tile(cycles, left, right, lane, width, *shape, self.packing)

    def tiles(self) -> Iterator[Tile]:
        if self.width > 1:
            others = [axis for axis in self.right.own if axis is not self.lane]
            for row_axis, column_axis in itertools.product(self.left.own, [self.lane, *others[-1:]]):
                yield from self._along(row_axis, column_axis)


def _dot_product_tiles(
    contraction: Contraction, left: Multiplicand, right: Multiplicand, target: Target
) -> Iterator[Tile]:
    """Lanes along a summed axis: nothing is packed, but every sum ends with a step across the lanes."""
    lane, row_axis, column_axis = contraction.summed[-1], left.own[-1], right.own[-1]
    width = width_for(lane, _lanes(contraction, target))
    if width == 1 or left.nbytes > right.nbytes:
        return
    row_load, column_load = (compute_cycles([factor.value], lane, width) for factor in (left, right))
    ending = ACROSS_LANES + store_cycles(contraction.stage, None, 1)
    # All of `left` passes by each tile of `right`, and from beyond the first cache it comes at half the rate.
    per_batch = left.nbytes // likely_volume(contraction.batch)
    if per_batch > target.l1_bytes // 2:
        row_load *= 4 if per_batch <= target.l2_bytes // 2 else 10
    # Without an instruction for them, halves take several registers to widen.
    is_decoded = not target.has_f16c and dtypes.float16 in (left.source.dtype, right.source.dtype)
    row_sides = _sides(left, row_axis, min(row_axis.likely, MOST_ROWS), lane, width)
    column_sides = _sides(right, column_axis, 1 if is_decoded else min(column_axis.likely, MOST_COLUMNS), lane, width)
    steps = math.prod(_mean_tiles(axis, width if axis is lane else 1) for axis in contraction.summed)
    for rows, columns in _shapes(_spare_registers(contraction, target), len(row_sides), len(column_sides)):
        sides = row_sides[rows], column_sides[columns]
        summing = steps * _step_cycles(contraction.instructions, *sides, row_load, column_load, target)
        cycles = sides[0].tiles * sides[1].tiles * (summing + TILE_CYCLES + rows * columns * ending)
        yield Tile(cycles, left, right, lane, width, row_axis, rows, column_axis, columns)


def priced_tiles(contraction: Contraction, target: Target) -> Iterator[Tile]:
    for left, right in itertools.permutations(contraction.factors):
        for lane in right.own:
            yield from _OuterProducts(contraction, left, right, lane, target).tiles()
        yield from _dot_product_tiles(contraction, left, right, target)
