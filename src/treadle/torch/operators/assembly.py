"""Operators that move, join, pad or convert elements."""

from collections.abc import Sequence

import torch

from treadle import Tensor
from treadle.torch.operators.adjoints import pulled_back
from treadle.torch.operators.operands import operand
from treadle.torch.operators.views import along, slice_of
from treadle.torch.registry import Result, Scalar, Size, Sizes, operator

operator("repeat")(lambda x, repeats: x.repeat(tuple(repeats)))
operator("tril")(Tensor.tril)
operator("triu")(Tensor.triu)


@operator("_to_copy", "prims::convert_element_type", "prims::device_put")
def convert(x: Tensor, *_: object, result: Result) -> Tensor:
    if x.dtype.is_inexact and result.dtype.is_integer and result.dtype.bits < 32:
        x = x.real.long()  # PyTorch wraps these, where Treadle saturates.
    return operand(x, result)


@operator("copy")
def copy(destination: Tensor, source: Tensor, non_blocking: bool = False, *, result: Result) -> Tensor:
    return convert(source, result=result).expand(destination.shape)


@operator("cat")
def cat(tensors: Sequence[Tensor], dim: int = 0, *, result: Result) -> Tensor:
    # An empty vector may stand among tensors of any rank.
    rank = max(each.ndim for each in tensors)
    first, *others = (operand(each, result) for each in tensors if each.ndim == rank)
    return first.cat(*others, dim=dim)


@operator("flip")
def flip(x: Tensor, dims: list[int]) -> Tensor:
    return x.flip(tuple(dims)) if dims and x.ndim else x


@operator("constant_pad_nd")
def constant_pad(x: Tensor, padding: Sizes, value: Scalar = 0) -> Tensor:
    fill = value if isinstance(value, complex) else x.dtype.convert(value)
    return x.pad(list(padding), value=fill) if padding else x


def _register_padding(name: str, mode: str) -> None:
    def pad(x: Tensor, padding: Sizes) -> Tensor:
        # PyTorch takes the new elements from the whole input, and crops afterwards.
        padded = x.pad([max(width, 0) for width in padding], mode)
        return padded.pad([min(width, 0) for width in padding])

    operator(name)(pad)
    operator(f"{name}_backward")(lambda gradient, x, padding: pulled_back(lambda x: pad(x, padding), x, gradient))


for _rank in (1, 2, 3):
    _register_padding(f"reflection_pad{_rank}d", "reflect")
    _register_padding(f"replication_pad{_rank}d", "replicate")


def written(x: Tensor, subscript: tuple[object, ...], values: Tensor) -> Tensor:
    """A copy of `x` with `values` at `subscript`."""
    result = x.clone()
    result[subscript] = values.cast(x.dtype)
    return result


@operator("slice_scatter")
def slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Tensor:
    return written(x, along(x, dim, slice_of(start, end, step)), source)


@operator("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    return written(x, along(x, dim, index), source)


@operator("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if source.shape[-1] == 0:
        return x
    pair = [dim1 % x.ndim, dim2 % x.ndim]
    order = [*(axis for axis in range(x.ndim) if axis not in pair), *pair]
    planes, first = x.permute(order), max(offset, 0)
    rows, columns = (Tensor.arange(size, device=x.device) for size in planes.shape[-2:])
    by_column = source.cast(x.dtype).pad((first, planes.shape[-1] - first - source.shape[-1])).unsqueeze(-2)
    result = (columns == rows.unsqueeze(1) + offset).where(by_column, planes)
    return result.permute([order.index(axis) for axis in range(x.ndim)])


def _is_differentiable(gradient: torch.Tensor, *_: object) -> bool:
    return bool(gradient.is_floating_point() or gradient.is_complex())


@operator("select_backward", when=_is_differentiable)
def select_backward(gradient: Tensor, sizes: Sizes, dim: int, index: object) -> Tensor:
    """As the gradient of a view, this is padding, which fuses where a write into zeros would be stored."""
    zeros = Tensor.zeros(tuple(sizes), dtype=gradient.dtype, device=gradient.device)
    return pulled_back(lambda x: x[along(x, dim, index)], zeros, gradient)


@operator("slice_backward", when=_is_differentiable)
def slice_backward(gradient: Tensor, sizes: Sizes, dim: int, start: Size, end: Size, step: Size) -> Tensor:
    return select_backward(gradient, sizes, dim, slice_of(start, end, step))
