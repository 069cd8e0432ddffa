"""The nest interpreter behind DEV=SIM. It runs any target's nest, and refuses races and stray accesses.

Values are NumPy arrays that broadcast to (tasks, threads, register copies, lanes). Tasks and threads advance in step,
which is one of the orders that a device might choose. The ledgers prove that any other gives the same result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.reference.elementwise import FUNCTIONS, apply_elementwise, widened
from treadle.backends.reference.races import CopiesUnderWay, Ledger
from treadle.backends.reference.units import dot_product, warp_product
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
from treadle.kernel.ir.stages import COPIES, Axis, Store, expressions_of, of_type, points, volume
from treadle.planner.tasks import is_fault_record
from treadle.support.errors import VerificationError, verify
from treadle.support.memory import Array
from treadle.targets.target import WARP

BATCH_ELEMENTS = 1 << 22
"""About how many elements of scratch the tasks that run together may have."""
_SMALLEST_TASK = 1 << 10
"""The elements that stand for a task's temporary values."""
_TASK, _THREAD, _COPY, _LANE = range(4)

Counters = dict[Symbol, Any]


def _along(dimension: int, values: Array) -> Array:
    """A vector as an array of the four dimensions, which varies along one."""
    return values.reshape([len(values) if each == dimension else 1 for each in range(4)])


def _spread(dimension: int, axes: Sequence[Axis]) -> Counters:
    """Every point of `axes`, in row-major order along one dimension."""
    grid = np.indices([axis.size for axis in axes])
    return {axis.symbol: _along(dimension, counter.ravel()) for axis, counter in zip(axes, grid)}


def _where_live(live: Any, *arrays: Any) -> list[Array]:
    """Each array's elements at the points where `live` holds, as vectors of one length."""
    mask, *whole = np.broadcast_arrays(live, *arrays)
    return [each[mask] for each in whole]


def _garbage(storage: Storage, owners: int) -> Array:
    """Values that spoil a result, and that are far out of range as an index."""
    dtype = storage.dtype
    value = math.nan if dtype.is_float else dtype.convert(0x5B5B5B5B5B5B5B5B)
    return np.full(owners * storage.size, value, dtype.numpy)


@dataclass
class _WatchedArray:
    """A buffer's elements, and its ledgers for races between tasks and between threads.

    Buffers that overlap share ledgers. In those, this one begins at `start`, and each element takes `width` places.
    """

    elements: Array
    tasks: Ledger | None = None
    threads: Ledger | None = None
    start: int = 0
    width: int = 1
    arriving: CopiesUnderWay | None = None


def _overlapping(arrays: dict[Storage, Array]) -> Iterator[list[Storage]]:
    """The buffers, in groups that share memory, each in the order of its addresses."""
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
        """The results of matrix instructions, by their operands. Each `Fragment` is one register of those."""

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
        self.nest, self.block_size = nest, nest.block_size
        self.counters: Counters = dict(zip(nest.variables, values))
        self.extents = [max(evaluate(axis.extent, self.counters), 0) for axis in nest.threads]
        written = written_in(nest.body)
        self.scratch = [storage for storage in written if storage.space is not Space.GLOBAL]
        self.recipes: dict[int, _Recipe] = {}
        self.memories: dict[Storage, _WatchedArray] = {}
        self.regions = {storage: storage for storage in self.scratch}
        """For each buffer, one that stands for all those that overlap it."""
        buffers = {storage: array[: storage.size] for storage, array in zip(nest.buffers, arrays)}
        for group in _overlapping(buffers):
            # Every thread writes to a fault record, and it does not matter which is last.
            is_watched = any(each in written and not is_fault_record(each) for each in group)
            self._add_region({each: buffers[each] for each in group}, is_watched)

    def _add_region(self, arrays: dict[Storage, Array], is_watched: bool) -> None:
        """Adds buffers that overlap. A place in their ledgers is as wide as the narrowest of their elements."""
        first = next(iter(arrays))
        origin, place_bytes = arrays[first].ctypes.data, min(each.dtype.itemsize for each in arrays)
        size = max(array.ctypes.data + array.nbytes - origin for array in arrays.values()) // place_bytes
        tasks = Ledger(size) if is_watched and math.prod(self.extents) > 1 else None
        threads = Ledger(size) if is_watched and self.block_size > 1 else None
        for storage, array in arrays.items():
            start, width = (array.ctypes.data - origin) // place_bytes, storage.dtype.itemsize // place_bytes
            self.memories[storage] = _WatchedArray(array, tasks, threads, start, width)
            self.regions[storage] = first

    def _copies_per_task(self, storage: Storage) -> int:
        return 1 if storage.space is Space.LOCAL else self.block_size

    def run(self) -> None:
        task_elements = _SMALLEST_TASK + sum(each.size * self._copies_per_task(each) for each in self.scratch)
        batch, total = max(BATCH_ELEMENTS // task_elements, 1), math.prod(self.extents)
        for first in range(0, total, batch):
            self._run_batch(np.arange(first, min(first + batch, total)))

    def _run_batch(self, numbers: Array) -> None:
        """Runs the tasks of these numbers together. Below, a task is a position among them."""
        self.numbers, self.grid = numbers, np.unravel_index(numbers, self.extents or [1])
        self.epochs, self.groups = np.zeros_like(numbers), np.zeros_like(numbers)
        """For each task, the barriers that it has passed, and the groups of copies that it has committed."""
        for storage in self.scratch:
            elements = _garbage(storage, len(numbers) * self._copies_per_task(storage))
            is_shared = storage.space is Space.LOCAL and self.block_size > 1
            self.memories[storage] = _WatchedArray(elements, threads=Ledger(len(elements)) if is_shared else None)
        self.block(self.nest.body, np.arange(len(numbers)))
        is_waiting = any(each.arriving and each.arriving.are_under_way(...).any() for each in self.memories.values())
        verify(not is_waiting, "the kernel ends with copies under way")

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
            if memory.arriving:
                places = tasks[:, None] * storage.size + np.arange(storage.size)
                places, threads = memory.arriving.finish(places, self.groups[tasks, None] - pending)
                if memory.threads:
                    memory.threads.record(places, threads, True, self.epochs[places // storage.size])

    def _recipe(self, assign: Assign) -> _Recipe:
        """Copies run together along the axes that give each its own elements, in every buffer that is stored to."""
        copies, lanes = of_type(assign.tile, *COPIES), [assign.lane] if assign.lane else []
        threads, roots = assign.threads, expressions_of(assign.stores)
        count = volume(threads)
        verify(count <= self.block_size, f"a statement has {count} threads, in a block of {self.block_size}")
        accesses: list[Load | Store] = [*loads(roots), *assign.stores]

        def place(access: Load | Store) -> tuple[int, int, Index]:
            memory = self.memories[access.storage]
            return memory.start, memory.width, access.address

        together = copies
        for storage, address, _ in assign.stores:
            places = {place(each) for each in accesses if self.regions[each.storage] is self.regions[storage]}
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
        if id(assign) not in self.recipes:
            self.recipes[id(assign)] = self._recipe(assign)
        recipe = self.recipes[id(assign)]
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
                    memory.arriving = memory.arriving or CopiesUnderWay(len(memory.elements))
                    memory.arriving.start(*_where_live(live, places, crew.threads, self.groups[crew.tasks]))

    def evaluate(self, order: Sequence[Expr], point: _ArrayPoint, crew: _Crew) -> _ArrayPoint:
        for expr in order:
            point.values[expr] = np.asarray(self._value(expr, point, crew), expr.dtype.numpy)
        return point

    def _value(self, expr: Expr, point: _ArrayPoint, crew: _Crew) -> Any:
        match expr:
            case Dot(unit=unit):
                return dot_product(unit, *(point.values[operand] for operand in expr.operands))
            case Apply():
                operands = [point.values[operand] for operand in expr.operands]
                return apply_elementwise(expr.op, expr.operands[0].dtype, expr.dtype, operands)
            case Load():
                return self._load(expr, point, crew)
            case Const(constant=constant):
                return constant.value
            case IndexValue(index=index):
                return point.index(index)
            case Holds(guards=guards):
                return point.holds(guards)
            case Shuffle(value=value, mask=mask):
                return self._by_thread(point.values[value], crew).take(crew.threads.ravel() ^ mask, _THREAD)
            case Fragment(number=number):
                if expr.operands not in point.products:
                    held = np.broadcast_arrays(*(self._by_thread(point.values[each], crew) for each in expr.operands))
                    point.products[expr.operands] = warp_product(expr.unit, held, _THREAD)
                return point.products[expr.operands][number]
        assert isinstance(expr, Reduce)
        combine: Any = FUNCTIONS[expr.combine]
        term, _ = np.broadcast_arrays(widened(point.values[expr.term]), _along(_LANE, np.arange(crew.lanes)))
        return combine.reduce(term, _LANE, term.dtype, keepdims=True)

    def _load(self, load: Load, point: _ArrayPoint, crew: _Crew) -> Any:
        live, zero = point.holds(load.guards, crew.live), np.zeros((), load.dtype.numpy)
        if not live.any():
            return zero
        places = self.locate(load.storage, point.index(load.address), crew._replace(live=live), is_write=False)
        values = self.memories[load.storage].elements[places]
        return np.where(live, values, zero) if live.ndim else values

    @staticmethod
    def _by_thread(values: Array, crew: _Crew) -> Array:
        verify(crew.live.all() and crew.threads.size % WARP == 0, "an exchange between threads needs whole warps")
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
        if memory.arriving and (memory.arriving.are_under_way(places) & crew.live).any():
            raise VerificationError(
                f"a race: the kernel {verb} an element of {storage} while a copy to it is under way"
            )
        if memory.tasks or memory.threads:
            self._record(storage, places, address, crew, is_write)
        return places

    def _record(self, storage: Storage, places: Any, address: Any, crew: _Crew, is_write: bool) -> None:
        """Enters an access in the buffer's ledgers, and raises if it races with another."""
        memory, verb = self.memories[storage], "writes" if is_write else "reads"
        touched, elements, tasks, threads = _where_live(crew.live, places, address, crew.tasks, crew.threads)
        for part in range(memory.width):
            entries = memory.start + touched * memory.width + part
            if memory.tasks and (race := memory.tasks.record(entries, self.numbers[tasks], is_write)):
                raise VerificationError(
                    f"a race: task {self.numbers[tasks[race.position]]} {verb} element {elements[race.position]} of "
                    f"{storage}, which another task {race.other_access}"
                )
            # Only elements of one task can be written, so it does no harm that tasks share this ledger.
            if memory.threads and (race := memory.threads.record(entries, threads, is_write, self.epochs[tasks])):
                raise VerificationError(
                    f"a race: thread {threads[race.position]} {verb} element {elements[race.position]} of "
                    f"{storage}, which another thread {race.other_access}, with no barrier between"
                )


def simulate(nest: Nest, arrays: Sequence[Array], values: Sequence[int]) -> None:
    """Runs `nest` on one flat array for each of its buffers, which may overlap, and one value for each variable."""
    with np.errstate(all="ignore"):
        _Simulator(nest, arrays, values).run()
