"""Binary search in sorted rows, for many values at once."""

from __future__ import annotations

from treadle.ir.dtype import index_dtype
from treadle.ir.index import Index, ceil_divide, high, low
from treadle.ir.node import Node
from treadle.ir.ops import Op
from treadle.passes.sorting.keys import ascending_keys
from treadle.passes.sorting.steps import number_like, repeated

UNROLLED_STEPS = 4
"""A kernel of more steps would be one long chain of loads, with too few others to overlap their latency."""


def insertion_points(rows: Node, values: Node, is_right: bool) -> Node:
    """How many elements of its row go before each value. Each step finds one bit of that, from the highest down."""
    axis, size = len(rows.shape) - 1, rows.shape[-1]
    if high(size) == 0:
        return values.filled(0, index_dtype(0))
    if low(size) == 0:
        rows = rows.pad(axis, 0, 1)  # There must be an element to read, even if it is then ignored.
    bits, dtype = high(size).bit_length(), index_dtype(high(size) << UNROLLED_STEPS)
    steps = min(bits, UNROLLED_STEPS)
    trips = ceil_divide(bits, steps)

    def refined(trip: Index, passed: Node, rows: Node, values: Node) -> Node:
        keys, length = ascending_keys(values, False), number_like(size, passed)
        for step in reversed(range(steps)):
            trial = passed + passed.filled(1).apply(Op.SHL, number_like((trips - 1 - trip) * steps + step, passed))
            last = (trial.apply(Op.MIN, length) - 1).combined(Op.MAX, 0)
            probed = ascending_keys(rows.apply(Op.GATHER, last, arg=axis), False)
            passed = probed.apply(Op.LE if is_right else Op.LT, keys).where(trial.apply(Op.MIN, length), passed)
        return passed

    start = values.filled(0, dtype)
    return refined(0, start, rows, values) if trips == 1 else repeated(trips, start, [rows, values], refined)
