"""Sorting and searching."""

from treadle import Tensor
from treadle.torch.operators.operands import common_dtype, operand
from treadle.torch.registry import Result, Scalar, operator

operator("sort")(Tensor.sort)
operator("sort.stable")(lambda x, *, stable, dim=-1, descending=False: x.sort(dim, descending))
operator("topk")(Tensor.topk)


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
