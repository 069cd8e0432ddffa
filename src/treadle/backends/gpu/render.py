"""A nest in a GPU's language: the program of one thread, with its register copies and lanes unrolled."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from treadle.backends.gpu.access import Location, is_in_memory
from treadle.backends.gpu.c.memory import CMemory
from treadle.backends.gpu.c.warps import matrix_load, multiplied, packed
from treadle.backends.gpu.dialect import Dialect
from treadle.backends.gpu.indices import Indices, in_lowest_terms, index_type
from treadle.backends.gpu.routines import Routines
from treadle.backends.gpu.writer import value_type
from treadle.ir.dtype import dtypes
from treadle.ir.index import Index, Symbol, substitute, symbols
from treadle.ir.ops import Op
from treadle.ir.shape import unflatten
from treadle.kernel.ir.expression import (
    Apply,
    Const,
    Expr,
    Fragment,
    Guards,
    Holds,
    IndexValue,
    Load,
    Reduce,
    Shuffle,
    Storage,
    const,
    lookups,
    never_hold,
    readers_of,
    walk,
)
from treadle.kernel.ir.nest import Assign, Barrier, Block, Commit, For, If, Nest, Wait, written_in
from treadle.kernel.ir.routines import RoutineCall
from treadle.kernel.ir.stages import COPIES, expressions_of, of_type, points, volume
from treadle.kernel.lower.legalise import legaliser
from treadle.kernel.lower.soft_float.rewriting import with_float64_as_words
from treadle.support.traversal import postorder
from treadle.targets.matrix_units import MatrixUnit
from treadle.targets.target import Target


def _identifier(number: int, storage: Storage) -> str:
    return f"m{number}_{re.sub('[^a-zA-Z0-9]', '', storage.name)}"


def _factors(fragment: Fragment) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    middle = fragment.unit.left.elements
    return fragment.operands[:middle], fragment.operands[middle : middle + fragment.unit.right.elements]


def _is_direct(expr: Expr) -> bool:
    """A load from memory whose address needs no other value."""
    return isinstance(expr, Load) and is_in_memory(expr.storage) and not expr.operands


def _needed_first(expr: Expr) -> Sequence[Expr]:
    """The operands to evaluate before `expr`. A matrix unit loads its own factors, since it may load them whole."""
    if not isinstance(expr, Fragment):
        return expr.operands
    left, right = _factors(expr)
    factors = left + right
    return [*(each for each in factors if not _is_direct(each)), *expr.operands[len(factors) :]]


class _LanePoint:
    """One lane of one register copy. `values` names the expressions that have been evaluated there."""

    def __init__(self, indices: Indices, counters: dict[Symbol, Index]) -> None:
        self.indices, self.counters = indices, counters
        self.values: dict[Expr, str] = {}
        self.live: Guards = ()
        """The statement's guards at this point."""

    def fixed(self, index: Index) -> Index:
        """`index` at this point, with the values that it looks up in place."""
        found = {each: self.indices.named(self.values[each.value], *each.bounds, "i64") for each in lookups([index])}
        return substitute(index, {**self.counters, **found} if found else self.counters)

    def guards(self, guards: Guards) -> Guards:
        return in_lowest_terms(map(self.fixed, guards))

    def access(self, load: Load) -> Location:
        """Where the statement's guards fail, memory is not touched."""
        address = self.fixed(load.address)
        guards = self.guards(load.guards)
        if is_in_memory(load.storage) or not load.storage.contains(address):
            guards += self.live
        return Location.of(load.storage, address, in_lowest_terms(guards))


@dataclass
class _Statement:
    """What is known while one `Assign` is rendered."""

    thread: Index = 0
    written: set[Storage] = field(default_factory=set)
    changing: Collection[Expr] = ()
    """The expressions that read a written buffer, whose values cannot be reused."""
    known: dict[Hashable, str] = field(default_factory=dict)
    """The values so far, by the expression and all of a point that it depends on."""
    factors: dict[tuple[Location, ...], str] = field(default_factory=dict)
    """The matrix units' operands that have been loaded."""


class Renderer:
    def __init__(self, nest: Nest, target: Target, dialect: Dialect) -> None:
        if not target.has_float64:
            nest = with_float64_as_words(nest)
        self.nest, self.dialect, self.target = nest, dialect, target
        storages = dict.fromkeys([*nest.buffers, *written_in(nest.body)])
        self.names = {storage: _identifier(number, storage) for number, storage in enumerate(storages)}
        self.memory = dialect.memory(nest, self.names)
        self.indices, self.writer = self.memory.indices, self.memory.writer
        self.legalise, self.routines = legaliser(target), Routines(self.writer, dialect)
        self.statement = _Statement()

    def source(self) -> str:
        nest, writer, dialect = self.nest, self.writer, self.dialect
        for number, variable in enumerate(nest.variables):
            self.indices.bind(variable, self.indices.narrowed(f"variable{number}", index_type(variable.index)))
        writer.line(writer.declaration("i32", "thread", dialect.thread))
        for storage in self.names:
            if not is_in_memory(storage):
                self.memory.declare(storage)
        is_repeated = volume(nest.threads) > self.target.most_blocks
        with self.indices.tasks(nest.threads, is_repeated):
            self.block(nest.body)
            if nest.scratch_bytes and nest.block_size > 1 and is_repeated:
                writer.line(dialect.barrier)  # The block's next task uses the same shared memory.
        return dialect.source(nest, self.memory)

    def block(self, block: Block) -> None:
        for statement in block:
            match statement:
                case Assign():
                    self.assign(statement)
                case Barrier():
                    self.writer.line(self.dialect.barrier)
                case Commit() if self.target.has_asynchronous_copies:
                    self.writer.line(self.dialect.commit)
                case Wait(pending) if self.target.has_asynchronous_copies:
                    self.writer.line(self.dialect.wait.format(pending))
                case For():
                    self.loop(statement)
                case If(guards, then, otherwise):
                    point = self.uniform([each.value for each in lookups(guards)])
                    with self.writer.provided(self.indices.condition(point.guards(guards)) or self.dialect.always):
                        self.block(then)
                    if otherwise:
                        with self.writer.scope("else"):
                            self.block(otherwise)

    def uniform(self, roots: Sequence[Expr]) -> _LanePoint:
        """Evaluates expressions that stand outside any tile."""
        point = _LanePoint(self.indices, {})
        for expr in walk(map(self.legalise, roots)):
            point.values[expr] = self.value(expr, point, [point])
        point.values |= {root: point.values[self.legalise(root)] for root in roots}
        self.memory.end_statement()
        return point

    def loop(self, loop: For) -> None:
        size = max(loop.axis.size, 1)
        kind, counter = index_type(size), self.writer.fresh("counter")

        def bound(end: Expr) -> str | int:
            if isinstance(end, IndexValue) and isinstance(end.index, int):
                return end.index
            clamped = end.apply(Op.MAX, 0).apply(Op.MIN, size)
            return self.writer.let(kind, self.indices.narrowed(self.uniform([clamped]).values[clamped], kind))

        with self.writer.scope(self.indices.loop(counter, kind, bound(loop.start), bound(loop.stop))):
            self.indices.names[loop.axis.symbol] = counter
            self.block(loop.body)

    def value(self, expr: Expr, point: _LanePoint, lanes: Sequence[_LanePoint]) -> str:
        """The value of `expr`, whose operands have theirs on all the lanes."""
        dialect, dtype = self.dialect, expr.dtype
        let = functools.partial(self.writer.let, value_type(dtype))
        match expr:
            case Apply():
                return let(dialect.operation(self.writer, expr, [point.values[each] for each in expr.operands]))
            case RoutineCall(routine=routine):
                return let(self.routines.call(routine, [point.values[each] for each in expr.operands]))
            case Const(constant=constant):
                return dialect.literal(self.writer, constant)
            case Load():
                access = point.access(expr)
                if never_hold(access.guards):
                    return self.value(const(0, dtype), point, lanes)
                return self.memory.load(access)
            case IndexValue(index=index):
                return let(self.indices.widened(point.fixed(index)))
            case Holds(guards=guards):
                return self.indices.condition(point.guards(guards)) or self.value(const(1, dtypes.bool), point, lanes)
            case Shuffle(value=value, mask=mask):
                return dialect.shuffled(self.writer, point.values[value], dtype, mask)
            case Fragment(unit=unit, number=number):
                left, right = (self.factor(unit, elements, point) for elements in _factors(expr))
                sums = [point.values[each] for each in expr.operands[-unit.sums.elements :]]
                return f"{multiplied(self.writer, unit, left, right, sums)}.at[{number}]"
        assert isinstance(expr, Reduce)
        return self.across_lanes(expr, lanes)

    def across_lanes(self, reduction: Reduce, lanes: Sequence[_LanePoint]) -> str:
        """Combines the lanes' terms in pairs, as a balanced tree."""
        merging = Apply(reduction.combine, reduction.dtype, (reduction.term, reduction.term))
        parts = [lane.values[reduction.term] for lane in lanes]
        while len(parts) > 1:
            merged = self.dialect.operation(self.writer, merging, parts[:2])
            parts = [*parts[2:], self.writer.let(value_type(reduction.dtype), merged)]
        return parts[0]

    def factor(self, unit: MatrixUnit, elements: Sequence[Expr], point: _LanePoint) -> str:
        """One operand of a matrix unit. Its elements are loaded by one instruction where their layout allows it."""

        def one_by_one() -> str:
            values = [self.value(each, point, [point]) if _is_direct(each) else point.values[each] for each in elements]
            return packed(self.writer, unit, values)

        statement = self.statement
        accesses = tuple(point.access(each) for each in elements if isinstance(each, Load) and _is_direct(each))
        if len(accesses) < len(elements) or any(each.storage in statement.written for each in accesses):
            return one_by_one()
        if accesses not in statement.factors:
            assert isinstance(self.memory, CMemory)
            statement.factors[accesses] = matrix_load(self.memory, accesses, statement.thread) or one_by_one()
        return statement.factors[accesses]

    def assign(self, assign: Assign) -> None:
        """Guards that are the same for the thread's whole tile become a branch, and the others mask its accesses."""
        sizes = [axis.size for axis in assign.threads]
        count = math.prod(sizes)
        thread = self.indices.named("thread", 0, count - 1)
        self.statement = _Statement(thread, {store.storage for store in assign.stores})
        threads: dict[Symbol, Index] = {axis.symbol: at for axis, at in zip(assign.threads, unflatten(thread, sizes))}
        own = {axis.symbol for axis in assign.tile if axis not in assign.threads}
        common = tuple(guard for guard in assign.guards if own.isdisjoint(symbols(guard)) and not lookups([guard]))
        with (
            self.writer.provided(f"thread < {count}" if count < self.nest.block_size else ""),
            self.writer.provided(self.indices.condition(_LanePoint(self.indices, threads).guards(common))),
        ):
            self.tile(assign, threads, tuple(guard for guard in assign.guards if guard not in common))
            self.memory.end_statement()

    def evaluate(self, exprs: Sequence[Expr], lanes: Sequence[_LanePoint]) -> None:
        """Evaluates `exprs` on the lanes of one copy. Points that an expression cannot tell apart share its value."""
        known, changing = self.statement.known, self.statement.changing
        for expr, point in itertools.product(exprs, lanes):
            key = (expr, point.live, *(point.counters.get(symbol) for symbol in expr.symbols))
            if expr in changing or key not in known:
                known[key] = self.value(expr, point, lanes)
            point.values[expr] = known[key]

    def announce_loads(self, exprs: Sequence[Expr], copies: Sequence[Sequence[_LanePoint]], guards: Guards) -> None:
        """Tells the memory what all the copies will read, so that it can load neighbours together."""
        direct = [each for each in exprs if isinstance(each, Load) and _is_direct(each)]
        for point in itertools.chain(*copies):
            point.live = point.guards(guards)
            self.memory.wanted.update(map(point.access, direct))

    def tile(self, assign: Assign, threads: dict[Symbol, Index], guards: Guards) -> None:
        """Unrolls a thread's register copies and lanes. `guards` are those that differ among them."""
        stores, guards = [store.rewritten(self.legalise) for store in assign.stores], self.legalise.guards(guards)
        for_guards, for_stores = walk(each.value for each in lookups(guards)), walk(expressions_of(stores))
        self.statement.changing = readers_of(self.statement.written, for_guards + for_stores)
        lane_points = list(points([assign.lane] if assign.lane else []))
        copies = [
            [_LanePoint(self.indices, {**threads, **copy, **lane}) for lane in lane_points]
            for copy in points(of_type(assign.tile, *COPIES))
        ]
        order = postorder(expressions_of(stores), _needed_first)
        if is_asynchronous := assign.is_asynchronous and self.target.has_asynchronous_copies:
            order.remove(stores[0].value)  # The copied value never passes through a register.
        if not for_guards:
            self.announce_loads(for_stores, copies, guards)
        sources: dict[Location, Location] = {}
        for lanes in copies:
            if for_guards:
                self.evaluate(for_guards, lanes)
                for point in lanes:
                    point.live = point.guards(guards)
            if not (live := [point for point in lanes if not never_hold(point.live)]):
                continue
            self.evaluate(order, lanes)
            for (storage, address, value), point in itertools.product(stores, live):
                place = Location.of(storage, point.fixed(address), point.live)
                if not is_asynchronous:
                    self.memory.store(place, point.values[value])
                elif isinstance(value, Load) and not never_hold((source := point.access(value)).guards):
                    sources[place] = source
                else:
                    self.memory.store(place, self.value(const(0, value.dtype), point, lanes))
        self.memory.copy(sources)


def render(nest: Nest, target: Target, dialect: Dialect) -> str:
    """Source that defines the kernel `SYMBOL`, for blocks of `nest.block_size` threads: one a task, up to the limit."""
    return Renderer(nest, target, dialect).source()
