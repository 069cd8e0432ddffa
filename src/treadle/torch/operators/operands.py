"""How the operands of an elementwise operator get one dtype and one device."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from treadle import DType, Tensor, dtypes
from treadle.torch.registry import Function, Result, Scalar, operator
from treadle.torch.types import DTYPES


def widened(x: Tensor) -> Tensor:
    """16-bit floats as float32, in which PyTorch too computes an operator."""
    return x if x.dtype is x.dtype.arithmetic else x.cast(x.dtype.arithmetic)


def operand(value: Scalar, like: Result) -> Tensor:
    """A tensor or a number, as a tensor with the dtype and the device of `like`."""
    if not isinstance(value, Tensor):
        return like.full((), value)
    if not like.dtype.is_complex and like.dtype is not dtypes.bool:
        value = value.real  # PyTorch's casts drop the imaginary part.
    cast: Tensor = value if value.dtype is like.dtype else value.cast(like.dtype)
    return cast if cast.device == like.device else cast.to(like.device)  # A 0-d tensor on the host may meet any.


def broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = functools.reduce(Tensor.add, tensors).shape
    return [each.expand(shape) for each in tensors]


class _Kind(enum.IntEnum):
    BOOL = enum.auto()
    INTEGER = enum.auto()
    FLOAT = enum.auto()
    COMPLEX = enum.auto()


_OF_NUMBERS = {_Kind.BOOL: dtypes.bool, _Kind.INTEGER: dtypes.int64, _Kind.FLOAT: dtypes.float32}
"""The dtype that a kind has if no tensor is of that kind."""


def _kind(value: Scalar) -> _Kind:
    dtype = value.dtype if isinstance(value, Tensor) else None
    if isinstance(value, complex) or (dtype and dtype.is_complex):
        return _Kind.COMPLEX
    if isinstance(value, float) or (dtype and dtype.is_float):
        return _Kind.FLOAT
    return _Kind.BOOL if isinstance(value, bool) or dtype is dtypes.bool else _Kind.INTEGER


def common_dtype(values: Sequence[Scalar]) -> DType:
    """PyTorch's promotion: the highest kind wins, and in it tensors with axes, then those without, then numbers."""
    kind = max(map(_kind, values))
    if kind is _Kind.COMPLEX:  # The precision is that of the parts.
        parts = [each.real if _kind(each) is _Kind.COMPLEX else each for each in values]
        return dtypes.complex128 if common_dtype(parts) is dtypes.float64 else dtypes.complex64
    tensors = [each for each in values if isinstance(each, Tensor) and _kind(each) == kind]
    if not tensors:
        return _OF_NUMBERS[kind]
    deciding = [each for each in tensors if each.ndim] or tensors
    return DTYPES[functools.reduce(torch.promote_types, (getattr(torch, each.dtype.name) for each in deciding))]


def pointwise(*names: str) -> Callable[[Function], Function]:
    """Registers every overload. The positional arguments arrive as tensors, in the dtype that computes the result."""

    def register(function: Function) -> Function:
        @operator(*(name if "." in name else f"{name}.*" for name in names), takes_changing_floats=True)
        def converted(*values: Scalar, result: Result, **options: Any) -> Any:
            computing = result._replace(dtype=result.dtype.arithmetic)
            return function(*(None if each is None else operand(each, computing) for each in values), **options)

        return function

    return register


def predicate(*names: str) -> Callable[[Function], Function]:
    """As `pointwise`, for an operator that gives bools. Its operands are promoted among themselves."""

    def register(function: Function) -> Function:
        @operator(*(f"{name}.*" for name in names), takes_changing_floats=True)
        def converted(*values: Scalar, result: Result) -> Any:
            common = result._replace(dtype=common_dtype(values))
            return function(*(operand(each, common) for each in values))

        return function

    return register
