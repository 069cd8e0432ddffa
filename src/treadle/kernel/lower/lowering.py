"""Lowering a kernel to a nest: guards become loop bounds or masks, and reductions become accumulators."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import Index, Symbol, is_affine, low, stride, substitute, symbols
from treadle.ir.ops import Op, identity_of
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import (
    Const,
    Dot,
    Expr,
    Fragment,
    Guards,
    IndexValue,
    Load,
    Reduce,
    Rewriter,
    Shuffle,
    Space,
    Storage,
    block_sum,
    cost,
    holds,
    load,
    loads,
    open_guards,
    operands_of,
    walk,
)
from treadle.kernel.ir.nest import Assign, Barrier, Block, For, Nest, read_in, written_in
from treadle.kernel.ir.reindex import padded, tiled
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
    branches,
    by_depth,
    expressions_of,
    of_type,
    offset_in,
    volume,
    with_support_as_guards,
)
from treadle.kernel.ir.terms import is_sum_of_products
from treadle.kernel.ir.words import unit_factors
from treadle.kernel.lower.double_buffer import double_buffered
from treadle.kernel.lower.guards import (
    assignment,
    bounded_loops,
    by_edges,
    by_masks,
    by_remainders,
    conditional,
    full_or_edge,
    involves,
    loops_by_cuts,
    masking,
    plain_stores,
)
from treadle.kernel.lower.pipelining import is_pipelined, pipelined
from treadle.kernel.lower.prefetch import with_prefetches
from treadle.kernel.lower.registers import with_values_in_registers
from treadle.kernel.lower.scales import as_scaled_codes, nested_sums
from treadle.targets.matrix_units import Layout, UnitUse

LONGEST_CHAIN = 512
"""The most terms that are added one after another in a register. Of equal terms, these lose under 1e-5."""
SHORT_SUM = 1024
"""A sum of no more terms is one chain, since cutting it would cost more than it gains."""
SUM_BLOCK = 256
LONGEST_FLOAT32_SUM = 1 << 14
"""Past this many terms in one lane, the sums of blocks are added in float64."""
LARGEST_UNROLLED_EPILOGUE = 300
"""In instructions. A larger one runs as a loop over the register tile, which compiles far sooner."""


def _is_float_sum(stage: Stage) -> bool:
    return stage.reduction is not None and stage.reduction.combine is Op.ADD and stage.reduction.dtype.is_float


def _register_run(stage: Stage) -> tuple[list[Axis], int]:
    """The innermost serial loops that accumulate in registers; and how many terms they add."""
    run: list[Axis] = []
    summed = [axis for axis in stage.reduced_axes if axis.name not in stage.covered]
    chain = volume(of_type(summed, AxisType.UNROLL))
    is_long = _is_float_sum(stage) and volume(summed) > SHORT_SUM
    for axis in reversed(of_type(stage.axes, *SERIAL)):
        if not stage.reduces(axis) or (is_long and chain * axis.size > LONGEST_CHAIN):
            break
        run, chain = [axis, *run], chain * axis.size
    return run, chain


def _with_blocked_sums(kernel: Kernel) -> Kernel:
    for place in range(len(kernel.stages)):
        stage = kernel.stages[place]
        run, chain = _register_run(stage)
        around = [axis for axis in stage.axes if axis.type in SERIAL and axis not in run]
        if around and stage.reduces(axis := around[-1]) and (most := SUM_BLOCK // chain) > 1:
            amount = next((each for each in range(most, most // 2, -1) if axis.extent % each == 0), most)
            if axis.extent % amount != 0:
                position, kernel = stage.axes.index(axis), padded(kernel, axis, amount)
                axis = kernel.stages[place].axes[position]
            kernel = tiled(kernel, axis, amount)
    return kernel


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
            stage = stage.rewritten(
                Rewriter(replaced={stage.reduction: Reduce(Op.ADD, Rewriter(replaced={factor: plain})(term))})
            )
            return replace(stage, term_guards=stage.term_guards + moved)
    return stage


def _whole_loop(axis: Axis, body: Block) -> For:
    stop: Expr = IndexValue(axis.extent)
    is_forced = axis.type is AxisType.REDUCE and low(axis.extent) < 1
    return For(axis, IndexValue(0), stop.apply(Op.MAX, 1) if is_forced else stop, body)


def _matrix_step(use: UnitUse, tile: Sequence[Axis], term: Expr, sums: Load, term_guards: Guards) -> Assign:
    """One instruction for each copy of the matrix unit's tile. Both operands are zero where a term is left out."""
    unit, symbols_by_name = use.unit, {axis.name: axis.symbol for axis in tile}
    lane = Axis("lane", 1 << len(unit.sums.lanes), AxisType.WARP)

    def at(layout: Layout, register: int, lane: Index = lane.index) -> dict[Symbol, Index]:
        return {symbols_by_name[name]: counter for name, counter in use.counters(layout, lane, register).items()}

    def element(value: Expr, layout: Layout, register: int) -> Expr:
        # Registers have the same addresses in every lane.
        values, first = at(layout, register), at(layout, register, 0)
        held: dict[Expr, Expr] = {
            each: load(each.storage, substitute(each.address, first), Rewriter(values).guards(each.guards))
            for each in loads([value])
            if each.storage.space is Space.REGISTER
        }
        return Rewriter(values, replaced=held)(value)

    left, right = unit_factors(term)
    if use.is_swapped:
        left, right = right, left
    operands = []
    for factor, layout in ((left, unit.left), (right, unit.right)):
        value = holds(term_guards).where(factor, 0)
        operands += [element(value, layout, register) for register in range(layout.elements)]
    addresses = [substitute(sums.address, at(unit.sums, register)) for register in range(unit.sums.elements)]
    operands += [Load(sums.storage, address, ()) for address in addresses]
    results = [Fragment(unit, number, tuple(operands)) for number in range(unit.sums.elements)]
    stores = tuple(Store(sums.storage, address, result) for address, result in zip(addresses, results))
    others = [axis for axis in tile if axis.name not in use.names]
    return Assign(by_depth([*others, lane]), stores)


def _carried(kernel: Kernel, stage: Stage) -> Expr | None:
    """What the stage adds its sum to, if that is in registers. The sum can start there, and needs none of its own."""
    (storage, _, value), *others = stage.stores
    earlier, total = operands_of(value, Op.ADD) or (value, None)
    if (
        others
        or storage.space is not Space.REGISTER
        or total is not stage.reduction
        or of_type(stage.axes, AxisType.GROUP_REDUCE)
    ):
        return None
    beside = [each for axis in stage.reduced_axes for each in kernel.inside(axis) if each is not stage]
    changing = {store.storage for each in beside for store in each.stores}
    is_settled = all(each.storage.space is Space.REGISTER and each.storage not in changing for each in loads([earlier]))
    return earlier if is_settled and total not in walk([earlier]) else None


def _covered_last(axes: Sequence[Axis], stage: Stage) -> list[Axis]:
    """Each tile register then holds a run of the sums."""
    covered = list(stage.covered)
    return sorted(axes, key=lambda axis: covered.index(axis.name) if axis.name in covered else -1)


class _Accumulator:
    """Lowers a stage that has a reduction.

    The innermost reduction loops, its `run`, accumulate into a tile of registers. Reduction loops further out, if there
    are any, accumulate into scratch that is indexed by the output loops inside them. Their last iteration runs the
    epilogue. Other stages may share the run's loops, and then its `opening` and `closing` stand outside those.
    """

    def __init__(self, kernel: Kernel, stage: Stage) -> None:
        assert stage.reduction is not None
        self.stage, self.reduction, self.number = stage, stage.reduction, kernel.stages.index(stage)
        self.warp, self.has_arguments = kernel.warp, bool(kernel.variables)
        self.run = _register_run(stage)[0]
        self.around = [axis for axis in stage.axes if axis.type not in TILE and axis not in self.run]
        self.tile = of_type(stage.axes, *TILE)
        self.group = of_type(self.tile, AxisType.GROUP_REDUCE)
        self.outputs = [axis for axis in self.tile if not stage.reduces(axis) or axis in self.group]
        self.held = [axis for axis in self.tile if axis.type is not AxisType.UNROLL]
        self.is_register_tile = len(of_type(self.tile, AxisType.UPCAST)) > 1 and not of_type(self.tile, *THREADS)
        self.scratch = Space.PRIVATE if any(axis.type in THREADS for axis in self.tile) else Space.LOCAL
        if stage.tile_unit:
            self.tile, self.held, self.outputs = (_covered_last(each, stage) for each in (self.tile, *[self.held] * 2))
        space = Space.TILE if stage.tile_unit else Space.REGISTER
        self.sums = self._buffer("sums", self.reduction.dtype.arithmetic, self.held, space)
        self.carried = _carried(kernel, stage) if stage.unit and not any(map(stage.reduces, self.around)) else None

    def _buffer(self, name: str, dtype: DType, axes: Sequence[Axis], space: Space) -> Load:
        axes = [axis for axis in axes if axis.type not in THREADS or space is Space.LOCAL]
        return Load(Storage(f"{name}{self.number}", dtype, volume(axes), space), offset_in(axes), ())

    def _set(self, place: Load, value: Expr, tile: Sequence[Axis], guards: Guards = ()) -> Block:
        return (Assign(tuple(tile), (Store(place.storage, place.address, value.cast(place.dtype)),), guards),)

    def lowered(self, depth: int) -> Block:
        """The part of the stage that lies inside its first `depth` loops, which it shares."""
        if depth > len(self.around):
            run = self.run[depth - len(self.around) :]
            return bounded_loops([], self.outputs, self.stage.guards, lambda cut: self._accumulation(run, cut))
        own = self.around[depth:]

        def tile(guards: Guards) -> Block:
            return self.opening() + self._accumulation(self.run, guards) + self._finished(guards)

        def nested(start: int, guards: Guards) -> Block:
            outputs = list(itertools.takewhile(lambda axis: not self.stage.reduces(axis), own[start:]))
            end = start + len(outputs)
            if end == len(own):
                return bounded_loops(outputs, self.outputs, guards, tile)
            inside = [axis for axis in own[end:] if not self.stage.reduces(axis)] + self.outputs
            return bounded_loops(outputs, inside, guards, lambda left: (_whole_loop(own[end], nested(end + 1, left)),))

        return nested(0, self.stage.guards)

    def opening(self) -> Block:
        start = self.carried or Const(identity_of(self.reduction.combine, self.reduction.dtype))
        return self._set(self.sums, start, self.held)

    def closing(self) -> Block:
        return bounded_loops([], self.outputs, self.stage.guards, self._finished)

    def _by_shuffles(self, own: Load, count: int) -> tuple[Block, Load]:
        combine, member = self.reduction.combine, offset_in(self.group)
        block: Block = ()
        for step in range(min(count, self.warp).bit_length() - 1):
            block += self._set(own, own.apply(combine, Shuffle(own, 1 << step)), self.outputs)
        if count > self.warp:
            warps = Axis("warps", count // self.warp)
            others = [axis for axis in self.outputs if axis not in self.group]
            row = self._buffer("group", own.dtype, [*others, warps], Space.LOCAL)
            first = row.address - warps.index
            mine = Load(row.storage, first + member // self.warp, ())
            parts: list[Expr] = [Load(row.storage, first + number, ()) for number in range(warps.size)]
            block += (Barrier(), *self._set(mine, own, self.outputs, (-(member % self.warp),)), Barrier())
            block += self._set(own, functools.reduce(lambda a, b: a.apply(combine, b), parts), self.outputs)
        return block, own

    def _across_group(self, own: Load) -> tuple[Block, Load]:
        """Gives every thread of the group its total: by shuffles in a warp, and else by halving a shared row."""
        threads, count = of_type(self.outputs, *THREADS), volume(self.group)
        is_innermost = threads[-len(self.group) :] == self.group and count.bit_count() == 1
        if self.warp and is_innermost and volume(threads) % self.warp == 0:
            return self._by_shuffles(own, count)
        others = [axis for axis in self.outputs if axis not in self.group]
        row = self._buffer("group", own.dtype, others + self.group, Space.LOCAL)
        member = offset_in(self.group)
        block = (Barrier(), *self._set(row, own, self.outputs), Barrier())
        while count > 1:
            half = (count + 1) // 2
            has_partner = (count - half - 1 - member,)
            mine, partner = (load(row.storage, row.address + shift, has_partner) for shift in (0, half))
            merged = mine.apply(self.reduction.combine, partner)
            block += (*self._set(row, merged, self.outputs, has_partner), Barrier())
            count = half
        return block, Load(row.storage, row.address - member, ())

    def _finished(self, guards: Guards) -> Block:
        combine, result = self.reduction.combine, self.sums
        block: Block = ()
        if self.stage.tile_unit:
            result = self._buffer("stored", result.dtype, self.outputs, Space.LOCAL)
            block += self._set(result, self.sums, self.outputs)
        if self.held != self.outputs:
            result = self._buffer("across", result.dtype, self.outputs, Space.REGISTER)
            block += self._set(result, Reduce(combine, self.sums), self.held)
        if self.group:
            sharing, result = self._across_group(result)
            block += sharing
            if any(store.storage.space in (Space.LOCAL, Space.GLOBAL) for store in self.stage.stores):
                guards += open_guards(-axis.index for axis in self.group)
        outer = [axis for axis in self.around if self.stage.reduces(axis)]
        if not outer:
            return block + self._epilogue(result, guards)

        length = volume(axis for axis in self.stage.axes if self.stage.reduces(axis) and axis not in self.held)
        dtype = dtypes.float64 if _is_float_sum(self.stage) and length > LONGEST_FLOAT32_SUM else result.dtype
        inside = [axis for axis in self.around[self.around.index(outer[0]) :] if axis not in outer]
        partial = self._buffer("partial", dtype, inside + self.outputs, self.scratch)
        merged = self._buffer("merged", dtype, self.outputs, Space.REGISTER)
        block += conditional(
            tuple(-axis.index for axis in outer),
            lambda: self._set(merged, result, self.outputs),
            lambda: self._set(merged, partial.apply(combine, block_sum(result, dtype)), self.outputs),
        )
        return block + conditional(
            tuple(axis.index + 1 - axis.extent for axis in outer),
            lambda: self._epilogue(merged, guards),
            lambda: self._set(partial, merged, self.outputs),
        )

    def _added(self, term: Expr) -> Expr:
        if isinstance(term, Dot):
            return Dot(term.unit, (*term.operands[:2], self.sums))
        if _is_float_sum(self.stage) and (factors := operands_of(term, Op.MUL)):
            return factors[0].apply(Op.FMA, factors[1], self.sums)
        return self.sums.apply(self.reduction.combine, term)

    def _by_blocks(self, run: Sequence[Axis], output_guards: Guards) -> Block:
        """The terms as nested sums; or nothing, unless they are whole blocks of scaled codes."""
        guards, tile = self.stage.term_guards, self.tile
        if not _is_float_sum(self.stage) or self.sums.dtype is not self.reduction.dtype:
            return ()
        if not as_scaled_codes(self.reduction.term, run):
            return ()
        scaled = as_scaled_codes(masking(output_guards + guards)(self.reduction.term), run)
        if not scaled or not scaled.suits(tile) or any(involves(guard, [*scaled.loops, *tile]) for guard in guards):
            return ()
        return bounded_loops(run[: -len(scaled.loops)], (), guards, lambda _: nested_sums(scaled, self.sums, tile))

    def _accumulation(self, run: Sequence[Axis], guards: Guards) -> Block:
        lanes = [axis for axis in self.outputs if axis.type not in COPIES]
        if self.stage.tile_unit:  # It has no masks, so it computes the padding too.
            step = self._set(self.sums, self._added(self.reduction.term), self.tile)
            return bounded_loops(run, self.tile, self.stage.term_guards, lambda _: step)

        def update(tile: Sequence[Axis], output_guards: Guards, term_guards: Guards) -> Block:
            term = masking(output_guards + term_guards)(self.reduction.term).cast(self.sums.dtype)
            if self.stage.unit:
                return (_matrix_step(self.stage.unit, tile, term, self.sums, term_guards),)
            # Copies that lie wholly in the padding are left out.
            constant = (guard for guard in output_guards if symbols(guard) <= {axis.symbol for axis in self.outputs})
            needed = open_guards(at_corner(guard, lanes, is_best=True) for guard in constant)
            return self._set(self.sums, self._added(term), tile, needed + term_guards)

        def terms(output_guards: Guards) -> Block:
            loops, tile = list(run), self.tile
            if nested := self._by_blocks(run, output_guards):
                return nested
            if output_guards and self.has_arguments and self.is_register_tile:
                # There are many versions of an edge at a run-time size, and unrolled they spill.
                loops += [replace(axis, type=AxisType.REDUCE) for axis in of_type(tile, AxisType.UNROLL)]
                tile = [axis for axis in tile if axis.type is not AxisType.UNROLL]
            return loops_by_cuts(loops, tile, self.stage.term_guards, functools.partial(update, tile, output_guards))

        # A window's own edges already make several versions of the tile, which each remainder would repeat.
        is_window = any(axis.symbol in symbols(guard) for guard in self.stage.term_guards for axis in self.outputs)
        return by_edges(guards, self.outputs, terms, full_or_edge if is_window else by_remainders)

    def _epilogue(self, result: Load, guards: Guards) -> Block:
        def stores_of(value: Load) -> list[Store]:
            total = self.carried + self.reduction if self.carried else self.reduction
            rewriter = Rewriter(replaced={total: value.cast(self.reduction.dtype)})
            return [store.rewritten(rewriter) for store in self.stage.stores]

        copies = of_type(self.outputs, *COPIES)
        size = cost(expressions_of(stores_of(result))) * volume(copies)
        is_padding = self.stage.is_only_padded and not self.group

        def finish(cutting: Guards) -> Block:
            if self.stage.unit and not cutting:
                return by_masks(self.outputs, stores_of(result))
            if not copies or self.scratch is Space.PRIVATE or (not cutting and size <= LARGEST_UNROLLED_EPILOGUE):
                return assignment(self.outputs, stores_of(result), cutting, is_padding)
            # Copies that are neighbours in memory stay together, so that they can be transposed in registers.
            # Otherwise a few stay, so that the processor has independent work.
            neighbours = [axis for axis in copies if stride(self.stage.stores[0].address, axis.symbol) == 1]
            kept = [] if cutting else neighbours or [axis for axis in copies[1:][-1:] if axis.size <= 4]
            rolled = [axis for axis in copies if axis not in kept]
            axes = [replace(axis, type=AxisType.LOOP) if axis in rolled else axis for axis in self.outputs]
            if result.storage.space is Space.LOCAL:
                return plain_stores(axes, stores_of(result), cutting, is_padding)
            spilled = self._buffer("spilled", result.dtype, self.outputs, Space.LOCAL)
            spilling = self._set(spilled, result, self.outputs)
            return spilling + plain_stores(axes, stores_of(spilled), cutting, is_padding)

        return full_or_edge(guards, self.outputs, finish)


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
    copies = [each for each in members if is_pipelined(kernel, each) and kernel.own_axes(each) == [*each.axes[depth:]]]
    body = _lower_stages(kernel, [each for each in members if each not in copies], depth, is_repeated=True)
    if axis.is_fenced:
        body += (Barrier(),)
    bounds = tuple(guard for guard in members[0].support if _last_loop(members[0], guard) == axis)
    (loop,) = bounded_loops([axis], (), bounds, lambda _: body) if bounds else (_whole_loop(axis, body),)
    assert isinstance(loop, For)
    return pipelined(loop, _lower_stages(kernel, copies, depth), bounds) if copies else (loop,)


def _lower_stages(kernel: Kernel, stages: Sequence[Stage], depth: int, is_repeated: bool = False) -> Block:
    parts: list[Block] = []
    for axis, members in branches(stages, depth):
        stage = members[0]
        if axis is not None:
            open_here = [_Accumulator(kernel, each) for each in members if _register_run(each)[0][:1] == [axis]]
            parts += [each.opening() for each in open_here]
            parts.append(_shared_loop(kernel, axis, members, depth + 1))
            parts += [each.closing() for each in open_here]
        elif stage.reduction is None:
            block = plain_stores(stage.axes[depth:], stage.stores, stage.guards, stage.is_only_padded)
            parts.append(with_prefetches(block, kernel, stage))
        else:
            reduction = _Accumulator(kernel, stage)
            parts.append(with_prefetches(reduction.lowered(depth), kernel, stage, reduction.run))
    return _synchronised(parts, is_repeated) if of_type(kernel.axes, *THREADS) else sum(parts, ())


def _last_loop(stage: Stage, guard: Index) -> Axis | None:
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
    kernel = _with_blocked_sums(kernel)
    kernel = with_values_in_registers(kernel.with_stages(map(_with_guarded_empty_sums, kernel.stages)))
    kernel = double_buffered(kernel)
    grid = tuple(of_type(kernel.axes, *GRID))
    return Nest(kernel.buffers, kernel.variables, grid, _lower_stages(kernel, kernel.stages, len(grid)))
