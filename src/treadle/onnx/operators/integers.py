"""Internal: exact means of integers, whose sum may not fit in any type.

Each term is divided by the count first. The quotients add up to about the mean, and the remainders to less than the
square of the count.
"""

import math

from treadle import Tensor, dtypes
from treadle.onnx.sizes import sizes_of
from treadle.onnx.values import Ints


def _in_64_bits(x: Tensor) -> Tensor:
    return x if x.dtype is dtypes.uint64 else x.long()


def truncated_mean(x: Tensor, axes: Ints) -> Tensor:
    """The mean, rounded towards zero. The axes are kept."""
    terms, count = _in_64_bits(x), max(math.prod(sizes_of(x)[axis] for axis in axes), 1)
    remainders = (terms % count).sum(axes, True)
    floor = (terms // count).sum(axes, True) + remainders // count
    return ((floor < 0) & (remainders % count != 0)).where(floor + 1, floor).cast(x.dtype)


def scattered_mean(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """The mean of each element and the updates that reach it, rounded down."""

    def total(own: Tensor, added: Tensor) -> Tensor:
        return own.scatter_reduce(axis, indices, added, "sum")

    own, added = _in_64_bits(x), _in_64_bits(updates)
    counts = total(own.ones_like(), added.ones_like())
    added_counts = counts.gather(axis, indices)
    quotients, remainders = total(own // counts, added // added_counts), total(own % counts, added % added_counts)
    return (quotients + remainders // counts).cast(x.dtype)
