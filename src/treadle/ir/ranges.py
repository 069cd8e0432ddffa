"""The least and the greatest value that an integer op can give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir.dtype import DType
from treadle.ir.ops import Op


class Range(NamedTuple):
    low: int
    high: int

    @staticmethod
    def of(dtype: DType) -> Range:
        return Range(int(dtype.min), int(dtype.max))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def fits(self, dtype: DType) -> bool:
        return dtype.min <= self.low and self.high <= dtype.max


def _exact_range(op: Op, operands: Sequence[Range]) -> Range | None:
    """The range of the op's result in unbounded integers, or None where it is not known."""
    first, last = operands[0], operands[-1]
    match op:
        case Op.CAST:
            return first
        case Op.ADD:
            return Range(first.low + last.low, first.high + last.high)
        case Op.SUB:
            return Range(first.low - last.high, first.high - last.low)
        case Op.WHERE:
            return Range(min(operands[1].low, last.low), max(operands[1].high, last.high))
        case Op.AND if highs := [each.high for each in operands if each.low >= 0]:
            return Range(0, min(highs))
        case Op.OR | Op.XOR if min(first.low, last.low) >= 0:
            return Range(0, (1 << max(first.high, last.high).bit_length()) - 1)
        case Op.SHR if min(first.low, last.low) >= 0:
            return Range(0, first.high >> last.low)
        case Op.SHL if min(first.low, last.low) >= 0 and last.high < 64:
            return Range(0, first.high << last.high)
    return None


def range_of(op: Op, dtype: DType, operands: Sequence[Range | None]) -> Range:
    """The range of a result of `dtype`. A float operand has None. A result that might wrap around may be anything."""
    known = [each for each in operands if each is not None]
    exact = _exact_range(op, known) if known and len(known) == len(operands) else None
    return exact if exact is not None and exact.fits(dtype) else Range.of(dtype)
