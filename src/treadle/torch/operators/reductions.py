"""Reductions and running results. No axes, or an empty list of them, means all."""

from collections.abc import Sequence
from typing import TypeAlias

from treadle import Tensor
from treadle.torch.operators.operands import operand, widened
from treadle.torch.registry import Result, operator

Dims: TypeAlias = int | Sequence[int] | None


def axes(dims: Dims) -> int | tuple[int, ...] | None:
    if isinstance(dims, int):
        return dims
    return tuple(dims) if dims else None


@operator("sum", "sum.dim_IntList")
def total(x: Tensor, dims: Dims = None, keepdim: bool = False, *, result: Result) -> Tensor:
    return operand(x, result).sum(axes(dims), keepdim)


@operator("prod", "prod.dim_int")
def product(x: Tensor, dims: Dims = None, keepdim: bool = False, *, result: Result) -> Tensor:
    return operand(x, result).prod(axes(dims), keepdim)


@operator("mean", "mean.dim")
def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, *, result: Result) -> Tensor:
    return operand(x, result).mean(axes(dims), keepdim)


operator("amax", "max")(lambda x, dims=None, keepdim=False: x.max(axes(dims), keepdim))
operator("amin", "min")(lambda x, dims=None, keepdim=False: x.min(axes(dims), keepdim))
operator("argmax")(Tensor.argmax)
operator("argmin")(Tensor.argmin)
operator("max.dim")(lambda x, dim, keepdim=False: (x.max(dim, keepdim), x.argmax(dim, keepdim)))
operator("min.dim")(lambda x, dim, keepdim=False: (x.min(dim, keepdim), x.argmin(dim, keepdim)))


@operator("any", "any.dim", "any.dims")
def any_of(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    """Here alone, an empty list of axes reduces nothing."""
    return x.bool() if dims in ([], ()) else x.any(axes(dims), keepdim)


@operator("all", "all.dim", "all.dims")
def all_of(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return x.bool() if dims in ([], ()) else x.all(axes(dims), keepdim)


operator("_is_all_true")(Tensor.all)
operator("_is_any_true")(Tensor.any)


@operator("logsumexp")
def logsumexp(x: Tensor, dims: Dims, keepdim: bool = False, *, result: Result) -> Tensor:
    return operand(x, result).logsumexp(axes(dims), keepdim)


@operator("var_mean.correction")
def var_mean(
    x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return widened(x).var_mean(axes(dims), keepdim, 1 if correction is None else correction)


@operator("var.correction")
def var(x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return var_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@operator("cumsum")
def cumsum(x: Tensor, dim: int, *, result: Result) -> Tensor:
    return operand(x, result).cumsum(dim)


@operator("cumprod")
def cumprod(x: Tensor, dim: int, *, result: Result) -> Tensor:
    return operand(x, result).cumprod(dim)


@operator("hash_tensor")
def hash_tensor(x: Tensor, dims: Sequence[int] = (), *, keepdim: bool = False, mode: int = 0) -> Tensor:
    """The exclusive or of the elements as 64 bits, in which each bit is the parity of a sum."""
    words = (x.double() if x.dtype.is_float else x.long()).bitcast("uint64")
    places = Tensor.arange(64, dtype="uint64", device=x.device)
    chosen = [dim % x.ndim for dim in dims] if dims and x.ndim else range(x.ndim)
    counts = (words.unsqueeze(-1) >> places).sum(tuple(chosen), keepdim)
    return ((counts & 1) << places).sum(-1)


operator("cummax")(Tensor.cummax)
operator("cummin")(Tensor.cummin)
operator("logcumsumexp")(Tensor.logcumsumexp)
