"""Running sums as pairs of float32, since long sums and attention are too common to wait for soft float.

A pair is a head and a tail, packed into the bits of its float64. The tail is what the head lacks, and it joins the next
term, as in Kahan's summation.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from treadle.ir.dtype import dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import BlockSum, Const, Expr, Load, Storage, const, operands_of
from treadle.kernel.ir.nest import Block, assignments
from treadle.kernel.lower.maths import bits


def _is_running(expr: Expr, sums: Collection[Storage]) -> bool:
    if isinstance(expr, Load):
        return expr.storage in sums
    return isinstance(expr, BlockSum) or any(isinstance(each, BlockSum) for each in operands_of(expr, Op.ADD))


def running_sums(block: Block) -> set[Storage]:
    """The buffers to which blocks' sums are added, and their copies."""
    sums: set[Storage] = set()
    for assign in assignments(block):
        sums.update(store.storage for store in assign.stores if _is_running(store.value, sums))
    return sums


def _pair(value: Expr) -> tuple[Expr, Expr]:
    """The head and tail of a running sum, which is loaded, rescaled, added to, or started from a float32."""
    if isinstance(value, Load):
        word = value.bitcast(dtypes.uint64)
        head, tail = (each.cast(dtypes.uint32).bitcast(dtypes.float32) for each in (word >> 32, word))
        return head, tail
    if operands := operands_of(value, Op.MUL):
        (head, tail), (factor, _) = map(_pair, operands)
        return head * factor, tail * factor
    if operands := operands_of(value, Op.ADD):
        (head, tail), (term, _) = map(_pair, operands)
        # Clearing a bit keeps a compiler from cancelling this addition against the subtraction.
        total = (bits(head + (tail + term)) & -2).bitcast(dtypes.float32)
        return total, (total.apply(Op.ABS) < math.inf).where(tail + term - (total - head), 0)
    if isinstance(value, Const):
        return const(value.constant.value, dtypes.float32), const(0, dtypes.float32)
    (start,) = operands_of(value, Op.CAST)
    return start, const(0, dtypes.float32)


def packed(value: Expr) -> Expr:
    """What to store for a running sum."""
    head, tail = (bits(each).cast(dtypes.uint64) for each in _pair(value))
    return (head << 32 | tail).bitcast(dtypes.float64)


def finished(expr: Expr, sums: Collection[Storage]) -> Expr:
    """If `expr` rounds a running sum to float32, the sum of its head and tail. Otherwise `expr`."""
    if expr.dtype is dtypes.float32 and any(_is_running(each, sums) for each in operands_of(expr, Op.CAST)):
        head, tail = _pair(expr.operands[0])
        return head + tail
    return expr
