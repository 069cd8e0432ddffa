"""Leaves only ops that processors have, on operands for which they are defined. Every renderer starts with this.

16-bit floats are computed in float32, and maths functions become polynomials. Integer division, shifts and casts of
floats to integers get the values that `Op` promises at their edge cases, so a renderer writes the bare instruction.
None of those traps or is undefined, so each may run in a lane or a thread whose result is unused.
On a target without float64, ops on that become calls of `soft_float`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from treadle.ir.dtype import DType, dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Dot, Expr, Rewriter, const
from treadle.kernel.ir.routines import inlined
from treadle.kernel.lower.maths import expand
from treadle.kernel.lower.unwidened import UNWIDENED
from treadle.support.traversal import postorder
from treadle.targets.target import Target

_FLOAT32_INFINITY, _FLOAT32_QUIET_BIT = 0x7F800000, 0x400000
_FLOAT16_INFINITY, _FLOAT16_NAN = 0x7C00, 0x7E00
_FROM_GPU_LIBRARY = (Op.EXP, Op.SIN, Op.COS, Op.POW)
"""A GPU has an instruction for most of EXP. Our expansions of the others need float64, which is slow on most GPUs.
Where there is no float64 at all, the library's are too rough: 16 ulp for OpenCL's POW, and 2^-11 for WGSL's SIN."""
_FROM_C_LIBRARY = (*_FROM_GPU_LIBRARY, Op.ATAN, Op.ERF, Op.ERFC, Op.REM)


class _Patch(Apply):
    """A WHERE that gives an instruction's edge cases their values."""

    def __init__(self, condition: Expr, chosen: Expr, otherwise: Expr) -> None:
        super().__init__(Op.WHERE, chosen.dtype, (condition, chosen, otherwise))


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
    unsigned = (magnitude < _FLOAT16_INFINITY).where(finite, magnitude << 13 | _FLOAT32_INFINITY)
    return (unsigned | (bits & 0x8000) << 16).bitcast(dtypes.float32)


def _rounded_at(bits: Expr, count: int) -> Expr:
    """Without its lowest `count` bits, this is `bits` rounded to nearest, with ties to even."""
    return bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)


def _narrowed(value: Expr, dtype: DType, target: Target) -> Expr:
    has_instruction = target.has_f16c if dtype is dtypes.float16 else target.rounds_to_bfloat16
    if not _is_half(dtype) or has_instruction:
        return value.cast(dtype)
    bits, is_nan = value.bitcast(dtypes.uint32), value.apply(Op.NE, value)
    if dtype is dtypes.bfloat16:
        # The shift comes last, so that it and the shift of a widening right after it become one mask.
        return (is_nan.where(bits | _FLOAT32_QUIET_BIT, _rounded_at(bits, 16)) >> 16).cast(dtypes.uint16).bitcast(dtype)
    # Adding one half lines a denormal's bits up at the bottom of a float32, and rounds it.
    size = value.apply(Op.ABS)
    denormal = (size + 0.5).bitcast(dtypes.uint32) - const(0.5, dtypes.float32).bitcast(dtypes.uint32)
    # The exponent's bias goes from 127 to 15, and the mantissa from 23 bits to 10.
    normal = _rounded_at(size.bitcast(dtypes.uint32) - (112 << 23), 13) >> 13
    finite = (size < 2.0**16).where((size < 2.0**-14).where(denormal, normal), _FLOAT16_INFINITY)
    return (is_nan.where(_FLOAT16_NAN, finite) | ((bits >> 16) & 0x8000)).cast(dtypes.uint16).bitcast(dtype)


def _divided(op: Op, dividend: Expr, divisor: Expr) -> Expr:
    """An integer DIV or REM, which gives 0 for a divisor of 0."""
    is_zero = divisor.apply(Op.EQ, 0)
    safe = is_zero.where(1, divisor)
    if divisor.dtype.kind == "signed":
        # The least integer over -1 traps, so the sign moves to the dividend, where it wraps.
        is_minus_one = divisor.apply(Op.EQ, -1)
        dividend, safe = is_minus_one.where(-dividend, dividend), is_minus_one.where(1, safe)
    return _Patch(is_zero, const(0, divisor.dtype), dividend.apply(op, safe))


def _shifted(op: Op, value: Expr, count: Expr, target: Target) -> Expr:
    dtype, widest = value.dtype, value.dtype.bits - 1
    unsigned = count.bitcast(getattr(dtypes, f"uint{dtype.bits}"))  # So a negative count is too large.
    if op is Op.SHR and dtype.kind == "signed":
        return value >> unsigned.apply(Op.MIN, widest).bitcast(dtype)
    if not target.has_poison:
        count &= widest
    return _Patch(unsigned.apply(Op.LE, widest), value.apply(op, count), const(0, dtype))


def _saturated(value: Expr, dtype: DType, target: Target) -> Expr:
    """A float as an integer of `dtype`. One out of range gives the nearest limit, and NaN gives 0."""
    if dtype.itemsize < 4:
        # A float holds these limits exactly, and clamping it spares narrowing a mask for each.
        value = value.apply(Op.EQ, value).where(value, 0)
        value = (value > dtype.min).where(value, dtype.min)
        return (value < dtype.max).where(value, dtype.max).cast(dtypes.int32).cast(dtype)
    is_high = const(float(dtype.max + 1), value.dtype).apply(Op.LE, value)
    is_low, is_nan = value.apply(Op.LE, float(dtype.min)), value.apply(Op.NE, value)
    if not target.has_poison:
        value = (is_high | is_low | is_nan).where(0, value)
    result = value.cast(dtype)
    for is_outside, limit in ((is_high, dtype.max), (is_low, dtype.min), (is_nan, 0)):
        result = _Patch(is_outside, const(limit, dtype), result)
    return result


def _with_edge_cases(expr: Expr, target: Target) -> Expr:
    if not isinstance(expr, Apply) or expr.dtype.is_float:
        return expr
    if expr.op in (Op.DIV, Op.REM):
        return _divided(expr.op, *expr.operands)
    if expr.op in (Op.SHL, Op.SHR):
        return _shifted(expr.op, expr.operands[0], expr.operands[1], target)
    if expr.op is Op.CAST and expr.dtype.is_integer and expr.operands[0].dtype.is_float:
        return _saturated(expr.operands[0], expr.dtype, target)
    return expr


def _unexpanded(op: Op, dtype: DType, operands: tuple[Expr, ...], target: Target) -> Expr:
    """An instruction or a call of the maths library. Without that library, it is what `soft_float` has for float64."""
    if target.has_maths_library or not dtype.is_float or op not in _FROM_C_LIBRARY:
        return Apply(op, dtype, operands)
    from treadle.kernel.lower.soft_float.functions import FUNCTIONS

    result = FUNCTIONS[op](*(each.cast(dtypes.float64) for each in operands)).cast(dtype)
    already_legal = {operand: operand for operand in operands}
    return Rewriter(change=lambda expr: _legalised(inlined(expr), target), replaced=already_legal)(result)


def _legalised(expr: Expr, target: Target) -> Expr:
    """`expr`, whose operands are legal already. Half floats remain only where they are moved or converted."""
    if not isinstance(expr, Apply) or expr.op in (Op.WHERE, Op.BITCAST) or isinstance(expr, Dot):
        return expr
    operands, wide = tuple(_widened(operand, target) for operand in expr.operands), expr.dtype.arithmetic
    if expr.op is Op.CAST:
        result = operands[0].cast(wide)
    elif not target.has_float64 and wide is dtypes.float32 and expr.op in UNWIDENED:
        result = UNWIDENED[expr.op](*operands)
    elif target.has_work_groups and target.has_float64 and expr.op in _FROM_GPU_LIBRARY:
        result = Apply(expr.op, wide, operands)
    else:
        result = expand(expr.op, operands, target.has_ldexp) or _unexpanded(expr.op, wide, operands, target)
    result = _narrowed(result, expr.dtype, target)
    if result is expr:
        return _with_edge_cases(expr, target)
    already_legal = {operand: operand for operand in expr.operands}
    return Rewriter(change=functools.partial(_with_edge_cases, target=target), replaced=already_legal)(result)


def legaliser(target: Target) -> Rewriter:
    if target.has_float64:
        return Rewriter(change=functools.partial(_legalised, target=target))
    from treadle.kernel.lower.soft_float.rewriting import softened  # A CPU starts faster without it.

    soften = Rewriter(change=softened)
    return Rewriter(change=lambda expr: soften(_legalised(expr, target)))


def evaluation_order(roots: Iterable[Expr]) -> list[Expr]:
    """As `walk`, with each instruction before the check of its edge cases, so that the check is live only briefly."""
    return postorder(roots, lambda expr: expr.operands[::-1] if isinstance(expr, _Patch) else expr.operands)
