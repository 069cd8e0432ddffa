"""What the runtime asks of a device: hold bytes, move them, and run kernels on them in order."""

from __future__ import annotations

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.nest import Nest
from treadle.support.counters import counters
from treadle.support.memory import Array, Memory, Roomy, spare_memory, standard_size
from treadle.targets.target import Target

GRANULE = 512
"""Device blocks are a multiple of this size, so that near sizes share them."""
ASSUMED_BYTES = 4 << 30
"""The memory of a device that does not tell, for deciding how much to keep spare."""

Place: TypeAlias = tuple[Memory, int]
"""A block and a byte offset in it."""
FAULT = -1
"""In place of a block's number, the fault records of a run's index checks. They come after its other blocks."""
Batch: TypeAlias = Callable[[Sequence[Memory], Sequence[int]], None]
"""Starts some kernels in order, given the blocks and the integers that their dispatches refer to."""
Slices: TypeAlias = Callable[[Sequence[Memory], Sequence[int], int, int], Place]
"""Starts some iterations of a loop, given the blocks, the integers, a start and a stop. It returns the place of an
int64 that will say where they stopped, which is early if the condition fails or a fault record is filled."""


class Dispatch(NamedTuple):
    """A loaded kernel. Each buffer is the number of a block and an offset; each variable, the number of an integer."""

    code: Any
    buffers: tuple[tuple[int, int], ...]
    variables: tuple[int, ...]


class DispatchLoop(NamedTuple):
    """Repeats `steps` while the bool at `condition` holds. `counter` and `bound` are the numbers of integers."""

    counter: int
    bound: int
    condition: tuple[int, int] | None
    steps: Sequence[Dispatch | DispatchLoop]


class Geometry(NamedTuple):
    """The sizes with which a GPU's kernel is launched."""

    tasks: int
    """At most, since variables may make them fewer."""
    block_size: int
    shared_bytes: int

    @staticmethod
    def of(nest: Nest) -> Geometry:
        return Geometry(math.prod(axis.size for axis in nest.threads), nest.block_size, nest.scratch_bytes)


class Backend(ABC):
    """Work runs in the order in which it was given. Only downloads, `time` and `synchronize` wait for it."""

    lock: AbstractContextManager[Any] = nullcontext()
    """Held around each use of a device that has state of its own: a queue, staging memory, kernels' arguments."""
    runs_loops = False
    """Whether it has `loop`."""
    has_graphs = False
    """Whether its driver records a `batch`, to start it again as a whole."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    def allocate_result(self, nbytes: int) -> Memory:
        """For a size that differs from run to run."""
        return self.allocate(nbytes)

    def allocate_temporary(self, nbytes: int) -> Memory:
        """For a size that differs from run to run. The block may be larger."""
        return self.allocate(standard_size(nbytes))

    @abstractmethod
    def holds(self, memory: Memory) -> bool: ...

    @abstractmethod
    def upload(self, to: Place, data: Array) -> None:
        """The bytes `data` may change as soon as this returns."""

    @abstractmethod
    def download(self, source: Place, nbytes: int) -> Array: ...

    @abstractmethod
    def copy(self, to: Place, source: Place, nbytes: int) -> None: ...

    @abstractmethod
    def launch(self, code: Any, places: Sequence[Place], values: Sequence[int]) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    def batch(self, steps: Sequence[Dispatch]) -> Batch:
        return self.one_by_one(steps)

    def one_by_one(self, steps: Sequence[Dispatch]) -> Batch:
        def run(blocks: Sequence[Memory], values: Sequence[int]) -> None:
            for code, buffers, variables in steps:
                places = [(blocks[number], offset) for number, offset in buffers]
                self.launch(code, places, [values[number] for number in variables])

        return run

    def loop(self, loop: DispatchLoop, fault_records: int) -> Slices:
        raise NotImplementedError("this device cannot repeat kernels by itself.")

    def download_before(self, source: Place, nbytes: int, work: Callable[[], object]) -> Array:
        """As `download` and then `work`. A device may start the work first, so that it is busy while the host waits."""
        data = self.download(source, nbytes)
        work()
        return data

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on what `work` starts."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start

    def adopt(self, memory: Memory) -> Memory:
        """`memory` if it is here, and otherwise a copy that is."""
        if self.holds(memory):
            return memory
        own, data = self.allocate(memory.nbytes), memory.bytes
        with self.lock:
            if memory.nbytes:
                self.upload((own, 0), data)
        return own


class Host(Backend):
    """The CPU and the simulator. Their loaded kernels are functions of places and values, which finish at once."""

    allocate, allocate_result, allocate_temporary = Memory, Roomy, staticmethod(spare_memory)

    def holds(self, memory: Memory) -> bool:
        return not isinstance(memory, DeviceMemory)

    def upload(self, to: Place, data: Array) -> None:
        self.download(to, len(data))[:] = data

    def download(self, source: Place, nbytes: int) -> Array:
        memory, offset = source
        return memory.bytes[offset : offset + nbytes]

    def copy(self, to: Place, source: Place, nbytes: int) -> None:
        self.upload(to, self.download(source, nbytes))

    def launch(self, code: Any, places: Sequence[Place], values: Sequence[int]) -> None:
        code(places, values)

    def synchronize(self) -> None:
        """Nothing is ever pending."""


class Accelerator(Backend):
    """A device with memory of its own. Its one queue runs in order, so a freed block can be given out again at once."""

    def __init__(self, name: str, title: str, target: Target, total_bytes: int | None) -> None:
        """`total_bytes` is None if the driver does not tell."""
        self.name, self.title, self.target, self.total_bytes = name, title, target, total_bytes
        self.lock = threading.RLock()
        self._spare: dict[int, list[Any]] = {}
        self._spare_bytes = self._reserved_bytes = 0

    @property
    def driver(self) -> str:
        """With the versions of all that builds and runs its kernels."""
        return self.target.cpu

    @abstractmethod
    def compile(self, nest: Nest, target: Target) -> bytes:
        """What `load` needs, to be kept on disk. `target` is the device's own, with some features on or off."""

    @abstractmethod
    def load(self, code: bytes, geometry: Geometry) -> Any: ...

    @abstractmethod
    def _reserve(self, nbytes: int) -> Any:
        """The driver's handle of a new block. Raises MemoryError if there is no room."""

    @abstractmethod
    def _free(self, handle: Any) -> None: ...

    def holds(self, memory: Memory) -> bool:
        return isinstance(memory, DeviceMemory) and memory.device is self

    def allocate(self, nbytes: int) -> DeviceMemory:
        with self.lock:
            return self._allocate(nbytes)

    def _allocate(self, nbytes: int) -> DeviceMemory:
        size = _block_size(nbytes)
        if spare := self._spare.get(size):
            self._spare_bytes -= size
            return _PooledMemory(self, spare.pop(), nbytes)
        if self._spare_bytes > (self.total_bytes or ASSUMED_BYTES) // 4:
            self.trim()  # Other programs need the device too.
        reason = ""
        for _ in range(2):  # The second try comes after the spare blocks are given back.
            try:
                if self.total_bytes is None or self._reserved_bytes + size <= self.total_bytes:
                    handle = self._reserve(size)
                    self._reserved_bytes += size
                    return _PooledMemory(self, handle, nbytes)
            except MemoryError as error:
                reason = f" {error}"
            self.trim()
        whole = f" of its {self.total_bytes:,}" if self.total_bytes else ""
        raise MemoryError(
            f"{self.name} is out of memory: cannot allocate {nbytes:,} bytes, "
            f"with {self._reserved_bytes:,}{whole} in use by Treadle.{reason}"
        )

    def hold_past(self, user: object, block: Array) -> None:
        """Keeps another library's `block` alive until `user` is gone and the work that was queued by then is done."""
        raise NotImplementedError(f"{self.name} shares no memory with other libraries.")

    def recycle(self, handle: Any, size: int) -> None:
        """Keeps a freed block for reuse. It calls no driver, since a destructor may run at any moment."""
        self._spare.setdefault(size, []).append(handle)
        self._spare_bytes += size

    def trim(self) -> None:
        """Gives the spare blocks back to the driver."""
        self.synchronize()
        spare, self._spare, self._spare_bytes = self._spare, {}, 0
        for size, handles in spare.items():
            self._reserved_bytes -= size * len(handles)
            for handle in handles:
                self._free(handle)


def _block_size(nbytes: int) -> int:
    return max(pieces(nbytes, GRANULE), 1) * GRANULE


class DeviceMemory(Memory):
    """A block on an accelerator. Its `address` is the driver's handle, and reading its `bytes` downloads them."""

    __slots__ = ("device",)

    def __init__(self, device: Accelerator, handle: Any, nbytes: int) -> None:
        self.device, self.address, self.nbytes = device, handle, nbytes

    def __del__(self) -> None:
        """Whoever made the block frees it."""

    @property
    def bytes(self) -> Array:  # type: ignore[override]
        with self.device.lock:
            return self.device.download((self, 0), self.nbytes) if self.nbytes else np.empty(0, np.uint8)

    def copy(self) -> Memory:
        other = self.device.allocate(self.nbytes)
        with self.device.lock:
            if self.nbytes:
                self.device.copy((other, 0), (self, 0), self.nbytes)
        return other


class _PooledMemory(DeviceMemory):
    __slots__ = ("_size",)

    def __init__(self, device: Accelerator, handle: Any, nbytes: int) -> None:
        self.device, self.address, self.nbytes, self._size = device, handle, nbytes, _block_size(nbytes)
        counters.live_bytes += nbytes
        counters.peak_bytes = max(counters.peak_bytes, counters.live_bytes)

    def __del__(self) -> None:
        self._counters.live_bytes -= self.nbytes
        self.device.recycle(self.address, self._size)
