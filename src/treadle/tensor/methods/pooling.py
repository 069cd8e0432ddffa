"""Pooling over the last axes: as many as `kernel_size` has entries, or all after the first two for one number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, overload

from treadle.ir.dimensions import (
    are_same_shape,
    hints_in,
    is_dynamic,
    is_empty,
)
from treadle.ir.dtype import Number, index_dtype
from treadle.ir.index import Index, Shape, product
from treadle.ir.ops import Op, Reduction, Scattering, Window
from treadle.lazy.value import Value
from treadle.passes.autodiff.rules import attains
from treadle.support.errors import ArgumentError, ShapeError
from treadle.tensor.arguments import as_size, is_sequence, require_rank, to_shape
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import float_type, resized, with_rank
from treadle.tensor.subscripts import checked_unsigned
from treadle.tensor.windows import PerAxis, margins_of, span_of, windowed, windows_of

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


Margins: TypeAlias = list[tuple[int, int]]
"""The padding before and after each pooled axis. Unlike a convolution's, it is constant."""


def _with_overhang(margins: Margins, windows: Sequence[Window], shape: Sequence[Index]) -> Margins:
    """Room for one more window, where elements would be left over and it starts before the padding at the end."""
    widened = []
    for (before, after), window in zip(margins, windows):
        size = shape[window.axis] + before
        if not isinstance(size, int):
            # This much gives the same windows at every size, though it may reach beyond the last.
            widened.append((before, max(after, min(after + window.step, span_of(window)) - 1)))
            continue
        count = min(math.ceil((size + after - span_of(window)) / window.step) + 1, math.ceil(size / window.step))
        widened.append((before, max(after, (count - 1) * window.step + span_of(window) - size)))
    return widened


class Pooling(TensorBase):
    __slots__ = ()

    def _kernel_sizes(self: Tensor, kernel_size: PerAxis) -> list[int]:
        return list(kernel_size) if is_sequence(kernel_size) else [kernel_size] * max(self.ndim - 2, 1)

    def _pooling(
        self: Tensor, name: str, kernel_size: PerAxis, stride: PerAxis | None, dilation: PerAxis, padding: PerAxis
    ) -> tuple[list[Window], Margins]:
        sizes = self._kernel_sizes(kernel_size)
        require_rank(name, self._shape, len(sizes))
        windows = windows_of(name, self.ndim - len(sizes), sizes, sizes if stride is None else stride, dilation)
        if is_empty(self._shape[windows[0].axis :]):
            raise ShapeError(f"{name} needs elements along each axis that it pools, got shape {self.shape}.")
        margins = [(int(before), int(after)) for before, after in margins_of(name, padding, len(sizes))]
        is_per_side = is_sequence(padding) and len(padding) == 2 * len(sizes)
        if not is_per_side:
            for (width, _), window in zip(margins, windows):
                if 2 * width > span_of(window):
                    raise ArgumentError(f"{name} needs a padding of at most half the kernel size, got {padding}.")
        return windows, margins

    def _whole_planes(
        self: Tensor, kernel_size: PerAxis, stride: PerAxis | None, dilation: PerAxis, padding: PerAxis
    ) -> tuple[Tensor, Shape] | None:
        """If one window of a size that varies covers the pooled axes: those axes merged, and the result's shape."""
        sizes = tuple(map(as_size, self._kernel_sizes(kernel_size)))
        if not any(map(is_dynamic, sizes)) or stride is not None or (dilation, padding) != (1, 0):
            return None
        leading, plane = self._shape[: -len(sizes)], self._shape[-len(sizes) :]
        if hints_in(sizes) != hints_in(plane) or not are_same_shape(sizes, plane) or is_empty(plane):
            return None
        return self.flatten(len(leading)), (*leading, *[1] * len(sizes))

    def _padded_by(self: Tensor, value: Value, margins: Margins, fill: Number) -> Value:
        leading = [None] * (len(value.shape) - len(margins))
        return self._of(value).pad([*leading, *margins], value=fill)._value

    def avg_pool2d(
        self: Tensor, kernel_size: PerAxis = (2, 2), stride: PerAxis | None = None, dilation: PerAxis = 1,
        padding: PerAxis = 0, ceil_mode: bool = False, count_include_pad: bool = True,
    ) -> Tensor:  # fmt: skip
        """The mean of each window. `stride` is by default `kernel_size`, and `ceil_mode` keeps a partial one."""
        name, dtype = "avg_pool2d", float_type(self.dtype)
        if whole := self._whole_planes(kernel_size, stride, dilation, padding):
            planes, shape = whole
            return self._of(planes.mean(-1)._value.reshape(shape))
        windows, margins = self._pooling(name, kernel_size, stride, dilation, padding)
        widened = _with_overhang(margins, windows, self._shape) if ceil_mode else margins
        source, rank = self._value.cast(dtype.arithmetic), self.ndim

        def sums(values: Value, widths: Margins) -> Value:
            taps = windowed(name, self._padded_by(values, widths, 0), windows)
            return taps.reduce(Op.ADD, range(rank, len(taps.shape))).reshape(taps.shape[:rank])

        total = sums(source, widened)
        counted = margins if count_include_pad else [(0, 0)] * len(margins)
        if counted == widened:
            return self._of((total / math.prod(window.size for window in windows)).cast(dtype))
        # Windows differ in how many of their elements count, which the same pooling of ones finds.
        plane = source.shape[windows[0].axis :]
        ones = Value.constant(1, with_rank(plane, rank), source.dtype, source.device)
        uncounted = [(wide[0] - own[0], wide[1] - own[1]) for wide, own in zip(widened, counted)]
        counts = sums(self._padded_by(ones, counted, 1), uncounted)
        return self._of((total / counts.expand(total.shape)).cast(dtype))

    @overload
    def max_pool2d(
        self: Tensor, kernel_size: PerAxis = ..., stride: PerAxis | None = ..., dilation: PerAxis = ...,
        padding: PerAxis = ..., ceil_mode: bool = ..., return_indices: Literal[False] = ...,
    ) -> Tensor: ...  # fmt: skip
    @overload
    def max_pool2d(
        self: Tensor, kernel_size: PerAxis = ..., stride: PerAxis | None = ..., dilation: PerAxis = ...,
        padding: PerAxis = ..., ceil_mode: bool = ..., *, return_indices: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip
    def max_pool2d(
        self: Tensor, kernel_size: PerAxis = (2, 2), stride: PerAxis | None = None, dilation: PerAxis = 1,
        padding: PerAxis = 0, ceil_mode: bool = False, return_indices: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        """The maximum of each window; with `return_indices`, also its first position in the flattened pooled axes."""
        name, value, rank = "max_pool2d", self._value, self.ndim
        if whole := self._whole_planes(kernel_size, stride, dilation, padding):
            planes, shape = whole
            places = planes.argmax(-1, keepdim=True)
            result = self._of(planes._at(planes.ndim - 1, places)._value.reshape(shape))
            return (result, self._of(places._value.reshape(shape))) if return_indices else result
        windows, margins = self._pooling(name, kernel_size, stride, dilation, padding)
        margins = _with_overhang(margins, windows, value.shape) if ceil_mode else margins
        taps = windowed(name, self._padded_by(value, margins, value.dtype.min), windows)
        axes = tuple(range(rank, len(taps.shape)))
        pooled = tuple((window, before) for window, (before, _) in zip(windows, margins))
        peaks = taps.apply(Op.REDUCE, arg=Reduction(Op.MAX, axes, pooled))
        result = self._of(peaks.reshape(taps.shape[:rank]))
        if not return_indices:
            return result
        plane = value.shape[windows[0].axis :]
        dtype = index_dtype(product(plane))
        numbers = Value.iota(product(plane), dtype, value.device).reshape(with_rank(plane, rank))
        numbers = windowed(name, self._padded_by(numbers, margins, dtype.max), windows).expand(taps.shape)
        first = attains(taps, peaks).where(numbers, dtype.max).reduce(Op.MIN, axes)
        return result, self._of(first.reshape(taps.shape[:rank]))

    def max_unpool2d(
        self: Tensor, indices: Tensor, kernel_size: PerAxis = (2, 2), stride: PerAxis | None = None,
        dilation: PerAxis = 1, padding: PerAxis = 0, output_size: Sequence[int] | None = None,
    ) -> Tensor:  # fmt: skip
        """Zeros, with these values at the `indices` that `max_pool2d` returned."""
        name, value = "max_unpool2d", self._value
        windows, margins = self._pooling(name, kernel_size, stride, dilation, padding)
        numbers, leading = self._require_integers(name, indices), value.shape[: windows[0].axis]
        if not are_same_shape(numbers.shape, value.shape):
            raise ShapeError(f"{name} needs indices of shape {self.shape}, got {hints_in(numbers.shape)}.")
        numbers = resized(numbers, value.shape)
        plane = [
            (value.shape[each.axis] - 1) * each.step + span_of(each) - sum(pair) for each, pair in zip(windows, margins)
        ]
        if output_size is not None:
            require_rank(f"the output_size of {name}", tuple(output_size), len(windows))
            plane = [*to_shape(name, (output_size[-len(windows) :],))]
        flat = (*leading, product(value.shape[len(leading) :]))
        positions = checked_unsigned(numbers.reshape(flat), product(plane))
        zeros = self.zeros(*leading, product(plane), dtype=value.dtype, device=value.device)._value
        filled = zeros.apply(Op.SCATTER, positions, value.reshape(flat), arg=Scattering(None, len(leading)))
        return self._of(filled.reshape((*leading, *plane)))
