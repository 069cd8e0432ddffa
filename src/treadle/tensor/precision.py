"""Decorators that run a method of `Tensor` in a wider float type than that of its result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from treadle.ir.dtype import DType, dtypes, promote, require_real
from treadle.tensor.operands import float_type

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

FLOAT32_COUNT_LIMIT = 2**24
"""Float32 holds every integer up to here."""

Arguments = ParamSpec("Arguments")
Method = Callable[Concatenate["Tensor", Arguments], "Tensor"]


def _computed_in(least: DType, method: Method[Arguments]) -> Method[Arguments]:
    @functools.wraps(method)
    def widened(self: Tensor, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        require_real(self.dtype, method.__name__)
        dtype = float_type(self.dtype)
        return method(self._as(promote(dtype, least)), *args, **kwargs)._as(dtype)

    return widened


def in_float32(method: Method[Arguments]) -> Method[Arguments]:
    """Runs a composite in at least float32, so that a 16-bit result is rounded once. Integers give float32."""
    return _computed_in(dtypes.float32, method)


def in_float64(method: Method[Arguments]) -> Method[Arguments]:
    """For a formula whose several roundings in float32 could add up to more than 4 ulp."""
    return _computed_in(dtypes.float64, method)
