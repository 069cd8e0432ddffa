"""The opt STAGE: an operand is computed into a buffer that is indexed by the loops inside a chosen place."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from treadle.ir.dtype import DType
from treadle.ir.index import Index, stride, substitute, symbols
from treadle.ir.opt import AxisType
from treadle.ir.shape import flatten
from treadle.kernel.ir.expression import (
    Expr,
    Guards,
    Load,
    Reduce,
    Rewriter,
    Space,
    Storage,
    load,
    loads,
    open_guards,
    walk,
)
from treadle.kernel.ir.reindex import merged
from treadle.kernel.ir.stages import GRID, SERIAL, THREADS, TILE, Axis, Kernel, Stage, Store, by_depth, expressions_of
from treadle.kernel.ir.words import narrowed
from treadle.kernel.opts.refusal import demand
from treadle.support.traversal import postorder
from treadle.targets.banks import CHUNK_BYTES, Swizzle
from treadle.targets.target import Target


def _enclosing_reduction(stage: Stage, place: Axis) -> Reduce | None:
    """The stage's reduction, if `place` is inside its loops. Then only its term is computed there, not the epilogue."""
    return stage.reduction if any(map(stage.reduces, stage.axes[: stage.axes.index(place) + 1])) else None


def _staged_values(stage: Stage, place: Axis, operand: Storage, unsettled: Collection[Storage]) -> list[Expr]:
    """The largest expressions around each load of `operand` that vary along no other inner output axis than it does.

    They read no `unsettled` buffer, whose elements may still change after the place where they would be staged.
    """
    reduction = _enclosing_reduction(stage, place)
    roots = expressions_of(stage.stores) if reduction is None else [reduction.term]
    axes = {axis.symbol for axis in stage.axes[stage.axes.index(place) + 1 :] if not stage.reduces(axis)}
    is_movable: dict[Expr, bool] = {}
    candidates: dict[Expr, None] = {}
    for expr in walk(roots):
        is_barred = isinstance(expr, Reduce) or (isinstance(expr, Load) and expr.storage in unsettled)
        is_movable[expr] = not is_barred and all(is_movable[each] for each in expr.operands)
        is_source = isinstance(expr, Load) and expr.storage is operand
        wraps = any(each in candidates and expr.symbols & axes <= each.symbols for each in expr.operands)
        if is_movable[expr] and (is_source or wraps):
            candidates[expr] = None
    outside = [expr for expr in walk(roots) if expr not in candidates]
    reached = {*roots, *(each for expr in outside for each in expr.operands)}
    return [expr for expr in candidates if expr in reached]


def _filling_role(axis: Axis) -> AxisType:
    if axis.type in THREADS:
        return AxisType.LOCAL
    return AxisType.VECTOR if axis.type is AxisType.VECTOR else AxisType.LOOP


def _layout(used: list[Axis], value: Expr, target: Target) -> list[Axis]:
    """The buffer's axes, outermost first. They are the loops in their order, so that the reader walks straight through.

    But a CPU reads the rows of a tile an element at a time, from wherever they lie. So if such a factor is staged to be
    converted, and the terms of each row are neighbours, they stay so. That spares the copy a transposition.
    """
    terms = [axis for axis in used if axis.type in (AxisType.REDUCE, AxisType.UNROLL)]
    if target.has_work_groups or not terms or any(axis.type is AxisType.VECTOR for axis in used):
        return used
    if isinstance(value, Load) or not any(stride(each.address, terms[-1].symbol) == 1 for each in loads([value])):
        return used
    return [axis for axis in used if axis not in terms] + terms


def _rows_in_banks(length: int, dtype: DType, target: Target) -> tuple[int, Swizzle | None]:
    """The length and layout of rows in shared memory, so that the rows of a column lie in different banks.

    A swizzle costs some instructions for each row that a loop steps to. Matrix units step by eight rows, which is free.
    """
    if dtype.itemsize <= 2 and target.multiplies(dtype) and (swizzle := Swizzle.for_rows(length, dtype)):
        return length, swizzle
    if length * dtype.itemsize % (2 * CHUNK_BYTES) == 0:
        return length + CHUNK_BYTES // dtype.itemsize, None
    return length, None


def _staged_buffer(name: str, dtype: DType, size: int, swizzle: Swizzle | None) -> Storage:
    """Storages are interned by their arguments as given, so one without a swizzle is made as any other is."""
    return Storage(name, dtype, size, Space.LOCAL, 0, swizzle) if swizzle else Storage(name, dtype, size, Space.LOCAL)


def _filling_guards(reader: Stage, place: Axis, value: Expr, values: Mapping[Any, Index], own: list[Axis]) -> Guards:
    """The reader's guards that bear on `value`. `values` gives its counters in terms of the filler's `own` axes."""
    epilogue = postorder(expressions_of(reader.stores), lambda expr: () if expr is reader.reduction else expr.operands)
    guards = reader.guards
    # The epilogue runs even where there are no terms.
    if value not in epilogue or _enclosing_reduction(reader, place) is not None:
        guards += reader.term_guards
    relevant = {*value.symbols, *(axis.symbol for axis in own)}
    moved = open_guards(substitute(guard, values) for guard in guards)
    return tuple(guard for guard in moved if symbols(guard) & relevant)


def _stage_value(kernel: Kernel, reader: Stage, place: Axis, value: Expr, target: Target) -> tuple[Stage, Expr]:
    """The stage that fills a buffer with `value` inside `place`, and the load that replaces it in `reader`."""
    depth = reader.axes.index(place) + 1
    outer, inner = reader.axes[:depth], reader.axes[depth:]
    used = [axis for axis in inner if axis.symbol in value.symbols]
    if not reader.tile_unit:
        used = _layout(used, value, target)
    sizes, wanted, swizzle = [axis.size for axis in used], value.dtype, None
    if target.has_work_groups:
        value = narrowed(value)
        if len(sizes) > 1:
            sizes[-1], swizzle = _rows_in_banks(sizes[-1], value.dtype, target)
    count = sum(storage.space is Space.LOCAL for storage in kernel.written)
    buffer = _staged_buffer(f"packed{count}", value.dtype, math.prod(sizes), swizzle)
    own = [Axis(next(kernel.fresh_names(f"{axis.name}s")), axis.extent, _filling_role(axis)) for axis in used]
    # Padding only ever adds iterations at the end, so an axis that the value ignores is taken at its start.
    values: dict[Any, Index] = {axis.symbol: 0 for axis in inner}
    values |= {old.symbol: new.index for old, new in zip(used, own)}
    store = Store(buffer, flatten([axis.index for axis in own], sizes), Rewriter(values)(value))
    filler = Stage((*outer, *by_depth(own)), (store,), guards=_filling_guards(reader, place, value, values, own))
    if target.has_work_groups:
        counters = {axis.symbol for axis in inner}
        support = tuple(guard for guard in reader.support if counters.isdisjoint(symbols(guard)))
        filler = replace(filler, support=support)
    return filler, load(buffer, flatten([axis.index for axis in used], sizes)).cast(wanted)


def _first_inside(kernel: Kernel, axis: Axis) -> int:
    return kernel.stages.index(kernel.inside(axis)[0])


def _unsettled(kernel: Kernel, axis: Axis, target: Target) -> set[Storage]:
    """The written buffers that cannot be staged inside `axis`.

    That is all of them, except that a CPU can stage what an earlier stage has finished again, in another layout.
    """
    later = {store.storage for stage in kernel.stages[_first_inside(kernel, axis) :] for store in stage.stores}
    return later | {each for each in kernel.written if each.space is not Space.LOCAL or target.has_work_groups}


def stage_operand(kernel: Kernel, axis: Axis, name: Any, target: Target) -> Kernel:
    unsettled = _unsettled(kernel, axis, target)
    operands = [each for each in (*kernel.buffers, *kernel.written) if each not in unsettled]
    operand = next((each for each in operands if type(name) is str and each.name == name), None)
    known = ", ".join(each.name for each in operands) or "none"
    demand(operand, f"{name!r} is not an operand. The operands are: {known}.")
    demand(axis.type not in TILE, f"a {axis.type.name} axis is not a loop that a stage can stand in.")
    threads = [each for each in kernel.axes if each.type in GRID]
    demand(axis.type in SERIAL or axis == threads[-1], "a stage must stand inside all THREAD and GLOBAL axes.")
    assert operand is not None
    if operand.space is Space.GLOBAL:
        unsettled = set(kernel.written)
    readers = [stage for stage in kernel.inside(axis) if _staged_values(stage, axis, operand, unsettled)]
    demand(readers, f"nothing inside it reads {name} in a way that can be staged.")
    reader, before = readers[-1], {each.name for each in kernel.axes}
    replaced = {}
    for value in _staged_values(reader, axis, operand, unsettled):
        filler, replaced[value] = _stage_value(kernel, reader, axis, value, target)
        first = _first_inside(kernel, axis)
        kernel = kernel.with_stages([*kernel.stages[:first], filler, *kernel.stages[first:]])
    if (reduction := _enclosing_reduction(reader, axis)) is not None:
        replaced = {reduction: Rewriter(replaced=replaced)(reduction)}
    staged = reader.rewritten(Rewriter(replaced=replaced))
    kernel = kernel.with_stages(staged if stage is reader else stage for stage in kernel.stages)
    return merged(kernel, {each.name for each in kernel.axes if each.type is AxisType.LOOP} - before)
