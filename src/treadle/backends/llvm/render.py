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


class _LlvmRenderer:
    def __init__(self, target: Target) -> None:
        self.target, self.builder = target, IrBuilder()
        self.memory = VectorMemory(self.builder, target)
        self.counters: dict[Symbol, IrValue] = {}
        self.legalise = legaliser(target)
        self.outside_tiles = VectorPoint(self.builder, self.counters, None, {}, {})

    def function(self, nest: Nest) -> str:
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

        for storage in (each for each in written_in(nest.body) if each.space is Space.PRIVATE):
            bases[storage] = self.memory.allocate(f"[{storage.size} x {stored_type(storage)}], align 64")

        has_tiles = any(each.space is Space.TILE for each in written_in(nest.body))
        if has_tiles:
            builder.declarations[TILE_SHAPES] = None
            builder.line(OPEN_TILES)
        count = self.outside_tiles.value(product(axis.extent for axis in nest.threads))
        stop = builder.call("llvm.smin", IrValue("%end", "i64"), count)
        with builder.loop("task", IrValue("%start", "i64"), stop, 1, True, written_in(nest.body)) as task:
            for axis in reversed(nest.threads[1:]):
                extent = self.outside_tiles.value(axis.extent)
                self.counters[axis.symbol] = builder.binary("urem", task, extent)
                task = builder.binary("udiv", task, extent)
            if nest.threads:
                self.counters[nest.threads[0].symbol] = task
            self.block(nest.body)
        if has_tiles:
            builder.line(CLOSE_TILES)
        lines = [line if line.endswith(":") else f"  {line}" for line in [*builder.scopes[0].lines, f"ret {count}"]]
        header = f"define i64 @{SYMBOL}(ptr %arguments, i64 %start, i64 %end, ptr %scratch) nounwind {{"
        return "\n".join([header, *lines, "}", ZEROS, *builder.declarations, ""])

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
        (start, stop), written = (values[each] for each in bounds), written_in(loop.body)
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
                return FALSE if never_hold(tuple(map(point.fixed, guards))) else point.mask(guards) or TRUE
        assert isinstance(expr, Reduce)
        return across_lanes(self.builder, expr.combine, expr.dtype, operands[0], self.target)

    def assign(self, assign: Assign) -> None:
        if touches_tiles(assign):
            return assign_tiles(assign, self.memory, self.counters)
        stores = [store.rewritten(self.legalise) for store in assign.stores]
        guards = tuple(map(self.legalise.index, assign.guards))
        copies = of_type(assign.tile, *COPIES)
        order, written = evaluation_order(expressions_of(stores)), {store.storage for store in stores}
        changing = readers_of(written, order)
        runs = field_runs(stores, assign.lane.symbol, assign.lane.size) if assign.lane and not guards else []
        known: dict[Hashable, IrValue] = {}
        columns: dict[Hashable, list[IrValue]] = {}
        asked: set[Hashable] = set()

        def key_of(expr: Expr, point: VectorPoint) -> Hashable:
            return expr, *(number for symbol, number in point.copy.items() if symbol in expr.symbols)

        def evaluate(expr: Expr, point: VectorPoint) -> IrValue:
            if expr in changing:
                return self.value(expr, point)
            if (key := key_of(expr, point)) in known:
                return known[key]
            if isinstance(expr, Load) and (axis := transposing_load_axis(expr, copies, point)):
                for number, column in enumerate(self.memory.load_transposed(expr, axis, point)):
                    known[key_of(expr, point.at(axis.symbol, number))] = column
                return known[key]
            return known.setdefault(key, self.value(expr, point))

        for copy in points(copies):
            values: dict[Expr, IrValue] = {}
            point = VectorPoint(self.builder, self.counters, assign.lane, copy, values)
            if never_hold(tuple(map(point.fixed, guards))):
                continue
            for expr in order:
                values[expr] = evaluate(expr, point)
            for hint in assign.prefetches:
                if (line := (hint.storage, point.fixed(hint.address))) not in asked:
                    asked.add(line)
                    self.memory.prefetch(hint, point)
            for run in runs:
                storage, address, _ = stores[run[0]]
                self.memory.store_transposed(storage, address, [values[stores[place].value] for place in run], point)
            for place, (storage, address, value) in enumerate(stores):
                if any(place in run for run in runs):
                    continue
                is_plain = not guards and storage.space is not Space.REGISTER
                if not is_plain or (axis := transposing_axis(address, copies, point)) is None:
                    self.memory.store(storage, address, values[value], guards, point)
                    continue
                gathered = columns.setdefault((place, *point.at(axis.symbol, 0).copy.values()), [])
                gathered.append(values[value])
                if len(gathered) == axis.size:
                    self.memory.store_transposed(storage, address, gathered, point.at(axis.symbol, 0))


def render(nest: Nest, target: Target) -> str:
    """A module that defines the function `SYMBOL`, with the signature that the thread pool calls."""
    return _LlvmRenderer(target).function(nest)
