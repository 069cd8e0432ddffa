"""Sharing memory with other libraries through DLPack. NumPy makes and reads the capsules.

Shared memory is never overwritten, and is not pooled while its `Buffer` lives, so whatever shares it keeps that alive.
CUDA memory passes through NumPy labelled as the host's, in arrays whose elements must never be touched.
"""

from __future__ import annotations

import weakref
from typing import Any, Self

import numpy as np

from treadle.backends.interface import DeviceMemory
from treadle.ir.dtype import DType, dtypes, to_dtype
from treadle.ir.index import evaluate
from treadle.ir.node import inverse_order
from treadle.ir.ops import Op
from treadle.ir.shape import actual_shape
from treadle.ir.sharding import is_group
from treadle.lazy.cell import Cell, ViewStep
from treadle.lazy.evaluation import buffers_of, compute_apart
from treadle.lazy.ownership import Hold, Ownership, hold
from treadle.lazy.trace import visible
from treadle.lazy.value import Value
from treadle.runtime.devices import accelerator, backend_of, is_on_host, number_of
from treadle.support.buffers import Buffer
from treadle.support.errors import DeviceError, DTypeError
from treadle.support.memory import Array
from treadle.support.settings import parse_device
from treadle.tensor import capsules
from treadle.tensor.base import TensorBase
from treadle.tensor.device import resolve_device
from treadle.tensor.foreign import ForeignBuffer


class _Lent:
    """The base of an exported array."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, memory = buffer, buffer.memory
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (memory.nbytes,),
            "data": (memory.address, isinstance(buffer, ForeignBuffer) and buffer.is_read_only),
        }


def _lent(source: Value, is_copy: bool = False) -> Array:
    """An array over the memory of `source`, which is computed first. `is_copy` copies a GPU's memory on the GPU."""
    (buffer,) = buffers_of(compute_apart([source]))
    if not is_on_host(source.device):
        with (device := accelerator(source.device)).lock:
            if not device.holds(buffer.memory):
                buffer.memory = device.adopt(buffer.memory)
            buffer = Buffer(buffer.memory.copy()) if is_copy else buffer
            device.synchronize()  # So the memory is ready on whichever stream reads it.
    element = np.dtype(np.uint16) if source.dtype is dtypes.bfloat16 else source.dtype.numpy
    return np.asarray(_Lent(buffer)).view(element).reshape(actual_shape(source.shape))


def _strided(base: Value, view: ViewStep | None) -> Array | None:
    """A view as strides over its base, if it can be. PyTorch takes no negative strides."""
    if view is None:
        return _lent(base)
    if view.op not in (Op.PERMUTE, Op.RESHAPE, Op.SLICE) or (values := _strided(base, view.parent)) is None:
        return None
    if view.op is Op.PERMUTE:
        return values.transpose(view.arg)
    if view.op is Op.RESHAPE:
        try:
            return np.reshape(values, [evaluate(size) for size in view.arg], copy=False) if values.size else None
        except ValueError:
            return None
    if any(span.step < 0 for span in view.arg):
        return None
    spans = (slice(evaluate(start), evaluate(start + size * step), step) for start, size, step in view.arg)
    chosen: Any = (*spans, ...)
    return np.asarray(values[chosen])


def _on_host(values: Array, device: str) -> Array:
    """The same layout over a download of all the memory that `values` spans."""
    if is_on_host(device) or not values.size:
        return values
    low, high = np.lib.array_utils.byte_bounds(values)
    span = DeviceMemory(accelerator(device), low, high - low).bytes
    return np.ndarray(values.shape, values.dtype, span.data, values.ctypes.data - low, values.strides)


def _share(value: Value) -> None:
    buffers_of([value])[0].sharer = weakref.ref(value)


def _is_alone(cell: Cell, value: Value, held: Hold) -> bool:
    """Whether no other tensor, computed or not, needs the buffer of `value`, which is that of `cell` or of a view."""
    (buffer,) = buffers_of([value])
    ownership = Ownership(held, object(), {cell: None})
    ownership.cell_of.update(dict.fromkeys((cell.views or {}).values(), cell))
    return ownership.sole_cell(buffer) is cell


def _capsule_of(source: Any) -> object:
    if not hasattr(source, "__dlpack__"):
        return source
    is_cuda = hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] == capsules.CUDA
    ordering = {"stream": capsules.LEGACY_STREAM} if is_cuda else {}
    try:
        return source.__dlpack__(max_version=(1, 0), **ordering)
    except TypeError:  # The protocol's way to meet a producer from before version 1.
        return source.__dlpack__(**ordering)


def _opened(capsule: object) -> tuple[Array, DType, str]:
    """An array over the capsule's memory, with the dtype and the device that the elements really have."""
    header = capsules.header_of(capsule)
    if header.device_type == capsules.CUDA:
        device = accelerator(parse_device(f"CUDA:{header.device_id}")).name
        header.device_type, header.device_id = capsules.HOST, 0
    else:
        default = resolve_device(None)
        device = default if is_on_host(default) else "CPU"
    if is_bfloat := header.code == capsules.BFLOAT:
        header.code = capsules.UNSIGNED
    try:
        values = np.from_dlpack(capsules.Producer(capsule))  # type: ignore[arg-type]
    except (RuntimeError, BufferError) as error:
        kind = DeviceError if "device" in str(error) else DTypeError
        raise kind(
            f"from_dlpack needs bools, integers, floats or complex numbers in host or CUDA memory: {error}"
        ) from None
    return values, dtypes.bfloat16 if is_bfloat else to_dtype(values.dtype), device


class Sharing(TensorBase):
    __slots__ = ()

    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack's name for the device."""
        if backend_of(self._device) in ("CL", "WEBGPU") or is_group(self._device):
            raise BufferError(f"only host and CUDA memory is shared through DLPack, got {self._device}. Use to('CPU').")
        return (capsules.HOST, 0) if is_on_host(self._device) else (capsules.CUDA, number_of(self._device))

    def __dlpack__(
        self, *, stream: Any = None, max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None, copy: bool | None = None,
    ) -> Any:  # fmt: skip
        """A capsule that shares the present values. Later writes to this tensor go to other memory.

        If other tensors need the same memory, the capsule holds a copy, so that no write from outside reaches them.
        """
        own = self.__dlpack_device__()
        is_host = own[0] == capsules.HOST
        if not is_host and dl_device is not None and tuple(dl_device) != own:
            if copy is False or dl_device[0] != capsules.HOST:
                raise BufferError(f"a tensor on {self._device} can only be copied to the host, got {dl_device}.")
            return self.to("CPU").__dlpack__(max_version=max_version, copy=copy)
        cell = visible(self._cell)
        held = base, own_value = hold([cell.value, cell.read(self._view)])
        values = None if base.buffer is None else _strided(base, self._view)
        lent = base
        if values is None:  # No strides over the base give this view, so it gets memory of its own.
            lent, values = own_value, _lent(own_value)
        is_copy = bool(copy)
        if not values.flags.writeable and (max_version is None or max_version[0] < 1):
            if copy is False:
                raise BufferError("this tensor's memory is read-only, which a capsule can say only from DLPack 1.0 on.")
            is_copy = True
        if not is_copy and not buffers_of([lent])[0].sharer:
            if _is_alone(cell, lent, held):
                _share(lent)
            elif copy is None:
                is_copy = True
            else:
                raise BufferError("other tensors need this tensor's memory, so it cannot be exported with copy=False.")
        if is_host:
            capsule = values.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=is_copy)
        else:
            capsule = (_lent(own_value, is_copy=True) if is_copy else values).__dlpack__(max_version=max_version)
        header = capsules.header_of(capsule)
        header.device_type, header.device_id = own
        if self.dtype is dtypes.bfloat16:
            header.code = capsules.BFLOAT
        return capsule

    @classmethod
    def from_dlpack(cls, source: Any, constant: bool = False) -> Self:
        """A tensor over the host or CUDA memory of `source`, an array of another library or a DLPack capsule.

        Treadle never writes to that memory, and exports it as read-only if it came so. Values with gaps or repeats in
        memory are copied. For host memory, the device is the default one if that is on the host, and otherwise CPU.
        With `constant` you promise that the memory will not change while the tensor lives. A jitted function then takes
        the tensor as a weight even if it is an argument: its shape is fixed, and it is packed once.
        """
        capsule = _capsule_of(source)
        is_read_only = capsules.is_read_only(capsule)
        values, dtype, device = _opened(capsule)
        order = sorted(range(values.ndim), key=lambda axis: -values.strides[axis])
        dense = values if values.flags.c_contiguous else values.transpose(order)
        if not (values.size and dense.flags.c_contiguous and dense.flags.aligned):
            return cls._of(Value.stored(Buffer.of(_on_host(values, device), values.dtype), values.shape, dtype, device))
        buffer = ForeignBuffer(dense.reshape(-1).view(np.uint8), device, is_read_only, bool(constant))
        tensor = cls._of(Value.stored(buffer, dense.shape, dtype, device))
        _share(tensor._cell.value)
        return tensor if dense is values else tensor._viewed(Op.PERMUTE, inverse_order(order))
