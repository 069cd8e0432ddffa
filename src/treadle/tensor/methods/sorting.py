"""Order along an axis: sorting, searching, and the random draws that are made of them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle.ir.dimensions import are_equal, is_empty, larger, largest_of
from treadle.ir.dtype import DTypeLike, dtypes, index_dtype, to_dtype
from treadle.ir.index import Index, high, product
from treadle.ir.ops import Op, Ordering, Searching, Span
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import require_rank, to_axis, to_index, to_shape
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.device import DeviceLike
from treadle.tensor.operands import (
    common_device,
    comparable,
    require_fit,
    require_shape,
    resized,
    result_type,
    scalar_value,
)
from treadle.tensor.subscripts import checked_positions

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


class Sorting(TensorBase):
    __slots__ = ()

    def _order(self: Tensor, axis: int, descending: bool) -> Tensor:
        if not self._shape or 0 in self._shape or high(self._shape[axis]) <= 1:
            return self.zeros_like(dtypes.int32)
        ordering = Ordering(axis, bool(descending), index_dtype(self._shape[axis]))
        return self._of(self.detach()._value.apply(Op.SORT, arg=ordering))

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
        return self._with_values(axis, self._of(self._order(axis, largest)._value.slice(axis, Span(0, count))))

    def searchsorted(self: Tensor, values: TensorLike, right: bool = False) -> Tensor:
        """Where each of `values` would go along the last axis, which must be in the order that `sort` gives.

        That is before any equal elements, or with `right` after them. A vector serves values of any shape. Otherwise
        each row has its own, and the shapes may differ only in the last axis.
        """
        name = "searchsorted"
        require_rank(name, self._shape, 1)
        pair = self._value, self._operand(name, values)
        given = comparable(pair[1], result_type(pair), self._device)
        dtype = result_type((self._value, given))
        given = given.cast(dtype) if isinstance(given, Value) else scalar_value(given, (), dtype, self._device)
        common_device(name, (self._value, given))
        if self.ndim == 1:
            sought = given.reshape([product(given.shape)])
        else:
            problem = f"{name} needs a vector, or values whose shape differs only in the last axis, got {{}} and {{}}."
            require_shape(given.shape[:-1], self._shape[:-1], problem, self._shape, given.shape)
            given = sought = resized(given, (*self._shape[:-1], given.shape[-1]))
        searching = Searching(bool(right), index_dtype(self._shape[-1]))
        return self._of(self._value.cast(dtype).apply(Op.SEARCH, sought, arg=searching).reshape(given.shape))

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
        """Positions, found by searching for uniform shares of the running total of these weights."""
        totals = self.cumsum(-1)
        shares = self.rand(*self._shape[:-1], count, dtype=self.dtype, device=self._device) * totals[..., -1:]
        return totals.searchsorted(shares, right=True).minimum(self._shape[-1] - 1)

    def multinomial(self: Tensor, num_samples: Index = 1, replacement: bool = False) -> Tensor:
        """Positions drawn from each row, with chances in proportion to these weights.

        A row with a negative or non-finite weight, or with none above 0, has no position to give. It raises
        `IndexError` when the result is computed. Without `replacement`, positions of weight 0 are drawn once the others
        have run out.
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
