"""Schedules for targets with work groups, by the kind of kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from treadle.ir.index import stride
from treadle.ir.opt import AxisType, OptOps
from treadle.kernel.ir.counts import pieces, power_above
from treadle.kernel.ir.stages import Axis, Kernel, of_type, volume
from treadle.kernel.opts.apply import apply_opts
from treadle.kernel.tuning.block_products import (
    BlockTile,
    can_pipeline,
    is_tiled,
    longest,
    rows_first,
    tile_product,
    unit_for,
)
from treadle.kernel.tuning.chain import row_axis
from treadle.kernel.tuning.threads import BLOCK_THREADS, spread, spread_unrolled
from treadle.kernel.tuning.tiles import Contraction, as_contraction
from treadle.kernel.tuning.tuner import Tuner
from treadle.kernel.tuning.warp_rows import fitting_rows, schedule_warp_rows
from treadle.support.errors import KernelOptError
from treadle.targets.target import WARP, Target

TILES = (BlockTile(128, 128, 256), BlockTile(64, 64, 128), BlockTile(32, 32, 128))
PIPELINED_TILES = (BlockTile(128, 256, 256, 128), *(each._replace(depth_bytes=128) for each in TILES))
"""For matrix units. Copies that take no registers leave room for a wider tile, and for whole cache lines."""
PIPELINE_DEPTH = 3
CHAIN_ROWS = (64, 32, 16)
"""The rows that a block of a chain of products may take, in the order in which they are tried."""
CHAIN_TILE = BlockTile(128, 128, 128)


def _schedule_product(contraction: Contraction, tile: BlockTile, tuner: Tuner) -> None:
    tile_product(tuner, -1, contraction, tile)
    if tile in PIPELINED_TILES:
        loop = tuner[longest(contraction.summed).name]
        if not can_pipeline(tuner, loop):
            raise KernelOptError("the tile's copies cannot be asynchronous.")
        tuner.apply(OptOps.PIPELINE, loop.name, PIPELINE_DEPTH)


def _tiles(kernel: Kernel, contraction: Contraction, target: Target) -> list[BlockTile]:
    """The tiles to try. The largest that gives every processor a block comes first."""
    rows, columns = (longest(factor.own) for factor in rows_first(contraction).factors)
    batch = volume(of_type(kernel.axes, AxisType.GLOBAL)) // (rows.size * columns.size)

    def is_short_of_blocks(tile: BlockTile) -> bool:
        blocks = pieces(rows.size, tile.rows) * pieces(columns.size, tile.columns) * batch
        return blocks < target.threads and tile.rows > TILES[-1].rows

    is_pipelined = target.has_asynchronous_copies and unit_for(contraction, target)
    tiles = sorted([*PIPELINED_TILES, *TILES] if is_pipelined else TILES, key=lambda tile: -tile.rows)
    return sorted(tiles, key=is_short_of_blocks)


def _schedule_chain(axis: Axis, rows: int, tuner: Tuner) -> None:
    tuner.demote(axis.name, rows)
    # Counted from the end, since staging adds stages before the one that reads them.
    for place in range(-len(tuner.kernel.stages), 0):
        contraction = as_contraction(tuner.kernel, tuner.kernel.stages[place])
        if contraction and is_tiled(contraction):
            tile_product(tuner, place, contraction, CHAIN_TILE)
        else:
            spread(tuner, place, CHAIN_TILE.threads)


def _schedule_columns(axis: Axis, tuner: Tuner) -> None:
    """Each thread takes all the stages of one column."""
    tuner.split(axis.name, min(power_above(axis.size), 2 * WARP), AxisType.LOCAL)


def _schedule_stages(tuner: Tuner) -> None:
    """If a row that passes between stages is unrolled, then it can stay in the threads' registers."""
    share_out = spread_unrolled if len(tuner.kernel.stages) > 1 else spread
    for place in range(len(tuner.kernel.stages)):
        share_out(tuner, place, min(BLOCK_THREADS, tuner.target.block_threads))


def _heuristics(kernel: Kernel, target: Target) -> Iterator[Callable[[Tuner], None]]:
    grid = of_type(kernel.axes, AxisType.GLOBAL)
    if axis := row_axis(kernel):
        yield from (functools.partial(schedule_warp_rows, axis, rows) for rows in fitting_rows(kernel, axis, target))
        yield from (functools.partial(_schedule_chain, axis, rows) for rows in CHAIN_ROWS if rows < 2 * axis.size)
    elif len(kernel.stages) > 1:
        if grid and grid[-1].size >= WARP and stride(kernel.stages[-1].stores[0].address, grid[-1].symbol) == 1:
            yield functools.partial(_schedule_columns, grid[-1])
    elif (contraction := as_contraction(kernel, kernel.stages[0])) and is_tiled(contraction):
        for tile in _tiles(kernel, contraction, target):
            yield functools.partial(_schedule_product, contraction, tile)
    yield _schedule_stages


def block_schedules(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    """The schedules that fit the target's limits, the likeliest to be fast first. One thread to a block always fits."""
    for heuristic in _heuristics(kernel, target):
        tuner = Tuner(kernel, target)
        try:
            heuristic(tuner)
            yield apply_opts(tuner.kernel, (), target)
        except KernelOptError:
            continue
    yield kernel
