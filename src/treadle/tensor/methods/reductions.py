"""Reductions along axes, and what is built on them. `axis` is one axis, several, or None for all."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.ir.dtype import DType, DTypeLike, dtypes, index_dtype, to_dtype
from treadle.ir.index import Index, Shape, high, product
from treadle.ir.ops import Op, Reduction
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.support.errors import DTypeError, ShapeError
from treadle.tensor import complex_maths
from treadle.tensor.arguments import Axes, to_axes, to_axis
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.complex_maths import if_complex
from treadle.tensor.operands import accumulator_type, float_type, scalar_value
from treadle.tensor.precision import in_float32

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


class EmptyAxisError(ShapeError, IndexError):
    """There is no element to choose. PyTorch raises either built-in error for this."""


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def _total_type(dtype: DType) -> DType:
    """Integers stay as wide as they were accumulated; 16-bit floats are rounded back."""
    return dtype if dtype.is_float else accumulator_type(dtype)


class Reductions(TensorBase):
    __slots__ = ()

    def _reduced(self: Tensor, value: Value, combine: Op, axes: tuple[int, ...], keepdim: bool, dtype: DType) -> Tensor:
        result = value.reduce(combine, axes)
        return self._new((result if keepdim else result.reshape(_without(value.shape, axes))).cast(dtype))

    def _total(self: Tensor, name: str, combine: Op, axis: Axes, keepdim: bool, dtype: DTypeLike | None) -> Tensor:
        value = self._value if dtype is None else self._value.cast(to_dtype(dtype))
        result = _total_type(value.dtype) if dtype is None else value.dtype
        axes = to_axes(name, axis, len(value.shape))
        if combine is Op.MUL and result.is_complex:
            return complex_maths.prod(self._of(value), axes, keepdim)
        return self._reduced(value.cast(accumulator_type(value.dtype)), combine, axes, keepdim, result)

    def _extremum(self: Tensor, name: str, combine: Op, axis: Axes, keepdim: bool) -> Tensor:
        value = self._value
        shape, axes = value.shape, to_axes(name, axis, len(value.shape))

        def error(at: Any) -> Exception:
            return EmptyAxisError(f"{name} needs elements along axes {axes}, got shape {tuple(map(at, shape))}.")

        for each in axes:
            require(shape[each] - 1, error)
        return self._reduced(value, combine, axes, keepdim, value.dtype)

    def _count(self: Tensor, axes: tuple[int, ...]) -> Index:
        shape = self._shape
        return product(shape[axis] for axis in axes)

    def _peak(self: Tensor, axes: tuple[int, ...]) -> Tensor:
        """The maximum, to subtract before `exp`. It cancels out of the result, so no gradient flows through it."""
        return self._of(self._value.detached().reduce(Op.MAX, axes))

    def _scaled_by(self: Tensor, total: Tensor) -> Tensor:
        """`self / total`, as the last step of a softmax."""
        return self._of(self._value.apply(Op.SCALE, total._value.expand(self._shape)))

    def _position_of(self: Tensor, name: str, combine: Op, axis: int | None, keepdim: bool) -> Tensor:
        values = self.flatten() if axis is None or not self._shape else self
        shape, device = values._shape, self._device
        along = to_axis(name, axis or 0, len(shape))
        is_best = values == values._extremum(name, combine, along, keepdim=True)
        if self.dtype.is_float:
            is_best = is_best | values.isnan()
        dtype = index_dtype(shape[along])
        trailing = [1] * (len(shape) - along - 1)
        positions = Value.iota(shape[along], dtype, device).reshape((shape[along], *trailing))
        beyond = scalar_value(min(high(shape[along]), int(dtype.max)), shape, dtype, device)
        first = is_best._value.where(positions.expand(shape), beyond).reduce(Op.MIN, [along])
        if values is not self:
            return self._of(first.reshape([1] * self.ndim if keepdim else []))
        return self._of(first if keepdim else first.reshape(_without(shape, (along,))))

    def _running(self: Tensor, name: str, combine: Op, axis: int) -> Tensor:
        dtype, along = self.dtype, to_axis(name, axis, self.ndim)
        value = self._value.cast(accumulator_type(dtype))
        if value.shape:
            value = value.apply(Op.PREFIX, arg=Reduction(combine, (along,)))
        return self._new(value.cast(_total_type(dtype)))

    def _for_softmax(self: Tensor, name: str, dtype: DTypeLike | None) -> tuple[Tensor, DType]:
        """The values in the type to compute in, and the type of the result."""
        values = self if dtype is None else self._as(to_dtype(dtype))
        if dtype is not None and not values.dtype.is_float:
            raise DTypeError(f"{name} needs a float dtype, got {values.dtype}.")
        result = float_type(values.dtype)
        return values._as(result.arithmetic), result

    def sum(self: Tensor, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Tensor:
        """The sum, of the values cast to `dtype` if it is given. Bools and narrow integers widen to 32 bits."""
        return self._total("sum", Op.ADD, axis, keepdim, dtype)

    def prod(self: Tensor, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Tensor:
        """The product, with the same types as `sum`."""
        return self._total("prod", Op.MUL, axis, keepdim, dtype)

    def trace(self: Tensor) -> Tensor:
        """The sum of this matrix's diagonal."""
        if self.ndim != 2:
            raise ShapeError(f"trace needs a matrix, got shape {self.shape}.")
        return self.diagonal().sum()

    def max(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """The greatest value; NaN if there is one."""
        return self._extremum("max", Op.MAX, axis, keepdim)

    def min(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """The least value; NaN if there is one."""
        return self._extremum("min", Op.MIN, axis, keepdim)

    def any(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """Whether some value is not zero."""
        axes = to_axes("any", axis, self.ndim)
        return self._reduced(self._value.cast(dtypes.bool), Op.MAX, axes, keepdim, dtypes.bool)

    def all(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """Whether no value is zero."""
        axes = to_axes("all", axis, self.ndim)
        return self._reduced(self._value.cast(dtypes.bool), Op.MIN, axes, keepdim, dtypes.bool)

    def allclose(
        self: Tensor, other: TensorLike, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
    ) -> Tensor:
        """Whether `isclose` holds for every element."""
        return self.isclose(other, rtol, atol, equal_nan).all()

    def argmax(self: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
        """The position of the first maximum, or of the first NaN, along `axis` or in the flattened tensor."""
        return self._position_of("argmax", Op.MAX, axis, keepdim)

    def argmin(self: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
        """The position of the first minimum, or of the first NaN, along `axis` or in the flattened tensor."""
        return self._position_of("argmin", Op.MIN, axis, keepdim)

    @if_complex(complex_maths.mean)
    @in_float32
    def mean(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """The average; NaN of no elements."""
        axes = to_axes("mean", axis, self.ndim)
        return self.sum(axes, keepdim) / self._count(axes)

    @if_complex(complex_maths.var)
    @in_float32
    def var(self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Tensor:
        """The variance: the sum of squared deviations, divided by their number less `correction`."""
        axes = to_axes("var", axis, self.ndim)
        # The rounding error of one mean may exceed the whole spread, so the deviations from it are centred again.
        centre = self.detach().mean(axes, keepdim=True)
        shifted = self - centre.isinf().where(0, centre)
        squares = (shifted - shifted.mean(axes, keepdim=True)).square().sum(axes, keepdim)
        count = self._count(axes)
        if isinstance(count, int):
            return squares / max(count - correction, 0)
        return squares / (self._of(scalar_value(count, (), self.dtype, self._device)) - correction).relu()

    @if_complex(complex_maths.std)
    @in_float32
    def std(self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Tensor:
        """The standard deviation: the square root of `var`."""
        variance = self.var(to_axes("std", axis, self.ndim), keepdim, correction)
        is_flat = variance._equals(0)  # The square root has no finite gradient there.
        return is_flat.where(0, is_flat.where(1, variance).sqrt())

    def var_mean(
        self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Tensor, Tensor]:
        """The variance and the mean."""
        return self.var(axis, keepdim, correction), self.mean(axis, keepdim)

    def std_mean(
        self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Tensor, Tensor]:
        """The standard deviation and the mean."""
        return self.std(axis, keepdim, correction), self.mean(axis, keepdim)

    def softmax(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """`exp(x)`, scaled to sum to 1 along `axis`. The values are first cast to `dtype`, if it is given."""
        axes = to_axes("softmax", axis, self.ndim)
        values, result = self._for_softmax("softmax", dtype)
        weights = (values - values._peak(axes)).exp()
        return weights._scaled_by(weights.sum(axes, keepdim=True))._as(result)

    def log_softmax(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """The logarithm of `softmax`, without underflow."""
        axes = to_axes("log_softmax", axis, self.ndim)
        values, result = self._for_softmax("log_softmax", dtype)
        shifted = values - values._peak(axes)
        return (shifted - shifted.exp().sum(axes, keepdim=True).log())._as(result)

    def softmin(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """The `softmax` of `-x`."""
        values, result = self._for_softmax("softmin", dtype)
        return (-values).softmax(to_axes("softmin", axis, self.ndim))._as(result)

    @in_float32
    def logsumexp(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """`log(sum(exp(x)))`, without overflow."""
        axes = to_axes("logsumexp", axis, self.ndim)
        peak = self._peak(axes)
        peak = peak.isinf().where(0, peak)
        result = (self - peak).exp().sum(axes, keepdim=True).log() + peak
        return result if keepdim else self._of(result._value.reshape(_without(self._shape, axes)))

    def cumsum(self: Tensor, axis: int = 0) -> Tensor:
        """The running sum along `axis`, with the same types as `sum`."""
        return self._running("cumsum", Op.ADD, axis)

    @if_complex(complex_maths.cumprod)
    def cumprod(self: Tensor, axis: int) -> Tensor:
        """The running product along `axis`, with the same types as `sum`."""
        return self._running("cumprod", Op.MUL, axis)
