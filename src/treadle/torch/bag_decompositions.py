"""Internal: `embedding_bag`, as a lookup and a scatter.

It is no entry of the table of operators, because the shapes that PyTorch gives its results for the backward pass
depend on strides and on the device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten
SUM, MEAN, MAX = range(3)
"""PyTorch's numbers for the modes."""


def _bag(
    weight: Tensor, indices: Tensor, offsets: Tensor, by_frequency: bool = False, mode: int = SUM,
    is_sparse: bool = False, scales: Tensor | None = None, has_last_offset: bool = False, padding: int = -1,
) -> Any:  # fmt: skip
    """The bags, the bag of each index, the size of each bag, and the index that gave each maximum."""
    count = offsets.shape[0] - 1 if has_last_offset else offsets.shape[0]
    length, width = indices.shape[0], weight.shape[1]
    is_valid = torch.all(offsets[:1] == 0) & torch.all(offsets <= length)
    torch._assert_async(is_valid, "embedding_bag expects offsets from 0 to the number of indices")
    places = torch.arange(length, dtype=offsets.dtype, device=offsets.device)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    # A spare bag takes the padding, and whatever follows the last offset.
    targets = torch.where((indices == padding) | (bags < 0), count, bags)
    sizes = offsets.new_zeros(count + 1).index_add(0, targets, torch.ones_like(places))[:count]
    rows = aten.embedding(weight, indices).to(torch.promote_types(weight.dtype, torch.float32))
    if scales is not None:
        rows = rows * scales.unsqueeze(1)
    zeros, winners = rows.new_zeros(count + 1, width), torch.zeros_like(sizes)
    if mode == MAX:
        spread = targets.unsqueeze(1).expand(length, width)
        totals = zeros.scatter_reduce(0, spread, rows, "amax", include_self=False)
        candidates = torch.where((rows == totals[targets]) | rows.isnan(), places.unsqueeze(1), length)
        firsts = offsets.new_full(zeros.shape, length).scatter_reduce(0, spread, candidates, "amin")
        winners = aten.constant_pad_nd(indices, [0, 1])[firsts[:count]]
    else:
        totals = zeros.index_add(0, targets, rows)
    result = totals[:count] / sizes.clamp_min(1).unsqueeze(1) if mode == MEAN else totals[:count]
    return result.to(weight.dtype).clone(), bags.to(offsets.dtype), sizes.clone(), winners


def _for_each_index(of_bags: Tensor, bags: Tensor) -> Tensor:
    """For each index, the row of its bag. An index that is in no bag gets zeros."""
    rows: Tensor = aten.constant_pad_nd(of_bags, [0, 0, 0, 1])[bags]
    return rows


def _bag_backward(
    gradient: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, sizes: Tensor, winners: Tensor, count: int,
    by_frequency: bool, mode: int, is_sparse: bool, scales: Tensor | None, padding: int = -1,
) -> Any:  # fmt: skip
    if is_sparse:
        return NotImplemented
    if mode == MAX:
        shares = torch.where(sizes.unsqueeze(1) > 0, gradient, 0)
        return gradient.new_zeros(count, gradient.shape[1]).scatter_add(0, winners.long(), shares)
    rows = _for_each_index(gradient / sizes.clamp_min(1).unsqueeze(1) if mode == MEAN else gradient, bags)
    if scales is not None:
        rows = rows * scales.unsqueeze(1)
    return aten.embedding_dense_backward(rows, indices, count, padding, by_frequency)


def _scales_backward(
    gradient: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding: int = -1
) -> Tensor:
    return torch.where(indices == padding, 0, (_for_each_index(gradient, bags) * weight[indices]).sum(1))


BAGS: dict[OpOverload, Callable[..., Any]] = {
    aten._embedding_bag.default: _bag,
    aten._embedding_bag_forward_only.default: _bag,
    aten._embedding_bag_backward.default: _bag_backward,
    aten._embedding_bag_per_sample_weights_backward.default: _scales_backward,
}
