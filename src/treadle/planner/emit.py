"""From fusion's decisions to kernels: build each expression, and bind each buffer to a stored value."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from treadle.analysis.policy import Policy
from treadle.ir.dtype import DType, dtypes
from treadle.ir.graph import symbols_in
from treadle.ir.index import REMEMBERED_RESULTS, Index, Shape, Symbol, ceil_divide, high, product, substitute, symbols
from treadle.ir.node import Node, with_size
from treadle.ir.ops import SCANS, STORED, Kind, Op, checked_size, identity_of
from treadle.ir.opt import AxisType
from treadle.ir.shape import capacity, upper_shape
from treadle.kernel.ir.expression import (
    Apply,
    Const,
    Expr,
    Guards,
    IndexValue,
    Load,
    Lookup,
    Reduce,
    Rewriter,
    Space,
    Storage,
    const,
    holds,
    load,
    never_hold,
)
from treadle.kernel.ir.masks import folded
from treadle.kernel.ir.resizing import resized
from treadle.kernel.ir.stages import Axis, Kernel, Stage, Store
from treadle.passes.scans import running_type
from treadle.planner.fusion.groups import FusionGroup, GroupStage, Use, Write
from treadle.planner.fusion.views import Position, address_of, broadcast
from treadle.planner.fusion.walk import Fusion
from treadle.planner.layouts import blockings
from treadle.planner.standard import standard_kernel
from treadle.planner.tasks import FAULT_WORDS, NestedTask, StoredValue, Task

CPU_ROW_BLOCKS, GPU_ROW_BLOCKS = range(128, 64, -8), range(64, 32, -16)
"""How many elements of a staged row may be computed at a time. Each fills whole vectors, or a matrix unit's terms."""
FEWEST_ROWS = 8
"""A register tile takes at least this many staged rows side by side."""


@functools.lru_cache(REMEMBERED_RESULTS)
def _applied(op: Op, dtype: DType, operands: tuple[Expr, ...]) -> Expr:
    return folded(Apply(op, dtype, operands))


@functools.lru_cache(REMEMBERED_RESULTS)
def _loaded(storage: Storage, address: Index, guards: Guards, is_gathered: bool) -> Expr:
    """A load that cannot stray from its buffer needs no guards, since its reader masks the value anyway."""
    return load(storage, address, guards if is_gathered or not storage.contains(address) else ())


def _in_blocks(stage: Stage, length: int) -> Stage:
    """For a blocked scan: the ordered loop becomes a free loop over blocks, around an ordered one of `length`."""
    (whole,) = (axis for axis in stage.axes if axis.ordered)
    blocks = Axis(f"{whole.name}b", ceil_divide(whole.extent, length))
    steps = Axis(f"{whole.name}s", length, ordered=True)
    index = blocks.index * length + steps.index
    stage = stage.reindexed([whole], [blocks, steps], {whole.symbol: index})
    return stage if whole.extent % length == 0 else stage.guarded(whole.extent - 1 - index, is_on_terms=False)


@functools.lru_cache(REMEMBERED_RESULTS)
def _stage(axes: tuple[Axis, ...], stores: tuple[Store, ...], block_length: int) -> Stage:
    stage = Stage(axes, stores)
    if block_length:
        stage = _in_blocks(stage, block_length)
    if stage.reduction is None:
        return replace(stage, axes=tuple(axis for axis in stage.axes if axis.type is AxisType.LOOP))
    return replace(stage, reduced=frozenset(axis.name for axis in stage.axes if axis.type is AxisType.REDUCE))


def _slice_starts(order: Sequence[Node]) -> frozenset[Symbol]:
    """The run-time integers that only say where slices start, as an optimiser has one for each parameter."""
    starts = symbols_in(tuple({span.start for node in order if node.op is Op.SLICE for span in node.arg}))
    if not starts:
        return starts
    args = {node.arg for node in order if node.op in (Op.SIZE, Op.PAD, Op.WINDOW, Op.UPDATE, Op.CHECK)}
    return starts - symbols_in((*args, *{node.shape for node in order}))


class _StoredValues(dict[Node, StoredValue]):
    """Most nodes are never stored, so each gets its value when it is first asked for."""

    def __missing__(self, node: Node) -> StoredValue:
        return self.setdefault(node, StoredValue(node.dtype, product(node.shape), device=node.device))


class GroupEmitter:
    """Builds the kernel of one group.

    Buffers and the starts of slices are named in the order that they are met. So equal groups get the very same
    expressions, and all that is made from those is made once.
    """

    def __init__(self, emitter: Emitter, group: FusionGroup) -> None:
        self._emitter, self._fusion, self._group = emitter, emitter.fusion, group
        self._exprs: dict[tuple[Node, Use], Expr] = {}
        self._buffers: dict[str, dict[tuple[StoredValue, object], Storage]] = defaultdict(dict)
        """The kernel's arguments, by the stem of their names, and then by their value and kind of access."""
        self._bound: dict[Storage, StoredValue] = {}
        self._stand_ins: dict[Symbol, Symbol] = {}
        self._locals: dict[Node, tuple[Storage, Shape]] = {}
        """The buffer of each staged node, and the shape of what it holds."""
        for number, staged in enumerate(group.staged):
            storage = Storage(f"local{number}", staged.node.dtype, capacity(staged.place), Space.LOCAL)
            self._locals[staged.node] = storage, upper_shape(staged.place)

    def _own(self, index: Index) -> Index:
        """`index` with this kernel's own name for each start of a slice."""
        starts = self._emitter.slice_starts
        if starts.isdisjoint(symbols(index)):
            return index
        for start in sorted(symbols(index) & starts, key=lambda each: (each.name, each.serial)):
            self._stand_ins.setdefault(start, Symbol(f"start{len(self._stand_ins)}", start.low, start.high))
        return substitute(index, {start: own.index for start, own in self._stand_ins.items()})

    @property
    def has_moving_slices(self) -> bool:
        return bool(self._stand_ins)

    def value_in(self, buffer: Storage) -> StoredValue:
        return self._bound[buffer]

    def buffer(self, value: StoredValue, stem: str, access: object = None) -> Storage:
        """The kernel's argument for `value`. Each kind of `access` has an argument of its own."""
        buffers = self._buffers[stem]
        if (storage := buffers.get((value, access))) is None:
            storage = buffers[value, access] = Storage.of(f"{stem}{len(buffers)}", value.dtype, value.size)
            self._bound[storage] = value
        return storage

    def _address(self, node: Node, position: Position) -> Index:
        blocking = self._emitter.blockings.get(node)
        return blocking.address(position, node.shape) if blocking else address_of(position, node.shape)

    def _staged_at(self, node: Node, position: Position) -> tuple[Storage, Index]:
        storage, shape = self._locals[node]
        return storage, address_of(broadcast(position, shape), shape)

    def _read(self, node: Node, use: Use) -> Expr:
        """The expression for `node` at `use`, if it is computed there, and otherwise a load."""
        if (expr := self._exprs.get((node, use))) is not None:
            return expr
        if never_hold(use.guards) or not capacity(node.shape):
            return const(0, node.dtype)
        if node in self._locals:
            storage, address = self._staged_at(node, use.position)
        else:
            address = self._address(node, use.position)
            # The two factors of x @ x.T are two operands, since they are best staged in different places.
            storage = self.buffer(self._emitter.values[node], "in", address if use.is_factor else None)
        return _loaded(storage, self._own(address), tuple(map(self._own, use.guards)), use.is_gathered)

    def compute(self, node: Node, use: Use, needs: list[Use]) -> None:
        """`needs` are the uses of the node's sources, which have been computed already."""
        self._exprs[node, use] = self._expression(node, use, tuple(map(self._read, node.sources, needs)))

    def _expression(self, node: Node, use: Use, operands: tuple[Expr, ...]) -> Expr:
        if node.op.kind is Kind.ELEMENTWISE:
            return _applied(node.op, node.dtype, operands)
        match node.op:
            case Op.CONSTANT:
                return Const(node.arg)
            case Op.RESHAPE | Op.PERMUTE | Op.EXPAND | Op.SLICE | Op.WINDOW:
                return operands[0]
            case Op.IOTA:
                return IndexValue(self._own(use.position[0])).cast(node.dtype)
            case Op.SIZE:
                return IndexValue(node.arg).cast(node.dtype)
            case Op.REDUCE:
                return Reduce(node.arg.combine, operands[0])
            case Op.GATHER:
                found = Lookup(operands[1].cast(dtypes.int64), high(node.sources[0].shape[node.arg]))
                return Rewriter({self._fusion.unknowns[node, use]: found.index})(operands[0])
        return self._selection(node, use, operands)

    def _selection(self, node: Node, use: Use, operands: tuple[Expr, ...]) -> Expr:
        """For padding or a concatenation, the operand whose guards hold. A guarded load is zero outside already."""
        chosen = Const(node.arg.fill) if node.op is Op.PAD else operands[-1]
        for operand, given in zip(operands, self._fusion.guards[node, use]):
            guards = tuple(map(self._own, given))
            is_masked = isinstance(operand, Load) and operand.guards == guards and chosen is const(0, node.dtype)
            chosen = operand if is_masked or operand is chosen else holds(guards).where(operand, chosen)
        return chosen

    def _stores(self, write: Write) -> list[Store]:
        node, place, source, use = write
        value = self._read(source, use)
        storage = self.buffer(self._emitter.values[node], "out")
        if node.op is Op.SCATTER:
            positions = self._read(node.sources[1], self._fusion.computed[node][use][0]).cast(dtypes.int64)
            place = with_size(place, node.arg.axis, Lookup(positions, high(node.shape[node.arg.axis])).index)
        address = self._address(node, place)
        if node.op is Op.SCATTER and node.arg.combine is not None:
            value = load(storage, address).apply(node.arg.combine, value)
        elif node.op in SCANS:
            return self._running_stores(write, Store(storage, address, value))
        elif node.op is Op.CHECK:
            return self._checking_stores(write, Store(storage, address, value))
        return [Store(storage, address, value)]

    def _running_stores(self, write: Write, store: Store) -> list[Store]:
        """For a scan. Each line along the axis keeps its running result in a buffer, from one step to the next."""
        node, place = write.node, write.place
        combine, (axis,) = node.arg.combine, node.arg.axes
        dtype = running_type(combine, node.dtype, self._fusion.target)
        start: Expr = Const(identity_of(combine, dtype))
        shape, chain, step = with_size(node.shape, axis, 1), with_size(place, axis, 0), place[axis]
        if node.op is Op.BLOCK_PREFIX:
            shape = node.sources[1].shape
            chain, step = with_size(place, axis, step // node.arg.length), step % node.arg.length
            start = self._read(node.sources[1], write.use._replace(position=chain))
        running = self.buffer(StoredValue(dtype, product(shape)), "running")
        address = address_of(chain, shape)
        is_first = holds([-step])
        total = is_first.where(start, load(running, address)).apply(combine, store.value.cast(dtype))
        return [store._replace(value=total.cast(node.dtype)), Store(running, address, total)]

    def _checking_stores(self, write: Write, store: Store) -> list[Store]:
        """For an index check. Every index goes to the fault record, but a good one to words that are never read."""
        size, index = IndexValue(checked_size(write.node.arg)), store.value.cast(dtypes.int64)
        position = index if store.value.dtype.kind != "signed" else (index < 0).where(index + size, index)
        is_inside = position.cast(dtypes.uint64) < size.cast(dtypes.uint64)
        fault = self.buffer(self._emitter.fault, "fault")
        word = 2 * Lookup(is_inside.cast(dtypes.int64), 2).index
        harmless = is_inside.where(position, const(0, dtypes.int64))  # On a GPU, later kernels run before the error.
        # The record is signed, since methods refuse a negative index by casting it to uint64.
        record = [Store(fault, word, const(1, dtypes.int64)), Store(fault, word + 1, index)]
        return [store._replace(value=harmless), *record]

    def _stage(self, planned: GroupStage) -> Stage:
        stores = [store for write in reversed(planned.writes) for store in self._stores(write)]
        if planned.staged:
            node, _, _, use = planned.staged
            stores.insert(0, Store(*self._staged_at(node, use.position), self._read(node, use)))
        root, axes = self._group.node, dict.fromkeys([*(self._group.shared or ()), *planned.axes])
        return _stage(tuple(axes), tuple(stores), root.arg.length if root.op is Op.BLOCK_PREFIX else 0)

    def stages(self) -> tuple[Stage, ...]:
        return tuple(map(self._stage, reversed(self._group.stages)))

    def task(self, stages: tuple[Stage, ...], blocks: range | None) -> Task:
        """`stages` as a kernel that is bound to its values. With `blocks`, long staged rows are taken in blocks."""
        buffers = tuple(sorted(self._bound, key=lambda storage: storage.name.startswith("in")))
        kernel, starts, variables = standard_kernel(stages, buffers, blocks)
        bindings = [(self._bound[storage], start) for storage, start in zip(buffers, starts) if start is not None]
        meanings = {own: start for start, own in self._stand_ins.items()}
        return Task(self._group.node, kernel, bindings, tuple(map(meanings.get, variables, variables)), self._group)


class Emitter:
    """Builds the expressions of all groups, sources first, and has the stored value of each node."""

    def __init__(self, order: Sequence[Node], fusion: Fusion) -> None:
        self.fusion = fusion
        self.fault = StoredValue(dtypes.int64, FAULT_WORDS)
        self.values: dict[Node, StoredValue] = _StoredValues()
        self.inputs: dict[int, StoredValue] = {}
        self.oversized: set[Node] = set()
        """The rematerialised contractions of kernels whose staged rows turned out too long."""
        self.unblocked: set[Node] = set()
        """The roots of kernels that could not take their rows in blocks, but might without other reductions."""
        self.blockings, self.slice_starts = blockings(fusion), _slice_starts(order)
        self._results: dict[Node, list[StoredValue]] = {}
        self.groups = {group: GroupEmitter(self, group) for group in fusion.groups}
        """Once the tasks are made, only groups that rematerialise are left, for `siblings.py`."""
        for node in order:
            if node in fusion.aliases:
                self.values[node] = self.values[node.sources[0]]
            elif node.op is Op.PARAMETER or node.op.kind in STORED:
                self._place(node)
            if node in fusion.computed and node.op is not Op.SCATTER:
                for use, needs in fusion.computed[node].items():
                    self.groups[use.stage.group].compute(node, use, needs)

    def _place(self, node: Node) -> None:
        """Says how the memory of a node that is always stored relates to that of others."""
        if node.op is Op.PARAMETER:
            self.values[node] = self.inputs.setdefault(node.arg, self.values[node])
            self.values[node].input = node.arg
        elif node.op.kind is Kind.CALL:
            self._results[node] = [StoredValue(dtype, product(shape), device=on) for shape, dtype, on in node.arg.types]
        elif node.op is Op.OUTPUT:
            self.values[node] = self._results[node.sources[0]][node.arg]
        elif node.op in (Op.UPDATE, Op.SCATTER):
            self.values[node].continues = self.values[node.sources[0]]

    def tasks(self) -> list[Task]:
        ranked = [(group.rank, self._task(group)) for group in self.fusion.groups]
        ranked += [(rank, self._call(node)) for rank, node in self.fusion.calls]
        return [task for _, task in sorted(ranked, key=lambda pair: pair[0])]

    def _call(self, node: Node) -> Task:
        results, sources = self._results[node], [self.values[source] for source in node.sources]
        if node.op is Op.LOOP:
            for result, source in zip(results, sources[: node.arg.body.carries]):
                result.continues = source
            values = [*results, *sources[node.arg.body.carries :]]
            return NestedTask(node, Kernel((), ()), [(value, 0) for value in values], ())
        if node.op is Op.ALLREDUCE:
            values = [*results, *sources]
            return NestedTask(node, Kernel((), (), title=node.arg.name), [(value, 0) for value in values], ())
        # A custom kernel's last sources are what some of its results start from.
        for number in reversed(node.arg.continued):
            results[number].continues = sources.pop()
        values = [*results, *sources]
        kernel, variables = resized(node.arg.kernel, node.arg.sizes, [value.size for value in values])
        return Task(node, kernel, [(value, 0) for value in values], variables)

    def _task(self, group: FusionGroup) -> Task:
        emitter, target = self.groups[group], self.fusion.target
        stages = emitter.stages()
        if not group.rematerialised:
            del self.groups[group]
            return emitter.task(stages, None)
        task = emitter.task(stages, GPU_ROW_BLOCKS if target.has_work_groups else CPU_ROW_BLOCKS)
        is_blocked = any(axis.ordered for axis in task.kernel.axes)
        if not is_blocked and stages[-1].reduction and group.node not in self.fusion.policy.isolated:
            self.unblocked.add(group.node)
        elif task.kernel.staged_bytes * FEWEST_ROWS > target.staging_bytes:
            self.oversized |= group.rematerialised
        return task


def fitting_tasks(order: Sequence[Node], outputs: Sequence[Node], policy: Policy) -> tuple[Emitter, list[Task]]:
    """Fuses and emits. Whether rows can be taken in blocks shows only in a built kernel, so this may try again."""
    while True:
        emitter = Emitter(order, Fusion(order, outputs, policy))
        tasks = emitter.tasks()
        if not emitter.oversized and not emitter.unblocked:
            return emitter, tasks
        refused, isolated = policy.refused | emitter.oversized, policy.isolated | emitter.unblocked
        policy = policy._replace(refused=refused, isolated=isolated)
