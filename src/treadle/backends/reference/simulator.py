"""The nest interpreter behind DEV=SIM. It runs any target's nest, and refuses races and stray accesses.

Values are NumPy arrays that broadcast to (tasks, threads, register copies, lanes). Tasks and threads advance in step,
which is one of the orders that a device might choose. The ledgers prove that any other gives the same result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.reference.elementwise import FUNCTIONS, apply_elementwise, widened
from treadle.backends.reference.races import Flights, Ledger
from treadle.ir.index import Index, Symbol, evaluate, stride
from treadle.kernel.ir.expression import (
    Apply,
    Const,
    Dot,
    Expr,
    Fragment,
    Guards,
    Holds,
    IndexValue,
    Load,
    Reduce,
    Shuffle,
    Space,
    Storage,
    loads,
    lookups,
    walk,
)
from treadle.kernel.ir.footprints import on_arrays
from treadle.kernel.ir.nest import Assign, Barrier, Block, Commit, For, If, Nest, Wait, written_in
from treadle.kernel.ir.stages import COPIES, Axis, expressions_of, of_type, points, volume
from treadle.support.errors import VerificationError, verify
from treadle.support.memory import Array
from treadle.targets.dot_units import DotUnit
from treadle.targets.matrix_units import Layout, MatrixUnit

BATCH_ELEMENTS = 1 << 22
"""About how many elements of scratch the tasks that run together may have."""
_SMALLEST_TASK = 1 << 10
"""The elements that stand for a task's temporary values."""
_TASK, _THREAD, _COPY, _LANE = range(4)

Counters = dict[Symbol, Any]


def _along(dimension: int, values: Array) -> Array:
    return values.reshape([len(values) if each == dimension else 1 for each in range(4)])


def _spread(dimension: int, axes: Sequence[Axis]) -> Counters:
    """Every point of `axes`, in row-major order along one dimension."""
    grid = np.indices([axis.size for axis in axes])
    return {axis.symbol: _along(dimension, counter.ravel()) for axis, counter in zip(axes, grid)}


def _garbage(storage: Storage, owners: int) -> Array:
    """Values that spoil a result, and that are far out of range as an index."""
    dtype = storage.dtype
    value = math.nan if dtype.is_float else dtype.convert(0x5B5B5B5B5B5B5B5B)
    return np.full(owners * storage.size, value, dtype.numpy)


@dataclass
class _WatchedArray:
    """A buffer's elements. Buffers that overlap share ledgers, in which an element is `width` places from `start`."""

    elements: Array
    tasks: Ledger | None = None
    threads: Ledger | None = None
    start: int = 0
    width: int = 1
    flights: Flights | None = None


def _overlapping(arrays: dict[Storage, Array]) -> Iterator[list[Storage]]:
    group: list[Storage] = []
    end = 0
    for storage, array in sorted(arrays.items(), key=lambda pair: pair[1].ctypes.data):
        if group and array.ctypes.data >= end:
            yield group
            group = []
        group.append(storage)
        end = max(end, array.ctypes.data + array.nbytes)
    if group:
        yield group


def _is_one_to_one(address: Index, axes: Sequence[Axis]) -> bool:
    """Whether the points of those `axes` that `address` uses provably have different addresses."""
    steps = [(stride(address, axis.symbol), axis.size) for axis in axes]
    reach = 0
    for step, size in sorted((abs(step), size) for step, size in steps if step and size > 1):
        if step <= reach:
            return False
        reach += step * (size - 1)
    return all(step is not None for step, _ in steps)


@functools.cache
def _coordinates(layout: Layout, dimensions: str) -> Any:
    """The index, into matrices with these last dimensions, of where each register of each lane lies."""
    lanes, registers = range(1 << len(layout.lanes)), range(layout.elements)
    return ..., *(
        np.array([[layout.coordinate(each, lane, register) for register in registers] for lane in lanes])
        for each in dimensions
    )


def _multiplied(unit: MatrixUnit, operands: Sequence[Array]) -> list[Array]:
    """Assembles each warp's matrices from its threads' registers, and hands the result out again."""
    held = np.moveaxis(np.stack([each.astype(unit.sum_dtype.numpy) for each in operands], -1), _THREAD, -2)
    held = held.reshape(*held.shape[:-2], -1, 1 << len(unit.sums.lanes), len(operands))
    matrices = []
    for layout, dimensions in ((unit.left, "mk"), (unit.right, "kn"), (unit.sums, "mn")):
        own, held = np.split(held, [layout.elements], -1)
        if unit.mantissa and dimensions != "mn":
            dropped = 23 - unit.mantissa
            rounded = (own.view(np.uint32) + (1 << (dropped - 1))) >> dropped << dropped
            own = np.where(np.isfinite(own), rounded.view(np.float32), own)
        wide = np.float64 if unit.sum_dtype.is_float else np.int64
        matrices.append(np.empty((*own.shape[:-2], *map(unit.size, dimensions)), wide))
        matrices[-1][_coordinates(layout, dimensions)] = own
    result = (matrices[0] @ matrices[1] + matrices[2])[_coordinates(unit.sums, "mn")]
    result = np.moveaxis(result.reshape(*result.shape[:-3], -1, unit.sums.elements), -2, _THREAD)
    return list(np.moveaxis(result, -1, 0))


def _dot_product(unit: DotUnit, left: Array, right: Array, sums: Array) -> Array:
    """As the instruction computes it: with its saturation, and for floats with subnormal numbers taken as zero."""

    def flushed(values: Array) -> Array:
        return np.where(abs(values) < np.finfo(np.float32).tiny, 0, values) if unit.sums.is_float else values

    fields = [np.array(left)[..., None].view(unit.left.numpy), np.array(right)[..., None].view(unit.right.numpy)]
    first, second = (flushed(each.astype(np.float64 if unit.sums.is_float else np.int64)) for each in fields)
    products = first * second
    pairs = products[..., ::2] + products[..., 1::2]
    if unit.greatest_pair:
        pairs = pairs.clip(-unit.greatest_pair - 1, unit.greatest_pair)
    return flushed(sums + pairs.sum(-1)).astype(unit.sums.numpy)


class _Recipe(NamedTuple):
    """How to run an `Assign`: once for each point of `in_turn`, on all the points of `counters` at once."""

    in_turn: list[Axis]
    counters: Counters
    threads: Array
    for_guards: list[Expr]
    for_stores: list[Expr]


class _ArrayPoint:
    """Indices at some values of the counters. `values` has those, and the expressions evaluated there."""

    def __init__(self, counters: Counters) -> None:
        self.values: dict[Any, Any] = dict(counters)
        self.products: dict[tuple[Expr, ...], list[Array]] = {}

    def index(self, index: Index) -> Any:
        return on_arrays(index, self.values)

    def holds(self, guards: Guards, given: Any = np.True_) -> Any:
        for guard in guards:
            given = given & (self.index(guard) >= 0)
        return given


class _Crew(NamedTuple):
    """Who runs a statement: some tasks of the batch, their threads and lanes, and where its guards hold."""

    tasks: Array
    threads: Array = _along(_THREAD, np.arange(1))
    lanes: int = 1
    live: Any = np.True_


class _Simulator:
    def __init__(self, nest: Nest, arrays: Sequence[Array], values: Sequence[int]) -> None:
        self.nest, self.block_size, written = nest, nest.block_size, written_in(nest.body)
        self.counters: Counters = dict(zip(nest.variables, values))
        self.extents = [max(evaluate(axis.extent, self.counters), 0) for axis in nest.threads]
        self.scratch = [storage for storage in written if storage.space is not Space.GLOBAL]
        self.recipes: dict[int, _Recipe] = {}
        self.memories: dict[Storage, _WatchedArray] = {}
        self.regions = {storage: storage for storage in self.scratch}
        """One buffer that stands for all those that overlap."""
        cut = {storage: array[: storage.size] for storage, array in zip(nest.buffers, arrays)}
        for group in _overlapping(cut):
            is_watched = any(each in written and not each.name.startswith("fault") for each in group)
            first, unit = cut[group[0]].ctypes.data, min(each.dtype.itemsize for each in group)
            size = max(cut[each].ctypes.data + cut[each].nbytes - first for each in group) // unit
            tasks = Ledger(size) if is_watched and math.prod(self.extents) > 1 else None
            threads = Ledger(size) if is_watched and self.block_size > 1 else None
            for each in group:
                start, width = (cut[each].ctypes.data - first) // unit, each.dtype.itemsize // unit
                self.memories[each] = _WatchedArray(cut[each], tasks, threads, start, width)
                self.regions[each] = group[0]

    def run(self) -> None:
        owners = {storage: 1 if storage.space is Space.LOCAL else self.block_size for storage in self.scratch}
        batch = max(BATCH_ELEMENTS // sum((each.size * count for each, count in owners.items()), _SMALLEST_TASK), 1)
        total = math.prod(self.extents)
        for first in range(0, total, batch):
            self.numbers = np.arange(first, min(first + batch, total))
            self.grid = np.unravel_index(self.numbers, self.extents or [1])
            self.epochs, self.groups = np.zeros_like(self.numbers), np.zeros_like(self.numbers)
            for storage, count in owners.items():
                elements = _garbage(storage, len(self.numbers) * count)
                is_shared = storage.space is Space.LOCAL and self.block_size > 1
                self.memories[storage] = _WatchedArray(elements, threads=Ledger(len(elements)) if is_shared else None)
            self.block(self.nest.body, np.arange(len(self.numbers)))
            is_flying = any(each.flights and each.flights.are_under_way(...).any() for each in self.memories.values())
            verify(not is_flying, "the kernel ends with copies under way")

    def block(self, block: Block, tasks: Array) -> None:
        """Runs `block` in some `tasks` of the batch."""
        if not len(tasks):
            return
        crew = _Crew(_along(_TASK, tasks))
        counters = self.counters | {axis.symbol: at[crew.tasks] for axis, at in zip(self.nest.threads, self.grid)}
        for statement in block:
            match statement:
                case Assign():
                    self.assign(statement, counters, crew)
                case Barrier():
                    self.epochs[tasks] += 1
                case Commit():
                    self.groups[tasks] += 1
                case Wait(pending):
                    self.wait(tasks, pending)
                case If(guards, then, otherwise):
                    point = self.evaluate(walk(each.value for each in lookups(guards)), _ArrayPoint(counters), crew)
                    is_taken = np.broadcast_to(np.ravel(point.holds(guards)), tasks.shape)
                    self.block(then, tasks[is_taken])
                    self.block(otherwise, tasks[~is_taken])
                case For(axis, start, stop, body):
                    values = self.evaluate(walk([start, stop]), _ArrayPoint(counters), crew).values
                    starts, stops = (np.broadcast_to(np.ravel(values[end]), tasks.shape) for end in (start, stop))
                    for counter in range(starts.min(), stops.max()):
                        self.counters[axis.symbol] = counter
                        self.block(body, tasks[(starts <= counter) & (counter < stops)])

    def wait(self, tasks: Array, pending: int) -> None:
        """A copy counts as written when it starts, and again when it arrives."""
        for storage, memory in self.memories.items():
            if memory.flights:
                places = tasks[:, None] * storage.size + np.arange(storage.size)
                places, threads = memory.flights.land(places, self.groups[tasks, None] - pending)
                if memory.threads:
                    memory.threads.record(places, threads, True, self.epochs[places // storage.size])

    def _recipe(self, assign: Assign) -> _Recipe:
        """Copies run together along the axes that give each its own elements, in every buffer that is stored to."""
        copies, lanes = of_type(assign.tile, *COPIES), [assign.lane] if assign.lane else []
        threads, roots = assign.threads, expressions_of(assign.stores)
        count = volume(threads)
        verify(count <= self.block_size, f"a statement has {count} threads, in a block of {self.block_size}")
        accesses = [(each.storage, each.address) for each in loads(roots)] + [each[:2] for each in assign.stores]

        def place(storage: Storage, address: Index) -> tuple[int, int, Index]:
            return self.memories[storage].start, self.memories[storage].width, address

        together = copies
        for storage, address, _ in assign.stores:
            places = {place(*each) for each in accesses if self.regions[each[0]] is self.regions[storage]}
            is_separate = len(places) == 1 and _is_one_to_one(address, copies + lanes)
            together = [axis for axis in together if is_separate and stride(address, axis.symbol)]
        return _Recipe(
            [axis for axis in copies if axis not in together],
            _spread(_THREAD, threads) | _spread(_COPY, together) | _spread(_LANE, lanes),
            _along(_THREAD, np.arange(count)),
            walk(each.value for each in lookups(assign.guards)),
            walk(roots),
        )

    def assign(self, assign: Assign, counters: Counters, crew: _Crew) -> None:
        recipe = self.recipes.get(id(assign)) or self.recipes.setdefault(id(assign), self._recipe(assign))
        everyone = _Crew(crew.tasks, recipe.threads, assign.lane.size if assign.lane else 1)
        for copy in points(recipe.in_turn):
            point = self.evaluate(recipe.for_guards, _ArrayPoint(counters | recipe.counters | copy), everyone)
            crew = everyone._replace(live=point.holds(assign.guards))
            if not crew.live.any():
                continue
            self.evaluate(recipe.for_stores, point, crew)
            for storage, address, value in assign.stores:
                places = self.locate(storage, point.index(address), crew, is_write=True)
                places, values, live = np.broadcast_arrays(places, point.values[value], crew.live)
                memory = self.memories[storage]
                memory.elements[places[live]] = values[live]
                if assign.is_asynchronous:
                    memory.flights = memory.flights or Flights(len(memory.elements))
                    columns = np.broadcast_arrays(places, crew.threads, self.groups[crew.tasks], live)
                    memory.flights.start(*(column[columns[-1]] for column in columns[:-1]))

    def evaluate(self, order: Sequence[Expr], point: _ArrayPoint, crew: _Crew) -> _ArrayPoint:
        for expr in order:
            point.values[expr] = np.asarray(self._value(expr, point, crew), expr.dtype.numpy)
        return point

    def _value(self, expr: Expr, point: _ArrayPoint, crew: _Crew) -> Any:
        if isinstance(expr, Dot):
            return _dot_product(expr.unit, *(point.values[operand] for operand in expr.operands))
        if isinstance(expr, Apply):
            operands = [point.values[operand] for operand in expr.operands]
            return apply_elementwise(expr.op, expr.operands[0].dtype, expr.dtype, operands)
        if isinstance(expr, Load):
            live, zero = point.holds(expr.guards, crew.live), np.zeros((), expr.dtype.numpy)
            if not live.any():
                return zero
            places = self.locate(expr.storage, point.index(expr.address), crew._replace(live=live), is_write=False)
            values = self.memories[expr.storage].elements[places]
            return np.where(live, values, zero) if live.ndim else values
        if isinstance(expr, Const):
            return expr.constant.value
        if isinstance(expr, IndexValue):
            return point.index(expr.index)
        if isinstance(expr, Holds):
            return point.holds(expr.guards)
        if isinstance(expr, Shuffle):
            return self._by_thread(point.values[expr.value], crew).take(crew.threads.ravel() ^ expr.mask, _THREAD)
        if isinstance(expr, Fragment):
            if expr.operands not in point.products:
                held = np.broadcast_arrays(*(self._by_thread(point.values[each], crew) for each in expr.operands))
                point.products[expr.operands] = _multiplied(expr.unit, held)
            return point.products[expr.operands][expr.number]
        assert isinstance(expr, Reduce)
        combine: Any = FUNCTIONS[expr.combine]
        term, _ = np.broadcast_arrays(widened(point.values[expr.term]), _along(_LANE, np.arange(crew.lanes)))
        return combine.reduce(term, _LANE, term.dtype, keepdims=True)

    @staticmethod
    def _by_thread(values: Array, crew: _Crew) -> Array:
        verify(crew.live.all() and crew.threads.size % 32 == 0, "an exchange between threads needs whole warps")
        return np.broadcast_arrays(values, crew.threads)[0]

    def locate(self, storage: Storage, address: Any, crew: _Crew, is_write: bool) -> Any:
        """Checks an access, and gives its places among the elements. One that is not live gets a harmless place."""
        memory, verb = self.memories[storage], "writes" if is_write else "reads"
        address = np.where(crew.live, address, 0) if crew.live.ndim else np.asarray(address)
        length = len(memory.elements) if storage.space is Space.GLOBAL else storage.size
        if (is_outside := (address < 0) | (address >= length)).any():
            raise VerificationError(f"the kernel {verb} element {address[is_outside][0]} of {storage}: out of range")
        if storage.space is Space.GLOBAL:
            places = address
        else:
            owner = crew.tasks if storage.space is Space.LOCAL else crew.tasks * self.block_size + crew.threads
            places = owner * storage.size + address
        if memory.flights and (memory.flights.are_under_way(places) & crew.live).any():
            raise VerificationError(
                f"a race: the kernel {verb} an element of {storage} while a copy to it is under way"
            )
        if memory.tasks or memory.threads:
            *columns, live = np.broadcast_arrays(places, address, crew.tasks, crew.threads, crew.live)
            touched, elements, tasks, threads = (column[live] for column in columns)
            for part in range(memory.width):
                units = memory.start + touched * memory.width + part
                if memory.tasks and (race := memory.tasks.record(units, self.numbers[tasks], is_write)):
                    raise VerificationError(
                        f"a race: task {self.numbers[tasks[race[0]]]} {verb} element {elements[race[0]]} of {storage}, "
                        f"which another task {race[1]}"
                    )
                # Only elements of one task can be written, so it does no harm that tasks share this ledger.
                if memory.threads and (race := memory.threads.record(units, threads, is_write, self.epochs[tasks])):
                    raise VerificationError(
                        f"a race: thread {threads[race[0]]} {verb} element {elements[race[0]]} of {storage}, "
                        f"which another thread {race[1]}, with no barrier between"
                    )
        return places


def simulate(nest: Nest, arrays: Sequence[Array], values: Sequence[int]) -> None:
    """Runs `nest` on one flat array for each of its buffers, which may overlap, and one value for each variable."""
    with np.errstate(all="ignore"):
        _Simulator(nest, arrays, values).run()
