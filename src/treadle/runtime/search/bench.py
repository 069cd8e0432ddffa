"""All that search asks of a back end: hold some buffers, build a kernel, and time it on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from treadle.backends.cpu.llvm import Loaded, compile_object, load
from treadle.backends.cpu.pool import NativeCall, Runner
from treadle.backends.cpu.render import SYMBOL, render
from treadle.ir.opt import AxisType
from treadle.kernel.form import Kernel
from treadle.kernel.lower import lower
from treadle.kernel.target import Target, runs_here
from treadle.support.counters import counters
from treadle.support.memory import Array, allocate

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
        call = NativeCall(code.address, slots, any(axis.type is AxisType.THREAD for axis in kernel.axes))
        runner = Runner([call], nest.scratch_bytes, self._target.threads)

        def timer(kept_loaded: Loaded = code) -> float:
            return runner.timed(self._slots)[1]

        return timer

    def read(self, number: int) -> Array:
        return self._arrays[number].copy()


def bench_for(target: Target) -> Bench | None:
    """None if this machine cannot run code for `target`."""
    return CpuBench(target) if not target.has_work_groups and runs_here(target) else None
