"""The opt TC on a CPU: a sum of products of narrow values becomes a shorter sum of products of words.

For a vector unit that is all, and other opts then tile the stage as they would any product. For a tile unit, the opt
also splits off the 16 rows, 16 columns and 16 words that one instruction covers.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import Symbol, ceil_divide, is_affine, stride, symbols
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import (
    Dot,
    Expr,
    Guards,
    Load,
    Reduce,
    Rewriter,
    Space,
    Storage,
    const,
    holds,
    loads,
    open_guards,
    operands_of,
)
from treadle.kernel.ir.reindex import padded
from treadle.kernel.ir.stages import (
    COPIES,
    TILE,
    Axis,
    Kernel,
    Stage,
    at_corner,
    by_depth,
    of_type,
    offset_in,
    volume,
)
from treadle.kernel.ir.words import factors_for, field_of, spelled_out, word_of
from treadle.kernel.lower.guards import masking
from treadle.kernel.opts.padding import ONE_REDUCTION_AXIS, PADDING, may_be_padded
from treadle.kernel.opts.refusal import demand
from treadle.targets.dot_units import TILE_REGISTERS, TILE_SIDE, DotUnit, TileUse

_WIDER = {2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64}


class DotChoice(NamedTuple):
    """A stage's place, the unit's two factors, the summed axis, and for a tile unit the axes of rows and columns."""

    place: int
    factors: tuple[Expr, Expr]
    summed: Axis
    outputs: tuple[Axis, ...] = ()


def _terms_taken(unit: DotUnit) -> int:
    return unit.fields * TILE_SIDE if unit.is_tiled else unit.fields


def _with_masked_terms(stage: Stage) -> Stage:
    """The stage with the support of its terms as guards, since a word may reach past that.

    The support of its outputs stays as it is, since a later opt may widen it for all stages together.
    """
    on_terms = tuple(guard for guard in stage.support if any(each.name in stage.reduced for each in symbols(guard)))
    on_outputs = tuple(guard for guard in stage.support if guard not in on_terms)
    return replace(stage, term_guards=stage.term_guards + on_terms, support=on_outputs)


def dot_choices(kernel: Kernel, place: int, unit: DotUnit, level: int) -> list[DotChoice]:
    """The ways to put a stage on `unit`, those with inner axes first. Refuses if there is none."""
    stage = _with_masked_terms(kernel.stages[place])
    assert stage.reduction is not None
    term = stage.reduction.term
    demand(stage.reduction.combine is Op.ADD and not isinstance(term, Dot), "it is no sum, or is on a unit already.")
    factors = factors_for(unit, term)
    demand(factors, f"{unit} sums products of {unit.left} and {unit.right} in 32 bits, and only where that is exact.")
    assert factors is not None
    demand(level != ONE_REDUCTION_AXIS or len(stage.reduced) == 1, "level 0 takes a single reduction axis.")
    own = [axis for axis in reversed(kernel.own_axes(stage)) if axis.type not in TILE and not axis.ordered]
    outputs = [axis for axis in own if not stage.reduces(axis)]

    def fits(axis: Axis, size: int) -> bool:
        return axis.extent % size == 0 or (level == PADDING and may_be_padded(axis, size))

    def cuts_plainly(axis: Axis) -> bool:
        """A guard that cuts through a word becomes a part of both factors, so it must not vary with an output."""
        cutting = [guard for guard in stage.term_guards if axis.symbol in symbols(guard)]
        is_shared = any(each.symbol in symbols(guard) for guard in cutting for each in outputs)
        return not is_shared and all(is_affine(guard, {axis.symbol}) for guard in cutting)

    summed = [axis for axis in own if stage.reduces(axis) and fits(axis, _terms_taken(unit)) and cuts_plainly(axis)]
    ending = ", nor near." if level == PADDING else "."
    demand(summed, f"no summed axis is a multiple of {_terms_taken(unit)}{ending}")
    if not unit.is_tiled:
        return [DotChoice(place, factors, axis) for axis in summed]
    demand(not any(axis.type in TILE for axis in stage.axes), f"{unit} must come before a stage's lanes and copies.")
    demand({*stage.reduced_axes} <= {*own}, f"{unit} cannot share its sum's loops with another stage.")

    def axes_of_its_own(factor: Expr, other: Expr) -> list[Axis]:
        return [axis for axis in outputs if axis.symbol in factor.symbols - other.symbols and fits(axis, TILE_SIDE)]

    orders = [factors, (factors[1], factors[0])] if unit.left is unit.right else [factors]
    found = []
    for left, right in orders:
        triples = itertools.product(axes_of_its_own(left, right), axes_of_its_own(right, left), summed)
        found += [DotChoice(place, (left, right), terms, (rows, columns)) for rows, columns, terms in triples]
    demand(found, f"each factor needs an axis of its own that is a multiple of {TILE_SIDE}. Level 2 pads.")
    return found


def _wider(source: Load, symbol: Symbol, count: int) -> Storage | None:
    """The buffer with `count` elements as one, if `source` reads such a group whole as `symbol` goes through it."""
    storage, first = source.storage, source.address - symbol.index
    dtype = _WIDER.get(count * storage.dtype.itemsize)
    if dtype is None or storage.space is not Space.GLOBAL or storage.dtype is dtypes.bool or storage.size % count:
        return None
    is_cut = any(symbol in symbols(guard) for guard in source.guards)
    if stride(source.address, symbol) != 1 or first % count != 0 or is_cut:
        return None
    return Storage(storage.name, dtype, storage.size // count, storage.space, pieces(storage.shortfall, count))


def _loaded_as_words(kernel: Kernel, stage: Stage, factors: Sequence[Expr], field: Axis) -> dict[Load, Load]:
    """For each load of a buffer that nothing else reads, the one load that reads all its fields."""
    assert stage.reduction is not None
    rest = stage.rewritten(Rewriter(replaced={stage.reduction: const(0, stage.reduction.dtype)}))
    stages = [rest, *(each for each in kernel.stages if each is not stage)]
    sources = {each: _wider(each, field.symbol, field.size) for each in loads(factors)}
    barred = {each.storage for other in stages for each in other.accesses}
    barred |= {each.storage for each, wide in sources.items() if wide is None}
    return {
        each: Load(wide, (each.address - field.index) // field.size, each.guards)
        for each, wide in sources.items()
        if wide is not None and each.storage not in barred
    }


def _word(factor: Expr, dtype: DType, field: Axis, wide: dict[Load, Load]) -> Expr:
    """The values of `factor` along `field`, as one word. If they lie so in memory, that is one of the `wide` loads."""
    source = factor
    while sources := operands_of(source, Op.CAST):
        source = sources[0]
    if isinstance(source, Load) and source in wide and source.dtype is dtype and factor is source.cast(factor.dtype):
        return wide[source]
    values = []
    for place in range(field.size):
        fields: dict[Expr, Expr] = {narrow: field_of(word, narrow.dtype, place) for narrow, word in wide.items()}
        values.append(Rewriter({field.symbol: place}, replaced=fields)(factor))
    return word_of(values, dtype)


def _zero_outside(factor: Expr, guards: Guards) -> Expr:
    return holds(guards).where(masking(guards)(factor), 0)


def _in_words(kernel: Kernel, unit: DotUnit, choice: DotChoice) -> tuple[Kernel, list[Axis]]:
    """The kernel with the chosen sum over words, and for a tile unit the loop over the words of a tile."""
    stage = _with_masked_terms(kernel.stages[choice.place])
    whole, taken = choice.summed, _terms_taken(unit)
    rest = replace(whole, extent=ceil_divide(whole.extent, taken))
    words = [Axis(next(kernel.fresh_names(f"{whole.name}k")), TILE_SIDE, AxisType.UNROLL)] if unit.is_tiled else []
    field = Axis("field", unit.fields, AxisType.UNROLL)
    if whole.extent % taken != 0:
        stage = stage.guarded(whole.extent - 1 - whole.index, is_on_terms=True)
    # A loop that a constant extent leaves with one iteration is dropped.
    loops = [rest] if rest.extent != 1 or unit.is_tiled or len(stage.reduced) == 1 else []
    position = offset_in([*loops, *words, field])
    stage = stage.reindexed([whole], [*loops, *words, field], {whole.symbol: position})
    assert stage.reduction is not None
    term, taken_axes = stage.reduction.term, [*words, field]
    # A tile unit has no masks. For a vector unit, a guard that falls between two words just ends the loop over them.
    cutting = tuple(guard for guard in stage.term_guards if field.symbol in symbols(guard))
    if not unit.is_tiled:
        cutting = tuple(guard for guard in cutting if field.symbol in symbols(guard // unit.fields))
    moved = Rewriter({whole.symbol: position})
    factors = [_zero_outside(moved(factor), cutting) for factor in choice.factors]
    kernel = kernel.with_stage(choice.place, stage)
    wide = _loaded_as_words(kernel, stage, factors, field)
    left, right = (_word(factor, dtype, field, wide) for factor, dtype in zip(factors, (unit.left, unit.right)))
    total = Reduce(Op.ADD, Dot(unit, (left, right, const(0, unit.sums)))).bitcast(term.dtype)
    finished = replace(
        stage.rewritten(Rewriter(replaced={stage.reduction: total})),
        axes=tuple(axis for axis in stage.axes if axis != field),
        reduced=stage.reduced - {field.name},
        term_guards=open_guards(at_corner(guard, taken_axes, is_best=True) for guard in stage.term_guards),
    )
    twins = {narrow.storage: word.storage for narrow, word in wide.items()}
    kernel = kernel.with_stage(choice.place, finished)
    return replace(kernel, buffers=tuple(twins.get(each, each) for each in kernel.buffers)), words


def _with_tile(kernel: Kernel, unit: DotUnit, choice: DotChoice, words: Axis) -> Kernel:
    """Splits a tile's rows and columns off the chosen axes, and gives them and `words` to the unit."""
    tile = []
    for axis, letter, role in zip(choice.outputs, "mn", (AxisType.UPCAST, AxisType.VECTOR)):
        if axis.extent % TILE_SIDE != 0:
            kernel = padded(kernel, axis, TILE_SIDE)
        whole = next(each for each in kernel.axes if each.name == axis.name)
        rest = replace(whole, extent=whole.extent // TILE_SIDE)
        tile.append(Axis(next(kernel.fresh_names(axis.name + letter)), TILE_SIDE, role))
        kernel = kernel.reindexed([whole], [rest, tile[-1]], {whole.symbol: rest.index * TILE_SIDE + tile[-1].index})
    # In this order, STAGE lays both factors out as a tile register holds them.
    covered, stage = (tile[0], words, tile[1]), kernel.stages[choice.place]
    axes = by_depth([*(axis for axis in stage.axes if axis not in covered), *covered])
    finished = replace(stage, axes=axes, tile_unit=TileUse(unit, *(axis.name for axis in covered)))
    return kernel.with_stage(choice.place, finished)


def on_dot_unit(kernel: Kernel, unit: DotUnit, choice: DotChoice, is_used: bool) -> Kernel:
    """Applies `choice`. Unless the unit `is_used`, the words are multiplied in plain arithmetic."""
    demand(is_used or not unit.is_tiled, f"{unit} has no mode 2.")
    kernel, words = _in_words(kernel, unit, choice)
    if words:
        return _with_tile(kernel, unit, choice, words[0])
    if is_used:
        return kernel
    plain = Rewriter(change=lambda expr: spelled_out(expr) if isinstance(expr, Dot) else expr)
    return kernel.with_stage(choice.place, kernel.stages[choice.place].rewritten(plain))


def is_in_memory(word: Expr, along: Axis, across: Axis) -> bool:
    """Whether a tile of `word` can be loaded as it lies: in rows that run `along` one axis, with no mask."""
    if not isinstance(word, Load) or word.guards or not word.storage.contains(word.address):
        return False
    return stride(word.address, along.symbol) == 1 and stride(word.address, across.symbol) is not None


def check_tiles(stage: Stage) -> None:
    """Refuses a finished stage that its tile unit cannot run."""
    assert stage.tile_unit is not None and stage.reduction is not None
    unit, by_name = stage.tile_unit.unit, {axis.name: axis for axis in stage.axes}
    rows, words, columns = (by_name[name] for name in stage.tile_unit.names)
    left, right, _ = stage.reduction.term.operands
    is_loadable = is_in_memory(left, words, rows) and is_in_memory(right, columns, words)
    demand(is_loadable, f"{unit} loads whole rows of words. STAGE each factor that does not lie so.")
    copies = [axis for axis in of_type(stage.axes, *COPIES) if axis.name not in stage.covered]
    is_cut = any(axis.symbol in symbols(guard) for guard in stage.term_guards for axis in copies)
    demand(not is_cut, f"{unit} cannot leave out the padding of unrolled terms.")
    loaded = sum(volume(axis for axis in copies if axis.symbol in word.symbols) for word in (left, right))
    needed = loaded + volume(of_type(copies, AxisType.UPCAST))
    demand(needed <= TILE_REGISTERS, f"it would need {needed} tile registers; there are {TILE_REGISTERS}.")
