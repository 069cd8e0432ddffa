"""Order along an axis: sorting and searching."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.ir.dtype import dtypes, index_dtype
from treadle.ir.index import Index, high, product
from treadle.ir.ops import Op, Ordering, Searching, Span
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError
from treadle.tensor.arguments import require_rank, to_axis, to_index
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import (
    common_device,
    comparable,
    require_shape,
    resized,
    result_type,
    scalar_value,
)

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
        values = self._at(axis, positions) if self._shape else self.clone()
        return values, positions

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
        operand = self._operand(name, values)
        given = comparable(operand, result_type((self._value, operand)), self._device)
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
