"""What the special functions share. They are computed in float64, whatever the dtype of their result."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle import Tensor, dtypes
from treadle.torch.operators.operands import operand
from treadle.torch.registry import Function, Result, Scalar, operator


def special(*names: str) -> Callable[[Function], Function]:
    """Registers every overload. The arguments arrive as float64 tensors, rounded to the result's dtype first."""

    def register(function: Function) -> Function:
        @operator(*(f"{name}.*" for name in names), takes_changing_floats=True)
        def converted(*values: Scalar, result: Result) -> Any:
            return function(*(operand(each, result).cast(dtypes.float64) for each in values))

        return function

    return register


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The coefficients are in increasing order of power."""
    total = x.full_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
