"""Leaves only ops that processors have: 16-bit floats are computed in float32, and functions become polynomials."""

from __future__ import annotations

from treadle.ir.dtype import DType, dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Expr, const
from treadle.kernel.lower.maths import expand
from treadle.targets.target import Target

_FLOAT32_INFINITY = 0x7F800000


def _is_half(dtype: DType) -> bool:
    return dtype.arithmetic is not dtype


def _widened(value: Expr, target: Target) -> Expr:
    if not _is_half(value.dtype) or (value.dtype is dtypes.float16 and target.has_f16c):
        return value.cast(value.dtype.arithmetic)
    bits = value.bitcast(dtypes.uint16).cast(dtypes.uint32)
    if value.dtype is dtypes.bfloat16:
        return (bits << 16).bitcast(dtypes.float32)
    # Multiplying moves the exponent's bias from 15 to 127, and normalises denormals on the way.
    magnitude = bits & 0x7FFF
    finite = ((magnitude << 13).bitcast(dtypes.float32) * 2.0**112).bitcast(dtypes.uint32)
    unsigned = (magnitude < 0x7C00).where(finite, magnitude << 13 | _FLOAT32_INFINITY)
    return (unsigned | (bits & 0x8000) << 16).bitcast(dtypes.float32)


def _rounded_shift(bits: Expr, count: int) -> Expr:
    """To nearest, with ties to even."""
    return (bits + (bits >> count & 1) + ((1 << count - 1) - 1)) >> count


def _narrowed(value: Expr, dtype: DType, target: Target) -> Expr:
    if not _is_half(dtype) or (dtype is dtypes.float16 and target.has_f16c):
        return value.cast(dtype)
    bits, is_nan = value.bitcast(dtypes.uint32), value.apply(Op.NE, value)
    if dtype is dtypes.bfloat16:
        return is_nan.where(bits >> 16 | 0x40, _rounded_shift(bits, 16)).cast(dtypes.uint16).bitcast(dtype)
    # Adding one half lines a denormal's bits up at the bottom of a float32, and rounds it.
    size = value.apply(Op.ABS)
    denormal = (size + 0.5).bitcast(dtypes.uint32) - const(0.5, dtypes.float32).bitcast(dtypes.uint32)
    normal = _rounded_shift(size.bitcast(dtypes.uint32) - (112 << 23), 13)
    finite = (size < 2.0**16).where((size < 2.0**-14).where(denormal, normal), 0x7C00)
    return (is_nan.where(0x7E00, finite) | bits >> 16 & 0x8000).cast(dtypes.uint16).bitcast(dtype)


def legalised(expr: Expr, target: Target) -> Expr:
    """`expr`, whose operands are legal already. Half floats remain only where bits are moved, or `has_f16c` allows."""
    if not isinstance(expr, Apply) or expr.op in (Op.WHERE, Op.BITCAST):
        return expr
    operands = tuple(_widened(operand, target) for operand in expr.operands)
    wide = expr.dtype.arithmetic
    if expr.op is Op.CAST:
        return _narrowed(operands[0].cast(wide), expr.dtype, target)
    result = expand(expr.op, operands, target.has_ldexp) or Apply(expr.op, wide, operands)
    return _narrowed(result, expr.dtype, target)
