"""One OpenCL device: a context, one queue, and a target made from its own limits."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.gpu.c.dialects import OPENCL
from treadle.backends.gpu.dialect import SYMBOL
from treadle.backends.gpu.render import render
from treadle.backends.interface import Accelerator, Geometry, Place
from treadle.kernel.ir.nest import Nest
from treadle.support.errors import DeviceError
from treadle.support.memory import Array
from treadle.targets.target import ARGUMENT_BYTES, VARIABLE_BYTES, Target

TRIPLE = "opencl"
MOST_THREADS = 1024
"""Of a block. With `Target.most_blocks`, the global size stays within 32 bits, which is all that some devices count."""
BUFFER_BYTES = 2 * ARGUMENT_BYTES
"""A kernel is given each buffer as a block and an offset."""


def _pyopencl() -> Any:
    try:
        return importlib.import_module("pyopencl")
    except ImportError:
        raise DeviceError(
            'CL needs the package pyopencl. In Treadle\'s source folder, run: pip install ".[opencl]"'
        ) from None


def found_devices() -> list[Any]:
    """The devices of every platform, GPUs first."""
    cl, devices = _pyopencl(), []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform in platforms:
        try:
            devices += [each for each in platform.get_devices() if each.max_work_group_size > 1]
        except cl.Error:
            continue  # A driver for hardware that is absent.
    if not devices:
        raise DeviceError(
            "CL found no OpenCL driver with a device. Install the one from your GPU's maker, "
            "or to run on the CPU: pip install pocl-binary-distribution"
        )
    return sorted(devices, key=lambda each: not each.type & cl.device_type.GPU)


def _target(device: Any) -> Target:
    return Target(
        "opencl",
        TRIPLE,
        f"{device.name.strip()}, driver {device.driver_version}",
        "",
        vector_bytes=16,
        registers=128,  # OpenCL does not tell. AMD's, Apple's and Intel's GPUs have at least this many a thread.
        has_fma=True,
        has_f16c=False,
        l1_bytes=device.local_mem_size,
        l2_bytes=max(device.global_mem_cache_size, device.local_mem_size),
        threads=device.max_compute_units,
        block_threads=min(device.max_work_group_size, device.max_work_item_sizes[0], MOST_THREADS),
        scratch_bytes=device.local_mem_size,
        has_float64="cl_khr_fp64" in device.extensions,
        most_buffers=(device.max_parameter_size - VARIABLE_BYTES) // BUFFER_BYTES,
    )


def _build_options(device: Any) -> list[str]:
    cl, options = _pyopencl(), ["-w"]  # Some drivers count their warnings on standard error.
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if device.platform.name == "Portable Computing Language" and device.type & cl.device_type.CPU:
        # With its optimiser, PoCL (3.0 and 7.1) gives wrong values where branches on the thread mix with barriers.
        options.append("-cl-opt-disable")
    return options


class OpenClFunction(NamedTuple):
    kernel: Any
    groups: int
    block_size: int


class OpenClDevice(Accelerator):
    def __init__(self, name: str, device: Any) -> None:
        title = f"{device.name.strip()} ({device.platform.name})"
        super().__init__(name, title, _target(device), device.global_mem_size)
        cl = _pyopencl()
        self._cl, self._device = cl, device
        with self._checked():
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._options = _build_options(device)
        self._timed: list[Any] | None = None
        """While `time` runs, the events of the kernels that are launched."""

    @contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except self._cl.MemoryError as error:
            raise MemoryError(f"{self.name} is out of memory: {error}") from None
        except self._cl.Error as error:
            raise DeviceError(f"{self.name} failed: {error}") from None

    def _reserve(self, nbytes: int) -> Any:
        if nbytes > self._device.max_mem_alloc_size:
            raise MemoryError(f"Its largest block is {self._device.max_mem_alloc_size:,} bytes.")
        with self._checked():
            buffer = self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, nbytes)
            # Drivers allocate on first use. A failure that late would come with some inputs already overwritten.
            self._cl.enqueue_fill_buffer(self._queue, buffer, np.uint8(0), 0, 1)
        return buffer

    def _free(self, handle: Any) -> None:
        handle.release()

    def upload(self, to: Place, data: Array) -> None:
        with self._checked():
            self._cl.enqueue_copy(self._queue, to[0].address, data, dst_offset=to[1])

    def download(self, source: Place, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        with self._checked():
            self._cl.enqueue_copy(self._queue, data, source[0].address, src_offset=source[1])
        return data

    def copy(self, to: Place, source: Place, nbytes: int) -> None:
        with self._checked():
            self._cl.enqueue_copy(
                self._queue, to[0].address, source[0].address, byte_count=nbytes, src_offset=source[1], dst_offset=to[1]
            )

    def synchronize(self) -> None:
        with self._checked():
            self._queue.finish()

    def compile(self, nest: Nest, target: Target) -> bytes:
        """Only the source: the driver, or else pyopencl, keeps what it builds from that."""
        nbytes = len(nest.buffers) * BUFFER_BYTES + len(nest.variables) * ARGUMENT_BYTES
        if nbytes > self._device.max_parameter_size:
            raise DeviceError(
                f"a kernel of {len(nest.buffers)} buffers and {len(nest.variables)} variables needs {nbytes} bytes of "
                f"arguments, and {self.name} takes {self._device.max_parameter_size} (CL_DEVICE_MAX_PARAMETER_SIZE). "
                "Split it into several kernels."
            )
        return render(nest, target, OPENCL).encode()

    def load(self, code: bytes, geometry: Geometry) -> OpenClFunction:
        cl = self._cl
        with self._checked(), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            kernel = cl.Kernel(cl.Program(self._context, code.decode()).build(self._options), SYMBOL)
            most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if geometry.block_size > most:
            raise DeviceError(
                f"{self.name} has registers for {most} threads of a kernel that needs {geometry.block_size}. "
                "Give it smaller LOCAL axes with contiguous(opts=...)."
            )
        return OpenClFunction(kernel, min(geometry.tasks, self.target.most_blocks), geometry.block_size)

    def launch(self, code: OpenClFunction, places: Sequence[Place], values: Sequence[int]) -> None:
        kernel, groups, block_size = code
        if not groups:
            return
        arguments = []
        for memory, offset in places:
            arguments += [memory.address, np.int64(offset)]
        arguments += map(np.int64, values)
        with self._checked():
            for number, argument in enumerate(arguments):
                kernel.set_arg(number, argument)
            event = self._cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * block_size,), (block_size,))
        if self._timed is not None:
            self._timed.append(event)

    def time(self, work: Callable[[], object]) -> float:
        events = self._timed = []
        try:
            on_host = super().time(work)
        finally:
            self._timed = None
        return float(events[-1].profile.end - events[0].profile.start) / 1e9 if events else on_host
