"""The operations of IEEE 754 on the bits of float64s, which are uint64s. Each rounds to nearest, with ties to even.

They have no branch and no loop, and are legal as they stand: any bits at all keep each shift and cast in range.
Where a shift would lose bits that are not all zero, it sets the lowest bit, the sticky one, so that
rounding never mistakes the result for a tie.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir.dtype import DType, dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Expr, const
from treadle.kernel.ir.routines import routine
from treadle.kernel.lower.maths import FORMATS

MANTISSA = FORMATS[dtypes.float64].mantissa
SIGN, INFINITY, NAN = 1 << 63, 0x7FF << MANTISSA, 0xFFF << (MANTISSA - 1)
SPARE_BITS = 63 - MANTISSA
"""The bits of a word above a significand."""
DIGIT_BITS = 14
"""Float32 estimates such a digit of a quotient or a root to well within 1/2, even where its own division is rough."""


class Parts(NamedTuple):
    """The magnitude of a finite number, as `significand * 2^exponent`: a uint64 and an int32."""

    significand: Expr
    exponent: Expr


def _infinity(dtype: DType) -> int:
    return (2 * FORMATS[dtype].bias + 1) << FORMATS[dtype].mantissa


def magnitude(x: Expr) -> Expr:
    return x & (SIGN - 1)


def negated(x: Expr) -> Expr:
    return x.apply(Op.XOR, SIGN)


def _is_zero(x: Expr) -> Expr:
    return magnitude(x).apply(Op.EQ, 0)


def _is_finite(x: Expr) -> Expr:
    return magnitude(x) < INFINITY


def _is_infinite(x: Expr) -> Expr:
    return magnitude(x).apply(Op.EQ, INFINITY)


def _is_nan(x: Expr) -> Expr:
    return magnitude(x) > INFINITY


def _shift_count(places: Expr) -> Expr:
    """An int32, clamped to what a word can be shifted by."""
    return places.apply(Op.MAX, 0).apply(Op.MIN, 63).cast(dtypes.uint64)


def _sticky(word: Expr, is_inexact: Expr) -> Expr:
    return word | is_inexact.cast(word.dtype)


def _shifted_right(word: Expr, places: Expr) -> Expr:
    kept = word >> _shift_count(places)
    return _sticky(kept, word.apply(Op.NE, kept << _shift_count(places)))


def _leading_zeros(word: Expr) -> Expr:
    """Read from the exponent of `word` as a float32. The bit after the first one is cleared, so it cannot round up."""
    sparse = word.apply(Op.XOR, word & (word >> 1)) | 1
    field = sparse.cast(dtypes.float32).bitcast(dtypes.int32) >> FORMATS[dtypes.float32].mantissa
    return (63 + FORMATS[dtypes.float32].bias) - field


def _unpacked(absolute: Expr, dtype: DType = dtypes.float64) -> Parts:
    form = FORMATS[dtype]
    above_least = (absolute >> form.mantissa).apply(Op.MAX, 1) - 1
    exponent = above_least.cast(dtypes.int32) + (1 - form.bias - form.mantissa)
    return Parts(absolute - (above_least << form.mantissa), exponent)


def normalised(x: Expr) -> Parts:
    """The parts of `x`, with a significand of 53 bits. Zero gets one too, so that it is safe to divide by."""
    significand, exponent = _unpacked(magnitude(x))
    places = _leading_zeros(significand) - SPARE_BITS
    return Parts(significand << _shift_count(places) | 1 << MANTISSA, exponent - places)


def _rounded_to(dtype: DType, significand: Expr, exponent: Expr) -> Expr:
    """The bits of the nearest `dtype`. A sticky bit must lie at least two places below the last bit that is kept."""
    form, zeros = FORMATS[dtype], _leading_zeros(significand)
    field = exponent - zeros + (63 + form.bias)
    subnormal_places = (1 - field).apply(Op.MAX, 0)
    # In quarters of the last place: the leading one comes down from bit 63, to two above its place in the result.
    quarters = _shifted_right(significand << _shift_count(zeros), subnormal_places + (61 - form.mantissa))
    kept = (quarters + ((quarters >> 2) & 1) + 1) >> 2
    # The leading one adds itself to the exponent's field, and so does a carry out of the rounding.
    above_least = (field - 1).apply(Op.MAX, 0).apply(Op.MIN, 2 * form.bias).cast(dtypes.uint64)
    absolute = ((above_least << form.mantissa) + kept).apply(Op.MIN, _infinity(dtype))
    return significand.apply(Op.EQ, 0).where(0, absolute)


@routine
def rounded(significand: Expr, exponent: Expr) -> Expr:
    """The float64 that is nearest to `significand * 2^exponent`."""
    return _rounded_to(dtypes.float64, significand, exponent)


@routine
def add(x: Expr, y: Expr) -> Expr:
    is_swapped, is_opposed = magnitude(x) < magnitude(y), x.apply(Op.XOR, y) > SIGN - 1
    larger, smaller = is_swapped.where(y, x), is_swapped.where(x, y)
    first, second = _unpacked(magnitude(larger)), _unpacked(magnitude(smaller))
    room = SPARE_BITS - 1  # The top bit is left for a carry.
    aligned = _shifted_right(second.significand << room, first.exponent - second.exponent)
    total = (first.significand << room) + is_opposed.where(-aligned, aligned)
    result = _is_finite(larger).where(rounded(total, first.exponent - room) | (larger & SIGN), larger)
    return x.apply(Op.EQ, negated(y)).where(_is_finite(x).where(const(0, x.dtype), NAN), result)


def _high_product(a: Expr, b: Expr) -> Expr:
    """The upper word of the product of two words."""
    mask = (1 << 32) - 1
    first = (a >> 32) * (b & mask) + ((a & mask) * (b & mask) >> 32)
    second = (a & mask) * (b >> 32) + (first & mask)
    return (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32)


def _product_or_quotient(x: Expr, y: Expr, absolute: Expr, is_zero: Expr, is_infinite: Expr) -> Expr:
    """Adds the sign and the special cases. A result that is both zero and infinite, as 0 * inf is, is NaN."""
    signed = is_zero.where(0, is_infinite.where(INFINITY, absolute)) | (x.apply(Op.XOR, y) & SIGN)
    return (_is_nan(x) | _is_nan(y) | (is_zero & is_infinite)).where(NAN, signed)


@routine
def multiply(x: Expr, y: Expr) -> Expr:
    first, second = normalised(x), normalised(y)
    a, b = first.significand << SPARE_BITS, second.significand << SPARE_BITS
    upper = _sticky(_high_product(a, b), (a * b).apply(Op.NE, 0))
    absolute = rounded(upper, first.exponent + second.exponent + (64 - 2 * SPARE_BITS))
    return _product_or_quotient(x, y, absolute, _is_zero(x) | _is_zero(y), _is_infinite(x) | _is_infinite(y))


def _digit(rest: Expr, scale: Expr) -> Expr:
    """An estimate of the next digit. Digits may be negative, so the next corrects one that is too large."""
    return (rest.cast(dtypes.float32) * scale).apply(Op.ROUND).cast(dtypes.int32).cast(dtypes.int64)


def _rounded_estimate(estimate: Expr, rest: Expr, exponent: Expr) -> Expr:
    """`estimate` is within 1 of the true significand, and `rest` has the sign of what it lacks."""
    floor = estimate - (rest < 0).cast(estimate.dtype)
    return rounded(_sticky(floor, rest.apply(Op.NE, 0)).bitcast(dtypes.uint64), exponent)


@routine
def divide(x: Expr, y: Expr) -> Expr:
    """Long division. The products wrap, but each remainder is small, and so exact."""
    first, second = normalised(x), normalised(y)
    digits = 4  # They give the 53 bits, and two more to round by.
    rest, divisor = first.significand.bitcast(dtypes.int64), second.significand.bitcast(dtypes.int64)
    quotient, scale = const(0, rest.dtype), 2.0**DIGIT_BITS / divisor.cast(dtypes.float32)
    for _ in range(digits):
        digit = _digit(rest, scale)
        quotient, rest = (quotient << DIGIT_BITS) + digit, (rest << DIGIT_BITS) - digit * divisor
    absolute = _rounded_estimate(quotient, rest, first.exponent - second.exponent - digits * DIGIT_BITS)
    return _product_or_quotient(x, y, absolute, _is_zero(x) | _is_infinite(y), _is_infinite(x) | _is_zero(y))


@routine
def square_root(x: Expr) -> Expr:
    """Float32 gives the first 27 bits nearly, and each step of Newton's method gives a digit more."""
    significand, exponent = normalised(x)
    digits = 2
    square = (significand << _shift_count(exponent & 1)).bitcast(dtypes.int64)
    rough = square.cast(dtypes.float32).apply(Op.SQRT)
    root = rough.cast(dtypes.int32).cast(dtypes.int64)
    for done in range(digits):
        digit = _digit(square - root * root, 2.0 ** ((1 - done) * DIGIT_BITS - 1) / rough)
        root, square = (root << DIGIT_BITS) + digit, square << 2 * DIGIT_BITS
    absolute = _rounded_estimate(root, square - root * root, (exponent >> 1) - digits * DIGIT_BITS)
    return (_is_zero(x) | x.apply(Op.EQ, INFINITY)).where(x, (x < INFINITY).where(absolute, NAN))


def _with_sign(absolute: Expr, x: Expr) -> Expr:
    """`absolute` as an int64 with the sign of `x`."""
    return (x < SIGN).where(absolute, -absolute).bitcast(dtypes.int64)


@routine
def is_less(x: Expr, y: Expr) -> Expr:
    is_ordered = magnitude(x).apply(Op.MAX, magnitude(y)).apply(Op.LE, INFINITY)
    return is_ordered & (_with_sign(magnitude(x), x) < _with_sign(magnitude(y), y))


@routine
def is_equal(x: Expr, y: Expr) -> Expr:
    return _is_zero(x | y) | (x.apply(Op.EQ, y) & magnitude(x).apply(Op.LE, INFINITY))


@routine
def truncate(x: Expr) -> Expr:
    places = -_unpacked(magnitude(x)).exponent
    return (places > MANTISSA).where(x & SIGN, x >> _shift_count(places) << _shift_count(places))


@routine
def to_int64(x: Expr) -> Expr:
    """Truncated. From 2^63 on it wraps, which suits a uint64."""
    significand, exponent = _unpacked(magnitude(x))
    return _with_sign(significand << _shift_count(exponent) >> _shift_count(-exponent), x)


@routine
def from_integer(value: Expr) -> Expr:
    exponent = const(0, dtypes.int32)
    if value.dtype.kind != "signed":
        return rounded(value.cast(dtypes.uint64), exponent)
    word = value.cast(dtypes.int64).bitcast(dtypes.uint64)
    return rounded((word < SIGN).where(word, -word), exponent) | (word & SIGN)


def _converted(absolute: Expr, source: DType, result: DType) -> Expr:
    """The bits of a float without its sign, as those of another dtype."""
    infinity, quiet = _infinity(result), 1 << (FORMATS[result].mantissa - 1)
    not_finite = (absolute > _infinity(source)).where(infinity | quiet, const(infinity, absolute.dtype))
    return (absolute < _infinity(source)).where(_rounded_to(result, *_unpacked(absolute, source)), not_finite)


@routine
def from_float32(value: Expr) -> Expr:
    word = value.bitcast(dtypes.uint32).cast(dtypes.uint64)
    return _converted(word & ((1 << 31) - 1), dtypes.float32, dtypes.float64) | ((word << 32) & SIGN)


@routine
def to_float32(x: Expr) -> Expr:
    word = _converted(magnitude(x), dtypes.float64, dtypes.float32) | (x & SIGN) >> 32
    return word.cast(dtypes.uint32).bitcast(dtypes.float32)
