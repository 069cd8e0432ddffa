"""Batcher's bitonic sort as loops of the graph, so that the same few kernels serve every length.

To merge two sorted runs, the network reverses the second, which makes the pair bitonic. It then has a stage for each
bit of a position, from the highest down, that orders the pairs of elements whose positions differ in that bit.

The elements lie in the columns of matrices, and each column is sorted by itself, so a vector's lanes never meet. A pass
over memory does `STAGES` stages in registers. It reads each group of `WIRES` rows from wherever the pass before left
them, and writes them side by side. If there are too few sequences to fill the columns, each is cut into `WIRES`
columns, and the last `STAGES` merges start with a pass across those.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir.dtype import dtypes, index_dtype
from treadle.ir.index import Index, ceil_divide, high, likely, low
from treadle.ir.loop import row
from treadle.ir.node import Node, iota
from treadle.ir.ops import Op, Span
from treadle.passes.sorting.steps import exceeds, mapped_rows, number_like, repeated
from treadle.targets.target import Target

STAGES = 3
WIRES = 1 << STAGES
"""Eight vectors and their temporaries fit in 16 registers, and eight int64 columns fill a cache line."""
WORD_BITS = 60
"""A word's magnitude is below 2 to this power, so that adding `AS_FLOAT` makes the bits of a positive, normal float."""
AS_FLOAT = 3 << WORD_BITS
FEWEST_CHUNKS = 8
"""Fewer chunks would fit in the shared cache anyway, and padding the last one would waste a larger share."""
MANY_SEQUENCES = 2 * WIRES
"""With this many, the columns that padding adds cost less than merging the pieces of each sequence would."""


def _power(exponent: Node) -> Node:
    return exponent.filled(1).apply(Op.SHL, exponent)


def _in_order(first: Node, second: Node) -> tuple[Node, Node]:
    if first.dtype.is_float:
        # No word is NaN, which MIN and MAX would spend instructions on. Each of these is a single instruction.
        return (first < second).where(first, second), (first > second).where(first, second)
    return first.apply(Op.MIN, second), first.apply(Op.MAX, second)


def _exchanged(wires: Sequence[Node], bit: int) -> list[Node]:
    """One stage: of each two wires whose numbers differ in `bit`, the earlier gets the lesser element."""
    result = list(wires)
    for lower in (number for number in range(len(wires)) if not number >> bit & 1):
        upper = lower + (1 << bit)
        result[lower], result[upper] = _in_order(wires[lower], wires[upper])
    return result


def _merged(wires: list[Node]) -> list[Node]:
    """Sorts wires that are bitonic."""
    for bit in reversed(range(len(wires).bit_length() - 1)):
        wires = _exchanged(wires, bit)
    return wires


def _sorted(wires: list[Node]) -> list[Node]:
    if len(wires) == 1:
        return wires
    half = len(wires) // 2
    return _merged(_sorted(wires[:half]) + _sorted(wires[half:])[::-1])


def _wires(matrix: Node, places: Node) -> list[Node]:
    """For each column of `places`, the rows of `matrix` that it names."""
    (batch, _, width), groups = matrix.shape, places.shape[0]
    columns = (places.slice(1, Span(number, 1)).reshape((1, groups, 1)) for number in range(WIRES))
    return [matrix.apply(Op.GATHER, column, arg=1).reshape((batch, groups, 1, width)) for column in columns]


def _joined(wires: Sequence[Node], like: Node) -> Node:
    return wires[0].apply(Op.CONCATENATE, *wires[1:], arg=2).reshape(like.shape)


def _rotated(places: Node, bits: Node, count: Node) -> Node:
    """`places`, with their lowest `bits` rotated to the left by `count`."""
    mask = _power(bits) - 1
    own = places & mask
    return places - own + ((own.apply(Op.SHL, count) & mask) | own.apply(Op.SHR, bits - count))


def _places(written: Node, bits: Node, bits_left: Node, left_before: Node, reverses: bool) -> Node:
    """For each place that a pass writes, the place of the row that it reads on that wire.

    A row's place is its position, rotated so that the bits which the merge has yet to do come first. That is Stone's
    perfect shuffle: a pass writes one stream and reads `WIRES`, and a merge's last pass leaves the rows in order.
    """
    after, before = ((each - STAGES).combined(Op.MAX, 0) for each in (bits_left, left_before))
    position = _rotated(written, bits, after)
    if reverses:
        half = _power(bits_left).combined(Op.SHR, 1)
        is_reversed = before.equals(0) & ((position & half) > 0)
        position = is_reversed.where(position.apply(Op.XOR, half - 1), position)
    return _rotated(position, bits, bits - before)


def _passes(matrix: Node, bits: Node, bits_left: Node, reverses: bool) -> Node:
    """Runs an even number of passes, given how many bits each one's merge has, and how many of those it has to go.

    Both vectors start with one more entry, which has none to go. Such a pass finds its groups in order, and changes
    nothing. With `reverses`, each merge starts from two sorted runs, and otherwise from a bitonic one.
    """
    length = matrix.shape[1]

    # With two passes to an iteration, the second writes where the first has read, and the carry is never copied.
    def twice(index: Index, matrix: Node, bits: Node, bits_left: Node) -> Node:
        def entries(vector: Node, start: Index) -> Node:
            return vector.slice(0, Span(start, 2)).reshape((2, 1)).expand((2, length))

        written, first = iota(length, bits.dtype, matrix.device).expand((2, length)), 2 * index + 1
        places = _places(
            written, entries(bits, first), entries(bits_left, first), entries(bits_left, first - 1), reverses
        )
        places = places.apply(Op.CONTIGUOUS).reshape((2, length // WIRES, WIRES))
        for number in range(2):
            matrix = _joined(_merged(_wires(matrix, row(places, number))), matrix)
        return matrix

    return repeated((bits.shape[0] - 1) // 2, matrix, [bits, bits_left], twice)


def _merged_runs(matrix: Node, first: Index, last: Index) -> Node:
    """The passes from number `first` up to `last`, of those that merge sorted groups into sorted columns.

    The merges come in tiers of `STAGES`, which take 2, 3, 4, ... passes each.
    """
    count = last - first
    steps = iota(2 * ceil_divide(count, 2) + 1, index_dtype(matrix.shape[1]), matrix.device)
    steps += number_like(first - 1 - count % 2, steps)  # An odd number of passes starts with one that does nothing.
    # For each pass: its tier, named by the passes that a merge takes there, and its number within that tier.
    tier, within = steps.filled(2), steps
    next_tier, start = 3, 2 * STAGES
    while start < high(last):
        is_earlier = steps < start
        tier, within = is_earlier.where(tier, next_tier), is_earlier.where(within, steps - start)
        start += STAGES * next_tier
        next_tier += 1
    bits = (tier - 1) * STAGES + within / tier + 1
    bits_left = (steps < number_like(first, steps)).where(0, bits - within.apply(Op.REM, tier) * STAGES)
    return _passes(matrix, bits, bits_left, reverses=True)


def _sorted_columns(matrix: Node, passes: Index) -> Node:
    batch, length, width = matrix.shape
    groups = matrix.apply(Op.CONTIGUOUS).reshape((batch, length // WIRES, WIRES, width))
    wires = [groups.slice(2, Span(number, 1)) for number in range(WIRES)]
    return _merged_runs(_joined(_sorted(wires), matrix), 0, passes)


def cached_rows(target: Target) -> int:
    """How many rows of a matrix one core can keep in its cache, beside the copy of them that a pass writes."""
    return target.staging_bytes // (2 * WIRES * dtypes.int64.itemsize)


def _sorted_long_columns(matrix: Node, passes: Index, target: Target) -> Node:
    """On a CPU, the short merges are done a chunk at a time, with a block of rows in each core's cache."""
    batch, length, _ = matrix.shape
    rows, blocks = (1 << (each.bit_length() - 1) for each in (cached_rows(target), target.threads))
    if target.has_work_groups or low(length) < FEWEST_CHUNKS * blocks * rows:
        return _sorted_columns(matrix, passes)
    done = _padded_column(rows).passes
    chunks = matrix.reshape((batch * (length // (blocks * rows)), blocks, rows, WIRES))
    runs = mapped_rows(chunks, lambda chunk: _sorted_columns(chunk, done))
    return _merged_runs(runs.reshape(matrix.shape), done, passes)


def _merged_columns(matrix: Node, column_bits: Index) -> Node:
    """Merges sorted columns in twos, fours and so on, until the matrix is sorted in column-major order."""
    batch, length, _ = matrix.shape
    steps = iota(2 * ceil_divide(column_bits, 2 * STAGES) + 1, index_dtype(length), matrix.device)
    bits = number_like(column_bits, steps)
    bits_left = steps.equals(0).where(0, (bits - (steps - 1) * STAGES).combined(Op.MAX, 0))

    def merge(index: Index, matrix: Node, bits: Node, bits_left: Node) -> Node:
        size = length * WIRES
        written = iota(size, index_dtype(size), matrix.device)
        half = _power(number_like(index, written))
        mirrored = written.apply(Op.XOR, number_like(size - WIRES - 1, written) + half)
        places = ((written & half) > 0).where(mirrored, written).reshape((length, WIRES))
        wires = _wires(matrix.reshape((batch, size, 1)), places)
        for bit in reversed(range(STAGES)):
            is_wanted = number_like(index, wires[0]) > bit - 1
            wires = [is_wanted.where(new, old) for new, old in zip(_exchanged(wires, bit), wires)]
        return _passes(_joined(wires, matrix), bits, bits_left, reverses=False)

    return repeated(STAGES, matrix, [bits, bits_left], merge)


class _Column(NamedTuple):
    length: Index
    """A power of two."""
    bits: Index
    """Those of a position in the column."""
    passes: Index
    """How many passes its merges take."""


def _padded_column(size: Index) -> _Column:
    """The shortest column that holds `size` elements. Each doubling that is needed adds a term to every field."""
    length: Index = WIRES
    bits: Index = STAGES
    passes: Index = 0
    for bit in range(STAGES, (high(size) - 1).bit_length()):
        is_needed = exceeds(size, 1 << bit)
        length += is_needed * (1 << bit)
        bits += is_needed
        passes += is_needed * (bit // STAGES + 1)
    return _Column(length, bits, passes)


def _sorted_rows(words: Node, target: Target) -> Node:
    (batch, size), last = words.shape, words.dtype.max
    if likely(batch) >= MANY_SEQUENCES:
        (length, _, passes), blocks = _padded_column(size), ceil_divide(batch, WIRES)
        padded = words.pad(0, 0, blocks * WIRES - batch).reshape((blocks, WIRES, size)).permute((0, 2, 1))
        matrix = _sorted_columns(padded.pad(1, 0, length - size, last), passes)
        rows = matrix.slice(1, Span(0, size)).permute((0, 2, 1)).reshape((blocks * WIRES, size))
        return rows.apply(Op.CONTIGUOUS).slice(0, Span(0, batch))
    length, bits, passes = _padded_column(ceil_divide(size, WIRES))
    matrix = words.pad(1, 0, length * WIRES - size, last).reshape((batch, length, WIRES))
    matrix = _merged_columns(_sorted_long_columns(matrix, passes, target), bits)
    return matrix.permute((0, 2, 1)).reshape((batch, length * WIRES)).apply(Op.CONTIGUOUS).slice(1, Span(0, size))


def sorted_words(words: Node, target: Target) -> Node:
    """Each row of a matrix of int64 in ascending order."""
    if target.has_work_groups:
        return _sorted_rows(words, target)  # A GPU may have slow float64, or none.
    # Positive floats are in the order of their bits. Every CPU has a vector minimum for them, and few for int64.
    floats = _sorted_rows((words + AS_FLOAT).apply(Op.BITCAST, arg=dtypes.float64), target)
    return floats.apply(Op.BITCAST, arg=dtypes.int64) - AS_FLOAT
