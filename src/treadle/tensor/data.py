"""Between the user's data and stored values."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.ir.dimensions import hints_in
from treadle.ir.dtype import DType, complex_type, dtypes, require_real, to_dtype
from treadle.ir.index import Affine
from treadle.ir.ops import Op, Span
from treadle.lazy.value import Value
from treadle.support.buffers import Buffer
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.support.memory import Array
from treadle.tensor.arguments import MAX_RANK, as_size
from treadle.tensor.operands import require_fit, scalar_value
from treadle.tensor.size import Size

_PYTHON_DEFAULTS = {
    "b": dtypes.bool, "i": dtypes.default_int, "u": dtypes.default_int, "f": dtypes.default_float, "c": dtypes.complex64
}  # fmt: skip
"""The dtype that Python's numbers get, by the kind of array that NumPy makes of them."""


def _require_shallow(data: Any) -> None:
    """NumPy would first visit every item down to its limit, which never ends for a list that holds itself twice."""
    for _ in range(MAX_RANK + 1):
        if not isinstance(data, list | tuple) or not data:
            return
        data = data[0]
    raise ValueError


def _array_of(data: Any) -> Array:
    try:
        _require_shallow(data)
        return np.array(data)
    except ValueError:
        raise ShapeError(f"a tensor needs nested lists of equal lengths, at most {MAX_RANK} deep.") from None


def holds_sizes(values: Array) -> bool:
    """Whether some elements are run-time integers."""
    return values.dtype.kind == "O" and any(isinstance(each, Size | Affine) for each in values.flat)


def _from_sizes(values: Array, dtype: DType | None, device: str) -> Value:
    """The numbers are stored, and joined with the run-time integers between them."""
    items = [as_size(each) for each in values.flat]
    numbers = value_from_data([0 if isinstance(each, Affine) else each for each in items], dtype, device)
    pieces, start = [], 0
    for place, item in enumerate(items):
        if isinstance(item, Affine):
            require_fit("a tensor", item, numbers.dtype)
            if start < place:
                pieces.append(numbers.slice(0, Span(start, place - start)))
            pieces.append(scalar_value(item, (1,), numbers.dtype, device))
            start = place + 1
    if start < len(items):
        pieces.append(numbers.slice(0, Span(start, len(items) - start)))
    first, *others = pieces
    return (first.apply(Op.CONCATENATE, *others, arg=0) if others else first).reshape(values.shape)


def _from_python(data: Any, values: Array, dtype: DType | None) -> tuple[Array, DType]:
    if values.dtype.kind in "OUS":
        raise DTypeError(
            f"a tensor holds bools, floats, complex numbers and integers of up to 64 bits, got {data!r:.60}."
        )
    if values.dtype.kind == "V":  # To NumPy, bfloat16 is opaque bytes.
        return values, dtype or to_dtype(values.dtype)
    dtype = dtype or _PYTHON_DEFAULTS[values.dtype.kind]
    if dtype.is_integer and values.dtype.kind != "c":
        try:
            # NumPy checks the range of Python's integers, which may not all fit one inferred type, so `data` is
            # converted again. The elements of an array inside the list would wrap, so those become Python's first.
            would_wrap = values.dtype.kind in "iu" and (values != values.astype(dtype.numpy)).any()
            values = np.array(values.tolist() if would_wrap else data, dtype.numpy)
        except (OverflowError, ValueError) as error:
            raise ArgumentError(f"the data does not fit {dtype} ({error}). Pass a dtype that holds it.") from None
    return values, dtype


def value_from_data(data: Any, dtype: DType | None, device: str, beside: DType | None = None) -> Value:
    """A copy of a number, a nested list, bytes or an array. Python's numbers take the precision `beside` them."""
    if isinstance(data, bytes | bytearray):
        dtype = dtype or dtypes.uint8
        if len(data) % dtype.itemsize:
            raise ShapeError(f"{len(data)} bytes are not a whole number of {dtype} elements.")
        values = np.frombuffer(data, dtype.numpy)
    elif hasattr(data, "__array__") or isinstance(data, memoryview):
        if holds_sizes(values := np.asarray(data)):
            inferred = np.array([hints_in(as_size(each)) for each in values.flat]).dtype
            return _from_sizes(values, dtype or to_dtype(inferred), device)
        own = to_dtype(values.dtype)
        dtype = dtype or own
    elif holds_sizes(values := _array_of(data)):
        return _from_sizes(values, dtype or beside, device)
    else:
        if beside and values.dtype.kind == "c":
            beside = complex_type(beside)
        values, dtype = _from_python(data, values, dtype or beside)
    if values.dtype.kind == "c" and not dtype.is_complex and dtype is not dtypes.bool:
        require_real(to_dtype(values.dtype), f"a tensor of {dtype}")
    with np.errstate(all="ignore"):
        return Value.stored(Buffer.of(values, dtype.numpy), values.shape, dtype, device)
