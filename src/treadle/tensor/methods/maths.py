"""Mathematical functions, element by element.

Where a formula has two branches, each gets an input that is safe for it. Otherwise the gradient of the branch that
is not taken would be 0 times infinity.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Self, TypeVar

from treadle.ir.dtype import DType, dtypes, promote
from treadle.ir.ops import Op
from treadle.support.errors import ArgumentError
from treadle.tensor.formulas import flat_in
from treadle.tensor.methods.arithmetic import TensorLike
from treadle.tensor.methods.operators import Operators
from treadle.tensor.operands import aligned, float_type, result_type

Arguments = ParamSpec("Arguments")
T = TypeVar("T", bound=Operators)
Method = Callable[Concatenate[T, Arguments], T]

SQUARE_ABSORBS_ONE = 2.0**28
"""From here on, x * x + 1 rounds to x * x even in float64."""


def _computed_in(least: DType, method: Method[T, Arguments]) -> Method[T, Arguments]:
    @functools.wraps(method)
    def widened(self: T, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        dtype = float_type(self.dtype)
        return method(self._as(promote(dtype, least)), *args, **kwargs)._as(dtype)

    return widened


def in_float32(method: Method[T, Arguments]) -> Method[T, Arguments]:
    """Runs a composite in at least float32, so that a 16-bit result is rounded once. Integers give float32."""
    return _computed_in(dtypes.float32, method)


def in_float64(method: Method[T, Arguments]) -> Method[T, Arguments]:
    """For a formula whose several roundings in float32 could add up to more than 4 ulp."""
    return _computed_in(dtypes.float64, method)


class Maths(Operators):
    __slots__ = ()

    def _function(self, op: Op) -> Self:
        node = self._value
        return self._of(node.cast(float_type(node.dtype)).apply(op))

    def _rounded(self, op: Op) -> Self:
        return self._of(self._value.apply(op)) if self.dtype.is_float else self.clone()

    def _with_floats(self, name: str, *others: TensorLike) -> tuple[DType, list[Self]]:
        """The float type of the result, and this tensor and `others` ready for arithmetic towards it."""
        operands = [self._value, *(self._operand(name, other) for other in others)]
        dtype = float_type(result_type(operands))
        return dtype, [self._of(node) for node in aligned(name, operands, dtype.arithmetic)]

    def _log1p(self) -> Self:
        """log(1 + x), with what rounding 1 + x lost added back."""
        total = self + 1
        lost = (self - (total - 1)) / total
        return total.log() + lost.isnan().where(0, lost).detach()

    def _is_sign_set(self) -> Self:
        return self.bitcast(dtypes.int64 if self.dtype is dtypes.float64 else dtypes.int32) < 0

    def _flat_in(self, operand: Self) -> Self:
        """For values that only comparisons of `operand` decide, and through which `backward` must still reach it."""
        return self._of(flat_in(operand._value, self._value)) if operand.requires_grad else self

    def exp(self) -> Self:
        """e to the power of each value."""
        return self._function(Op.EXP)

    @in_float32
    def exp2(self) -> Self:
        """2 to the power of each value."""
        return self._power(2, reverse=True)

    def log(self) -> Self:
        """The natural logarithm."""
        return self._function(Op.LOG)

    @in_float64
    def log2(self) -> Self:
        """The logarithm to base 2."""
        return self.log() / math.log(2)

    @in_float64
    def log10(self) -> Self:
        """The logarithm to base 10."""
        return self.log() / math.log(10)

    def sqrt(self) -> Self:
        """The square root."""
        return self._function(Op.SQRT)

    @in_float32
    def rsqrt(self) -> Self:
        """One over the square root."""
        return 1 / self.sqrt()

    def reciprocal(self) -> Self:
        """One over each value."""
        return 1 / self

    def square(self) -> Self:
        """Each value times itself."""
        return self * self

    def sin(self) -> Self:
        """The sine of radians."""
        return self._function(Op.SIN)

    def cos(self) -> Self:
        """The cosine of radians."""
        return self._function(Op.COS)

    @in_float64
    def tan(self) -> Self:
        """The tangent of radians."""
        return self.sin() / self.cos()

    @in_float64
    def asin(self) -> Self:
        """The inverse sine, in radians."""
        return 2 * (self / (1 + (1 - self).sqrt() * (1 + self).sqrt())).atan()

    @in_float64
    def acos(self) -> Self:
        """The inverse cosine, in radians."""
        return 4 * ((1 - self).sqrt() / (math.sqrt(2) + (1 + self).sqrt())).atan()

    def atan(self) -> Self:
        """The inverse tangent, in radians."""
        return self._function(Op.ATAN)

    def tanh(self) -> Self:
        """The hyperbolic tangent."""
        return self._function(Op.TANH)

    @in_float64
    def sinh(self) -> Self:
        """The hyperbolic sine."""
        ratio = self.tanh()
        return ratio.abs()._equals(1).where(ratio.detach(), ratio) * self.cosh()

    @in_float64
    def cosh(self) -> Self:
        """The hyperbolic cosine."""
        size = (self < 0).where(-self, self)
        rising = (size * 0.5).exp()  # exp(x) itself overflows before exp(x) / 2 does.
        falling = 1 / rising
        return rising * 0.5 * rising + falling * 0.5 * falling

    @in_float64
    def asinh(self) -> Self:
        """The inverse hyperbolic sine."""
        is_negative = self < 0
        size = is_negative.where(-self, self)
        is_large = size > SQUARE_ABSORBS_ONE
        small = is_large.where(0, size)
        near = (small + small * small / (1 + (1 + small * small).sqrt()))._log1p()
        result = is_large.where(is_large.where(size, 1).log() + math.log(2), near)
        return is_negative.where(-result, result)

    @in_float64
    def acosh(self) -> Self:
        """The inverse hyperbolic cosine."""
        is_large = self > SQUARE_ABSORBS_ONE
        excess = is_large.where(2, self) - 1
        near = (excess + excess.sqrt() * (excess + 2).sqrt())._log1p()
        return is_large.where(self.log() + math.log(2), near)

    @in_float64
    def atanh(self) -> Self:
        """The inverse hyperbolic tangent."""
        return 0.5 * (self._log1p() - (-self)._log1p())

    def erf(self) -> Self:
        """The error function."""
        return self._function(Op.ERF)

    def trunc(self) -> Self:
        """Rounded towards zero."""
        return self._rounded(Op.TRUNC)

    def floor(self) -> Self:
        """Rounded down."""
        return self._rounded(Op.FLOOR)

    def ceil(self) -> Self:
        """Rounded up."""
        return -(-self).floor() if self.dtype.is_float else self.clone()

    def round(self) -> Self:
        """Rounded to the nearest whole number, and halves to the even one."""
        return self._rounded(Op.ROUND)

    def sign(self) -> Self:
        """1 for positive values, -1 for negative ones, and 0 for zero and NaN."""
        if self.dtype is dtypes.bool:
            return self.clone()
        return ((self > 0)._as(self.dtype) - (self < 0)._as(self.dtype))._flat_in(self)

    def isnan(self) -> Self:
        """Whether each value is NaN."""
        return self != self

    def isinf(self, detect_positive: bool = True, detect_negative: bool = True) -> Self:
        """Whether each value is an infinity of a sign that is asked for."""
        if detect_positive and detect_negative:
            return self.abs()._equals(math.inf)
        return self._equals(math.inf if detect_positive else -math.inf if detect_negative else math.nan)

    def isfinite(self) -> Self:
        """Whether each value is neither infinite nor NaN."""
        return self.abs() < math.inf

    def clamp(self, min_: TensorLike | None = None, max_: TensorLike | None = None) -> Self:
        """The values raised to at least `min_`, then lowered to at most `max_`. NaN stays NaN."""
        if min_ is None and max_ is None:
            raise ArgumentError("clamp needs min_, max_ or both.")
        result = self
        for bound, is_upper in ((min_, False), (max_, True)):
            if bound is not None:
                # Not plain maximum and minimum: a value that equals its bound keeps its whole gradient.
                is_inside = result._compare("clamp", Op.LE, bound, reverse=not is_upper)
                result = is_inside.where(result, result._extreme("clamp", Op.MIN if is_upper else Op.MAX, bound))
        return result

    def clip(self, min_: TensorLike | None = None, max_: TensorLike | None = None) -> Self:
        """The same as `clamp`."""
        return self.clamp(min_, max_)

    def lerp(self, end: TensorLike, weight: TensorLike) -> Self:
        """`self + weight * (end - self)`, exact at both ends."""
        dtype, (start, stop, share) = self._with_floats("lerp", end, weight)
        is_early = share < 0.5
        return (is_early.where(start, stop) + is_early.where(share, share - 1) * (stop - start))._as(dtype)

    def copysign(self, other: TensorLike) -> Self:
        """These magnitudes, with the signs of `other`."""
        dtype, (size, sign) = self._with_floats("copysign", other)
        return sign._is_sign_set().where(-size.abs(), size.abs())._flat_in(sign)._as(dtype)

    def logaddexp(self, other: TensorLike) -> Self:
        """`log(exp(self) + exp(other))`, without overflow."""
        dtype, (first, second) = self._with_floats("logaddexp", other)
        is_less = first < second
        larger, smaller = is_less.where(second, first), is_less.where(first, second)
        gap = ((smaller == larger) & larger.isinf()).where(0, smaller - larger)
        return (larger + gap.exp()._log1p())._as(dtype)

    def isclose(self, other: TensorLike, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False) -> Self:
        """Whether each value is within `atol + rtol * abs(other)` of `other`."""
        _, (first, second) = self._with_floats("isclose", other)
        gap = (first - second).abs()
        is_close = (first == second) | (gap.isfinite() & (gap <= atol + rtol * second.abs()))
        return is_close | (first.isnan() & second.isnan()) if equal_nan else is_close
