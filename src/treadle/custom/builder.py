"""Recording what a custom kernel's function does: the axes and buffers that it declares, and its stores."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.custom.arrays import Element, Expression, View, as_expression, converted, require_number_fits
from treadle.custom.flows import DataFlow
from treadle.custom.movement import broadcasts_to, check_positive
from treadle.custom.nesting import Nesting
from treadle.custom.races import check_races
from treadle.custom.sizes import Checks, is_counter, to_constant, to_size, to_sizes
from treadle.custom.stages import stages_of
from treadle.custom.statements import LoopScope, Statement, unused_name
from treadle.ir.dimensions import hints_in
from treadle.ir.dtype import DTypeLike, dtypes, to_dtype
from treadle.ir.index import Affine, Index, Shape, high, is_affine, product, symbols
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Expr, Guards, Load, Reduce, Rewriter, Space, Storage, load, open_guards
from treadle.kernel.ir.footprints import covers
from treadle.kernel.ir.resizing import resized
from treadle.kernel.ir.stages import GRID, SERIAL, THREADS, TILE, Axis, Kernel, Store
from treadle.kernel.opts.apply import LARGEST_PIECE, apply_opts
from treadle.support.errors import DTypeError, KernelError, KernelOptError, ShapeError
from treadle.targets.target import Target
from treadle.tensor.arguments import Sizes, spread

_LEFT_EARLY = "a k.loop() must run to its end, without break, return or zip. Choose between values with where()."
_INPUT, _OUTPUT = "in", "out"
"""How the names of a kernel's arguments and results start."""
_VARIABLE_NAME = re.compile(r"v\d+")
"""The names that a kernel's run-time sizes get, which no axis may have."""


def _check_axis(extent: int, role: AxisType) -> None:
    if extent < 1 or not isinstance(role, AxisType) or role in (AxisType.OUTER, AxisType.DEVICE):
        raise KernelError(f"an axis needs an extent of 1 or more and a role inside a kernel, got {extent}, {role!r}.")
    if extent > LARGEST_PIECE.get(role, extent):
        raise KernelError(f"a {role.name} axis is at most {LARGEST_PIECE[role]} long, got {extent}.")


class Builder:
    """The first argument of a custom kernel: it declares the axes and the buffers."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._axes: list[Axis] = []
        self._checks = Checks(self._axes)
        self._buffers: dict[Storage, Shape] = {}
        self._statements: list[Statement] = []
        self._loops: list[LoopScope] = []
        """The `for` loops that have begun and not ended."""
        self._ended: list[Axis] = []
        """The axes of the `for` loops that have ended."""
        self._history: list[Storage | LoopScope] = []
        """Each store's buffer and each loop, in order. An expression notes how much of this came before it."""
        self._held: set[tuple[LoopScope, Storage]] = set()
        """Buffers that a loop reads through an expression from before the loop."""
        self._is_finished = False

    @property
    def _time(self) -> int:
        return len(self._history)

    def axis(self, extent: Index, role: AxisType = AxisType.LOOP, name: str | None = None) -> Affine:
        """An index from 0 up to `extent`. GLOBAL and THREAD both mean the target's tasks: GPU blocks or CPU threads."""
        size = to_constant(f"a {role.name} axis", extent) if role in TILE else to_size("axis", extent)
        if not isinstance(role, AxisType):
            _check_axis(high(size), role)  # A bad role is refused at once, even if the size varies.
        self._checks.add(_check_axis, size, role)
        if role in THREADS and not self._target.has_work_groups:
            raise KernelError(f"a {role.name} axis needs a target with work groups, such as DEV=SIM with TARGET=sm_80.")
        name = f"a{len(self._axes)}" if name is None else name
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise KernelError(f"an axis's name must be an ASCII identifier, got {name!r}.")
        if role in GRID:
            role = AxisType.GLOBAL if self._target.has_work_groups else AxisType.THREAD
        elif role in THREADS:
            role = AxisType.LOCAL
        taken = {axis.name for axis in self._axes}
        if _VARIABLE_NAME.fullmatch(name):
            taken.add(name)
        self._axes.append(Axis(unused_name(name, taken), size, role))
        return self._axes[-1].symbol.index

    def axes(self, role: AxisType = AxisType.LOOP, /, **extents: Index) -> list[Affine]:
        """An `axis` for each keyword, which names it: `i, j = k.axes(AxisType.LOCAL, i=16, j=8)`."""
        return [self.axis(extent, role, name) for name, extent in extents.items()]

    def loop(self, extent: Index, role: AxisType = AxisType.LOOP, name: str | None = None) -> Iterator[Affine]:
        """For `for i in k.loop(n):`, which runs its body in order. Roles but LOOP and REDUCE act as in `axis`."""
        index = self.axis(extent, role, name)
        loop = LoopScope(self._axes[-1], len(self._statements), 0, is_explicit=True)
        self._loops.append(loop)
        self._history.append(loop)
        yield index
        if self._loops.pop() is not loop:
            raise KernelError(_LEFT_EARLY)
        loop.last = len(self._statements) - 1
        self._ended.append(loop.axis)

    def value(self, index: Element) -> Expression:
        """An index or a number as a value, to compare or to compute with."""
        return as_expression(index)

    def _buffer(self, stem: str, shape: Any, dtype: DTypeLike, space: Space) -> View:
        if to_dtype(dtype).is_complex:
            raise DTypeError(f"a custom kernel needs real buffers, got {dtype}. Give it view_as_real() of the tensor.")
        sizes: Shape
        number = len([storage for storage in self._buffers if storage.name.startswith(stem)])
        if space is Space.GLOBAL:
            sizes = to_sizes("a buffer", (shape,))
            storage = Storage.of(f"{stem}{number}", to_dtype(dtype), product(sizes))
        else:
            sizes = tuple(to_constant(f"{stem}()", size) for size in spread((shape,)))
            storage = Storage(f"{stem}{number}", to_dtype(dtype), int(product(sizes)), space)
        self._checks.add(check_positive, "a custom kernel's buffer", sizes)
        self._buffers[storage] = sizes
        return View(self, storage, sizes)

    def _input(self, shape: Shape, dtype: DTypeLike) -> View:
        return self._buffer(_INPUT, shape, dtype, Space.GLOBAL)

    def output(self, shape: Sizes, dtype: DTypeLike = dtypes.float32) -> View:
        """A global buffer for the kernel to return. Elements that it does not store are zero."""
        return self._buffer(_OUTPUT, shape, dtype, Space.GLOBAL)

    def local(self, shape: int | Sequence[int], dtype: DTypeLike = dtypes.float32) -> View:
        """A buffer of each task's own: shared memory on a GPU, and cache-sized scratch on a CPU."""
        return self._buffer("local", shape, dtype, Space.LOCAL)

    def registers(self, shape: int | Sequence[int] = (), dtype: DTypeLike = dtypes.float32) -> View:
        """A small buffer of each thread's own."""
        return self._buffer("registers", shape, dtype, Space.PRIVATE)

    def _check_current(self, source: Expression, target: Storage) -> None:
        """An expression is computed where it is used, so what it reads must not have changed since it was written."""
        stale = []
        for owner, storage, time in source._reads:
            if owner is not self:
                raise KernelError(f"the store to {target.name} reads a view from another kernel.")
            since = self._history[time:]
            if storage in since:
                stale.append(storage)
            self._held |= {(loop, storage) for loop in self._loops if loop in since and loop.axis.type in SERIAL}
        if any((loop, target) in self._held for loop in self._loops):
            stale.append(target)
        if stale:
            raise KernelError(
                f"an expression of {stale[0].name} is used after a store to {stale[0].name} has changed it. To keep "
                "the old value, store it in registers() first."
            )

    def _check_indices(self, statement: Statement) -> None:
        used = statement.store.value.symbols | statement.write.symbols | {axis.symbol for axis in statement.reduced}
        counters = {axis.symbol for axis in self._axes}
        if not {*filter(is_counter, used)} <= counters:
            raise statement.refusal("uses an index that is not made of this kernel's axes.")
        for axis in self._ended:
            if axis.symbol in used:
                raise statement.refusal(f"uses {axis.name} after its loop. Carry values out of a loop in a buffer.")
        if not all(is_affine(guard, counters) for guard in statement.guards):
            raise statement.refusal(f"needs padding that is affine in the axes, got {statement.guards}.")

    def _statement(self, view: View, source: Expression, combine: Op | None, over: Sequence[Affine]) -> Statement:
        """The store of one element, with a new axis for each dimension of `view`."""
        first_new_axis = len(self._axes)
        position = tuple(0 if size == 1 else self.axis(size) for size in view._shape)
        location, expr = view._locate(position), source._at(position, view._shape)
        reduced = self._axes_to_reduce(over)
        if combine:  # The axes along which the accumulator is expanded are reduced too.
            reduced |= {axis for axis in self._axes[first_new_axis:] if axis.symbol not in symbols(location.address)}
        guards = open_guards(location.guards)
        # The store's guards hold for its value too, and are cheaper there: only tiles at the edge test them.
        expr = Rewriter(change=functools.partial(_without_guards, guards))(expr)
        if combine and reduced:
            expr = Reduce(combine, expr)
        serial = tuple(loop for loop in self._loops if loop.axis.type in SERIAL)
        return Statement(Store(view._storage, location.address, expr.cast(view.dtype)), guards, reduced, serial)

    def _axes_to_reduce(self, over: Sequence[Affine]) -> frozenset[Axis]:
        by_index = {axis.index: axis for axis in self._axes if axis.type not in GRID}
        if not all(isinstance(index, Affine) and index in by_index for index in over):
            raise KernelError(f"reduce_into needs axes of this kernel that are not tasks, got over={over}.")
        return frozenset(by_index[index] for index in over)

    def _store(self, view: View, value: Element, combine: Op | None = None, over: Sequence[Affine] = ()) -> None:
        """Records `view[...] = value`, or with `combine`, the reduction of `value` over the axes `over` into `view`."""
        if self._is_finished:
            raise KernelError(f"the store to {view._storage.name} is through a view from another kernel.")
        require_number_fits(f"a store to {view._storage.name}", value, view.dtype)
        storage, source = view._storage, converted(value, view.dtype.arithmetic if combine else view.dtype)
        if storage.name.startswith(_INPUT):
            raise KernelError(f"{storage.name} is an argument, which a kernel cannot write. Store to an output().")
        if not broadcasts_to(f"a store to {storage.name}", source._shape, view._shape):
            wanted, given = hints_in((view._shape, source._shape))
            raise ShapeError(f"a store to {storage.name} needs a value of shape {wanted}, got {given}.")
        self._check_current(source, storage)
        statement = self._statement(view, source, combine, over)
        self._check_indices(statement)
        self._statements.append(statement)
        self._history.append(storage)

    def _finish(self, title: str, returned: Any) -> list[Storage]:
        """The outputs, in the order that they were returned."""
        self._is_finished = True
        if self._loops:
            raise KernelError(_LEFT_EARLY)
        declared = {storage for storage in self._buffers if storage.name.startswith(_OUTPUT)}
        results = spread((returned,))
        outputs = [each._storage for each in results if isinstance(each, View) and each._is_whole_of(self)]
        if not declared or {*outputs} != declared or len(results) != len(declared):
            raise KernelError(f"{title} must return each buffer that it made with output(), once, got {returned!r}.")
        for storage in outputs:
            if storage not in self._history:
                raise KernelError(f"{title} never stores to {storage.name}.")
        return outputs

    def _needs_zeros(self, output: Storage) -> bool:
        """Whether the kernel reads `output`, or may leave some of its elements unset."""
        is_read = any(read.storage is output for each in self._statements for read in each.reads)
        writes = (each.write for each in self._statements if each.storage is output)
        return is_read or not any(covers(write, self._axes, product(self._buffers[output])) for write in writes)

    def _kernel(self, title: str, buffers: Sequence[Storage]) -> tuple[Kernel, Shape]:
        """The checked kernel, and what each of its variables stands for."""
        lengths = {storage: product(shape) for storage, shape in self._buffers.items()}
        flows = DataFlow(self._axes, self._statements, lengths, self._checks).flows()
        nesting = Nesting(self._axes, self._statements, flows)
        check_races(nesting, self._checks)
        stages = stages_of(nesting)
        self._checks.require()
        used = self._checks.sizes_in(tuple(each for stage in stages for each in (*stage.axes, *stage.indices)))
        variables = tuple(sorted(used, key=lambda each: (each.name, each.serial)))
        written = Kernel(tuple(stages), tuple(buffers), variables, title=title)
        kernel, sizes = resized(written, tuple(each.index for each in variables), [lengths[each] for each in buffers])
        if not sizes:  # Checks that the target has room for it. With run-time sizes, that waits until it is compiled.
            try:
                apply_opts(kernel, (), self._target)
            except KernelOptError as error:
                raise KernelError(str(error).replace(" with the opts []", "")) from None
        return kernel, tuple(each.index for each in sizes)


def _without_guards(guards: Guards, expr: Expr) -> Expr:
    if not isinstance(expr, Load):
        return expr
    return load(expr.storage, expr.address, (guard for guard in expr.guards if guard not in guards))
