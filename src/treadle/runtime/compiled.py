"""A plan with its kernels loaded, run in one native call."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from treadle.backends.cpu.pool import NativeCall, Runner
from treadle.ir.index import Symbol, evaluate
from treadle.kernel.target import runs_here
from treadle.kernel.work import bytes_touched, operations
from treadle.runtime.devices import target_of
from treadle.runtime.kernels import Request, binary_for, describe
from treadle.schedule.emit import FAULT_WORDS
from treadle.schedule.plan import Call, Plan, Region
from treadle.support.counters import counters
from treadle.support.errors import DeviceError, index_out_of_range
from treadle.support.memory import Memory, allocate
from treadle.support.settings import Settings


class CompiledProgram:
    """The runner's slots are the variables, the fault record, the temporaries, the results and then the inputs."""

    def __init__(self, plan: Plan, variables: Sequence[Symbol], settings: Settings) -> None:
        if not runs_here(target_of("CPU", settings)):
            raise DeviceError(f"this CPU cannot run code for TARGET={settings.TARGET}. td.plan shows that code.")
        self.overwritten, self.unchanged = plan.overwritten, plan.unchanged
        self._plan, self._variables, self._settings = plan, list(variables), settings
        self._transfers = sum(call.kind == "copy" for call in plan.calls)
        fault, self._fault_address = allocate(8 * FAULT_WORDS)
        self._fault = fault.view("int64")
        self._fault[:] = 0
        results = len(plan.result_bytes)
        self._outputs = [each.number + results * (each.block == "input") for each in plan.outputs]

        requests = [Request.of(call, settings) for call in plan.calls]
        if settings.DEBUG >= 1:
            print(f"treadle: {len(requests)} calls, {plan.scratch_bytes:,} bytes of temporaries", file=sys.stderr)
        for request in dict.fromkeys(requests) if settings.DEBUG >= 3 else ():
            describe(request, settings.DEBUG)
        self._binaries = [binary_for(request) for request in requests]
        self._calls = [
            NativeCall(binary.code.address, self._arguments(call), binary.is_threaded, _fault_argument(call))
            for call, binary in zip(plan.calls, self._binaries)
        ]
        self._runner = self._runner_for(self._calls)

    def _runner_for(self, calls: Sequence[NativeCall]) -> Runner:
        return Runner(
            calls, max((binary.scratch_bytes for binary in self._binaries), default=0), self._settings.THREADS
        )

    def _slot(self, region: Region) -> int:
        first = {"fault": 0, "scratch": 1, "result": 2, "input": 2 + len(self._plan.result_bytes)}[region.block]
        return len(self._variables) + first + region.number

    def _arguments(self, call: Call) -> tuple[tuple[int, int], ...]:
        buffers = [(self._slot(region), region.offset) for region in call.regions]
        return (*buffers, *((self._variables.index(variable), 0) for variable in call.variables))

    def run(self, inputs: list[Memory], values: Sequence[int]) -> list[Memory]:
        plan = self._plan
        memories = [*map(Memory, plan.result_bytes), *inputs]
        scratch = Memory(plan.scratch_bytes) if plan.scratch_bytes else None
        slots = [*values, self._fault_address, scratch.address if scratch else 0, *[each.address for each in memories]]
        faulted = self._runner.run(slots) if self._settings.DEBUG < 2 else self._run_timed(slots)
        if faulted is not None:
            self._fault[0] = 0
            size = evaluate(plan.calls[faulted].checked_size, dict(zip(self._variables, values)))
            raise index_out_of_range(int(self._fault[1]), size)
        counters.transfers += self._transfers
        return [memories[number] for number in self._outputs]

    def _run_timed(self, slots: Sequence[int]) -> int | None:
        runners, times = [self._runner_for([call]) for call in self._calls], []
        for number, runner in enumerate(runners):
            faulted, seconds = runner.timed(slots)
            if faulted is not None:
                return number
            times.append(seconds)
        values = dict(zip(self._variables, slots))
        for call, binary, seconds in zip(self._plan.calls, self._binaries, times):
            own = {inner: values[outer] for inner, outer in zip(call.kernel.variables, call.variables)}
            print(
                f"{call.device:6} {binary.label(48)} {seconds * 1e6:10.1f} us "
                f"{operations(call.kernel, own) / seconds / 1e9:8.1f} GFLOP/s "
                f"{bytes_touched(call.kernel, own) / seconds / 1e9:7.1f} GB/s",
                file=sys.stderr,
            )
        return None


def _fault_argument(call: Call) -> int | None:
    return next((number for number, region in enumerate(call.regions) if region.block == "fault"), None)
