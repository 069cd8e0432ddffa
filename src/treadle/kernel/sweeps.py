"""Sweeps, and how several over the same large matrix become one.

A sweep is a kernel that computes a matrix a row at a time, and contracts each row with an operand. The matrix is never
stored. A product with its transpose is a second sweep, by columns, which computes every element again. But the first
can take that on: each row adds its share to all the second's results. So the three gradients of attention compute the
scores once, and not three times.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.ir.index import Index, Symbol
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.ir.shape import flatten
from treadle.kernel.blockwise import NotBlockwise, find_rows
from treadle.kernel.ir.expression import Expr, Load, Reduce, Rewriter, Space, Storage, const, load, walk
from treadle.kernel.ir.stages import Axis, Kernel, Stage, Store, offset_in, volume


class Sweep(NamedTuple):
    shared: list[Axis]
    """The loops over batches and rows, which enclose every stage."""
    prologue: list[Stage]
    """The stages that run once for a row, before any of its elements is computed."""
    rows: list[tuple[Stage, list[Axis]]]
    """The stages that compute a row, each with its loops along it."""
    contraction: Stage
    columns: list[Axis]
    """The contraction's loops along the row."""

    @property
    def outputs(self) -> list[Axis]:
        """The contraction's loops over the results of one row."""
        return [axis for axis in self.contraction.output_axes if axis not in self.shared]


def as_sweep(stages: Sequence[Stage]) -> Sweep | None:
    """The parts of a sweep, if `stages` are one."""
    kernel = Kernel(tuple(stages), ())
    try:
        along, buffers = find_rows(kernel)
    except NotBlockwise:
        return None
    *earlier, last = stages
    columns, shared = along.get(len(earlier)), kernel.outer_axes
    is_sum = last.reduction is not None and last.reduction.combine is Op.ADD
    if not (is_sum and columns and {*columns} == {*last.reduced_axes}):
        return None
    rows = [(stage, along[place]) for place, stage in enumerate(earlier) if place in along]
    for stage, axes in rows:
        if {*stage.output_axes} != {*shared, *axes} or any(store.storage not in buffers for store in stage.stores):
            return None
    if any(axis.ordered for axis in kernel.axes) or any(each.guards or each.term_guards for each in stages):
        return None
    return Sweep(shared, [stage for place, stage in enumerate(earlier) if place not in along], rows, last, columns)


class Guest(NamedTuple):
    """A sweep that another one, the host, takes on."""

    sweep: Sweep
    loops: Mapping[Axis, Axis]
    """For each of the guest's loops over the matrix, the host's loop over the same axis."""

    def result_axes(self, host: Sweep) -> list[Axis]:
        """The guest's loops over its results, in the order that the host visits them."""
        order = [*host.shared, *host.columns]
        return [*sorted(self.sweep.shared, key=lambda axis: order.index(self.loops[axis])), *self.sweep.outputs]

    def result_address(self, host: Sweep) -> Index:
        axes = self.result_axes(host)
        return flatten([axis.index for axis in axes], [axis.extent for axis in axes])

    def clearing(self, host: Sweep, sums: Storage) -> Stage:
        """The stage that sets `sums` to zero, before the host runs."""
        return Stage(tuple(self.result_axes(host)), (Store(sums, self.result_address(host), const(0, sums.dtype)),))

    def finishing(self, host: Sweep, sums: Storage) -> Stage:
        """What is left of the guest's kernel once the host has added up `sums`: its epilogue."""
        stage = self.sweep.contraction
        assert stage.reduction is not None
        finished = Rewriter(replaced={stage.reduction: load(sums, self.result_address(host))})
        return Stage(tuple(stage.output_axes), tuple(store.rewritten(finished) for store in stage.stores))


class JointSweep:
    """The stages of a host with its guests. Expressions are interned, so what several compute is found to be one."""

    def __init__(self, host: Sweep, operand: Callable[[Load], Expr]) -> None:
        """`operand` gives what the joint kernel reads in place of one of the host's loads."""
        self._host = host
        self._numbers = itertools.count()
        self._term_axes: dict[tuple[int, Index], Axis] = {}
        self._products: dict[Expr, list[Axis]] = {}
        """The contractions that the matrix is made from, each with its loops over terms."""
        self._factors: dict[Expr, Storage] = {}
        """The functions of those that are contracted, each with the buffer for a row of it."""
        self._summed: set[Axis] = set()
        self._additions: list[Stage] = []
        rows = self._rows(host, {axis: axis for axis in host.columns}, operand)
        staged = Rewriter(change=lambda expr: self._staged(expr, rows))
        self._contraction = host.contraction.rewritten(staged)

    def _rows(self, sweep: Sweep, loops: Mapping[Axis, Axis], operand: Callable[[Load], Expr]) -> dict[Storage, Expr]:
        """What each of a sweep's buffers holds, as one expression in the host's loops."""
        held: dict[Storage, Expr] = {}

        def unstaged(expr: Expr) -> Expr:
            if not isinstance(expr, Load):
                return expr
            return held.get(expr.storage) or operand(expr)

        for stage, along in sweep.rows:
            terms = [self._term_axis(place, axis) for place, axis in enumerate(stage.reduced_axes)]
            renamed = {**loops, **dict(zip(along, map(loops.__getitem__, sweep.columns)))}
            rewriter = Rewriter(_counters(renamed | dict(zip(stage.reduced_axes, terms))), unstaged)
            if stage.reduction:
                self._products[rewriter(stage.reduction)] = terms
            held.update((store.storage, rewriter(store.value)) for store in stage.stores)
        return held

    def _term_axis(self, place: int, axis: Axis) -> Axis:
        """One loop over terms serves all products of one length, so that equal products are equal expressions."""
        return self._term_axes.setdefault((place, axis.extent), replace(axis, name=f"term{len(self._term_axes)}"))

    def _row_buffer(self, value: Expr) -> Storage:
        return Storage(f"row{next(self._numbers)}", value.dtype, volume(self._host.columns), Space.LOCAL)

    def _staged(self, expr: Expr, rows: Mapping[Storage, Expr]) -> Expr:
        """A load from one of `rows` reads the joint kernel's buffer for the same values."""
        if not isinstance(expr, Load) or expr.storage not in rows:
            return expr
        if (value := rows[expr.storage]) not in self._factors:
            self._factors[value] = self._row_buffer(value)
        return load(self._factors[value], offset_in(self._host.columns))

    def add(self, guest: Guest, sums: Storage, operand: Callable[[Load], Expr]) -> None:
        """Each row will add its terms of the guest's contraction to `sums`."""
        sweep, host = guest.sweep, self._host
        assert sweep.contraction.reduction is not None
        rows = self._rows(sweep, guest.loops, operand)

        def rebound(expr: Expr) -> Expr:
            return operand(expr) if isinstance(expr, Load) and expr.storage not in rows else self._staged(expr, rows)

        outputs = [replace(axis, name=f"output{next(self._numbers)}") for axis in sweep.outputs]
        rewriter = Rewriter(_counters({**guest.loops, **dict(zip(sweep.outputs, outputs))}), rebound)
        address, term = rewriter.index(guest.result_address(host)), rewriter(sweep.contraction.reduction.term)
        self._additions.append(self._along_row([Store(sums, address, load(sums, address) + term)], outputs))
        self._summed.update(guest.loops[axis] for axis in sweep.columns)

    def _along_row(self, stores: Sequence[Store], inner: Sequence[Axis]) -> Stage:
        """A stage in the host's shared loops, with loops of its own along the row and along `inner`."""
        shared = self._host.shared
        own = [*(replace(axis, type=AxisType.LOOP) for axis in self._host.columns), *inner]
        reduced = frozenset(axis.name for axis in inner if axis.type is AxisType.REDUCE)
        names = {axis.name: axis.name for axis in shared} | {axis.name: f"own{next(self._numbers)}" for axis in own}
        return Stage((*shared, *own), tuple(stores), reduced).renamed(names)

    def _row_stages(self) -> list[Stage]:
        """A stage for each product. The last also computes all the factors, so that they share their common work."""
        products = [expr for expr in walk(self._factors) if isinstance(expr, Reduce)]
        place = offset_in(self._host.columns)
        stages: list[Stage] = []
        staged: dict[Expr, Expr] = {}
        for product in products[:-1]:
            store = Store(self._row_buffer(product), place, Rewriter(replaced=staged)(product))
            stages.append(self._along_row([store], self._products[product]))
            staged[product] = load(store.storage, place)
        rewriter = Rewriter(replaced=staged)
        stores = [Store(storage, place, rewriter(value)) for value, storage in self._factors.items()]
        terms = self._products[products[-1]] if products else []  # A mask may have left none.
        return [*stages, self._along_row(stores, terms)]

    def stages(self) -> tuple[Stage, ...]:
        summing = {axis: replace(axis, ordered=True, carries_sums=True) for axis in self._summed}
        stages = [*self._host.prologue, *self._row_stages(), *self._additions, self._contraction]
        return tuple(replace(stage, axes=tuple(summing.get(axis, axis) for axis in stage.axes)) for stage in stages)


def _counters(loops: Mapping[Axis, Axis]) -> dict[Symbol, Index]:
    return {old.symbol: new.index for old, new in loops.items()}
