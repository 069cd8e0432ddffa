"""The adjoint of a loop: a reversed loop that recomputes the body from the carries that it needs, which are stacked."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from treadle.ir.dimensions import doublings
from treadle.ir.index import Index
from treadle.ir.loop import Loop, closed_loop, loop_index, row, stand_ins
from treadle.ir.node import Node, call_results, constant, inverse_order, parameter, topological_order
from treadle.ir.ops import Op, Span
from treadle.passes.loops import looped
from treadle.passes.rewriting import reader_counts
from treadle.support.errors import GradientError

Differentiate: TypeAlias = Callable[[Mapping[Node, Node], Collection[Node]], dict[Node, Node]]
"""From the gradients of some outputs to those of some targets."""
MOST_NODES_SEARCHED = 64
"""In looking for a sparse part of a gradient. The search is repeated at each level, so it must be short."""


def _is_zero(node: Node) -> bool:
    return node.op is Op.CONSTANT and node.arg.value == 0


def _has_sparse_term(part: Node) -> bool:
    found = [part]
    for node in found:
        if node.op in (Op.ADD, Op.RESHAPE, Op.PERMUTE) and len(found) < MOST_NODES_SEARCHED:
            found += node.sources
    return any(node.op in (Op.PAD, Op.SCATTER, Op.UPDATE) for node in found)


def _accumulated(total: Node, part: Node) -> Node:
    """`total + part`. A part that is zero outside a few elements touches only those, or the loop would be quadratic."""
    if not _has_sparse_term(part):
        return total + part
    first = part.sources[0]
    match part.op:
        case Op.ADD:
            return _accumulated(_accumulated(total, first), part.sources[1])
        case Op.RESHAPE:
            return _accumulated(total.reshape(first.shape), first).reshape(total.shape)
        case Op.PERMUTE:
            return _accumulated(total.permute(inverse_order(part.arg)), first).permute(part.arg)
        case Op.SCATTER if _is_zero(first) and part.arg.combine is Op.ADD:
            return part.with_sources((total, *part.sources[1:]))
        case Op.UPDATE if _is_zero(first):
            return total.apply(Op.UPDATE, total.apply(Op.SLICE, arg=part.arg) + part.sources[1], arg=part.arg)
        case Op.PAD if part.arg.fill.value == 0:
            spans = tuple(Span(before, size) for (before, _), size in zip(part.arg.widths, first.shape))
            return total.apply(Op.UPDATE, _accumulated(total.apply(Op.SLICE, arg=spans), first), arg=spans)
    return total + part


def _continuing(parts: dict[Node, Node], totals: Collection[Node]) -> tuple[dict[Node, Node], set[Node]]:
    """`parts`, where an inner loop that sums a part from zero starts from its total instead; and those totals.

    Otherwise every iteration would clear and add a whole gradient, though the inner loop touches a few rows of it.
    """
    order = topological_order(parts.values())
    readers = reader_counts(order, parts.values())
    starts: dict[Node, dict[int, Node]] = {}
    for total in totals:
        part = parts.get(total)
        if part and part.op is Op.OUTPUT and readers[part] == 1 and part.sources[0].op is Op.LOOP:
            call = part.sources[0]
            is_total = call.arg.body.carries - call.arg.body.totals <= part.arg < call.arg.body.carries
            if is_total and _is_zero(call.sources[part.arg]):
                starts.setdefault(call, {})[part.arg] = total
    done: dict[Node, Node] = {}
    for node in order:
        own = starts.get(node, {})
        sources = (own.get(number) or done.get(source, source) for number, source in enumerate(node.sources))
        done[node] = node.with_sources(tuple(sources))
    continued = {total for own in starts.values() for total in own.values()}
    return {total: done[part] for total, part in parts.items()}, continued


def seeds_of(outputs: Sequence[Node], gradients: Sequence[Node | None]) -> dict[Node, Node]:
    """The gradient of each output that has one. One node may be several outputs, so each gets an alias of its own."""
    return {output.apply(Op.ALIAS): gradient for output, gradient in zip(outputs, gradients) if gradient is not None}


def _part(loop: Loop, start: Index, trips: Index, inputs: Sequence[Node]) -> list[Node]:
    """`trips` iterations of the loop from `start` on."""
    count = loop.body.carries
    return looped(trips, inputs[:count], inputs[count:], lambda index, inner: loop.iteration(start + index, inner))


def _in_segments(loop: Loop, inputs: Sequence[Node]) -> list[Node]:
    """The same results from a loop of loops. Its adjoint stacks the carries of only one segment at a time."""
    count, trips = loop.body.carries, loop.trips
    length = max(math.isqrt(trips), 1) if isinstance(trips, int) else 1 << (doublings(trips) // 2)
    segments, rest = trips // length, trips % length
    carries, captured = inputs[:count], inputs[count:]
    results = looped(segments, carries, captured, lambda index, inner: _part(loop, index * length, length, inner))
    stacks = [each.reshape((segments * length, *each.shape[2:])) for each in results[count:]]
    if rest == 0:
        return results[:count] + stacks
    last = _part(loop, segments * length, rest, [*results[:count], *captured])
    return last[:count] + [first.apply(Op.CONCATENATE, second, arg=0) for first, second in zip(stacks, last[count:])]


def _stacked_carries(call: Node, places: Sequence[int]) -> list[Node]:
    """What the carries at `places` are as each iteration starts, from a second run of the loop."""
    loop: Loop = call.arg
    graph = loop.body.graph
    # The graph starts with its carries, so their places are their numbers.
    saving = replace(loop.body, graph=graph._replace(outputs=(*graph.outputs, *places)))
    return call_results(Op.LOOP, call.sources, loop._replace(body=saving))[len(graph.outputs) :]


def loop_adjoint(
    call: Node, gradients: Sequence[Node | None], needed: Sequence[bool], differentiate: Differentiate
) -> list[Node | None]:
    """The gradient of each source of the loop `call`, given those of its results."""
    loop: Loop = call.arg
    if loop.body.has_condition:
        raise GradientError(
            "a while_loop has no gradient. Use scan, with where() to leave finished values as they are."
        )
    if not loop.body.is_checkpointed:
        return _reversed_loop(call, gradients, needed, differentiate)
    targets = [source.apply(Op.ALIAS) for source in call.sources]
    wanted = list(itertools.compress(targets, needed))
    found = differentiate(seeds_of(_in_segments(loop, targets), gradients), wanted)
    return [found.get(target) for target in targets]


def _reversed_loop(
    call: Node, gradients: Sequence[Node | None], needed: Sequence[bool], differentiate: Differentiate
) -> list[Node | None]:
    """Its carries are the gradients of the loop's own, and then a running sum for each captured value's gradient."""
    loop: Loop = call.arg
    count, index = loop.body.carries, loop_index(loop.trips)
    step = loop.trips - 1 - index.index
    stacks = [parameter((loop.trips, *source.shape), source.dtype, source.device) for source in call.sources[:count]]
    captured = dict(zip(stand_ins(call.sources[count:]), call.sources[count:]))
    inputs = [*(row(stack, step).apply(Op.ALIAS) for stack in stacks), *captured]
    # A carry that leads to no gradient is left out: its zeros would turn an infinite slope into NaN.
    reached = loop.body.reached_from(number for number, gradient in enumerate(gradients) if gradient is not None)
    places = [place for place in sorted(reached) if place < count or needed[place]]
    totals = {place: parameter(*inputs[place].type) for place in places}
    seeds = [totals.get(place) for place in range(count)]
    for gradient in gradients[count:]:
        if gradient is None:
            seeds.append(None)
            continue
        stand_in = parameter(*gradient.type)
        captured[stand_in] = gradient
        seeds.append(row(stand_in, step))
    found = differentiate(seeds_of(loop.iteration(step, inputs), seeds), [inputs[place] for place in places])

    sums = [total for place, total in totals.items() if place >= count]
    parts = {total: found[inputs[place]] for place, total in totals.items() if inputs[place] in found}
    parts, continued = _continuing(parts, sums)
    results, carries = [], {}
    for place, total in totals.items():
        part, zeros = parts.get(total), constant(0, *total.type)
        if place < count or total in continued:
            results.append(part or zeros)
        else:
            results.append(_accumulated(total, part) if part else total)
        carries[total] = (gradients[place] or zeros) if place < count else zeros
    read = set(topological_order(results))
    if saved := [place for place, stack in enumerate(stacks) if stack in read]:
        captured |= zip((stacks[place] for place in saved), _stacked_carries(call, saved))
    ends = closed_loop(loop.trips, index, carries, captured, results, totals=len(sums)) if results else []
    adjoints = dict(zip(totals, ends))
    return [adjoints.get(place) for place in range(len(inputs))]
