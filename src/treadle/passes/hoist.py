"""Loops before they are planned: equal ones are merged, and invariant work moves out of their bodies."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from treadle.ir.dtype import dtypes
from treadle.ir.graph import uses_symbol
from treadle.ir.index import Index, Symbol, symbols
from treadle.ir.loop import Body, Loop, closed_loop, loop_index, stand_ins
from treadle.ir.node import Node, parameter, substituted, topological_order
from treadle.ir.ops import STORED, Kind, Op
from treadle.passes.pack import pack_factors
from treadle.passes.rewriting import rebuilt
from treadle.passes.simplify import simplify
from treadle.passes.sorting.lowering import lower_sorts
from treadle.support.recorder import recorder
from treadle.targets.target import Target

MOST_REPEATED_COST = 2
"""An op of no more instructions costs less to repeat than its stored result costs to read."""


def _invariant(order: Sequence[Node], carries: Collection[Node], index: Symbol) -> set[Node]:
    """The nodes that are the same in every iteration. One that may fail is left out, so it fails only if reached."""
    found: set[Node] = set()
    for node in order:
        may_fail = node.op is Op.CHECK or (node.op is Op.LOOP and node.arg.body.may_fail)
        varies = node in carries or not found.issuperset(node.sources) or uses_symbol((node.arg, node.shape), index)
        if not (may_fail or varies):
            found.add(node)
    return found


def _worth_hoisting(results: Sequence[Node], carries: Collection[Node], index: Symbol) -> list[Node]:
    """The last invariant nodes that cost more to compute than to read."""
    order = topological_order(results)
    invariant = _invariant(order, carries, index)
    costly: set[Node] = set()
    for node in order:
        is_costly = node.op is Op.REDUCE or node.op.kind in STORED or node.op.cost > MOST_REPEATED_COST
        if node in invariant and (is_costly or not costly.isdisjoint(node.sources)):
            costly.add(node)
    read = [*results, *(source for node in order if node not in invariant for source in node.sources)]
    found = []
    for node in read:
        if node in costly and node.op.kind is Kind.VIEW and node.op is not Op.GATHER:
            read += node.sources  # A view stays in the body, where it is only index arithmetic.
        elif node in costly:
            found.append(node)
    return list(dict.fromkeys(found))


def _hoisted(call: Node, target: Target, outer: frozenset[Symbol]) -> list[Node]:
    """The results of the loop `call`, from one with no invariant work. `outer` has the indices of the loops around."""
    loop: Loop = call.arg
    index, inputs, count = loop_index(loop.trips), stand_ins(call.sources), loop.body.carries
    carries, captured = dict(zip(inputs[:count], call.sources)), dict(zip(inputs[count:], call.sources[count:]))
    # A sort becomes loops, whose counts may depend on this one's index.
    results = lower_sorts(simplify(loop.iteration(index.index, inputs)), target)
    results = simplify(hoist_from_loops(results, target, outer | {index}))
    results, _ = pack_factors(results, _invariant(topological_order(results), carries, index), target)
    moved = {node: parameter(*node.type) for node in _worth_hoisting(results, carries, index)}
    captured |= dict(zip(moved.values(), substituted(list(moved), captured)))
    results = substituted(results, moved)
    if outer.isdisjoint(symbols(loop.trips)):
        return closed_loop(loop.trips, index, carries, captured, results, loop.body.has_condition, written=loop.body)

    # A loop's bound is set as the run starts, so a count that depends on an outer loop's index becomes a condition.
    def has_more(finished: Index) -> Node:
        return Node.from_index(loop.trips - finished, (), dtypes.int64, call.device) > 0

    start, again = has_more(0), has_more(index.index + 1)
    if loop.body.has_condition:
        start, again = start & call.sources[0], again & results[0]
    carries = {parameter(*start.type): start, **carries}
    _, *ends = closed_loop(loop.trips, index, carries, captured, [again, *results], True, written=loop.body)
    return ends


def _is_unprepared(node: Node) -> bool:
    return node.op is Op.LOOP and not node.arg.body.is_hoisted


def _same_work(call: Node) -> object:
    """Equal for loops that differ at most in which of their body's values they give."""
    return call.arg.trips, call.arg.sizes, call.arg.body.graph.steps, call.sources


def _serves_for(fuller: Body, body: Body) -> bool:
    """Whether the results of `fuller` start with all those of `body`."""
    is_alike = (fuller.carries, fuller.has_condition) == (body.carries, body.has_condition)
    return is_alike and fuller.graph.outputs[: len(body.graph.outputs)] == body.graph.outputs


def hoist_from_loops(outputs: Sequence[Node], target: Target, outer: frozenset[Symbol] = frozenset()) -> list[Node]:
    """A gradient runs a loop again to stack its carries. That run has all the first one's results, so it serves."""
    order = topological_order(outputs)
    fullest: dict[object, Loop] = {}
    for call in filter(_is_unprepared, order):
        rival = fullest.get(_same_work(call), call.arg)
        fullest[_same_work(call)] = max(rival, call.arg, key=lambda loop: len(loop.body.graph.outputs))
    if not fullest:
        return list(outputs)
    done: dict[Node, Node] = {}
    made: dict[object, list[Node]] = {}
    results: dict[Node, list[Node]] = {}
    for node in recorder.attributed(order):
        done[node] = rebuilt(node, done)
        if _is_unprepared(node):
            fuller, sources = fullest[_same_work(node)], done[node].sources
            loop = fuller if _serves_for(fuller.body, node.arg.body) else node.arg
            if (loop, sources) not in made:
                made[loop, sources] = _hoisted(Node(Op.LOOP, sources, loop, *node.type), target, outer)
            results[node] = made[loop, sources]
        elif node.op is Op.OUTPUT and node.sources[0] in results:
            whole = results[node.sources[0]][node.arg]
            done[node] = Node(Op.OUTPUT, whole.sources, whole.arg, *node.type)
    return [done[node] for node in outputs]
