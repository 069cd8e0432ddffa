"""The values at given ranks along an axis: medians and quantiles."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, overload

import numpy as np

from treadle.ir.dimensions import fits_below
from treadle.ir.dtype import dtypes
from treadle.lazy.trace import require
from treadle.support.errors import ArgumentError, ShapeError
from treadle.tensor.arguments import require_among, to_axis
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.data import value_from_data
from treadle.tensor.operands import along
from treadle.tensor.precision import FLOAT32_COUNT_LIMIT, in_float32

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")


class Quantiles(TensorBase):
    __slots__ = ()

    def _require_elements(self: Tensor, name: str, axis: int) -> None:
        shape = self._shape
        require(
            shape[axis] - 1,
            lambda at: ShapeError(f"{name} needs elements along axis {axis}, got shape {tuple(map(at, shape))}."),
        )

    def _median_along(self: Tensor, name: str, dim: int, keepdim: bool, skips_nan: bool) -> tuple[Tensor, Tensor]:
        axis = to_axis(name, dim, self.ndim)
        if not self._shape:
            return self.sort()
        self._require_elements(name, axis)
        # NaNs are sorted to the end, so the count of the others is the rank of the first.
        size, numbers = self._shape[axis], (~self.isnan()).sum(axis, keepdim=True, dtype=dtypes.int64)
        if skips_nan:
            rank = ((numbers > 0).where(numbers, size) - 1) // 2
        else:
            rank = (numbers < size).where(numbers, (size - 1) // 2)
        positions = self.argsort(axis)._at(axis, rank)
        values = self._at(axis, positions)
        return (values, positions) if keepdim else (values.squeeze(axis), positions.squeeze(axis))

    def _median_of_all(self: Tensor, name: str, skips_nan: bool) -> Tensor:
        values = self.flatten()
        if values.shape[0] == 0 and self.dtype.is_float:
            return values.sum() + math.nan
        middle, _ = values.detach()._median_along(name, 0, keepdim=True, skips_nan=skips_nan)
        # Taken as the maximum of the elements that equal it, the median shares its gradient among them.
        return ((values == middle) | (values.isnan() & middle.isnan())).where(values, self.dtype.min).max()

    @overload
    def median(self: Tensor, dim: None = None) -> Tensor: ...
    @overload
    def median(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]: ...
    def median(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """The middle value, or the lower of two; NaN if there is one. With `dim`, the values and their positions."""
        if dim is None:
            return self._median_of_all("median", skips_nan=False)
        return self._median_along("median", dim, keepdim, skips_nan=False)

    @overload
    def nanmedian(self: Tensor, dim: None = None) -> Tensor: ...
    @overload
    def nanmedian(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]: ...
    def nanmedian(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """The `median` of the values that are not NaN."""
        if dim is None:
            return self._median_of_all("nanmedian", skips_nan=True)
        return self._median_along("nanmedian", dim, keepdim, skips_nan=True)

    def _shares(self: Tensor, q: TensorLike) -> Tensor:
        if isinstance(q, TensorBase):
            shares = self._of(q._value)
        else:
            shares = self._of(value_from_data(q, self.dtype, self._device))
            if not all(0 <= each <= 1 for each in np.ravel(np.asarray(q))):
                raise ArgumentError(f"quantile needs q from 0 to 1, got {q!r:.60}.")
        if shares.ndim > 1:
            raise ShapeError(f"quantile needs a number or a vector as q, got shape {shares.shape}.")
        return shares

    @in_float32
    def quantile(
        self: Tensor, q: TensorLike, dim: int | None = None, keepdim: bool = False, interpolation: str = "linear"
    ) -> Tensor:
        """The value that a share `q` of those along `dim`, or of all, lie below; NaN if there is one.

        A vector `q` adds a first axis. Between two values, `interpolation` is "linear", "lower", "higher", "nearest" or
        "midpoint". A tensor `q` outside 0 to 1 raises `IndexError` when the result is computed.
        """
        require_among("quantile", "an interpolation", interpolation, INTERPOLATIONS)
        shares, is_whole = self._shares(q), dim is None or not self._shape
        values = self.flatten() if is_whole else self
        axis = to_axis("quantile", dim or 0, values.ndim)
        values._require_elements("quantile", axis)
        size, ordered = values._shape[axis], values.sort(axis)[0]

        exact = self.dtype if fits_below(size, FLOAT32_COUNT_LIMIT) else dtypes.float64
        # A share outside 0 to 1 gets a rank that is out of range, so reading it raises.
        ranks = ((shares >= 0) & (shares <= 1)).where(shares._as(exact) * (size - 1), size).flatten()

        def ranked(ranks: Tensor) -> Tensor:
            return ordered.index_select(axis, ranks.long())

        if interpolation in ("linear", "midpoint"):
            part = self._of(along((ranks - ranks.floor())._value, axis, values.ndim))._as(self.dtype)
            result = ranked(ranks.floor()).lerp(ranked(ranks.ceil()), part if interpolation == "linear" else 0.5)
        else:
            result = ranked({"lower": ranks.floor, "higher": ranks.ceil, "nearest": ranks.round}[interpolation]())
        result = values.isnan().any(axis, keepdim=True).where(math.nan, result)

        others = [each for each in range(values.ndim) if each != axis]
        kept = [1 if is_whole or each == axis else size for each, size in enumerate(self._shape)]
        shape = kept if keepdim else [values._shape[each] for each in others]
        return self._of(result._value.permute([axis, *others]).reshape((*shares._shape, *shape)))
