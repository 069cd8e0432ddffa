"""Operators on a float's own representation: its exponent and its neighbours."""

from treadle import Tensor
from treadle.torch.operators.operands import operand, pointwise
from treadle.torch.registry import Result, operator

PLACES, BIAS = 52, 1023
"""Of a float64: the bits below its exponent, and the exponent's bias."""
EXPONENT_MASK = 0x7FF


@operator("frexp.Tensor")
def significand_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.double()
    is_denormal = wide.abs() < 2.0 ** (1 - BIAS)
    bits = is_denormal.where(wide * 2.0**PLACES, wide).bitcast("int64")
    exponent = ((bits >> PLACES) & EXPONENT_MASK) - (BIAS - 1)
    significand = (bits - (exponent << PLACES)).bitcast("float64")
    is_ordinary = x.isfinite() & x.bool()
    return is_ordinary.where(significand, wide), is_ordinary.where(exponent - is_denormal.where(PLACES, 0), 0)


@pointwise("ldexp.Tensor")
def times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    """In three factors, since the whole power may overflow where the result does not."""
    bounded = exponent.double().clamp(-3 * (BIAS - 2), 3 * (BIAS - 2))
    third = (bounded / 3).trunc()
    power = ((third.long() + BIAS) << PLACES).bitcast("float64")
    return x.double() * power * power * exponent.isinf().where(exponent, bounded - 2 * third).exp2()


@operator("nextafter")
def next_after(x: Tensor, target: Tensor, *, result: Result) -> Tensor:
    x, target, integer = operand(x, result), operand(target, result), f"int{result.dtype.bits}"
    # Among floats of one sign, the bits count outwards from 0.
    step = ((x < target) == (x > 0)).where(1, -1).cast(integer)
    sign_bit = -(1 << (result.dtype.bits - 1))
    least = (target.bitcast(integer) & sign_bit) | 1
    moved = x.bool().where(x.bitcast(integer) + step, least).bitcast(result.dtype)
    return (x.isnan() | target.isnan()).where(x + target, (x == target).where(target, moved))
