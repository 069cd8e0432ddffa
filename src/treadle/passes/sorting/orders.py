"""Ways to find the positions that put each row of a matrix of keys in order. Equal keys keep their order in all."""

from __future__ import annotations

from treadle.ir.dtype import dtypes, index_dtype
from treadle.ir.index import Index, ceil_divide, high, likely, low
from treadle.ir.node import Node, iota
from treadle.ir.ops import Op, Span
from treadle.passes.sorting.network import FEWEST_CHUNKS, MANY_SEQUENCES, WIRES, WORD_BITS, cached_rows, sorted_words
from treadle.passes.sorting.steps import exceeds, mapped_rows, number_like, repeated
from treadle.targets.target import Target

LONGEST_COUNTED = 128
"""Up to this length, comparing every pair of keys takes no longer than the network's passes over memory."""
FEWEST_PARTS = 64
"""Parts that a step of narrowing chooses among. Counting among fewer would leave lanes idle, and take more steps."""
SHORTEST_GROUPED = 32
"""In a shorter row, groups would save less than their kernels cost."""
LEAST_SURPLUS = 8
"""Choosing among groups pays if a row has this many times the keys that are wanted."""


def _stored(node: Node) -> Node:
    return node.apply(Op.CONTIGUOUS)


def _at(values: Node, positions: Node) -> Node:
    return values.apply(Op.GATHER, positions, arg=1)


def _first(keys: Node) -> Node:
    """The first position of the least key."""
    positions = keys.positions(1)
    is_least = keys.equals(keys.reduce(Op.MIN, [1]).expand(keys.shape))
    return is_least.where(positions, positions.dtype.max).reduce(Op.MIN, [1])


def _paired(values: Node) -> tuple[Node, Node]:
    """Each row's values along the second axis, and along the third."""
    batch, size = values.shape
    shape = (batch, size, size)
    return values.reshape((batch, size, 1)).expand(shape), values.reshape((batch, 1, size)).expand(shape)


def _words(keys: Node, positions: Node, position_bits: int) -> Node:
    """Each key in one int64 above its position. No two are equal, and one comparison orders a pair."""
    return keys.cast(dtypes.int64).combined(Op.SHL, position_bits) | positions.cast(dtypes.int64)


def _ranks(keys: Node, positions: Node) -> Node:
    """For each key, how many go before it."""
    if keys.dtype is dtypes.int32 and positions.dtype is dtypes.int32:
        other, own = _paired(_stored(_words(keys, positions, 32)))
        goes_before = other < own
    else:
        (other, own), (other_position, own_position) = _paired(_stored(keys)), _paired(positions)
        goes_before = (other < own) | (other.equals(own) & (other_position < own_position))
    return _stored(goes_before.cast(dtypes.int64).reduce(Op.ADD, [1]).cast(dtypes.int32))


def _by_counting(keys: Node, positions: Node, count: Index) -> Node:
    """The `positions` of the first `count` keys. No two positions in a row may be equal, since they break ties."""
    (batch, size), ranks = keys.shape, _ranks(keys, positions)
    ranks, positions = (each.reshape((batch, size, 1)).expand((batch, size, count)) for each in (ranks, positions))
    return ranks.equals(ranks.positions(2)).where(positions, 0).reduce(Op.ADD, [1]).reshape((batch, count))


def _by_digits(keys: Node, target: Target) -> Node:
    """Sorts words in the network. A key that does not fit in one beside its position takes a sort for each digit."""
    position_bits = (high(keys.shape[1]) - 1).bit_length()
    digit_bits, positions = WORD_BITS - position_bits, keys.positions(1)
    order = positions
    for start in range(0, keys.dtype.bits, digit_bits):
        digits = _at(keys, order).combined(Op.SHR, start) if start else keys
        if start + digit_bits < keys.dtype.bits:
            digits = digits.cast(dtypes.int64).combined(Op.AND, (1 << digit_bits) - 1)
        words = sorted_words(_words(digits, positions, position_bits), target)
        found = words.combined(Op.AND, (1 << position_bits) - 1).cast(positions.dtype)
        order = _at(order, found) if start else found
    return order


def _by_network(keys: Node, target: Target) -> Node:
    """A CPU takes many rows in chunks, so that each chunk stays in the cores' own caches for all of the passes."""
    batch, size = keys.shape
    blocks = cached_rows(target) // likely(size)
    rows = max(blocks * WIRES * target.threads, MANY_SEQUENCES)
    if target.has_work_groups or blocks == 0 or likely(batch) < FEWEST_CHUNKS * rows:
        return _by_digits(keys, target)
    chunks = ceil_divide(batch, rows)
    padded = keys.pad(0, 0, chunks * rows - batch).reshape((chunks, rows, size))
    orders = mapped_rows(padded, lambda chunk: _by_digits(chunk, target))
    return orders.reshape((chunks * rows, size)).slice(0, Span(0, batch))


def _by_narrowing(keys: Node, count: int) -> Node:
    """The first `count` keys lie in the `count` segments whose own least keys come first.

    So a row is cut into that many segments. Each step cuts them all into parts, and keeps `count` of the parts.
    """
    batch, size = keys.shape
    parts, steps = max(FEWEST_PARTS // count, 2), 1
    while count * parts**steps < high(size):
        steps += 1
    while parts > 2 and count * (parts - 1) ** steps >= high(size):
        parts -= 1
    length, dtype = count * parts**steps, index_dtype(count * parts**steps)

    def narrowed(step: Index, starts: Node, keys: Node) -> Node:
        # The width of a part is parts ** (steps - 1 - step), which an index can hold only as a sum.
        powers = (exceeds(steps - 1 - step, each) * (parts - 1) * parts**each for each in range(steps - 1))
        width, shape = sum(powers, 1), (batch, count, parts)
        offsets = iota(parts, dtype, keys.device)
        starts = starts.reshape((batch, count, 1)).expand(shape) + (offsets * number_like(width, offsets)).expand(shape)
        starts = _stored(starts.reshape((batch, count * parts)))
        segments = (batch, count * parts, width)
        positions = starts.reshape((batch, count * parts, 1)).expand(segments)
        positions += iota(width, dtype, keys.device).expand(segments)
        rows = keys.reshape((batch, 1, length)).expand((batch, count * parts, length))
        least = rows.apply(Op.GATHER, positions, arg=2).reduce(Op.MIN, [2])
        return _by_counting(least.reshape(starts.shape), starts, count)

    starts = (iota(count, dtype, keys.device) * parts**steps).expand((batch, count))
    return repeated(steps, starts, [keys.pad(1, 0, length - size, keys.dtype.max)], narrowed)


def _selected(keys: Node, count: int, target: Target) -> Node:
    """The positions of the first `count` keys, in rows that may be longer."""
    if high(keys.shape[1]) <= LONGEST_COUNTED:
        return _by_counting(keys, keys.positions(1), count)
    if count <= LONGEST_COUNTED:
        return _by_narrowing(keys, count)
    return _by_network(keys, target)


def _by_groups(keys: Node, count: int, target: Target) -> Node:
    """As one step of narrowing into many parts. It reads the row once, in order, and leaves two short selections."""
    batch, size = keys.shape
    # There are then about as many groups as keys in the chosen ones, which makes the two selections cheapest.
    width = 1 << ((likely(size) // count).bit_length() // 2)
    whole = size // width
    # The last groups take what is left over, and make up the number in a row that may be too short.
    groups = whole if size % width == 0 else whole + 1
    if low(groups) < count:
        groups += count
    padded = keys.pad(1, 0, groups * width - size, keys.dtype.max).reshape((batch, groups, width))
    # Only the last groups are read through the padding, so that the others need no masks.
    first = keys.slice(1, Span(0, whole * width)).reshape((batch, whole, width))
    last = padded.slice(1, Span(whole, groups - whole))
    least = first.reduce(Op.MIN, [2]).apply(Op.CONCATENATE, last.reduce(Op.MIN, [2]), arg=1)
    least = _stored(least).reshape((batch, groups))
    chosen = _stored(_selected(least, count, target).slice(1, Span(0, count)))
    # Taking the groups in their own order keeps equal keys in theirs.
    chosen = _stored(_at(chosen, _stored(order_of(chosen, None, target))))
    candidates = _at(padded, chosen.reshape((batch, count, 1))).reshape((batch, count * width))
    found = _stored(_selected(candidates, count, target).slice(1, Span(0, count)))
    dtype = index_dtype(groups * width)
    return _at(chosen, found / width).cast(dtype) * width + found.combined(Op.AND, width - 1).cast(dtype)


def order_of(keys: Node, count: int | None, target: Target) -> Node:
    """The positions of each row's keys from the least up. With `count`, those after that many may be left out."""
    size = keys.shape[1]
    if count is None and high(size) <= LONGEST_COUNTED:
        return _by_counting(keys, keys.positions(1), size)
    if count is None:
        return _by_network(keys, target)
    if count == 1:
        return _first(keys)
    if likely(size) >= LEAST_SURPLUS * count and high(size) >= SHORTEST_GROUPED:
        return _by_groups(keys, count, target)
    return _selected(keys, count, target)
