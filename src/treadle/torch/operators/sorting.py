"""Sorting, searching, and the values at given ranks."""

from treadle import Tensor
from treadle.torch.operators.operands import common_dtype, operand
from treadle.torch.operators.views import along
from treadle.torch.registry import Result, Scalar, Size, operator

operator("sort")(Tensor.sort)
operator("sort.stable")(lambda x, *, stable, dim=-1, descending=False: x.sort(dim, descending))
operator("topk")(Tensor.topk)
operator("median", "median.dim")(Tensor.median)
operator("nanmedian", "nanmedian.dim")(Tensor.nanmedian)


def _picked(pair: tuple[Tensor, Tensor], dim: int, rank: Tensor | Size, keepdim: bool) -> list[Tensor]:
    """Of sorted values and their positions, those at `rank`."""
    if not pair[0].ndim:
        return list(pair)
    picked = [
        each.gather(dim, rank) if isinstance(rank, Tensor) else each[along(each, dim, slice(rank, rank + 1))]
        for each in pair
    ]
    return picked if keepdim else [each.squeeze(dim) for each in picked]


@operator("kthvalue")
def kth_value(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _picked(x.topk(k, dim, largest=False), dim, k - 1, keepdim)


@operator("mode")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    """The least of the commonest values, at its last position."""
    values, positions = x.sort(dim)
    if not x.ndim:
        return [values, positions]
    rows = values.transpose(dim, -1)
    earlier_equals = rows.isnan().where(0, Tensor.arange(rows.shape[-1], device=x.device) - rows.searchsorted(rows))
    return _picked((values, positions), dim, earlier_equals.transpose(dim, -1).argmax(dim, keepdim=True), keepdim)


@operator("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    sequence: Tensor, values: Scalar, *, out_int32: bool = False, right: bool = False, side: str | None = None,
    sorter: Tensor | None = None, result: Result,
) -> Tensor:  # fmt: skip
    common = result._replace(dtype=common_dtype([sequence, values]))
    ordered = sequence if sorter is None else sequence.gather(-1, sorter)
    return operand(ordered, common).searchsorted(operand(values, common), right or side == "right")


@operator("bucketize.Tensor", "bucketize.Scalar")
def bucketize(x: Scalar, boundaries: Tensor, *, out_int32: bool = False, right: bool = False, result: Result) -> Tensor:
    return searchsorted(boundaries, x, right=right, result=result)
