"""Batching: from the graph of one example to that of many. The examples lie along a new first axis.

What is the same for all examples is computed once, and is expanded only where it meets something that is not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from treadle.ir.dimensions import is_number
from treadle.ir.index import Index
from treadle.ir.loop import Loop, closed_loop, loop_index, row, stand_ins
from treadle.ir.node import AnyOperation, Node, call_results, constant, parameter, topological_order, with_size
from treadle.ir.ops import Kind, Op, Span
from treadle.ir.sharding import moved
from treadle.ir.turns import is_turn
from treadle.passes.loops import looped
from treadle.passes.rule_table import RuleTable
from treadle.support.recorder import recorder


class Batched(NamedTuple):
    """What a node of one example's graph becomes."""

    node: Node
    varies: bool = False
    """Whether the node differs between the examples, and so has an axis for them."""


class Batch(NamedTuple):
    size: Index
    running: Node | None = None
    """In a while_loop, a bool for each example: whether its results are still wanted."""

    def whole(self, value: Batched) -> Node:
        """`value` for every example."""
        node = value.node
        if value.varies:
            return node
        # Two expansions would have two sums for a gradient, and the first would be stored.
        narrow = node.sources[0] if node.op is Op.EXPAND else node
        return narrow.expand((self.size, *node.shape))


def with_axis_moved(node: AnyOperation, source: int, target: int) -> AnyOperation:
    """`node` with its axis `source` at `target`."""
    order = [axis for axis in range(len(node.shape)) if axis != source]
    return node.permute([*order[:target], source, *order[target:]])


Rule: TypeAlias = Callable[[Batch, Node, Sequence[Batched]], Node]
"""Gets a node and what its sources have become, of which at least one is batched."""
RULES = RuleTable[Rule]()
rule = RULES.rule


# These ops stay as they are but for their arg. Each function gets the number of examples and the old arg.
_ARGS: dict[Op, Callable[..., object]] = {
    **{op: lambda size, arg: arg for op in Op if op.kind in (Kind.ELEMENTWISE, Kind.IDENTITY)},
    Op.COPY: lambda size, device: device,
    Op.SHARD: lambda size, split: split and split._replace(axis=split.axis + 1),
    Op.REINTERPRET: lambda size, dtype: dtype,
    Op.SHARD_LIKE: lambda size, arg: arg,
    Op.CONTIGUOUS: lambda size, opts: None if opts else opts,  # Opts name the axes of one example's kernel.
    Op.RESHAPE: lambda size, shape: (size, *shape),
    Op.EXPAND: lambda size, shape: (size, *shape),
    Op.PERMUTE: lambda size, order: (0, *(axis + 1 for axis in order)),
    Op.SLICE: lambda size, spans: (Span(0, size), *spans),
    Op.UPDATE: lambda size, spans: (Span(0, size), *spans),
    Op.PAD: lambda size, padding: padding._replace(widths=((0, 0), *padding.widths)),
    Op.WINDOW: lambda size, windows: tuple(window._replace(axis=window.axis + 1) for window in windows),
    Op.SORT: lambda size, ordering: ordering._replace(axis=ordering.axis + 1),
    Op.SEARCH: lambda size, searching: searching,
    Op.CONCATENATE: lambda size, axis: axis + 1,
    Op.REDUCE: lambda size, reduction: reduction._replace(axes=tuple(axis + 1 for axis in reduction.axes)),
    Op.PREFIX: lambda size, reduction: reduction._replace(axes=(reduction.axes[0] + 1,)),
}


@rule(*_ARGS)
def _same_op(batch: Batch, node: Node, sources: Sequence[Batched]) -> Node:
    first, *others = map(batch.whole, sources)
    return first.apply(node.op, *others, arg=_ARGS[node.op](batch.size, node.arg))


def _chosen(running: Node, new: Node, otherwise: Node | int) -> Node:
    """`new` for the examples that are running."""
    flags = moved(running, new.device).reshape(running.shape + (1,) * (len(new.shape) - 1))
    return flags.expand(new.shape).where(new, otherwise)


@rule(Op.CHECK)
def _check(batch: Batch, node: Node, sources: Sequence[Batched]) -> Node:
    """A finished example often holds an index one past the end, which is no fault since it would never be used."""
    positions = sources[0].node
    if batch.running is not None:
        positions = _chosen(batch.running, positions, 0)
    return node.applied_to(positions)


def _broadcast(positions: Batched) -> Node:
    return positions.node if positions.varies else positions.node.reshape((1, *positions.node.shape))


@rule(Op.GATHER)
def _gather(batch: Batch, node: Node, sources: Sequence[Batched]) -> Node:
    (source, positions), axis = sources, node.arg
    count, shape = node.shape[axis], node.sources[1].shape
    if source.varies or not all(map(is_number, (batch.size, *node.shape))):
        return batch.whole(source).apply(Op.GATHER, _broadcast(positions), arg=axis + 1)
    # One longer gather from a shared table, so that the gradient is one table and not one for each example.
    merged = with_axis_moved(positions.node, 0, axis).reshape(with_size(shape, axis, batch.size * count))
    found = source.node.apply(Op.GATHER, merged, arg=axis)
    return with_axis_moved(found.reshape((*node.shape[:axis], batch.size, *node.shape[axis:])), axis, 0)


@rule(Op.SCATTER)
def _scatter(batch: Batch, node: Node, sources: Sequence[Batched]) -> Node:
    base, positions, values = sources
    scattering = node.arg._replace(axis=node.arg.axis + 1)
    return batch.whole(base).apply(Op.SCATTER, _broadcast(positions), batch.whole(values), arg=scattering)


@rule(Op.AFTER)
def _after(batch: Batch, node: Node, sources: Sequence[Batched]) -> Node:
    first, *others = (each.node for each in sources)
    return first.apply(Op.AFTER, *others)


@rule(Op.PRINT)
def _print(batch: Batch, node: Node, sources: Sequence[Batched]) -> Node:
    turn, *values = sources
    batchings = (*node.arg.batchings, tuple(each.varies for each in values))
    return turn.node.apply(Op.PRINT, *(each.node for each in values), arg=node.arg._replace(batchings=batchings))


def _custom(batch: Batch, call: Node, sources: Sequence[Batched]) -> list[Batched]:
    """A kernel's axes are its author's, so it runs once for each example."""
    if batch.size == 0:
        return [Batched(constant(0, (0, *shape), dtype, device), True) for shape, dtype, device in call.arg.types]

    def one_example(index: Index, inner: list[Node]) -> list[Node]:
        operands = [row(node, index) if each.varies else node for node, each in zip(inner, sources)]
        return call_results(Op.CUSTOM, operands, call.arg)

    return [Batched(stack, True) for stack in looped(batch.size, [], [each.node for each in sources], one_example)]


def _loop(batch: Batch, call: Node, sources: Sequence[Batched]) -> list[Batched]:
    """One loop for all examples. It diverges if its condition differs between them, and then every carry does too."""
    loop: Loop = call.arg
    body, count = loop.body, loop.body.carries
    index, inputs = loop_index(loop.trips), stand_ins(call.sources)
    iteration = loop.iteration(index.index, inputs)
    running = batch.running and parameter(*batch.running.type)

    # A carry is batched if it ever becomes so, which may take an iteration to reach each next one.
    are_batched = [each.varies for each in sources]
    while True:
        starts = [batch.whole(each) if is_batched else each.node for each, is_batched in zip(sources, are_batched)]
        inner = stand_ins(starts)
        diverges = body.has_condition and are_batched[0]
        given = dict(zip(inputs, map(Batched, inner, are_batched)))
        results = batched(Batch(batch.size, inner[0] if diverges else running), iteration, given)
        shared = [place for place in range(count) if not are_batched[place] and not is_turn(inner[place])]
        grown = [place for place in shared if diverges or results[place].varies]
        if not grown:
            break
        for place in grown:
            are_batched[place] = True

    carries, captured = dict(zip(inner[:count], starts)), dict(zip(inner[count:], starts[count:]))
    nexts = [batch.whole(each) if is_batched else each.node for each, is_batched in zip(results[:count], are_batched)]
    if diverges:
        carries, nexts = _while_any_runs(batch, carries, nexts)
    elif running and batch.running:
        captured[running] = batch.running
    outputs = results[count:]
    nodes = [*nexts, *(each.node for each in outputs)]
    ends = closed_loop(loop.trips, index, carries, captured, nodes, body.has_condition, body.is_checkpointed)
    if diverges:
        del ends[0]  # The condition that was added.
    stacks = (
        Batched(with_axis_moved(stack, 1, 0), True) if output.varies else Batched(stack)
        for stack, output in zip(ends[count:], outputs)
    )
    return [*map(Batched, ends[:count], are_batched), *stacks]


def _while_any_runs(batch: Batch, carries: dict[Node, Node], nexts: list[Node]) -> tuple[dict[Node, Node], list[Node]]:
    """Adds a first carry, which keeps a loop going while any example does. Finished ones keep what they have."""
    conditions = next(iter(carries))
    at_start = carries[conditions]
    if batch.running is not None:
        at_start &= moved(batch.running, conditions.device)
    nexts = [new if is_turn(new) else _chosen(conditions, new, old) for new, old in zip(nexts, carries)]
    is_entered = _any(at_start)
    return {parameter(*is_entered.type): is_entered, **carries, conditions: at_start}, [_any(nexts[0]), *nexts]


def _any(flags: Node) -> Node:
    return flags.reduce(Op.MAX, [0]).reshape(())


def _custom_gradient(batch: Batch, call: Node, sources: Sequence[Batched]) -> list[Batched]:
    """The rule needs each example's own gradients, so even a result that the examples share is given an axis."""
    count = len(call.arg.types)
    results, operands = [*map(batch.whole, sources[:count])], sources[count:]
    batchings = (*call.arg.batchings, tuple(each.varies for each in operands))
    annotation = call.arg._replace(types=tuple(each.type for each in results), batchings=batchings)
    annotated = call_results(call.op, [*results, *(each.node for each in operands)], annotation)
    return [Batched(each, True) for each in annotated]


def _checkpoint(batch: Batch, call: Node, sources: Sequence[Batched]) -> list[Batched]:
    results = sources[: len(call.arg.types)]
    annotation = call.arg._replace(types=tuple(each.node.type for each in results))
    annotated = call_results(call.op, [each.node for each in sources], annotation)
    return [Batched(node, each.varies) for node, each in zip(annotated, results)]


CALL_RULES: dict[Op, Callable[[Batch, Node, Sequence[Batched]], list[Batched]]] = {
    Op.CUSTOM: _custom,
    Op.LOOP: _loop,
    Op.CUSTOM_GRADIENT: _custom_gradient,
    Op.CHECKPOINT: _checkpoint,
}


def _call(batch: Batch, call: Node, sources: Sequence[Batched]) -> list[Batched]:
    if any(each.varies for each in sources):
        return CALL_RULES[call.op](batch, call, sources)
    return [*map(Batched, call_results(call.op, [each.node for each in sources], call.arg))]


def _value(batch: Batch, node: Node, sources: Sequence[Batched]) -> Batched:
    if any(each.varies for each in sources):
        is_first_source = node.op in (Op.AFTER, Op.PRINT)  # These give it back, whatever the others are.
        return Batched(RULES[node.op](batch, node, sources), sources[0].varies or not is_first_source)
    return Batched(node.with_sources(tuple(each.node for each in sources)))


def batched(batch: Batch, outputs: Sequence[Node], given: Mapping[Node, Batched]) -> list[Batched]:
    """What `outputs` become when the nodes in `given` are replaced."""
    done = dict(given)
    calls: dict[Node, list[Batched]] = {}
    for node in recorder.attributed(topological_order(outputs)):
        if node in done:
            continue
        if node.op is Op.OUTPUT:
            done[node] = calls[node.sources[0]][node.arg]
        elif node.op.kind is Kind.CALL:
            calls[node] = _call(batch, node, [done[source] for source in node.sources])
        else:
            done[node] = _value(batch, node, [done[source] for source in node.sources])
    return [done[node] for node in outputs]
