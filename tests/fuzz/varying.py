"""Inputs whose sizes are `Variable`s, made without compiling anything."""

from treadle import Tensor
from treadle.lazy.value import Value


def with_sizes(tensor, shape):
    """`tensor`'s memory under a `shape` whose bound values are its sizes."""
    value = tensor.realize()._value
    assert value.shape == tuple(map(int, shape))
    return Tensor._of(Value.stored(value.buffer, tuple(shape), value.dtype, value.device))
