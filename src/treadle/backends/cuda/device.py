"""One NVIDIA GPU: its primary context, which other libraries share, and one stream."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.backends.cuda import driver, nvrtc
from treadle.backends.gpu.dialects import CUDA, SYMBOL
from treadle.backends.gpu.render import render
from treadle.backends.interface import Accelerator, Batch, Dispatch, Geometry, Place
from treadle.kernel.ir.nest import Nest
from treadle.support.errors import DeviceError
from treadle.support.memory import Array, Memory, aligned
from treadle.targets.target import ARGUMENT_BYTES, GPUS, Target

MOST_BLOCKS = 1 << 20
"""Far more than any GPU runs at once. Each block goes on to further tasks by itself."""
PLAIN_SHARED_BYTES = 48 << 10
"""A kernel must ask for more shared memory than this before it is launched."""
STAGING_BYTES = 8 << 20
"""Page-locked memory, from which an upload goes on while the host does other work."""
MOST_HELD_BYTES = 256 << 20
"""Other libraries' memory that only queued work still needs. Past this much, taking in more waits for that work."""
LEAST_HELD_BYTES = 1 << 20
"""What a small block counts as, since it may keep a far larger one alive."""


def _target(device: object) -> Target:
    major, minor = (driver.attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    if major < 8:
        raise DeviceError(f"CUDA needs compute capability 8.0 or later, but this GPU has {major}.{minor}. Try CL.")
    name, like = f"sm_{major}{minor}", GPUS["sm_80" if major == 8 else "sm_90"]
    return replace(
        like,
        name=name,
        cpu=name,
        threads=driver.attribute(device, "MULTIPROCESSOR_COUNT"),
        l2_bytes=driver.attribute(device, "L2_CACHE_SIZE"),
        scratch_bytes=min(like.scratch_bytes, driver.attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")),
    )


@dataclass(eq=False)
class CudaFunction:
    handle: Any
    blocks: int
    block_size: int
    shared_bytes: int


def _pointers_to(arguments: Array) -> Array:
    """The driver takes a kernel's arguments as an array of their addresses."""
    return arguments.ctypes.data + ARGUMENT_BYTES * np.arange(len(arguments), dtype=np.int64)


class CudaDevice(Accelerator):
    def __init__(self, name: str, number: int) -> None:
        nvrtc.version()  # Without a compiler the device is not usable.
        device = driver.call("cuDeviceGet", number)
        title = driver.call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        super().__init__(name, title, _target(device), driver.call("cuDeviceTotalMem", device))
        self._context = driver.call("cuDevicePrimaryCtxRetain", device)
        # With no flags it is ordered with the legacy default stream, on which other libraries use shared tensors.
        self.stream = self.call("cuStreamCreate", 0)
        self._events = [self.call("cuEventCreate", 0) for _ in range(2)]
        self._staging, self._staged = int(self.call("cuMemHostAlloc", STAGING_BYTES, 0)), 0
        self._dropped: list[tuple[str, object]] = []
        self._held: list[Array] = []

    def call(self, name: str, *arguments: object) -> Any:
        """Each thread has its own current context, which is how other libraries know what GPU they are using."""
        theirs = driver.call("cuCtxGetCurrent")
        if int(theirs) == int(self._context):
            return driver.call(name, *arguments)
        try:
            driver.call("cuCtxSetCurrent", self._context)
            return driver.call(name, *arguments)
        finally:
            driver.call("cuCtxSetCurrent", theirs)  # If it is null, the thread is left with none again.

    def release_with(self, owner: object, destructor: str, handle: object) -> None:
        """Once `owner` is gone, the next wait frees `handle`: by then no queued work can need it."""
        weakref.finalize(owner, self._dropped.append, (destructor, handle))

    def hold_past(self, user: object, block: Array) -> None:
        if sum(max(each.nbytes, LEAST_HELD_BYTES) for each in self._held) > MOST_HELD_BYTES:
            self.synchronize()
        weakref.finalize(user, self._held.append, block)

    def _reserve(self, nbytes: int) -> int:
        return int(self.call("cuMemAlloc", nbytes))

    def _free(self, handle: int) -> None:
        self.call("cuMemFree", handle)

    def upload(self, to: Place, data: Array) -> None:
        address, nbytes = to[0].address + to[1], len(data)
        if nbytes > STAGING_BYTES:
            self.call("cuMemcpyHtoDAsync", address, data.ctypes.data, nbytes, self.stream)
            return self.synchronize()
        if self._staged + nbytes > STAGING_BYTES:
            self.synchronize()
        staged, self._staged = self._staging + self._staged, self._staged + aligned(nbytes)
        ctypes.memmove(staged, data.ctypes.data, nbytes)
        self.call("cuMemcpyHtoDAsync", address, staged, nbytes, self.stream)

    def download(self, source: Place, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        self.call("cuMemcpyDtoHAsync", data.ctypes.data, source[0].address + source[1], nbytes, self.stream)
        self.synchronize()
        return data

    def copy(self, to: Place, source: Place, nbytes: int) -> None:
        self.call("cuMemcpyDtoDAsync", to[0].address + to[1], source[0].address + source[1], nbytes, self.stream)

    def synchronize(self) -> None:
        dropped, held = len(self._dropped), len(self._held)
        self.call("cuStreamSynchronize", self.stream)
        self._staged = 0
        del self._held[:held]
        for _ in range(dropped):
            self.call(*self._dropped.pop(0))

    def compile(self, nest: Nest) -> bytes:
        return nvrtc.compile_cubin(render(nest, self.target, CUDA), self.target.cpu)

    def load(self, code: bytes, geometry: Geometry) -> CudaFunction:
        if self._dropped:
            self.synchronize()
        module = self.call("cuModuleLoadData", code)
        handle = self.call("cuModuleGetFunction", module, SYMBOL.encode())
        function = CudaFunction(handle, min(geometry.tasks, MOST_BLOCKS), geometry.block_size, geometry.shared_bytes)
        self.release_with(function, "cuModuleUnload", module)
        if geometry.shared_bytes > PLAIN_SHARED_BYTES:
            limit = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call("cuFuncSetAttribute", handle, limit, geometry.shared_bytes)
        return function

    def launch(self, code: CudaFunction, places: Sequence[Place], values: Sequence[int]) -> None:
        if code.blocks:
            arguments = np.array([*(memory.address + offset for memory, offset in places), *values], np.int64)
            pointers, sizes = _pointers_to(arguments), (code.blocks, 1, 1, code.block_size, 1, 1, code.shared_bytes)
            self.call("cuLaunchKernel", code.handle, *sizes, self.stream, pointers.ctypes.data, 0)

    def batch(self, steps: Sequence[Dispatch]) -> Batch:
        """A graph costs more to build than its kernels do to launch, so it is made when they run a second time."""
        steps = [step for step in steps if step.code.blocks]
        one_by_one, graph, has_run = super().batch(steps), None, False

        def run(blocks: Sequence[Memory], values: Sequence[int]) -> None:
            nonlocal graph, has_run
            if has_run and graph is None:
                with suppress(MemoryError):  # Inputs may be overwritten already, so the run must go on.
                    graph = _CudaGraph(self, steps, blocks, values)
            has_run = True
            launch = graph.run if graph else one_by_one
            launch(blocks, values)

        return run if len(steps) > 1 else one_by_one

    def time(self, work: Callable[[], object]) -> float:
        start, end = self._events
        self.call("cuEventRecord", start, self.stream)
        work()
        self.call("cuEventRecord", end, self.stream)
        self.call("cuEventSynchronize", end)
        return float(self.call("cuEventElapsedTime", start, end)) / 1e3


class _CudaGraph:
    """A chain of kernels that one call launches. Before that, those whose arguments have changed are given the new."""

    def __init__(
        self, device: CudaDevice, steps: Sequence[Dispatch], blocks: Sequence[Memory], values: Sequence[int]
    ) -> None:
        self._device = device
        self._used = sorted({number for step in steps for number, _ in step.buffers})
        slots = {number: slot for slot, number in enumerate(self._used)}
        table = [
            (owner, slot, offset)
            for owner, step in enumerate(steps)
            for slot, offset in (
                *((slots[number], offset) for number, offset in step.buffers),
                *((len(slots) + number, 0) for number in step.variables),
            )
        ]
        self._owners, self._slots, self._offsets = np.array(table, np.int64).T
        self._arguments = self._arguments_for(blocks, values)
        self._pointers, self._is_stale = _pointers_to(self._arguments), np.zeros(len(steps), bool)

        graph = device.call("cuGraphCreate", 0)
        device.release_with(self, "cuGraphDestroy", graph)  # Its nodes are what names those of the executable.
        self._nodes: list[tuple[Any, Any]] = []
        for step, first in zip(steps, np.searchsorted(self._owners, range(len(steps))).tolist()):
            launch = driver.bindings().CUDA_KERNEL_NODE_PARAMS()
            launch.func, launch.sharedMemBytes = step.code.handle, step.code.shared_bytes
            launch.gridDimX, launch.gridDimY, launch.gridDimZ = step.code.blocks, 1, 1
            launch.blockDimX, launch.blockDimY, launch.blockDimZ = step.code.block_size, 1, 1
            launch.kernelParams = self._pointers[first:].ctypes.data
            before = [node for node, _ in self._nodes[-1:]]
            self._nodes.append((device.call("cuGraphAddKernelNode", graph, before, len(before), launch), launch))
        self._executable = device.call("cuGraphInstantiate", graph, 0)
        device.release_with(self, "cuGraphExecDestroy", self._executable)

    def _arguments_for(self, blocks: Sequence[Memory], values: Sequence[int]) -> Array:
        slots = np.array([*(blocks[number].address for number in self._used), *values], np.int64)
        return np.asarray(slots[self._slots] + self._offsets)

    def run(self, blocks: Sequence[Memory], values: Sequence[int]) -> None:
        arguments = self._arguments_for(blocks, values)
        self._is_stale[self._owners[arguments != self._arguments]] = True
        self._arguments[:] = arguments
        for owner in np.flatnonzero(self._is_stale).tolist():
            self._device.call("cuGraphExecKernelNodeSetParams", self._executable, *self._nodes[owner])
        self._is_stale[:] = False
        self._device.call("cuGraphLaunch", self._executable, self._device.stream)
