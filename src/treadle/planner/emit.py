"""From fusion's decisions to kernels: build each expression, and give each kernel a form that others like it share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from treadle.analysis.rematerialisation import Policy
from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import Index, Symbol, ceil_divide, high, low, offset, product, substitute, symbols
from treadle.ir.node import Node, with_size
from treadle.ir.ops import SCANS, Kind, Op, identity_of
from treadle.ir.opt import AxisType
from treadle.ir.shape import capacity, upper_shape
from treadle.kernel.blockwise import blockwise, pruned
from treadle.kernel.ir.expression import (
    Apply,
    Argument,
    Const,
    Expr,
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
from treadle.kernel.ir.reindex import reindexed
from treadle.kernel.ir.resizing import resized
from treadle.kernel.ir.stages import Axis, Kernel, Stage, Store
from treadle.passes.scans import running_type
from treadle.planner.fusion.groups import FusionGroup, GroupStage, Use, Write
from treadle.planner.fusion.views import Position, address_of, broadcast
from treadle.planner.fusion.walk import Fusion
from treadle.planner.layouts import blockings
from treadle.support.caching import cached_property

FAULT_WORDS = 4
"""Whether an index was out of range, and that index; then two words that take the stores of indices in range."""
CPU_ROW_BLOCK, GPU_ROW_BLOCK = 128, 64
"""Elements of a staged row that are computed at a time."""
FEWEST_ROWS = 8
"""A register tile takes at least this many staged rows side by side."""


@dataclass(eq=False)
class StoredValue:
    """A stored tensor. Several values may come to share memory, one after another."""

    dtype: DType
    size: Index
    input: int | None = None
    continues: StoredValue | None = None
    """The value that this one's memory must hold before this one is written."""
    device: str = ""

    @property
    def nbytes(self) -> Index:
        return self.size * self.dtype.itemsize


@dataclass(eq=False)
class Task:
    """A kernel, with the value and first element of each of its buffers, and the meaning of each of its variables."""

    node: Node
    kernel: Kernel
    bindings: list[tuple[StoredValue, int]]
    variables: tuple[Symbol, ...]
    group: FusionGroup | None = None
    workspaces: int = 0
    """How many of the last bindings are memory that a loop or a collective works in."""

    @property
    def members(self) -> list[Node]:
        """The nodes that the task computes, sources first."""
        return list(reversed(self.group.members)) if self.group else [self.node]

    @property
    def heaviest(self) -> Node:
        """The node that the task's time is put down to: its largest reduction, or else what it was opened for."""
        reductions = [node for node in self.members if node.op is Op.REDUCE]
        return max(reductions, key=lambda node: capacity(node.sources[0].shape), default=self.node)

    @cached_property
    def reads(self) -> list[StoredValue]:
        operands = self.kernel.operands
        return [value for buffer, (value, _) in zip(self.kernel.buffers, self.bindings) if buffer in operands]

    @cached_property
    def writes(self) -> list[StoredValue]:
        operands = self.kernel.operands
        return [value for buffer, (value, _) in zip(self.kernel.buffers, self.bindings) if buffer not in operands]


@dataclass(eq=False)
class NestedTask(Task):
    """A loop or a collective. Its bindings are the results, what it reads, and last the memory that it works in."""

    @cached_property
    def writes(self) -> list[StoredValue]:
        return [value for value, _ in self.bindings[: len(self.node.arg.types)]]

    @cached_property
    def reads(self) -> list[StoredValue]:
        return [value for value, _ in self.bindings[len(self.writes) : len(self.bindings) - self.workspaces]]


def _touched(buffer: Storage, addresses: Sequence[Index]) -> tuple[int, Storage]:
    """Where the part of `buffer` that holds these addresses starts, and that part."""
    start, stop = max(min(map(low, addresses)), 0), min(max(map(high, addresses)) + 1, buffer.size)
    if not buffer.shortfall:
        return start, buffer.resized(stop - start)
    start = max(min(start, *map(offset, addresses)), 0)  # A bound of a run-time size would spoil its alignment.
    least = max(min(buffer.size - buffer.shortfall, stop) - start, 0)
    return start, Storage.of(buffer.name, buffer.dtype, Symbol("length", least, max(stop - start, least)).index)


@functools.lru_cache(4096)
def _standard(
    stages: tuple[Stage, ...], buffers: tuple[Storage, ...], block: int = 0
) -> tuple[Kernel, list[int | None], tuple[Symbol, ...]]:
    """The kernel with each buffer cut down to the part that it touches, where those parts start, and its variables."""
    addresses: dict[Storage, list[Index]] = {}
    for stage in stages:
        for access in stage.accesses:
            addresses.setdefault(access.storage, []).append(access.address)
    used = [buffer for buffer in buffers if buffer in addresses]
    starts, cut = {}, {}
    for buffer in used:
        starts[buffer], cut[buffer] = _touched(buffer, addresses[buffer])

    axes = {axis for stage in stages for axis in stage.axes}
    free = frozenset().union(*(stage.symbols for stage in stages), *(symbols(axis.extent) for axis in axes))
    variables = tuple(sorted(free - {axis.symbol for axis in axes}, key=lambda each: (each.name, each.serial)))
    renamed = {each: Argument(f"v{number}", each.low, each.high) for number, each in enumerate(variables)}
    values = {old: new.index for old, new in renamed.items()}

    def rebased(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.storage in cut:
            return load(cut[expr.storage], expr.address - starts[expr.storage], expr.guards)
        return expr

    def standard(stage: Stage) -> Stage:
        stage = stage.rewritten(Rewriter(values, rebased))
        own = (replace(axis, extent=substitute(axis.extent, values)) for axis in stage.axes)
        stores = (Store(cut.get(to, to), at - starts.get(to, 0), value) for to, at, value in stage.stores)
        return replace(stage, axes=tuple(own), stores=tuple(stores))

    kernel = pruned(Kernel(tuple(map(standard, stages)), tuple(cut.values()), tuple(renamed.values())))
    if block:
        kernel = blockwise(kernel, block)
    return reindexed(kernel), [starts.get(buffer) for buffer in buffers], variables


def _in_blocks(stage: Stage, length: int) -> Stage:
    """The stage's ordered loop becomes a free loop over blocks, around an ordered one of `length`."""
    (whole,) = (axis for axis in stage.axes if axis.ordered)
    blocks = Axis(f"{whole.name}b", ceil_divide(whole.extent, length))
    steps = Axis(f"{whole.name}s", length, ordered=True)
    index = blocks.index * length + steps.index
    stage = stage.reindexed([whole], [blocks, steps], {whole.symbol: index})
    return stage if whole.extent % length == 0 else stage.guarded(whole.extent - 1 - index, is_on_terms=False)


class Emitter:
    def __init__(self, order: Sequence[Node], fusion: Fusion) -> None:
        self.fusion = fusion
        self.fault = StoredValue(dtypes.int64, FAULT_WORDS)
        self.values: dict[Node, StoredValue] = {}
        self.oversized: set[Node] = set()
        """The rematerialised contractions of kernels whose staged rows turned out too long."""
        self.unblocked: set[Node] = set()
        """The roots of kernels that could not take their rows in blocks, but might without other reductions."""
        self._blockings = blockings(fusion)
        self._results: dict[Node, list[StoredValue]] = {}
        self._exprs: dict[tuple[Node, Use], Expr] = {}
        self._buffers: dict[FusionGroup, dict[object, tuple[Storage, StoredValue]]] = {
            each: {} for each in fusion.groups
        }
        self._locals: dict[tuple[Node, FusionGroup], tuple[Storage, Position]] = {}
        for group in fusion.groups:
            for number, staged in enumerate(group.staged):
                storage = Storage(f"local{number}", staged.node.dtype, capacity(staged.place), Space.LOCAL)
                self._locals[staged.node, group] = storage, upper_shape(staged.place)
        inputs: dict[int, StoredValue] = {}
        for node in order:
            value = StoredValue(node.dtype, product(node.shape), device=node.device)
            if node.op is Op.PARAMETER:
                value = inputs.setdefault(node.arg, replace(value, input=node.arg))
            elif node.op.kind is Kind.CALL:
                self._results[node] = [
                    StoredValue(dtype, product(shape), device=on) for shape, dtype, on in node.arg.types
                ]
            elif node.op is Op.OUTPUT:
                value = self._results[node.sources[0]][node.arg]
            elif node.op in (Op.UPDATE, Op.SCATTER):
                value.continues = self.values[node.sources[0]]
            self.values[node] = self.values[node.sources[0]] if node in fusion.aliases else value
            if node.op is not Op.SCATTER:
                for use, needs in fusion.computed.get(node, {}).items():
                    self._exprs[node, use] = self._compute(node, use, needs)

    def _buffer(self, group: FusionGroup, value: StoredValue, stem: str, access: object = None) -> Storage:
        buffers = self._buffers[group]
        if (key := (value, stem, access)) not in buffers:
            number = sum(storage.name.startswith(stem) for storage, _ in buffers.values())
            buffers[key] = Storage.of(f"{stem}{number}", value.dtype, value.size), value
        return buffers[key][0]

    def _address(self, node: Node, position: Position) -> Index:
        blocking = self._blockings.get(node)
        return blocking.address(position, node.shape) if blocking else address_of(position, node.shape)

    def _read(self, node: Node, use: Use) -> Expr:
        if (expr := self._exprs.get((node, use))) is not None:
            return expr
        if never_hold(use.guards) or not capacity(node.shape):
            return const(0, node.dtype)
        if local := self._locals.get((node, use.group)):
            storage, shape = local
            address = address_of(broadcast(use.position, shape), shape)
        else:
            address = self._address(node, use.position)
            # The two factors of x @ x.T are two operands, since they are best staged in different places.
            access = address if use.is_factor else None
            storage = self._buffer(use.group, self.values[node], "in", access)
        return load(storage, address, use.guards if use.is_gathered or not storage.contains(address) else ())

    def _compute(self, node: Node, use: Use, needs: list[Use]) -> Expr:
        operands = tuple(map(self._read, node.sources, needs))
        if node.op.kind is Kind.ELEMENTWISE:
            return folded(Apply(node.op, node.dtype, operands))
        match node.op:
            case Op.CONSTANT:
                return Const(node.arg)
            case Op.IOTA | Op.SIZE:
                return IndexValue(use.position[0] if node.op is Op.IOTA else node.arg).cast(node.dtype)
            case Op.REDUCE:
                return Reduce(node.arg.combine, operands[0])
            case Op.GATHER:
                found = Lookup(operands[1].cast(dtypes.int64), high(node.sources[0].shape[node.arg]))
                return Rewriter({self.fusion.unknowns[node, use]: found.index})(operands[0])
        chosen = Const(node.arg.fill) if node.op is Op.PAD else operands[-1]
        for operand, guards in zip(operands, self.fusion.guards[node, use]):
            is_masked = isinstance(operand, Load) and operand.guards == guards and chosen is const(0, node.dtype)
            chosen = operand if is_masked or operand is chosen else holds(guards).where(operand, chosen)
        return chosen

    def _stores(self, write: Write) -> list[Store]:
        node, place, source, use = write
        group, value = use.group, self._read(source, use)
        storage = self._buffer(group, self.values[node], "out")
        if node.op is Op.SCATTER:
            positions = self._read(node.sources[1], self.fusion.computed[node][use][0]).cast(dtypes.int64)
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
        """Each chain keeps its running result in an element of a buffer, from one iteration to the next."""
        node, place, combine, (axis,) = write.node, write.place, write.node.arg.combine, write.node.arg.axes
        dtype = running_type(combine, node.dtype, self.fusion.target)
        start: Expr = Const(identity_of(combine, dtype))
        shape, chain, step = with_size(node.shape, axis, 1), with_size(place, axis, 0), place[axis]
        if node.op is Op.BLOCK_PREFIX:
            shape = node.sources[1].shape
            chain, step = with_size(place, axis, step // node.arg.length), step % node.arg.length
            start = self._read(node.sources[1], write.use._replace(position=chain))
        running = self._buffer(write.use.group, StoredValue(dtype, product(shape)), "running")
        address = address_of(chain, shape)
        total = holds([-step]).where(start, load(running, address)).apply(combine, store.value.cast(dtype))
        return [store._replace(value=total.cast(node.dtype)), Store(running, address, total)]

    def _checking_stores(self, write: Write, store: Store) -> list[Store]:
        size, index = IndexValue(write.node.arg), store.value.cast(dtypes.int64)
        position = index if store.value.dtype.kind != "signed" else (index < 0).where(index + size, index)
        is_inside = position.cast(dtypes.uint64) < size.cast(dtypes.uint64)
        fault = self._buffer(write.use.group, self.fault, "fault")
        word = 2 * Lookup(is_inside.cast(dtypes.int64), 2).index
        return [
            store._replace(value=position),
            Store(fault, word, const(1, dtypes.int64)),
            Store(fault, word + 1, index),
        ]

    def _stage(self, planned: GroupStage) -> Stage:
        stores = [store for write in reversed(planned.writes) for store in self._stores(write)]
        if planned.staged:
            node, _, _, use = planned.staged
            storage, shape = self._locals[node, planned.group]
            address = address_of(broadcast(use.position, shape), shape)
            stores.insert(0, Store(storage, address, self._read(node, use)))
        stage = Stage(tuple(dict.fromkeys([*(planned.group.shared or ()), *planned.axes])), tuple(stores))
        if planned.group.node.op is Op.BLOCK_PREFIX:
            stage = _in_blocks(stage, planned.group.node.arg.length)
        if stage.reduction is None:
            return replace(stage, axes=tuple(axis for axis in stage.axes if axis.type is AxisType.LOOP))
        return replace(stage, reduced=frozenset(axis.name for axis in stage.axes if axis.type is AxisType.REDUCE))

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
        stages = tuple(map(self._stage, reversed(group.stages)))
        bound = sorted(self._buffers[group].values(), key=lambda pair: pair[0].name.startswith("in"))
        target = self.fusion.target
        block = 0
        if group.rematerialised:
            block = GPU_ROW_BLOCK if target.has_work_groups else CPU_ROW_BLOCK
        kernel, starts, variables = _standard(stages, tuple(storage for storage, _ in bound), block)
        is_blocked = any(axis.ordered for axis in kernel.axes)
        if block and not is_blocked and stages[-1].reduction and group.node not in self.fusion.policy.isolated:
            self.unblocked.add(group.node)
        elif kernel.staged_bytes * FEWEST_ROWS > target.staging_bytes:
            self.oversized |= group.rematerialised
        bindings = [(value, start) for (_, value), start in zip(bound, starts) if start is not None]
        return Task(group.node, kernel, bindings, variables, group)


def fitting_tasks(order: Sequence[Node], outputs: Sequence[Node], policy: Policy) -> tuple[Emitter, list[Task]]:
    """Whether rows can be taken in blocks shows only once their kernel is built, so fusion may have to try again."""
    while True:
        emitter = Emitter(order, Fusion(order, outputs, policy))
        tasks = emitter.tasks()
        if not emitter.oversized and not emitter.unblocked:
            return emitter, tasks
        refused, isolated = policy.refused | emitter.oversized, policy.isolated | emitter.unblocked
        policy = policy._replace(refused=refused, isolated=isolated)


@functools.lru_cache(4096)
def combining_kernel(
    dtype: DType, size: Index, count: int = 1, combine: Op | None = None
) -> tuple[Kernel, tuple[Symbol, ...]]:
    """Combines `count` dense operands element by element, from the left; one is copied. It comes with its variables."""
    axis = Axis("a00", size, AxisType.LOOP)
    axes, index = ((), 0) if size == 1 else ((axis,), axis.index)
    output = Storage.of("out0", dtype, size)
    operands = [Storage.of(f"in{number}", dtype, size) for number in range(count)]
    value = load(operands[0], index)
    for operand in operands[1:]:
        assert combine is not None
        value = value.apply(combine, load(operand, index))
    kernel, _, variables = _standard((Stage(axes, (Store(output, index, value),)),), (output, *operands))
    return kernel, variables
