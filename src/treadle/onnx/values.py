"""Internal: what flows along a graph's edges while it is traced."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from treadle import DType, Tensor
from treadle.ir.dtype import ALL_DTYPES
from treadle.onnx.errors import UnsupportedError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Ints: TypeAlias = list[int]
Number: TypeAlias = int | float

HOST = "REF"
"""The device that evaluates shape arithmetic, because it compiles nothing."""
SMALL = 64
"""The most elements of a value that is computed while tracing, or that enters a signature. Shapes, axes and pads fit."""
ITERATION = ""
"""The origin of what varies with a loop's iteration. No value of a graph has this name."""

DTYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype.numpy)): dtype for dtype in ALL_DTYPES}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        is_named = code in onnx.TensorProto.DataType.values()
        raise UnsupportedError(f"the type {onnx.TensorProto.DataType.Name(code).lower() if is_named else code}")
    return DTYPES[code]


def sizes_of(tensor: Tensor) -> Ints:
    return [int(size) for size in tensor.shape]


def tensor_of(array: Array) -> Tensor:
    """One repeated number becomes a constant of the graph, which kernels need not load."""
    if (
        0 < array.size <= SMALL
        and array.tobytes() == array.flat[0].tobytes() * array.size
        and array.flat[0] == array.flat[0]
    ):
        return Tensor.full(array.shape, array.item(0), dtype=array.dtype.name)
    return Tensor(array)


class ValueNeededError(Exception):
    """A shape, or the way through the graph, depends on data. The model answers by tracing again, knowing more."""

    def __init__(self, origins: frozenset[str], is_condition: bool = False) -> None:
        self.origins, self.is_condition = origins, is_condition


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, what is known of it on the host, or both."""

    held: Tensor | None = None
    known: Array | Tensor | None = None
    """The elements, or a lazy tensor on `HOST` that gives them without the model's data."""
    origins: frozenset[str] = frozenset()
    """The inputs and weights that it is computed from."""
    is_readable: bool = False
    """Whether the model is running without `jit`, so that any value can be read."""

    @property
    def tensor(self) -> Tensor:
        """A constant is made anew for each use, because a tensor belongs to the trace that it is made in."""
        return tensor_of(self.array()) if self.held is None else self.held

    @property
    def shape(self) -> Ints:
        return list(self.array().shape) if self.held is None else sizes_of(self.held)

    @property
    def dtype(self) -> DType:
        return (
            DTYPES[onnx.helper.np_dtype_to_tensor_dtype(self.array().dtype)] if self.held is None else self.held.dtype
        )

    @property
    def number(self) -> Number | None:
        """The only element of a constant."""
        return self.array().item() if self.held is None and self.array().size == 1 else None

    def array(self, is_condition: bool = False) -> Array:
        if self.known is None and not self.is_readable:
            raise ValueNeededError(self.origins, is_condition)
        return np.asarray(self.held if self.known is None else self.known)

    def on_host(self) -> Value:
        return Value(self.known, self.known) if isinstance(self.known, Tensor) else Value(known=self.known)


def derived(tensor: Tensor, sources: Iterable[Value], known: Tensor | None = None) -> Value:
    """`tensor`, as a value that is computed from `sources`."""
    sources = list(sources)
    origins = frozenset[str]().union(*(source.origins for source in sources))
    return Value(tensor, known, origins, any(source.is_readable for source in sources))
