"""Opts. Each checks its conditions and then gives a new kernel, or refuses with the condition that failed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from treadle.ir.index import Index, high, symbols
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType, Opt, OptOps
from treadle.ir.shape import flatten
from treadle.kernel.ir.expression import Expr, Load, Reduce, Rewriter, Space, load, open_guards
from treadle.kernel.ir.nest import written_in
from treadle.kernel.ir.reindex import padded
from treadle.kernel.ir.stages import (
    COPIES,
    GRID,
    SERIAL,
    THREADS,
    TILE,
    Axis,
    Kernel,
    Stage,
    Store,
    at_corner,
    by_depth,
    of_type,
    volume,
)
from treadle.kernel.lower.lowering import lower
from treadle.kernel.lower.pipelining import loop_of_copy
from treadle.kernel.opts.dot_products import check_tiles
from treadle.kernel.opts.padding import may_be_padded
from treadle.kernel.opts.refusal import Refusal, demand
from treadle.kernel.opts.staging import stage_operand
from treadle.kernel.opts.tensor_cores import use_matrix_unit
from treadle.support.errors import KernelOptError
from treadle.targets.target import Target

_OUTPUT_PIECES = (AxisType.UPCAST, AxisType.VECTOR, AxisType.THREAD, AxisType.LOCAL, AxisType.LOOP)
_REDUCTION_PIECES = (AxisType.UNROLL, AxisType.VECTOR, AxisType.GROUP_REDUCE, AxisType.REDUCE)
PIECES = {
    **dict.fromkeys([AxisType.GLOBAL, AxisType.THREAD, AxisType.LOOP, AxisType.LOCAL], _OUTPUT_PIECES),
    **dict.fromkeys([AxisType.REDUCE, AxisType.GROUP_REDUCE], _REDUCTION_PIECES),
}
"""For each role, the roles that may be split from it."""
LARGEST_PIECE = {AxisType.UPCAST: 16, AxisType.UNROLL: 32, AxisType.VECTOR: 128}
MOST_COPIES = 256
"""Copies of one stage's body. Far more than any register file holds, and still quick to compile."""
MOST_PRIVATE_BYTES = 16 << 10
"""For one thread's own arrays, which spill to slow memory once they outgrow its registers."""
DEEPEST_PIPELINE = 8
_LETTERS = {
    AxisType.THREAD: "t", AxisType.LOOP: "l", AxisType.REDUCE: "l", AxisType.UPCAST: "u", AxisType.UNROLL: "u",
    AxisType.VECTOR: "v", AxisType.LOCAL: "t", AxisType.GROUP_REDUCE: "g",
}  # fmt: skip
"""A piece is named after its axis, with the letter of its role."""
_UNREDUCED = {AxisType.UNROLL: AxisType.UPCAST, AxisType.GROUP_REDUCE: AxisType.LOCAL}
"""The role that a piece takes in a stage that only stands inside another's reduction."""


def _find_axis(kernel: Kernel, reference: object) -> Axis:
    for position, axis in enumerate(kernel.axes):
        if (type(reference) is int and reference == position) or (type(reference) is str and reference == axis.name):
            return axis
    known = ", ".join(axis.name for axis in kernel.axes) or "none"
    raise Refusal(f"{reference!r} is not the name or position of an axis. The axes are: {known}.")


def _split_argument(arg: Any) -> tuple[int, AxisType, bool]:
    kinds = [type(item) for item in arg] if isinstance(arg, tuple) else None
    demand(
        kinds in ([int, AxisType], [int, AxisType, bool]),
        f"the argument must be (amount, AxisType) or (amount, AxisType, top), got {arg!r}.",
    )
    amount, role, *top = arg
    return amount, role, any(top)


def _rest(axis: Axis, amount: int) -> Axis:
    """What is left of `axis` once a piece of `amount` is taken from it."""
    remedy = f"Apply PADTO {axis.name} {amount} first."
    demand(axis.extent % amount == 0, f"{amount} does not divide its extent {axis.extent}. {remedy}")
    return replace(axis, extent=axis.extent // amount)


def _check_role(kernel: Kernel, axis: Axis, role: AxisType, top: bool, target: Target) -> None:
    """Refuses unless `axis` can give a piece of this role."""
    if axis.ordered:
        # Register copies are made one after another, so they keep the order of a stage that has nothing else in it.
        is_plain = len(kernel.stages) == 1 and kernel.stages[0].reduction is None
        is_kept = role is AxisType.UPCAST and not top and is_plain
        demand(is_kept, "each of its iterations depends on the one before.")
    if role in COPIES and (copies := of_type(kernel.axes, *COPIES)):
        demand(not any(each.ordered for each in (axis, *copies)), "ordered copies cannot stand beside other copies.")
    demand(role in PIECES.get(axis.type, ()), f"a {role.name} piece cannot come from a {axis.type.name} axis.")
    demand(role not in THREADS or target.has_work_groups, f"{role.name} needs a target with work groups.")
    demand(role is not AxisType.THREAD or not target.has_work_groups, "a GPU's threads are LOCAL, not THREAD.")


def _check_piece(kernel: Kernel, axis: Axis, role: AxisType, extent: Index, target: Target) -> None:
    """Refuses unless a piece of `extent` can take this role where `axis` stands."""
    stages = kernel.inside(axis)
    if role in TILE:
        demand(isinstance(extent, int), f"a {role.name} piece needs a constant extent, not {extent}.")
        largest = LARGEST_PIECE.get(role, target.block_threads)
        demand(high(extent) <= largest, f"a {role.name} piece is at most {largest} long.")
    if role is AxisType.GROUP_REDUCE:
        summing = [stage for stage in stages if stage.reduces(axis)]
        around = (each for stage in summing for each in stage.axes if each.type is AxisType.REDUCE)
        is_nested = any(not stage.reduces(each) for each in around for stage in summing)
        demand(not is_nested, "a grouped reduction cannot stand inside another reduction.")
    if role is AxisType.THREAD:
        demand(len(stages) == len(kernel.stages), "only a loop around every stage can be shared among threads.")


def _split(kernel: Kernel, axis: Axis, arg: Any, target: Target) -> Kernel:
    amount, role, top = _split_argument(arg)
    demand(amount == 0 or amount > 1, "the amount must be 0, for the whole axis, or above 1.")
    _check_role(kernel, axis, role, top, target)
    demand(amount or role is not axis.type, f"it is a {role.name} axis already.")
    rest = _rest(axis, amount) if amount else None
    extent = amount or axis.extent
    _check_piece(kernel, axis, role, extent, target)
    names = kernel.fresh_names(f"{axis.name}{_LETTERS[role]}")
    piece = Axis(next(names) if amount else axis.name, extent, role, axis.ordered)

    def divided(stage: Stage, own: Axis) -> Stage:
        if rest is None:
            return stage.reindexed([axis], [own], {axis.symbol: own.index})
        order = [own, rest] if top else [rest, own]
        value = flatten([each.index for each in order], [each.extent for each in order])
        demand(isinstance(order[1].extent, int), "a top piece needs a constant extent below it.")
        return stage.reindexed([axis], order, {axis.symbol: value})

    if role not in TILE:
        return kernel.with_stages(divided(stage, piece) if axis in stage.axes else stage for stage in kernel.stages)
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

        def widen_store(store: Store) -> Store:
            if store.storage in widened:
                return Store(widened[store.storage], store.address * own.size + own.index, store.value)
            return store

        stage = divided(stage, own)
        if len(inside) > 1 and all(each in inside for each in kernel.stages if each.support):
            # A mask skips whole pieces only, which keeps it out of the tiles. No stage may read what another skips.
            stage = replace(stage, support=open_guards(at_corner(each, [own], is_best=True) for each in stage.support))
        if not widened:
            return stage
        stage = stage.rewritten(Rewriter(change=widen))
        return replace(stage, stores=tuple(map(widen_store, stage.stores)))

    return kernel.with_stages(with_own_piece(stage) if stage in inside else stage for stage in kernel.stages)


def _summed_over(stage: Stage, piece: Axis) -> Stage:
    """A stage that adds a term to a tensor at each point of `piece`, as one that adds their sum once."""
    (store,) = stage.stores
    demand(stage.reduction is None, "a stage inside it adds up a tile's rows already.")
    demand(not of_type(stage.axes, *TILE), "a stage that adds to a tensor is tiled already. Apply DEMOTE first.")
    old, term = store.value.operands
    return replace(
        stage,
        axes=(*stage.axes, replace(piece, type=AxisType.REDUCE)),
        stores=(store._replace(value=old + Reduce(Op.ADD, term)),),
        reduced=frozenset([piece.name]),
        guards=tuple(guard for guard in stage.guards if piece.symbol not in symbols(guard)),
        term_guards=tuple(guard for guard in stage.guards if piece.symbol in symbols(guard)),
    )


def _demote(kernel: Kernel, axis: Axis, amount: Any, target: Target) -> Kernel:
    """Moves a piece of a shared loop into each stage, so that the stages work on that many rows at a time."""
    demand(type(amount) is int and amount > 1, f"the amount must be an integer above 1, got {amount!r}.")
    demand(axis.type in (*GRID, AxisType.LOOP), f"it is a {axis.type.name} axis, not a loop over outputs.")
    demand(axis.carries_sums or not axis.ordered, "each of its iterations depends on the one before.")
    demand(kernel.is_shared(axis), "no stage shares it with its reader.")
    rest, shared = _rest(axis, amount), set(filter(kernel.is_shared, kernel.axes))

    def divided(stage: Stage, own: Axis) -> Stage:
        """The piece becomes the stage's innermost loop over outputs."""
        stage = stage.reindexed([axis], [rest], {axis.symbol: rest.index * amount + own.index})
        if axis.carries_sums and stage.stores[0].added:
            return _summed_over(stage, own)
        before = [each for each in stage.axes if each in shared or each == rest or each.type is AxisType.LOOP]
        place = stage.axes.index(before[-1]) + 1
        return replace(stage, axes=by_depth([*stage.axes[:place], own, *stage.axes[place:]]))

    kernel = _distributed(kernel, axis, Axis(next(kernel.fresh_names(f"{axis.name}d")), amount), divided)
    if not target.has_work_groups:  # On a GPU, later opts may leave the tiles in registers.
        needed, budget = kernel.staged_bytes, 2 * target.staging_bytes
        demand(needed <= budget, f"the staged tiles would take {needed:,} bytes; the budget is {budget:,}.")
    return kernel


def _swap(kernel: Kernel, axis: Axis, arg: Any, target: Target) -> Kernel:
    other = _find_axis(kernel, arg)
    demand(other != axis, "an axis cannot be swapped with itself.")
    demand(axis.depth == other.depth, f"a {axis.type.name} axis cannot change places with a {other.type.name} axis.")
    demand(kernel.inside(axis) == kernel.inside(other), f"it does not enclose the same stages as {other.name}.")
    demand(axis.type is not AxisType.WARP, "the order of WARP axes is the hardware's.")
    exchanged = {axis: other, other: axis}
    return kernel.with_stages(
        replace(stage, axes=tuple(exchanged.get(each, each) for each in stage.axes)) for stage in kernel.stages
    )


def _pad(kernel: Kernel, axis: Axis, multiple: Any, target: Target) -> Kernel:
    demand(type(multiple) is int and multiple > 1, f"the multiple must be an integer above 1, got {multiple!r}.")
    demand(axis.type in PIECES, f"a {axis.type.name} axis cannot be padded.")
    demand(axis.extent % multiple != 0, f"its extent {axis.extent} is a multiple of {multiple} already.")
    demand(may_be_padded(axis, multiple), "padding would quadruple the work.")
    return padded(kernel, axis, multiple)


def _has_copy(kernel: Kernel, axis: Axis) -> bool:
    return any(loop_of_copy(kernel, stage) == axis for stage in kernel.stages)


def _pipeline(kernel: Kernel, axis: Axis, depth: Any, target: Target) -> Kernel:
    is_depth = type(depth) is int and 2 <= depth <= DEEPEST_PIPELINE
    demand(is_depth, f"the depth must be an integer from 2 to {DEEPEST_PIPELINE}, got {depth!r}.")
    demand(target.has_work_groups, "it needs a GPU's target, which has work groups.")
    demand(axis.type in SERIAL, f"a {axis.type.name} axis is not a serial loop.")
    demand(axis.pipeline != depth, f"it has a pipeline of {depth} already.")
    remedy = f"Apply STAGE {axis.name} first, to an operand that needs no cast or arithmetic."
    demand(_has_copy(kernel, axis), f"no operand is copied as it is inside it. {remedy}")
    return kernel.reindexed([axis], [replace(axis, pipeline=depth)], {})


def _check_limits(kernel: Kernel, target: Target) -> None:
    for stage in kernel.stages:
        lanes = [axis.name for axis in stage.axes if axis.type is AxisType.VECTOR]
        demand(len(lanes) <= 1, f"a stage has one VECTOR axis at most, and this would give it {' and '.join(lanes)}.")
        copies = volume(axis for axis in stage.axes if axis.type in COPIES and axis.name not in stage.covered)
        demand(not (lanes and stage.unit), "a stage on a tensor core cannot have a VECTOR axis.")
        demand(copies <= MOST_COPIES, f"it would make {copies} copies of the body; the limit is {MOST_COPIES}.")
        if stage.tile_unit:
            check_tiles(stage)
    for axis in (axis for axis in kernel.axes if axis.pipeline):
        demand(_has_copy(kernel, axis), f"later opts leave no copy for {axis.name} to pipeline. Apply PIPELINE last.")
    nest, memory = lower(kernel), "shared memory" if target.has_work_groups else "scratch"
    private = sum(each.nbytes for each in written_in(nest.body) if each.space is Space.PRIVATE)
    for needed, limit, what in (
        (nest.block_size, target.block_threads, "threads in a block"),
        (nest.scratch_bytes, target.scratch_bytes, f"bytes of {memory}"),
        (private, MOST_PRIVATE_BYTES, "bytes for each thread"),
    ):
        demand(needed <= limit, f"it would need {needed:,} {what}; the limit is {limit:,}.")


_TRANSFORMS: dict[OptOps, Callable[[Kernel, Axis, Any, Target], Kernel]] = {
    OptOps.SPLIT: _split,
    OptOps.SWAP: _swap,
    OptOps.PADTO: _pad,
    OptOps.STAGE: stage_operand,
    OptOps.DEMOTE: _demote,
    OptOps.PIPELINE: _pipeline,
}


def apply_opt(kernel: Kernel, opt: Opt, target: Target) -> Kernel:
    try:
        demand(isinstance(opt.op, OptOps), "its op is not one of OptOps.")
        if opt.op is OptOps.TC:
            changed = use_matrix_unit(kernel, opt.axis, opt.arg, target)
        else:
            changed = _TRANSFORMS[opt.op](kernel, _find_axis(kernel, opt.axis), opt.arg, target)
    except Refusal as reason:
        raise KernelOptError(f"{opt!r} on {kernel.name}: {reason}") from None
    return replace(changed, opts=(*kernel.opts, opt), warp=target.warp)


def apply_opts(kernel: Kernel, opts: Iterable[Opt], target: Target) -> Kernel:
    """Applies `opts` in order. Limits hold for the whole resulting kernel, so they are checked at the end."""
    for opt in opts:
        kernel = apply_opt(kernel, opt, target)
    try:
        _check_limits(kernel, target)
    except Refusal as reason:
        raise KernelOptError(f"{kernel.name} with the opts {list(kernel.opts)} does not fit: {reason}") from None
    return kernel
