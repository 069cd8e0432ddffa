"""The same values, or the same bits, as another dtype."""

from typing import Self

from treadle.ir.dtype import DType, DTypeLike, dtypes, to_dtype
from treadle.ir.ops import Op
from treadle.support.errors import DTypeError
from treadle.tensor.base import TensorBase


class Casts(TensorBase):
    __slots__ = ()

    def _as(self, dtype: DType) -> Self:
        """A cast inside a composite op, which may be this very tensor."""
        return self if dtype is self.dtype else self._of(self._value.cast(dtype))

    def cast(self, dtype: DTypeLike) -> Self:
        """The values converted to `dtype`. Floats truncate and saturate to integers, and NaN becomes 0."""
        return self._new(self._value.cast(to_dtype(dtype)))

    def bitcast(self, dtype: DTypeLike) -> Self:
        """The same bits, read as another `dtype` of the same width."""
        own, target = self.dtype, to_dtype(dtype)
        if own is target:
            return self.clone()
        if own.is_complex or target.is_complex:
            raise DTypeError(f"bitcast needs real types, got {own} to {target}. Use view_as_real or view_as_complex.")
        if own.itemsize != target.itemsize or dtypes.bool in (own, target):
            raise DTypeError(f"bitcast needs two number types of one width, got {own} to {target}.")
        return self._of(self._value.apply(Op.BITCAST, arg=target))

    def float(self) -> Self:
        """The values as float32."""
        return self.cast(dtypes.float32)

    def half(self) -> Self:
        """The values as float16."""
        return self.cast(dtypes.float16)

    def bfloat16(self) -> Self:
        """The values as bfloat16."""
        return self.cast(dtypes.bfloat16)

    def double(self) -> Self:
        """The values as float64."""
        return self.cast(dtypes.float64)

    def cfloat(self) -> Self:
        """The values as complex64."""
        return self.cast(dtypes.complex64)

    def cdouble(self) -> Self:
        """The values as complex128."""
        return self.cast(dtypes.complex128)

    def short(self) -> Self:
        """The values as int16."""
        return self.cast(dtypes.int16)

    def int(self) -> Self:
        """The values as int32."""
        return self.cast(dtypes.int32)

    def long(self) -> Self:
        """The values as int64."""
        return self.cast(dtypes.int64)

    def bool(self) -> Self:
        """Whether each value is not zero."""
        return self.cast(dtypes.bool)
