"""Maths functions as branch-free arithmetic, so that they vectorise like any other expression.

Each is within 4 ulp whether or not FMA is fused. They depend on the exact order of their operations, so nothing may
reassociate them. Coefficients are near-minimax fits, in increasing order of power.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from treadle.ir.dtype import DType, dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Const, Expr, const


class _Format(NamedTuple):
    """A float type's layout, and the fits that reach its precision."""

    bits: DType
    mantissa: int
    bias: int
    exp: tuple[float, ...]
    """e^r = 1 + r + r^2 P(r), for |r| <= ln 2."""
    coth: tuple[float, ...]
    """r coth r = 1 + r^2 P(r^2), for |r| <= (ln 2) / 4."""


FORMATS = {
    dtypes.float32: _Format(
        dtypes.uint32, 23, 127,
        exp=(0.50000036, 0.16666618, 0.04166123, 0.008335936, 0.0014104783, 0.00019629604),
        coth=(0.3333325, -0.022133706),
    ),
    dtypes.float64: _Format(
        dtypes.uint64, 52, 1023,
        exp=(
            0.5, 0.16666666666666663, 0.041666666666666664, 0.008333333333335084, 0.0013888888888889982,
            0.00019841269838355116, 2.4801587299766713e-05, 2.75573213030419e-06, 2.755732052264166e-07,
            2.5051387673853658e-08, 2.0876306777396325e-09, 1.6178893292924916e-10, 1.1545622086120452e-11,
        ),
        coth=(
            0.3333333333333332, -0.022222222222049975, 0.002116402070610738, -0.00021163594927978884,
            2.1215719398603747e-05,
        ),
    ),
}  # fmt: skip

_EXP = (1, 0.9999997, 0.49999145, 0.1666764, 0.041898392, 0.008290229)
"""e^r in float32, for |r| <= (ln 2) / 2."""
_LOG1P = (
    -0.499999883, 0.333333254, -0.250015883, 0.200019958, -0.166089759, 0.141813449, -0.132433943, 0.129076876,
    -0.0762478824,
)  # fmt: skip
"""log(1 + f) = f + f^2 P(f) in float32, for 1 + f between the roots of 1/2 and 2."""
_ATANH = (
    0.666666666666667, 0.3999999999989931, 0.2857142862606338, 0.22222211120449298, 0.1818289017031397,
    0.15331686868638428, 0.14616878919029822,
)  # fmt: skip
"""2 atanh s = 2 s + s^3 P(s^2) in float64, for |s| <= 0.1716."""
_ERF_NEAR = (0.128379166, -0.376126271, 0.112836002, -0.0268544446, 0.00518953534, -0.000802084128, 7.88911954e-05)
"""erf x = x + x P(x^2), for |x| <= 1."""
_ERF_FAR = (
    -1.84960551, -2.63896751, -0.843107082, -0.0415634813, 0.0100464533, -0.00201196746, 0.000289528427, -2.168685e-05,
)  # fmt: skip
"""erf x = 1 - exp P(x - 1), for x from 1 to 4, beyond which it rounds to 1."""
_ERFC = (
    1.02158271, 1.37432136, 1.1178865, 0.291538807, -0.344035604, -0.20739122, 0.194350061, 0.108528523, -0.13299187,
    -0.0321303075,
)  # fmt: skip
"""erfc x = exp(-x^2) P(2 / (x + 2) - 1/2) / (x + 2), for x from 0.4 to 10.1, beyond which it rounds to 0."""
_ATAN = (
    -0.333333019, 0.199986386, -0.142652446, 0.109575719, -0.0841944598, 0.0582343204, -0.0314554694, 0.0110643152,
    -0.00182718468,
)  # fmt: skip
"""atan x = x + x^3 P(x^2), for |x| <= 1."""
_SINE = (6.28318531, -41.3417021, 81.6052262, -76.7042828, 42.0098321, -14.3943042)
"""sin(2 pi t) = t P(t^2), for |t| <= 1/4."""

LN2 = Fraction(0xB17217F7D1CF79ABC9E3B39803F2F6AF, 1 << 128)
_TURNS_PER_RADIAN = Fraction(0x28BE60D_B939105_4A7F09D_5F47D4D_377036D_8A5664F_10E4107, 1 << 196)


def expand(op: Op, operands: tuple[Expr, ...], has_ldexp: bool = False) -> Expr | None:
    """`op(*operands)` in simpler ops, or None if there is no expansion for that op and dtype."""
    if has_ldexp and op is Op.EXP and operands[0].dtype is dtypes.float32:
        return _exp_by_ldexp(*operands)
    function = _EXPANSIONS.get(operands[0].dtype, {}).get(op)
    return function(*operands) if function else None


def _fma(first: Expr, second: Expr | float, addend: Expr | float) -> Expr:
    return first.apply(Op.FMA, second, addend)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _at_least(x: Expr, bound: float) -> Expr:
    """One instruction where MAX takes three, and NaN still passes through."""
    return (x < bound).where(bound, x)


def at_most(x: Expr, bound: float) -> Expr:
    return (x > bound).where(bound, x)


def bits(x: Expr) -> Expr:
    return x.bitcast(FORMATS[x.dtype].bits)


def with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    return (bits(magnitude) | bits(x) & (1 << (x.dtype.bits - 1))).bitcast(x.dtype)


def _nearest_power(x: Expr, scale: float, bias: int) -> tuple[Expr, Expr]:
    """The whole number n nearest to x * scale, and the float whose exponent field is n + bias.

    Adding a number whose ulp is 1 does the rounding, and leaves n + bias in the low bits of the sum.
    """
    mantissa = FORMATS[x.dtype].mantissa
    rounder = 1.5 * 2.0**mantissa + bias
    rounded = _fma(x, scale, rounder)
    return rounded - rounder, (bits(rounded) << mantissa).bitcast(x.dtype)


def exp(x: Expr, rate: float = 1) -> Expr:
    """e^(rate x), for a positive rate."""
    return _exp_without_overflow(at_most(x, (FORMATS[x.dtype].bias + 2) * math.log(2) / rate), rate)


def _exp_without_overflow(x: Expr, rate: float = 1) -> Expr:
    """e^(rate x) = e^r 2^n 2^n, for x at most a little past where it overflows.

    Two factors reach both denormals and infinity. The exponent is biased so that the factor is exactly 0 for the
    least n, and the polynomial is scaled to make up for that. So masked softmax scores meet no denormal arithmetic.
    """
    form, step = FORMATS[x.dtype], 2 * LN2 / Fraction(rate)
    least = -((form.bias + form.mantissa + 3) // 2)
    x = _at_least(x, float(least * step))
    n, factor = _nearest_power(x, float(1 / step), -least)
    # The head of the step is so short that its product with n is exact.
    head = truncated(step, form.mantissa - least.bit_length() - math.frexp(step)[1])
    r = _fma(n, float(head - step), _fma(n, float(-head), x))
    if rate != 1:
        r = r * rate
    scale = 4.0 ** (form.bias + least)
    return polynomial(r, [scale * coefficient for coefficient in (1, 1, *form.exp)]) * factor * factor


def _exp_by_ldexp(x: Expr) -> Expr:
    """e^x = e^r 2^n. One scaling reaches both denormals and infinity, so r has half the range of the other formula."""
    x, rounder = at_most(x, 89), const(1.5 * 2.0**23, x.dtype)
    n = _fma(x, float(1 / LN2), rounder).bitcast(dtypes.int32) - rounder.bitcast(dtypes.int32)
    whole, head = n.cast(x.dtype), truncated(LN2, 15)
    r = _fma(whole, float(head - LN2), _fma(whole, float(-head), x))
    # Scaling zero is quick, where an underflow to zero would take a hundred cycles for each masked score.
    return Apply(Op.LDEXP, x.dtype, ((x < -104).where(0, polynomial(r, _EXP)), n))


def _expm1(x: Expr) -> Expr:
    """e^x - 1 = 2^n (e^r - 1) + (2^n - 1). It is taken in halves, since 2^n overflows before the result does."""
    form = FORMATS[x.dtype]
    x = at_most(_at_least(x, -(form.mantissa + 3) * math.log(2)), (form.bias + 1.25) * math.log(2))
    n, half_power = _nearest_power(x, float(1 / LN2), form.bias - 1)
    head = truncated(LN2, form.mantissa - form.bias.bit_length() - 1)
    r = _fma(n, float(head - LN2), _fma(n, float(-head), x))
    near = _fma(r * r, polynomial(r, [1 / math.factorial(k) for k in range(2, len(form.exp) + 3)]), r)
    return with_sign_of(n.apply(Op.EQ, 0).where(near, _fma(half_power, near, half_power - 0.5) * 2), x)


def _exp2(x: Expr) -> Expr:
    """2^x = 2^f 2^m 2^n in float32, with |f| <= 1/2. It is exact for a whole x."""
    bias = FORMATS[x.dtype].bias
    x = at_most(_at_least(x, -152), 129)
    m, first = _nearest_power(x, 0.5, bias)
    n, second = _nearest_power(x - m, 1, bias)
    # Scaling zero is quick, where an underflow to zero would take a hundred cycles for each masked score.
    return (x < -151).where(0, polynomial((x - m - n) * math.log(2), _EXP)) * first * second


def _power_of(base: float, y: Expr) -> Expr:
    """For a positive base. It never forms y times the logarithm, whose rounding would be magnified."""
    power = exp(y if base > 1 else -y, rate=abs(math.log(base)))
    return y.apply(Op.EQ, 1).where(base, power)


def _has_exact_powers(base: float) -> bool:
    """Whether float32 holds the square, as it does for 10 or 1.5. People count on such powers to be exact."""
    fraction, _ = math.frexp(base)
    return (fraction * 2**12).is_integer()


def truncated(value: Fraction, places: int) -> Fraction:
    unit = Fraction(2) ** -places
    return math.floor(value / unit) * unit


def _sigmoid(x: Expr) -> Expr:
    """1 / (1 + e^-x) = q / (q + 2^n p), where e^-x = 2^n e^(2r) and e^(2r) = p / q = (r coth r + r) / (r coth r - r).

    One division serves both quotients. Both sides are scaled down, so that 2^n is infinite only once the result is 0.
    """
    form = FORMATS[x.dtype]
    shift, highest = form.mantissa + 1, form.bias + form.mantissa + 2
    x = at_most(_at_least(x, float(-highest * LN2)), float((form.mantissa + 3) * LN2))
    n, power = _nearest_power(x, float(-1 / LN2), form.bias - shift)
    head = truncated(LN2, form.mantissa - highest.bit_length())
    twice_r = _fma(n, float(head - LN2), _fma(n, float(-head), -x))
    even = polynomial(twice_r * twice_r, [2, *(each / 2 / 4**degree for degree, each in enumerate(form.coth))])
    q = (even - twice_r) * 2.0**-shift
    return q / _fma(power, even + twice_r, q)


def _tanh(x: Expr) -> Expr:
    """tanh |x| = u / (u + 2 w), where e^|2x| = 2^n e^(2r), w = (r coth r - r) / 2 and u = (2^n - 1) w + 2^n r.

    Nothing cancels near 0, so one formula serves everywhere.
    """
    form, step = FORMATS[x.dtype], math.log(2) / 2
    size = at_most(x.apply(Op.ABS), (form.mantissa + 4) * step)
    n, power = _nearest_power(size, 1 / step, form.bias)
    r = _fma(n, -step, size)
    curve = polynomial(r * r, [coefficient / 2 for coefficient in form.coth])
    w = _fma(r, _fma(r, curve, -0.5), 0.5)
    u = _fma(power - 1, w, power * r)
    return with_sign_of(u / _fma(w, 2, u), x)


def exponent_and_excess(x: Expr) -> tuple[Expr, Expr]:
    """n and f such that a positive x is 2^n (1 + f), where 1 + f lies between the roots of 1/2 and 2."""
    form = FORMATS[x.dtype]
    unit, one = 1 << form.mantissa, form.bias << form.mantissa
    root_half = one - 2 * unit + round(math.sqrt(2) * unit)
    is_denormal = x < 2.0 ** (1 - form.bias)
    shifted = bits(is_denormal.where(x * float(unit), x)) + (one - root_half)
    f = ((shifted & (unit - 1)) + root_half).bitcast(x.dtype) - 1
    # The exponent field becomes a number as the low bits of a float whose ulp is 1.
    field = ((shifted >> form.mantissa) | (one + form.mantissa * unit)).bitcast(x.dtype)
    return field - is_denormal.where(unit + form.bias + form.mantissa, const(unit + form.bias, x.dtype)), f


def _log(x: Expr) -> Expr:
    n, f = exponent_and_excess(x)
    finite = _fma(n, math.log(2), _log1p_near_zero(f))
    not_positive = x.apply(Op.EQ, 0).where(-math.inf, const(math.nan, x.dtype))
    return (x > 0).where((x < math.inf).where(finite, x), not_positive)


def _log1p_near_zero(f: Expr) -> Expr:
    if f.dtype is dtypes.float32:
        return _fma(f * f, polynomial(f, _LOG1P), f)
    # log(1 + f) = 2 atanh s, and 2 s = f - s f, so the leading term is exact.
    s = f / (f + 2)
    return _fma(s, _fma(s * s, polynomial(s * s, _ATANH), -f), f)


def _log1p(x: Expr) -> Expr:
    """The logarithm of 1 + x, with what rounding that sum lost added back."""
    total = x + 1
    lost = (x - (total - 1)) / total
    return with_sign_of(_log(total) + lost.apply(Op.EQ, lost).where(lost, 0), x)


def _pow(x: Expr, y: Expr) -> Expr:
    """The exponential multiplies the logarithm's error by up to 100, so both are taken in float64."""
    if isinstance(x, Const) and x.constant.value == 2:
        return _exp2(y)
    if isinstance(x, Const) and 0 < x.constant.value < math.inf and not _has_exact_powers(x.constant.value):
        return _power_of(x.constant.value, y)
    logarithm = _log(x.apply(Op.ABS).cast(dtypes.float64))
    return signed_power(x, y, exp(y.cast(dtypes.float64) * logarithm).cast(x.dtype))


def signed_power(x: Expr, y: Expr, power: Expr) -> Expr:
    """x^y as C defines it, from exp(y log |x|)."""
    power = (y.apply(Op.EQ, 0) | x.apply(Op.ABS).apply(Op.EQ, 1)).where(1, power)
    for_whole_y = _is_whole(y * 0.5).where(power, with_sign_of(power, x))
    return _is_whole(y).where(for_whole_y, ((x < 0) & (x > -math.inf)).where(math.nan, power))


def _is_whole(x: Expr) -> Expr:
    return x.apply(Op.TRUNC).apply(Op.EQ, x)


def _erf(x: Expr) -> Expr:
    size = x.apply(Op.ABS)
    near = _fma(x, polynomial(x * x, _ERF_NEAR), x)
    # This exponential is far from underflow, and 1 outweighs its error, so the shortest formula will do.
    exponent = polynomial(at_most(size, 4) - 1, _ERF_FAR)
    n, power = _nearest_power(exponent, 1 / math.log(2), FORMATS[x.dtype].bias)
    far = _fma(-power, polynomial(_fma(n, -math.log(2), exponent), _EXP), 1)
    return (size < 1).where(near, with_sign_of(far, x))


def _erfc(x: Expr) -> Expr:
    size = at_most(x.apply(Op.ABS), 10.1)
    # The exponential would magnify the rounding of the square. A head of 12 bits has an exact one, which shows it.
    square, head = size * size, (bits(size) & 0xFFFFF000).bitcast(x.dtype)
    lost = _fma(size - head, size + head, _fma(head, head, -square))
    scaled = polynomial((1 - size * 0.5) / (size + 2), _ERFC) / (size + 2)
    tail = _fma(-lost, scaled, scaled) * _exp_without_overflow(-square)
    near = _fma(-x, polynomial(x * x, _ERF_NEAR), 1 - x)
    return (size < 0.7).where(near, (x < 0).where(2 - tail, tail))


def _atan(x: Expr) -> Expr:
    size = x.apply(Op.ABS)
    t = (size > 1).where(1 / size, size)
    angle = _fma(t * t * polynomial(t * t, _ATAN), t, t)
    return with_sign_of((size > 1).where(math.pi / 2 - angle, angle), x)


def _turns(x: Expr) -> Expr:
    """A float32 angle of any size as float64 turns, from about -1/2 to 1/2.

    Its product with 28 bits of 1 / (2 pi) is exact, so whole turns can be dropped piece by piece. After five pieces
    the largest float32 has no whole turns left.
    """
    wide = x.cast(dtypes.float64)
    turns, used = const(0, wide.dtype), Fraction(0)
    for places in range(28, 141, 28):
        piece = truncated(_TURNS_PER_RADIAN, places) - used
        turns, used = _fma(wide, float(piece), turns), used + piece
        turns = turns - turns.apply(Op.ROUND)
    return _fma(wide, float(_TURNS_PER_RADIAN - used), turns)


def _sine_of_turns(turns: Expr) -> Expr:
    return (turns * polynomial(turns * turns, _SINE)).cast(dtypes.float32)


def _sin(x: Expr) -> Expr:
    turns = _turns(x)
    turns = (0.5 - turns < turns).where(0.5 - turns, turns)
    turns = (-0.5 - turns > turns).where(-0.5 - turns, turns)
    return x.apply(Op.EQ, 0).where(x, _sine_of_turns(turns))


def _cos(x: Expr) -> Expr:
    return _sine_of_turns(0.25 - _turns(x).apply(Op.ABS))


_Expansions = Mapping[Op, Callable[..., Expr]]
_FOR_BOTH: _Expansions = {
    Op.EXP: exp, Op.EXPM1: _expm1, Op.LOG: _log, Op.LOG1P: _log1p, Op.SIGMOID: _sigmoid, Op.TANH: _tanh,
}  # fmt: skip
_EXPANSIONS: dict[DType, _Expansions] = {
    dtypes.float32: {
        **_FOR_BOTH, Op.ERF: _erf, Op.ERFC: _erfc, Op.SIN: _sin, Op.COS: _cos, Op.ATAN: _atan, Op.POW: _pow,
    },
    dtypes.float64: _FOR_BOTH,
}  # fmt: skip
