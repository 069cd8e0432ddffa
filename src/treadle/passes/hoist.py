"""Loops before they are planned: equal ones are merged, and invariant work moves out of their bodies."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.dtype import dtypes
from treadle.ir.index import Index, high
from treadle.ir.loop import Loop, closed_loop, loop_index, stand_ins, substituted, uses_symbol
from treadle.ir.node import Node, parameter, pending_order
from treadle.ir.ops import Op
from treadle.passes.invariants import invariants, with_packed_factors
from treadle.passes.simplify import simplify
from treadle.support.recorder import recorder
from treadle.targets.target import Target


def _hoisted(call: Node, target: Target) -> list[Node]:
    loop: Loop = call.arg
    index, inputs, count = loop_index(loop.trips), stand_ins(call.sources), loop.body.carries
    carries, captured = dict(zip(inputs[:count], call.sources)), dict(zip(inputs[count:], call.sources[count:]))

    def varies(node: Node) -> bool:
        return node in carries or uses_symbol((node.arg, node.shape), index)

    results = simplify(prepared_loops(simplify(loop.iteration(index.index, inputs)), target))
    results = with_packed_factors(results, varies, target)
    moved = {node: parameter(*node.type) for node in invariants(results, varies)}
    captured |= dict(zip(moved.values(), substituted(list(moved), captured)))
    results = substituted(results, moved)
    if not isinstance(loop.trips, int):
        # The runner knows only constant bounds, so a count that is known at run time becomes a condition.
        def is_left(done: Index) -> Node:
            return Node(Op.SIZE, (), loop.trips - done, (), dtypes.int64, call.device) > 0

        first = parameter((), dtypes.bool, call.device)
        start, again = is_left(0), is_left(index.index + 1)
        if loop.body.has_condition:
            start, again = start & call.sources[0], again & results[0]
        carries, results = {first: start, **carries}, [again, *results]
    has_condition = loop.body.has_condition or not isinstance(loop.trips, int)
    closed = closed_loop(high(loop.trips), index, carries, captured, results, has_condition, is_hoisted=True)
    return closed[len(closed) - len(loop.body.graph.outputs) :]


def _is_unprepared(node: Node) -> bool:
    return node.op is Op.LOOP and not node.arg.body.is_hoisted


def prepared_loops(outputs: Sequence[Node], target: Target) -> list[Node]:
    """A gradient runs a loop again to stack its carries. That one has all the first one's results, so it serves."""
    fullest: dict[object, Loop] = {}
    for node in (node for node in pending_order(outputs) if _is_unprepared(node)):
        kin = (node.arg[:2], node.arg.body.graph.steps, node.sources)
        fullest[kin] = max(fullest.get(kin, node.arg), node.arg, key=lambda loop: len(loop.body.graph.outputs))
    if not fullest:
        return list(outputs)
    done: dict[Node, Node] = {}
    made: dict[object, list[Node]] = {}
    results: dict[Node, list[Node]] = {}
    for node in recorder.attributed(pending_order(outputs)):
        done[node] = node.with_sources(tuple(done[source] for source in node.sources))
        if _is_unprepared(node):
            own, fuller = node.arg.body, fullest[node.arg[:2], node.arg.body.graph.steps, node.sources]
            serves = fuller.body.graph.outputs[: len(own.graph.outputs)] == own.graph.outputs
            is_alike = (fuller.body.carries, fuller.body.has_condition) == (own.carries, own.has_condition)
            if (key := (fuller if serves and is_alike else node.arg, done[node].sources)) not in made:
                made[key] = _hoisted(Node(Op.LOOP, key[1], key[0], *node.type), target)
            results[node] = made[key]
        elif node.op is Op.OUTPUT and node.sources[0] in results:
            whole = results[node.sources[0]][node.arg]
            done[node] = Node(Op.OUTPUT, whole.sources, whole.arg, *node.type)
    return [done[node] for node in outputs]
