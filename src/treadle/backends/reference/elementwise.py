"""What each elementwise op means, in NumPy. The reference evaluator and the simulator share it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.ir.dtype import DType
from treadle.ir.ops import Op
from treadle.support.memory import Array


def _divide(dividend: Array, divisor: Array) -> Any:
    """A quotient of integers is truncated."""
    if dividend.dtype.kind == "f":
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor


def _cast(values: Array, source: DType, target: DType) -> Array:
    """From a float to an integer, a value saturates, and NaN becomes 0."""
    if not (source.is_float and target.is_integer):
        return values.astype(source.arithmetic.numpy).astype(target.numpy)
    wide = np.nan_to_num(values.astype(np.float64))
    too_high = wide >= float(target.max)
    inside = np.where(too_high, 0, np.maximum(wide, float(target.min))).astype(target.numpy)
    return np.where(too_high, target.numpy.type(target.max), inside)


FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.NEG: np.negative, Op.ABS: np.abs, Op.FLOOR: np.floor, Op.TRUNC: np.trunc, Op.ROUND: np.rint, Op.SQRT: np.sqrt,
    Op.EXP: np.exp, Op.LOG: np.log, Op.SIN: np.sin, Op.COS: np.cos, Op.ATAN: np.arctan, Op.TANH: np.tanh,
    Op.SIGMOID: lambda x: 1 / (1 + np.exp(-x)), Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Op.ERFC: np.vectorize(math.erfc, otypes=[np.float64]), Op.EXPM1: np.expm1, Op.LOG1P: np.log1p, Op.SCALE: np.divide,
    Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.DIV: _divide, Op.REM: np.fmod, Op.POW: np.power,
    Op.MAX: np.maximum, Op.MIN: np.minimum, Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor,
    Op.SHL: np.left_shift, Op.SHR: np.right_shift, Op.LT: np.less, Op.LE: np.less_equal, Op.EQ: np.equal,
    Op.NE: np.not_equal, Op.WHERE: np.where, Op.FMA: lambda a, b, c: a * b + c, Op.LDEXP: np.ldexp,
}  # fmt: skip


def widened(values: Array) -> Array:
    """Floats as float64, so that each op is rounded once, at the end."""
    return values if values.dtype.kind in "biu" else values.astype(np.float64)


def apply_elementwise(op: Op, source: DType, result: DType, operands: Sequence[Array]) -> Array:
    """`source` is the dtype of the first operand."""
    if op is Op.CAST:
        return _cast(operands[0], source, result)
    if op is Op.BITCAST:
        return operands[0].view(result.numpy)
    return np.asarray(FUNCTIONS[op](*map(widened, operands))).astype(result.numpy, copy=False)
