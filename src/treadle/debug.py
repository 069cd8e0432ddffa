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
    """Whether `argument` is, or may become, a value of the graph. A shape counts if it has a run-time size."""
    if isinstance(argument, tuple):
        return any(isinstance(each, Size | Affine) for each in argument)
    return isinstance(argument, TensorBase | Size | Affine | np.ndarray | np.generic | int | float | complex)


def _as_tensor(argument: Any) -> TensorBase:
    if isinstance(argument, TensorBase):
        return argument
    return Tensor(np.asarray(argument) if isinstance(argument, int | float | complex) else argument, "CPU")


def _zeros_like(tensor: TensorBase) -> np.ndarray:
    """Takes no memory. A size that is not known yet counts as 1."""
    shape = tuple(size if isinstance(size, int) else 1 for size in hints_in(tensor._shape))
    return np.broadcast_to(np.zeros((), tensor.dtype.numpy), shape)


def _check_format(message: Message, tensors: list[TensorBase]) -> None:
    """Fills the format with zeros, so that a bad one raises on the line that gave it and not when the graph runs."""
    arrays = [_zeros_like(each) for each in tensors]
    try:
        next(lines_of(message, arrays))
        fields = [field for _, field, _, _ in string.Formatter().parse(message.format) if field is not None]
        if len(fields) < len(message.names):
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
    names = ("",) * len(tensors) + tuple(named)
    message = Message(format, names, texts)
    shown = [_as_tensor(each) for each in arguments if _varies(each)]
    _check_format(message, shown)
    if active_trace.get() is None:
        show(message, [each.numpy() for each in shown])
        return
    whole = [each.to("CPU") if is_group(each._device) else each for each in shown]
    # Each print takes the turn from the print before, which keeps the lines in order.
    turn._write(turn._value.apply(Op.PRINT, *(each._value for each in whole), arg=message))
