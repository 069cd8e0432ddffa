"""Sharing memory with other libraries through DLPack. NumPy makes and reads the capsules.

Memory is overwritten or pooled only once its `Buffer` is dead, so whatever shares memory keeps the buffer alive.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections import Counter
from typing import Any, Self

import numpy as np

from treadle.ir.dtype import dtypes, to_dtype
from treadle.ir.graph import Node, inverse_order, stored
from treadle.ir.index import evaluate, upper_shape
from treadle.ir.ops import Op
from treadle.runtime.compute import results_of
from treadle.support.errors import DeviceError, DTypeError
from treadle.support.memory import Array, Buffer, Memory
from treadle.tensor.core import _compute_apart
from treadle.tensor.device import resolve_device
from treadle.tensor.layers import Layers
from treadle.tensor.state import Cell, View, visible

HOST_DEVICES = ("CPU", "REF", "SIM")

# From dlpack.h: kDLCPU, kDLUInt, kDLBfloat, and where `dtype.code` lies in the struct that each kind of capsule holds.
_HOST, _UNSIGNED, _BFLOAT = (1, 0), 1, 4
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    """The capsule's own field. NumPy knows no bfloat16, so that passes through it labelled as uint16."""
    for name, offset in _CODE_OFFSETS.items():
        if _is_capsule(capsule, name):
            return ctypes.c_uint8.from_address(_contents(capsule, name) + offset)
    raise DTypeError(f"from_dlpack needs an object with __dlpack__, or an unused capsule, got {capsule!r:.60}.")


def _is_on_host(device: str) -> bool:
    return device.partition(":")[0] in HOST_DEVICES


class _Lent:
    """The base of an exported array."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.__array_interface__ = buffer, buffer.memory.bytes.__array_interface__


class _Capsule:
    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self.capsule


class _ForeignMemory(Memory):
    __slots__ = ("buffer",)

    def __init__(self, buffer: _ForeignBuffer) -> None:
        self.buffer, self.bytes, self.address = buffer, buffer.block, buffer.address
        self.nbytes = buffer.block.nbytes

    def __del__(self) -> None:
        """It is neither counted nor pooled."""


class _ForeignBuffer(Buffer):
    """Its memory keeps it alive, and is made anew on each use so that the two form no cycle."""

    __slots__ = ("address", "block")

    def __init__(self, block: Array) -> None:
        self.block, self.address, self.sharer = block, block.ctypes.data, None

    @property
    def memory(self) -> Memory:  # type: ignore[override]
        return _ForeignMemory(self)


def _lent(node: Node) -> Array:
    _compute_apart([node])
    element = np.dtype(np.uint16) if node.dtype is dtypes.bfloat16 else node.dtype.numpy
    values = np.asarray(_Lent(results_of([node])[0])).view(element).reshape(upper_shape(node.shape))
    in_use: Any = (*(slice(evaluate(size)) for size in node.shape), ...)
    return np.asarray(values[in_use])


def _strided(base: Node, view: View | None) -> Array | None:
    """A view as strides over its base, if it can be. PyTorch takes no negative strides."""
    if view is None:
        return _lent(base)
    if view.op not in (Op.PERMUTE, Op.RESHAPE, Op.SLICE) or (values := _strided(base, view.parent)) is None:
        return None
    if view.op is Op.PERMUTE:
        return values.transpose(view.arg)
    if view.op is Op.RESHAPE:
        reshaped = values.reshape([evaluate(size) for size in view.arg])
        return reshaped if np.may_share_memory(reshaped, values) else None
    if any(span.step < 0 for span in view.arg):
        return None
    return values[tuple(slice(evaluate(start), evaluate(start + size * step), step) for start, size, step in view.arg)]


def _share(node: Node) -> None:
    results_of([node])[0].sharer = weakref.ref(node)


def _holders(cell: Cell, view: View | None) -> tuple[list[object], list[int]]:
    """A view's buffer and the tensor's own nodes that lead to it, with how often the tensor itself refers to each."""
    chain = [cell.read(view)]
    while chain[-1].sources and chain[-1].sources[0].result is chain[0].result:
        chain.append(chain[-1].sources[0])
    views = list((cell._derived or {}).values())
    nodes = {*chain, *views}
    counts = Counter([cell.node, *views, *(each for node in nodes for each in (node.result, *node.sources))])
    counts[chain[0].result] += 1  # The array that is about to be exported.
    held: list[Any] = [*nodes, chain[0].result]
    return held, [counts[each] for each in held]


def _is_alone(cell: Cell, view: View | None) -> bool:
    """Whether no other tensor, computed or not, needs this buffer. Nodes list no users, so those are counted."""
    held, expected = _holders(cell, view)
    held.append(object())  # Shows how many references the counting itself makes.
    *found, own = map(sys.getrefcount, held)
    return [count - own for count in found] == expected


class Sharing(Layers):
    __slots__ = ()

    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack's name for the device."""
        if not _is_on_host(self.device):
            raise BufferError(f"only host memory is shared through DLPack, got {self.device}. Use to('CPU') first.")
        return _HOST

    def __dlpack__(
        self, *, stream: Any = None, max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None, copy: bool | None = None,
    ) -> Any:  # fmt: skip
        """A capsule that shares the present values. Later writes to this tensor go to other memory.

        If other tensors need the same memory, the capsule holds a copy, so that no write from outside reaches them.
        """
        self.__dlpack_device__()
        cell = visible(self._cell)
        values = None if cell.node.result is None else _strided(cell.node, self._view)
        view = self._view if values is None else None
        values = _lent(self._node) if values is None else values
        if not copy and not results_of([cell.read(view)])[0].sharer:
            if _is_alone(cell, view):
                _share(cell.read(view))
            elif copy is None:
                values = values.copy()
            else:
                raise BufferError("other tensors need this tensor's memory, so it cannot be exported with copy=False.")
        capsule = values.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)
        if self.dtype is dtypes.bfloat16:
            _type_code(capsule).value = _BFLOAT
        return capsule

    @classmethod
    def from_dlpack(cls, source: Any) -> Self:
        """A tensor over the host memory of `source`, which is an array of another library or a DLPack capsule.

        Treadle never writes to that memory. Values with gaps or repeats in memory are copied. The device is the
        default one if that is on the host, and otherwise CPU.
        """
        capsule = source
        if hasattr(source, "__dlpack__"):
            try:
                capsule = source.__dlpack__(max_version=(1, 0))
            except TypeError:  # The protocol's way to meet a producer from before version 1.
                capsule = source.__dlpack__()
        code = _type_code(capsule)
        if is_bfloat := code.value == _BFLOAT:
            code.value = _UNSIGNED
        try:
            values = np.from_dlpack(_Capsule(capsule))  # type: ignore[arg-type]
        except (RuntimeError, BufferError) as error:
            kind = DeviceError if "device" in str(error) else DTypeError
            raise kind(f"from_dlpack needs bools, integers or floats in host memory: {error}") from None
        dtype = dtypes.bfloat16 if is_bfloat else to_dtype(values.dtype)
        device = default if _is_on_host(default := resolve_device(None)) else "CPU"
        order = sorted(range(values.ndim), key=lambda axis: -values.strides[axis])
        dense = values if values.flags.c_contiguous else values.transpose(order)
        if not (values.size and dense.flags.c_contiguous and dense.flags.aligned):
            return cls._of(stored(Buffer.of(values, values.dtype), values.shape, dtype, device))
        tensor = cls._of(stored(_ForeignBuffer(dense.reshape(-1).view(np.uint8)), dense.shape, dtype, device))
        _share(tensor._cell.node)
        return tensor if dense is values else tensor.permute(inverse_order(order))
