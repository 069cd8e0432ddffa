"""Internal: what flows along a graph's edges while it is traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from treadle import DType, Tensor, TraceError, dtypes
from treadle.onnx.element_types import ElementType, FourBitType
from treadle.onnx.sizes import Size, Sizes, are_fixed, number_of, scalar_of, sizes_of

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Ints: TypeAlias = list[int]
Number: TypeAlias = int | float
ZeroPoint: TypeAlias = Annotated[Tensor | None, "None if it is a constant of zeros"]

HOST = "REF"
"""The device that evaluates constants, because it compiles nothing."""
SMALL = 64
"""The most elements of a value that is computed while tracing. Shapes and pads fit."""

_OF_NUMPY = {np.dtype(dtype.numpy): dtype for dtype in dtypes.all}


def is_small(shape: Sizes) -> bool:
    return are_fixed(*shape) and math.prod(shape) <= SMALL


def tensor_of(array: Array) -> Tensor:
    """One repeated number becomes a constant of the graph, which kernels need not load."""
    if 0 < array.size <= SMALL and array.tobytes() == array.flat[0].tobytes() * array.size:
        return Tensor.full(array.shape, array.item(0), dtype=array.dtype.name)
    return Tensor(array)


class ValueNeededError(TraceError):
    """The elements of a value are needed where they cannot be read, as in a loop's body."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.values: list[OnnxValue] = []
        """That value, and those that were to be worked out from it."""


class Elements(NamedTuple):
    """A small tensor that is made of sizes: an array of Python's numbers, `td.Size`s and `Ratio`s."""

    objects: Array
    dtype: DType

    def tensor(self) -> Tensor:
        scalars = [scalar_of(each, self.dtype) for each in self.objects.flat]
        return (Tensor.stack(*scalars) if len(scalars) > 1 else scalars[0]).reshape(self.objects.shape)

    def array(self) -> Array:
        """The numbers themselves. The trace then serves only the calls in which they are the same."""
        numbers = [number_of(each) for each in self.objects.flat]
        return np.array(numbers, self.dtype.numpy).reshape(self.objects.shape)


class Formula(NamedTuple):
    """Works a value's elements out from those of its sources, or gives None if shape arithmetic cannot."""

    solve: Callable[[], OnnxValue | None]
    depth: int


class Dequantisation(NamedTuple):
    """The inputs of a `DequantizeLinear` that has no blocks, and its axis."""

    codes: OnnxValue
    scale: OnnxValue
    zero: OnnxValue | None
    axis: int


@dataclass(eq=False, slots=True)
class OnnxValue:
    """A tensor on the model's device, what the host knows of its elements, or both."""

    held: Tensor | None = None
    """The tensor on the device. Small constants and sizes have none until they are used."""
    known: Array | Tensor | None = None
    """The elements, or a lazy tensor on `HOST` that gives them without the model's data."""
    elements: Elements | None = None
    """The elements, if they are sizes that vary, or have been read from `held` as such."""
    formula: Formula | None = None
    """A way to find the elements that reads less data than reading `held` would."""
    four_bit_type: FourBitType | None = None
    dequantisation: Dequantisation | None = None
    """What the value is the result of, so that a product can take the codes in its place."""

    @staticmethod
    def of_sizes(sizes: Any, dtype: DType = dtypes.int64) -> OnnxValue:
        """For a size, or several in a list or an array. It is a constant if none of them varies."""
        elements = Elements(np.asarray(sizes, object), dtype)
        if are_fixed(*elements.objects.flat):
            return OnnxValue(known=elements.array())
        return OnnxValue(elements=elements)

    @property
    def tensor(self) -> Tensor:
        """Unless one is held, it is made anew for each use, because a tensor belongs to the trace that made it."""
        if self.held is not None:
            return self.held
        return tensor_of(self.array()) if self.elements is None else self.elements.tensor()

    @property
    def shape(self) -> Sizes:
        if self.held is not None:
            return sizes_of(self.held)
        return list((self.array() if self.elements is None else self.elements.objects).shape)

    @property
    def dtype(self) -> DType:
        if self.held is not None:
            return self.held.dtype
        return _OF_NUMPY[self.array().dtype] if self.elements is None else self.elements.dtype

    @property
    def element_type(self) -> ElementType:
        return self.four_bit_type or self.dtype

    @property
    def as_zero_point(self) -> ZeroPoint:
        return None if isinstance(self.known, np.ndarray) and not self.known.any() else self.tensor

    @property
    def number(self) -> Number | None:
        """The only element of a constant."""
        is_constant = self.held is None and self.elements is None
        return self.array().item() if is_constant and self.array().size == 1 else None

    @property
    def is_data(self) -> bool:
        """Whether the value depends on more than constants and shapes."""
        return self.held is not None and self.known is None

    def array(self) -> Array:
        """The numbers. If they vary, the trace serves only the calls in which they are the same."""
        return np.asarray(self.known) if self.known is not None else self.read().array()

    def read(self) -> Elements:
        """The elements. Integers that depend on data become sizes, which each call finds anew."""
        if self.known is not None:
            return Elements(np.asarray(self.known).astype(object), self.dtype)
        if self.elements is None:
            try:
                solved = self.formula and self.formula.solve()
                self.elements = solved.read() if solved else _measured(self.tensor)
            except ValueNeededError as need:
                need.values.append(self)
                raise
        return self.elements

    def on_host(self) -> OnnxValue:
        """A constant without its tensor on the model's device."""
        held = self.known if isinstance(self.known, Tensor) else None
        return OnnxValue(held, self.known, four_bit_type=self.four_bit_type)


def _measured(tensor: Tensor) -> Elements:
    """The elements of a tensor that depends on data, read in such a way that each call of a trace reads them anew."""
    try:
        if tensor.dtype.is_float or tensor.dtype is dtypes.uint64:
            # No size can stand for these, so the trace is tied to their bits.
            bits = [int(each.as_size()) for each in tensor.bitcast(f"int{8 * tensor.dtype.itemsize}").flatten()]
            objects = np.array(bits, f"i{tensor.dtype.itemsize}").view(tensor.dtype.numpy).astype(object)
        else:
            objects = np.array([each.as_size() for each in tensor.long().flatten()], object)
    except TraceError as error:
        try:
            objects = tensor.numpy().astype(object)  # An array that is given inside a vmap or a loop is a constant.
        except TraceError:
            raise ValueNeededError(str(error)) from None
    return Elements(objects.reshape([int(size) for size in tensor.shape]), tensor.dtype)


def size_in(tensor: Tensor) -> Size:
    """The only element of a tensor of integers."""
    size: Size = _measured(tensor).objects.item()
    return size


def values_in(items: Iterable[Any]) -> Iterator[OnnxValue]:
    """The values among `items`, and in those that are sequences."""
    for item in items:
        if isinstance(item, list):
            yield from item
        elif item is not None:
            yield item
