"""A buffer whose memory belongs to another library."""

from __future__ import annotations

from treadle.backends.interface import DeviceMemory
from treadle.runtime.devices import accelerator, is_on_host
from treadle.support.buffers import Buffer
from treadle.support.memory import Array, Memory


class _ForeignMemory(Memory):
    __slots__ = ("buffer",)

    def __init__(self, buffer: ForeignBuffer) -> None:
        self.buffer, self.bytes, self.address = buffer, buffer.block, buffer.address
        self.nbytes = buffer.block.nbytes

    def __del__(self) -> None:
        """Foreign memory is neither counted nor pooled."""


class _ForeignDeviceMemory(DeviceMemory):
    __slots__ = ("buffer",)

    def __init__(self, buffer: ForeignBuffer) -> None:
        super().__init__(accelerator(buffer.device), buffer.address, buffer.block.nbytes)
        self.buffer = buffer


class ForeignBuffer(Buffer):
    """Its `Memory` keeps the buffer alive, and is made anew on each use so that the two form no reference cycle."""

    __slots__ = ("address", "block", "device", "is_constant", "is_read_only")

    def __init__(self, block: Array, device: str, is_read_only: bool, is_constant: bool) -> None:
        self.block, self.address, self.device = block, block.ctypes.data, device
        self.readers, self.sharer, self.writer, self.version = [], None, None, 0
        self.is_read_only, self.is_constant = is_read_only, is_constant
        if not is_on_host(device):
            with accelerator(device).lock:
                accelerator(device).hold_past(self, block)

    @property
    def memory(self) -> Memory:  # type: ignore[override]
        return _ForeignMemory(self) if is_on_host(self.device) else _ForeignDeviceMemory(self)
