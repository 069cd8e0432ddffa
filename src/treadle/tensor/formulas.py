"""Divisions and powers in terms of the graph's ops. Operands have one shape and one dtype, which is not bool."""

from __future__ import annotations

from collections.abc import Callable

from treadle.ir.dtype import dtypes
from treadle.ir.ops import Op
from treadle.lazy.value import Value

Binary = Callable[[Value, Value], Value]

MOST_MULTIPLIED_POWER = 4
"""Each product rounds, so higher float powers would leave the bound of 4 ulp."""


def flat_in(operand: Value, values: Value) -> Value:
    """`values`, as a step function of `operand`, which therefore gets a gradient of zero."""
    if not operand.dtype.is_float:
        return values
    return values.filled(False, dtypes.bool).where(operand.apply(Op.TRUNC), values)


def quotient(dividend: Value, divisor: Value) -> Value:
    """Rounded towards zero."""
    exact = dividend / divisor
    return exact.apply(Op.TRUNC) if exact.dtype.is_float else exact


def remainder(dividend: Value, divisor: Value) -> Value:
    return dividend.apply(Op.REM, divisor)


def _is_rounded_up(rest: Value, divisor: Value) -> Value:
    """Whether the truncating division that left `rest` lies above the flooring one."""
    signs_differ = (rest < 0).apply(Op.XOR, divisor < 0)
    return rest.combined(Op.NE, 0) & signs_differ


def floor_remainder(dividend: Value, divisor: Value) -> Value:
    rest = remainder(dividend, divisor)
    if rest.dtype.kind == "unsigned":
        return rest
    return _is_rounded_up(rest, divisor).where(rest + divisor, rest)


def floor_quotient(dividend: Value, divisor: Value) -> Value:
    plain, rest = dividend / divisor, remainder(dividend, divisor)
    if plain.dtype.kind == "unsigned":
        return plain
    excess = _is_rounded_up(rest, divisor).cast(plain.dtype)
    if not plain.dtype.is_float:
        return plain - excess
    # floor(a / b) is wrong where the quotient rounds up to a whole number, as 1 / 0.1 does.
    whole = ((dividend - rest) / divisor - excess).apply(Op.ROUND)
    return divisor.equals(0).where(plain.apply(Op.FLOOR), whole)


def by_squaring(base: Value, exponent: int) -> Value:
    """`base ** exponent` for an exponent of 1 or more, whose bits are taken from the second highest down."""
    result = base
    for bit in f"{exponent:b}"[1:]:
        result *= result
        if bit == "1":
            result *= base
    return result


def constant_power(base: Value, exponent: float) -> Value:
    if exponent == 0:
        return flat_in(base, base.filled(1))
    if base.dtype.is_integer or exponent in range(1, MOST_MULTIPLIED_POWER + 1):
        return by_squaring(base, int(exponent))
    if exponent == 0.5:
        return base.apply(Op.SQRT)
    if exponent == -2:  # The gradient of 1 / (x * x) would be infinity times 0 at 0.
        return by_squaring(constant_power(base, -1), 2)
    if exponent in (-0.5, -1):
        return base.filled(1) / constant_power(base, -exponent)
    return base.combined(Op.POW, exponent)


def power(base: Value, exponent: Value) -> Value:
    if base.dtype.is_float:
        return base.apply(Op.POW, exponent)
    result, square = base.filled(1), base
    for bit in range(int(base.dtype.max).bit_length()):
        is_set = exponent.combined(Op.AND, 1 << bit).cast(dtypes.bool)
        result, square = is_set.where(result * square, result), square * square
    if base.dtype.kind == "unsigned":
        return result
    # A negative power truncates to 0, unless the base is 1 or -1, where the lowest bit has already decided it.
    vanishes = (exponent < 0) & base.apply(Op.ABS).combined(Op.NE, 1)
    return vanishes.where(0, result)
