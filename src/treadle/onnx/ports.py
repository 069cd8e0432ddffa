"""What a model declares of its inputs and outputs, and holding the inputs to that."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx

import treadle as td
from treadle import DType, DTypeError, ShapeError, Tensor
from treadle.onnx.element_types import dtype_of
from treadle.onnx.errors import UnsupportedError


class Port(NamedTuple):
    """The `dtype` and `shape` that a model declares for an input or output. An open size is its name, or None."""

    dtype: DType | None
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{self.dtype or '?'}[{', '.join(sizes)}]"


def _declared_size(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return dimension.dim_param or None


def port_of(info: onnx.ValueInfoProto) -> Port:
    if (kind := info.type.WhichOneof("value")) not in ("tensor_type", None):
        raise UnsupportedError(f"an input or output of {kind.replace('_', ' ')}")
    tensor = info.type.tensor_type
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return Port(dtype, tuple(map(_declared_size, tensor.shape.dim)) if tensor.HasField("shape") else None)


def is_fixed(port: Port) -> bool:
    return port.shape is not None and all(isinstance(size, int) for size in port.shape)


def as_tensor(name: str, given: Any, port: Port, device: str) -> Tensor:
    """Lists and numbers take the declared dtype, unless that would turn floats into integers."""
    if isinstance(given, Tensor):
        return given
    try:
        if hasattr(given, "__array__"):
            return Tensor(given, device)
        tensor = Tensor(np.asarray(given), device)
        if port.dtype and (port.dtype.is_float or not tensor.dtype.is_float or not tensor.numel()):
            return Tensor(given, device, port.dtype)
        return tensor
    except (ValueError, TypeError) as error:
        raise DTypeError(f"input {name!r} must be {port}: {error}") from None


def conformed(name: str, tensor: Tensor, port: Port, device: str) -> Tensor:
    """`tensor` as the port declares it. Its dtype is only widened, within its kind.

    This runs while tracing, so a call pays nothing for it: one that does not fit finds no trace, and raises here.
    """
    if port.dtype and tensor.dtype is not port.dtype:
        if tensor.dtype.kind != port.dtype.kind or tensor.dtype.itemsize >= port.dtype.itemsize:
            raise DTypeError(f"input {name!r} must be {port.dtype}, got {tensor.dtype}. Cast it first.")
        tensor = tensor.cast(port.dtype)
    # A size that a Variable gives cannot be compared while tracing, so it is exchanged for a `td.Size`, which can.
    shape = tuple(size if isinstance(size, int | td.Size) else Tensor(size).as_size() for size in tensor.shape)
    wanted = (None,) * len(shape) if port.shape is None else port.shape
    if len(shape) != len(wanted) or any(isinstance(own, int) and own != size for own, size in zip(wanted, shape)):
        raise ShapeError(f"input {name!r} must be {port}, got shape {shape}.")
    if not all(isinstance(size, int) for size in shape):
        tensor = tensor.shrink([(0, own if isinstance(own, int) else size) for own, size in zip(wanted, shape)])
    return tensor if tensor.device == device else tensor.to(device)
