"""Reductions over runs of elements whose lengths are data."""

import math

from treadle import Tensor
from treadle.torch.operators.adjoints import pulled_back
from treadle.torch.operators.operands import widened
from treadle.torch.registry import operator

REDUCTIONS = {
    "sum": ("sum", 0), "mean": ("sum", 0), "prod": ("prod", 1), "max": ("amax", -math.inf), "min": ("amin", math.inf),
}  # fmt: skip
"""For each reduction, that of `scatter_reduce` which combines its elements, and its identity."""


@operator("segment_reduce")
def segment_reduce(
    data: Tensor, reduce: str, *, lengths: Tensor | None = None, indices: None = None, offsets: Tensor | None = None,
    axis: int = 0, unsafe: bool = False, initial: float | None = None,
) -> Tensor:  # fmt: skip
    if offsets is None:
        assert lengths is not None
        offsets = lengths.cumsum(-1).pad((1, 0))
    axis, count = offsets.ndim - 1, offsets.shape[-1] - 1
    size, spread = data.shape[axis], (..., *[None] * (data.ndim - offsets.ndim))
    # The elements before the first offset and after the last go to spare segments.
    places = Tensor.arange(size, device=data.device).expand((*offsets.shape[:-1], size))
    segments, sizes = offsets.searchsorted(places, right=True), offsets[..., 1:] - offsets[..., :-1]
    if lengths is not None and not unsafe:  # Lengths that PyTorch refuses are an index out of range.
        segments = ((sizes >= 0).all() & (offsets[..., -1] == size).all()).where(segments, count + 2)
    combine, identity = REDUCTIONS[reduce.removeprefix("a")]  # PyTorch also takes "amax" and "amin".
    shape = (*data.shape[:axis], count + 2, *data.shape[axis + 1 :])
    starts = Tensor.full(shape, identity if initial is None else initial, data.dtype.arithmetic, data.device)
    totals = starts.scatter_reduce(axis, segments[spread].expand(data.shape), widened(data), combine)
    totals = totals.split([1, count, 1], axis)[1]
    if reduce != "mean":
        return totals
    return totals / (sizes if initial is None else sizes.maximum(1))[spread]


@operator("_segment_reduce_backward")
def segment_reduce_backward(
    gradient: Tensor, _: Tensor, data: Tensor, reduce: str, *, lengths: Tensor | None = None,
    offsets: Tensor | None = None, axis: int = 0, initial: float | None = None,
) -> Tensor:  # fmt: skip
    def reduced(data: Tensor) -> Tensor:
        return segment_reduce(data, reduce, lengths=lengths, offsets=offsets, unsafe=True, initial=initial)

    return pulled_back(reduced, data, gradient)
