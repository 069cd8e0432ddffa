"""Drawing positions at random, by sorting or searching random numbers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle.ir.dimensions import are_equal, is_empty, larger, largest_of
from treadle.ir.dtype import DTypeLike, dtypes, index_dtype, to_dtype
from treadle.ir.index import Index
from treadle.lazy.trace import require
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import to_index, to_size
from treadle.tensor.base import TensorBase
from treadle.tensor.device import DeviceLike
from treadle.tensor.operands import (
    require_fit,
    scalar_value,
)
from treadle.tensor.subscripts import checked_positions

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


class Sampling(TensorBase):
    __slots__ = ()

    @classmethod
    def randperm(
        cls: type[Tensor],
        n: Index,
        device: DeviceLike | None = None,
        dtype: DTypeLike = dtypes.int32,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """The integers from 0 up to but without `n`, in random order."""
        count, element = to_size("randperm", n), to_dtype(dtype)
        require_fit("randperm", larger(0, largest_of(count) - 1), element)
        return cls._created(cls._random_words((count,), device).argsort()._value.cast(element), requires_grad)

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
