"""A plan with its kernels loaded, run in one native call."""

from __future__ import annotations

import functools
import sys
from collections.abc import MutableSequence, Sequence

from treadle.backends.interface import Backend
from treadle.backends.llvm.pool import NativeCall, NativeLoop, Runner
from treadle.backends.llvm.stopwatch import Stopwatch
from treadle.ir.index import Symbol, evaluate
from treadle.planner.emit import FAULT_WORDS
from treadle.planner.plan import Call, Plan, Region, expanded, innermost
from treadle.runtime.devices import target_of
from treadle.runtime.distributed.ranks import Bridge
from treadle.runtime.kernels import Binary, Request, binaries_for, describe
from treadle.runtime.timing import Timing, is_timed
from treadle.runtime.watch import Watcher, watcher
from treadle.support.counters import counters
from treadle.support.errors import DeviceError, index_out_of_range
from treadle.support.memory import Memory, allocate
from treadle.support.settings import Settings
from treadle.targets.target import runs_here


class CompiledProgram:
    """The runner's slots are the variables, each loop's counter and bound, and then the addresses of the fault record,
    the temporaries, the results and the inputs."""

    homes: tuple[Backend, ...] = ()

    def __init__(
        self, plan: Plan, variables: Sequence[Symbol], settings: Settings, binaries: Sequence[Binary] | None = None
    ) -> None:
        """`binaries` is the code of each kernel, if it is at hand."""
        if not runs_here(target_of("CPU", settings)):
            raise DeviceError(f"this CPU cannot run code for TARGET={settings.TARGET}. td.plan shows that code.")
        self.overwritten, self.unchanged = plan.overwritten, plan.unchanged
        self.plan, self._settings, self._kernels = plan, settings, innermost(plan.calls)
        self._transfers = _transfers(plan.calls)
        self._slots = {variable: slot for slot, variable in enumerate(variables)}
        self._counters: list[int] = []
        self._add_counters(plan.calls, len(variables))
        self._fault_slot = len(variables) + len(self._counters)
        fault, fault_address = allocate(8 * FAULT_WORDS)
        self._fault = fault.data.cast("q")
        self._fixed_slots = [*self._counters, fault_address]
        results = len(plan.result_bytes)
        self.outputs = [each.number + results * (each.block == "input") for each in plan.outputs]

        self.binaries = _binaries_of(plan, settings) if binaries is None else binaries
        self._binaries = dict(zip(map(id, self._kernels), self.binaries))
        self._bridges: dict[int, Bridge] = {}
        self._calls = [*map(self._native, expanded(plan.calls))]
        self._runner = self._runner_for(self._calls)
        self._is_timed = is_timed(settings)
        self._stopwatch: Stopwatch | None = None
        self._salvaged: list[Memory] | None = None

    def _add_counters(self, calls: Sequence[Call], first: int) -> None:
        for loop in (call.loop for call in calls if call.loop):
            self._slots[loop.index] = first + len(self._counters)
            self._counters += [-1, loop.trips]
            self._add_counters(loop.calls, first)

    def _runner_for(self, calls: Sequence[NativeCall | NativeLoop]) -> Runner:
        scratch_bytes = max((binary.scratch_bytes for binary in self.binaries), default=0)
        return Runner(calls, scratch_bytes, self._settings.THREADS)

    def _address(self, region: Region) -> tuple[int, int]:
        first = {"fault": 0, "scratch": 1, "result": 2, "input": 2 + len(self.plan.result_bytes)}[region.block]
        return self._fault_slot + first + region.number, region.offset

    def _native(self, call: Call) -> NativeCall | NativeLoop:
        if loop := call.loop:
            condition = loop.condition and self._address(loop.condition)
            return NativeLoop([*map(self._native, expanded(loop.calls))], self._slots[loop.index], condition)
        if call.expansion:
            bridge = self._bridges[id(call)] = Bridge(call.expansion.collective, self._settings.TIMEOUT)
            regions = (*call.ends, Region("fault", 0))
            return NativeCall(bridge.address, tuple(map(self._address, regions)), is_threaded=False, fault=2)
        binary = self._binaries[id(call)]
        arguments = (*map(self._address, call.regions), *((self._slots[variable], 0) for variable in call.variables))
        return NativeCall(binary.code.address, arguments, binary.is_threaded, _fault_argument(call))

    def _on_pause(self, watching: Watcher, slots: MutableSequence[int], paused: int) -> None:
        counter = self._slots[[call.loop for call in self.plan.calls if call.loop][-1].index]
        watching.note(max(slots[counter] + (paused == counter), 0))
        if watching.is_interrupted:
            slots[counter + 1] = 0

    def run(self, inputs: list[Memory], values: Sequence[int]) -> list[Memory]:
        memories = [*map(Memory, self.plan.result_bytes), *inputs]
        self._runner.rewind()
        try:
            self.perform(memories, values)
            return [memories[number] for number in self.outputs]
        except BaseException:
            self._salvaged = [memories[number] for number in self.outputs] if self._runner.has_finished else None
            raise

    def salvage(self) -> list[Memory] | None:
        """The results of the run that has just raised, if all its calls were made."""
        results, self._salvaged = self._salvaged, None
        return results

    def perform(self, memories: list[Memory], values: Sequence[int]) -> None:
        """Makes the calls. `memories` are those for the results, and then the inputs."""
        scratch = Memory(nbytes) if (nbytes := self.plan.scratch_bytes) else None
        slots = [*values, *self._fixed_slots, scratch.address if scratch else 0]
        for memory in memories:
            slots.append(memory.address)
        self._fault[0] = 0
        faulted = self._run_observed(slots, values) if self._counters or self._is_timed else self._runner.run(slots)
        if faulted is not None:
            if bridge := self._bridges.get(id(self._kernels[faulted])):
                raise bridge.take_error()
            known = {symbol: slots[slot] if slot < len(values) else symbol.high for symbol, slot in self._slots.items()}
            raise index_out_of_range(self._fault[1], evaluate(self._kernels[faulted].checked_size, known))
        counters.transfers += self._transfers

    def _run_observed(self, slots: list[int], values: Sequence[int]) -> int | None:
        watching = watcher.get() if self._counters else None
        on_pause = functools.partial(self._on_pause, watching) if watching else None
        if not self._is_timed:
            return self._runner.run(slots, on_pause)
        self._stopwatch = self._stopwatch or Stopwatch(self._calls, self._runner_for, len(slots))
        timing = Timing(self.plan, self._settings, dict(zip(self._slots, values)))
        faulted, times = self._stopwatch.run(slots, on_pause, timing.room)
        timing.report(times)
        return faulted


def _binaries_of(plan: Plan, settings: Settings) -> list[Binary]:
    requests = [Request.of(call, settings) for call in innermost(plan.calls)]
    if settings.DEBUG >= 1:
        print(f"treadle: {len(requests)} calls, {plan.scratch_bytes:,} bytes of temporaries", file=sys.stderr)
    for request in dict.fromkeys(requests) if settings.DEBUG >= 3 else ():
        describe(request, settings.DEBUG)
    return binaries_for(requests, settings.THREADS)


def _transfers(calls: Sequence[Call]) -> int:
    steps = expanded(calls)
    return sum(call.loop.trips * _transfers(call.loop.calls) if call.loop else call.kind != "kernel" for call in steps)


def _fault_argument(call: Call) -> int | None:
    return next((number for number, region in enumerate(call.regions) if region.block == "fault"), None)
