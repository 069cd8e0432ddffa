"""Lowering a kernel to a nest: guards become loop bounds or masks, and totals become accumulators."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import Index, flatten, low, stride, substitute, symbols
from treadle.ir.ops import Op, identity_of
from treadle.ir.opt import AxisType
from treadle.kernel.expression import (
    Const,
    Expr,
    Guards,
    IndexValue,
    Load,
    Rewriter,
    Space,
    Storage,
    Total,
    cost,
    load,
    never_hold,
    open_guards,
)
from treadle.kernel.form import COPIES, SERIAL, TILE, Axis, Kernel, Stage, Store, branches, expressions_of
from treadle.kernel.nest import Assign, Block, For, If, Nest
from treadle.kernel.prefetch import Prefetch, prefetches
from treadle.kernel.reindex import padded, tiled

LONGEST_CHAIN = 512
"""The most terms that are added one after another in a register. Of equal terms, these lose under 1e-5."""
SHORT_SUM = 1024
"""A sum of no more terms is one chain, since cutting it would cost more than it gains."""
SUM_BLOCK = 256
LONGEST_FLOAT32_SUM = 1 << 14
"""Past this many terms in one lane, the sums of blocks are added in float64."""
LARGEST_UNROLLED_EPILOGUE = 300
"""In instructions. A larger one runs as a loop over the register tile, which compiles far sooner."""


def _at_corner(guard: Index, axes: Sequence[Axis], is_best: bool) -> Index:
    """The greatest or least value of `guard` over `axes`. Guards are affine in the loop counters."""
    steps = {axis: stride(guard, axis.symbol) or 0 for axis in axes}
    return substitute(
        guard, {axis.symbol: axis.extent - 1 if (step > 0) == is_best else 0 for axis, step in steps.items()}
    )


def _involves(index: Index, axes: Sequence[Axis]) -> bool:
    return any(axis.symbol in symbols(index) for axis in axes)


def _conditional(guards: Guards, then: Callable[[], Block], otherwise: Callable[[], Block] = tuple) -> Block:
    guards = open_guards(guards)
    if not guards or never_hold(guards):
        return otherwise() if guards else then()
    first, second = then(), otherwise()
    return first if first == second else (If(guards, first, second),)


def _full_or_edge(guards: Guards, tile: Sequence[Axis], build: Callable[[Guards], Block]) -> Block:
    """Only a tile that some guard cuts through pays for masks."""
    whole = tuple(_at_corner(guard, tile, is_best=False) for guard in guards)
    return _conditional(whole, lambda: build(()), lambda: build(guards))


def _at_edge(guard: Index, tile: Sequence[Axis]) -> Index | None:
    """What `guard` comes to in a tile that it cuts through, if that is always the same."""
    start = _at_corner(guard, tile, is_best=True)
    fall = guard - start
    rest = start % (1 - low(fall))
    return rest + fall if isinstance(rest, int) else None


def _by_edges(guards: Guards, tile: Sequence[Axis], build: Callable[[Guards], Block], fixed: Guards = ()) -> Block:
    """As `_full_or_edge`, with a version for each combination of known edges, whose masks are then constants."""
    for guard in guards if len(guards) + len(fixed) <= 2 else ():
        if (edge := _at_edge(guard, tile)) is not None:
            others = tuple(each for each in guards if each != guard)
            return _conditional(
                (_at_corner(guard, tile, is_best=False),),
                functools.partial(_by_edges, others, tile, build, fixed),
                functools.partial(_by_edges, others, tile, build, (*fixed, edge)),
            )
    return _full_or_edge(guards, tile, lambda left: build(fixed + left))


def _loops(axes: Sequence[Axis], tile: Sequence[Axis], guards: Guards, build: Callable[[Guards], Block]) -> Block:
    """Loops over `axes` that skip what `guards` rule out, around `build` of the guards that cut through the tile."""

    def nested(depth: int) -> Block:
        if depth == len(axes):
            return build(tuple(guard for guard in guards if _involves(guard, tile)))
        axis, start, stop = axes[depth], IndexValue(0), IndexValue(axes[depth].extent)
        limits: list[Expr] = [start, stop]
        for guard in guards:
            if step := stride(guard, axis.symbol):
                rest = _at_corner(guard - step * axis.index, [*axes[depth + 1 :], *tile], is_best=True)
                if step > 0:
                    limits[0] = limits[0].apply(Op.MAX, IndexValue(-(rest // step)))
                elif low((end := rest // -step + 1) - axis.extent) < 0:
                    limits[1] = limits[1].apply(Op.MIN, IndexValue(end))
        return (For(axis, limits[0], limits[1], nested(depth + 1)),)

    outside = tuple(_at_corner(guard, tile, is_best=True) for guard in guards if not _involves(guard, axes))
    return _conditional(outside, lambda: nested(0))


def _masking(guards: Guards) -> Rewriter:
    """Guards the loads that could otherwise leave their buffers. The rest may read what nobody uses."""

    def mask(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.storage.contains(expr.address):
            return expr
        relevant = [guard for guard in guards if symbols(guard) & symbols(expr.address)]
        return load(expr.storage, expr.address, (*expr.guards, *relevant))

    return Rewriter(change=mask)


def _assignment(tile: Sequence[Axis], stores: Sequence[Store], guards: Guards) -> Block:
    if not guards:
        return (Assign(tuple(tile), tuple(stores)),)
    masking = _masking(guards)
    # Scratch that has room for the padding takes it, which spares a mask here and another where it is read.
    has_room = all(each.storage.space is Space.LOCAL and each.storage.contains(each.address) for each in stores)
    return (Assign(tuple(tile), tuple(each.rewritten(masking) for each in stores), () if has_room else guards),)


def _hinted(block: Block, hints: tuple[Prefetch, ...]) -> Block:
    return tuple(replace(each, prefetches=hints) if isinstance(each, Assign) else each for each in block)


def _plain(axes: Sequence[Axis], stores: Sequence[Store], guards: Guards, hints: tuple[Prefetch, ...] = ()) -> Block:
    serial, tile = [axis for axis in axes if axis.type in SERIAL], [axis for axis in axes if axis.type in TILE]

    def body(cutting: Guards) -> Block:
        return _full_or_edge(cutting, tile, lambda left: _hinted(_assignment(tile, stores, left), hints))

    return _loops(serial, tile, guards, body)


def _is_float_sum(stage: Stage) -> bool:
    return stage.total is not None and stage.total.combine is Op.ADD and stage.total.dtype.is_float


def _register_run(stage: Stage, depth: int) -> tuple[list[Axis], int]:
    """The innermost serial loops, from `depth` on, that accumulate in registers; and how many terms they add."""
    run: list[Axis] = []
    chain = math.prod(axis.size for axis in stage.axes if axis.type is AxisType.UNROLL)
    is_long = _is_float_sum(stage) and math.prod(axis.size for axis in stage.axes if stage.reduces(axis)) > SHORT_SUM
    for axis in reversed([axis for axis in stage.axes[depth:] if axis.type in SERIAL]):
        if not stage.reduces(axis) or (is_long and chain * axis.size > LONGEST_CHAIN):
            break
        run, chain = [axis, *run], chain * axis.size
    return run, chain


def _with_blocked_sums(kernel: Kernel) -> Kernel:
    for place in range(len(kernel.stages)):
        stage = kernel.stages[place]
        run, chain = _register_run(stage, 0)
        around = [axis for axis in stage.axes if axis.type in SERIAL and axis not in run][-1:]
        if around and stage.reduces(axis := around[0]) and (most := SUM_BLOCK // chain) > 1:
            amount = next((each for each in range(most, most // 2, -1) if axis.extent % each == 0), most)
            if axis.extent % amount != 0:
                position, kernel = stage.axes.index(axis), padded(kernel, axis, amount)
                axis = kernel.stages[place].axes[position]
            kernel = tiled(kernel, axis, amount)
    return kernel


def _with_guarded_empty_sums(kernel: Kernel) -> Kernel:
    """An outer reduction loop runs once even if it is empty, since its last iteration writes the result."""

    def guarded(stage: Stage) -> Stage:
        outer = [axis for axis in stage.axes if axis.type is AxisType.REDUCE and low(axis.extent) < 1]
        own = tuple(axis.extent - 1 - axis.index for axis in outer if stage.reduces(axis))
        others = tuple(axis.extent - 1 - axis.index for axis in outer if not stage.reduces(axis))
        return replace(stage, guards=stage.guards + others, term_guards=stage.term_guards + own)

    return kernel.with_stages(map(guarded, kernel.stages))


def _whole_loop(axis: Axis, body: Block) -> For:
    stop: Expr = IndexValue(axis.extent)
    is_forced = axis.type is AxisType.REDUCE and low(axis.extent) < 1
    return For(axis, IndexValue(0), stop.apply(Op.MAX, 1) if is_forced else stop, body)


class _Reduction:
    """Lowers a stage that has a total.

    The innermost reduction loops accumulate into a tile of registers. Reduction loops further out, if there are any,
    accumulate into scratch that is indexed by the output loops inside them. Their last iteration runs the epilogue.
    """

    def __init__(self, stage: Stage, depth: int, number: int, hints: tuple[Prefetch, ...]) -> None:
        assert stage.total is not None
        self.stage, self.total, self.depth, self.number = stage, stage.total, depth, number
        self.hints = hints
        self.run, _ = _register_run(stage, depth)
        self.around = [axis for axis in stage.axes if axis.type not in TILE and axis not in self.run]
        self.tile = [axis for axis in stage.axes if axis.type in TILE]
        self.outputs = [axis for axis in self.tile if not stage.reduces(axis)]
        self.summed = [axis for axis in self.tile if stage.reduces(axis)]
        self.held = [axis for axis in self.tile if axis.type is not AxisType.UNROLL]
        self.sums = self._buffer("sums", self.total.dtype.arithmetic, self.held, Space.REGISTER)

    def _buffer(self, name: str, dtype: DType, axes: Sequence[Axis], space: Space) -> Load:
        sizes = [axis.size for axis in axes]
        storage = Storage(f"{name}{self.number}", dtype, math.prod(sizes), space)
        return Load(storage, flatten([axis.index for axis in axes], sizes), ())

    def _set(self, place: Load, value: Expr, tile: Sequence[Axis], guards: Guards = ()) -> Block:
        return (Assign(tuple(tile), (Store(place.storage, place.address, value.cast(place.dtype)),), guards),)

    def lowered(self) -> Block:
        own = self.around[self.depth :]

        def nested(start: int, guards: Guards) -> Block:
            outputs = list(itertools.takewhile(lambda axis: not self.stage.reduces(axis), own[start:]))
            end = start + len(outputs)
            if end == len(own):
                return _loops(outputs, self.outputs, guards, self._tile)
            inside = [axis for axis in own[end:] if not self.stage.reduces(axis)] + self.outputs
            return _loops(outputs, inside, guards, lambda left: (_whole_loop(own[end], nested(end + 1, left)),))

        return nested(0, self.stage.guards)

    def _tile(self, guards: Guards) -> Block:
        combine, result = self.total.combine, self.sums
        block = self._set(self.sums, Const(identity_of(combine, self.total.dtype)), self.held)
        block += _by_edges(guards, self.outputs, self._accumulation)
        if self.held != self.outputs:
            result = self._buffer("across", result.dtype, self.outputs, Space.REGISTER)
            block += self._set(result, Total(combine, self.sums), self.held)
        outer = [axis for axis in self.around if self.stage.reduces(axis)]
        if not outer:
            return block + self._epilogue(result, guards)

        length = math.prod(axis.size for axis in self.stage.axes if self.stage.reduces(axis) and axis not in self.held)
        dtype = dtypes.float64 if _is_float_sum(self.stage) and length > LONGEST_FLOAT32_SUM else result.dtype
        inside = [axis for axis in self.around[self.around.index(outer[0]) :] if axis not in outer]
        partial = self._buffer("partial", dtype, inside + self.outputs, Space.LOCAL)
        merged = self._buffer("merged", dtype, self.outputs, Space.REGISTER)
        block += _conditional(
            tuple(-axis.index for axis in outer),
            lambda: self._set(merged, result, self.outputs),
            lambda: self._set(merged, partial.apply(combine, result.cast(dtype)), self.outputs),
        )
        return block + _conditional(
            tuple(axis.index + 1 - axis.extent for axis in outer),
            lambda: self._epilogue(merged, guards),
            lambda: self._set(partial, merged, self.outputs),
        )

    def _accumulation(self, output_guards: Guards) -> Block:
        lanes = [axis for axis in self.outputs if axis.type is AxisType.VECTOR]
        constant = (guard for guard in output_guards if symbols(guard) <= {axis.symbol for axis in self.outputs})
        needed = open_guards(_at_corner(guard, lanes, is_best=True) for guard in constant)

        def update(term_guards: Guards) -> Block:
            term = _masking(output_guards + term_guards)(self.total.term).cast(self.sums.dtype)
            if _is_float_sum(self.stage) and getattr(term, "op", None) is Op.MUL:
                value = term.operands[0].apply(Op.FMA, term.operands[1], self.sums)
            else:
                value = self.sums.apply(self.total.combine, term)
            return _hinted(self._set(self.sums, value, self.tile, needed + term_guards), self.hints)

        return _loops(self.run, self.tile, self.stage.term_guards, lambda cut: _full_or_edge(cut, self.tile, update))

    def _epilogue(self, result: Load, guards: Guards) -> Block:
        def stores_of(value: Load) -> list[Store]:
            rewriter = Rewriter(replaced={self.total: value.cast(self.total.dtype)})
            return [store.rewritten(rewriter) for store in self.stage.stores]

        copies = [axis for axis in self.outputs if axis.type in COPIES]
        size = cost(expressions_of(stores_of(result))) * math.prod(axis.size for axis in copies)

        def finish(cutting: Guards) -> Block:
            if not copies or (not cutting and size <= LARGEST_UNROLLED_EPILOGUE):
                return _assignment(self.outputs, stores_of(result), cutting)
            # Copies that are neighbours in memory stay together, so that they can be transposed in registers.
            # Otherwise a few stay, so that the core has independent work.
            neighbours = [axis for axis in copies if stride(self.stage.stores[0].address, axis.symbol) == 1]
            kept = [] if cutting else neighbours or [axis for axis in copies[1:][-1:] if axis.size <= 4]
            axes = [
                replace(axis, type=AxisType.LOOP) if axis in copies and axis not in kept else axis
                for axis in self.outputs
            ]
            spilled = self._buffer("spilled", result.dtype, self.outputs, Space.LOCAL)
            return self._set(spilled, result, self.outputs) + _plain(axes, stores_of(spilled), cutting)

        return _full_or_edge(guards, self.outputs, finish)


def _lower_stages(kernel: Kernel, stages: Sequence[Stage], depth: int) -> Block:
    block: Block = ()
    for axis, members in branches(stages, depth):
        stage = members[0]
        if axis is not None:
            block += (_whole_loop(axis, _lower_stages(kernel, members, depth + 1)),)
        elif stage.total is None:
            block += _plain(stage.axes[depth:], stage.stores, stage.guards, prefetches(kernel, stage))
        else:
            block += _Reduction(stage, depth, kernel.stages.index(stage), prefetches(kernel, stage)).lowered()
    return block


@functools.lru_cache(64)
def lower(kernel: Kernel) -> Nest:
    kernel = _with_guarded_empty_sums(_with_blocked_sums(kernel))
    threads = tuple(axis for axis in kernel.axes if axis.type is AxisType.THREAD)
    return Nest(kernel.buffers, kernel.variables, threads, _lower_stages(kernel, kernel.stages, len(threads)))
