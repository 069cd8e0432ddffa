"""Mathematical functions, element by element.

Where a formula has two branches, each gets an input that is safe for it. Otherwise the gradient of the branch that
is not taken would be 0 times infinity.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from treadle.ir.dtype import DType, dtypes, require_real
from treadle.ir.ops import Op
from treadle.support.errors import ArgumentError
from treadle.tensor import complex_maths
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.complex_maths import if_complex
from treadle.tensor.formulas import flat_in
from treadle.tensor.operands import aligned, float_type, inexact_type, result_type
from treadle.tensor.precision import in_float32, in_float64

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

SQUARE_ABSORBS_ONE = 2.0**28
"""From here on, x * x + 1 rounds to x * x even in float64."""
LOG10_2_HEAD, LOG10_2_TAIL = 1233 / 4096, 4.605038981195214e-06
"""The logarithm of 2 to base 10. The head is so short that its product with an exponent is exact."""
_LAYOUTS = {dtypes.float32: (dtypes.int32, 23, 127), dtypes.float64: (dtypes.int64, 52, 1023)}
"""The integer type of a float's bits, the places below its exponent, and the exponent's bias."""


class Maths(TensorBase):
    __slots__ = ()

    def _function(self: Tensor, op: Op) -> Tensor:
        value = self._value
        return self._of(value.cast(float_type(value.dtype)).apply(op))

    def _rounded(self: Tensor, op: Op) -> Tensor:
        return self._of(self._value.apply(op)) if self.dtype.is_inexact else self.clone()

    def _with_inexact(self: Tensor, name: str, *others: TensorLike) -> tuple[DType, list[Tensor]]:
        """The float or complex type of the result, and this tensor and `others` ready for arithmetic towards it."""
        operands = [self._value, *(self._operand(name, other) for other in others)]
        dtype = inexact_type(result_type(operands))
        return dtype, [self._of(value) for value in aligned(name, operands, dtype.arithmetic)]

    def _with_floats(self: Tensor, name: str, *others: TensorLike) -> tuple[DType, list[Tensor]]:
        dtype, operands = self._with_inexact(name, *others)
        require_real(dtype, name)
        return dtype, operands

    def _has_sign_bit(self: Tensor) -> Tensor:
        """Whether each float32 or float64 has its sign bit set. Unlike `self < 0`, that is true of -0.0."""
        return self.bitcast(dtypes.int64 if self.dtype is dtypes.float64 else dtypes.int32) < 0

    def _significand_and_exponent(self: Tensor) -> tuple[Tensor, Tensor]:
        """m and a whole n such that this float32 or float64 is m * 2^n, with |m| between the roots of 1/2 and 2."""
        bits, places, bias = _LAYOUTS[self.dtype]
        # A first step towards 1 leaves no denormal, and no power of two whose reciprocal is one.
        is_small = self.abs() < 1
        nearer = self * is_small.where(2.0**places, self.full_like(2.0**-places))
        field = ((nearer.abs() * math.sqrt(2)).bitcast(bits) >> places).minimum(2 * bias - 1)
        reciprocal = ((2 * bias - field) << places).bitcast(self.dtype)
        exponent = field._as(dtypes.int32) - is_small.where(bias + places, bias - places)
        return nearer * reciprocal, exponent._as(self.dtype)

    def _flat_in(self: Tensor, operand: Tensor) -> Tensor:
        """These values as a step function of `operand`, so that `backward` reaches it and gives it a zero gradient."""
        return self._of(flat_in(operand._value, self._value)) if operand.requires_grad else self

    @if_complex(complex_maths.exp)
    def exp(self: Tensor) -> Tensor:
        """e to the power of each value."""
        return self._function(Op.EXP)

    @if_complex(complex_maths.exp2)
    @in_float32
    def exp2(self: Tensor) -> Tensor:
        """2 to the power of each value."""
        return self._power(2, reverse=True)

    @if_complex(complex_maths.expm1)
    def expm1(self: Tensor) -> Tensor:
        """`exp(x) - 1`, accurate near 0 too."""
        return self._function(Op.EXPM1)

    @if_complex(complex_maths.log)
    def log(self: Tensor) -> Tensor:
        """The natural logarithm."""
        return self._function(Op.LOG)

    @if_complex(complex_maths.log1p)
    def log1p(self: Tensor) -> Tensor:
        """`log(1 + x)`, accurate near 0 too."""
        return self._function(Op.LOG1P)

    @if_complex(complex_maths.log2)
    @in_float32
    def log2(self: Tensor) -> Tensor:
        """The logarithm to base 2."""
        significand, exponent = self._significand_and_exponent()
        return exponent + significand.log() * math.log2(math.e)

    @if_complex(complex_maths.log10)
    @in_float32
    def log10(self: Tensor) -> Tensor:
        """The logarithm to base 10."""
        significand, exponent = self._significand_and_exponent()
        return exponent * LOG10_2_HEAD + (exponent * LOG10_2_TAIL + significand.log() * math.log10(math.e))

    @if_complex(complex_maths.sqrt)
    def sqrt(self: Tensor) -> Tensor:
        """The square root."""
        return self._function(Op.SQRT)

    @if_complex(complex_maths.rsqrt)
    @in_float32
    def rsqrt(self: Tensor) -> Tensor:
        """One over the square root."""
        return 1 / self.sqrt()

    def reciprocal(self: Tensor) -> Tensor:
        """One over each value."""
        return 1 / self

    def square(self: Tensor) -> Tensor:
        """Each value times itself."""
        return self * self

    @if_complex(complex_maths.sin)
    def sin(self: Tensor) -> Tensor:
        """The sine of radians."""
        return self._function(Op.SIN)

    @if_complex(complex_maths.cos)
    def cos(self: Tensor) -> Tensor:
        """The cosine of radians."""
        return self._function(Op.COS)

    @if_complex(complex_maths.tan)
    @in_float32
    def tan(self: Tensor) -> Tensor:
        """The tangent of radians."""
        return self.sin() / self.cos()

    @if_complex(complex_maths.asin)
    @in_float32
    def asin(self: Tensor) -> Tensor:
        """The inverse sine, in radians."""
        return 2 * (self / (1 + (1 - self).sqrt() * (1 + self).sqrt())).atan()

    @if_complex(complex_maths.acos)
    @in_float32
    def acos(self: Tensor) -> Tensor:
        """The inverse cosine, in radians."""
        return 4 * ((1 - self).sqrt() / (math.sqrt(2) + (1 + self).sqrt())).atan()

    @if_complex(complex_maths.atan)
    def atan(self: Tensor) -> Tensor:
        """The inverse tangent, in radians."""
        return self._function(Op.ATAN)

    def atan2(self: Tensor, other: TensorLike) -> Tensor:
        """The angle of the point whose y is this tensor and whose x is `other`, from -pi to pi."""
        dtype, (y, x) = self._with_floats("atan2", other)
        is_steep = y.abs() > x.abs()
        shorter, longer = is_steep.where(x, y), is_steep.where(y, x)
        # The origin and the four infinite corners have angles, though their ratios are NaN.
        is_origin, is_corner = longer._equals(0), shorter.isinf() & longer.isinf()
        ratio = is_origin.where(y.detach(), shorter) / is_origin.where(1, longer)
        angle = is_corner.where((y.sign() * x.sign()).detach(), ratio).atan()
        half_turn = y._has_sign_bit().where(-math.pi, y.full_like(math.pi))
        flat = x._has_sign_bit().where(half_turn + angle, angle)
        return is_steep.where(half_turn * 0.5 - angle, flat)._as(dtype)

    def hypot(self: Tensor, other: TensorLike) -> Tensor:
        """`sqrt(self ** 2 + other ** 2)`, without overflow or underflow. Its gradient at the origin is 0."""
        dtype, (x, y) = self._with_floats("hypot", other)
        bits, places, bias = _LAYOUTS[x.dtype]
        # Scaling by a power of two is exact. It goes only so far as leaves the gradient room on its way through.
        field = (x.abs().maximum(y.abs()).bitcast(bits) >> places).clamp(bias // 4, 2 * bias - bias // 4)
        scale, inverse = ((2 * bias - field) << places).bitcast(x.dtype), (field << places).bitcast(x.dtype)
        squares = (x * scale).square() + (y * scale).square()
        is_origin = squares._equals(0)
        length = is_origin.where(0, is_origin.where(1, squares).sqrt() * inverse)
        return (x.isinf() | y.isinf()).where(math.inf, length)._as(dtype)

    @if_complex(complex_maths.tanh)
    def tanh(self: Tensor) -> Tensor:
        """The hyperbolic tangent."""
        return self._function(Op.TANH)

    @if_complex(complex_maths.sinh)
    @in_float64
    def sinh(self: Tensor) -> Tensor:
        """The hyperbolic sine."""
        ratio = self.tanh()
        return ratio.abs()._equals(1).where(ratio.detach(), ratio) * self.cosh()

    @if_complex(complex_maths.cosh)
    @in_float64
    def cosh(self: Tensor) -> Tensor:
        """The hyperbolic cosine."""
        size = (self < 0).where(-self, self)
        rising = (size * 0.5).exp()  # exp(x) itself overflows before exp(x) / 2 does.
        falling = 1 / rising
        return rising * 0.5 * rising + falling * 0.5 * falling

    @if_complex(complex_maths.asinh)
    @in_float64
    def asinh(self: Tensor) -> Tensor:
        """The inverse hyperbolic sine."""
        is_negative = self < 0
        size = is_negative.where(-self, self)
        is_large = size > SQUARE_ABSORBS_ONE
        small = is_large.where(0, size)
        near = (small + small * small / (1 + (1 + small * small).sqrt())).log1p()
        result = is_large.where(is_large.where(size, 1).log() + math.log(2), near)
        return is_negative.where(-result, result)

    @if_complex(complex_maths.acosh)
    @in_float64
    def acosh(self: Tensor) -> Tensor:
        """The inverse hyperbolic cosine."""
        is_large = self > SQUARE_ABSORBS_ONE
        excess = is_large.where(2, self) - 1
        near = (excess + excess.sqrt() * (excess + 2).sqrt()).log1p()
        return is_large.where(self.log() + math.log(2), near)

    @if_complex(complex_maths.atanh)
    @in_float32
    def atanh(self: Tensor) -> Tensor:
        """The inverse hyperbolic tangent."""
        return 0.5 * (self.log1p() - (-self).log1p())

    def erf(self: Tensor) -> Tensor:
        """The error function."""
        return self._function(Op.ERF)

    def erfc(self: Tensor) -> Tensor:
        """`1 - erf(x)`, accurate for large values too."""
        return self._function(Op.ERFC)

    def trunc(self: Tensor) -> Tensor:
        """Rounded towards zero."""
        return self._rounded(Op.TRUNC)

    def floor(self: Tensor) -> Tensor:
        """Rounded down."""
        return self._rounded(Op.FLOOR)

    def ceil(self: Tensor) -> Tensor:
        """Rounded up."""
        return -(-self).floor() if self.dtype.is_inexact else self.clone()

    def round(self: Tensor) -> Tensor:
        """Rounded to the nearest whole number, and halves to the even one."""
        return self._rounded(Op.ROUND)

    def sign(self: Tensor) -> Tensor:
        """1 for positive values, -1 for negative ones, and 0 for zero and NaN."""
        if self.dtype is dtypes.bool:
            return self.clone()
        return ((self > 0)._as(self.dtype) - (self < 0)._as(self.dtype))._flat_in(self)

    def isnan(self: Tensor) -> Tensor:
        """Whether each value is NaN."""
        return self != self

    @if_complex(complex_maths.isinf)
    def isinf(self: Tensor, detect_positive: bool = True, detect_negative: bool = True) -> Tensor:
        """Whether each value is an infinity of a sign that is asked for."""
        if detect_positive:
            return (self.abs() if detect_negative else self)._equals(math.inf)
        return self._equals(-math.inf if detect_negative else math.nan)  # Nothing equals NaN.

    @if_complex(complex_maths.isfinite)
    def isfinite(self: Tensor) -> Tensor:
        """Whether each value is neither infinite nor NaN."""
        return self.abs() < math.inf

    def nan_to_num(
        self: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
    ) -> Tensor:
        """With NaN and the infinities replaced: by default by 0, and by the greatest and least finite values."""
        require_real(self.dtype, "nan_to_num")
        if not self.dtype.is_float:
            return self.clone()
        number = self.dtype.numpy.type
        greatest = float(np.nextafter(number(math.inf), number(0)))  # `np.finfo` knows no bfloat16.
        result = self._equals(math.inf).where(greatest if posinf is None else posinf, self)
        result = self._equals(-math.inf).where(-greatest if neginf is None else neginf, result)
        return self.isnan().where(0.0 if nan is None else nan, result)

    def clamp(self: Tensor, min_: TensorLike | None = None, max_: TensorLike | None = None) -> Tensor:
        """The values raised to at least `min_`, then lowered to at most `max_`. NaN stays NaN."""
        if min_ is None and max_ is None:
            raise ArgumentError("clamp needs min_, max_ or both.")
        # Not plain maximum and minimum: a value that equals its bound keeps its whole gradient.
        result = self
        if min_ is not None:
            is_inside = result._compare("clamp", Op.LE, min_, reverse=True)
            result = is_inside.where(result, result._extreme("clamp", Op.MAX, min_))
        if max_ is not None:
            is_inside = result._compare("clamp", Op.LE, max_)
            result = is_inside.where(result, result._extreme("clamp", Op.MIN, max_))
        return result

    def clip(self: Tensor, min_: TensorLike | None = None, max_: TensorLike | None = None) -> Tensor:
        """The same as `clamp`."""
        return self.clamp(min_, max_)

    def lerp(self: Tensor, end: TensorLike, weight: TensorLike) -> Tensor:
        """`self + weight * (end - self)`, exact at both ends."""
        dtype, (start, stop, share) = self._with_inexact("lerp", end, weight)
        is_early = share.real < 0.5
        return (is_early.where(start, stop) + is_early.where(share, share - 1) * (stop - start))._as(dtype)

    def copysign(self: Tensor, other: TensorLike) -> Tensor:
        """These magnitudes, with the signs of `other`."""
        dtype, (size, sign) = self._with_floats("copysign", other)
        return sign._has_sign_bit().where(-size.abs(), size.abs())._flat_in(sign)._as(dtype)

    def logaddexp(self: Tensor, other: TensorLike) -> Tensor:
        """`log(exp(self) + exp(other))`, without overflow."""
        dtype, (first, second) = self._with_floats("logaddexp", other)
        is_less = first < second
        larger, smaller = is_less.where(second, first), is_less.where(first, second)
        gap = ((smaller == larger) & larger.isinf()).where(0, smaller - larger)
        return (larger + gap.exp().log1p())._as(dtype)

    def isclose(
        self: Tensor, other: TensorLike, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
    ) -> Tensor:
        """Whether each value is within `atol + rtol * abs(other)` of `other`."""
        _, (first, second) = self._with_inexact("isclose", other)
        gap = (first - second).abs()
        is_close = (first == second) | (gap.isfinite() & (gap <= atol + rtol * second.abs()))
        if equal_nan:
            is_close = is_close | (first.isnan() & second.isnan())
        return is_close
