"""Mixed precision: the setting, and what it does to the factors and the sums of a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir.dtype import DType, DTypeLike, dtypes, to_dtype
from treadle.ir.ops import Op
from treadle.lazy.value import Value
from treadle.support.errors import DTypeError
from treadle.support.settings import Context, settings
from treadle.tensor.operands import result_type


def autocast(dtype: DTypeLike | None) -> Context:
    """A context or decorator inside which products and convolutions round their float32 factors to `dtype`.

    That is "bfloat16" or "float16", or None to round nothing. Sums and results stay float32. The products of the
    backward pass round their factors too, wherever it is started.
    """
    if dtype is None:
        return Context(AUTOCAST="off")
    try:
        narrow = to_dtype(dtype)
    except DTypeError:
        narrow = None
    if narrow not in (dtypes.bfloat16, dtypes.float16):
        raise DTypeError(f'autocast needs "bfloat16", "float16" or None, got {dtype!r:.60}.')
    return Context(AUTOCAST=str(narrow))


class Rounding(NamedTuple):
    """The dtype that a product rounds its factors to, if any."""

    narrow: DType | None

    @classmethod
    def of(cls, factors: Sequence[Value], accumulator: DType) -> Rounding:
        """For a product of these factors, as the user gave them, that is summed in `accumulator`."""
        if (name := settings().AUTOCAST) == "off" or accumulator is not dtypes.float32:
            return cls(None)
        narrow = to_dtype(name)
        # Factors that are narrow already still meet a float32 gradient, if the result is float32.
        return cls(narrow if result_type(factors) in (dtypes.float32, narrow) else None)

    def factor(self, value: Value) -> Value:
        return value if self.narrow is None else value.apply(Op.ROUND_TO, arg=self.narrow)

    def sums(self, value: Value) -> Value:
        """The same sums. Their gradient is a factor of the backward products, so it will be rounded."""
        return value if self.narrow is None else value.apply(Op.ROUND_GRADIENT_TO, arg=self.narrow)
