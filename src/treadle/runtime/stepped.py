"""A plan run call by call from Python, for devices other than the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.backends.cpu.pool import NativeCall, Runner
from treadle.backends.simulator import simulate
from treadle.ir.index import Symbol, evaluate
from treadle.kernel.lower import lower
from treadle.runtime.devices import backend_of
from treadle.runtime.kernels import Request, binary_for, describe, optimised
from treadle.runtime.watch import Watcher, watcher
from treadle.schedule.emit import FAULT_WORDS
from treadle.schedule.plan import Call, Plan, innermost
from treadle.support.counters import counters
from treadle.support.errors import index_out_of_range
from treadle.support.memory import Memory
from treadle.support.settings import Settings

Place: TypeAlias = tuple[Memory, int]
Launch: TypeAlias = Callable[[Sequence[Place], Sequence[int]], object]
"""Runs a kernel, given where each of its buffers starts and the values of its variables."""


def _simulated(request: Request, settings: Settings) -> Launch:
    nest = lower(optimised(request))

    def launch(places: Sequence[Place], values: Sequence[int]) -> None:
        arrays = [
            memory.bytes[offset : offset + buffer.size * buffer.dtype.itemsize].view(buffer.dtype.numpy)
            for buffer, (memory, offset) in zip(nest.buffers, places)
        ]
        simulate(nest, arrays, values)

    return launch


def _native(request: Request, settings: Settings) -> Launch:
    binary, count = binary_for(request), len(request.kernel.buffers) + len(request.kernel.variables)
    call = NativeCall(binary.code.address, tuple((slot, 0) for slot in range(count)), binary.is_threaded)
    runner = Runner([call], binary.scratch_bytes, settings.THREADS)
    return lambda places, values: (
        binary,
        runner.run([*(memory.address + offset for memory, offset in places), *values]),
    )


_LAUNCHERS = {"SIM": _simulated, "CPU": _native}


class SteppedProgram:
    def __init__(self, plan: Plan, variables: Sequence[Symbol], settings: Settings) -> None:
        self.overwritten, self.unchanged = plan.overwritten, plan.unchanged
        self._plan, self._variables, self._settings = plan, variables, settings
        self._launches = {id(call): self._launch_for(call) for call in innermost(plan.calls)}

    def _launch_for(self, call: Call) -> Launch:
        request = Request.of(call, self._settings)
        if self._settings.DEBUG >= 3:
            describe(request, self._settings.DEBUG)
        return _LAUNCHERS[backend_of(call.device)](request, self._settings)

    def run(self, inputs: list[Memory], values: Sequence[int]) -> list[Memory]:
        plan, bound, fault = self._plan, dict(zip(self._variables, values)), Memory(8 * FAULT_WORDS)
        record = fault.bytes.view("int64")
        record[:] = 0
        results = [*map(Memory, plan.result_bytes)]
        blocks = {"input": inputs, "result": results, "scratch": [Memory(plan.scratch_bytes)], "fault": [fault]}

        def make(calls: Sequence[Call], watching: Watcher | None = None) -> None:
            for call in calls:
                if loop := call.loop:
                    for step in range(loop.trips):
                        bound[loop.index] = step
                        if (at := loop.condition) and not blocks[at.block][at.number].bytes[at.offset]:
                            break
                        make(loop.calls)
                        if watching:
                            watching.note(step + 1, False)
                    continue
                places = [(blocks[block][number], offset) for block, number, offset in call.regions]
                self._launches[id(call)](places, [bound[variable] for variable in call.variables])
                if record[0]:
                    raise index_out_of_range(int(record[1]), evaluate(call.checked_size, bound))
                counters.transfers += call.kind == "copy"

        make(plan.calls, watcher.get())
        return [blocks[block][number] for block, number, _ in plan.outputs]
