"""Making complex tensors, and taking them apart."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.ir.dimensions import are_equal
from treadle.ir.dtype import complex_type, dtypes
from treadle.ir.ops import Op, Span
from treadle.support.errors import DTypeError, ShapeError
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import aligned, float_type, result_type

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


class ComplexNumbers(TensorBase):
    __slots__ = ()

    def _parts_with(self: Tensor, name: str, other: TensorLike) -> list[Tensor]:
        """This tensor and `other`, broadcast, in a type that the parts of a complex number may have."""
        pair = self._value, self._operand(name, other)
        if (dtype := result_type(pair)).is_complex:
            raise DTypeError(f"{name} needs two real operands, got {dtype}.")
        return [self._of(each) for each in aligned(name, pair, float_type(dtype).arithmetic)]

    def is_complex(self) -> bool:
        """Whether the elements are complex numbers."""
        return self.dtype.is_complex

    def complex(self: Tensor, imag: TensorLike) -> Tensor:
        """The complex numbers with these real parts and the imaginary parts `imag`: `Tensor.complex(real, imag)`."""
        x, y = self._parts_with("complex", imag)
        return self._of(x._value.with_imag(y._value))

    def polar(self: Tensor, angle: TensorLike) -> Tensor:
        """The complex numbers with these magnitudes, at `angle` radians: `Tensor.polar(abs, angle)`."""
        length, radians = self._parts_with("polar", angle)
        return (length * radians.cos()).complex(length * radians.sin())

    @property
    def real(self: Tensor) -> Tensor:
        """A view of the real parts, which can be assigned. A real tensor is its own."""
        return self._viewed(Op.REAL, self.dtype.real) if self.dtype.is_complex else self

    @real.setter
    def real(self: Tensor, values: TensorLike) -> None:
        self.real.assign(values)

    @property
    def imag(self: Tensor) -> Tensor:
        """A view of the imaginary parts of a complex tensor, which can be assigned."""
        if not self.dtype.is_complex:
            raise DTypeError(f"imag needs a complex tensor, got {self.dtype}.")
        return self._viewed(Op.IMAG, self.dtype.real)

    @imag.setter
    def imag(self: Tensor, values: TensorLike) -> None:
        self.imag.assign(values)

    def conj(self: Tensor) -> Tensor:
        """The complex conjugates. Real values stay as they are."""
        return self._new(self._value.conjugate())

    def angle(self: Tensor) -> Tensor:
        """The angle of each number from the positive real axis, from -pi to pi."""
        if self.dtype.is_complex:
            return self.imag.atan2(self.real)
        return self.zeros_like().atan2(self + 0)  # The sum turns -0.0 positive.

    def view_as_real(self: Tensor) -> Tensor:
        """A view of a complex tensor with a new last axis, which holds the real and the imaginary part."""
        if not self.dtype.is_complex:
            raise DTypeError(f"view_as_real needs a complex tensor, got {self.dtype}.")
        return self._viewed(Op.REINTERPRET, self.dtype.real)

    def view_as_complex(self: Tensor) -> Tensor:
        """A complex view of floats whose last axis holds a real and an imaginary part."""
        if self.dtype not in (dtypes.float32, dtypes.float64):
            raise DTypeError(f"view_as_complex needs float32 or float64, got {self.dtype}.")
        if not self._shape or not are_equal(self._shape[-1], 2):
            raise ShapeError(f"view_as_complex needs a last axis of size 2, got shape {self.shape}.")
        pairs = self._sliced([Span(0, size) for size in (*self._shape[:-1], 2)])
        return pairs._viewed(Op.REINTERPRET, complex_type(self.dtype))
