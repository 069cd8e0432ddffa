"""Looking inside compiled code."""

from __future__ import annotations

import string
from typing import Any

import numpy as np

from treadle.ir.dimensions import hints_in
from treadle.ir.index import Affine
from treadle.ir.ops import Message, Op
from treadle.ir.sharding import is_group
from treadle.lazy.cell import active_trace
from treadle.runtime.printing import lines_of, show
from treadle.support.errors import ArgumentError, DTypeError
from treadle.tensor.base import TensorBase
from treadle.tensor.printing import turn
from treadle.tensor.size import Size
from treadle.tensor.tensor import Tensor

__all__ = ["print"]


def _varies(argument: Any) -> bool:
    """Whether it is, or may become, a value of the graph. A shape is, if it has a run-time size."""
    if isinstance(argument, tuple):
        return any(isinstance(each, Size | Affine) for each in argument)
    return isinstance(argument, TensorBase | Size | Affine | np.ndarray | np.generic | int | float | complex)


def _as_tensor(argument: Any) -> TensorBase:
    if isinstance(argument, TensorBase):
        return argument
    return Tensor(np.asarray(argument) if isinstance(argument, int | float | complex) else argument, "CPU")


def _try_out(message: Message, tensors: list[TensorBase]) -> None:
    """So that a bad format raises on the line that gave it."""
    shapes = (tuple(size if isinstance(size, int) else 1 for size in hints_in(each._shape)) for each in tensors)
    arrays = [np.broadcast_to(np.zeros((), each.dtype.numpy), shape) for each, shape in zip(tensors, shapes)]
    try:
        next(lines_of(message, arrays))
        if sum(field is not None for _, field, _, _ in string.Formatter().parse(message.format)) < len(message.names):
            raise ValueError("it has too few fields")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArgumentError(f"debug.print cannot fill {message.format!r} with its arguments: {error!r}.") from None


def print(format: str, /, *tensors: Any, **named: Any) -> None:
    """Prints `format.format(*tensors, **named)` on each run, inside `jit`, loops and `vmap` too.

    Tensors appear as NumPy arrays do, and a specification such as `{:.3f}` applies to each element. Other arguments
    appear as they were when the function was traced. Lines appear in the order that they were written, and `vmap`
    gives one for each example.
    """
    if not isinstance(format, str):
        raise DTypeError(f'debug.print needs a format first, such as "x = {{}}", got {type(format).__name__}.')
    arguments = [*tensors, *named.values()]
    texts = tuple(None if _varies(each) else str(each) for each in arguments)
    message = Message(format, (*[""] * len(tensors), *named), texts)
    shown = [_as_tensor(each) for each in arguments if _varies(each)]
    _try_out(message, shown)
    if active_trace.get() is None:
        return show(message, [each.numpy() for each in shown])
    values = ((each.to("CPU") if is_group(each._device) else each)._value for each in shown)
    turn._write(turn._value.apply(Op.PRINT, *values, arg=message))
