"""Lowering a stage that has a reduction: its accumulators, the loops that add to them, and its epilogue."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import Index, Symbol, stride, substitute, symbols
from treadle.ir.ops import Op, identity_of
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import (
    Const,
    Dot,
    Expr,
    Fragment,
    Guards,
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
from treadle.kernel.ir.nest import Assign, Barrier, Block
from treadle.kernel.ir.reindex import padded, tiled
from treadle.kernel.ir.stages import (
    COPIES,
    SERIAL,
    THREADS,
    TILE,
    Axis,
    Kernel,
    Stage,
    Store,
    at_corner,
    by_depth,
    expressions_of,
    of_type,
    offset_in,
    volume,
)
from treadle.kernel.ir.words import unit_factors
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
    whole_loop,
)
from treadle.kernel.lower.scales import as_scaled_codes, nested_sums
from treadle.targets.matrix_units import Layout, UnitUse

LONGEST_CHAIN = 512
"""The most terms that are added one after another in a register. Of equal terms, these lose under 1e-5."""
SHORT_SUM = 1024
"""A sum of no more terms is one chain, since cutting it would cost more than it gains."""
SUM_BLOCK = 256
"""The terms in one block of a longer sum."""
LONGEST_FLOAT32_SUM = 1 << 14
"""Past this many terms in one lane, the sums of blocks are added in float64."""
LARGEST_UNROLLED_EPILOGUE = 300
"""In instructions. A larger one runs as a loop over the register tile, which compiles far sooner."""
MOST_KEPT_COPIES = 4
"""The register copies that such a loop's body keeps, so that the processor has independent work."""


def _is_float_sum(stage: Stage) -> bool:
    return stage.reduction is not None and stage.reduction.combine is Op.ADD and stage.reduction.dtype.is_float


def register_run(stage: Stage) -> tuple[list[Axis], int]:
    """The innermost serial loops that accumulate in registers, and the length of the chain of terms that they add."""
    run: list[Axis] = []
    summed = [axis for axis in stage.reduced_axes if axis.name not in stage.covered]
    chain = volume(of_type(summed, AxisType.UNROLL))
    is_long = _is_float_sum(stage) and volume(summed) > SHORT_SUM
    for axis in reversed(of_type(stage.axes, *SERIAL)):
        if not stage.reduces(axis) or (is_long and chain * axis.size > LONGEST_CHAIN):
            break
        run, chain = [axis, *run], chain * axis.size
    return run, chain


def with_blocked_sums(kernel: Kernel) -> Kernel:
    """Tiles the reduction loop just outside each register run, so that a block of its terms joins the run."""
    for place in range(len(kernel.stages)):
        stage = kernel.stages[place]
        run, chain = register_run(stage)
        around = [axis for axis in stage.axes if axis.type in SERIAL and axis not in run]
        if not around or not stage.reduces(around[-1]):
            continue
        axis, most = around[-1], SUM_BLOCK // chain
        if most <= 1:
            continue
        amount = next((each for each in range(most, most // 2, -1) if axis.extent % each == 0), most)
        if axis.extent % amount != 0:
            position, kernel = stage.axes.index(axis), padded(kernel, axis, amount)
            axis = kernel.stages[place].axes[position]
        kernel = tiled(kernel, axis, amount)
    return kernel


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
    if others or storage.space is not Space.REGISTER or total is not stage.reduction:
        return None
    if of_type(stage.axes, AxisType.GROUP_REDUCE):
        return None
    beside = [each for axis in stage.reduced_axes for each in kernel.inside(axis) if each is not stage]
    changing = {store.storage for each in beside for store in each.stores}
    is_settled = all(each.storage.space is Space.REGISTER and each.storage not in changing for each in loads([earlier]))
    return earlier if is_settled and total not in walk([earlier]) else None


def _covered_last(axes: Sequence[Axis], stage: Stage) -> list[Axis]:
    """`axes`, with those that the matrix unit covers last, so that each tile register holds neighbouring sums."""
    covered = list(stage.covered)
    return sorted(axes, key=lambda axis: covered.index(axis.name) if axis.name in covered else -1)


class Accumulator:
    """Lowers a stage that has a reduction.

    The innermost reduction loops, its `run`, accumulate into a tile of registers. Reduction loops further out, if there
    are any, accumulate into scratch that is indexed by the output loops inside them. Their last iteration runs the
    epilogue. Other stages may share the run's loops, and then its `opening` and `closing` stand outside those.

    | Axes | Are |
    |---|---|
    | `around` | The loops outside the run |
    | `tile` | Those inside the run: threads, register copies and lanes |
    | `held` | Those of the tile that index the accumulators. Unrolled terms share an accumulator |
    | `group` | The threads that share the reduction |
    | `outputs` | Those of the tile that are left once a thread has combined its own accumulators |
    """

    def __init__(self, kernel: Kernel, stage: Stage) -> None:
        assert stage.reduction is not None
        self.stage, self.reduction, self.number = stage, stage.reduction, kernel.stages.index(stage)
        self.warp, self.has_arguments = kernel.warp, bool(kernel.variables)
        self.run = register_run(stage)[0]
        self.around = [axis for axis in stage.axes if axis.type not in TILE and axis not in self.run]
        self.tile = of_type(stage.axes, *TILE)
        self.group = of_type(self.tile, AxisType.GROUP_REDUCE)
        self.outputs = [axis for axis in self.tile if not stage.reduces(axis) or axis in self.group]
        self.held = [axis for axis in self.tile if axis.type is not AxisType.UNROLL]
        self.is_register_tile = len(of_type(self.tile, AxisType.UPCAST)) > 1 and not of_type(self.tile, *THREADS)
        self.scratch = Space.PRIVATE if any(axis.type in THREADS for axis in self.tile) else Space.LOCAL
        if stage.tile_unit:
            self.tile = _covered_last(self.tile, stage)
            self.held = self.outputs = _covered_last(self.held, stage)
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
            return bounded_loops(outputs, inside, guards, lambda left: (whole_loop(own[end], nested(end + 1, left)),))

        return nested(0, self.stage.guards)

    def opening(self) -> Block:
        """Gives the accumulators their first values."""
        start = self.carried or Const(identity_of(self.reduction.combine, self.reduction.dtype))
        return self._set(self.sums, start, self.held)

    def closing(self) -> Block:
        """What follows the run, where other stages share its loops."""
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
        """After the run: combines the accumulators of each output, and takes the total on to the epilogue."""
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
        if outer := [axis for axis in self.around if self.stage.reduces(axis)]:
            return block + self._across_outer_loops(outer, result, guards)
        return block + self._epilogue(result, guards)

    def _across_outer_loops(self, outer: Sequence[Axis], result: Load, guards: Guards) -> Block:
        """Merges a run's `result` with those of earlier iterations of `outer`. The last iteration runs the epilogue."""
        length = volume(axis for axis in self.stage.axes if self.stage.reduces(axis) and axis not in self.held)
        dtype = dtypes.float64 if _is_float_sum(self.stage) and length > LONGEST_FLOAT32_SUM else result.dtype
        inside = [axis for axis in self.around[self.around.index(outer[0]) :] if axis not in outer]
        partial = self._buffer("partial", dtype, inside + self.outputs, self.scratch)
        merged = self._buffer("merged", dtype, self.outputs, Space.REGISTER)
        is_first = tuple(-axis.index for axis in outer)
        is_last = tuple(axis.index + 1 - axis.extent for axis in outer)
        merging = conditional(
            is_first,
            lambda: self._set(merged, result, self.outputs),
            lambda: self._set(merged, partial.apply(self.reduction.combine, block_sum(result, dtype)), self.outputs),
        )
        return merging + conditional(
            is_last, lambda: self._epilogue(merged, guards), lambda: self._set(partial, merged, self.outputs)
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
        """The loops of `run`, which add the terms. `guards` are those that may cut through the tile's outputs."""
        lanes = [axis for axis in self.outputs if axis.type not in COPIES]
        if self.stage.tile_unit:  # Tile registers have no masks, so the unit computes the padding too.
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
            kept = [] if cutting else self._kept_copies(copies)
            rolled = [axis for axis in copies if axis not in kept]
            axes = [replace(axis, type=AxisType.LOOP) if axis in rolled else axis for axis in self.outputs]
            if result.storage.space is Space.LOCAL:
                return plain_stores(axes, stores_of(result), cutting, is_padding)
            spilled = self._buffer("spilled", result.dtype, self.outputs, Space.LOCAL)
            spilling = self._set(spilled, result, self.outputs)
            return spilling + plain_stores(axes, stores_of(spilled), cutting, is_padding)

        return full_or_edge(guards, self.outputs, finish)

    def _kept_copies(self, copies: Sequence[Axis]) -> list[Axis]:
        """The register copies that stay unrolled when an epilogue runs as a loop."""
        # Copies that are neighbours in memory stay together, so that they can be transposed in registers.
        if neighbours := [axis for axis in copies if stride(self.stage.stores[0].address, axis.symbol) == 1]:
            return neighbours
        return [copies[-1]] if len(copies) > 1 and copies[-1].size <= MOST_KEPT_COPIES else []
