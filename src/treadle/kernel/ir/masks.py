"""Masks that are functions of indices: recognising them, and what a value comes to where one fails."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from treadle.ir.dtype import Constant, DType, Number, dtypes
from treadle.ir.index import Index, bounds
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Const, Expr, Holds, IndexValue, Load, Storage, holds, operands_of, walk

_OPERATORS: dict[Op, Callable[..., Any]] = {
    Op.NEG: operator.neg, Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul, Op.AND: operator.and_,
    Op.OR: operator.or_, Op.XOR: operator.xor, Op.LT: operator.lt, Op.LE: operator.le, Op.EQ: operator.eq,
    Op.NE: operator.ne,
}  # fmt: skip
_ZERO_AT_MINUS_INFINITY = (Op.EXP, Op.SIGMOID)
_EXACT_IN_FLOAT32 = 1 << 24


def _is_exact(index: Index, dtype: DType) -> bool:
    """Whether `dtype` has 32 bits or more, and holds every value of `index` exactly."""
    least, most = (-_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT32) if dtype.is_float else (dtype.min, dtype.max)
    return dtype.itemsize >= 4 and all(least <= end <= most for end in bounds(index))


def _is_integral(constant: Constant) -> bool:
    """Whether an integer has the same value. None has that of -0.0."""
    return math.isfinite(constant.value) and constant.value % 1 == 0 and constant.text != "-0.0"


def _as_index(expr: Expr) -> Index | None:
    (inner,) = operands_of(expr, Op.CAST) or (expr,)
    if isinstance(inner, IndexValue):
        index = inner.index
    elif isinstance(expr, Const) and _is_integral(expr.constant):
        index = int(expr.constant.value)
    else:
        return None
    return index if _is_exact(index, expr.dtype) else None


def folded(expr: Apply) -> Expr:
    """Arithmetic on indices as an index, and comparisons of them as guards."""
    op, operands = expr.op, expr.operands
    if op is Op.AND and isinstance(operands[0], Holds) and isinstance(operands[1], Holds):
        return holds(operands[0].guards + operands[1].guards)
    if op not in (Op.ADD, Op.SUB, Op.MUL, Op.CAST, Op.LT, Op.LE) or all(isinstance(each, Const) for each in operands):
        return expr
    first, second = _as_index(operands[0]), _as_index(operands[-1])
    if first is None or second is None:
        return expr
    if op in (Op.LT, Op.LE):
        return holds([second - first - 1 if op is Op.LT else second - first])
    if op is Op.MUL and (expr.dtype.is_float or not any(isinstance(each, Const) for each in operands)):
        return expr  # A float product may be -0.0.
    index = first if op is Op.CAST else _OPERATORS[op](first, second)
    return IndexValue(index).cast(expr.dtype) if _is_exact(index, expr.dtype) else expr


def _apply_outside(expr: Apply, values: list[Number | None]) -> Number | None:
    """The constant that `expr` is outside a mask, given its operands' `values` there. None stands for unknown."""
    op, first, last = expr.op, values[0], values[-1]
    # Only what comes from the mask absorbs the other operand: a plain x * 0 keeps its NaN.
    masked = [None if isinstance(operand, Const) else value for operand, value in zip(expr.operands, values)]
    if op is Op.WHERE and first is None:
        return last if values[1] == last else None
    if op is Op.WHERE:
        return values[1] if first else last
    if None not in values and op in _OPERATORS:
        return expr.dtype.convert(_OPERATORS[op](*values))
    if op is Op.CAST and first is not None and (expr.dtype.is_float or first in (0, 1)):
        return expr.dtype.convert(first)
    if op in _ZERO_AT_MINUS_INFINITY and first == -math.inf:
        return 0.0
    if (op in (Op.MUL, Op.AND) and 0 in masked) or (op is Op.DIV and masked[0] == 0):
        return 0
    if op is Op.OR and expr.dtype is dtypes.bool and any(values):
        return True
    if op is Op.FMA and None not in values[:2] and values[0] * values[1] == -math.inf:  # type: ignore[operator]
        return -math.inf
    addends = {Op.ADD: masked, Op.SUB: masked[:1], Op.FMA: masked[2:]}.get(op, [])
    return -math.inf if -math.inf in addends else None


def value_outside(root: Expr, guard: Index, buffers: Mapping[Storage, Number | None]) -> Number | None:
    """The constant that `root` is wherever `guard` fails, if there is one. `buffers` gives those of staged values."""
    values: dict[Expr, Number | None] = {}
    for expr in walk([root]):
        match expr:
            case Const(constant=constant):
                values[expr] = constant.value
            case Holds(guards=guards) if guard in guards:
                values[expr] = False
            case Holds(guards=guards) if guards == (-1 - guard,):
                values[expr] = True
            case Apply():
                values[expr] = _apply_outside(expr, [values[operand] for operand in expr.operands])
            case _:
                values[expr] = buffers.get(expr.storage) if isinstance(expr, Load) else None
    return values[root]
