"""Resizing signals, images and volumes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.ir.dimensions import (
    are_equal,
    fits_below,
    hints_in,
    is_empty,
    number_of,
)
from treadle.ir.dtype import DType, Number, dtypes
from treadle.ir.index import Index
from treadle.support.errors import ArgumentError, ShapeError
from treadle.tensor.arguments import Sizes, as_number, is_sequence, require_among, to_shape
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import along, float_type
from treadle.tensor.precision import FLOAT32_COUNT_LIMIT

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

MODES = ("linear", "bilinear", "trilinear", "nearest", "nearest-exact")
AXES_OF_MODES = {"bilinear": 2, "trilinear": 3}
"""These modes are "linear", and demand so many axes."""
MOST_EXACT_DENOMINATOR = 1 << 10
"""A size times a float with no greater denominator is not rounded, so integer arithmetic gives the same floor."""


def _scaled(size: Index, factor: float) -> Index:
    numerator, denominator = factor.as_integer_ratio()
    if denominator <= MOST_EXACT_DENOMINATOR:
        return size * numerator // denominator
    return math.floor(number_of(size) * factor)


class Resampling(TensorBase):
    __slots__ = ()

    def _new_places(self: Tensor, axis: int, size: Index) -> Tensor:
        return self._of(along(self.arange(size, device=self._device)._value, axis, self.ndim)).double()

    def _ratio(self: Tensor, numerator: Index, denominator: Index, dtype: DType = dtypes.float64) -> Tensor | Number:
        """Their quotient, rounded to `dtype`. A denominator of 0 counts as 1."""
        if isinstance(numerator, int) and isinstance(denominator, int):
            return dtype.convert(numerator / max(denominator, 1))
        return (numerator / self.full((), denominator, dtypes.float64, self._device).maximum(1))._as(dtype)

    def _nearest(self: Tensor, axis: int, size: Index, offset: float, factor: float | None) -> Tensor:
        """The coordinates are rounded as PyTorch rounds them, which decides those that fall between two elements."""
        old, dtype = as_number(self._shape[axis]), float_type(self.dtype).arithmetic
        step = self._ratio(old, size, dtype) if factor is None else dtype.convert(1 / factor)
        coordinates = (self._new_places(axis, size) + offset) * step
        if fits_below(old, FLOAT32_COUNT_LIMIT):
            coordinates = coordinates.float()
        return self._at(axis, coordinates.long().minimum(old - 1))

    def _blended(self: Tensor, axis: int, size: Index, align_corners: bool, factor: float | None) -> Tensor:
        old, places = as_number(self._shape[axis]), self._new_places(axis, size)
        if align_corners:
            coordinates = places * self._ratio(old - 1, size - 1)
        else:
            step = self._ratio(old, size) if factor is None else 1 / factor
            coordinates = ((places + 0.5) * step - 0.5).maximum(0)
        below = coordinates.long().minimum(old - 1).contiguous()
        share = (coordinates - below)._as(self.dtype).contiguous()
        return self._at(axis, below) * (1 - share) + self._at(axis, (below + 1).minimum(old - 1)) * share

    def _factors(self: Tensor, given: float | Sequence[float], mode: str | None) -> list[float]:
        if mode is None:
            raise ArgumentError(
                'interpolate needs a mode with scale_factor, since its default is "linear" and PyTorch\'s "nearest".'
            )
        factors = [*map(float, given if is_sequence(given) else [given] * (self.ndim - 2))]
        if not all(0 < each < math.inf for each in factors):
            raise ArgumentError(f"interpolate needs a positive scale_factor, got {given}.")
        if not 0 < len(factors) <= self.ndim:
            raise ShapeError(f"interpolate has no axes for scale_factor={given} in shape {self.shape}.")
        return factors

    def _resampled(
        self: Tensor, axis: int, size: Index, mode: str, align_corners: bool, factor: float | None
    ) -> Tensor:
        """This tensor with `size` elements along `axis`, `1 / factor` apart or else spread over the whole axis."""
        old = self._shape[axis]
        if mode.endswith("linear"):
            # Blending with a share of 0 would spread infinities.
            return self if are_equal(size, old) else self._blended(axis, size, align_corners, factor)
        if factor and mode == "nearest" and (are_equal(size, old) or are_equal(size, 2 * old)):
            factor = None  # PyTorch keeps or doubles each element, whichever factor gave that size.
        if not factor and size == old:
            return self
        return self._nearest(axis, size, 0.5 if mode == "nearest-exact" else 0.0, factor)

    def interpolate(
        self: Tensor, size: Sizes | None = None, mode: str | None = None, align_corners: bool | None = False, *,
        scale_factor: float | Sequence[float] | None = None, recompute_scale_factor: bool | None = False,
    ) -> Tensor:  # fmt: skip
        """The last `len(size)` axes resampled to `size`. `mode` is "linear" by default, "nearest" or "nearest-exact".

        "bilinear" and "trilinear" are "linear" on two and three axes. With `align_corners`, the centres of the end
        elements stay in place, and otherwise their outer edges do. Integers are rounded back to their own type.
        `scale_factor` gives the sizes as in PyTorch, where one number is for all axes after the first two, and needs
        a `mode`. It also sets the spacing of the samples, unless `recompute_scale_factor` has the new sizes do so.
        """
        factors: Sequence[float | None] = ()
        if size is not None and scale_factor is None:
            several = size if is_sequence(size) else [size] * AXES_OF_MODES.get(str(mode), 1)
            sizes = [as_number(each) for each in to_shape("interpolate", (several,))]
        elif scale_factor is not None and size is None:
            factors = given = self._factors(scale_factor, mode)
            sizes = [_scaled(as_number(old), each) for old, each in zip(self._shape[-len(given) :], given)]
        else:
            raise ArgumentError("interpolate needs either size or scale_factor.")
        if not factors or recompute_scale_factor:
            factors = [None] * len(sizes)
        mode = "linear" if mode is None else mode
        require_among("interpolate", "a mode", mode, MODES)
        if AXES_OF_MODES.get(mode, len(sizes)) != len(sizes):
            raise ShapeError(f"interpolate in {mode} mode resamples {AXES_OF_MODES[mode]} axes, got {len(sizes)}.")
        is_linear = mode.endswith("linear")
        if align_corners and not is_linear:
            raise ArgumentError(f"interpolate takes align_corners only in linear mode, got {mode!r}.")
        first = self.ndim - len(sizes)
        if not sizes or first < 0 or is_empty((*sizes, *self._shape[first:])):
            raise ShapeError(
                f"interpolate needs positive sizes for the last axes, got {hints_in(tuple(sizes))} for shape "
                f"{self.shape}."
            )
        exact = self.dtype.arithmetic if self.dtype.is_float else dtypes.float64
        result = self._as(exact) if is_linear else self
        for axis, new, factor in reversed(list(zip(range(first, self.ndim), sizes, factors))):
            result = result._resampled(axis, new, mode, bool(align_corners), factor)
        return (result if self.dtype.is_float else result.round()).cast(self.dtype)
