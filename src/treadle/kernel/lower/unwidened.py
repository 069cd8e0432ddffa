"""Sine, cosine and power with no wider float to work in: of float32 on a target without float64, and in soft float.

The extra digits are in integers, or in a float's head and tail. Heads multiply exactly, so it does not matter which
products a compiler fuses, and they are cut by a mask, so that it cannot cancel the subtraction that finds a tail.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from treadle.ir.dtype import dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Expr, const
from treadle.kernel.lower.maths import FORMATS, LN2, bits, exponent_and_excess, polynomial, signed_power, truncated

_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9))
"""sin x = x + x^3 P(x^2), for |x| <= pi / 4. These are Taylor's series to float64's precision."""
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(1, 9))
"""cos x = 1 + x^2 P(x^2), likewise."""
_ATANH = tuple(2 / (2 * k + 1) for k in range(1, 13))
"""2 atanh s = 2 s + s^3 P(s^2), for |s| <= 0.1716."""
_EXP = tuple(1 / math.factorial(k) for k in range(2, 16))
"""e^r = 1 + r + r^2 P(r), for |r| <= (ln 2) / 2."""
_TURNS_PER_RADIAN = int(
    "28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EAF7AEF1586DC91B8E909374B801924BBA827464873F877AC72C4A69CF"
    "BA208D7D4BAED1213A671C09AD17DF904E64758E60D4CE7D272117E2EF7E4A0EC7FE25FFF7816603FBCBC462D6829B47DB4D9FB3C9F2C26D"
    "D3D18FD9A797FA8B5D49EEB1FAF97C5ECF41CE7DE294A4BA9AFED7EC47E357421580CC11BF1EDAEA",
    16,
)
_TURNS_PLACES = 1216
"""1 / (2 pi) is the integer above, over 2 to this power."""


def _series(x: Expr, coefficients: tuple[float, ...]) -> Expr:
    """Half of the terms are enough for float32."""
    return polynomial(x, coefficients[: len(coefficients) * x.dtype.itemsize // 8])


def head_and_tail(x: Expr) -> tuple[Expr, Expr]:
    """They add up to `x`. The head has its first half of the digits."""
    cut = FORMATS[x.dtype].mantissa // 2 + 1
    head = (bits(x) & -(1 << cut)).bitcast(x.dtype)
    return head, x - head


def _limbs_of_turns(start: Expr, last_start: int, count: int) -> list[Expr]:
    """`count` uint32s of 1 / (2 pi), the greatest first, from its bit `start` on. The whole part has 64 bits."""

    def limb(number: int) -> Expr:
        return const((_TURNS_PER_RADIAN >> (_TURNS_PLACES + 32 - 32 * number)) & 0xFFFFFFFF, dtypes.uint32)

    limbs, shift = [limb(number) for number in range(count + 1)], start & 31
    for first in range(1, last_start // 32 + 1):
        limbs = [(start < 32 * first).where(each, limb(first + number)) for number, each in enumerate(limbs)]
    # The right shift takes two steps, since one of 32 bits is out of range.
    return [(this << shift) | (after >> 1 >> (31 - shift)) for this, after in itertools.pairwise(limbs)]


def _quadrant_and_angle(size: Expr) -> tuple[Expr, Expr]:
    """size = quadrant * pi / 2 + angle, but for whole turns, with |angle| <= pi / 4.

    Payne and Hanek's reduction: the first bits of 1 / (2 pi) give only whole turns, so the product starts after them.
    No float of n bits is within 2^-n turns of a right angle, so 2n bits of the product leave the angle enough.
    """
    form, width = FORMATS[size.dtype], size.dtype.bits // 32
    significand = (bits(size) & ((1 << form.mantissa) - 1)) | (1 << form.mantissa)
    field, offset = (bits(size) >> form.mantissa).cast(dtypes.uint32), form.bias + form.mantissa - 64
    turns = _limbs_of_turns(field.apply(Op.MAX, offset) - offset, 2 * form.bias - offset, 3 * width)[::-1]
    product = [const(0, dtypes.uint32)] * len(turns)
    for place in range(width):
        factor, carry = (significand >> (32 * place)).cast(dtypes.uint32).cast(dtypes.uint64), const(0, dtypes.uint64)
        for at in range(place, len(turns)):
            total = factor * turns[at - place].cast(dtypes.uint64) + product[at].cast(dtypes.uint64) + carry
            product[at], carry = total.cast(dtypes.uint32), total >> 32
    quadrant = (product[-1] + (1 << 29)) >> 30
    product[-1] -= quadrant << 30
    # A negative angle is complemented, so that a small one is no difference of large numbers.
    sign = (product[-1].bitcast(dtypes.int32) >> 31).bitcast(dtypes.uint32)
    fraction = const(0, size.dtype)
    for limb in product[width:]:
        fraction = (fraction + limb.apply(Op.XOR, sign).cast(size.dtype)) * 2.0**-32
    angle, is_small = sign.apply(Op.EQ, 0).where(fraction, -fraction) * math.tau, size < math.pi / 4
    return is_small.where(0, quadrant), is_small.where(size, angle)


def _sine_ahead(x: Expr, quadrants: Expr) -> Expr:
    """sin(|x| + quadrants * pi / 2)."""
    size = x.apply(Op.ABS)
    quadrant, angle = _quadrant_and_angle(size)
    quadrant, square = quadrant + quadrants, angle * angle
    sine, cosine = angle + angle * square * _series(square, _SINE), 1 + square * _series(square, _COSINE)
    value = (quadrant & 1).apply(Op.EQ, 0).where(sine, cosine)
    return (size < math.inf).where((quadrant & 2).apply(Op.EQ, 0).where(value, -value), math.nan)


def _sin(x: Expr) -> Expr:
    sign_bit = (bits(x) >> (x.dtype.bits - 1)).cast(dtypes.uint32)
    return _sine_ahead(x, sign_bit * 2)


def _cos(x: Expr) -> Expr:
    return _sine_ahead(x, const(1, dtypes.uint32))


def _times_ln2(n: Expr) -> tuple[Expr, Expr]:
    """For an exponent n: an exact product with the first digits, and the rest."""
    form = FORMATS[n.dtype]
    head = truncated(LN2, form.mantissa - form.bias.bit_length() - 1)
    return n * float(head), n * float(LN2 - head)


def _log(size: Expr) -> tuple[Expr, Expr]:
    """A head and a tail, for a size that is positive and finite: n log 2 + 2 atanh s, where s = f / (2 + f)."""
    n, f = exponent_and_excess(size)
    s, (f_head, f_tail) = f / (f + 2), head_and_tail(f)
    s_head = head_and_tail(s)[0]
    s_tail = (f - s_head * 2 - s_head * f_head - s_head * f_tail) / (f + 2)
    square, (whole, whole_rest) = s_head * s_head, _times_ln2(n)
    rest = s_head * square * _series(square, _ATANH) + (s_tail * 2 / (1 - s_head * s) + whole_rest)
    head = head_and_tail(whole + s_head * 2 + rest)[0]
    return head, whole - head + s_head * 2 + rest


def _exp(large: Expr, small: Expr, n: Expr) -> Expr:
    """e^(large + small) = e^r 2^n. All but its last rounding are small, so a power that a float holds is exact."""
    form, (whole, whole_rest) = FORMATS[n.dtype], _times_ln2(n)
    large, small = large - whole, small - whole_rest
    r, head = large + small, head_and_tail(1 + large)[0]
    value = head + (1 - head + large + small + r * r * _series(r, _EXP))
    # Two factors reach both denormals and infinity.
    exponent = n.cast(dtypes.int32)
    for half in (exponent >> 1, exponent - (exponent >> 1)):
        value *= ((half + form.bias).cast(form.bits) << form.mantissa).bitcast(n.dtype)
    return value


def _pow(x: Expr, y: Expr) -> Expr:
    """The exponential multiplies the logarithm's error by up to 100 in float32, so that is kept in two floats."""
    form, size = FORMATS[x.dtype], x.apply(Op.ABS)
    (head, tail), (y_head, y_tail) = _log(size), head_and_tail(y)
    logarithm = size.apply(Op.EQ, 0).where(-math.inf, (size < math.inf).where(head + tail, size))
    n = (y * logarithm * float(1 / LN2)).apply(Op.ROUND)
    is_in_range = n.apply(Op.ABS) < form.bias + form.mantissa + 3
    power = _exp(y_head * head, y_tail * head + y * tail, is_in_range.where(n, 0))
    return signed_power(x, y, is_in_range.where(power, (n < 0).where(0, n * math.inf)))


UNWIDENED: dict[Op, Callable[..., Expr]] = {Op.SIN: _sin, Op.COS: _cos, Op.POW: _pow}
