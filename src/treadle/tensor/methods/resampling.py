"""Resizing signals, images and volumes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.ir.dimensions import (
    are_equal,
    fits_below,
    is_empty,
)
from treadle.ir.dtype import DType, Number, dtypes
from treadle.ir.index import Index
from treadle.support.errors import ArgumentError, ShapeError
from treadle.tensor.arguments import Sizes, as_number, to_shape
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import along, float_type

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

MODES = ("linear", "nearest", "nearest-exact")


class Resampling(TensorBase):
    __slots__ = ()

    def _new_places(self: Tensor, axis: int, size: Index) -> Tensor:
        return self._of(along(self.arange(size, device=self._device)._value, axis, self.ndim)).double()

    def _ratio(self: Tensor, numerator: Index, denominator: Index, dtype: DType = dtypes.float64) -> Tensor | Number:
        """Their quotient, rounded to `dtype`. A denominator of 0 counts as 1."""
        if isinstance(numerator, int) and isinstance(denominator, int):
            return dtype.convert(numerator / max(denominator, 1))
        return (numerator / self.full((), denominator, dtypes.float64, self._device).maximum(1))._as(dtype)

    def _nearest(self: Tensor, axis: int, size: Index, offset: float) -> Tensor:
        """The coordinates are rounded as PyTorch rounds them, which decides those that fall between two elements."""
        old, dtype = as_number(self._shape[axis]), float_type(self.dtype).arithmetic
        coordinates = (self._new_places(axis, size) + offset) * self._ratio(old, size, dtype)
        # Float32 cannot count beyond 2^24.
        return self._at(axis, (coordinates.float() if fits_below(old, 2**24) else coordinates).long().minimum(old - 1))

    def _blended(self: Tensor, axis: int, size: Index, align_corners: bool) -> Tensor:
        old, places = as_number(self._shape[axis]), self._new_places(axis, size)
        if align_corners:
            coordinates = places * self._ratio(old - 1, size - 1)
        else:
            coordinates = ((places + 0.5) * self._ratio(old, size) - 0.5).maximum(0)
        below = coordinates.long().minimum(old - 1).contiguous()
        share = (coordinates - below)._as(self.dtype).contiguous()
        return self._at(axis, below) * (1 - share) + self._at(axis, (below + 1).minimum(old - 1)) * share

    def interpolate(self: Tensor, size: Sizes, mode: str = "linear", align_corners: bool = False) -> Tensor:
        """The last `len(size)` axes resampled to `size`, by "linear", "nearest" or "nearest-exact" interpolation.

        With `align_corners`, the centres of the end elements stay in place, and otherwise their outer edges do.
        Integers are rounded back to their own type.
        """
        sizes = [as_number(each) for each in to_shape("interpolate", (size,))]
        if mode not in MODES:
            raise ArgumentError(f"interpolate needs a mode among {', '.join(MODES)}, got {mode!r}.")
        if align_corners and mode != "linear":
            raise ArgumentError(f"interpolate takes align_corners only in linear mode, got {mode!r}.")
        first = self.ndim - len(sizes)
        if not sizes or first < 0 or is_empty((*sizes, *self._shape[first:])):
            raise ShapeError(f"interpolate needs positive sizes for the last axes, got {size} for shape {self.shape}.")
        exact = self.dtype.arithmetic if self.dtype.is_float else dtypes.float64
        result = self._as(exact) if mode == "linear" else self
        for axis, new in reversed(list(enumerate(sizes, first))):
            # Blending with a share of 0 would spread infinities, while the nearest elements are the same ones.
            if new == self._shape[axis] or (mode == "linear" and are_equal(new, self._shape[axis])):
                continue
            if mode == "linear":
                result = result._blended(axis, new, align_corners)
            else:
                result = result._nearest(axis, new, 0.5 if mode == "nearest-exact" else 0.0)
        return (result if self.dtype.is_float else result.round()).cast(self.dtype)
