"""One NVIDIA GPU: its primary context, which other libraries share, and one stream."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from treadle.backends.cuda import driver, graphs, nvrtc
from treadle.backends.gpu.c.dialects import CUDA
from treadle.backends.gpu.dialect import SYMBOL
from treadle.backends.gpu.render import render
from treadle.backends.interface import Accelerator, Batch, Dispatch, DispatchLoop, Geometry, Place, Slices
from treadle.backends.llvm.cache import cached_object
from treadle.kernel.ir.nest import Nest
from treadle.support.errors import DeviceError
from treadle.support.memory import Array, Memory, aligned
from treadle.targets.target import GPUS, Target

Result = TypeVar("Result")

PLAIN_SHARED_BYTES = 48 << 10
"""A kernel must ask for more shared memory than this before it is launched."""
STAGING_BYTES = 8 << 20
"""Page-locked memory, from which an upload goes on while the host does other work."""
STAGED_DOWNLOAD_BYTES = 1 << 20
"""Up to this size, a download comes by way of that memory too, which saves the driver a wait of its own."""
EVENT_WITHOUT_TIMING = 2
MOST_HELD_BYTES = 256 << 20
"""Other libraries' memory that only queued work still needs. Past this much, taking in more waits for that work."""
LEAST_HELD_BYTES = 1 << 20
"""What a small block counts as, since it may keep a far larger one alive."""


def address_of(place: Place) -> int:
    memory, offset = place
    return int(memory.address + offset)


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
    source: str = ""
    """Kept if the kernel has variables: inside a loop on the device, it must be compiled again to read the counter."""
    variants: dict[tuple[int, ...], CudaFunction] = field(default_factory=dict)
    """Those other compilations, by the numbers of the variables that they read from memory."""


class CudaDevice(Accelerator):
    runs_loops = has_graphs = True

    def __init__(self, name: str, number: int) -> None:
        nvrtc.version()  # Without a compiler the device is not usable.
        device = driver.call("cuDeviceGet", number)
        title = driver.call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        super().__init__(name, title, _target(device), driver.call("cuDeviceTotalMem", device))
        self.context = driver.call("cuDevicePrimaryCtxRetain", device)
        self._context_address = int(self.context)
        # With no flags, a stream is ordered with the legacy default stream, on which other libraries work.
        self.stream = self.call("cuStreamCreate", 0)
        self._events = [self.call("cuEventCreate", 0) for _ in range(2)]
        self._downloaded = self.call("cuEventCreate", EVENT_WITHOUT_TIMING)
        self._staging_address = int(self.call("cuMemHostAlloc", STAGING_BYTES, 0))
        self._staging = np.ctypeslib.as_array((ctypes.c_uint8 * STAGING_BYTES).from_address(self._staging_address))
        self._staged_bytes = 0
        """How much of the staging memory queued work may still use."""
        self._dropped: list[tuple[str, object]] = []
        """Destructors and their handles, to call after the next wait."""
        self._held: list[Array] = []
        """Other libraries' memory, to let go after the next wait."""

    @property
    def driver(self) -> str:
        major, minor = divmod(int(driver.call("cuDriverGetVersion")) // 10, 100)
        return f"{self.target.cpu}, CUDA {major}.{minor}, NVRTC {nvrtc.version()}"

    def in_context(self, work: Callable[[], Result]) -> Result:
        """Does `work` in this device's context, and restores the thread's: it tells other libraries their GPU."""
        theirs = driver.call("cuCtxGetCurrent")
        if int(theirs) == self._context_address:
            return work()
        try:
            driver.call("cuCtxSetCurrent", self.context)
            return work()
        finally:
            driver.call("cuCtxSetCurrent", theirs)  # If it is null, the thread is left with none again.

    def calls(self, *calls: tuple[Any, ...]) -> list[Any]:
        """Makes calls of the driver, each a name and its arguments, in this device's context. Gives their results."""
        return self.in_context(lambda: [*itertools.starmap(driver.call, calls)])

    def call(self, *call: object) -> Any:
        return self.calls(call)[0]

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

    def _stage(self, nbytes: int) -> tuple[int, Array]:
        """Page-locked memory that no queued work uses: its address, and its bytes."""
        if self._staged_bytes + nbytes > STAGING_BYTES:
            self.synchronize()
        start = self._staged_bytes
        self._staged_bytes += aligned(nbytes)
        return self._staging_address + start, self._staging[start : start + nbytes]

    def upload(self, to: Place, data: Array) -> None:
        address, nbytes = address_of(to), len(data)
        if nbytes > STAGING_BYTES:
            return self._wait(("cuMemcpyHtoDAsync", address, data.ctypes.data, nbytes, self.stream))
        staged, room = self._stage(nbytes)
        room[:] = data
        self.call("cuMemcpyHtoDAsync", address, staged, nbytes, self.stream)

    def download(self, source: Place, nbytes: int) -> Array:
        address, data = address_of(source), np.empty(nbytes, np.uint8)
        if nbytes > STAGED_DOWNLOAD_BYTES:
            self._wait(("cuMemcpyDtoHAsync", data.ctypes.data, address, nbytes, self.stream))
            return data
        staged, room = self._stage(nbytes)
        self._wait(("cuMemcpyDtoHAsync", staged, address, nbytes, self.stream), then=lambda: np.copyto(data, room))
        return data

    def download_before(self, source: Place, nbytes: int, work: Callable[[], object]) -> Array:
        if nbytes > STAGED_DOWNLOAD_BYTES:
            return super().download_before(source, nbytes, work)
        staged, room = self._stage(nbytes)
        copy = "cuMemcpyDtoHAsync", staged, address_of(source), nbytes, self.stream
        self.calls(copy, ("cuEventRecord", self._downloaded, self.stream))
        work()
        self.call("cuEventSynchronize", self._downloaded)
        return room.copy()

    def copy(self, to: Place, source: Place, nbytes: int) -> None:
        self.call("cuMemcpyDtoDAsync", address_of(to), address_of(source), nbytes, self.stream)

    def synchronize(self) -> None:
        self._wait()

    def _wait(self, *calls: tuple[Any, ...], then: Callable[[], object] | None = None) -> None:
        """Makes `calls`, waits for the stream, and frees what only its work still needed.

        `then` is called before that freeing, whose destructors may run code that reuses the staging memory.
        """
        dropped, held = len(self._dropped), len(self._held)
        self.calls(*calls, ("cuStreamSynchronize", self.stream))
        if then:
            then()
        self._staged_bytes = 0
        del self._held[:held]
        for _ in range(dropped):
            self.call(*self._dropped.pop(0))

    def _cubin(self, source: str) -> bytes:
        return nvrtc.compile_cubin(source, self.target.cpu)

    def compile(self, nest: Nest, target: Target) -> bytes:
        """The source, if the kernel has variables; a zero byte; and the machine code."""
        source = render(nest, target, CUDA)
        return (source.encode() if nest.variables else b"") + b"\0" + self._cubin(source)

    def load(self, code: bytes, geometry: Geometry) -> CudaFunction:
        if self._dropped:
            self.synchronize()
        source, _, cubin = code.partition(b"\0")
        return self._function(cubin, geometry, source.decode())

    def _function(self, cubin: bytes, geometry: Geometry, source: str = "") -> CudaFunction:
        module = self.call("cuModuleLoadData", cubin)
        handle = self.call("cuModuleGetFunction", module, SYMBOL.encode())
        blocks = min(geometry.tasks, self.target.most_blocks)
        function = CudaFunction(handle, blocks, geometry.block_size, geometry.shared_bytes, source)
        self.release_with(function, "cuModuleUnload", module)
        if geometry.shared_bytes > PLAIN_SHARED_BYTES:
            limit = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call("cuFuncSetAttribute", handle, limit, geometry.shared_bytes)
        return function

    def _from_source(self, source: str, geometry: Geometry) -> CudaFunction:
        return self._function(cached_object(f"{self.target.cpu} {source}", lambda: self._cubin(source)), geometry)

    def reading_variables(self, code: CudaFunction, numbers: tuple[int, ...]) -> CudaFunction:
        """The kernel that is given the addresses of these variables, so that the device can change them."""
        if not numbers:
            return code
        if numbers not in code.variants:
            source = graphs.with_variables_in_memory(code.source, numbers)
            geometry = Geometry(code.blocks, code.block_size, code.shared_bytes)
            code.variants[numbers] = self._from_source(source, geometry)
        return code.variants[numbers]

    @functools.cached_property
    def loop_step(self) -> CudaFunction:
        return self._from_source(graphs.LOOP_SOURCE, Geometry(1, 1, 0))

    def launch(self, code: CudaFunction, places: Sequence[Place], values: Sequence[int]) -> None:
        if not code.blocks:
            return
        arguments = array.array("q", [*map(address_of, places), *values])
        pointers = graphs.pointers_to(arguments)
        sizes, first_pointer = (code.blocks, 1, 1, code.block_size, 1, 1), pointers.buffer_info()[0]
        self.call("cuLaunchKernel", code.handle, *sizes, code.shared_bytes, self.stream, first_pointer, 0)

    def batch(self, steps: Sequence[Dispatch]) -> Batch:
        """A graph costs more to build than its kernels do to launch, so it is made when they run a second time."""
        steps = [step for step in steps if step.code.blocks]
        one_by_one, graph, has_run = self.one_by_one(steps), None, False

        def run(blocks: Sequence[Memory], values: Sequence[int]) -> None:
            nonlocal graph, has_run
            if has_run and graph is None:
                with suppress(MemoryError):  # Inputs may be overwritten already, so the run must go on.
                    graph = graphs.Graph(self, steps, blocks, values)
            has_run = True
            launch = graph.run if graph else one_by_one
            launch(blocks, values)

        return run if len(steps) > 1 else one_by_one

    def loop(self, loop: DispatchLoop, fault_records: int) -> Slices:
        return graphs.Loop(self, loop, fault_records)

    def time(self, work: Callable[[], object]) -> float:
        start, end = self._events
        self.call("cuEventRecord", start, self.stream)
        work()
        self.call("cuEventRecord", end, self.stream)
        self.call("cuEventSynchronize", end)
        return float(self.call("cuEventElapsedTime", start, end)) / 1e3
