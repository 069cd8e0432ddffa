"""Running results along an axis: extremes, and the logarithm of a sum of exponentials."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle.ir.dtype import dtypes, index_dtype
from treadle.ir.ops import Op, Reduction
from treadle.lazy.value import Value
from treadle.passes.associative import scan_by_pairs
from treadle.tensor.arguments import to_axis
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import accumulator_type
from treadle.tensor.precision import in_float32

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


def _relative(values: Value, peaks: Value) -> Value:
    """`exp(values - peaks)`, which is 1 for equal infinities."""
    is_infinite_peak = values.equals(peaks) & peaks.apply(Op.ABS).equals(math.inf)
    return is_infinite_peak.where(0, values - peaks).apply(Op.EXP)


class Running(TensorBase):
    __slots__ = ()

    def _prefix(self: Tensor, combine: Op, axis: int) -> Tensor:
        return self._of(self._value.apply(Op.PREFIX, arg=Reduction(combine, (axis,))))

    def _running_extreme(self: Tensor, name: str, combine: Op, dim: int) -> tuple[Tensor, Tensor]:
        axis = to_axis(name, dim, self.ndim)
        if not self._shape:
            return self.clone(), self.zeros_like(dtypes.int32)
        values = self._as(accumulator_type(self.dtype))
        extremes = values._prefix(combine, axis)
        is_record = (values == extremes) | values.isnan()
        positions = is_record.where(self._places(axis), 0)._prefix(Op.MAX, axis)
        return extremes._as(self.dtype), positions._as(index_dtype(self._shape[axis]))

    def cummax(self: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
        """The greatest value so far along `axis`, and the last position that had it. NaN wins."""
        return self._running_extreme("cummax", Op.MAX, axis)

    def cummin(self: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
        """The least value so far along `axis`, and the last position that had it. NaN wins."""
        return self._running_extreme("cummin", Op.MIN, axis)

    @in_float32
    def logcumsumexp(self: Tensor, axis: int = 0) -> Tensor:
        """`log(cumsum(exp(x)))`, without overflow or underflow for any range of values."""
        along = to_axis("logcumsumexp", axis, self.ndim)
        if not self._shape or 0 in self._shape:
            return self.clone()
        peaks = self.detach()._prefix(Op.MAX, along)._value

        # Each total is kept relative to the running maximum at its last term.
        def combine(earlier: list[Value], later: list[Value]) -> list[Value]:
            (earlier_peak, earlier_total), (peak, total) = earlier, later
            return [peak, earlier_total * _relative(earlier_peak, peak) + total]

        _, totals = scan_by_pairs(combine, [peaks, _relative(self._value, peaks)], [along, along])
        return self._of(totals.apply(Op.LOG) + peaks)
