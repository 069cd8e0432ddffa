"""Computing staged rows a block at a time, in one loop with the reductions over them.

A sum can share that loop with another reduction that its terms depend on, in two ways:

- A factor that does not vary along the row moves out of the sum, and is applied after the loop.
- An exponential f(x) = exp(a * x + b), where a > 0 and b comes from the maximum of x, is exp(a * (x - p)) * f(p). The
  first factor takes the maximum so far for p, and the sum is rescaled whenever that changes. The second is
  applied after the loop.

So the maximum and the sums form one reduction with an associative merge, and nothing else sees a provisional value.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from treadle.ir.dtype import DType, Number, dtypes
from treadle.ir.index import Index, ceil_divide, is_affine, stride, symbols
from treadle.ir.ops import Op, identity_of
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import (
    Apply,
    Const,
    Expr,
    Guards,
    Holds,
    Load,
    Reduce,
    Rewriter,
    Space,
    Storage,
    block_sum,
    const,
    holds,
    load,
    loads,
    open_guards,
    operands_of,
    walk,
)
from treadle.kernel.ir.masks import value_outside
from treadle.kernel.ir.stages import Axis, Kernel, Stage, Store, at_corner, expressions_of, offset_in, pruned, volume

MOST_NARROW_BLOCKS = 256
"""Over more blocks than this, a running sum is kept in float64, since its error grows with every block."""
MOST_BLOCKS_FOR_16_BITS = 4096
"""The same where results are rounded to 16 bits. Even at its worst, the error is then within their last place."""
LEAST_SLOPE = 1e-20
"""An exponent's slope must be an ordinary number in float32."""
LEAST_DIVISOR = 1e-30
"""So must a divisor and its reciprocal, for one to take the other's place."""


class NotBlockwise(Exception):
    """Some stage needs a whole row, or a finished reduction over it."""


class _Factored(NamedTuple):
    """A value, as a part that is `varying` along the row, times a `factor` that is known only after the loop."""

    varying: Expr
    factor: Expr | None = None
    rescaling: Expr | None = None
    """If `varying` is relative to a provisional maximum, what the sums so far are multiplied by in this block."""

    def scaled(self, op: Op, scale: Expr) -> _Factored:
        wide = scale.dtype.arithmetic
        return self._replace(factor=(self.factor or const(1, wide)).apply(op, scale.cast(wide)))


class _Maximum(NamedTuple):
    """A running maximum, and the place among the loop's stages of the one that updates it."""

    place: int
    provisional: Expr
    drop: Expr
    """In that stage, the old maximum less the new."""


class _Line(NamedTuple):
    """A value that is `slope * variable`, plus something that does not vary along the row."""

    variable: Expr
    slope: float


_Factorings: TypeAlias = dict[Expr, _Factored | None]
"""None is for an expression that depends on the loop's results in some other way."""


def _times(first: Expr | None, second: Expr | None) -> Expr | None:
    """A product, in which None stands for 1."""
    if first and second:
        return first * second.cast(first.dtype)
    return first or second


def _finite(value: Expr) -> Expr:
    """`value` clamped to the finite numbers, so that a block that is all -inf does not make differences NaN."""
    largest = float(np.finfo(value.dtype.numpy).max)
    return (value < -largest).where(-largest, (value > largest).where(largest, value))


def _has_reduction(expr: Expr) -> bool:
    return any(isinstance(each, Reduce) for each in walk([expr]))


def _by_reciprocal(expr: Expr) -> Expr:
    """sum(t) / c = sum(t) * (1 / c). A division would take as long as tens of the sum's terms."""
    match operands_of(expr, Op.DIV):
        case (total, Const(constant=divisor)) if expr.dtype in (dtypes.float32, dtypes.float64):
            if LEAST_DIVISOR < abs(divisor.value) < 1 / LEAST_DIVISOR and _has_reduction(total):
                return total * const(1 / divisor.value, expr.dtype)
    return expr


def find_rows(kernel: Kernel) -> tuple[dict[int, list[Axis]], set[Storage]]:
    """For each stage that writes or reads rows, its loops along them; and the buffers that hold rows."""

    def whole_buffers(stage: Stage, axes: Sequence[Axis]) -> set[Storage]:
        """The local buffers that the stage goes through, from start to end, along `axes`."""
        local = (each for each in stage.accesses if each.storage.space is Space.LOCAL and axes)
        return {each.storage for each in local if each.address == offset_in(axes)}

    found = ((stage.reduced_axes, whole_buffers(stage, stage.reduced_axes)) for stage in kernel.stages)
    candidates = [(axes, buffers) for axes, buffers in found if buffers]
    if not candidates:
        raise NotBlockwise
    longest, buffers = max(reversed(candidates), key=lambda pair: volume(pair[0]))
    rows: dict[int, list[Axis]] = {}
    extents = [axis.extent for axis in longest]
    # A round may find more buffers that hold rows, so there are as many rounds as stages.
    for place, stage in list(enumerate(kernel.stages)) * len(kernel.stages):
        for access in (each for each in stage.accesses if each.storage in buffers):
            axes = [axis for axis in stage.axes if axis.symbol in symbols(access.address)]
            axes.sort(key=lambda axis: -(stride(access.address, axis.symbol) or 0))
            is_whole = access.address == offset_in(axes) and [each.extent for each in axes] == extents
            is_guarded = isinstance(access, Load) and access.guards
            if not is_whole or is_guarded or rows.setdefault(place, axes) != axes:
                raise NotBlockwise
            buffers |= whole_buffers(stage, axes)
    return rows, buffers


class _RowBlocking:
    """Sorts the stages of a kernel into those `before`, `within` and `after` the loops over blocks."""

    def __init__(self, kernel: Kernel, blocks: range) -> None:
        self.kernel, self.shared = kernel, kernel.outer_axes
        self.rows, self.buffers = find_rows(kernel)
        results = [each.dtype for each in kernel.written if each.space is Space.GLOBAL]
        are_coarse = all(each.is_float and each.itemsize == 2 for each in results)
        self.most_narrow_blocks = MOST_BLOCKS_FOR_16_BITS if are_coarse else MOST_NARROW_BLOCKS
        self.numbers = itertools.count()
        *outer, last = next(iter(self.rows.values()))
        block = next((each for each in blocks if last.extent % each == 0), blocks[0])
        is_cut = last.size > block
        self.inner = Axis("inner", block if is_cut else last.extent)
        """The loop over the elements of one block."""
        extents = [*(axis.extent for axis in outer), ceil_divide(last.extent, block) if is_cut else 1]
        self.loops = tuple(Axis(self._name("b"), extent, ordered=True) for extent in extents)
        """The loops over blocks. Only the last of a row's axes is cut."""
        start = self.loops[-1].index * block if is_cut else 0
        self.position = [*(axis.index for axis in self.loops[:-1]), start + self.inner.index]
        self.inside_row = open_guards([last.extent - 1 - self.position[-1]] if is_cut else [])

        self.before: list[Stage] = []
        self.within: list[Stage] = []
        self.after: list[Stage] = []
        self.late: set[Storage] = set()
        """The buffers whose values are known only after the loop."""
        self.terms: dict[Storage, _Factored] = {}
        """For each buffer that held a row, what now stands for its element."""
        self.maxima: dict[Expr, _Maximum] = {}
        """By the value whose maximum is taken."""
        self.rescalings: dict[tuple[Expr, float], Expr] = {}
        """By the value whose maximum is taken, and its slope in the exponent."""
        self.choices: dict[Expr, tuple[Expr, Load]] = {}
        """For a condition: its value as staged, and 1 if it has held anywhere in the row so far."""
        self.block_count = volume(self.loops)
        self.has_terms = holds(axis.extent - 1 for axis in (*outer, last))

    def _name(self, stem: str) -> str:
        return f"{stem}{next(self.numbers)}"

    def _scratch(self, stem: str, dtype: DType, axes: Sequence[Axis]) -> Load:
        return Load(Storage(self._name(stem), dtype, volume(axes), Space.LOCAL), offset_in(axes), ())

    def _is_addition(self, stage: Stage) -> bool:
        """Whether the stage adds a row's share to a tensor, as those of a joint sweep do (`sweeps.py`)."""
        return any(axis.carries_sums for axis in self.shared) and stage.stores[0].added is not None

    def _is_invariant(self, expr: Expr) -> bool:
        """Whether `expr` is the same all along the row."""
        along = {self.inner.symbol, *(axis.symbol for axis in self.loops)}
        return not expr.symbols & along and not any(each.storage in self.buffers for each in loads([expr]))

    def _factored(self, root: Expr) -> _Factored:
        """`root` in two parts, of which only the factor depends on what is known after the loop."""
        found: _Factorings = {}
        for expr in walk([root]):
            parts = [found[operand] for operand in expr.operands]
            if isinstance(expr, Load) and expr.storage in self.buffers:
                found[expr] = self.terms[expr.storage]
            elif isinstance(expr, Load) and expr.storage in self.late:
                found[expr] = None
            elif any(part is None or part.factor for part in parts):
                found[expr] = self._homogeneous(expr, found) if isinstance(expr, Apply) else None
            elif isinstance(expr, Apply | Reduce):
                found[expr] = _Factored(expr.rebuild(tuple(part.varying for part in parts if part), ()))
            elif any(each.storage in self.buffers for each in loads(expr.operands)):
                raise NotBlockwise
            else:
                found[expr] = _Factored(expr)
        if (term := found[root]) is None:
            raise NotBlockwise
        return term

    def _homogeneous(self, expr: Apply, found: _Factorings) -> _Factored | None:
        """Moves the factors of the operands out of `expr`, if its op allows that."""
        op, operands, parts = expr.op, expr.operands, [found[operand] for operand in expr.operands]
        first, last = parts[0], parts[-1]
        if not expr.dtype.is_float:
            return None
        if op in (Op.EXP, Op.POW):
            return self._exponential(expr, found)
        if op is Op.CAST and first and first.factor:
            return _Factored(first.varying.cast(expr.dtype), first.factor.cast(expr.dtype.arithmetic), first.rescaling)
        if op is Op.MUL and first and last:
            is_one = last.varying is const(1, expr.dtype)  # What is left of a reciprocal.
            varying = first.varying if is_one else first.varying * last.varying
            return _Factored(varying, _times(first.factor, last.factor), _times(first.rescaling, last.rescaling))
        if op is Op.DIV and first and last and last.factor is None:
            return first._replace(varying=first.varying / last.varying)
        if op in (Op.MUL, Op.DIV) and first and self._is_invariant(operands[1]):
            return first.scaled(op, operands[1])
        if op is Op.MUL and last and self._is_invariant(operands[0]):
            return last.scaled(op, operands[0])
        if op is Op.WHERE and first and first.factor is None:
            for term, other, is_negated in ((parts[1], operands[2], False), (parts[2], operands[1], True)):
                if term and isinstance(other, Const) and other.constant.value == 0:
                    return self._chosen(term, first.varying, is_negated)
        return None

    def _as_line(self, expr: Expr, found: _Factorings) -> _Line | None:
        """`expr` as a line with a constant slope, in a variable whose maximum is being taken."""
        if (own := found[expr]) and own.factor is None and own.varying in self.maxima:
            return _Line(expr, 1.0)
        varying = [each for each in expr.operands if not self._is_invariant(each)]
        if not isinstance(expr, Apply) or len(varying) != 1 or (line := self._as_line(varying[0], found)) is None:
            return None
        op, place = expr.op, expr.operands.index(varying[0])
        if op is Op.ADD or (op, place) in ((Op.SUB, 0), (Op.FMA, 2)):
            return line
        if op is Op.NEG or op is Op.SUB:
            return _Line(line.variable, -line.slope)
        if op in (Op.MUL, Op.FMA) and isinstance(other := expr.operands[1 - place], Const):
            return _Line(line.variable, line.slope * other.constant.value)
        if op is Op.DIV and isinstance(other := expr.operands[1], Const) and other.constant.value:
            return _Line(line.variable, line.slope / other.constant.value)
        return None

    def _exponential(self, expr: Apply, found: _Factorings) -> _Factored | None:
        """Factors exp(line) or pow(constant, line) about the maximum so far."""
        log_of_base = 1.0
        if expr.op is Op.POW:
            base = expr.operands[0]
            if not (isinstance(base, Const) and base.constant.value > 0):
                return None
            log_of_base = math.log(base.constant.value)
        if (line := self._as_line(expr.operands[-1], found)) is None or (own := found[line.variable]) is None:
            return None
        slope = line.slope * log_of_base
        if not LEAST_SLOPE < slope < 1 / LEAST_SLOPE:
            return None

        def falling(difference: Expr) -> Expr:
            return (difference if slope == 1 else difference * slope).apply(Op.EXP)

        place, provisional, drop = self.maxima[own.varying]
        if (own.varying, slope) not in self.rescalings:
            rescaling, stage = self._scratch("rescaling", drop.dtype, ()), self.within[place]
            self.within[place] = replace(stage, stores=(*stage.stores, Store(rescaling.storage, 0, falling(drop))))
            self.rescalings[own.varying, slope] = rescaling
        at_peak = Rewriter(replaced={line.variable: provisional})(expr)
        return _Factored(falling(own.varying - provisional), at_peak, self.rescalings[own.varying, slope])

    def _chosen(self, term: _Factored, condition: Expr, is_negated: bool) -> _Factored | None:
        """`term` where `condition` holds, else 0. Where it never holds, a factor that is NaN must not be applied."""
        assert term.factor is not None
        own = {axis.symbol for axis in self.kernel.axes if axis not in self.shared}
        if condition.symbols & own or _has_reduction(condition):
            return None
        no, yes = const(0, dtypes.float32), const(1, dtypes.float32)
        flag = condition.where(no, yes) if is_negated else condition.where(yes, no)
        if flag not in self.choices:
            row, seen = self._scratch("chosen", flag.dtype, [self.inner]), self._scratch("seen", flag.dtype, ())
            self.within.append(Stage((self.inner,), (Store(row.storage, row.address, flag),), guards=self.inside_row))
            self._accumulate(seen, no, (), [Store(seen.storage, 0, seen.apply(Op.MAX, Reduce(Op.MAX, row)))])
            self.choices[flag] = no < row, seen
        is_chosen, seen = self.choices[flag]

        def if_seen(factor: Expr) -> Expr:
            return (no < seen).where(factor, const(1, factor.dtype))

        rescaling = if_seen(term.rescaling) if term.rescaling else None
        return _Factored(is_chosen.where(term.varying, const(0, term.varying.dtype)), if_seen(term.factor), rescaling)

    def _accumulate(self, running: Load, start: Expr, outputs: Sequence[Axis], stores: Sequence[Store]) -> None:
        """Sets `running` to `start` before the loop, and makes `stores`, which reduce one block, within it."""
        axes = (*outputs, replace(self.inner, type=AxisType.REDUCE))
        self.before.append(Stage(tuple(outputs), (Store(running.storage, running.address, start),)))
        self.within.append(Stage(axes, tuple(stores), frozenset([self.inner.name]), term_guards=self.inside_row))

    def _add_row(self, stage: Stage, own: Sequence[Axis]) -> None:
        """Adds a stage that computes a row. It now computes the varying part of one block."""
        stores = []
        for storage, address, value in stage.stores:
            term = self._factored(Rewriter(change=_by_reciprocal)(value))
            if storage not in self.buffers:
                if term.factor is not None or storage.space is Space.LOCAL:
                    raise NotBlockwise
                stores.append(Store(storage, address, term.varying))
            elif isinstance(term.varying, Load) and term.varying.storage.space is Space.LOCAL:
                self.terms[storage] = term  # The varying part is staged already.
            else:
                stores.append(Store(storage.resized(self.inner.size), self.inner.index, term.varying))
                self.terms[storage] = term._replace(varying=load(stores[-1].storage, self.inner.index))
        if stores:
            axes = (self.inner, *(axis for axis in own if stage.reduces(axis)))
            self.within.append(Stage(axes, tuple(stores), stage.reduced, guards=self.inside_row))

    def _add_addition(self, stage: Stage, own: Sequence[Axis]) -> None:
        """Adds a stage that adds a term to a tensor for each element of the row."""
        (store,) = stage.stores
        if (term := self._factored(store.value)).factor is not None:
            raise NotBlockwise
        self.within.append(Stage((self.inner, *own), (store._replace(value=term.varying),), guards=self.inside_row))

    def _add_reduction(self, stage: Stage, outputs: Sequence[Axis]) -> None:
        """Adds a stage that reduces a row: a running result within the loop, and the stage's epilogue after it."""
        assert stage.reduction is not None
        combine, term = stage.reduction.combine, self._factored(stage.reduction.term)
        if term.factor and (combine is not Op.ADD or term.factor.dtype is not term.varying.dtype):
            raise NotBlockwise
        dtype = term.varying.dtype
        is_long = combine is Op.ADD and dtype.is_float and self.block_count > self.most_narrow_blocks
        running = self._scratch("running", dtypes.float64 if is_long else dtype, outputs)
        earlier = running * term.rescaling.cast(running.dtype) if term.rescaling else running
        merged = earlier.apply(combine, block_sum(Reduce(combine, term.varying), running.dtype))
        stores = [Store(running.storage, running.address, merged)]
        if combine is Op.MAX and running.dtype.is_float and running.dtype.itemsize > 2 and not outputs:
            self.maxima[term.varying] = _Maximum(len(self.within), _finite(running), _finite(running) - _finite(merged))
        self._accumulate(running, Const(identity_of(combine, running.dtype)), outputs, stores)
        total = running.cast(dtype)
        if term.factor and outputs:  # The factor is the same for every output, so it is computed once.
            factor = self._scratch("factor", term.factor.dtype, ())
            self.after.append(Stage((), (Store(factor.storage, 0, term.factor),)))
            term = term._replace(factor=factor)
        if term.factor:
            total = self.has_terms.where(total * term.factor, total)
        finished = Rewriter(replaced={stage.reduction: total})
        self.after.append(Stage(tuple(outputs), tuple(store.rewritten(finished) for store in stage.stores)))
        self.late.update(store.storage for store in stage.stores)

    def _support(self) -> Guards:
        """The index masks outside which every reduction's terms are its identity."""
        exprs = walk(expressions_of(store for stage in self.within for store in stage.stores))
        guards = [guard for expr in exprs if isinstance(expr, Holds) for guard in expr.guards]
        own = {axis.symbol for stage in self.within for axis in stage.axes} - {self.inner.symbol}
        counters = {self.inner.symbol, *(axis.symbol for axis in (*self.shared, *self.loops))}
        seen = {each.storage for _, each in self.choices.values()}

        def is_support(guard: Index) -> bool:
            outside: dict[Storage, Number | None] = {}
            for stage in (each for each in self.within if each.stores[0].storage not in seen):
                if (reduction := stage.reduction) and self.inner.name in stage.reduced:
                    identity = identity_of(reduction.combine, reduction.dtype)
                    if value_outside(reduction.term, guard, outside) != identity.value:
                        return False
                    continue
                if self._is_addition(stage) and (term := stage.stores[0].added):
                    if value_outside(term, guard, outside) != 0:
                        return False
                    continue
                for storage, _, value in stage.stores:
                    if storage.space is Space.GLOBAL:
                        return False
                    outside[storage] = value_outside(value, guard, outside)
            return not symbols(guard) & own and is_affine(guard, counters)

        return tuple(filter(is_support, dict.fromkeys(each for guard in guards for each in (guard, -1 - guard))))

    def _placed(self, stages: Sequence[Stage], loops: Sequence[Axis] = ()) -> Iterator[Stage]:
        """The stages inside the shared loops, each with axes of its own."""
        for stage in stages:
            stage = stage.renamed({axis.name: self._name("c") for axis in stage.axes})
            yield replace(stage, axes=(*self.shared, *loops, *stage.axes))

    def blocked(self) -> Kernel:
        for place, stage in enumerate(self.kernel.stages):
            row = self.rows.get(place, [])
            own = [axis for axis in stage.axes if axis not in self.shared and axis not in row]
            stage = stage.rewritten(Rewriter({axis.symbol: index for axis, index in zip(row, self.position)}))
            if not row and any(each.storage in self.late for each in stage.loads):
                self.after.append(replace(stage, axes=tuple(own)))
                self.late.update(store.storage for store in stage.stores)
            elif not row:
                self.before.append(replace(stage, axes=tuple(own)))
            elif stage.reduced == {axis.name for axis in row}:
                self._add_reduction(stage, own)
            elif stage.reduced == {axis.name for axis in own}:
                self._add_row(stage, own)
            elif self._is_addition(stage):
                self._add_addition(stage, own)
            else:
                raise NotBlockwise
        support = self._support()
        whole = open_guards(at_corner(guard, [self.inner], is_best=True) for guard in support)
        within = [replace(stage, support=support + whole) for stage in self.within]
        return self.kernel.with_stages(
            [*self._placed(self.before), *self._placed(within, self.loops), *self._placed(self.after)]
        )


def blockwise(kernel: Kernel, blocks: range) -> Kernel:
    """`kernel` with its longest staged rows in blocks, if they can be.

    A block has the first length in `blocks` that divides the row, or else the very first.
    """
    try:
        return pruned(_RowBlocking(kernel, blocks).blocked())
    except NotBlockwise:
        return kernel
