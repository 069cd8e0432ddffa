"""The WGSL expression for each legal op. Its integers wrap, as ours do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.backends.gpu.wgsl.types import converted, held, integer, wrapped
from treadle.backends.gpu.writer import value_type
from treadle.ir.dtype import Constant, DType, dtypes
from treadle.ir.ops import COMPARISONS, Op
from treadle.kernel.ir.text import INFIX


def literal(constant: Constant) -> str:
    dtype, value = constant.dtype, constant.value
    if dtype is dtypes.bool:
        return str(bool(value)).lower()
    if dtype.is_integer:
        return integer(int(value), value_type(dtype))
    bits = int(np.array(value, dtype.numpy).view(f"u{dtype.itemsize}"))
    return f"f32_of({bits:#x}u)" if dtype is dtypes.float32 else integer(bits, f"u{dtype.bits}")


def bitcast(value: str, source: str, kind: str) -> str:
    if "f32" in (source, kind) and source != kind:
        return f"bitcast<{kind}>({value})"
    return converted(value, source, kind)


def _float_op(op: Op, operands: Sequence[str]) -> str:
    first, last = operands[0], operands[-1]
    if op in (Op.EQ, Op.NE):  # != is false for a NaN on Vulkan.
        is_equal = f"!is_nan({first})" if first == last else f"({first} == {last})"
        return is_equal if op is Op.EQ else f"!({is_equal})"
    if op in (Op.LT, Op.LE):
        return f"({first} {INFIX[op]} {last})"
    # A compiler that sees how an operand was made rewrites the two ops together: (x - y) + y would become x.
    if op is Op.SUB:
        return f"hidden(hidden({first}) - {last})"
    if op in (Op.ADD, Op.MUL, Op.DIV):
        return f"hidden({first} {INFIX[op]} {last})"
    if op is Op.NEG:
        return f"hidden(-{first})"
    if op is Op.SQRT:
        return f"hidden(sqrt({first}))"
    if op in (Op.MAX, Op.MIN):
        return f"select({first}, {last}, ({last} {'>' if op is Op.MAX else '<'} {first}) | is_nan({last}))"
    return f"{'remainder' if op is Op.REM else op.name.lower()}({', '.join(operands)})"


def _integer_op(op: Op, kind: str, operands: Sequence[str]) -> str:
    first, last = operands[0], operands[-1]
    match op:
        case Op.NEG:
            return f"{integer(0, kind)} - {first}"
        case Op.ABS | Op.MAX | Op.MIN:
            return f"{op.name.lower()}({', '.join(operands)})"
        case Op.REM:  # Vulkan leaves % of a negative number open.
            return f"{first} - {first} / {last} * {last}"
        case Op.SHL | Op.SHR:
            return f"{first} {INFIX[op]} {converted(last, held(kind), 'u32')}"
    return f"{first} {INFIX[op]} {last}"


def operation(op: Op, source: DType, result: DType, operands: Sequence[str]) -> str:
    """`op` on operands, of which the first has the dtype `source`."""
    given, kind = value_type(source), value_type(result)
    if op is Op.WHERE:
        return "select({2}, {1}, {0})".format(*operands)
    if op is Op.BITCAST:
        return bitcast(operands[0], given, kind)
    if op is Op.CAST and dtypes.float16 in (source, result):
        return f"unpack2x16float({operands[0]}).x" if source is dtypes.float16 else f"f16_from_f32({operands[0]})"
    if op is Op.CAST:
        return converted(operands[0], given, kind)
    if source.is_float:
        return _float_op(op, operands)
    if source is dtypes.bool and op not in (Op.AND, Op.OR, Op.EQ, Op.NE):
        number = _integer_op(op, "u32", [converted(each, "bool", "u32") for each in operands])
        return f"({number})" if op in COMPARISONS else f"(({number}) != 0)"
    text = _integer_op(op, given, operands)
    return f"({text})" if kind == "bool" else wrapped(text, kind)
