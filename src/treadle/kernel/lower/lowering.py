"""Lowering a kernel to a nest: guards become loop bounds or masks, and reductions become accumulators."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from treadle.ir.index import Index, is_affine, low, symbols
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import (
    Load,
    Reduce,
    Rewriter,
    Space,
    load,
)
from treadle.kernel.ir.nest import Barrier, Block, For, Nest, read_in, written_in
from treadle.kernel.ir.stages import (
    COPIES,
    GRID,
    SERIAL,
    THREADS,
    TILE,
    Axis,
    Kernel,
    Stage,
    branches,
    of_type,
    with_support_as_guards,
)
from treadle.kernel.ir.terms import is_sum_of_products
from treadle.kernel.lower.accumulators import Accumulator, register_run, with_blocked_sums
from treadle.kernel.lower.double_buffer import double_buffered
from treadle.kernel.lower.guards import (
    bounded_loops,
    plain_stores,
    whole_loop,
)
from treadle.kernel.lower.pipelining import is_pipelined, pipelined
from treadle.kernel.lower.prefetch import with_prefetches
from treadle.kernel.lower.registers import with_values_in_registers


def _with_guarded_empty_sums(stage: Stage) -> Stage:
    """An outer reduction loop runs once even if it is empty, since its last iteration writes the result."""
    for axis in of_type(stage.axes, AxisType.REDUCE):
        if low(axis.extent) < 1:
            stage = stage.guarded(axis.extent - 1 - axis.index, stage.reduces(axis))
    return stage


def _without_padding_terms(stage: Stage) -> Stage:
    """A convolution skips the terms in which its window is over padding, unless only some lanes have them."""
    if stage.reduction is None or not is_sum_of_products(stage) or stage.tile_unit:
        return stage
    lanes = {axis.symbol for axis in stage.axes if axis.type in TILE and axis.type not in COPIES}
    summed = {axis.symbol for axis in stage.axes if stage.reduces(axis)}
    outputs = {axis.symbol for axis in stage.axes} - summed

    def is_window_edge(guard: Index) -> bool:
        used = symbols(guard)
        return is_affine(guard, summed | outputs) and not used & lanes and bool(used & summed and used & outputs)

    term = stage.reduction.term
    for factor, other in itertools.permutations(term.operands[:2]):
        is_reused = bool((other.symbols - factor.symbols) & outputs)
        if isinstance(factor, Load) and is_reused and (moved := tuple(filter(is_window_edge, factor.guards))):
            plain = load(factor.storage, factor.address, (each for each in factor.guards if each not in moved))
            unguarded = Reduce(Op.ADD, Rewriter(replaced={factor: plain})(term))
            stage = stage.rewritten(Rewriter(replaced={stage.reduction: unguarded}))
            return replace(stage, term_guards=stage.term_guards + moved)
    return stage


def _synchronised(parts: Sequence[Block], is_repeated: bool) -> Block:
    """The parts in order, with a barrier wherever one may touch what other threads touched in an earlier one."""
    shared = (Space.LOCAL, Space.GLOBAL)
    reads = [{each for each in read_in(part) if each.space in shared} for part in parts]
    writes = [{each for each in written_in(part) if each.space in shared} for part in parts]
    pending: list[int] = []

    def conflicts(number: int) -> bool:
        touched, earlier = reads[number] | writes[number], (each for each in pending if each != number)
        return any(writes[each] & touched or reads[each] & writes[number] for each in earlier)

    block: Block = ()
    for number, part in enumerate(parts):
        if conflicts(number):
            block, pending = (*block, Barrier()), []
        block += part
        pending.append(number)
    return (*block, Barrier()) if is_repeated and any(map(conflicts, range(len(parts)))) else block


def _shared_loop(kernel: Kernel, axis: Axis, members: Sequence[Stage], depth: int) -> Block:
    """The loop over `axis`, around the `members` that share it. Their pipelined copies run some iterations ahead."""
    copies = [each for each in members if is_pipelined(kernel, each) and kernel.own_axes(each) == [*each.axes[depth:]]]
    body = _lower_stages(kernel, [each for each in members if each not in copies], depth, is_repeated=True)
    if axis.is_fenced:
        body += (Barrier(),)
    bounds = tuple(guard for guard in members[0].support if _last_loop(members[0], guard) == axis)
    (loop,) = bounded_loops([axis], (), bounds, lambda _: body) if bounds else (whole_loop(axis, body),)
    assert isinstance(loop, For)
    return pipelined(loop, _lower_stages(kernel, copies, depth), bounds) if copies else (loop,)


def _lower_stages(kernel: Kernel, stages: Sequence[Stage], depth: int, is_repeated: bool = False) -> Block:
    """The part of `stages` inside their first `depth` loops. `is_repeated` says that it is the body of a loop."""
    parts: list[Block] = []
    for axis, members in branches(stages, depth):
        stage = members[0]
        if axis is not None:
            open_here = [Accumulator(kernel, each) for each in members if register_run(each)[0][:1] == [axis]]
            parts += [each.opening() for each in open_here]
            parts.append(_shared_loop(kernel, axis, members, depth + 1))
            parts += [each.closing() for each in open_here]
        elif stage.reduction is None:
            block = plain_stores(stage.axes[depth:], stage.stores, stage.guards, stage.is_only_padded)
            parts.append(with_prefetches(block, kernel, stage))
        else:
            reduction = Accumulator(kernel, stage)
            parts.append(with_prefetches(reduction.lowered(depth), kernel, stage, reduction.run))
    return _synchronised(parts, is_repeated) if of_type(kernel.axes, *THREADS) else sum(parts, ())


def _last_loop(stage: Stage, guard: Index) -> Axis | None:
    """The innermost loop on which `guard` depends."""
    return next((axis for axis in reversed(stage.axes) if axis.symbol in symbols(guard)), None)


def _with_support_as_bounds(kernel: Kernel, stage: Stage) -> Stage:
    """Keeps only the support that lets a block's threads skip whole iterations of a loop, which then bounds that loop.

    Skipping less than that would save a GPU little, and put a test before each term.
    """

    def is_bound(guard: Index) -> bool:
        if (loop := _last_loop(stage, guard)) is None or not loop.ordered or not kernel.is_shared(loop):
            return False
        return loop.type in SERIAL and all(guard in each.support for each in kernel.inside(loop))

    return replace(stage, support=tuple(filter(is_bound, stage.support)))


@functools.lru_cache(64)
def lower(kernel: Kernel) -> Nest:
    kernel = kernel.with_stages(map(_without_padding_terms, kernel.stages))
    if of_type(kernel.axes, *THREADS):
        kernel = kernel.with_stages(_with_support_as_bounds(kernel, stage) for stage in kernel.stages)
    else:
        kernel = kernel.with_stages(map(with_support_as_guards, kernel.stages))
    kernel = with_blocked_sums(kernel)
    kernel = kernel.with_stages(map(_with_guarded_empty_sums, kernel.stages))
    kernel = with_values_in_registers(kernel)
    kernel = double_buffered(kernel)
    grid = tuple(of_type(kernel.axes, *GRID))
    return Nest(kernel.buffers, kernel.variables, grid, _lower_stages(kernel, kernel.stages, len(grid)))
