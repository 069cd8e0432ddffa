"""Large tensors whose memory is chosen with care: those that are read from a file, and zeros that stay mostly so."""

import io
import math
import mmap
import os
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from treadle.ir.dtype import DTypeLike, dtypes, to_dtype
from treadle.ir.shape import actual_shape
from treadle.lazy.evaluation import buffers_of
from treadle.lazy.ownership import hold
from treadle.lazy.value import Value
from treadle.support.background import Background
from treadle.support.buffers import Buffer
from treadle.support.errors import ArgumentError, FileFormatError
from treadle.support.memory import Borrowed, Memory, adjacent, packed, reserved
from treadle.tensor.arguments import Sizes, to_integer, to_shape
from treadle.tensor.device import DeviceLike, resolve_device
from treadle.tensor.tensor import Tensor

LEAST_DEFERRED_BYTES = 16 << 20
"""A smaller file is copied in a few milliseconds, so that is not left to a thread."""
WIDEST_ELEMENT = 8
"""In bytes. A tensor that starts at a multiple of this is aligned, and can be read where it lies in the file."""


def from_file(
    file: BinaryIO, layout: Mapping[str, tuple[int, DTypeLike, Sequence[int]]], non_blocking: bool = False
) -> dict[str, Tensor]:
    """The tensors in an open binary file. For each name, `layout` gives an offset in bytes, a dtype and a shape.

    They are copied into one block of memory. With `non_blocking`, a thread does that while they are already read from
    the file, which must not be written to meanwhile.
    """
    if not isinstance(getattr(file, "raw", file), io.FileIO):  # A compressed file has a descriptor too.
        raise ArgumentError(f"from_file needs an open file, as open(path, 'rb') gives, got {type(file).__name__}.")
    if not os.fstat(file.fileno()).st_size:
        raise FileFormatError(f"{file.name} is empty.")
    content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    device = resolve_device(None)
    starts, parts, types = [], [], []
    for name, (offset, dtype, sizes) in layout.items():
        label = f"{name} in {file.name}"
        start, element, shape = to_integer(label, offset), to_dtype(dtype), to_shape(label, (sizes,))
        end = start + math.prod(actual_shape(shape)) * element.itemsize
        if start < 0 or end > len(content):
            raise FileFormatError(f"{label} needs bytes {start:,} to {end:,}, but the file has {len(content):,}.")
        starts.append(start)
        # Taken as bytes, because NumPy knows bfloat16 only after an import that takes half a second.
        parts.append(content[start:end])
        types.append((shape, element, device))
    is_deferred = non_blocking and len(content) >= LEAST_DEFERRED_BYTES
    memories: Sequence[Memory]
    if is_deferred:
        memories = [Borrowed(part.copy() if part.ctypes.data % WIDEST_ELEMENT else part) for part in parts]
    else:
        # Read, and not copied from the mapping, whose pages would pile up beside their copies.
        memories = adjacent([len(part) for part in parts])
        _read_into(memories, file, starts)
    values = [Value.stored(Buffer(memory), *type_) for memory, type_ in zip(memories, types)]
    if is_deferred:
        _pack_later(values)
    return {name: Tensor._of(value) for name, value in zip(layout, values)}


def _read_into(memories: Sequence[Memory], file: Any, starts: Sequence[int]) -> None:
    position = file.tell()
    for memory, start in zip(memories, starts):
        file.seek(start)
        unread = memory.bytes.data
        while unread:  # The system reads at most 2 GB at once.
            if not (count := file.readinto(unread)):
                raise FileFormatError(f"{file.name} was truncated while it was being read.")
            unread = unread[count:]
    file.seek(position)


def _pack_later(values: list[Value]) -> None:
    """Has a thread copy the values from the file's mapping into one block."""
    held = hold(values)  # Nothing overwrites the memory of a value that is held, so the copies cannot be stale.
    mapped = [buffer.memory for buffer in buffers_of(held)]

    def move() -> None:
        for buffer, old, new in zip(buffers_of(held), mapped, packed([memory.bytes for memory in mapped])):
            if buffer.memory is old:  # Otherwise the buffer has moved to a GPU.
                buffer.memory = new

    Background(move)  # If there is no room for the copy, the file goes on serving.


def reserve(*shape: Sizes, device: DeviceLike | None = None, dtype: DTypeLike = dtypes.float32) -> Tensor:
    """Stored zeros that take host memory only as their pages are written: for a large cache that fills slowly."""
    sizes, element = to_shape("reserve", shape), to_dtype(dtype)
    nbytes = math.prod(actual_shape(sizes)) * element.itemsize
    memory = reserved(nbytes) if nbytes else Memory(0)
    return Tensor._of(Value.stored(Buffer(memory), sizes, element, resolve_device(device)))
