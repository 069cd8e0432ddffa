"""Putting sums of narrow products on a CPU's matrix units."""

from __future__ import annotations

from contextlib import suppress

from treadle.ir.index import likely, stride
from treadle.ir.opt import AxisType, OptOps
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import Space, loads
from treadle.kernel.ir.stages import Axis, Kernel, Stage, likely_volume
from treadle.kernel.ir.words import factors_for
from treadle.kernel.opts.apply import apply_opts
from treadle.kernel.opts.dot_products import DotChoice, dot_choices, is_in_memory
from treadle.kernel.opts.refusal import Refusal
from treadle.kernel.tuning.contraction import outermost_place
from treadle.kernel.tuning.costs import THREADED_CYCLES, even_piece, useful_threads
from treadle.kernel.tuning.general import tile_copy
from treadle.kernel.tuning.tiles import as_contraction
from treadle.kernel.tuning.tuner import Tuner
from treadle.support.errors import KernelOptError
from treadle.targets.dot_units import TILE_SIDE, WORD_BYTES, DotUnit

FEWEST_TERMS = 8
"""A shorter sum gains less than making its words costs."""
FEWEST_ROWS = 8
"""With fewer rows, or columns, more than half of every tile would be padding."""
FEWEST_TILE_PRODUCTS = 1 << 16
TILE_CYCLES = 16
"""From one instruction of a tile unit to the next."""
LONGEST_PASS = 1024
"""In words. A strip of two tiles' rows then takes 128 KiB, and the sums are seldom stored half done."""


def _choices(kernel: Kernel, place: int, unit: DotUnit) -> list[DotChoice]:
    with suppress(Refusal):
        return dot_choices(kernel, place, unit, level=2)
    return []


def _apply(tuner: Tuner, unit: DotUnit, choices: list[DotChoice], best: DotChoice) -> None:
    reduction = sum(bool(stage.reduction) for stage in tuner.kernel.stages[: best.place])
    tuner.apply(OptOps.TC, choices.index(best), (tuner.target.dot_units.index(unit), 2, 1, reduction))


def _filling(axis: Axis, size: int) -> float:
    """The share of `axis` that is not padding, in pieces of `size`."""
    return axis.likely / (pieces(axis.likely, size) * size)


def _adjacent_factors(choice: DotChoice) -> int:
    """How many of the factors hold neighbouring terms side by side, so that a word is one load."""
    return sum(any(stride(each.address, choice.summed.symbol) == 1 for each in loads([f])) for f in choice.factors)


def use_vector_unit(tuner: Tuner, place: int) -> None:
    """The stage is then scheduled as any other, with words for its terms. `place` counts from the end."""
    kernel, stage = tuner.kernel, tuner.kernel.stages[place]
    if stage.reduction is None or likely_volume(stage.reduced_axes) < FEWEST_TERMS:
        return
    units = [unit for unit in tuner.target.dot_units if not unit.is_tiled and factors_for(unit, stage.reduction.term)]
    # Floats that are not reused come from memory no faster than plain code multiplies them.
    if units and stage.reduction.dtype.is_float and not as_contraction(kernel, stage):
        return
    for unit in units:
        if choices := _choices(kernel, len(kernel.stages) + place, unit):
            best = max(choices, key=lambda each: (_filling(each.summed, unit.fields), _adjacent_factors(each)))
            return _apply(tuner, unit, choices, best)


def _worth(choice: DotChoice, unit: DotUnit, stage: Stage) -> float:
    rows, columns = choice.outputs
    if min(rows.likely, columns.likely) < FEWEST_ROWS:
        return 0
    filling = (
        _filling(choice.summed, unit.fields * TILE_SIDE) * _filling(rows, TILE_SIDE) * _filling(columns, TILE_SIDE)
    )
    # Lanes that lie apart in the result are stored one by one.
    return filling if stride(stage.stores[0].address, columns.symbol) == 1 else 0.6 * filling


def _pack_unless_in_memory(tuner: Tuner, place: int, factor: int, loop: str, is_reused: bool) -> None:
    """A factor that is reused is packed anyway if its tiles' rows lie apart, as those crowd few cache sets."""
    stage = tuner.kernel.stages[place]
    assert stage.reduction is not None and stage.tile_unit is not None
    word = stage.reduction.term.operands[factor]
    across, along = (tuner[name] for name in stage.tile_unit.names[factor : factor + 2])
    source = max(loads([word]), key=lambda each: len(each.symbols))
    if is_in_memory(word, along, across) and (not is_reused or stride(source.address, across.symbol) == TILE_SIDE):
        return
    if source.storage.space is Space.GLOBAL:
        loop = outermost_place(tuner, loop, word)
    for filler in tuner.stage(loop, source.storage):
        tile_copy(tuner, filler)


def _schedule_tiles(tuner: Tuner, place: int, choice: DotChoice) -> None:
    """Two by two tiles of sums fill the registers. A block of the right factor stays in the second cache, and strips
    of the left one pass by it. `place` counts from the end."""
    stage, target = tuner.kernel.stages[place], tuner.target
    rows, columns, words = (axis.name for axis in (*choice.outputs, choice.summed))
    own = [axis for axis in tuner.kernel.own_axes(stage) if axis.type in (AxisType.LOOP, AxisType.REDUCE)]
    cycles = TILE_CYCLES * likely_volume(own)
    threads = useful_threads(cycles, target) if len(tuner.kernel.stages) == 1 and cycles > THREADED_CYCLES else 1
    for name in (rows, columns):
        if tuner[name].likely > 1:
            tuner.split(name, 2, AxisType.UPCAST)

    left, right = choice.factors
    others = [axis for axis in own if not stage.reduces(axis) and axis.name not in (rows, columns)]
    strips = [axis.name for axis in others if axis.symbol in left.symbols - right.symbols and not axis.ordered]
    batch = [axis.name for axis in others if axis.name not in strips]
    terms, passes = [axis.name for axis in own if stage.reduces(axis)], []
    length = TILE_SIDE * likely_volume(map(tuner.__getitem__, terms))
    if length > LONGEST_PASS and (most := LONGEST_PASS * tuner[words].likely // length) > 1:
        inner = tuner.split(words, even_piece(tuner[words].likely, most), AxisType.REDUCE)
        terms, passes, length = [*(name for name in terms if name != words), *inner], [words], LONGEST_PASS
    room = max(target.staging_bytes // 2 // (2 * TILE_SIDE * length * WORD_BYTES), 1)
    wanted = pieces(threads, likely_volume(map(tuner.__getitem__, batch)))
    count = likely(tuner[columns].extent)
    blocks = pieces(pieces(count, room), wanted) * wanted
    panels = tuner.split(columns, pieces(count, blocks), AxisType.LOOP)
    tasks, strips = [*batch, columns], [rows, *strips]
    if (groups := pieces(wanted, tuner[columns].likely)) > 1:
        tasks.append(rows)
        strips[:1] = tuner.split(rows, pieces(tuner[rows].likely, groups), AxisType.LOOP)
    tuner.reorder([*tasks, *passes, *strips, *panels, *terms])
    if threads > 1:
        tuner.share_out([name for name in tasks if not tuner[name].ordered])
    _pack_unless_in_memory(tuner, place, 1, [*tasks, *passes][-1], is_reused=tuner[rows].likely > 2)
    _pack_unless_in_memory(tuner, place, 0, [*tasks, *passes, *strips][-1], is_reused=False)


def use_tile_unit(tuner: Tuner, place: int) -> bool:
    """Schedules the stage at `place`, which counts from the end, on a tile unit; or says that none suits it."""
    kernel = tuner.kernel
    stage = kernel.stages[place]
    if stage.reduction is None or likely_volume(stage.axes) < FEWEST_TILE_PRODUCTS:
        return False
    units = (unit for unit in tuner.target.dot_units if unit.is_tiled)
    choices = {unit: _choices(kernel, len(kernel.stages) + place, unit) for unit in units}
    worths = {(unit, choice): _worth(choice, unit, stage) for unit, own in choices.items() for choice in own}
    if not any(worths.values()):
        return False
    unit, best = max(worths, key=worths.__getitem__)
    try:
        _apply(tuner, unit, choices[unit], best)
        _schedule_tiles(tuner, place, best)
        apply_opts(tuner.kernel, (), tuner.target)
    except KernelOptError:  # A factor may be one that cannot be staged.
        tuner.kernel = kernel
    return tuner.kernel is not kernel
