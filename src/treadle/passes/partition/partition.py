"""Partitioning: from a graph on groups of devices to one on single devices, with collective calls between them.

Each node gets the layout that its op gives most cheaply. Data moves only when a reader needs another layout, so a
partial result may be added to others, and is reduced to just the members that want it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir.index import Index, product
from treadle.ir.loop import Loop, closed_loop, loop_index, stand_ins
from treadle.ir.node import Node, call_results, constant, inverse_order, parameter, topological_order, with_size
from treadle.ir.ops import Kind, Op, Span
from treadle.ir.shape import actual_shape, capacity
from treadle.ir.sharding import (
    Collective,
    Layout,
    Partial,
    Placement,
    Split,
    is_distributed,
    is_group,
    members,
    moved,
    own_members,
)
from treadle.passes.partition.exchange import TOKEN, Exchange, placeholder
from treadle.passes.partition.rules import RULES, Source, Strategy
from treadle.passes.simplify import simplify
from treadle.support.recorder import recorder
from treadle.support.traversal import postorder

Parts = list[Node]
"""A node for each member that this process computes for."""

_PLACING = (Op.COPY, Op.SHARD, Op.SHARD_LIKE, Op.AFTER)
"""Their result is their first source, wherever it lies."""
_VIEWS = (Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.WINDOW)


class Setup(NamedTuple):
    rank: int
    sends_16_bits: bool
    """Whether partial sums that end as 16-bit floats are rounded before they travel."""


class _Result(NamedTuple):
    placement: Placement
    parts: Parts


def _as_stored(layout: Layout) -> Placement:
    """How a value in `layout` lies once it is stored. A partial one is reduced, and so replicated."""
    return layout if isinstance(layout, Split) else None


def _stacked(placement: Placement) -> Placement:
    """How values with `placement` lie when they are stacked along a new first axis."""
    return placement._replace(axis=placement.axis + 1) if placement else None


def _data_sources(node: Node) -> Sequence[Node]:
    return node.sources[:1] if node.op in _PLACING else node.sources


def _flat(values: Sequence[Parts]) -> list[Node]:
    return [part for parts in values for part in parts]


def _combined(parts: Sequence[Node], device: str, combine: Op) -> Node:
    return functools.reduce(lambda total, part: total.apply(combine, part), (moved(part, device) for part in parts))


def _joined(pieces: Sequence[Node], axis: int, size: Index, device: str) -> Node:
    """The concatenation of `pieces` on `device`. Their sizes add up to `size`, but maybe not as an expression."""
    first, *others = (moved(piece, device) for piece in pieces)
    whole = first.apply(Op.CONCATENATE, *others, arg=axis)
    return whole if whole.shape[axis] == size else whole.slice(axis, Span(0, size))


def _leading(part: Node, axis: int) -> list[int]:
    """The order that brings `axis` first, where each member's share is one dense range."""
    return [axis, *(each for each in range(len(part.shape)) if each != axis)]


def _has_known_overlaps(old: Split, new: Split) -> bool:
    """Whether it is known which members' parts overlap. Along one axis, that needs constant bounds."""
    return old.axis != new.axis or (old.is_constant and new.is_constant)


class Partition:
    """A graph's nodes, each with its layout, and with the nodes that compute its parts on single devices."""

    def __init__(self, setup: Setup) -> None:
        self.exchange, self._setup = Exchange(), setup
        self.layouts: dict[Node, Layout] = {}
        self._parts: dict[tuple[Node, Layout], Parts] = {}
        self._depths: dict[Node, int] = {}
        """At most how many collectives, one after another, a node's parts depend on."""
        self._bases: dict[Node, Node] = {}
        """For a view, the node whose data it shows. Moving the base costs no more than moving the view."""
        self._without_data: dict[Node, dict[str, Node]] = {}
        """The nodes that depend on no data, each with its copy by device. They are computed again, and never moved."""
        self._copied_from: dict[Node, Node] = {}
        """For a copy to a group, the value on a single device."""
        self._results: dict[Node, list[_Result]] = {}
        """For a call, each of its results."""

    def _own(self, node: Node) -> dict[int, str]:
        """The members of the node's group that this process computes for, each with its device."""
        return own_members(node.device, self._setup.rank)

    def _set(self, node: Node, layout: Layout, parts: Parts) -> None:
        self.layouts[node], self._parts[node, layout] = layout, parts

    def enter(self, node: Node, placement: Placement) -> Parts:
        """Makes `node` an input. Gives the parameters that stand for its parts."""
        parts = []
        for member, device in self._own(node).items():
            shape = with_size(node.shape, placement.axis, placement.sizes[member]) if placement else node.shape
            parts.append(parameter(shape, node.dtype, device))
        self._set(node, placement, parts)
        self._depths[node] = 0
        return parts

    def placement(self, node: Node) -> Placement:
        return _as_stored(self.layouts[node])

    # Computing.

    def add(self, outputs: Sequence[Node]) -> None:
        for node in recorder.attributed(topological_order(outputs)):
            if node in self.layouts:
                continue
            self._depths[node] = max((self._depths[source] for source in node.sources), default=0)
            if node.op.kind is not Kind.CALL and all(source in self._without_data for source in _data_sources(node)):
                self._without_data[node] = {}
            if node.op in _VIEWS:
                self._bases[node] = self._bases.get(node.sources[0], node.sources[0])
            if node.op.kind is Kind.CALL:
                self.layouts[node] = None
                self._results[node] = self._loop(node) if node.op is Op.LOOP else self._custom(node)
            elif node.op is Op.OUTPUT:
                self._set(node, *self._results[node.sources[0]][node.arg])
            elif node in self._without_data:
                self.layouts[node] = _as_stored(self._choose(node).layout)
            elif node.op is Op.COPY:
                self._copy(node)
            else:
                self._compute(node, self._choose(node))

    def _choose(self, node: Node) -> Strategy:
        layouts = [self.layouts[source] for source in node.sources]
        if node.op in (Op.SHARD, Op.SHARD_LIKE):
            placement = node.arg if node.op is Op.SHARD else _as_stored(layouts[1])
            return Strategy(placement, [placement], lambda _, parts: parts[0])
        if node.op is Op.AFTER:
            return Strategy(layouts[0], layouts[:1], functools.partial(self._after, node))
        is_narrowing = node.op is Op.CAST and node.sources[0].dtype.is_float and node.dtype.arithmetic is not node.dtype
        if is_narrowing and self._setup.sends_16_bits and layouts == [Partial(Op.ADD)]:
            return Strategy(layouts[0], layouts)
        whole = Strategy(None, [None] * len(layouts))
        if node.op is Op.COPY or not any(layouts):
            return whole
        return RULES[node.op](node, [*map(Source, layouts, map(self._weight, node.sources))]) or whole

    def _weight(self, node: Node) -> int:
        return 0 if node in self._without_data else capacity(self._bases.get(node, node).shape)

    def _after(self, node: Node, member: int, parts: Parts) -> Node:
        """Each part waits for the others' parts on its own device, however those lie."""
        others = _flat([self._parts.get((source, self.layouts[source]), []) for source in node.sources[1:]])
        return parts[0].apply(Op.AFTER, *(each for each in others if each.device == parts[0].device))

    def _needed(self, reader: Node, source: Node, layout: Layout) -> Parts:
        """The parts of `source` in `layout`. If they may take a collective, `reader` comes after that."""
        if self.layouts[source] not in (None, layout) and source not in self._without_data:
            self._depths[reader] = max(self._depths[reader], self._depths[source] + 1)
        return self.parts(source, layout)

    def _compute(self, node: Node, choice: Strategy) -> None:
        source = node.sources[0]
        if node.op is Op.SHARD and node.arg is None and source in self._copied_from and is_distributed(node.device):
            self._broadcast(node, source)
            return
        needed = [self._needed(node, *pair) for pair in zip(node.sources, choice.needs)]
        build = choice.build or (lambda _, parts: parts[0].apply(node.op, *parts[1:], arg=node.arg))
        self._set(node, choice.layout, [build(member, parts) for member, *parts in zip(self._own(node), *needed)])

    def _custom(self, call: Node) -> list[_Result]:
        """A kernel's axes are its author's, so every member runs all of it."""
        needed = [self._needed(call, source, None) for source in call.sources]
        results = []
        for device, *sources in zip(self._own(call).values(), *needed):
            types = tuple((shape, dtype, device) for shape, dtype, _ in call.arg.types)
            results.append(call_results(call.op, sources, call.arg._replace(types=types)))
        return [_Result(None, list(parts)) for parts in zip(*results)]

    def _settled_body(
        self, call: Node, inputs: list[Node], results: list[Node]
    ) -> tuple[Partition, list[Parts], list[Placement]]:
        """A loop's body, partitioned so that each carry ends as it starts; and its inputs' parts and placements.

        A carry that starts replicated and ends split is made to start split. That may split another, so this repeats.
        """
        count, placements = call.arg.body.carries, [*map(self.placement, call.sources)]
        while True:
            body = Partition(self._setup)
            inner = [*map(body.enter, inputs, placements)]
            body.add(results)
            ends = [start or body.placement(result) for start, result in zip(placements[:count], results)]
            if ends == placements[:count]:
                return body, inner, placements
            placements[:count] = ends

    def _loop(self, call: Node) -> list[_Result]:
        loop: Loop = call.arg
        index, inputs, count = loop_index(loop.trips), stand_ins(call.sources), loop.body.carries
        results = simplify(loop.iteration(index.index, inputs))
        body, inner, placements = self._settled_body(call, inputs, results)
        outer = [self._needed(call, source, placement) for source, placement in zip(call.sources, placements)]
        ends = [*placements[:count], *map(body.placement, results[count:])]
        nexts = [*map(body.parts, results, ends)]
        carries = dict(zip(_flat(inner[:count]), _flat(outer[:count])))
        captured = dict(zip(_flat(inner[count:]), _flat(outer[count:])))
        updates, outputs = _flat(nexts[:count]), _flat(nexts[count:])

        # The token that orders the collectives between ranks is one more carry.
        first_token, token_before = parameter(*TOKEN), placeholder(TOKEN)
        last_token, whole = body.exchange.finish(first_token, updates + outputs)
        updates, outputs = whole[: len(updates)], whole[len(updates) :]
        if body.exchange.crosses_ranks:
            carries[first_token] = token_before
            updates.append(last_token)

        closed = iter(closed_loop(loop.trips, index, carries, captured, updates + outputs, loop.body.has_condition))

        def taken(placement: Placement, parts: Parts) -> _Result:
            return _Result(placement, [next(closed) for _ in parts])

        # The loop gives the carries, then the token if it has one, and then the stacked outputs.
        found = [*map(taken, ends[:count], nexts[:count])]
        if body.exchange.crosses_ranks:
            self.exchange.take_turn(self._depths[call], token_before, next(closed))
        self._depths[call] += 1
        return [*found, *map(taken, map(_stacked, ends[count:]), nexts[count:])]

    # Moving.

    def _copy(self, node: Node) -> None:
        (source,) = node.sources
        if self.layouts[source] is not None:
            self._depths[node] += 1
        if not is_group(node.device):
            self._set(node, None, [self._collected(source, node.device)])
            return
        whole = self._copied_from[node] = self._collected(source, next(iter(self._own(source).values())))
        self._set(node, None, [moved(whole, device) for device in self._own(node).values()])

    def _collected(self, node: Node, device: str) -> Node:
        """All of `node` on one device of this process."""
        layout, base = self.layouts[node], self._bases.get(node, node)
        if layout is None or is_distributed(node.device) or (base, None) in self._parts:
            wholes = self.parts(node, None)
            return moved(next((whole for whole in wholes if whole.device == device), wholes[0]), device)
        if isinstance(layout, Split):
            return _joined(self._parts[node, layout], layout.axis, node.shape[layout.axis], device)
        return self._reduced(node, layout, [device])[0]

    def _broadcast(self, node: Node, source: Node) -> None:
        """Sends rank 0's value to all. Each rank has made a value of its own, and replicas must be equal."""
        size, parts = product(node.shape), self.parts(source, None)
        bounds = (0, *[size] * len(members(node.device)))
        collective = Collective(node.device, None, size, bounds, (parts[0].type,))
        self._set(node, None, self.exchange.request(self._depths[node], collective, parts))
        self._depths[node] += 1

    def parts(self, node: Node, layout: Layout) -> Parts:
        """The members' parts of `node`, which has been added, in `layout`."""
        if (node, layout) not in self._parts:
            assert not isinstance(layout, Partial)
            self._parts[node, layout] = self._whole(node) if layout is None else self._split(node, layout)
        return self._parts[node, layout]

    def _whole(self, node: Node) -> Parts:
        """All of `node` on each member. Of a view, the base is moved, and the view is then taken again."""
        if node in self._without_data:
            return [self._computed_on(node, device) for device in self._own(node).values()]
        views = []
        while node.op in _VIEWS and (node, None) not in self._parts:
            views.append(node)
            node = node.sources[0]
        if (node, None) not in self._parts:
            layout = self.layouts[node]
            assert layout is not None
            if isinstance(layout, Split):
                self._parts[node, None] = self._gathered(node, layout)
            else:
                self._parts[node, None] = self._reduced(node, layout, list(self._own(node).values()))
        parts = self._parts[node, None]
        for view in reversed(views):
            parts = self._parts[view, None] = [part.apply(view.op, arg=view.arg) for part in parts]
        return parts

    def _computed_on(self, node: Node, device: str) -> Node:
        def needs(each: Node) -> Sequence[Node]:
            return () if device in self._without_data[each] else _data_sources(each)

        for each in postorder([node], needs):
            if sources := tuple(self._without_data[source][device] for source in needs(each)):
                own = sources[0] if each.op in _PLACING else sources[0].apply(each.op, *sources[1:], arg=each.arg)
                self._without_data[each][device] = own
            else:
                self._without_data[each].setdefault(device, Node(each.op, (), each.arg, each.shape, each.dtype, device))
        return self._without_data[node][device]

    def _split(self, node: Node, split: Split) -> Parts:
        own, layout, base = self._own(node), self.layouts[node], self._bases.get(node, node)
        if node in self._copied_from:
            return [moved(self._copied_from[node].slice(split.axis, split.span(each)), own[each]) for each in own]
        is_at_hand = layout is None or node in self._without_data or (base, None) in self._parts
        if not is_at_hand and product(base.shape) == product(node.shape):
            if isinstance(layout, Partial):
                return self._reduced(node, layout, list(own.values()), split)
            if isinstance(layout, Split) and not is_distributed(node.device) and _has_known_overlaps(layout, split):
                return [self._fetched(node, layout, split, each) for each in own]
        return [whole.slice(split.axis, split.span(each)) for each, whole in zip(own, self.parts(node, None))]

    def _fetched(self, node: Node, old: Split, new: Split, member: int) -> Node:
        """A member's new part, made of what each of the others has of it."""
        parts, device = self._parts[node, old], self._own(node)[member]
        if old.axis != new.axis:
            pieces = [part.slice(new.axis, new.span(member)) for part in parts]
            return _joined(pieces, old.axis, node.shape[old.axis], device)
        pieces, ends = [], actual_shape(new.bounds[member : member + 2])
        for part, first, size in zip(parts, actual_shape(old.bounds), actual_shape(old.sizes)):
            low, high = (min(max(end - first, 0), size) for end in ends)
            pieces.append(part.slice(new.axis, Span(low, high - low)))
        return _joined(pieces, old.axis, new.sizes[member], device)

    def _gathered(self, node: Node, split: Split) -> Parts:
        parts = self._parts[node, split]
        if not is_distributed(node.device):
            return [_joined(parts, split.axis, node.shape[split.axis], device) for device in self._own(node).values()]
        order = _leading(node, split.axis)
        shape = tuple(node.shape[axis] for axis in order)
        bounds = tuple(bound * product(shape[1:]) for bound in split.bounds)
        collective = Collective(node.device, None, bounds[-1], bounds, ((shape, node.dtype, parts[0].device),))
        (whole,) = self.exchange.request(self._depths[node], collective, [parts[0].permute(order)])
        return [whole.permute(inverse_order(order))]

    def _reduced(self, node: Node, partial: Partial, devices: Sequence[str], split: Split | None = None) -> Parts:
        """The parts, combined: all of the result on each of `devices`, or its own share of `split`."""
        order = _leading(node, split.axis) if split else list(range(len(node.shape)))
        parts = [part.permute(order) for part in self._parts[node, partial]]
        shape, dtype, _ = parts[0].type
        is_constant = isinstance(product(shape), int) and (split is None or split.is_constant)
        if is_distributed(node.device) or is_constant:
            shapes = [shape] * len(devices)
            bounds = None
            if split:
                shapes = [(split.sizes[member], *shape[1:]) for member in self._own(node)]
                bounds = tuple(bound * product(shape[1:]) for bound in split.bounds)
            types = tuple((each, dtype, device) for each, device in zip(shapes, devices))
            collective = Collective(node.device, partial.combine, product(shape), bounds, types)
            totals = self.exchange.request(self._depths[node], collective, parts)
        else:
            # The chunks of a collective lie at fixed offsets, so each device fetches what it needs and combines it.
            shares = [parts] * len(devices)
            if split:
                shares = [[part.slice(0, split.span(member)) for part in parts] for member in self._own(node)]
            totals = [_combined(share, device, partial.combine) for share, device in zip(shares, devices)]
        return [total.permute(inverse_order(order)).cast(node.dtype) for total in totals]

    def finish(self, outputs: Parts) -> Parts:
        """`outputs` with their collectives made. Across ranks the last token follows, so that no rank skips a call."""
        token, outputs = self.exchange.finish(constant(0, *TOKEN), outputs)
        return [*outputs, token] if self.exchange.crosses_ranks else outputs
