"""Internal: 16-bit floats are computed in float32, and rounded once at the end."""

import functools

from treadle import Tensor


def widened(x: Tensor) -> Tensor:
    return x.cast(x.dtype.arithmetic)


def wide_sum(*terms: Tensor | None) -> Tensor:
    """The sum of the terms that are given."""
    return functools.reduce(Tensor.add, [widened(each) for each in terms if each is not None])
