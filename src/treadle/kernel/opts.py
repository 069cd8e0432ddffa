"""Opts. Each checks its conditions and then gives a new kernel, or refuses with the condition that failed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from treadle.ir.index import Index, ceil_divide, flatten, high, substitute, symbols
from treadle.ir.opt import AxisType, Opt, OptOps
from treadle.kernel.expression import Expr, Guards, Load, Rewriter, Space, Storage, Total, load, open_guards, walk
from treadle.kernel.form import COPIES, GRID, SERIAL, THREADS, TILE, Axis, Kernel, Stage, Store, expressions_of
from treadle.kernel.guards import at_corner
from treadle.kernel.lower import lower
from treadle.kernel.nest import written_in
from treadle.kernel.reindex import merged, padded
from treadle.kernel.target import Target
from treadle.support.errors import KernelOptError
from treadle.support.traversal import postorder

_OUTPUT_PIECES = (AxisType.UPCAST, AxisType.VECTOR, AxisType.THREAD, AxisType.LOCAL, AxisType.LOOP)
_REDUCTION_PIECES = (AxisType.UNROLL, AxisType.VECTOR, AxisType.GROUP_REDUCE, AxisType.REDUCE)
PIECES = {
    **dict.fromkeys([AxisType.GLOBAL, AxisType.THREAD, AxisType.LOOP, AxisType.LOCAL], _OUTPUT_PIECES),
    **dict.fromkeys([AxisType.REDUCE, AxisType.GROUP_REDUCE], _REDUCTION_PIECES),
}
"""For each role, the roles that may be split from it."""
LARGEST_PIECE = {AxisType.UPCAST: 16, AxisType.UNROLL: 32, AxisType.VECTOR: 128}
MOST_COPIES = 256
"""Of one stage's body. Far more than any register file holds, and still quick to compile."""
MOST_PRIVATE_BYTES = 16 << 10
_LETTERS = {
    AxisType.THREAD: "t", AxisType.LOOP: "l", AxisType.REDUCE: "l", AxisType.UPCAST: "u", AxisType.UNROLL: "u",
    AxisType.VECTOR: "v", AxisType.LOCAL: "t", AxisType.GROUP_REDUCE: "g",
}  # fmt: skip
_UNREDUCED = {AxisType.UNROLL: AxisType.UPCAST, AxisType.GROUP_REDUCE: AxisType.LOCAL}
"""The role that a piece takes in a stage that only stands inside another's reduction."""


class _Refusal(Exception):
    """Why an opt does not apply. `apply_opt` adds which opt it was."""


def _demand(condition: object, reason: str) -> None:
    if not condition:
        raise _Refusal(reason)


def _find_axis(kernel: Kernel, reference: object) -> Axis:
    for position, axis in enumerate(kernel.axes):
        if (type(reference) is int and reference == position) or (type(reference) is str and reference == axis.name):
            return axis
    known = ", ".join(axis.name for axis in kernel.axes) or "none"
    raise _Refusal(f"{reference!r} is not the name or position of an axis. The axes are: {known}.")


def _split_argument(arg: Any) -> tuple[int, AxisType, bool]:
    kinds = [type(item) for item in arg] if isinstance(arg, tuple) else None
    _demand(
        kinds in ([int, AxisType], [int, AxisType, bool]),
        f"the argument must be (amount, AxisType) or (amount, AxisType, top), got {arg!r}.",
    )
    return arg[0], arg[1], len(arg) == 3 and arg[2]


def _split(kernel: Kernel, axis: Axis, arg: Any, target: Target) -> Kernel:
    amount, role, top = _split_argument(arg)
    _demand(amount == 0 or amount > 1, "the amount must be 0, for the whole axis, or above 1.")
    _demand(not axis.ordered, "each of its iterations depends on the one before.")
    _demand(role in PIECES.get(axis.type, ()), f"a {role.name} piece cannot come from a {axis.type.name} axis.")
    _demand(role not in THREADS or target.has_work_groups, f"{role.name} needs a target with work groups.")
    _demand(role is not AxisType.THREAD or not target.has_work_groups, "a GPU's threads are LOCAL, not THREAD.")
    _demand(amount or role is not axis.type, f"it is a {role.name} axis already.")
    _demand(
        amount == 0 or axis.extent % amount == 0,
        f"{amount} does not divide its extent {axis.extent}. Apply PADTO {axis.name} {amount} first.",
    )
    extent, stages = amount or axis.extent, kernel.inside(axis)
    if role in TILE:
        _demand(isinstance(extent, int), f"a {role.name} piece needs a constant extent, not {extent}.")
        largest = LARGEST_PIECE.get(role, target.block_threads)
        _demand(high(extent) <= largest, f"a {role.name} piece is at most {largest} long.")
    if role is AxisType.GROUP_REDUCE:
        summing = [stage for stage in stages if stage.reduces(axis)]
        around = (each for stage in summing for each in stage.axes if each.type is AxisType.REDUCE)
        is_nested = any(not stage.reduces(each) for each in around for stage in summing)
        _demand(not is_nested, "a grouped reduction cannot stand inside another reduction.")
    if role is AxisType.THREAD:
        _demand(len(stages) == len(kernel.stages), "only a loop around every stage can be shared among threads.")

    names = kernel.fresh_names(f"{axis.name}{_LETTERS[role]}")
    piece = Axis(next(names) if amount else axis.name, extent, role)
    rest = replace(axis, extent=axis.extent // amount) if amount else None

    def divided(stage: Stage, own: Axis) -> Stage:
        order = [own] if rest is None else [own, rest] if top else [rest, own]
        value = flatten([each.index for each in order], [each.extent for each in order])
        _demand(len(order) == 1 or isinstance(order[1].extent, int), "a top piece needs a constant extent below it.")
        return stage.reindexed([axis], order, {axis.symbol: value})

    if role not in TILE:
        return kernel.with_stages(divided(stage, piece) if stage in stages else stage for stage in kernel.stages)
    return _distributed(kernel, axis, piece, divided)


def _distributed(kernel: Kernel, axis: Axis, piece: Axis, divided: Callable[[Stage, Axis], Stage]) -> Kernel:
    """Gives each stage inside `axis` its own `piece`, and each buffer that passes between them room for it."""
    inside = kernel.inside(axis)
    passed = [store.storage for stage in inside for store in stage.stores if store.storage.space is Space.LOCAL]
    shared = {each.storage for stage in kernel.stages if stage not in inside for each in stage.loads}
    widened = {old: old.resized(old.size * piece.size) for old in passed if old not in shared}
    names = (name for name in kernel.fresh_names(piece.name) if name != piece.name)

    def with_own_piece(stage: Stage) -> Stage:
        role = piece.type if stage.reduces(axis) else _UNREDUCED.get(piece.type, piece.type)
        own = replace(piece, name=piece.name if stage is inside[-1] else next(names), type=role)

        def widen(expr: Expr) -> Expr:
            if isinstance(expr, Load) and expr.storage in widened:
                return load(widened[expr.storage], expr.address * own.size + own.index, expr.guards)
            return expr

        stage = divided(stage, own)
        if len(inside) > 1 and all(each in inside for each in kernel.stages if each.support):
            # A mask skips whole pieces only, which keeps it out of the tiles. No stage may read what another skips.
            stage = replace(stage, support=open_guards(at_corner(each, [own], is_best=True) for each in stage.support))
        if not widened:
            return stage
        stage = stage.rewritten(Rewriter(change=widen))
        stores = [
            Store(widened[storage], address * own.size + own.index, value)
            if storage in widened
            else Store(storage, address, value)
            for storage, address, value in stage.stores
        ]
        return replace(stage, stores=tuple(stores))

    return kernel.with_stages(with_own_piece(stage) if stage in inside else stage for stage in kernel.stages)


def _demote(kernel: Kernel, axis: Axis, amount: Any, target: Target) -> Kernel:
    _demand(type(amount) is int and amount > 1, f"the amount must be an integer above 1, got {amount!r}.")
    _demand(axis.type in (*GRID, AxisType.LOOP), f"it is a {axis.type.name} axis, not a loop over outputs.")
    _demand(not axis.ordered, "each of its iterations depends on the one before.")
    _demand(len(kernel.inside(axis)) > 1, "no stage shares it with its reader.")
    _demand(
        axis.extent % amount == 0,
        f"{amount} does not divide its extent {axis.extent}. Apply PADTO {axis.name} {amount} first.",
    )
    rest, shared = (
        replace(axis, extent=axis.extent // amount),
        {each for each in kernel.axes if len(kernel.inside(each)) > 1},
    )

    def divided(stage: Stage, own: Axis) -> Stage:
        """The piece becomes the stage's innermost loop over outputs."""
        stage = stage.reindexed([axis], [rest], {axis.symbol: rest.index * amount + own.index})
        before = [each for each in stage.axes if each in shared or each == rest or each.type is AxisType.LOOP]
        place = stage.axes.index(before[-1]) + 1
        return replace(
            stage, axes=tuple(sorted((*stage.axes[:place], own, *stage.axes[place:]), key=lambda each: each.depth))
        )

    kernel = _distributed(kernel, axis, Axis(next(kernel.fresh_names(f"{axis.name}d")), amount), divided)
    budget = 2 * target.staging_bytes
    _demand(
        kernel.staged_bytes <= budget,
        f"the staged tiles would take {kernel.staged_bytes:,} bytes; the budget is {budget:,}.",
    )
    return kernel


def _swap(kernel: Kernel, axis: Axis, arg: Any, target: Target) -> Kernel:
    other = _find_axis(kernel, arg)
    _demand(other != axis, "an axis cannot be swapped with itself.")
    _demand(axis.depth == other.depth, f"a {axis.type.name} axis cannot change places with a {other.type.name} axis.")
    _demand(kernel.inside(axis) == kernel.inside(other), f"it does not enclose the same stages as {other.name}.")
    exchanged = {axis: other, other: axis}
    return kernel.with_stages(
        replace(stage, axes=tuple(exchanged.get(each, each) for each in stage.axes)) for stage in kernel.stages
    )


def _pad(kernel: Kernel, axis: Axis, multiple: Any, target: Target) -> Kernel:
    _demand(type(multiple) is int and multiple > 1, f"the multiple must be an integer above 1, got {multiple!r}.")
    _demand(axis.type in PIECES, f"a {axis.type.name} axis cannot be padded.")
    _demand(axis.extent % multiple != 0, f"its extent {axis.extent} is a multiple of {multiple} already.")
    _demand(ceil_divide(axis.size, multiple) * multiple < 4 * axis.size, "padding would quadruple the work.")
    return padded(kernel, axis, multiple)


def _enclosing_total(stage: Stage, place: Axis) -> Total | None:
    """The stage's total, if `place` is inside its loops. Only its term is computed there, and the epilogue later."""
    return stage.total if any(map(stage.reduces, stage.axes[: stage.axes.index(place) + 1])) else None


def _staged_values(stage: Stage, place: Axis, operand: Storage, written: Iterable[Storage]) -> list[Expr]:
    """The largest expressions around each load of `operand` that vary along no other axis than it does."""
    total, unsettled = _enclosing_total(stage, place), set(written)
    roots = expressions_of(stage.stores) if total is None else [total.term]
    axes = {axis.symbol for axis in stage.axes}
    is_movable: dict[Expr, bool] = {}
    candidates: dict[Expr, None] = {}
    for expr in walk(roots):
        is_barred = isinstance(expr, Total) or (isinstance(expr, Load) and expr.storage in unsettled)
        is_movable[expr] = not is_barred and all(is_movable[each] for each in expr.operands)
        is_source = isinstance(expr, Load) and expr.storage is operand
        wraps = any(each in candidates and expr.symbols & axes <= each.symbols for each in expr.operands)
        if is_movable[expr] and (is_source or wraps):
            candidates[expr] = None
    outside = [expr for expr in walk(roots) if expr not in candidates]
    reached = {*roots, *(each for expr in outside for each in expr.operands)}
    return [expr for expr in candidates if expr in reached]


def _stage_value(kernel: Kernel, reader: Stage, place: Axis, value: Expr) -> tuple[Stage, Expr]:
    """The stage that fills a buffer with `value` inside `place`, and the load that replaces it in `reader`."""
    depth = reader.axes.index(place) + 1
    used = [axis for axis in reader.axes[depth:] if axis.symbol in value.symbols]
    sizes = [axis.size for axis in used]
    own = [
        Axis(
            next(kernel.fresh_names(f"{axis.name}s")),
            axis.extent,
            AxisType.LOCAL if axis.type in THREADS else axis.type if axis.type is AxisType.VECTOR else AxisType.LOOP,
        )
        for axis in used
    ]
    # Padding only ever adds iterations at the end, so an axis that the value ignores is taken at its start.
    values: dict[Any, Index] = {axis.symbol: 0 for axis in reader.axes[depth:]}
    values |= {old.symbol: new.index for old, new in zip(used, own)}
    # The epilogue runs even where there are no terms.
    after = postorder(expressions_of(reader.stores), lambda expr: () if expr is reader.total else expr.operands)
    term_guards = () if value in after and _enclosing_total(reader, place) is None else reader.term_guards
    guards: Guards = open_guards(substitute(guard, values) for guard in reader.guards + term_guards)
    guards = tuple(guard for guard in guards if symbols(guard) & {*value.symbols, *(axis.symbol for axis in own)})
    count = sum(storage.space is Space.LOCAL for storage in kernel.written)
    buffer = Storage(f"packed{count}", value.dtype, math.prod(sizes), Space.LOCAL)
    store = Store(buffer, flatten([axis.index for axis in own], sizes), Rewriter(values)(value))
    filler = Stage((*reader.axes[:depth], *sorted(own, key=lambda axis: axis.depth)), (store,), guards=guards)
    return filler, load(buffer, flatten([axis.index for axis in used], sizes))


def _stage(kernel: Kernel, axis: Axis, name: Any, target: Target) -> Kernel:
    operand = next((each for each in kernel.operands if type(name) is str and each.name == name), None)
    known = ", ".join(each.name for each in kernel.operands) or "none"
    _demand(operand, f"{name!r} is not an operand. The operands are: {known}.")
    _demand(axis.type not in TILE, f"a {axis.type.name} axis is not a loop that a stage can stand in.")
    threads = [each for each in kernel.axes if each.type in GRID]
    _demand(axis.type in SERIAL or axis == threads[-1], "a stage must stand inside all THREAD and GLOBAL axes.")
    assert operand is not None
    readers = [stage for stage in kernel.inside(axis) if _staged_values(stage, axis, operand, kernel.written)]
    _demand(readers, f"nothing inside it reads {name} in a way that can be staged.")
    reader, before = readers[-1], {each.name for each in kernel.axes}
    replaced = {}
    for value in _staged_values(reader, axis, operand, kernel.written):
        filler, replaced[value] = _stage_value(kernel, reader, axis, value)
        first = kernel.stages.index(kernel.inside(axis)[0])
        kernel = kernel.with_stages([*kernel.stages[:first], filler, *kernel.stages[first:]])
    if (total := _enclosing_total(reader, axis)) is not None:
        replaced = {total: Rewriter(replaced=replaced)(total)}
    staged = reader.rewritten(Rewriter(replaced=replaced))
    kernel = kernel.with_stages(staged if stage is reader else stage for stage in kernel.stages)
    return merged(kernel, {each.name for each in kernel.axes if each.type is AxisType.LOOP} - before)


def _check_limits(kernel: Kernel, target: Target) -> None:
    for stage in kernel.stages:
        lanes = [axis.name for axis in stage.axes if axis.type is AxisType.VECTOR]
        _demand(len(lanes) <= 1, f"a stage has one VECTOR axis at most, and this would give it {' and '.join(lanes)}.")
        copies = math.prod(axis.size for axis in stage.axes if axis.type in COPIES)
        _demand(copies <= MOST_COPIES, f"it would make {copies} copies of the body; the limit is {MOST_COPIES}.")
    nest, memory = lower(kernel), "shared memory" if target.has_work_groups else "scratch"
    private = sum(each.size * each.dtype.itemsize for each in written_in(nest.body) if each.space is Space.PRIVATE)
    for needed, limit, what in (
        (nest.block_size, target.block_threads, "threads in a block"),
        (nest.scratch_bytes, target.scratch_bytes, f"bytes of {memory}"),
        (private, MOST_PRIVATE_BYTES, "bytes for each thread"),
    ):
        _demand(needed <= limit, f"it would need {needed:,} {what}; the limit is {limit:,}.")


_TRANSFORMS: dict[OptOps, Callable[[Kernel, Axis, Any, Target], Kernel]] = {
    OptOps.SPLIT: _split,
    OptOps.SWAP: _swap,
    OptOps.PADTO: _pad,
    OptOps.STAGE: _stage,
    OptOps.DEMOTE: _demote,
}


def apply_opt(kernel: Kernel, opt: Opt, target: Target) -> Kernel:
    try:
        _demand(isinstance(opt.op, OptOps), "its op is not one of OptOps.")
        changed = _TRANSFORMS[opt.op](kernel, _find_axis(kernel, opt.axis), opt.arg, target)
    except _Refusal as reason:
        raise KernelOptError(f"{opt!r} on {kernel.name}: {reason}") from None
    return replace(changed, opts=(*kernel.opts, opt))


def apply_opts(kernel: Kernel, opts: Iterable[Opt], target: Target) -> Kernel:
    """Applies `opts` in order. Limits hold for the whole resulting kernel, so they are checked at the end."""
    for opt in opts:
        kernel = apply_opt(kernel, opt, target)
    try:
        _check_limits(kernel, target)
    except _Refusal as reason:
        raise KernelOptError(f"{kernel.name} with the opts {list(kernel.opts)} does not fit: {reason}") from None
    return kernel
