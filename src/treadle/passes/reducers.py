"""Reducers whose state is a tuple: two reductions in one pass over memory, though the second needs the first.

Variance needs the mean, and argmax and logsumexp need the maximum. Where the values do not fit in a cache, they are cut
into blocks that do. Each block is reduced by itself to a state, such as its maximum and the place of that. Once the
first reduction is finished from the states, a law of algebra merges them into the second.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from treadle.analysis.contractions import as_factor, is_sum
from treadle.analysis.policy import Policy
from treadle.analysis.shapes import long_axes
from treadle.ir.dtype import unsigned_of
from treadle.ir.graph import symbols_in
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Kind, Op, Span
from treadle.ir.pattern import Pattern
from treadle.ir.shape import capacity
from treadle.passes.rewriting import has_opts, reader_counts, rebuilt, split_axis
from treadle.support.recorder import recorder
from treadle.support.traversal import postorder
from treadle.targets.target import Target

Axes: TypeAlias = Sequence[int]
State: TypeAlias = tuple[Node, ...]
CACHES_OF_VALUES = 4
"""Fewer values than fill this many L2 caches are read again more cheaply than another kernel is started."""
ROWS_OF_A_BLOCK = 32
"""A block's length where the lanes hold outputs. A prefetcher follows about this many rows side by side."""
FEWEST_BLOCKS = 8
"""A reduction of fewer blocks is left as it is."""


class Reducer(NamedTuple):
    """A second reduction, by `combine`, of a term that depends on a `statistic` of a first one over `x`."""

    combine: Op
    term: Pattern
    holds: Callable[..., bool]
    """Whether the law applies, given the first reduction and what the pattern named besides `x`."""
    update: Callable[..., State]
    """The state of a block, from its first reduction, the axes, and its part of `x` and of any `places`."""
    merge: Callable[..., Node]
    """What a block adds to the second reduction, from its number of elements, the statistic and its state."""


def _moments(total: Node, axes: Axes, x: Node) -> State:
    """A rounded mean, what the rounding left out, and the squared deviations from the two together."""
    count = capacity(x.shape) // capacity(total.shape)
    deviations = x - (total / count).expand(x.shape)
    error = deviations.reduce(Op.ADD, axes) / count
    deviations -= error.expand(x.shape)
    return total, error, (deviations * deviations).reduce(Op.ADD, axes)


def _merged_moments(count: int, mean: Node, total: Node, error: Node, squares: Node) -> Node:
    """sum((x - m)²) = sum((x - c)²) + n * (c - m)², where c is the mean of x."""
    shift = total / count - mean + error
    return squares + shift * shift * count


def _shifted_moments(count: int, shift: Node, total: Node, error: Node, squares: Node) -> State:
    """The moments of `x - shift`, from those of `x`. Its mean is small enough to take in the error."""
    error = (error.apply(Op.ABS) < float("inf")).where(error, 0)
    return (total / count - shift.expand(total.shape) + error) * count, error.filled(0), squares


def _powers(peak: Node, axes: Axes, x: Node) -> State:
    is_infinite = peak.apply(Op.ABS).equals(float("inf"))
    return peak, (x - is_infinite.where(0, peak).expand(x.shape)).apply(Op.EXP).reduce(Op.ADD, axes)


def _merged_powers(count: int, shift: Node, peak: Node, powers: Node) -> Node:
    """sum(exp(x - s)) = sum(exp(x - p)) * exp(p - s)."""
    return powers * (peak - shift).apply(Op.EXP)


def _where_best(best: Node, values: Node, places: Node) -> Node:
    is_best = values.equals(best.expand(values.shape)) | values.apply(Op.NE, values)
    return is_best.where(places, places.dtype.max)


def _first_place(best: Node, axes: Axes, x: Node, places: Node) -> State:
    return best, _where_best(best, x, places).reduce(Op.MIN, axes)


def _merged_places(count: int, best: Node, own_best: Node, place: Node) -> Node:
    """The first best of all is the first best of a block whose best it is."""
    return _where_best(best, own_best, place)


def _is_mean(first: Node, statistic: Node) -> bool:
    """Only then does an infinite value make the deviations NaN, as it does those of its block."""
    is_scaled = statistic.op in (Op.DIV, Op.MUL) and statistic.sources[1].op is Op.CONSTANT
    return is_sum(first) and is_scaled and statistic.sources[0] is first


def _follows_maximum(first: Node, statistic: Node) -> bool:
    return first.arg.combine is Op.MAX


def _is_extremum(first: Node, statistic: Node, places: Node, beyond: Node) -> bool:
    """Some element is the extremum, so what stands for the others matters only if it is less than a place."""
    positions = as_factor(places).base
    is_beyond = positions.op is Op.IOTA and beyond.arg.value >= capacity(positions.shape) - 1
    return statistic is first and first.arg.combine in (Op.MAX, Op.MIN) and is_beyond


def _is_integer_extremum(first: Node, **named: Node) -> bool:
    """Integers have no NaN to look for."""
    return first.dtype.is_integer and _is_extremum(first, **named)


_STATISTIC = Pattern(Op.EXPAND, "statistic")
_DEVIATION = Pattern(Op.SUB, "x", _STATISTIC)
_IS_BEST = Pattern(Op.EQ, "x", _STATISTIC)
_IS_BEST_OR_NAN = Pattern(Op.OR, _IS_BEST, Pattern(Op.NE, "x", "x"))
_BEYOND = Pattern(Op.CONSTANT, name="beyond")
REDUCERS = (
    Reducer(Op.ADD, Pattern(Op.MUL, _DEVIATION, _DEVIATION), _is_mean, _moments, _merged_moments),
    Reducer(Op.ADD, Pattern(Op.EXP, _DEVIATION), _follows_maximum, _powers, _merged_powers),
    Reducer(Op.MIN, Pattern(Op.WHERE, _IS_BEST_OR_NAN, "places", _BEYOND), _is_extremum, _first_place, _merged_places),
    Reducer(Op.MIN, Pattern(Op.WHERE, _IS_BEST, "places", _BEYOND), _is_integer_extremum, _first_place, _merged_places),
)


class _Pair(NamedTuple):
    """Two reductions of a graph that `reducer` does together."""

    reducer: Reducer
    first: Node
    second: Node
    statistic: Node
    operands: tuple[Node, ...]
    """`x`, and any `places`."""


class _Blocks(NamedTuple):
    """Blocks of equal length. Each part of their state has an element for each block."""

    length: int
    state: State


def _reductions_behind(statistic: Node, x: Node) -> Iterator[Node]:
    nodes = postorder([statistic], lambda node: node.sources if node.op.kind is Kind.ELEMENTWISE else ())
    return (node for node in nodes if node.op is Op.REDUCE and node.sources[0] is x)


def _pairs(second: Node) -> Iterator[_Pair]:
    for reducer in (each for each in REDUCERS if each.combine is second.arg.combine):
        for bound in reducer.term.matches(second.sources[0], {}):
            x, statistic = bound.pop("x"), bound["statistic"]
            for first in _reductions_behind(statistic, x):
                if first.shape == second.shape and reducer.holds(first, **bound):
                    yield _Pair(reducer, first, second, statistic, (x, bound["places"]) if "places" in bound else (x,))


def _centring(pair: _Pair) -> tuple[Node, Node] | None:
    """For the variance of `x - shift`, where the shift comes from the sum of `x`: that sum, and the shift."""
    if pair.reducer.update is not _moments:
        return None
    for bound in _DEVIATION.matches(pair.operands[0], {}):
        for total in _reductions_behind(bound["statistic"], bound["x"]):
            if is_sum(total) and total.shape == pair.first.shape:
                return total, bound["statistic"]
    return None


def _innermost_axis(x: Node) -> int:
    """The axis along which `x` lies in memory, though it may be transposed."""
    axis = as_factor(x).innermost
    return long_axes(x.shape)[-1] if axis is None else axis


def _block_length(pair: _Pair, target: Target) -> int | None:
    """How many terms a block should have; or None, if the second reduction finds its values in a cache as it is."""
    second = pair.second
    (term,), axes = second.sources, second.arg.axes
    itemsize = max(each.dtype.itemsize for each in (term, *term.sources))
    if symbols_in(term.shape) or capacity(term.shape) * itemsize < CACHES_OF_VALUES * target.l2_bytes:
        return None
    terms = capacity(term.shape) // capacity(second.shape)
    if long_axes(term.shape)[-1] not in axes:
        if _innermost_axis(pair.operands[0]) in axes:
            return None  # The terms are neighbours in memory after all, so blocks of a few rows would cut them short.
        return ROWS_OF_A_BLOCK if terms >= FEWEST_BLOCKS * ROWS_OF_A_BLOCK else None
    length = target.l1_bytes // 2 // itemsize
    is_cached = terms * itemsize <= target.staging_bytes and capacity(second.shape) > 2 * target.threads
    return None if is_cached or terms < FEWEST_BLOCKS * length else length


def _cut(x: Node, axes: Axes, length: int) -> tuple[list[Node], Axes]:
    """`x` as equal blocks of at most `length` terms, and a shorter one if any are left; and the axes of a block."""
    axis = next(each for each in axes if capacity(tuple(x.shape[inner] for inner in axes if inner > each)) <= length)
    inner = [each for each in axes if each > axis]
    size = int(x.shape[axis])
    most = min(length // capacity(tuple(x.shape[each] for each in inner)), size)
    rows = next(
        (count for count in range(most, most // 2, -1) if size % count == 0), most
    )  # A divisor, if one is near.
    count, left = divmod(size, rows)
    pieces = [split_axis(x.slice(axis, Span(0, count * rows)), axis, count, rows)]
    if left:
        pieces.append(split_axis(x.slice(axis, Span(size - left, left)), axis, 1, left))
    return pieces, [each + 1 for each in (axis, *inner)]


def _stored_together(state: State) -> State:
    """The same values, from one array of their bits. One kernel writes that, so it reads each block once."""
    shape = (len(state), *state[0].shape)
    widest = unsigned_of(max(state, key=lambda each: each.dtype.itemsize).dtype)
    stacked, *others = (
        each.apply(Op.BITCAST, arg=unsigned_of(each.dtype)).cast(widest).expand(shape) for each in state
    )
    for number, bits in enumerate(others, 1):
        stacked = stacked.positions(0).equals(number).where(bits, stacked)
    stacked = stacked.apply(Op.CONTIGUOUS)
    rows = (stacked.slice(0, Span(number, 1)).reshape(shape[1:]) for number in range(len(state)))
    return tuple(row.cast(unsigned_of(each.dtype)).apply(Op.BITCAST, arg=each.dtype) for row, each in zip(rows, state))


def _reduced_blocks(pair: _Pair, operands: Sequence[Node], length: int) -> Iterator[_Blocks]:
    """The states of the equal blocks, and then that of any shorter one."""
    cuts = [_cut(each, pair.first.arg.axes, length) for each in operands]
    axes = cuts[0][1]
    for x, *others in zip(*(pieces for pieces, _ in cuts)):
        first = x.reduce(pair.first.arg.combine, axes)
        state = _stored_together(pair.reducer.update(first, axes, x, *others))
        shape = (*first.shape[: axes[0]], *first.shape[axes[0] + 1 :])
        yield _Blocks(capacity(x.shape) // capacity(first.shape), tuple(each.reshape(shape) for each in state))


def _over_blocks(reduction: Node, terms: Iterable[Node]) -> Node:
    combine, axes, _ = reduction.arg
    return functools.reduce(lambda a, b: a.apply(combine, b), (term.reduce(combine, axes) for term in terms))


def _first_result(first: Node, blocks: Iterable[_Blocks]) -> Node:
    """Every state starts with its block's first reduction."""
    return _over_blocks(first, (each.state[0] for each in blocks))


def _second_result(pair: _Pair, statistic: Node, blocks: Iterable[_Blocks]) -> Node:
    terms = (pair.reducer.merge(length, statistic.expand(state[0].shape), *state) for length, state in blocks)
    return _over_blocks(pair.second, terms)


def reduce_in_one_pass(outputs: Sequence[Node], policy: Policy) -> list[Node]:
    order = topological_order(outputs)
    found = (pair for node in order if node.op is Op.REDUCE for pair in _pairs(node))
    lengths = {pair: length for pair in found if (length := _block_length(pair, policy.target))}
    by_first = {pair.first: pair for pair in lengths}
    if not by_first or any(map(has_opts, order)):
        return list(outputs)
    # A term that others read too, as softmax does its exponentials, would be computed twice.
    readers = reader_counts(order, outputs)
    by_first = {first: pair for first, pair in by_first.items() if readers[pair.second.sources[0]] == 1}
    # The moments of values that are yet to be centred give their centre too, which saves a pass for it.
    centrings = {first: centring for first, pair in by_first.items() if (centring := _centring(pair))}
    by_centring_sum = {total: by_first[first] for first, (total, _) in centrings.items()}
    uncentred: dict[Node, list[_Blocks]] = {}
    by_second: dict[Node, tuple[_Pair, list[_Blocks]]] = {}
    done: dict[Node, Node] = {}

    def blocks_of(pair: _Pair) -> list[_Blocks]:
        if pair.first in centrings:
            total, shift = centrings[pair.first]
            if moments := uncentred.get(total):
                return [_Blocks(length, _shifted_moments(length, done[shift], *state)) for length, state in moments]
        # The places depend on nothing, and may come later in the order.
        return list(_reduced_blocks(pair, [done.get(each, each) for each in pair.operands], lengths[pair]))

    for node in recorder.attributed(order):
        if pair := by_first.get(node):
            blocks = blocks_of(pair)
            by_second[pair.second] = pair, blocks
            done[node] = _first_result(node, blocks)
        elif pair := by_centring_sum.get(node):
            uncentred[node] = list(_reduced_blocks(pair, [done[node.sources[0]]], lengths[pair]))
            done[node] = _first_result(node, uncentred[node])
        elif node in by_second:
            pair, blocks = by_second[node]
            done[node] = _second_result(pair, done[pair.statistic], blocks)
        else:
            done[node] = rebuilt(node, done)
    return [done[node] for node in outputs]
