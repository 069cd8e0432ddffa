"""The C expression for each legal op. None has undefined behaviour."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from treadle.backends.gpu.writer import value_type
from treadle.ir.dtype import Constant, DType, dtypes
from treadle.ir.ops import COMPARISONS, Op
from treadle.kernel.ir.text import INFIX

if TYPE_CHECKING:
    from treadle.backends.gpu.c.dialects import CDialect

_FUNCTIONS = {Op.ABS: "fabs", Op.ROUND: "rint", Op.REM: "fmod"}
"""Other functions have the op's name."""


def _is_c_float(dtype: DType) -> bool:
    """16-bit floats are not: they are held as their bits."""
    return value_type(dtype) in ("f32", "f64")


def literal(constant: Constant, dialect: CDialect) -> str:
    dtype, value = constant.dtype, constant.value
    kind = value_type(dtype)
    if _is_c_float(dtype) and math.isfinite(value):
        return f"({float(value)!r}{'f' if dtype is dtypes.float32 else ''})"
    if dtype.is_integer and abs(value) < 1 << 31:
        return f"({value})" if dtype is dtypes.int32 else f"(({kind}){value})"
    bits = hex(int(np.array(value, dtype.numpy).view(f"u{dtype.itemsize}")))
    return dialect.bitcast(f"(u{dtype.bits}){bits}", dtype) if _is_c_float(dtype) else f"(({kind}){bits})"


def _cast(value: str, source: DType, result: DType) -> str:
    if source is dtypes.float16:
        return f"f32_from_f16({value})"
    if result.arithmetic is not result:
        return f"{'f16' if result is dtypes.float16 else 'bf16'}_from_f32({value})"
    return f"{value} != 0" if result is dtypes.bool else f"({value_type(result)}){value}"


def _float_op(op: Op, dtype: DType, operands: Sequence[str], dialect: CDialect) -> str:
    first, last = operands[0], operands[-1]
    if op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        return f"{first} {INFIX[op]} {last}"
    if op is Op.NEG:
        return f"-{first}"
    if op is Op.MAX and dtype is dtypes.float32 and dialect.maximum:
        return f"{dialect.maximum}({first}, {last})"
    if op in (Op.MAX, Op.MIN):
        return f"({last} {'>' if op is Op.MAX else '<'} {first} || {last} != {last}) ? {last} : {first}"
    suffix = dialect.float_suffix if dtype is dtypes.float32 else ""
    name = _FUNCTIONS.get(op, op.name.lower()) + suffix
    return f"{name}({', '.join(operands)})"


def _integer_op(op: Op, dtype: DType, operands: Sequence[str]) -> str:
    """An op that may overflow is done unsigned, and in at least 32 bits: C promotes narrower types to a signed int."""
    first, last, unsigned = operands[0], operands[-1], f"(u{max(dtype.bits, 32)})"
    negated = f"({value_type(dtype)})(0 - {unsigned}{first})"
    match op:
        case Op.NEG:
            return negated
        case Op.ABS:
            return f"{first} < 0 ? {negated} : {first}" if dtype.kind == "signed" else first
        case Op.MAX | Op.MIN:
            return f"{last} {'>' if op is Op.MAX else '<'} {first} ? {last} : {first}"
        case Op.REM:
            return f"{first} % {last}"
        case Op.DIV | Op.SHR:
            return f"{first} {INFIX[op]} {last}"
    return f"{unsigned}{first} {INFIX[op]} {unsigned}{last}"


def operation(op: Op, source: DType, result: DType, operands: Sequence[str], dialect: CDialect) -> str:
    """`op` on operands, of which the first has the dtype `source`. The text must be assigned to the result's type."""
    if op is Op.WHERE:
        return "{} ? {} : {}".format(*operands)
    if op is Op.CAST:
        return _cast(operands[0], source, result)
    if op is Op.BITCAST:
        has_float = _is_c_float(source) or _is_c_float(result)
        return dialect.bitcast(operands[0], result) if has_float else f"({value_type(result)}){operands[0]}"
    if op in COMPARISONS:
        return f" {INFIX[op]} ".join(operands)
    return _float_op(op, source, operands, dialect) if source.is_float else _integer_op(op, source, operands)
