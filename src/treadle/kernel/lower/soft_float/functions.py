"""The functions of float64 that other targets take from a library or an instruction, in terms of simpler ops."""

from __future__ import annotations

import math
from collections.abc import Callable

from treadle.ir.dtype import dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Expr, const
from treadle.kernel.lower.maths import at_most, bits, exp, polynomial, with_sign_of
from treadle.kernel.lower.soft_float.arithmetic import MANTISSA, normalised, rounded
from treadle.kernel.lower.unwidened import UNWIDENED, head_and_tail

_ERF = tuple(2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(12))
"""erf x = x P(x^2), for |x| <= 1/2."""
_ATAN = (
    -0.3333333333333333, 0.19999999999995513, -0.1428571428466518, 0.11111111015146714, -0.0909090457366906,
    0.07692183087342026, -0.06664509989818045, 0.058581362519061465, -0.05085383488842831, 0.03922974453661223,
    -0.019174543572021332,
)  # fmt: skip
"""atan x = x + x^3 P(x^2), for |x| <= tan(pi / 8). This and the next are Chebyshev fits."""
_ERFC = (
    0.6164975593127763, -0.06981055842028085, 0.007689826051307122, 0.03404852712729384, -0.050519533017976834,
    0.04686641750113506, -0.03316518291042623, 0.01858375773506239, -0.008098866975008088, 0.0025159853082516084,
    -0.0003788870313350012, -9.963017449855185e-05, 7.53125418228825e-05, -1.2193014914388352e-05,
    -5.615729838821154e-06, 2.839718785189195e-06, 1.550439600012388e-07, -3.910545784197282e-07,
    2.8963072412657484e-08, 3.713188701152093e-08, -4.44569946777211e-09,
)  # fmt: skip
"""erfc x = exp(-x^2) P((x - 4) / (x + 4)) / (x + 1/2), for x from 1/2 to `_ERFC_VANISHES`."""
_ERFC_VANISHES = 27.3
"""Beyond this, erfc rounds to 0."""


def _maximum(x: Expr, y: Expr) -> Expr:
    return ((y > x) | y.apply(Op.NE, y)).where(y, x)


def _minimum(x: Expr, y: Expr) -> Expr:
    return ((y < x) | y.apply(Op.NE, y)).where(y, x)


def _floor(x: Expr) -> Expr:
    whole = x.apply(Op.TRUNC)
    return (x < whole).where(whole - 1, whole)


def _round(x: Expr) -> Expr:
    size, rounder = x.apply(Op.ABS), 2.0**MANTISSA
    return (size < rounder).where(with_sign_of(size + rounder - rounder, x), x)


def _product_modulo(a: Expr, b: Expr, modulus: Expr) -> Expr:
    """a * b % modulus, for words a < modulus and b < 2 * modulus.

    Floats give the quotient to within 8, so 16 less leaves a small positive rest. That is exact, though products wrap.
    """
    quotient = (a.cast(dtypes.float64) * b.cast(dtypes.float64) / modulus.cast(dtypes.float64)).cast(dtypes.uint64)
    return (a * b - (quotient - 16) * modulus).apply(Op.REM, modulus)


def _remainder(x: Expr, y: Expr) -> Expr:
    """Exact. With x = a 2^gap and y = b, it takes 2^gap modulo b by squaring."""
    (a, high), (b, low) = normalised(bits(x)), normalised(bits(y))
    squarings = 6  # The gap is below 2^12, and a shift takes care of its upper six bits.
    gap = (high - low).apply(Op.MAX, 0).cast(dtypes.uint64)
    power = const(1, gap.dtype) << (gap >> squarings)
    for place in reversed(range(squarings)):
        power = _product_modulo(power, power << (gap >> place & 1), b)
    rest = with_sign_of(rounded(_product_modulo(power, a, b), low).bitcast(x.dtype), x)
    size, divisor = x.apply(Op.ABS), y.apply(Op.ABS)
    return ((size < math.inf) & (divisor > 0)).where((size < divisor).where(x, rest), math.nan)


def _atan(x: Expr) -> Expr:
    """The nearest of 0, pi / 4 and pi / 2, plus a polynomial in the tangent `t` of the angle from there."""
    size, least = x.apply(Op.ABS), math.tan(math.pi / 8)
    is_low, is_high = size < least, size > 1 / least
    t = is_low.where(size, is_high.where(-1, size - 1) / is_high.where(size, size + 1))
    start = is_low.where(0, is_high.where(math.pi / 2, const(math.pi / 4, x.dtype)))
    return with_sign_of(start + (t + t * t * t * polynomial(t * t, _ATAN)), x)


def _erfc_of_size(x: Expr) -> Expr:
    size = at_most(x.apply(Op.ABS), _ERFC_VANISHES)
    # The exponential would magnify the rounding of the square.
    square, (head, tail) = size * size, head_and_tail(size)
    lost = head * head - square + tail * (size + head)
    scaled = polynomial((size - 4) / (size + 4), _ERFC) / (size + 0.5)
    return (scaled - scaled * lost) * (-square).apply(Op.EXP)


def _erf(x: Expr) -> Expr:
    return (x.apply(Op.ABS) < 0.5).where(x * polynomial(x * x, _ERF), with_sign_of(1 - _erfc_of_size(x), x))


def _erfc(x: Expr) -> Expr:
    tail = _erfc_of_size(x)
    return (x.apply(Op.ABS) < 0.5).where(1 - x * polynomial(x * x, _ERF), (x < 0).where(2 - tail, tail))


FUNCTIONS: dict[Op, Callable[..., Expr]] = {
    Op.MAX: _maximum, Op.MIN: _minimum, Op.FLOOR: _floor, Op.ROUND: _round, Op.REM: _remainder, Op.EXP: exp,
    Op.ATAN: _atan, Op.ERF: _erf, Op.ERFC: _erfc, **UNWIDENED,
}  # fmt: skip
