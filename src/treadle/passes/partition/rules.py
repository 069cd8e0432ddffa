"""How each op works on a group: the layout that it gives, and those that it needs of its sources.

A rule is asked only if some source is not replicated. If it gives None, every member computes the whole result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from treadle.ir.division import exact_quotient
from treadle.ir.index import Index, Shape, ceil_divide, product
from treadle.ir.node import Node, with_size
from treadle.ir.ops import Kind, Op, Span, identity_of
from treadle.ir.shape import actual_shape, capacity
from treadle.ir.sharding import Layout, Partial, Split
from treadle.passes.rule_table import RuleTable

Build: TypeAlias = Callable[[int, list[Node]], Node]
"""A member's part of a node, from the member's number and its parts of the sources."""


class Source(NamedTuple):
    layout: Layout
    weight: int
    """How many elements would have to move to give it another layout."""


class Strategy(NamedTuple):
    layout: Layout
    needs: Sequence[Layout]
    build: Build | None = None
    """By default, the same op with the same arg."""


Rule: TypeAlias = Callable[[Node, Sequence[Source]], Strategy | None]
RULES = RuleTable[Rule]()
rule = RULES.rule


def _heaviest(sources: Sequence[Source], fits: Callable[[Split], bool] = lambda split: True) -> Split | None:
    """The split that leaves the most data where it is."""
    splits = [(layout, weight) for layout, weight in sources if isinstance(layout, Split) and fits(layout)]
    return max(splits, key=lambda pair: pair[1])[0] if splits else None


def _keeping_split(sources: Sequence[Source], fits: Callable[[Split], bool] = lambda split: True) -> Strategy | None:
    """Each member applies the op to its own parts, with all the sources split alike."""
    split = _heaviest(sources, fits)
    return split and Strategy(split, [split] * len(sources))


def _with_arg(node: Node, arg: Callable[[int], Any]) -> Build:
    return lambda member, parts: parts[0].apply(node.op, *parts[1:], arg=arg(member))


def _with_own_shape(node: Node, split: Split) -> Build:
    return _with_arg(node, lambda member: with_size(node.shape, split.axis, split.sizes[member]))


@rule(*(op for op in Op if op.kind is Kind.ELEMENTWISE), Op.CONTIGUOUS, Op.CHECK)
def _elementwise(node: Node, sources: Sequence[Source]) -> Strategy | None:
    is_sum = node.op is Op.ADD and node.dtype.arithmetic is node.dtype
    if is_sum and all(layout == Partial(Op.ADD) for layout, _ in sources):
        return Strategy(Partial(Op.ADD), [Partial(Op.ADD)] * 2)
    if node.op is Op.CONTIGUOUS and node.arg is not None:
        return None  # Its opts name the axes of the whole kernel.
    return _keeping_split(sources)


@rule(Op.PERMUTE)
def _permute(node: Node, sources: Sequence[Source]) -> Strategy:
    layout = sources[0].layout
    if isinstance(layout, Split):
        return Strategy(layout._replace(axis=node.arg.index(layout.axis)), [layout])
    return Strategy(layout, [layout])


def _rescaled(bounds: Sequence[Index], old_step: Index, new_step: Index) -> tuple[Index, ...] | None:
    """The same places counted in steps of another length, if each is a whole number of those at all sizes."""
    found = [exact_quotient(bound * old_step, new_step) for bound in bounds]
    return None if None in found else tuple(each for each in found if each is not None)


@rule(Op.RESHAPE)
def _reshape(node: Node, sources: Sequence[Source]) -> Strategy | None:
    """A split survives on the new axis that starts where the old one does."""
    split, old, new = sources[0].layout, node.sources[0].shape, node.shape
    if not isinstance(split, Split):
        return Strategy(split, [split])
    outer = product(old[: split.axis])
    axis = max((axis for axis in range(len(new)) if product(new[:axis]) == outer), default=None)
    if axis is None or 0 in new:
        return None
    old_step, new_step = product(old[split.axis + 1 :]), product(new[axis + 1 :])
    if (bounds := _rescaled(split.bounds, old_step, new_step)) is None:
        # A bound falls inside an element of the new axis, so the source is first split again.
        bounds = Split.even(axis, new[axis], len(split.sizes)).bounds
        if (needed := _rescaled(bounds, new_step, old_step)) is None:
            return None
        split = split._replace(bounds=needed)
    result = Split(axis, bounds)
    return Strategy(result, [split], _with_own_shape(node, result))


@rule(Op.EXPAND)
def _expand(node: Node, sources: Sequence[Source]) -> Strategy | None:
    split = _heaviest(sources, lambda each: node.shape[each.axis] == node.sources[0].shape[each.axis])
    return split and Strategy(split, [split], _with_own_shape(node, split))


@rule(Op.WINDOW)
def _window(node: Node, sources: Sequence[Source]) -> Strategy | None:
    return _keeping_split(sources, lambda each: all(window.axis != each.axis for window in node.arg))


@rule(Op.PREFIX)
def _prefix(node: Node, sources: Sequence[Source]) -> Strategy | None:
    return _keeping_split(sources, lambda each: each.axis not in node.arg.axes)


@rule(Op.SORT)
def _sort(node: Node, sources: Sequence[Source]) -> Strategy | None:
    return _keeping_split(sources, lambda each: each.axis != node.arg.axis)


@rule(Op.SEARCH)
def _search(node: Node, sources: Sequence[Source]) -> Strategy | None:
    """Members may divide the rows, or else each row's values."""
    last = len(node.shape) - 1
    if by_rows := _keeping_split(sources, lambda each: each.axis != last):
        return by_rows
    split = _heaviest(sources[1:])
    return split and Strategy(split, [None, split])


@rule(Op.CONCATENATE)
def _concatenate(node: Node, sources: Sequence[Source]) -> Strategy | None:
    return _keeping_split(sources, lambda each: each.axis != node.arg)


@rule(Op.PAD)
def _pad(node: Node, sources: Sequence[Source]) -> Strategy | None:
    """Along the split axis, the first member takes what goes before, and the last what goes after."""
    widths = node.arg.widths
    split = _heaviest(sources, lambda each: all(isinstance(width, int) for width in widths[each.axis]))
    if split is None:
        return None
    axis, bounds = split
    before, after = widths[axis]

    def padding(member: int) -> Any:
        own = (before if member == 0 else 0, after if member == len(split.sizes) - 1 else 0)
        return node.arg._replace(widths=(*widths[:axis], own, *widths[axis + 1 :]))

    padded = Split(axis, (0, *(before + bound for bound in bounds[1:-1]), before + bounds[-1] + after))
    return Strategy(padded, [split], _with_arg(node, padding))


class _Sliced(NamedTuple):
    """A slice of a split value, of which each member keeps what it has."""

    split: Split
    own_spans: Callable[[int], tuple[Span, ...]]
    """What a member takes of its own part."""


def _sliced(node: Node, split: Layout) -> _Sliced | None:
    if not isinstance(split, Split):
        return None
    spans, axis = node.arg, split.axis
    start, size, step = spans[axis]
    if spans[axis] == Span(0, node.sources[0].shape[axis]):
        kept = split
    elif isinstance(start, int) and isinstance(size, int) and split.is_constant and step > 0:
        taken_before = (int(ceil_divide(bound - start, step)) for bound in actual_shape(split.bounds))
        kept = Split(axis, tuple(min(max(count, 0), size) for count in taken_before))
    else:
        return None

    def own_spans(member: int) -> tuple[Span, ...]:
        first = start + kept.bounds[member] * step - split.bounds[member] if kept.sizes[member] != 0 else 0
        return (*spans[:axis], Span(first, kept.sizes[member], step), *spans[axis + 1 :])

    return _Sliced(kept, own_spans)


@rule(Op.SLICE)
def _slice(node: Node, sources: Sequence[Source]) -> Strategy | None:
    split = sources[0].layout
    found = _sliced(node, split)
    return found and Strategy(found.split, [split], _with_arg(node, found.own_spans))


@rule(Op.UPDATE)
def _update(node: Node, sources: Sequence[Source]) -> Strategy | None:
    """The base stays where it is, since it is the larger and is written in place, unless it costs nothing to move."""
    whole = [Span(0, size) for size in node.shape]
    split = sources[0].layout
    if not sources[0].weight:
        split = _heaviest(sources[1:], lambda each: node.arg[each.axis] == whole[each.axis]) or split
    found = _sliced(node, split)
    return found and Strategy(split, [split, found.split], _with_arg(node, found.own_spans))


@rule(Op.REDUCE)
def _reduce(node: Node, sources: Sequence[Source]) -> Strategy | None:
    layout, combine, axes = sources[0].layout, node.arg.combine, node.arg.axes
    if isinstance(layout, Partial) and layout.combine is not combine:
        return None
    if isinstance(layout, Split) and layout.axis not in axes:
        return Strategy(layout, [layout])
    is_rounded = combine in (Op.ADD, Op.MUL) and node.dtype.is_float

    def build(_: int, parts: list[Node]) -> Node:
        part = parts[0].cast(node.dtype.arithmetic) if is_rounded else parts[0]
        return part.reduce(combine, [axis for axis in axes if part.shape[axis] != 1])

    return Strategy(Partial(combine), [layout], build)


def _for_positions(positions: Node, split: Split, shape: Shape) -> Split | None:
    """Positions may be broadcast to `shape` along the split axis, and then every member needs them."""
    return split if positions.shape[split.axis] == shape[split.axis] else None


def _spanning(node: Node, sources: Sequence[Source], shape: Shape) -> list[Source]:
    """The sources, without the splits of axes that are broadcast to `shape` or otherwise differ from it."""
    found = []
    for source, (layout, weight) in zip(node.sources, sources):
        is_narrow = isinstance(layout, Split) and source.shape[layout.axis] != shape[layout.axis]
        found.append(Source(None if is_narrow else layout, weight))
    return found


def _gather_own(node: Node, split: Split, member: int, parts: list[Node]) -> Node:
    """Each member gives the rows that it has, and -0.0, which changes no sum, for the others."""
    table, positions = parts
    start, size = int(split.bounds[member]), int(split.sizes[member])
    nothing = -0.0 if node.dtype.is_float else 0
    if not size:
        return positions.expand(node.shape).filled(nothing, node.dtype)
    is_own = (positions > start - 1) & (positions < start + size)
    found = table.apply(Op.GATHER, is_own.where(positions - start, 0), arg=node.arg)
    return is_own.expand(node.shape).where(found, nothing)


@rule(Op.GATHER)
def _gather(node: Node, sources: Sequence[Source]) -> Strategy | None:
    """A table that is split along its indexed axis stays where it is, if the result is the smaller."""
    table, positions = node.sources
    axis, own = node.arg, sources[0].layout
    is_summable = node.dtype.is_float or node.dtype.is_integer
    sources = _spanning(node, sources, node.shape)
    if isinstance(own, Split) and own.axis == axis:
        if is_summable and own.is_constant and capacity(node.shape) < capacity(table.shape):
            return Strategy(Partial(Op.ADD), [own, None], functools.partial(_gather_own, node, own))
        sources = sources[1:]
    if (split := _heaviest(sources)) is None:
        return None
    return Strategy(split, [None if split.axis == axis else split, _for_positions(positions, split, node.shape)])


@rule(Op.SCATTER)
def _scatter(node: Node, sources: Sequence[Source]) -> Strategy | None:
    """If the values are split along the indexed axis, each member scatters its own into a partial result."""
    _, positions, values = node.sources
    combine, axis = node.arg
    sources = _spanning(node, sources, values.shape)
    if split := _heaviest(sources, lambda each: each.axis != axis):
        return Strategy(split, [split, _for_positions(positions, split, values.shape), split])
    split = _heaviest(sources[1:], lambda each: each.axis == axis)
    if split is None or combine is None or node.dtype.arithmetic is not node.dtype:
        return None

    def build(member: int, parts: list[Node]) -> Node:
        base = parts[0].filled(identity_of(combine, node.dtype).value) if member else parts[0]
        return base.apply(Op.SCATTER, *parts[1:], arg=node.arg)

    return Strategy(Partial(combine), [None, _for_positions(positions, split, values.shape), split], build)
