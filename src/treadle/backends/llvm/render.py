"""A nest as LLVM IR, with its register copies unrolled and its lanes as explicit vectors."""

from __future__ import annotations

from collections.abc import Hashable

from treadle.backends.llvm.access import ZEROS, VectorMemory, stored_type, transposing_axis, transposing_load_axis
from treadle.backends.llvm.arithmetic import across_lanes, apply_op, literal
from treadle.backends.llvm.builder import FALSE, TRUE, IrBuilder, IrValue
from treadle.backends.llvm.dot_units import (
    CLOSE_TILES,
    OPEN_TILES,
    TILE_SHAPES,
    assign_tiles,
    touches_tiles,
    vector_dot,
)
from treadle.backends.llvm.indices import VectorPoint
from treadle.ir.index import Symbol, low, product
from treadle.kernel.ir.expression import (
    Apply,
    Const,
    Dot,
    Expr,
    Holds,
    IndexValue,
    Load,
    Reduce,
    Space,
    Storage,
    never_hold,
    readers_of,
    walk,
)
from treadle.kernel.ir.nest import Assign, Block, For, If, Nest, written_in
from treadle.kernel.ir.records import field_runs
from treadle.kernel.ir.stages import COPIES, expressions_of, of_type, points
from treadle.kernel.lower.legalise import evaluation_order, legaliser
from treadle.targets.target import Target

SYMBOL = "kernel"
FLOAT_BYTES = 4
STALLING_DEPTH = 8
"""So many dependent steps fill a core's queues before the next copy's first step is reached."""
SIDE_BY_SIDE = 4
"""Copies of such a chain whose steps take turns. That is the latency of a multiply-add."""


class _LlvmRenderer:
    def __init__(self, target: Target) -> None:
        self.target, self.builder = target, IrBuilder()
        self.memory = VectorMemory(self.builder, target)
        self.counters: dict[Symbol, IrValue] = {}
        self.legalise = legaliser(target)
        self.outside_tiles = VectorPoint(self.builder, self.counters, None, {}, {})

    def function(self, nest: Nest) -> str:
        builder = self.builder
        self._bind_buffers_and_variables(nest)
        has_tiles = any(each.space is Space.TILE for each in written_in(nest.body))
        if has_tiles:
            builder.declarations[TILE_SHAPES] = None
            builder.line(OPEN_TILES)
        count = self.outside_tiles.value(product(axis.extent for axis in nest.threads))
        stop = builder.call("llvm.smin", IrValue("%end", "i64"), count)
        with builder.loop("task", IrValue("%start", "i64"), stop, 1, True, written_in(nest.body)) as task:
            self._bind_task(nest, task)
            self.block(nest.body)
        if has_tiles:
            builder.line(CLOSE_TILES)
        lines = [line if line.endswith(":") else f"  {line}" for line in [*builder.scopes[0].lines, f"ret {count}"]]
        header = f"define i64 @{SYMBOL}(ptr %arguments, i64 %start, i64 %end, ptr %scratch) nounwind {{"
        return "\n".join([header, *lines, "}", ZEROS, *builder.declarations, ""])

    def _bind_buffers_and_variables(self, nest: Nest) -> None:
        builder, bases = self.builder, self.memory.bases
        arguments: list[Storage | Symbol] = [*nest.buffers, *nest.variables]
        for number, argument in enumerate(arguments):
            place = builder.emit(f"getelementptr i64, ptr %arguments, i64 {number}", "ptr", 0, ())
            if isinstance(argument, Symbol):
                self.counters[argument] = builder.emit(f"load i64, {place}", "i64", 0, ())
            else:
                bases[argument] = builder.emit(f"load ptr, {place}", "ptr", 0, ())
        for storage, offset in nest.scratch_offsets.items():
            bases[storage] = builder.emit(f"getelementptr i8, ptr %scratch, i64 {offset}", "ptr", 0, ())
        for storage in written_in(nest.body):
            if storage.space is Space.PRIVATE:
                bases[storage] = self.memory.allocate(f"[{storage.size} x {stored_type(storage)}], align 64")

    def _bind_task(self, nest: Nest, task: IrValue) -> None:
        """Takes the number of a task apart into the counters of the threaded axes."""
        for axis in reversed(nest.threads[1:]):
            extent = self.outside_tiles.value(axis.extent)
            self.counters[axis.symbol] = self.builder.binary("urem", task, extent)
            task = self.builder.binary("udiv", task, extent)
        if nest.threads:
            self.counters[nest.threads[0].symbol] = task

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Assign):
                self.assign(statement)
                continue
            written = written_in((statement,))
            self.memory.versions.update(written)
            if isinstance(statement, For):
                self.loop(statement)
            elif isinstance(statement, If):
                self.branch(statement)

    def loop(self, loop: For) -> None:
        values: dict[Expr, IrValue] = {}
        point = VectorPoint(self.builder, self.counters, None, {}, values)
        bounds = [self.legalise(loop.start), self.legalise(loop.stop)]
        for expr in walk(bounds):
            values[expr] = self.value(expr, point)
        is_whole = loop.start is IndexValue(0) and loop.stop is IndexValue(loop.axis.extent)
        may_be_empty = not is_whole or low(loop.axis.extent) < 1
        start, stop = (values[each] for each in bounds)
        written = written_in(loop.body)
        with self.builder.loop(loop.axis.name, start, stop, loop.axis.size - 1, may_be_empty, written) as counter:
            self.counters[loop.axis.symbol] = counter
            self.block(loop.body)

    def branch(self, branch: If) -> None:
        condition = self.outside_tiles.mask(branch.guards) or TRUE
        arms = []
        for block in (branch.then, branch.otherwise):
            with self.builder.arm(written_in(block)) as lines:
                self.block(block)
            arms.append(lines)
        self.builder.branch(condition, *arms)

    def value(self, expr: Expr, point: VectorPoint) -> IrValue:
        """The value of `expr`, whose operands have theirs."""
        operands = [point.values[operand] for operand in expr.operands]
        match expr:
            case Dot(unit=unit):
                return vector_dot(self.builder, unit, operands)
            case Apply(op=op):
                return apply_op(self.builder, op, expr.operands[0].dtype, expr.dtype, operands, self.target)
            case Const(constant=constant):
                return literal(constant)
            case Load():
                return self.memory.load(expr, point)
            case IndexValue(index=index):
                return self.builder.convert("sext", point.value(index), "i64")
            case Holds(guards=guards):
                if never_hold(tuple(map(point.fixed, guards))):
                    return FALSE
                return point.mask(guards) or TRUE
        assert isinstance(expr, Reduce)
        return across_lanes(self.builder, expr.combine, expr.dtype, operands[0], self.target)

    def assign(self, assign: Assign) -> None:
        if touches_tiles(assign):
            assign_tiles(assign, self.memory, self.counters)
        else:
            _Assignment(self, assign).render()


class _Assignment:
    """One statement, for each register copy of its tile."""

    def __init__(self, renderer: _LlvmRenderer, assign: Assign) -> None:
        self._renderer, self._memory, self._assign = renderer, renderer.memory, assign
        self._stores = [store.rewritten(renderer.legalise) for store in assign.stores]
        self._guards = tuple(map(renderer.legalise.index, assign.guards))
        self._copies = of_type(assign.tile, *COPIES)
        self._order = evaluation_order(expressions_of(self._stores))
        self._changing = readers_of({store.storage for store in self._stores}, self._order)
        """What one copy's stores may change for the next."""
        lane = assign.lane
        self._runs = field_runs(self._stores, lane.symbol, lane.size) if lane and not self._guards else []
        """The stores that fill neighbouring fields of one record, and so are transposed together."""
        self._known: dict[Hashable, IrValue] = {}
        self._columns: dict[Hashable, list[IrValue]] = {}
        """The values so far of each store that waits for its neighbours, to be transposed with them."""
        self._prefetched: set[Hashable] = set()

    def render(self) -> None:
        builder, counters, lane = self._renderer.builder, self._renderer.counters, self._assign.lane
        every = (VectorPoint(builder, counters, lane, copy, {}) for copy in points(self._copies))
        live = [point for point in every if not never_hold(tuple(map(point.fixed, self._guards)))]
        count = SIDE_BY_SIDE if len(live) > 1 and self._waits_for_itself() else 1
        for start in range(0, len(live), count):
            batch = live[start : start + count]
            for expr in self._order:
                for point in batch:
                    point.values[expr] = self._evaluate(expr, point)
            for point in batch:
                self._prefetch(point)
                self._store(point)

    def _waits_for_itself(self) -> bool:
        """Whether each copy is one long chain of steps on a single register, and needs no other copy's result."""
        lane, depths = self._assign.lane, dict[Expr, int]()
        if self._changing or lane is None or lane.size * FLOAT_BYTES > self._renderer.target.vector_bytes:
            return False
        for expr in self._order:
            deepest = max((depths.get(each, 0) for each in expr.operands), default=0)
            depths[expr] = deepest + 1 if isinstance(expr, Apply) else deepest
        return max(depths.values(), default=0) >= STALLING_DEPTH

    def _evaluate(self, expr: Expr, point: VectorPoint) -> IrValue:
        if expr in self._changing:
            return self._renderer.value(expr, point)
        if (key := _identity(expr, point)) in self._known:
            return self._known[key]
        if isinstance(expr, Load) and (axis := transposing_load_axis(expr, self._copies, point)):
            for number, column in enumerate(self._memory.load_transposed(expr, axis, point)):
                self._known[_identity(expr, point.at(axis.symbol, number))] = column
            return self._known[key]
        return self._known.setdefault(key, self._renderer.value(expr, point))

    def _prefetch(self, point: VectorPoint) -> None:
        for hint in self._assign.prefetches:
            if (line := (hint.storage, point.fixed(hint.address))) not in self._prefetched:
                self._prefetched.add(line)
                self._memory.prefetch(hint, point)

    def _store(self, point: VectorPoint) -> None:
        for run in self._runs:
            storage, address, _ = self._stores[run[0]]
            fields = [point.values[self._stores[place].value] for place in run]
            self._memory.store_transposed(storage, address, fields, point)
        for place, (storage, address, value) in enumerate(self._stores):
            if any(place in run for run in self._runs):
                continue
            is_plain = not self._guards and storage.space is not Space.REGISTER
            if not is_plain or (axis := transposing_axis(address, self._copies, point)) is None:
                self._memory.store(storage, address, point.values[value], self._guards, point)
                continue
            first = point.at(axis.symbol, 0)
            gathered = self._columns.setdefault((place, *first.copy.values()), [])
            gathered.append(point.values[value])
            if len(gathered) == axis.size:
                self._memory.store_transposed(storage, address, gathered, first)


def _identity(expr: Expr, point: VectorPoint) -> Hashable:
    """The same for all the copies in which `expr` has one value."""
    return expr, *[number for symbol, number in point.copy.items() if symbol in expr.symbols]


def render(nest: Nest, target: Target) -> str:
    """A module that defines the function `SYMBOL`, with the signature that the thread pool calls."""
    return _LlvmRenderer(target).function(nest)
