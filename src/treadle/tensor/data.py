"""Between the user's data and stored values."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.ir.dtype import DType, dtypes, to_dtype
from treadle.ir.index import Shape, evaluate
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.support.memory import Array, Buffer
from treadle.tensor.arguments import MAX_RANK

_PYTHON_DEFAULTS = {"b": dtypes.bool, "i": dtypes.default_int, "u": dtypes.default_int, "f": dtypes.default_float}


def _require_shallow(data: Any) -> None:
    """NumPy would first visit every item down to its limit, which never ends for a list that holds itself twice."""
    for _ in range(MAX_RANK + 1):
        if not isinstance(data, list | tuple) or not data:
            return
        data = data[0]
    raise ValueError


def _from_python(data: Any, dtype: DType | None) -> tuple[Array, DType]:
    try:
        _require_shallow(data)
        values = np.array(data)
    except ValueError:
        raise ShapeError(f"a tensor needs nested lists of equal lengths, at most {MAX_RANK} deep.") from None
    if values.dtype.kind in "OUSc":
        raise DTypeError(f"a tensor holds bools, floats and integers of up to 64 bits, got {data!r:.60}.")
    if values.dtype.kind == "V":
        return values, dtype or to_dtype(values.dtype)
    dtype = dtype or _PYTHON_DEFAULTS[values.dtype.kind]
    if dtype.is_integer:
        try:
            # Straight from Python's integers, which NumPy range-checks, and which may not all fit one inferred type.
            # It would let the elements of an array in the list wrap, so those become Python's integers first.
            is_suspect = values.dtype.kind in "iu" and (values != values.astype(dtype.numpy)).any()
            values = np.array(values.tolist() if is_suspect else data, dtype.numpy)
        except (OverflowError, ValueError) as error:
            raise ArgumentError(f"the data does not fit {dtype} ({error}). Pass a dtype that holds it.") from None
    return values, dtype


def value_from_data(data: Any, dtype: DType | None, device: str) -> Value:
    """A copy of a number, a nested list, bytes or an array."""
    if isinstance(data, bytes | bytearray):
        dtype = dtype or dtypes.uint8
        if len(data) % dtype.itemsize:
            raise ShapeError(f"{len(data)} bytes are not a whole number of {dtype} elements.")
        values = np.frombuffer(data, dtype.numpy)
    elif hasattr(data, "__array__") or isinstance(data, memoryview):
        values = np.asarray(data)
        own = to_dtype(values.dtype)
        dtype = dtype or own
    else:
        values, dtype = _from_python(data, dtype)
    with np.errstate(all="ignore"):
        return Value.stored(Buffer.of(values, dtype.numpy), values.shape, dtype, device)


def part_in_use(array: Array, shape: Shape) -> Array:
    """The part of `array`, which has room for the greatest sizes of `shape`, that its present sizes cover."""
    part: Any = (*(slice(evaluate(size)) for size in shape), ...)
    return np.asarray(array[part])
