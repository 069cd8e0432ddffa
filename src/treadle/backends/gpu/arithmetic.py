"""The C expression for each op. None has undefined behaviour, so each may run in a thread whose result is unused."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treadle.backends.gpu.dialects import Dialect
from treadle.backends.gpu.writer import value_type
from treadle.ir.dtype import Constant, DType, Number, dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Expr
from treadle.kernel.lower.legalise import legalised
from treadle.kernel.lower.maths import expand
from treadle.targets.target import Target

_COMPARISONS = {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
_OPERATORS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_FUNCTIONS = {Op.ABS: "fabs", Op.ROUND: "rint", Op.REM: "fmod"}
"""Other functions have the op's name."""
_FROM_LIBRARY = (Op.EXP, Op.SIN, Op.COS, Op.POW)
"""A GPU has an instruction for most of the first. Our expansions of the others need float64, which it may lack."""


def legal(expr: Expr, target: Target, dialect: Dialect) -> Expr:
    """`expr`, whose operands are legal already, with its arithmetic in float32 or wider."""
    if not isinstance(expr, Apply) or expr.op in (Op.WHERE, Op.BITCAST):
        return expr

    def converted(value: Expr, dtype: DType) -> Expr:
        if dtype is value.dtype or (dialect.converts_halves and dtypes.float16 in (dtype, value.dtype)):
            return value.cast(dtype)
        if dialect.converts_halves and dtype is dtypes.bfloat16:
            return value.cast(dtype)
        return legalised(value.cast(dtype), replace(target, has_f16c=False))

    operands, wide = tuple(converted(each, each.dtype.arithmetic) for each in expr.operands), expr.dtype.arithmetic
    if expr.op is Op.CAST:
        return converted(operands[0].cast(wide), expr.dtype)
    expansion = None if expr.op in _FROM_LIBRARY else expand(expr.op, operands)
    return converted(expansion or Apply(expr.op, wide, operands), expr.dtype)


def literal(constant: Constant, dialect: Dialect) -> str:
    dtype, value = constant.dtype, constant.value
    kind = value_type(dtype)
    if kind.startswith("f") and math.isfinite(value):
        return f"({float(value)!r}{'f' * (dtype is dtypes.float32)})"
    if dtype.is_integer and abs(value) < 1 << 31:
        return f"({value})" if dtype is dtypes.int32 else f"(({kind}){value})"
    bits = hex(int(np.array(value, dtype.numpy).view(f"u{dtype.itemsize}")))
    return dialect.bitcast(f"(u{dtype.bits}){bits}", dtype) if kind.startswith("f") else f"(({kind}){bits})"


def _cast(value: str, source: DType, result: DType, dialect: Dialect) -> str:
    def number(amount: Number, dtype: DType) -> str:
        return literal(Constant.of(amount, dtype), dialect)

    if source is dtypes.float16:
        return f"f32_from_f16({value})"
    if result.arithmetic is not result:
        return f"{'f16' if result is dtypes.float16 else 'bf16'}_from_f32({value})"
    if result is dtypes.bool:
        return f"{value} != 0"
    text = f"({value_type(result)}){value}"
    if source.is_float and result.is_integer:
        text = f"{value} <= {number(float(result.min), source)} ? {number(result.min, result)} : {text}"
        text = f"{value} >= {number(float(result.max + 1), source)} ? {number(result.max, result)} : {text}"
        text = f"{value} != {value} ? 0 : {text}"
    return text


def _float_op(op: Op, dtype: DType, operands: Sequence[str], dialect: Dialect) -> str:
    first, last = operands[0], operands[-1]
    if op in _OPERATORS:
        return f"{first} {_OPERATORS[op]} {last}"
    if op is Op.NEG:
        return f"-{first}"
    if op in (Op.MAX, Op.MIN):
        return f"({last} {'>' if op is Op.MAX else '<'} {first} || {last} != {last}) ? {last} : {first}"
    name = _FUNCTIONS.get(op, op.name.lower()) + dialect.float_suffix * (dtype is dtypes.float32)
    return f"{name}({', '.join(operands)})"


def _integer_op(op: Op, dtype: DType, operands: Sequence[str]) -> str:
    """Whatever may overflow is done without a sign, and no narrower than int, to which C would promote it."""
    first, last, is_signed = operands[0], operands[-1], dtype.kind == "signed"
    unsigned = f"(u{max(dtype.bits, 32)})"
    negated, is_short = f"({value_type(dtype)})(0 - {unsigned}{first})", f"{unsigned}{last} < {dtype.bits}"
    match op:
        case Op.NEG:
            return negated
        case Op.ABS:
            return f"{first} < 0 ? {negated} : {first}" if is_signed else first
        case Op.MAX | Op.MIN:
            return f"{last} {'>' if op is Op.MAX else '<'} {first} ? {last} : {first}"
        case Op.DIV:
            return f"{last} == 0 ? 0 : {f'{last} == -1 ? {negated} : ' * is_signed}{first} / {last}"
        case Op.REM:
            return f"{last} == 0{f' || {last} == -1' * is_signed} ? 0 : {first} % {last}"
        case Op.SHL:
            return f"{is_short} ? {unsigned}{first} << {last} : 0"
        case Op.SHR if is_signed:
            return f"{first} >> ({is_short} ? {last} : {dtype.bits - 1})"
        case Op.SHR:
            return f"{is_short} ? {first} >> {last} : 0"
    return f"{unsigned}{first} {_OPERATORS[op]} {unsigned}{last}"


def operation(op: Op, source: DType, result: DType, operands: Sequence[str], dialect: Dialect) -> str:
    """`op` on operands, of which the first has the dtype `source`. Assigning it to the result's type completes it."""
    if op is Op.WHERE:
        return "{} ? {} : {}".format(*operands)
    if op is Op.CAST:
        return _cast(operands[0], source, result, dialect)
    if op is Op.BITCAST:
        has_float = any(value_type(each).startswith("f") for each in (source, result))
        return dialect.bitcast(operands[0], result) if has_float else f"({value_type(result)}){operands[0]}"
    if op in _COMPARISONS:
        return f" {_COMPARISONS[op]} ".join(operands)
    return _float_op(op, source, operands, dialect) if source.is_float else _integer_op(op, source, operands)
