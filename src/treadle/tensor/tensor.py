"""`Tensor`: the last of the chain of method families."""

from treadle.tensor.core import Core


class Tensor(Core):
    """A lazy array. `Tensor(data)` copies a number, a nested list, bytes or an array.

    Nothing is computed until a value is read or `realize` is called, and that never changes a result.
    """

    __slots__ = ()
