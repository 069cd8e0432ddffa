"""Views. Those that depend on strides, such as `as_strided`, are left to PyTorch, which copies nothing for them."""

import torch

from treadle import Tensor
from treadle.torch.registry import Result, Size, Sizes, operator

operator("alias", "detach", "lift_fresh", "lift_fresh_copy", "clone", "prims::view_of")(lambda x: x)
operator("view", "_unsafe_view")(lambda x, size: x.reshape(tuple(size)))
operator("permute")(lambda x, dims: x.permute(tuple(dims)))
operator("transpose.int")(lambda x, first, second: x.transpose(first, second))
operator("t")(lambda x: x.T)
operator("unsqueeze")(Tensor.unsqueeze)
operator("squeeze", "squeeze.dim", "squeeze.dims")(Tensor.squeeze)
operator("diagonal")(Tensor.diagonal)
operator("unfold", when=lambda x, dim, size, step: x.ndim > 0 and size > 0)(Tensor.unfold)
operator("split_with_sizes")(lambda x, sizes, dim=0: x.split(list(sizes), dim))


def along(x: Tensor, dim: int, index: object) -> tuple[object, ...]:
    """The subscript that applies `index` to one axis."""
    return (*[slice(None)] * (dim % x.ndim), index)


def slice_of(start: Size | None, end: Size | None, step: Size) -> slice:
    # PyTorch spells "to the end" as the greatest int64, and comparing a size with that would tell the trace nothing.
    return slice(start, None if type(end) is int and end == torch.iinfo(torch.int64).max else end, step)


@operator("expand")
def expand(x: Tensor, size: Sizes, *, implicit: bool = False) -> Tensor:
    return x.expand(tuple(size))


@operator("slice.Tensor")
def slice_along(x: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1) -> Tensor:
    return x[along(x, dim, slice_of(start, end, step))]


@operator("select.int")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    return x[along(x, dim, index)]


@operator("view.dtype", when=lambda x, dtype: x.itemsize == dtype.itemsize and torch.bool not in (x.dtype, dtype))
def view_as_dtype(x: Tensor, _: torch.dtype, *, result: Result) -> Tensor:
    return x.bitcast(result.dtype)


@operator("prims::broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Sizes, dims: list[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape))
    return x.reshape(tuple(sizes.get(axis, 1) for axis in range(len(shape)))).expand(tuple(shape))
