"""Order along an axis: sorting, and the random draws that are made of it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle.ir.dimensions import (
    are_equal,
    doublings,
    is_empty,
    larger,
    largest_of,
)
from treadle.ir.dtype import DTypeLike, dtypes, index_dtype, to_dtype
from treadle.ir.index import Index, high
from treadle.ir.ops import Span
from treadle.lazy.trace import require
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import to_axis, to_index, to_shape
from treadle.tensor.base import TensorBase
from treadle.tensor.device import DeviceLike
from treadle.tensor.operands import accumulator_type, require_fit, scalar_value
from treadle.tensor.subscripts import checked_positions

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

PROBES = 4
"""Steps of binary search in one kernel. More save passes over memory, but are wasted on short runs."""


class Sorting(TensorBase):
    __slots__ = ()

    def _keys(self: Tensor, descending: bool) -> Tensor:
        """Integers that ascend as the values should. NaN counts as greatest, and -0.0 as 0.0."""
        keys = self.detach()._as(accumulator_type(self.dtype))
        if keys.dtype.is_float:
            signed = dtypes.int64 if keys.dtype is dtypes.float64 else dtypes.int32
            sizes = keys.abs().bitcast(signed)
            keys = keys.isnan().where(signed.max, (keys < 0).where(-sizes, sizes))
        return ~keys if descending else keys

    def _merging_order(self: Tensor, run: int, zeros: Tensor) -> Tensor:
        """For keys sorted in runs along the last axis, where each place reads from to merge the runs in pairs.

        Each place finds by binary search how many of the keys before it come from the left run.
        """
        axis, size = self.ndim - 1, self._shape[-1]
        place = self._places(axis)
        length = place._as_data(run)
        left = place & (-2 * length)
        right, end = (left + length).minimum(size), (left + 2 * length).minimum(size)
        # The next keys of the two runs are at positions that add up to `total`.
        total = place + right
        least, most = left.maximum(total - end), place.minimum(right)

        def is_in_order(first: Tensor, second: Tensor, is_valid: Tensor) -> Tensor:
            return is_valid & (self._at(axis, is_valid.where(first, 0)) <= self._at(axis, is_valid.where(second, 0)))

        found = zeros
        for power in reversed(range(0, run.bit_length(), PROBES)):
            split, unit = least + found, place._as_data(1 << power)
            for probe in reversed(range(PROBES)):
                trial = split + (unit << probe)
                split = is_in_order(trial - 1, total - trial, trial <= most).where(trial, split)
            found = (split - least).contiguous()
        first = least + found
        second = total - first
        takes_left = (second >= end) | is_in_order(first, second, (first < right) & (second < end))
        return takes_left.where(first, second).contiguous()

    def _order(self: Tensor, axis: int, descending: bool) -> Tensor:
        """A merge sort in which every element of every level is found on its own."""
        if not self._shape or 0 in self._shape or high(self._shape[axis]) <= 1:
            return self.zeros_like(dtypes.int32)
        keys = self._keys(descending).transpose(axis, -1).contiguous()
        last, size = self.ndim - 1, self._shape[axis]
        dtype = index_dtype(size * 2**PROBES)
        order = keys._places(last)._as(index_dtype(size)).expand(keys._shape).contiguous()
        zeros = keys.zeros_like(dtype).contiguous()
        for level in range(doublings(size)):
            sources = keys._merging_order(1 << level, zeros)
            keys, order = keys._at(last, sources).contiguous(), order._at(last, sources).contiguous()
        return order.transpose(axis, -1).clone()

    def _with_values(self: Tensor, axis: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._at(axis, positions) if self._shape else self.clone(), positions

    def sort(self: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
        """The values in order along `dim`, and where each was. Equal values keep their order, and NaN is greatest."""
        axis = to_axis("sort", dim, self.ndim)
        return self._with_values(axis, self._order(axis, descending))

    def argsort(self: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
        """The positions that `sort` gives."""
        return self._order(to_axis("argsort", dim, self.ndim), descending)

    def topk(
        self: Tensor, k: Index, dim: int = -1, largest: bool = True, sorted_: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The `k` greatest values along `dim`, or the least, and their positions. They always come in order."""
        axis, count = to_axis("topk", dim, self.ndim), to_index("topk", k)
        size = self._shape[axis] if self._shape else 1
        for margin in (count, size - count):
            require(margin, lambda at: ArgumentError(f"topk needs k from 0 to {at(size)}, got {at(count)}."))
        if not self._shape:
            return self.sort()
        if count == 1:
            return self._with_values(axis, self._keys(largest).argmin(axis, keepdim=True))
        return self._with_values(axis, self._of(self._order(axis, largest)._value.slice(axis, Span(0, count))))

    @classmethod
    def randperm(
        cls: type[Tensor],
        n: Index,
        device: DeviceLike | None = None,
        dtype: DTypeLike = dtypes.int32,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """The integers from 0 up to but without `n`, in random order."""
        shape, element = to_shape("randperm", ([n],)), to_dtype(dtype)
        require_fit("randperm", larger(0, largest_of(shape[0]) - 1), element)
        return cls._created(cls._random_words(shape, device).argsort()._value.cast(element), requires_grad)

    def _drawn_with_replacement(self: Tensor, count: Index) -> Tensor:
        """Positions, found by binary search for uniform shares of the running total of these weights."""
        axis, size = self.ndim - 1, self._shape[-1]
        totals = self.cumsum(axis)
        shares = self.rand(*self._shape[:-1], count, dtype=self.dtype, device=self._device) * totals[..., -1:]
        shares = shares.contiguous()
        passed = shares.zeros_like(index_dtype(2 * size))
        for power in reversed(range(doublings(size))):
            trial = (passed + (1 << power)).minimum(size - 1)
            passed = (totals._at(axis, (trial - 1).maximum(0)) <= shares).where(trial, passed)
        return passed

    def multinomial(self: Tensor, num_samples: Index = 1, replacement: bool = False) -> Tensor:
        """Positions drawn from each row, with chances in proportion to these weights.

        A row with a negative or non-finite weight, or with none above 0, has no position to give. It raises
        `IndexError` when the result is computed.
        """
        count = to_index("multinomial", num_samples)
        if self.ndim not in (1, 2) or is_empty(self._shape[-1:]):
            raise ShapeError(f"multinomial needs a vector or matrix of 1 or more weights a row, got {self.shape}.")
        if self.dtype is dtypes.bool:
            raise DTypeError("multinomial needs numbers as weights, got bool.")
        size, weights = self._shape[-1], self.detach().double()
        require(count - 1, lambda at: ArgumentError(f"multinomial needs 1 or more samples, got {at(count)}."))
        if replacement or are_equal(count, 1):
            drawn = weights._drawn_with_replacement(count)
        else:
            problem = "multinomial cannot draw {} of {} without replacement."
            require(size - count, lambda at: ArgumentError(problem.format(at(count), at(size))))
            # The order of arrival, when each waits an exponential time whose rate is its weight.
            waits = (weights > 0).where(-(1 - weights.rand_like()).log() / weights, math.inf)
            drawn = waits.topk(count, largest=False)[1]
        is_valid = ((weights >= 0) & weights.isfinite()).all(-1, keepdim=True) & (weights > 0).any(-1, keepdim=True)
        beyond = self._of(scalar_value(size, (), drawn.dtype, self._device))
        checked = checked_positions(is_valid.where(drawn, beyond)._value, size, self._device)
        return self._of(checked.cast(index_dtype(size)))
