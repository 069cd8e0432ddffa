"""Internal: what flows along a graph's edges while it is traced."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx

from treadle import DType, Tensor, dtypes
from treadle.onnx.errors import UnsupportedError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Ints: TypeAlias = list[int]
Number: TypeAlias = int | float

HOST = "REF"
"""The device that evaluates shape arithmetic, because it compiles nothing."""
SMALL = 64
"""The most elements of a value that is computed while tracing, or that enters a signature. Shapes and pads fit."""
ITERATION = ""
"""The origin of what varies with a loop's iteration. No value of a graph has this name."""

DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype.numpy)): dtype for dtype in dtypes.all}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        is_named = code in onnx.TensorProto.DataType.values()
        raise UnsupportedError(f"the type {onnx.TensorProto.DataType.Name(code).lower() if is_named else code}")
    return DTYPES[code]


def sizes_of(tensor: Tensor) -> Ints:
    return [int(size) for size in tensor.shape]


def is_small(tensor: Tensor) -> bool:
    return math.prod(sizes_of(tensor)) <= SMALL


def tensor_of(array: Array) -> Tensor:
    """One repeated number becomes a constant of the graph, which kernels need not load."""
    if 0 < array.size <= SMALL and array.tobytes() == array.flat[0].tobytes() * array.size:
        return Tensor.full(array.shape, array.item(0), dtype=array.dtype.name)
    return Tensor(array)


class ValueNeededError(Exception):
    """A shape, or the way through the graph, depends on data. The model answers by tracing again, knowing more."""

    def __init__(self, origins: frozenset[str], is_condition: bool = False) -> None:
        self.origins, self.is_condition = origins, is_condition


@dataclass(frozen=True, eq=False)
class OnnxValue:
    """A tensor, what is known of it on the host, or both."""

    held: Tensor | None = None
    known: Array | Tensor | None = None
    """The elements, or a lazy tensor on `HOST` that gives them without the model's data."""
    origins: frozenset[str] = frozenset()
    """The inputs and weights that it is computed from."""

    @property
    def tensor(self) -> Tensor:
        """A constant is made anew for each use, because a tensor belongs to the trace that it is made in."""
        return tensor_of(self.array()) if self.held is None else self.held

    @property
    def shape(self) -> Ints:
        return list(self.array().shape) if self.held is None else sizes_of(self.held)

    @property
    def dtype(self) -> DType:
        if self.held is None:
            return DTYPES[onnx.helper.np_dtype_to_tensor_dtype(self.array().dtype)]
        return self.held.dtype

    @property
    def number(self) -> Number | None:
        """The only element of a constant."""
        return self.array().item() if self.held is None and self.array().size == 1 else None

    def array(self, is_condition: bool = False) -> Array:
        if self.known is not None:
            return np.asarray(self.known)
        if ITERATION in self.origins or not current_traversal().can_read:
            raise ValueNeededError(self.origins, is_condition)
        current_traversal().compute([self])
        return np.asarray(self.held)

    def on_host(self) -> OnnxValue:
        return OnnxValue(self.known, self.known) if isinstance(self.known, Tensor) else OnnxValue(known=self.known)


def derived(tensor: Tensor, sources: Iterable[OnnxValue], known: Tensor | None = None) -> OnnxValue:
    """`tensor`, as a value that is computed from `sources`."""
    return OnnxValue(tensor, known, frozenset[str]().union(*(source.origins for source in sources)))


def values_in(items: Iterable[Any]) -> Iterator[OnnxValue]:
    """The values among `items`, and in those that are sequences."""
    for item in items:
        if item is not None:
            yield from item if isinstance(item, list) else [item]


@dataclass
class Traversal:
    """One pass over a model's graph."""

    is_differentiated: bool = False
    """Whether a gradient may be taken of the outputs."""
    can_read: bool = False
    """Whether the pass goes without `jit`, so that any value can be read."""
    scopes: list[dict[str, Any]] = field(default_factory=list)
    """Of each graph that is being traced, the values that later nodes will read."""

    def compute(self, wanted: Iterable[Any]) -> None:
        """Computes all else that is still needed too, or the work that it shares with `wanted` would be done again."""
        values = values_in([*wanted, *(item for scope in self.scopes for item in scope.values())])
        tensors = [each.held for each in values if each.held is not None and each.known is None]
        if tensors:
            Tensor.realize(*tensors)


_traversal: ContextVar[Traversal] = ContextVar("traversal")
current_traversal = _traversal.get


@contextlib.contextmanager
def traversing(traversal: Traversal) -> Iterator[None]:
    token = _traversal.set(traversal)
    try:
        yield
    finally:
        _traversal.reset(token)
