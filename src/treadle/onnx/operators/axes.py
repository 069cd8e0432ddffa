"""Internal: helpers about axes, for all families."""

from typing import Any

from treadle import OutOfRangeError, Tensor


def positive(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise OutOfRangeError(f"axis {axis} is out of range for {rank} axes.")
    return axis % rank


def take(x: Tensor, axis: int, index: Any) -> Tensor:
    """`x`, indexed along one axis by an integer, a slice, an array or a tensor."""
    return x[(*[slice(None)] * positive(axis, x.ndim), index)]


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != positive(source, x.ndim)]
    order.insert(positive(destination, x.ndim), source % x.ndim)
    return x.permute(order)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along `axis` of a tensor of `rank` axes."""
    return vector.reshape(vector.numel(), *[1] * (rank - 1 - positive(axis, rank)))


def places(x: Tensor, axis: int) -> Tensor:
    """The position of each element of `x` along `axis`, to be broadcast."""
    return along(Tensor.arange(x.shape[axis], dtype="int64"), axis, x.ndim)
