"""All that search asks of a back end: hold some buffers, build a kernel, and time it on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from treadle.backends.interface import Accelerator, Geometry, Place
from treadle.backends.llvm.compiler import Loaded, compile_object, load
from treadle.backends.llvm.pool import NativeCall, Runner
from treadle.backends.llvm.render import SYMBOL, render
from treadle.kernel.ir.stages import Kernel
from treadle.kernel.lower.lowering import lower
from treadle.runtime.devices import accelerator_with
from treadle.runtime.features.trust import trust_in
from treadle.support.counters import counters
from treadle.support.memory import Array, Borrowed, allocate
from treadle.targets.target import Target, runs_here

Timer = Callable[[], float]
"""Runs a kernel once, on the arguments that its bench holds at that moment, and gives the seconds it took."""


class Arguments(NamedTuple):
    """For each of a kernel's buffers, an array and the element at which the buffer starts; then its variables."""

    arrays: Sequence[Array]
    starts: Sequence[int]
    values: Sequence[int]


class Bench(Protocol):
    def hold(self, arguments: Arguments) -> None:
        """Copies `arguments` to the device, in place of those that it held."""

    def build(self, kernel: Kernel) -> Timer:
        """Compiles `kernel`, which has its opts already."""

    def read(self, number: int) -> Array:
        """A copy of one of the arrays that it holds."""


class CpuBench:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._arrays: list[Array] = []
        self._slots: list[int] = []

    def hold(self, arguments: Arguments) -> None:
        if [(each.dtype, each.size) for each in self._arrays] != [(each.dtype, each.size) for each in arguments.arrays]:
            self._arrays = [allocate(array.nbytes)[0].view(array.dtype) for array in arguments.arrays]
        for own, array in zip(self._arrays, arguments.arrays):
            own[:] = array
        addresses = (own.ctypes.data + start * own.itemsize for own, start in zip(self._arrays, arguments.starts))
        self._slots = [*addresses, *arguments.values]

    def build(self, kernel: Kernel) -> Timer:
        nest = lower(kernel)
        code = load(compile_object(render(nest, self._target), self._target), SYMBOL)
        counters.compiled += 1
        slots = tuple((slot, 0) for slot in range(len(kernel.buffers) + len(kernel.variables)))
        call = NativeCall(code.address, slots, kernel.is_threaded)
        runner = Runner([call], nest.scratch_bytes, self._target.threads)

        def timer(kept_loaded: Loaded = code) -> float:
            _, seconds = runner.timed(self._slots)
            return seconds

        return timer

    def read(self, number: int) -> Array:
        return self._arrays[number].copy()


class AcceleratorBench:
    def __init__(self, device: Accelerator) -> None:
        self._device = device
        self._places: list[Place] = []
        self._dtypes: list[np.dtype[Any]] = []
        self._values: Sequence[int] = ()

    def hold(self, arguments: Arguments) -> None:
        self._places, self._dtypes, self._values = [], [each.dtype for each in arguments.arrays], arguments.values
        for array, start in zip(arguments.arrays, arguments.starts):
            memory = self._device.adopt(Borrowed(array.view(np.uint8)))
            self._places.append((memory, start * array.itemsize))

    def build(self, kernel: Kernel) -> Timer:
        device, nest = self._device, lower(kernel)
        compiled = device.compile(nest, trust_in(device).sound_target(nest, device.target))
        counters.compiled += 1
        with device.lock:
            code = device.load(compiled, Geometry.of(nest))

        def timer() -> float:
            with device.lock:
                return device.time(lambda: device.launch(code, self._places, self._values))

        return timer

    def read(self, number: int) -> Array:
        return self._places[number][0].bytes.view(self._dtypes[number])


def bench_for(target: Target) -> Bench | None:
    """None if this machine cannot run code for `target`."""
    if target.has_work_groups:
        return AcceleratorBench(device) if (device := accelerator_with(target)) else None
    return CpuBench(target) if runs_here(target) else None
