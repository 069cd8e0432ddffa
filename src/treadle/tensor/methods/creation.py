"""Tensors made from a shape and a rule."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.ir.dimensions import (
    at_least,
    is_dynamic,
    is_empty,
    is_number,
    larger,
    number_of,
)
from treadle.ir.dtype import DType, DTypeLike, dtypes, index_dtype, promote
from treadle.ir.index import Affine, Index, ceil_divide
from treadle.ir.shape import capacity
from treadle.lazy.trace import require
from treadle.lazy.value import Value, placed_like
from treadle.support.buffers import Buffer
from treadle.support.errors import ArgumentError, DTypeError
from treadle.support.memory import Memory
from treadle.tensor.arguments import Sizes, as_size, dtype_or, to_index, to_shape
from treadle.tensor.base import TensorBase
from treadle.tensor.device import DeviceLike, resolve_device
from treadle.tensor.operands import Scalar, fits, own_type, require_fit, scalar_value

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


MOST_EXACT_RATIO = 1024
"""A step that is a ratio of integers up to this divides any size in float64 with no rounding past a whole number."""


def _scalar(name: str, given: Any) -> Scalar:
    given = given.item() if isinstance(given, np.generic) else as_size(given)
    if not isinstance(given, int | float | Affine):
        raise DTypeError(f"{name} needs a number, got {given!r:.60}.")
    return given


def _finite(name: str, given: Any) -> float:
    number = _scalar(name, given)
    if isinstance(number, Affine) and is_dynamic(number):
        number = number_of(number)
    if isinstance(number, Affine) or not math.isfinite(number):
        raise ArgumentError(f"{name} with floats needs finite constants, got {number}.")
    return number


def _whole(number: Scalar) -> Scalar:
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _float_count(first: Scalar, end: Scalar, stride: Scalar) -> Index:
    """How many steps of a range with floats lie before its end. A size that varies stays so where that is exact."""
    whole_first, whole_end = _whole(first), _whole(end)
    is_symbolic = isinstance(whole_first, Affine) or isinstance(whole_end, Affine)
    if is_symbolic and not isinstance(whole_first, float) and not isinstance(whole_end, float):
        distance = whole_end - whole_first
        numerator, denominator = _finite("arange", stride).as_integer_ratio()
        if is_number(distance) and max(abs(numerator), denominator) <= MOST_EXACT_RATIO:
            forwards = distance if numerator > 0 else -distance
            return larger(0, ceil_divide(forwards * denominator, abs(numerator)))
    return max(math.ceil((_finite("arange", end) - _finite("arange", first)) / _finite("arange", stride)), 0)


def _integer_count(first: Index, end: Index, stride: int) -> Index:
    count = ceil_divide(end - first if stride > 0 else first - end, abs(stride))
    if is_number(count) and not at_least(count, 0):
        return 0
    require(count, lambda at: ArgumentError(f"arange cannot step by {stride} from {at(first)} to {at(end)}."))
    return count


def _type_that_holds(numbers: list[Index]) -> DType:
    """`index_dtype` looks at the upper bound alone, so a negative number is mirrored."""
    mirrored = [-1 - each for each in numbers]
    return functools.reduce(promote, map(index_dtype, numbers + mirrored))


class Creation(TensorBase):
    __slots__ = ()

    @classmethod
    def _created(cls: type[Tensor], value: Value, requires_grad: bool | None) -> Tensor:
        tensor = cls._of(value)
        tensor.requires_grad = requires_grad
        return tensor

    @classmethod
    def empty(
        cls: type[Tensor],
        *shape: Sizes,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """A tensor in newly allocated memory, whose values are whatever was there."""
        sizes, element = to_shape("empty", shape), dtype_or(dtypes.default_float, dtype)
        if Affine in map(type, sizes):
            return cls.full(sizes, 0, element, device, requires_grad)  # Each run has memory of its own size.
        memory = Memory(capacity(sizes) * element.itemsize)
        if element is dtypes.bool:
            memory.bytes[:] = 0  # Most bytes are not a valid bool.
        return cls._created(Value.stored(Buffer(memory), sizes, element, resolve_device(device)), requires_grad)

    @classmethod
    def full(
        cls: type[Tensor], shape: Sizes, fill_value: Scalar | complex, dtype: DTypeLike | None = None,
        device: DeviceLike | None = None, requires_grad: bool | None = None,
    ) -> Tensor:  # fmt: skip
        """A tensor with `fill_value` everywhere, by default of that number's dtype."""
        fill: Scalar | complex
        if isinstance(fill_value, complex | np.complexfloating):
            fill = complex(fill_value)
        else:
            fill = _scalar("full", fill_value)
        element = dtype_or(own_type(fill), dtype)
        require_fit("full", fill, element)
        value = scalar_value(fill, to_shape("full", (shape,)), element, resolve_device(device))
        return cls._created(value, requires_grad)

    @classmethod
    def zeros(
        cls: type[Tensor],
        *shape: Sizes,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """A tensor of zeros, by default float32."""
        return cls.full(to_shape("zeros", shape), 0.0, dtype, device, requires_grad)

    @classmethod
    def ones(
        cls: type[Tensor],
        *shape: Sizes,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """A tensor of ones, by default float32."""
        return cls.full(to_shape("ones", shape), 1.0, dtype, device, requires_grad)

    def full_like(
        self: Tensor, fill_value: Scalar | complex, dtype: DTypeLike | None = None, device: DeviceLike | None = None,
        requires_grad: bool | None = None,
    ) -> Tensor:  # fmt: skip
        """`fill_value` in this tensor's shape, and by default with its dtype and device."""
        filled = self.full(self._shape, fill_value, dtype_or(self.dtype, dtype), device or self._device)
        return self._beside(filled, requires_grad)

    def _beside(self: Tensor, new: Tensor, requires_grad: bool | None) -> Tensor:
        """A new tensor of this one's shape. On the same group of devices, it is also split alike."""
        value = placed_like(new._value, self._value) if new._device == self._device else new._value
        return self._created(value, requires_grad)

    def zeros_like(
        self: Tensor,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """Zeros in this tensor's shape, and by default with its dtype and device."""
        return self.full_like(0, dtype, device, requires_grad)

    def ones_like(
        self: Tensor,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """Ones in this tensor's shape, and by default with its dtype and device."""
        return self.full_like(1, dtype, device, requires_grad)

    @classmethod
    def _progression(
        cls: type[Tensor], start: Scalar, step: Scalar, count: Index, dtype: DType, device: DeviceLike | None
    ) -> Tensor:
        values = cls._of(Value.iota(count, index_dtype(count), resolve_device(device)).cast(dtype))
        values = values if step == 1 else values * step
        return values if start == 0 else values + start

    @classmethod
    def arange(
        cls: type[Tensor], start: Scalar, stop: Scalar | None = None, step: float = 1, dtype: DTypeLike | None = None,
        device: DeviceLike | None = None, requires_grad: bool | None = None,
    ) -> Tensor:  # fmt: skip
        """`start`, `start + step`, ... up to but without `stop`. With one argument, from 0 up to that."""
        if stop is None:
            start, stop = 0, start
        first, end, stride = (_scalar("arange", each) for each in (start, stop, step))
        if isinstance(stride, Affine) and is_dynamic(stride):
            stride = number_of(stride)
        if isinstance(stride, Affine) or stride == 0:
            raise ArgumentError(f"arange needs a constant step that is not 0, got {stride}.")
        count: Index
        if isinstance(first, float) or isinstance(end, float) or isinstance(stride, float):
            count = _float_count(first, end, stride)
            exact, element = dtypes.float64, dtype_or(dtypes.default_float, dtype)
        else:
            count = _integer_count(first, end, stride)
            extremes: list[Index] = [first, first + (count - 1) * stride] if count != 0 else [0]
            exact = _type_that_holds(extremes)
            element = dtype_or(exact, dtype)
            if is_number(first) and is_number(end):
                holder = element if element.is_integer else exact
                for each in extremes:
                    if not fits(each, holder) and not is_empty((count,)):
                        require_fit("arange", each, holder)
            if element is dtypes.uint64:  # No signed type holds all its values.
                exact = element
        return cls._created(cls._progression(first, stride, count, exact, device)._value.cast(element), requires_grad)

    @classmethod
    def linspace(
        cls: type[Tensor], start: Scalar, stop: Scalar, steps: Index, dtype: DTypeLike | None = None,
        device: DeviceLike | None = None, requires_grad: bool | None = None,
    ) -> Tensor:  # fmt: skip
        """`steps` evenly spaced values from `start` to `stop`, both included."""

        def end(given: Any) -> Any:
            return cls(given, device, dtypes.float64) if is_dynamic(as_size(given)) else _finite("linspace", given)

        first, last, count = end(start), end(stop), to_index("linspace", steps)
        require(count, lambda at: ArgumentError(f"linspace needs 0 or more steps, got {at(count)}."))
        gaps = max(count - 1, 1) if isinstance(count, int) else cls(count - 1, device, dtypes.float64).maximum(1)
        position, step = cls._progression(0, 1, count, dtypes.float64, device), (last - first) / gaps
        # Each half is measured from its own end, so that both ends are exact.
        values = (position < gaps / 2).where(first + position * step, last - (gaps - position) * step)
        return cls._created(values._value.cast(dtype_or(dtypes.default_float, dtype)), requires_grad)

    @classmethod
    def eye(
        cls: type[Tensor], n: Index, m: Index | None = None, dtype: DTypeLike | None = None,
        device: DeviceLike | None = None, requires_grad: bool | None = None,
    ) -> Tensor:  # fmt: skip
        """An `n` by `m` matrix, square by default, with ones on its diagonal and zeros elsewhere."""
        rows, columns = (cls.arange(size, device=device) for size in to_shape("eye", (n, n if m is None else m)))
        is_diagonal = rows.unsqueeze(1) == columns
        return cls._created(is_diagonal._value.cast(dtype_or(dtypes.default_float, dtype)), requires_grad)
